"""Each format's definition in NumPy, and random weights in any of them."""

import gguf
import ml_dtypes
import numpy as np

import cpukernels as ck
from tests.ops.matmul.reference import product_and_bound
from tests.support.strategies import random_values

GGUF = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1")
K_FORMATS = ("q4_k", "q5_k", "q6_k")
BLOCK = (*GGUF, *K_FORMATS, "mxfp4", "mxfp8")
CODES = {
    "int8": (np.int8, -128, 127),
    "uint8": (np.uint8, 0, 255),
    "int4": (np.int8, -8, 7),
    "fp8_e4m3": (ml_dtypes.float8_e4m3fn, -448, 448),
    "fp8_e5m2": (ml_dtypes.float8_e5m2, -57344, 57344),
}
AFFINE = tuple(CODES)


def gguf_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def spread(scale, shape, axis, block):
    """A scale or zero point for each value."""
    scale = np.asarray(scale).astype(np.float32)
    if axis is None:
        return scale
    if block is None:
        return scale.reshape([-1 if i == axis % len(shape) else 1 for i in range(len(shape))])
    return scale.take(np.arange(shape[axis]) // block, axis)


def codes_of(q):
    """One for each value."""
    if q.format != "int4":
        return q.data
    nibbles = np.stack([q.data & 15, q.data >> 4], -1).reshape(*q.shape[:-1], 2 * q.data.shape[-1])
    codes = nibbles[..., : q.shape[-1] if q.shape else 1].reshape(q.shape).astype(np.int8)
    return np.where(codes < 8, codes, codes - 16)


def values_of(q):
    """What a `Quantized` stands for, in float32, without any of our kernels."""
    if not np.prod(q.shape):
        return np.zeros(q.shape, np.float32)
    if q.format in AFFINE:
        scale, zero = (spread(x, q.shape, q.axis, q.block) for x in (q.scale, q.zero_point))
        return (codes_of(q).astype(np.float32) - zero) * scale
    if q.format != "mxfp8":
        return gguf.dequantize(q.data, gguf_type(q.format))
    blocks = q.data.reshape(-1, 33)
    scale = blocks[:, :1].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    return (blocks[:, 1:].view(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale).reshape(q.shape)


def block_size(format):
    return 1 if format in AFFINE else 256 if format in K_FORMATS else 32


def random_quantized(shape, format, seed=0, **granularity):
    """The K formats get random bytes under sane scales."""
    if format not in K_FORMATS:
        return ck.quantize(random_values(shape, "f4", seed), format, **granularity)
    nbytes = gguf.GGML_QUANT_SIZES[gguf_type(format)][1]
    blocks = random_values((int(np.prod(shape)) // 256, nbytes), "u1", seed)
    halves = blocks[:, -2:] if format == "q6_k" else blocks[:, :4]
    halves[:] = (random_values((len(blocks), halves.shape[1] // 2), "f2", seed) / 900).view("u1")
    return ck.Quantized.from_blocks(blocks, format, shape)


def rearranged(q, arrange):
    """The same, with its codes elsewhere in memory."""
    parts = {key: getattr(q, key) for key in ("scale", "zero_point", "axis", "block")}
    return ck.Quantized.from_blocks(arrange(q.data.view(np.uint8)), q.format, q.shape, **parts)


def assert_same(first, second):
    for name in ("format", "shape", "axis", "block", "nbytes"):
        assert getattr(first, name) == getattr(second, name), name
    for name in ("data", "scale", "zero_point"):
        a, b = (np.asarray(getattr(each, name)) for each in (first, second))
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), name


def quantized_product(x, q, algo, dtype, *addends):
    """`x @ q.T` and the documented bound. Sums are float32 even for a float64 result."""
    weight, dtype = values_of(q).T, np.float32 if dtype == np.float64 else dtype
    expected, bound = product_and_bound(x, weight, np.dtype(dtype), *addends)
    if algo == "integer_dot" and x.dtype != np.float64:
        groups = np.arange(x.shape[-1]) // 32
        sizes = np.abs(x.astype(np.float64))
        for group in set(groups):
            sizes[..., groups == group] = sizes[..., groups == group].max(-1, keepdims=True)
        bound = bound + np.maximum(sizes, 2.0**-119) @ np.abs(weight) / 253
    return expected, np.nan_to_num(bound) + len(weight) * 2.0**-149
