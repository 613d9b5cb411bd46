"""Finding the values of x that `integer_dot` must not round to 8 bits.

Rounding errs in proportion to the largest value of a group, so a row's limit is `_SPREAD` times the
root mean square of its values up to that limit, zeros aside. What lies beyond has no say in it,
however large. The errors of all groups add up, so if few groups hold such a value, they may use
what the others leave of that allowance, and the limit rises.
"""

import operator
from collections.abc import Sequence
from typing import Any

from cpukernels.jit.tracing import loop
from cpukernels.ops.matmul.quantized.plan import ROWS_TOGETHER, QuantizedActivations
from cpukernels.simd import (
    Vector,
    bitcast,
    cast,
    halves,
    inline,
    load,
    select,
    splat,
    sqrt,
    traced,
    transpose,
)
from cpukernels.simd.bytes import join, truncate
from cpukernels.simd.compress import any_true, count_true
from cpukernels.simd.maths.floats import at_least, at_most

SMALLEST = 2.0**-119  # of a group's range, so that neither its scale nor the inverse overflows
_SPREAD = 4.1  # so rounding costs at most 4.1 / 127 / sqrt(12) = 0.93% of the values that are kept
_USUAL_PEAK = 3.0  # of a group without outliers, in the same unit; 2.4 for normal values
_MOST_SPREAD = 6.0  # for weights that heed only a few groups
_FIRST_SPREAD = 2.5  # over the geometric mean, which is about half the deviation of normal values
_LARGEST = 2.0**126  # of a limit, whose inverse is then a normal number
_SETTLED = 1 / 4  # a step of the limit so small that the next would hardly matter
_MOST_STEPS = 32  # three or four are usual
_LANES = 16  # on every CPU, so that all add in the same order
_LOG_SHIFT = 20  # a float's bits above these are its logarithm, in eighths of a binade


@inline
def outlier_limits(how: QuantizedActivations, rows: Any, columns: int) -> Vector:
    """Find the size beyond which values are outliers. Lane i is for `rows[i]`.

    Several limits may fit the rule. Iterating from near the geometric mean, which lies among the
    small values even if half are large, finds the lowest that keeps most of them.
    """
    limits, nonzero = _first_limits(rows, columns)
    moving, beyond = limits > 0, nonzero
    for _ in range(_MOST_STEPS):
        following, count = _next_limits(rows, columns, limits, nonzero)
        following, beyond = select(moving, following, limits), select(moving, count, beyond)
        moving, limits = abs(following - limits) > limits * _SETTLED, following
        if not any_true(moving):
            break
    return select(how.rounds, _raised(limits, beyond, nonzero / how.format.group), limits * 0)


def reduce_rows(combine: Any, rows: Sequence[Vector]) -> Any:
    """Reduce each vector to one lane of the result. A lone one fills all `ROWS_TOGETHER` lanes."""
    while rows[0].lanes > ROWS_TOGETHER:
        rows = [combine(*halves(each)) for each in rows]
    a, b, c, d = transpose([*rows] * (ROWS_TOGETHER // len(rows)))
    return combine(combine(a, b), combine(c, d))


def _sum_rows(rows: Any, columns: int, element: str, terms: Any) -> tuple[Any, Any]:
    """Add up `terms(i, values)` along each row i, where it gives a vector and a mask to count."""

    def step(p: Any, state: Any) -> Any:
        more = [terms(i, load(row, p, lanes=_LANES)) for i, row in enumerate(rows)]
        pairs = zip(state, more, strict=True)
        return tuple((total + x, count + count_true(mask)) for (total, count), (x, mask) in pairs)

    zeros = ((splat(0, element, _LANES), cast(0, "int64")),) * len(rows)
    totals, counts = zip(*loop(0, columns, _LANES, step, zeros), strict=True)
    floats = join([splat(each, "float32", ROWS_TOGETHER // len(rows)) for each in counts])
    return reduce_rows(operator.add, [cast(each, "float32") for each in totals]), floats


@traced
def _first_limits(rows: Any, columns: int) -> tuple[Vector, Vector]:
    """Also count the values that are not 0."""

    def logarithms(_: int, x: Vector) -> Any:
        bits = bitcast(abs(x), "int32")
        return bits >> _LOG_SHIFT, bits != 0

    total, count = _sum_rows(rows, columns, "int32", logarithms)
    mean = bitcast(truncate(total / at_least(count, 1)) << _LOG_SHIFT, "float32")
    return _within_range(mean * _FIRST_SPREAD), count


@traced
def _next_limits(rows: Any, columns: int, limits: Vector, nonzero: Vector) -> Any:
    """Apply the rule once. Also count the values beyond the old limits."""
    inverses = 1 / limits  # in units of the limit, the squares that count cannot overflow

    def squares(i: int, x: Vector) -> Any:
        ratio = x * inverses[i]
        beyond = ~(ratio * ratio <= 1)  # NaN too
        return select(beyond, 0, ratio * ratio), beyond

    total, beyond = _sum_rows(rows, columns, "float32", squares)
    return _within_range(sqrt(total / at_least(nonzero - beyond, 1)) * _SPREAD * limits), beyond


@traced
def _raised(limits: Vector, beyond: Vector, groups: Vector) -> Any:
    """Raise the limits until the mean square of the groups' peaks could reach `_SPREAD` squared."""
    square = _USUAL_PEAK**2 + (_SPREAD**2 - _USUAL_PEAK**2) * groups / at_least(beyond, 1)
    spread = at_most(at_least(sqrt(square), _SPREAD), _MOST_SPREAD)
    return _within_range(limits * (spread / _SPREAD))


def _within_range(limits: Vector) -> Any:
    return at_most(at_least(limits, SMALLEST), _LARGEST)
