"""Keys: signed integers in the order of the elements, so that all types share two sorts.

A float is a sign and a magnitude, and its key is the magnitude or its negative. Both zeros thus
have one key, and every NaN is given one too. No float is ever compared or converted.
"""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import at
from cpukernels.ops.sort.batch import HIGH, LOSSY, LOW, Batch, Order, run_step
from cpukernels.ops.sort.words import Word
from cpukernels.simd import (
    ALL,
    ELEMENTS,
    Span,
    Vector,
    cast,
    first,
    load,
    maximum,
    minimum,
    prefetch,
    reduce_max,
    reduce_min,
    select,
    size_of,
    splat,
    store,
    traced,
    view,
)
from cpukernels.simd.compress import any_true, count_true, store_selected

AHEAD = 4096  # bytes prefetched, so that the next rows arrive while these are sorted
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}


class Coding(NamedTuple):
    """An element type, fixed at compile time."""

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
        """NaN's key is next to an infinity's, so that the keys' range stays small."""
        beyond = _INFINITY.get(self.element, 0) + 1
        return Order(-descending, ~beyond if nan_first else beyond)


@traced
def load_bits(coding: Coding, row: Span, i: int, live: Any = ALL) -> Vector:
    """A vector of elements, extended to the keys' type."""
    return cast(load(view(row, coding.bits), i, live, lanes=coding.lanes), coding.key.element)


@traced
def keys_of(coding: Coding, bits: Vector, order: Order) -> Vector:
    """The keys of what `load_bits` gives."""
    if not coding.is_float:
        return bits ^ coding.bias ^ order.flip
    magnitude = bits & coding.sign - 1
    keys = select(bits < 0, -magnitude, bits) ^ order.flip
    return select(magnitude > _INFINITY[coding.element], order.nan, keys)


@traced
def bits_of(coding: Coding, keys: Vector, order: Order) -> Vector:
    """The inverse of `keys_of`, except where `is_lossy`."""
    bits = keys ^ order.flip ^ coding.bias
    return select(bits < 0, coding.sign - bits, bits) if coding.is_float else bits


@traced
def is_lossy(coding: Coding, bits: Vector) -> Vector:
    """The lanes that hold a NaN or -0.0, which their keys cannot give back."""
    if not coding.is_float:
        return first(0, coding.lanes)
    return (bits & coding.sign - 1 > _INFINITY[coding.element]) | (bits == -coding.sign)


class Seen(NamedTuple):
    """A survey so far, lane by lane."""

    low: Vector
    high: Vector
    lossy: Vector


@traced
def _nothing_seen(coding: Coding) -> Seen:
    """Only 64-bit keys need their true range, to make room for tags."""
    top = splat(coding.key.largest, coding.key.element)
    return Seen(*((top, ~top) if coding.size == 8 else (~top, top)), top < 0)


@traced
def _encode(
    coding: Coding, batch: Batch, order: Order, row: int, i: int, live: Any, seen: Seen
) -> Seen:
    prefetch(at(batch.source, row, i) + AHEAD, 2)
    bits = load_bits(coding, at(batch.source, row, 0), i, live)
    keys = keys_of(coding, bits, order)
    store(at(batch.keys, row, 0, coding.word.element), i, keys, live)
    if coding.tagged and coding.size == 8:
        real = True if live is ALL else first(live, coding.lanes)
        low, high = minimum(seen.low, keys), maximum(seen.high, keys)
        return Seen(select(real, low, seen.low), select(real, high, seen.high), seen.lossy)
    return seen if coding.tagged else seen._replace(lossy=seen.lossy | is_lossy(coding, bits))


@run_step.routine()
def encode(coding: Coding, batch: Batch, order: Order) -> None:
    """Write the keys, and survey their range and whether any stands for a NaN or -0.0."""
    seen, tail = _nothing_seen(coding), (batch.stop - batch.start) % coding.lanes
    for row in range(batch.rows):
        for i in range(batch.start, batch.stop - tail, coding.lanes):
            seen = _encode(coding, batch, order, row, i, ALL, seen)
        if tail:
            seen = _encode(coding, batch, order, row, batch.stop - tail, tail, seen)
    survey = view(batch.survey, "int64")
    survey[LOW], survey[HIGH] = reduce_min(seen.low), reduce_max(seen.high)
    survey[LOSSY] = any_true(seen.lossy)


@traced
def _decode(coding: Coding, batch: Batch, order: Order, row: int, i: int, live: Any) -> None:
    bits = bits_of(coding, load(at(batch.words, row, 0, coding.key.element), i, live), order)
    store(at(batch.target, row, 0, coding.bits), i, bits, live)


@run_step.routine()
def decode(coding: Coding, batch: Batch, order: Order) -> None:
    """Write the elements that the sorted keys stand for."""
    tail = (batch.stop - batch.start) % coding.lanes
    for row in range(batch.rows):
        for i in range(batch.start, batch.stop - tail, coding.lanes):
            _decode(coding, batch, order, row, i, ALL)
        if tail:
            _decode(coding, batch, order, row, batch.stop - tail, tail)


@run_step.routine()
def restore(coding: Coding, batch: Batch, order: Order) -> None:
    """Copy the zeros and NaNs of whole rows over their decoded runs, as a stable sort has them."""
    for row in range(batch.rows):
        source, target = at(batch.source, row, 0), at(batch.target, row, 0, coding.bits)
        next_zero, next_nan = 0, batch.stop
        for i in range(0, batch.stop, coding.lanes):
            # Dead lanes are zeros, which neither count includes.
            keys = keys_of(coding, load_bits(coding, source, i, batch.stop - i), order)
            next_zero += count_true(keys < order.flip)
            next_nan -= count_true(keys == order.nan)
        for i in range(0, batch.stop, coding.lanes):
            live = first(batch.stop - i, coding.lanes)
            bits = load_bits(coding, source, i, live)
            keys = keys_of(coding, bits, order)
            zeros, nans = live & (keys == order.flip), keys == order.nan
            if any_true(zeros):
                next_zero += store_selected(target, next_zero, bits, zeros)
            if any_true(nans):
                next_nan += store_selected(target, next_nan, bits, nans)
