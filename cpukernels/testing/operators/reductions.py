"""Reductions, norms and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from cpukernels.runtime.arrays import Array
from cpukernels.testing.bounds import Bound, Bounds, Expected, exactly
from cpukernels.testing.floats import (
    dense,
    double,
    finite,
    float_dtype,
    is_float,
    magnitude,
    wide,
    work_dtype,
)

if TYPE_CHECKING:
    from cpukernels.testing.strategies import Draw


def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim) if axis is None else sorted(normalize_axis_tuple(axis, ndim)))


def _rows(x: Any, axis: Any, dtype: Any) -> tuple[Array, tuple[int, ...]]:
    """`x` widened, and its reduced axes. They lie last in memory, where NumPy adds pairwise."""
    x = wide(x, dtype)
    axes = _axes(axis, x.ndim)
    last = range(-len(axes), 0)
    return np.moveaxis(np.asarray(np.moveaxis(x, axes, last), order="C"), last, axes), axes


def _centred(x: Array, axes: tuple[int, ...], mean: Any = np.mean) -> Array:
    for _ in range(2):  # the second time takes out the rounding of the first mean
        x = x - mean(x, axes, keepdims=True)
    return x


def _product(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """With the exponents kept apart, so that only the result can overflow."""
    x, exponents = np.frexp(x)
    total = exponents.sum(axes, np.int64, keepdims=True)
    for axis in axes:
        while x.shape[axis] > 1:
            x, exponents = np.frexp(np.multiply.reduceat(x, range(0, x.shape[axis], 512), axis))
            total = total + exponents.sum(axes, np.int64, keepdims=True)
    y = np.ldexp(x.prod(axes, keepdims=True), total.clip(-(2**20), 2**20).astype(np.intc))
    return y if keepdims else y.squeeze(axes)


def reduction(name: str, a: Any, axis: Any, dtype: Any, **options: Any) -> Expected:
    """`sum`, `mean`, `var`, `std`, `prod` or `cumsum`."""
    x, function = dense(a), getattr(np, name)
    if dtype is None:
        dtype = float_dtype(x) if name in ("mean", "var", "std") else x.dtype
        if not is_float(dtype):
            return exactly(function(x, axis, **options))
    elif not is_float(dtype):
        return exactly(function(x, axis, dtype, **options))
    x, axes = _rows(double(x).astype(work_dtype(dtype)), axis, dtype)
    dtype, bounds, n = np.dtype(dtype), Bounds(dtype), math.prod(x.shape[i] for i in axes)
    if name == "prod":
        y = _product(x, axes, **options)
        return Expected(y, dtype, bounds.prod(finite(y), n))
    if name in ("var", "std"):
        y = function(_centred(x, axes), axis, **options)
        return Expected(y, dtype, bounds.var(finite(y)))
    y = function(x, axis, **options)
    if name == "cumsum":
        size = np.cumsum(magnitude(x), axis)
        if dtype.itemsize == 8:
            return Expected(y, dtype, bounds.cumsum_of_float64(size))
        return Expected(y, dtype, bounds.cumsum(finite(y), size, n))
    size = np.sum(magnitude(x), axis, **options)
    return Expected(y, dtype, bounds.sum(size) if name == "sum" else bounds.mean(size, n))


def skipping_nan(name: str, a: Any, axis: Any, dtype: Any, **options: Any) -> Expected:
    """`nansum`, `nanmean`, `nanvar` or `nanstd`."""
    if not is_float(dense(a).dtype):
        return reduction(name[3:], a, axis, dtype, **options)
    dtype = np.dtype(dense(a).dtype if dtype is None else dtype)
    (x, axes), function, bounds = _rows(a, axis, dtype), getattr(np, name), Bounds(dtype)
    if name in ("nanvar", "nanstd"):
        y = function(np.where(np.isinf(x), x, _centred(x, axes, np.nanmean)), axis, **options)
        y = np.where(np.isinf(x).any(axis, keepdims=options["keepdims"]), np.nan, y)
        return Expected(y, dtype, bounds.var(finite(y)))
    y, size = function(x, axis, **options), np.sum(magnitude(x), axis, **options)
    n = np.maximum(np.sum(x == x, axis, **options), 1)
    return Expected(y, dtype, bounds.sum(size) if name == "nansum" else bounds.mean(size, n))


def quantile(
    a: Any, q: Any, axis: Any, overwrite_input: bool, method: Any, keepdims: bool
) -> Expected:
    """Rows with an infinity, where NumPy may give NaN, are not compared."""
    x, dtype = double(a), float_dtype(np.empty(0, np.result_type(dense(a), q)))
    peak = np.max(np.abs(np.nan_to_num(x, posinf=np.inf, neginf=np.inf)), axis, keepdims=keepdims)
    y = np.quantile(x, q, axis, method=method, keepdims=keepdims)
    return Expected(y, dtype, Bounds(dtype).quantile(finite(y), peak, x.size // max(peak.size, 1)))


def median(a: Any, axis: Any, overwrite_input: bool, keepdims: bool) -> Expected:
    return quantile(a, 0.5, axis, overwrite_input, "linear", keepdims)


def selection(function: Callable[..., Any], a: Any, *args: Any, **options: Any) -> Expected:
    """One of NumPy's functions that only compare: the result is some values, or their places."""
    x = dense(a)
    y = np.asarray(function(double(x) if is_float(x.dtype) else x, *args, **options))
    return Expected(y, x.dtype if is_float(y.dtype) else y.dtype)


