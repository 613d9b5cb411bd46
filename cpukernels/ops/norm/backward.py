"""The gradients of the norms and of softmax. A row is read from memory once, and summed in cache.

With `g = dy * weight`, `gain = 1 / sqrt(var + eps)` and `z = (x - mean) * gain`:

    layer_norm     dx = (g - mean(g) - z * mean(g * z)) * gain      dweight = sum(dy * z)
    rms_norm       the same, without `mean` and `mean(g)`           dbias = sum(dy)
    softmax        dx = y * (dy - sum(dy * y))
    log_softmax    dx = dy - exp(y) * sum(dy)

A row of `group_norm` is a *run* for each of its channels, and one of `batch_norm` a run for each
item of the batch. Each run has one weight. The gradients of the weight and the bias are left as a
sum for each band of rows, or for each run. The bands depend on the shape alone. Sums are blocked,
the variance is centred, and its squares cannot overflow.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.cost import fetch_cycles
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop, once_if
from cpukernels.loops.tasks import parallel_range
from cpukernels.loops.vectors import AHEAD, for_vectors, prefetch_range, sum_vectors
from cpukernels.ops.move.contiguous import Contiguous, contiguous, copied_bytes, through_copies
from cpukernels.runtime.arrays import Array, Result, result_for
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, Slot, arguments
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    ALL,
    ELEMENTS,
    Span,
    address_of,
    bitcast,
    cast,
    cdiv,
    divide,
    fma,
    inline,
    load,
    maximum,
    minimum,
    native_lanes,
    select,
    size_of,
    sqrt,
    store,
    traced,
)
from cpukernels.simd.maths import exp_of_nonpositive, hypot

_BAND, _LEAST_BANDS = 32, 8  # rows whose gradients of the weight are added in the arithmetic's type


class Kind(NamedTuple):
    """What is fixed at compile time."""

    row: Any  # the traced function for a row
    work: str
    is_centred: bool = False
    has_runs: bool = False
    has_weight: bool = False

    @property
    def lanes(self) -> int:
        return 2 * native_lanes(self.work)


class Parameters(NamedTuple):
    """All arrays are contiguous."""

    kind: Static[Kind]
    rows: int
    runs: int  # in a row
    length: int  # of a run
    row_step: int  # elements
    run_step: int
    band: int = 1
    eps: float = 0.0
    groups: int = 1  # rows until the runs' weights repeat
    members: int = 1  # weights of a row's runs: 1 if they share it, and else as many as runs


class Spans(NamedTuple):
    """For softmax, `x` is its result, and there is no more than `dy` and `dx`."""

    x: Span
    dy: Span
    weight: Span
    gains: Span  # of each row; if absent, they follow from `eps`
    dx: Span
    dweight: Span
    dbias: Span


@kernel
def row_gradients(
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
    """Give each thread whole bands."""
    spans = Spans(x, dy, weight, gains, dx, dweight, dbias)
    parallel_range(team, p.rows, _task, (p, spans), p.band)


@inline
def _task(start: int, stop: int, _: Span, p: Parameters, spans: Spans) -> None:
    for row in range(start, stop):
        _row(p, spans, row)


@traced
def _row(p: Any, s: Spans, row: int) -> None:
    first = row * p.row_step
    p.kind.row(p, s._replace(x=s.x + first, dy=s.dy + first, dx=s.dx + first), row)


def _read(kind: Kind, span: Span, j: Any, live: Any, fill: Any = 0) -> Any:
    return load(span, j, live, fill, lanes=kind.lanes)


def _fetch_next(p: Any, s: Spans, j: Any, live: Any) -> None:
    """While a row is written from cache, the next is on its way."""
    if live is ALL:
        size = size_of(s.x.element)
        for span in (s.x, s.dy):
            prefetch_range(span + (j + p.row_step), p.kind.lanes * size, level=2)
        prefetch_range(s.dx + j, p.kind.lanes * size, AHEAD)


@traced
def _softmax_row(p: Any, s: Spans, _: int) -> None:
    """`is_centred` stands for `softmax`, and else it is `log_softmax`."""
    kind, read = p.kind, partial(_read, p.kind)

    def add(j: Any, live: Any, sums: Any) -> Any:
        dy = read(s.dy, j, live)
        return (fma(dy, read(s.x, j, live), sums[0]) if kind.is_centred else dy + sums[0],)

    total = cast(sum_vectors(p.length, kind.work, 1, add)[0], kind.work)

    def write(j: Any, live: Any) -> None:
        y, dy = read(s.x, j, live), read(s.dy, j, live)
        _fetch_next(p, s, j, live)
        dx = y * (dy - total) if kind.is_centred else fma(exp_of_nonpositive(y), -total, dy)
        store(s.dx, j, dx, live)

    for_vectors(p.length, kind.lanes, write)


def _sum_runs(p: Any, count: int, add: Any) -> Any:
    """Run `sum_vectors` on all runs of a row, with `add(run, j, live, sums)`."""

    def add_run(run: Any, totals: Any) -> Any:
        parts = sum_vectors(p.length, p.kind.work, count, partial(add, run))
        return tuple(a + b for a, b in zip(totals, parts, strict=True))

    return loop(0, p.runs, 1, add_run, (cast(0, "float64"),) * count, short=True)


def _centre_and_scale(p: Any, x: Span, share: Any) -> tuple[Any, Any]:
    """Give a rough mean, and a power of two that brings the row's mean magnitude near 1."""
    kind, share, tiny = p.kind, cast(share, p.kind.work), float(np.finfo(p.kind.work).tiny)

    def add(run: Any, j: Any, live: Any, sums: Any) -> Any:
        cells = _read(kind, x, run * p.run_step + j, live)
        return fma(cells, share, sums[0]), fma(abs(cells), share, sums[1])

    mean, size = _sum_runs(p, 2, add)
    power = bitcast(bitcast(size, "int64") & (0x7FF << 52), "float64")
    limit = float(np.finfo(kind.work).max)
    centre = minimum(maximum(mean, -limit), limit) if kind.is_centred else 0
    return cast(centre, kind.work), 1 / minimum(maximum(power, tiny), 1 / tiny)


