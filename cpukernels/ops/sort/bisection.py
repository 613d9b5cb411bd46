"""`bisection`: drawing a token from the nucleus of a row of logits, without sorting anything.

The nucleus is all that lies above one logit, which bisection finds: cut the range of logits into
bands, weigh what lies above each, and go on with the tokens of the band that holds the threshold.
The draw then walks the kept weights in the order of their indices.

Sums run in 16 lanes on any vector width, so that a seed gives the same token on each.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule, choose
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Fn
from cpukernels.jit.tracing import loop
from cpukernels.loops.axes import count_places, line_of
from cpukernels.loops.matrix import at
from cpukernels.loops.staging import Arena, Staged, stage_in
from cpukernels.loops.vectors import fold_vectors
from cpukernels.ops.reduce.plan import ACROSS, ALONG
from cpukernels.ops.reduce.single import COPY
from cpukernels.ops.sort.driver import bind_rows, parallel_batches
from cpukernels.ops.sort.plan import Filters, Rows, Sampling, batch_rows, no_token, staged_source
from cpukernels.ops.sort.threshold import position_of, threshold, with_values
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import STATUS, Launch, arguments, sequence, temporary
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    ALL,
    ELEMENTS,
    Span,
    address_of,
    cast,
    cdiv,
    first,
    inline,
    iota,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    reduce_sum,
    select,
    size_of,
    splat,
    store,
    traced,
    view,
)
from cpukernels.simd.compress import store_packed
from cpukernels.simd.maths import exp_of_nonpositive, log

LANES = 16
_NO_TOKEN = -1  # for a row with a NaN, or with nothing but -inf
_NEGLIGIBLE = -80.0  # far too rare for a 53-bit draw; smaller weights would be slow subnormals
_BANDS = 8  # three steps of bisection in one pass, which draws up to 1.5 times as fast
_RUN = 64  # vectors that are added in the weights' own type
_BLOCK = 256  # tokens whose weight the draw can skip at once


class Logits(NamedTuple):
    """The element type and the vector length, fixed at compile time."""

    element: str
    lanes: int

    @property
    def real(self) -> str:
        """What the weights are computed in."""
        return "float32" if ELEMENTS[self.element].register == "float32" else "float64"


class Tokens(NamedTuple):
    """Logits and their weights. Up to a whole vector, -inf and 0 follow the last."""

    logits: Span
    weights: Span
    n: int


class DrawToken(Fn):
    """Replaces the float64 in `cell`, a uniform number below 1, by the int64 index of a token."""

    def __call__(
        self, n: int, row: Span, filters: Filters, workspace: Span, cell: Span
    ) -> None: ...


class DrawParameters(NamedTuple):
    """How the rows are read, and how a token is drawn from each."""

    batch_rows: int
    source: Staged
    draw: DrawToken
    filters: Filters


@kernel
def draw_tokens(
    team: Team,
    p: DrawParameters,
    axes: Span,
    x: Span,
    cells: Span,
    ids: Span,
    out: Span,
    status: Span,
) -> None:
    """Draw from each row, and write the result only if all have a token.

    After a top-k, `ids` has the token that each logit belongs to. Else it is null.
    """
    parallel_batches(team, p, axes, (x, cells), _draw_batch)
    drawn, count, n = view(cells, "int64"), count_places(axes, 1), line_of(axes, 0)[0]
    for row in range(count):
        if drawn[row] == _NO_TOKEN:
            status[0] = 1 + row
            return
    for row in range(count):
        out[row] = ids[row * n + drawn[row]] if address_of(ids) else drawn[row]


@inline
def _draw_batch(p: DrawParameters, rows: int, n: int, operands: Any, workspace: Span) -> None:
    x, cells = operands
    source = stage_in(p.source, rows, n, x, workspace)
    for row in range(rows):
        p.draw(n, at(source, row, 0), p.filters, workspace, at(cells, row, 0))


@DrawToken.routine()
def draw_by_bisection(
    kind: Logits, n: int, row: Span, filters: Filters, workspace: Span, cell: Span
) -> None:
    """Read the row once, weigh its tokens, cut the nucleus and draw, all on copies in the cache."""
    arrays, length = view(workspace, kind.real), _padded(n)
    tokens = Tokens(arrays, arrays + length, n)
    spare = Tokens(arrays + 2 * length, arrays + 3 * length, 0)
    peaks = splat(-math.inf, kind.real, kind.lanes)
    peak = reduce_max(fold_vectors(n, kind.lanes, _read, peaks, kind, row, tokens))
    token = _NO_TOKEN
    if peak > -math.inf:
        total, cut = _weigh(kind, tokens, peak, filters.scale), (cast(-math.inf, kind.real), n)
        if filters.top_p < 1:
            cut = _nucleus(kind, tokens, spare, peak, total, filters)
        sums, uniform = view(spare.logits, "float64"), view(cell, "float64")[0]
        token = _draw(kind, tokens, cut, filters.min_p, sums, uniform)
    view(cell, "int64")[0] = token


@traced
def _read(i: int, live: Any, peaks: Any, kind: Logits, row: Span, tokens: Tokens) -> Any:
    logits = cast(load(view(row, kind.element), i, live, lanes=kind.lanes), kind.real)
    if live is not ALL:
        logits = select(first(live, kind.lanes), logits, -math.inf)
    store(tokens.logits, i, logits)
    return maximum(peaks, logits)


@inline
def _weigh(kind: Logits, tokens: Tokens, peak: Any, scale: float) -> float:
    """Write the weights, the best token's being 1, and return their sum."""
    sums = splat(0, "float64", kind.lanes)
    for i in range(0, tokens.n, kind.lanes):
        logits = load(tokens.logits, i, lanes=kind.lanes)
        # The peak or the scale may be infinite.
        exponents = select(logits == peak, 0, (logits - peak) * scale)
        counts = exponents > _NEGLIGIBLE
        weights = select(counts, exp_of_nonpositive(select(counts, exponents, 0)), 0)
        store(tokens.weights, i, weights)
        sums += cast(weights, "float64")
    return reduce_sum(sums)


