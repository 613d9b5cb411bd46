"""`rows`: first down the columns into a line, then along the line, with a window in each lane.

    x      a0 a1 a2 a3 a4 a5          kernel 3, stride 2, padding 1
           b0 b1 b2 b3 b4 b5
           c0 c1 c2 c3 c4 c5
    line . m0 m1 m2 m3 m4 m5          m = combine(a, b, c); the dot is padding
    taps . m1 m3, m0 m2 m4, m1 m3 m5  every other cell, from three starts

Several lines are made before any is read, so that a load never waits for the stores that it spans.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.image.pool.windows import (
    Geometry,
    Pool,
    clip,
    combine,
    combine_at,
    counted,
    finish,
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
    cdiv,
    inline,
    load,
    maximum,
    minimum,
    round_up,
    size_of,
    store,
    traced,
    view,
)
from cpukernels.simd.interleave import pick

_LINES = 8
_LINE_CELLS = 1024  # so that the lines stay in L1
_WIDEST = 1 << 14  # cells in a window, which a line must hold
_LONGEST_SHUFFLE = 4  # with a longer stride, windows are combined one by one


def rows_are_contiguous(p: Pool) -> str | None:
    """The legality of `rows`."""
    if p.geometry.x.column != p.fold.size:
        return "the rows of x are not contiguous"
    return f"a window is wider than {_WIDEST}" if p.geometry.across.reach > _WIDEST else None


class Taps(NamedTuple):
    """A vector holds `lanes` windows, `stride` cells apart. Fixed at compile time."""

    lanes: int
    stride: int


class Job(NamedTuple):
    """A task is `task_rows` rows of the result, `strip` windows wide."""

    fold: Any  # a `Static` `Fold`
    taps: Any  # a `Static` `Taps`
    geometry: Geometry
    task_rows: int
    strip: int
    strips: int
    pitch: int  # cells from a line to the next


@traced
def _load_taps(taps: Taps, line: Span) -> Vector:
    vectors = [load(line, i * taps.lanes, lanes=taps.lanes) for i in range(taps.stride)]
    return pick(vectors, range(0, taps.stride * taps.lanes, taps.stride))


@inline
def _combine_down(job: Job, top: Span, rows: int, cells: int, line: Span) -> None:
    fold, step = job.fold, job.geometry.down.dilation * job.geometry.x.row
    whole = cells & -fold.lanes
    for j in range(0, whole, fold.lanes):
        total = nothing(fold)
        for i in range(rows):
            total = combine_at(fold, total, advance(top + j, i * step))
        store(line, j, total)
    if whole < cells:
        total = nothing(fold)
        for i in range(rows):
            total = combine_at(fold, total, advance(top + whole, i * step), cells - whole)
        store(line, whole, total, cells - whole)


@inline
def _combine_across(job: Job, line: Span, i: int, widths: Span, windows: int, out: Span) -> None:
    fold, taps, g = job.fold, job.taps, job.geometry
    height, step = counted(fold, g.down, i), g.out.column
    for j in range(0, windows, taps.lanes):
        total = nothing(fold, taps.lanes)
        for k in range(g.across.kernel):
            cells = line + (j * g.across.stride + k * g.across.dilation)
            total = combine(fold, total, _load_taps(taps, cells))
        result = finish(fold, total, load(widths, j, lanes=taps.lanes) * height)
        store_spaced(fold, advance(out, j * step), step, result, windows - j)


@inline
def _task(index: int, workspace: Span, job: Job, x: Span, out: Span) -> None:
    fold, g = job.fold, job.geometry
    start, first = index // job.strips * job.task_rows, index % job.strips * job.strip
    end = minimum(start + job.task_rows, g.items * g.channels * g.down.windows)
    windows = minimum(g.across.windows - first, job.strip)

    # A line starts at column `origin`, which may lie in the padding.
    origin = first * g.across.stride - g.across.before
    span = (windows - 1) * g.across.stride + (g.across.kernel - 1) * g.across.dilation + 1
    left = maximum(origin, 0)
    cells = minimum(origin + span, g.across.size) - left
    lines = view(workspace, fold.arithmetic)
    widths = lines + _LINES * job.pitch
    for j in range(0, _LINES * job.pitch, fold.lanes):
        store(lines, j, nothing(fold))
    for j in range(windows + fold.lanes):
        widths[j] = counted(fold, g.across, first + minimum(j, windows - 1))

    plane, i = divmod(start, g.down.windows)
    item, c = divmod(plane, g.channels)
    for band in range(start, end, _LINES):
        count, band_start = minimum(end - band, _LINES), (item, c, i)
        for n in range(count):
            top, rows = clip(g.down, i)
            source = advance(x + left, item * g.x.item + c * g.x.channel + top * g.x.row)
            _combine_down(job, source, rows, cells, lines + (n * job.pitch + left - origin))
            item, c, i = _next_row(g, item, c, i)
        item, c, i = band_start
        for n in range(count):
            row = item * g.out.item + c * g.out.channel + i * g.out.row
            target = advance(out, row + first * g.out.column)
            _combine_across(job, lines + n * job.pitch, i, widths, windows, target)
            item, c, i = _next_row(g, item, c, i)


@inline
def _next_row(g: Geometry, item: int, c: int, i: int) -> tuple[int, int, int]:
    if i + 1 < g.down.windows:
        return item, c, i + 1
    return (item, c + 1, 0) if c + 1 < g.channels else (item + 1, 0, 0)


@kernel
def pool_rows(team: Team, job: Job, x: Span, out: Span) -> None:
    """Rows are counted through all planes, so that small planes cost no more than large ones."""
    g = job.geometry
    bands = (g.items * g.channels * g.down.windows + job.task_rows - 1) // job.task_rows
    parallel(team, bands * job.strips, _task, (job, x, out))


def rows(p: Pool, _: Settings) -> Schedule:
    """A line has room for the last vector's dead lanes, which read past its cells."""
    g, lanes, across = p.geometry, p.fold.lanes, p.geometry.across
    shuffled = across.stride <= _LONGEST_SHUFFLE and across.windows > 1
    taps = Taps(lanes, across.stride) if shuffled else Taps(1, 1)
    strip = min(max(_LINE_CELLS // across.stride, 1), across.windows)
    strips, count = cdiv(across.windows, strip), g.items * g.channels * g.down.windows
    span = (strip - 1) * across.stride + across.reach
    pitch = round_up(span + taps.lanes * taps.stride, lanes)
    workspace = Workspace((_LINES * pitch + strip + lanes) * size_of(p.fold.arithmetic))

    def bind(threads: int) -> Launch:
        task_rows = max(cdiv(count, 4 * threads), 1)
        job = Job(Static(p.fold), Static(taps), g, task_rows, strip, strips, pitch)
        return pool_rows.bind(job, [p.fold.element] * 2, threads, workspace)

    down = cdiv(min(span, across.size), lanes) * (2 + 2 * g.down.taps)
    along = cdiv(strip, taps.lanes) * (4 + across.kernel * (1 + taps.stride))
    cost = count * strips * (20 + down + along) + p.bytes / 16
    return Schedule(cost, bind, workspace, count * strips, {"strip": strip, "lanes": taps.lanes})
