"""Division and powers that stay within the integers."""

from typing import Any

from cpukernels.jit.elements import size_of
from cpukernels.jit.tracing import Value, emit, traced
from cpukernels.simd.arithmetic import select, unify
from cpukernels.simd.convert import like
from cpukernels.simd.maths.floats import rarely


def divide_integers(a: Value, b: Value) -> tuple[Any, Any]:
    """`np.divmod`: the remainder has the sign of `b`, and 0 as a divisor gives zeros."""
    a, b = unify(a, b)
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
def integer_power(x: Any, y: Any) -> Value:
    """`x**y` for `y >= 0` by repeated squaring, wrapping around."""
    x, y = unify(x, y)

    def by_lowest(bits: int) -> Any:
        result, square = like(1, x), x
        for bit in range(bits):
            result, square = select((y >> bit) & 1 != 0, result * square, result), square * square
        return result

    return rarely(y >= 32, lambda: by_lowest(8 * size_of(x.element)), by_lowest(5))
