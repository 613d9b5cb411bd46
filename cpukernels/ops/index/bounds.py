"""Checking that indices are in range, before anything is written."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import CYCLES_PER_THREAD
from cpukernels.jit.compiled import Routine
from cpukernels.loops.matrix import at
from cpukernels.ops.index.indexed import Bounds, Indexed
from cpukernels.ops.index.walk import (
    Cells,
    Lookup,
    axes_array,
    bind_walk,
    fail,
    is_outside,
    most_tasks,
    position_at,
    visit_block,
    wrapped,
)
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.objects import Builtin, call_object, data_of, items_of, release
from cpukernels.simd import (
    address_of,
    atomic_load,
    load,
    native_lanes,
    size_of,
    span_at,
    splat,
    stack,
)
from cpukernels.simd.compress import any_true


class Kinds(NamedTuple):
    """What a routine is compiled for."""

    indices: str
    table: str = "uint8"
    dense: str = "uint8"
    reduce: str = ""
    lanes: int = 1
    row_bytes: int = 0  # if they are known
    level: int = 1  # of the cache that source rows are prefetched into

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
            fail(lookup)
        for j in range(whole, columns):
            if is_outside(position_at(kinds.indices, cells, i, j, lookup), lookup.length):
                fail(lookup)


def _raise_if_outside(bounds: Bounds, indices: Array) -> None:
    """After a failure has been counted, which may have been another thread's call's."""
    for index in (int(indices.max()), int(indices.min())) if indices.size else ():
        if not -bounds.length <= index < bounds.length:
            where = f"axis {bounds.axis} with size {bounds.length}"
            raise IndexError(f"{bounds.op}: index {index} is out of bounds for {where}")


_WALK, _AXES, _FAILURES, _RAISE = range(4)


@Builtin
def _walk_and_raise(state: int, arguments: int, count: int) -> int:
    """Of (table, indices, dense), and perhaps other axes than the plan's."""
    own, given, arrays = items_of(state), span_at(arguments, "int64"), stack("int64", 5)
    arrays[0], arrays[4] = given[3] if count > 3 else own[_AXES], own[_FAILURES]
    for i in range(3):
        arrays[1 + i] = given[i]
    failures = span_at(data_of(own[_FAILURES], 0), "int64")
    before = atomic_load(failures, 0)
    result = call_object(own[_WALK], address_of(arrays), 5)
    if result and atomic_load(failures, 0) != before:
        release(result)
        return call_object(own[_RAISE], address_of(given + 1), 1)
    return result


@_walk_and_raise.twin
def _walk_and_raise_in_python(state: tuple[Any, ...], *given: Any) -> None:
    walk, axes, failures, raise_if_outside = state
    before = failures[0]
    walk(given[3] if len(given) > 3 else axes, *given[:3], failures)
    if failures[0] != before:
        raise_if_outside(given[1])


def _bind_checking(p: Indexed, routine: int, threads: int) -> Launch:
    walk, failures = bind_walk(p, routine, threads), np.zeros(1, np.int64)
    return _walk_and_raise.bind(
        walk, axes_array(p.axes), failures, partial(_raise_if_outside, p.bounds)
    )


def bind_check(bounds: Bounds, threads: int) -> Callable[[Array], None]:
    """A function that raises `IndexError` unless all of its indices are in range."""
    p = Indexed((), bounds.axes, bounds, 0, "uint8", "uint8")
    routine = check_block.address(Kinds(bounds.element, lanes=native_lanes("int64")))
    walk = _bind_checking(p, routine, max(min(threads, p.cells // CYCLES_PER_THREAD), 1))
    return lambda indices: walk(None, indices, None)


def _bind_gather(p: Indexed, routine: int, threads: int) -> Launch:
    """A gather checks as it goes, which is enough for a result that the caller has not yet seen."""
    gather = _bind_checking(p, routine, threads)
    if not any(result.in_out or not p.cells for result in p.results):
        return gather
    check = bind_check(p.bounds, threads)

    def launch(table: Array, indices: Array, dense: Array) -> None:
        check(indices)
        gather(table, indices, dense)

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