@inline
def _nucleus(
    kind: Logits, tokens: Tokens, spare: Tokens, peak: Any, total: float, filters: Filters
) -> tuple[Any, int]:
    """Find the least logit that is kept, and the last index at which it is."""
    # All the tokens under this weight together are lighter than what is left out.
    least_weight = (1 - filters.top_p) * total / (2 * tokens.n)
    low, high = cast(peak + log(least_weight) / filters.scale, kind.real), peak
    undecided, missing = tokens, maximum(filters.top_p * total, 1.0)
    while True:
        lower, upper, above = _band(kind, undecided, low, high, missing)
        undecided, low, high = _keep(kind, undecided, spare, least_weight, lower, upper)
        missing -= above
        if not undecided.n:  # what is missing is a rounding error
            return upper, -1
        if low == high:
            ties = minimum(math.ceil(missing / undecided.weights[0]), undecided.n)
            return low, position_of(tokens.logits, low, ties)


@inline
def _band(kind: Logits, tokens: Tokens, low: Any, high: Any, missing: float) -> Any:
    """Find the band in which the weight from the top reaches `missing`, and the weight above it."""
    limits, totals = _weigh_bands(kind, tokens, low, high)
    lower, upper, above = cast(-math.inf, kind.real), cast(math.inf, kind.real), 0.0
    for i in range(_BANDS - 1):
        if totals[i] >= missing:
            lower = maximum(lower, limits[i])
        elif limits[i] < upper:
            upper, above = limits[i], totals[i]
    return lower, upper, above


@traced
def _weigh_bands(kind: Logits, tokens: Tokens, low: Any, high: Any) -> tuple[Any, Any]:
    """Give logits at even steps from `low` to below `high`, and the weight above each."""
    between = (low * (1 - i / _BANDS) + high * (i / _BANDS) for i in range(1, _BANDS))
    limits = tuple(select((low <= each) & (each < high), each, low) for each in between)

    def add_vector(i: Any, sums: Any) -> tuple[Any, ...]:
        (logits, weights), pairs = _vectors(kind, tokens, i), zip(limits, sums, strict=True)
        return tuple(select(logits > limit, each + weights, each) for limit, each in pairs)

    def add_run(start: Any, totals: Any) -> tuple[Any, ...]:
        stop, zero = minimum(start + _RUN * kind.lanes, tokens.n), splat(0, kind.real, kind.lanes)
        sums = loop(start, stop, kind.lanes, add_vector, (zero,) * len(limits))
        return tuple(total + reduce_sum(each) for total, each in zip(totals, sums, strict=True))

    return limits, loop(0, tokens.n, _RUN * kind.lanes, add_run, (0.0,) * len(limits))


@inline
def _keep(
    kind: Logits, tokens: Tokens, into: Tokens, least_weight: float, lower: Any, upper: Any
) -> tuple[Tokens, Any, Any]:
    """Keep the tokens of some weight within a band, and give their least and greatest logit."""
    low, high = splat(math.inf, kind.real, kind.lanes), splat(-math.inf, kind.real, kind.lanes)
    count = 0
    for i in range(0, tokens.n, kind.lanes):
        logits, weights = _vectors(kind, tokens, i)
        keep = (weights >= least_weight) & (logits > lower) & (logits <= upper)
        store_packed(into.logits, count, logits, keep)
        count += store_packed(into.weights, count, weights, keep)
    store(into.logits, count, splat(-math.inf, kind.real, kind.lanes))
    store(into.weights, count, splat(0, kind.real, kind.lanes))
    for i in range(0, count, kind.lanes):
        logits = load(into.logits, i, lanes=kind.lanes)
        low = select((logits < low) & (logits > lower), logits, low)
        high = select(logits > high, logits, high)
    return Tokens(into.logits, into.weights, count), reduce_min(low), reduce_max(high)


