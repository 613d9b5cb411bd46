"""What GGUF's formats of 32 small codes share: their bit layouts, and choosing the scale."""

from typing import Any

from cpukernels.formats.block import Blocks
from cpukernels.simd import (
    Span,
    Vector,
    bitcast,
    cast,
    halves,
    iota,
    maximum,
    reduce_max,
    reduce_min,
    reduce_sum,
    select,
    store,
    view,
)
from cpukernels.simd.bytes import truncate

LOW_NIBBLES = 0x0F0F0F0F
_LARGEST_FLOAT = 3.4028234663852886e38


def read_nibbles(blocks: Blocks, offset: int) -> list[Any]:
    """Byte i of 16 has code i in its low nibble, and code i + 16 in its high one."""
    words = blocks.words(offset, 4)
    return [(word >> shift) & LOW_NIBBLES for shift in (0, 4) for word in words]


def as_float(bits: Vector) -> Any:
    """A small uint32 as float32. x86 converts only signed integers in one instruction."""
    return cast(bitcast(bits, "int32"), "float32")


def signed_factor(low: Vector, high: Vector) -> Any:
    """From -32 to 31: the lowest two bits of `high`, over the lowest four of `low`."""
    return as_float((low & 15) | ((high & 3) << 4)) - 32


def write_nibbles(codes: Vector, target: Span) -> None:
    """The inverse of `read_nibbles`."""
    low, high = halves(codes)
    store(target, 0, (low & 15) | (high << 4))


def read_five_bits(blocks: Blocks, offset: int) -> list[Any]:
    """A word whose bit i is the fifth bit of code i, and then the nibbles."""
    fifth = blocks.field(offset, "uint32")
    # The product has a copy of four bits every 7 bits, so that bit j of copy j is bit 4 of byte j.
    spread = ((((fifth >> 4 * i) & 15) * 0x02040810) & 0x10101010 for i in range(8))
    return [low | high for low, high in zip(read_nibbles(blocks, offset + 4), spread, strict=True)]


def write_five_bits(codes: Vector, target: Span) -> None:
    """The inverse of `read_five_bits`."""
    view(target, "int32")[0] = reduce_sum((codes >> 4) << iota("int32", 32))
    write_nibbles(codes, target + 4)


def largest_size(x: Vector) -> Any:
    """The largest absolute value, or NaN. Integers order the same way, and compare faster."""
    return bitcast(reduce_max(bitcast(abs(x), "int32")), "float32")


def in_steps(x: Vector, step: Any, start: float = 0.0) -> Any:
    """`x / step + start`, by the reciprocal as GGUF does it. 0 if that overflows."""
    inverse = select(step == 0, 0, 1 / step)
    steps = x * inverse + start
    return select(abs(steps) <= _LARGEST_FLOAT, steps, 0)


def _codes(steps: Vector, top: int) -> Any:
    return truncate(select(steps < top, steps, top))


def pack_symmetric(x: Vector, target: Span, zero: int) -> tuple[Vector, Any]:
    """Store the scale that gives code 0 to the first of the largest values. Return the codes."""
    size = largest_size(x)
    negative = bitcast(bitcast(x, "uint32") >> 31, "int32")
    first = reduce_min(select(abs(x) == size, 2 * iota("int32", 32) + negative, 64))
    step = select((first & 1) == 1, size, -size) / zero
    view(target, "float16")[0] = step
    return _codes(in_steps(x, step, zero + 0.5), 2 * zero - 1), abs(step)


def pack_from_minimum(x: Vector, target: Span, top: int) -> tuple[Vector, Any]:
    """Store the scale and the minimum. Return the codes."""
    low = reduce_min(x)
    step = (reduce_max(x) - low) / cast(top, "float32")
    view(target, "float16")[0], view(target, "float16")[1] = step, low
    return _codes(in_steps(x - low, step, 0.5), top), maximum(step, abs(low))
