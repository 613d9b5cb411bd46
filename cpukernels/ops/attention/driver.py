"""Flash attention's loops, which all algorithms share.

    for each item, key head, block of queries and split of the keys:        a task
        load the queries into panels, with row max = -inf and row sum = totals = 0
        for each block of keys that one of them can see:
            for each panel that can see one of them:                        one step of the softmax:
                scores  = queries @ keys.T, masked
                row max = max(row max, scores), and decay = exp(old row max - row max)
                row sum = decay * row sum + sum(exp(scores - row max))
                totals  = decay * totals + exp(scores - row max) @ values
        store totals / row sum, or all three if there are other splits
    merge the splits

A panel is the queries that one step takes: consecutive ones of one head or, if they are few, all
those of several heads that share a key head. Its matrices have a row for each, head after head.
Its state is its totals, row sums and row maxima. `flash`, `decode` and `scalar` differ only in the
step, which is called by address. So this file is compiled once for each type of arithmetic.

After each stretch of about ten blocks, a panel's state is added to its grand totals by compensated
summation, so no running sum grows with the context. Blocks and stretches are counted from key 0,
and splits depend on the sizes alone, so a query's bits depend on neither its panel nor the threads.
"""

import math
from typing import Any, NamedTuple

from cpukernels.jit.compiled import Static
from cpukernels.loops.axes import line_of, locate, matrices
from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Matrix, at, corner, present
from cpukernels.loops.staging import Buffer, Staged, in_buffer, stage_in
from cpukernels.ops.attention import softmax
from cpukernels.ops.attention.pages import mark_and_pages
from cpukernels.ops.attention.softmax import Attend, BlockMask, Rows, SoftmaxStep
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.simd import (
    Span,
    address_of,
    cast,
    cdiv,
    inline,
    maximum,
    minimum,
    round_up,
    traced,
    view,
)

UNBOUNDED = 1 << 61  # keys; more than any array holds
_FAR = 1 << 22  # beyond any distance within a block, and exact in float32
_ROWS, _HEADS, _PAGES, _BATCH = range(1, 5)  # in the table of axes, which starts with the columns


@inline
def flash_attention(task: int, workspace: Span, p: "AttentionParameters", call: "Call") -> None:
    """Attend from one block of queries to one split of their keys, a block of keys at a time."""
    task, split = divmod(task, p.splits.most)
    task, query_block = divmod(task, p.query_blocks)
    item, kv_head = divmod(task, p.kv_heads)
    length, pages = _sequence(p, call, item)
    start, share, splits = _cut(p, length)
    if split >= splits:
        return
    (queries, caches, mask, out, kept), width = _arrays_of(call, item), p.value_depth

    panels = minimum(p.panels - query_block * p.task_panels, p.task_panels)
    first = last = _panel(p, kv_head, query_block, 0, workspace)
    for i in range(panels):
        last = _panel(p, kv_head, query_block, i, workspace)
        _load_queries(p, last, queries)

    start += split * share
    start, stop = _in_window(p, length, first, last, start, minimum(start + share, length))
    for block in range(start - start % p.key_block, stop, p.key_block):
        end, stretch = block + p.key_block, block - block % p.stretch
        needed = maximum(block, start), minimum(end, stop)
        _find_rows(p, caches, kv_head, pages, block, needed, workspace)
        for i in range(panels):
            panel = _panel(p, kv_head, query_block, i, workspace)
            earliest, after = _in_window(p, length, panel, panel, start, stop)
            low, high = maximum(earliest, block), minimum(after, end)
            if low >= high:
                continue
            low, high, block_mask = _block_mask(p, call, panel, mask, length, low, high, workspace)
            if low < high:
                panel.attend(_step(p, panel, low - block, high - low, block_mask, workspace))
            first_stretch, last_block = earliest >= stretch, after <= end
            ends_stretch = last_block or end == stretch + p.stretch
            if ends_stretch and not (first_stretch and last_block):  # one stretch needs no sum
                rows = panel.heads * panel.queries
                softmax.add_stretch(p.element, panel.state, panel.grand, rows, width, last_block)

    copy = p.copy_out
    if splits > 1:
        copy, width, out = p.copy_state, width + softmax.STATISTICS, _partials(p, call, item, split)
    for i in range(panels):
        panel = _panel(p, kv_head, query_block, i, workspace)
        if splits == 1:
            if present(kept.first):
                statistics = corner(panel.state, 0, width)
                _copy_panel(p.copy_state, panel, softmax.STATISTICS, kept, 0, statistics, False)
            softmax.normalise(p.element, panel.state, panel.heads * panel.queries, width)
        _copy_panel(copy, panel, width, out, 0, panel.state, False)


