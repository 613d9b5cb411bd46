"""Flash attention's gradient: the weights are computed anew, a block at a time, and never stored.

    for each item, key head and split of the keys:                        a task
        for each block of keys:
            for each head of the group, and each block of queries that can see one of them:
                weights = exp(queries @ keys.T - row max) / row sum       from the forward pass
                dscores = weights * (dy @ values.T - delta)               delta = sum(dy * y)
                dvalues += weights.T @ dy
                dkeys   += dscores.T @ queries
                dq      += dscores @ keys

Each product is a loop around the matmul's micro-kernel. A task alone writes its keys' gradients,
and each split has a `dq` of its own for the caller to add up, so there are no atomics.

A hidden key's weight and dscore are -0.0, which no others are. Where a block holds a NaN or an
infinity, the last three products skip those terms, so that it reaches only what can see it.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.cost import FMAS, coarse
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static, store_record
from cpukernels.jit.tracing import loop, once_if, when
from cpukernels.loops.axes import Axis, axes_table, line_of, locate, matrices, moved
from cpukernels.loops.copy import Conversion, CopyBlock, convert_block
from cpukernels.loops.matrix import Matrix, absent, at, corner, flipped, present
from cpukernels.loops.staging import Arena, in_buffer
from cpukernels.loops.vectors import fold_vectors, for_vectors
from cpukernels.ops.attention import softmax
from cpukernels.ops.attention.api import ALGORITHMS, analyse_dense
from cpukernels.ops.attention.driver import UNBOUNDED, Scoring
from cpukernels.ops.attention.growing import argument
from cpukernels.ops.attention.plan import Attention, copy_from
from cpukernels.ops.attention.scalar import scalar
from cpukernels.ops.attention.softmax import ROW_MAX, ROW_SUM, STATISTICS, BlockMask
from cpukernels.ops.matmul.microkernel import (
    NO_ACTIVATION,
    Epilogue,
    MicroKernel,
    Operands,
    Tile,
    micro_kernel,
    operands_at,
)
from cpukernels.ops.matmul.prefetch import Lookahead, Prefetcher, lookahead_slot
from cpukernels.runtime.arrays import Array, Result, broadcast_strides, result_for, result_like
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, Table
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    Span,
    cast,
    cdiv,
    fma,
    inline,
    iota,
    lanes,
    load,
    maximum,
    minimum,
    native_lanes,
    reduce_sum,
    round_up,
    select,
    size_of,
    splat,
    store,
    traced,
)
from cpukernels.simd.maths import tanh
from cpukernels.simd.maths.floats import bits_of

_QUERIES, _KEYS = 48, 128  # in a block
_ENOUGH_TASKS, _MOST_SPLITS = 16, 8  # whatever the thread count; each split takes the memory of q
_HEADS, _BATCH = 2, 3  # in the table of axes, after the columns and the rows


class Arrays(NamedTuple):
    """One head of each array. The gradients have the arithmetic's type, and contiguous rows."""

    q: Matrix
    dy: Matrix
    statistics: Matrix
    delta: Matrix
    mask: Matrix  # this and the next may be absent
    dmask: Matrix
    dq: Matrix
    k: Matrix
    v: Matrix
    dk: Matrix
    dv: Matrix


class Blocks(NamedTuple):
    """The matrices in a task's workspace. The queries and `keys` are scaled."""

    queries: Any
    dy: Any
    keys: Any
    keys_t: Any
    values_t: Any
    dkeys: Any
    dvalues: Any
    weights: Any
    dscores: Any
    mask: Any


class Copies(NamedTuple):
    """They convert each input to the arithmetic's type."""

    q: CopyBlock
    dy: CopyBlock
    k: CopyBlock
    v: CopyBlock
    mask: CopyBlock
    plain: CopyBlock  # within that type


class Parameters(NamedTuple):
    """Holds all that is the same for every call with one plan."""

    element: Static[str]
    key_heads: int  # of all items
    kv_heads: int
    group: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    splits: int
    split_stride: int  # of `dq`
    scoring: Scoring
    hiding: float
    mr: int
    nr: int
    by_rows: MicroKernel  # for an A that has contiguous rows
    by_columns: MicroKernel
    copy: Copies
    blocks: Blocks


