"""The kernel of `moe`. A pair is a token and one of its experts.

    bucket     sort the pairs by expert, by counting
    gather     rows[n] = x[token of pair n]
    expand     hidden = silu(rows @ w_gate.T) * (rows @ w_up.T), a panel of columns at a time
    contract   rows = hidden @ w_down.T
    combine    out[token] = the sum of gate * rows[n] over the token's pairs, in their order

Each stage after the first is one parallel loop. The gate's product never leaves L2. Tokens are
taken in slabs, which bounds the workspace.
"""

from typing import Any, NamedTuple

from cpukernels.jit.tracing import loop
from cpukernels.loops.copy import copy_bytes
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.staging import Buffer, in_buffer
from cpukernels.loops.tasks import parallel_range
from cpukernels.loops.vectors import for_vectors
from cpukernels.ops.index.segments import counting_sort
from cpukernels.ops.matmul.microkernel import Operands, no_epilogue
from cpukernels.ops.matmul.pack import pack_a
from cpukernels.ops.moe.grouped import (
    Batch,
    GroupedGemm,
    WeightStrides,
    list_batches,
    multiply_columns,
    multiply_part,
    parallel_parts,
    weight_of,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, shared_workspace
from cpukernels.simd import Span, Vector, fma, inline, lanes, load, minimum, splat, store, traced
from cpukernels.simd.maths import silu

# `MoeParameters.stages` has a bit for each, so that a benchmark can time them one by one.
GATHER, EXPAND, SWIGLU, CONTRACT, COMBINE = (1 << bit for bit in range(5))
EVERY_STAGE = GATHER | EXPAND | SWIGLU | CONTRACT | COMBINE
_TOKENS = 16  # the fewest in a task that only moves them


class Slab(NamedTuple):
    """Where a slab's arrays lie in the shared workspace. Lists are offsets, in int64s."""

    starts: int  # of each expert's rows
    order: int  # the pair in each row
    places: int  # the row of each pair
    batches: int
    rows: Buffer
    hidden: Buffer


class Gating(NamedTuple):
    """What the gate's product does not share with that of `w_up`."""

    strides: WeightStrides
    offset: int  # of its result in a thread's workspace


class MoeParameters(NamedTuple):
    """The sizes of a layer, and its products."""

    stages: int
    tokens: int
    slab_tokens: int
    top: int  # experts for each token
    experts: int
    slab: Slab
    gate: Gating
    up: GroupedGemm
    down: GroupedGemm


@kernel
def run_experts(
    team: Team,
    p: MoeParameters,
    x: Span,
    gates: Span,
    experts: Span,
    out: Span,
    w_gate: Span,
    w_up: Span,
    w_down: Span,
) -> None:
    """Run the five stages. All but the weights are C-contiguous, and `experts` has been checked."""
    shared, lists, top = shared_workspace(team), shared_workspace(team, "int64"), p.top
    starts, order, places = lists + p.slab.starts, lists + p.slab.order, lists + p.slab.places
    rows, hidden = in_buffer(p.slab.rows, shared), in_buffer(p.slab.hidden, shared)
    batches, token_bytes = lists + p.slab.batches, p.up.k * rows.column_stride
    for first in range(0, p.tokens, p.slab_tokens):
        tokens = minimum(p.tokens - first, p.slab_tokens)
        counting_sort(experts + first * top, 8, tokens * top, p.experts, starts, order)
        for row in range(tokens * top):
            places[order[row]] = row
        count, routes = list_batches(starts, p.experts, batches), _Routes(top, places, rows)

        if p.stages & GATHER:
            source = x + first * token_bytes
            parallel_range(team, tokens, _gather, (routes, source, token_bytes), _TOKENS)
        if p.stages & (EXPAND | SWIGLU):
            operands = p.gate, w_gate, w_up, rows, hidden, out, p.stages
            parallel_parts(team, p.up, batches, count, _expand, operands)
        if p.stages & CONTRACT:
            product = w_down, hidden, rows, no_epilogue()
            parallel_parts(team, p.down, batches, count, multiply_part, product)
        if p.stages & COMBINE:
            sums = routes, gates + first * top, out + first * p.down.n, p.down.n
            parallel_range(team, tokens, _combine, sums, _TOKENS)


class _Routes(NamedTuple):
    """Token t's pairs are in the rows `places[t * top : (t + 1) * top]`."""

    top: int
    places: Span
    rows: Matrix


@inline
def _gather(start: int, stop: int, _: Span, routes: _Routes, x: Span, nbytes: int) -> None:
    """Copy token by token, so that each is read from memory once."""
    for token in range(start, stop):
        for pair in range(token * routes.top, (token + 1) * routes.top):
            copy_bytes(x + token * nbytes, at(routes.rows, routes.places[pair], 0), nbytes)


@inline
def _expand(
    batch: Batch,
    first: int,
    end: int,
    workspace: Span,
    g: GroupedGemm,
    gating: Gating,
    w_gate: Span,
    w_up: Span,
    rows: Matrix,
    hidden: Matrix,
    model: Span,  # only its element type counts
    stages: int,
) -> None:
    """Compute some columns of a batch's hidden values. Each product prefetches for the next."""
    m, size = batch.rows, hidden.column_stride
    way = g.few if m <= g.few_rows else g.many
    a = pack_a(way.a, m, g.k, corner(rows, batch.first, 0), workspace)
    b_gate = weight_of(gating.strides, w_gate, batch.group)
    b_up = weight_of(g.strides, w_up, batch.group)
    gate = Matrix(workspace + gating.offset, way.columns * size, size)
    for j in range(first, end, way.columns):
        n, up = minimum(end - j, way.columns), corner(hidden, batch.first, j)
        if stages & EXPAND:
            for b, c, following in (
                (b_gate, gate, at(b_up, 0, j)),
                (b_up, up, at(b_gate, 0, j + n)),
            ):
                block = Operands(a, corner(b, 0, j), c, no_epilogue())
                multiply_columns(way, m, n, g.k, block, following, workspace)
        if stages & SWIGLU:
            for i in range(m):
                for_vectors(n, lanes(model), _swiglu_vector, gate, up, i, model)


@traced
def _swiglu_vector(j: int, live: Any, gate: Matrix, up: Matrix, i: int, model: Span) -> None:
    gates, ups = at(gate, i, 0, model.element), at(up, i, 0, model.element)
    store(ups, j, silu(load(gates, j, live)) * load(ups, j, live), live)


@inline
def _combine(
    start: int, stop: int, _: Span, routes: _Routes, gates: Span, out: Span, width: int
) -> None:
    """Add up each token's rows, weighted by its gates."""
    for token in range(start, stop):
        for_vectors(width, lanes(out), _combine_vector, routes, token, gates, out + token * width)


@traced
def _combine_vector(j: int, live: Any, routes: _Routes, token: int, gates: Span, out: Span) -> None:
    def add(pair: Any, total: Vector) -> Vector:
        row = at(routes.rows, routes.places[pair], 0, out.element)
        return fma(gates[pair], load(row, j), total)  # the load may end in the row's padding

    pairs = token * routes.top, (token + 1) * routes.top
    store(out, j, loop(*pairs, 1, add, splat(0, out.element)), live)
