"""`flash`: both products on the matmul's register tile, with one query in each vector lane.

Everything is computed transposed. The tile broadcasts elements of the keys and values from where
they lie, so they need no packing, and it loads vectors of queries and weights:

    scores.T (keys, nr)  =  keys     (keys, D)   @  queries.T (D, nr)
    totals.T (Dv, nr)   +=  values.T (Dv, keys)  @  weights.T (keys, nr)

The softmax then runs down the rows of `scores.T`, and never across a vector. So a query's bits
depend on where the blocks of keys begin, but not on the tile, the vector width or other queries.
"""

from typing import Any

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import FMAS
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import pinned
from cpukernels.loops.matrix import Matrix, at, corner, flipped
from cpukernels.loops.vectors import prefetch_range
from cpukernels.ops.attention import softmax
from cpukernels.ops.attention.plan import Attention, Strategy, schedule
from cpukernels.ops.attention.softmax import ROW_MAX, ROW_SUM, Attend, Rows, SoftmaxStep
from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    Tile,
    load_row,
    rank1_update,
    store_tile,
    zeros,
)
from cpukernels.runtime.machine import machine
from cpukernels.simd import (
    Span,
    Vector,
    address_of,
    cast,
    cdiv,
    fma,
    inline,
    load,
    maximum,
    minimum,
    native_lanes,
    select,
    size_of,
    splat,
    stack,
    store,
    traced,
    view,
)

_UNROLL = 4  # steps for each prefetch; also makes loops short enough to have their ends predicted
_DEPTH = 48  # additions in a running sum: 96 equal terms can lose 12 eps
# A panel's scores take half of L1 on AVX-512. mode="reproducible" promises this very number.
_KEY_BLOCK = 96
_SOFTMAX_COST = 18  # vector instructions for each vector of scores


@Attend.routine()
def attend_flash(tile: Tile, given: SoftmaxStep) -> None:
    """Take one step of the softmax for `tile.nr` queries. The matrices' columns are contiguous."""
    step = _with_fixed_strides(tile, given)
    _score(tile, step)
    if step.softcap or step.mask.partial:
        _cap_and_mask(tile, step)
    decay = stack(tile.element, tile.nr)
    store(decay, 0, _online_softmax(tile, step))
    whole = step.values.width - step.values.width % _period(tile)
    for first in range(-step.skipped, step.length, _DEPTH):
        start, end = _part(step, first)
        for d in range(0, whole, tile.mr):
            _add_values(tile, step, start, end, d, decay)
        for d in range(whole, step.values.width, tile.m_edge.mr):
            _add_values(tile.m_edge, step, start, end, d, decay)
        store(decay, 0, splat(1, tile.element, tile.nr))  # the totals decay only once


@inline
def _score(tile: Tile, step: SoftmaxStep) -> None:
    for j in range(0, step.length, tile.mr):
        sums = _add_scores(tile, zeros(tile), step.queries, step.keys, step, j)
        if step.rotary.width:
            rest = corner(step.queries, 0, step.keys.width)
            sums = _add_scores(tile, sums, rest, step.rotary, step, j)
        store_tile(tile, sums, corner(flipped(step.scores), j, 0), tile.mr, tile.nr)


@inline
def _add_scores(
    tile: Tile, sums: Accumulators, queries: Matrix, keys: Rows, step: SoftmaxStep, j: int
) -> Accumulators:
    starts, whole = _key_starts(tile, keys, j, step.length), keys.width & -_UNROLL
    values = softmax.row_of(step.values, j, tile.element)
    for d in range(0, whole, _UNROLL):
        _prefetch(tile, starts, keys.width, values, d)
        sums = _add_features(tile, sums, queries, starts, d, _UNROLL)
    for d in range(whole, keys.width):
        sums = _add_features(tile, sums, queries, starts, d, 1)
    return sums


@traced
def _add_features(
    tile: Tile, sums: Accumulators, queries: Matrix, starts: Any, first: int, n: int
) -> Accumulators:
    for d in (first + i for i in range(n)):
        row = load_row(tile, at(queries, 0, d, tile.element), tile.nr)
        sums = rank1_update(sums, starts, d * tile.b_size, row)
    return sums


