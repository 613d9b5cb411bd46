"""GGUF's K formats: blocks of 256, in which each group has a small integer scale of its own.

Q2_K  | 16 x 2 four-bit factors | 256 pairs of bits | scale, minimum: float16 |
Q3_K  | 256 third bits | 256 pairs of bits | 16 six-bit factors | scale: float16 |
Q4_K  | scale, minimum: float16 | 8 x 2 six-bit factors | 256 nibbles |
Q5_K  | scale, minimum: float16 | 8 x 2 six-bit factors | 256 fifth bits | 256 nibbles |
Q6_K  | 256 nibbles | 256 pairs of high bits | 16 x int8 factors | scale: float16 |
"""

from typing import Any

from cpukernels.formats.block import Blocks, Format, Group
from cpukernels.formats.nibbles import LOW_NIBBLES, as_float, signed_factor
from cpukernels.simd import cast, select, traced


def _two_bits(blocks: Blocks, g: Any, offset: int) -> list[Any]:
    """Each half of a block has 32 bytes, which its groups of 16 fill from bit 0 up."""
    words = blocks.words(offset + 32 * (g >> 3) + 16 * (g & 1), 4)
    return [(word >> (g & 6)) & 0x03030303 for word in words]


def _byte(blocks: Blocks, offset: int, i: Any) -> Any:
    """A word whose lowest byte is byte i after `offset`."""
    return blocks.field(offset + (i & 12), "uint32") >> 8 * (i & 3)


@traced
def unpack_q2_k(blocks: Blocks, g: int) -> Group:
    """Byte g has the factor of the scale in its low nibble, and that of the minimum above."""
    factors = _byte(blocks, 0, g)
    scale = blocks.field(80, "float16") * as_float(factors & 15)
    minimum = blocks.field(82, "float16") * as_float((factors >> 4) & 15)
    return Group(_two_bits(blocks, g, 16), scale, -minimum)


@traced
def unpack_q3_k(blocks: Blocks, g: int) -> Group:
    """The factors' low nibbles fill 8 bytes, and their high bits 4, each from bit 0 up."""
    pairs = zip(_two_bits(blocks, g, 32), blocks.words(16 * (g & 1), 4), strict=True)
    words = [low | (((high >> (g >> 1)) << 2) & 0x04040404) for low, high in pairs]
    low, high = _byte(blocks, 96, g & 7) >> 4 * (g >> 3), _byte(blocks, 104, g & 3) >> 2 * (g >> 2)
    return Group(words, blocks.field(108, "float16") * signed_factor(low, high))


def _group_of_32(blocks: Blocks, g: Any, offset: int) -> Group:
    """Groups 2i and 2i + 1 are the low and high nibbles of the same 32 bytes.

    The factors fill three words, with a byte for each of groups j and j + 4. Group j has the low
    six bits in the first two. Group j + 4 has their top two bits, over a nibble of the third.
    """
    words = [(w >> 4 * (g & 1)) & LOW_NIBBLES for w in blocks.words(offset + 32 * (g >> 1), 8)]
    first, second, third = (word >> 8 * (g & 3) for word in blocks.words(4, 3))

    def factor(own: Any, nibble: Any) -> Any:
        return as_float(select(g < 4, own & 63, ((own >> 2) & 48) | (nibble & 15)))

    scale = blocks.field(0, "float16") * factor(first, third)
    return Group(words, scale, -(blocks.field(2, "float16") * factor(second, third >> 4)))


@traced
def unpack_q4_k(blocks: Blocks, g: int) -> Group:
    return _group_of_32(blocks, g, 16)


@traced
def unpack_q5_k(blocks: Blocks, g: int) -> Group:
    """Bit g of byte i is the fifth bit of code i in group g."""
    group = _group_of_32(blocks, g, 48)
    pairs = zip(group.words, blocks.words(16, 8), strict=True)
    return group._replace(words=[low | (((high >> g) << 4) & 0x10101010) for low, high in pairs])


@traced
def unpack_q6_k(blocks: Blocks, g: int) -> Group:
    """Unpack a group of Q6_K.

    Each half of a block has 64 bytes of nibbles and 32 of high bits, filled from bit 0 up.
    """
    half, within = g >> 3, g & 7
    lows = blocks.words(64 * half + 16 * (within & 3), 4)
    highs = blocks.words(128 + 32 * half + 16 * (within & 1), 4)
    words = [
        ((low >> (within & 4)) & LOW_NIBBLES) | (((high >> (within & 6)) << 4) & 0x30303030)
        for low, high in zip(lows, highs, strict=True)
    ]
    factor = (blocks.field(192 + (g & 12), "int32") << 24 - 8 * (g & 3)) >> 24
    return Group(words, blocks.field(208, "float16") * cast(factor, "float32"))


_OF_16: dict[str, Any] = {"group": 16, "order": range(16)}
Q2_K = Format("q2_k", 256, ((4, 20), (2, 2)), unpack_q2_k, largest=3, **_OF_16)
Q3_K = Format("q3_k", 256, ((4, 27), (2, 1)), unpack_q3_k, zero=4, largest=7, **_OF_16)
Q4_K = Format("q4_k", 256, ((2, 2), (4, 35)), unpack_q4_k, largest=15)
Q5_K = Format("q5_k", 256, ((2, 2), (4, 43)), unpack_q5_k, largest=31)
Q6_K = Format("q6_k", 256, ((4, 52), (2, 1)), unpack_q6_k, zero=32, largest=63, **_OF_16)
