"""`exp` and its kin: `x = n ln(2) + r` with a whole n, so that `exp(x) = 2**n exp(r)`."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

from cpukernels.jit.tracing import Value, traced
from cpukernels.simd.arithmetic import fma, select
from cpukernels.simd.convert import bitcast
from cpukernels.simd.maths.coefficients import EXP, EXPM1
from cpukernels.simd.maths.floats import (
    at_least,
    at_most,
    avx512,
    bits_of,
    by_precision,
    copysign,
    fills_avx512_registers,
    format_of,
    horner,
    polynomial,
    split_constant,
)

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")


class Exponent(NamedTuple):
    """A whole number n, in the two forms that scaling by `2**n` needs."""

    n: Any  # as a float
    biased: Any  # a float whose low bits hold n, plus the format's bias, plus an offset


def nearest_exponent(x: Value, factor: float, offset: int = 0) -> Exponent:
    """The whole number nearest to `x * factor`."""
    rounder = format_of(x).rounder + format_of(x).bias + offset
    biased = fma(x, factor, rounder)
    return Exponent(biased - rounder, biased)


def short_and_rest(step: Fraction, x: Value) -> tuple[float, ...]:
    """`step` in two parts, the first so short that its product with any exponent is exact."""
    return split_constant(step, by_precision(x, 15, 41))


@traced
def reduce_by_ln2(x: Value, offset: int = 0) -> tuple[Exponent, Any]:
    """n and r, with `x = n ln(2) + r` and `|r| <= ln(2) / 2`. The caller has clamped `x`."""
    exponent, (high, low) = nearest_exponent(x, float(1 / LN2), offset), short_and_rest(LN2, x)
    return exponent, fma(exponent.n, -low, fma(exponent.n, -high, x))


@traced
def exp_near_zero(r: Value, factor: float = 1.0) -> Any:
    """`factor * exp(r)` for `|r| <= ln(2) / 2`. The factor, a power of two, costs nothing."""
    return horner(r, [factor * term for term in (1, *EXP[r.element])])


@traced
def expm1_near_zero(r: Value) -> Any:
    """`exp(r) - 1` for `|r| <= ln(2) / 2`."""
    return fma(r * r, polynomial(r, EXPM1), r)


@traced
def power_of_two(exponent: Exponent) -> Any:
    """`2**(n + offset)`, which must be a normal float."""
    biased = exponent.biased
    return bitcast(bits_of(biased) << format_of(biased).fraction_bits, biased.element)


@traced
def scaled(x: Value, exponent: Exponent, zero: float = 0.0) -> Any:
    """`x * 2**n`, also if that is subnormal or infinite. The offset must be the format's bias.

    The generic form multiplies by two normal floats, and so takes n up to twice their range.
    `|x|` is below 2**11 wherever n is very low, and `zero` has the sign that x has there.
    """
    if fills_avx512_registers(x):
        # Left to underflow, vscalef takes some 200 cycles to arrive at zero.
        vanishes = exponent.n < -(format_of(x).bias + format_of(x).fraction_bits + 12)
        return avx512("scalef", x, exponent.n, live=~vanishes, dead=zero)
    bits, shift = bits_of(exponent.biased), format_of(x).fraction_bits
    half = bits >> 1 << shift
    return x * bitcast(half, x.element) * bitcast((bits << shift) - half, x.element)


def far_beyond_range(x: Value) -> float:
    """An argument that takes `exp` far past overflow or underflow, and that `scaled` can serve."""
    return by_precision(x, 130.0, 1000.0)


def _above_underflow(x: Value) -> Any:
    """Keep an argument from lying far below the range.

    With AVX-512, `scaled` ignores whatever a lower argument gives.
    """
    return x if fills_avx512_registers(x) else at_least(x, -far_beyond_range(x))


@traced
def exp(x: Value) -> Any:
    """`e**x`. It is exactly 1 at 0 and 0 at `-inf`, and keeps subnormal results."""
    x = at_most(_above_underflow(x), far_beyond_range(x))
    exponent, r = reduce_by_ln2(x, format_of(x).bias)
    return scaled(exp_near_zero(r), exponent)


@traced
def exp2(x: Value) -> Any:
    """`2**x`, which is exact for a whole x."""
    limit = far_beyond_range(x) / math.log(2)
    x = at_most(at_least(x, -limit), limit)
    exponent = nearest_exponent(x, 1.0, format_of(x).bias)
    return scaled(exp_near_zero((x - exponent.n) * math.log(2)), exponent)


@traced
def exp_of_nonpositive(x: Value) -> Any:
    """The bits of `exp`, in fewer steps, for `x <= 40` or NaN."""
    offset = format_of(x).bias // 2  # keeps the power of two normal where the result is not
    exponent, r = reduce_by_ln2(_above_underflow(x), offset)
    if fills_avx512_registers(x):
        return scaled(exp_near_zero(r), exponent)
    return exp_near_zero(r, 2.0**-offset) * power_of_two(exponent)


@traced
def expm1(x: Value) -> Any:
    """`e**x - 1`, accurate near 0."""
    clamped = at_most(at_least(x, -40.0), by_precision(x, 89.0, 710.0))
    exponent, r = reduce_by_ln2(clamped, -1)
    half = power_of_two(exponent)  # 2**n itself may overflow where the result does not
    return select(abs(x) < 2.0**-60, x, 2 * fma(half, expm1_near_zero(r), half - 0.5))


@traced
def tanh(x: Value) -> Any:
    """The hyperbolic tangent, as `q / (q + 1)` with `q = expm1(2 |x|) / 2`."""
    a = at_most(abs(x), 20.0)
    exponent = nearest_exponent(a, float(2 / LN2))
    r = fma(exponent.n, -math.log(2) / 2, a)  # one part will do: tanh is flat where n is large
    terms = [term * 2.0**k for k, term in enumerate(EXPM1[x.element], 1)]  # of expm1(2 r) / 2
    scale = power_of_two(exponent)
    q = fma(scale, fma(r * r, horner(r, terms), r), fma(scale, 0.5, -0.5))
    return copysign(q / (q + 1), x)
