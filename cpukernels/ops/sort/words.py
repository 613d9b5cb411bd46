"""Words, the signed integers that every algorithm sorts, and what an algorithm has to offer.

A word is a key, or a key above `tag_bits` bits that hold its position. Words with equal keys come
in ascending order, so a stable algorithm need not look at the tags.
"""

from collections.abc import Callable
from typing import NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.loops.matrix import Matrix
from cpukernels.simd import Span, address_of, inline, lanes, load, native_lanes, size_of, store


class Word(NamedTuple):
    """The type of the words, fixed at compile time."""

    element: str  # int32 or int64

    @property
    def size(self) -> int:
        return size_of(self.element)

    @property
    def lanes(self) -> int:
        return native_lanes(self.element)

    @property
    def largest(self) -> int:
        return (1 << 8 * self.size - 1) - 1


@interface
def sort_words(
    routine: int, rows: int, n: int, words: Matrix, tag_bits: int, scratch: Span
) -> None:
    """Sort contiguous rows in place. `scratch` has room for one row."""


class Method(NamedTuple):
    """An algorithm's part in a sort."""

    address: Callable[[], int]  # of a `sort_words` routine, which this compiles
    cycles: float  # for each word
    # If it has one: for an element type, the address of one step that does all of a plain sort.
    fused: Callable[[str], int] | None = None


@inline
def copy_words(source: Span, target: Span, n: int) -> None:
    """Copy, unless the two are the same."""
    if address_of(source) != address_of(target):
        whole = n & -lanes(source)
        for i in range(0, whole, lanes(source)):
            store(target, i, load(source, i))
        store(target, whole, load(source, whole, n - whole), n - whole)
