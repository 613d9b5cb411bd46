"""Tags: a stable argsort as a plain sort of words that hold a key above its position.

    | key - least key, without its last `shift` bits | position (tag_bits) |

32-bit keys always fit. 64-bit keys lose the bits that do not, and the rare runs of words that then
look equal are sorted once more, by the lost bits. Two rounds are enough for 2**32 positions.
"""

from typing import Any

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.sort.batch import HIGH, LOW, Batch, Order, run_step
from cpukernels.ops.sort.words import sort_words
from cpukernels.runtime.arrays import Array
from cpukernels.simd import (
    ALL,
    Span,
    cast,
    inline,
    iota,
    lanes,
    load,
    maximum,
    store,
    traced,
    view,
)
from cpukernels.simd.compress import any_true, bit_length


def check_positions(op: str, x: Array, axis: int) -> None:
    """Refuse an axis that is too long for tags."""
    if x.shape[axis] > 1 << 32 and x.size:
        raise ValueError(f"{op}: the axis has {x.shape[axis]:,} elements, expected at most 2**32")


def tag_bits(n: int) -> int:
    """The bits that the positions in a row of `n` take."""
    return max(n - 1, 1).bit_length()


@traced
def _scale(batch: Batch, order: Order) -> tuple[Any, Any]:
    """The least key, and the shift."""
    survey = view(batch.survey, "int64")
    return survey[LOW], maximum(bit_length(survey[HIGH] - survey[LOW]) + order.tag_bits - 64, 0)


@traced
def _word(excess: Any, position: Any, order: Order) -> Any:
    return (cast(excess, "int64") << order.tag_bits | position) ^ 1 << 63


@traced
def _tag(keys: Span, words: Span, i: int, live: Any, least: int, shift: int, order: Order) -> None:
    excess = cast(load(keys, i, live) - least, "uint64") >> shift
    store(words, i, _word(excess, iota("int64") + i, order), live)


@run_step.routine()
def tag(_: None, batch: Batch, order: Order) -> None:
    """Make words of the keys."""
    least, shift = _scale(batch, order)
    tail = (batch.stop - batch.start) % lanes("int64")
    for row in range(batch.rows):
        keys, words = at(batch.keys, row, 0, "int64"), at(batch.words, row, 0, "int64")
        for i in range(batch.start, batch.stop - tail, lanes("int64")):
            _tag(keys, words, i, ALL, least, shift, order)
        if tail:
            _tag(keys, words, batch.stop - tail, tail, least, shift, order)


@traced
def _by_lost_bits(word: int, keys: Span, least: int, shift: int, order: Order) -> Any:
    position = word & (1 << order.tag_bits) - 1
    return _word(keys[position] - least & (1 << shift) - 1, position, order)


@inline
def _settle_runs(words: Span, keys: Span, batch: Batch, order: Order) -> None:
    (least, shift), bits, start = _scale(batch, order), order.tag_bits, batch.start
    while start < batch.stop - 1:
        whole = start + lanes(words) < batch.stop
        if whole and not any_true((load(words, start) ^ load(words, start + 1)) >> bits == 0):
            start += lanes(words)
            continue
        stop = start + 1
        while stop < batch.stop and (words[stop] ^ words[start]) >> bits == 0:
            stop += 1
        if stop - start > 1:
            descents = 0
            for i in range(start, stop):
                words[i] = _by_lost_bits(words[i], keys, least, shift, order)
                descents += i > start and words[i] < words[i - 1]
            if descents:
                run = Matrix(view(words + start, "uint8"), 0, 8)
                sort_words(order.sort_run, 1, stop - start, run, bits, batch.scratch)
        start = stop


@run_step.routine()
def untag(_: None, batch: Batch, order: Order) -> None:
    """Write the positions, in the order of the whole keys. No run crosses the batch's edge."""
    shift, mask = _scale(batch, order)[1], (1 << order.tag_bits) - 1
    tail = (batch.stop - batch.start) % lanes("int64")
    for row in range(batch.rows):
        words, target = at(batch.words, row, 0, "int64"), at(batch.target, row, 0, "int64")
        if shift:
            _settle_runs(words, at(batch.keys, row, 0, "int64"), batch, order)
        for i in range(batch.start, batch.stop - tail, lanes("int64")):
            store(target, i, load(words, i) & mask)
        if tail:
            store(target, batch.stop - tail, load(words, batch.stop - tail, tail) & mask, tail)
