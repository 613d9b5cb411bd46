"""The pass that writes a norm: `out = formula(x, *coefficients) * weight + bias`.

Along a row, the coefficients are scalars; across rows, they are vectors from the state's planes.
Likewise a weight is a scalar if it does not vary in the vectors' direction, and else a span.
"""

import functools
import math
from typing import Any, NamedTuple

from cpukernels.loops.axes import Axis
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import AHEAD
from cpukernels.ops.norm.formulas import Formula
from cpukernels.ops.reduce.driver import Operands, Progress, State, VisitBlock
from cpukernels.ops.reduce.fold import (
    elements_to_line,
    for_each_strip,
    plane,
    prefetch_vector,
    write_vector,
)
from cpukernels.ops.reduce.problem import BIAS, WEIGHT, Elements, Method, Rows, Writer
from cpukernels.ops.reduce.reducers import Vectors
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    ELEMENTS,
    Span,
    Vector,
    cast,
    fma,
    inline,
    load,
    native_lanes,
    select,
    size_of,
    traced,
)

OUT_AHEAD = AHEAD // 2  # bytes from a store to its prefetch


class Application(NamedTuple):
    """A formula and how its operands lie, fixed at compile time."""

    formula: Formula
    elements: Elements
    method: Method = "along"
    streams: bool = False  # whether the result goes past the caches
    weight: tuple[bool, bool] = (False, False)  # whether it varies with the row, and the column
    bias: tuple[bool, bool] = (False, False)

    @property
    def target(self) -> str:
        return self.elements.out

    @property
    def work(self) -> str:
        return ELEMENTS[self.target].register

    @property
    def lanes(self) -> int:
        return 1 if self.method == "naive" else native_lanes(self.work)

    @property
    def wide(self) -> int:
        """Lanes in the main loops: whole cache lines."""
        line = CACHE_LINE // size_of(self.work)
        return 1 if self.method == "naive" else max(2 * self.lanes, line)


@VisitBlock.routine()
def apply_along(
    how: Application, rows: int, columns: int, block: Operands, state: State, progress: Progress
) -> None:
    """Write a block whose rows are contiguous."""
    ahead = progress.ahead, OUT_AHEAD
    for row in range(rows):
        write_row(how, block, row, columns, _coefficients(how, state, row, ALL), ahead)


@inline
def write_row(
    how: Application, block: Operands, row: int, count: int, coefficients: Any, ahead: Any
) -> None:
    """Write a contiguous row, most of it by aligned stores."""
    block = _contiguous(how, block)
    fixed = coefficients, _parameters(how, block, row, 0, ALL, None)
    start = elements_to_line(at(block.out, row, 0, how.target)) if count >= 4 * how.wide else 0
    end = start + ((count - start) & -how.wide)
    for i in range(0, start, how.lanes):
        _write(how, block, row, i, start - i, fixed, None)
    for i in range(start, end, how.wide):
        _write(how, block, row, i, ALL, fixed, ahead)
    for i in range(end, count, how.lanes):
        _write(how, block, row, i, count - i, fixed, None)


@VisitBlock.routine()
def apply_across(
    how: Application, rows: int, columns: int, block: Operands, state: State, progress: Progress
) -> None:
    """Write a block whose columns are contiguous, or with a single lane any block."""
    out = at(block.out, 0, 0, how.target)
    arguments = how, block, columns, state, progress.ahead
    for_each_strip(rows, how.wide, how.lanes, out, _write_strip, arguments)


@inline
def _write_strip(
    row: int, live: Any, how: Application, block: Operands, columns: int, state: State, ahead: int
) -> None:
    fixed = _coefficients(how, state, row, live), _parameters(how, block, row, 0, live, None)
    for column in range(columns):
        _write(how, block, row, column, live, fixed, (ahead, ahead))


@traced
def _write(
    how: Application, block: Operands, row: int, column: int, live: Any, fixed: Any, ahead: Any
) -> None:
    """Write a vector. `fixed` is the coefficients and known parameters; `ahead`, two distances."""
    (coefficients, known), (x_ahead, out_ahead) = fixed, ahead or (None, None)
    source = at(block.x, row, column, how.elements.x)
    x = _load(how, source, live)
    prefetch_vector(source, x.lanes, x_ahead)
    y = how.formula.function(x, *coefficients)
    weight, bias = _parameters(how, block, row, column, live, known)
    if weight is not None:
        y = y * weight if bias is None else fma(y, weight, bias)
    elif bias is not None:
        y += bias
    # One kind of NaN, or its sign would depend on the loop that writes it, and so on addresses.
    y = select(y != y, math.nan, y)
    write_vector(at(block.out, row, column, how.target), y, live, how.streams, out_ahead)


def _load(how: Application, span: Span, live: Any) -> Vector:
    return cast(load(span, 0, live, lanes=how.wide if live is ALL else how.lanes), how.work)


@traced
def _coefficients(how: Application, state: State, row: int, live: Any) -> Vectors:
    planes = (plane(state, number, how.work) + row for number in range(how.formula.coefficients))
    return tuple(each[0] if how.method == "along" else _load(how, each, live) for each in planes)


@traced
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


@traced
def _contiguous(how: Application, block: Operands) -> Operands:
    """Give the block column strides that the compiler knows."""
    pairs = zip(block, how.elements, strict=True)
    return Operands(*(x._replace(column_stride=size_of(kind) if kind else 0) for x, kind in pairs))


def _routine(formula: Formula, p: Rows, method: Method, band: Axis, run: Axis) -> VisitBlock:
    weight, bias = ((band.strides[i] != 0, run.strides[i] != 0) for i in (WEIGHT, BIAS))
    streams = method != "naive" and p.streams_along(run if method == "along" else band)
    how = Application(formula, p.elements, method, streams, weight, bias)
    return (apply_along if method == "along" else apply_across).of(how)


def writer(formula: Formula, element: str) -> Writer:
    """Describe the pass that applies a formula, for a result of this element type."""
    return Writer(functools.partial(_routine, formula), native_lanes(element), formula.cycles)
