"""`log` and its kin: `x = 2**n m` with m near 1, so that `log(x) = n ln(2) + log(m)`."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from cpukernels.jit.tracing import Value, traced
from cpukernels.simd.arithmetic import fma, select
from cpukernels.simd.convert import bitcast, like
from cpukernels.simd.maths.coefficients import LOG1P
from cpukernels.simd.maths.floats import (
    avx512,
    bits_of,
    fills_avx512_registers,
    format_of,
    polynomial,
    rarely,
)

_THREE_QUARTERS_UP, _NAN_IF_NEGATIVE = 0b0011, 0b1000  # modes of vgetmant
_LOG10_OF_2 = Fraction("0.301029995663981195213738894724493026768")


def _split(bits: Value, element: str) -> tuple[Any, Any]:
    """`exponent_and_mantissa` of a positive normal float, from its bits."""
    model = bitcast(bits, element)
    form, shift = format_of(model), format_of(model).fraction_bits
    biased = (bits + (1 << shift - 1)) >> shift  # from 3/2 up, the addition carries
    m = bitcast(bits - ((biased - form.bias) << shift), element)
    # Few CPUs convert 64-bit integers, so the number is put into the low bits of a float.
    raised = bitcast(biased | bits_of(like(form.rounder, model)), element)
    return raised - (form.rounder + form.bias), m


@traced
def exponent_and_mantissa(x: Value) -> tuple[Any, Any]:
    """n and m, with `x = 2**n m` and `3/4 <= m < 3/2`.

    For 0 and `inf`, n is infinite. For a negative `x` or NaN, n or m is NaN.
    """
    if fills_avx512_registers(x):
        m = avx512("getmant", x, mode=_THREE_QUARTERS_UP | _NAN_IF_NEGATIVE)
        return avx512("getexp", x) - avx512("getexp", m), m
    form, shift = format_of(x), format_of(x).fraction_bits
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = bits_of(select(subnormal, x * 2.0**shift, x))
    n, m = _split(bits, x.element)
    n -= select(subnormal, like(shift, x), 0)
    n = select(x > 0, n, select(x == 0, -math.inf, like(math.nan, x)))
    return select(x == math.inf, x, n), m


def _log1p_near_zero(f: Value) -> Any:
    return fma(f * f, polynomial(f, LOG1P), f)


def _logarithm(x: Value, combine: Callable[[Any, Any], Any]) -> Any:
    """Give `combine(n, log(m))`."""

    def from_parts(n: Any, m: Any) -> Any:
        return combine(n, _log1p_near_zero(m - 1))

    if fills_avx512_registers(x):
        return from_parts(*exponent_and_mantissa(x))
    normal = (x >= 2.0 ** (1 - format_of(x).bias)) & (x < math.inf)
    usual = from_parts(*_split(bits_of(x), x.element))
    return rarely(~normal, lambda: from_parts(*exponent_and_mantissa(x)), usual)


@traced
def log(x: Value) -> Any:
    """The natural logarithm: `-inf` at 0, and NaN below."""
    return _logarithm(x, lambda n, rest: fma(n, math.log(2), rest))


@traced
def log2(x: Value) -> Any:
    """The logarithm to base 2, which is exact for its powers."""
    return _logarithm(x, lambda n, rest: fma(rest, 1 / math.log(2), n))


@traced
def log10(x: Value) -> Any:
    """The logarithm to base 10, which is exact for 1, 10, 100 and so on."""
    # The short part is rounded down, so that an infinite n meets no negative factor.
    short = Fraction(math.floor(_LOG10_OF_2 * 2**15), 2**15)
    high, low, factor = float(short), float(_LOG10_OF_2 - short), math.log10(math.e)
    return _logarithm(x, lambda n, rest: fma(n, high, fma(rest, factor, n * low)))


@traced
def log1p(x: Value) -> Any:
    """`log(1 + x)`, accurate near 0."""
    rounded = 1 + x
    n, m = exponent_and_mantissa(rounded)
    lost = select(abs(n) < 60, (x - (rounded - 1)) / rounded, 0)  # by that rounding, to first order
    near_zero = _log1p_near_zero(select(n == 0, x, m - 1))
    return select(x == 0, x, fma(n, math.log(2), near_zero + select(n == 0, 0, lost)))
