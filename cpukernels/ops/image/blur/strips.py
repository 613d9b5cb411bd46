"""Lines: rows of a strip of the image, converted and extended past its edges.

A strip is narrow enough for the lines that a filter spans to stay in cache. In a line the channels
stay interleaved, so a pixel's neighbour is `channels` items on, and no loop cares about channels.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.jit.compiled import Static
from cpukernels.ops.image.blur.filters import Blur, Geometry, Kind, Strides, source_of
from cpukernels.ops.image.pixels import to_pixel
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    Span,
    advance,
    cdiv,
    inline,
    load,
    maximum,
    minimum,
    round_up,
    size_of,
    splat,
    store,
    traced,
    view,
)

_ROWS_AHEAD = 2  # a strip's rows are too short for the hardware to prefetch
_NARROWEST = 768  # items in a strip; shorter loops cost more than a ring that spills into L2
_RING_BYTES = 1 << 19  # a tall filter gets a narrower strip all the same


class Sweep(NamedTuple):
    """A task is a band of rows of one strip. Its workspace is a ring of lines, then a few more."""

    task: Any  # the algorithm's, as a `Static`
    kind: Any  # a `Static` `Kind`
    geometry: Geometry
    band: int  # rows
    strip: int  # pixels
    strips: int
    tasks: int
    pitch: int  # items in each line of the ring
    lines: int  # after the ring
    extended: int  # items in each of those
    dense_image: int  # whether a row's items are contiguous
    dense_out: int


class Patch(NamedTuple):
    """The pixels of one task."""

    top: int
    rows: int
    left: int
    columns: int


@inline
def begin_task(sweep: Sweep, index: int, lines: Span) -> Patch:
    """Clear the workspace: whole vectors read past a line's end, and subnormals there are slow."""
    g, kind = sweep.geometry, sweep.kind
    for j in range(0, g.down.taps * sweep.pitch + sweep.lines * sweep.extended, kind.lanes):
        store(lines, j, splat(0, kind.arithmetic))
    top, left = index // sweep.strips * sweep.band, index % sweep.strips * sweep.strip
    rows, columns = g.down.size - top, g.across.size - left
    return Patch(top, minimum(rows, sweep.band), left, minimum(columns, sweep.strip))


@traced
def rows_ahead(sweep: Sweep, patch: Patch, i: int, image: Span, out: Span) -> tuple[Span, Span]:
    """The bytes that `read_line` and `write_line` will come to soon after row i."""
    g = sweep.geometry
    last = i + g.down.taps - 1 - g.down.before
    return (
        view(image, "uint8") + ((last + _ROWS_AHEAD) * g.image.row + patch.left * g.image.column),
        view(out, "uint8") + ((i + _ROWS_AHEAD) * g.out.row + patch.left * g.out.column),
    )


@inline
def _read_pixels(g: Geometry, row: Span, start: int, end: int, line: Span) -> None:
    for j in range(start, end):
        column = source_of(g.across, j)
        for c in range(g.channels):
            x = advance(row, maximum(column, 0) * g.image.column + c * g.image.channel)[0]
            line[(j - start) * g.channels + c] = x if column >= 0 else 0


@inline
def read_line(sweep: Sweep, patch: Patch, i: int, image: Span, line: Span) -> None:
    """Fill `line` with the last row that row i of the result needs. It may lie past an edge."""
    g, kind = sweep.geometry, sweep.kind
    y = source_of(g.down, i + g.down.taps - 1 - g.down.before)
    start = patch.left - g.across.before
    end = start + patch.columns + g.across.taps - 1
    if y < 0:
        for j in range(0, sweep.extended, kind.lanes):
            store(line, j, splat(0, kind.arithmetic))
        return
    row, low, high = advance(image, y * g.image.row), maximum(start, 0), minimum(end, g.across.size)
    items = (high - low) * g.channels
    if sweep.dense_image and items >= kind.lanes:
        source, target = row + low * g.channels, line + (low - start) * g.channels
        for j in range(0, items - kind.lanes, kind.lanes):
            store(target, j, load(source, j, lanes=kind.lanes))
        store(target, items - kind.lanes, load(source, items - kind.lanes, lanes=kind.lanes))
    else:
        high = low
    _read_pixels(g, row, start, low, line)
    _read_pixels(g, row, high, end, line + (high - start) * g.channels)


