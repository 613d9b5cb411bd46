"""ONNX's affine formats: `(code - zero_point) * scale`, with both kept in arrays of their own.

Products read a row's codes in blocks of 32, of which the last may be short.
"""

import math
from typing import NamedTuple

from cpukernels.formats.block import Blocks, Format, Group
from cpukernels.formats.nibbles import LOW_NIBBLES
from cpukernels.simd import cdiv, traced
from cpukernels.simd.minifloat import E4M3, E5M2


class Codes(NamedTuple):
    """The dtype that holds one of a format's codes, and their range."""

    dtype: str
    low: float
    high: float


CODES = {
    "int8": Codes("int8", -128, 127),
    "uint8": Codes("uint8", 0, 255),
    "int4": Codes("int8", -8, 7),
    "fp8_e4m3": Codes("float8_e4m3fn", -E4M3.limit, E4M3.limit),
    "fp8_e5m2": Codes("float8_e5m2", -E5M2.limit, E5M2.limit),
}


class Grid(NamedTuple):
    """Which values share a scale: all, those at one index of `axis`, or `block` along it."""

    shape: tuple[int, ...]
    axis: int | None = None
    block: int | None = None

    @property
    def scale_shape(self) -> tuple[int, ...]:
        shape, axis, block = self
        if axis is None:
            return ()
        if block is None:
            return (shape[axis],)
        return (*shape[:axis], cdiv(shape[axis], block), *shape[axis + 1 :])

    @property
    def folded(self) -> tuple[int, int, int]:
        """The shape with one axis before `axis` and one after it."""
        shape, axis, _ = self
        if axis is None:
            return 1, 1, math.prod(shape)
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


@traced
def unpack_bytes(blocks: Blocks, _: int) -> Group:
    return Group(blocks.words(0, 8))


@traced
def unpack_int8(blocks: Blocks, _: int) -> Group:
    return Group([word ^ 0x80808080 for word in blocks.words(0, 8)])


@traced
def unpack_int4(blocks: Blocks, _: int) -> Group:
    """Byte i has codes 2i and 2i + 1, so each word gives four even ones and then four odd."""
    words = [word ^ 0x88888888 for word in blocks.words(0, 4)]
    return Group([(word >> shift) & LOW_NIBBLES for word in words for shift in (0, 4)])


_EVEN_THEN_ODD = tuple(i + j for i in range(0, 32, 8) for j in (0, 2, 4, 6, 1, 3, 5, 7))

INT8 = Format("int8", 32, ((4, 8),), unpack_int8, zero=128, affine=True)
UINT8 = Format("uint8", 32, ((4, 8),), unpack_bytes, affine=True)
INT4 = Format(
    "int4", 32, ((4, 4),), unpack_int4, zero=8, largest=15, order=_EVEN_THEN_ODD, affine=True
)
FP8_E4M3 = Format("fp8_e4m3", 32, ((4, 8),), unpack_bytes, minifloat=E4M3, affine=True)
FP8_E5M2 = Format("fp8_e5m2", 32, ((4, 8),), unpack_bytes, minifloat=E5M2, affine=True)
