"""Arrays and dtypes as the references need them: plain, and wider than the result."""

from typing import Any

import ml_dtypes
import numpy as np

from cpukernels.formats.quantized import Quantized
from cpukernels.ops.matmul.weights import PackedQuantized
from cpukernels.runtime.arrays import Array, as_array
from cpukernels.testing.quantized import values_of

DType = np.dtype[Any]
finfo: Any = ml_dtypes.finfo  # which knows NumPy's floats too


def is_float(dtype: Any) -> bool:
    """Whether it is a real float, of NumPy's or of `ml_dtypes`."""
    return "float" in np.dtype(dtype).name


def float_dtype(x: Array) -> DType:
    """The dtype of a result that must be a float."""
    return x.dtype if is_float(x.dtype) else np.dtype(np.float64)


def work_dtype(dtype: Any) -> DType:
    """The type of the arithmetic behind a result of this dtype."""
    return np.dtype(np.float64 if np.dtype(dtype).itemsize >= 8 else np.float32)


def eps(dtype: Any) -> float:
    """The distance from 1 to the next float."""
    return float(finfo(np.dtype(dtype).newbyteorder("=")).eps)


def rounding_error(exact: Any, dtype: Any) -> Any:
    """The most that rounding `exact` once to `dtype` can change it."""
    return eps(dtype) / 2 * np.abs(exact) + float(finfo(dtype).smallest_subnormal)


def is_quantized(x: Any) -> bool:
    """Whether it is a quantised weight, packed or not."""
    return isinstance(x, Quantized | PackedQuantized)


def dense(x: Any) -> Array:
    """The values of an array, a tensor, a `Packed` or a `Quantized`, in the native byte order."""
    if is_quantized(x):
        return values_of(x if isinstance(x, Quantized) else x.quantized())
    array = as_array(x, "reference")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def double(x: Any) -> Array:
    """The same values in float64."""
    array = dense(x)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"reference: got an array of {array.dtype}, expected real numbers")
    return array.astype(np.float64, copy=False)


def has_long_double() -> bool:
    """Whether it is wider than float64. On Windows and on Apple's Arm CPUs it is not."""
    return np.dtype(np.longdouble).itemsize > 8


def wide(x: Any, dtype: Any = np.float64) -> Array:
    """The same values, in float64 for a narrower result, and in long double for a float64 one."""
    return double(x).astype(np.longdouble) if np.dtype(dtype).itemsize >= 8 else double(x)


def finite(x: Any) -> Array:
    """`x`, with 0 for NaN and infinity. They must reach the result, but not widen its bound."""
    return np.where(np.isfinite(x), x, 0)


def magnitude(x: Any) -> Array:
    """The absolute values of what is finite."""
    return np.abs(finite(x))
