"""The gradients of the norms, of softmax and its kin, and of `cross_entropy`."""

from typing import Any

import numpy as np

from cpukernels.gradients.formulas import traced
from cpukernels.gradients.rules import Call, Gradients, Pullback, converted, rule
from cpukernels.ops.elementwise.api import exp, multiply, sqrt, where
from cpukernels.ops.elementwise.fusion import fuse
from cpukernels.ops.elementwise.reductions import count_nonzero
from cpukernels.ops.index.api import copy_into
from cpukernels.ops.norm.api import softmax
from cpukernels.ops.norm.backward import NORM_GRADIENT, SOFTMAX_GRADIENT
from cpukernels.ops.norm.backward_columns import COLUMN_GRADIENT
from cpukernels.ops.norm.cross_entropy import CROSS_ENTROPY, checked_options
from cpukernels.ops.reduce import api as reduce
from cpukernels.ops.reduce.problem import plain_axis, split_axes
from cpukernels.runtime.arrays import Array, as_array
from cpukernels.simd import ELEMENTS


def _rows_last(x: Array, axis: Any) -> tuple[list[int], list[int], int]:
    """Give the order that puts the reduced axes last, the order back, and their number."""
    kept, reduced = split_axes("vjp", plain_axis("vjp", axis), x.ndim)
    order = kept + reduced
    return order, [order.index(i) for i in range(x.ndim)], len(reduced)


def softmax_gradient(dy: Array, y: Array, axis: Any, *, is_log: bool) -> Array:
    """That of `softmax` or `log_softmax`, from its result."""
    order, back, count = _rows_last(y, axis)
    arrays = y.transpose(order), dy.transpose(order)
    return SOFTMAX_GRADIENT.run(arrays, (count, not is_log), None, None, None).transpose(back)


@rule("softmax log_softmax", "x")
def _softmax(call: Call) -> tuple[Any, Pullback]:
    kept, axis = call.kept(y := call.run()), call.arguments["axis"]
    return y, lambda dy: {"x": softmax_gradient(dy, kept, axis, is_log=call.op is not softmax)}


@rule("logsumexp", "x")
def _logsumexp(call: Call) -> tuple[Any, Pullback]:
    x, axis = call.get("x axis")

    def backward(dy: Array) -> Gradients:
        kept = split_axes("vjp", plain_axis("vjp", axis), x.ndim)[0]
        weights = np.asarray(softmax(x, axis))
        each = dy.reshape([n if i in kept else 1 for i, n in enumerate(x.shape)])
        return {"x": multiply(weights, each, out=weights)}

    return call.run(), backward


def row_norm_gradients(
    dy: Array, x: Array, weight: Any, axis: Any, eps: float, *, centred: bool, gains: Any = None
) -> Gradients:
    """Those of `layer_norm` or `rms_norm`. Each row's `1 / sqrt(var + eps)` may be given."""
    order, back, count = _rows_last(x, axis)
    arrays = x.transpose(order), dy.transpose(order), weight, gains
    dx, *sums = NORM_GRADIENT.run(arrays, (count, eps, centred, None), None, None, None)
    shape = [x.shape[i] for i in order[x.ndim - count :]]
    totals = (reduce.sum(each, 0).reshape(shape) for each in sums[: 1 + centred])
    return {"x": dx.transpose(back), **dict(zip(("weight", "bias"), totals, strict=False))}


@rule("layer_norm rms_norm", "x weight bias")
def _row_norm(call: Call) -> tuple[Any, Pullback]:
    (x, weight, axis, eps), centred = call.get("x weight axis eps"), "bias" in call.arguments
    return call.run(), lambda dy: row_norm_gradients(
        dy, x, weight, axis, float(eps), centred=centred
    )