@kernel
def attention_gradients(
    team: Team,
    p: Parameters,
    axes: Span,
    q: Span,
    dy: Span,
    statistics: Span,
    delta: Span,
    mask: Span,
    dmask: Span,
    dq: Span,
    k: Span,
    v: Span,
    dk: Span,
    dv: Span,
) -> None:
    """Run all tasks. `dmask` has an entry for each score, and starts as zeros."""
    spans = q, dy, statistics, delta, mask, dmask, dq, k, v, dk, dv
    parallel(team, p.key_heads * p.splits, _task, (p, axes, spans))


@inline
def _task(task: int, workspace: Span, p: Parameters, axes: Span, spans: Any) -> None:
    task, split = divmod(task, p.splits)
    item, kv_head = divmod(task, p.kv_heads)
    b, offset, copy = _in_workspace(p.blocks, workspace), p.keys - p.queries, p.copy.plain
    heads = range(kv_head * p.group, (kv_head + 1) * p.group)
    for head in heads:
        _zero(p, p.queries, p.depth, _arrays(p, axes, spans, item, head, kv_head, split).dq)
    for start in range(split * _KEYS, p.keys, p.splits * _KEYS):
        own, n = _arrays(p, axes, spans, item, 0, kv_head, split), minimum(p.keys - start, _KEYS)
        p.copy.k(n, p.depth, corner(own.k, start, 0), b.keys)
        copy(p.depth, n, flipped(b.keys), b.keys_t)
        p.copy.v(p.value_depth, n, flipped(corner(own.v, start, 0)), b.values_t)
        _scale(p, n, b.keys)
        keys_are_finite = _is_finite(p, n, p.depth, b.keys)
        _zero(p, n, p.depth, b.dkeys)
        _zero(p, n, p.value_depth, b.dvalues)
        earliest = maximum(start - offset - p.scoring.right, 0)
        after = minimum(start + n - offset + p.scoring.left, p.queries)
        for head in heads:
            a = _arrays(p, axes, spans, item, head, kv_head, split)
            for i in range(earliest, after, _QUERIES):
                m = minimum(after - i, _QUERIES)
                low = maximum(offset + i - p.scoring.left - start, 0) // p.nr * p.nr
                high = minimum(round_up(offset + i + m + p.scoring.right - start, p.nr), n)
                rows, columns = _from_query(a, i, start + low), _from_key(b, low)
                _step(p, rows, columns, m, high - low, offset + i - start - low, keys_are_finite)
        copy(n, p.depth, b.dkeys, corner(own.dk, start, 0))
        copy(n, p.value_depth, b.dvalues, corner(own.dv, start, 0))


@inline
def _step(
    p: Parameters, a: Arrays, b: Blocks, m: int, n: int, position: int, keys_are_finite: bool
) -> None:
    """Take m queries and n keys. The first query lies `position` keys after the first key."""
    earliest, latest = position - p.scoring.left, position + p.scoring.right
    partial = present(a.mask) or earliest + m > 1 or latest < n - 1
    if present(a.mask):
        p.copy.mask(m, n, a.mask, b.mask)
        if _hides_all(p, m, n, b.mask):
            return
    p.copy.q(m, p.depth, a.q, b.queries)
    p.copy.dy(m, p.value_depth, a.dy, b.dy)
    _scale(p, m, b.queries)
    _multiply(p, m, n, p.depth, b.queries, b.keys_t, b.weights, False)
    _multiply(p, m, n, p.value_depth, b.dy, b.values_t, b.dscores, False)
    reach = maximum(earliest, -_QUERIES), minimum(latest, _KEYS)
    mask = BlockMask(1, b.mask.data, reach[0], reach[1], b.mask, p.hiding)
    for i in range(m):
        if partial or p.scoring.softcap:
            _weigh_row(p, a, b, i, n, mask)
        else:
            _weigh_row(p, a, b, i, n, None)
    _add_seen(p, partial, n, p.value_depth, m, flipped(b.weights), b.dy, b.dvalues)
    _add_seen(p, partial, n, p.depth, m, flipped(b.dscores), b.queries, b.dkeys)
    _add_seen(p, partial and not keys_are_finite, m, p.depth, n, b.dscores, b.keys, a.dq)


