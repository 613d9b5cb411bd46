"""`shuffled`: between interleaved and planar channels, where one side is too short for a square."""

from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.ops.move.copy import CYCLES_PER_BYTE, Copy, crossing, swaps_words
from cpukernels.ops.move.walk import Axis, move_block, side, walk
from cpukernels.simd import TARGET, Span, load, minimum, native_lanes, store, traced
from cpukernels.simd.interleave import deinterleave, interleave

_MOST = 4  # channels; the shuffles grow with the square of their number
_BLOCK = 1 << 14  # bytes of each channel


class Weave(NamedTuple):
    """Fixed at compile time."""

    word: str
    channels: int
    splits: bool  # whether the source is the interleaved one

    @property
    def lanes(self) -> int:
        return native_lanes(self.word)


@traced
def _shuffle_pixels(weave: Weave, source: Matrix, target: Matrix) -> None:
    def starts(matrix: Matrix, interleaved: bool) -> list[Span]:
        if interleaved:
            return [at(matrix, 0, 0, weave.word) + c * weave.lanes for c in range(weave.channels)]
        return [at(matrix, c, 0, weave.word) for c in range(weave.channels)]

    vectors = [load(start) for start in starts(source, weave.splits)]
    shuffle = deinterleave if weave.splits else interleave
    for start, x in zip(starts(target, not weave.splits), shuffle(vectors), strict=True):
        store(start, 0, x)


@move_block.routine()
def shuffle_block(
    weave: Weave, _rows: int, columns: int, source: Matrix, target: Matrix, _size: int, _: Span
) -> None:
    """A row is a channel, and a column is a pixel. The last vector overlaps the one before."""
    for column in range(0, columns, weave.lanes):
        j = minimum(column, columns - weave.lanes)
        _shuffle_pixels(weave, corner(source, 0, j), corner(target, 0, j))


def _channels_and_pixels(p: Copy) -> tuple[list[Axis], Axis, Axis, bool]:
    outer, rows, columns = crossing(p)
    splits = rows.extent < columns.extent
    return (outer, rows, columns, True) if splits else (outer, columns, rows, False)


def has_few_channels(p: Copy) -> str | None:
    """The legality of `shuffled`."""
    if reason := swaps_words(p):
        return reason
    _, channels, pixels, splits = _channels_and_pixels(p)
    packed = (pixels.source if splits else pixels.target) == channels.extent * p.size
    if channels.extent > _MOST or not packed:
        return f"neither array interleaves 2 to {_MOST} channels without gaps"
    return None if pixels.extent * p.size >= TARGET.vector_bytes else "a channel fills no vector"


def shuffled(p: Copy, _: Settings) -> Schedule:
    """Every load and store is a whole vector."""
    outer, channels, pixels, splits = _channels_and_pixels(p)
    weave = Weave(f"uint{8 * p.size}", channels.extent, splits)
    down, across = side(channels, _MOST), side(pixels, _BLOCK // p.size, weave.lanes)
    return walk(shuffle_block, weave, p.size, outer, down, across, 1.4 * CYCLES_PER_BYTE * p.size)
