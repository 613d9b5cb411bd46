"""Elements as words, the signed integers that every algorithm sorts, and the passes between them.

    source --encode--> keys --tag--> words --sort--> words --decode or untag--> target

A key is an integer in the order of the elements. A float is a sign and a magnitude, and its key is
the magnitude or its negative. Both zeros thus have one key, and every NaN is given one too.

For `sort` the keys are the words. For `argsort` a word is a key tagged with its position:

    | key - least key, without its last `shift` bits | position (tag_bits) |

32-bit keys always fit. 64-bit keys lose the bits that do not, and the rare runs of words that then
look equal are sorted once more, by the lost bits. Two rounds are enough for 2**32 positions.
"""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.loops.copy import copy_bytes
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import AHEAD, fold_vectors, for_vectors
from cpukernels.simd import (
    ALL,
    ELEMENTS,
    Span,
    Vector,
    address_of,
    cast,
    first,
    inline,
    iota,
    lanes,
    load,
    maximum,
    minimum,
    native_lanes,
    prefetch,
    reduce_max,
    reduce_min,
    select,
    size_of,
    splat,
    store,
    traced,
    view,
    when,
)
from cpukernels.simd.compress import any_true, bit_length, count_true, store_selected

# A batch's statistics, as int64: the keys' range, and whether any stands for a NaN or -0.0.
LOW, HIGH, LOSSY, STATS = range(4)
EVERY_RANK = -1
FAR_AHEAD = 2 * AHEAD  # into L2, so that the next rows arrive while these are sorted
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}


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


class SortWords(Fn):
    """Sorts contiguous rows of words in place. `scratch` has room for one row.

    Words with equal keys come in ascending order, so a stable algorithm need not look at the tags.
    Unless `rank` is `EVERY_RANK`, it is enough to select: to put the words of that rank and of the
    next in their places, with no greater one before them and no lesser one after them.
    """

    def __call__(
        self, rows: int, n: int, words: Matrix, tag_bits: int, rank: int, scratch: Span
    ) -> None: ...


class Order(NamedTuple):
    """How elements become words."""

    flip: int  # xor-ed into each key: -1 reverses the order
    nan: int  # the key of every NaN
    tag_bits: int = 0
    sort_run: SortWords = SortWords()  # for a run of any length


class Batch(NamedTuple):
    """The same columns of some rows, in each of their forms. All rows are contiguous."""

    rows: int
    start: int
    stop: int
    source: Matrix
    keys: Matrix
    words: Matrix
    target: Matrix
    scratch: Span  # room for a word for each column
    stats: Span


class Pass(Fn):
    """Takes a batch from one form to the next."""

    def __call__(self, batch: Batch, order: Order) -> None: ...


class Encoding(NamedTuple):
    """An element type and the types of its keys and words, fixed at compile time."""

    element: str
    tagged: bool = False  # whether keys are stored as int64, to leave room for positions

    @property
    def size(self) -> int:
        return size_of(self.element)

    @property
    def is_float(self) -> bool:
        return self.element in _INFINITY

    @property
    def bits(self) -> str:
        """The integer type that elements are read and written as."""
        return f"int{8 * self.size}" if self.is_float else self.element.replace("bool", "uint8")

    @property
    def key(self) -> Word:
        return Word("int64" if self.size == 8 else "int32")

    @property
    def key_bits(self) -> int:
        return 1 if self.element == "bool" else 8 * self.size

    @property
    def word(self) -> Word:
        return Word("int64") if self.tagged else self.key

    @property
    def lanes(self) -> int:
        return self.key.lanes

    @property
    def sign(self) -> int:
        return 1 << 8 * self.size - 1

    @property
    def bias(self) -> int:
        """What takes an unsigned integer that fills its key into the signed range."""
        return self.sign if ELEMENTS[self.element].kind == "u" and self.size >= 4 else 0

    def order(self, descending: bool, nan_first: bool) -> Order:
        """Choose the keys. NaN's is next to an infinity's, so that their range stays small."""
        beyond = _INFINITY.get(self.element, 0) + 1
        return Order(-descending, ~beyond if nan_first else beyond)


