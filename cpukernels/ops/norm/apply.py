"""The pass that writes a norm: `out = formula(x, *coefficients) * weight + bias`.

Along a row, the coefficients are scalars; across rows, they are vectors from the state's planes.
Likewise a weight is a scalar if it does not vary in the vectors' direction, and else a span.
"""

import functools
import math
from typing import Any, NamedTuple

from cpukernels.jit.tracing import loop
from cpukernels.loops.axes import Axis
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import AHEAD, for_wide_vectors, write_vector
from cpukernels.ops.norm.formulas import Formula
from cpukernels.ops.reduce.driver import FinishRows, Operands, Progress, State, Terms, VisitBlock
from cpukernels.ops.reduce.fold import Ending, finish_vector, plane, prefetch_vector, store_planes
from cpukernels.ops.reduce.problem import BIAS, WEIGHT, Elements, LoopCost, Method, Rows, Writer
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    ELEMENTS,
    Span,
    Vector,
    cast,
    fma,
    load,
    native_lanes,
    select,
    size_of,
    traced,
)


class Application(NamedTuple):
    """A formula and how its operands lie, fixed at compile time."""

    formula: Formula
    elements: Elements
    method: Method
    streams: bool  # whether the result goes past the caches
    weight: tuple[bool, bool]  # whether it varies with the row, and the column
    bias: tuple[bool, bool]

    @property
    def work(self) -> str:
        return ELEMENTS[self.elements.out].register

    @property
    def lanes(self) -> int:
        return 1 if self.method == "scalar" else native_lanes(self.work)

    @property
    def wide(self) -> int:
        """Lanes in the main loops: whole cache lines."""
        line = CACHE_LINE // size_of(self.work)
        return 1 if self.method == "scalar" else max(2 * self.lanes, line)


@FinishRows.routine()
def keep_coefficients(
    how: Ending, rows: int, state: State, terms: Terms, _: Matrix, again: Span
) -> None:
    """Finish the reading pass: the epilogue's coefficients replace the state."""
    for row in range(0, rows, how.reducer.lanes):
        store_planes(state, row, finish_vector(how, state, row, rows - row, terms, again))


@VisitBlock.routine()
def apply_along(
    how: Application, rows: int, columns: int, block: Operands, state: State, progress: Progress
) -> None:
    """Write a block whose rows are contiguous."""
    for row in range(rows):
        _write_row(row, how, block, columns, state, progress.ahead)


@VisitBlock.routine()
def apply_across(
    how: Application, rows: int, columns: int, block: Operands, state: State, progress: Progress
) -> None:
    """Write a block whose columns are contiguous, or with a single lane any block."""
    lanes, wide, out = how.lanes, how.wide, at(block.out, 0, 0, how.elements.out)
    for_wide_vectors(rows, lanes, wide, out, _write_strip, how, block, columns, state, progress)


@traced
def _write_row(
    row: int, how: Application, block: Operands, columns: int, state: State, ahead: int
) -> None:
    """Write a contiguous row. Column strides that the compiler knows gain 10%."""
    pairs = zip(block, how.elements, strict=True)
    block = Operands(*(x._replace(column_stride=size_of(kind) if kind else 0) for x, kind in pairs))
    fixed = _fixed(how, block, state, row, ALL)

    def step(j: Any, live: Any) -> None:
        _write(how, block, row, j, live, fixed, (ahead, AHEAD))

    for_wide_vectors(columns, how.lanes, how.wide, at(block.out, row, 0, how.elements.out), step)


@traced
def _write_strip(
    row: int, live: Any, how: Application, block: Operands, columns: int, state: State, p: Progress
) -> None:
    fixed, ahead = _fixed(how, block, state, row, live), (p.ahead, p.ahead)
    loop(0, columns, 1, lambda j, _: _write(how, block, row, j, live, fixed, ahead), None)


def _write(
    how: Application, block: Operands, row: int, column: Any, live: Any, fixed: Any, ahead: Any
) -> None:
    """Write a vector, given what `_fixed` has read. `ahead` is how far to prefetch x, and out."""
    source = at(block.x, row, column, how.elements.x)
    x, (coefficients, known) = _load(how, source, live), fixed
    prefetch_vector(source, x.lanes, ahead[0])
    y = how.formula.function(x, *coefficients)
    weight, bias = _parameters(how, block, row, column, live, known)
    if weight is not None:
        y = y * weight if bias is None else fma(y, weight, bias)
    elif bias is not None:
        y += bias
    # One kind of NaN, or its sign would depend on the loop that writes it, and so on addresses.
    # That costs up to 4% in cache, and a branch that only NaN takes costs no less.
    y = select(y != y, math.nan, y)
    out = at(block.out, row, column, how.elements.out)
    prefetch_vector(out, y.lanes, None if how.streams else ahead[1])
    write_vector(out, y, live, how.streams or None)


def _load(how: Application, span: Span, live: Any) -> Vector:
    return cast(load(span, 0, live, lanes=how.wide if live is ALL else how.lanes), how.work)


def _fixed(how: Application, block: Operands, state: State, row: int, live: Any) -> Any:
    """Read what is the same in each column: the coefficients, and maybe the weight and bias."""
    planes = (plane(state, number, how.work) + row for number in range(how.formula.coefficients))
    coefficients = [x[0] if how.method == "along" else _load(how, x, live) for x in planes]
    return coefficients, _parameters(how, block, row, 0, live, None)


def _parameters(
    how: Application, block: Operands, row: int, column: int, live: Any, known: Any
) -> Any:
    """Read the weight and bias. One that is the same in each column is read once, as `known`."""

    def read(matrix: Matrix, element: str, varies: tuple[bool, bool], before: Any) -> Any:
        if not element or (known is not None) != varies[1]:
            return before
        span = at(matrix, row, column, element)
        return _load(how, span, live) if varies[how.method == "along"] else cast(span[0], how.work)

    matrices, patterns = (block.weight, block.bias), (how.weight, how.bias)
    return tuple(map(read, matrices, how.elements[2:], patterns, known or (None, None)))


def _routine(formula: Formula, p: Rows, method: Method, band: Axis, run: Axis) -> VisitBlock:
    weight, bias = ((band.strides[i] != 0, run.strides[i] != 0) for i in (WEIGHT, BIAS))
    streams = method != "scalar" and p.streams_along(run if method == "along" else band)
    how = Application(formula, p.elements, method, streams, weight, bias)
    return (apply_along if method == "along" else apply_across).of(how)


def writer(formula: Formula, element: str) -> Writer:
    """Describe the pass that applies a formula, for a result of this element type."""
    cost = LoopCost(native_lanes(element), formula.cycles)
    return Writer(functools.partial(_routine, formula), cost)
