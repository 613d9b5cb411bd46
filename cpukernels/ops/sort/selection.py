"""Selection: which of some candidates have the k least keys, and in what order."""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.sort.batch import HIGH, LOW, Batch, Order, run_step
from cpukernels.ops.sort.network import longest_row
from cpukernels.ops.sort.quicksort import MAX_DEPTH, split_words
from cpukernels.ops.sort.words import Word, copy_words, sort_words
from cpukernels.simd import Span, inline, iota, lanes, load, maximum, minimum, traced, view
from cpukernels.simd.compress import count_true, lowest_bit, mask_bits, store_packed

BLOCK = longest_row(Word("int64"))
SLACK = 32  # entries past the last candidate that whole vectors may read or write


class Pool(NamedTuple):
    """Candidates in the order of their positions, and room to work. All spans hold int64."""

    keys: Span
    positions: Span
    words: Span
    scratch: Span
    cells: Span  # a few, for routines to answer in


def pool_bytes(capacity: int) -> int:
    """The size of a pool."""
    return 8 * (4 * (capacity + SLACK) + SLACK)


@traced
def pool_at(workspace: Span, capacity: int) -> Pool:
    """The pool at the start of a workspace."""
    return Pool(*(view(workspace, "int64") + i * (capacity + SLACK) for i in range(5)))


class Selector(NamedTuple):
    """How many to keep, and the addresses of the routines that it takes."""

    k: int
    order: Order
    split: int
    tag: int
    untag: int


@traced
def _as_row(words: Span) -> Matrix:
    return Matrix(view(words, "uint8"), 0, 8)


@inline
def position_of(values: Span, value: Any, occurrence: int) -> int:
    """Where `value` stands for the first, second, ... time. It must, and a vector must follow."""
    i, equal = 0, load(values) == value
    while count_true(equal) < occurrence:
        i, occurrence = i + lanes(values), occurrence - count_true(equal)
        equal = load(values, i) == value
    bits = mask_bits(equal)
    for _ in range(occurrence - 1):
        bits &= bits - 1
    return i + lowest_bit(bits)


@inline
def _quickselect(selector: Selector, pool: Pool, count: int) -> None:
    """Bring the k least words to the front, the greatest of them last."""
    start, stop, scratch = 0, count, view(pool.scratch, "uint8")
    for _ in range(MAX_DEPTH):
        if stop - start <= BLOCK:
            break
        words = view(pool.words + start, "uint8")
        split_words(selector.split, stop - start, words, scratch, view(pool.cells, "uint8"))
        middle = start + pool.cells[0]
        if middle == stop:
            return
        start, stop = (start, middle) if selector.k <= middle else (middle, stop)
    sort_words(selector.order.sort_run, 1, stop - start, _as_row(pool.words + start), 0, scratch)


@inline
def keep_best(selector: Selector, pool: Pool, count: int) -> int:
    """Leave k candidates in the pool, and return the worst one's key. The earlier wins a tie."""
    copy_words(pool.keys, pool.words, count)
    _quickselect(selector, pool, count)
    worst, ties, kept = pool.words[selector.k - 1], 0, 0
    for i in range(selector.k):
        ties += pool.words[i] == worst
    last = position_of(pool.keys, worst, ties)
    for i in range(0, count, lanes("int64")):
        keys, place = load(pool.keys, i), iota("int64") + i
        keep = ((keys < worst) & (place < count)) | ((keys == worst) & (place <= last))
        store_packed(pool.positions, kept, load(pool.positions, i), keep)
        kept += store_packed(pool.keys, kept, keys, keep)
    return worst


@inline
def write_best(selector: Selector, pool: Pool, count: int, out: Matrix) -> None:
    """Write the positions of the best k, the best first: an argsort of the keys."""
    low = high = pool.keys[0]
    for i in range(count):
        low, high = minimum(low, pool.keys[i]), maximum(high, pool.keys[i])
    pool.cells[LOW], pool.cells[HIGH] = low, high
    order, keys, words = selector.order, _as_row(pool.keys), _as_row(pool.words)
    scratch, survey = view(pool.scratch, "uint8"), view(pool.cells, "uint8")
    batch = Batch(1, 0, count, keys, keys, words, words, scratch, survey)
    run_step(selector.tag, batch, order)
    sort_words(order.sort_run, 1, count, words, order.tag_bits, scratch)
    run_step(selector.untag, batch, order)
    for i in range(selector.k):
        at(out, 0, i, "int64")[0] = pool.positions[pool.words[i]]
