"""`naive`: one cell at a time, for any strides."""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.image.pool.windows import (
    Geometry,
    Pool,
    clip,
    combine,
    counted,
    finish,
    nothing,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, advance, inline


class Job(NamedTuple):
    """A task is one channel of one item."""

    fold: Any  # a `Static` `Fold`
    geometry: Geometry


@inline
def _task(index: int, _: Span, job: Job, x: Span, out: Span) -> None:
    fold, g = job.fold, job.geometry
    item, c = divmod(index, g.channels)
    plane = advance(x, item * g.x.item + c * g.x.channel)
    pooled = advance(out, item * g.out.item + c * g.out.channel)
    for i in range(g.down.windows):
        top, rows = clip(g.down, i)
        for j in range(g.across.windows):
            left, columns = clip(g.across, j)
            total = nothing(fold)[0]
            for q in range(columns):
                column = nothing(fold)[0]
                for p in range(rows):
                    y, z = top + p * g.down.dilation, left + q * g.across.dilation
                    column = combine(fold, column, advance(plane, y * g.x.row + z * g.x.column)[0])
                total = combine(fold, total, column)
            divisor = counted(fold, g.down, i) * counted(fold, g.across, j)
            advance(pooled, i * g.out.row + j * g.out.column)[0] = finish(fold, total, divisor)


@kernel
def pool_naive(team: Team, job: Job, x: Span, out: Span) -> None:
    """The definition, as loops."""
    parallel(team, job.geometry.items * job.geometry.channels, _task, (job, x, out))


def naive(p: Pool, _: Settings) -> Schedule:
    """The constant keeps a small call from compiling this as well as the kernel for large ones."""
    job, elements = Job(Static(p.fold), p.geometry), [p.fold.element] * 2
    return Schedule(
        10_000 + 6 * p.flops + p.bytes / 16,
        lambda threads: pool_naive.bind(job, elements, threads),
        tasks=p.geometry.items * p.geometry.channels,
    )
