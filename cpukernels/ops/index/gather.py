"""The algorithms of a gather.

`scalar` takes any strides, and `panels` is the same loop on a packed weight, so that a tied
embedding needs no second copy. `lanes` checks a vector of indices at once, which leaves two loads
and a store for a cell; with the gather instruction, an Ice Lake took half as long again.

In `rows`, one index moves a whole contiguous row. The hardware cannot foresee which row comes
next, but the indices tell. So while one row moves, the same part of a later one is prefetched.
"""

from cpukernels.loops.axes import is_outside
from cpukernels.loops.copy import Conversion, copy_bytes, copy_line
from cpukernels.loops.matrix import at, corner
from cpukernels.loops.vectors import AHEAD, outgrows_caches
from cpukernels.ops.index.driver import (
    Cells,
    Lookup,
    Method,
    VisitBlock,
    fail,
    is_wrong,
    position_at,
    rows_ahead,
)
from cpukernels.ops.index.plan import INDICES, TABLE, Indexed, Kinds, kinds_of, table_is_not_packed
from cpukernels.simd import (
    CACHE_LINE,
    CORE,
    Span,
    address_of,
    advance,
    cast,
    divide,
    inline,
    load,
    minimum,
    pin_to_register,
    prefetch,
    size_of,
    store,
    traced,
)
from cpukernels.simd.compress import any_true
from cpukernels.simd.stream import finish_streams, stream

_LANES = 8
_CELLS_AHEAD = AHEAD // 8
_LINES_AHEAD = 24
_LONG_ROW = 1 << 14  # bytes, over which the hardware's prefetcher gets going


