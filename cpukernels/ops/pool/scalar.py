"""`scalar`: one cell at a time, for any strides."""

from typing import Any

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import fetch_cycles
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.pool.plan import (
    Band,
    Fold,
    Geometry,
    Pool,
    PoolParameters,
    band_of,
    cells_of,
    combine,
    counted,
    finish,
    fold_rows,
    nothing,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, advance, inline, traced

_COMPILING = 10_000  # cycles; it keeps small calls from compiling this beside a faster kernel


@kernel
def pool_scalar(team: Team, p: PoolParameters, x: Span, out: Span) -> None:
    """Pool by the definition. A task is one channel of one item."""
    parallel(team, p.geometry.items * p.geometry.channels, _task, (p, x, out))


@inline
def _task(index: int, _workspace: Span, p: PoolParameters, x: Span, out: Span) -> None:
    fold, g = p
    item, c = divmod(index, g.channels)
    image = advance(x, item * g.x.item + c * g.x.channel)
    pooled = advance(out, item * g.out.item + c * g.out.channel)
    for i in range(g.deep.outputs * g.down.outputs):
        band = band_of(fold, g, i)
        for j in range(g.across.outputs):
            left, columns = cells_of(fold, g.across, j)
            total = nothing(fold)[0]
            for q in range(columns):
                top = advance(image, band.x + (left + q * g.across.dilation) * g.x.column)
                total = combine(fold, total, _column(fold, g, band, top))
            divisor = band.counted * counted(fold, g, g.across, j)
            advance(pooled, band.out + j * g.out.column)[0] = finish(fold, total, divisor)


@traced
def _column(fold: Fold, g: Geometry, band: Band, top: Span) -> Any:
    def take(total: Any, row: Any) -> Any:
        return combine(fold, total, advance(top, row)[0])

    return fold_rows(fold, g, band, take, nothing(fold)[0])


def scalar(p: Pool, _: Settings) -> Schedule:
    """Plan `scalar`, which wins where the others would spend time on padding or dead lanes."""
    parameters = PoolParameters(Static(p.fold), p.geometry)
    return Schedule(
        _COMPILING + 6 * p.flops + fetch_cycles(p.bytes, p.bytes),
        lambda threads: pool_scalar.bind(parameters, [p.fold.element] * 2, threads),
        tasks=p.geometry.items * p.geometry.channels,
    )
