"""`col2im`: a transposed convolution as one matrix product, whose columns are then spread out.

    columns[pixel, filter, tap] = x[pixel, :] @ weight[:, filter, tap]
    out[pixel * stride + tap * dilation - before, filter] += columns[pixel, filter, tap]

The weight is read once, as it lies. So this is the way for a few pixels or a large stride, where
the phases of `transposed.py` would each pack a sliver of the weight and hardly use it.
"""

import math
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.loops.tasks import parallel_range
from cpukernels.loops.window import WindowAxis
from cpukernels.ops.conv.problem import Convolution, Index, index_of
from cpukernels.ops.matmul.product import product_of
from cpukernels.ops.matmul.table import PRODUCTS
from cpukernels.ops.move.steps import Placed, Steps
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team
from cpukernels.simd import Span, address_of, advance, cdiv, inline, maximum

_MOST_BYTES = 64 << 20  # of the columns


class SpreadParameters(NamedTuple):
    """The windows slide over the outputs."""

    batch: int
    d: WindowAxis
    h: WindowAxis
    w: WindowAxis
    filters: int  # of all groups
    out: Index  # strides
    bias_stride: int


@kernel
def spread_columns(team: Team, p: SpreadParameters, columns: Span, bias: Span, out: Span) -> None:
    """A task has some filters of some items, and adds their terms in the order of the inputs."""
    parallel_range(team, p.batch * p.filters, _task, (p, columns, bias, out))


@inline
def _task(
    start: int, stop: int, _: Span, p: SpreadParameters, columns: Span, bias: Span, out: Span
) -> None:
    taps, pixels = p.d.taps * p.h.taps * p.w.taps, p.d.inputs * p.h.inputs * p.w.inputs
    for plane in range(start, stop):
        n, f = divmod(plane, p.filters)
        origin = advance(out, n * p.out.n + f * p.out.c)
        _fill(p, origin, advance(bias, f * p.bias_stride)[0] if address_of(bias) else 0)
        terms = columns + (n * pixels * p.filters + f) * taps
        for d in range(p.d.inputs):
            for h in range(p.h.inputs):
                for w in range(p.w.inputs):
                    _add_window(p, _reach(p.d, d), _reach(p.h, h), _reach(p.w, w), terms, origin)
                    terms += p.filters * taps


@inline
def _fill(p: SpreadParameters, plane: Span, value: Any) -> None:
    for d in range(p.d.outputs):
        for h in range(p.h.outputs):
            for w in range(p.w.outputs):
                advance(plane, d * p.out.d + h * p.out.h + w * p.out.w)[0] = value


@inline
def _reach(a: WindowAxis, i: int) -> tuple[int, int, int]:
    """The output that tap 0 of an input would meet, and the range of taps that meet one."""
    first = i * a.stride - a.before
    low = cdiv(-first, a.dilation) if first < 0 else 0
    is_inside = first + (a.taps - 1) * a.dilation < a.outputs
    return first, low, a.taps if is_inside else cdiv(maximum(a.outputs - first, 0), a.dilation)


@inline
def _add_window(p: SpreadParameters, d: Any, h: Any, w: Any, terms: Span, plane: Span) -> None:
    for i in range(d[1], d[2]):
        for j in range(h[1], h[2]):
            place = d[0] + i * p.d.dilation, h[0] + j * p.h.dilation, w[0]
            row = advance(plane, place[0] * p.out.d + place[1] * p.out.h + place[2] * p.out.w)
            line = terms + (i * p.h.taps + j) * p.w.taps
            for k in range(w[1], w[2]):
                advance(row, k * p.w.dilation * p.out.w)[0] += line[k]


def _cells(p: Convolution) -> int:
    return p.groups * p.filters * math.prod(axis.inputs * axis.taps for axis in p.axes)


def columns_fit(t: Any) -> str | None:
    """`col2im` is legal while its columns take little memory."""
    too_many = _cells(t.whole) * t.whole.size > _MOST_BYTES
    return f"its columns would take over {_MOST_BYTES >> 20} MiB" if too_many else None


def col2im(t: Any, steps: Steps) -> None:
    """List the steps for a `Transposed`. Each group is one product of a batch."""
    p, (x, weight, bias, out) = t.whole, t.arrays
    work, rank, channel = dtype_named(p.element), weight.ndim - 2, p.channel_axis % x.ndim
    spatial = [axis for axis in range(x.ndim) if axis != channel]

    def by_group(matrix: Placed, axis: int) -> Placed:
        """Cut an axis of a matrix into groups, which become the batch."""
        axes, (length, stride) = list(matrix.axes), matrix.axes[axis]
        axes[axis] = length // p.groups, stride
        return matrix.view([(p.groups, length // p.groups * stride), *axes])

    a = by_group(steps.reading(x, [spatial, [channel]]), 1)
    b = by_group(steps.reading(weight, [[0], range(1, rank + 2)]), 0)
    columns = steps.new((a.shape[1], p.groups * b.shape[2]), work)
    c = by_group(columns, 1)
    steps.run("matmul", PRODUCTS, product_of((), a, b, c, p.element), a, b, None, None, c)

    sums = out if out.dtype == work else steps.new(out.shape, work)
    bias = bias and steps.reading(bias, [range(bias.ndim)], work)
    n, *space = [0, *(sums.strides[axis] for axis in spatial)][-rank - 1 :]  # x may have no batch
    strides = index_of((n, *[0] * (3 - rank), *space), sums.strides[channel])
    (batch, d, h, w), filters = p.axes, p.groups * p.filters
    step = bias.strides[0] if bias and bias.size > 1 else 0
    parameters = SpreadParameters(batch.inputs, d, h, w, filters, strides, step)

    def bind(threads: int) -> Launch:
        return spread_columns.bind(parameters, [p.element] * 3, threads)

    windows = _cells(p) / math.prod(axis.taps for axis in p.axes)
    cycles = _cells(p) * (1.5 + 4 / p.axes[-1].taps) + 20 * windows + out.size
    cycles *= 2 if p.channel_axis == -1 else 1  # each filter passes over all the cache lines
    steps.add("spread", Schedule(cycles, bind, tasks=batch.inputs * filters), columns, bias, sums)
    if sums is not out:
        steps.copy(sums, out)
