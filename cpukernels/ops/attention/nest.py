"""The loops around a step, which all algorithms share.

for each item, key head, block of queries and split of the keys:        a task
    bring the queries into panels
    for each block of keys that one of them can see:
        find the rows of its keys and values
        for each panel that can see one of them:
            attend                                                      see `step.py`
            at the end of a stretch of blocks, add its state to its grand totals
    write the result, or the state if there are other splits
merge the splits

So no running sum grows with the context. Stretches are counted from key 0, as blocks are, so that a
query's bits do not depend on its panel.
"""

from typing import Any

from cpukernels.loops.matrix import Matrix
from cpukernels.ops.attention.operands import Context, item_of, locate, matrix_in, sequence_of
from cpukernels.ops.attention.panels import (
    Panel,
    begin,
    carry,
    copy_panel,
    fetch_mask,
    normalise,
    panel_at,
)
from cpukernels.ops.attention.parameters import Call, Nest
from cpukernels.ops.attention.splits import cut, merge, partials_of
from cpukernels.ops.attention.step import STATISTICS, Rows, Sight, Step, attend
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.simd import Span, cast, inline, maximum, minimum, traced, view

_FAR = 1 << 22  # beyond any distance within a block, and exact in float32


@traced
def _seen_by(nest: Nest, length: int, first: Panel, last: Panel, start: int, end: int) -> Any:
    """Of the keys from `start` to `end`, those in the windows of these panels or any between."""
    offset = length - nest.queries
    earliest, after = first.query - nest.left, last.query + last.queries + nest.right
    return maximum(offset + earliest, start), minimum(offset + after, end)


@traced
def _sight(
    nest: Nest, workspace: Span, panel: Panel, own: int, count: int, mask: Matrix, masks: bool
) -> Sight:
    """`own` is the first query's position, counted from the step's first key."""
    earliest, latest = maximum(own - nest.left, -_FAR), minimum(own + nest.right, _FAR)
    partial = masks | (earliest + panel.queries > 1) | (latest < count - 1)
    positions = workspace + nest.positions
    return Sight(cast(partial, "int64"), positions, earliest, latest, mask, nest.hiding)


@traced
def _step(nest: Nest, workspace: Span, panel: Panel, places: Any, sight: Sight) -> Step:
    """`places`: the block's first key, the first one located, and the panel's first and end."""
    block, start, low, high = places
    rows = (Rows(workspace + (x.addresses + 8 * (low - start)), x.width) for x in nest.sources)
    keys, rotary, values = rows
    scores = matrix_in(workspace, nest.scores)
    operands = keys, rotary, values, panel.q, panel.state, scores
    return Step(low - block, high - low, *operands, nest.softcap, sight)


@inline
def _task(index: int, workspace: Span, nest: Nest, call: Call) -> None:
    index, split = index // nest.splits.most, index % nest.splits.most
    index, first = index // nest.query_blocks, index % nest.query_blocks * nest.task_panels
    item, kv_head = index // nest.kv_heads, index % nest.kv_heads
    length, pages = sequence_of(call.geometry, call.page_table, item)
    start, share, splits = cut(nest, length)
    if split >= splits:
        return
    q, k, v, mask, rotary, out = item_of(call.arrays, call.geometry, nest.axes, item)
    context, caches = Context(kv_head, pages, nest.page_size), (k, rotary, v)

    positions, position = view(workspace + nest.positions, nest.element), 0
    for row in range(nest.forms[0].rows):
        positions[row] = position
        position = position + 1 if position + 1 < nest.panel_queries else 0
    slots = minimum(nest.panels - first, nest.task_panels)
    panel = leading = panel_at(nest, kv_head, first, 0, workspace)
    for slot in range(slots):
        panel = panel_at(nest, kv_head, first, slot, workspace)
        begin(nest, panel, q)

    start += split * share
    start, stop = _seen_by(nest, length, leading, panel, start, minimum(start + share, length))
    origin = start
    while start < stop:
        block, stretch_start = start - start % nest.key_block, start - start % nest.stretch
        end = minimum(block + nest.key_block, stop)
        ends_stretch = end == stretch_start + nest.stretch
        for i in range(3):
            if nest.sources[i].width or i != 1:  # there may be no rotary part
                locate(nest.sources[i], caches[i], context, start, end, workspace)
        for slot in range(slots):
            panel = panel_at(nest, kv_head, first, slot, workspace)
            earliest, after = _seen_by(nest, length, panel, panel, origin, stop)
            low, high = maximum(earliest, start), minimum(after, end)
            first_stretch, last_block = earliest >= stretch_start, after <= end
            carries = low < high and (not first_stretch if last_block else ends_stretch)
            entries, masks = matrix_in(workspace, nest.mask), False
            if nest.copy_mask and low < high:
                entries, low, high, masks = fetch_mask(nest, panel, mask, low, high, entries)
            if low < high:
                own = length - nest.queries + panel.query - low
                sight = _sight(nest, workspace, panel, own, high - low, entries, masks)
                attend(
                    panel.attend, _step(nest, workspace, panel, (block, start, low, high), sight)
                )
            if carries:
                carry(nest, panel, first_stretch, last_block)
        start = end

    copy, columns, target = nest.copy_out, nest.value_depth, out
    if splits > 1:
        copy, columns = nest.copy_state, columns + STATISTICS
        target = partials_of(nest, call, item, split)
    for slot in range(slots):
        panel = panel_at(nest, kv_head, first, slot, workspace)
        if splits == 1:
            normalise(nest.element, panel.state, panel.heads * panel.queries, columns)
        copy_panel(copy, panel, columns, target, 0, panel.state, False)


@kernel
def run_nest(
    team: Team,
    nest: Nest,
    geometry: Span,
    rotary: Span,
    page_table: Span,
    q: Span,
    k: Span,
    v: Span,
    mask: Span,
    out: Span,
) -> None:
    """Without pages, `page_table` is None."""
    call = Call(geometry, (q, k, v, mask, rotary, out), page_table, shared_workspace(team))
    key_heads = nest.items * nest.kv_heads
    parallel(team, key_heads * nest.query_blocks * nest.splits.most, _task, (nest, call))
    if nest.splits.most > 1:
        parallel(team, key_heads * nest.group, merge, (nest, call))