@inline
def _draw(
    kind: Logits, tokens: Tokens, cut: tuple[Any, int], min_p: float, sums: Span, uniform: float
) -> int:
    """Zero the weights that are left out, and pick one of the others."""
    (least, last), blocks, total = cut, cdiv(tokens.n, _BLOCK), 0.0
    for block in range(blocks):
        lanewise = splat(0, "float64", kind.lanes)
        for i in range(block * _BLOCK, minimum((block + 1) * _BLOCK, tokens.n), kind.lanes):
            logits, weights = _vectors(kind, tokens, i)
            early = iota("int32", kind.lanes) <= maximum(minimum(last - i, LANES), -1)
            keep = ((logits > least) | ((logits == least) & early)) & (weights >= min_p)
            store(tokens.weights, i, select(keep, weights, 0))
            lanewise += cast(select(keep, weights, 0), "float64")
        sums[block] = reduce_sum(lanewise)
        total += sums[block]
    block, rest = _find(sums, blocks, uniform * total)
    start = block * _BLOCK
    return start + _find(tokens.weights + start, minimum(tokens.n - start, _BLOCK), rest)[0]


@inline
def _find(weights: Span, n: int, target: float) -> tuple[int, float]:
    """Find the weight whose interval holds `target`, and how far into it that lies.

    If rounding leaves `target` beyond them all, it is the last that is not 0.
    """
    found, rest = 0, target
    for i in range(n):
        if weights[i] > 0:
            found, rest = i, target
            if target < weights[i]:
                break
            target -= weights[i]
    return found, rest


@traced
def _vectors(kind: Logits, tokens: Tokens, i: int) -> tuple[Any, Any]:
    return load(tokens.logits, i, lanes=kind.lanes), load(tokens.weights, i, lanes=kind.lanes)


@traced
def _padded(n: int) -> Any:
    """Give the length of each of the four arrays at the start of the workspace."""
    return n + 2 * LANES & -LANES


def _drawing(p: Rows, filters: Filters, lanes: int) -> Schedule:
    """Schedule the draws, on the logits, the random numbers, the tokens' ids and the result."""
    kind, arena = Logits(p.encoding.element, lanes), Arena()
    arena.take(4 * _padded(p.n) * size_of(kind.real))
    rows = batch_rows(p, not p.source.has_contiguous_rows)
    source, workspace = staged_source(p, rows, arena), Workspace(arena.nbytes)
    parameters = DrawParameters(rows, source, draw_by_bisection.of(kind), filters)

    def refuse(status: int, *_: Any) -> None:
        raise no_token(status - 1, p.shape)

    def bind(threads: int) -> Launch:
        launch = bind_rows(draw_tokens, p, parameters, workspace, threads, *["int64"] * 3)
        return launch.on(*arguments(4), STATUS).raising(refuse)

    cost = p.count * (300 + p.n * (60 if filters.top_p < 1 else 25) / lanes)
    return Schedule(cost, bind, workspace, p.count, {"lanes": lanes})


def bisection(lanes: int, p: Sampling, settings: Settings) -> Schedule:
    """Schedule the draws, after a top-k if there is one. A greedy draw is an `argmax`."""
    logits, uniforms, tokens = arguments(3)
    if p.greedy:
        search = choose("argmax", (COPY, ALONG, ACROSS), p.greedy, settings, None, 1)[1]
        return replace(search, bind=lambda n: search.launch(n).on(logits, tokens))
    drawing, best = _drawing(p.drawn, p.filters, lanes), p.best
    if best is None:
        return replace(drawing, bind=lambda n: drawing.launch(n).on(logits, uniforms, None, tokens))
    finding, kept = threshold(best, settings), best.count * best.kept

    def bind(threads: int) -> Launch:
        values, ids = temporary(kept * best.dtype.itemsize), temporary(8 * kept)
        return sequence(
            with_values(best, finding).launch(threads).on(logits, values, ids),
            drawing.launch(min(threads, drawing.tasks)).on(values, uniforms, ids, tokens),
        )

    per_thread = max(finding.workspace.per_thread, drawing.workspace.per_thread)
    workspace = Workspace(per_thread, finding.workspace.shared + kept * (best.dtype.itemsize + 8))
    return Schedule(finding.cost + drawing.cost, bind, workspace, finding.tasks, drawing.layout)
