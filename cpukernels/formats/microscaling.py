"""The Open Compute Project's MXFP4 and MXFP8: `| scale: E8M0 | 32 small floats |`.

MXFP4 has E2M1 nibbles, in GGUF's order. MXFP8 has E4M3 bytes.
"""

from typing import Any

from cpukernels.formats.block import Blocks, Format, Group
from cpukernels.formats.nibbles import largest_size, read_nibbles, write_nibbles
from cpukernels.simd import Span, Vector, bitcast, maximum, minimum, select, store, traced
from cpukernels.simd.maths.floats import at_least, at_most
from cpukernels.simd.minifloat import (
    E4M3,
    E8M0,
    Minifloat,
    narrow_float8,
    nearest_code,
    widen_float8,
)

_E2M1 = Minifloat(1, 1, largest=7, nan=0)
_HALVES = (0, 1, 2, 3, 4, 6, 8, 12)  # E2M1's values are whole numbers of halves
_CODES = tuple(12 + sign * each for sign in (1, -1) for each in _HALVES)


def _store_scale(x: Vector, target: Span, top_exponent: int) -> Any:
    """Store the scale that takes the largest value to the top binade, and return `x` over it."""
    exponent = maximum((bitcast(largest_size(x), "int32") >> 23) - top_exponent, 0)
    target[0] = exponent
    return x * bitcast((254 - exponent) << 23, "float32")


@traced
def unpack_mxfp4(blocks: Blocks, _: int) -> Group:
    """Unpack a group of MXFP4 as integers, so that the integer dot products serve it."""
    scale = widen_float8(blocks.field(0, "uint8"), E8M0) * 0.5
    return Group(read_nibbles(blocks, 1), scale)


@traced
def pack_mxfp4(x: Vector, target: Span) -> None:
    code = minimum(nearest_code(abs(_store_scale(x, target, 2)), _E2M1), _E2M1.largest)
    write_nibbles(select((x < 0) & (code != 0), code | 8, code), target + 1)


@traced
def unpack_mxfp8(blocks: Blocks, _: int) -> Group:
    return Group(blocks.words(1, 8), widen_float8(blocks.field(0, "uint8"), E8M0))


@traced
def pack_mxfp8(x: Vector, target: Span) -> None:
    scaled = at_least(at_most(_store_scale(x, target, 8), E4M3.limit), -E4M3.limit)
    store(target, 1, narrow_float8(scaled, E4M3))


MXFP4 = Format(
    "mxfp4", 32, ((1, 1), (4, 4)), unpack_mxfp4, pack_mxfp4, zero=12, largest=24, table=_CODES
)
MXFP8 = Format("mxfp8", 32, ((1, 1), (4, 8)), unpack_mxfp8, pack_mxfp8, minifloat=E4M3)
