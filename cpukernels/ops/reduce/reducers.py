"""What each reduction computes, apart from where its elements come from and in which order.

A `Reducer` is fixed at compile time, and its methods are traced into the loops of `fold.py`. They
work lane by lane, so the same lines serve whether the lanes hold parts of one row or one row each.
The simplest reducer is an identity and an operation, and the simplest sum is a step:

    class Minimum(Reducer):                  class SumOfMagnitudes(Sum):
        identity = math.inf                      def step(self, sums, x, context):
        def operation(self, a, b):                   return (sums[0] + abs(x),)
            return minimum(a, b)

All else has a default, which a reducer with several accumulators or a wider state overrides:

    start, step     the accumulators, in registers, over a block that is in L1
    combine         the accumulators of two lanes of one row
    to_state        a block's accumulators as state, which is float64 where errors would pile up
    merge           the state of two stretches of a row

An *epilogue*, at the end of this file, turns the state of whole rows into their results.
"""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, ClassVar, NamedTuple

from cpukernels.jit.tracing import once_if
from cpukernels.loops.compensated import compensated_add
from cpukernels.ops.reduce.driver import Terms
from cpukernels.simd import (
    ELEMENTS,
    Vector,
    bitcast,
    cast,
    fma,
    halves,
    like,
    maximum,
    minimum,
    reduce_min,
    select,
    size_of,
    splat,
    sqrt,
    traced,
)
from cpukernels.simd.compress import any_true, lowest_bit, mask_bits

Vectors = tuple[Vector, ...]
Load = Callable[[Any], Vector]  # reads again the wide step that starts at a column of the block


class Context(NamedTuple):
    """What a reducer knows about the block that it folds."""

    count: Any  # its columns
    position: Any = None  # of its first column in the row
    scale: Any = None  # by which `Squares` multiplies the elements
    pivot: Any = None  # what the prepass found, which the steps subtract
    column: Any = None  # where the present step starts


@dataclass(frozen=True, repr=False)
class Reducer:
    """One kind of reduction, for one element type and vector width."""

    element: str
    vector_bytes: int  # 0 for one element at a time

    identity: ClassVar[float]  # for integers, an infinity stands for the end of their range
    filler: ClassVar[float] = 0  # what dead lanes read
    accumulators: ClassVar[int] = 1
    prepass: ClassVar["type[Reducer] | None"] = None  # folds each block first, to find the pivot
    cycles: ClassVar[float] = 1  # for each vector
    depth: ClassVar[int] = 32  # steps in a block, and so roundings in an accumulator
    registers: ClassVar[int] = 4  # that an accumulator takes along a row

    def __repr__(self) -> str:
        return f"{type(self).__module__}.{type(self).__name__}{astuple(self)}"

    @property
    def work(self) -> str:
        """The type of the accumulators."""
        return "uint8" if self.element == "bool" else self.element

    @property
    def planes(self) -> tuple[str, ...]:
        """The types of the state."""
        return (self.work,)

    @property
    def lanes(self) -> int:
        """Lanes in a tail, and in a vector of state."""
        return self.vector_bytes // max(size_of(self.work), 4) or 1

    @property
    def wide(self) -> int:
        """Lanes in the main loops: four registers, which hide an addition's latency."""
        return 4 * self.lanes if self.vector_bytes else 1

    @property
    def end_cycles(self) -> float:
        """The cost of ending a block along a row: its tail, and combining the lanes."""
        return 8 + 5 * self.cycles + 40 * bool(self.prepass)

    def operation(self, a: Vector, b: Vector) -> Vector:
        raise NotImplementedError

    def start(self, lanes: int) -> Vectors:
        (kind, size, _), identity = ELEMENTS[self.work], self.identity
        if kind != "f":
            low = -(1 << 8 * size - 1) if kind == "i" else 0
            identity = min(max(identity, low), low + (1 << 8 * size) - 1)
        return (splat(identity, self.work, lanes),) * self.accumulators

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        return self.combine(sums, (x,))

    def combine(self, a: Vectors, b: Vectors) -> Vectors:
        return tuple(map(self.operation, a, b))

    def collapse(self, sums: Vectors, load: Load, context: Context) -> Vectors:
        """Combine the lanes that ran along one row."""
        return narrowed(self, sums, 1)

    def to_state(self, sums: Vectors, context: Context) -> Vectors:
        return tuple(map(cast, sums, self.planes))

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        return self.combine(a, b)


