"""`lanes`: a vector of indices is checked at once, which leaves two loads and a store for a cell.

The cells are loaded one by one. With the gather instruction, an Ice Lake took half as long again.
"""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import at
from cpukernels.ops.index.bounds import Kinds, walking
from cpukernels.ops.index.combine import kinds_of
from cpukernels.ops.index.indexed import Indexed
from cpukernels.ops.index.naive import gather_cell, table_is_not_packed
from cpukernels.ops.index.walk import Cells, Lookup, is_outside, visit_block
from cpukernels.simd import (
    CORE,
    Span,
    advance,
    cast,
    load,
    pin_to_register,
    prefetch,
    size_of,
    traced,
)
from cpukernels.simd.compress import any_true

_LANES = 8
_AHEAD = 256  # cells
_PREFETCHES = CORE.prefetches_gathers


def indices_are_contiguous(p: Indexed) -> str | None:
    """The legality of `lanes`."""
    sizes = size_of(p.bounds.element), size_of(p.dense_element)
    if (p.columns.indices, p.columns.dense) != sizes:
        return "the indices or the result are not contiguous along the last axis"
    return table_is_not_packed(p)


@traced
def _copy_cells(source: Span, stride: int, indices: Span, step: int, target: Span) -> None:
    for lane in range(_LANES):
        target[lane] = advance(source, cast(indices[lane], "int64") * step)[0]
        source = advance(source, stride)


@visit_block.routine()
def gather_lanes(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """From a negative index on, a row goes cell by cell.

    The hardware does not prefetch a row that is read in random order, so this does.
    """
    whole, ahead = columns & -_LANES, _AHEAD // columns + 1
    for i in range(rows):
        indices, target = at(cells.indices, i, 0, kinds.indices), at(cells.dense, i, 0, kinds.dense)
        later, j = at(cells.table, i + ahead, 0, kinds.table), 0
        while j < whole:
            if any_true(is_outside(cast(load(indices, j, lanes=_LANES), "int64"), lookup.length)):
                break
            if _PREFETCHES:
                if j < lookup.length:
                    prefetch(later + j)
                prefetch(indices + (j + _AHEAD))
                prefetch(target + (j + _AHEAD))
            # Loading each index again is cheaper than taking it out of the vector.
            source, again = at(cells.table, i, j, kinds.table), pin_to_register(indices + j)
            _copy_cells(source, cells.table.column_stride, again, lookup.step, target + j)
            j += _LANES
        for rest in range(j, columns):
            if not gather_cell(kinds, cells, i, rest, lookup):
                return


def lanes(p: Indexed, _: Settings) -> Schedule:
    """A cycle a cell, for the loads."""
    cost = p.cells + p.rows * (6 + 2 * (p.columns.extent % _LANES)) + p.bytes / 8
    return walking(p, gather_lanes, kinds_of(p, _LANES), cost)
