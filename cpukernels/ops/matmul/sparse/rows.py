"""`csr`, `bsr` and `naive`: the routines that multiply some rows of a sparse A by a panel of B.

In the first two, a tile of C stays in registers while a row's entries pick rows of B:

    csr    one row of C      += data[e]             * b[indices[e]]
    bsr    mr rows of C      += a column of a block * the row of B that it meets

In CSR each FMA needs a load of its own, so the speed is that of L2. A block's rows share the load,
as in a dense product. Every element is one chain of FMAs in the order of the entries, whatever the
tile, the panel or the number of threads.
"""

from functools import partial
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import is_outside
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import AHEAD, prefetch_range
from cpukernels.ops.matmul.microkernel import Accumulators, zeros
from cpukernels.ops.matmul.sparse.driver import (
    Compressed,
    MultiplyRows,
    SparseProduct,
    bind_sparse,
    workspace_for,
)
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    TARGET,
    Span,
    advance,
    cast,
    cdiv,
    fma,
    like,
    load,
    minimum,
    native_lanes,
    prefetch,
    size_of,
    store,
    traced,
    view,
)

_CHAIN = 256  # products in one running sum; a longer row is added up in pieces
_PANEL_BYTES = 256  # of a row of B: four cache lines repay an index, and 4096 rows fit in L2
_REUSE = 8  # reads of a row of B that repay copying it, since aligned loads take half the time
_AHEAD_ENTRIES = 8  # from the prefetch of a row of B to its use
_NAIVE_MARGIN = 1000  # cycles that `naive` must save, since its long sums are less accurate


class SparseTile(NamedTuple):
    """The register tile, the block and the types, fixed at compile time."""

    element: str
    a_element: str
    b_element: str
    indices: str
    height: int  # of a block
    width: int
    mr: int = 1  # divides the height
    vectors: int = 1
    lanes: int = 1
    masked: bool = False  # whether the last vector may lack lanes

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    @property
    def chain(self) -> int:
        return cdiv(_CHAIN, self.width)

    def live(self, vector: int, columns: Any) -> Any:
        return columns - vector * self.lanes if self.masked and vector == self.vectors - 1 else ALL


@MultiplyRows.routine()
def multiply_tiles(
    tile: SparseTile, first: int, end: int, columns: int, a: Compressed, b: Matrix, c: Matrix
) -> None:
    """Sum each row in pieces of `chain` entries. An empty row has one, which writes its zeros."""
    data = view(a.data, tile.a_element)
    indices, indptr = view(a.indices, tile.indices), view(a.indptr, tile.indices)
    last = cast(indptr[end], "int64") - 1
    for i in range(first, end):
        start, stop = cast(indptr[i], "int64"), cast(indptr[i + 1], "int64")
        for ir in range(0, tile.height, tile.mr):
            for piece in range(start, stop + (stop == start), tile.chain):
                sums = zeros(tile)
                for entry in range(piece, minimum(piece + tile.chain, stop)):
                    j = cast(indices[entry], "int64")
                    if is_outside(j, a.block_columns):
                        a.status[0] = 1
                        return
                    _prefetch_row(tile, b, indices, minimum(entry + _AHEAD_ENTRIES, last))
                    block = data + (entry * tile.height + ir) * tile.width
                    for p in range(tile.width):
                        row = at(b, j * tile.width + p, 0, tile.b_element)
                        sums = _add_products(tile, sums, block + p, row, columns)
                if piece == start:
                    _store(tile, sums, c, i * tile.height + ir, columns, False)
                else:
                    _store(tile, sums, c, i * tile.height + ir, columns, True)


def _load_row(tile: SparseTile, row: Span, columns: Any) -> list[Any]:
    starts = enumerate(range(0, tile.nr, tile.lanes))
    loaded = (load(row, j, tile.live(v, columns), lanes=tile.lanes) for v, j in starts)
    return [cast(each, tile.element) for each in loaded]


@traced
def _add_products(
    tile: SparseTile, sums: Accumulators, column: Span, row: Span, columns: int
) -> Accumulators:
    """Add a column of a block, whose cells lie a block's width apart, times a row of B."""
    if tile.height > 1:
        prefetch(advance(column, AHEAD))
    ys = _load_row(tile, row, columns)
    xs = [like(column[i * tile.width], ys[0]) for i in range(tile.mr)]
    return tuple(
        tuple(fma(x, y, total) for y, total in zip(ys, line, strict=True))
        for x, line in zip(xs, sums, strict=True)
    )


@traced
def _prefetch_row(tile: SparseTile, b: Matrix, indices: Span, entry: int) -> None:
    """Prefetch a row of B if vectors are narrow: several loads of a line in L2 are slow."""
    if tile.height == 1 and tile.vectors * CACHE_LINE > _PANEL_BYTES:
        row = at(b, cast(indices[entry], "int64") * tile.width, 0)  # any address is safe
        prefetch_range(row, tile.nr * size_of(tile.b_element))


