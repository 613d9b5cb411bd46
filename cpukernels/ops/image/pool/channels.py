"""`channels`: one window at a time, with a channel in each lane."""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.image.pool.windows import (
    Fold,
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
from cpukernels.simd import ALL, Span, Vector, advance, cdiv, inline, minimum, traced

_VECTORS = 4  # independent chains, to hide the latency of combining

Totals = tuple[Vector, ...]


def channels_are_contiguous(p: Pool) -> str | None:
    """The legality of `channels`."""
    return None if p.geometry.x.channel == p.fold.size else "the channels of x are not contiguous"


class Job(NamedTuple):
    """A task is `task_rows` rows of the result."""

    fold: Any  # a `Static` `Fold`
    geometry: Geometry
    task_rows: int


class Window(NamedTuple):
    """Cells of the image, and the bytes between them."""

    rows: int
    row_step: int
    columns: int
    column_step: int


@traced
def _blank(fold: Fold, vectors: int) -> Totals:
    return (nothing(fold),) * vectors


@traced
def _open_column(fold: Fold, totals: Totals) -> Totals:
    """A maximum can run on through all columns. A sum is more accurate if each has its own."""
    return totals if fold.largest else _blank(fold, len(totals))


@traced
def _close_column(fold: Fold, totals: Totals, column: Totals) -> Totals:
    pairs = zip(totals, column, strict=True)
    return column if fold.largest else tuple(combine(fold, *pair) for pair in pairs)


@traced
def _take_cell(fold: Fold, totals: Totals, cell: Span, live: Any) -> Totals:
    return tuple(combine_at(fold, x, cell + i * x.lanes, live) for i, x in enumerate(totals))


@traced
def _store(fold: Fold, totals: Totals, divisor: Any, out: Span, stride: int, live: int) -> None:
    for i, x in enumerate(totals):
        place = advance(out, stride * (i * x.lanes))
        store_spaced(fold, place, stride, finish(fold, x, divisor), live)


@inline
def _pool_window(fold: Fold, totals: Totals, window: Window, corner: Span, live: Any) -> Totals:
    for j in range(window.columns):
        column = _open_column(fold, totals)
        for i in range(window.rows):
            cell = advance(corner, i * window.row_step + j * window.column_step)
            column = _take_cell(fold, column, cell, live)
        totals = _close_column(fold, totals, column)
    return totals


@inline
def _task(index: int, _: Span, job: Job, x: Span, out: Span) -> None:
    fold, g, start = job.fold, job.geometry, index * job.task_rows
    wide, step = _VECTORS * fold.lanes, g.out.channel
    whole = g.channels & -wide
    for row in range(start, minimum(start + job.task_rows, g.items * g.down.windows)):
        item, i = divmod(row, g.down.windows)
        top, rows = clip(g.down, i)
        for j in range(g.across.windows):
            left, columns = clip(g.across, j)
            window = Window(
                rows, g.down.dilation * g.x.row, columns, g.across.dilation * g.x.column
            )
            corner = advance(x, item * g.x.item + top * g.x.row + left * g.x.column)
            cell = advance(out, item * g.out.item + i * g.out.row + j * g.out.column)
            divisor = counted(fold, g.down, i) * counted(fold, g.across, j)
            for c in range(0, whole, wide):
                totals = _pool_window(fold, _blank(fold, _VECTORS), window, corner + c, ALL)
                _store(fold, totals, divisor, advance(cell, c * step), step, fold.lanes)
            for c in range(whole, g.channels, fold.lanes):
                total = _pool_window(fold, _blank(fold, 1), window, corner + c, g.channels - c)
                _store(fold, total, divisor, advance(cell, c * step), step, g.channels - c)


@kernel
def pool_channels(team: Team, job: Job, x: Span, out: Span) -> None:
    """The input rows that neighbouring windows share are still in L2 when they are read again."""
    rows = job.geometry.items * job.geometry.down.windows
    parallel(team, (rows + job.task_rows - 1) // job.task_rows, _task, (job, x, out))


def channels(p: Pool, _: Settings) -> Schedule:
    """Four tasks a thread."""
    g = p.geometry
    rows = g.items * g.down.windows

    def bind(threads: int) -> Launch:
        job = Job(Static(p.fold), g, max(cdiv(rows, 4 * threads), 1))
        return pool_channels.bind(job, [p.fold.element] * 2, threads)

    vectors, scattered = cdiv(g.channels, p.fold.lanes), g.out.channel != p.fold.size
    window = 20 + vectors * (4 + 2 * g.down.taps * g.across.taps) + g.channels * scattered
    return Schedule(rows * g.across.windows * window + p.bytes / 16, bind, tasks=rows)
