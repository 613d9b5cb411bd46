"""One pass over a stretch of a tile's rows, block by block. It sees only bytes."""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.loops.copy import copy_block
from cpukernels.loops.matrix import Matrix, corner
from cpukernels.ops.reduce.blocks import Block, Progress, State, visit
from cpukernels.simd import Span, address_of, inline, minimum, select, traced, view

AXIS_CELLS = 5  # in a table of axes: the extent, and each operand's stride


class Spans(NamedTuple):
    """The same place in each operand."""

    x: Span
    out: Span
    weight: Span
    bias: Span


class Axes(NamedTuple):
    """Some lines of the call's table of axes, innermost first."""

    first: int = 0
    length: int = 0


class Reach(NamedTuple):
    """An operand's strides within a block, and those of its copy in the workspace, if any."""

    row_stride: int = 0
    column_stride: int = 0
    copy: int = 0  # the address of a `copy_block` routine
    offset: int = 0
    staged_row_stride: int = 0
    staged_column_stride: int = 0


class Sweep(NamedTuple):
    """A row is a number of *runs*, each along its innermost axis."""

    routine: int = 0  # a `visit`; 0 if the call has no such pass
    run: int = 0
    outer: Axes = Axes()  # the row's other axes
    block: int = 0  # columns, at most
    joined: int = 0  # whether a block goes on into the next run, so that strides move no bit
    ahead: int = 0
    x: Reach = Reach()
    out: Reach = Reach()
    weight: Reach = Reach()
    bias: Reach = Reach()


class Tile(NamedTuple):
    """Some rows, and what their task has to work with."""

    origin: Spans
    rows: int
    table: Span
    workspace: Span


@interface
def sweep(routine: int, plan: Sweep, tile: Tile, start: int, stop: int, state: State) -> None:
    """Visit the columns from `start` to `stop`. An empty row is one empty block."""


@traced
def moved(spans: Spans, steps: int, strides: Span) -> Spans:
    """So many steps along an axis."""
    return Spans(*(span + steps * strides[i] for i, span in enumerate(spans)))


@inline
def locate(spans: Spans, index: int, table: Span, axes: Axes) -> Spans:
    """The place that has this number, counting along the axes."""
    for axis in range(axes.length):
        line = table + AXIS_CELLS * (axes.first + axis)
        steps, index = (
            (index, 0) if axis == axes.length - 1 else (index % line[0], index // line[0])
        )
        spans = moved(spans, steps, line + 1)
    return spans


@traced
def _matrix(reach: Reach, run: Span, column: int) -> Matrix:
    return corner(Matrix(run, reach.row_stride, reach.column_stride), 0, column)


@traced
def _staged(reach: Reach, workspace: Span) -> Matrix:
    return Matrix(workspace + reach.offset, reach.staged_row_stride, reach.staged_column_stride)


@inline
def _fetch(reach: Reach, tile: Tile, run: Span, column: int, count: int, filled: int) -> Matrix:
    """A block as the routine reads it. A staged one already has `filled` columns."""
    source, staged = _matrix(reach, run, column), _staged(reach, tile.workspace)
    if not reach.copy:
        return source
    copy_block(reach.copy, tile.rows, count, source, corner(staged, 0, filled), 0)
    return staged


@traced
def _ahead(plan: Sweep, own: Matrix, read: Matrix) -> Any:
    """A routine prefetches at a distance from what it reads. From a copy, that leads back to x."""
    return select(plan.ahead != 0, plan.ahead + (address_of(own.data) - address_of(read.data)), 0)


@sweep.routine()
def sweep_blocks(_: None, plan: Sweep, tile: Tile, start: int, stop: int, state: State) -> None:
    """The one `sweep`. It is a routine so that it is compiled only once."""
    lap, column = divmod(start, plan.run) if start else (0, 0)
    position, filled = start, 0
    while True:
        count = minimum(minimum(plan.block - filled, stop - position), plan.run - column)
        run = locate(tile.origin, lap, view(tile.table, "int64"), plan.outer)
        x = _fetch(plan.x, tile, run.x, column, count, filled)
        position, filled, column = position + count, filled + count, column + count
        if not plan.joined or filled == plan.block or position == stop:
            first = column - filled
            weight = _fetch(plan.weight, tile, run.weight, first, filled, 0)
            bias = _fetch(plan.bias, tile, run.bias, first, filled, 0)
            out = _matrix(plan.out, run.out, first)
            target = _staged(plan.out, tile.workspace) if plan.out.copy else out
            ahead = _ahead(plan, _matrix(plan.x, run.x, first), x)
            progress = Progress(position - filled, position - filled - start, ahead)
            visit(plan.routine, tile.rows, filled, Block(x, target, weight, bias), state, progress)
            if plan.out.copy:
                copy_block(plan.out.copy, tile.rows, filled, target, out, 0)
            filled = 0
        if position == stop:
            return
        if column == plan.run:
            lap, column = lap + 1, 0
