"""One step of the online softmax: a panel of queries meets a block of keys.

Each query keeps the largest score so far (its row max), and the sums of its weights (its row sum)
and of its weighted values (its totals), both relative to that row max. A step that raises the row
max shrinks them by a decay, as `driver.py` shows. So no more than one block of scores ever exists.

The row max may lag behind the largest score by up to 1. Each decay is rounded, so a row max that
crept up in every step would leave the first keys with the errors of all of them.
"""

import math
from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.loops.matrix import Matrix
from cpukernels.simd import Span, fma, like, select, span_at, traced, view
from cpukernels.simd.maths import tanh
from cpukernels.simd.maths.exponential import exp_near_zero, nearest_exponent, power_of_two

# The columns of a panel's state that follow its totals.
ROW_SUM, ROW_MAX, STATISTICS = range(3)

# A weight below 2**-100 becomes 0: a few subnormal ones would slow the product fifteenfold.
_FAINTEST = -100 * math.log(2)


class Rows(NamedTuple):
    """A block of keys or values: contiguous rows, each with an address of its own.

    That is all that a step knows of them, so slices, transposed views and pages are read alike.
    """

    addresses: Span
    width: int


class BlockMask(NamedTuple):
    """Which keys of a block each query of a panel may see."""

    partial: int  # 0 if all see all, and no mask adds to the scores
    positions: Span  # of each query, counted from the panel's first
    earliest: int  # bounds on a key's index in the block minus the query's position
    latest: int
    entries: Matrix  # of the caller's mask, laid out as the scores; a row stride of 0 shares one
    hiding: float  # the entry that hides a key: 0, -inf, or NaN if there is no mask


class SoftmaxStep(NamedTuple):
    """The operands of a step. Matrices have a row for each query, and lie in the workspace."""

    skipped: int  # keys at the start of the block that the panel does not see
    length: int  # of the rest, with which the rows begin
    keys: Rows
    rotary: Rows  # further columns of the keys, which MLA stores apart; the width may be 0
    values: Rows
    queries: Matrix  # already scaled
    state: Matrix  # totals, then `ROW_SUM` and `ROW_MAX`
    scores: Matrix
    softcap: float  # 0 for none
    mask: BlockMask


class Attend(Fn):
    """Brings `step.state` up to date with a block of keys."""

    def __call__(self, step: SoftmaxStep) -> None: ...


@traced
def row_of(rows: Rows, j: int, element: str) -> Span:
    """Find key or value `j` of the block."""
    return span_at(view(rows.addresses, "int64")[j], element)


@traced
def visible(mask: BlockMask, distance: Any, entry: Any) -> Any:
    """Whether a query sees a key, given the key's index minus its position, and their entry."""
    return (distance >= mask.earliest) & (distance <= mask.latest) & (entry != mask.hiding)


@traced
def masked(mask: BlockMask, score: Any, distance: Any, entry: Any) -> Any:
    """Apply the mask. A hidden key's score is replaced, not added to, so its NaN goes away."""
    biased = select(like(mask.hiding, score) < 0, score + entry, score)
    return select(visible(mask, distance, entry), biased, -math.inf)


@traced
def capped(score: Any, softcap: float) -> Any:
    """Squeeze a score smoothly into (-softcap, softcap)."""
    return tanh(score * (1 / softcap)) * softcap


@traced
def higher(row_max: Any, score: Any) -> Any:
    """Take the larger in one instruction. A NaN may be missed, but shows through its weight."""
    return select(score > row_max, score, row_max)


@traced
def raised(row_max: Any, largest: Any) -> Any:
    """Choose the row max for a step whose largest score is `largest`."""
    return select(largest - row_max > 1, largest, row_max)


@traced
def weight(score: Any, row_max: Any) -> Any:
    """Compute `exp(score - row_max)`, or 0 if both are -inf since the query has seen nothing.

    This is `exp` without its care for extremes. What underflows is discarded, and a first factor
    above 1 keeps even that product from being subnormal. ln(2) in one part errs by less than the
    subtraction does.
    """
    x = score - select(row_max == -math.inf, 0, row_max)
    exponent = nearest_exponent(x, 1 / math.log(2), offset=-1)
    doubled = exp_near_zero(fma(exponent.n, -math.log(2), x), factor=2.0)
    return select(x < _FAINTEST, 0, doubled * power_of_two(exponent))


@traced
def any_not_finite(numbers: Any) -> Any:
    """Whether one of these scalars is infinite or NaN; for vectors, lane by lane."""
    zeros = [x - x for x in numbers]
    return sum(zeros[1:], zeros[0]) != 0
