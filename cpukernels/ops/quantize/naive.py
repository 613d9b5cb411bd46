"""`naive`: each format by its definition, as plain `@njit` loops over one value at a time.

A float of 16 bits or fewer is rounded by a search among all values that it can have.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.formats.affine import CODES
from cpukernels.formats.iq4 import LEVELS
from cpukernels.formats.table import FORMATS
from cpukernels.loops.rungs import dense, plain
from cpukernels.ops.quantize.scaling import not_finite, too_large
from cpukernels.ops.quantize.stream import Recoding
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.runtime.workspace import Workspace

_SINGLE = np.float32
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Codebook(NamedTuple):
    """A small float type. `sizes` has the values of the codes from 0 up to the first beyond."""

    sizes: Array
    sign: int  # the bit, or 0
    nan: int


@njit
def nearest(size: float, sizes: Array) -> int:
    """Ties go to the even code, or upwards among powers of two alone, which have no 0."""
    low, high = 0, len(sizes) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if sizes[middle] <= size else (low, middle)
    tie = (sizes[low] + sizes[high]) / 2
    return low if size < tie or (size == tie and low % 2 == 0 and sizes[0] == 0) else high


@njit
def encode(x: Array, low: float, high: float, book: Codebook, codes: Array) -> None:
    """Clip each value, and round it to a small float."""
    for i in range(x.size):
        y = low if x[i] < low else high if x[i] > high else x[i]
        code = nearest(abs(y), book.sizes)
        if y != y or (not book.sign and (y < 0 or y == 0 < book.sizes[0])):
            code = book.nan
        has_sign = math.copysign(1, y) < 0 and (code or book.nan != book.sign)  # -0 may be NaN
        codes[i] = code | book.sign if has_sign else code


@njit
def clip(x: Array, low: float, high: float, out: Array) -> None:
    """Clip each value, which `out` then rounds or truncates."""
    for i in range(x.size):
        out[i] = low if x[i] < low else high if x[i] > high else x[i]


# Affine formats


@njit(error_model="numpy")
def rescale(x: Array, scale: Array, zero: Array, block: int, quantizes: bool, rounds: bool) -> None:
    """Go to codes or back, in place. Along the middle axis, `block` values share a scale."""
    for i, j, k in np.ndindex(x.shape):
        at = i % scale.shape[0], j // block, k % scale.shape[2]
        if quantizes:
            y = np.rint(x[i, j, k] / scale[at]) if rounds else x[i, j, k] / scale[at]
            x[i, j, k] = y + zero[at] if zero.size else y
        else:
            x[i, j, k] = (x[i, j, k] - zero[at] if zero.size else x[i, j, k]) * scale[at]


@njit
def int4(codes: Array, nibbles: Array, packs: bool) -> None:
    """Byte j of a row holds codes 2j and 2j + 1, the first in its low nibble."""
    for i, j in np.ndindex(codes.shape):
        if packs:
            nibbles[i, j // 2] |= (codes[i, j] & 15) << j % 2 * 4
        else:
            codes[i, j] = (nibbles[i, j // 2] >> j % 2 * 4 & 15 ^ 8) - 8


# Block formats. `halves` and `bytes_` have the values of all float16 and all E4M3 codes.


@njit
def half(block: Array, at: int, halves: Array) -> float:
    """Read a little-endian float16."""
    return halves[block[at] + 256 * block[at + 1]]


@njit
def nibble(block: Array, i: int) -> int:
    """Of a block's last 16 bytes, byte i has code i in its low nibble and code i + 16 above."""
    return block[i % 16 - 16] >> i // 16 * 4 & 15


