"""`sinh`, `cosh` and the inverse hyperbolic functions, in forms that do not cancel near 0."""

import math
from typing import Any

from cpukernels.jit.tracing import Value, traced
from cpukernels.simd.arithmetic import fma, select, sqrt
from cpukernels.simd.maths.exponential import (
    expm1,
    expm1_near_zero,
    far_beyond_range,
    reduce_by_ln2,
    scaled,
)
from cpukernels.simd.maths.floats import at_most, copysign, format_of, rarely
from cpukernels.simd.maths.logarithm import log1p

_LARGE = 2.0**28  # beside its square, 1 is lost


def _half_exp(a: Value) -> Any:
    """`exp(a) / 2` for `a >= 0`. That may be finite where `exp(a)` is not."""
    exponent, r = reduce_by_ln2(at_most(a, far_beyond_range(a)), format_of(a).bias)
    return scaled(fma(expm1_near_zero(r), 0.5, 0.5), exponent)


@traced
def cosh(x: Value) -> Any:
    """The hyperbolic cosine."""
    half = _half_exp(abs(x))
    return half + 0.25 / half


@traced
def sinh(x: Value) -> Any:
    """The hyperbolic sine, as `(q + q / (q + 1)) / 2` with `q = expm1(|x|)`."""
    q = expm1(abs(x))
    return copysign(rarely(abs(x) > 80, lambda: _half_exp(abs(x)), 0.5 * (q + q / (q + 1))), x)


def _log1p_or_log_of_twice(excess: Any, x: Value) -> Any:
    """`log1p(excess)`, where `1 + excess` tends to `2 x` but may overflow on the way."""
    result = log1p(select(x > _LARGE, x - 1, excess))
    return select(x > _LARGE, result + math.log(2), result)


@traced
def arcsinh(x: Value) -> Any:
    """The inverse hyperbolic sine."""
    excess = abs(x) + x * x / (1 + sqrt(fma(x, x, 1)))
    return copysign(_log1p_or_log_of_twice(excess, abs(x)), x)


@traced
def arccosh(x: Value) -> Any:
    """The inverse hyperbolic cosine; NaN below 1."""
    t = x - 1
    return select(x < 1, math.nan, _log1p_or_log_of_twice(t + sqrt(fma(t, t, 2 * t)), x))


@traced
def arctanh(x: Value) -> Any:
    """The inverse hyperbolic tangent; NaN outside -1 to 1."""
    a = abs(x)
    return select(a > 1, math.nan, copysign(0.5 * log1p(2 * fma(a, a / (1 - a), a)), x))
