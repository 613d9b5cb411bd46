"""`panels`: rows of a packed weight, read where they lie. A tied embedding needs no second copy.

Row j of the weight is column `j % nr` of panel `j // nr`, so each of its cells is in a cache line
of its own.
"""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import at
from cpukernels.ops.index.bounds import Kinds, walking
from cpukernels.ops.index.indexed import Indexed
from cpukernels.ops.index.walk import Cells, Lookup, fail, is_outside, position_at, visit_block
from cpukernels.simd import advance, prefetch

_AHEAD = 24  # cells, and so cache lines


def table_is_packed(p: Indexed) -> str | None:
    """The legality of `panels`."""
    return None if p.panel else "the table is not a packed weight"


@visit_block.routine()
def gather_panels(kinds: Kinds, rows: int, columns: int, cells: Cells, lookup: Lookup) -> None:
    """Here `kinds.lanes` is `nr`, and `lookup.step` leads from one panel to the next."""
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
            prefetch(source + _AHEAD * kinds.lanes)
            at(cells.dense, i, j, kinds.dense)[0] = source[0]


def panels(p: Indexed, _: Settings) -> Schedule:
    """A cache miss a cell, of which a dozen overlap."""
    kinds = Kinds(p.bounds.element, p.table_element, p.dense_element, lanes=p.panel)
    return walking(p, gather_panels, kinds, 16 * p.cells)