@traced
def _store(
    tile: SparseTile, sums: Accumulators, c: Matrix, first: int, columns: int, adds: bool
) -> None:
    for i, line in enumerate(sums):
        row = at(c, first + i, 0, tile.element)
        earlier = _load_row(tile, row, columns) if adds else None
        for v, total in enumerate(line):
            total = total + earlier[v] if earlier else total
            store(row, v * tile.lanes, total, tile.live(v, columns))


@MultiplyRows.routine(fastmath=("contract",))
def multiply_naive(
    tile: SparseTile, first: int, end: int, columns: int, a: Compressed, b: Matrix, c: Matrix
) -> None:
    """Add a multiple of a row of B, of any strides, to C in memory for each stored value."""
    data, indptr = view(a.data, tile.a_element), view(a.indptr, tile.indices)
    for i in range(first * tile.height, end * tile.height):
        target, block_row = at(c, i, 0, tile.element), i // tile.height
        for j in range(columns):
            target[j] = 0
        for entry in range(indptr[block_row], indptr[block_row + 1]):
            column = cast(view(a.indices, tile.indices)[entry], "int64")
            if is_outside(column, a.block_columns):
                a.status[0] = 1
                return
            for p in range(tile.width):
                x = data[(entry * tile.height + i % tile.height) * tile.width + p]
                for j in range(columns):
                    y = at(b, column * tile.width + p, j, tile.b_element)[0]
                    target[j] += cast(x, tile.element) * cast(y, tile.element)


def _tile_for(p: SparseProduct, b_element: str) -> SparseTile:
    """Choose the tallest tile that divides a block, as wide as the registers and a panel allow."""
    height, lanes = p.block[0], native_lanes(p.element)
    mr = max(rows for rows in range(1, TARGET.registers // 4 + 1) if height % rows == 0)
    each = mr + (mr > 1)  # registers for a vector of columns: B's needs one only if rows share it
    most = min((TARGET.registers - 2) // each, _PANEL_BYTES // TARGET.vector_bytes, 8)
    vectors = 1 << most.bit_length() - 1
    return SparseTile(
        p.element, p.a_element, b_element, p.index_element, *p.block, mr, vectors, lanes
    )


def _narrowed(tile: SparseTile, columns: int) -> SparseTile:
    """Fit a tile to a panel of so many columns. A single vector is no wider than it needs to be."""
    lanes = min(tile.lanes, 1 << (columns - 1).bit_length())
    return tile._replace(vectors=cdiv(columns, lanes), lanes=lanes, masked=columns % lanes > 0)


def tiles(p: SparseProduct, settings: Settings) -> Schedule:
    """Plan `csr` or `bsr`. B is packed if the tile cannot read it, or if it is read often."""
    n, size = max(p.n, 1), size_of(p.element)
    tile = _tile_for(p, p.element)
    tile = _narrowed(tile, min(n, tile.nr))
    nr, limit = tile.nr, settings.workspace_limit
    fits = limit is None or workspace_for(p, nr, True).shared <= limit
    repaid = n > 1 and p.entries * p.block[1] >= _REUSE * p.k
    packs = settings.layout.get("matmul", "pack_b", repaid and fits) or not p.b.has_contiguous_rows
    tile = tile if packs else tile._replace(b_element=p.b.element)
    routines = multiply_tiles.of(tile), multiply_tiles.of(_narrowed(tile, (n - 1) % nr + 1))
    bind = partial(bind_sparse, p, routines, nr, packs)

    step = max(tile.mr * tile.vectors / 2, 2 * tile.vectors, 4)
    panel = (p.stored * step + 20 * p.m) / tile.mr + packs * p.k * nr * size / 4
    layout = {"mr": tile.mr, "nr": nr, "pack_b": packs}
    tasks = p.m // p.block[0] * cdiv(n, nr)
    cost = p.items * cdiv(n, nr) * panel
    return Schedule(cost, bind, workspace_for(p, nr, packs), tasks, layout)


def naive(p: SparseProduct, _: Settings) -> Schedule:
    """Plan `naive`, for which one panel holds all of B. It wins where packing would be wasted."""
    tile, nr = (
        SparseTile(p.element, p.a_element, p.b.element, p.index_element, *p.block),
        max(p.n, 1),
    )
    bind = partial(bind_sparse, p, (multiply_naive.of(tile), multiply_naive.of(tile)), nr, False)
    cost = p.flops + p.items * (10 * p.stored + p.m * (30 + 20 * nr) + _NAIVE_MARGIN)
    return Schedule(cost, bind, workspace_for(p, nr, False), p.m // p.block[0])