@traced
def _norm_row(p: Any, s: Spans, row: int) -> None:
    kind, read, share = p.kind, partial(_read, p.kind), 1 / cast(p.runs * p.length, "float64")
    centre, wide_scale = _centre_and_scale(p, s.x, share)
    scale = cast(wide_scale, kind.work)
    weights = s.weight + divide(row, p.groups)[1] * p.members if kind.has_runs else s.weight

    def terms(run: Any, j: Any, live: Any) -> Any:
        """Give x's scaled distance from the centre, dy and g."""
        place = run * p.run_step + j
        d, dy = (
            fma(read(s.x, place, live, centre), scale, -(centre * scale)),
            read(s.dy, place, live),
        )
        if not kind.has_weight:
            return d, dy, dy
        weight = weights[minimum(run, p.members - 1)] if kind.has_runs else read(weights, j, live)
        return d, dy, dy * weight

    def add(run: Any, j: Any, live: Any, sums: Any) -> Any:
        d, _, g = terms(run, j, live)
        return sums[0] + d, fma(d, d, sums[1]), sums[2] + g, fma(g, d, sums[3])

    offset, squares, mean_g, products = (x * share for x in _sum_runs(p, 4, add))
    offset, mean_g = (offset, mean_g) if kind.is_centred else (0.0, 0.0)
    deviation = sqrt(maximum(squares - offset * offset, 0.0)) / wide_scale
    gain = 1 / hypot(deviation, sqrt(p.eps))
    gain = once_if(address_of(s.gains) != 0, lambda _: cast(s.gains[row], "float64"), gain)
    # Beside a huge scale, a constant row must still give 0, and not 0 * inf.
    spread = minimum(gain / wide_scale, float(np.finfo(kind.work).max))
    slope = (products - offset * mean_g) * spread
    offset, spread, mean_g, slope, gain = (
        cast(x, kind.work) for x in (offset, spread, mean_g, slope, gain)
    )

    def write(run: Any, j: Any, live: Any) -> Any:
        d, dy, g = terms(run, j, live)
        z = (d - offset) * spread
        _fetch_next(p, s, run * p.run_step + j, live)
        store(s.dx, run * p.run_step + j, fma(z, -slope, g - mean_g) * gain, live)
        return dy, z

    def write_run(run: Any, _: None) -> None:
        def add(j: Any, live: Any, sums: Any) -> Any:
            dy, z = write(run, j, live)
            return fma(dy, z, sums[0]), dy + sums[1]

        place = divide(row * p.row_step + run * p.run_step, p.length)[0]
        s.dweight[place], s.dbias[place] = sum_vectors(p.length, kind.work, 2, add)

    def write_columns(j: Any, live: Any) -> None:
        dy, z = write(0, j, live)
        for sums, term in ((s.dweight, dy * z), (s.dbias, dy))[: 1 + kind.is_centred]:
            store(sums, first + j, select(follows, read(sums, first + j, live), 0) + term, live)

    if kind.has_runs:
        loop(0, p.runs, 1, write_run, None, short=True)
    else:
        band, place = divide(row, p.band)
        first, follows = band * p.length, place != 0
        for_vectors(p.length, kind.lanes, write_columns)


