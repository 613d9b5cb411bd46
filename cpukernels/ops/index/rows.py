"""`rows`: one index moves a whole contiguous row, a vector at a time.

The hardware cannot foresee which row comes next, but the indices tell. So while one row moves,
the same part of a later one is prefetched.
"""

from typing import Any

from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import is_outside
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import AHEAD, for_vectors, outgrows_caches, prefetch_range
from cpukernels.ops.index.cells import combined, table_is_not_packed
from cpukernels.ops.index.driver import (
    Cells,
    IndexSchedule,
    Lookup,
    VisitBlock,
    fail,
    position_at,
    schedule,
)
from cpukernels.ops.index.plan import INDICES, TABLE, Indexed, Kinds, kinds_of
from cpukernels.runtime.machine import machine
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    Span,
    address_of,
    advance,
    inline,
    load,
    minimum,
    prefetch,
    size_of,
    stack,
    store,
    traced,
)
from cpukernels.simd.stream import finish_streams, stream

_MOST_AHEAD = 16  # rows; a core has about that many misses under way
_SHORT_BYTES = 128  # a row up to this long is copied without a loop, by code for its length
_COMMON_BYTES = (256, 512)  # as are these
_CHUNK = 1024  # indices that a scatter's task sifts at a time


@VisitBlock.routine()
def gather_rows(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Copy rows of bytes. The last vector overlaps the one before it, so none needs a mask."""
    nbytes = kinds.row_bytes if kinds.row_bytes else columns * kinds.size
    last, ahead = nbytes - kinds.lanes, rows_ahead(nbytes)
    for i in range(rows):
        if is_outside(position_at(kinds.indices, cells, i, 0, lookup), lookup.length):
            fail(lookup)
            return
        source, target = _source(kinds, cells, i, lookup), at(cells.dense, i, 0)
        if nbytes < CACHE_LINE:  # the core's own window then holds enough rows
            if last:
                store(target, 0, load(source, lanes=kinds.lanes))
        else:
            n = minimum(i + ahead, rows - 1)
            later, later_target = _source(kinds, cells, n, lookup), at(cells.dense, n, 0)
            for j in range(0, last, kinds.lanes):
                prefetch(later + j, kinds.level)
                prefetch(later_target + j)
                store(target, j, load(source, j, lanes=kinds.lanes))
            prefetch(later + last, kinds.level)
            prefetch(later + (nbytes - 1), kinds.level)
            prefetch(later_target + last)
        store(target, last, load(source, last, lanes=kinds.lanes))


@VisitBlock.routine()
def stream_rows(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """`gather_rows` for long rows and a result too large to stay in cache, which it bypasses."""
    last = columns * kinds.size - CACHE_LINE
    for i in range(rows):
        if is_outside(position_at(kinds.indices, cells, i, 0, lookup), lookup.length):
            fail(lookup)
            break
        source, target = _source(kinds, cells, i, lookup), at(cells.dense, i, 0)
        later = _source(kinds, cells, minimum(i + 1, rows - 1), lookup)
        store(target, 0, load(source, lanes=CACHE_LINE))
        store(target, last, load(source, last, lanes=CACHE_LINE))
        for j in range(-address_of(target) % CACHE_LINE, last, CACHE_LINE):
            prefetch(later + j)
            stream(target, j, load(source, j, lanes=CACHE_LINE))
    finish_streams()


@VisitBlock.routine()
def scatter_rows(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Update the rows that this task owns. Listing them first spares a mispredicted branch."""
    mine, ahead = stack("int64", _CHUNK), 2 * rows_ahead(columns * kinds.dense_size)
    for first in range(0, rows, _CHUNK):
        count = 0
        for i in range(first, minimum(first + _CHUNK, rows)):
            position = position_at(kinds.indices, cells, i, 0, lookup)
            mine[count] = i
            count += not is_outside(position - lookup.low, lookup.high - lookup.low)
        for n in range(count):
            target, source = _operands(kinds, cells, mine[n], lookup)
            later = _operands(kinds, cells, mine[minimum(n + ahead, count - 1)], lookup)
            combine_row(kinds, columns, target, source, later[0], later[1])


@traced
def combine_row(
    kinds: Kinds, columns: int, target: Span, source: Span, next_target: Any, next_source: Span
) -> None:
    """Update a contiguous row, and meanwhile fetch a later update's. `next_target` may be None."""

    def fetch(j: int, count: int) -> None:
        if next_target is not None:
            prefetch_range(next_target + j, count * kinds.size)
        prefetch(next_source + j, kinds.level)

    def step(j: int, live: Any) -> None:
        if live is ALL:
            fetch(j, kinds.lanes)
        old, new = (load(each, j, live, lanes=kinds.lanes) for each in (target, source))
        store(target, j, combined(kinds.reduce, old, new), live)

    for_vectors(columns, kinds.lanes, step)
    fetch(columns - 1, 1)


@inline
def rows_ahead(row_bytes: int) -> int:
    """How many rows early to prefetch."""
    return minimum(AHEAD // row_bytes + 1, _MOST_AHEAD)


@traced
def _row(matrix: Matrix, i: int, offset: int, element: str = "uint8") -> Span:
    return advance(at(matrix, i, 0, element), offset)


@traced
def _source(kinds: Kinds, cells: Cells, i: int, lookup: Lookup) -> Span:
    return _row(cells.table, i, position_at(kinds.indices, cells, i, 0, lookup) * lookup.step)


@traced
def _operands(kinds: Kinds, cells: Cells, i: int, lookup: Lookup) -> tuple[Span, Span]:
    position = position_at(kinds.indices, cells, i, 0, lookup)
    target = _row(cells.table, i, position * lookup.step, kinds.table)
    return target, _row(cells.dense, i, position * lookup.dense_step, kinds.dense)


def rows_are_contiguous(p: Indexed) -> str | None:
    """`rows` is legal if one index serves a row, which is contiguous in both arrays."""
    if p.columns.strides[INDICES]:
        return "the index changes along the last axis"
    table, _, dense = p.columns.strides
    if (table, dense) != (size_of(p.table_element), size_of(p.dense_element)):
        return "the rows are not contiguous"
    return table_is_not_packed(p)


def rows(p: Indexed, _: Settings) -> IndexSchedule:
    """Plan `rows`. A gather moves the widest power of two that a row holds, up to a cache line."""
    if p.reduce:  # its values come in order, so L1's misses are left to the table
        return schedule(p, scatter_rows, kinds_of(p)._replace(level=2), 16 * p.rows + p.bytes / 8)
    row_bytes = max(p.columns.extent * p.columns.strides[TABLE], 1)
    kinds = kinds_of(p, lanes=min(1 << row_bytes.bit_length() - 1, CACHE_LINE))
    if row_bytes <= _SHORT_BYTES or row_bytes in _COMMON_BYTES:
        kinds = kinds._replace(row_bytes=row_bytes)
    if p.rows > p.bounds.length and p.bounds.length * row_bytes <= machine().l2 // 2:
        kinds = kinds._replace(level=2)  # the table stays there, and L1's misses go to the result
    streams = row_bytes >= AHEAD and outgrows_caches(p.bytes)
    return schedule(p, stream_rows if streams else gather_rows, kinds, 5 * p.rows + p.bytes / 8)
