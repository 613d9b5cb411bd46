"""Routines that turn each dtype and block format into float32 and back, and int4 into int8."""

import math
from typing import Any, NamedTuple

from cpukernels.formats.block import Format, group_values
from cpukernels.formats.interleave import interleave
from cpukernels.jit.compiled import Fn
from cpukernels.loops.vectors import for_vectors
from cpukernels.runtime.kernel import Kernel, kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team
from cpukernels.simd import (
    Span,
    Vector,
    bitcast,
    cast,
    cdiv,
    load,
    maximum,
    native_lanes,
    reduce_max,
    select,
    splat,
    stack,
    store,
    traced,
    transpose,
    view,
    when,
)
from cpukernels.simd.bytes import truncate
from cpukernels.simd.maths.floats import at_least, at_most, copysign, rarely
from cpukernels.simd.minifloat import FLOAT8, narrow_float8, widen_float8
from cpukernels.simd.narrow import narrow, widen, widen_float16_with_integers

NOT_FINITE, SCALE_OVERFLOWS = range(2)  # bytes of the launch's status, which any task may set to 1
_FLOAT16_OVERFLOW = 65520.0
_PAIRS = native_lanes("uint16")  # of int4 codes, in a vector


class Decode(Fn):
    """Writes `count` values as float32."""

    def __call__(self, count: int, source: Span, floats: Span) -> None: ...


class Encode(Fn):
    """Stores `count` float32 values. A dtype takes them clipped to [low, high]."""

    def __call__(
        self, count: int, floats: Span, target: Span, low: float, high: float, status: Span
    ) -> None: ...


class Elements(NamedTuple):
    """A dtype's name, and how many values are converted at a time."""

    name: str
    lanes: int
    final: bool = True  # whether the float32 values are the result, and not rounded again


@Decode.routine()
def decode_elements(kind: Elements, count: int, source: Span, floats: Span) -> None:
    """Convert a dtype to float32."""
    for_vectors(count, kind.lanes, _decode_vector, kind, source, floats)


@Encode.routine()
def encode_elements(
    kind: Elements, count: int, floats: Span, target: Span, low: float, high: float, _: Span
) -> None:
    """Convert float32 to a dtype."""
    for_vectors(count, kind.lanes, _encode_vector, kind, floats, target, low, high)


@traced
def _decode_vector(i: int, live: Any, kind: Elements, source: Span, floats: Span) -> None:
    """NaN keeps or loses its payload just where it does in NumPy and `ml_dtypes`."""
    stored = "uint8" if kind.name in FLOAT8 else "uint16" if kind.name == "float16" else kind.name
    x = raw = load(view(source, stored), i, live, lanes=kind.lanes)
    if kind.name in FLOAT8:
        x = widen_float8(raw, FLOAT8[kind.name])
    elif kind.name == "float16":
        x = widen(raw, "float16")
        x = rarely(x != x, lambda: widen_float16_with_integers(raw), x)
    elif not kind.final:
        x = _round_to_odd(x) if kind.name == "float64" else _plain_nan(x)
    store(view(floats, "float32"), i, x, live)


@traced
def _encode_vector(
    i: int, live: Any, kind: Elements, floats: Span, target: Span, low: float, high: float
) -> None:
    x = at_most(at_least(load(view(floats, "float32"), i, live, lanes=kind.lanes), low), high)
    stored = kind.name
    if kind.name in FLOAT8:
        x, stored = narrow_float8(x, FLOAT8[kind.name]), "uint8"
    elif kind.name == "float16":
        x, stored = rarely(x != x, lambda: _float16_nan(x), narrow(x, "float16")), "uint16"
    elif kind.name == "bfloat16":
        x = _plain_nan(x)
    elif "int" in kind.name:
        x = truncate(select(x == x, x, 0))
    store(view(target, stored), i, x, live)


def _round_to_odd(x: Vector) -> Any:
    """Round float64 to float32. An inexact result is made odd, so it never looks like a tie."""
    near = cast(x, "float32")
    back, bits = cast(near, "float64"), bitcast(near, "int32")
    toward_zero = bits - cast(abs(back) > abs(x), "int32")
    return bitcast(select((back < x) | (back > x), toward_zero | 1, bits), "float32")


def _plain_nan(x: Vector) -> Any:
    return select(x != x, copysign(math.nan, x), x)


def _float16_nan(x: Vector) -> Any:
    bits = bitcast(x, "uint32")
    return cast(((bits >> 16) & 0x8000) | 0x7C00 | maximum((bits >> 13) & 0x3FF, 1), "uint16")


