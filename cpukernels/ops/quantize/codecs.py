"""Routines that turn each storage type and block format into float32, and back."""

import math
from typing import Any, NamedTuple

from cpukernels.formats.block import group_values
from cpukernels.formats.interleave import interleave
from cpukernels.jit.compiled import interface
from cpukernels.simd import (
    ALL,
    Span,
    Vector,
    bitcast,
    cast,
    load,
    maximum,
    reduce_max,
    select,
    splat,
    stack,
    store,
    traced,
    transpose,
    view,
    when,
)
from cpukernels.simd.bytes import truncate
from cpukernels.simd.maths.floats import at_least, at_most, copysign, rarely
from cpukernels.simd.minifloat import FLOAT8, narrow_float8, widen_float8
from cpukernels.simd.narrow import narrow, widen, widen_float16_with_integers

# Cells of a call's status, which any task may set to 1.
NOT_FINITE, SCALE_OVERFLOWS, STATUS_CELLS = range(3)
_FLOAT16_OVERFLOW = 65520.0


@interface
def decode(routine: int, count: int, source: Span, floats: Span) -> None:
    """Write `count` values as float32."""


@interface
def encode(
    routine: int, count: int, floats: Span, target: Span, low: float, high: float, status: Span
) -> None:
    """Store `count` float32 values. An element type takes them clipped to [low, high]."""


class Elements(NamedTuple):
    """An element type, under NumPy's name, and how many are converted at a time."""

    name: str
    lanes: int
    final: bool = True  # whether the float32 values are the result, and not rounded again


def _round_to_odd(x: Vector) -> Any:
    """float64 to float32. An inexact result is made odd, so that it never looks like a tie."""
    near = cast(x, "float32")
    back, bits = cast(near, "float64"), bitcast(near, "int32")
    toward_zero = bits - cast(abs(back) > abs(x), "int32")
    return bitcast(select((back < x) | (back > x), toward_zero | 1, bits), "float32")


def _plain_nan(x: Vector) -> Any:
    return select(x != x, copysign(math.nan, x), x)


@traced
def _decode_vector(kind: Elements, source: Span, floats: Span, i: int, live: Any) -> None:
    """NaN keeps or loses its payload just where it does in NumPy and `ml_dtypes`."""
    stored = "uint8" if kind.name in FLOAT8 else "uint16" if kind.name == "float16" else kind.name
    x = raw = load(view(source, stored), i, live, lanes=kind.lanes)
    if kind.name in FLOAT8:
        x = widen_float8(raw, FLOAT8[kind.name])
    elif kind.name == "float16":
        x = widen(raw, "float16")
        x = rarely(x != x, lambda: widen_float16_with_integers(raw), x)
    elif not kind.final:
        x = _round_to_odd(x) if kind.name == "float64" else _plain_nan(x)
    store(view(floats, "float32"), i, x, live)


def _float16_nan(x: Vector) -> Any:
    bits = bitcast(x, "uint32")
    return cast(((bits >> 16) & 0x8000) | 0x7C00 | maximum((bits >> 13) & 0x3FF, 1), "uint16")


@traced
def _encode_vector(
    kind: Elements, floats: Span, target: Span, i: int, live: Any, low: float, high: float
) -> None:
    x = at_most(at_least(load(view(floats, "float32"), i, live, lanes=kind.lanes), low), high)
    stored = kind.name
    if kind.name in FLOAT8:
        x, stored = narrow_float8(x, FLOAT8[kind.name]), "uint8"
    elif kind.name == "float16":
        x, stored = rarely(x != x, lambda: _float16_nan(x), narrow(x, "float16")), "uint16"
    elif kind.name == "bfloat16":
        x = _plain_nan(x)
    elif "int" in kind.name:
        x = truncate(select(x == x, x, 0))
    store(view(target, stored), i, x, live)


@decode.routine()
def decode_elements(kind: Elements, count: int, source: Span, floats: Span) -> None:
    whole = count & -kind.lanes
    for i in range(0, whole, kind.lanes):
        _decode_vector(kind, source, floats, i, ALL)
    if whole < count:
        _decode_vector(kind, source, floats, whole, count - whole)


@encode.routine()
def encode_elements(
    kind: Elements, count: int, floats: Span, target: Span, low: float, high: float, _: Span
) -> None:
    whole = count & -kind.lanes
    for i in range(0, whole, kind.lanes):
        _encode_vector(kind, floats, target, i, ALL, low, high)
    if whole < count:
        _encode_vector(kind, floats, target, whole, count - whole, low, high)


class BlockRun(NamedTuple):
    """A block format, and how many blocks are unpacked side by side."""

    format: Any
    width: int

    @property
    def nbytes(self) -> int:
        return self.width * self.format.nbytes


@traced
def _store_group(run: BlockRun, copy: Span, g: int, floats: Span, blocks: int) -> None:
    """Each block's values lie across the vectors, in one lane: transpose them."""
    format, width = run
    values = group_values(format, copy, width, g)
    for i in range(0, format.group, width):
        for block, row in enumerate(transpose(values[i : i + width])):
            with when(block < blocks):
                store(floats, block * format.size + g * format.group + i, row)


@decode.routine()
def decode_blocks(run: BlockRun, count: int, source: Span, floats: Span) -> None:
    format, copy = run.format, stack("uint8", run.nbytes)
    blocks = count // format.size
    for b in range(0, blocks, run.width):
        interleave(run, source + b * format.nbytes, format.nbytes, blocks - b, format.nbytes, copy)
        for g in range(format.groups):
            _store_group(run, copy, g, view(floats, "float32") + b * format.size, blocks - b)


@traced
def _pack_block(format: Any, x: Vector, target: Span, status: Span) -> None:
    if (stored := format.pack(x, target)) is not None:
        with when(stored >= _FLOAT16_OVERFLOW):
            status[SCALE_OVERFLOWS] = 1


@traced
def watch(largest: Vector, x: Vector) -> Any:
    """The largest bits of any absolute value so far. NaN and infinity have the very largest."""
    return maximum(largest, bitcast(abs(x), "int32"))


@traced
def report(largest: Vector, status: Span) -> None:
    """Note in `status` if `watch` has seen NaN or infinity."""
    with when(reduce_max(largest) >= 0x7F800000):
        status[NOT_FINITE] = 1


@encode.routine()
def encode_blocks(
    format: Any, count: int, floats: Span, target: Span, _low: float, _high: float, status: Span
) -> None:
    largest = splat(0, "int32", format.size)
    for b in range(count // format.size):
        x = load(view(floats, "float32"), b * format.size, lanes=format.size)
        largest = watch(largest, x)
        _pack_block(format, x, target + b * format.nbytes, status)
    report(largest, status)
