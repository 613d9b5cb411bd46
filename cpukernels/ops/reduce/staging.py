"""Copying one block through the workspace, when the strides do not suit the vectors.

The case that matters is a short innermost axis, as in a million points of three coordinates.
A few shuffles turn such a block into three contiguous lines, and back.
"""

from typing import NamedTuple

from cpukernels.loops.copy import Conversion, convert_block, copy_block
from cpukernels.loops.matrix import Matrix, at, corner, flipped
from cpukernels.ops.reduce.traffic import prefetch_vector
from cpukernels.simd import load, native_lanes, store, traced
from cpukernels.simd.interleave import deinterleave, interleave

MOST_WAYS = 12  # the shuffles grow with the square of this
_AHEAD = 4096  # bytes


class Staging(NamedTuple):
    """How an operand's blocks are copied, fixed at compile time."""

    size: int  # of an element
    ways: int = 0  # the extent of an interleaved axis, if there is one ...
    short_rows: bool = False  # ... which is the rows' own, or else the tile's
    outward: bool = False  # from the workspace to the operand

    @property
    def element(self) -> str:
        return f"uint{8 * self.size}"

    @property
    def lanes(self) -> int:
        return min(native_lanes(self.element), 32)

    def address(self) -> int:
        """Of its `copy_block` routine."""
        if self.ways:
            return copy_interleaved.address(self)
        return convert_block.address(Conversion(self.element, self.element))


@traced
def _shuffle_lines(staging: Staging, source: Matrix, target: Matrix) -> None:
    packed, lines = (target, source) if staging.outward else (source, target)
    start, lanes = at(packed, 0, 0, staging.element), staging.lanes
    pieces = [start + way * lanes for way in range(staging.ways)]
    planes = [at(lines, way, 0, staging.element) for way in range(staging.ways)]
    prefetch_vector(start, staging.ways * lanes, _AHEAD)
    sources, targets = (planes, pieces) if staging.outward else (pieces, planes)
    shuffle = interleave if staging.outward else deinterleave
    for span, vector in zip(targets, shuffle([load(x, lanes=lanes) for x in sources]), strict=True):
        store(span, 0, vector)


@copy_block.routine()
def copy_interleaved(
    staging: Staging, rows: int, columns: int, source: Matrix, target: Matrix
) -> None:
    """`copy_block` between interleaved elements and contiguous lines."""
    if staging.short_rows:
        rows, columns, source, target = columns, rows, flipped(source), flipped(target)
    whole = columns & -staging.lanes if rows == staging.ways else 0
    for j in range(0, whole, staging.lanes):
        _shuffle_lines(staging, corner(source, 0, j), corner(target, 0, j))
    j = whole
    while j < columns:
        for i in range(rows):
            at(target, i, j, staging.element)[0] = at(source, i, j, staging.element)[0]
        j += 1
