"""`byte_dot`: int8 and uint8 products in int32, with several steps of k in each lane.

It is `packed` with another tile. Where the CPU has an instruction for it, a lane holds four bytes
of a row of A and of a column of B, and takes their dot product in one step. Elsewhere it holds two
int16, since AVX2's own product of bytes saturates.

That instruction takes signed bytes of A and unsigned ones of B. Packing subtracts `s` from A and
`t` from B to bring them into those ranges, and each sum starts with what undoes that:

    dot(a, b)  =  dot(a - s, b - t)  +  t * sum(a - s)  +  s * sum(b)

So a packed row of A ends with `sum(a - s)`, and a packed panel of B with each column's `sum(b)`.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.copy import Conversion, copy_block
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.matmul.block import Block, Lookahead, block_at, multiply_block
from cpukernels.ops.matmul.coded_tile import finish_sums
from cpukernels.ops.matmul.cost import MEMORY_BYTES
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.strategy import Strategy, even_block, fitted, schedule
from cpukernels.ops.matmul.tile import Sums, Tile, finish_tile, load_row, row_starts, store_tile
from cpukernels.runtime.machine import machine
from cpukernels.simd import (
    TARGET,
    Span,
    Vector,
    bitcast,
    cast,
    cdiv,
    inline,
    load,
    minimum,
    native_lanes,
    prefetch,
    reduce_sum,
    round_up,
    splat,
    stack,
    store,
    traced,
    transpose,
    view,
)
from cpukernels.simd.bytes import HAS_BYTE_DOT, byte_bias, dot_bytes, dot_pairs, join
from cpukernels.simd.interleave import interleave

_LANES = native_lanes("int32")
_DEPTH, _ITEM = (4, "int8") if HAS_BYTE_DOT else (2, "int16")  # what a word holds
_RUN = _DEPTH * _LANES  # steps of k in a vector of words; k is padded to a multiple
_WIDE = TARGET.registers == 32
_TILE = Tile("int32", "int32", 6 if _WIDE and HAS_BYTE_DOT else 4, 4 if _WIDE else 2, clamped=True)
_NR, _TILE_BYTES = _TILE.nr, 4 * _TILE.mr * _TILE.nr
_UNROLL = 2


class Shifts(NamedTuple):
    """The multiplying routine's compile-time value."""

    s: int
    t: int
    mr: int = _TILE.mr
    nr: int = _NR

    @property
    def tile(self) -> Tile:
        return _TILE


def _shift_of_a(element: str) -> int:
    return 128 * (HAS_BYTE_DOT and element == "uint8")


def _shift_of_b(element: str) -> int:
    return HAS_BYTE_DOT * (byte_bias(255) - 128 * (element == "int8"))


def _dot(total: Vector, b: Vector, a: Vector) -> Any:
    return dot_bytes(total, [b], [a]) if HAS_BYTE_DOT else dot_pairs(total, b, a)


def _ones(bias: int = 0) -> Vector:
    """Words whose dot product with others is the sum of their items."""
    return bitcast(splat(1 + bias, _ITEM, _RUN), "int32")


@inline
def _gathered(start: Span, stride: int, count: int, lanes: int, fill: int, spare: Span) -> Span:
    """`lanes` contiguous bytes: where they lie if possible, and else a padded copy."""
    if stride == 1 and count >= lanes:
        return start
    for i in range(lanes):
        spare[i] = fill
    for i in range(minimum(count, lanes)):
        spare[i] = start[i * stride]
    return spare


def _items(element: str, is_a: bool, start: Span, stride: int, count: int, lanes: int) -> Any:
    """Packed items, from `lanes` values of which `count` exist. The others add nothing."""
    fill = _shift_of_a(element) if is_a else 0
    source = _gathered(start, stride, count, lanes, fill, stack("uint8", lanes))
    flips = HAS_BYTE_DOT and (element == "uint8") == is_a
    return cast(load(view(source, element), lanes=lanes) ^ 128 * flips, _ITEM)


@traced
def _pack_run(element: Any, a: Matrix, i: int, p: int, k: int, row: Span, total: Vector) -> Any:
    items = _items(element, True, at(a, i, p), a.column_stride, k - p, _RUN)
    store(view(row, _ITEM), p, items)
    return _dot(total, _ones(byte_bias(255)), bitcast(items, "int32"))


