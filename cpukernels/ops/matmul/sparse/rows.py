"""`csr`, `bsr` and `scalar`: the routines that multiply some rows of a sparse A by a panel of B.

In the first two, a tile of C stays in registers while a row's entries pick rows of B:

    csr    one row of C      += data[e]             * b[indices[e]]
    bsr    mr rows of C      += a column of a block * the row of B that it meets

In CSR each FMA needs a load of its own, so the speed is that of L2. A block's rows share the load,
as in a dense product. Every element is one chain of FMAs in the order of the entries, whatever the
tile, the panel or the number of threads.
"""

import operator
from functools import partial
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import is_outside
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.vectors import AHEAD, prefetch_range
from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    Tile,
    add_tile,
    load_row,
    store_tile,
    zeros,
)
from cpukernels.ops.matmul.sparse.driver import (
    Compressed,
    MultiplyRows,
    SparseProduct,
    bind_sparse,
    workspace_for,
)
from cpukernels.simd import (
    CACHE_LINE,
    TARGET,
    Span,
    advance,
    cast,
    cdiv,
    fma,
    like,
    minimum,
    prefetch,
    size_of,
    traced,
    view,
)

_CHAIN = 256  # products in one running sum; a longer row is added up in pieces
_PANEL_BYTES = 256  # of a row of B: four cache lines repay an index, and 4096 rows fit in L2
_REUSE = 8  # reads of a row of B that repay copying it, since aligned loads take half the time
_AHEAD_ENTRIES = 8  # from the prefetch of a row of B to its use
_SCALAR_MARGIN = 1000  # cycles that `scalar` must save, since its long sums are less accurate


class SparseKind(NamedTuple):
    """The register tile, and the types and the block of A, fixed at compile time."""

    tile: Tile  # its `mr` divides the height
    element: str
    indices: str
    height: int
    width: int

    @property
    def chain(self) -> int:
        return cdiv(_CHAIN, self.width)


@MultiplyRows.routine()
def multiply_tiles(
    how: SparseKind, first: int, end: int, columns: int, a: Compressed, b: Matrix, c: Matrix
) -> None:
    """Sum each row in pieces of `chain` entries. An empty row has one, which writes its zeros."""
    tile, data = how.tile, view(a.data, how.element)
    indices, indptr = view(a.indices, how.indices), view(a.indptr, how.indices)
    last = cast(indptr[end], "int64") - 1
    for i in range(first, end):
        start, stop = cast(indptr[i], "int64"), cast(indptr[i + 1], "int64")
        for ir in range(0, how.height, tile.mr):
            target = corner(c, i * how.height + ir, 0)
            for piece in range(start, stop + (stop == start), how.chain):
                sums = zeros(tile)
                for entry in range(piece, minimum(piece + how.chain, stop)):
                    j = cast(indices[entry], "int64")
                    if is_outside(j, a.block_columns):
                        a.status[0] = 1
                        return
                    _prefetch_row(how, b, indices, minimum(entry + _AHEAD_ENTRIES, last))
                    block = data + (entry * how.height + ir) * how.width
                    for p in range(how.width):
                        row = load_row(tile, at(b, j * how.width + p, 0, tile.b_element), columns)
                        sums = _add_column(how, sums, block + p, row)
                if piece > start:
                    sums = add_tile(tile, sums, target, tile.mr, columns)
                store_tile(tile, sums, target, tile.mr, columns)


@traced
def _add_column(how: SparseKind, sums: Accumulators, column: Span, b_row: Any) -> Accumulators:
    """Add a column of a block, whose cells lie a block's width apart, times a row of B.

    `rank1_update` would do, but its barriers keep LLVM from unrolling, at a cost of 8% or more.
    """
    if how.height > 1:
        prefetch(advance(column, AHEAD))
    xs = [like(column[i * how.width], b_row[0]) for i in range(len(sums))]
    return tuple(
        tuple(fma(x, y, total) for y, total in zip(b_row, line, strict=True))
        for x, line in zip(xs, sums, strict=True)
    )


@traced
def _prefetch_row(how: SparseKind, b: Matrix, indices: Span, entry: int) -> None:
    """Prefetch a row of B if vectors are narrow: on AVX2, loads from L2 cost a fifth more."""
    if how.height == 1 and how.tile.vectors * CACHE_LINE > _PANEL_BYTES:
        row = at(b, cast(indices[entry], "int64") * how.width, 0)  # any address is safe
        prefetch_range(row, how.tile.nr * how.tile.b_size)