@traced
def load_bits(encoding: Encoding, row: Span, i: int, live: Any = ALL) -> Vector:
    """Load a vector of elements, extended to the keys' type."""
    return cast(load(view(row, encoding.bits), i, live, lanes=encoding.lanes), encoding.key.element)


@traced
def keys_of(encoding: Encoding, bits: Vector, order: Order) -> Vector:
    """Turn what `load_bits` gives into keys."""
    if not encoding.is_float:
        return bits ^ encoding.bias ^ order.flip
    magnitude = bits & encoding.sign - 1
    keys = select(bits < 0, -magnitude, bits) ^ order.flip
    return select(magnitude > _INFINITY[encoding.element], order.nan, keys)


@traced
def bits_of(encoding: Encoding, keys: Vector, order: Order) -> Vector:
    """Undo `keys_of`, except where `is_lossy`."""
    bits = keys ^ order.flip ^ encoding.bias
    return select(bits < 0, encoding.sign - bits, bits) if encoding.is_float else bits


@traced
def is_lossy(encoding: Encoding, bits: Vector) -> Vector:
    """Mark the lanes that hold a NaN or -0.0, which their keys cannot give back."""
    if not encoding.is_float:
        return first(0, encoding.lanes)
    return (bits & encoding.sign - 1 > _INFINITY[encoding.element]) | (bits == -encoding.sign)


@Pass.routine()
def encode(encoding: Encoding, batch: Batch, order: Order) -> None:
    """Write the keys and their statistics."""
    seen, n, stats = _nothing_seen(encoding), batch.stop - batch.start, view(batch.stats, "int64")
    for row in range(batch.rows):
        source = at(batch.source, row, batch.start)
        keys = at(batch.keys, row, batch.start, encoding.word.element)
        seen = fold_vectors(n, encoding.lanes, _encode, seen, encoding, order, source, keys)
    low, high, lossy = seen
    stats[LOW], stats[HIGH], stats[LOSSY] = reduce_min(low), reduce_max(high), any_true(lossy)


@traced
def _nothing_seen(encoding: Encoding) -> tuple[Vector, ...]:
    """Start the statistics. Only 64-bit keys need their true range, to make room for tags."""
    top = splat(encoding.key.largest, encoding.key.element)
    return (top, ~top, top < 0) if encoding.size == 8 else (~top, top, top < 0)


@traced
def _encode(
    i: int, live: Any, seen: Any, encoding: Encoding, order: Order, source: Span, target: Span
) -> tuple[Vector, ...]:
    prefetch(source + (i * encoding.size + FAR_AHEAD), 2)
    bits, (low, high, lossy) = load_bits(encoding, source, i, live), seen
    keys = keys_of(encoding, bits, order)
    store(target, i, keys, live)
    if encoding.tagged and encoding.size == 8:
        real = True if live is ALL else first(live, encoding.lanes)
        low, high = select(real, minimum(low, keys), low), select(real, maximum(high, keys), high)
    return low, high, lossy if encoding.tagged else lossy | is_lossy(encoding, bits)


@Pass.routine()
def decode(encoding: Encoding, batch: Batch, order: Order) -> None:
    """Write the elements that the sorted keys stand for."""
    n = batch.stop - batch.start
    for row in range(batch.rows):
        keys = at(batch.words, row, batch.start, encoding.key.element)
        target = at(batch.target, row, batch.start, encoding.bits)
        for_vectors(n, encoding.lanes, _decode, encoding, order, keys, target)


@traced
def _decode(i: int, live: Any, encoding: Encoding, order: Order, keys: Span, target: Span) -> None:
    store(target, i, bits_of(encoding, load(keys, i, live), order), live)


