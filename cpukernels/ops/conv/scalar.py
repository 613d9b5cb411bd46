"""`scalar`: the definition, an element at a time, on any strides and with no workspace.

It skips the padding, where the others multiply by zeros. So it also serves a weight that is not
finite, and a sum of no products.
"""

import functools
import operator
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.matrix import Matrix
from cpukernels.loops.window import WindowAxis, taps_inside
from cpukernels.ops.conv.problem import Convolution, Index, dot, strides_of
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.ops.matmul.microkernel import Activate
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, address_of, advance, cast, fma, inline, stack, traced, view


class ScalarParameters(NamedTuple):
    """A convolution's sizes, and then each operand's strides."""

    element: Static[str]
    axes: tuple[WindowAxis, ...]
    groups: int
    channels: int
    filters: int
    x: Index
    weight: Index
    bias: Index
    residual: Index
    out: Index
    relu: int
    activation: Activate
    mends: int  # whether to write only where the padding meets a filter that is not finite


@kernel
def convolve_scalar(
    team: Team, p: ScalarParameters, x: Span, weight: Span, bias: Span, residual: Span, out: Span
) -> None:
    """Compute `out = activation(convolve(x, weight) + bias + residual)`, a plane in each task."""
    planes = p.axes[0].outputs * p.groups * p.filters
    parallel(team, planes, _plane, (p, x, weight, bias, residual, out))


@inline
def _plane(
    index: int, _: Span, p: ScalarParameters, x: Span, w: Span, bias: Span, skip: Span, out: Span
) -> None:
    n, c = divmod(index, p.groups * p.filters)
    cell = stack(p.element, 1)
    if p.mends and _is_finite(p, w, c):
        return
    for i in range(p.axes[1].outputs):
        for j in range(p.axes[2].outputs):
            for k in range(p.axes[3].outputs):
                o = Index(n, i, j, k, c)
                if p.mends and not _meets_padding(p, o):
                    continue
                total = _sum(p, x, w, o)
                if address_of(bias):
                    total += _item(bias, o, p.bias, p.element)
                if address_of(skip):
                    total += _item(skip, o, p.residual, p.element)
                cell[0] = cast(0, p.element) if p.relu and total < 0 else total
                if p.activation:
                    p.activation(1, 1, Matrix(view(cell, "uint8"), 0, 0))
                advance(out, dot(o, p.out))[0] = cell[0]


@traced
def _meets_padding(p: ScalarParameters, o: Index) -> Any:
    clipped = (
        taps_inside(axis, i)[2] < axis.taps for axis, i in zip(p.axes[1:], o[1:4], strict=True)
    )
    return functools.reduce(operator.or_, clipped)


@inline
def _is_finite(p: ScalarParameters, weight: Span, f: int) -> bool:
    zero = cast(0, p.element)  # times any finite number, it stays zero
    for c in range(p.channels):
        for i in range(p.axes[1].taps):
            for j in range(p.axes[2].taps):
                for k in range(p.axes[3].taps):
                    zero *= _item(weight, (f, i, j, k, c), p.weight, p.element)
    return zero == 0


@inline
def _sum(p: ScalarParameters, x: Span, weight: Span, o: Index) -> Any:
    _, depth, height, width = p.axes
    d_tap, d, planes = taps_inside(depth, o.d)
    h_tap, h, rows = taps_inside(height, o.h)
    w_tap, w, columns = taps_inside(width, o.w)
    total, first = cast(0, p.element), o.c // p.filters * p.channels
    for c in range(p.channels):
        for i in range(planes):
            for j in range(rows):
                for k in range(columns):
                    z, y = d + i * depth.dilation, h + j * height.dilation
                    value = _item(x, (o.n, z, y, w + k * width.dilation, first + c), p.x, p.element)
                    tap = o.c, d_tap + i, h_tap + j, w_tap + k, c
                    total = fma(value, _item(weight, tap, p.weight, p.element), total)
    return total


@traced
def _item(span: Span, position: Any, strides: Any, element: str) -> Any:
    return cast(advance(span, dot(position, strides))[0], element)


def bind_scalar(p: Convolution, threads: int, *, mends: bool = False) -> Launch:
    """Make the launch, which reads every operand where it lies."""
    if not p.pixels * p.filters:
        return Launch()
    operands = p.x, p.weight, p.bias, p.residual, p.out
    x, weight, bias, residual, out = map(strides_of, operands)
    sizes = Static(p.element), p.axes, p.groups, p.channels, p.filters
    epilogue = activation_code(p.activation, p.element)
    parameters = ScalarParameters(*sizes, x, weight, bias, residual, out, *epilogue, mends)
    return convolve_scalar.bind(parameters, [(each or p.out).element for each in operands], threads)


def scalar(p: Convolution, _: Settings) -> Schedule:
    """Schedule the definition, which needs no workspace."""
    planes = p.space[0] * p.groups * p.filters
    return Schedule(3 * p.flops + 10 * p.bytes, lambda n: bind_scalar(p, n), tasks=planes)
