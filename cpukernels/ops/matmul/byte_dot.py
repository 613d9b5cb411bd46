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

from cpukernels.dispatch.cost import MEMORY_BYTES
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.tracing import loop
from cpukernels.loops.copy import Conversion, CopyBlock
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.tasks import even_block
from cpukernels.loops.vectors import prefetch_range
from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    MicroKernel,
    Operands,
    Tile,
    apply_epilogue,
    load_row,
    row_starts,
    store_tile,
)
from cpukernels.ops.matmul.pack import load_padded
from cpukernels.ops.matmul.plan import Priced, Strategy, Variant, fitted
from cpukernels.ops.matmul.prefetch import Prefetcher
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.quantized.microkernel import finish_sums
from cpukernels.runtime.machine import machine
from cpukernels.simd import (
    TARGET,
    Span,
    Vector,
    bitcast,
    cast,
    cdiv,
    divide,
    load,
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
from cpukernels.simd.bytes import (
    HAS_BYTE_DOT,
    as_squares,
    byte_bias,
    dot_bytes,
    dot_pairs,
    dot_tile,
    join,
)
from cpukernels.simd.interleave import interleave

_LANES = native_lanes("int32")
_DEPTH, _ITEM = (4, "int8") if HAS_BYTE_DOT else (2, "int16")  # what a word holds
_RUN = _DEPTH * _LANES  # steps of k in a vector of words; k is padded to a multiple
_WIDE = TARGET.registers == 32
_TILE = Tile("int32", "int32", 6 if _WIDE and HAS_BYTE_DOT else 4, 4 if _WIDE else 2, clamped=True)
_NR, _TILE_BYTES = _TILE.nr, 4 * _TILE.mr * _TILE.nr
_ROW_BYTES, _UNROLL = 4 * _NR, 2


class Shifts(NamedTuple):
    """The multiplying routine's compile-time value."""

    s: int
    t: int
    mr: int = _TILE.mr
    nr: int = _NR

    @property
    def tile(self) -> Tile:
        return _TILE


@MicroKernel.routine()
def multiply_words(
    shifts: Shifts, rows: int, columns: int, k: int, operands: Operands, _: Prefetcher
) -> None:
    """Compute one tile. B's panels are padded, so only the epilogue knows of the last columns."""
    tile, steps = shifts.tile, round_up(k, _RUN) // _DEPTH
    a_rows, panel = row_starts(tile, operands.a, rows), view(operands.b.data, "int32")
    for i in range(rows):
        prefetch_range(at(operands.c, i, 0), _ROW_BYTES, 0, 2)
    sums = _start(shifts, a_rows, panel, steps)
    for step in range(0, cdiv(k, _DEPTH), _UNROLL):
        sums = _steps(sums, a_rows, panel, step)
    sums = _as_rows(sums)
    if columns == _NR:
        apply_epilogue(tile, sums, rows, _NR, operands.c, operands.epilogue)
    else:
        spare = Matrix(stack("uint8", _TILE_BYTES), _ROW_BYTES, 4)
        store_tile(tile, sums, spare, rows, _NR)
        finish_sums(tile.n_edge, rows, columns, spare, operands)


def _shift_of_a(element: str) -> int:
    return 128 * (HAS_BYTE_DOT and element == "uint8")


def _shift_of_b(element: str) -> int:
    return HAS_BYTE_DOT * (byte_bias(255) - 128 * (element == "int8"))


def _dot(total: Vector, b: Vector, a: Vector) -> Any:
    return dot_bytes(total, [b], [a]) if HAS_BYTE_DOT else dot_pairs(total, b, a)


def _ones(bias: int = 0) -> Vector:
    """Words whose dot product with others is the sum of their items."""
    return bitcast(splat(1 + bias, _ITEM, _RUN), "int32")


def _items(element: str, is_a: bool, start: Span, stride: int, count: int, lanes: int) -> Any:
    """Packed items, from `lanes` values of which `count` exist. The others add nothing."""
    x = load_padded(view(start, element), stride, count, lanes, _shift_of_a(element) * is_a)
    flips = HAS_BYTE_DOT and (element == "uint8") == is_a
    return cast(x ^ 128 * flips, _ITEM)


@traced
def _pack_run(element: Any, a: Matrix, i: int, p: int, k: int, row: Span, total: Vector) -> Any:
    items = _items(element, True, at(a, i, p), a.column_stride, k - p, _RUN)
    store(view(row, _ITEM), p, items)
    return _dot(total, _ones(byte_bias(255)), bitcast(items, "int32"))


@CopyBlock.routine()
def pack_rows(kinds: Conversion, m: int, k: int, a: Matrix, target: Matrix) -> None:
    """Pack a block of A. Its rows stay rows."""
    padded = round_up(k, _RUN)
    for i in range(m):
        row, total = at(target, i, 0, "int32"), splat(0, "int32")
        for p in range(0, padded, _RUN):
            prefetch(at(a, i + 2, p), 2)  # 20% for 64 columns of B
            total = _pack_run(kinds.source, a, i, p, k, row, total)
        row[padded // _DEPTH] = reduce_sum(total)


@traced
def _zip_rows(element: Any, b: Matrix, p: int, j: int, k: int, n: int, words: Span) -> None:
    """One word for each column of a panel, from B's rows."""
    rows = []
    for d in range(_DEPTH):
        prefetch(at(b, p + d + 8, j), 2)  # 20% for 16 rows of A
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
def _sum_columns(element: Any, words: Span, padded: int) -> None:
    """Put the sums of `_LANES` packed columns after their last words."""
    end, shifts = divide(padded, _DEPTH)[0] * _NR, splat(_shift_of_b(element) * padded, "int32")
    store(words, end, loop(0, end, _NR, lambda p, x: _dot(x, load(words, p), _ones()), shifts))


@CopyBlock.routine()
def pack_panels(kinds: Conversion, k: int, n: int, b: Matrix, target: Matrix) -> None:
    """Pack a block of B. For each `_DEPTH` steps of k, a panel has one word for each column."""
    padded = round_up(k, _RUN)
    if b.row_stride == 1 and b.column_stride != 1:  # 20% quicker than byte by byte
        for j in range(0, round_up(n, _NR), _LANES):
            panel = at(target, 0, j & -_NR, "int32") + j % _NR
            for p in range(0, padded, _RUN):
                _transpose_columns(kinds.source, b, p, j, k, n, panel + p // _DEPTH * _NR)
    else:
        for p in range(0, padded, _DEPTH):
            for j in range(0, n, _NR):
                words = at(target, 0, j, "int32") + p // _DEPTH * _NR
                _zip_rows(kinds.source, b, p, j, k, n, words)
    for j in range(0, round_up(n, _NR), _LANES):
        _sum_columns(kinds.source, at(target, 0, j & -_NR, "int32") + j % _NR, padded)


@traced
def _start(shifts: Shifts, starts: Any, panel: Span, steps: int) -> Accumulators:
    of_b = [shifts.s * each for each in load_row(_TILE, panel + steps * _NR, _NR)]
    return as_squares(tuple(tuple(x + shifts.t * row[steps] for x in of_b) for row in starts))


@traced
def _as_rows(sums: Accumulators) -> Accumulators:
    return as_squares(sums)


@traced
def _steps(sums: Accumulators, starts: Any, panel: Span, first: int) -> Accumulators:
    if HAS_BYTE_DOT:
        steps = (load_row(_TILE, panel + (first + i) * _NR, _NR) for i in range(_UNROLL))
        return dot_tile(sums, list(zip(*steps, strict=True)), [row + first for row in starts])
    for step in (first + i for i in range(_UNROLL)):
        words = load_row(_TILE, panel + step * _NR, _NR)
        sums = tuple(
            tuple(
                dot_pairs(x, b, splat(row[step], "int32")) for x, b in zip(line, words, strict=True)
            )
            for row, line in zip(starts, sums, strict=True)
        )
    return sums


_VARIANT = Variant("words", multiply_words, pack_a=pack_rows, pack_b=pack_panels)


def bytes_into_int32(p: Product) -> str | None:
    """`byte_dot` is legal for bytes that are summed in 32 bits."""
    if p.element == "int32" and {p.a.element, p.b.element} <= {"int8", "uint8"}:
        return None
    return "it needs int8 or uint8 operands, and sums of at most 32 bits"


def byte_dot(p: Product, settings: Settings) -> Priced:
    """Plan `byte_dot`, with blocks as in `packed` for items a quarter or half the size."""
    padded = round_up(max(p.k, 1), _RUN)
    shifts = Shifts(_shift_of_a(p.a.element), _shift_of_b(p.b.element))
    kc = even_block(padded, 256 * _DEPTH, _RUN)
    nc = max(machine().l2 // 2 // (kc // _DEPTH * 4 * _NR), 1) * _NR
    blocks = 1024, kc, min(nc, 512)
    s = Strategy(p._replace(k=padded), _VARIANT, shifts, *blocks, True, True)
    s = fitted(s, settings)._replace(product=p)
    tiles = cdiv(p.m, shifts.mr) * cdiv(p.n, _NR)
    multiplying = (
        tiles * shifts.mr * _TILE.vectors * (p.k / _DEPTH / (2 if HAS_BYTE_DOT else 1.5) + 3)
    )
    is_strided = not (p.b.has_contiguous_rows or p.b.has_contiguous_columns)
    copying = p.m * (padded / 16 + 60) + padded * round_up(p.n, _NR) / (1 if is_strided else 8)
    return s, p.items * (multiplying + copying + 300) + p.bytes / MEMORY_BYTES
