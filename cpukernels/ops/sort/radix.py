"""`radix`: a counting sort for each digit of the keys, the least significant first."""

from typing import Any

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.sort.driver import Method
from cpukernels.ops.sort.keys import Encoding, SortWords, Word, copy_words
from cpukernels.simd import Span, cast, cdiv, inline, maximum, minimum, stack, traced, view
from cpukernels.simd.compress import bit_length

_DIGIT_BITS = 8  # 256 cache lines are being filled at a time, which L1 can hold
_DIGITS = 1 << _DIGIT_BITS


@SortWords.routine()
def radix_rows(
    word: Word, rows: int, n: int, words: Matrix, tag_bits: int, _rank: int, scratch: Span
) -> None:
    """Sort by the digits of each key's excess over the least, so a small range takes few passes."""
    for row in range(rows):
        home = at(words, row, 0, word.element)
        source, target = home, view(scratch, word.element)
        low = high = home[0]
        for i in range(n):
            low, high = minimum(low, home[i]), maximum(high, home[i])
        least = low >> tag_bits << tag_bits
        for shift in range(tag_bits, bit_length(_excess(high, least, 0)), _DIGIT_BITS):
            _sort_by_digit(source, target, n, least, shift)
            source, target = target, source
        copy_words(source, home, n)


@inline
def _sort_by_digit(source: Span, target: Span, n: int, least: int, shift: int) -> None:
    places = stack("int64", _DIGITS)
    for digit in range(_DIGITS):
        places[digit] = 0
    for i in range(n):
        places[_excess(source[i], least, shift) & _DIGITS - 1] += 1
    place = 0
    for digit in range(_DIGITS):
        places[digit], place = place, place + places[digit]
    for i in range(n):
        word = source[i]
        digit = _excess(word, least, shift) & _DIGITS - 1
        target[places[digit]], places[digit] = word, places[digit] + 1


@traced
def _excess(word: Any, least: Any, shift: int) -> Any:
    return cast(cast(cast(word, "int64") - least, "uint64") >> shift, "int64")


def radix(encoding: Encoding, n: int) -> Method:
    """Propose radix sort, which needs no vectors, and so wins where they are short."""
    digit_cycles = 4 + encoding.word.size / 4 + 2 * _DIGITS / max(n, 1)
    cycles = cdiv(encoding.key_bits, _DIGIT_BITS) * digit_cycles + 1
    return Method(radix_rows.of(encoding.word), cycles)
