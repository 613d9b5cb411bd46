"""Sums, products, extremes and sums of exponentials."""

import math
from dataclasses import astuple
from typing import Any, ClassVar

from cpukernels.ops.reduce.blocks import Vectors
from cpukernels.ops.reduce.summary import Context, Summary
from cpukernels.simd import (
    ELEMENTS,
    Span,
    Vector,
    bitcast,
    cast,
    fma,
    halves,
    like,
    load,
    maximum,
    minimum,
    reduce_min,
    select,
    size_of,
    splat,
)
from cpukernels.simd.compress import lowest_bit, mask_bits
from cpukernels.simd.maths import exp_of_nonpositive
from cpukernels.simd.maths.exponential import expm1_near_zero


class Sum(Summary):
    """Integers wrap around, and floats are added in blocks."""

    @property
    def planes(self) -> tuple[str, ...]:
        return "float64" if ELEMENTS[self.work].kind == "f" else self.work, *self.residual

    def start(self, lanes: int) -> Vectors:
        return (splat(0, self.work, lanes),)

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        return self.accumulate(a[0], b[0], a)


class IntegerProduct(Summary):
    """It wraps around."""

    cycles = 3

    def start(self, lanes: int) -> Vectors:
        return (splat(1, self.work, lanes),)

    def combine(self, a: Vectors, b: Vectors) -> Vectors:
        return (a[0] * b[0],)


class Product(Summary):
    """A fraction and an exponent: of 2, 1/2, 2, 1/2, ..., a plain product per lane overflows."""

    cycles = 5

    @property
    def work(self) -> str:
        return "float64"

    @property
    def planes(self) -> tuple[str, ...]:
        return "float64", "int64"

    def start(self, lanes: int) -> Vectors:
        return splat(1, "float64", lanes), splat(0, "int64", lanes)

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        if self.element == "float64":  # a subnormal product would lose bits
            small = abs(x) < 2.0**-1000
            x, sums = (
                select(small, x * 2.0**100, x),
                (sums[0], select(small, sums[1] - 100, sums[1])),
            )
        return self._multiply(sums, x)

    def _multiply(self, sums: Vectors, x: Vector) -> Vectors:
        bits = bitcast(sums[0] * x, "int64")
        field = (bits >> 52) & 0x7FF
        excess = select((field == 0) | (field == 0x7FF), 0, field - 1022)  # 0, inf and NaN stay
        return bitcast(bits - (excess << 52), "float64"), sums[1] + excess

    def combine(self, a: Vectors, b: Vectors) -> Vectors:
        return self._multiply((a[0], a[1] + b[1]), b[0])


class Largest(Summary):
    """NaN, if there is one."""

    cycles = 1.5
    depth = 512  # nothing is rounded
    sign: ClassVar[int] = 1

    @property
    def work(self) -> str:
        return "uint8" if self.element == "bool" else self.element

    def start(self, lanes: int) -> Vectors:
        kind, size, _ = ELEMENTS[self.work]
        low = -(1 << 8 * size - 1) if kind == "i" else 0
        ends = (-math.inf, math.inf) if kind == "f" else (low, low + (1 << 8 * size) - 1)
        return (splat(ends[self.sign < 0], self.work, lanes),)

    def combine(self, a: Vectors, b: Vectors) -> Vectors:
        return ((maximum if self.sign > 0 else minimum)(b[0], a[0]),)


class Smallest(Largest):
    """NaN, if there is one."""

    sign = -1


class WhereLargest(Largest):
    """The best value and its first column. NaN beats all else.

    Along a row it notes only the step that holds the best, and searches that step at the end.
    """

    cycles = 2

    @property
    def running(self) -> int:
        return self.lanes

    @property
    def planes(self) -> tuple[str, ...]:
        return self.work, "int64"

    def _beats(self, x: Vector, best: Vector) -> Any:
        return ~(x <= best if self.sign > 0 else x >= best) & (best == best)

    def start(self, lanes: int) -> Vectors:
        return *super().start(lanes), splat(0, f"int{max(8 * size_of(self.work), 32)}", lanes)

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        column = like(context.column, sums[1])
        if x.lanes == sums[0].lanes:
            return self.merge(sums, None, (x, column), None)
        # One test for NaN serves two quarters, and the next step need not wait for `_beats`.
        (a, b), (c, d) = map(halves, halves(x))
        best = self._better(self._better(self._better(a, b), self._better(c, d)), sums[0])
        if x.kind == "f":
            best = select(((a != a) | (b != b)) | ((c != c) | (d != d)), math.nan, best)
        return best, select(self._beats(best, sums[0]), column, sums[1])

    def _better(self, a: Vector, b: Vector) -> Any:
        """One instruction on x86. If either is NaN, it gives `b`."""
        return select(a > b if self.sign > 0 else a < b, a, b)

    def collapse(self, sums: Vectors, x: Span, count: Any) -> Vectors:
        (best,) = self.narrowed(sums[:1], 1)

        def is_best(each: Vector) -> Any:
            return (each == best[0]) | (each != each)

        start = cast(reduce_min(select(is_best(sums[0]), sums[1], count)), "int64")
        step = cast(load(x, start, count - start, lanes=self.wide), self.work)
        return best, splat(start + lowest_bit(mask_bits(is_best(step))), "int64", 1)

    def settle(self, sums: Vectors, scouted: Vectors, count: Any, position: Any) -> Vectors:
        return sums[0], cast(sums[1], "int64") + position

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        wins = self._beats(b[0], a[0])
        return select(wins, b[0], a[0]), select(wins, b[1], a[1])


class WhereSmallest(WhereLargest):
    """The best value and its first column. NaN beats all else."""

    sign = -1


class Exponentials(Summary):
    """The peak, and the sum of `exp(x - peak)`. A higher peak rescales the sum so far.

    Two running sums take turns, since each addition can lose eps / 2 beside the peak's 1.
    """

    cycles = 9
    depth = 64

    @property
    def scout(self) -> Summary:
        return Largest(*astuple(self))

    @property
    def planes(self) -> tuple[str, ...]:
        return self.work, "float64", *self.residual

    def pivot(self, scouted: Vectors, count: Any) -> Any:
        return select(scouted[0] == -math.inf, 0, scouted[0])  # such a block sums to 0, not NaN

    def start(self, lanes: int) -> Vectors:
        return (splat(0, self.work, lanes),) * 2

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        return sums[1], sums[0] + exp_of_nonpositive(x - context.pivot)

    def settle(self, sums: Vectors, scouted: Vectors, count: Any, position: Any) -> Vectors:
        return scouted[0], cast(sums[0] + sums[1], "float64")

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