@kernel
def parallel_attention(
    team: Team,
    p: "AttentionParameters",
    axes: Span,
    page_table: Span,
    positions: Span,
    q: Span,
    q_rotary: Span,
    k: Span,
    k_rotary: Span,
    v: Span,
    mask: Span,
    out: Span,
    statistics: Span,
) -> None:
    """Run all tasks, and then merge the splits.

    Only MLA has the rotary parts, and only a gradient needs each query's row sum and row max kept.
    """
    arrays = q, q_rotary, k, k_rotary, v, mask, out, statistics
    call = Call(axes, page_table, positions, arrays, shared_workspace(team))
    key_heads = p.items * p.kv_heads
    parallel(team, key_heads * p.query_blocks * p.splits.most, flash_attention, (p, call))
    if p.splits.most > 1:
        parallel(team, key_heads * p.group, _merge_splits, (p, call))


class Scoring(NamedTuple):
    """How a dot product becomes a score, and how far a query sees on each side of itself."""

    scale: Any  # a float; in a problem, None for the default
    softcap: float  # 0 for none
    left: int
    right: int


class CacheLayout(NamedTuple):
    """How a step reaches the keys, their rotary part or the values."""

    width: int
    addresses: int  # where in the workspace those of a block's rows go
    staged: Staged


class Splits(NamedTuple):
    """How a long context is shared among tasks. Their states meet in the shared workspace."""

    most: int
    least_keys: int
    row_stride: int  # in bytes; one query's states follow each other


class AttentionParameters(NamedTuple):
    """Holds all that is the same for every call with one plan, which `plan.py` makes."""

    element: Static[str]  # of the arithmetic
    size: int  # of an element
    items: int
    kv_heads: int
    group: int  # query heads for each key head
    queries: int
    value_depth: int
    page_size: int  # 0 if there are no pages
    table_width: int  # of the checked copy of the page table
    scoring: Scoring
    hiding: float  # see `BlockMask`
    panel_rows: int  # heads times queries, and padding
    panel_heads: int
    panel_queries: int
    panels_across: int  # the heads of a group
    panels: int  # of a key head
    task_panels: int  # in a block of queries
    query_blocks: int
    key_block: int
    stretch: int  # keys, in whole blocks
    splits: Splits
    panel_bytes: int  # each panel has a workspace of its own, at the start of the task's
    query_cells: int  # the elements of its queries, with their padding
    state: Buffer
    grand: Buffer  # the grand totals, laid out as the state
    steps: tuple[tuple[Attend, Buffer], ...]  # with its queries: for a full panel, and a short one
    caches: tuple[CacheLayout, ...]  # keys, rotary part, values
    scores: Buffer
    mask: Buffer
    copy_q: tuple[CopyBlock, ...]  # queries, rotary part
    copy_mask: CopyBlock  # null if there is no mask
    copy_state: CopyBlock
    copy_out: CopyBlock


# Finding the arrays


class Call(NamedTuple):
    """The arrays of one call."""

    axes: Span  # their strides along the columns, rows, heads and pages, and then the batch's axes
    page_table: Span  # with the lengths; see `pages.py`
    positions: Span  # see `BlockMask`
    arrays: tuple[Span, ...]
    partials: Span  # the states that splits leave


class Heads(NamedTuple):
    """One item of an array: a matrix for each head, and for each page if there are pages."""

    first: Matrix
    head_stride: int
    page_stride: int


@traced
def _head(heads: Heads, index: int) -> Matrix:
    return heads.first._replace(data=heads.first.data + index * heads.head_stride)


@traced
def _arrays_of(call: Call, item: int) -> tuple[Any, Any, Heads, Heads, Heads]:
    """Find one item's two parts of the queries, three caches, mask, result and statistics."""
    heads, pages = line_of(call.axes, _HEADS), line_of(call.axes, _PAGES)
    firsts = matrices(call.axes, locate(call.axes, _BATCH, item, call.arrays))
    each = tuple(Heads(first, heads[i], pages[i]) for i, first in enumerate(firsts, 1))
    return each[:2], each[2:5], each[5], each[6], each[7]


@inline
def _sequence(p: AttentionParameters, call: Call, item: int) -> tuple[int, Span]:
    """Find the number of keys, and the numbers of their pages if there are pages."""
    if p.page_size:
        return mark_and_pages(call.page_table, p.table_width, item)
    return line_of(call.axes, _ROWS)[0], call.page_table


