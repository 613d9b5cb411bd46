"""The loops that `separable` and `box` share: the rows of a strip pass through a ring of lines.

    image row --read--> line --along the row--> ring[slot] --down the ring--> line --write--> result

A line is a row of a strip, converted and extended past its ends. A strip is narrow enough for the
lines that a filter spans to stay in cache. In a line the channels stay interleaved, so a pixel's
neighbour is `channels` items on, and no loop cares about channels. The algorithms differ only in
the two middle arrows, where nothing is rounded to the image's dtype.
"""

import math
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop
from cpukernels.loops.tasks import Tiling, block_count, block_of, task_count, tiling
from cpukernels.loops.vectors import for_overlapping_vectors, prefetch_range
from cpukernels.ops.image.plan import Blur, Geometry, Kind, Strides, run_from, source_of, to_pixel
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    Span,
    advance,
    cast,
    cdiv,
    inline,
    load,
    maximum,
    minimum,
    round_up,
    select,
    size_of,
    splat,
    store,
    traced,
    view,
)

# A strip's rows are too short for the hardware to prefetch. Doing so saves 20 to 40% of the time.
_ROWS_AHEAD = 2
_NARROWEST = 768  # items in a strip; shorter loops cost more than a ring that spills into L2
_RING_BYTES = 1 << 21  # a tall filter gets a narrower strip all the same


@kernel
def blur_strips(team: Team, p: "Strips", table: Span, image: Span, out: Span) -> None:
    """Blur each band of each strip. The table holds the algorithm's weights or offsets."""
    parallel(team, block_count(p.tasks), _blur_band, (p, table, image, out))


@inline
def _blur_band(
    task: int, workspace: Span, p: "Strips", table: Span, image: Span, out: Span
) -> None:
    kind, g, height = p.kind, p.geometry, p.geometry.down.taps
    _, top, left, rows, columns = block_of(p.tasks, task)
    ring, slot = view(workspace, kind.arithmetic), 0
    before_line = height * p.pitch + p.spare * p.extended
    _clear(kind, ring, before_line + p.lines * p.extended)  # stale subnormals would be slow
    line = view(ring + before_line, kind.line)
    for i in range(top - height + 1, top + rows):
        y = i + height - 1 - g.down.before  # the last row that row i of the result needs
        _read_line(p, source_of(g.down, g.down_border, y), left, columns, image, line)
        ahead = _at(image, g.image, y + _ROWS_AHEAD, left), _at(out, g.out, i + _ROWS_AHEAD, left)
        row = Row(table, ring, slot, line, columns * g.channels, i >= top, *ahead)
        blurred = _add_row(p, row)
        if row.is_due and kind.snaps:
            _read_line(p, i, left, columns, image, line)
            _snap(p, line + g.across.before * g.channels, blurred, row.items)
        if row.is_due:
            _write_line(p, columns, blurred, _at(out, g.out, i, left))
        slot = slot + 1 if slot + 1 < height else 0


class Strips(NamedTuple):
    """A blur's parameters. A task is a band of one strip's rows, and this is its workspace:

    | the ring: a line for each tap down | `spare` lines | `lines`, the first for reading |
    """

    kind: Static[Kind]
    add_row: Any  # the algorithm, a `Static`: `add_row(strips, row)` gives the line of the result
    filters: Any  # the routines that it calls, if any
    geometry: Geometry
    tasks: Tiling
    pitch: int  # items in each line of the ring
    spare: int
    lines: int
    extended: int  # items in each line after the ring
    dense_image: int  # whether a row's items are contiguous
    dense_out: int


class Row(NamedTuple):
    """A line that has just been read, and is to take its slot in the ring."""

    table: Span
    ring: Span
    slot: int
    line: Span
    items: int  # in a row of the result
    is_due: bool  # whether the ring is then full, so that a row of the result is due
    next_image: Span  # to prefetch
    next_out: Span


@traced
def _add_row(p: Strips, row: Row) -> Span:
    return p.add_row(p, row)  # only a traced function can call a compile-time value


@traced
def _snap(p: Strips, pixels: Span, means: Span, items: int) -> None:
    """Take the pixel for a mean that differs from it by rounding alone, so a constant stays one."""
    roundings = cast(p.geometry.down.taps + p.geometry.across.taps + 4, "float64") / 2

    def step(j: Any, _: None) -> None:
        x, mean = load(pixels, j), load(means, j)
        is_near = abs(mean - x) < maximum(abs(x), 2.0**-1022) * (roundings * 2.0**-52)
        store(means, j, select(is_near, x, mean))

    if p.kind.snaps:
        loop(0, items, p.kind.lanes, step, None)


@traced
def _at(image: Span, strides: Strides, i: int, j: int) -> Span:
    return advance(image, i * strides.row + j * strides.column)


@traced
def prefetch_group(kind: Kind, row: Span, j: int) -> None:
    """Bring into L2 the group from item j on, of a row of an image."""
    prefetch_range(view(row, kind.element) + j, kind.group * kind.size, level=2)


@traced
def _clear(kind: Kind, line: Span, items: int) -> None:
    loop(0, items, kind.lanes, lambda j, _: store(line, j, splat(0, kind.arithmetic)), None)


