"""`channels`: one window at a time, with a channel in each lane."""

from typing import Any

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import fetch_cycles
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop
from cpukernels.loops.tasks import parallel_range
from cpukernels.loops.vectors import AHEAD, prefetch_range
from cpukernels.ops.pool.plan import (
    Pool,
    PoolParameters,
    band_of,
    cells_of,
    combine_at,
    counted,
    finish,
    fold_rows,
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
    g = p.geometry
    parallel_range(team, g.items * g.deep.outputs * g.down.outputs, _task, (p, x, out))


@inline
def _task(start: int, stop: int, _workspace: Span, p: PoolParameters, x: Span, out: Span) -> None:
    fold, g = p
    wide, step = _VECTORS * fold.lanes, g.out.channel
    whole = g.channels & -wide
    for row in range(start, stop):
        item, i = divmod(row, g.deep.outputs * g.down.outputs)
        band = band_of(fold, g, i)
        for j in range(g.across.outputs):
            left, columns = cells_of(fold, g.across, j)
            corner = advance(x, item * g.x.item + band.x + left * g.x.column)
            cell = advance(out, item * g.out.item + band.out + j * g.out.column)
            window = band, columns, band.counted * counted(fold, g, g.across, j)
            for c in range(0, whole, wide):
                _pool_window(p, window, corner + c, advance(cell, c * step), _VECTORS, ALL)
            for c in range(whole, g.channels, fold.lanes):
                _pool_window(p, window, corner + c, advance(cell, c * step), 1, g.channels - c)


@traced
def _pool_window(
    p: PoolParameters, window: Any, corner: Span, out: Span, vectors: int, live: Any
) -> None:
    """Pool some vectors of channels. `window` is its band, its columns and a mean's divisor."""
    fold: Any = p.fold
    g, (band, columns, divisor), blank = p.geometry, window, (nothing(fold),) * vectors
    across, step = g.across.dilation * g.x.column, g.out.channel

    def take_column(j: Any, totals: Any) -> Any:
        def take_cell(column: Any, row: Any) -> Any:
            cell = advance(corner, row + j * across)
            if live is ALL:  # an image beyond the caches takes a third of the time
                prefetch_range(cell, vectors * fold.lanes * fold.size, 2 * AHEAD)
            return tuple(
                combine_at(fold, x, cell + k * x.lanes, live) for k, x in enumerate(column)
            )

        if fold.largest:  # a maximum can run on through all columns
            return fold_rows(fold, g, band, take_cell, totals)
        sums = fold_rows(fold, g, band, take_cell, blank)
        return tuple(total + x for total, x in zip(totals, sums, strict=True))

    for k, total in enumerate(loop(0, columns, 1, take_column, blank)):
        place, result = advance(out, step * (k * fold.lanes)), finish(fold, total, divisor)
        store_spaced(p.fold, place, step, result, fold.lanes if live is ALL else live)


def channels_are_contiguous(p: Pool) -> str | None:
    """`channels` is legal if a vector can be loaded from the channels of one cell."""
    if len(p.results) > 1 and p.geometry.out.channel != p.fold.size:
        return "the channels of the indices are not contiguous"
    return None if p.geometry.x.channel == p.fold.size else "the channels of x are not contiguous"


def channels(p: Pool, _: Settings) -> Schedule:
    """Plan `channels`."""
    g, parameters = p.geometry, PoolParameters(Static(p.fold), p.geometry)
    rows, cells = g.items * p.rows, p.column * most_cells(g.across)
    vectors, scattered = cdiv(g.channels, p.fold.lanes), g.out.channel != p.fold.size
    window = 20 + vectors * (4 + 2 * cells) + g.channels * scattered
    return Schedule(
        rows * g.across.outputs * window + fetch_cycles(p.bytes, p.bytes),
        lambda threads: pool_channels.bind(parameters, [p.fold.element] * 2, threads),
        tasks=rows,
    )
