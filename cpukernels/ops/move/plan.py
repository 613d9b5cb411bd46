"""A copy between two strided arrays, reduced to the fewest axes. Transposes are such copies."""

import math
from typing import NamedTuple

from cpukernels.loops.axes import Axes, Axis, merge_axes, volume
from cpukernels.runtime.arrays import Result, by_stride

CYCLES_PER_BYTE = 0.1  # of a plain copy within L2
FROM, TO = range(2)  # the source and the target, among an axis's strides
_UNIT = Axis(1, (0, 0))


class Copy(NamedTuple):
    """`axes` are in the target's order, the fastest last, and index runs of `size` bytes.

    A run is as long as both arrays allow: one item, a pixel, a row or the whole array.
    """

    results: tuple[Result, ...]
    axes: Axes
    size: int
    exotic: bool = False
    permutation: tuple[int, ...] = ()  # for the algorithm `numpy`

    @property
    def flops(self) -> int:
        return 0

    @property
    def bytes(self) -> int:
        return 2 * self.size * volume(self.axes)


def ordered_axes(shape: tuple[int, ...], source: tuple[int, ...], target: tuple[int, ...]) -> Axes:
    """The fewest axes, but two at least, that visit the target in the order of its memory."""
    if 0 in shape:
        return _UNIT, Axis(0, (0, 0))
    order = by_stride(range(len(shape)), target)
    return merge_axes(*([each[i] for i in order] for each in (shape, source, target)), least=2)


def copy_of(
    shape: tuple[int, ...], source: tuple[int, ...], target: tuple[int, ...], itemsize: int
) -> Copy:
    """Describe a copy. The bytes of an item count as one more axis, so that merging finds runs."""
    *axes, last = ordered_axes((*shape, itemsize), (*source, 1), (*target, 1))
    if last.strides != (1, 1):
        return Copy((), (*axes, last), 1)
    return Copy((), (_UNIT, *axes) if len(axes) < 2 else tuple(axes), last.extent)


def crossing(p: Copy) -> Axes:
    """The axes with the source's fastest as the rows, and the target's fastest as the columns."""
    *outer, columns = p.axes
    rows = min(outer[::-1], key=lambda axis: abs(axis.strides[FROM]) or math.inf)
    outer.remove(rows)
    return *outer, rows, columns


def swaps_words(p: Copy) -> str | None:
    """A shuffle is legal if each array is contiguous, but along another axis."""
    if p.size not in (1, 2, 4, 8):
        return "it moves only runs of 1, 2, 4 or 8 bytes"
    *_, rows, columns = crossing(p)
    if not rows.strides[FROM] == columns.strides[TO] == p.size:
        return "it needs x contiguous along one axis, and the result along another"
    return None
