"""A convolution as the plans see it, without data, and its arrays as the kernels see them.

Every problem has the five axes n, d, h, w and c. A lower rank has length 1 along d and h, and the
channel order is only a matter of strides. A pixel is a place along the first four. The batch axis
is treated as space with a kernel of one tap.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from cpukernels.dispatch.cost import coarse, rounded
from cpukernels.loops.matrix import Matrix
from cpukernels.loops.window import WindowAxis
from cpukernels.ops.move.contiguous import Contiguous
from cpukernels.runtime.arrays import Result
from cpukernels.runtime.cached import cached_property
from cpukernels.simd import Span, size_of, traced


class Index(NamedTuple):
    """A number for each axis: a position, extents, or strides in bytes."""

    n: int
    d: int
    h: int
    w: int
    c: int


@traced
def index_of(pixel: Iterable[Any], c: Any) -> Index:
    """Make an `Index` from the first four numbers of `pixel`, and a channel."""
    return Index._make([*[*pixel][:4], c])


@traced
def dot(position: Any, strides: Any) -> Any:
    """Give the offset of a position."""
    return sum(i * stride for i, stride in zip(position, strides, strict=True))


class Tensor(NamedTuple):
    """An operand's element type and strides."""

    element: str
    strides: Index

    @property
    def size(self) -> int:
        return size_of(self.element)


def tensor(element: str, shape: Any, strides: Any, rank: int, channels_last: bool) -> Tensor:
    """Put an array on the five axes. An axis of length 1 gets its stride in a contiguous array."""
    missing = rank + 2 - len(shape)
    lengths, steps, dense = [1] * missing + [*shape], [0] * missing + [*strides], size_of(element)
    for axis in reversed(range(rank + 2)):
        steps[axis] = dense if lengths[axis] == 1 else steps[axis]
        dense = steps[axis] * lengths[axis]
    channel = rank + 1 if channels_last else 1
    n, *space = (step for axis, step in enumerate(steps) if axis != channel)
    c = size_of(element) if lengths[channel] == 1 else steps[channel]
    return Tensor(element, index_of([n, *[0] * (3 - rank), *space], c))


def strides_of(operand: Tensor | None) -> Index:
    """Give an operand's strides. Those of an absent one are 0, so that all its parts are null."""
    return operand.strides if operand else Index(0, 0, 0, 0, 0)


def _nominal_tensor(x: Tensor, exact: Index, nominal: Index) -> Tensor:
    """Give the strides for other extents. The axes keep their order, and any gaps between them."""
    strides, dense, step = [0] * 5, x.size, x.size
    order = sorted(range(5), key=lambda axis: 2 * abs(x.strides[axis]) + (exact[axis] > 1))
    for axis in (axis for axis in order if x.strides[axis]):
        stride = abs(x.strides[axis])
        own = step if stride == dense else step + x.size
        strides[axis] = own if x.strides[axis] > 0 else -own
        if exact[axis] > 1:
            dense, step = stride * exact[axis], own * nominal[axis]
    return Tensor(x.element, Index(*strides))


class _Fields(NamedTuple):
    results: tuple[Result, ...]
    axes: tuple[WindowAxis, ...]  # n, d, h, w
    groups: int
    channels: int
    filters: int
    element: str  # of the arithmetic
    x: Tensor
    weight: Tensor  # its axis n counts the filters
    out: Tensor
    bias: Tensor | None
    residual: Tensor | None
    copies: tuple[Contiguous | None, ...]  # for `through_copies`: a bias that the tile can load
    activation: Any
    packed: bool  # whether the weight comes from `pack_conv`, and so keeps its forms
    finite: bool  # whether the weight is known to be finite
    channel_axis: int  # of the caller's arrays, counted from the end
    exotic: bool = False


class Convolution(_Fields):
    """`out = activation(convolve(x, weight) + bias + residual)`.

    Each of the `groups` has `channels` input channels and `filters` output channels.
    """

    @cached_property
    def nominal(self) -> "Convolution":
        """The convolution that is priced, and cut into blocks, in place of all of about this size.

        Its pixels are rounded up. The sides of the usual networks, 7 times a power of 2, stay.
        """
        axes = [
            WindowAxis(near(axis.inputs), near(axis.outputs), *map(operator.index, axis[2:-1]))
            for near, axis in zip((coarse, rounded, rounded, rounded), self.axes, strict=True)
        ]
        inputs, outputs = (
            [index_of((axis[side] for axis in each), self.groups * c) for each in (self.axes, axes)]
            for side, c in enumerate((self.channels, self.filters))
        )
        return self._replace(
            results=(),
            axes=tuple(axes),
            x=_nominal_tensor(self.x, *inputs),
            out=_nominal_tensor(self.out, *outputs),
            residual=self.residual and _nominal_tensor(self.residual, *outputs),
            copies=(),
        )

    @property
    def size(self) -> int:
        return size_of(self.element)

    @property
    def space(self) -> tuple[int, ...]:
        """The output's extents along n, d, h and w."""
        return tuple(axis.outputs for axis in self.axes)

    @property
    def strides(self) -> tuple[Index, ...]:
        """Those of x, the bias after `copies`, the residual and the result."""
        bias = Index(0, 0, 0, 0, self.size if self.bias else 0)
        return self.x.strides, bias, strides_of(self.residual), self.out.strides

    @property
    def pixels(self) -> int:
        return math.prod(self.space)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def k(self) -> int:
        """The products in one sum. They are taken in the weight's order: by channel, then tap."""
        return self.channels * self.taps

    @property
    def weights(self) -> int:
        return self.groups * self.filters * self.k

    @property
    def reads_padding(self) -> bool:
        return any(axis.reads_padding for axis in self.axes)

    @property
    def channels_last(self) -> bool:
        """Whether the channels of a pixel of `x` lie closer together than the pixels of a row."""
        strides = self.x.strides
        return self.groups * self.channels > 1 and abs(strides.c) < abs(strides.w)

    @property
    def flops(self) -> int:
        return 2 * self.pixels * self.weights

    @property
    def bytes(self) -> int:
        inputs = self.channels * math.prod(axis.inputs for axis in self.axes) * self.x.size
        written = self.out.size + (self.residual.size if self.residual else 0)
        each_filter = self.pixels * written + (self.bias.size if self.bias else 0)
        return self.groups * (inputs + self.filters * each_filter) + self.weights * self.weight.size


class View(NamedTuple):
    """An array on the five axes, in a kernel: a first element and strides, in bytes."""

    data: Span
    strides: Index


class Views(NamedTuple):
    """All operands but the weight, which each algorithm reads in a form of its own."""

    x: View
    bias: View
    residual: View
    out: View


@traced
def views(strides: tuple[Index, ...], spans: tuple[Span, ...]) -> Views:
    """Join `Convolution.strides` and the operands' data."""
    return Views(*map(View, spans, strides))


@traced
def moved(view: View, position: Index) -> View:
    """Give the part of an array that starts at a position."""
    return View(view.data + dot(position, view.strides), view.strides)


@traced
def row_of(view: View, h: int) -> Matrix:
    """Give a row of an image, as pixels by channels."""
    return Matrix(view.data + h * view.strides.h, view.strides.w, view.strides.c)
