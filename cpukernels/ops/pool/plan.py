"""Where the windows of a pool lie, and how their cells combine.

Every algorithm but `whole` combines each column of a window from the top, and then the columns from
the left. All therefore give the same bits. Padding is never read: windows are clipped.

A signal is an image of one row. In a volume, a column runs on through the planes of the window, and
the rows of the result are counted through all its planes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop
from cpukernels.loops.window import WindowAxis, five_axes, taps_inside
from cpukernels.runtime.arrays import Array, Result
from cpukernels.simd import (
    ALL,
    Span,
    Vector,
    advance,
    cast,
    cdiv,
    divide,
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
    plane: int
    row: int
    column: int


def strides_of(x: Array | Result, rank: int, last: bool) -> Strides:
    """The strides of an array with `rank` axes of space."""
    return Strides(*five_axes(x.strides, rank, last, 0))


class Geometry(NamedTuple):
    """All sizes of a pool, whatever the order of its axes."""

    items: int
    channels: int
    deep: WindowAxis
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
    volume: bool = False  # whether there is a third axis
    adaptive: bool = False  # whether the windows share out an axis unevenly: see `cells_of`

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
    def rows(self) -> int:
        """Those of one channel of one item of the result."""
        return self.geometry.deep.outputs * self.geometry.down.outputs

    @property
    def column(self) -> int:
        """The most cells in a column of a window."""
        return most_cells(self.geometry.deep) * most_cells(self.geometry.down)

    @property
    def flops(self) -> int:
        return math.prod(self.results[0].shape) * self.column * most_cells(self.geometry.across)

    @property
    def bytes(self) -> int:
        g = self.geometry
        read = g.items * g.channels * g.deep.inputs * g.down.inputs * g.across.inputs
        written = sum(math.prod(each.shape) * each.dtype.itemsize for each in self.results)
        return read * self.fold.size + written


def most_cells(axis: WindowAxis) -> int:
    """The most cells of the image that a window has along an axis."""
    return min(axis.taps, axis.inputs)


@traced
def cells_of(fold: Fold, axis: WindowAxis, window: int) -> tuple[int, int]:
    """Find the first cell of the image that a window has along an axis, and their number."""
    if not fold.adaptive:
        return taps_inside(axis, window)[1:]
    first = divide(window * axis.inputs, axis.outputs)[0]
    return first, cdiv((window + 1) * axis.inputs, axis.outputs) - first


@traced
def counted(fold: Fold, g: Geometry, axis: WindowAxis, window: int) -> Any:
    """Count the cells that a mean divides by, along one axis."""
    if fold.adaptive:
        return cast(cells_of(fold, axis, window)[1], fold.arithmetic)
    start = window * axis.stride - axis.before
    low, high = -axis.before * g.counts_padding, axis.inputs + axis.after * g.counts_padding
    return cast(minimum(start + axis.taps, high) - maximum(start, low), fold.arithmetic)


class Band(NamedTuple):
    """The rows of the image that one row of the result reads."""

    front: int
    planes: int
    top: int
    rows: int
    counted: Any  # its factor of a mean's divisor
    x: int  # bytes from the start of a channel to its first row
    out: int  # the same for the row of the result


@traced
def band_of(fold: Fold, g: Geometry, row: int) -> Band:
    """Find the band for a row of the result."""
    d, i = divide(row, g.down.outputs) if fold.volume else (0, row)
    front, planes = cells_of(fold, g.deep, d) if fold.volume else (0, 1)
    (top, rows), cells = cells_of(fold, g.down, i), counted(fold, g, g.down, i)
    cells = cells * counted(fold, g, g.deep, d) if fold.volume else cells
    offsets = front * g.x.plane + top * g.x.row, d * g.out.plane + i * g.out.row
    return Band(front, planes, top, rows, cells, *offsets)


@traced
def fold_rows(fold: Fold, g: Geometry, band: Band, take: Callable[..., Any], total: Any) -> Any:
    """Run `total = take(total, offset)` for each row of a band, given in bytes from its first."""

    def take_plane(d: Any, total: Any) -> Any:
        plane, step = d * (g.deep.dilation * g.x.plane), g.down.dilation * g.x.row
        return loop(0, band.rows, 1, lambda i, total: take(total, plane + i * step), total)

    return loop(0, band.planes, 1, take_plane, total) if fold.volume else take_plane(0, total)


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
