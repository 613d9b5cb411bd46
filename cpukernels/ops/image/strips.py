"""What `separable` and `box` share: strips of the image, and their rows as lines.

A line is a row of a strip, converted and extended past its ends. A strip is narrow enough for the
lines that a filter spans to stay in cache. In a line the channels stay interleaved, so a pixel's
neighbour is `channels` items on, and no loop cares about channels.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop
from cpukernels.loops.tasks import Tiling, block_of, task_count, tiling
from cpukernels.loops.vectors import for_overlapping_vectors
from cpukernels.ops.image.plan import Blur, Geometry, Kind, Strides, source_of, to_pixel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.machine import machine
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


class Strips(NamedTuple):
    """The cut into tasks, each a band of one strip's rows, with a ring of lines and a few more."""

    kind: Static[Kind]
    geometry: Geometry
    tasks: Tiling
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
def begin_task(strips: Strips, index: int, lines: Span) -> Patch:
    """Find a task's pixels. Clear its lines, since subnormals past their ends would be slow."""
    ring = strips.geometry.down.taps * strips.pitch
    _clear(strips.kind, lines, ring + strips.lines * strips.extended)
    _, top, left, rows, columns = block_of(strips.tasks, index)
    return Patch(top, rows, left, columns)


@traced
def _clear(kind: Kind, line: Span, items: int) -> None:
    loop(0, items, kind.lanes, lambda j, _: store(line, j, splat(0, kind.arithmetic)), None)


@inline
def read_line(strips: Strips, patch: Patch, i: int, image: Span, line: Span) -> None:
    """Fill `line` with the last row that row i of the result needs. It may lie past an edge."""
    g, kind = strips.geometry, strips.kind
    y = source_of(g.down, g.down_border, i + g.down.taps - 1 - g.down.before)
    start = patch.left - g.across.before
    end = start + patch.columns + g.across.taps - 1
    if y < 0:
        _clear(kind, line, strips.extended)
        return
    row, low = advance(image, y * g.image.row), maximum(start, 0)
    high = minimum(end, g.across.inputs)  # from `low` to `high` is the part for vectors
    items, target = (high - low) * g.channels, line + (low - start) * g.channels
    if strips.dense_image and items >= kind.lanes:
        for_overlapping_vectors(
            items, kind.lanes, _read_vector, kind, row + low * g.channels, target
        )
    else:
        high = low
    _read_pixels(g, row, start, low, line)
    _read_pixels(g, row, high, end, line + (high - start) * g.channels)


@traced
def _read_vector(j: int, kind: Kind, row: Span, line: Span) -> None:
    store(line, j, load(row, j, lanes=kind.lanes))


@inline
def _read_pixels(g: Geometry, row: Span, start: int, end: int, line: Span) -> None:
    for j in range(start, end):
        column = source_of(g.across, g.across_border, j)
        for c in range(g.channels):
            x = advance(row, maximum(column, 0) * g.image.column + c * g.image.channel)[0]
            line[(j - start) * g.channels + c] = x if column >= 0 else 0


@inline
def write_line(strips: Strips, patch: Patch, i: int, line: Span, out: Span) -> None:
    """Round `line` into row i of the result."""
    g, kind = strips.geometry, strips.kind
    row = advance(out, i * g.out.row + patch.left * g.out.column)
    if strips.dense_out and patch.columns * g.channels >= kind.lanes:
        for_overlapping_vectors(
            patch.columns * g.channels, kind.lanes, _write_vector, kind, line, row
        )
        return
    for j in range(patch.columns):
        for c in range(g.channels):
            x = to_pixel(line[j * g.channels + c], kind.element)
            advance(row, j * g.out.column + c * g.out.channel)[0] = x


@traced
def _write_vector(j: int, kind: Kind, line: Span, row: Span) -> None:
    store(row, j, to_pixel(load(line, j), kind.element))


@traced
def rows_ahead(strips: Strips, patch: Patch, i: int, image: Span, out: Span) -> tuple[Span, Span]:
    """Find the bytes that `read_line` and `write_line` will come to soon after row i."""
    g = strips.geometry
    last = i + g.down.taps - 1 - g.down.before
    return (
        view(image, "uint8") + ((last + _ROWS_AHEAD) * g.image.row + patch.left * g.image.column),
        view(out, "uint8") + ((i + _ROWS_AHEAD) * g.out.row + patch.left * g.out.column),
    )


def _is_dense(kind: Kind, g: Geometry, x: Strides) -> bool:
    return x.column == g.channels * kind.size and (g.channels == 1 or x.channel == kind.size)


def _strip_width(kind: Kind, g: Geometry) -> int:
    """Choose pixels for which the lines fill two thirds of L1, in whole groups if possible.

    A wide filter gets a wider strip, to repay its halo, as long as six lines stay in L1.
    """
    column, channels = size_of(kind.arithmetic) * (g.down.taps + 2), max(g.channels, 1)
    halo = g.across.taps * channels  # which the neighbouring strips read too
    repaying = min(16 * halo, machine().l1 // (6 * size_of(kind.arithmetic)))
    items = max(2 * machine().l1 // (3 * column), _NARROWEST, repaying, halo)
    pixels = min(items, max(_RING_BYTES // column, kind.group)) // channels
    unit = kind.group // math.gcd(kind.group, channels)
    return max(min(pixels // unit * unit or pixels, g.across.inputs), 1)


def schedule(
    p: Blur, kind: Kind, cycles: float, bind: Callable[[Strips, int, Workspace], Launch], lines: int
) -> Schedule:
    """Plan an algorithm that takes so many cycles a vector, and so many lines beside its ring.

    A band starts with `taps - 1` rows that give no result, so there are few bands. Each starts at
    a multiple of `taps`, so that a row has one place in the ring for any number of threads.
    """
    g, strip = p.geometry, _strip_width(kind, p.geometry)
    strips = cdiv(g.across.inputs, strip) if p.items else 0
    pitch = round_up(strip * g.channels, kind.group) + kind.lanes  # odd, to spread over L1's sets
    extended = pitch + round_up((g.across.taps - 1) * g.channels, kind.lanes) + kind.group
    workspace = Workspace((g.down.taps * pitch + lines * extended) * size_of(kind.arithmetic))
    most_bands = max(g.down.inputs // (4 * g.down.taps), 1)
    dense = _is_dense(kind, g, g.image), _is_dense(kind, g, g.out)

    def cut(threads: int) -> Launch:
        bands = min(cdiv(task_count(threads), strips), most_bands)
        band = round_up(cdiv(g.down.inputs, bands), g.down.taps)
        tasks = tiling(1, g.down.inputs, g.across.inputs, band, strip)
        layout = Strips(Static(kind), g, tasks, pitch, lines, extended, *dense)
        return bind(layout, threads, workspace)

    return Schedule(
        p.items * (cycles / kind.lanes + 2 * dense.count(False)),
        lambda threads: cut(threads) if p.items else Launch(),
        workspace,
        strips * most_bands,
        {"strip": strip, "lines": g.down.taps},
    )
