"""`three_pass`: softmax of rows that stay in cache, with one exponential for each element.

`online` reads a row only twice, but has to compute each exponential in both passes.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import Axis
from cpukernels.loops.compensated import compensated_add
from cpukernels.loops.matrix import at
from cpukernels.loops.vectors import AHEAD, for_wide_vectors
from cpukernels.ops.reduce.driver import Operands, Progress, State, VisitBlock
from cpukernels.ops.reduce.fold import fold_row, prefetch_vector
from cpukernels.ops.reduce.plan import LONGEST_STAGED, schedule
from cpukernels.ops.reduce.problem import OUT, LoopCost, Method, Rows, Writer, X, merged
from cpukernels.ops.reduce.reducers import Context, Maximum
from cpukernels.runtime.machine import machine
from cpukernels.simd import (
    ALL,
    TARGET,
    Span,
    Vector,
    cast,
    first,
    load,
    minimum,
    native_lanes,
    reduce_sum,
    select,
    splat,
    store,
    traced,
)
from cpukernels.simd.maths import exp_of_nonpositive

_L1_ROW = 16 << 10  # bytes; if L1 has room for it, prefetching the next row gains up to 30%
_DEPTH = 32  # additions in an accumulator, each of which can lose eps / 2 beside the peak's 1


class Softmax(NamedTuple):
    """The element type, and the lanes of the tail and of the main loops, fixed at compile time."""

    element: str
    lanes: int
    wide: int


@VisitBlock.routine()
def softmax_rows(
    kind: Softmax, rows: int, columns: int, block: Operands, _state: State, progress: Progress
) -> None:
    """Find the maximum, store the exponentials while fetching the next row, and scale them."""
    whole, stretch = columns & -kind.wide, 2 * _DEPTH * kind.wide
    ahead = block.x.row_stride if columns * block.x.column_stride <= _L1_ROW else progress.ahead
    for row in range(rows):
        x, out = at(block.x, row, 0, kind.element), at(block.out, row, 0, kind.element)
        peak, total, residual = _peak(x, columns), 0.0, 0.0
        for start in range(0, whole, stretch):
            sums = others = splat(0, kind.element, kind.wide)
            for i in range(start, minimum(start + stretch, whole), kind.wide):
                prefetch_vector(x + i, kind.wide, ahead)
                prefetch_vector(out + i, kind.wide, AHEAD)
                weights = exp_of_nonpositive(load(x, i, lanes=kind.wide) - peak)
                store(out, i, weights)
                sums, others = others, sums + weights  # two accumulators take turns
            total, residual = _accumulate(total, reduce_sum(sums + others), residual)
        for i in range(whole, columns, kind.lanes):
            total += reduce_sum(_tail(x, i, columns - i, peak))
        inverse = cast(1 / total, kind.element)
        _scale(kind, out, whole, inverse)
        for i in range(whole, columns, kind.lanes):  # quicker than reading back a masked store
            store(out, i, _tail(x, i, columns - i, peak) * inverse, columns - i)
        if total != total:  # the one kind of NaN that the other norms write
            for i in range(columns):
                out[i] = math.nan


@traced
def _scale(kind: Softmax, out: Span, count: int, factor: Any) -> None:
    def step(i: int, live: Any) -> None:
        lanes = kind.wide if live is ALL else kind.lanes
        store(out, i, load(out, i, live, lanes=lanes) * factor, live)

    for_wide_vectors(count, kind.lanes, kind.wide, out, step)


class Peak(Maximum):
    """A maximum in one x86 instruction, which gains 25%. A NaN that it misses reaches the sum."""

    def operation(self, a: Vector, b: Vector) -> Vector:
        return select(a > b, a, b)


@traced
def _peak(x: Span, count: int) -> Any:
    (peak,) = fold_row(Peak(x.element, TARGET.vector_bytes), x, Context(count))
    return peak[0]


@traced
def _tail(x: Span, i: int, live: int, peak: Any) -> Vector:
    weights = exp_of_nonpositive(load(x, i, live, fill=peak) - peak)
    return select(first(live, weights.lanes), weights, 0)


@traced
def _accumulate(total: float, addend: Any, residual: float) -> tuple[Any, Any]:
    if addend.element == "float64":
        return compensated_add(total, addend + residual)
    return total + addend, residual


def a_row_is_one_block(p: Rows) -> str | None:
    """`three_pass` is legal if a row can be one block, whose result can hold its exponentials."""
    if p.elements.x != p.elements.out or p.elements.x not in ("float32", "float64"):
        return "it keeps the exponentials in the result, so it needs float32 or float64"
    axes, size = merged(p.reduced, reorder=True), p.sizes[X]
    if [axis.strides[OUT] for axis in axes] != [size] or not p.length:
        return "each row of the result must be contiguous"
    if axes[0].strides[X] != size and p.length > LONGEST_STAGED:
        return f"a row of x must be contiguous, or have at most {LONGEST_STAGED:,} elements"
    return None


def _routine(p: Rows, _method: Method, _band: Axis, _run: Axis) -> VisitBlock:
    lanes = native_lanes(p.elements.x)
    return softmax_rows.of(Softmax(p.elements.x, lanes, 2 * lanes))


def three_pass(p: Rows, settings: Settings) -> Schedule:
    """Plan a row as one block of one thread. Beyond L2, the passes cost more than they save."""
    in_cache = 2 * p.length * p.sizes[X] <= machine().l2
    cost = LoopCost(native_lanes(p.elements.x), 10 if in_cache else 20, p.length, end_cycles=50)
    writer = Writer(_routine, cost, whole_rows=True)
    return schedule("along", replace(p, reducer=None, writer=writer), settings)
