"""Merge sort, a word at a time, for the rows that suit neither quicksort nor a network."""

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.sort.keys import SortWords, Word, copy_words
from cpukernels.simd import Span, inline, minimum, view


@inline
def merge_sort(words: Span, n: int, scratch: Span) -> None:
    """Merge runs of 1, 2, 4, ... words, back and forth between `words` and `scratch`."""
    source, target, width = words, scratch, 1
    while width < n:
        start = 0
        while start < n:
            middle, stop = minimum(start + width, n), minimum(start + 2 * width, n)
            left, right = start, middle
            for i in range(start, stop):
                if right == stop or (left < middle and source[left] <= source[right]):
                    target[i], left = source[left], left + 1
                else:
                    target[i], right = source[right], right + 1
            start = stop
        source, target, width = target, source, 2 * width
    copy_words(source, words, n)


@SortWords.routine()
def merge_rows(
    word: Word, rows: int, n: int, words: Matrix, _bits: int, _rank: int, scratch: Span
) -> None:
    """Sort one row after the other."""
    for row in range(rows):
        merge_sort(at(words, row, 0, word.element), n, view(scratch, word.element))
