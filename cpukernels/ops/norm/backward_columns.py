"""The gradient of `group_norm` and `batch_norm` with the channels last.

The formula is in `backward.py`. Here a channel is a column of the whole array, so it takes phases:

    for each band of pixels    each channel's sums of d, d * d, dy and dy * d, with d = x - pivot
    for each item              add up the bands and a group's channels, into coefficients
    for each pixel             dx

The pivot is an item's first pixel, which may be an outlier. So the sums are float64, in which the
squares of float32 cannot overflow either. The bands depend on the shape alone.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.cost import fetch_cycles
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop
from cpukernels.loops.tasks import parallel_range
from cpukernels.loops.vectors import AHEAD, for_vectors
from cpukernels.ops.move.contiguous import contiguous, copied_bytes, through_copies
from cpukernels.ops.norm.backward import RowGradient, Spans
from cpukernels.runtime.arrays import Array, result_for
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    ELEMENTS,
    Span,
    address_of,
    advance,
    cast,
    cdiv,
    fma,
    inline,
    load,
    maximum,
    minimum,
    native_lanes,
    prefetch,
    size_of,
    sqrt,
    store,
    traced,
    view,
)

_ROWS = 8  # pixels that are added in registers
_LEAST_BAND, _ENOUGH_BANDS = 64, 32
_SUMS = 4


class Parameters(NamedTuple):
    """All arrays are contiguous: items, pixels, channels. A batch norm has one item."""

    work: Static[str]
    items: int
    pixels: int
    channels: int
    members: int  # channels in a group
    band: int
    bands: int  # of an item
    eps: float


@kernel
def column_gradients(
    team: Team,
    p: Parameters,
    x: Span,
    dy: Span,
    weight: Span,
    gains: Span,
    dx: Span,
    dweight: Span,
    dbias: Span,
) -> None:
    """The workspace has four rows of sums for each band, and then five of coefficients an item."""
    s, sums = Spans(x, dy, weight, gains, dx, dweight, dbias), shared_workspace(team, "float64")
    coefficients = view(sums + p.items * p.bands * _SUMS * p.channels, p.work)
    parallel(team, p.items * p.bands, _sum_band, (p, s, sums))
    parallel_range(team, p.items, _find_coefficients, (p, s, sums, coefficients))
    parallel_range(team, p.items * p.pixels, _write_pixels, (p, s, coefficients))


@inline
def _sum_band(index: int, _: Span, p: Parameters, s: Spans, sums: Span) -> None:
    item, band = divmod(index, p.bands)
    own, first = sums + index * _SUMS * p.channels, item * p.pixels
    for i in range(_SUMS * p.channels):
        own[i] = 0
    stop = minimum((band + 1) * p.band, p.pixels)
    for start in range(band * p.band, stop, _ROWS):
        _add_pixels(
            p, s, own, s.x + first * p.channels, first + start, minimum(stop - start, _ROWS)
        )


@traced
def _add_pixels(p: Any, s: Spans, sums: Span, pivots: Span, start: int, count: int) -> None:
    lanes = native_lanes(p.work)

    def add(c: Any, live: Any) -> None:
        def read(span: Span) -> Any:
            return cast(load(span, c, live, lanes=lanes), "float64")

        def add_pixel(i: Any, old: Any) -> Any:
            x, dy = (span + (start + i) * p.channels for span in (s.x, s.dy))
            for span in (x, dy):
                prefetch(span + (_ROWS * p.channels + c), 2)
            d, g = read(x) - pivot, read(dy)
            return old[0] + d, fma(d, d, old[1]), old[2] + g, fma(g, d, old[3])

        pivot, rows = read(pivots), [sums + k * p.channels for k in range(_SUMS)]
        totals = loop(0, count, 1, add_pixel, tuple(map(read, rows)), short=True)
        for row, total in zip(rows, totals, strict=True):
            store(row, c, total, live)

    for_vectors(p.channels, lanes, add)


@inline
def _find_coefficients(
    start: int, stop: int, _: Span, p: Parameters, s: Spans, sums: Span, coefficients: Span
) -> None:
    n, share = p.channels, 1 / (p.members * p.pixels)
    for item in range(start, stop):
        d, pivots = sums + item * p.bands * _SUMS * n, s.x + item * p.pixels * n
        for band in range(1, p.bands):
            for i in range(_SUMS * n):
                d[i] += d[band * _SUMS * n + i]
        squares, dy, products, own = d + n, d + 2 * n, d + 3 * n, coefficients + 5 * item * n
        for first in range(0, n, p.members):
            members, origin = range(first, first + p.members), cast(pivots[first], "float64")
            offset = variance = mean_g = slope = 0.0  # the mean is `origin + offset`
            for c in members:
                offset += (d[c] + p.pixels * (pivots[c] - origin)) * share
            for c in members:
                gap, weight = pivots[c] - origin - offset, _weight(s, c)
                variance += (squares[c] + gap * (2 * d[c] + p.pixels * gap)) * share
                products[c] += gap * dy[c]
                mean_g, slope = mean_g + weight * dy[c], slope + weight * products[c]
            gain = 1 / sqrt(maximum(variance, 0.0) + p.eps)
            if address_of(s.gains):
                gain = s.gains[(item * n + first) // p.members]
            centre, slope = cast(origin + offset, p.work), slope * gain * share
            shift = mean_g * share - (origin - centre + offset) * gain * slope
            for c in members:
                s.dweight[item * n + c], s.dbias[item * n + c] = products[c] * gain, dy[c]
                own[c], own[n + c], own[2 * n + c] = centre, gain, _weight(s, c)
                own[3 * n + c], own[4 * n + c] = shift, slope


@inline
def _weight(s: Spans, c: int) -> float:
    return s.weight[c] if address_of(s.weight) else 1.0


@inline
def _write_pixels(
    start: int, stop: int, _: Span, p: Parameters, s: Spans, coefficients: Span
) -> None:
    for item in range(start // p.pixels, cdiv(stop, p.pixels)):
        own = coefficients + 5 * item * p.channels
        for pixel in range(maximum(start, item * p.pixels), minimum(stop, (item + 1) * p.pixels)):
            _write_pixel(p, s, own, pixel * p.channels)


@traced
def _write_pixel(p: Any, s: Spans, coefficients: Span, first: int) -> None:
    lanes = native_lanes(p.work)

    def write(c: Any, live: Any) -> None:
        rows = (coefficients + k * p.channels for k in range(5))
        centre, gain, weight, shift, slope = (load(row, c, live) for row in rows)
        for span in (s.x, s.dy, s.dx):
            prefetch(advance(span + (first + c), AHEAD))
        x, dy = (load(span, first + c, live, lanes=lanes) for span in (s.x, s.dy))
        store(
            s.dx, first + c, fma((x - centre) * gain, -slope, fma(dy, weight, -shift)) * gain, live
        )

    for_vectors(p.channels, lanes, write)


def _across(problem: RowGradient, _: Settings) -> Schedule:
    p: Any = problem.parameters
    element, work = problem.results[0].dtype.name, p.work.value
    workspace = Workspace(shared=p.items * p.channels * (8 * _SUMS * p.bands + 5 * size_of(work)))

    def bind(threads: int) -> Launch:
        spans = element, element, work, work, element, work, work
        launch = column_gradients.bind(p, spans, threads, workspace)
        return through_copies(launch, problem.copies, threads)

    cost = problem.flops / native_lanes(work) + fetch_cycles(problem.bytes, problem.bytes)
    whole = Workspace(shared=workspace.shared + copied_bytes(problem.copies))
    return Schedule(cost, bind, whole, p.items * p.bands)


def _analyse(x: Array, dy: Array, weight: Any, gains: Any, _: None, *options: Any) -> RowGradient:
    (eps, groups), element, channels = options, dy.dtype.name, x.shape[-1]
    work, items = ELEMENTS[element].register, x.shape[0] if groups else 1
    pixels = math.prod(x.shape[:-1]) // items
    band = max(cdiv(pixels, cdiv(_ENOUGH_BANDS, items)), _LEAST_BAND)
    members = channels // groups if groups else 1
    p = Parameters(Static(work), items, pixels, channels, members, band, cdiv(pixels, band), eps)
    sums = result_for("", (items, channels), np.dtype(work))
    copies = map(contiguous, (x, dy, weight, gains), (element, element, work, work))
    results = result_for("", x.shape, dy.dtype), sums, sums
    return RowGradient(results, p, tuple(copies), 15 * x.size, 5 * dy.nbytes)


# It takes what `NORM_GRADIENT` takes, with the channels last. The options are eps and the groups.
COLUMN_GRADIENT = Family("norm_gradient", _analyse, Algorithm("across", _across), optional=(2, 3))
