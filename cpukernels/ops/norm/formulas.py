"""The arithmetic of each norm, in three parts.

A reducer gives a row's state, an epilogue turns that into a few coefficients, and a formula gives
each element's result from those.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cpukernels.ops.reduce.driver import Terms
from cpukernels.ops.reduce.reducers import Context, Maximum, Reducer, Sum, Vectors, divided
from cpukernels.simd import Vector, cast, fma, maximum, minimum, select, sqrt, traced
from cpukernels.simd.maths import exp_of_nonpositive, log1p
from cpukernels.simd.maths.exponential import expm1_near_zero


class Formula(NamedTuple):
    """A traced function of an element and its row's coefficients."""

    function: Any
    coefficients: int
    cycles: float  # for each vector


def _gain(reducer: Reducer, squares: Vector, scale: Vector, terms: Terms) -> Any:
    """Compute `1 / sqrt(variance + eps)`, in the units of the scaled row."""
    wide = cast(scale, "float64")
    spread = divided(reducer, squares, terms.length) + wide * terms.eps * wide
    # Scaled down, eps may underflow. A constant row must still give 0, and not 0 * inf.
    largest = select(terms.eps > 0, cast(float(np.finfo(reducer.work).max), reducer.work), math.inf)
    return minimum(1 / cast(sqrt(spread), reducer.work), largest)


@traced
def standardising(reducer: Reducer, state: Vectors, scale: Vector, terms: Terms) -> Vectors:
    """Give the coefficients of `STANDARDISED`. What `centre` lacks of the mean is in `shift`."""
    squares, rough, offset = state[0], cast(state[1], "float64"), state[2]
    centre, gain = cast(rough + offset, reducer.work), _gain(reducer, squares, scale, terms)
    shift = cast((cast(centre, "float64") - rough) - offset, reducer.work) * gain
    return scale, centre, gain, shift


@traced
def _standardised(x: Vector, scale: Any, centre: Any, gain: Any, shift: Any) -> Any:
    return fma(fma(x, scale, -centre), gain, shift)


@traced
def rescaling(reducer: Reducer, state: Vectors, scale: Vector, terms: Terms) -> Vectors:
    """Give the two factors of `RESCALED`, apart since their product may be out of range.

    Scaling down first would take the small elements of a huge row through underflow. There the
    first factor is the product, times 16 to keep it a normal float.
    """
    gain, down = _gain(reducer, state[0], scale, terms), scale < 1
    return select(down, 16 * gain * scale, scale), select(down, 1 / 16, gain)


@traced
def _rescaled(x: Vector, scale: Any, gain: Any) -> Any:
    return x * scale * gain


class Exponentials(Sum):
    """The peak, and the sum of `exp(x - peak)`. A higher peak rescales the sum so far.

    Two accumulators take turns, since each addition can lose eps / 2 beside the peak's 1.
    """

    cycles, depth, accumulators, prepass = 9, 64, 2, Maximum

    @property
    def planes(self) -> tuple[str, ...]:
        return self.work, "float64", *self.residual

    def _gap(self, x: Vector, context: Context) -> Vector:
        """Subtract the block's peak. A block of only `-inf` must sum to 0, and not to NaN."""
        return x - select(context.pivot == -math.inf, 0, context.pivot)

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        return sums[1], sums[0] + exp_of_nonpositive(self._gap(x, context))

    def to_state(self, sums: Vectors, context: Context) -> Vectors:
        return context.pivot, cast(sums[0] + sums[1], "float64")

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        gap = select(a[0] == b[0], 0, abs(cast(a[0], "float64") - cast(b[0], "float64")))
        peak, rises, decay = maximum(a[0], b[0]), a[0] < b[0], exp_of_nonpositive(-gap)
        if not self.residual:
            return peak, fma(select(rises, a[1], b[1]), decay, select(rises, b[1], a[1]))
        # Many slight decays would each round the total, so what they take off joins the addend.
        slight = rises & (gap < math.log(2) / 2)
        addend = select(rises, b[1], b[1] * decay)
        addend = select(slight, fma(a[1], expm1_near_zero(-gap), addend), addend)
        total = select(rises & ~slight, a[1] * decay, a[1])
        return peak, *self.accumulate(total, addend, (select(rises, a[2] * decay, a[2]),))


@traced
def weighing(reducer: Reducer, state: Vectors, scale: None, terms: Terms) -> Vectors:
    """Give the peak, and the inverse of the sum of exponentials."""
    return state[0], 1 / cast(state[1], reducer.work)


@traced
def _weight(x: Vector, peak: Any, inverse: Any) -> Any:
    return exp_of_nonpositive(x - peak) * inverse


class Excess(Exponentials):
    """The peak, and the sum of `exp(x - peak)` less 1. Ties with the peak are counted apart.

    The peak's own term is 1, beside which a rest below `eps` would be lost. This sum goes through
    `log1p`, and so its logarithm is accurate even if one term is nearly all of it.
    """

    cycles, accumulators = 10, 3

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        (lower, other, ties), gap = sums, self._gap(x, context)
        tied = gap == 0
        lower = select(tied, lower, lower + exp_of_nonpositive(gap))
        return other, lower, select(tied, ties + 1, ties)

    def to_state(self, sums: Vectors, context: Context) -> Vectors:
        return context.pivot, cast(sums[0] + sums[1], "float64") + cast(sums[2] - 1, "float64")

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        """Join two partial results. The side with the lower peak gets its 1 back."""
        rises = a[0] < b[0]
        a, b = (a[0], select(rises, a[1] + 1, a[1]), *a[2:]), (b[0], select(rises, b[1], b[1] + 1))
        return super().merge(a, seen, b, count)


@traced
def log_weighing(reducer: Reducer, state: Vectors, scale: None, terms: Terms) -> Vectors:
    """Give the peak and the logarithm apart: added, a large peak would swallow the other."""
    return state[0], log1p(cast(state[1], reducer.work))


@traced
def log_of_sum(reducer: Reducer, state: Vectors, scale: None, terms: Terms) -> Any:
    """Finish `logsumexp`. A peak that is not finite is the answer."""
    peak, excess = state[:2]
    return select(peak - peak == 0, peak + log1p(cast(excess, reducer.work)), peak)


@traced
def _log_weight(x: Vector, peak: Any, logarithm: Any) -> Any:
    return (x - peak) - logarithm


STANDARDISED = Formula(_standardised, 4, 3)
RESCALED = Formula(_rescaled, 2, 3)
WEIGHT = Formula(_weight, 2, 8)
LOG_WEIGHT = Formula(_log_weight, 2, 2)