@inline
def _read_line(p: Strips, y: int, left: int, columns: int, image: Span, line: Span) -> None:
    """Fill `line` with all that some columns need of row y, or with zeros if y is -1."""
    g, kind = p.geometry, p.kind
    if y < 0:
        _clear(kind, line, p.extended)
        return
    row, start = _at(image, g.image, y, 0), left - g.across.before
    end = start + columns + g.across.taps - 1
    low, high = maximum(start, 0), minimum(end, g.across.inputs)  # the part for vectors
    items, target = (high - low) * g.channels, line + (low - start) * g.channels
    if p.dense_image and items >= kind.lanes:
        _convert(kind, items, row + low * g.channels, target, False)
    else:
        for c in range(g.channels):
            for j in range(low, high):
                x = advance(row, j * g.image.column + c * g.image.channel)[0]
                target[(j - low) * g.channels + c] = x
    _read_pixels(g, row, start, low, line)
    _read_pixels(g, row, high, end, line + (high - start) * g.channels)


@inline
def _read_pixels(g: Geometry, row: Span, start: int, end: int, line: Span) -> None:
    """Read pixels beyond an end of the row, in runs that go forwards, backwards or stand still."""
    j = start
    while j < end:
        column, step, count = run_from(g.across, g.across_border, j)
        count, first = minimum(count, end - j), advance(row, maximum(column, 0) * g.image.column)
        for c in range(g.channels):
            x, target = advance(first, c * g.image.channel), line + ((j - start) * g.channels + c)
            for i in range(count):
                pixel = advance(x, i * step * g.image.column)[0]
                target[i * g.channels] = pixel if column >= 0 else 0
        j += count


@inline
def _write_line(p: Strips, columns: int, line: Span, row: Span) -> None:
    """Round `line` into a row of the result."""
    g, kind = p.geometry, p.kind
    if p.dense_out and columns * g.channels >= kind.lanes:
        _convert(kind, columns * g.channels, line, row, True)
        return
    for j in range(columns):
        for c in range(g.channels):
            x = to_pixel(line[j * g.channels + c], kind.element)
            advance(row, j * g.out.column + c * g.out.channel)[0] = x


@traced
def _convert(kind: Kind, items: int, source: Span, target: Span, rounds: bool) -> None:
    def convert(j: int) -> None:
        x = load(source, j, lanes=kind.lanes)
        store(target, j, to_pixel(x, kind.element) if rounds else x)

    for_overlapping_vectors(items, kind.lanes, convert)


def _is_dense(kind: Kind, g: Geometry, x: Strides) -> bool:
    return x.column == g.channels * kind.size and (g.channels == 1 or x.channel == kind.size)


def line_sizes(p: Blur) -> tuple[int, int, int]:
    """Choose a strip's pixels, and the `pitch` and `extended` of its lines.

    The lines fill two thirds of L1, in whole groups if possible. A wide filter gets a wider strip,
    to repay its halo, as long as six lines stay in L1.
    """
    kind, g = p.kind, p.geometry
    column, channels = size_of(kind.arithmetic) * (g.down.taps + 2), max(g.channels, 1)
    halo = g.across.taps * channels  # which the neighbouring strips read too
    repaying = min(16 * halo, machine().l1 // (6 * size_of(kind.arithmetic)))
    items = max(2 * machine().l1 // (3 * column), _NARROWEST, repaying, halo)
    pixels = min(items, max(_RING_BYTES // column, kind.group)) // channels
    unit = kind.group // math.gcd(kind.group, channels)
    strip = max(min(pixels // unit * unit or pixels, g.across.inputs), 1)
    pitch = round_up(strip * g.channels, kind.group) + kind.lanes  # odd, to spread over L1's sets
    extended = pitch + round_up((g.across.taps - 1) * g.channels, kind.lanes) + kind.group
    return strip, pitch, extended


def schedule(
    p: Blur, add_row: Any, table: Any, cycles: float, lines: tuple[int, int], filters: Any = ()
) -> Schedule:
    """Plan an algorithm that takes so many cycles a vector, and `(spare, lines)` beside its ring.

    A band starts with `taps - 1` rows that give no result, so there are few bands. Each starts at
    a multiple of `taps`, so that a row has one place in the ring for any number of threads.
    """
    kind, g, (strip, pitch, extended) = p.kind, p.geometry, line_sizes(p)
    strips = cdiv(g.across.inputs, strip) if p.items else 0
    workspace = Workspace((g.down.taps * pitch + sum(lines) * extended) * size_of(kind.arithmetic))
    most_bands = max(g.down.inputs // (4 * g.down.taps), 1)
    dense = _is_dense(kind, g, g.image), _is_dense(kind, g, g.out)

    def bind(threads: int) -> Launch:
        if not p.items:
            return Launch()
        bands = min(cdiv(task_count(threads), strips), most_bands)
        band = round_up(cdiv(g.down.inputs, bands), g.down.taps)
        sizes = tiling(1, g.down.inputs, g.across.inputs, band, strip), pitch, *lines, extended
        parameters = Strips(Static(kind), Static(add_row), filters, g, *sizes, *dense)
        elements = table.dtype.name, kind.element, kind.element
        return blur_strips.bind(parameters, elements, threads, workspace).on(table, *arguments(2))

    cost = p.items * (cycles / kind.lanes + 2 * dense.count(False))
    layout = {"strip": strip, "lines": g.down.taps}
    return Schedule(cost, bind, workspace, strips * most_bands, layout)
