"""A blur as its algorithms see it: a filter for each axis, the borders, and the arithmetic."""

import math
from typing import Any, NamedTuple

import numpy as np

from cpukernels.loops.window import WindowAxis
from cpukernels.runtime.arrays import Array, Result
from cpukernels.simd import (
    bitcast,
    cast,
    fma,
    inline,
    maximum,
    minimum,
    native_lanes,
    select,
    size_of,
    traced,
)

REFLECT, MIRROR, WRAP, NEAREST, CONSTANT = range(5)
MODES = {
    "reflect": REFLECT,  # d c b a | a b c d | d c b a
    "mirror": MIRROR,  #     d c b | a b c d | c b a
    "wrap": WRAP,  #       a b c d | a b c d | a b c d
    "nearest": NEAREST,  # a a a a | a b c d | d d d d
    "constant": CONSTANT,  # 0 0 0 | a b c d | 0 0 0
    "grid-mirror": REFLECT,
    "grid-wrap": WRAP,
    "grid-constant": CONSTANT,
}


class Border(NamedTuple):
    """What lies beyond the two ends of an axis."""

    mode: int
    period: int  # of the extended axis, in the modes that have one


class Strides(NamedTuple):
    """An image's strides, in bytes."""

    row: int
    column: int
    channel: int


class Geometry(NamedTuple):
    """All sizes of a blur."""

    down: WindowAxis
    across: WindowAxis
    channels: int
    down_border: Border
    across_border: Border
    image: Strides
    out: Strides


class Kind(NamedTuple):
    """The types of a blur, fixed at compile time."""

    element: str  # in memory
    arithmetic: str
    line: str  # of a row that has just been read
    snaps: bool = False  # whether the sums are no wider than the pixels, and not centred either

    @property
    def centred(self) -> bool:
        """Whether rounding errors would show in the result; see `add_tap`."""
        return self.element == self.arithmetic

    @property
    def size(self) -> int:
        return size_of(self.element)

    @property
    def lanes(self) -> int:
        return native_lanes(self.arithmetic)

    @property
    def group(self) -> int:
        """The items that are summed at a time: one long vector, which LLVM splits into four."""
        return self.lanes * 4


class Blur(NamedTuple):
    """A checked call."""

    results: tuple[Result, ...]
    kind: Kind
    geometry: Geometry
    weights: Array  # those down the columns, and then those along the rows
    is_box: bool  # whether each filter's weights are all equal
    exotic: bool = False

    @property
    def items(self) -> int:
        return math.prod(self.results[0].shape)

    @property
    def flops(self) -> int:
        return 2 * self.items * len(self.weights)

    @property
    def bytes(self) -> int:
        return 2 * self.items * self.kind.size


def fold_filter(weights: Array, size: int, mode: int) -> tuple[WindowAxis, Border, Array]:
    """Add up the taps that always meet the same pixel, so that at most `2 * size + 1` are left."""
    period = max({REFLECT: 2 * size, MIRROR: 2 * size - 2}.get(mode, size), 1)
    offsets = np.arange(len(weights)) - len(weights) // 2
    if mode in (NEAREST, CONSTANT) and len(weights) // 2 > size:
        weights = np.bincount(offsets.clip(-size, size) + size, weights)
    elif mode not in (NEAREST, CONSTANT) and len(weights) > period:
        weights = np.bincount((offsets + period // 2) % period, weights)
    window = WindowAxis(size, size, len(weights), before=len(weights) // 2)
    return window, Border(mode, period), weights


@inline
def source_of(axis: WindowAxis, border: Border, i: int) -> int:
    """Find the pixel that stands at position i of the extended axis, or -1 for a zero."""
    if 0 <= i < axis.inputs:
        return i
    if border.mode == CONSTANT:
        return -1
    if border.mode == NEAREST:
        return minimum(maximum(i, 0), axis.inputs - 1)
    i += border.period if i < 0 else 0
    if not 0 <= i < border.period:  # a division would be most of a small image's time
        i %= border.period
    return i if i < axis.inputs else border.period - i - (border.mode == REFLECT)


@inline
def run_from(axis: WindowAxis, border: Border, i: int) -> tuple[int, int, int]:
    """For a position outside the axis, give its source, the step to the next, and a count."""
    first = source_of(axis, border, i)
    if border.mode == CONSTANT or border.mode == NEAREST:
        return first, 0, -i if i < 0 else axis.taps
    step = source_of(axis, border, i + 1) - first
    return first, step, axis.inputs - first if step == 1 else first + 1 if step == -1 else 1


@traced
def base_of(centre: Any) -> Any:
    """What the taps are measured from: the centre pixel, if it is finite."""
    return select(abs(centre) < math.inf, centre, 0)


@traced
def add_tap(kind: Kind, total: Any, weight: Any, x: Any, base: Any) -> Any:
    """Add `weight * x` to a filter's sum.

    Rounded weights do not sum to 1, so a plain sum would change a constant image. A centred sum
    adds differences from the base instead, halved so that none overflows.
    """
    return fma(fma(x, 0.5, base * -0.5) if kind.centred else x, weight, total)


@traced
def finish_sum(kind: Kind, total: Any, base: Any) -> Any:
    """Turn a sum into the filtered value."""
    return base + total + total if kind.centred else total


def arithmetic_of(element: str) -> str:
    """The type in which an element is computed on."""
    return "float64" if element == "float64" else "float32"


@traced
def to_pixel(x: Any, element: str, scale: float = 1.0) -> Any:
    """What to store for `x * scale`: for uint8, the nearest integer, which must be in range.

    Floats from 2**23 on lie 1 apart, so adding that rounds and leaves the integer in the low bits.
    """
    if element != "uint8":
        return x * scale
    shifted = fma(x, scale, 2.0**23 if x.element == "float32" else 2.0**52)
    return cast(bitcast(shifted, f"int{8 * size_of(x.element)}"), "uint8")
