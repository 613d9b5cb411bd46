"""A window that slides along an axis, and the options that describe it: convolutions, pools, blurs.

    padded input    . . a b c d e f .       before = 2, inputs = 6, after = 1
    output 0        0   1   2               taps = 3, dilation = 2: a span of 5
    output 1              0   1   2         stride = 3

Each check gives plain Python values, so that dispatch can remember a call by them.
"""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from cpukernels.runtime.options import whole_between
from cpukernels.simd import cdiv, inline, maximum

T = TypeVar("T")
PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
AxisPadding = tuple[int, int] | Literal["same"]

LARGEST = 2**31 - 1  # of any option, so that the product of two fits 64 bits


class WindowAxis(NamedTuple):
    """Along one axis, tap t of output i reads input `i * stride + t * dilation - before`."""

    inputs: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0  # the padding that was asked for; the last window may end short of it

    @property
    def span(self) -> int:
        """The inputs from a window's first tap to its last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def reads_padding(self) -> bool:
        end = (self.outputs - 1) * self.stride + self.span - self.before
        return self.before > 0 or end > self.inputs

    def simplified(self) -> "WindowAxis":
        """Drop a stride or a dilation that has no effect."""
        stride, dilation = self.stride if self.outputs > 1 else 1, self.dilation
        return self._replace(stride=stride, dilation=dilation if self.taps > 1 else 1)


def window_axis(
    inputs: int, taps: int, stride: int, dilation: int, padding: AxisPadding, ceil: bool = False
) -> WindowAxis:
    """Count the windows along an axis. `outputs` is less than 1 if none fits.

    "same" pads so that there are `ceil(inputs / stride)`. With `ceil`, the last window may overhang
    the padding, as long as it does not start past the input.
    """
    span = (taps - 1) * dilation + 1
    if padding == "same":
        padding = halves(max((cdiv(inputs, stride) - 1) * stride + span - inputs, 0))
    before, after = padding
    slack = before + inputs + after - span
    outputs = 1 + (cdiv(slack, stride) if ceil else slack // stride)
    if ceil and (outputs - 1) * stride >= before + inputs:
        outputs -= 1
    return WindowAxis(inputs, outputs, taps, stride, dilation, before, after)


@inline
def taps_inside(axis: WindowAxis, output: int) -> tuple[int, int, int]:
    """Find an output's taps that read no padding: the first one, its input, and their number.

    The number is 0 or less if there are none. Only a window at an edge pays for a division.
    """
    start, step, taps = output * axis.stride - axis.before, axis.dilation, axis.taps
    if start + (taps - 1) * step >= axis.inputs:
        taps = cdiv(maximum(axis.inputs - start, 0), step)
    if start < 0:
        skipped = cdiv(-start, step)
        return skipped, start + skipped * step, taps - skipped
    return 0, start, taps


def five_axes(values: tuple[int, ...], rank: int, last: bool, missing: int) -> tuple[int, ...]:
    """A shape or strides in the order NCDHW, with `missing` for each axis that is not there."""
    item, *rest = (missing, *values)[-rank - 2 :]
    channel, *space = (rest[-1], *rest[:-1]) if last else rest
    return item, channel, *[missing] * (3 - rank), *space


def halves(total: int) -> tuple[int, int]:
    """Split a padding into (before, after). An odd element goes after, as in PyTorch."""
    return total // 2, total - total // 2


def is_sequence(value: Any) -> bool:
    """Whether an option holds several values."""
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def per_axis(
    op: str, name: str, value: Any, rank: int, check: Callable[..., T], *limits: Any
) -> tuple[T, ...]:
    """Give `check(op, name, x, *limits)` for each of `rank` axes. One value serves them all."""
    values = value if is_sequence(value) else (value,)
    if len(values) not in (1, rank):
        expected = f"1 or {rank}" if rank > 1 else "1"
        if name == "padding" and (rank, len(values)) == (1, 2):
            expected += f"; one (before, after) pair is [{reprlib.repr(value)}]"
        raise ValueError(f"{op}: {name} has {len(values)} values, expected {expected}")
    return tuple([check(op, name, x, *limits) for x in values]) * (rank // len(values))


def sizes(op: str, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """Check an option such as `stride`, which has an integer for each axis."""
    return per_axis(op, name, value, rank, whole_between, least, LARGEST)


def paddings(op: str, padding: Any, rank: int) -> tuple[AxisPadding, ...]:
    """Check `padding`: "valid", "same", a number, or for each axis a number or a pair."""
    if not isinstance(padding, str):
        return per_axis(op, "padding", padding, rank, _sides)
    if padding not in ("valid", "same"):
        raise ValueError(f"{op}: padding must be 'valid', 'same' or integers, got {padding!r}")
    return ("same" if padding == "same" else (0, 0),) * rank


def _sides(op: str, name: str, value: Any) -> tuple[int, int]:
    if is_sequence(value) and len(value) != 2:
        raise ValueError(f"{op}: {name} must hold a number or a (before, after) pair for each axis")
    before, after = sizes(op, name, value, 2, least=0)
    return before, after
