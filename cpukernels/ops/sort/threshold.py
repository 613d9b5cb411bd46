"""`threshold` and `select`: the positions of the best k, from one pass over a row.

Elements that beat a threshold join a pool. When it is full, selection leaves the best k, whose
worst is the new threshold. In a random row few vectors ever pass it. `select` is the limiting case
of a pool that holds the whole row.

The values of `topk` are gathered afterwards, whichever algorithm found the positions.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import threads_for
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Fn
from cpukernels.loops.axes import count_places, line_of, locate, matrices
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.staging import Arena, Staged, stage_in
from cpukernels.loops.vectors import AHEAD
from cpukernels.ops.index.driver import schedule
from cpukernels.ops.index.gather import scalar
from cpukernels.ops.index.plan import gather_at
from cpukernels.ops.sort.bitonic import longest_row
from cpukernels.ops.sort.driver import bind_rows, parallel_batches
from cpukernels.ops.sort.keys import (
    EVERY_RANK,
    HIGH,
    LOW,
    Batch,
    Encoding,
    Order,
    Pass,
    Word,
    as_row,
    copy_words,
    keys_of,
    load_bits,
    tag,
    tag_bits,
    untag,
)
from cpukernels.ops.sort.plan import Rows, batch_rows, rough_log2, staged_source
from cpukernels.ops.sort.quicksort import partition_cycles, quicksort
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments, sequence
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    Span,
    Vector,
    cast,
    first,
    inline,
    iota,
    lanes,
    load,
    maximum,
    minimum,
    prefetch,
    traced,
    view,
)
from cpukernels.simd.compress import any_true, count_true, lowest_bit, mask_bits, store_packed

_NEXT, _COUNT = range(2)  # a scan's state, in cells
_LEAF = longest_row(Word("int64"))
_SLACK = 32  # entries past the last candidate that whole vectors may read or write
_LEAST_PIECE = 1 << 15  # elements that repay another thread
_MAX_PIECES = 64


class Candidates(NamedTuple):
    """A pool of keys in the order of their positions, and room to work. All spans hold int64."""

    keys: Span
    positions: Span
    words: Span
    scratch: Span
    cells: Span  # a few, for routines to answer in


class ScanRow(Fn):
    """Adds keys up to `limit` to a pool until it is full or the row ends, and updates `cells`."""

    def __call__(
        self, row: Span, stop: int, limit: int, order: Order, pool: Span, capacity: int
    ) -> None: ...


class SearchParameters(NamedTuple):
    """How many to keep, how the work is cut, and the routines that it takes."""

    k: int
    capacity: int  # of a pool, which lies at the start of a thread's workspace
    batch_rows: int
    pieces: int  # that the threads share a row in
    source: Staged
    order: Order
    largest: int  # of all keys
    scan: ScanRow
    tag: Pass
    untag: Pass


@kernel
def search_batches(team: Team, p: SearchParameters, axes: Span, x: Span, out: Span) -> None:
    """Find the best k of every row. Each thread takes whole rows."""
    parallel_batches(team, p, axes, (x, out), _search_batch)


@inline
def _search_batch(p: SearchParameters, rows: int, n: int, operands: Any, workspace: Span) -> None:
    x, out = operands
    pool, source = _pool_at(workspace, p.capacity), stage_in(p.source, rows, n, x, workspace)
    most = maximum(p.k, _LEAF)  # a network sorts as fast as it selects
    for row in range(rows):
        count = _fill_pool(p, pool, at(source, row, 0), 0, n, most)
        _write_best(p, pool, count, corner(out, row, 0))


@kernel
def search_long_rows(team: Team, p: SearchParameters, axes: Span, x: Span, out: Span) -> None:
    """Find the best k of long rows: each thread's of a piece, and then the best of those."""
    winners = _pool_at(shared_workspace(team), p.pieces * p.k)
    for number in range(count_places(axes, 1)):
        source, target = locate(axes, 1, number, matrices(axes, (x, out)))
        parallel(team, p.pieces, _search_piece, (p, line_of(axes, 0)[0], source, winners))
        _write_best(p, winners, p.pieces * p.k, target)