def narrowed(reducer: Reducer, sums: Vectors, lanes: int) -> Vectors:
    """Combine the halves of accumulators until so many lanes are left."""
    while sums[0].lanes > lanes:
        sums = reducer.combine(*zip(*map(halves, sums), strict=True))
    return sums


class Maximum(Reducer):
    """The largest element, or NaN if there is one."""

    identity = -math.inf
    cycles, depth = 1.5, 512  # nothing is rounded, so blocks may be long

    def operation(self, a: Vector, b: Vector) -> Vector:
        return maximum(b, a)


class Minimum(Maximum):
    """The smallest element, or NaN if there is one."""

    identity = math.inf

    def operation(self, a: Vector, b: Vector) -> Vector:
        return minimum(b, a)


class NanMaximum(Maximum):
    """The largest element that is no NaN, or NaN if there is none."""

    def start(self, lanes: int) -> Vectors:
        is_float = ELEMENTS[self.work].kind == "f"
        return (splat(math.nan, self.work, lanes),) if is_float else super().start(lanes)

    def operation(self, a: Vector, b: Vector) -> Vector:
        return select((b > a if self.identity < 0 else b < a) | (a != a), b, a)


class NanMinimum(NanMaximum):
    """The smallest element that is no NaN, or NaN if there is none."""

    identity = math.inf


class IntegerProduct(Reducer):
    """A product that wraps around."""

    identity, cycles = 1, 3

    def operation(self, a: Vector, b: Vector) -> Vector:
        return a * b


class Sum(Reducer):
    """A sum. Integers wrap around, and blocks of floats are added up in float64.

    If the accumulators are float64 already, a last plane holds what those additions lost.
    """

    identity = 0

    @property
    def work(self) -> str:
        return "int64" if self.element == "bool" else self.element

    @property
    def residual(self) -> tuple[str, ...]:
        return ("float64",) * (self.work == "float64")

    @property
    def planes(self) -> tuple[str, ...]:
        return "float64" if ELEMENTS[self.work].kind == "f" else self.work, *self.residual

    def operation(self, a: Vector, b: Vector) -> Vector:
        return a + b

    def accumulate(self, total: Vector, addend: Vector, state: Vectors) -> Vectors:
        """Give `total + addend`, and then the next residual if `state` ends in one."""
        return compensated_add(total, addend + state[-1]) if self.residual else (total + addend,)

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        return self.accumulate(a[0], b[0], a)


class Count(Sum):
    """The number of true elements. Within a block, 32 bits hold it."""

    depth, work, planes = 512, "int32", ("int64",)


class NanMean(Sum):
    """The sum of the elements that are no NaN, and their number."""

    cycles, accumulators = 2, 2

    @property
    def planes(self) -> tuple[str, ...]:
        return "float64", "float64", *self.residual

    def counts(self, x: Vector) -> Any:
        return x == x

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        counts = self.counts(x)
        return select(counts, sums[0] + x, sums[0]), select(counts, sums[1] + 1, sums[1])

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        total, *residual = self.accumulate(a[0], b[0], a)
        return total, a[1] + b[1], *residual


class MeanOfSquares(NanMean):
    """The same for squares, where a negative number marks a gap and NaN counts."""

    def counts(self, x: Vector) -> Any:
        return ~(x < 0)


class Product(Reducer):
    """A fraction and an exponent: of 2, 1/2, 2, 1/2, ..., a plain product per lane overflows."""

    cycles, depth, work, planes = 3, 512, "float64", ("float64", "int64")
    filler, end_cycles = 1, 60  # a 0 would take the careful way

    def start(self, lanes: int) -> Vectors:
        return splat(1, "float64", lanes), splat(0, "int64", lanes)

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        """Multiply. Only a product that has left the middle of the range is done with care."""

        def carefully(_: Any) -> Vectors:
            (fraction, exponent), small = self._normalised(*sums), abs(x) < 2.0**-1000
            factor = select(small, x * 2.0**100, x)  # a subnormal product would lose bits
            return self._normalised(fraction * factor, select(small, exponent - 100, exponent))

        return self._unless_far((sums[0] * x, sums[1]), carefully)

    def combine(self, a: Vectors, b: Vectors) -> Vectors:
        return self._unless_far((a[0] * b[0], a[1] + b[1]), lambda x: self._normalised(*x))

    def _unless_far(self, quick: Vectors, otherwise: Callable[[Vectors], Vectors]) -> Vectors:
        """Keep fractions that are within 2**256 of 1. Their exponents' top bits then tell so."""
        offsets = bitcast(quick[0], "int64") - (1023 - 256 << 52)
        while offsets.lanes > self.lanes:
            low, high = halves(offsets)
            offsets = low | high
        return once_if(any_true(offsets & (3 << 61) != 0), otherwise, quick)

    def _normalised(self, fraction: Vector, exponent: Vector) -> Vectors:
        bits = bitcast(fraction, "int64")
        field = (bits >> 52) & 0x7FF
        excess = select((field == 0) | (field == 0x7FF), 0, field - 1022)  # 0, inf and NaN stay
        return bitcast(bits - (excess << 52), "float64"), exponent + excess


