"""The gradients of `matmul`, `linear` and the convolutions, with their epilogues."""

import itertools
import math
import string
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from cpukernels.gradients.formulas import traced
from cpukernels.gradients.rules import Call, Gradients, Pullback, converted, rule, summed_to
from cpukernels.loops.window import WindowAxis, paddings, sizes, window_axis
from cpukernels.ops.contract.api import einsum
from cpukernels.ops.conv.api import PackedConv, conv1d, conv2d, conv3d
from cpukernels.ops.conv.transposed import (
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    transposed_axis,
)
from cpukernels.ops.conv.weight_gradient import WEIGHT_GRADIENT
from cpukernels.ops.elementwise import api as elementwise
from cpukernels.ops.elementwise.fusion import fuse
from cpukernels.ops.index.api import take
from cpukernels.ops.matmul.activations import check_activation
from cpukernels.ops.matmul.api import linear, matmul
from cpukernels.ops.reduce import api as reduce
from cpukernels.runtime.arrays import Array
from cpukernels.simd import cdiv

_UNPACKED = 1 << 20  # weights at a time
_CONVOLUTIONS: Any = None, conv1d, conv2d, conv3d
_TRANSPOSED: Any = None, conv_transpose1d, conv_transpose2d, conv_transpose3d


def _gelu_tanh(x: Any) -> Any:
    return elementwise.gelu(x, "tanh")


_ACTIVATIONS = {
    x: fuse(getattr(elementwise, x)) for x in ("relu", "gelu", "silu", "sigmoid", "tanh")
}
_ACTIVATIONS["gelu_tanh"] = fuse(_gelu_tanh)


def _broadcast_product(left: Array, right: Array, shape: tuple[int, ...]) -> Array:
    """`left @ right`, summed to a shape. The batch axes that it lacks join the inner one."""
    if left.shape[:-2] == right.shape[:-2] == shape[:-2] or (
        shape[:-2] in (left.shape[:-2], right.shape[:-2])
        and 2 in (left.ndim, right.ndim)
        and len(shape) > 2
    ):
        return matmul(left, right)

    def named(own: tuple[int, ...], core: str) -> tuple[str, list[int]]:
        batch = [(string.ascii_uppercase[-i], n) for i, n in enumerate(own[-3::-1]) if n != 1][::-1]
        return "".join(x for x, _ in batch) + core, [*(n for _, n in batch), *own[-2:]]

    (a, a_shape), (b, b_shape), (c, _) = map(
        named, (left.shape, right.shape, shape), ("ik", "kj", "ij")
    )
    return einsum(f"{a},{b}->{c}", left.reshape(a_shape), right.reshape(b_shape))


@rule("matmul", "a b")
def _matmul(call: Call) -> tuple[Any, Pullback]:
    y, (a, b) = call.run(), call.get("a b")

    def backward(dy: Array) -> Gradients:
        left, right = a if a.ndim > 1 else a.reshape(1, -1), b if b.ndim > 1 else b[:, None]
        dy = dy if b.ndim > 1 else dy[..., None]
        dy = dy if a.ndim > 1 else dy[..., None, :]
        if type(a) is not np.ndarray:  # sparse
            return {"b": summed_to(matmul(left.T, dy), right.shape)}
        factors = {"a": (dy, right.mT, left.shape), "b": (left.mT, dy, right.shape)}
        return {name: _broadcast_product(*factors[name]) for name in call.wanted}

    return y, backward


def _with_epilogue(call: Call, channels: int, product: Pullback) -> tuple[Any, Pullback]:
    """Run a product, and put the gradients of the activation, bias and residual around its own."""
    activation, residual = call.arguments.get("activation"), call.arguments.get("residual")
    through = None
    if activation is None or not call.wanted:
        y = call.run()
    elif isinstance(activation, str) and activation == "relu":  # its result tells its slope
        y = call.run()
        through = traced(_ACTIVATIONS["relu"], {0: call.kept(y)}, [0])[2]
    else:
        check_activation(call.op.__name__, activation)
        function, z = _ACTIVATIONS.get(activation, activation), call.run(activation=None, out=None)
        trace, inputs, through = traced(function, {0: z}, [0])
        y = function.run(trace, inputs, call.arguments["out"], None)
        y = (
            converted(y[0] if type(y) is tuple else y, z.dtype)
            if call.arguments["out"] is None
            else y
        )

    def backward(dy: Array) -> Gradients:
        if through and (dy := through(dy).get(0)) is None:  # type: ignore[assignment]
            return {}
        found = product(dy)
        if "bias" in call.wanted:
            others = tuple(i for i in range(dy.ndim) if i != channels % dy.ndim)
            found["bias"] = summed_to(reduce.sum(dy, others), call.arguments["bias"].shape)
        if "residual" in call.wanted:
            found["residual"] = summed_to(dy, residual.shape)  # type: ignore[union-attr]
        return found

    return y, backward


