"""The formats, and random weights in any of them."""

import gguf
import ml_dtypes
import numpy as np

import cpukernels as ck
from cpukernels.testing.strategies import random_values

GGUF = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1")
# Where a block has its float16 scales.
READ_ONLY = {"q2_k": np.s_[-4:], "q3_k": np.s_[-2:], "q4_k": np.s_[:4], "q5_k": np.s_[:4]}
READ_ONLY |= {"q6_k": np.s_[-2:], "iq4_nl": np.s_[:2], "iq4_xs": np.s_[:2]}
BLOCK = (*GGUF, *READ_ONLY, "mxfp4", "mxfp8")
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


def block_size(format):
    return 1 if format in AFFINE else 256 if format.endswith(("_k", "_xs")) else 32


def random_quantized(shape, format, seed=0, **granularity):
    """A format that can only be read gets random bytes under sane scales."""
    if format not in READ_ONLY:
        return ck.quantize(random_values(shape, "f4", seed), format, **granularity)
    nbytes = gguf.GGML_QUANT_SIZES[gguf_type(format)][1]
    blocks = random_values((int(np.prod(shape)) // block_size(format), nbytes), "u1", seed)
    halves = blocks[:, READ_ONLY[format]]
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