class SideBySide(NamedTuple):
    """A block format, and how many blocks are unpacked at a time, one in each lane."""

    format: Format
    width: int

    @property
    def nbytes(self) -> int:
        return self.width * self.format.nbytes


@Decode.routine()
def decode_blocks(run: SideBySide, count: int, source: Span, floats: Span) -> None:
    """Unpack whole blocks."""
    format, copy = run.format, stack("uint8", run.nbytes)
    blocks = count // format.size
    for b in range(0, blocks, run.width):
        interleave(run, source + b * format.nbytes, format.nbytes, blocks - b, format.nbytes, copy)
        for g in range(format.groups):
            _store_group(run, copy, g, view(floats, "float32") + b * format.size, blocks - b)


@traced
def _store_group(run: SideBySide, copy: Span, g: int, floats: Span, blocks: int) -> None:
    """Store group `g` of each block. Its values lie in one lane, so they are transposed."""
    format, width = run
    values = group_values(format, copy, width, g)
    for i in range(0, format.group, width):
        for block, row in enumerate(transpose(values[i : i + width])):
            with when(block < blocks):
                store(floats, block * format.size + g * format.group + i, row)


@Encode.routine()
def encode_blocks(
    format: Format, count: int, floats: Span, target: Span, _low: float, _high: float, status: Span
) -> None:
    """Pack whole blocks, one at a time."""
    largest = splat(0, "int32", format.size)
    for b in range(count // format.size):
        x = load(view(floats, "float32"), b * format.size, lanes=format.size)
        largest = largest_bits(largest, x)
        _pack_block(format, x, target + b * format.nbytes, status)
    check_finite(largest, status)


@traced
def _pack_block(format: Any, x: Vector, target: Span, status: Span) -> None:
    if (stored := format.pack(x, target)) is not None:
        with when(stored >= _FLOAT16_OVERFLOW):
            status[SCALE_OVERFLOWS] = 1


@traced
def largest_bits(largest: Vector, x: Vector) -> Any:
    """The largest bits of any absolute value so far. NaN and infinity have the very largest."""
    return maximum(largest, bitcast(abs(x), "int32"))


@traced
def check_finite(largest: Vector, status: Span) -> None:
    """Note in `status` if `largest_bits` has seen NaN or infinity."""
    with when(reduce_max(largest) >= 0x7F800000):
        status[NOT_FINITE] = 1


class Int4Parameters(NamedTuple):
    """Rows of so many codes. Packed, each row starts on a new byte."""

    rows: int
    length: int


@kernel
def pack_int4(_: Team, p: Int4Parameters, codes: Span, nibbles: Span) -> None:
    """Put two int8 codes in each byte, the first in the low nibble."""
    whole = (p.length // 2) & -_PAIRS
    for row in range(p.rows):
        source, target = codes + row * p.length, nibbles + row * cdiv(p.length, 2)
        for i in range(0, whole, _PAIRS):
            pairs = load(view(source, "uint16"), i)
            store(target, i, (pairs & 15) | ((pairs >> 4) & 0xF0))
        for i in range(2 * whole, p.length):
            low = cast(target[i >> 1], "int64") if i & 1 else 0
            target[i >> 1] = low | (cast(source[i], "int64") & 15) << 4 * (i & 1)


@kernel
def unpack_int4(_: Team, p: Int4Parameters, nibbles: Span, codes: Span) -> None:
    """Make an int8 of each nibble. `(nibble ^ 8) - 8` extends its sign."""
    whole = (p.length // 2) & -_PAIRS
    for row in range(p.rows):
        source, target = nibbles + row * cdiv(p.length, 2), codes + row * p.length
        for i in range(0, whole, _PAIRS):
            both = cast(load(source, i, lanes=_PAIRS), "uint16")
            store(target, 2 * i, (bitcast((both | (both << 4)) & 0x0F0F, "uint8") ^ 8) - 8)
        for i in range(2 * whole, p.length):
            target[i] = ((cast(source[i >> 1], "int64") >> 4 * (i & 1)) & 15 ^ 8) - 8


def bind_int4(which: Kernel, shape: tuple[int, ...]) -> Launch:
    """Bind one of the two to an array that is not empty. Rows of even length count as one."""
    size, length = math.prod(shape), math.prod(shape[-1:])
    rows = size // length if length % 2 else 1
    return which.bind(Int4Parameters(rows, size // rows), ["uint8"] * 2)