def _through_packed(dy: Array, weight: Any) -> Array:
    """`dy @ weight`, with some rows of a packed or quantised weight expanded at a time."""
    (rows, columns), dx = weight.shape, None
    step = max(_UNPACKED // max(columns, 1), 1)
    for start in range(0, rows, step):
        block = take(weight, np.arange(start, min(start + step, rows)), 0)
        dx = linear(dy[..., start : start + step], block.T, residual=dx, out=dx)
    return np.asarray(dx)


@rule("linear", "x weight bias residual")
def _linear(call: Call) -> tuple[Any, Pullback]:
    x, weight = call.get("x weight")

    def backward(dy: Array) -> Gradients:
        found, rows = {}, math.prod(dy.shape[:-1])
        if "x" in call.wanted:
            is_plain = type(weight) is np.ndarray
            found["x"] = linear(dy, weight.T) if is_plain else _through_packed(dy, weight)
        if "weight" in call.wanted:
            found["weight"] = linear(dy.reshape(rows, -1).T, x.reshape(rows, x.shape[-1]).T)
        return found

    return _with_epilogue(call, -1, backward)


def _weight_gradient(
    x: Array, dy: Array, axes: Sequence[WindowAxis], groups: int, last: bool
) -> Array:
    """Here `x` is what the window slides over."""
    dw = WEIGHT_GRADIENT.run((x, dy), (groups, last, tuple(a[2:6] for a in axes)), None, None, None)
    if any(a.reads_padding for a in axes) and math.isnan(reduce.sum(dw)):
        # An infinity in dy may have met the padding's zeros. Take each tap alone, without them.
        for taps in itertools.product(*(range(a.taps) for a in axes)):
            inputs, outputs = zip(*map(_reached_by, axes, taps), strict=True)
            parts = (
                y[:, *own] if last else y[:, :, *own] for y, own in ((x, inputs), (dy, outputs))
            )
            cells, steps = [*parts], [WindowAxis(1, 1)] * len(axes)
            own = _weight_gradient(*cells, steps, groups, last) if cells[1].size else 0  # type: ignore[call-arg]
            dw[..., *(slice(t, t + 1) for t in taps)] = own
    return dw


def _reached_by(a: WindowAxis, tap: int) -> tuple[slice, slice]:
    """The inputs that a tap reads, and the outputs for which it does."""
    offset = tap * a.dilation - a.before
    low = max(cdiv(-offset, a.stride), 0)
    high = max(min(cdiv(a.inputs - offset, a.stride), a.outputs), low)
    start = low * a.stride + offset
    return slice(start, start + (high - low) * a.stride, a.stride), slice(low, high)


def convolution_gradients(
    dy: Array, x: Array, weight: Any, wanted: Collection[str], **options: Any
) -> Gradients:
    """The gradients of "x" and "weight". It is transposed if it has an `output_padding`.

    A convolution and its transpose are each other's gradient, and share that of the weight.
    """
    if not (x.size and math.prod(weight.shape)):
        return {}
    op, rank, last = "vjp", len(weight.shape) - 2, bool(options["channels_last"])
    groups = weight.groups if isinstance(weight, PackedConv) else int(options["groups"])
    x, dy = (each if each.ndim > rank + 1 else each[None] for each in (x, dy))
    space = slice(1, -1) if last else slice(2, None)
    strides, dilations = (sizes(op, name, options[name], rank) for name in ("stride", "dilation"))
    windows = (
        x.shape[space],
        weight.shape[2:],
        strides,
        dilations,
        paddings(op, options["padding"], rank),
    )
    keywords = {"stride": strides, "dilation": dilations, "groups": groups, "channels_last": last}
    is_transposed, found = "output_padding" in options, {}
    if is_transposed:
        turned = map(
            transposed_axis,
            *windows,
            sizes(op, "output_padding", options["output_padding"], rank, 0),
        )
        axes = [a._replace(inputs=a.outputs, outputs=a.inputs) for a in turned]
    else:
        axes = list(map(window_axis, *windows))
    # How far the last window passes the end of what it slides over, or falls short of it.
    beyond = [(a.outputs - 1) * a.stride + a.span - a.before - a.inputs for a in axes]
    keywords["padding"] = [(a.before, max(n, 0)) for a, n in zip(axes, beyond, strict=True)]
    if "x" in wanted and is_transposed:
        own = [slice(a.outputs) for a in axes]
        dx = _CONVOLUTIONS[rank](dy, weight, **keywords)
        found["x"] = dx[:, *own] if last else dx[:, :, *own]
    elif "x" in wanted:
        short = [max(-n, 0) for n in beyond]
        found["x"] = _TRANSPOSED[rank](dy, weight, output_padding=short, **keywords)
    if "weight" in wanted:
        found["weight"] = _weight_gradient(
            *((dy, x) if is_transposed else (x, dy)),
            axes,
            groups,
            last,
        )
    return found


_OPTIONS = "stride", "padding", "output_padding", "dilation", "groups", "channels_last"


@rule(
    " ".join(x.__name__ for x in (*_CONVOLUTIONS[1:], *_TRANSPOSED[1:])), "x weight bias residual"
)
def _convolution(call: Call) -> tuple[Any, Pullback]:
    (x, weight, last), rank = call.get("x weight channels_last"), int(call.op.__name__[-2])
    options = {name: call.arguments[name] for name in _OPTIONS if name in call.arguments}

    def backward(dy: Array) -> Gradients:
        return convolution_gradients(dy, x, weight, call.wanted, **options)

    return _with_epilogue(call, -1 if last else -rank - 1, backward)
