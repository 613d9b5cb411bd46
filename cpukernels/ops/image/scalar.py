"""`scalar`: a blur that takes the whole window for each pixel, with no workspace."""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.image.plan import (
    Blur,
    Geometry,
    Kind,
    add_tap,
    base_of,
    finish_sum,
    source_of,
    to_pixel,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, advance, cast, inline


class ScalarParameters(NamedTuple):
    """The scalar blur's parameters. A task is a row."""

    kind: Static[Kind]
    geometry: Geometry


@kernel
def blur_by_windows(team: Team, p: ScalarParameters, weights: Span, image: Span, out: Span) -> None:
    """Blur by the definition. It adds in the order of `separable`, and gives the same bits."""
    parallel(team, p.geometry.down.inputs, _task, (p, weights, image, out))


@inline
def _task(i: int, _: Span, p: ScalarParameters, weights: Span, image: Span, out: Span) -> None:
    kind, g = p.kind, p.geometry
    for j in range(g.across.inputs):
        for c in range(g.channels):
            plane, total = advance(image, c * g.image.channel), cast(0, kind.arithmetic)
            base = base_of(_along_row(p, weights, plane, i, j))
            for k in range(g.down.taps):
                x = _along_row(p, weights, plane, i + k - g.down.before, j)
                total = add_tap(kind, total, weights[k], x, base)
            pixel = advance(out, i * g.out.row + j * g.out.column + c * g.out.channel)
            pixel[0] = to_pixel(finish_sum(kind, total, base), kind.element)


@inline
def _along_row(p: ScalarParameters, weights: Span, plane: Span, i: int, j: int) -> Any:
    kind, g, zero = p.kind, p.geometry, cast(0, p.kind.arithmetic)
    y = source_of(g.down, g.down_border, i)
    if y < 0:
        return zero
    row, total = advance(plane, y * g.image.row), zero
    base = base_of(cast(advance(row, j * g.image.column)[0], kind.arithmetic))
    for k in range(g.across.taps):
        z = source_of(g.across, g.across_border, j + k - g.across.before)
        x = cast(advance(row, z * g.image.column)[0], kind.arithmetic) if z >= 0 else zero
        total = add_tap(kind, total, weights[g.down.taps + k], x, base)
    return finish_sum(kind, total, base)


def scalar(p: Blur, _: Settings) -> Schedule:
    """Plan `scalar`, whose cost grows with the window's area."""
    g, kind = p.geometry, p.kind

    def bind(threads: int) -> Launch:
        elements = kind.arithmetic, kind.element, kind.element
        launch = blur_by_windows.bind(ScalarParameters(Static(kind), g), elements, threads)
        return launch.on(p.weights, *arguments(2)) if p.items else Launch()

    return Schedule(p.items * (20 + 4 * g.down.taps * g.across.taps), bind, tasks=g.down.inputs)
