"""`channels`: one window at a time, with a channel in each lane."""

from typing import Any

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import fetch_cycles
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop
from cpukernels.loops.tasks import parallel_range
from cpukernels.loops.window import taps_inside
from cpukernels.ops.pool.plan import (
    Pool,
    PoolParameters,
    combine_at,
    counted,
    finish,
    most_cells,
    nothing,
    store_spaced,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team
from cpukernels.simd import ALL, Span, advance, cdiv, inline, traced

_VECTORS = 4  # independent chains, to hide the latency of combining; one takes 1.7 times as long


@kernel
def pool_channels(team: Team, p: PoolParameters, x: Span, out: Span) -> None:
    """Pool row by row, so that the rows of `x` which windows share are still in L2."""
    parallel_range(team, p.geometry.items * p.geometry.down.outputs, _task, (p, x, out))


@inline
def _task(start: int, stop: int, _workspace: Span, p: PoolParameters, x: Span, out: Span) -> None:
    fold, g = p
    wide, step = _VECTORS * fold.lanes, g.out.channel
    whole = g.channels & -wide
    for row in range(start, stop):
        item, i = divmod(row, g.down.outputs)
        _, top, rows = taps_inside(g.down, i)
        for j in range(g.across.outputs):
            _, left, columns = taps_inside(g.across, j)
            corner = advance(x, item * g.x.item + top * g.x.row + left * g.x.column)
            cell = advance(out, item * g.out.item + i * g.out.row + j * g.out.column)
            window = rows, columns, counted(fold, g, g.down, i) * counted(fold, g, g.across, j)
            for c in range(0, whole, wide):
                _pool_window(p, window, corner + c, advance(cell, c * step), _VECTORS, ALL)
            for c in range(whole, g.channels, fold.lanes):
                _pool_window(p, window, corner + c, advance(cell, c * step), 1, g.channels - c)


@traced
def _pool_window(
    p: PoolParameters, window: Any, corner: Span, out: Span, vectors: int, live: Any
) -> None:
    """Pool some vectors of channels. `window` is its rows, its columns and a mean's divisor."""
    fold: Any = p.fold
    g, (rows, columns, divisor), blank = p.geometry, window, (nothing(fold),) * vectors
    down, across, step = g.down.dilation * g.x.row, g.across.dilation * g.x.column, g.out.channel

    def take_column(j: Any, totals: Any) -> Any:
        def take_cell(i: Any, column: Any) -> Any:
            cell = advance(corner, i * down + j * across)
            return tuple(
                combine_at(fold, x, cell + k * x.lanes, live) for k, x in enumerate(column)
            )

        if fold.largest:  # a maximum can run on through all columns
            return loop(0, rows, 1, take_cell, totals)
        sums = loop(0, rows, 1, take_cell, blank)
        return tuple(total + x for total, x in zip(totals, sums, strict=True))

    for k, total in enumerate(loop(0, columns, 1, take_column, blank)):
        place, result = advance(out, step * (k * fold.lanes)), finish(fold, total, divisor)
        store_spaced(p.fold, place, step, result, fold.lanes if live is ALL else live)


def channels_are_contiguous(p: Pool) -> str | None:
    """`channels` is legal if a vector can be loaded from the channels of one cell."""
    return None if p.geometry.x.channel == p.fold.size else "the channels of x are not contiguous"


def channels(p: Pool, _: Settings) -> Schedule:
    """Plan `channels`."""
    g, parameters = p.geometry, PoolParameters(Static(p.fold), p.geometry)
    rows, cells = g.items * g.down.outputs, most_cells(g.down) * most_cells(g.across)
    vectors, scattered = cdiv(g.channels, p.fold.lanes), g.out.channel != p.fold.size
    window = 20 + vectors * (4 + 2 * cells) + g.channels * scattered
    return Schedule(
        rows * g.across.outputs * window + fetch_cycles(p.bytes, p.bytes),
        lambda threads: pool_channels.bind(parameters, [p.fold.element] * 2, threads),
        tasks=rows,
    )
