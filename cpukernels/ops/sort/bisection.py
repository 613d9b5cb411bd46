"""`bisection`: drawing a token from the nucleus of a row of logits, without sorting anything.

The nucleus is all that lies above one logit, which bisection finds: cut the range of logits into
bands, weigh what lies above each, and go on with the tokens of the band that holds the threshold.
The draw then walks the kept weights in the order of their indices.

Sums run in 16 lanes on any vector width, so that a seed gives the same token on each.
"""

import math
from typing import Any, NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.ops.sort.selection import position_of
from cpukernels.simd import (
    ALL,
    ELEMENTS,
    Span,
    cast,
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
    splat,
    store,
    traced,
    view,
)
from cpukernels.simd.compress import store_packed
from cpukernels.simd.maths import exp_of_nonpositive, log

LANES = 16
NO_TOKEN = -1  # for a row with a NaN, or with nothing but -inf
_NEGLIGIBLE = -80.0  # far too rare for a 53-bit draw; smaller weights would be slow subnormals
_BANDS = 8  # three steps of bisection for one pass over the tokens
_RUN = 64  # vectors that are added in the weights' own type
_BLOCK = 256  # tokens whose weight the draw can skip at once


class Logits(NamedTuple):
    """The element type and the vector length, fixed at compile time."""

    element: str
    lanes: int = LANES

    @property
    def real(self) -> str:
        """What the weights are computed in."""
        return "float32" if ELEMENTS[self.element].register == "float32" else "float64"


class Rules(NamedTuple):
    """The options of a draw."""

    scale: float  # 1 / temperature
    top_p: float
    min_p: float


@interface
def draw_token(routine: int, n: int, row: Span, rules: Rules, room: Span, cell: Span) -> None:
    """Replace the float64 in `cell`, a uniform number below 1, by the int64 index of a token."""


@traced
def padded(n: int) -> Any:
    """The length of each of the four arrays in `room`."""
    return n + 2 * LANES & -LANES


class Tokens(NamedTuple):
    """Logits and their weights. Up to a whole vector, -inf and 0 follow the last."""

    logits: Span
    weights: Span
    n: int


@traced
def _vectors(kind: Logits, tokens: Tokens, i: int) -> tuple[Any, Any]:
    return load(tokens.logits, i, lanes=kind.lanes), load(tokens.weights, i, lanes=kind.lanes)


@traced
def _read(kind: Logits, row: Span, tokens: Tokens, i: int, live: Any, peaks: Any) -> Any:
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


@traced
def _limits(kind: Logits, low: Any, high: Any) -> tuple[tuple[Any, ...], Any, Any]:
    """Logits at even steps from `low` to below `high`; zeros for sums, and for partial sums."""
    between = (low * (1 - i / _BANDS) + high * (i / _BANDS) for i in range(1, _BANDS))
    limits = tuple(select((low <= each) & (each < high), each, low) for each in between)
    return limits, (0.0,) * len(limits), (splat(0, kind.real, kind.lanes),) * len(limits)


@traced
def _add_above(kind: Logits, tokens: Tokens, i: int, limits: Any, sums: Any) -> tuple[Any, ...]:
    (logits, weights), pairs = _vectors(kind, tokens, i), zip(limits, sums, strict=True)
    return tuple(select(logits > limit, each + weights, each) for limit, each in pairs)


@traced
def _add_lanes(totals: Any, sums: Any) -> tuple[Any, ...]:
    return tuple(total + reduce_sum(each) for total, each in zip(totals, sums, strict=True))


@inline
def _band(kind: Logits, tokens: Tokens, low: Any, high: Any, missing: float) -> Any:
    """Between which two logits the weight from the top reaches `missing`, and the weight above."""
    limits, totals, zeros = _limits(kind, low, high)
    for start in range(0, tokens.n, _RUN * kind.lanes):
        sums = zeros
        for i in range(start, minimum(start + _RUN * kind.lanes, tokens.n), kind.lanes):
            sums = _add_above(kind, tokens, i, limits, sums)
        totals = _add_lanes(totals, sums)
    lower, upper, above = cast(-math.inf, kind.real), cast(math.inf, kind.real), 0.0
    for i in range(_BANDS - 1):
        if totals[i] >= missing:
            lower = maximum(lower, limits[i])
        elif limits[i] < upper:
            upper, above = limits[i], totals[i]
    return lower, upper, above


@inline
def _keep(
    kind: Logits, tokens: Tokens, into: Tokens, least_weight: float, lower: Any, upper: Any
) -> tuple[Tokens, Any, Any]:
    """The tokens of some weight within a band, and their least and greatest logit."""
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
def _nucleus(
    kind: Logits, tokens: Tokens, spare: Tokens, peak: Any, total: float, rules: Rules
) -> tuple[Any, int]:
    """The least logit that is kept, and the last index at which it is."""
    # All the tokens under this weight together are lighter than what is left out.
    least_weight = (1 - rules.top_p) * total / (2 * tokens.n)
    low, high = cast(peak + log(least_weight) / rules.scale, kind.real), peak
    undecided, missing = tokens, maximum(rules.top_p * total, 1.0)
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
def _find(weights: Span, n: int, target: float) -> tuple[int, float]:
    """The weight whose interval holds `target`, and how far into it that lies.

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


@inline
def _draw(
    kind: Logits, tokens: Tokens, cut: tuple[Any, int], min_p: float, sums: Span, uniform: float
) -> int:
    """Zero the weights that are left out, and pick one of the others."""
    (least, last), blocks, total = cut, (tokens.n + _BLOCK - 1) // _BLOCK, 0.0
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


@draw_token.routine()
def draw_by_bisection(
    kind: Logits, n: int, row: Span, rules: Rules, room: Span, cell: Span
) -> None:
    """The row is read once. Every later pass runs on copies in the cache."""
    arrays, length, whole = view(room, kind.real), padded(n), n & -kind.lanes
    tokens = Tokens(arrays, arrays + length, n)
    spare = Tokens(arrays + 2 * length, arrays + 3 * length, 0)
    peaks = _read(kind, row, tokens, whole, n - whole, splat(-math.inf, kind.real, kind.lanes))
    for i in range(0, whole, kind.lanes):
        peaks = _read(kind, row, tokens, i, ALL, peaks)
    peak, token = reduce_max(peaks), NO_TOKEN
    if peak > -math.inf:
        total, cut = _weigh(kind, tokens, peak, rules.scale), (cast(-math.inf, kind.real), n)
        if rules.top_p < 1:
            cut = _nucleus(kind, tokens, spare, peak, total, rules)
        sums, uniform = view(spare.logits, "float64"), view(cell, "float64")[0]
        token = _draw(kind, tokens, cut, rules.min_p, sums, uniform)
    view(cell, "int64")[0] = token
