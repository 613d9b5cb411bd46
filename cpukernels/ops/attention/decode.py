"""`decode`: a few queries against a long cache, which is read once, in place, in its own type.

There are too few queries to fill a vector, so the vectors run along the keys' and values' rows. A
panel holds the query heads that share a key head: each vector that is loaded serves them all.

Memory sets the pace. The hardware's prefetcher runs ahead within each page that is being read, so
a block is cut into streams that take turns. That measured a third faster than prefetching one
stream from memory by instructions, of which a core can have only a dozen in flight.

    block   0 1 2 3 | 4 5 6 7 | 8 9 10 11         order of reading   0 4 8  1 5 9  2 6 10  3 7 11
"""

import math
from typing import Any

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import pinned
from cpukernels.jit.tracing import once_if
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.tasks import even_block
from cpukernels.loops.vectors import fold_vectors, prefetch_range
from cpukernels.ops.attention import softmax
from cpukernels.ops.attention.plan import Attention, Strategy, schedule
from cpukernels.ops.attention.softmax import ROW_MAX, ROW_SUM, Attend, Rows, SoftmaxStep
from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    Tile,
    load_row,
    rank1_update,
    row_starts,
    store_tile,
    zeros,
)
from cpukernels.simd import (
    CORE,
    TARGET,
    Span,
    Vector,
    advance,
    cast,
    cdiv,
    first,
    fma,
    inline,
    iota,
    load,
    minimum,
    native_lanes,
    prefetch,
    reduce_max,
    reduce_sum,
    reduce_sums,
    select,
    size_of,
    splat,
    stack,
    store,
    traced,
    view,
)

_KEY_PREFETCH = 256  # bytes from a load of a key to its prefetch, which only bridges L2 to L1
_DEPTH = 66  # additions in a running sum, at most: 128 equal terms can lose 16 eps
_KEY_BLOCK = 128
_MOST_QUERIES = 16


@Attend.routine()
def attend_decode(tile: Tile, step: SoftmaxStep) -> None:
    """Take one step of the softmax for `tile.mr` queries. The matrices' rows are contiguous."""
    run = (step.length - 1) // _streams(tile) + 1  # the keys in a stream
    for j in range(run):
        _score(tile, step, run, j)
    decay = stack(tile.element, tile.mr)
    for i in range(tile.mr):
        decay[i] = _online_softmax(tile, step, i)[0]
    whole = step.values.width - step.values.width % tile.nr
    for d in range(0, whole, tile.nr):
        _add_values(tile, step, run, d, decay)
    for d in range(whole, step.values.width, tile.lanes):
        _add_values(tile.n_edge, step, run, d, decay)


@traced
def _score(tile: Tile, step: SoftmaxStep, run: int, place: int) -> None:
    """Score one key of each stream. The block's last key stands in for those that are missing."""
    indices = [minimum(place + i * run, step.length - 1) for i in range(_streams(tile))]
    dots = zeros(tile._replace(vectors=len(indices)))
    dots = _add_dots(tile, dots, step.queries, step.keys, indices)
    rest, has_rest = corner(step.queries, 0, step.keys.width), cast(step.rotary.width, "int64") > 0
    dots = once_if(has_rest, lambda dots: _add_dots(tile, dots, rest, step.rotary, indices), dots)
    for i, line in enumerate(dots):
        sums = reduce_sums(line if len(line) != 3 else (*line, line[-1]))
        for lane, j in enumerate(indices):
            at(step.scores, i, 0, tile.element)[j] = sums[lane]


@traced
def _add_dots(
    tile: Tile, dots: Accumulators, queries: Matrix, keys: Rows, indices: Any
) -> Accumulators:
    """Add the products of each query with one key of each stream, lane by lane."""
    rows = row_starts(tile, queries, tile.mr)
    starts = [softmax.row_of(keys, j, tile.b_element) for j in indices]

    def add(d: int, live: Any, dots: Accumulators) -> Accumulators:
        # Dead lanes are 0 on both sides, so they cannot meet an infinity.
        ys = [cast(load(start, d, live, lanes=tile.lanes), tile.element) for start in starts]
        for start in starts:
            prefetch(advance(start + d, _KEY_PREFETCH))
        xs = [load(row, d, live) for row in rows]
        return tuple(
            tuple(fma(x, y, dot) for y, dot in zip(ys, line, strict=True))
            for x, line in zip(xs, dots, strict=True)
        )

    return fold_vectors(keys.width, tile.lanes, add, dots)


@inline
def _online_softmax(tile: Tile, step: SoftmaxStep, i: int) -> Vector:
    """Turn query `i`'s scores into weights, update its row max and sum, and return its decay."""
    scores = at(step.scores, i, 0, tile.element)
    statistics = at(step.state, i, step.values.width, tile.element)
    row_max = old_max = splat(statistics[ROW_MAX], tile.element)
    for j in range(0, step.length, tile.lanes):
        x = load(scores, j)
        if step.softcap:
            x = softmax.capped(x, step.softcap)
        if step.mask.partial:
            entries = load(at(step.mask.entries, i, j, tile.element))
            distances = iota(tile.element) + _distance(tile, step, i, j)
            x = softmax.masked(step.mask, x, distances, entries)
        x = select(first(step.length - j, tile.lanes), x, -math.inf)
        store(scores, j, x)
        row_max = softmax.higher(row_max, x)
    row_max, row_sum = softmax.raised(old_max, reduce_max(row_max)), splat(0, tile.element)
    for j in range(0, step.length, tile.lanes):
        weights = softmax.weight(load(scores, j), row_max)
        store(scores, j, weights)
        row_sum += weights
    decay = softmax.weight(old_max, row_max)
    statistics[ROW_MAX] = row_max[0]
    statistics[ROW_SUM] = fma(decay[0], statistics[ROW_SUM], reduce_sum(row_sum))
    return decay


