"""The algorithms that move one cell for each index.

`naive` takes any strides. `lanes` checks a vector of indices at once, which leaves two loads and a
store for a cell; with the gather instruction, an Ice Lake took half as long again. `panels` reads
rows of a packed weight where they lie, so that a tied embedding needs no second copy.
"""

from typing import Any

from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import is_outside
from cpukernels.loops.matrix import at
from cpukernels.loops.vectors import AHEAD
from cpukernels.ops.index.driver import (
    Cells,
    IndexSchedule,
    Lookup,
    VisitBlock,
    fail,
    position_at,
    schedule,
)
from cpukernels.ops.index.plan import INDICES, Indexed, Kinds, kinds_of
from cpukernels.simd import (
    CORE,
    ELEMENTS,
    Span,
    Value,
    advance,
    cast,
    inline,
    load,
    maximum,
    minimum,
    pin_to_register,
    prefetch,
    size_of,
    traced,
)
from cpukernels.simd.compress import any_true

_LANES = 8
_CELLS_AHEAD = AHEAD // 8
_LINES_AHEAD = 24


@VisitBlock.routine()
def gather_naive(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Gather every cell in turn."""
    for i in range(rows):
        for j in range(columns):
            if not gather_cell(kinds, cells, i, j, lookup):
                return


@VisitBlock.routine()
def scatter_naive(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """`table[i, j, indices[i, j]] += dense[i, j]`, or another reduction."""
    for i in range(rows):
        for j in range(columns):
            position = position_at(kinds.indices, cells, i, j, lookup)
            if not is_outside(position - lookup.low, lookup.high - lookup.low):
                target = advance(at(cells.table, i, j, kinds.table), position * lookup.step)
                source = advance(at(cells.dense, i, j, kinds.dense), position * lookup.dense_step)
                target[0] = combined(kinds.reduce, target[0], source[0])


@inline
def gather_cell(kinds: Kinds, cells: Cells, i: int, j: int, lookup: Lookup) -> bool:
    """`dense[i, j] = table[i, j, indices[i, j]]`. Return whether the index is in range."""
    position = position_at(kinds.indices, cells, i, j, lookup)
    if is_outside(position, lookup.length):
        fail(lookup)
        return False
    source = advance(at(cells.table, i, j, kinds.table), position * lookup.step)
    at(cells.dense, i, j, kinds.dense)[0] = source[0]
    return True


@traced
def combined(reduce: str, old: Value, new: Value) -> Any:
    """Combine an update with a cell, or vectors of them. float64 on either side is kept."""
    element = "float64" if new.element == "float64" else old.element
    old, new = cast(old, element), cast(new, element)
    if reduce == "sum":
        return old | new if ELEMENTS[element].kind == "b" else old + new
    return new if reduce == "assign" else (maximum if reduce == "max" else minimum)(old, new)


@VisitBlock.routine()
def gather_lanes(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Gather `_LANES` cells at a time, and from a negative index on cell by cell.

    The hardware does not prefetch a row that is read in random order, so this does.
    """
    whole, ahead = columns & -_LANES, _CELLS_AHEAD // columns + 1
    for i in range(rows):
        indices, target = at(cells.indices, i, 0, kinds.indices), at(cells.dense, i, 0, kinds.dense)
        later, j = at(cells.table, i + ahead, 0, kinds.table), 0
        while j < whole:
            if any_true(is_outside(cast(load(indices, j, lanes=_LANES), "int64"), lookup.length)):
                break
            if CORE.prefetches_gathers:
                if j < lookup.length:
                    prefetch(later + j)
                prefetch(indices + (j + _CELLS_AHEAD))
                prefetch(target + (j + _CELLS_AHEAD))
            # Loading each index again is cheaper than taking it out of the vector.
            source, again = at(cells.table, i, j, kinds.table), pin_to_register(indices + j)
            _copy_cells(source, cells.table.column_stride, again, lookup.step, target + j)
            j += _LANES
        for rest in range(j, columns):
            if not gather_cell(kinds, cells, i, rest, lookup):
                return


@traced
def _copy_cells(source: Span, stride: int, indices: Span, step: int, target: Span) -> None:
    for lane in range(_LANES):
        target[lane] = advance(source, cast(indices[lane], "int64") * step)[0]
        source = advance(source, stride)


@VisitBlock.routine()
def gather_panels(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Gather from panels of `nr = kinds.lanes` columns, which lie `lookup.step` apart.

    Row j of the weight is column `j % nr` of panel `j // nr`, so each cell has its own cache line.
    """
    for i in range(rows):
        for j in range(columns):
            position = position_at(kinds.indices, cells, i, j, lookup)
            if is_outside(position, lookup.length):
                fail(lookup)
                return
            panel = advance(
                at(cells.table, i, j, kinds.table), position // kinds.lanes * lookup.step
            )
            source = panel + position % kinds.lanes
            prefetch(source + _LINES_AHEAD * kinds.lanes)
            at(cells.dense, i, j, kinds.dense)[0] = source[0]


def table_is_not_packed(p: Indexed) -> str | None:
    """`naive` is legal for any plain array."""
    return "the table is a packed weight" if p.panel else None


def naive(p: Indexed, _: Settings) -> IndexSchedule:
    """Plan `naive`: about three cycles a cell."""
    routine = scatter_naive if p.reduce else gather_naive
    return schedule(p, routine, kinds_of(p, lanes=1), 3 * (p.cells + p.rows) + p.bytes / 8)


def indices_are_contiguous(p: Indexed) -> str | None:
    """`lanes` is legal if the indices and the result have contiguous rows."""
    sizes = size_of(p.bounds.element), size_of(p.dense_element)
    if p.columns.strides[INDICES:] != sizes:
        return "the indices or the result are not contiguous along the last axis"
    return table_is_not_packed(p)


def lanes(p: Indexed, _: Settings) -> IndexSchedule:
    """Plan `lanes`: a cycle a cell, for the loads."""
    cost = p.cells + p.rows * (6 + 2 * (p.columns.extent % _LANES)) + p.bytes / 8
    return schedule(p, gather_lanes, kinds_of(p, _LANES), cost)


def table_is_packed(p: Indexed) -> str | None:
    """`panels` is legal for a packed weight."""
    return None if p.panel else "the table is not a packed weight"


def panels(p: Indexed, _: Settings) -> IndexSchedule:
    """Plan `panels`: a cache miss a cell, of which a dozen overlap."""
    kinds = Kinds(p.bounds.element, p.table_element, p.dense_element, lanes=p.panel)
    return schedule(p, gather_panels, kinds, 16 * p.cells)
