"""The one walk over strided arrays of any rank.

A plan merges the operands' axes into as few as it can, and hands them to its kernel as a table of
int64, with the innermost axis first:

    | axes | words in a line | extent, stride of operand 0, of operand 1, ... | extent, ... |

The kernel keeps the innermost axes for its own loops, and counts through the others with `locate`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cpukernels.jit.tracing import loop, once_if
from cpukernels.loops.matrix import Matrix
from cpukernels.runtime.launch import Table
from cpukernels.simd import Span, Value, advance, cast, divide, traced


class Axis(NamedTuple):
    """An extent, and the bytes from one index to the next in each operand."""

    extent: int
    strides: tuple[int, ...]


Axes = tuple[Axis, ...]  # outermost first, as in a shape


def merge_axes(shape: Sequence[int], *strides: Sequence[int], least: int = 0) -> Axes:
    """The fewest axes that visit the same elements in the same order, but `least` or more."""
    axes: list[Axis] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if axes and axes[-1].strides == tuple(step * extent for step in steps):
            extent *= axes.pop().extent
        axes.append(Axis(extent, tuple(steps)))
    return (*[Axis(1, (0,) * len(strides))] * (least - len(axes)), *axes)


def volume(axes: Iterable[Axis]) -> int:
    """The number of places that the axes visit."""
    return math.prod(axis.extent for axis in axes)


def axes_table(axes: Sequence[Axis]) -> Table:
    """The axes as a kernel reads them."""
    words = [word for extent, strides in reversed(axes) for word in (extent, *strides)]
    return len(axes), len(words) // max(len(axes), 1), *words


@traced
def line_of(axes: Span, axis: int) -> Span:
    """An axis's extent and then its strides. Axis 0 is the innermost."""
    return axes + (2 + axis * axes[1])


@traced
def matrices(axes: Span, spans: tuple[Span, ...]) -> tuple[Matrix, ...]:
    """The operands as matrices over the two innermost axes."""
    columns, rows = line_of(axes, 0), line_of(axes, 1)
    return tuple(Matrix(span, rows[i], columns[i]) for i, span in enumerate(spans, 1))


@traced
def moved(places: Any, steps: int, line: Span) -> Any:
    """Take a tuple of spans or matrices so many steps along the axis that `line` describes."""

    def move(place: Span | Matrix, nbytes: int) -> Any:
        if isinstance(place, Matrix):
            return place._replace(data=place.data + nbytes)
        return advance(place, nbytes)

    items = [move(place, steps * line[i]) for i, place in enumerate(places, 1)]
    return places._make(items) if hasattr(places, "_make") else tuple(items)


@traced
def count_places(axes: Span, inner: int) -> int:
    """The `volume` of a table's axes, without the `inner` first."""
    one = cast(1, "int64")
    return loop(inner, axes[0], 1, lambda axis, n: n * line_of(axes, axis)[0], one, short=True)


@traced
def locate(axes: Span, inner: int, index: int, places: Any) -> Any:
    """Move each operand to place number `index`, counting along all axes but the `inner` first."""

    def along(axis: Any, state: Any) -> Any:
        index, steps = divide(state[0], line_of(axes, axis)[0])
        return index, moved(state[1], steps, line_of(axes, axis))

    last = axes[0] - 1  # which needs no division
    index, places = loop(inner, last, 1, along, (cast(index, "int64"), places), short=True)
    return once_if(last >= inner, lambda x: moved(x, index, line_of(axes, last)), places)


@traced
def is_outside(position: Value, length: int) -> Any:
    """Whether a position is out of range. As unsigned, a negative one is huge."""
    return cast(position, "uint64") >= cast(length, "uint64")