class RowGradient(NamedTuple):
    """A checked call."""

    results: tuple[Result, ...]
    parameters: Any  # those of its kernel
    copies: tuple[Contiguous | None, ...]
    flops: int
    bytes: int
    exotic: bool = False


def _along(p: RowGradient, _: Settings) -> Schedule:
    element, work = p.results[0].dtype.name, p.parameters.kind.value.work
    spans = element, element, work, work, element, work, work

    def bind(threads: int) -> Launch:
        launch = row_gradients.bind(p.parameters, spans, threads)
        if len(p.results) == 1:
            launch = launch.on(*arguments(2), None, None, Slot(2), None, None)
        return through_copies(launch, p.copies, threads)

    cost = p.flops / native_lanes(work) + fetch_cycles(p.bytes, p.bytes)
    tasks = cdiv(p.parameters.rows, p.parameters.band)
    return Schedule(cost, bind, Workspace(shared=copied_bytes(p.copies)), tasks)


def _analyse_softmax(y: Array, dy: Array, _: None, axes: int, is_plain: bool) -> RowGradient:
    element, length = y.dtype.name, math.prod(y.shape[y.ndim - axes :])
    kind = Static(Kind(_softmax_row, ELEMENTS[element].register, is_plain))
    parameters = Parameters(kind, y.size // length, 1, length, length, 0)
    copies = contiguous(y, element), contiguous(dy, element)
    return RowGradient(
        (result_for("", y.shape, y.dtype),), parameters, copies, 3 * y.size, 3 * y.nbytes
    )


def _analyse_norm(*given: Any) -> RowGradient:
    x, dy, weight, gains, _, axes, eps, is_centred, groups = given
    element, length = dy.dtype.name, math.prod(x.shape[x.ndim - axes :])
    work, rows = ELEMENTS[element].register, x.size // length
    kind = Static(Kind(_norm_row, work, is_centred, groups is not None, weight is not None))
    if groups is None:
        band = min(cdiv(rows, _LEAST_BANDS), _BAND)
        p, sums = (
            Parameters(kind, rows, 1, length, length, 0, band, eps),
            (cdiv(rows, band), length),
        )
    elif groups:
        sums, runs = x.shape[:2], x.shape[1] // groups
        p = Parameters(
            kind, rows // runs, runs, length, runs * length, length, 1, eps, groups, runs
        )
    else:
        items, channels = sums = x.shape[:2]
        p = Parameters(kind, channels, items, length, length, channels * length, 1, eps, channels)
    results = result_for("", x.shape, dy.dtype), *[result_for("", sums, np.dtype(work))] * 2
    copies = map(contiguous, (x, dy, weight, gains), (element, element, work, work))
    return RowGradient(results, p, tuple(copies), 10 * x.size, 3 * dy.nbytes)


_ALONG = Algorithm("along", _along)
# A row is an array's last axes, whose number is the first option. No array is empty.
# This one takes y and dy, and whether y is a softmax and not its logarithm.
SOFTMAX_GRADIENT = Family("softmax_gradient", _analyse_softmax, _ALONG)
# This one takes x, dy, the weight and the gains, and then eps, whether it is centred, and None.
# If the last is a number of groups, or 0 for `batch_norm`, the axes are those of a run.
NORM_GRADIENT = Family("norm_gradient", _analyse_norm, _ALONG, optional=(2, 3))
