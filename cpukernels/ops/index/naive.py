"""`naive`: one cell at a time, for any strides."""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import at
from cpukernels.ops.index.bounds import Kinds, walking
from cpukernels.ops.index.combine import combined, kinds_of
from cpukernels.ops.index.indexed import Indexed
from cpukernels.ops.index.walk import Cells, Lookup, fail, is_outside, position_at, visit_block
from cpukernels.simd import advance, inline


def table_is_not_packed(p: Indexed) -> str | None:
    """The legality of `naive`."""
    return "the table is a packed weight" if p.panel else None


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


@visit_block.routine()
def gather_naive(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Every cell in turn."""
    for i in range(rows):
        for j in range(columns):
            if not gather_cell(kinds, cells, i, j, lookup):
                return


@visit_block.routine()
def scatter_naive(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """`table[i, j, indices[i, j]] += dense[i, j]`, or another reduction."""
    for i in range(rows):
        for j in range(columns):
            position = position_at(kinds.indices, cells, i, j, lookup)
            if not is_outside(position - lookup.low, lookup.high - lookup.low):
                target = advance(at(cells.table, i, j, kinds.table), position * lookup.step)
                source = advance(at(cells.dense, i, j, kinds.dense), position * lookup.dense_step)
                target[0] = combined(kinds.reduce, target[0], source[0])


def naive(p: Indexed, _: Settings) -> Schedule:
    """About three cycles a cell."""
    routine = scatter_naive if p.reduce else gather_naive
    return walking(p, routine, kinds_of(p, lanes=1), 3 * (p.cells + p.rows) + p.bytes / 8)
