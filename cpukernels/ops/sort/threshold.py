"""`threshold` and `select`: the positions of the best k, from one pass over a row.

Elements that beat a threshold join a pool. When it is full, selection leaves the best k, whose
worst is the new threshold. In a random row few vectors ever pass it. `select` is the limiting case
of a pool that holds the whole row.
"""

import math
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import interface
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.ops.sort import tags
from cpukernels.ops.sort.batch import Order
from cpukernels.ops.sort.keys import Coding, keys_of, load_bits
from cpukernels.ops.sort.quicksort import partition_cycles, quicksort, split
from cpukernels.ops.sort.rows import (
    Buffer,
    Rows,
    Space,
    Walk,
    batches_of,
    bind_rows,
    copy_columns,
    locate,
    placed,
    walk,
)
from cpukernels.ops.sort.selection import (
    BLOCK,
    SLACK,
    Pool,
    Selector,
    keep_best,
    pool_at,
    pool_bytes,
    write_best,
)
from cpukernels.ops.sort.words import Word, copy_words
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, Vector, cast, first, inline, iota, prefetch, traced, view
from cpukernels.simd.compress import any_true, store_packed

NEXT, COUNT = range(2)  # a scan's state, in cells
_AHEAD = 2048  # bytes. A mispredicted branch cancels the loads that had run ahead, but not these
_LEAST_PIECE = 1 << 15  # elements that repay another thread
_MAX_PIECES = 64


class Scan(NamedTuple):
    """What a scan looks for, and where it puts it."""

    stop: int
    limit: int  # the worst key that is taken
    capacity: int
    keys: Span
    positions: Span
    cells: Span


@interface
def scan_row(routine: int, row: Span, scan: Scan, order: Order) -> None:
    """Add candidates until the pool is full or the row ends, and move the cells on."""


@traced
def _append(scan: Scan, count: int, i: int, keys: Vector, taken: Vector) -> Any:
    store_packed(view(scan.positions, "int64"), count, iota("int64", keys.lanes) + i, taken)
    return count + store_packed(view(scan.keys, "int64"), count, cast(keys, "int64"), taken)


@scan_row.routine()
def collect(coding: Coding, row: Span, scan: Scan, order: Order) -> None:
    """A vector that holds no candidate costs one comparison."""
    cells = view(scan.cells, "int64")
    i, count = cells[NEXT], cells[COUNT]
    while i + coding.lanes <= scan.stop:
        prefetch(row + (i * coding.size + _AHEAD))
        keys = keys_of(coding, load_bits(coding, row, i), order)
        i += coding.lanes
        if any_true(keys <= scan.limit):
            count = _append(scan, count, i - coding.lanes, keys, keys <= scan.limit)
            if count >= scan.capacity:
                break
    if i + coding.lanes > scan.stop:
        live = first(scan.stop - i, coding.lanes)
        keys = keys_of(coding, load_bits(coding, row, i, live), order)
        i, count = scan.stop, _append(scan, count, i, keys, live & (keys <= scan.limit))
    cells[NEXT], cells[COUNT] = i, count


class Search(NamedTuple):
    """All that a kernel is told."""

    walk: Walk
    selector: Selector
    collect: int  # the address of a `scan_row` routine
    largest: int  # of all keys
    capacity: int
    pieces: int  # that the threads share a row in


@inline
def _candidates(search: Search, pool: Pool, row: Span, start: int, stop: int, most: int) -> int:
    """Fill the pool with the best of some columns and others, k to `most` in all. Count them."""
    keys, positions = view(pool.keys, "uint8"), view(pool.positions, "uint8")
    limit, count = search.largest, 0
    while start < stop:
        pool.cells[NEXT], pool.cells[COUNT] = start, count
        scan = Scan(stop, limit, search.capacity, keys, positions, view(pool.cells, "uint8"))
        scan_row(search.collect, row, scan, search.selector.order)
        start, count = pool.cells[NEXT], pool.cells[COUNT]
        if start < stop or count > most:
            worst, count = keep_best(search.selector, pool, count), search.selector.k
            if worst == ~search.largest:  # nothing can beat it
                break
            limit = worst - 1
    return count


