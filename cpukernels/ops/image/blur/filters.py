"""A blur as its algorithms see it: a filter for each axis, and what lies beyond the edges."""

import math
from typing import Any, NamedTuple

import numpy as np

from cpukernels.runtime.arrays import Array, Result
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    fma,
    inline,
    maximum,
    minimum,
    native_lanes,
    prefetch,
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


class Axis(NamedTuple):
    """Pixel i of the result is a weighted sum of `taps` pixels, from `i - before` on."""

    size: int
    taps: int
    before: int
    mode: int
    period: int  # of the extended axis, in the modes that have one


class Strides(NamedTuple):
    """In bytes."""

    row: int
    column: int
    channel: int


class Geometry(NamedTuple):
    """All sizes of a blur."""

    down: Axis
    across: Axis
    channels: int
    image: Strides
    out: Strides


class Kind(NamedTuple):
    """The types of a blur, fixed at compile time."""

    element: str  # in memory
    arithmetic: str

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
        """The items that are summed at a time, in independent vectors."""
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


def fold_filter(weights: Array, size: int, mode: int) -> tuple[Axis, Array]:
    """Add up the taps that always meet the same pixel, so that at most `2 * size + 1` are left."""
    period = max({REFLECT: 2 * size, MIRROR: 2 * size - 2}.get(mode, size), 1)
    before, offsets = len(weights) // 2, np.arange(len(weights)) - len(weights) // 2
    if mode in (NEAREST, CONSTANT) and before > size:
        before, weights = size, np.bincount(offsets.clip(-size, size) + size, weights)
    elif mode not in (NEAREST, CONSTANT) and len(weights) > period:
        before, weights = period // 2, np.bincount((offsets + period // 2) % period, weights)
    return Axis(size, len(weights), before, mode, period), weights


@inline
def source_of(axis: Axis, i: int) -> int:
    """The pixel that stands at position i of the extended axis, or -1 for a zero."""
    if 0 <= i < axis.size:
        return i
    if axis.mode == CONSTANT:
        return -1
    if axis.mode == NEAREST:
        return minimum(maximum(i, 0), axis.size - 1)
    i %= axis.period
    return i if i < axis.size else axis.period - i - (axis.mode == REFLECT)


@traced
def prefetch_group(kind: Kind, row: Span, j: int) -> None:
    """Bring into L2 the group from item j on, of a row of bytes."""
    for offset in range(0, kind.group * kind.size, CACHE_LINE):
        prefetch(row + (j * kind.size + offset), 2)


@traced
def base_of(centre: Any) -> Any:
    """What the taps are measured from: the centre pixel, if it is finite."""
    return select(abs(centre) < math.inf, centre, 0)


@traced
def add_tap(kind: Kind, total: Any, weight: Any, x: Any, base: Any) -> Any:
    """Rounded weights do not sum to 1, so a plain sum would change a constant image.

    A centred sum adds differences from the base instead, halved so that none overflows.
    """
    return fma(fma(x, 0.5, base * -0.5) if kind.centred else x, weight, total)


@traced
def finish_sum(kind: Kind, total: Any, base: Any) -> Any:
    """The filtered value."""
    return base + total + total if kind.centred else total
