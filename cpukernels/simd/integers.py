"""Rounding to whole numbers, and the division and powers that stay within them."""

from typing import Any

from cpukernels.simd.arithmetic import lanewise, select, unify
from cpukernels.simd.convert import like
from cpukernels.simd.elements import size_of
from cpukernels.simd.maths.floats import copysign, rarely
from cpukernels.simd.tracing import Value, emit, traced


@traced
def to_whole(x: Value, how: str) -> Value:
    """Round by "floor", "ceil", "trunc" or "rint". Integers stay as they are."""
    return lanewise(how, x) if x.kind == "f" else x


def _divide_floats(a: Value, b: Value) -> tuple[Any, Any]:
    rest = Value(a.type, emit.builder.frem(a.llvm, b.llvm))  # exact, with the sign of a
    other_sign = (rest != 0) & ((rest < 0) ^ (b < 0))
    quotient = (a - rest) / b - select(other_sign, like(1, a), 0)
    whole = to_whole(quotient, "floor")
    whole = select(quotient - whole > 0.5, whole + 1, whole)  # the division may have fallen short
    whole = select(b == 0, a / b, select(quotient == 0, copysign(0, a / b), whole))
    return whole, select(rest == 0, copysign(0, b), select(other_sign, rest + b, rest))


def _divide_integers(a: Value, b: Value) -> tuple[Any, Any]:
    signed = a.kind == "i"
    safe = select((b == 0) | (b == -1) if signed else b == 0, 1, b)  # these would trap
    divide = emit.builder.sdiv if signed else emit.builder.udiv
    quotient = Value(a.type, divide(a.llvm, safe.llvm))
    rest = a - quotient * safe
    if signed:
        other_sign = (rest != 0) & ((rest ^ b) < 0)
        quotient = select(b == -1, -a, select(other_sign, quotient - 1, quotient))
        rest = select(other_sign, rest + b, rest)
    return select(b == 0, 0, quotient), rest


@traced
def floor_divide_and_remainder(a: Any, b: Any) -> tuple[Any, Any]:
    """`np.divmod`: the remainder has the sign of `b`, and an integer over 0 gives zeros."""
    a, b = unify(a, b)
    return _divide_floats(a, b) if a.kind == "f" else _divide_integers(a, b)


@traced
def integer_power(x: Any, y: Any) -> Value:
    """`x**y` for `y >= 0` by repeated squaring, wrapping around."""
    x, y = unify(x, y)

    def by_lowest(bits: int) -> Any:
        result, square = like(1, x), x
        for bit in range(bits):
            result, square = select((y >> bit) & 1 != 0, result * square, result), square * square
        return result

    return rarely(y >= 32, lambda: by_lowest(8 * size_of(x.element)), by_lowest(5))
