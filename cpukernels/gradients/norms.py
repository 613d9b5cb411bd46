"""The gradients of the norms, of softmax and its kin, and of `cross_entropy`."""

import functools
import math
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
    dx, *sums = NORM_GRADIENT.run(arrays, (count, eps, centred, 0), None, None, None)
    shape = [x.shape[i] for i in order[x.ndim - count :]]
    totals = (reduce.sum(each, 0).reshape(shape) for each in sums[: 1 + centred])
    return {"x": dx.transpose(back), **dict(zip(("weight", "bias"), totals, strict=False))}


@rule("layer_norm rms_norm", "x weight bias")
def _row_norm(call: Call) -> tuple[Any, Pullback]:
    (x, weight, axis, eps), centred = call.get("x weight axis eps"), "bias" in call.arguments
    return call.run(), lambda dy: row_norm_gradients(
        dy, x, weight, axis, float(eps), centred=centred
    )


@functools.cache
def _channel_sums(axes: tuple[int, ...]) -> Any:
    def norm_sums(dy: Any, x: Any, centre: Any, gain: Any, one: Any) -> Any:
        products = dy * ((x - centre) * gain)
        return (dy * one).sum(axes, keepdims=True), products.sum(axes, keepdims=True)

    return fuse(norm_sums)


@fuse
def norm_gradient(
    dy: Any, x: Any, centre: Any, gain: Any, weight: Any, shift: Any, slope: Any
) -> Any:
    """The formula of `ops/norm/backward.py`, with coefficients for each channel."""
    return (dy * weight - shift - (x - centre) * gain * slope) * gain


@np.errstate(all="ignore")
def channel_norm_gradients(
    dy: Array, x: Array, weight: Any, groups: int, eps: float, statistics: Any = None
) -> Gradients:
    """Those of `group_norm` or, with 0 groups, of `batch_norm` on its batch's statistics.

    The channels are axis 1, with any strides. The groups' means and gains may be given. Only a few
    numbers for each channel are worked out in NumPy, in float64.
    """
    if groups and x.flags.c_contiguous:
        arrays = x, dy, weight, statistics and statistics[1]
        dx, *sums = NORM_GRADIENT.run(arrays, (x.ndim - 2, eps, True, groups), None, None, None)
        return {"x": dx, "weight": reduce.sum(sums[0], 0), "bias": reduce.sum(sums[1], 0)}
    work, channels = np.dtype(ELEMENTS[dy.dtype.name].register), x.shape[1]
    axes = (0,) * (not groups) + tuple(range(2, x.ndim))
    grouped = (len(x), groups, channels // groups) if groups else (1, channels, 1)
    if statistics:
        mean, gain = (np.asarray(each, float).reshape(*grouped[:2], 1) for each in statistics)
    else:
        means = reduce.mean(x, axes, np.float64).reshape(grouped)
        deviations = reduce.std(x, axes, work).reshape(grouped).astype(float)
        mean = means.mean(2, keepdims=True)
        gain = 1 / np.sqrt((deviations**2 + (means - mean) ** 2).mean(2, keepdims=True) + eps)

    def by_channel(each: Any) -> Array:
        return (
            np.broadcast_to(each, grouped).astype(work).reshape(-1, channels, *[1] * (x.ndim - 2))
        )

    rest, given = (mean - mean.astype(work)) * gain, (by_channel(mean), by_channel(gain))
    plain, products = (y.reshape(grouped) for y in _channel_sums(axes)(dy, x, *given, work.type(1)))
    products, weights = (
        products - rest * plain,
        1 if weight is None else weight.reshape(grouped[1:]),
    )
    count = x.size // math.prod(grouped[:2])
    shift, slope = ((y * weights).sum(2, float, keepdims=True) / count for y in (plain, products))
    dx = norm_gradient(dy, x, *given, *map(by_channel, (weights, shift - rest * slope, slope)))
    sums = (y.sum(0, float).reshape(-1).astype(work) for y in (products, plain))
    return {"x": dx, **dict(zip(("weight", "bias"), sums, strict=True))}


@fuse
def _batch_norm(x: Any, mean: Any, var: Any, weight: Any, bias: Any, eps: float) -> Any:
    return (x - mean) * (weight / sqrt(var + eps)) + bias


@rule("group_norm batch_norm", "x mean var weight bias")
def _channel_norm(call: Call) -> tuple[Any, Pullback]:
    y, (x, weight, eps, last) = call.run(), call.get("x weight eps channels_last")

    def on_own_statistics(dy: Array) -> Gradients:
        arrays = (np.moveaxis(each, -1, 1) if last else each for each in (dy, x))
        groups = int(call.arguments.get("groups", 0))
        found = channel_norm_gradients(*arrays, weight, groups, float(eps))  # type: ignore[call-arg]
        return found | {"x": np.moveaxis(found["x"], 1, -1) if last else found["x"]}

    if call.arguments.get("mean") is None:
        return y, on_own_statistics
    names, channel = ("mean", "var", "weight", "bias"), (..., *[None] * (0 if last else x.ndim - 2))
    given = {name: 1 if (each := call.arguments[name]) is None else each[channel] for name in names}
    return y, traced(_batch_norm, {"x": x, **given, "eps": float(eps)}, call.wanted)[2]


@fuse
def _logits_gradient(
    x: Any, peak: Any, logarithm: Any, classes: Any, target: Any, scale: Any, hit: Any, share: Any
) -> Any:
    # With `hit` at 1, `expm1` would keep more digits of a sure hit, at twice the cost.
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
    return _logits_gradient(logits, peak, logarithm, *rest, 1 - smoothing, smoothing / classes)


@rule("cross_entropy", "logits")
def _cross_entropy(call: Call) -> tuple[Any, Pullback]:
    logits, targets, out, algo = call.get("logits targets out algo")
    options = checked_options(*call.get("ignore_index label_smoothing reduction"))
    targets = as_array(targets, "cross_entropy")
    y, kept = CROSS_ENTROPY.run((logits, targets), (*options, True), None, algo, None)
    y = y if out is None else copy_into("cross_entropy", out, y)
    return y, lambda dy: {"logits": cross_entropy_gradient(dy, logits, targets, options, kept)}
