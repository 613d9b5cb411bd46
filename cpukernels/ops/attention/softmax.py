"""The online softmax: a step, in which a panel of queries meets a block of keys, and its state.

Each query keeps the largest score so far (its row max), and the sums of its weights (its row sum)
and of its weighted values (its totals), both relative to that row max. A step that raises the row
max shrinks them by a decay, as `driver.py` shows. So no more than one block of scores ever exists.

The row max may lag behind the largest score by up to 1. Each decay is rounded, so a row max that
crept up in every step would leave the first keys with the errors of all of them.
"""

import math
from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.loops.compensated import compensated_add
from cpukernels.loops.matrix import Matrix, at
from cpukernels.simd import (
    Span,
    fma,
    inline,
    lanes,
    like,
    load,
    select,
    span_at,
    splat,
    store,
    traced,
    view,
)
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


# Whole states. Those of `flash` have contiguous columns, and the others contiguous rows.


@inline
def normalise(element: Any, state: Matrix, rows: int, width: int) -> None:
    """Divide the totals by the row sums, along the contiguous axis. This spoils the rest."""
    if state.row_stride < state.column_stride:
        for i in range(0, rows, lanes(element)):
            factor = reciprocal(load(at(state, i, width + ROW_SUM, element)))
            for d in range(width):
                totals = at(state, i, d, element)
                store(totals, 0, load(totals) * factor)
    else:
        for i in range(rows):
            totals = at(state, i, 0, element)
            rescale(totals, width, reciprocal(totals[width + ROW_SUM]))


@traced
def reciprocal(row_sum: Any) -> Any:
    """What a query's totals are multiplied by. One that sees nothing gives zeros."""
    return select(row_sum == 0, 0, 1 / row_sum)


@inline
def rescale(data: Span, count: int, factor: float) -> None:
    """Multiply in place, up to the end of the last vector."""
    for i in range(0, count, lanes(data)):
        store(data, i, load(data, i) * factor)


@inline
def apply_scale(data: Span, count: int, scale: float) -> None:
    """`rescale` by the caller's number, in float64 if float32 cannot hold it."""
    if 2.0**-126 <= abs(scale) <= 2.0**127:
        rescale(data, count, scale)
    else:
        for i in range(count):
            data[i] *= scale


@inline
def add_stretch(
    element: Any, state: Matrix, grand: Matrix, rows: int, width: int, last: bool
) -> None:
    """Add a stretch's totals and row sums to the grand totals, by compensated summation.

    The state keeps the residual, to which the next stretch adds. After the last, it gets the sum.
    """
    transposed = state.row_stride < state.column_stride
    down, across = (lanes(element), 1) if transposed else (1, lanes(element))  # a vector's shape
    for i in range(0, rows, down):
        old, new = at(grand, i, width + ROW_MAX, element), at(state, i, width + ROW_MAX, element)
        row_max = load(new) if transposed else splat(new[0], element)
        decay = weight(load(old) if transposed else splat(old[0], element), row_max)
        for d in range(0, width + ROW_SUM + 1, across):
            sums, grand_sums = at(state, i, d, element), at(grand, i, d, element)
            total, residual = compensated_add(decay * load(grand_sums), load(sums))
            store(grand_sums, 0, total)
            store(sums, 0, select(last, total, residual))
        store(old, 0, row_max, down)
        store(new, 0, row_max, down)  # a row's last vector may have run over it


@inline
def merge(element: Any, states: Matrix, count: int, width: int) -> None:
    """Bring one query's states to a common row max, and add them in order into the first."""
    merged = at(states, 0, 0, element)
    row_max = merged[width + ROW_MAX]
    for i in range(1, count):
        row_max = higher(row_max, at(states, i, width + ROW_MAX, element)[0])
    for i in range(count):
        own = at(states, i, width + ROW_MAX, element)
        own[0] = weight(own[0], row_max)  # its decay takes the place of its row max
    for d in range(0, width + ROW_SUM + 1, lanes(element)):
        total = residual = splat(0, element)
        for i in range(count):
            state = at(states, i, 0, element)
            addend = fma(state[width + ROW_MAX], load(state, d), residual)
            total, residual = compensated_add(total, addend)
        store(merged, d, total)
    merged[width + ROW_MAX] = row_max
