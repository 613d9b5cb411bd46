"""The copy between a few interleaved channels and a contiguous line for each, by shuffles."""

from typing import NamedTuple

from cpukernels.loops.copy import CopyBlock, bits
from cpukernels.loops.matrix import Matrix, at, corner, flipped
from cpukernels.loops.vectors import AHEAD, prefetch_range
from cpukernels.simd import load, native_lanes, size_of, store, traced
from cpukernels.simd.interleave import deinterleave, interleave

_MOST_CHANNELS = 12  # the shuffles grow with the square of this


class Interleave(NamedTuple):
    """Which shuffle, fixed at compile time."""

    word: str
    channels: int
    splits: bool  # whether the source is the interleaved one
    flips: bool = False  # whether the channels are the block's columns, and not its rows

    @property
    def lanes(self) -> int:
        """The code grows with the lanes and with the square of the channels."""
        return min(native_lanes(self.word), 64 if self.channels <= 4 else 32)


@CopyBlock.routine()
def interleave_block(
    how: Interleave, rows: int, columns: int, source: Matrix, target: Matrix
) -> None:
    """Shuffle whole vectors of all channels, and copy what is left one by one."""
    if how.flips:
        rows, columns, source, target = columns, rows, flipped(source), flipped(target)
    whole = columns & -how.lanes if rows == how.channels else 0
    for j in range(0, whole, how.lanes):
        _shuffle_pixels(how, corner(source, 0, j), corner(target, 0, j))
    j = whole
    while j < columns:
        for i in range(rows):
            at(target, i, j, how.word)[0] = at(source, i, j, how.word)[0]
        j += 1


@traced
def _shuffle_pixels(how: Interleave, source: Matrix, target: Matrix) -> None:
    """Move a vector of each channel, and prefetch the interleaved side."""
    packed, planar = (source, target) if how.splits else (target, source)
    pieces = [at(packed, 0, 0, how.word) + c * how.lanes for c in range(how.channels)]
    lines = [at(planar, c, 0, how.word) for c in range(how.channels)]
    prefetch_range(pieces[0], how.channels * how.lanes * size_of(how.word), 2 * AHEAD)
    sources, targets = (pieces, lines) if how.splits else (lines, pieces)
    shuffle = deinterleave if how.splits else interleave
    for span, x in zip(targets, shuffle([load(s, lanes=how.lanes) for s in sources]), strict=True):
        store(span, 0, x)


def interleaving(
    size: int, channels: int, strides: tuple[int, int], *, splits: bool, flips: bool
) -> CopyBlock:
    """Give the shuffle for a few channels with these strides, of a channel and of a pixel.

    It is null unless they are interleaved without gaps.
    """
    if strides != (size, channels * size) or not 1 < channels <= _MOST_CHANNELS:
        return CopyBlock()
    return interleave_block.of(Interleave(bits(size).source, channels, splits, flips))
