"""`flash`: both products on the matmul's register tile, with one query in each vector lane.

Everything is computed transposed. The tile broadcasts elements of the keys and values from where
they lie, so they need no packing, and it loads vectors of queries and weights:

    scores.T (keys, nr)  =  keys     (keys, D)   @  queries.T (D, nr)
    totals.T (Dv, nr)   +=  values.T (Dv, keys)  @  weights.T (keys, nr)

The softmax then runs down the rows of `scores.T`, and never across a vector. So a query's bits
depend on where the blocks of keys begin, but not on the tile, the vector width or other queries.
"""

import math
from typing import Any

from cpukernels.loops.matrix import Matrix, at, corner, flipped
from cpukernels.ops.attention.step import (
    MASS,
    PEAK,
    Rows,
    Step,
    any_not_finite,
    attend,
    capped,
    higher,
    masked,
    raised,
    row_of,
    visible,
    weight,
)
from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    Tile,
    load_row,
    rank1_update,
    store_tile,
    zeros,
)
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    Vector,
    address_of,
    advance,
    cast,
    fma,
    inline,
    load,
    maximum,
    minimum,
    prefetch,
    select,
    splat,
    stack,
    store,
    traced,
    view,
)

_UNROLL = 4  # also makes the loops short enough for their ends to be predicted
_DEPTH = 48  # additions in a running sum: 96 equal terms can lose 12 eps


class PanelTile(Tile):
    """The tile, whose `nr` columns are a panel's queries."""

    @property
    def edge(self) -> Tile:
        """For the totals' last columns. The usual head sizes are multiples of 4, but not of 6."""
        return self._replace(mr=min(self.mr, 4), clamped=True)

    @property
    def period(self) -> int:
        return math.lcm(self.mr, self.edge.mr)


@traced
def _with_fixed_strides(tile: Tile, step: Step) -> Step:
    """Constant strides spare the inner loops their additions."""
    given, strides = (step.queries, step.state, step.scores), (tile.b_size, tile.nr * tile.b_size)
    queries, state, scores = (Matrix(matrix.data, *strides) for matrix in given)
    return step._replace(queries=queries, state=state, scores=scores)


@traced
def _column(tile: Tile, matrix: Matrix, j: int) -> Vector:
    """Column `j` for the whole panel, as one long vector that LLVM splits into registers."""
    return load(at(matrix, 0, j, tile.element), lanes=tile.nr)


@traced
def _set_column(tile: Tile, matrix: Matrix, j: int, x: Vector) -> None:
    store(at(matrix, 0, j, tile.element), 0, x)


@traced
def _key_starts(tile: Tile, keys: Rows, j: int, count: int) -> tuple[Span, ...]:
    return tuple(row_of(keys, minimum(j + i, count - 1), tile.element) for i in range(tile.mr))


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
    """The next tile's keys into L1 and this one's values into L2, if the rows follow each other."""
    next_keys = starts[-1] + width
    adjacent = address_of(starts[0] + tile.mr * width) == address_of(next_keys)
    ahead = d * (cast(adjacent, "int64") * tile.mr)
    for offset in range(0, _UNROLL * tile.mr * tile.b_size, CACHE_LINE):
        prefetch(advance(next_keys + ahead, offset))
        prefetch(advance(values + ahead, offset), 2)


@inline
def _add_scores(
    tile: Tile, sums: Accumulators, queries: Matrix, keys: Rows, step: Step, j: int
) -> Accumulators:
    starts, whole = _key_starts(tile, keys, j, step.length), keys.width & -_UNROLL
    values = row_of(step.values, j, tile.element)
    for d in range(0, whole, _UNROLL):
        _prefetch(tile, starts, keys.width, values, d)
        sums = _add_features(tile, sums, queries, starts, d, _UNROLL)
    for d in range(whole, keys.width):
        sums = _add_features(tile, sums, queries, starts, d, 1)
    return sums


@inline
def _score(tile: Tile, step: Step) -> None:
    for j in range(0, step.length, tile.mr):
        sums = _add_scores(tile, zeros(tile), step.queries, step.keys, step, j)
        if step.rotary.width:
            rest = corner(step.queries, 0, step.keys.width)
            sums = _add_scores(tile, sums, rest, step.rotary, step, j)
        store_tile(tile, sums, corner(flipped(step.scores), j, 0), tile.mr, tile.nr)


@traced
def _view_of_key(tile: Tile, step: Step, j: int, query: int) -> tuple[Vector, Vector]:
    """For a vector of queries: key `j`'s distance from each, and their entries of the mask."""
    positions = load(view(step.sight.positions, tile.element), query)
    entries = at(step.sight.mask, query, j, tile.element)
    shared = splat(step.sight.mask.row_stride == 0, "bool", tile.lanes)
    return j - positions, select(shared, splat(entries[0], tile.element), load(entries))


