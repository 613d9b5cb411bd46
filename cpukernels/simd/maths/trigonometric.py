"""`sin`, its kin and their inverses. `x = n pi + r` with a whole n: `sin(x) = (-1)**n sin(r)`."""

import math
from fractions import Fraction
from typing import Any

from cpukernels.jit.elements import size_of
from cpukernels.jit.tracing import Value, traced
from cpukernels.simd.arithmetic import fma, select, sqrt, unify
from cpukernels.simd.convert import bitcast, cast, like
from cpukernels.simd.maths.coefficients import ARCSIN, ARCTAN, INVERSE_PI, SIN, TAN
from cpukernels.simd.maths.floats import (
    bits_of,
    by_precision,
    cancelling_fma,
    copysign,
    format_of,
    odd_polynomial,
    rarely,
    split_constant,
    to_whole,
    two_product,
    two_sum,
)

_PI = Fraction(2**600) / sum(map(Fraction, INVERSE_PI[:4]))


def _negated_if_odd(r: Value, rounded: Value) -> Any:
    """`(-1)**n r`, where the low bits of `rounded` hold n."""
    return bitcast(bits_of(r) ^ (bits_of(rounded) << 8 * size_of(r.element) - 1), r.element)


def _reduce(x: Value, phase: float) -> tuple[Any, Any]:
    """For a moderate x, r and a float with n in its low bits, where `x + phase pi = n pi + r`."""
    form = format_of(x)
    if phase:
        rounded = fma(x, 1 / math.pi, phase) + form.rounder
        n = rounded - form.rounder - phase
    else:
        rounded = fma(x, 1 / math.pi, form.rounder)
        n = rounded - form.rounder
    for part in split_constant(_PI, *[form.fraction_bits + 1] * 2):
        x = cancelling_fma(n, -part, x)
    return x, rounded


def _reduce_huge(x: Value, phase: float, factor: int = 1) -> tuple[Any, Any]:
    """`_reduce` of `factor * x` for any x, in float64.

    It multiplies x exactly by each piece of a long `1 / pi`, and adds up the products' fractions.
    The leading products are even numbers, and drop out.
    """
    wide = cast(x, "float64") * (factor * 2.0**-600)
    high, low, n = like(phase, wide), like(0, wide), like(format_of(wide).rounder, wide)
    for piece in INVERSE_PI[: by_precision(x, 4, None)]:
        for part in two_product(wide, piece):
            high, lost = two_sum(high, part - 2 * to_whole(0.5 * part))
            whole = to_whole(high)
            high, low, n = high - whole, low + lost, n + whole
    high, low = two_sum(high, low)
    pi, pi_rest = split_constant(_PI, 53)
    return fma(high, pi, fma(high, pi_rest, low * pi)), n


def _is_huge(x: Value) -> Any:
    return abs(x) > by_precision(x, 2.0**16, 2.0**36)


def _shifted_sine(x: Value, phase: float) -> Any:
    r = rarely(
        _is_huge(x),
        lambda: cast(_negated_if_odd(*_reduce_huge(x, phase)), x.element),
        _negated_if_odd(*_reduce(x, phase)),
    )
    sine = odd_polynomial(r, r * r, SIN)
    return select(sine > 1, 1, select(sine < -1, -1, sine))  # rounding may overshoot


@traced
def sin(x: Value) -> Any:
    """The sine of an angle in radians, however large."""
    return select(x == 0, x, _shifted_sine(x, 0))


@traced
def cos(x: Value) -> Any:
    """The cosine of an angle in radians, however large."""
    return select(abs(x) < by_precision(x, 2.0**-13, 2.0**-27), 1, _shifted_sine(x, 0.5))


@traced
def tan(x: Value) -> Any:
    """The tangent of an angle in radians, however large. `2 x = n pi + r` leaves `tan(r / 2)`."""

    def from_parts(r: Any, n: Any) -> Any:
        half = cast(r, x.element) * 0.5
        tangent = odd_polynomial(half, half * half, TAN)
        return select(bits_of(n) & 1 != 0, -1 / tangent, tangent)

    usual = from_parts(*_reduce(2 * x, 0))
    result = rarely(_is_huge(2 * x), lambda: from_parts(*_reduce_huge(x, 0, 2)), usual)
    return select(x == 0, x, result)


def _small_arcsine(x: Value) -> tuple[Any, Any]:
    """Whether `|x| <= 1/2`; and then `arcsin(|x|)`, but else `arccos(|x|) / 2`."""
    is_small = abs(x) <= 0.5
    square = select(is_small, x * x, fma(abs(x), -0.5, 0.5))
    return is_small, odd_polynomial(select(is_small, abs(x), sqrt(square)), square, ARCSIN)


@traced
def arcsin(x: Value) -> Any:
    """The inverse sine; NaN outside -1 to 1."""
    is_small, angle = _small_arcsine(x)
    return copysign(select(is_small, angle, fma(angle, -2, math.pi / 2)), x)


@traced
def arccos(x: Value) -> Any:
    """The inverse cosine; NaN outside -1 to 1."""
    is_small, angle = _small_arcsine(x)
    near_an_end = select(x > 0, 2 * angle, fma(angle, -2, math.pi))
    return select(is_small, math.pi / 2 - copysign(angle, x), near_an_end)


@traced
def arctan2(y: Any, x: Any) -> Any:
    """The angle of the point (x, y), with the special cases of C's `atan2`."""
    y, x = unify(y, x)
    is_steep = abs(y) > abs(x)
    slope = select(is_steep, abs(x), abs(y)) / select(is_steep, abs(y), abs(x))
    diagonal = select(y == 0, 0, like(math.pi / 4, y))  # also for 0 / 0 and inf / inf
    angle = select(abs(y) == abs(x), diagonal, odd_polynomial(slope, slope * slope, ARCTAN))
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return copysign(select(bits_of(x) < 0, math.pi - angle, angle), y)


@traced
def arctan(x: Value) -> Any:
    """The inverse tangent."""
    return arctan2(x, 1.0)
