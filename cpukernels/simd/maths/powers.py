"""`power`: `exp(y log(x))`, with the logarithm and the product carried in two floats each.

The exponential magnifies an error in its argument by up to 700, which is why one float won't do.
"""

import math
from typing import Any

from cpukernels.jit.tracing import Value, traced
from cpukernels.simd.arithmetic import fma, select, unify
from cpukernels.simd.maths.coefficients import ATANH, EXPM1
from cpukernels.simd.maths.exponential import (
    LN2,
    far_beyond_range,
    nearest_exponent,
    scaled,
    short_and_rest,
)
from cpukernels.simd.maths.floats import (
    at_least,
    at_most,
    bits_of,
    cancelling_fma,
    format_of,
    polynomial,
    to_whole,
    two_product,
    two_sum,
)
from cpukernels.simd.maths.logarithm import exponent_and_mantissa


def _long_log(x: Value) -> tuple[Any, Any]:
    """`log(x) = n ln(2) + 2 atanh(s)`, with `s = (m - 1) / (m + 1)`, as a sum of two floats."""
    n, m = exponent_and_mantissa(x)
    above, (below, below_rest) = m - 1, two_sum(m, 1)
    s = above / below
    s_rest = (cancelling_fma(-s, below, above) - s * below_rest) / below
    square, square_rest = two_product(s, s)
    cube, cube_rest = two_product(square, s)
    third = cube * (1 / 3)
    rest = (cancelling_fma(third, -3, cube) + fma(square_rest, s, cube_rest)) * (1 / 3)
    rest = fma(s_rest, fma(square, square + 1, 1), rest)  # times the slope of atanh
    rest = fma(cube * square, polynomial(square, ATANH), rest)
    step, step_rest = short_and_rest(LN2, x)
    atanh, lost = two_sum(s, third)
    high, low = two_sum(n * step, 2 * atanh)
    high, low = two_sum(high, low + fma(n, step_rest, 2 * (lost + rest)))
    return select(abs(n) == math.inf, n, high), low


def _long_exp(high: Value, low: Value) -> Any:
    """`exp(high + low)`, so nearly rounded once that a result which is a float comes out exact."""
    limit, (step, step_rest) = far_beyond_range(high), short_and_rest(LN2, high)
    high, low = at_most(at_least(high, -limit), limit), select(abs(high) < limit, low, 0)
    exponent = nearest_exponent(high, float(1 / LN2), format_of(high).bias)
    r, r_rest = two_sum(fma(exponent.n, -step, high), fma(exponent.n, -step_rest, low))
    leading, lost = two_sum(1, r)
    rest = fma(r * r, polynomial(r, EXPM1), fma(r_rest, leading, lost))
    return scaled(leading + rest, exponent)


@traced
def power(x: Any, y: Any) -> Any:
    """`x**y`, with the special cases of C's `pow`."""
    x, y = unify(x, y)
    log, log_rest = _long_log(abs(x))
    product, lost = two_product(y, log)
    size = _long_exp(product, fma(y, log_rest, lost))
    whole = to_whole(y) == y
    odd = whole & (to_whole(0.5 * y) != 0.5 * y)
    size = select((y == 0) | (x == 1) | ((x == -1) & whole), 1, size)
    signed = select(odd & (bits_of(x) < 0), -size, size)
    return select((x < 0) & (x > -math.inf) & ~whole, math.nan, signed)
