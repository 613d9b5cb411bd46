"""The loops around every elementwise routine: outer axes, blocks, threads and buffers.

They see only bytes, and so are compiled once for all formulas and dtypes.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.jit.compiled import Routine, interface
from cpukernels.loops.copy import Conversion, convert_block, copy_block
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.elementwise.problem import MAX_OPERANDS, Map
from cpukernels.ops.elementwise.program import (
    NEGATIVE_POWER,
    Program,
    signed_exponents,
)
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    address_of,
    cdiv,
    inline,
    minimum,
    round_up,
    select,
    span_at,
    stack,
    traced,
    view,
)

# An operand's line of the table. `COPY` is the address of a `copy_block`, or 0 if it is unbuffered.
COPY, SIZE, BUFFER, ROW_STRIDE, COLUMN_STRIDE, OUTER_STRIDES = range(6)
_SLOTS = 8  # arrays that a launch passes directly; more go by address, which takes longer
_MATRIX_CELLS = 3 * MAX_OPERANDS
_NARROW = 4  # columns
_TASKS_PER_THREAD = 4
_LEAST_TASK = 4096  # elements
_BYTES_PER_CYCLE = 16  # from L2 or L3


@interface
def map_block(routine: int, rows: int, columns: int, operands: Span, constants: Span) -> None:
    """Run a program over a block. `operands` holds three int64 for each: a `Matrix`."""


@traced
def read_operands(program: Program, operands: Span) -> tuple[Matrix, ...]:
    """For a `map_block`, its inputs and results."""
    cells, starts = view(operands, "int64"), range(0, 3 * len(program.operands), 3)
    return tuple(Matrix(span_at(cells[i]), cells[i + 1], cells[i + 2]) for i in starts)


@traced
def _write(cells: Span, start: int, values: Sequence[Any]) -> None:
    for i, value in enumerate(values):
        cells[start + i] = address_of(value) if isinstance(value, Span) else value


class Nest(NamedTuple):
    """Counts and extents. The table has a line for each operand, and then the outer extents."""

    routine: int
    inputs: int
    operands: int
    outer_axes: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    blocks: int
    task_blocks: int
    flat: int  # whether all operands are dense once buffered, so that a block is one long row


@inline
def _copy(routine: int, rows: int, columns: int, source: Matrix, target: Matrix) -> None:
    if columns > _NARROW:
        copy_block(routine, rows, columns, source, target, 0)
        return
    for j in range(columns):  # so that the inner loop is the long one
        copy_block(routine, 1, rows, _column(source, j), _column(target, j), 0)


@traced
def _column(matrix: Matrix, j: int) -> Matrix:
    return Matrix(at(matrix, 0, j), 0, matrix.row_stride)


@inline
def _task(index: int, workspace: Span, nest: Nest, table: Span, addresses: Span) -> None:
    places, blocks = stack("int64", MAX_OPERANDS), stack("int64", _MATRIX_CELLS)
    length, first = OUTER_STRIDES + nest.outer_axes, index * nest.task_blocks
    across = (nest.columns + nest.block_columns - 1) // nest.block_columns
    down = (nest.rows + nest.block_rows - 1) // nest.block_rows
    shape = 0, 0  # of the block before
    for block in range(first, minimum(first + nest.task_blocks, nest.blocks)):
        i, j = block // across % down * nest.block_rows, block % across * nest.block_columns
        rows = minimum(nest.rows - i, nest.block_rows)
        columns = minimum(nest.columns - j, nest.block_columns)
        for k in range(nest.operands):
            line, outer = table + k * length, block // across // down
            place = addresses[1 + k] + i * line[ROW_STRIDE] + j * line[COLUMN_STRIDE]
            for axis in range(nest.outer_axes):
                extent = table[nest.operands * length + axis]
                place += outer % extent * line[OUTER_STRIDES + axis]
                outer //= extent
            own, buffer = _own_and_buffer(line, place, workspace, columns)
            _write(blocks, 3 * k, buffer if line[COPY] else own)
            # A broadcast input's block may still be in its buffer.
            if line[COPY] and k < nest.inputs and (shape != (rows, columns) or place != places[k]):
                _copy(line[COPY], rows, columns, own, buffer)
            places[k] = place
        shape = rows, columns
        height, width = (1, rows * columns) if nest.flat else (rows, columns)
        map_block(nest.routine, height, width, view(blocks, "uint8"), span_at(addresses[0]))
        for k in range(nest.inputs, nest.operands):
            line = table + k * length
            if line[COPY]:
                own, buffer = _own_and_buffer(line, places[k], workspace, columns)
                _copy(line[COPY], rows, columns, buffer, own)


@traced
def _own_and_buffer(line: Span, place: int, workspace: Span, columns: int) -> tuple[Matrix, Matrix]:
    own = Matrix(span_at(place), line[ROW_STRIDE], line[COLUMN_STRIDE])
    return own, Matrix(workspace + line[BUFFER], columns * line[SIZE], line[SIZE])


@kernel
def run_nest(
    team: Team,
    nest: Nest,
    table: Span,
    listed: Span,
    a: Span,
    b: Span,
    c: Span,
    d: Span,
    e: Span,
    f: Span,
    g: Span,
    h: Span,
) -> None:
    """The constants and then the operands fill the last slots, or their addresses are `listed`."""
    slots = stack("int64", _SLOTS)
    _write(slots, 0, (a, b, c, d, e, f, g, h))
    addresses = select(nest.operands < _SLOTS, slots + (_SLOTS - 1 - nest.operands), listed)
    tasks = (nest.blocks + nest.task_blocks - 1) // nest.task_blocks
    parallel(team, tasks, _task, (nest, table, addresses))


def _with_slots(launch: Launch, table: Array, operands: int) -> Launch:
    """A function of the packed constants and then the operands."""
    if operands < _SLOTS:
        return functools.partial(launch, table, *[None] * (_SLOTS - operands))

    def by_address(*arrays: Any) -> None:
        listed = np.array([0 if x is None else x.ctypes.data for x in arrays], np.int64)
        launch(table, listed, *[None] * _SLOTS)

    return by_address


def _with_exponent_check(p: Map, launch: Launch) -> Launch:
    places = p.program.places_of("input")
    exponents = [places.index(each) for each in signed_exponents(p.program) if each in places]

    def checking(*arrays: Any) -> None:
        for i in exponents:
            if (least := arrays[1 + i].min(initial=0)) < 0:
                raise ValueError(f"{p.op}: {NEGATIVE_POWER}, got {least}")
        launch(*arrays)

    return checking if exponents and p.size else launch


class Strategy(NamedTuple):
    """How an algorithm uses the nest."""

    routine: Routine  # a `map_block`
    static: Any
    cycles: float  # for the arithmetic and any copies
    buffered: Sequence[int] = ()  # operands
    block: tuple[int, int] | None = None  # rows and columns; by default, a task's worth
    flat: bool = False


def schedule(p: Map, strategy: Strategy) -> Schedule:
    """No element depends on another, so the number of threads may decide the blocks."""
    *outer, (rows, *row_strides), (columns, *column_strides) = p.axes
    sizes, room = p.itemsizes, math.prod(strategy.block or ())
    rooms = [round_up(room * x, CACHE_LINE) * (k in strategy.buffered) for k, x in enumerate(sizes)]
    workspace = Workspace(per_thread=sum(rooms))

    def bind(threads: int) -> Launch:
        tasks = 1 if threads == 1 else threads * _TASKS_PER_THREAD
        share = round_up(max(cdiv(p.size, tasks), 1), _LEAST_TASK)
        height, width = strategy.block or (max(share // max(columns, 1), 1), share)
        blocks = math.prod(x[0] for x in outer) * cdiv(rows, height) * cdiv(columns, width)
        cells = []
        for k, size in enumerate(sizes):
            copy = rooms[k] and convert_block.address(Conversion(*[f"uint{8 * size}"] * 2))
            cells += [copy, size, sum(rooms[:k]), row_strides[k], column_strides[k]]
            cells += [axis[1 + k] for axis in outer[::-1]]
        table = np.array(cells + [axis[0] for axis in outer[::-1]], np.int64)
        counts = p.formula.count_of("input"), len(sizes), len(outer)
        cut = height, width, blocks, max(cdiv(blocks, tasks), 1), strategy.flat
        nest = Nest(strategy.routine.address(strategy.static), *counts, rows, columns, *cut)
        launch = run_nest.bind(nest, ["int64"] * 2 + ["uint8"] * _SLOTS, threads, workspace)
        return _with_exponent_check(p, _with_slots(launch, table, len(sizes)))

    layout: dict[str, Any] = {"axes": tuple(axis[0] for axis in p.axes)}
    if strategy.block:
        layout["block"] = strategy.block
    if p.formula.steps > 1:
        layout |= {"steps": p.formula.steps, "bytes_saved": max(p.unfused_bytes - p.bytes, 0)}
    cost = strategy.cycles + p.bytes / _BYTES_PER_CYCLE
    return Schedule(cost, bind, workspace, cdiv(p.size, _LEAST_TASK), layout)