@inline
def _adjust(tile: Tile, step: Step) -> None:
    for query in range(0, tile.nr, tile.lanes):
        for j in range(step.length):
            scores = at(step.scores, query, j, tile.element)
            x = capped(load(scores), step.softcap) if step.softcap else load(scores)
            distance, entry = _view_of_key(tile, step, j, query)
            store(scores, 0, masked(step.sight, x, distance, entry))


@traced
def _part(step: Step, first: int) -> tuple[int, int]:
    """The keys of one running sum. They are counted from the block's start, whatever is skipped."""
    return maximum(first, 0), maximum(minimum(first + _DEPTH, step.length), 0)


@inline
def _weigh(tile: Tile, step: Step) -> Vector:
    """Turn the scores into weights, update the peak and the mass, and return the decay."""
    statistics = corner(step.state, 0, step.values.width)
    peak = old_peak = _column(tile, statistics, PEAK)
    for j in range(step.length):
        peak = higher(peak, _column(tile, step.scores, j))
    peak = raised(old_peak, peak)
    mass = splat(0, tile.element, tile.nr)
    for first in range(-step.skipped, step.length, _DEPTH):
        part, (start, end) = splat(0, tile.element, tile.nr), _part(step, first)
        for j in range(start, end):
            weights = weight(_column(tile, step.scores, j), peak)
            _set_column(tile, step.scores, j, weights)
            part += weights
        mass += part
    decay = weight(old_peak, peak)
    _set_column(tile, statistics, PEAK, peak)
    _set_column(tile, statistics, MASS, fma(decay, _column(tile, statistics, MASS), mass))
    return decay


@traced
def _add_value(tile: Tile, sums: Accumulators, step: Step, j: int, d: int) -> Accumulators:
    value, last = row_of(step.values, j, tile.element) + d, step.values.width - 1 - d
    starts = tuple(value + (minimum(i, last) if tile.clamped else i) for i in range(tile.mr))
    weights = load_row(tile, at(step.scores, 0, j, tile.element), tile.nr)
    return rank1_update(sums, starts, 0, weights)


@traced
def _add_several_values(tile: Tile, sums: Accumulators, step: Step, j: int, d: int) -> Accumulators:
    for i in range(_UNROLL):
        sums = _add_value(tile, sums, step, j + i, d)
    return sums


@traced
def _add_value_if_visible(
    tile: Tile, sums: Accumulators, step: Step, j: int, d: int
) -> Accumulators:
    views = (_view_of_key(tile, step, j, i) for i in range(0, tile.nr, tile.lanes))
    seen = [visible(step.sight, *each) for each in views]
    added = _add_value(tile, sums, step, j, d)
    return tuple(tuple(map(select, seen, new, old)) for new, old in zip(added, sums, strict=True))


@traced
def _tainted(sums: Accumulators) -> Any:
    """A value that is not finite spoils its row of sums for every query, so one query tells."""
    return any_not_finite([line[0] for line in sums])[0]


@traced
def _update_totals(tile: Tile, sums: Accumulators, step: Step, d: int, decay: Span) -> None:
    factors, last, updated = load_row(tile, decay, tile.nr), step.values.width - 1, []
    for i, line in enumerate(sums):
        old = at(step.state, 0, minimum(d + i, last) if tile.clamped else d + i, tile.element)
        updated.append(tuple(map(fma, factors, load_row(tile, old, tile.nr), line)))
    store_tile(tile, tuple(updated), corner(flipped(step.state), d, 0), last + 1 - d, tile.nr)


@inline
def _add_values(tile: Tile, step: Step, start: int, end: int, d: int, decay: Span) -> None:
    """Add some keys' values to columns `d` to `d + mr` of the totals."""
    sums, whole = zeros(tile), start + ((end - start) & -_UNROLL)
    for j in range(start, whole, _UNROLL):
        sums = _add_several_values(tile, sums, step, j, d)
    for j in range(whole, end):
        sums = _add_value(tile, sums, step, j, d)
    if step.sight.partial and _tainted(sums):  # a weight of 0 does not hide a NaN
        sums = zeros(tile)
        for j in range(start, end):
            sums = _add_value_if_visible(tile, sums, step, j, d)
    _update_totals(tile, sums, step, d, decay)


@attend.routine()
def attend_flash(tile: PanelTile, given: Step) -> None:
    """A step for `tile.nr` queries. The matrices' columns are contiguous."""
    step = _with_fixed_strides(tile, given)
    _score(tile, step)
    if step.softcap or step.sight.partial:
        _adjust(tile, step)
    decay = stack(tile.element, tile.nr)
    store(decay, 0, _weigh(tile, step))
    whole = step.values.width - step.values.width % tile.period
    for first in range(-step.skipped, step.length, _DEPTH):
        start, end = _part(step, first)
        for d in range(0, whole, tile.mr):
            _add_values(tile, step, start, end, d, decay)
        for d in range(whole, step.values.width, tile.edge.mr):
            _add_values(tile.edge, step, start, end, d, decay)
        store(decay, 0, splat(1, tile.element, tile.nr))
