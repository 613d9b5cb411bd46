"""`quicksort`: partitions a vector at a time, down to pieces that a network sorts in registers.

A partition reads forwards, and packs the low words into the piece's home and the high ones into
scratch. Neither overtakes the reading, so the source may be either of the two:

    home     | 5 1 8 2 9 3 |    ->    | 1 2 3 . . . |       the high words are sorted next,
    scratch  | . . . . . . |          | 5 8 9 . . . |       on their way to the dots at home

Both sides keep their order. A piece whose keys are all equal is therefore in order, tags and all,
and one test serves sorted, constant and few-valued input. To select, as `topk` does, is to leave
unsorted every piece that holds neither the wanted rank nor the next.
"""

import math
from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.sort.bitonic import REGISTERS, longest_row, network_cycles, sort_vectors
from cpukernels.ops.sort.driver import Method
from cpukernels.ops.sort.keys import EVERY_RANK, Encoding, SortWords, Word, copy_words
from cpukernels.ops.sort.merge import merge_sort
from cpukernels.ops.sort.plan import rough_log2
from cpukernels.simd import (
    ALL,
    TARGET,
    Span,
    address_of,
    first,
    inline,
    iota,
    lanes,
    load,
    maximum,
    minimum,
    select,
    size_of,
    stack,
    store,
    traced,
    view,
    when,
)
from cpukernels.simd.compress import lowest_bit, mask_bits, store_packed, store_selected

_MAX_DEPTH = 64  # of partitions: over twice what a billion random words need on average
_LARGE = 2048  # words that repay a larger sample


class Limits(NamedTuple):
    """The words, and the depth at which merge sort takes over from bad pivots."""

    word: Word
    depth: int = _MAX_DEPTH

    @property
    def leaf(self) -> int:
        return longest_row(self.word)


@SortWords.routine()
def quicksort_rows(
    limits: Limits, rows: int, n: int, words: Matrix, tag_bits: int, rank: int, spare: Span
) -> None:
    """Sort each row's pieces from the right. Those that wait lie side by side on the left."""
    scratch = view(spare, limits.word.element)
    starts, depths = stack("int64", _MAX_DEPTH), stack("int64", _MAX_DEPTH)
    for number in range(rows):
        row = at(words, number, 0, limits.word.element)
        source, start, stop, depth, waiting = row, 0, n, 0, 0
        while True:
            home, count = row + start, stop - start
            wanted = rank == EVERY_RANK or start - 1 <= rank < stop
            descent = first_descent(source, count) if wanted and count > limits.leaf else count
            if wanted and count <= limits.leaf:
                _sort_in_registers(limits.word, source, home, count)
            elif descent < count and depth < limits.depth:
                starts[waiting], depths[waiting] = start, depth + 1
                limit = _choose_limit(source, count, descent, tag_bits)
                start += partition(source, count, limit, home, scratch)
                source, depth, waiting = scratch, depth + 1, waiting + 1
                continue
            else:
                copy_words(source, home, count)
                if descent < count:
                    merge_sort(home, count, scratch)
            if not waiting:
                break
            waiting -= 1
            start, stop, depth = starts[waiting], start, depths[waiting]
            source = row + start


@inline
def partition(source: Span, n: int, limit: int, home: Span, scratch: Span) -> int:
    """Pack the words up to `limit` into `home` and the others into `scratch`. Count the former."""
    low, high, whole = home, scratch, n & -lanes(source)
    for i in range(0, whole, lanes(source)):
        words = load(source, i)
        count = store_packed(low, 0, words, words <= limit)
        store_packed(high, 0, words, words > limit)
        low, high = low + count, high + (lanes(source) - count)
    live = first(n - whole, lanes(source))
    words = load(source, whole, live)
    store_selected(high, 0, words, live & (words > limit))
    return _distance(home, low) + store_selected(low, 0, words, live & (words <= limit))


@traced
def _distance(start: Span, stop: Span) -> Any:
    return (address_of(stop) - address_of(start)) >> size_of(start.element).bit_length() - 1


@inline
def _choose_limit(words: Span, n: int, descent: int, tag_bits: int) -> int:
    """Choose a limit between two keys, with words on both sides."""
    pivot = _remedian(words, n // 27, 27) if n > _LARGE else _remedian(words, n // 9, 9)
    # The descent shows two keys. The pivot's equals go to the side that might otherwise be empty.
    tags = (1 << tag_bits) - 1
    return select(words[descent] < pivot & ~tags, (pivot & ~tags) - 1, pivot | tags)


@traced
def _remedian(words: Span, step: int, count: int) -> Any:
    """Take the median of three medians of three ..., over `count` words that lie `step` apart."""
    if count == 1:
        return words[step >> 1]
    a, b, c = (_remedian(words + i * count // 3 * step, step, count // 3) for i in range(3))
    return maximum(minimum(a, b), minimum(maximum(a, b), c))


@inline
def first_descent(words: Span, n: int) -> int:
    """Find the first word that is below the one before it, or give `n`, which exceeds a vector."""
    for start in range(1, n, lanes(words)):
        i = minimum(start, n - lanes(words))
        descents = mask_bits(load(words, i) < load(words, i - 1))
        if descents:
            return i + lowest_bit(descents)
    return n


@traced
def _sort_in_registers(word: Word, source: Span, home: Span, n: int) -> None:
    """Sort `n` words with the smallest network that holds them."""
    for size in (word.lanes << i for i in range(1, REGISTERS.bit_length())):
        fewer = size // 2 if size > 2 * word.lanes else 0
        with when((n > fewer) & (n <= size)):
            starts = range(0, size, word.lanes)
            live = {i: iota(word.element) + i < n for i in starts if i >= fewer}
            vectors = [load(source, i, live.get(i, ALL), word.largest) for i in starts]
            for i, vector in zip(starts, sort_vectors(vectors, size), strict=True):
                store(home, i, vector, live.get(i, ALL))


def partition_cycles(word: Word) -> float:
    """Estimate the cycles for each word. Plain SSE2 cannot permute, and packs a word at a time."""
    return 3 if TARGET.isa == "generic" else 6 / word.lanes


def quicksort(encoding: Encoding, n: int) -> Method:
    """Propose quicksort. Narrow keys run out of values before the pieces fit a network."""
    word, key_bits = encoding.word, encoding.key_bits
    leaf = min(longest_row(word), max(1 << (n - 1).bit_length(), 2 * word.lanes))
    levels = max(rough_log2(n) + math.log2(1.4 / leaf), 0)  # a network is about 70% full
    leaves = 1.4 * network_cycles(word, leaf) * max(leaf / max(n, 1), 1) + 100 / leaf
    cycles = min(levels, key_bits + 1) * partition_cycles(word) + leaves * (levels < key_bits)
    return Method(quicksort_rows.of(Limits(word)), cycles)
