"""The kernel of `moe`. A pair is a token and one of its experts; each stage is one parallel loop.

    bucket     sort the pairs by expert, by counting
    gather     rows[n] = x[token of pair n]
    expand     hidden = silu(rows @ w_gate.T) * (rows @ w_up.T), a panel of columns at a time
    contract   rows = hidden @ w_down.T
    combine    out[token] = the sum of gate * rows[n] over the token's pairs, in their order

The gate's product never leaves L2. Tokens are taken in slabs, which bounds the workspace.
"""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.ops.index.segments import counting_sort
from cpukernels.ops.matmul.microkernel import Operands, no_epilogue
from cpukernels.ops.moe.groups import (
    Layer,
    Parts,
    cut_columns,
    list_batches,
    multiply_columns,
    multiply_part,
    ready_rows,
    task_of,
    weight_of,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.simd import (
    ALL,
    Span,
    fma,
    inline,
    lanes,
    load,
    minimum,
    size_of,
    splat,
    store,
    traced,
    view,
)
from cpukernels.simd.maths import silu

# `Moe.stages` has a bit for each, so that a benchmark can time them one by one.
GATHER, EXPAND, SWIGLU, CONTRACT, COMBINE = (1 << bit for bit in range(5))
EVERY_STAGE = GATHER | EXPAND | SWIGLU | CONTRACT | COMBINE
_TOKENS = 16  # in a task that only moves them


class Offsets(NamedTuple):
    """Where each of `Buffers` starts in the shared workspace."""

    starts: int
    order: int
    places: int
    batches: int
    rows: int
    hidden: int


class Moe(NamedTuple):
    """Sizes, and strides in bytes."""

    stages: int
    tokens: int
    slab: int  # tokens
    top: int  # experts for each token
    experts: int
    gate: Layer
    up: Layer  # with the same forms
    down: Layer
    offsets: Offsets
    row_stride: int
    hidden_stride: int
    gate_offset: int  # of the gate's product in a thread's workspace
    tasks: int


class Buffers(NamedTuple):
    """For one slab."""

    starts: Span  # of each expert's rows
    order: Span  # the pair in each row
    places: Span  # the row of each pair
    batches: Span
    rows: Matrix
    hidden: Matrix


@traced
def _buffers(workspace: Span, moe: Moe, x: Span) -> Buffers:
    *lists, rows, hidden = (workspace + offset for offset in moe.offsets)
    size = size_of(x.element)
    matrices = Matrix(rows, moe.row_stride, size), Matrix(hidden, moe.hidden_stride, size)
    return Buffers(*(view(each, "int64") for each in lists), *matrices)  # type: ignore[call-arg]


@traced
def _row(matrix: Matrix, i: int, model: Span) -> Any:
    return at(matrix, i, 0, model.element)


@traced
def _zero(model: Span) -> Any:
    return splat(0, model.element)


@traced
def _plain(a: Matrix, b: Matrix, c: Matrix) -> Operands:
    return Operands(a, b, c, no_epilogue())


@inline
def _gather(task: int, _: Span, moe: Moe, buffers: Buffers, tokens: int, x: Span) -> None:
    """Token by token, so that each is read from memory once. Rows are padded to whole vectors."""
    width = moe.up.k
    for token in range(task * _TOKENS, minimum((task + 1) * _TOKENS, tokens)):
        for pair in range(token * moe.top, (token + 1) * moe.top):
            row = _row(buffers.rows, buffers.places[pair], x)
            for j in range(0, width, lanes(x)):
                store(row, j, load(x + token * width, j, width - j))


@traced
def _swiglu_vector(gates: Span, ups: Span, j: int, live: Any) -> None:
    store(ups, j, silu(load(gates, j, live)) * load(ups, j, live), live)


@inline
def _swiglu(rows: int, columns: int, gate: Matrix, up: Matrix, model: Span) -> None:
    """In place of `up`."""
    whole = columns & -lanes(model)
    for i in range(rows):
        gates, ups = _row(gate, i, model), _row(up, i, model)
        for j in range(0, whole, lanes(model)):
            _swiglu_vector(gates, ups, j, ALL)
        if whole < columns:
            _swiglu_vector(gates, ups, whole, columns - whole)


@inline
def _expand(
    task: int,
    workspace: Span,
    moe: Moe,
    buffers: Buffers,
    parts: Parts,
    w_gate: Span,
    w_up: Span,
    x: Span,
) -> None:
    batch, form, first, end = task_of(moe.up, parts, task)
    a, size = corner(buffers.rows, batch.first, 0), buffers.rows.column_stride
    a = ready_rows(form, batch.rows, moe.up.k, a, workspace)
    b_gate, b_up = weight_of(moe.gate, w_gate, batch.group), weight_of(moe.up, w_up, batch.group)
    gate = Matrix(workspace + moe.gate_offset, form.nc * size, size)
    for j in range(first, end, form.nc):
        m, n, up = batch.rows, minimum(end - j, form.nc), corner(buffers.hidden, batch.first, j)
        if moe.stages & EXPAND:
            block = _plain(a, corner(b_gate, 0, j), gate)
            multiply_columns(form, m, n, moe.up.k, block, at(b_up, 0, j), workspace)
            block = _plain(a, corner(b_up, 0, j), up)
            multiply_columns(form, m, n, moe.up.k, block, at(b_gate, 0, j + n), workspace)
        if moe.stages & SWIGLU:
            _swiglu(m, n, gate, up, x)


@inline
def _contract(
    task: int, workspace: Span, moe: Moe, buffers: Buffers, parts: Parts, w_down: Span
) -> None:
    batch, form, first, end = task_of(moe.down, parts, task)
    a, c = corner(buffers.hidden, batch.first, 0), corner(buffers.rows, batch.first, 0)
    whole = _plain(a, weight_of(moe.down, w_down, batch.group), c)
    multiply_part(moe.down, form, batch.rows, first, end, whole, workspace)


@inline
def _combine(
    task: int, _: Span, moe: Moe, buffers: Buffers, tokens: int, gates: Span, out: Span
) -> None:
    width = moe.down.n
    for token in range(task * _TOKENS, minimum((task + 1) * _TOKENS, tokens)):
        for j in range(0, width, lanes(out)):
            total = _zero(out)
            for pair in range(token * moe.top, (token + 1) * moe.top):
                row = _row(buffers.rows, buffers.places[pair], out)
                total = fma(gates[pair], load(row, j), total)  # it may end in the row's padding
            if j + lanes(out) <= width:
                store(out + token * width, j, total)
            else:
                store(out + token * width, j, total, width - j)


@kernel
def run_experts(
    team: Team,
    moe: Moe,
    x: Span,
    gates: Span,
    experts: Span,
    w_gate: Span,
    w_up: Span,
    w_down: Span,
    out: Span,
) -> None:
    """All but the weights are C-contiguous, and `experts` has been checked."""
    buffers = _buffers(shared_workspace(team), moe, x)
    for first in range(0, moe.tokens, moe.slab):
        tokens = minimum(moe.tokens - first, moe.slab)
        pairs, runs = tokens * moe.top, (tokens + _TOKENS - 1) // _TOKENS
        ids = experts + first * moe.top
        counting_sort(ids, 8, pairs, moe.experts, buffers.starts, buffers.order)
        for row in range(pairs):
            buffers.places[buffers.order[row]] = row
        count = list_batches(buffers.starts, moe.experts, buffers.batches)

        if moe.stages & GATHER:
            parallel(team, runs, _gather, (moe, buffers, tokens, x + first * moe.up.k))
        if moe.stages & (EXPAND | SWIGLU):
            parts = cut_columns(moe.up, buffers.batches, count, moe.tasks)
            parallel(
                team, count * parts.count_each, _expand, (moe, buffers, parts, w_gate, w_up, x)
            )
        if moe.stages & CONTRACT:
            parts = cut_columns(moe.down, buffers.batches, count, moe.tasks)
            parallel(team, count * parts.count_each, _contract, (moe, buffers, parts, w_down))
        if moe.stages & COMBINE:
            targets = gates + first * moe.top, out + first * moe.down.n
            parallel(team, runs, _combine, (moe, buffers, tokens, targets[0], targets[1]))