class ArgMax(Maximum):
    """The best value and its first column. NaN beats all else.

    Along a row it notes only the step that holds the best, and searches that step at the end.
    That is 1.4 times as fast as noting a column for every lane.
    """

    cycles, registers, end_cycles = 2, 1, 80

    @property
    def planes(self) -> tuple[str, ...]:
        return self.work, "int64"

    def _beats(self, x: Vector, best: Vector) -> Any:
        return ~(x <= best if self.identity < 0 else x >= best) & (best == best)

    def _better(self, a: Vector, b: Vector) -> Any:
        """Pick the better of two, in one instruction on x86. If either is NaN, it gives `b`."""
        return select(a > b if self.identity < 0 else a < b, a, b)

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

    def collapse(self, sums: Vectors, load: Load, context: Context) -> Vectors:
        (best,) = narrowed(self, sums[:1], 1)

        def is_best(each: Vector) -> Any:
            return (each == best[0]) | (each != each)

        start = cast(reduce_min(select(is_best(sums[0]), sums[1], context.count)), "int64")
        return best, splat(start + lowest_bit(mask_bits(is_best(load(start)))), "int64", 1)

    def to_state(self, sums: Vectors, context: Context) -> Vectors:
        return sums[0], cast(sums[1], "int64") + context.position

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        wins = self._beats(b[0], a[0])
        return select(wins, b[0], a[0]), select(wins, b[1], a[1])


class ArgMin(ArgMax, Minimum):
    """The same search, with the identity and the operation of `Minimum`."""


class Limits(NamedTuple):
    """When a row is rescaled, and by what. Its squares then sum to a normal float."""

    huge: float  # a mean square above this, or below its inverse, is out of range
    down: float
    up: float
    small: float  # neighbouring floats above this differ by enough to square


LIMITS = {
    "float32": Limits(2.0**100, 2.0**-72, 2.0**90, 2.0**-20),
    "float64": Limits(2.0**900, 2.0**-540, 2.0**600, 2.0**-380),
}


class Squares(Sum):
    """The sum of `x**2`.

    Squares leave the range of floats long before the values do. Rather than pay for that on every
    row, a band is first summed as it is. If a row's sum is then out of range, the band is summed
    again with that row multiplied by a power of two. That is exact, and other rows keep their bits.
    """

    cycles, depth = 1.5, 64

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        scaled = x * context.scale
        return (fma(scaled, scaled, sums[0]),)

    def out_of_range(self, state: Vectors, terms: Terms) -> tuple[Any, Any]:
        """Give masks of the rows that have to be scaled down, and up."""
        mean_square, huge = state[0] * (1 / terms.length), LIMITS[self.work].huge
        return ~(mean_square < huge), mean_square + terms.eps < 1 / huge


class _RoughMean(Sum):
    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        return (fma(x, context.scale, sums[0]),)

    def to_state(self, sums: Vectors, context: Context) -> Vectors:
        return (sums[0] * (1 / cast(context.count, self.work)),)