def _along(parameter: Any, shape: tuple[int, ...], axes: tuple[int, ...], dtype: Any) -> Any:
    """A weight or bias, shaped to broadcast."""
    spread = [n if i in axes else 1 for i, n in enumerate(shape)]
    return None if parameter is None else wide(parameter, dtype).reshape(spread)


def _affine(plain: Expected, axes: tuple[int, ...], weight: Any, bias: Any) -> Expected:
    y, dtype, (error, in_range) = plain
    weight, bias = (_along(each, np.shape(y), axes, dtype) for each in (weight, bias))
    if weight is not None:
        y, error = y * weight, Bounds(dtype).weighted(error, finite(y), finite(weight)).error
    if bias is not None:
        y, error = y + bias, Bounds(dtype).biased(error, finite(bias)).error
    return Expected(y, dtype, Bound(error, in_range))


def layer_norm(
    x: Any, weight: Any, bias: Any = None, *, eps: float, axis: Any, centred: bool = True
) -> Expected:
    """`layer_norm` or, unless `centred`, `rms_norm`."""
    dtype = float_dtype(dense(x))
    x, axes = _rows(x, axis, dtype)
    x = _centred(x, axes) if centred else x
    deviation = np.sqrt(np.mean(x * x, axes, keepdims=True) + eps)
    y = x / deviation
    error, _ = (Bounds(dtype).layer_norm if centred else Bounds(dtype).rms_norm)(finite(y))
    return _affine(Expected(y, dtype, Bound(error, deviation != 0)), axes, weight, bias)


def group_norm(
    x: Any, groups: int, weight: Any, bias: Any, eps: float, channels_last: bool
) -> Expected:
    axis = dense(x).ndim - 1 if channels_last else 1
    x = np.moveaxis(dense(x), axis, 1)
    rows = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    y, dtype, bound = layer_norm(rows, None, eps=eps, axis=-1)
    y, *parts = (
        np.moveaxis(np.broadcast_to(each, rows.shape).reshape(x.shape), 1, axis)
        for each in (y, *bound)
    )
    return _affine(Expected(y, dtype, Bound(*parts)), (axis,), weight, bias)


def batch_norm(
    x: Any, mean: Any, var: Any, weight: Any, bias: Any, eps: float, channels_last: bool
) -> Expected:
    x = dense(x)
    dtype, axes = float_dtype(x), (x.ndim - 1 if channels_last else 1,)
    if mean is None:
        others = tuple(i for i in range(x.ndim) if i not in axes)
        return _affine(layer_norm(x, None, eps=eps, axis=others), axes, weight, bias)
    mean, var, weight = (_along(each, x.shape, axes, np.float64) for each in (mean, var, weight))
    gain = (1 if weight is None else weight) / np.sqrt(var + eps)
    y = (wide(x, dtype) - mean) * gain
    bound = Bounds(dtype).batch_norm(finite(y), np.where(gain == 0, 1, abs(gain)))
    return _affine(Expected(y, dtype, bound), axes, None, bias)


