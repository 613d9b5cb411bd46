"""The S-shaped functions and the activations made of them.

The activations keep their relative accuracy in the negative tail, where the textbook forms such as
`1 + erf(x)` cancel. They tend to 0 at `-inf`.
"""

import math
from fractions import Fraction
from typing import Any

from cpukernels.jit.tracing import Value, traced
from cpukernels.simd.arithmetic import fma, select
from cpukernels.simd.convert import like
from cpukernels.simd.maths.coefficients import ERF, NORMAL_TAIL
from cpukernels.simd.maths.exponential import (
    LN2,
    Exponent,
    exp_near_zero,
    expm1_near_zero,
    far_beyond_range,
    nearest_exponent,
    reduce_by_ln2,
    scaled,
    short_and_rest,
)
from cpukernels.simd.maths.floats import (
    at_least,
    at_most,
    by_precision,
    cancelling_fma,
    copysign,
    fills_avx512_registers,
    format_of,
    polynomial,
    split_constant,
)

_CUBIC = Fraction("0.044715")
_ROOT_8_OVER_PI = Fraction("1.595769121605730711759784239737527473903434524659739")


def _times_sigmoid(numerator: Any, x: Value, zero: float) -> Any:
    """`numerator / (1 + exp(-x))`, as `2**n numerator / (2**n + exp(-r))`.

    Scaling comes last, so that nothing overflows and a subnormal result is rounded once.
    """
    exponent, r = reduce_by_ln2(at_most(x, 40.0), format_of(x).bias)
    return scaled(numerator / (_two_to(exponent) + exp_near_zero(-r)), exponent, zero)


def _two_to(exponent: Exponent) -> Any:
    return scaled(like(1, exponent.n), exponent)


@traced
def sigmoid(x: Value) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _times_sigmoid(1, at_least(x, -far_beyond_range(x)), 0.0)


@traced
def silu(x: Value) -> Any:
    """`x * sigmoid(x)`."""
    x = at_least(x, -far_beyond_range(x))
    return _times_sigmoid(x, x, -0.0)


@traced
def gelu_tanh(x: Value) -> Any:
    """`x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x**3)))`, as `x * sigmoid(c x (x**2 + k))`.

    The exponential magnifies its argument's error a hundredfold, so `x**2 + k` is kept in two
    parts, and its product with x is not rounded before the multiple of ln(2) is taken off.
    """
    c, (k, k_rest) = _ROOT_8_OVER_PI * _CUBIC, split_constant(1 / _CUBIC, by_precision(x, 20, 46))
    x = at_least(x, by_precision(x, -11.5, -23.0))
    y = at_most(x, 8.0)
    square = fma(y, y, k)
    square_rest = cancelling_fma(y, y, k - square) + k_rest
    exponent = nearest_exponent(y * square, float(c / LN2), format_of(x).bias)
    step, step_rest = short_and_rest(LN2 / c, x)
    small = fma(y, square_rest, exponent.n * -step_rest)
    minus_r = (cancelling_fma(y, square, exponent.n * -step) + small) * float(-c)
    return scaled(x / (_two_to(exponent) + 1 + expm1_near_zero(minus_r)), exponent, -0.0)


@traced
def erf(x: Value) -> Any:
    """The error function.

    The fourth root of `1 - erf` is so smooth that one polynomial covers all of it. The two
    squarings that undo the root work on the distance from 1, which keeps small results accurate.
    """
    a = at_most(abs(x), by_precision(x, 4.0, 6.0))
    z = fma(a, polynomial(a, ERF), a)
    z = fma(z * -0.125, z, z)
    return copysign(fma(z * -0.25, z, z), x)


def _normal_tail(a: Value) -> tuple[Any, Any, Any, Exponent]:
    """Give t, p, m and n: `exp(-a**2 / 2)` is `(1 + m) 2**n`, and `a Phi(-a)` is t p times it."""
    t, minus_half = a / (a + 2), a * -0.5
    exponent = nearest_exponent(a * minus_half, float(1 / LN2), format_of(a).bias)
    step, step_rest = short_and_rest(LN2, a)
    r = fma(exponent.n, -step_rest, cancelling_fma(a, minus_half, exponent.n * -step))
    return t, polynomial(by_precision(a, t, t - 0.5), NORMAL_TAIL), expm1_near_zero(r), exponent


@traced
def gelu(x: Value) -> Any:
    """`x Phi(x)`, with Phi the normal distribution, as `max(x, 0) - |x| Phi(-|x|)`."""
    a = abs(x) if fills_avx512_registers(x) else at_most(abs(x), by_precision(x, 16.0, 44.0))
    t, p, m, exponent = _normal_tail(a)
    return at_least(x, -0.0) - scaled(t * fma(p, m, p), exponent)


@traced
def gelu_slope(x: Value) -> Any:
    """`Phi(x) + x phi(x)`, the derivative of `gelu`. Beside that, LLVM finds most of it done."""
    a = at_most(abs(x), by_precision(x, 16.0, 44.0))
    t, p, m, exponent = _normal_tail(a)
    both = fma(p, fma(t, -0.5, 0.5), a * -((2 * math.pi) ** -0.5))
    below = scaled(fma(both, m, both), exponent)
    return select(x < 0, below, 1 - below)
