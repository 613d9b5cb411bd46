"""The loops that all gathers and scatters share, and the check that indices are in range.

The kernel cuts the work into tasks and walks the outer axes. It hands the two innermost to a
routine that it calls by address, and so is compiled once for all types and algorithms.

A scatter's tasks never write the same cell, and each takes its updates in the order of the
indices. So it needs no atomics, and gives the bits that one thread gives.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import threads_for
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import larger
from cpukernels.jit.compiled import Fn, Routine
from cpukernels.loops.axes import (
    Axes,
    Axis,
    axes_table,
    count_places,
    is_outside,
    line_of,
    locate,
    matrices,
    moved,
    volume,
)
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.tasks import parallel_range, task_count
from cpukernels.loops.vectors import AHEAD
from cpukernels.ops.index.plan import INDICES, TABLE, Bounds, Indexed, Kinds, check_range
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import STATUS, Launch, arguments, sequence
from cpukernels.runtime.tasks import Team
from cpukernels.simd import (
    Span,
    Value,
    atomic_store,
    cast,
    cdiv,
    inline,
    load,
    minimum,
    native_lanes,
    splat,
    traced,
    view,
)
from cpukernels.simd.compress import any_true

_FEWEST_COLUMNS = 256  # in a task: a part of a row is then wider than a vector or a cache line
_MOST_AHEAD = 16  # rows; a core has about that many misses under way
# What the tasks share out: an inner axis, the outer ones, or the positions in a scatter's table.
_COLUMNS, _ROWS, _ITEMS, _POSITIONS = range(4)


class Cells(NamedTuple):
    """A block of the dense array, with its indices and the table's cells for index 0."""

    table: Matrix
    indices: Matrix
    dense: Matrix


class Lookup(NamedTuple):
    """What an index means."""

    length: int
    step: int
    dense_step: int
    low: int  # a scatter's task updates only the positions from here ...
    high: int  # ... to before here
    status: Span  # see `fail`


