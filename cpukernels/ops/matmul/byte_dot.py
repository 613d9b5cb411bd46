"""`byte_dot`: int8 and uint8 products in int32, with several steps of k in each lane.

It is `packed` with another tile. Where the CPU has an instruction for it, a lane holds four bytes
of a row of A and of a column of B, and takes their dot product in one step. Elsewhere it holds two
int16, since AVX2's own product of bytes saturates.

That instruction takes signed bytes of A and unsigned ones of B (on Arm, signed ones). Packing
subtracts `s` from A and `t` from B to bring them into those ranges, and each sum starts with what
undoes that:

    dot(a, b)  =  dot(a - s, b - t)  +  t * sum(a - s)  +  s * sum(b)

So a packed row of A ends with `sum(a - s)`, and a packed panel of B with each column's `sum(b)`.

`pair_dot` packs bfloat16 by the same routines, as two int16 in a word.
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
    inline,
    load,
    native_lanes,
    prefetch,
    reduce_sum,
    round_up,
    size_of,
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
_LARGEST = 255 - byte_bias(255)  # of B's items
_MR = 6 if HAS_BYTE_DOT and TARGET.isa == "avx512" else 4  # more would spill
TILE = Tile("int32", "int32", _MR, TARGET.registers // 8, clamped=True)
_NR, _TILE_BYTES = TILE.nr, 4 * TILE.mr * TILE.nr
_ROW_BYTES, _UNROLL = 4 * _NR, 2


class Words(NamedTuple):
    """How an element type is packed, fixed at compile time."""

    element: str

    @property
    def item(self) -> str:
        return "int8" if HAS_BYTE_DOT and self.element != "bfloat16" else "int16"

    @property
    def depth(self) -> int:
        """The steps of k in a word."""
        return 4 // size_of(self.item)

    @property
    def run(self) -> int:
        """The steps of k in a vector of words; k is padded to a multiple."""
        return self.depth * _LANES


_DEPTH, _RUN = Words("int8").depth, Words("int8").run
_LEAST_SAFE = 127 - 56 << 7  # the bits of the bfloat16 2**-56: see `pair_dot.py`


class Shifts(NamedTuple):
    """The multiplying routine's compile-time value."""

    s: int
    t: int
    mr: int = TILE.mr
    nr: int = _NR

    @property
    def tile(self) -> Tile:
        return TILE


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
    finish_tile(tile, _as_rows(sums), rows, columns, operands)


@inline
def finish_tile(
    tile: Tile, sums: Accumulators, rows: int, columns: int, operands: Operands
) -> None:
    """`apply_epilogue`, for a tile that was computed at its full width."""
    if columns == _NR:
        apply_epilogue(tile, sums, rows, _NR, operands.c, operands.epilogue)
    else:
        spare = Matrix(stack("uint8", _TILE_BYTES), _ROW_BYTES, 4)
        store_tile(tile, sums, spare, rows, _NR)
        finish_sums(tile.n_edge, rows, columns, spare, operands)


def _shift_of_a(element: str) -> int:
    return 128 * (HAS_BYTE_DOT and element == "uint8")


def _shift_of_b(element: str) -> int:
    return HAS_BYTE_DOT * (element != "bfloat16") * (byte_bias(255) - 128 * (element == "int8"))


def _dot(total: Vector, b: Vector, a: Vector) -> Any:
    return dot_bytes(total, [b], [a], _LARGEST) if HAS_BYTE_DOT else dot_pairs(total, b, a)


def _add_up(element: str, total: Vector, words: Vector, is_a: bool) -> Any:
    """Add each word's items to its lane. For bfloat16, make it nonzero if one of them is tiny."""
    if element == "bfloat16":
        sizes = bitcast(words, "uint16") & 0x7FFF
        return total | bitcast(cast(sizes - 1 < _LEAST_SAFE - 1, "uint16"), "int32")
    ones = bitcast(splat(1, Words(element).item, _RUN), "int32")
    return _dot(total, ones, words) if is_a else _dot(total, words, ones)


def _items(element: str, is_a: bool, start: Span, stride: int, count: int, lanes: int) -> Any:
    """Packed items, from `lanes` values of which `count` exist. The others add nothing."""
    if element == "bfloat16":
        return load_padded(view(start, "int16"), stride, count, lanes)
    x = load_padded(view(start, element), stride, count, lanes, _shift_of_a(element) * is_a)
    flips = HAS_BYTE_DOT and (element == "uint8") == (is_a or _LARGEST < 128)
    return cast(x ^ 128 * flips, Words(element).item)


@traced
def _sizes(element: str) -> tuple[int, int]:
    return Words(element).depth, Words(element).run


@traced
def _pack_run(element: Any, a: Matrix, i: int, p: int, k: int, row: Span, total: Vector) -> Any:
    items = _items(element, True, at(a, i, p), a.column_stride, k - p, Words(element).run)
    store(view(row, items.element), p, items)
    return _add_up(element, total, bitcast(items, "int32"), True)