@Pass.routine()
def restore(encoding: Encoding, batch: Batch, order: Order) -> None:
    """Copy the zeros and NaNs of whole rows over their decoded runs, as a stable sort has them."""
    for row in range(batch.rows):
        source, target = at(batch.source, row, 0), at(batch.target, row, 0, encoding.bits)
        next_zero, next_nan = 0, batch.stop
        for i in range(0, batch.stop, encoding.lanes):
            # Dead lanes are zeros, which neither count includes.
            keys = keys_of(encoding, load_bits(encoding, source, i, batch.stop - i), order)
            next_zero += count_true(keys < order.flip)
            next_nan -= count_true(keys == order.nan)
        for i in range(0, batch.stop, encoding.lanes):
            live = first(batch.stop - i, encoding.lanes)
            bits = load_bits(encoding, source, i, live)
            keys = keys_of(encoding, bits, order)
            zeros, nans = live & (keys == order.flip), keys == order.nan
            if any_true(zeros):
                next_zero += store_selected(target, next_zero, bits, zeros)
            if any_true(nans):
                next_nan += store_selected(target, next_nan, bits, nans)


@Pass.routine()
def tag(_: None, batch: Batch, order: Order) -> None:
    """Make words of the keys and their positions."""
    least, shift = _scale(batch, order)
    for row in range(batch.rows):
        for_vectors(batch.stop - batch.start, lanes("int64"), _tag, batch, order, row, least, shift)


@traced
def _tag(j: int, live: Any, batch: Batch, order: Order, row: int, least: int, shift: int) -> None:
    i = batch.start + j
    excess = cast(load(at(batch.keys, row, 0, "int64"), i, live) - least, "uint64") >> shift
    store(at(batch.words, row, 0, "int64"), i, _word(excess, iota("int64") + i, order), live)


@traced
def _scale(batch: Batch, order: Order) -> tuple[Any, Any]:
    """Give the least key, and the number of low bits that the keys lose to the tags."""
    stats = view(batch.stats, "int64")
    return stats[LOW], maximum(bit_length(stats[HIGH] - stats[LOW]) + order.tag_bits - 64, 0)


@traced
def _word(excess: Any, position: Any, order: Order) -> Any:
    return (cast(excess, "int64") << order.tag_bits | position) ^ 1 << 63


@Pass.routine()
def untag(_: None, batch: Batch, order: Order) -> None:
    """Write the positions, in the order of the whole keys. No run crosses the batch's edge."""
    n, shift, mask = batch.stop - batch.start, _scale(batch, order)[1], (1 << order.tag_bits) - 1
    for row in range(batch.rows):
        words, target = at(batch.words, row, 0, "int64"), at(batch.target, row, 0, "int64")
        if shift:
            _sort_ties(words, at(batch.keys, row, 0, "int64"), batch, order)
        for_vectors(n, lanes("int64"), _untag, words + batch.start, target + batch.start, mask)


@traced
def _untag(i: int, live: Any, words: Span, target: Span, mask: int) -> None:
    store(target, i, load(words, i, live) & mask, live)


@inline
def _sort_ties(words: Span, keys: Span, batch: Batch, order: Order) -> None:
    """Sort each run of words that look equal by the bits that their keys have lost.

    To skip vectors with no run saves a fifth of an argsort, and to skip sorted runs up to half.
    """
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
                position = words[i] & (1 << bits) - 1
                words[i] = _word(keys[position] - least & (1 << shift) - 1, position, order)
                descents += i > start and words[i] < words[i - 1]
            if descents:
                run = as_row(words + start)
                order.sort_run(1, stop - start, run, bits, EVERY_RANK, batch.scratch)
        start = stop


def tag_bits(n: int) -> int:
    """Count the bits that the positions in a row of `n` take."""
    return max(n - 1, 1).bit_length()


@traced
def as_row(words: Span) -> Matrix:
    """View contiguous words as a matrix of one row."""
    return Matrix(view(words, "uint8"), 0, size_of(words.element))


@traced
def copy_words(source: Span, target: Span, n: int) -> None:
    """Copy words, unless they are already in place."""
    with when(address_of(source) != address_of(target)):
        copy_bytes(view(source, "uint8"), view(target, "uint8"), n * size_of(source.element))