class VisitBlock(Fn):
    """Gathers, scatters or checks a block."""

    def __call__(self, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None: ...


class IndexParameters(NamedTuple):
    """How the work is cut, and what an index means."""

    routine: VisitBlock
    split: int
    grain: int
    length: int
    step: int
    dense_step: int


@kernel
def visit_blocks(
    team: Team,
    p: IndexParameters,
    axes: Span,
    table: Span,
    indices: Span,
    dense: Span,
    status: Span,
) -> None:
    """Run the routine on the two innermost axes, at each place along the others."""
    sizes = line_of(axes, 0)[0], line_of(axes, 1)[0], count_places(axes, 2), p.length
    if sizes[_COLUMNS] and sizes[_ROWS]:
        cells = Cells(*matrices(axes, (table, indices, dense)))
        parallel_range(team, sizes[p.split], _task, (p, sizes, axes, cells, status), p.grain)


@inline
def _task(
    start: int,
    stop: int,
    _: Span,
    p: IndexParameters,
    sizes: Any,
    axes: Span,
    cells: Cells,
    status: Span,
) -> None:
    columns = stop - start if p.split == _COLUMNS else sizes[_COLUMNS]
    rows = stop - start if p.split == _ROWS else sizes[_ROWS]
    first, end = (start, stop) if p.split == _ITEMS else (0, sizes[_ITEMS])
    low, high = (start, stop) if p.split == _POSITIONS else (0, p.length)
    if p.split <= _ROWS:
        cells = moved(cells, start, line_of(axes, p.split))
    lookup = Lookup(p.length, p.step, p.dense_step, low, high, status)
    for item in range(first, end):
        p.routine(rows, columns, locate(axes, 2, item, cells), lookup)


@traced
def wrapped(index: Value, length: int) -> Any:
    """An index or a vector of them as int64, with a negative one counted from the end."""
    position = cast(index, "int64")
    return position + ((position >> 63) & length) if index.kind == "i" else position


@traced
def position_at(kinds: Kinds, cells: Cells, i: int, j: int, lookup: Lookup) -> Any:
    """Where along the indexed axis cell (i, j) goes."""
    return wrapped(at(cells.indices, i, j, kinds.indices)[0], lookup.length)


@traced
def is_wrong(kinds: Kinds, cells: Cells, i: int, j: int, lookup: Lookup) -> Any:
    """Whether the index of cell (i, j) is out of range."""
    return is_outside(position_at(kinds, cells, i, j, lookup), lookup.length)


@traced
def fail(lookup: Lookup) -> None:
    """Report an index that is out of range."""
    atomic_store(view(lookup.status, "int64"), 0, 1)


@inline
def rows_ahead(row_bytes: int) -> int:
    """How many rows early to prefetch."""
    return minimum(AHEAD // row_bytes + 1, _MOST_AHEAD)


@VisitBlock.routine()
def check_block(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Check the indices, and read nothing else. Vectors save a fifth of a scatter of cells."""
    whole = columns & -kinds.lanes if cells.indices.column_stride == kinds.index_size else 0
    for i in range(rows):
        row, failed = at(cells.indices, i, 0, kinds.indices), splat(False, "bool", kinds.lanes)
        for j in range(0, whole, kinds.lanes):
            positions = wrapped(load(row, j, lanes=kinds.lanes), lookup.length)
            failed |= is_outside(positions, lookup.length)
        if any_true(failed):
            fail(lookup)
        for j in range(whole, columns):
            if is_wrong(kinds, cells, i, j, lookup):
                fail(lookup)


def _splits(p: Indexed) -> tuple[Axes, dict[int, int]]:
    """The axes in the order to walk them, and the most tasks that each split gives, best first."""

    def is_shared(axis: Axis) -> bool:  # along such an axis, a scatter may hit one cell twice
        return bool(p.reduce) and not axis.strides[TABLE]

    *outer, rows, columns = p.axes
    outer.sort(key=is_shared)
    most = {
        _ITEMS: volume(axis for axis in outer if not is_shared(axis)),
        _ROWS: 1 if is_shared(rows) else rows.extent,
        _COLUMNS: 1 if is_shared(columns) else columns.extent // _FEWEST_COLUMNS,
        # Every such task reads every index, so a row must repay that.
        _POSITIONS: p.bounds.length if p.reduce and not columns.strides[INDICES] else 1,
    }
    return (*outer, rows, columns), most


def bind_blocks(p: Indexed, routine: VisitBlock, threads: int) -> Launch:
    """A launch on (axes, table, indices, dense). An index out of range raises `IndexError`."""

    def refuse(_status: int, _axes: Array, _table: Array, indices: Array, *_: Any) -> None:
        check_range(p.bounds, indices)
        raise IndexError(f"{p.bounds.op}: the indices changed during the call")

    axes, most = _splits(p)
    split = max(most, key=lambda way: min(max(most[way], 1), task_count(threads)))
    grain = {
        _ITEMS: volume(axes[:-2]) // max(most[_ITEMS], 1),
        _ROWS: 1,
        _COLUMNS: cdiv(p.columns.extent, max(min(most[_COLUMNS], threads), 1)),
        _POSITIONS: cdiv(p.bounds.length, threads),
    }[split]
    meaning = p.bounds.length, p.step, p.dense_step
    parameters = IndexParameters(routine, split, max(grain, 1), *meaning)
    launch = visit_blocks.bind(parameters, ("int64", *["uint8"] * 4), threads)
    return launch.on(*arguments(4), STATUS).raising(refuse)


def bind_check(bounds: Bounds, threads: int) -> Launch:
    """A launch on the indices, which raises `IndexError` unless all of them are in range."""
    p = Indexed((), bounds.axes, bounds, 0, "uint8", "uint8")
    routine = check_block.of(Kinds(bounds.element, lanes=native_lanes("int64")))
    launch = bind_blocks(p, routine, threads_for(p.cells, threads))
    return launch.on(axes_table(p.axes), None, *arguments(1), None)


class Method(NamedTuple):
    """An algorithm's part in a gather or a scatter."""

    routine: Routine[VisitBlock]
    kinds: Kinds
    cost: float


Propose = Callable[[Indexed], Method]


def schedule(propose: Propose, p: Indexed, _: Settings | None = None) -> Schedule:
    """Run an algorithm's routine over all cells. The launch takes (table, indices, dense).

    A gather checks as it goes, which is enough for a result that the caller has not yet seen. A
    scatter's indices must have been checked: one that is out of range belongs to no task.
    """
    (axes, most), (routine, kinds, cost) = _splits(p), propose(p)

    def bind(threads: int) -> Launch:
        table, indices, dense = arguments(3)
        is_seen = any(result.in_out or not p.cells for result in p.results)
        check = bind_check(p.bounds, threads).on(indices) if is_seen else None
        visit = bind_blocks(p, routine.of(kinds), threads)
        return sequence(check, visit.on(axes_table(axes), table, indices, dense))

    tasks = reduce(larger, most.values(), 1)
    return Schedule(cost, bind, tasks=tasks, layout={"lanes": kinds.lanes})
