"""Products in low precision. Sizes are M x N x K."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders
from cpukernels.formats.quantized import Quantized
from cpukernels.formats.table import FORMATS
from cpukernels.ops.matmul.api import linear, matmul
from cpukernels.ops.matmul.weights import pack_linear
from cpukernels.ops.quantize.api import convert, dequantize, quantize
from cpukernels.runtime.arrays import Array
from cpukernels.tuning.calls import random_array

_N, _K = 32768, 4096  # a language model's output layer: over 64 MiB in any format
_DISTINCT = 64  # rows, which are then repeated
_GEMV = {
    "8 and 16 bits": ("bfloat16", "float16", "q8_0", "int8", "fp8_e4m3"),
    "4 to 6 bits": ("q4_0", "q4_k", "int4", "mxfp4", "q5_0", "q5_k", "q6_k"),
    "small GGUF files": ("q2_k", "q3_k", "iq4_nl", "iq4_xs"),
}


def _few_rows(format: str) -> Quantized:
    if FORMATS[format].affine or FORMATS[format].pack:
        x = random_array((_DISTINCT, _K), np.float32)
        if format == "int4":
            return quantize(x, format, block=32)
        return quantize(x, format, axis=0 if FORMATS[format].affine else None)
    # It can only be read: bytes below 32 make sane float16 scales wherever those lie.
    shape = _DISTINCT, _K // FORMATS[format].size * FORMATS[format].nbytes
    data = np.random.default_rng(0).integers(0, 32, shape, np.uint8)
    return Quantized.from_blocks(data, format, (_DISTINCT, _K))


def _repeated(rows: Array) -> Array:
    return np.concatenate([rows] * (_N // _DISTINCT))


def _weight(format: str) -> tuple[Any, Array]:
    """A weight, and its values as float32."""
    if format not in FORMATS:
        rows = convert(random_array((_DISTINCT, _K), np.float32), format)
        return _repeated(rows), _repeated(convert(rows, np.float32))
    q = _few_rows(format)
    scale = None if q.scale is None else _repeated(q.scale)
    weight = Quantized.from_blocks(
        _repeated(q.data), format, (_N, _K), scale=scale, axis=q.axis, block=q.block
    )
    return weight, _repeated(dequantize(q))


def _gemv_case(group: str, format: str, packed: bool) -> Case:
    def prepare(_threads: int) -> Contenders:
        x, (weight, values) = random_array((_K,), np.float32, 1), _weight(format)
        ours = partial(linear, x, pack_linear(weight) if packed else weight)
        return {OURS: ours, "numpy, float32": partial(np.matmul, values, x)}

    bits = 8 * FORMATS[format].nbytes / FORMATS[format].size if format in FORMATS else 16
    nbytes = int(_N * _K * (bits + (format == "int4")) / 8)  # with a float32 for each 32
    name = f"{format} 1x{_N}x{_K}" + ", packed" * packed
    return Case(f"GEMV, {group}", name, prepare, 2 * _N * _K, nbytes, 0.02, "read", op="linear")


def _int8_case(side: int) -> Case:
    def prepare(_threads: int) -> Contenders:
        a, b = (random_array((side, side), np.int8, seed) for seed in (0, 1))
        in_float32 = partial(matmul, a.astype(np.float32), b.astype(np.float32))
        return {OURS: partial(matmul, a, b, dtype=np.int32), "our float32": in_float32}

    return Case("matmul int8", f"{side}x{side}x{side}", prepare, 2 * side**3, 6 * side**2, 0)


def cases() -> Iterator[Case]:
    """Every case that has a speed target. SmolLM2 is in `benchmarks/test_llama.py`."""
    for group, formats in _GEMV.items():
        yield from (_gemv_case(group, x, packed) for x in formats for packed in (False, True))
    yield from map(_int8_case, (1000, 1024))
