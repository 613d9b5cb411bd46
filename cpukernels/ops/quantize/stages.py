"""The stages of `stream.py`: any dtype or block format to float32 and back, and scaling between."""

import math
from typing import Any, NamedTuple

from cpukernels.formats.affine import Grid
from cpukernels.formats.block import Format, group_values
from cpukernels.formats.interleave import SideBySide, interleave
from cpukernels.jit.compiled import Fn
from cpukernels.loops.vectors import fold_vectors, for_vectors
from cpukernels.runtime.kernel import Kernel, kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team
from cpukernels.simd import (
    Span,
    Vector,
    bitcast,
    cast,
    cdiv,
    like,
    load,
    maximum,
    minimum,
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

NOT_FINITE, SCALE_OVERFLOWS = range(2)  # bytes of the launch's status, which any task may set to 1
_FLOAT16_OVERFLOW = 65520.0
_ROUNDER = 1.5 * 2.0**23  # adding it rounds, ties to even; what is too large for that is clipped


class ScaleLayout(NamedTuple):
    """Where each value's scale is. The array is cut into planes, and each plane into runs.

    A run has one scale or, if `row` is not 0, a scale for each column of its rows.
    """

    plane: int  # values
    run: int
    row: int
    plane_step: int  # scales
    run_step: int


def scale_layout(grid: Grid) -> ScaleLayout:
    """Lay out the scales of an array that is not empty."""
    outer, length, inner = grid.folded
    if grid.block is None and inner == 1:
        return ScaleLayout(outer * length, outer * length, length, 0, 0)
    if grid.block is None:
        return ScaleLayout(length * inner, inner, 0, 0, 1)
    run, blocks = min(grid.block, length) * inner, cdiv(length, grid.block)
    return ScaleLayout(length * inner, run, inner if inner > 1 else 0, blocks * inner, inner)


class Chunk(NamedTuple):
    """`size` values, which start at value `start` of their C-contiguous array."""

    start: int
    size: int
    source: Span
    target: Span
    layout: ScaleLayout
    scale: Span  # float32, as are the zero points
    zero_point: Span
    low: float  # a dtype's values are clipped to this range
    high: float
    status: Span


class Stage(Fn):
    """Takes a chunk from its source to its target. At least one of them holds float32."""

    def __call__(self, chunk: Chunk) -> None: ...


# Dtypes


class Elements(NamedTuple):
    """A dtype's name, and how many values are converted at a time."""

    name: str
    lanes: int
    final: bool = True  # whether the float32 values are the result, and not rounded again


@Stage.routine()
def decode_elements(kind: Elements, c: Chunk) -> None:
    """Convert a dtype to float32."""
    for_vectors(c.size, kind.lanes, _decode_vector, kind, c)


@Stage.routine()
def encode_elements(kind: Elements, c: Chunk) -> None:
    """Convert float32 to a dtype."""
    for_vectors(c.size, kind.lanes, _encode_vector, kind, c)


@traced
def _decode_vector(i: int, live: Any, kind: Elements, c: Chunk) -> None:
    """NaN keeps or loses its payload just where it does in NumPy and `ml_dtypes`."""
    stored = "uint8" if kind.name in FLOAT8 else "uint16" if kind.name == "float16" else kind.name
    x = raw = load(view(c.source, stored), i, live, lanes=kind.lanes)
    if kind.name in FLOAT8:
        x = widen_float8(raw, FLOAT8[kind.name])
    elif kind.name == "float16":
        x = widen(raw, "float16")
        x = rarely(x != x, lambda: widen_float16_with_integers(raw), x)
    elif not kind.final:
        x = _round_to_odd(x) if kind.name == "float64" else _plain_nan(x)
    store(view(c.target, "float32"), i, x, live)


@traced
def _encode_vector(i: int, live: Any, kind: Elements, c: Chunk) -> None:
    x = load(view(c.source, "float32"), i, live, lanes=kind.lanes)
    x, stored = at_most(at_least(x, c.low), c.high), kind.name
    if kind.name in FLOAT8:
        x, stored = narrow_float8(x, FLOAT8[kind.name]), "uint8"
    elif kind.name == "float16":
        x, stored = rarely(x != x, lambda: _float16_nan(x), narrow(x, "float16")), "uint16"
    elif kind.name == "bfloat16":
        x = _plain_nan(x)
    elif "int" in kind.name:
        x = truncate(select(x == x, x, 0))
    store(view(c.target, stored), i, x, live)


def _round_to_odd(x: Vector) -> Any:
    """Round float64 to float32. An inexact result is made odd, so it never looks like a tie."""
    near = cast(x, "float32")
    back, bits = cast(near, "float64"), bitcast(near, "int32")
    toward_zero = bits - cast(abs(back) > abs(x), "int32")
    return bitcast(select((back < x) | (back > x), toward_zero | 1, bits), "float32")


def _plain_nan(x: Vector) -> Any:
    return select(x != x, copysign(math.nan, x), x)


def _float16_nan(x: Vector) -> Any:
    bits = bitcast(x, "uint32")
    return cast(((bits >> 16) & 0x8000) | 0x7C00 | maximum((bits >> 13) & 0x3FF, 1), "uint16")


# Block formats


@Stage.routine()
def decode_blocks(run: SideBySide, c: Chunk) -> None:
    """Unpack whole blocks, one in each lane."""
    format, copy = run.format, stack("uint8", run.nbytes)
    blocks, nbytes = c.size // format.size, format.nbytes
    for b in range(0, blocks, run.width):
        interleave(run, c.source + b * nbytes, nbytes, blocks - b, nbytes, copy)
        for g in range(format.groups):
            _store_group(run, copy, g, view(c.target, "float32") + b * format.size, blocks - b)


@traced
def _store_group(run: SideBySide, copy: Span, g: int, floats: Span, blocks: int) -> None:
    """Store group `g` of each block. Its values lie in one lane, so they are transposed."""
    format, width = run
    values = group_values(format, copy, width, g)
    for i in range(0, format.group, width):
        for block, row in enumerate(transpose(values[i : i + width])):
            with when(block < blocks):
                store(floats, block * format.size + g * format.group + i, row)


@Stage.routine()
def encode_blocks(format: Format, c: Chunk) -> None:
    """Pack whole blocks, one at a time."""
    largest = splat(0, "int32", format.size)
    for b in range(c.size // format.size):
        x = load(view(c.source, "float32"), b * format.size, lanes=format.size)
        largest = _largest_bits(largest, x)
        _pack_block(format, x, c.target + b * format.nbytes, c.status)
    _check_finite(largest, c.status)


@traced
def _pack_block(format: Any, x: Vector, target: Span, status: Span) -> None:
    if (stored := format.pack(x, target)) is not None:
        with when(stored >= _FLOAT16_OVERFLOW):
            status[SCALE_OVERFLOWS] = 1


@traced
def _largest_bits(largest: Vector, x: Vector) -> Any:
    """The largest bits of any absolute value so far. NaN and infinity have the very largest."""
    return maximum(largest, bitcast(abs(x), "int32"))


@traced
def _check_finite(largest: Vector, status: Span) -> None:
    """Note in `status` if `_largest_bits` has seen NaN or infinity."""
    with when(reduce_max(largest) >= 0x7F800000):
        status[NOT_FINITE] = 1


# Scales


class Affine(NamedTuple):
    """What is done to each value, fixed at compile time."""

    quantizes: bool  # or else it dequantizes
    rounds: bool
    has_zero_point: bool
    lanes: int


@Stage.routine()
def rescale_runs(affine: Affine, c: Chunk) -> None:
    """Scale float32 values, run by run. Only the start divides: a run may be a single vector."""
    layout, lanes, largest = c.layout, affine.lanes, splat(0, "int32", affine.lanes)
    plane, at, count = c.start // layout.plane, c.start % layout.plane, c.size
    run, column = at // layout.run, at % layout.row if layout.row else 0
    x, y = view(c.source, "float32"), view(c.target, "float32")
    while count:
        run_end = minimum((run + 1) * layout.run, layout.plane)
        n = minimum(count, layout.row - column if layout.row else run_end - at)
        cell = plane * layout.plane_step + run * layout.run_step + column
        if layout.row:
            largest = fold_vectors(n, lanes, _rescale_vector, largest, affine, x, y, c, cell, True)
        else:
            largest = fold_vectors(n, lanes, _rescale_vector, largest, affine, x, y, c, cell, False)
        x, y, count, at, column = x + n, y + n, count - n, at + n, 0
        if at == run_end:
            run += 1
        if at == layout.plane:
            plane, run, at = plane + 1, 0, 0
    if affine.quantizes:
        _check_finite(largest, c.status)


@traced
def _rescale_vector(j: int, live: Any, largest: Vector, affine: Affine, *run: Any) -> Vector:
    source, target, c, cell, per_column = run
    x = load(source, j, live, lanes=affine.lanes)

    def factor(span: Span) -> Any:
        span = view(span, "float32") + cell
        return load(span, j, live, 1, affine.lanes) if per_column else like(span[0], x)

    if affine.quantizes:
        y = x / factor(c.scale)
        y = (y + _ROUNDER) - _ROUNDER if affine.rounds else y
        y = y + factor(c.zero_point) if affine.has_zero_point else y
    else:
        y = (x - factor(c.zero_point) if affine.has_zero_point else x) * factor(c.scale)
    store(target, j, y, live)
    return _largest_bits(largest, x)


# "int4", which the stages take as int8, since a row of odd length ends in the middle of a byte


class Int4Parameters(NamedTuple):
    """Rows of so many codes. Packed, each row starts on a new byte."""

    rows: int
    length: int


@kernel
def pack_int4(_: Team, p: Int4Parameters, codes: Span, nibbles: Span) -> None:
    """Put two int8 codes in each byte, the first in the low nibble."""
    for row in range(p.rows):
        source, target = codes + row * p.length, nibbles + row * cdiv(p.length, 2)
        for i in range(p.length // 2):
            pair = view(source, "uint16")[i]
            target[i] = (pair & 15) | ((pair >> 4) & 0xF0)
        if p.length & 1:
            target[p.length // 2] = source[p.length - 1] & 15


@kernel
def unpack_int4(_: Team, p: Int4Parameters, nibbles: Span, codes: Span) -> None:
    """Make an int8 of each nibble. `(nibble ^ 8) - 8` extends its sign."""
    for row in range(p.rows):
        source, target = nibbles + row * cdiv(p.length, 2), codes + row * p.length
        for i in range(p.length // 2):
            target[2 * i], target[2 * i + 1] = (source[i] & 15 ^ 8) - 8, (source[i] >> 4 ^ 8) - 8
        if p.length & 1:
            target[p.length - 1] = (source[p.length // 2] & 15 ^ 8) - 8


def bind_int4(which: Kernel, shape: tuple[int, ...]) -> Launch:
    """Bind one of the two to an array that is not empty. Rows of even length count as one."""
    size, length = math.prod(shape), math.prod(shape[-1:])
    rows = size // length if length % 2 else 1
    return which.bind(Int4Parameters(rows, size // rows), ["uint8"] * 2)