@njit
def read_small(data: Array, bits: int, has_minimum: bool, halves: Array, out: Array) -> None:
    """Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1."""
    for b, block in enumerate(data):
        for i in range(32):
            code = block[2 + i] ^ 128 if bits == 8 else nibble(block, i)
            code |= (block[i // 8 - 20] >> i % 8 & 1) << 4 if bits == 5 else 0
            if has_minimum:
                out[b, i] = code * half(block, 0, halves) + half(block, 2, halves)
            else:
                out[b, i] = (code - (1 << bits - 1)) * half(block, 0, halves)


@njit
def read_k(data: Array, bits: int, halves: Array, out: Array) -> None:
    """Q4_K, Q5_K and Q6_K."""
    for b, block in enumerate(data):
        for i in range(256):
            g, j = divmod(i, 32)
            if bits == 6:
                low = block[g // 4 * 64 + i % 64] >> g % 4 // 2 * 4 & 15
                high = block[128 + g // 4 * 32 + j] >> g % 4 * 2 & 3
                scale = half(block, 208, halves) * np.int8(block[192 + i // 16])
                out[b, i] = scale * ((low | high << 4) - 32)
                continue
            code = block[g // 2 * 32 + j - 128] >> g % 2 * 4 & 15
            code |= (block[16 + j] >> g & 1) << 4 if bits == 5 else 0
            times, minus = block[4 + g] & 63, block[8 + g] & 63
            if g >= 4:
                times = block[8 + g] & 15 | block[g] >> 6 << 4
                minus = block[8 + g] >> 4 | block[4 + g] >> 6 << 4
            out[b, i] = half(block, 0, halves) * times * code - half(block, 2, halves) * minus


@njit
def read_narrow_k(data: Array, bits: int, halves: Array, out: Array) -> None:
    """Q2_K and Q3_K."""
    for b, block in enumerate(data):
        for i in range(256):
            g, start = i // 16, 16 if bits == 2 else 32
            code = block[start + i // 128 * 32 + i % 32] >> i // 32 % 4 * 2 & 3
            if bits == 2:
                scale = half(block, 80, halves) * (block[g] & 15)
                out[b, i] = scale * code - half(block, 82, halves) * (block[g] >> 4)
                continue
            code |= (block[i % 32] >> i // 32 & 1) << 2
            low, high = block[96 + g % 8] >> g // 8 * 4 & 15, block[104 + g % 4] >> g // 4 * 2 & 3
            out[b, i] = half(block, 108, halves) * ((low | high << 4) - 32) * (code - 4)


@njit
def read_iq4(data: Array, halves: Array, out: Array) -> None:
    """IQ4_NL and IQ4_XS."""
    for b, i in np.ndindex(out.shape):
        block, g, factor, end = data[b], i // 32, 1, 18
        if out.shape[1] == 256:
            low, high = block[4 + g // 2] >> g % 2 * 4 & 15, block[2 + g // 4] >> g % 4 * 2 & 3
            factor, end = (low | high << 4) - 32, 24 + 16 * g
        out[b, i] = half(block, 0, halves) * factor * LEVELS[nibble(block[:end], i % 32)]


@njit
def read_mx(data: Array, bits: int, bytes_: Array, out: Array) -> None:
    """MXFP4 and MXFP8. As in GGUF, MXFP4 has no negative zero."""
    for b, block in enumerate(data):
        scale = math.nan if block[0] == 255 else 2.0 ** (block[0] - 127.0)
        for i in range(32):
            code = nibble(block, i)
            level = 0 - _E2M1[code - 8] if code > 7 else _E2M1[code]
            out[b, i] = scale * (bytes_[block[1 + i]] if bits == 8 else level)


@njit(error_model="numpy")
def write_small(x: Array, bits: int, has_minimum: bool, factors: Array, data: Array) -> None:
    """Quantise in float32, as llama.cpp does. Each block's scale and minimum go to `factors`."""
    top = (1 << bits) - 1
    for b, row in enumerate(x):
        peak = row[np.argmax(np.abs(row))]
        low, start = (row.min(), 0.5) if has_minimum else (_SINGLE(0), top / 2 + 1)
        step = (row.max() - low) / _SINGLE(top) if has_minimum else peak / _SINGLE(0.5 - start)
        step = abs(peak) / _SINGLE(127) if bits == 8 else step
        factors[b, 0], factors[b, 1], inverse = step, low, _SINGLE(1) / step if step else _SINGLE(0)
        for i in range(32):
            steps = (row[i] - low) * inverse
            if bits == 8:
                data[b, 2 + i] = int(steps + math.copysign(0.5, steps)) if np.isfinite(steps) else 0
                continue
            code = int(min(steps + _SINGLE(start), top)) if np.isfinite(steps) else 0
            data[b, i % 16 - 16] |= (code & 15) << i // 16 * 4
            if bits == 5:
                data[b, i // 8 - 20] |= code >> 4 << i % 8


@njit
def write_mx(x: Array, bits: int, sizes: Array, data: Array) -> None:
    """The scale is the power of two that takes the largest value to the top binade."""
    for b, row in enumerate(x):
        peak = np.abs(row).max()
        data[b, 0] = max(math.frexp(peak)[1] + 126 - (8 if bits == 8 else 2), 0) if peak else 0
        for i in range(32):
            code = nearest(abs(row[i]) * 2.0 ** (127.0 - data[b, 0]), sizes)
            if bits == 8:
                data[b, 1 + i] = code | 128 * np.signbit(row[i])
            else:
                data[b, i % 16 - 16] |= (code | 8 * (row[i] < 0 < code)) << i // 16 * 4


@functools.cache
def _values(name: str) -> Array:
    """The value of each code of a small float type."""
    dtype = dtype_named(name)
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(float)


def _rounded(x: Array, name: str, low: float = -math.inf, high: float = math.inf) -> Array:
    out = np.empty(x.size, dtype_named(name))
    if name == "float32" or "int" in name:
        plain(clip)(dense(x).ravel(), float(low), float(high), out)
        return out
    values, codes = _values(name), out.view(f"u{out.itemsize}")
    sizes = values[: np.argmin(np.isfinite(values))]
    beyond = 2 * sizes[-1] - (sizes[-2] if sizes[0] == 0 else 0)
    nan = np.full(1, np.nan, np.float32).astype(out.dtype).view(codes.dtype).item()
    book = Codebook(np.append(sizes, beyond), len(values) // 2 * bool((values < 0).any()), nan)
    plain(encode)(dense(x).ravel(), float(low), float(high), book, codes)
    return out


def _bits_of(name: str) -> int:
    return int(next(filter(str.isdigit, name)))


def _read(p: Recoding, source: Array) -> Array:
    if p.source == "int4":
        codes = np.empty(p.shape or (1,), np.int8).reshape(-1, (1, *p.shape)[-1])
        plain(int4)(codes, dense(source, "uint8").reshape(len(codes), -1), False)
        return codes
    if p.source not in FORMATS or p.source in CODES:
        return source.view(dtype_named(CODES[p.source].dtype)) if p.source in CODES else source
    format, bits = FORMATS[p.source], _bits_of(p.source)
    data = dense(source, "uint8").reshape(-1, format.nbytes)
    out = np.empty((len(data), format.size), np.float32)
    if p.source.startswith("mx"):
        plain(read_mx)(data, bits, _values("float8_e4m3fn"), out)
    elif p.source.endswith("k"):
        plain(read_k if bits > 3 else read_narrow_k)(data, bits, _values("float16"), out)
    elif p.source.startswith("iq"):
        plain(read_iq4)(data, _values("float16"), out)
    else:
        plain(read_small)(data, bits, p.source.endswith("1"), _values("float16"), out)
    return out


def _write(p: Recoding, x: Array) -> Array:
    if p.target not in FORMATS or p.target in CODES:
        name = CODES[p.target].dtype if p.target in CODES else p.target
        codes = _rounded(x, name, p.low, p.high)
        if p.target != "int4":
            return codes
        codes = codes.reshape(-1, (1, *p.shape)[-1])
        nibbles = np.zeros((len(codes), (codes.shape[1] + 1) // 2), np.uint8)
        plain(int4)(codes, nibbles, True)
        return nibbles
    rows, bits, has_minimum = x.reshape(-1, 32), _bits_of(p.target), p.target.endswith("1")
    data, factors = np.zeros((len(rows), FORMATS[p.target].nbytes), "u1"), np.empty((len(rows), 2))
    if p.target.startswith("mx"):
        plain(write_mx)(rows, bits, _values("float8_e4m3fn")[:127] if bits == 8 else _E2M1, data)
        return data
    plain(write_small)(rows, bits, has_minimum, factors, data)
    halves = _rounded(factors, "float16").reshape(-1, 2)[:, : 1 + has_minimum]
    if not np.isfinite(halves).all():
        raise too_large(p.target)
    data[:, : 2 + 2 * has_minimum] = halves.view(np.uint8)
    return data


@np.errstate(all="ignore")
def _run(p: Recoding, source: Array, *rest: Any) -> None:
    """Takes the source, the target, and between them any scales and zero points."""
    (*scales, target), quantizes = rest, p.target in FORMATS
    if not math.prod(p.shape):
        return
    x = _read(p, source).astype(np.float32 if quantizes or p.grid else np.float64, "C")
    if quantizes and not np.isfinite(x).all():
        raise not_finite("quantize", "x")
    if p.grid:
        outer, length, inner = p.grid.folded
        shape = (outer, -1, inner) if p.grid.block else (1, -1, 1)
        scale, zero = dense(scales[0], "float32").reshape(shape), np.empty((0, 0, 0), np.float32)
        zero = dense(scales[1], "float32").reshape(shape) if p.has_zero_point else zero
        block = min(p.grid.block or 1, length)
        plain(rescale)(x.reshape(p.grid.folded), scale, zero, block, quantizes, "int" in p.target)
    target[...] = _write(p, x).reshape(target.shape)


def naive(p: Recoding, _: Settings) -> Schedule:
    """Plan `naive`, for which NumPy widens the source."""
    run, values = functools.partial(_run, p), math.prod(p.shape)
    return Schedule(100 * values, lambda _: p.adapt(run), Workspace(shared=24 * values))