@traced
def _prefetch(tile: Tile, starts: Any, width: int, values: Span, d: int) -> None:
    """Fetch the next tile's keys into L1 and this one's values into L2, if rows are adjacent.

    That saves 10% of a short prefill, and 35% where few queries meet a cache in memory.
    """
    next_keys = starts[-1] + width
    adjacent = address_of(starts[0] + tile.mr * width) == address_of(next_keys)
    ahead = d * (cast(adjacent, "int64") * tile.mr)
    prefetch_range(next_keys + ahead, _UNROLL * tile.mr * tile.b_size)
    prefetch_range(values + ahead, _UNROLL * tile.mr * tile.b_size, level=2)


@inline
def _cap_and_mask(tile: Tile, step: SoftmaxStep) -> None:
    for query in range(0, tile.nr, tile.lanes):
        for j in range(step.length):
            scores = at(step.scores, query, j, tile.element)
            x = softmax.capped(load(scores), step.softcap) if step.softcap else load(scores)
            distance, entry = _view_of_key(tile, step, j, query)
            store(scores, 0, softmax.masked(step.mask, x, distance, entry))


@inline
def _online_softmax(tile: Tile, step: SoftmaxStep) -> Vector:
    """Turn the scores into weights, update the row max and sum, and return the decay."""
    statistics = corner(step.state, 0, step.values.width)
    row_max = old_max = _column(tile, statistics, ROW_MAX)
    for j in range(step.length):
        row_max = softmax.higher(row_max, _column(tile, step.scores, j))
    row_max = softmax.raised(old_max, row_max)
    row_sum = splat(0, tile.element, tile.nr)
    for first in range(-step.skipped, step.length, _DEPTH):
        part, (start, end) = splat(0, tile.element, tile.nr), _part(step, first)
        for j in range(start, end):
            weights = softmax.weight(_column(tile, step.scores, j), row_max)
            _set_column(tile, step.scores, j, weights)
            part += weights
        row_sum += part
    decay = softmax.weight(old_max, row_max)
    _set_column(tile, statistics, ROW_MAX, row_max)
    _set_column(tile, statistics, ROW_SUM, fma(decay, _column(tile, statistics, ROW_SUM), row_sum))
    return decay


@inline
def _add_values(tile: Tile, step: SoftmaxStep, start: int, end: int, d: int, decay: Span) -> None:
    """Add some keys' values to columns `d` to `d + mr` of the totals."""
    sums, whole = zeros(tile), start + ((end - start) & -_UNROLL)
    for j in range(start, whole, _UNROLL):
        sums = _add_keys(tile, sums, step, j, _UNROLL, d)
    for j in range(whole, end):
        sums = _add_keys(tile, sums, step, j, 1, d)
    if step.mask.partial and _tainted(sums):  # a weight of 0 does not hide a NaN
        sums = zeros(tile)
        for j in range(start, end):
            sums = _add_key_if_visible(tile, sums, step, j, d)
    _update_totals(tile, sums, step, d, decay)


@traced
def _add_keys(
    tile: Tile, sums: Accumulators, step: SoftmaxStep, first: int, n: int, d: int
) -> Accumulators:
    """Add the weighted values of `n` keys, with one rank-1 update for each."""
    for j in (first + i for i in range(n)):
        value, last = softmax.row_of(step.values, j, tile.element) + d, step.values.width - 1 - d
        starts = tuple(value + (minimum(i, last) if tile.clamped else i) for i in range(tile.mr))
        weights = load_row(tile, at(step.scores, 0, j, tile.element), tile.nr)
        sums = rank1_update(sums, starts, 0, weights)
    return sums


@traced
def _add_key_if_visible(
    tile: Tile, sums: Accumulators, step: SoftmaxStep, j: int, d: int
) -> Accumulators:
    views = (_view_of_key(tile, step, j, i) for i in range(0, tile.nr, tile.lanes))
    seen = [softmax.visible(step.mask, *each) for each in views]
    added = _add_keys(tile, sums, step, j, 1, d)
    return tuple(tuple(map(select, seen, new, old)) for new, old in zip(added, sums, strict=True))


@traced
def _tainted(sums: Accumulators) -> Any:
    """Whether a value was not finite. That spoils its sums for every query, so one query tells."""
    return softmax.any_not_finite([line[0] for line in sums])[0]