def channel_norm_gradients(
    dy: Array, x: Array, weight: Any, groups: int, eps: float, gains: Any = None
) -> Gradients:
    """Those of `group_norm` or, with 0 groups, of `batch_norm` on its batch's statistics.

    The channels are axis 1, with any strides. Each group's `1 / sqrt(var + eps)` may be given.
    """
    space = range(2, x.ndim)
    if all(abs(x.strides[1]) < abs(x.strides[i]) or x.shape[i] == 1 for i in space):
        arrays = x.transpose(0, *space, 1), dy.transpose(0, *space, 1), weight, gains
        dx, *sums = COLUMN_GRADIENT.run(arrays, (eps, groups), None, None, None)
        dx = dx.transpose(0, -1, *range(1, x.ndim - 1))
    else:
        options = len(space), eps, True, groups
        dx, *sums = NORM_GRADIENT.run((x, dy, weight, gains), options, None, None, None)
    return {"x": dx, "weight": reduce.sum(sums[0], 0), "bias": reduce.sum(sums[1], 0)}


@fuse
def _batch_norm(x: Any, mean: Any, var: Any, weight: Any, bias: Any, eps: float) -> Any:
    return (x - mean) * (weight / sqrt(var + eps)) + bias


@rule("group_norm batch_norm", "x mean var weight bias")
def _channel_norm(call: Call) -> tuple[Any, Pullback]:
    y, (x, weight, eps, last) = call.run(), call.get("x weight eps channels_last")

    def on_own_statistics(dy: Array) -> Gradients:
        dy, first = (np.moveaxis(each, -1, 1) if last else each for each in (dy, x))
        groups = int(call.arguments.get("groups", 0))
        found = channel_norm_gradients(dy, first, weight, groups, float(eps))
        return found | {"x": np.moveaxis(found["x"], 1, -1) if last else found["x"]}

    if call.arguments.get("mean") is None:
        return y, on_own_statistics
    names, channel = ("mean", "var", "weight", "bias"), (..., *[None] * (0 if last else x.ndim - 2))
    given = {name: 1 if (each := call.arguments[name]) is None else each[channel] for name in names}
    return y, traced(_batch_norm, {"x": x, **given, "eps": float(eps)}, call.wanted).pullback


@fuse
def logits_gradient(
    x: Any, peak: Any, logarithm: Any, classes: Any, target: Any, scale: Any, hit: Any, share: Any
) -> Any:
    """A row's probabilities less its smoothed target. A target of -1 is ignored."""
    gradient = exp(x - peak - logarithm) - share
    return where(target < 0, 0, where(classes == target, gradient - hit, gradient) * scale)


def cross_entropy_gradient(
    dy: Array, logits: Array, targets: Array, options: Any, kept: Any = None
) -> Array:
    """That of the logits. If no peaks and logarithms were `kept`, they are a `log_softmax`."""
    (ignored, smoothing, reduction), classes = options, logits.shape[-1]
    work, counts = np.dtype(ELEMENTS[logits.dtype.name].register), targets != ignored
    scale = converted(dy, work) / (max(int(count_nonzero(counts)), 1) if reduction == "mean" else 1)
    index = np.int32 if classes < 2**31 else np.int64
    own = np.where(counts, targets.astype(index), -1)[..., None]
    peak, logarithm = (0.0, 0.0) if kept is None else (kept[..., :1], kept[..., 1:])
    rest = np.arange(classes, dtype=index), own, np.asarray(scale)[..., None]
    return logits_gradient(logits, peak, logarithm, *rest, 1 - smoothing, smoothing / classes)


@rule("cross_entropy", "logits")
def _cross_entropy(call: Call) -> tuple[Any, Pullback]:
    logits, targets, out, algo = call.get("logits targets out algo")
    options = checked_options(*call.get("ignore_index label_smoothing reduction"))
    targets = as_array(targets, "cross_entropy")
    y, kept = CROSS_ENTROPY.run((logits, targets), (*options, True), None, algo, None)
    y = y if out is None else copy_into("cross_entropy", out, y)
    return y, lambda dy: {"logits": cross_entropy_gradient(dy, logits, targets, options, kept)}
