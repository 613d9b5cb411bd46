"""Powers and roots.

`power` is `exp(y log(x))`. The exponential magnifies an error in its argument by up to 700, so the
logarithm and the product are carried in float64 for float32, and in two floats each for float64.
"""

import math
from typing import Any

from cpukernels.jit.tracing import Value, traced
from cpukernels.simd.arithmetic import fma, select, sqrt, unify
from cpukernels.simd.bytes import truncate
from cpukernels.simd.convert import bitcast, cast, like
from cpukernels.simd.maths.coefficients import ATANH, EXPM1
from cpukernels.simd.maths.exponential import (
    LN2,
    far_beyond_range,
    nearest_exponent,
    power_of_two,
    scaled,
    short_and_rest,
)
from cpukernels.simd.maths.floats import (
    at_least,
    at_most,
    bits_of,
    by_precision,
    cancelling_fma,
    copysign,
    format_of,
    horner,
    polynomial,
    rarely,
    to_whole,
    two_product,
    two_sum,
)
from cpukernels.simd.maths.logarithm import exponent_and_mantissa, log1p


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


def _power_in_float64(x: Value, y: Value) -> Any:
    """`x**y` for float32. Short series will do, since only 28 bits are needed."""
    n, m = (cast(each, "float64") for each in exponent_and_mantissa(x))
    s = (m - 1) / (m + 1)
    log2 = fma(s, horner(s * s, [2 / math.log(2) / k for k in range(1, 15, 2)]), n)
    product = at_most(at_least(cast(y, "float64") * log2, -200.0), 200.0)
    exponent = nearest_exponent(product, 1.0)
    terms = [math.log(2) ** k / math.factorial(k) for k in range(8)]
    return cast(horner(product - exponent.n, terms) * power_of_two(exponent), "float32")


def _power_in_two_parts(x: Value, y: Value) -> Any:
    log, log_rest = _long_log(x)
    product, lost = two_product(y, log)
    return _long_exp(product, fma(y, log_rest, lost))


@traced
def power(x: Any, y: Any) -> Any:
    """`x**y`, with the special cases of C's `pow`."""
    x, y = unify(x, y)
    size = by_precision(x, _power_in_float64, _power_in_two_parts)(abs(x), y)

    def special() -> Any:
        whole = to_whole(y) == y
        odd = whole & (to_whole(0.5 * y) != 0.5 * y)
        mended = select((y == 0) | (x == 1) | ((x == -1) & whole), 1, size)
        signed = select(odd & (bits_of(x) < 0), -mended, mended)
        return select((x < 0) & (x > -math.inf) & ~whole, math.nan, signed)

    return rarely((bits_of(x) < 0) | (size != size), special, size)


@traced
def cbrt(x: Value) -> Any:
    """The cube root, which is exact for a cube. It needs no division.

    A third of the bits of `a`, taken from a constant, is `r = a**(-1/3)` within 4%. The series of
    `(1 - e)**(-1/3)` in `e = 1 - a * r**3` mends that. The root is `a * r**2`, and one of Newton's
    steps on its exact residual.
    """
    fraction_bits, bias, integer = format_of(x)
    shift = bias // 6  # an exact scaling that keeps each step away from the ends of the range
    is_small, low_bits = abs(x) < 1, 32 * (fraction_bits > 32)
    a = abs(x) * select(is_small, like(2.0 ** (3 * shift), x), 2.0 ** (-3 * shift))
    top = cast(cast(bitcast(a, integer) >> low_bits, "int32"), "float32")
    guess = fma(top, -1 / 3, 4 / 3 * (bias - 0.045) * 2.0 ** (fraction_bits - low_bits))
    r = bitcast(cast(truncate(guess), integer) << low_bits, x.element)
    for _ in range(1 + (low_bits > 0)):
        e = fma(-(a * r), r * r, 1)
        r = fma(r * e, fma(fma(e, 14 / 81, 2 / 9), e, 1 / 3), r)
    rough = (a * r) * r
    square, lost = two_product(rough, rough)
    residual = fma(lost, rough, cancelling_fma(square, rough, -a))
    root = fma(residual * r, r * (-1 / 3), rough)
    root *= select(is_small, like(2.0**-shift, x), 2.0**shift)
    return select((x != 0) & (abs(x) < math.inf), copysign(root, x), x)


@traced
def hypot(x: Any, y: Any) -> Any:
    """`sqrt(x**2 + y**2)`, scaled so that no square leaves the range. An infinity beats NaN."""
    x, y = map(abs, unify(x, y))
    larger, limit = select(x > y, x, y), 2.0 ** (format_of(x).bias * 2 // 5)

    def scale(power: int) -> Any:
        factor = 2.0 ** (format_of(x).bias * 3 // 4 * power)
        return select(larger > limit, 1 / factor, select(larger < 1 / limit, factor, like(1, x)))

    a, b = x * scale(1), y * scale(1)
    return select((x == math.inf) | (y == math.inf), math.inf, sqrt(fma(a, a, b * b)) * scale(-1))


@traced
def logaddexp(x: Any, y: Any) -> Any:
    """`log(exp(x) + exp(y))`, as the larger plus `log1p(exp(smaller - larger))`."""
    x, y = unify(x, y)
    larger, smaller = select(x > y, x, y), select(x > y, y, x)
    return larger + select(x == y, math.log(2), log1p(_long_exp(*two_sum(smaller, -larger))))
