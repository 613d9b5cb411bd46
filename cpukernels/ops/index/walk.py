"""The loops that all gathers and scatters share.

The kernel cuts the work into tasks and walks the outer axes. It hands the two innermost to a
routine that it calls by address, and so is compiled once for all types and algorithms.

A scatter's tasks never write the same cell, and each takes its updates in the order of the
indices. So it needs no atomics, and gives the bits that one thread gives.
"""

from typing import Any, NamedTuple

import numpy as np

from cpukernels.jit.compiled import interface
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.index.indexed import Axis, Indexed
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, Value, atomic_add, cast, inline, traced, view

_TASKS_PER_THREAD = 4  # so that fast cores make up for slow ones
_FEWEST_COLUMNS = 256  # in a task: a part of a row is then wider than a vector or a cache line
_BY_OWNER = -1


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
    failures: Span  # an int64; see `fail`


@interface
def visit_block(routine: int, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Gather, scatter or check a block."""


@traced
def wrapped(index: Value, length: int) -> Any:
    """An index or a vector of them as int64, with a negative one counted from the end."""
    position = cast(index, "int64")
    return position + ((position >> 63) & length) if index.kind == "i" else position


@traced
def position_at(element: str, cells: Cells, i: int, j: int, lookup: Lookup) -> Any:
    """Where along the indexed axis cell (i, j) goes."""
    return wrapped(at(cells.indices, i, j, element)[0], lookup.length)


@traced
def is_outside(position: Value, length: int) -> Any:
    """As unsigned, a negative position is a huge one."""
    return cast(position, "uint64") >= cast(length, "uint64")


@traced
def fail(lookup: Lookup) -> None:
    """Count an index out of range. All calls of a plan share the count, which only rises."""
    atomic_add(view(lookup.failures, "int64"), 0, 1)


class Walk(NamedTuple):
    """How the work is cut."""

    routine: int
    axes: int
    tasks: int
    split: int  # the axis that the tasks share out, counted from the innermost; or `_BY_OWNER`
    length: int
    step: int
    dense_step: int


@traced
def _axis(axes: Span, number: int) -> Axis:
    return Axis(*(axes[4 * number + field] for field in range(4)))


@traced
def _moved(cells: Cells, axis: Axis, count: int) -> Cells:
    pairs = zip(cells, axis[1:], strict=True)
    return Cells(*(each._replace(data=each.data + count * stride) for each, stride in pairs))


@inline
def _task(task: int, _: Span, walk: Walk, axes: Span, cells: Cells, failures: Span) -> None:
    total = walk.length if walk.split == _BY_OWNER else axes[4 * walk.split]
    first, end = total * task // walk.tasks, total * (task + 1) // walk.tasks
    if walk.split == _BY_OWNER:
        lookup = Lookup(walk.length, walk.step, walk.dense_step, first, end, failures)
    else:
        lookup = Lookup(walk.length, walk.step, walk.dense_step, 0, walk.length, failures)
        cells = _moved(cells, _axis(axes, walk.split), first)
    columns = end - first if walk.split == 0 else axes[0]
    rows = end - first if walk.split == 1 else axes[4]
    blocks = 1 if rows and columns else 0
    for number in range(2, walk.axes):
        blocks *= end - first if walk.split == number else axes[4 * number]
    for block in range(blocks):
        here, rest = cells, block
        for number in range(2, walk.axes):
            extent = end - first if walk.split == number else axes[4 * number]
            here, rest = _moved(here, _axis(axes, number), rest % extent), rest // extent
        visit_block(walk.routine, rows, columns, here, lookup)


@kernel
def run_walk(
    team: Team, walk: Walk, axes: Span, table: Span, indices: Span, dense: Span, failures: Span
) -> None:
    """`axes` holds an `Axis` for each axis, innermost first."""
    columns, rows = _axis(axes, 0), _axis(axes, 1)
    cells = Cells(
        Matrix(table, rows.table, columns.table),
        Matrix(indices, rows.indices, columns.indices),
        Matrix(dense, rows.dense, columns.dense),
    )
    parallel(team, walk.tasks, _task, (walk, axes, cells, failures))


def axes_array(axes: tuple[Axis, ...]) -> Array:
    """The axes as `run_walk` reads them."""
    return np.array(axes[::-1], np.int64)


def _parts(p: Indexed) -> dict[int, int]:
    """The most tasks that each way to cut the work gives, best first."""
    parts = {}
    for number, axis in reversed(list(enumerate(p.axes[::-1]))):
        if axis.table or not p.reduce:  # along any other axis, a scatter may hit one cell twice
            parts[number] = axis.extent if number else axis.extent // _FEWEST_COLUMNS
    if p.reduce and not p.columns.indices:  # every task reads every index, so a row must repay it
        parts[_BY_OWNER] = p.bounds.length
    return parts or {_BY_OWNER: 1}


def most_tasks(p: Indexed) -> int:
    """For a `Schedule`."""
    return max(1, *_parts(p).values())


def bind_walk(p: Indexed, routine: int, threads: int) -> Launch:
    """A function of (axes, table, indices, dense, failures). A scatter has no failures."""
    parts, wanted = _parts(p), _TASKS_PER_THREAD * threads if threads > 1 else 1
    split = max(parts, key=lambda way: min(parts[way], wanted))
    tasks = max(min(parts[split], threads if split in (0, _BY_OWNER) else wanted), 1)
    walk = Walk(routine, len(p.axes), tasks, split, p.bounds.length, p.step, p.dense_step)
    return run_walk.bind(walk, ("int64", *["uint8"] * 4), threads)