@inline
def _find_rows(
    p: AttentionParameters,
    caches: Any,
    kv_head: int,
    pages: Span,
    block: int,
    needed: tuple[int, int],
    workspace: Span,
) -> None:
    """Write the addresses of a block's needed keys and values, a page at a time."""
    (start, stop), page_size = needed, p.page_size if p.page_size else UNBOUNDED
    for which in range(3):
        (width, offset, staged), cache = p.caches[which], caches[which]
        if which == 1 and not width:  # there is no rotary part
            continue
        addresses, head = view(workspace + offset, "int64") - block, _head(cache, kv_head)
        j, (entry, slot) = start, divmod(start, page_size)
        while j < stop:
            page, count = pages[entry] if p.page_size else 0, minimum(stop - j, page_size - slot)
            first = at(head, slot, 0) + page * cache.page_stride
            run = Matrix(first, head.row_stride, head.column_stride)
            shifted = workspace + (j - block) * staged.buffer.row_stride
            run = stage_in(staged, count, width, run, shifted)
            for i in range(count):
                addresses[j + i] = address_of(at(run, i, 0))
            j, entry, slot = j + count, entry + 1, 0


# Panels, and their way in and out of the workspace


class QueryPanel(NamedTuple):
    """The first head and query and how many of each, their step, and their matrices."""

    head: int
    heads: int
    query: int
    queries: int
    attend: Attend
    q: Matrix
    state: Matrix
    grand: Matrix


@inline
def _panel(
    p: AttentionParameters, kv_head: int, query_block: int, i: int, workspace: Span
) -> QueryPanel:
    """Find panel `i` of a block of queries."""
    down, across = divmod(query_block * p.task_panels + i, p.panels_across)
    head, query = across * p.panel_heads, down * p.panel_queries
    heads = minimum(p.group - head, p.panel_heads)
    queries = minimum(p.queries - query, p.panel_queries)
    attend, buffer = p.steps[0] if queries == p.panel_queries else p.steps[1]
    own = workspace + i * p.panel_bytes
    q, state, grand = in_buffer(buffer, own), in_buffer(p.state, own), in_buffer(p.grand, own)
    return QueryPanel(kv_head * p.group + head, heads, query, queries, attend, q, state, grand)


@inline
def _copy_panel(
    copy: CopyBlock, panel: QueryPanel, width: int, x: Heads, column: int, own: Matrix, inward: bool
) -> None:
    """Copy a panel's rows of `x`, from `column` on, into the matrix `own` or out of it."""
    runs, rows, row_stride = panel.heads, panel.queries, x.first.row_stride
    if rows == 1:  # the heads then form one matrix
        runs, rows, row_stride = 1, runs, x.head_stride
    for run in range(runs):
        start = at(_head(x, panel.head + run), panel.query, column)
        far, near = Matrix(start, row_stride, x.first.column_stride), corner(own, run * rows, 0)
        source, target = (far, near) if inward else (near, far)
        copy(rows, width, source, target)


@inline
def _load_queries(p: AttentionParameters, panel: QueryPanel, parts: Any) -> None:
    """Bring in the queries, scaled, and give them the state of having seen nothing."""
    for i in range(p.panel_bytes):  # the padding too: stale numbers might be subnormal, and slow
        panel.q.data[i] = 0
    for i in range(p.panel_rows):
        for state in (panel.state, panel.grand):
            at(state, i, p.value_depth + softmax.ROW_MAX, p.element)[0] = -math.inf
    for i in range(2 if p.caches[1].width else 1):
        own = corner(panel.q, 0, i * p.caches[0].width)
        _copy_panel(p.copy_q[i], panel, p.caches[i].width, parts[i], 0, own, True)
    softmax.apply_scale(at(panel.q, 0, 0, p.element), p.query_cells, p.scoring.scale)


# What a panel sees of a block


@traced
def _in_window(
    p: AttentionParameters, length: int, first: QueryPanel, last: QueryPanel, start: int, stop: int
) -> tuple[int, int]:
    """Narrow a range of keys to the windows of these two panels and of any between them."""
    offset = length - p.queries
    earliest, after = first.query - p.scoring.left, last.query + last.queries + p.scoring.right
    return maximum(offset + earliest, start), minimum(offset + after, stop)