@VisitBlock.routine()
def gather_scalar(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Gather every cell in turn. An index that serves a whole row is checked once."""
    for i in range(rows):
        if kinds.panel or cells.indices.column_stride or is_wrong(kinds, cells, i, 0, lookup):
            _gather_part(kinds, cells, i, 0, columns, lookup)
        else:
            _copy_row(kinds, cells, i, columns, lookup)


@traced
def _copy_row(kinds: Kinds, cells: Cells, i: int, columns: int, lookup: Lookup) -> None:
    source = cells.table._replace(data=_source(kinds, cells, i, 0, lookup, "uint8"))
    copy_line(Conversion(kinds.table, kinds.dense), columns, source, corner(cells.dense, i, 0))


@inline
def _gather_part(kinds: Kinds, cells: Cells, i: int, start: int, stop: int, lookup: Lookup) -> None:
    """`dense[i, j] = table[i, j, indices[i, j]]`, for some columns j."""
    for j in range(start, stop):
        if is_wrong(kinds, cells, i, j, lookup):
            fail(lookup)
            return
        at(cells.dense, i, j, kinds.dense)[0] = _source(kinds, cells, i, j, lookup, kinds.table)[0]


@traced
def _source(kinds: Kinds, cells: Cells, i: int, j: int, lookup: Lookup, element: str) -> Span:
    """Find the table's cell that an index names.

    Row r of a packed weight is column `r % nr` of panel `r // nr`, a cache line for each cell.
    """
    first, position = at(cells.table, i, j, element), position_at(kinds, cells, i, j, lookup)
    if not kinds.panel:
        return advance(first, position * lookup.step)
    panel, column = divide(position, kinds.panel)
    cell = advance(first, panel * lookup.step) + column
    prefetch(cell + _LINES_AHEAD * kinds.panel)
    return cell


@VisitBlock.routine()
def gather_lanes(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Gather `_LANES` cells at a time, and from a negative index on cell by cell.

    The hardware does not prefetch a row that is read in random order, so this does.
    """
    whole, ahead = columns & -_LANES, _CELLS_AHEAD // columns + 1
    for i in range(rows):
        indices, target = at(cells.indices, i, 0, kinds.indices), at(cells.dense, i, 0, kinds.dense)
        later, j = at(cells.table, i + ahead, 0, kinds.table), 0
        while j < whole:
            if any_true(is_outside(cast(load(indices, j, lanes=_LANES), "int64"), lookup.length)):
                break
            if CORE.prefetches_gathers:
                if j < lookup.length:
                    prefetch(later + j)
                prefetch(indices + (j + _CELLS_AHEAD))
                prefetch(target + (j + _CELLS_AHEAD))
            # Loading each index again is cheaper than taking it out of the vector.
            source, again = at(cells.table, i, j, kinds.table), pin_to_register(indices + j)
            _copy_cells(source, cells.table.column_stride, again, lookup.step, target + j)
            j += _LANES
        _gather_part(kinds, cells, i, j, columns, lookup)


@traced
def _copy_cells(source: Span, stride: int, indices: Span, step: int, target: Span) -> None:
    for lane in range(_LANES):
        target[lane] = advance(source, cast(indices[lane], "int64") * step)[0]
        source = advance(source, stride)


@VisitBlock.routine()
def gather_rows(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Copy rows of bytes. The last vector overlaps the one before it, so none needs a mask."""
    nbytes = kinds.row_bytes if kinds.row_bytes else columns * kinds.size
    last, ahead = nbytes - kinds.lanes, rows_ahead(nbytes)
    for i in range(rows):
        if is_wrong(kinds, cells, i, 0, lookup):
            fail(lookup)
            break
        n = minimum(i + ahead, rows - 1)
        source = _source(kinds, cells, i, 0, lookup, "uint8")
        later = _source(kinds, cells, n, 0, lookup, "uint8")
        target, later_target = at(cells.dense, i, 0), at(cells.dense, n, 0)
        if kinds.streams:
            store(target, 0, load(source, lanes=kinds.lanes))
            for j in range(-address_of(target) % CACHE_LINE, last, CACHE_LINE):
                prefetch(later + j)
                stream(target, j, load(source, j, lanes=CACHE_LINE))
        elif kinds.lanes == CACHE_LINE and nbytes >= _LONG_ROW:
            copy_bytes(source, target, nbytes)
        elif kinds.lanes == CACHE_LINE:
            for j in range(0, last, kinds.lanes):
                prefetch(later + j)
                prefetch(later_target + j)
                store(target, j, load(source, j, lanes=kinds.lanes))
            prefetch(later + last)
            prefetch(later + (nbytes - 1))
            prefetch(later_target + last)
        elif last:  # the core runs ahead over such short rows, and prefetches would halve its speed
            store(target, 0, load(source, lanes=kinds.lanes))
        store(target, last, load(source, last, lanes=kinds.lanes))
    if kinds.streams:
        finish_streams()


def scalar(p: Indexed) -> Method:
    """Propose `scalar`: about three cycles a cell."""
    return Method(gather_scalar, kinds_of(p, lanes=1), 3 * (p.cells + p.rows) + p.bytes / 8)


def table_is_packed(p: Indexed) -> str | None:
    """`panels` is legal for a packed weight."""
    return None if p.panel else "the table is not a packed weight"


def panels(p: Indexed) -> Method:
    """Propose `panels`: a cache miss a cell, of which a dozen overlap."""
    return Method(gather_scalar, kinds_of(p, p.panel)._replace(panel=p.panel), 16 * p.cells)


def indices_are_contiguous(p: Indexed) -> str | None:
    """`lanes` is legal if the indices and the result have contiguous rows."""
    if p.columns.strides[INDICES:] != (size_of(p.bounds.element), size_of(p.dense_element)):
        return "the indices or the result are not contiguous along the last axis"
    return table_is_not_packed(p)


def lanes(p: Indexed) -> Method:
    """Propose `lanes`: a cycle a cell, for the loads."""
    cost = p.cells + p.rows * (6 + 2 * (p.columns.extent % _LANES)) + p.bytes / 8
    return Method(gather_lanes, kinds_of(p, _LANES), cost)


def rows(p: Indexed) -> Method:
    """Propose `rows`, which moves the widest power of two that a row holds, up to a cache line."""
    nbytes = max(p.columns.extent * p.columns.strides[TABLE], 1)
    unrolled = nbytes in (64, 128, 256, 512)  # a loop takes up to half again as long
    kinds = kinds_of(p, lanes=1 << min(nbytes, CACHE_LINE).bit_length() - 1)._replace(
        row_bytes=nbytes if unrolled else 0,
        streams=nbytes >= AHEAD and outgrows_caches(p.bytes),  # 1.1 to 1.6 times as fast
    )
    return Method(gather_rows, kinds, 5 * p.rows + p.bytes / 8)
