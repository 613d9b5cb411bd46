"""Where the windows of a pool lie, and how their cells combine.

Every algorithm combines each column of a window from the top, and then the columns from the left.
All therefore give the same bits. Padding is never read: windows are clipped to the image.
"""

import math
from typing import Any, NamedTuple

from cpukernels.jit.compiled import Static
from cpukernels.loops.window import WindowAxis
from cpukernels.runtime.arrays import Result
from cpukernels.simd import (
    ALL,
    Span,
    Vector,
    advance,
    cast,
    inline,
    lanes,
    load,
    maximum,
    minimum,
    native_lanes,
    size_of,
    splat,
    stack,
    store,
    traced,
)


class Strides(NamedTuple):
    """An array's strides, in bytes."""

    item: int
    channel: int
    row: int
    column: int


class Geometry(NamedTuple):
    """All sizes of a pool, whatever the order of its axes."""

    items: int
    channels: int
    down: WindowAxis
    across: WindowAxis
    counts_padding: int  # whether padding counts towards a mean's divisor
    x: Strides
    out: Strides


class Fold(NamedTuple):
    """How cells combine, fixed at compile time."""

    largest: bool  # or else they are added
    element: str  # in memory
    arithmetic: str

    @property
    def lanes(self) -> int:
        return native_lanes(self.arithmetic)

    @property
    def size(self) -> int:
        return size_of(self.element)


class PoolParameters(NamedTuple):
    """What every kernel needs."""

    fold: Static[Fold]
    geometry: Geometry


class Pool(NamedTuple):
    """A checked call."""

    results: tuple[Result, ...]
    fold: Fold
    geometry: Geometry
    exotic: bool = False

    @property
    def flops(self) -> int:
        window = most_cells(self.geometry.down) * most_cells(self.geometry.across)
        return math.prod(self.results[0].shape) * window

    @property
    def bytes(self) -> int:
        items, channels, down, across, *_ = self.geometry
        cells = down.inputs * across.inputs + down.outputs * across.outputs
        return items * channels * cells * self.fold.size


def most_cells(axis: WindowAxis) -> int:
    """The most cells of the image that a window has along an axis."""
    return min(axis.taps, axis.inputs)


@traced
def counted(fold: Fold, g: Geometry, axis: WindowAxis, window: int) -> Any:
    """Count the cells that a mean divides by, along one axis."""
    start = window * axis.stride - axis.before
    low, high = -axis.before * g.counts_padding, axis.inputs + axis.after * g.counts_padding
    return cast(minimum(start + axis.taps, high) - maximum(start, low), fold.arithmetic)


@traced
def nothing(fold: Fold, width: int | None = None) -> Vector:
    """The total of no cells."""
    return splat(-math.inf if fold.largest else 0.0, fold.arithmetic, width)


@traced
def combine(fold: Fold, total: Any, x: Any) -> Any:
    """Take one more cell in."""
    x = cast(x, fold.arithmetic)
    return maximum(total, x) if fold.largest else total + x


@traced
def combine_at(fold: Fold, total: Vector, cells: Span, live: Any = ALL) -> Vector:
    """Take a vector of cells in."""
    return combine(fold, total, load(cells, 0, live, lanes=total.lanes))


@traced
def finish(fold: Fold, total: Any, divisor: Any) -> Any:
    """Turn a window's total into its result."""
    return total if fold.largest else total / divisor


@inline
def store_spaced(fold: Fold, out: Span, stride: int, x: Vector, live: int) -> None:
    """Write the first `live` lanes, or all if there are fewer, `stride` bytes apart."""
    if stride != fold.size:
        cells = stack(fold.arithmetic, fold.lanes)
        store(cells, 0, x)
        for i in range(minimum(live, lanes(x))):
            advance(out, i * stride)[0] = cells[i]
    elif live >= lanes(x):
        store(out, 0, x)
    else:
        store(out, 0, x, live)
