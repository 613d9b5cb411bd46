"""`scalar`: one cell at a time, for any strides."""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import fetch_cycles
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.window import taps_inside
from cpukernels.ops.pool.plan import Pool, PoolParameters, combine, counted, finish, nothing
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, advance, inline

_COMPILING = 10_000  # cycles; it keeps small calls from compiling this beside a faster kernel


@kernel
def pool_scalar(team: Team, p: PoolParameters, x: Span, out: Span) -> None:
    """Pool by the definition. A task is one channel of one item."""
    parallel(team, p.geometry.items * p.geometry.channels, _task, (p, x, out))


@inline
def _task(index: int, _workspace: Span, p: PoolParameters, x: Span, out: Span) -> None:
    fold, g = p
    item, c = divmod(index, g.channels)
    plane = advance(x, item * g.x.item + c * g.x.channel)
    pooled = advance(out, item * g.out.item + c * g.out.channel)
    for i in range(g.down.outputs):
        _, top, rows = taps_inside(g.down, i)
        for j in range(g.across.outputs):
            _, left, columns = taps_inside(g.across, j)
            total = nothing(fold)[0]
            for q in range(columns):
                column = nothing(fold)[0]
                for r in range(rows):
                    y, z = top + r * g.down.dilation, left + q * g.across.dilation
                    column = combine(fold, column, advance(plane, y * g.x.row + z * g.x.column)[0])
                total = combine(fold, total, column)
            divisor = counted(fold, g, g.down, i) * counted(fold, g, g.across, j)
            advance(pooled, i * g.out.row + j * g.out.column)[0] = finish(fold, total, divisor)


def scalar(p: Pool, _: Settings) -> Schedule:
    """Plan `scalar`, which wins where the others would spend time on padding or dead lanes."""
    parameters = PoolParameters(Static(p.fold), p.geometry)
    return Schedule(
        _COMPILING + 6 * p.flops + fetch_cycles(p.bytes, p.bytes),
        lambda threads: pool_scalar.bind(parameters, [p.fold.element] * 2, threads),
        tasks=p.geometry.items * p.geometry.channels,
    )
