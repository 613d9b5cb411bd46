"""The algorithms of a scatter, and the steps around them: the check and the shadow.

`scalar` updates one cell for each index. In `rows`, one index updates a whole contiguous row, while
the same part of a later one is prefetched.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import is_outside
from cpukernels.loops.matrix import at
from cpukernels.loops.vectors import for_vectors, prefetch_range
from cpukernels.ops.index.driver import (
    Cells,
    Lookup,
    Method,
    Propose,
    VisitBlock,
    bind_check,
    position_at,
    rows_ahead,
    schedule,
)
from cpukernels.ops.index.plan import Indexed, Kinds, kinds_of, rows_are_contiguous
from cpukernels.runtime.arrays import Result
from cpukernels.runtime.launch import Launch, arguments, sequence, temporary
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    ALL,
    ELEMENTS,
    Span,
    Value,
    advance,
    cast,
    load,
    maximum,
    minimum,
    prefetch,
    stack,
    store,
    traced,
)

_CHUNK = 1024  # indices that a task sifts at a time


@VisitBlock.routine()
def scatter_scalar(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """`table[i, j, indices[i, j]] += dense[i, j]`, or another reduction."""
    for i in range(rows):
        for j in range(columns):
            if _is_mine(kinds, cells, i, j, lookup):
                target, source = _operands(kinds, cells, i, j, lookup)
                target[0] = _combined(kinds.reduce, target[0], source[0])


@VisitBlock.routine()
def scatter_rows(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Update the rows that this task owns.

    Listing them first spares a mispredicted branch: two threads are up to 1.4 times as fast for it.
    """
    mine, ahead = stack("int64", _CHUNK), 2 * rows_ahead(columns * kinds.dense_size)
    for first in range(0, rows, _CHUNK):
        count = 0
        for i in range(first, minimum(first + _CHUNK, rows)):
            mine[count] = i
            count += _is_mine(kinds, cells, i, 0, lookup)
        for n in range(count):
            target, source = _operands(kinds, cells, mine[n], 0, lookup)
            later = _operands(kinds, cells, mine[minimum(n + ahead, count - 1)], 0, lookup)
            combine_row(kinds, columns, target, source, later[0], later[1])


@traced
def _is_mine(kinds: Kinds, cells: Cells, i: int, j: int, lookup: Lookup) -> Any:
    position = position_at(kinds, cells, i, j, lookup)
    return ~is_outside(position - lookup.low, lookup.high - lookup.low)


@traced
def _operands(kinds: Kinds, cells: Cells, i: int, j: int, lookup: Lookup) -> tuple[Span, Span]:
    """Find the table's cell that an index names, and its update."""
    position = position_at(kinds, cells, i, j, lookup)
    target = advance(at(cells.table, i, j, kinds.table), position * lookup.step)
    return target, advance(at(cells.dense, i, j, kinds.dense), position * lookup.dense_step)


@traced
def combine_row(
    kinds: Kinds, columns: int, target: Span, source: Span, next_target: Any, next_source: Span
) -> None:
    """Update a contiguous row, and meanwhile fetch a later update's. `next_target` may be None."""

    def fetch(j: int, count: int) -> None:
        if next_target is not None:
            prefetch_range(next_target + j, count * kinds.size)
        prefetch(next_source + j)

    def step(j: int, live: Any) -> None:
        if live is ALL:
            fetch(j, kinds.lanes)
        old, new = (load(each, j, live, lanes=kinds.lanes) for each in (target, source))
        store(target, j, _combined(kinds.reduce, old, new), live)

    for_vectors(columns, kinds.lanes, step)
    fetch(columns - 1, 1)


@traced
def _combined(reduce: str, old: Value, new: Value) -> Any:
    """Combine an update with a cell, or vectors of them. float64 on either side is kept."""
    element = "float64" if new.element == "float64" else old.element
    old, new = cast(old, element), cast(new, element)
    if reduce == "sum":
        return old | new if ELEMENTS[element].kind == "b" else old + new
    return new if reduce == "assign" else (maximum if reduce == "max" else minimum)(old, new)


def cell_update(p: Indexed) -> Method:
    """Propose `scalar`: about three cycles a cell."""
    return Method(scatter_scalar, kinds_of(p, lanes=1), 3 * (p.cells + p.rows) + p.bytes / 8)


def row_update(p: Indexed) -> Method:
    """Propose `rows`."""
    return Method(scatter_rows, kinds_of(p), 16 * p.rows + p.bytes / 8)


class Scatter(NamedTuple):
    """Sums into a 16-bit target go through a float32 shadow of it, to be rounded only once.

    The copies to it and back move the cells that the indices name; the rest is never touched.
    """

    update: Indexed
    flops: int
    bytes: int
    exotic: bool
    copies: tuple[Indexed, ...] = ()
    shadow: int = 0  # cells
    results: tuple[Result, ...] = ()


def checked(propose: Propose, p: Scatter, _: Settings) -> Schedule:
    """Plan an algorithm, after the check of the indices and within any shadow."""
    update = schedule(propose, p.update)
    copies = [schedule(cell_update if rows_are_contiguous(x) else propose, x) for x in p.copies]

    def bind(threads: int) -> Launch:
        target, indices, values = arguments(3)
        check, run = bind_check(p.update.bounds, threads).on(indices), update.launch(threads)
        if not copies:
            return sequence(check, run)
        shadow, (widen, narrow) = temporary(4 * p.shadow), (each.launch(threads) for each in copies)
        steps = widen.on(shadow, indices, target), run.on(shadow, indices, values)
        return sequence(check, *steps, narrow.on(target, indices, shadow))

    cost = update.cost + sum(each.cost for each in copies)
    return Schedule(cost, bind, Workspace(shared=4 * p.shadow), update.tasks, update.layout)
