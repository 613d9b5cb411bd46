"""`separable`: filter each row into a ring of lines, and filter down the ring.

    image row --read--> line --along the row--> ring[slot] --down the ring--> line --write--> result

Every pixel is converted once and filtered along its row once, and only the ring holds the rows
in between. They are never rounded to the image's dtype.
"""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.image.blur.filters import Axis, Blur, Kind
from cpukernels.ops.image.blur.lines import (
    Short,
    Taps,
    filter_line,
    filter_looped,
    filter_unrolled,
    wrapped,
)
from cpukernels.ops.image.blur.strips import (
    Sweep,
    begin_task,
    read_line,
    rows_ahead,
    sweep_schedule,
    write_line,
)
from cpukernels.simd import CACHE_LINE, TARGET, Span, inline, view

# Up to these, a filter gets code of its own. Its weights must fit the registers.
_UNROLLED_TAPS = 13 if TARGET.registers >= 32 else 9
_SHUFFLED_CHANNELS = 4


@inline
def _task(
    index: int, spare: Span, sweep: Sweep, weights: Span, filters: Span, image: Span, out: Span
) -> None:
    """The filters are called by address, so there is one kernel for each dtype."""
    kind, (down, across, channels, _, _) = sweep.kind, sweep.geometry
    ring, filter_down, filter_across = view(spare, kind.arithmetic), filters[0], filters[1]
    line, patch = ring + down.taps * sweep.pitch, begin_task(sweep, index, ring)
    along = Taps(view(weights + down.taps, "uint8"), across.taps, across.before, 0, channels)
    items, slot, line_bytes = patch.columns * channels, 0, view(line, "uint8")
    for i in range(patch.top - down.taps + 1, patch.top + patch.rows):
        next_image, next_out = rows_ahead(sweep, patch, i, image, out)
        read_line(sweep, patch, i, image, line)
        newest = view(ring + slot * sweep.pitch, "uint8")
        filter_line(filter_across, along, items, line_bytes, newest, next_image)
        slot = wrapped(slot + 1, down.taps)
        if i >= patch.top:
            taps = Taps(view(weights, "uint8"), down.taps, down.before, slot, sweep.pitch)
            filter_line(filter_down, taps, items, spare, line_bytes, next_out)
            write_line(sweep, patch, i, line, out)


def _routine(kind: Kind, axis: Axis, channels: int = 0) -> int:
    if axis.taps > _UNROLLED_TAPS:
        return filter_looped.address(kind)
    always_straddles = TARGET.vector_bytes == CACHE_LINE
    shift = channels if always_straddles and channels <= _SHUFFLED_CHANNELS else 0
    return filter_unrolled.address(Short(kind, axis.taps, axis.before, shift))


def separable(p: Blur, _: Settings) -> Schedule:
    """About a cycle for each tap and vector."""
    kind, (down, across, channels) = p.kind, p.geometry[:3]
    cycles = 4 + len(p.weights) * (1 + kind.centred / 2)

    def filters(_: Sweep) -> list[int]:
        return [_routine(kind, down), _routine(kind, across, channels)]

    return sweep_schedule(p, kind, _task, cycles, filters)
