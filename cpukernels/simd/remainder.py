"""Floored division of floats, with a remainder that is exact on every target.

It is long division. Each round takes off a multiple of the divisor that has half a float's bits,
so that its products with the divisor's two halves are exact, with or without FMA.
"""

import math
from typing import Any

from cpukernels.jit.compiler import inline
from cpukernels.jit.tracing import Value, Vector, traced
from cpukernels.simd.arithmetic import select
from cpukernels.simd.compress import any_true
from cpukernels.simd.convert import bitcast, like, splat
from cpukernels.simd.maths.floats import bits_of, copysign, format_of, to_whole


def _without_low_bits(x: Value, count: int) -> Value:
    return bitcast(bits_of(x) & -(1 << count), x.element)


def _significand(y: Value) -> Value:
    """`y > 0`, times the power of two that brings it into [1, 2)."""
    bits, bias, _ = format_of(y)
    normal = select(y < 1, y * 2.0**bits, y)
    return bitcast(bits_of(normal) & (1 << bits) - 1 | bias << bits, y.element)


@traced
def _take_off(x: Vector, y: Vector) -> Vector:
    """`x` modulo `y * 2**k`, for the least `k >= 0` at which the quotient is short."""
    bits = format_of(x).fraction_bits
    half = (bits + 1) // 2
    scaled = _without_low_bits(x, bits) * (_significand(y) * 2.0 ** (1 - half))
    divisor = select(scaled > y, scaled, y)
    quotient, high = to_whole(x / divisor, "floor"), _without_low_bits(divisor, half)
    rest = (x - quotient * high) - quotient * (divisor - high)
    return select(rest < 0, rest + divisor, rest)  # the quotient may have been rounded up


@inline
def _long_division(x: Vector, y: Vector) -> Vector:
    while any_true(x >= y):
        x = _take_off(x, y)
    return x


def _fmod(a: Vector, b: Vector) -> Any:
    """What is left of `a`, with its sign."""
    x, y = abs(a), abs(b)
    defined = (x < math.inf) & (y > 0)
    rest = _long_division(select(defined, x, 0), select(defined & (y < math.inf), y, 1.0))
    return select(defined, select(x < y, a, copysign(rest, a)), math.nan)


def divide_floats(a: Value, b: Value) -> tuple[Any, Any]:
    """`np.divmod` of vectors or scalars, bit for bit. For traced functions."""
    if a.lanes is None:
        whole, rest = divide_floats(splat(a, a.element, 1), splat(b, b.element, 1))
        return whole[0], rest[0]
    rest = _fmod(a, b)
    other_sign = (rest != 0) & ((rest < 0) ^ (b < 0))
    quotient = (a - rest) / b - select(other_sign, like(1, a), 0)
    # It is whole but for rounding errors. At a tie, NumPy takes the lower neighbour.
    below = to_whole(abs(quotient), "floor")
    excess = abs(quotient) - below
    outwards = (excess > 0.5) | ((excess == 0.5) & (quotient < 0))
    whole = copysign(select(outwards, below + 1, below), quotient)
    whole = select(b == 0, a / b, select(quotient == 0, copysign(0, a / b), whole))
    return whole, select(rest == 0, copysign(0, b), select(other_sign, rest + b, rest))