@inline
def _add_seen(
    p: Parameters, may_hide: bool, m: int, n: int, k: int, a: Matrix, b: Matrix, c: Matrix
) -> None:
    """Compute `c += a @ b`, in which a hidden key's -0.0 must not meet a NaN or an infinity."""
    if not may_hide or _is_finite(p, k, n, b):
        _multiply(p, m, n, k, a, b, c, True)
        return
    for i in range(m):
        for j in range(k):
            if not _is_hidden(at(a, i, j, p.element)[0]):
                _add_row(p, n, corner(a, i, j), corner(b, j, 0), corner(c, i, 0))


@traced
def _weigh_row(p: Any, a: Arrays, b: Blocks, i: int, n: int, mask: BlockMask | None) -> None:
    """Turn a query's scores into weights, and their gradients into those of the scores."""
    statistics, delta = at(a.statistics, i, 0, p.element), at(a.delta, i, 0, p.element)[0]
    row_max = splat(statistics[ROW_MAX], p.element)
    inverse, softcap = softmax.reciprocal(statistics[ROW_SUM]), p.scoring.softcap
    weights, dscores = at(b.weights, i, 0, p.element), at(b.dscores, i, 0, p.element)

    def plain(j: Any, _: None) -> None:
        weight = softmax.weight(load(weights, j), row_max) * inverse
        store(weights, j, weight)
        store(dscores, j, weight * (load(dscores, j) - delta))

    def general(j: Any, _: None) -> None:
        assert mask is not None
        score, slope = load(weights, j), splat(1, p.element)
        score, slope = once_if(softcap != 0, lambda x: _capped(x[0], softcap), (score, slope))
        distance, entry = (
            iota(p.element) + cast(j - i, p.element),
            load(at(b.mask, i, j, p.element)),
        )
        weight = softmax.weight(softmax.masked(mask, score, distance, entry), row_max) * inverse
        is_seen = softmax.visible(mask, distance, entry)
        dscore = select(is_seen, weight * (load(dscores, j) - delta), 0)
        store(weights, j, select(is_seen, weight, -0.0))
        store(dscores, j, select(is_seen, dscore * slope + 0.0, -0.0))
        with when(present(a.dmask)):
            store(at(a.dmask, i, 0, p.element), j, dscore, n - j)

    loop(0, n, row_max.lanes, plain if mask is None else general, None)


@traced
def _capped(score: Any, softcap: float) -> Any:
    """Give `softmax.capped`, and its derivative."""
    squeezed = tanh(score * (1 / softcap))
    return squeezed * softcap, fma(-squeezed, squeezed, 1)


@inline
def _multiply(
    p: Parameters, m: int, n: int, k: int, a: Matrix, b: Matrix, c: Matrix, adds: bool
) -> None:
    """Compute `c = a @ b` or `c += a @ b`, a column of tiles at a time."""
    whole = Operands(a, b, c, Epilogue(absent(), c if adds else absent(), 0, NO_ACTIVATION))
    idle = lookahead_slot()  # all is in cache already
    store_record(idle, 0, Lookahead(b.data, 0, 0, 0, 0))
    multiply = p.by_rows if a.column_stride == b.column_stride else p.by_columns
    for j in range(0, n, p.nr):
        for i in range(0, m, p.mr):
            rows, columns = minimum(m - i, p.mr), minimum(n - j, p.nr)
            multiply(rows, columns, k, operands_at(whole, i, j), Prefetcher(idle, 0))


@traced
def _add_row(p: Any, n: int, factor: Matrix, row: Matrix, sums: Matrix) -> None:
    a, x, y = (at(each, 0, 0, p.element) for each in (factor, row, sums))

    def add(j: Any, live: Any) -> None:
        store(y, j, fma(load(x, j, live), a[0], load(y, j, live)), live)

    for_vectors(n, native_lanes(p.element), add)


@traced
def _is_hidden(weight: Any) -> Any:
    return (weight == 0) & (bits_of(weight) < 0)


