"""The gradients of the convolutions.

A convolution and its transpose are each other's gradient. They share that of the weight, with the
parts of `x` and `dy` exchanged.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

from cpukernels.gradients.products import with_epilogue
from cpukernels.gradients.rules import Call, Gradients, Pullback, rule
from cpukernels.loops.window import WindowAxis, paddings, sizes, window_axis
from cpukernels.ops.conv.api import PackedConv, conv1d, conv2d, conv3d
from cpukernels.ops.conv.transposed import (
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    transposed_axis,
)
from cpukernels.ops.conv.weight_gradient import WEIGHT_GRADIENT
from cpukernels.ops.reduce import api as reduce
from cpukernels.runtime.arrays import Array
from cpukernels.simd import cdiv

_CONVOLUTIONS: Any = conv1d, conv2d, conv3d
_TRANSPOSED: Any = conv_transpose1d, conv_transpose2d, conv_transpose3d
_OPTIONS = "stride", "padding", "output_padding", "dilation", "groups", "channels_last"


def _part(x: Array, space: Sequence[slice], last: bool) -> Array:
    return x[:, *space] if last else x[:, :, *space]


def _reached_by(a: WindowAxis, tap: int) -> tuple[slice, slice]:
    """The inputs that a tap reads, and the outputs for which it does."""
    offset = tap * a.dilation - a.before
    low = max(cdiv(-offset, a.stride), 0)
    high = max(min(cdiv(a.inputs - offset, a.stride), a.outputs), low)
    start = low * a.stride + offset
    return slice(start, start + (high - low) * a.stride, a.stride), slice(low, high)


def _of_weight(x: Array, dy: Array, axes: Sequence[WindowAxis], groups: int, last: bool) -> Array:
    """Here `x` is what the window slides over."""
    windows = tuple((a.taps, a.stride, a.dilation, a.before) for a in axes)
    dw = WEIGHT_GRADIENT.run((x, dy), (groups, last, windows), None, None, None)
    if any(a.reads_padding for a in axes) and math.isnan(reduce.sum(dw)):
        # An infinity in dy may have met the padding's zeros. Take each tap alone, without them.
        for taps in itertools.product(*(range(a.taps) for a in axes)):
            inputs, outputs = zip(*map(_reached_by, axes, taps), strict=True)
            a, b, plain = _part(x, inputs, last), _part(dy, outputs, last), [WindowAxis(1, 1)]
            own = _of_weight(a, b, plain * len(axes), groups, last) if b.size else 0
            dw[..., *(slice(t, t + 1) for t in taps)] = own
    return dw


def _axes(space: Sequence[int], taps: Sequence[int], options: dict[str, Any]) -> list[WindowAxis]:
    """The window's axes, as an ordinary convolution has them."""
    steps = (sizes("vjp", name, options[name], len(taps)) for name in ("stride", "dilation"))
    windows = space, taps, *steps, paddings("vjp", options["padding"], len(taps))
    if "output_padding" not in options:
        return list(map(window_axis, *windows))
    extra = sizes("vjp", "output_padding", options["output_padding"], len(taps), least=0)
    axes = map(transposed_axis, *windows, extra)
    return [a._replace(inputs=a.outputs, outputs=a.inputs) for a in axes]


def convolution_gradients(
    dy: Array, x: Array, weight: Any, wanted: Collection[str], **options: Any
) -> Gradients:
    """Those of "x" and "weight". It is transposed if it has an `output_padding`."""
    if not (x.size and math.prod(weight.shape)):
        return {}
    rank, last, found = len(weight.shape) - 2, bool(options["channels_last"]), {}
    groups = weight.groups if isinstance(weight, PackedConv) else int(options["groups"])
    x, dy = (each if each.ndim > rank + 1 else each[None] for each in (x, dy))
    axes = _axes(x.shape[1:-1] if last else x.shape[2:], weight.shape[2:], options)
    # How far the last window passes the end of what it slides over, or falls short of it.
    beyond = [(a.outputs - 1) * a.stride + a.span - a.before - a.inputs for a in axes]
    padding = [(a.before, max(n, 0)) for a, n in zip(axes, beyond, strict=True)]
    options["padding"], is_transposed = padding, options.pop("output_padding", None) is not None
    if "x" in wanted and is_transposed:
        dx = _CONVOLUTIONS[rank - 1](dy, weight, **options)
        found["x"] = _part(dx, [slice(a.outputs) for a in axes], last)
    elif "x" in wanted:
        short = [max(-n, 0) for n in beyond]
        found["x"] = _TRANSPOSED[rank - 1](dy, weight, output_padding=short, **options)
    if "weight" in wanted:
        inputs, outputs = (dy, x) if is_transposed else (x, dy)
        found["weight"] = _of_weight(inputs, outputs, axes, groups, last)
    return found


@rule(" ".join(x.__name__ for x in _CONVOLUTIONS + _TRANSPOSED), "x weight bias residual")
def _convolution(call: Call) -> tuple[Any, Pullback]:
    (x, weight, last), rank = call.get("x weight channels_last"), int(call.op.__name__[-2])
    options = {name: call.arguments[name] for name in _OPTIONS if name in call.arguments}

    def backward(dy: Array) -> Gradients:
        return convolution_gradients(dy, x, weight, call.wanted, **options)

    return with_epilogue(call, -1 if last else -rank - 1, backward)
