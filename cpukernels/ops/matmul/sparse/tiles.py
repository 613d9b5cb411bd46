"""`csr` and `bsr`: a tile of C stays in registers while a row's entries pick rows of B.

    csr    one row of C      += data[e]             * b[indices[e]]
    bsr    mr rows of C      += a column of a block * the row of B that it meets

In CSR each FMA needs a load of its own, so the speed is that of L2. A block's rows share the load,
as in a dense product. Every element is one chain of FMAs in the order of the entries, whatever the
tile, the panel or the number of threads.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.copy import Conversion
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.index.driver import is_outside
from cpukernels.ops.matmul.microkernel import Accumulators
from cpukernels.ops.matmul.pack import PackPanels, copy_panels
from cpukernels.ops.matmul.sparse.driver import Panels, bind_sparse, workspace_for
from cpukernels.ops.matmul.sparse.product import Compressed, SparseProduct, multiply_rows
from cpukernels.runtime.launch import Launch
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    TARGET,
    Span,
    cast,
    cdiv,
    fma,
    like,
    load,
    minimum,
    native_lanes,
    prefetch,
    size_of,
    splat,
    store,
    traced,
    view,
)

_CHAIN = 256  # products in one running sum; a longer row is added up in pieces
_PANEL_BYTES = 256  # of a row of B: four cache lines repay an index, and 4096 rows fit in L2
_REUSE = 8  # reads of a row of B that repay copying it, since aligned loads take half the time
_AHEAD_BYTES = 2048  # in the blocks' data
_AHEAD_ENTRIES = 8


class Strip(NamedTuple):
    """The register tile, the block and the types, fixed at compile time."""

    element: str
    a_element: str
    b_element: str
    indices: str
    height: int  # of a block
    width: int
    mr: int  # divides the height
    vectors: int
    lanes: int
    masked: bool = False  # whether the last vector may lack lanes

    @property
    def chain(self) -> int:
        return cdiv(_CHAIN, self.width)

    def live(self, vector: int, columns: Any) -> Any:
        return columns - vector * self.lanes if self.masked and vector == self.vectors - 1 else ALL


@traced
def _zeros(strip: Strip) -> Accumulators:
    return ((splat(0, strip.element, strip.lanes),) * strip.vectors,) * strip.mr


def _load_row(strip: Strip, row: Span, columns: Any) -> list[Any]:
    starts = enumerate(range(0, strip.vectors * strip.lanes, strip.lanes))
    loaded = (load(row, j, strip.live(v, columns), lanes=strip.lanes) for v, j in starts)
    return [cast(each, strip.element) for each in loaded]


@traced
def _add_products(
    strip: Strip, sums: Accumulators, column: Span, row: Span, columns: int
) -> Accumulators:
    """A column of a block, whose cells lie a block's width apart, times a row of B."""
    if strip.height > 1:
        prefetch(column + _AHEAD_BYTES // size_of(strip.a_element))
    ys = _load_row(strip, row, columns)
    xs = [like(column[i * strip.width], ys[0]) for i in range(strip.mr)]
    return tuple(
        tuple(fma(x, y, total) for y, total in zip(ys, line, strict=True))
        for x, line in zip(xs, sums, strict=True)
    )


@traced
def _fetch_row(strip: Strip, b: Matrix, indices: Span, entry: int) -> None:
    """Several narrow loads of a line that is still in L2 take longer than one wide load."""
    if strip.height == 1 and strip.vectors * CACHE_LINE > _PANEL_BYTES:
        row = at(b, cast(indices[entry], "int64") * strip.width, 0)  # any address is safe
        for j in range(0, strip.vectors * strip.lanes * size_of(strip.b_element), CACHE_LINE):
            prefetch(row + j)


@traced
def _store(
    strip: Strip, sums: Accumulators, c: Matrix, first: int, columns: int, adds: bool
) -> None:
    for i, line in enumerate(sums):
        row = at(c, first + i, 0, strip.element)
        earlier = _load_row(strip, row, columns) if adds else None
        for v, total in enumerate(line):
            total = total + earlier[v] if earlier else total
            store(row, v * strip.lanes, total, strip.live(v, columns))


@multiply_rows.routine()
def multiply_strips(
    strip: Strip, first: int, end: int, columns: int, a: Compressed, b: Matrix, c: Matrix
) -> None:
    """An empty row still has one piece, which writes its zeros."""
    data = view(a.data, strip.a_element)
    indices, indptr = view(a.indices, strip.indices), view(a.indptr, strip.indices)
    last = cast(indptr[end], "int64") - 1
    for i in range(first, end):
        start, stop = cast(indptr[i], "int64"), cast(indptr[i + 1], "int64")
        for ir in range(0, strip.height, strip.mr):
            for piece in range(start, stop + (stop == start), strip.chain):
                sums = _zeros(strip)
                for entry in range(piece, minimum(piece + strip.chain, stop)):
                    j = cast(indices[entry], "int64")
                    if is_outside(j, a.block_columns):
                        a.failed[0] = 1
                        return
                    _fetch_row(strip, b, indices, minimum(entry + _AHEAD_ENTRIES, last))
                    block = data + (entry * strip.height + ir) * strip.width
                    for p in range(strip.width):
                        row = at(b, j * strip.width + p, 0, strip.b_element)
                        sums = _add_products(strip, sums, block + p, row, columns)
                if piece == start:
                    _store(strip, sums, c, i * strip.height + ir, columns, False)
                else:
                    _store(strip, sums, c, i * strip.height + ir, columns, True)


def _strip(p: SparseProduct, b_element: str) -> Strip:
    """The tallest tile that divides a block, and as wide as the registers and a panel allow."""
    height, lanes = p.block[0], native_lanes(p.element)
    mr = max(rows for rows in range(1, TARGET.registers // 4 + 1) if height % rows == 0)
    each = mr + (mr > 1)  # registers for a vector of columns: B's needs one only if rows share it
    most = min((TARGET.registers - 2) // each, _PANEL_BYTES // TARGET.vector_bytes, 8)
    vectors = 1 << most.bit_length() - 1
    return Strip(p.element, p.a_element, b_element, p.index_element, *p.block, mr, vectors, lanes)


def _narrowed(strip: Strip, columns: int) -> Strip:
    """For a panel of so many columns. A single vector is no wider than it needs to be."""
    lanes = min(strip.lanes, 1 << (columns - 1).bit_length())
    return strip._replace(vectors=cdiv(columns, lanes), lanes=lanes, masked=columns % lanes > 0)


def tiles(p: SparseProduct, settings: Settings) -> Schedule:
    """B is packed if the tile cannot read it, or if its rows are read often enough."""
    n, size = max(p.n, 1), size_of(p.element)
    strip = _strip(p, p.element)
    strip = _narrowed(strip, min(n, strip.vectors * strip.lanes))
    width, limit = strip.vectors * strip.lanes, settings.workspace_limit
    fits = limit is None or workspace_for(p, width, True).shared <= limit
    repaid = n > 1 and p.entries * p.block[1] >= _REUSE * p.k
    packs = settings.layout.get("matmul", "pack_b", repaid and fits) or not p.b.has_contiguous_rows
    strip = strip if packs else strip._replace(b_element=p.b.element)

    def bind(threads: int) -> Launch:
        last = _narrowed(strip, (n - 1) % width + 1)
        copy = copy_panels.of(Conversion(p.b.element, p.element)) if packs else PackPanels()
        routines = multiply_strips.address(strip), multiply_strips.address(last)
        return bind_sparse(p, Panels(width, *routines, copy), threads)

    step = max(strip.mr * strip.vectors / 2, 2 * strip.vectors, 4)
    panel = (p.stored * step + 20 * p.m) / strip.mr + packs * p.k * width * size / 4
    layout = {"mr": strip.mr, "nr": width, "pack_b": packs}
    tasks = p.m // p.block[0] * cdiv(n, width)
    cost = p.items * cdiv(n, width) * panel
    return Schedule(cost, bind, workspace_for(p, width, packs), tasks, layout)
