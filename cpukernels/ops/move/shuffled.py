"""`shuffled`: between interleaved and planar channels, where one side is too short for a square."""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import Axes
from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.interleave import interleaving
from cpukernels.ops.move.driver import schedule
from cpukernels.ops.move.plan import CYCLES_PER_BYTE, FROM, TO, Copy, crossing, swaps_words
from cpukernels.simd import TARGET

_MOST = 4  # channels; the shuffles grow with the square of their number
_BLOCK = 1 << 14  # bytes of each channel


def _channels_last_but_one(p: Copy) -> tuple[Axes, bool]:
    """The axes, ending with the channels and the pixels; and whether the source is interleaved."""
    *outer, rows, columns = crossing(p)
    splits = rows.extent < columns.extent
    return (*outer, rows, columns) if splits else (*outer, columns, rows), splits


def _shuffle(p: Copy) -> CopyBlock:
    """The routine, which is null if the channels are not interleaved without gaps."""
    (*_, channels, pixels), splits = _channels_last_but_one(p)
    side = FROM if splits else TO
    strides = channels.strides[side], pixels.strides[side]
    return interleaving(p.size, channels.extent, strides, splits=splits, flips=False)


def has_few_channels(p: Copy) -> str | None:
    """`shuffled` is legal if one array interleaves a few channels without gaps."""
    if reason := swaps_words(p):
        return reason
    *_, channels, pixels = _channels_last_but_one(p)[0]
    if channels.extent > _MOST or not _shuffle(p):
        return f"neither array interleaves 2 to {_MOST} channels without gaps"
    return None if pixels.extent * p.size >= TARGET.vector_bytes else "a channel fills no vector"


def shuffled(p: Copy, _: Settings) -> Schedule:
    """Plan `shuffled`, which loads and stores a whole vector of each channel."""
    axes, routine = _channels_last_but_one(p)[0], _shuffle(p)
    most, cycles = (_MOST, _BLOCK // p.size), 1.4 * CYCLES_PER_BYTE * p.size
    return schedule(routine, axes, most, cycles, least=(1, routine.static.lanes))
