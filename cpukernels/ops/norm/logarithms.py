"""The logarithm of a sum of exponentials, accurate even if one term is nearly all of it.

The peak's own term is 1, beside which a rest below `eps` would be lost. So the sum is kept less
that 1, and goes through `log1p`.
"""

from typing import Any

from cpukernels.ops.reduce.blocks import Terms, Vectors
from cpukernels.ops.reduce.summaries import Exponentials
from cpukernels.ops.reduce.summary import Context, Summary
from cpukernels.simd import Vector, cast, select, splat, traced
from cpukernels.simd.maths import exp_of_nonpositive, log1p


class Excess(Exponentials):
    """The peak, and the sum of `exp(x - peak)` less 1. Ties with the peak are counted apart."""

    cycles = 10

    def start(self, lanes: int) -> Vectors:
        return (splat(0, self.work, lanes),) * 3

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        (lower, other, ties), gap = sums, x - context.pivot
        tied = gap == 0
        lower = select(tied, lower, lower + exp_of_nonpositive(gap))
        return other, lower, select(tied, ties + 1, ties)

    def settle(self, sums: Vectors, scouted: Vectors, count: Any, position: Any) -> Vectors:
        return scouted[0], cast(sums[0] + sums[1], "float64") + cast(sums[2] - 1, "float64")

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        """The side with the lower peak gets its 1 back."""
        rises = a[0] < b[0]
        a, b = (a[0], select(rises, a[1] + 1, a[1]), *a[2:]), (b[0], select(rises, b[1], b[1] + 1))
        return super().merge(a, seen, b, count)


@traced
def log_weighing(summary: Summary, sums: Vectors, scale: None, terms: Terms) -> Vectors:
    """The peak and the logarithm stay apart: added, a large peak would swallow the other."""
    return sums[0], log1p(cast(sums[1], summary.work))


@traced
def log_of_sum(summary: Summary, sums: Vectors, scale: None, terms: Terms) -> Any:
    """A peak that is not finite is the answer."""
    peak, excess = sums[:2]
    return select(peak - peak == 0, peak + log1p(cast(excess, summary.work)), peak)