@inline
def _search_batches(task: int, room: Span, search: Search, axes: Span, x: Span, out: Span) -> None:
    pool, n, selector = pool_at(room, search.capacity), search.walk.n, search.selector
    most = BLOCK if selector.k < BLOCK else selector.k  # a network sorts as fast as it selects
    start, stop = batches_of(search.walk, task)
    for number in range(start, stop):
        rows, strided, target = locate(search.walk, number, axes, x, out)
        source = placed(search.walk.source, room, strided)
        copy_columns(search.walk.gather, rows, 0, n, strided, source)
        for row in range(rows):
            count = _candidates(search, pool, at(source, row, 0), 0, n, most)
            write_best(selector, pool, count, corner(target, row, 0))


@kernel
def search_batches(team: Team, search: Search, axes: Span, x: Span, out: Span) -> None:
    """Each thread takes whole rows."""
    parallel(team, search.walk.tasks, _search_batches, (search, axes, x, out))


@inline
def _search_piece(piece: int, room: Span, search: Search, strided: Matrix, winners: Pool) -> None:
    pool, k, n = pool_at(room, search.capacity), search.selector.k, search.walk.n
    start, stop = n * piece // search.pieces, n * (piece + 1) // search.pieces
    source = placed(search.walk.source, room, strided)
    copy_columns(search.walk.gather, 1, start, stop, strided, source)
    _candidates(search, pool, source.data, start, stop, k)
    copy_words(pool.keys, winners.keys + piece * k, k)
    copy_words(pool.positions, winners.positions + piece * k, k)


@kernel
def search_shared(team: Team, search: Search, axes: Span, x: Span, out: Span) -> None:
    """Each thread finds the best k of a piece of the row, and the caller the best of those."""
    count = search.pieces * search.selector.k
    winners = pool_at(shared_workspace(team), count)
    for number in range(search.walk.batches):
        _, source, target = locate(search.walk, number, axes, x, out)
        parallel(team, search.pieces, _search_piece, (search, source, winners))
        write_best(search.selector, winners, count, target)


def _schedule(p: Rows, capacity: int) -> Schedule:
    coding, word, k = Coding(p.element), Word("int64"), max(p.kept, 1)
    rows, space, method = p.batch_rows(not p.contiguous), Space(), quicksort(word, k, 64)
    space.take(pool_bytes(capacity))
    source = Buffer() if p.contiguous else space.buffer(rows, p.n, coding.size)
    most_pieces = min(max(p.n // max(_LEAST_PIECE, 16 * capacity), 1), _MAX_PIECES)
    room = Workspace(space.nbytes, pool_bytes(most_pieces * k) * (most_pieces > 1))

    def bind(threads: int) -> Launch:
        whole_rows_suffice = p.count >= 2 * threads or p.count == threads
        pieces = 1 if whole_rows_suffice else min(threads, most_pieces)
        order = coding.order(p.descending, p.nan_first)._replace(
            tag_bits=tags.tag_bits(min(max(capacity + SLACK, pieces * k), p.n)),
            sort_run=method.address(),
        )
        routines = split.address(word), tags.tag.address(None), tags.untag.address(None)
        search = Search(
            walk(p, 1 if pieces > 1 else rows, threads, source),
            Selector(k, order, *routines),
            collect.address(coding),
            coding.key.largest,
            capacity,
            pieces,
        )
        chosen = search_shared if pieces > 1 else search_batches
        return bind_rows(p, chosen, search, 2, threads, room)

    # Each filling of the pool reads on until capacity / k times as much of the row has been seen.
    fillings = 1 + (math.log(p.n / capacity) / math.log(capacity / k) if p.n > capacity else 0)
    pooling = fillings * (100 + capacity * (5 * partition_cycles(word) + 3))
    scanning = p.n * (8 / coding.lanes + (not p.contiguous))
    cost = p.count * (scanning + pooling + k * (method.cycles + 4))
    return Schedule(cost, bind, room, p.count * most_pieces, {"capacity": capacity})


def threshold(p: Rows, _: Settings) -> Schedule:
    """A larger pool is selected from less often, but its threshold lags and lets more in."""
    return _schedule(p, min(max(2 * p.kept, 48), p.n))


def select(p: Rows, _: Settings) -> Schedule:
    """For a k that is a large share of the row."""
    return _schedule(p, p.n)
