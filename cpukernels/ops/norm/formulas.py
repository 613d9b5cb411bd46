"""The arithmetic of each norm: a rule that turns a row's state into a few coefficients, and a
formula that gives an element's result from those."""

import math
from typing import Any, NamedTuple

import numpy as np

from cpukernels.loops.matrix import Matrix
from cpukernels.ops.reduce.blocks import State, Terms, Vectors, finish, store_planes
from cpukernels.ops.reduce.results import Ending, conclude, divided
from cpukernels.ops.reduce.summary import Summary
from cpukernels.simd import Span, Vector, cast, fma, minimum, select, sqrt, traced
from cpukernels.simd.maths import exp_of_nonpositive


class Formula(NamedTuple):
    """A traced function of an element and its row's coefficients."""

    function: Any
    coefficients: int
    cycles: float  # for each vector


@finish.routine()
def keep_coefficients(
    ending: Ending, rows: int, state: State, terms: Terms, _out: Matrix, again: Span
) -> None:
    """`finish` for a norm: the coefficients take the place of the state."""
    for row in range(0, rows, ending.lanes):
        store_planes(state, row, conclude(ending, state, row, rows - row, terms, again))


def _gain(summary: Summary, squares: Vector, scale: Vector, terms: Terms) -> Any:
    """`1 / sqrt(variance + eps)`, in the units of the scaled row."""
    wide = cast(scale, "float64")
    spread = divided(summary, squares, terms.length) + wide * terms.eps * wide
    # Scaled down, eps may underflow. A constant row must still give 0, and not 0 * inf.
    largest = select(terms.eps > 0, cast(float(np.finfo(summary.work).max), summary.work), math.inf)
    return minimum(1 / cast(sqrt(spread), summary.work), largest)


@traced
def standardising(summary: Summary, sums: Vectors, scale: Vector, terms: Terms) -> Vectors:
    """The mean has more bits than one float holds: the rest goes into `shift`."""
    squares, rough, offset = sums[0], cast(sums[1], "float64"), sums[2]
    centre, gain = cast(rough + offset, summary.work), _gain(summary, squares, scale, terms)
    shift = cast((cast(centre, "float64") - rough) - offset, summary.work) * gain
    return scale, centre, gain, shift


@traced
def _standardised(x: Vector, scale: Any, centre: Any, gain: Any, shift: Any) -> Any:
    return fma(fma(x, scale, -centre), gain, shift)


@traced
def rescaling(summary: Summary, sums: Vectors, scale: Vector, terms: Terms) -> Vectors:
    """Two factors, since their product may be out of range.

    Scaling down first would take the small elements of a huge row through underflow. There the
    first factor is the product, times 16 to keep it a normal float.
    """
    gain, down = _gain(summary, sums[0], scale, terms), scale < 1
    return select(down, 16 * gain * scale, scale), select(down, 1 / 16, gain)


@traced
def _rescaled(x: Vector, scale: Any, gain: Any) -> Any:
    return x * scale * gain


@traced
def weighing(summary: Summary, sums: Vectors, scale: None, terms: Terms) -> Vectors:
    """The peak, and the inverse of the sum of exponentials."""
    return sums[0], 1 / cast(sums[1], summary.work)


@traced
def _weight(x: Vector, peak: Any, inverse: Any) -> Any:
    return exp_of_nonpositive(x - peak) * inverse


@traced
def _log_weight(x: Vector, peak: Any, logarithm: Any) -> Any:
    return (x - peak) - logarithm


@traced
def _multiple(x: Vector, factor: Any) -> Any:
    return x * factor


STANDARDISED = Formula(_standardised, 4, 3)
RESCALED = Formula(_rescaled, 2, 3)
WEIGHT = Formula(_weight, 2, 8)
LOG_WEIGHT = Formula(_log_weight, 2, 2)
MULTIPLE = Formula(_multiple, 1, 1)
