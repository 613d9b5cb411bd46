"""`naive`: the whole window for each pixel, with no workspace."""

from functools import partial
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.image.blur.filters import (
    Blur,
    Geometry,
    add_tap,
    base_of,
    finish_sum,
    source_of,
)
from cpukernels.ops.image.pixels import to_pixel
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, advance, cast, inline


class Job(NamedTuple):
    """A task is a row."""

    kind: Any  # a `Static` `Kind`
    geometry: Geometry


@inline
def _along_row(job: Job, weights: Span, plane: Span, i: int, j: int) -> Any:
    kind, g, zero = job.kind, job.geometry, cast(0, job.kind.arithmetic)
    y = source_of(g.down, i)
    if y < 0:
        return zero
    row, total = advance(plane, y * g.image.row), zero
    base = base_of(cast(advance(row, j * g.image.column)[0], kind.arithmetic))
    for k in range(g.across.taps):
        z = source_of(g.across, j + k - g.across.before)
        x = cast(advance(row, z * g.image.column)[0], kind.arithmetic) if z >= 0 else zero
        total = add_tap(kind, total, weights[g.down.taps + k], x, base)
    return finish_sum(kind, total, base)


@inline
def _task(i: int, _: Span, job: Job, weights: Span, image: Span, out: Span) -> None:
    kind, g = job.kind, job.geometry
    for j in range(g.across.size):
        for c in range(g.channels):
            plane, total = advance(image, c * g.image.channel), cast(0, kind.arithmetic)
            base = base_of(_along_row(job, weights, plane, i, j))
            for k in range(g.down.taps):
                x = _along_row(job, weights, plane, i + k - g.down.before, j)
                total = add_tap(kind, total, weights[k], x, base)
            pixel = advance(out, i * g.out.row + j * g.out.column + c * g.out.channel)
            pixel[0] = to_pixel(finish_sum(kind, total, base), kind.element)


@kernel
def blur_naively(team: Team, job: Job, weights: Span, image: Span, out: Span) -> None:
    """It adds in the order of `separable`, and gives the same bits."""
    parallel(team, job.geometry.down.size, _task, (job, weights, image, out))


def naive(p: Blur, _: Settings) -> Schedule:
    """The cost grows with the window's area."""
    g, kind = p.geometry, p.kind
    job = Job(Static(kind), g if p.items else g._replace(down=g.down._replace(size=0)))

    def bind(threads: int) -> Launch:
        elements = kind.arithmetic, kind.element, kind.element
        return partial(blur_naively.bind(job, elements, threads), p.weights)

    return Schedule(p.items * (20 + 4 * g.down.taps * g.across.taps), bind, tasks=g.down.size)
