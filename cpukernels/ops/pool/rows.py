"""`rows`: first down the columns into a line, then along the line, with a window in each lane.

    x      a0 a1 a2 a3 a4 a5          kernel 3, stride 2, padding 1
           b0 b1 b2 b3 b4 b5
           c0 c1 c2 c3 c4 c5
    line . m0 m1 m2 m3 m4 m5          m = combine(a, b, c); the dot is padding
    taps . m1 m3, m0 m2 m4, m1 m3 m5  every other cell, from three starts

Several lines are made before any is read, so that a load never waits for the stores that it spans.
That saves 5 to 10%.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import fetch_cycles
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.tasks import Tiling, block_count, block_of, task_count, tiling
from cpukernels.loops.vectors import for_vectors
from cpukernels.ops.pool.plan import (
    Band,
    Fold,
    Geometry,
    Pool,
    band_of,
    combine,
    combine_at,
    counted,
    finish,
    fold_rows,
    nothing,
    store_spaced,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    Span,
    Vector,
    advance,
    cast,
    cdiv,
    inline,
    iota,
    load,
    maximum,
    minimum,
    round_up,
    size_of,
    store,
    traced,
    view,
)
from cpukernels.simd.gather import gather
from cpukernels.simd.interleave import pick

_LINES = 8
_LINE_CELLS = 1024  # so that the lines stay in L1
_WIDEST = 1 << 14  # cells in a window, which a line must hold
_LONGEST_SHUFFLE = 8  # with a longer stride, the taps are gathered


class Taps(NamedTuple):
    """A vector holds `lanes` windows, `stride` cells apart. Fixed at compile time."""

    lanes: int
    stride: int  # 0 if it is known only at run time


class RowsParameters(NamedTuple):
    """The parameters of a pool by rows. A task is some rows of the result, one strip wide."""

    fold: Static[Fold]
    taps: Static[Taps]
    geometry: Geometry
    tasks: Tiling  # rows are counted through all channels, so that small images cost no more
    pitch: int  # cells from a line to the next


@kernel
def pool_rows(team: Team, p: RowsParameters, x: Span, out: Span) -> None:
    """Pool down the columns and then along the rows, a few rows of the result at a time."""
    parallel(team, block_count(p.tasks), _task, (p, x, out))


@inline
def _task(index: int, workspace: Span, p: RowsParameters, x: Span, out: Span) -> None:
    fold, g = p.fold, p.geometry
    _, start, first, height, windows = block_of(p.tasks, index)

    # A line starts at column `origin`, which may lie in the padding.
    origin = first * g.across.stride - g.across.before
    span = (windows - 1) * g.across.stride + (g.across.taps - 1) * g.across.dilation + 1
    left = maximum(origin, 0)
    cells = minimum(origin + span, g.across.inputs) - left
    lines = view(workspace, fold.arithmetic)
    widths = lines + _LINES * p.pitch  # each window's factor of a mean's divisor
    for j in range(0, minimum(height, _LINES) * p.pitch, fold.lanes):
        store(lines, j, nothing(fold))
    for j in range(windows + fold.lanes):
        widths[j] = counted(fold, g, g.across, first + minimum(j, windows - 1))

    image, i = divmod(start, g.deep.outputs * g.down.outputs)
    item, c = divmod(image, g.channels)
    for done in range(0, height, _LINES):
        count, first_row = minimum(height - done, _LINES), (item, c, i)
        for n in range(count):
            band = band_of(fold, g, i)
            source = advance(x + left, item * g.x.item + c * g.x.channel + band.x)
            line = lines + (n * p.pitch + left - origin)
            for_vectors(cells, fold.lanes, _combine_down, fold, g, source, band, line)
            item, c, i = _next_row(g, item, c, i)
        item, c, i = first_row
        for n in range(count):
            band = band_of(fold, g, i)
            row = item * g.out.item + c * g.out.channel + band.out
            target = advance(out, row + first * g.out.column)
            _combine_across(p, lines + n * p.pitch, band.counted, widths, windows, target)
            item, c, i = _next_row(g, item, c, i)


@traced
def _combine_down(
    j: int, live: Any, fold: Fold, g: Geometry, x: Span, band: Band, line: Span
) -> None:
    def take_row(total: Vector, row: Any) -> Vector:
        return combine_at(fold, total, advance(x + j, row), live)

    store(line, j, fold_rows(fold, g, band, take_row, nothing(fold)), live)


@inline
def _combine_across(
    p: RowsParameters, line: Span, height: float, widths: Span, windows: int, out: Span
) -> None:
    fold, taps, g = p.fold, p.taps, p.geometry
    step = g.out.column
    for j in range(0, windows, taps.lanes):
        total = nothing(fold, taps.lanes)
        for k in range(g.across.taps):
            cells = line + (j * g.across.stride + k * g.across.dilation)
            total = combine(fold, total, _load_taps(taps, cells, g.across.stride))
        result = finish(fold, total, load(widths, j, lanes=taps.lanes) * height)
        store_spaced(fold, advance(out, j * step), step, result, windows - j)


@traced
def _load_taps(taps: Taps, line: Span, stride: int) -> Vector:
    if not taps.stride:
        return gather(
            line, iota("int32", taps.lanes) * cast(stride * size_of(line.element), "int32")
        )
    vectors = [load(line, i * taps.lanes, lanes=taps.lanes) for i in range(taps.stride)]
    return pick(vectors, range(0, taps.stride * taps.lanes, taps.stride))


@inline
def _next_row(g: Geometry, item: int, c: int, i: int) -> tuple[int, int, int]:
    if i + 1 < g.deep.outputs * g.down.outputs:
        return item, c, i + 1
    return (item, c + 1, 0) if c + 1 < g.channels else (item + 1, 0, 0)


def rows_are_contiguous(p: Pool) -> str | None:
    """`rows` is legal if vectors can be loaded from the rows of `x`, and a window fits a line."""
    if p.geometry.x.column != p.fold.size:
        return "the rows of x are not contiguous"
    if not p.geometry.across.stride:
        return "the windows along a row differ in width"
    if len(p.results) > 1:
        return "it finds no indices"
    return f"a window is wider than {_WIDEST}" if p.geometry.across.span > _WIDEST else None


def rows(p: Pool, _: Settings) -> Schedule:
    """Plan `rows`. A line has room for the last vector's dead lanes, which read past its cells."""
    g, lanes, across = p.geometry, p.fold.lanes, p.geometry.across
    shuffled = across.stride <= _LONGEST_SHUFFLE and across.outputs > 1
    strip = min(max(_LINE_CELLS // across.stride, 1), across.outputs)
    taps = Taps(lanes, across.stride) if shuffled else Taps(lanes, 0) if strip >= 4 else Taps(1, 1)
    strips, count = cdiv(across.outputs, strip), g.items * g.channels * p.rows
    span = (strip - 1) * across.stride + across.span
    pitch = round_up(span + taps.lanes * (taps.stride or across.stride), lanes)
    workspace = Workspace((_LINES * pitch + strip + lanes) * size_of(p.fold.arithmetic))

    def bind(threads: int) -> Launch:
        tasks = tiling(1, count, across.outputs, max(cdiv(count, task_count(threads)), 1), strip)
        parameters = RowsParameters(Static(p.fold), Static(taps), g, tasks, pitch)
        return pool_rows.bind(parameters, [p.fold.element] * 2, threads, workspace)

    down = cdiv(min(span, across.inputs), lanes) * (2 + 2 * p.column)
    along = cdiv(strip, taps.lanes) * (4 + across.taps * (1 + (taps.stride or lanes)))
    cost = count * strips * (20 + down + along) + fetch_cycles(p.bytes, p.bytes)
    return Schedule(cost, bind, workspace, count * strips, {"strip": strip, "lanes": taps.lanes})