@MultiplyRows.routine(fastmath=("contract",))
def multiply_scalar(
    how: SparseKind, first: int, end: int, columns: int, a: Compressed, b: Matrix, c: Matrix
) -> None:
    """Add a multiple of a row of B, of any strides, to C in memory for each stored value."""
    tile, data, indptr = how.tile, view(a.data, how.element), view(a.indptr, how.indices)
    for i in range(first * how.height, end * how.height):
        target, block_row = at(c, i, 0, tile.element), i // how.height
        for j in range(columns):
            target[j] = 0
        for entry in range(indptr[block_row], indptr[block_row + 1]):
            column = cast(view(a.indices, how.indices)[entry], "int64")
            if is_outside(column, a.block_columns):
                a.status[0] = 1
                return
            for p in range(how.width):
                x = data[(entry * how.height + i % how.height) * how.width + p]
                for j in range(columns):
                    y = at(b, column * how.width + p, j, tile.b_element)[0]
                    target[j] += cast(x, tile.element) * cast(y, tile.element)


def _kind(p: SparseProduct, tile: Tile) -> SparseKind:
    return SparseKind(tile, p.a_element, p.index_element, *p.block)


def _tile_for(p: SparseProduct) -> Tile:
    """Choose the tallest tile that divides a block, as wide as the registers and a panel allow."""
    mr = max(rows for rows in range(1, TARGET.registers // 4 + 1) if p.block[0] % rows == 0)
    each = mr + (mr > 1)  # registers for a vector of columns: B's needs one only if rows share it
    most = min((TARGET.registers - 2) // each, _PANEL_BYTES // TARGET.vector_bytes, 8)
    return Tile(p.element, p.element, mr, 1 << most.bit_length() - 1)


def _narrowed(tile: Tile, columns: int) -> Tile:
    """Fit a tile to a panel of so many columns. A single vector is no wider than it needs to be."""
    lanes = min(tile.lanes, 1 << (columns - 1).bit_length())
    vectors = operator.index(cdiv(columns, lanes))
    return tile._replace(vectors=vectors, width=lanes, masked=columns % lanes > 0)


def tiles(p: SparseProduct, settings: Settings) -> Schedule:
    """Plan `csr` or `bsr`. B is packed if the tile cannot read it, or if it is read often."""
    n, size, tile = max(p.n, 1), size_of(p.element), _tile_for(p)
    tile = _narrowed(tile, min(n, tile.nr))
    nr, limit = tile.nr, settings.workspace_limit
    fits = limit is None or workspace_for(p, nr, True).shared <= limit
    repaid = n > 1 and p.entries * p.block[1] >= _REUSE * p.k
    packs = settings.layout.get("matmul", "pack_b", repaid and fits) or not p.b.has_contiguous_rows
    tile = tile if packs else tile._replace(b_element=p.b.element)
    last = _narrowed(tile, (n - 1) % nr + 1)
    routines = multiply_tiles.of(_kind(p, tile)), multiply_tiles.of(_kind(p, last))
    bind = partial(bind_sparse, p, routines, nr, packs)

    step = max(tile.mr * tile.vectors / 2, 2 * tile.vectors, 4)
    panel = (p.stored * step + 20 * p.m) / tile.mr + packs * p.k * nr * size / 4
    layout = {"mr": tile.mr, "nr": nr, "pack_b": packs}
    tasks = p.m // p.block[0] * cdiv(n, nr)
    cost = p.items * cdiv(n, nr) * panel
    return Schedule(cost, bind, workspace_for(p, nr, packs), tasks, layout)


def scalar(p: SparseProduct, _: Settings) -> Schedule:
    """Plan `scalar`, for which one panel holds all of B. It wins where packing would be wasted."""
    routine, nr = multiply_scalar.of(_kind(p, Tile(p.element, p.b.element, 1, 1))), max(p.n, 1)
    bind = partial(bind_sparse, p, (routine, routine), nr, False)
    cost = p.flops + p.items * (10 * p.stored + p.m * (30 + 20 * nr) + _SCALAR_MARGIN)
    return Schedule(cost, bind, workspace_for(p, nr, False), p.m // p.block[0])