@CopyBlock.routine()
def pack_rows(kinds: Conversion, m: int, k: int, a: Matrix, target: Matrix) -> None:
    """Pack a block of A. Its rows stay rows."""
    depth, run = _sizes(kinds.source)
    padded = round_up(k, run)
    for i in range(m):
        row, total = at(target, i, 0, "int32"), splat(0, "int32")
        for p in range(0, padded, run):
            prefetch(at(a, i + 2, p), 2)  # 20% for 64 columns of B
            total = _pack_run(kinds.source, a, i, p, k, row, total)
        row[padded // depth] = reduce_sum(total)


@traced
def _zip_rows(element: Any, b: Matrix, p: int, j: int, k: int, n: int, words: Span) -> None:
    """One word for each column of a panel, from B's rows."""
    rows = []
    for d in range(Words(element).depth):
        prefetch(at(b, p + d + 8, j), 2)  # 20% for 16 rows of A
        count = (n - j) * cast(p + d < k, "int64")
        rows.append(_items(element, False, at(b, p + d, j), b.column_stride, count, _NR))
    if len(rows) == 4:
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
        items = _items(element, False, at(b, p, j + c), b.row_stride, count, Words(element).run)
        columns.append(bitcast(items, "int32"))
    for step, line in enumerate(transpose(columns)):
        store(words, step * _NR, line)


@traced
def _sum_columns(element: Any, words: Span, padded: int) -> None:
    """Put the sums of `_LANES` packed columns after their last words."""
    end, shifts = (
        divide(padded, Words(element).depth)[0] * _NR,
        splat(_shift_of_b(element) * padded, "int32"),
    )
    store(
        words,
        end,
        loop(0, end, _NR, lambda p, x: _add_up(element, x, load(words, p), False), shifts),
    )


@CopyBlock.routine()
def pack_panels(kinds: Conversion, k: int, n: int, b: Matrix, target: Matrix) -> None:
    """Pack a block of B. For each `depth` steps of k, a panel has one word for each column."""
    depth, run = _sizes(kinds.source)
    padded = round_up(k, run)
    if b.row_stride == kinds.source_size != b.column_stride:  # 20% quicker than byte by byte
        for j in range(0, round_up(n, _NR), _LANES):
            panel = at(target, 0, j & -_NR, "int32") + j % _NR
            for p in range(0, padded, run):
                _transpose_columns(kinds.source, b, p, j, k, n, panel + p // depth * _NR)
    else:
        for p in range(0, padded, depth):
            for j in range(0, n, _NR):
                words = at(target, 0, j, "int32") + p // depth * _NR
                _zip_rows(kinds.source, b, p, j, k, n, words)
    for j in range(0, round_up(n, _NR), _LANES):
        _sum_columns(kinds.source, at(target, 0, j & -_NR, "int32") + j % _NR, padded)


@traced
def _start(shifts: Shifts, starts: Any, panel: Span, steps: int) -> Accumulators:
    of_b = [shifts.s * each for each in load_row(TILE, panel + steps * _NR, _NR)]
    return as_squares(tuple(tuple(x + shifts.t * row[steps] for x in of_b) for row in starts))


@traced
def _as_rows(sums: Accumulators) -> Accumulators:
    return as_squares(sums)


@traced
def _steps(sums: Accumulators, starts: Any, panel: Span, first: int) -> Accumulators:
    if HAS_BYTE_DOT:
        steps = (load_row(TILE, panel + (first + i) * _NR, _NR) for i in range(_UNROLL))
        return dot_tile(
            sums, list(zip(*steps, strict=True)), [row + first for row in starts], _LARGEST
        )
    for step in (first + i for i in range(_UNROLL)):
        words = load_row(TILE, panel + step * _NR, _NR)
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


def in_words(p: Product, settings: Settings, variant: Variant, tile: Any) -> Priced:
    """Plan a product of words, with blocks as in `packed` for items a quarter or half the size."""
    depth, run = Words(p.a.element).depth, Words(p.a.element).run
    padded = round_up(max(p.k, 1), run)
    kc = even_block(padded, 256 * depth, run)
    nc = max(machine().l2 // 2 // (kc // depth * 4 * _NR), 1) * _NR
    s = Strategy(p._replace(k=padded), variant, tile, 1024, kc, min(nc, 512), True, True)
    s = fitted(s, settings)._replace(product=p)
    tiles = cdiv(p.m, _MR) * cdiv(p.n, _NR)
    multiplying = tiles * _MR * TILE.vectors * (p.k / depth / (2 if HAS_BYTE_DOT else 1.5) + 3)
    is_strided = not (p.b.has_contiguous_rows or p.b.has_contiguous_columns)
    copying = p.m * (padded / 16 + 60) + padded * round_up(p.n, _NR) / (1 if is_strided else 8)
    return s, p.items * (multiplying + copying + 300) + p.bytes / MEMORY_BYTES


def byte_dot(p: Product, settings: Settings) -> Priced:
    """Plan `byte_dot`."""
    return in_words(
        p, settings, _VARIANT, Shifts(_shift_of_a(p.a.element), _shift_of_b(p.b.element))
    )