def softmax(name: str, x: Any, axis: Any, keepdims: bool = False) -> Expected:
    """`softmax`, `log_softmax` or `logsumexp`."""
    dtype = float_dtype(dense(x))
    x, axes = _rows(x, axis, dtype)
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    weights = np.exp(x - peak)
    total = weights.sum(axes, keepdims=True)
    if name == "softmax":
        y = weights / total
        error, _ = Bounds(dtype).softmax(finite(y), finite(peak - x))
        return Expected(y, dtype, Bound(np.where(x == -np.inf, 0, error)))
    if name == "log_softmax":
        y = x - peak - np.log(total)
    else:
        y = np.where(np.isfinite(peak), peak + np.log(total), peak)
        y = y if keepdims else y.squeeze(axes)
    return Expected(y, dtype, Bounds(dtype).log_softmax(finite(y)))


def cross_entropy(
    logits: Any, targets: Any, ignore_index: int, label_smoothing: float, reduction: str
) -> Expected:
    (logarithms, dtype, _), targets = softmax("log_softmax", logits, -1), dense(targets)
    counts = targets != ignore_index
    places = np.where(counts, targets, 0).astype(np.intp)[..., None]
    y = -(1 - label_smoothing) * np.take_along_axis(logarithms, places, -1)[..., 0]
    y = np.where(counts, y - label_smoothing * logarithms.mean(-1) if label_smoothing else y, 0)
    error, in_range = Bounds(dtype).cross_entropy(finite(y), logarithms.shape[-1])
    if reduction == "none":
        return Expected(y, dtype, Bound(error, in_range))
    share = 1 / np.float64(counts.sum()) if reduction == "mean" else 1
    return Expected(y.sum() * share, dtype, Bound(finite(error.sum() * share), np.all(in_range)))


def draw_reduction(d: Draw, *, several: bool = True, least: int = 0) -> tuple[Any, ...]:
    """`several` axes may be reduced, and each holds at `least` so many values."""
    d.axis(several=several)
    if "keepdims" in d.defaults:
        d.flag("keepdims")
    if "ddof" in d.defaults:
        d.option("ddof", 0, 1)
    return (d.array(d.shape(least)),)


def draw_quantile(d: Draw) -> tuple[Any, ...]:
    d.option("method", "linear", "lower", "nearest", "midpoint", "hazen")
    return *draw_reduction(d, least=1), d.option("q", 0.5, 0.3, 0.0, 1.0)


def draw_cross_entropy(d: Draw) -> tuple[Any, ...]:
    d.option("label_smoothing", 0.0, 0.1)
    d.option("reduction", "mean", "sum", "none")
    ignored, rows, classes = d.option("ignore_index", -100, 0), d.batch(d.ndim - 1), d.side(300, 1)
    targets = d.indices(rows, classes)
    return d.array((*rows, classes)), d.arranged(np.where(targets < 0, ignored, targets))


def _draw_affine(d: Draw, shape: tuple[int, ...]) -> None:
    d.option("eps", 1e-5, 0.5)
    for name in ("weight", "bias"):
        if name in d.defaults:
            d.option(name, lambda: d.tame(shape))


def draw_layer_norm(d: Draw) -> tuple[Any, ...]:
    axes, shape = _axes(d.axis(several=True), d.ndim), d.shape()
    _draw_affine(d, tuple(shape[i] for i in axes))
    return (d.array(shape),)


def _draw_channels(d: Draw, channels: int) -> Array:
    _draw_affine(d, (channels,))
    space = [*d.batch(d.ndim - 3), d.side(70)] if d.ndim > 2 else []
    return d.array(
        (d.few(), *([*space, channels] if d.flag("channels_last") else [channels, *space]))
    )


def draw_group_norm(d: Draw) -> tuple[Any, ...]:
    groups = d.option("groups", lambda: d.few(5, 1))
    return _draw_channels(d, groups * d.few(17, 1)), groups


def draw_batch_norm(d: Draw) -> tuple[Any, ...]:
    shape = (d.few(70),)
    return _draw_channels(d, *shape), d.array(shape, ()), np.abs(d.array(shape, ()))