class Moments(Squares):
    """The sum of squares about the mean, and the mean as `centre + offset`.

    Each block is centred on its own rough mean. The sum of the deviations corrects that, and
    blocks are merged by the update of Chan, Golub and LeVeque. A constant row gives exactly 0.
    """

    cycles, accumulators, prepass = 3, 2, _RoughMean

    @property
    def planes(self) -> tuple[str, ...]:
        return "float64", self.work, "float64", *self.residual

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        deviation = fma(x, context.scale, -context.pivot)
        return fma(deviation, deviation, sums[0]), sums[1] + deviation

    def to_state(self, sums: Vectors, context: Context) -> Vectors:
        (squares, deviations), inverse = sums, 1 / cast(context.count, self.work)
        centre = fma(deviations, inverse, context.pivot)
        shift = centre - context.pivot
        rest = fma(-shift, like(context.count, shift), deviations)
        offset = rest * inverse
        squares = fma(-offset, rest, fma(-shift, deviations + rest, squares))
        return cast(select(squares < 0, 0, squares), "float64"), centre, cast(offset, "float64")

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        share = cast(count, "float64") * (1 / cast(seen + count, "float64"))
        gap = (cast(b[1], "float64") - cast(a[1], "float64")) + (b[2] - a[2])
        squares, *residual = self.accumulate(a[0], fma(gap * gap, share * seen, b[0]), a)
        mean = a[1], fma(gap, share, a[2])
        return squares, *(compensated_add(*mean) if residual else mean), *residual

    def out_of_range(self, state: Vectors, terms: Terms) -> tuple[Any, Any]:
        huge, tiny = super().out_of_range(state, terms)
        return huge, tiny & (abs(state[1]) < LIMITS[self.work].small)


def divided(reducer: Reducer, x: Any, divisor: Any) -> Any:
    """Divide in float64. For a float32 result the quicker product is as good."""
    return x / divisor if reducer.work == "float64" else x * (1 / divisor)


@traced
def first_plane(reducer: Reducer, state: Vectors, scale: Any, terms: Terms) -> Any:
    """Give a sum, an extreme or a product of integers as it is."""
    return state[0]


@traced
def second_plane(reducer: Reducer, state: Vectors, scale: Any, terms: Terms) -> Any:
    """Give an extreme's column."""
    return state[1]


@traced
def product(reducer: Reducer, state: Vectors, scale: Any, terms: Terms) -> Any:
    """Compute `fraction * 2**exponent`, by factors that are normal floats."""
    result, exponent = state
    for _ in range(3):
        part = minimum(maximum(exponent, -1000), 1000)
        result, exponent = result * bitcast((part + 1023) << 52, "float64"), exponent - part
    return result


@traced
def average(reducer: Reducer, state: Vectors, scale: Any, terms: Terms) -> Any:
    """Divide a sum by the length, which gives NaN for an empty row."""
    return divided(reducer, state[0], terms.length)


@traced
def counted_average(reducer: Reducer, state: Vectors, scale: Any, terms: Terms) -> Any:
    """Divide a sum by its own count less `ddof`. Give NaN if that leaves nothing."""
    divisor = state[1] - terms.ddof
    return select(divisor > 0, state[0] / divisor, math.nan)


@traced
def counted_root(reducer: Reducer, state: Vectors, scale: Any, terms: Terms) -> Any:
    """Give the root of `counted_average`."""
    return sqrt(counted_average(reducer, state, scale, terms))


@traced
def variance(reducer: Reducer, state: Vectors, scale: Any, terms: Terms) -> Any:
    """Undo the scale in two steps, so that only a true value out of range is infinite."""
    scaled = cast(divided(reducer, state[0], terms.divisor), reducer.work)
    return _unscaled(_unscaled(scaled, scale), scale)


@traced
def deviation(reducer: Reducer, state: Vectors, scale: Any, terms: Terms) -> Any:
    """Take the root while the variance is still in range, and then undo the scale."""
    return _unscaled(sqrt(cast(divided(reducer, state[0], terms.divisor), reducer.work)), scale)


def _unscaled(x: Any, scale: Any) -> Any:
    limits = LIMITS[x.element]
    return x * select(scale < 1, 1 / limits.down, select(scale > 1, 1 / limits.up, scale))


BY_NAME: dict[str, tuple[type[Reducer], Any]] = {  # NumPy's reductions: a reducer and an epilogue
    "sum": (Sum, first_plane),
    "prod": (Product, product),
    "mean": (Sum, average),
    "var": (Moments, variance),
    "std": (Moments, deviation),
    "max": (Maximum, first_plane),
    "min": (Minimum, first_plane),
    "argmax": (ArgMax, second_plane),
    "argmin": (ArgMin, second_plane),
    # These read what a formula has made of the elements: truth values, or squared deviations.
    "any": (Maximum, first_plane),
    "all": (Minimum, first_plane),
    "count_nonzero": (Count, first_plane),
    "nanmax": (NanMaximum, first_plane),
    "nanmin": (NanMinimum, first_plane),
    "nanmean": (NanMean, counted_average),
    "nanvar": (MeanOfSquares, counted_average),
    "nanstd": (MeanOfSquares, counted_root),
}