@copy_block.routine()
def pack_rows(kinds: Conversion, m: int, k: int, a: Matrix, target: Matrix, _: int) -> None:
    """A's rows stay rows."""
    padded = (k + _RUN - 1) & -_RUN
    for i in range(m):
        row, total = at(target, i, 0, "int32"), splat(0, "int32")
        for p in range(0, padded, _RUN):
            prefetch(at(a, i + 2, p), 2)
            total = _pack_run(kinds.source, a, i, p, k, row, total)
        row[padded // _DEPTH] = reduce_sum(total)


@traced
def _zip_rows(element: Any, b: Matrix, p: int, j: int, k: int, n: int, words: Span) -> None:
    """One word for each column of a panel, from B's rows."""
    rows = []
    for d in range(_DEPTH):
        prefetch(at(b, p + d + 8, j), 2)
        count = (n - j) * cast(p + d < k, "int64")
        rows.append(_items(element, False, at(b, p + d, j), b.column_stride, count, _NR))
    if _DEPTH == 4:
        rows = [bitcast(join(interleave(rows[d : d + 2])), "int16") for d in (0, 2)]
    store(words, 0, bitcast(join(interleave(rows)), "int32"))


@traced
def _transpose_columns(
    element: Any, b: Matrix, p: int, j: int, k: int, n: int, words: Span
) -> None:
    """`_LANES` words for each of `_LANES` columns, from B's columns."""
    columns = []
    for c in range(_LANES):
        count = (k - p) * cast(j + c < n, "int64")
        items = _items(element, False, at(b, p, j + c), b.row_stride, count, _RUN)
        columns.append(bitcast(items, "int32"))
    for step, line in enumerate(transpose(columns)):
        store(words, step * _NR, line)


@traced
def _add_words(total: Vector, words: Span) -> Any:
    return _dot(total, load(words), _ones())


@traced
def _shift_over(element: Any, padded: int) -> Any:
    return splat(_shift_of_b(element) * padded, "int32")


@copy_block.routine()
def pack_panels(kinds: Conversion, k: int, n: int, b: Matrix, target: Matrix, _: int) -> None:
    """A panel has, for each `_DEPTH` steps of k, one word for each of its columns."""
    padded = (k + _RUN - 1) & -_RUN
    if b.row_stride == 1 and b.column_stride != 1:
        for j in range(0, (n + _NR - 1) & -_NR, _LANES):
            panel = at(target, 0, j & -_NR, "int32") + j % _NR
            for p in range(0, padded, _RUN):
                _transpose_columns(kinds.source, b, p, j, k, n, panel + p // _DEPTH * _NR)
    else:
        for p in range(0, padded, _DEPTH):
            for j in range(0, n, _NR):
                words = at(target, 0, j, "int32") + p // _DEPTH * _NR
                _zip_rows(kinds.source, b, p, j, k, n, words)
    for j in range(0, (n + _NR - 1) & -_NR, _LANES):
        panel, total = at(target, 0, j & -_NR, "int32") + j % _NR, _shift_over(kinds.source, padded)
        for step in range(padded // _DEPTH):
            total = _add_words(total, panel + step * _NR)
        store(panel, padded // _DEPTH * _NR, total)


@traced
def _start(shifts: Shifts, starts: Any, panel: Span, steps: int) -> Sums:
    of_b = [shifts.s * each for each in load_row(_TILE, panel + steps * _NR, _NR)]
    return tuple(tuple(each + shifts.t * row[steps] for each in of_b) for row in starts)


@traced
def _steps(sums: Sums, starts: Any, panel: Span, first: int) -> Sums:
    for step in (first + i for i in range(_UNROLL)):
        words = load_row(_TILE, panel + step * _NR, _NR)
        sums = tuple(
            tuple(_dot(x, b, splat(row[step], "int32")) for x, b in zip(line, words, strict=True))
            for row, line in zip(starts, sums, strict=True)
        )
    return sums


@multiply_block.routine()
def multiply_words(shifts: Shifts, m: int, n: int, k: int, block: Block, _: Lookahead) -> None:
    """B's panels are padded, so only the finish knows of the last columns."""
    tile, steps = shifts.tile, ((k + _RUN - 1) & -_RUN) // _DEPTH
    spare = Matrix(stack("uint8", _TILE_BYTES), 4 * _NR, 4)
    for ir in range(0, m, tile.mr):
        for jr in range(0, n, _NR):
            part, rows = block_at(block, ir, jr), minimum(m - ir, tile.mr)
            starts, panel = row_starts(tile, part.a, rows), view(part.b.data, "int32")
            for i in range(rows):
                for j in range(0, _NR, 16):
                    prefetch(at(part.c, i, j), 2)
            sums = _start(shifts, starts, panel, steps)
            for step in range(0, (k + _DEPTH - 1) // _DEPTH, _UNROLL):
                sums = _steps(sums, starts, panel, step)
            if jr + _NR <= n:
                finish_tile(tile, sums, rows, _NR, part.c, part.finish)
            else:
                store_tile(tile, sums, spare, rows, _NR)
                finish_sums(tile.strip, rows, n - jr, spare, part)


def bytes_into_int32(p: Product) -> str | None:
    """The legality of `byte_dot`."""
    if p.element == "int32" and {p.a.element, p.b.element} <= {"int8", "uint8"}:
        return None
    return "it needs int8 or uint8 operands, and sums of at most 32 bits"


def byte_dot(p: Product, settings: Settings) -> Schedule:
    """Blocks as in `packed`, for items a quarter or half the size."""
    padded = round_up(max(p.k, 1), _RUN)
    shifts = Shifts(_shift_of_a(p.a.element), _shift_of_b(p.b.element))
    kc = even_block(padded, 256 * _DEPTH, _RUN)
    nc = max(machine().l2 // 2 // (kc // _DEPTH * 4 * _NR), 1) * _NR
    packers = {"a": pack_rows, "b": pack_panels}
    blocks = 1024, kc, min(nc, 512)
    s = Strategy(p._replace(k=padded), multiply_words, shifts, *blocks, True, True, packers=packers)
    s = fitted(s, settings)._replace(product=p)
    tiles = cdiv(p.m, shifts.mr) * cdiv(p.n, _NR)
    multiplying = (
        tiles * shifts.mr * _TILE.vectors * (p.k / _DEPTH / (2 if HAS_BYTE_DOT else 1.5) + 3)
    )
    is_strided = not (p.b.has_contiguous_rows or p.b.has_contiguous_columns)
    copying = p.m * (padded / 16 + 60) + padded * round_up(p.n, _NR) / (1 if is_strided else 8)
    return schedule(s, p.items * (multiplying + copying + 300) + p.bytes / MEMORY_BYTES, settings)
