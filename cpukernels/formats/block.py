"""What a format is: the layout of a block, and how to unpack it into vectors.

Blocks are unpacked side by side, one in each lane, from a copy in which their fields are
interleaved (see `interleave.py`). Unpacking thus reads like scalar code on one block, and no
value ever has to move between lanes. A "word" is a uint32 that holds four one-byte codes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cpukernels.simd import Span, Vector, bitcast, cast, fma, load, traced, view
from cpukernels.simd.bytes import lookup_words
from cpukernels.simd.minifloat import widen_float8_words, word_unit


class Blocks(NamedTuple):
    """`lanes` of `width` interleaved blocks, from block `first` on. For traced functions."""

    start: Span
    width: int
    first: int
    lanes: int

    def field(self, offset: Any, element: str) -> Any:
        """What each block has at this byte offset."""
        return load(view(self.start + offset * self.width, element), self.first, lanes=self.lanes)

    def words(self, offset: Any, count: int) -> list[Any]:
        return [self.field(offset + 4 * i, "uint32") for i in range(count)]


class Group(NamedTuple):
    """Codes that share a scale. Each stands for `(level - zero_point) * scale + minimum`."""

    words: Sequence[Vector]
    scale: Any = None  # an affine format has none in its blocks
    minimum: Any = None
    zero_point: Any = None


class Format(NamedTuple):
    """A format, fixed at compile time. An integer code's level is `code - zero`."""

    name: str
    size: int  # values in a block
    fields: tuple[tuple[int, int], ...]  # runs of (bytes in a field, number of fields)
    unpack: Any  # traced: (blocks, which group of the block) -> Group
    pack: Any = None  # traced: (a block's values, where to) -> the largest float16 that it stored
    zero: int = 0
    largest: int = 255  # of the codes
    group: int = 32  # values in a group
    minifloat: Any = None  # the `Minifloat` of the codes, unless they are integers
    order: Sequence[int] = range(32)  # the place in the group of each code that `unpack` gives
    affine: bool = False  # whether scales and zero points are arrays of their own
    table: Sequence[int] = ()  # 16 codes, if what `unpack` gives are indices of them

    @property
    def nbytes(self) -> int:
        return sum(size * count for size, count in self.fields)

    @property
    def groups(self) -> int:
        return self.size // self.group


def levels(format: Format, word: Vector) -> list[Any]:
    """The four codes of a word, as float32."""
    if format.minifloat:
        unit = word_unit(format.minifloat)
        return [each * unit for each in widen_float8_words(word, format.minifloat)]
    word = lookup_words(format.table, word)
    codes = (bitcast((word >> 8 * i) & 0xFF, "int32") for i in range(4))
    return [cast(code - format.zero, "float32") for code in codes]


def value(level: Vector, group: Group) -> Any:
    """What a level stands for. Beside a minimum the product is exact, so fusing changes no bit."""
    if group.zero_point is not None:
        level = level - group.zero_point
    return level * group.scale if group.minimum is None else fma(level, group.scale, group.minimum)


@traced
def group_values(format: Format, start: Span, lanes: int, index: int) -> tuple[Vector, ...]:
    """Vector i holds value i of one group, of each of `lanes` interleaved blocks."""
    group = format.unpack(Blocks(start, lanes, 0, lanes), index)
    return tuple(value(level, group) for word in group.words for level in levels(format, word))