@traced
def _fold_block(p: Any, m: int, n: int, x: Matrix, fill: Any, term: Any) -> Any:
    """Whether the terms of all vectors of a block are 0."""

    def row(i: Any, total: Any) -> Any:
        cells = at(x, i, 0, p.element)
        return fold_vectors(
            n, total.lanes, lambda j, live, s: s + term(load(cells, j, live, fill)), total
        )

    return reduce_sum(loop(0, m, 1, row, splat(0, p.element))) == 0


@traced
def _is_finite(p: Any, m: int, n: int, x: Matrix) -> Any:
    return _fold_block(p, m, n, x, 0, lambda y: y - y)


@traced
def _hides_all(p: Any, m: int, n: int, mask: Matrix) -> Any:
    return _fold_block(p, m, n, mask, p.hiding, lambda y: cast(y != p.hiding, p.element))


@inline
def _zero(p: Parameters, m: int, n: int, x: Matrix) -> None:
    for i in range(m):
        for j in range(0, n, lanes(p.element)):
            store(at(x, i, 0, p.element), j, splat(0, p.element), n - j)


@inline
def _scale(p: Parameters, m: int, x: Matrix) -> None:
    for i in range(m):
        softmax.apply_scale(at(x, i, 0, p.element), p.depth, p.scoring.scale)


@traced
def _in_workspace(blocks: Blocks, workspace: Span) -> Blocks:
    return Blocks(*(in_buffer(each, workspace) for each in blocks))


@traced
def _arrays(p: Any, axes: Span, spans: Any, item: int, head: int, kv_head: int, split: int) -> Any:
    firsts, heads = matrices(axes, locate(axes, _BATCH, item, spans)), line_of(axes, _HEADS)
    a = Arrays(*moved(firsts, head, heads)[:7], *moved(firsts, kv_head, heads)[7:])
    return a._replace(dq=a.dq._replace(data=a.dq.data + split * p.split_stride))


@traced
def _from_query(a: Arrays, i: int, j: int) -> Arrays:
    """Move to query i, and in the mask and its gradient to key j."""
    rows = Arrays(*(corner(x, i, 0) for x in a))
    return rows._replace(mask=corner(a.mask, i, j), dmask=corner(a.dmask, i, j))


@traced
def _from_key(b: Blocks, j: int) -> Blocks:
    rows = {name: corner(getattr(b, name), j, 0) for name in ("keys", "dkeys", "dvalues")}
    return b._replace(**rows, keys_t=corner(b.keys_t, 0, j), values_t=corner(b.values_t, 0, j))


class Backward(NamedTuple):
    """The forward problem, and the arrays as the kernel takes them."""

    results: tuple[Result, ...]
    forward: Attention
    arrays: Any  # `Arrays` of `Strided`
    flops: int
    bytes: int
    exotic: bool = False


def _axes_table(shape: tuple[int, ...], arrays: Any) -> Table:
    """A lone column of a gradient counts as contiguous, and not as broadcast."""
    rank = len(shape)
    strides = [broadcast_strides(x.shape, x.strides, rank) if x else (0,) * rank for x in arrays]
    for i in map(Arrays._fields.index, ("dq", "dk", "dv")):
        strides[i] = *strides[i][:-1], size_of(arrays[i].element)
    return axes_table([*map(Axis, shape, zip(*strides, strict=True))])


