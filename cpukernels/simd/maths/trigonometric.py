"""`sin` and `cos`: `x = n pi + r` with a whole n, so that `sin(x) = (-1)**n sin(r)`."""

import math
from fractions import Fraction
from typing import Any

from cpukernels.jit.elements import size_of
from cpukernels.jit.tracing import Value, traced
from cpukernels.simd.arithmetic import fma, select
from cpukernels.simd.convert import bitcast, cast, like
from cpukernels.simd.maths.coefficients import INVERSE_PI, SIN
from cpukernels.simd.maths.floats import (
    bits_of,
    by_precision,
    cancelling_fma,
    format_of,
    polynomial,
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


def _reduce(x: Value, phase: float) -> Any:
    """An angle within pi / 2 of zero that has the sine of `x + phase * pi`, for a moderate x."""
    form = format_of(x)
    if phase:
        rounded = fma(x, 1 / math.pi, phase) + form.rounder
        n = rounded - form.rounder - phase
    else:
        rounded = fma(x, 1 / math.pi, form.rounder)
        n = rounded - form.rounder
    for part in split_constant(_PI, *[form.fraction_bits + 1] * 2):
        x = cancelling_fma(n, -part, x)
    return _negated_if_odd(x, rounded)


def _reduce_huge(x: Value, phase: float) -> Any:
    """`_reduce` for any x, in float64.

    It multiplies x exactly by each piece of a long `1 / pi`, and adds up the products' fractions.
    The leading products are even numbers, and drop out.
    """
    wide = cast(x, "float64") * 2.0**-600
    high, low, n = like(phase, wide), like(0, wide), like(format_of(wide).rounder, wide)
    for piece in INVERSE_PI[: by_precision(x, 4, None)]:
        for part in two_product(wide, piece):
            high, lost = two_sum(high, part - 2 * to_whole(0.5 * part))
            whole = to_whole(high)
            high, low, n = high - whole, low + lost, n + whole
    high, low = two_sum(high, low)
    pi, pi_rest = split_constant(_PI, 53)
    return cast(_negated_if_odd(fma(high, pi, fma(high, pi_rest, low * pi)), n), x.element)


def _shifted_sine(x: Value, phase: float) -> Any:
    huge = abs(x) > by_precision(x, 2.0**16, 2.0**36)
    r = rarely(huge, lambda: _reduce_huge(x, phase), _reduce(x, phase))
    square = r * r
    sine = fma(r * square, polynomial(square, SIN), r)
    return select(sine > 1, 1, select(sine < -1, -1, sine))  # rounding may overshoot


@traced
def sin(x: Value) -> Any:
    """The sine of an angle in radians, however large."""
    return select(x == 0, x, _shifted_sine(x, 0))


@traced
def cos(x: Value) -> Any:
    """The cosine of an angle in radians, however large."""
    return select(abs(x) < by_precision(x, 2.0**-13, 2.0**-27), 1, _shifted_sine(x, 0.5))
