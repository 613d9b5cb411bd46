"""One step of the online softmax: a panel of queries meets a block of keys.

Each query keeps the largest score so far (`peak`), and the sums of its weights (`mass`) and of its
weighted values (`totals`), both relative to that peak. A step that raises the peak shrinks them:

    decay  = exp(old peak - peak)
    mass   = decay * mass   + sum(exp(scores - peak))
    totals = decay * totals + exp(scores - peak) @ values

The result is `totals / mass`, and no more than one block of scores ever exists.

The peak may lag behind the largest score by up to 1. Each decay is rounded, so a peak that crept up
in every step would leave the first keys with the errors of all of them.
"""

import math
from typing import Any, NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.loops.matrix import Matrix
from cpukernels.simd import Span, fma, like, select, span_at, traced, view
from cpukernels.simd.maths import tanh
from cpukernels.simd.maths.exponential import exp_near_zero, nearest_exponent, power_of_two

# The columns of a panel's state that follow its totals.
MASS, PEAK, STATISTICS = range(3)

# A weight below 2**-100 becomes 0: a few subnormal ones would slow the product fifteenfold.
_FAINTEST = -100 * math.log(2)


class Rows(NamedTuple):
    """A block of keys or values: contiguous rows, each with an address of its own.

    That is all that a step knows of them, so slices, transposed views and pages are read alike.
    """

    addresses: Span
    width: int


class Sight(NamedTuple):
    """Which keys of a block each query of a panel may see."""

    partial: int  # 0 if all see all, and no mask adds to the scores
    positions: Span  # of each query, counted from the panel's first
    earliest: int  # bounds on a key's index in the block minus the query's position
    latest: int
    mask: Matrix  # queries by keys, laid out as the scores; a row stride of 0 shares one row
    hiding: float  # the entry that hides a key: 0, -inf, or NaN if there is no mask


class Step(NamedTuple):
    """The operands of a step. Matrices have a row for each query, and lie in the workspace."""

    skipped: int  # keys at the start of the block that the panel does not see
    length: int  # of the rest, with which the rows begin
    keys: Rows
    rotary: Rows  # further columns of the keys, which MLA stores apart; the width may be 0
    values: Rows
    queries: Matrix  # already scaled
    state: Matrix  # totals, then `MASS` and `PEAK`
    scores: Matrix
    softcap: float  # 0 for none
    sight: Sight


@interface
def attend(routine: int, step: Step) -> None:
    """Bring `step.state` up to date with a block of keys."""


@traced
def row_of(rows: Rows, j: int, element: str) -> Span:
    """Key or value `j` of the block."""
    return span_at(view(rows.addresses, "int64")[j], element)


@traced
def visible(sight: Sight, distance: Any, entry: Any) -> Any:
    """Given a key's index minus the query's position, and their entry of the mask."""
    return (distance >= sight.earliest) & (distance <= sight.latest) & (entry != sight.hiding)


@traced
def masked(sight: Sight, score: Any, distance: Any, entry: Any) -> Any:
    """A hidden key's score is replaced, not added to, so that its NaN goes away."""
    biased = select(like(sight.hiding, score) < 0, score + entry, score)
    return select(visible(sight, distance, entry), biased, -math.inf)


@traced
def capped(score: Any, softcap: float) -> Any:
    """Squeeze a score smoothly into (-softcap, softcap)."""
    return tanh(score * (1 / softcap)) * softcap


@traced
def higher(peak: Any, score: Any) -> Any:
    """One instruction, since it may pass over a NaN: that reaches the result through its weight."""
    return select(score > peak, score, peak)


@traced
def raised(peak: Any, largest: Any) -> Any:
    """The peak for a step whose largest score is `largest`."""
    return select(largest - peak > 1, largest, peak)


@traced
def weight(score: Any, peak: Any) -> Any:
    """`exp(score - peak)`; 0 for a query that has seen nothing yet, where both are -inf.

    This is `exp` without its care for extremes. What underflows is discarded, and a first factor
    above 1 keeps even that product from being subnormal. ln(2) in one part errs by less than the
    subtraction does.
    """
    x = score - select(peak == -math.inf, 0, peak)
    exponent = nearest_exponent(x, 1 / math.log(2), offset=-1)
    doubled = exp_near_zero(fma(exponent.n, -math.log(2), x), factor=2.0)
    return select(x < _FAINTEST, 0, doubled * power_of_two(exponent))


@traced
def any_not_finite(numbers: Any) -> Any:
    """Of scalars, or lane by lane."""
    zeros = [x - x for x in numbers]
    return sum(zeros[1:], zeros[0]) != 0
