"""Checking that indices are in range, before anything is written."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import CYCLES_PER_THREAD, Schedule
from cpukernels.ops.blocks.matrix import at
from cpukernels.ops.index.indexed import Bounds, Indexed
from cpukernels.ops.index.walk import (
    Cells,
    Lookup,
    axes_array,
    bind_walk,
    is_outside,
    most_tasks,
    position_at,
    visit_block,
    wrapped,
)
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.compiled import Routine
from cpukernels.runtime.kernel import Launch
from cpukernels.simd import load, native_lanes, size_of, splat
from cpukernels.simd.compress import any_true


class Kinds(NamedTuple):
    """What a routine is compiled for."""

    indices: str
    table: str = "uint8"
    dense: str = "uint8"
    reduce: str = ""
    lanes: int = 1
    row_bytes: int = 0  # if they are known

    @property
    def index_size(self) -> int:
        return size_of(self.indices)

    @property
    def size(self) -> int:
        return size_of(self.table)

    @property
    def dense_size(self) -> int:
        return size_of(self.dense)


@visit_block.routine()
def check_block(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Read only the indices."""
    whole = columns & -kinds.lanes if cells.indices.column_stride == kinds.index_size else 0
    for i in range(rows):
        row, failed = at(cells.indices, i, 0, kinds.indices), splat(False, "bool", kinds.lanes)
        for j in range(0, whole, kinds.lanes):
            positions = wrapped(load(row, j, lanes=kinds.lanes), lookup.length)
            failed |= is_outside(positions, lookup.length)
        if any_true(failed):
            lookup.failed[0] = 1
        for j in range(whole, columns):
            if is_outside(position_at(kinds.indices, cells, i, j, lookup), lookup.length):
                lookup.failed[0] = 1


def out_of_range(bounds: Bounds, indices: Array) -> IndexError:
    """The error, once a kernel has found that there is one."""
    lowest, highest = int(indices.min()), int(indices.max())
    index = highest if highest >= bounds.length else lowest
    where = f"axis {bounds.axis} with size {bounds.length}"
    return IndexError(f"{bounds.op}: index {index} is out of bounds for {where}")


def bind_check(bounds: Bounds, threads: int) -> Callable[[Array], None]:
    """A function that raises `IndexError` unless all of its indices are in range."""
    p = Indexed((), bounds.axes, bounds, 0, "uint8", "uint8")
    routine = check_block.address(Kinds(bounds.element, lanes=native_lanes("int64")))
    walk = bind_walk(p, routine, max(min(threads, p.cells // CYCLES_PER_THREAD), 1))
    axes = axes_array(p.axes)

    def check(indices: Array) -> None:
        failed = np.zeros(1, np.uint8)
        walk(axes, None, indices, None, failed)
        if failed[0]:
            raise out_of_range(bounds, indices)

    return check


def _bind_gather(p: Indexed, routine: int, threads: int) -> Launch:
    """A gather checks as it goes, which is enough for a result that the caller has not yet seen.

    A launch may bring its own `axes`, with other extents than those that were planned for.
    """
    walk, planned = bind_walk(p, routine, threads), axes_array(p.axes)
    checks_first = any(result.in_out or not p.cells for result in p.results)
    check = bind_check(p.bounds, threads) if checks_first else None

    def launch(table: Array, indices: Array, dense: Array, axes: Array = planned) -> None:
        if check:
            check(indices)
        failed = np.zeros(1, np.uint8)
        walk(axes, table, indices, dense, failed)
        if failed[0]:
            raise out_of_range(p.bounds, indices)

    return launch


def _bind_scatter(p: Indexed, routine: int, threads: int) -> Launch:
    """The indices must have been checked: one that is out of range belongs to no task."""
    walk, axes = bind_walk(p, routine, threads), axes_array(p.axes)
    return lambda table, indices, dense: walk(axes, table, indices, dense, None)


def walking(p: Indexed, routine: Routine, kinds: Kinds, cost: float) -> Schedule:
    """The schedule that runs a routine over all cells. It binds (table, indices, dense)."""
    bind = _bind_scatter if p.reduce else _bind_gather
    return Schedule(
        cost,
        lambda threads: bind(p, routine.address(kinds), threads),
        tasks=most_tasks(p),
        layout={"lanes": kinds.lanes},
    )