def _flash(problem: Backward, settings: Settings) -> Schedule:
    p, arena, dq = problem.forward, Arena(), problem.results[0]
    element, depth, value_depth = p.element, p.q.shape[-1], p.v.shape[-1]
    tile = Tile(element, element, *(settings.layout.get("matmul", x) for x in ("mr", "nr_vectors")))
    shapes = Blocks(
        queries=(_QUERIES, depth),
        dy=(_QUERIES, value_depth),
        keys=(_KEYS, depth),
        keys_t=(depth, _KEYS),
        values_t=(value_depth, _KEYS),
        dkeys=(_KEYS, depth),
        dvalues=(_KEYS, value_depth),
        weights=(_QUERIES, _KEYS),
        dscores=(_QUERIES, _KEYS),
        mask=(_QUERIES, _KEYS),
    )
    blocks = Blocks(*(arena.buffer(rows, columns, size_of(element)) for rows, columns in shapes))
    workspace, key_heads, splits = Workspace(arena.nbytes), p.items * p.kv_heads, dq.shape[0]

    def bind(threads: int) -> Launch:
        copies = (copy_from(x, element) for x in (p.q, problem.arrays.dy, p.k, p.v, p.mask))
        parameters = Parameters(
            element=Static(element),
            key_heads=key_heads,
            kv_heads=p.kv_heads,
            group=p.group,
            queries=p.queries,
            keys=p.keys,
            depth=depth,
            value_depth=value_depth,
            splits=splits,
            split_stride=dq.strides[0],
            scoring=p.scoring._replace(scale=p.scale),
            hiding=p.hiding,
            mr=tile.mr,
            nr=tile.nr,
            by_rows=micro_kernel.of(tile._replace(dense=True)),
            by_columns=micro_kernel.of(tile),
            copy=Copies._make([*copies, convert_block.of(Conversion(element, element))]),
            blocks=blocks,
        )
        run = attention_gradients.bind(parameters, ("int64", *["uint8"] * 11), threads, workspace)
        slots = (x and x.slot for x in problem.arrays)
        return run.on(_axes_table(p.out.shape, problem.arrays), *slots)

    pairs = key_heads * p.group * coarse(p.queries) * p.reach(p.capacity)
    cost = pairs * (2.5 * p.widths + 30) / (FMAS * tile.lanes)
    return Schedule(cost, bind, workspace, key_heads * splits, {"splits": splits})


def _ordered_like(x: Array, shape: tuple[int, ...], dtype: Any) -> Result:
    """A result with contiguous rows, whose other axes have the order of those of `x`."""
    outer = [2 * abs(stride) or UNBOUNDED for stride in x.strides[:-1]]
    return result_like(shape, dtype, [(*[UNBOUNDED] * (len(shape) - x.ndim), *outer, 1)])


def _analyse_forward(q: Array, k: Array, v: Array, mask: Any, _: None, *scoring: Any) -> Attention:
    p = analyse_dense(q, k, v, mask, None, *scoring)
    y = _ordered_like(q, p.out.shape, p.results[0].dtype)
    kept = result_for("attention", (*y.shape[:-1], STATISTICS), dtype_named(p.element))
    return p._replace(results=(y, kept), out=argument(4, y), statistics=argument(5, kept))


def _analyse(*given: Any) -> Backward:
    (q, k, v, mask), inputs, scoring = given[:4], given[:8], given[9:]
    p = analyse_dense(q, k, v, mask, None, *scoring)
    wanted = _ENOUGH_TASKS // (p.items * p.kv_heads)
    splits = max(min(wanted, _MOST_SPLITS, cdiv(p.capacity, 2 * _KEYS)), 1)
    pairs = (q, (splits, *q.shape)), (k, k.shape), (v, v.shape)
    results = tuple(_ordered_like(x, shape, dtype_named(p.element)) for x, shape in pairs)
    names = "q", "k", "v", "mask", "dy", "statistics", "delta", "dmask", "dq", "dk", "dv"
    arrays: Any = {
        name: x if x is None else argument(i, x)
        for i, (name, x) in enumerate(zip(names, (*inputs, *results), strict=True))
    }
    arrays["dq"] = arrays["dq"].permuted(*range(1, q.ndim + 1))  # the first split's
    return Backward(results, p, Arrays(**arrays), 5 * p.flops // 2, 2 * p.bytes)


_SCALAR = Algorithm("scalar", scalar, reproducible=False, reference=True)
# `attention`, with each query's row sum and row max as a second result.
KEEPING_STATISTICS = Family(
    "attention", _analyse_forward, *ALGORITHMS, _SCALAR, optional=(3,), any_strides=True
)
# It takes q, k and v with one batch and a head axis, the mask, dy, the statistics, delta and dmask,
# and gives dq for each split, dk and dv. No array is empty. The options are a `Scoring`.
ATTENTION_GRADIENT = Family(
    "attention_gradient", _analyse, Algorithm("flash", _flash), optional=(3, 7), any_strides=True
)