@traced
def _write_vector(kind: Kind, line: Span, row: Span, j: int) -> None:
    store(row, j, to_pixel(load(line, j), kind.element))


@inline
def write_line(sweep: Sweep, patch: Patch, i: int, line: Span, out: Span) -> None:
    """Round `line` into row i of the result."""
    g, kind, items = sweep.geometry, sweep.kind, patch.columns * sweep.geometry.channels
    row = advance(out, i * g.out.row + patch.left * g.out.column)
    if sweep.dense_out and items >= kind.lanes:
        for j in range(0, items - kind.lanes, kind.lanes):
            _write_vector(kind, line, row, j)
        _write_vector(kind, line, row, items - kind.lanes)
        return
    for j in range(patch.columns):
        for c in range(g.channels):
            x = to_pixel(line[j * g.channels + c], kind.element)
            advance(row, j * g.out.column + c * g.out.channel)[0] = x


@kernel
def sweep_strips(
    team: Team, sweep: Sweep, weights: Span, table: Span, image: Span, out: Span
) -> None:
    """`table` holds integers of the algorithm's own."""
    parallel(team, sweep.tasks, sweep.task, (sweep, weights, table, image, out))


def _is_dense(kind: Kind, g: Geometry, x: Strides) -> bool:
    return x.column == g.channels * kind.size and (g.channels == 1 or x.channel == kind.size)


def _strip_width(kind: Kind, g: Geometry) -> int:
    """Pixels for which the lines fill two thirds of L1; if possible, in whole groups of items.

    A wide filter gets a wider strip, to repay its halo, as long as six lines stay in L1.
    """
    column, channels = size_of(kind.arithmetic) * (g.down.taps + 2), max(g.channels, 1)
    halo = g.across.taps * channels  # which the neighbouring strips read too
    repaying = min(16 * halo, machine().l1 // (6 * size_of(kind.arithmetic)))
    items = max(2 * machine().l1 // (3 * column), _NARROWEST, repaying, halo)
    pixels = min(items, max(_RING_BYTES // column, kind.group)) // channels
    unit = kind.group // math.gcd(kind.group, channels)
    return max(min(pixels // unit * unit or pixels, g.across.size), 1)


def sweep_schedule(
    p: Blur,
    kind: Kind,
    task: Any,
    cycles_per_vector: float,
    table: Callable[[Sweep], list[int]],
    lines: int = 2,
) -> Schedule:
    """A band starts with `taps - 1` rows that give no result, so there are few bands.

    Each starts at a multiple of `taps`, so that a row has one place in the ring for any threads.
    """
    g, strip = p.geometry, _strip_width(kind, p.geometry)
    strips = cdiv(g.across.size, strip) if p.items else 0
    pitch = round_up(strip * g.channels, kind.group) + kind.lanes  # odd, to spread over L1's sets
    extended = pitch + round_up((g.across.taps - 1) * g.channels, kind.lanes) + kind.group
    workspace = Workspace((g.down.taps * pitch + lines * extended) * size_of(kind.arithmetic))
    most_bands = max(g.down.size // (4 * g.down.taps), 1)
    dense = _is_dense(kind, g, g.image), _is_dense(kind, g, g.out)

    def bind(threads: int) -> Launch:
        wanted = 1 if threads == 1 else cdiv(8 * threads, strips)
        band = round_up(max(cdiv(g.down.size, min(wanted, most_bands)), 1), g.down.taps)
        tasks = strips * cdiv(g.down.size, band)
        sizes = band, strip, strips, tasks, pitch, lines, extended
        sweep = Sweep(Static(task), Static(kind), g, *sizes, *dense)
        elements = p.kind.arithmetic, "int64", kind.element, kind.element
        run = sweep_strips.bind(sweep, elements, threads, workspace)
        return partial(run, p.weights, np.array(table(sweep), np.int64))

    cost = p.items * (cycles_per_vector / kind.lanes + 2 * dense.count(0))
    layout = {"strip": strip, "lines": g.down.taps}
    return Schedule(cost, bind, workspace, strips * most_bands, layout)
