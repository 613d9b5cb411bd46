"""From the state of whole rows to the results of a reduction."""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.reduce.blocks import State, Terms, Vectors, finish
from cpukernels.ops.reduce.moments import RANGES, checked_scale
from cpukernels.ops.reduce.summary import Summary, load_state
from cpukernels.ops.reduce.traffic import write_vector
from cpukernels.simd import (
    ALL,
    Span,
    bitcast,
    cast,
    maximum,
    minimum,
    select,
    size_of,
    sqrt,
    traced,
)


class Ending(NamedTuple):
    """How rows are finished, fixed at compile time."""

    summary: Summary
    rule: Any  # a traced function of the summary, its state, the rows' scale and the `Terms`
    element: str  # of the result

    @property
    def lanes(self) -> int:
        return self.summary.lanes

    @property
    def size(self) -> int:
        return size_of(self.element)


def divided(summary: Summary, x: Any, divisor: Any) -> Any:
    """A float64 quotient. For a float32 result the quicker product is as good."""
    return x / divisor if summary.work == "float64" else x * (1 / divisor)


@traced
def first_plane(summary: Summary, sums: Vectors, scale: Any, terms: Terms) -> Any:
    """A sum, or a product of integers."""
    return sums[0]


@traced
def last_plane(summary: Summary, sums: Vectors, scale: Any, terms: Terms) -> Any:
    """An extreme or its column."""
    return sums[-1]


@traced
def product(summary: Summary, sums: Vectors, scale: Any, terms: Terms) -> Any:
    """`fraction * 2**exponent`, by factors that are normal floats."""
    result, exponent = sums
    for _ in range(3):
        part = minimum(maximum(exponent, -1000), 1000)
        result, exponent = result * bitcast((part + 1023) << 52, "float64"), exponent - part
    return result


@traced
def mean(summary: Summary, sums: Vectors, scale: Any, terms: Terms) -> Any:
    """NaN for an empty row."""
    return divided(summary, sums[0], terms.length)


def _unscaled(summary: Summary, x: Any, scale: Any) -> Any:
    limits = RANGES[summary.work]
    return x * select(scale < 1, 1 / limits.down, select(scale > 1, 1 / limits.up, scale))


@traced
def variance(summary: Summary, sums: Vectors, scale: Any, terms: Terms) -> Any:
    """It is infinite only if the true value is out of range."""
    scaled = cast(divided(summary, sums[0], terms.divisor), summary.work)
    return _unscaled(summary, _unscaled(summary, scaled, scale), scale)


@traced
def deviation(summary: Summary, sums: Vectors, scale: Any, terms: Terms) -> Any:
    """The root is taken while the variance is still in range."""
    scaled = cast(divided(summary, sums[0], terms.divisor), summary.work)
    return _unscaled(summary, sqrt(scaled), scale)


@traced
def conclude(ending: Ending, state: State, row: int, live: int, terms: Terms, again: Span) -> Any:
    """What the rule makes of a vector of rows."""
    sums = load_state(ending.summary, state, row, live)
    scale = checked_scale(ending.summary, sums, state, row, live, terms, again)
    return ending.rule(ending.summary, sums, scale, terms)


@finish.routine()
def write_results(
    ending: Ending, rows: int, state: State, terms: Terms, out: Matrix, again: Span
) -> None:
    """`finish` for a reduction. It prefetches the place of the next tile's results."""
    whole = rows & -ending.lanes if out.row_stride == ending.size else 0
    for row in range(0, whole, ending.lanes):
        results = conclude(ending, state, row, ending.lanes, terms, again)
        write_vector(at(out, row, 0, ending.element), results, ALL, False, rows * ending.size)
    for row in range(whole, rows, ending.lanes):
        results = conclude(ending, state, row, rows - row, terms, again)
        for lane in range(minimum(rows - row, ending.lanes)):
            at(out, row + lane, 0, ending.element)[0] = results[lane]
