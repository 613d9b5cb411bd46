"""`table`: a segment reduction as a scatter into a table of totals, which is then rounded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.index.bounds import bind_check
from cpukernels.ops.index.combine import kinds_of
from cpukernels.ops.index.indexed import Indexed, fewest_axes
from cpukernels.ops.index.naive import naive
from cpukernels.ops.index.segments import Segments, finish_row, identity
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace, aligned_empty
from cpukernels.simd import Span, size_of


class _Table(NamedTuple):
    totals: Any  # a `Static` `Totals`
    rows: int
    width: int


@kernel
def finish_table(_: Team, p: _Table, table: Span, counts: Span, out: Span) -> None:
    """Only a mean has counts."""
    for i in range(p.rows):
        count = counts[i] if p.totals.mean else 0
        finish_row(p.totals, p.width, table + i * p.width, count, out + i * p.width)


def through_table(
    scatter: Callable[[Indexed, Settings], Schedule], p: Segments, settings: Settings
) -> Schedule:
    """A mean's counts are a scatter of ones."""
    update, totals = scatter(p.update, settings), p.totals(kinds_of(p.update))
    element, cells = p.update.table_element, p.segments * p.width
    in_result = element == totals.result and not p.mean
    table_bytes, start = cells * size_of(element), identity(p.update.reduce, element)
    by_ids = fewest_axes((p.rows,), (0,), (p.id_stride,), (0,))
    counting = naive(Indexed((), by_ids, p.update.bounds, 8, "int64", "int64", "sum"), settings)

    def bind(threads: int) -> Launch:
        check, reduce = bind_check(p.update.bounds, threads), update.bind(threads)
        count, one = counting.bind(1) if p.mean else None, np.ones(1, np.int64)
        sizes = (p.segments, p.width) if p.mean else (1, cells)
        finish = None
        if not in_result:
            elements = element, "int64", totals.result
            finish = finish_table.bind(_Table(Static(totals), *sizes), elements)

        def launch(values: Array, ids: Array, out: Array) -> None:
            check(ids)
            table = out if in_result else aligned_empty(table_bytes).view(element)
            table.fill(start)
            reduce(table, ids, values)
            counts = np.zeros(p.segments, np.int64) if count else None
            if count:
                count(counts, ids, one)
            if finish:
                finish(table, counts, out)

        return launch

    # A table that L2 cannot hold is read and written from beyond it, at every update.
    missing = 1 - min(machine().l2 / 2 / max(table_bytes, 1), 1)
    cost = update.cost + counting.cost * p.mean + table_bytes / 4
    cost += missing * p.rows * p.width * size_of(element) / 4
    workspace = Workspace(shared=table_bytes * (not in_result) + 8 * p.segments * p.mean)
    return Schedule(cost, bind, workspace, update.tasks, update.layout)
