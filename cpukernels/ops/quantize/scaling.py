"""Finding the scales of the affine formats from the range of their values."""

from typing import Any

import numpy as np

from cpukernels.formats.affine import CODES, Grid
from cpukernels.ops.reduce import api as reductions
from cpukernels.runtime.arrays import Array, element_of

_FLOAT32 = np.finfo(np.float32)


def readable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which kernels read such values."""
    return dtype if "float" in (element_of(dtype) or "") else np.dtype(np.float32)


def not_finite(op: str, name: str) -> ValueError:
    """The error for values that no code stands for."""
    return ValueError(f"{op}: {name} must be finite as float32, but holds NaN or infinity")


def too_large(format: str) -> ValueError:
    """The error for a block whose scale no float16 holds."""
    return ValueError(f"quantize: x is too large for {format}: a scale overflows float16")


def _extreme(reduce: Any, x: Array, grid: Grid) -> Array:
    (outer, length, inner), block = grid.folded, grid.block
    x = x.reshape(outer, length, inner)
    if block is None:
        return reduce(x, (0, 2))
    count, rest = divmod(length, block)
    parts = [reduce(x[:, : count * block].reshape(outer, count, block, inner), 2)] if count else []
    parts += [reduce(x[:, count * block :], 1, keepdims=True)] if rest else []
    return np.concatenate(parts, axis=1)


def value_range(op: str, name: str, x: Array, grid: Grid) -> tuple[Array, Array]:
    """The least and the greatest value for each scale, widened to hold 0. `x` is contiguous."""
    if not x.size:
        return np.zeros(grid.scale_shape), np.zeros(grid.scale_shape)
    low, high = (
        _extreme(reduce, x, grid).astype(np.float64).reshape(grid.scale_shape)
        for reduce in (reductions.min, reductions.max)
    )
    if not (low.min() >= _FLOAT32.min and high.max() <= _FLOAT32.max):
        raise not_finite(op, name)
    return np.minimum(low, 0), np.maximum(high, 0)


def steps_for(format: str, low: Array, high: Array) -> Array:
    """The scale at which the codes just cover a range. Only "uint8" is not symmetric about 0."""
    return (high - low if format == "uint8" else np.maximum(high, -low)) / CODES[format].high


def scales_for(format: str, low: Array, high: Array) -> tuple[Array, Array | None]:
    """The float32 scales and zero points for a range. Zeros alone get the scale 1."""
    steps = steps_for(format, low, high)
    scale = np.where(steps > 0, np.maximum(steps, _FLOAT32.tiny), 1).astype(np.float32)
    if format != "uint8":
        return scale, None
    zero_point = np.array(np.rint(abs(low) / scale), np.float32)
    return scale, zero_point if zero_point.any() else None


def divisors(x: Array, grid: Grid, scale: Array) -> Array:
    """The scales with 1 in place of 0, which may stand only for zeros."""
    if scale.all():
        return scale
    low, high = value_range("quantize", "x", x, grid)
    if ((scale == 0) & (low != high)).any():
        expected = "finite and not 0 as a float32, unless all of its values are 0"
        raise ValueError(f"quantize: each scale must be {expected}")
    return np.where(scale == 0, np.float32(1), scale)
