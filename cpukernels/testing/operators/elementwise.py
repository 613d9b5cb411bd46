"""Elementwise operators, and conversions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from cpukernels.formats.quantized import Quantized
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.dtypes import as_dtype
from cpukernels.testing.bounds import Bounds, Expected, exactly
from cpukernels.testing.floats import dense, double, finfo, finite, float_dtype, is_float, wide

if TYPE_CHECKING:
    from cpukernels.testing.strategies import Draw


def _operand(x: Any) -> Any:
    """A Python scalar stays one, so that it takes the array's dtype."""
    return x if type(x) in (bool, int, float) else dense(x)


def ufunc(function: np.ufunc, *operands: Any, correctly_rounded: bool = False) -> Expected:
    """One of NumPy's ufuncs, on operands that were first converted as it converts them."""
    given = [_operand(x) for x in operands]
    dtype = function(*(np.ones(1, x.dtype) if hasattr(x, "dtype") else x for x in given)).dtype
    if not is_float(dtype):
        return exactly(function(*given))
    converted = [np.asarray(x).astype(dtype, copy=False) for x in given]
    if correctly_rounded:  # rounding a long double again could miss the nearest float64
        return Expected(function(*map(double, converted)), dtype)
    y = function(*(wide(x, dtype) for x in converted))
    size = abs(finite(y))
    if function is np.logaddexp:  # its two terms may cancel
        size = np.maximum(size, abs(finite(np.maximum(*map(double, converted)))))
    return Expected(y, dtype, Bounds(dtype).function(size))


def _pi(x: Array) -> Any:
    return 4 * np.arctan(x.dtype.type(1))


def _erf_and_erfc(z: Array) -> tuple[Array, Array]:
    """For z >= 0, in its own precision: a series below 2, and a continued fraction above."""
    bell, near = np.exp(-z * z) / np.sqrt(_pi(z)), z < 2
    twice_squared, series = 2 * z[near] ** 2, np.ones_like(z[near])
    for n in range(36, 0, -1):
        series *= twice_squared / (2 * n + 1)
        series += 1
    far = fraction = z[~near]
    for n in range(80, 0, -1):
        fraction = far + n / 2 / fraction
    small = np.empty_like(z)
    small[near], small[~near] = 2 * z[near] * bell[near] * series, bell[~near] / fraction
    return np.where(near, small, 1 - small), np.where(near, 1 - small, small)


def _erf(x: Array) -> Array:
    return np.copysign(_erf_and_erfc(np.abs(x).ravel())[0].reshape(x.shape), x)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x > 0, 1, small) / (1 + small)


def _gated(x: Array, gate: Array) -> Array:
    return np.where(x == -np.inf, -0.0, x * gate)


def _gelu(x: Array) -> Array:
    tail = _erf_and_erfc(np.abs(x).ravel() / np.sqrt(x.dtype.type(2)))[1].reshape(x.shape) / 2
    return _gated(x, np.where(x > 0, 1 - tail, tail))


def _gelu_tanh(x: Array) -> Array:
    return _gated(x, _sigmoid(np.sqrt(8 / _pi(x)) * (x + x * x * x * 44715 / 1000000)))


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "erf": _erf,
    "sigmoid": _sigmoid,
    "silu": lambda x: _gated(x, _sigmoid(x)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "tanh": np.tanh,
}


def special(name: str, x: Any, approximate: str = "none") -> Expected:
    """One of `FUNCTIONS`."""
    dtype = float_dtype(dense(x))
    y = FUNCTIONS[name + "_tanh" * (approximate == "tanh")](wide(x, dtype))
    return Expected(y, dtype, Bounds(dtype).function(finite(y)))


def gated(name: str, gate: Any, up: Any, approximate: str = "none") -> Expected:
    """One of `FUNCTIONS` of `gate`, times `up`."""
    dtype = float_dtype(np.empty(0, np.result_type(_operand(gate), _operand(up))))
    gate, up = (dense(x).astype(dtype) for x in (gate, up))
    activation, _, (error, _) = special(name, gate, approximate)
    y = activation * double(up)
    # An activation that underflows to 0 makes NaN of an infinite factor.
    decided = np.isfinite(double(up)) | ~(np.abs(activation) < error) | (activation == 0)
    bound = Bounds(dtype).gated(error, finite(y), finite(double(up)))
    return Expected(y, dtype, bound._replace(in_range=decided))


def relu(x: Any) -> Expected:
    return exactly(np.maximum(dense(x), np.zeros((), dense(x).dtype)))


def where(condition: Any, x: Any, y: Any) -> Expected:
    return exactly(np.where(dense(condition), _operand(x), _operand(y)))


def masked_fill(x: Any, mask: Any, value: Any) -> Expected:
    return where(mask, dense(value).astype(dense(x).dtype), dense(x))


def clip(a: Any, a_min: Any, a_max: Any, min: Any, max: Any) -> Expected:
    y = dense(a)
    for apply, limits in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        for limit in limits:
            y = y if limit is None else apply(y, _operand(limit))
    return exactly(y)


def convert(x: Any, dtype: Any, saturate: bool = False) -> Expected:
    """`convert`, and `dequantize`."""
    dtype = as_dtype("reference", dtype)
    largest = float(finfo(dtype).max) if saturate else np.inf
    return Expected(double(x).clip(-largest, largest), dtype)


def draw_unary(d: Draw) -> tuple[Any, ...]:
    if "approximate" in d.defaults:
        d.option("approximate", "none", "tanh")
    return (d.array(d.shape()),)


def draw_binary(d: Draw) -> tuple[Any, ...]:
    (x,) = draw_unary(d)
    return x, d.array(d.beside(x.shape))


def draw_where(d: Draw) -> tuple[Any, ...]:
    x, y = draw_binary(d)
    return d.tame(d.beside(x.shape), bool), x, y


def draw_masked_fill(d: Draw) -> tuple[Any, ...]:
    (x,) = draw_unary(d)
    return x, d.tame(d.beside(x.shape), bool), d.option("value", 2.0, 0.0)


def draw_clip(d: Draw) -> tuple[Any, ...]:
    for name, limit in (("a_min", 0), ("a_max", 1)):
        if not {"min", "max"} & d.fixed.keys():
            d.option(name, d.dtype.type(limit))
    return draw_unary(d)


def draw_convert(d: Draw) -> tuple[Any, ...]:
    d.flag("saturate")
    return *draw_unary(d), d.option("dtype", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def draw_dequantize(d: Draw) -> tuple[Any, ...]:
    shape = d.shape()
    codes, scale = d.tame(shape, np.uint8), d.tame(shape[:1], np.float32)
    return (Quantized.from_blocks(codes, "int8", shape, scale=scale, axis=0),)
