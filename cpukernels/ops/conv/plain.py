"""`naive` and `blocked`: ordinary loops left to the compiler, to show what the rest buys."""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.conv.blocking import cheapest, strategies
from cpukernels.ops.conv.problem import Convolution, Index, Slide
from cpukernels.ops.conv.tiles import Job, Stencil, convolve_block, group_of, output_at, tap
from cpukernels.ops.conv.views import clip, dot
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.ops.matmul.microkernel import (
    Activate,
    Tile,
    apply_epilogue,
    load_row,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import (
    Span,
    address_of,
    advance,
    cast,
    fma,
    inline,
    minimum,
    select,
    stack,
    traced,
    view,
)

_RUN = 256  # pixels whose sums `blocked` keeps in L1


class _Loops(NamedTuple):
    element: Any  # a `Static`
    slides: tuple[Slide, ...]
    groups: int
    channels: int
    filters: int
    x: Index
    weight: Index
    bias: int
    residual: Index
    out: Index
    relu: int
    activation: Activate


@traced
def _taps_inside(slide: Slide, output: int) -> tuple[Any, Any, Any]:
    """The input of an output's first tap, and the range of its taps that are not padding."""
    start = output * slide.stride - slide.before
    low, high = clip(start, slide.dilation, slide.taps, slide.inputs)
    return start, low, high


@traced
def _item(span: Span, position: Any, strides: Any, element: str) -> Any:
    return cast(advance(span, dot(position, strides))[0], element)


@inline
def _sum(p: _Loops, x: Span, weight: Span, o: Index) -> Any:
    _, depth, height, width = p.slides
    d, d_low, d_high = _taps_inside(depth, o.d)
    h, h_low, h_high = _taps_inside(height, o.h)
    w, w_low, w_high = _taps_inside(width, o.w)
    total, first = cast(0, p.element), o.c // p.filters * p.channels
    for c in range(p.channels):
        for i in range(d_low, d_high):
            for j in range(h_low, h_high):
                for k in range(w_low, w_high):
                    z, y = d + i * depth.dilation, h + j * height.dilation
                    value = _item(x, (o.n, z, y, w + k * width.dilation, first + c), p.x, p.element)
                    total = fma(value, _item(weight, (o.c, i, j, k, c), p.weight, p.element), total)
    return total


@inline
def _plane(
    index: int, _: Span, p: _Loops, x: Span, weight: Span, bias: Span, residual: Span, out: Span
) -> None:
    n, c = divmod(index, p.groups * p.filters)
    cell = stack(p.element, 1)
    for d in range(p.slides[1].outputs):
        for h in range(p.slides[2].outputs):
            for w in range(p.slides[3].outputs):
                o = Index(n, d, h, w, c)
                total = _sum(p, x, weight, o)
                if address_of(bias):
                    total += _item(bias, (c,), (p.bias,), p.element)
                if address_of(residual):
                    total += _item(residual, o, p.residual, p.element)
                cell[0] = select(p.relu != 0 and total < 0, 0, total)
                if p.activation:
                    p.activation(1, 1, Matrix(view(cell, "uint8"), 0, 0))
                advance(out, dot(o, p.out))[0] = cell[0]


@kernel
def convolve_naive(
    team: Team, p: _Loops, x: Span, weight: Span, bias: Span, residual: Span, out: Span
) -> None:
    """The definition, an element at a time. It skips the padding rather than multiply by zeros."""
    planes = p.slides[0].outputs * p.groups * p.filters
    parallel(team, planes, _plane, (p, x, weight, bias, residual, out))


def naive(p: Convolution, _: Settings) -> Schedule:
    """It reads every operand where it is, and needs no workspace."""
    planes = p.space[0] * p.groups * p.filters

    def bind(threads: int) -> Launch:
        if not planes * p.pixels:
            return lambda *arrays: None
        bias, residual = p.bias or p.out, p.residual or p.out
        sizes = Static(p.element), p.slides, p.groups, p.channels, p.filters
        strides = p.x.strides, p.weight.strides, bias.strides.c, residual.strides, p.out.strides
        loops = _Loops(*sizes, *strides, *activation_code(p.activation, p.element))
        elements = [each.element for each in (p.x, p.weight, bias, residual, p.out)]
        return convolve_naive.bind(loops, elements, threads)

    return Schedule(3 * p.flops + 10 * p.bytes + 20_000, bind, tasks=planes)


@convolve_block.routine(fastmath=("contract", "reassoc"))
def convolve_blocked(stencil: Stencil, whole: Job) -> None:
    """The patch stays in cache, and the innermost loop walks along its rows, so it vectorises."""
    strip = stencil.tile.n_edge
    sums = stack(strip.element, _RUN)
    for group in range(whole.groups):
        job = group_of(whole, group, "pixels")
        for start in range(0, job.n, _RUN):
            count = minimum(job.n - start, _RUN)
            for i in range(job.m):
                for j in range(count):
                    sums[j] = 0
                for p in range(job.k):
                    weight = at(job.weights, i, p, strip.element)[0]
                    pixels = view(job.patch + tap(job, p), strip.element) + start
                    for j in range(count):
                        sums[j] += weight * pixels[j]
                for j in range(0, count, strip.nr):
                    c, epilogue = output_at(job, i, start + j)
                    line = load_row(strip, sums + j, count - j)
                    apply_epilogue(strip, (line,), 1, minimum(count - j, strip.nr), c, epilogue)


def blocked(p: Convolution, settings: Settings) -> Schedule:
    """The cache blocks of `direct`, without its register tile."""
    stencil = Stencil(Tile(p.element, p.element, 1, 1), "pixels", None, None)
    ways = strategies(p, settings, stencil, 256, routine=convolve_blocked)
    schedule = cheapest(ways, settings)
    schedule.cost += p.flops / 8 + 10_000
    return schedule
