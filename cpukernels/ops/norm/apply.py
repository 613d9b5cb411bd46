"""The pass that writes a norm: `out = formula(x, *coefficients) * weight + bias`.

Along a row, the coefficients are scalars; across rows, they are vectors from the state's planes.
Likewise a weight is a scalar if it does not vary in the vectors' direction, and else a span.
"""

import functools
from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.norm.formulas import Formula
from cpukernels.ops.reduce.across import for_each_strip
from cpukernels.ops.reduce.blocks import Block, Progress, State, Vectors, plane, visit
from cpukernels.ops.reduce.rows import Axis, Elements, Method, Rows, Writer
from cpukernels.ops.reduce.traffic import elements_to_line, prefetch_vector, write_vector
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
    size_of,
    traced,
)

OUT_AHEAD = 1024  # bytes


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
        return (
            1 if self.method == "naive" else max(2 * self.lanes, CACHE_LINE // size_of(self.work))
        )


def _load(how: Application, span: Span, live: Any) -> Vector:
    return cast(load(span, 0, live, lanes=how.wide if live is ALL else how.lanes), how.work)


@traced
def _coefficients(how: Application, state: State, row: int, live: Any) -> Vectors:
    planes = (plane(state, number, how.work) + row for number in range(how.formula.coefficients))
    return tuple(each[0] if how.method == "along" else _load(how, each, live) for each in planes)


@traced
def _parameters(
    how: Application, block: Block, row: int, column: int, live: Any, known: Any
) -> Any:
    """The weight and the bias. One that does not vary with the column is read once, as `known`."""

    def read(matrix: Matrix, element: str, varies: tuple[bool, bool], before: Any) -> Any:
        if not element or (known is not None) != varies[1]:
            return before
        span = at(matrix, row, column, element)
        return _load(how, span, live) if varies[how.method == "along"] else cast(span[0], how.work)

    matrices, patterns = (block.weight, block.bias), (how.weight, how.bias)
    return tuple(map(read, matrices, how.elements[2:], patterns, known or (None, None)))


@traced
def _write(
    how: Application, block: Block, row: int, column: int, live: Any, fixed: Any, ahead: Any
) -> None:
    """`fixed` holds the coefficients and known parameters, and `ahead` two prefetch distances."""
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
    write_vector(at(block.out, row, column, how.target), y, live, how.streams, out_ahead)


@traced
def _contiguous(how: Application, block: Block) -> Block:
    """The same, with column strides that the compiler knows."""
    pairs = zip(block, how.elements.sizes, strict=True)
    return Block(*(each._replace(column_stride=size) for each, size in pairs))


@inline
def write_row(
    how: Application, block: Block, row: int, count: int, coefficients: Any, ahead: Any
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


@visit.routine()
def apply_along(
    how: Application, rows: int, columns: int, block: Block, state: State, progress: Progress
) -> None:
    """Each row of the block is contiguous."""
    ahead = progress.ahead, OUT_AHEAD
    for row in range(rows):
        write_row(how, block, row, columns, _coefficients(how, state, row, ALL), ahead)


@inline
def _write_strip(
    how: Application, row: int, live: Any, block: Block, columns: int, state: State, ahead: int
) -> None:
    fixed = _coefficients(how, state, row, live), _parameters(how, block, row, 0, live, None)
    for column in range(columns):
        _write(how, block, row, column, live, fixed, (ahead, ahead))


@visit.routine()
def apply_across(
    how: Application, rows: int, columns: int, block: Block, state: State, progress: Progress
) -> None:
    """Each column of the block is contiguous, unless there is a single lane."""
    out = at(block.out, 0, 0, how.target)
    for_each_strip(_write_strip, how, rows, out, (block, columns, state, progress.ahead))


def _address(formula: Formula, p: Rows, method: Method, tile: Axis, run: Axis) -> int:
    weight, bias = (tile.weight != 0, run.weight != 0), (tile.bias != 0, run.bias != 0)
    streams = method != "naive" and p.streams_along(run if method == "along" else tile)
    how = Application(formula, p.elements, method, streams, weight, bias)
    return (apply_along if method == "along" else apply_across).address(how)


def writer(formula: Formula, element: str) -> Writer:
    """The pass that applies a formula, for a result of this element type."""
    return Writer(functools.partial(_address, formula), native_lanes(element), formula.cycles)
