"""`pieces` and `naive`: a concatenation as one strided copy for each array."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.move.copy import Copy, copy_of, innermost, ordered_axes
from cpukernels.ops.move.join import Join, Piece
from cpukernels.ops.move.walk import move_block, side, walk
from cpukernels.runtime.arrays import Array, c_strides, element_of
from cpukernels.runtime.launch import Launch
from cpukernels.simd import Span, load, size_of, store

_CYCLES_PER_LAUNCH = 2000
_GAPS = 1.25  # what it costs that each piece passes over the result, leaving gaps
_LANES = 8
_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 4096


class Promotion(NamedTuple):
    """The element types of a piece and of the result, fixed at compile time."""

    source: str
    target: str

    @property
    def source_size(self) -> int:
        return size_of(self.source)

    @property
    def target_size(self) -> int:
        return size_of(self.target)


@move_block.routine()
def promote_block(
    kinds: Promotion, rows: int, columns: int, source: Matrix, target: Matrix, _size: int, _: Span
) -> None:
    """Convert on the way, by vectors where both arrays have contiguous rows."""
    dense = source.column_stride == kinds.source_size and target.column_stride == kinds.target_size
    whole = columns & -_LANES if dense else 0
    for i in range(rows):
        for j in range(0, whole, _LANES):
            x = load(at(source, i, 0, kinds.source), j, lanes=_LANES)
            store(at(target, i, 0, kinds.target), j, x)
        for j in range(whole, columns):
            at(target, i, j, kinds.target)[0] = at(source, i, j, kinds.source)[0]


def _copy(copies: Sequence[Algorithm[Copy]], p: Join, x: Piece, settings: Settings) -> Schedule:
    """The cheapest way for one piece, among those that need no workspace."""
    result = p.results[0]
    strides = c_strides(x.shape, result.strides[0]) if p.axis is None else result.strides
    if x.dtype != result.dtype:
        kinds = Promotion(element_of(x.dtype) or "", element_of(result.dtype) or "")
        outer, rows, columns = innermost(ordered_axes(x.shape, x.strides, strides))
        down, across = side(rows, _BLOCK_ROWS), side(columns, _BLOCK_COLUMNS)
        return walk(promote_block, kinds, 0, outer, down, across, 1)
    copy = copy_of(x.shape, x.strides, strides, x.dtype.itemsize)
    offers = (each.schedule(copy, settings) for each in copies if not each.legal(copy))
    return min((each for each in offers if not any(each.workspace)), key=lambda each: each.cost)


def one_by_one(copies: Sequence[Algorithm[Copy]], p: Join, settings: Settings) -> Schedule:
    """Pieces that are alike share their plan."""
    counts = Counter(p.pieces)
    plans = {piece: _copy(copies, p, piece, settings) for piece in counts}

    def bind(threads: int) -> Launch:
        launches = {piece: plan.bind(threads) for piece, plan in plans.items()}
        starts = accumulate(map(p.length, p.pieces), initial=0)
        before = [slice(None)] * (p.axis or 0)
        steps = [(launches[x], (*before, slice(next(starts), None))) for x in p.pieces]

        def run(*arrays: Array) -> None:
            for (launch, place), x in zip(steps, arrays, strict=False):
                launch(x, arrays[-1][place])

        return run

    cost = sum(counts[x] * (_GAPS * plan.cost + _CYCLES_PER_LAUNCH) for x, plan in plans.items())
    return Schedule(cost, bind, tasks=max(plan.tasks for plan in plans.values()))