@inline
def _search_piece(
    piece: int, workspace: Span, p: SearchParameters, n: int, x: Matrix, winners: Candidates
) -> None:
    start, stop = n * piece // p.pieces, n * (piece + 1) // p.pieces
    source = stage_in(p.source, 1, stop - start, corner(x, 0, start), workspace)
    pool = _pool_at(workspace, p.capacity)
    _fill_pool(p, pool, at(source, 0, -start), start, stop, p.k)
    copy_words(pool.keys, winners.keys + piece * p.k, p.k)
    copy_words(pool.positions, winners.positions + piece * p.k, p.k)


@inline
def _fill_pool(
    p: SearchParameters, pool: Candidates, row: Span, start: int, stop: int, most: int
) -> int:
    """Leave k to `most` candidates, among them the best k of some columns. Return their number."""
    limit, count = p.largest, 0
    while start < stop:
        pool.cells[_NEXT], pool.cells[_COUNT] = start, count
        p.scan(row, stop, limit, p.order, view(pool.keys, "uint8"), p.capacity)
        start, count = pool.cells[_NEXT], pool.cells[_COUNT]
        if start < stop or count > most:
            worst, count = _keep_best(p, pool, count), p.k
            if worst == ~p.largest:  # nothing can beat it
                break
            limit = worst - 1
    return count


@ScanRow.routine()
def collect(
    encoding: Encoding, row: Span, stop: int, limit: int, order: Order, data: Span, capacity: int
) -> None:
    """Scan a vector at a time. One that holds no candidate costs a single comparison."""
    pool = _pool_at(data, capacity)
    i, count = pool.cells[_NEXT], pool.cells[_COUNT]
    while i + encoding.lanes <= stop:
        # A mispredicted branch cancels the loads that had run ahead, but no prefetch.
        prefetch(row + (i * encoding.size + AHEAD))
        keys = keys_of(encoding, load_bits(encoding, row, i), order)
        i += encoding.lanes
        if any_true(keys <= limit):
            count = _append(pool, count, i - encoding.lanes, keys, keys <= limit)
            if count >= capacity:
                break
    if i + encoding.lanes > stop:
        live = first(stop - i, encoding.lanes)
        keys = keys_of(encoding, load_bits(encoding, row, i, live), order)
        i, count = stop, _append(pool, count, i, keys, live & (keys <= limit))
    pool.cells[_NEXT], pool.cells[_COUNT] = i, count


@traced
def _append(pool: Candidates, count: int, i: int, keys: Vector, taken: Vector) -> Any:
    store_packed(pool.positions, count, iota("int64", keys.lanes) + i, taken)
    return count + store_packed(pool.keys, count, cast(keys, "int64"), taken)


@inline
def _keep_best(p: SearchParameters, pool: Candidates, count: int) -> int:
    """Leave k candidates in the pool, and return the worst one's key. The earlier wins a tie."""
    copy_words(pool.keys, pool.words, count)
    p.order.sort_run(1, count, as_row(pool.words), 0, p.k - 1, view(pool.scratch, "uint8"))
    worst, ties, kept = pool.words[p.k - 1], 0, 0
    for i in range(p.k):
        ties += pool.words[i] == worst
    last = position_of(pool.keys, worst, ties)
    for i in range(0, count, lanes("int64")):
        keys, place = load(pool.keys, i), iota("int64") + i
        keep = ((keys < worst) & (place < count)) | ((keys == worst) & (place <= last))
        store_packed(pool.positions, kept, load(pool.positions, i), keep)
        kept += store_packed(pool.keys, kept, keys, keep)
    return worst


