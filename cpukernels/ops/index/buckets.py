"""`buckets`: list each segment's rows by a counting sort, and then reduce segment by segment.

A segment's totals stay in L1 and are written once, however many segments there are. The sort is
stable, so the rows are combined in the order in which a scatter combines them.
"""

from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.index.bounds import Kinds, bind_check
from cpukernels.ops.index.combine import combine_row, kinds_of
from cpukernels.ops.index.rows import rows_ahead, rows_are_contiguous
from cpukernels.ops.index.segments import Segments, empty_total, finish_row
from cpukernels.ops.index.walk import wrapped
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    TARGET,
    Span,
    advance,
    inline,
    minimum,
    size_of,
    splat,
    stack,
    store,
    traced,
    view,
)

_TASKS_PER_THREAD = 8
# A row of totals up to this long has unrolled code: it pays even if some registers spill.
_SHORT_BYTES = TARGET.vector_bytes * 16
_GAP = 4096  # bytes between two threads' totals, or the prefetchers take lines from each other


@inline
def counting_sort(
    ids: Span, stride: int, count: int, groups: int, starts: Span, order: Span
) -> None:
    """List the places of checked ids: those of group g are `order[starts[g]:starts[g + 1]]`.

    `starts` has room for `groups + 2`. A group's cursor moves from its start to the next one's.
    """
    cursors = starts + 1
    for group in range(groups + 2):
        starts[group] = 0
    for i in range(count):
        cursors[wrapped(advance(ids, i * stride)[0], groups) + 1] += 1
    for group in range(groups):
        cursors[group + 1] += cursors[group]
    for i in range(count):
        group = wrapped(advance(ids, i * stride)[0], groups)
        order[cursors[group]] = i
        cursors[group] += 1


@inline
def first_group(starts: Span, groups: int, task: int, tasks: int) -> int:
    """Where a task begins, if all are to have equal work: one unit a group, and one an item."""
    wanted = (starts[groups] + groups) * task // tasks
    low, high = 0, groups
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if starts[middle] + middle < wanted else (low, middle)
    return low


def rows_of_values_are_contiguous(p: Segments) -> str | None:
    """The legality of `buckets`."""
    if p.width > 1 and p.update.columns.extent != p.width:
        return "the rows are not contiguous"
    return rows_are_contiguous(p.update)


class _Buckets(NamedTuple):
    totals: Any  # a `Static` `Totals`
    rows: int
    segments: int
    width: int
    row_stride: int
    tasks: int


@traced
def _totals_row(kinds: Kinds, workspace: Span, width: int) -> tuple[Span, Any]:
    """Where the totals are, and how many. A short row on the stack ends up in registers."""
    if not kinds.row_bytes:
        return view(workspace, kinds.table), width
    known = kinds.row_bytes // kinds.size
    return stack(kinds.table, known), known


@inline
def _task(
    task: int, workspace: Span, p: _Buckets, starts: Span, order: Span, values: Span, out: Span
) -> None:
    kinds = p.totals.kinds
    row, width = _totals_row(kinds, workspace, p.width)
    ahead = 2 * rows_ahead(width * kinds.dense_size)
    first = first_group(starts, p.segments, task, p.tasks)
    for segment in range(first, first_group(starts, p.segments, task + 1, p.tasks)):
        for j in range(0, width, kinds.lanes):
            store(row, j, splat(empty_total(kinds), kinds.table, kinds.lanes))
        for n in range(starts[segment], starts[segment + 1]):
            later = advance(values, order[minimum(n + ahead, p.rows - 1)] * p.row_stride)
            combine_row(kinds, width, row, advance(values, order[n] * p.row_stride), None, later)
        count = starts[segment + 1] - starts[segment]
        finish_row(p.totals, width, row, count, out + segment * width)


@kernel
def reduce_buckets(
    team: Team, p: _Buckets, starts: Span, order: Span, values: Span, out: Span
) -> None:
    """Tasks take runs of whole segments that have about the same number of rows."""
    parallel(team, p.tasks, _task, (p, starts, order, values, out))


class _Ids(NamedTuple):
    rows: int
    stride: int
    groups: int


@kernel
def sort_ids(_: Team, p: _Ids, ids: Span, starts: Span, order: Span) -> None:
    """A launch of its own, since threads that had to wait for it would go to sleep."""
    counting_sort(ids, p.stride, p.rows, p.groups, starts, order)


def buckets(p: Segments, _: Settings) -> Schedule:
    """The sort takes about ten cycles a row, and rows come slower out of order than in order."""
    kinds = kinds_of(p.update)
    row_bytes = p.width * size_of(kinds.table)
    if row_bytes <= _SHORT_BYTES and p.width % kinds.lanes == 0:
        kinds = kinds._replace(row_bytes=row_bytes)
    totals, private = p.totals(kinds), row_bytes + _GAP

    def bind(threads: int) -> Launch:
        check = bind_check(p.update.bounds, threads)
        sort = sort_ids.bind(
            _Ids(p.rows, p.id_stride, p.segments), (kinds.indices, "int64", "int64")
        )
        tasks = _TASKS_PER_THREAD * threads if threads > 1 else 1
        job = _Buckets(Static(totals), p.rows, p.segments, p.width, p.update.axes[-2].dense, tasks)
        elements = "int64", "int64", kinds.dense, totals.result
        run = reduce_buckets.bind(job, elements, threads, Workspace(private))

        def launch(values: Array, ids: Array, out: Array) -> None:
            check(ids)
            starts, order = np.empty(p.segments + 2, np.int64), np.empty(p.rows, np.int64)
            sort(ids, starts, order)
            run(starts, order, values, out)

        return launch

    cost = 26 * p.rows + 30 * p.segments + p.bytes / 2.5
    workspace = Workspace(private, 8 * (p.segments + 2 + p.rows))
    return Schedule(cost, bind, workspace, p.segments, {"lanes": kinds.lanes})
