"""Compensated summation, whose error does not grow with the number of terms."""

from typing import Any

from cpukernels.simd import select, traced
from cpukernels.simd.maths.floats import two_sum


@traced
def compensated_add(total: Any, addend: Any) -> tuple[Any, Any]:
    """The rounded sum, and the residual that the caller puts into its next addend (Kahan).

    If the sum is exact or not finite, the residual is -0.0, which changes no bit of an addend.
    """
    total, residual = two_sum(total, addend)
    return total, select(abs(residual) > 0, residual, -0.0)
