"""`shuffled`: between interleaved and planar channels, where one side is too short for a square."""

from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import Axes
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.ops.move.driver import MoveBlock, schedule
from cpukernels.ops.move.plan import CYCLES_PER_BYTE, FROM, TO, Copy, crossing, swaps_words
from cpukernels.simd import TARGET, Span, load, minimum, native_lanes, store, traced
from cpukernels.simd.interleave import deinterleave, interleave

_MOST = 4  # channels; the shuffles grow with the square of their number
_BLOCK = 1 << 14  # bytes of each channel


class Interleave(NamedTuple):
    """Which shuffle, fixed at compile time."""

    word: str
    channels: int
    splits: bool  # whether the source is the interleaved one

    @property
    def lanes(self) -> int:
        return native_lanes(self.word)


@MoveBlock.routine()
def shuffle_block(
    how: Interleave, _rows: int, columns: int, source: Matrix, target: Matrix, _size: int, _: Span
) -> None:
    """Shuffle a block whose rows are channels. The last vector overlaps the one before."""
    for column in range(0, columns, how.lanes):
        j = minimum(column, columns - how.lanes)
        _shuffle_pixels(how, corner(source, 0, j), corner(target, 0, j))


@traced
def _shuffle_pixels(how: Interleave, source: Matrix, target: Matrix) -> None:
    def starts(matrix: Matrix, interleaved: bool) -> list[Span]:
        if interleaved:
            return [at(matrix, 0, 0, how.word) + c * how.lanes for c in range(how.channels)]
        return [at(matrix, c, 0, how.word) for c in range(how.channels)]

    vectors = [load(start) for start in starts(source, how.splits)]
    shuffle = deinterleave if how.splits else interleave
    for start, x in zip(starts(target, not how.splits), shuffle(vectors), strict=True):
        store(start, 0, x)


def _channels_last_but_one(p: Copy) -> tuple[Axes, bool]:
    """The axes, ending with the channels and the pixels; and whether the source is interleaved."""
    *outer, rows, columns = crossing(p)
    splits = rows.extent < columns.extent
    return (*outer, rows, columns) if splits else (*outer, columns, rows), splits


def has_few_channels(p: Copy) -> str | None:
    """`shuffled` is legal if one array interleaves a few channels without gaps."""
    if reason := swaps_words(p):
        return reason
    (*_, channels, pixels), splits = _channels_last_but_one(p)
    packed = pixels.strides[FROM if splits else TO] == channels.extent * p.size
    if channels.extent > _MOST or not packed:
        return f"neither array interleaves 2 to {_MOST} channels without gaps"
    return None if pixels.extent * p.size >= TARGET.vector_bytes else "a channel fills no vector"


def shuffled(p: Copy, _: Settings) -> Schedule:
    """Plan `shuffled`, whose every load and store is a whole vector."""
    axes, splits = _channels_last_but_one(p)
    how = Interleave(f"uint{8 * p.size}", axes[-2].extent, splits)
    most, cycles = (_MOST, _BLOCK // p.size), 1.4 * CYCLES_PER_BYTE * p.size
    return schedule(shuffle_block.of(how), axes, most, cycles, least=(1, how.lanes))
