"""What a `Quantized` stands for, by each format's definition in NumPy."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from cpukernels.formats.affine import CODES
from cpukernels.formats.quantized import Quantized
from cpukernels.runtime.arrays import Array


def spread(scale: Any, shape: tuple[int, ...], axis: int | None, block: int | None) -> Array:
    """A scale or zero point for each value."""
    scale = np.asarray(scale).astype(np.float32)
    if axis is None:
        return scale
    if block is None:
        return scale.reshape([-1 if i == axis % len(shape) else 1 for i in range(len(shape))])
    return scale.take(np.arange(shape[axis]) // block, axis)


def codes_of(q: Quantized) -> Array:
    """The code of each value, in an affine format."""
    if q.format != "int4":
        return q.data
    nibbles = np.stack([q.data & 15, q.data >> 4], -1).reshape(*q.shape[:-1], 2 * q.data.shape[-1])
    codes = nibbles[..., : q.shape[-1] if q.shape else 1].reshape(q.shape).astype(np.int8)
    return np.where(codes < 8, codes, codes - 16)


def values_of(q: Quantized) -> Array:
    """The values in float32. GGUF's formats are read by the `gguf` package."""
    if not math.prod(q.shape):
        return np.zeros(q.shape, np.float32)
    if q.format in CODES:
        scale, zero = (spread(x, q.shape, q.axis, q.block) for x in (q.scale, q.zero_point))
        return (codes_of(q).astype(np.float32) - zero) * scale
    if q.format != "mxfp8":
        import gguf

        return gguf.dequantize(q.data, gguf.GGMLQuantizationType[q.format.upper()])
    blocks = q.data.reshape(-1, 33)
    scale = blocks[:, :1].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    return (blocks[:, 1:].view(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale).reshape(q.shape)