@traced
def _update_totals(tile: Tile, sums: Accumulators, step: SoftmaxStep, d: int, decay: Span) -> None:
    factors, last, updated = load_row(tile, decay, tile.nr), step.values.width - 1, []
    for i, line in enumerate(sums):
        old = at(step.state, 0, minimum(d + i, last) if tile.clamped else d + i, tile.element)
        updated.append(tuple(map(fma, factors, load_row(tile, old, tile.nr), line)))
    store_tile(tile, tuple(updated), corner(flipped(step.state), d, 0), last + 1 - d, tile.nr)


@traced
def _with_fixed_strides(tile: Tile, step: SoftmaxStep) -> SoftmaxStep:
    """Make the inner loops' strides constants. That saves 1% on AVX-512, and 8% on AVX2."""
    strides = tile.b_size, tile.nr * tile.b_size
    queries, scores = (Matrix(matrix.data, *strides) for matrix in (step.queries, step.scores))
    return step._replace(queries=queries, scores=scores)


@traced
def _period(tile: Tile) -> int:
    """Leave the edge whole tiles, if one more will do: on AVX2, 24 + 8 is 5% faster than 30 + 2."""
    return tile.mr * (2 if tile.mr % tile.m_edge.mr and not 2 * tile.mr % tile.m_edge.mr else 1)


@traced
def _column(tile: Tile, matrix: Matrix, j: int) -> Vector:
    """Load column `j` for the whole panel, as one long vector that LLVM splits into registers."""
    return load(at(matrix, 0, j, tile.element), lanes=tile.nr)


@traced
def _set_column(tile: Tile, matrix: Matrix, j: int, x: Vector) -> None:
    store(at(matrix, 0, j, tile.element), 0, x)


@traced
def _key_starts(tile: Tile, keys: Rows, j: int, count: int) -> tuple[Span, ...]:
    indices = (minimum(j + i, count - 1) for i in range(tile.mr))
    return tuple(softmax.row_of(keys, each, tile.element) for each in indices)


@traced
def _view_of_key(tile: Tile, step: SoftmaxStep, j: int, query: int) -> tuple[Vector, Vector]:
    """Find key `j`'s distance from each of a vector of queries, and their entries of the mask."""
    positions = load(view(step.mask.positions, tile.element), query)
    entries = at(step.mask.entries, query, j, tile.element)
    shared = splat(step.mask.entries.row_stride == 0, "bool", tile.lanes)
    return j - positions, select(shared, splat(entries[0], tile.element), load(entries))


@traced
def _part(step: SoftmaxStep, first: int) -> tuple[int, int]:
    """Bound one running sum's keys, which count from the block's start whatever is skipped."""
    return maximum(first, 0), maximum(minimum(first + _DEPTH, step.length), 0)


def flash(p: Attention, settings: Settings, *, one_tile: bool = False) -> Schedule:
    """Plan `flash`. A task's queries and totals take half of L2, and share each block of keys.

    With `one_tile`, a short last panel is padded, so that no narrower routine is compiled for it.
    Otherwise that routine saves up to 30%, as at 80 queries.
    """
    widest = _panel_tile(p, settings, p.queries * p.group).nr
    queries = max(min(p.queries, widest), 1)
    heads = max(min(widest // queries, p.group), 1)
    tile = _panel_tile(p, settings, heads * queries)
    rest = (p.queries - 1) % queries + 1  # in the last panel
    tiles = tile, tile if one_tile or p.queries <= widest else _panel_tile(p, settings, rest)
    fitting = min(machine().l2 // 2 // (max(p.widths, 1) * size_of(p.element)), 1024)
    query_block = settings.layout.get("attention", "query_block", fitting)
    s = Strategy(p, attend_flash, tiles, heads, queries, query_block, _KEY_BLOCK, transposed=True)
    if not settings.reproducible:
        key_block = settings.layout.get("attention", "key_block", _KEY_BLOCK)
        s = s._replace(key_block=key_block, split_keys=512)
    # With one vector of queries every FMA needs a load, and the loads set the pace.
    return schedule(s, max(1.2 * tile.vectors, 2.2) * (p.widths + _SOFTMAX_COST) / FMAS, settings)


def _panel_tile(p: Attention, settings: Settings, rows: int) -> Tile:
    """Take the layout's tile, or a narrower and taller one if that holds all the rows."""
    layout, vectors = settings.layout, max(cdiv(rows, native_lanes(p.element)), 1)
    widest = layout.get("matmul", "nr_vectors")
    mr = layout.get("matmul", "narrow_mr" if vectors < widest else "mr")
    return Tile(p.element, p.element, mr, pinned(min(widest, vectors)))
