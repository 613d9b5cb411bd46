"""The algorithms of a segment reduction.

`table` is a scatter into a table of totals, which is then rounded. `buckets` lists each segment's
rows by a counting sort, and then reduces segment by segment: its totals stay in L1 and are written
once, however many segments there are. The sort is stable, so both combine rows in the same order.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import smaller
from cpukernels.jit.compiled import Static
from cpukernels.loops.axes import merge_axes
from cpukernels.loops.tasks import first_group, task_count
from cpukernels.loops.vectors import AHEAD, for_vectors
from cpukernels.ops.index.driver import Propose, bind_check, rows_ahead, schedule, wrapped
from cpukernels.ops.index.plan import DENSE, Indexed, Kinds, kinds_of, rows_are_contiguous
from cpukernels.ops.index.scatter import cell_update, combine_row
from cpukernels.runtime.arrays import Result, element_of
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments, sequence, temporary
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    ELEMENTS,
    TARGET,
    Span,
    advance,
    cast,
    inline,
    load,
    minimum,
    prefetch,
    size_of,
    splat,
    stack,
    store,
    traced,
    view,
)

# A row of totals up to this long has unrolled code, which saves up to a fifth even with spills.
_SHORT_BYTES = TARGET.vector_bytes * 16
_STRIP = 2048  # columns, whose totals stay in L1
_GAP = 4096  # bytes between two threads' totals, or the prefetchers take lines from each other


class SegmentParameters(NamedTuple):
    """Sizes, and strides in bytes."""

    kinds: Static[Kinds]
    segments: int
    width: int
    rows: int = 0
    row_stride: int = 0
    id_stride: int = 0
    tasks: int = 0


@kernel
def reduce_buckets(team: Team, p: SegmentParameters, values: Span, ids: Span, out: Span) -> None:
    """Sort the rows by id. Tasks then take runs of segments that have about as many rows."""
    starts = shared_workspace(team, "int64")
    order = starts + (p.segments + 2)
    counting_sort(ids, p.id_stride, p.rows, p.segments, starts, order)
    parallel(team, p.tasks, _task, (p, starts, order, values, out))


@inline
def _task(
    task: int,
    workspace: Span,
    p: SegmentParameters,
    starts: Span,
    order: Span,
    values: Span,
    out: Span,
) -> None:
    kinds = p.kinds
    first = first_group(starts, p.segments, task, p.tasks)
    end = first_group(starts, p.segments, task + 1, p.tasks)
    for left in range(0, p.width, _STRIP):
        row, width = _totals_row(kinds, workspace, minimum(p.width - left, _STRIP))
        strip, ahead = values + left, 2 * rows_ahead(width * kinds.dense_size)
        for segment in range(first, end):
            _start_row(kinds, width, row)
            for n in range(starts[segment], starts[segment + 1]):
                later = advance(strip, order[minimum(n + ahead, p.rows - 1)] * p.row_stride)
                combine_row(kinds, width, row, advance(strip, order[n] * p.row_stride), None, later)
            count = starts[segment + 1] - starts[segment]
            _finish_row(kinds, width, row, count, out + (segment * p.width + left))


@traced
def _totals_row(kinds: Kinds, workspace: Span, width: int) -> tuple[Span, Any]:
    """Where the totals are, and how many. A short row on the stack ends up in registers."""
    if not kinds.row_bytes:
        return view(workspace, kinds.table), width
    known = kinds.row_bytes // kinds.size
    return stack(kinds.table, known), known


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


@kernel
def start_table(_: Team, p: SegmentParameters, table: Span) -> None:
    """Give each cell the total of an empty segment."""
    _start_row(p.kinds, p.segments * p.width, table)


@kernel
def finish_table(_: Team, p: SegmentParameters, table: Span, counts: Span, out: Span) -> None:
    """Round the totals into the result. Only a mean has counts."""
    for i in range(p.segments):
        count = counts[i] if p.kinds.mean else 0
        _finish_row(p.kinds, p.width, table + i * p.width, count, out + i * p.width)


@traced
def _start_row(kinds: Kinds, width: int, row: Span) -> None:
    """Fill a row with the total of an empty segment."""
    kind, _, register = ELEMENTS[kinds.table]
    ends: Any = (False, True) if kind == "b" else (-math.inf, math.inf)
    if kind in "iu":
        ends = np.iinfo(kinds.table).min, np.iinfo(kinds.table).max
    empty = cast({"sum": 0, "max": ends[0], "min": ends[1]}[kinds.reduce], register)
    totals = splat(empty, kinds.table, kinds.lanes)
    for_vectors(width, kinds.lanes, lambda j, live: store(row, j, totals, live))


@traced
def _finish_row(kinds: Kinds, width: int, row: Span, count: int, out: Span) -> None:
    """Round a segment's totals into the result."""

    def step(j: int, live: Any) -> None:
        prefetch(advance(out + j, AHEAD // 2))  # a tenth faster, with many short segments
        total = load(row, j, live, lanes=kinds.lanes)
        store(out, j, total / count if kinds.mean else total, live)

    for_vectors(width, kinds.lanes, step)


class Segments(NamedTuple):
    """A scatter of the values into a C-contiguous table of totals, one row for each segment."""

    results: tuple[Result, ...]
    update: Indexed
    rows: int  # of the values
    id_stride: int
    mean: bool
    exotic: bool = False

    @property
    def segments(self) -> int:
        return self.update.bounds.length

    @property
    def width(self) -> int:
        return math.prod(self.results[0].shape[1:])

    @property
    def flops(self) -> int:
        return self.rows * self.width

    @property
    def bytes(self) -> int:
        row = self.width * size_of(self.update.dense_element) + size_of(self.update.bounds.element)
        return self.rows * row + self.segments * self.width * self.results[0].dtype.itemsize

    @property
    def result_element(self) -> str:
        return element_of(self.results[0].dtype) or ""


def through_table(propose: Propose, p: Segments, _: Settings) -> Schedule:
    """Plan a scatter into a table of totals. A mean's counts are a scatter of ones."""
    update, kinds = schedule(propose, p.update), kinds_of(p.update)
    element, cells = p.update.table_element, p.segments * p.width
    in_result, table_bytes = element == p.result_element and not p.mean, cells * size_of(element)
    by_ids = merge_axes((p.rows,), (0,), (p.id_stride,), (0,), least=2)
    tally = Indexed((), by_ids, p.update.bounds, 8, "int64", "int64", "sum")
    counting = schedule(cell_update, tally)

    def start(kinds: Kinds, count: int) -> Launch:
        return start_table.bind(SegmentParameters(Static(kinds), 1, count), [kinds.table])

    def bind(threads: int) -> Launch:
        values, ids, out = arguments(3)
        table = out if in_result else temporary(table_bytes)
        counts = temporary(8 * p.segments * p.mean)
        steps = [
            bind_check(p.update.bounds, threads).on(ids),
            start(kinds, cells).on(table),
            update.launch(threads).on(table, ids, values),
        ]
        if p.mean:
            steps.append(start(kinds_of(tally), p.segments).on(counts))
            steps.append(counting.launch(1).on(counts, ids, np.ones(1, np.int64)))
        if not in_result:
            sizes = (p.segments, p.width) if p.mean else (1, cells)
            parameters = SegmentParameters(Static(kinds._replace(mean=p.mean)), *sizes)
            finish = finish_table.bind(parameters, (element, "int64", p.result_element))
            steps.append(finish.on(table, counts, out))
        return sequence(*steps)

    # A table that L2 cannot hold is read and written from beyond it, at every update.
    missing = 1 - min(machine().l2 / 2 / max(table_bytes, 1), 1)
    cost = update.cost + counting.cost * p.mean + table_bytes / 4
    cost += missing * p.rows * p.width * size_of(element) / 4
    workspace = Workspace(shared=table_bytes * (not in_result) + 8 * p.segments * p.mean)
    return Schedule(cost, bind, workspace, update.tasks, update.layout)


def rows_of_values_are_contiguous(p: Segments) -> str | None:
    """`buckets` is legal if each row of the values is contiguous."""
    if p.width > 1 and p.update.columns.extent != p.width:
        return "the rows are not contiguous"
    return rows_are_contiguous(p.update)


def buckets(p: Segments, _: Settings) -> Schedule:
    """Plan `buckets`. The sort takes about ten cycles a row, and rows come slower out of order."""
    kinds = kinds_of(p.update)._replace(mean=p.mean)
    row_bytes = p.width * size_of(kinds.table)
    if row_bytes <= _SHORT_BYTES and p.width % kinds.lanes == 0:
        kinds = kinds._replace(row_bytes=row_bytes)
    totals = smaller(p.width, _STRIP) * kinds.size
    workspace = Workspace(totals + _GAP, 8 * (p.segments + 2 + p.rows))

    def bind(threads: int) -> Launch:
        sizes = p.segments, p.width, p.rows, p.update.axes[-2].strides[DENSE], p.id_stride
        parameters = SegmentParameters(Static(kinds), *sizes, task_count(threads))
        elements = kinds.dense, kinds.indices, p.result_element
        check = bind_check(p.update.bounds, threads).on(arguments(2)[1])
        return sequence(check, reduce_buckets.bind(parameters, elements, threads, workspace))

    cost = 26 * p.rows + 30 * p.segments + p.bytes / (2.5 if p.bytes > machine().l2 else 6)
    return Schedule(cost, bind, workspace, p.segments, {"lanes": kinds.lanes})
