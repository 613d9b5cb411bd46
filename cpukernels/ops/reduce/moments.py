"""Sums of squares, for variances and norms.

Squares leave the range of floats long before the values do. Rather than pay for that on every
row, a tile is first summed as it is. If a row's sum is then out of range, the tile is summed
again with that row multiplied by a power of two. That is exact, and other rows keep their bits.
"""

from dataclasses import astuple
from typing import Any, NamedTuple

from cpukernels.loops.compensated import compensated_add
from cpukernels.ops.reduce.blocks import State, Terms, Vectors, scale_of
from cpukernels.ops.reduce.summary import Context, Summary
from cpukernels.simd import Span, Vector, cast, first, fma, like, select, splat, store, view, when
from cpukernels.simd.compress import any_true


class Range(NamedTuple):
    """When a row is rescaled, and by what. Its squares then sum to a normal float."""

    huge: float  # a mean square above this, or below its inverse, is out of range
    down: float
    up: float
    small: float  # neighbouring floats above this differ by enough to square


RANGES = {
    "float32": Range(2.0**100, 2.0**-72, 2.0**90, 2.0**-20),
    "float64": Range(2.0**900, 2.0**-540, 2.0**600, 2.0**-380),
}


class Squares(Summary):
    """The sum of `x**2`."""

    cycles = 1.5
    depth = 64
    rescales = True

    @property
    def planes(self) -> tuple[str, ...]:
        return "float64", *self.residual

    def start(self, lanes: int) -> Vectors:
        return (splat(0, self.work, lanes),)

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        scaled = x * context.scale
        return (fma(scaled, scaled, sums[0]),)

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        return self.accumulate(a[0], b[0], a)


class _ScaledSum(Squares):
    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        return (fma(x, context.scale, sums[0]),)


def _inverse(count: Any, element: str) -> Any:
    return 1 / cast(count, element)


class Moments(Squares):
    """The sum of squares about the mean, and the mean as `centre + offset`.

    Each block is centred on its own rough mean. The sum of the deviations corrects that, and
    blocks are merged by the update of Chan, Golub and LeVeque. A constant row gives exactly 0.
    """

    cycles = 3

    @property
    def scout(self) -> Summary:
        return _ScaledSum(*astuple(self))

    @property
    def planes(self) -> tuple[str, ...]:
        return "float64", self.work, "float64", *self.residual

    def pivot(self, scouted: Vectors, count: Any) -> Any:
        return scouted[0] * _inverse(count, self.work)

    def start(self, lanes: int) -> Vectors:
        return super().start(lanes) * 2

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        deviation = fma(x, context.scale, -context.pivot)
        return fma(deviation, deviation, sums[0]), sums[1] + deviation

    def settle(self, sums: Vectors, scouted: Vectors, count: Any, position: Any) -> Vectors:
        (squares, deviations), pivot = sums, self.pivot(scouted, count)
        centre = fma(deviations, _inverse(count, self.work), pivot)
        shift = centre - pivot
        rest = fma(-shift, like(count, shift), deviations)
        offset = rest * _inverse(count, self.work)
        squares = fma(-offset, rest, fma(-shift, deviations + rest, squares))
        return cast(select(squares < 0, 0, squares), "float64"), centre, cast(offset, "float64")

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        share = cast(count, "float64") * _inverse(seen + count, "float64")
        gap = (cast(b[1], "float64") - cast(a[1], "float64")) + (b[2] - a[2])
        squares, *residual = self.accumulate(a[0], fma(gap * gap, share * seen, b[0]), a)
        mean = a[1], fma(gap, share, a[2])
        return squares, *(compensated_add(*mean) if residual else mean), *residual


def checked_scale(
    summary: Summary, sums: Vectors, state: State, row: int, live: int, terms: Terms, again: Span
) -> Any:
    """The scale at which these rows were summed. Ask for another attempt if one is out of range."""
    if not summary.rescales:
        return None
    limits, lanes = RANGES[summary.work], summary.lanes
    used = scale_of(state, summary.work, row, lanes)
    mean_square = sums[0] * (1 / terms.length)
    tiny = mean_square + terms.eps < 1 / limits.huge
    if summary.scout:
        tiny &= abs(sums[1]) < limits.small
    huge = ~(mean_square < limits.huge)
    with when(state.rescaled == 0):
        wanted = select(huge, limits.down, select(tiny, limits.up, used))
        store(view(state.scales, summary.work), row, wanted)
        with when(any_true((huge | tiny) & first(live, lanes))):
            again[0] = 1
    return used