@inline
def _write_best(p: SearchParameters, pool: Candidates, count: int, out: Matrix) -> None:
    """Write the positions of the best k, the best first: an argsort of the keys."""
    low = high = pool.keys[0]
    for i in range(count):
        low, high = minimum(low, pool.keys[i]), maximum(high, pool.keys[i])
    pool.cells[LOW], pool.cells[HIGH] = low, high
    order, keys, words = p.order, as_row(pool.keys), as_row(pool.words)
    scratch, stats = view(pool.scratch, "uint8"), view(pool.cells, "uint8")
    batch = Batch(1, 0, count, keys, keys, words, words, scratch, stats)
    p.tag(batch, order)
    order.sort_run(1, count, words, order.tag_bits, EVERY_RANK, scratch)
    p.untag(batch, order)
    for i in range(p.k):
        at(out, 0, i, "int64")[0] = pool.positions[pool.words[i]]


@inline
def position_of(values: Span, value: Any, occurrence: int) -> int:
    """Find the first, second, ... `value`. It must be there, and a vector must follow it."""
    i, equal = 0, load(values) == value
    while count_true(equal) < occurrence:
        i, occurrence = i + lanes(values), occurrence - count_true(equal)
        equal = load(values, i) == value
    bits = mask_bits(equal)
    for _ in range(occurrence - 1):
        bits &= bits - 1
    return i + lowest_bit(bits)


@traced
def _pool_at(workspace: Span, capacity: int) -> Candidates:
    return Candidates(*(view(workspace, "int64") + i * (capacity + _SLACK) for i in range(5)))


def _pool_bytes(capacity: int) -> int:
    return 8 * (4 * (capacity + _SLACK) + _SLACK)


def with_values(p: Rows, positions: Schedule) -> Schedule:
    """Turn a schedule that finds the positions into one that gives the values too."""

    def bind(threads: int) -> Launch:
        x, values, indices = arguments(3)
        picking = schedule(scalar, gather_at("topk", p, p.axis, p.results[1].strides, p.results[0]))
        copy = picking.launch(threads_for(picking.cost, threads))
        return sequence(positions.launch(threads).on(x, indices), copy.on(x, indices, values))

    return replace(positions, bind=bind)


def _schedule(p: Rows, capacity: int) -> Schedule:
    encoding, word, k = Encoding(p.encoding.element), Word("int64"), max(p.kept, 1)
    strided, arena = not p.source.has_contiguous_rows, Arena()
    rows, method = batch_rows(p, strided), quicksort(Encoding(word.element), k)
    arena.take(_pool_bytes(capacity))
    source = staged_source(p, rows, arena)
    most_pieces = min(max(p.n // max(_LEAST_PIECE, 16 * capacity), 1), _MAX_PIECES)
    workspace = Workspace(arena.nbytes, _pool_bytes(most_pieces * k) * (most_pieces > 1))

    def bind(threads: int) -> Launch:
        whole_rows_suffice = p.count >= 2 * threads or p.count == threads
        pieces = 1 if whole_rows_suffice else min(threads, most_pieces)
        order = encoding.order(p.descending, p.nan_first)._replace(
            tag_bits=tag_bits(min(max(capacity + _SLACK, pieces * k), p.n)), sort_run=method.sort
        )
        routines = collect.of(encoding), tag.of(), untag.of()
        parameters = SearchParameters(
            k, capacity, rows, pieces, source, order, encoding.key.largest, *routines
        )
        loops = search_long_rows if pieces > 1 else search_batches
        return bind_rows(loops, p, parameters, workspace, threads)

    # Each filling of the pool reads on until capacity / k times as much of the row has been seen.
    fillings = 1.0
    if p.n > capacity:
        fillings += (rough_log2(p.n) - rough_log2(capacity)) / math.log2(capacity / k)
    pooling = fillings * (100 + capacity * (5 * partition_cycles(word) + 3))
    scanning = p.n * (8 / encoding.lanes + strided)
    cost = p.count * (scanning + pooling + k * (method.cycles + 4))
    return Schedule(cost, bind, workspace, p.count * most_pieces, {"capacity": capacity})


def threshold(p: Rows, _: Settings) -> Schedule:
    """Use a pool of 2 k. A larger one is selected from less often, but lets more in."""
    return _schedule(p, min(max(2 * p.kept, 48), p.n))


def select(p: Rows, _: Settings) -> Schedule:
    """Use a pool of the whole row, for a k that is a large share of it."""
    return _schedule(p, p.n)