@inline
def _block_mask(
    p: AttentionParameters,
    call: Call,
    panel: QueryPanel,
    mask: Heads,
    length: int,
    start: int,
    stop: int,
    workspace: Span,
) -> tuple[int, int, BlockMask]:
    """Drop the keys at either end that the mask hides from the whole panel, and mask the rest.

    Dropping saves a causal mask 22%. One shared row saves a mask for padding 13%, and seeing that
    nothing is left of it 7% more.
    """
    entries, matters = Matrix(call.positions, 0, 0), False  # a step reads these, and ignores them
    if p.copy_mask:
        entries, part = in_buffer(p.mask, workspace), panel
        same_heads = panel.heads == 1 or mask.head_stride == 0
        if same_heads and (panel.queries == 1 or mask.first.row_stride == 0):  # as for padding
            entries, part = Matrix(entries.data, 0, p.size), _first_row(panel)
        _copy_panel(p.copy_mask, part, stop - start, mask, start, entries, True)
        rows, entries = part.heads * part.queries, corner(entries, 0, -start)
        while start < stop and _hidden_from_all(p.element, entries, rows, stop - 1, p.hiding):
            stop -= 1
        while start < stop and _hidden_from_all(p.element, entries, rows, start, p.hiding):
            start += 1
        neutral, j = 1.0 if p.hiding == 0 else 0.0, start  # all that is left of a mask for padding
        while rows == 1 and j < stop and at(entries, 0, j, p.element)[0] == neutral:
            j += 1
        entries, matters = corner(entries, 0, start), j < stop
    position = length - p.queries + panel.query - start  # of the first query, from the first key
    earliest = maximum(position - p.scoring.left, -_FAR)
    latest = minimum(position + p.scoring.right, _FAR)
    partial = cast(matters | (earliest + panel.queries > 1) | (latest < stop - start - 1), "int64")
    return start, stop, BlockMask(partial, call.positions, earliest, latest, entries, p.hiding)


@traced
def _first_row(panel: QueryPanel) -> QueryPanel:
    return panel._replace(heads=1, queries=1)


@inline
def _hidden_from_all(element: Any, entries: Matrix, rows: int, j: int, hiding: float) -> bool:
    i = 0
    while i < rows and at(entries, i, j, element)[0] == hiding:
        i += 1
    return i == rows


@traced
def _step(
    p: AttentionParameters, panel: QueryPanel, skip: int, count: int, mask: Any, workspace: Span
) -> SoftmaxStep:
    """Gather the operands for `count` keys of the block, after the first `skip`."""
    keys, rotary, values = (Rows(workspace + (x.addresses + 8 * skip), x.width) for x in p.caches)
    own = panel.q, panel.state, in_buffer(p.scores, workspace)
    return SoftmaxStep(skip, count, keys, rotary, values, *own, p.scoring.softcap, mask)


# Splits of a long context


@inline
def _cut(p: AttentionParameters, length: int) -> tuple[int, int, int]:
    """Find a sequence's first visible key, the keys in a split, and the number of splits."""
    keys = minimum(length, p.queries + p.scoring.left)
    if p.splits.most == 1 or keys <= p.splits.least_keys:
        return length - keys, keys, 1
    share = round_up(maximum(cdiv(keys, p.splits.most), p.splits.least_keys), p.key_block)
    return length - keys, share, cdiv(keys, share)


@traced
def _partials(p: AttentionParameters, call: Call, item: int, split: int) -> Heads:
    """Find where a split leaves its states."""
    row = p.splits.most * p.splits.row_stride
    head = p.queries * row
    offset = item * p.kv_heads * p.group * head + split * p.splits.row_stride
    return Heads(Matrix(call.partials + offset, row, p.size), head, 0)


@inline
def _merge_splits(task: int, _: Span, p: AttentionParameters, call: Call) -> None:
    """Write one head's result, unless its sequence was too short to be split and has it already."""
    item, head = divmod(task, p.kv_heads * p.group)
    splits, width = _cut(p, _sequence(p, call, item)[0])[2], p.value_depth
    if splits > 1:
        firsts = _head(_partials(p, call, item, 0), head)
        for i in range(p.queries):
            states = Matrix(at(firsts, i, 0), p.splits.row_stride, p.size)
            softmax.merge(p.element, states, splits, width)
        _, _, _, out, kept = _arrays_of(call, item)
        if present(kept.first):
            p.copy_state(p.queries, softmax.STATISTICS, corner(firsts, 0, width), _head(kept, head))
        softmax.normalise(p.element, firsts, p.queries, width)
        p.copy_out(p.queries, width, firsts, _head(out, head))