@inline
def _add_values(tile: Tile, step: SoftmaxStep, run: int, d: int, decay: Span) -> None:
    """Add the block's values to columns `d` to `d + nr` of the totals, a running sum at a time."""
    depth, weights = _DEPTH // _streams(tile), row_starts(tile, step.scores, tile.mr)
    for start in range(0, run, depth):
        sums, stop = zeros(tile), minimum(start + depth, run)
        for place in range(start, stop):
            j = place
            while j < step.length:  # a `range` would divide by its step
                sums, j = _add_value(tile, sums, step, weights, j, d), j + run
        if step.mask.partial and _tainted(sums):  # a weight of 0 does not hide a NaN
            sums = zeros(tile)
            for place in range(start, stop):
                for j in range(place, step.length, run):
                    sums = _add_value_if_visible(tile, sums, step, weights, j, d)
        _update_totals(tile, sums, step, d, decay, start == 0)


@traced
def _add_value(
    tile: Tile, sums: Accumulators, step: SoftmaxStep, weights: Any, j: int, d: int
) -> Accumulators:
    if tile.mr > 1 or CORE.prefetches_for_one_query:  # it saves 6 to 16%
        # These columns' next turn but one in this stream. They may straddle one more line.
        upcoming = softmax.row_of(step.values, minimum(j + 2, step.length - 1), tile.b_element) + d
        prefetch_range(upcoming, tile.nr * tile.b_size + 1)
    value, columns = softmax.row_of(step.values, j, tile.b_element) + d, step.values.width - d
    return rank1_update(sums, weights, j * size_of(tile.element), load_row(tile, value, columns))


@traced
def _add_value_if_visible(
    tile: Tile, sums: Accumulators, step: SoftmaxStep, weights: Any, j: int, d: int
) -> Accumulators:
    kept = []
    for i, line in enumerate(_add_value(tile, sums, step, weights, j, d)):
        entry = at(step.mask.entries, i, j, tile.element)[0]
        seen = softmax.visible(step.mask, _distance(tile, step, i, j), entry)
        kept.append(tuple(select(seen, new, old) for new, old in zip(line, sums[i], strict=True)))
    return tuple(kept)


@traced
def _tainted(sums: Accumulators) -> Any:
    """Whether a value was not finite. That spoils its sums for every query, so one query tells."""
    return softmax.any_not_finite([reduce_sum(sum(sums[0][1:], sums[0][0]))])


@traced
def _update_totals(
    tile: Tile, sums: Accumulators, step: SoftmaxStep, d: int, decay: Span, decays: bool
) -> None:
    totals, columns, updated = corner(step.state, 0, d), step.values.width - d, []
    for i, line in enumerate(sums):
        old = load_row(tile, at(totals, i, 0, tile.element), columns)
        factor = select(decays, decay[i], 1)
        updated.append(tuple(fma(factor, x, y) for x, y in zip(old, line, strict=True)))
    store_tile(tile, tuple(updated), totals, tile.mr, columns)


def _most_vectors(rows: int) -> int:
    """Count the vectors that a row of sums can have, with registers left for the operands."""
    if 16 * rows <= TARGET.registers:
        return 8
    return 4 if 4 * rows + 5 <= TARGET.registers else 3


@traced
def _streams(tile: Tile) -> int:
    return min(_most_vectors(tile.mr), tile.lanes)


@traced
def _distance(tile: Tile, step: SoftmaxStep, i: int, j: int) -> Any:
    return j - view(step.mask.positions, tile.element)[i]


def few_queries(p: Attention) -> str | None:
    """`decode` is legal if there are few queries."""
    return None if p.queries <= _MOST_QUERIES else f"there are more than {_MOST_QUERIES} queries"


def decode(p: Attention, settings: Settings) -> Schedule:
    """Plan `decode`. One task takes all the queries of a key head, and a share of its keys."""
    most_rows = TARGET.registers // 4
    queries = pinned(even_block(p.queries, most_rows))
    heads = even_block(p.group, most_rows // queries)
    rows, lanes = heads * queries, native_lanes(p.element)
    whole = p.v.shape[-1] // lanes  # vectors in a value; what the tile leaves over is slower
    fitting = (n for n in (8, 4, 3) if n <= _most_vectors(rows) and whole % n <= whole // 8)
    cache_element = p.k.element if p.k.element == p.v.element else p.element
    tiles = (Tile(p.element, cache_element, rows, next(fitting, 2)),) * 2
    query_block = settings.layout.get("attention", "query_block", 64)
    key_block = settings.layout.get("attention", "key_block", _KEY_BLOCK)
    s = Strategy(p, attend_decode, tiles, heads, queries, query_block, key_block, split_keys=256)
    cycles = cdiv(p.widths, lanes) * (0.7 + 0.6 * rows) + 5 * rows
    return schedule(s, cycles * (1.3 if p.queries * p.group > 8 else 1), settings)  # it rereads
