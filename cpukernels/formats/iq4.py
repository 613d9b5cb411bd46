"""GGUF's IQ4 formats, whose nibbles choose among 16 levels that lie closer together near 0.

IQ4_NL  | scale: float16 | 32 nibbles |
IQ4_XS  | scale: float16 | 8 x 2 high bits of factors | 8 low nibbles of factors | 256 nibbles |
"""

from typing import Any

from cpukernels.formats.block import Blocks, Format, Group
from cpukernels.formats.nibbles import read_nibbles, signed_factor
from cpukernels.simd import cast, traced

LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_CODES = tuple(128 + level for level in LEVELS)


@traced
def unpack_iq4_nl(blocks: Blocks, _: int) -> Group:
    return Group(read_nibbles(blocks, 2), blocks.field(0, "float16"))


@traced
def unpack_iq4_xs(blocks: Blocks, g: Any) -> Group:
    low = blocks.field(4, "uint32") >> 4 * g
    high = cast(blocks.field(2, "uint16"), "uint32") >> 2 * g
    scale = blocks.field(0, "float16") * signed_factor(low, high)
    return Group(read_nibbles(blocks, 8 + 16 * g), scale)


IQ4_NL = Format("iq4_nl", 32, ((2, 1), (4, 4)), unpack_iq4_nl, zero=128, table=_CODES)
IQ4_XS = Format("iq4_xs", 256, ((2, 2), (4, 33)), unpack_iq4_xs, zero=128, table=_CODES)
