"""`vectors`: a pixel in each lane."""

from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.image.grey.luma import (
    THOUSANDTHS,
    Grey,
    from_thousandths,
    grey_pixel,
    luma,
    over_pixels,
)
from cpukernels.ops.image.pixels import arithmetic_of
from cpukernels.ops.move.driver import MoveBlock
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    Vector,
    advance,
    bitcast,
    load,
    native_lanes,
    prefetch,
    shuffle,
    size_of,
    splat,
    store,
    traced,
    view,
)
from cpukernels.simd.bytes import dot_pairs
from cpukernels.simd.interleave import deinterleave

_AHEAD = 2048  # bytes; the hardware's own prefetcher stops at the end of each page


class Format(NamedTuple):
    """How pixels lie in memory, fixed at compile time."""

    element: str
    pitch: int  # items from a pixel to the next; 1 if the channels are planes
    backwards: bool = False  # whether blue comes first, as in a view of OpenCV's order

    @property
    def lanes(self) -> int:
        return native_lanes(arithmetic_of(self.element))

    @property
    def step(self) -> int:
        """Pixels in one trip of the loop: a cache line of the result."""
        return CACHE_LINE // size_of(self.element)

    @property
    def spare(self) -> int:
        """Pixels that must follow, since a load of four bytes a lane may pass the last one."""
        return 0 if self.pitch == 1 else 1 + self.lanes // 3 * (self.element == "uint8")


def _thousandths(form: Format, start: Span) -> Vector:
    """A shuffle gives each pixel four bytes: red and blue are even, and green is odd."""
    raw, (red, green, blue) = load(start, lanes=4 * form.lanes), THOUSANDTHS
    spread = shuffle(raw, raw, [i // 4 * form.pitch + i % 4 for i in range(raw.lanes)])
    pairs, outer = bitcast(spread, "uint16"), (blue, red) if form.backwards else (red, blue)
    total = splat(0, "int32", form.lanes)
    for values, (low, high) in ((pairs & 0xFF, outer), (pairs >> 8, (green, 0))):
        total = dot_pairs(total, values, splat(high << 16 | low, "int32", form.lanes))
    return total


def _joined(parts: list[Vector]) -> Vector:
    if len(parts) == 1:
        return parts[0]
    low, high = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.lanes))


@traced
def _grey_line(form: Format, red: Span, stride: int, grey: Span) -> None:
    for line in range(form.pitch):
        prefetch(view(red, "uint8") + (_AHEAD + line * CACHE_LINE))
    prefetch(advance(grey, _AHEAD // 2))
    pixels, lanes, pitch = range(0, form.step, form.lanes), form.lanes, form.pitch
    start, order = (red - 2, (2, 1, 0)) if form.backwards else (red, (0, 1, 2))
    if pitch > 1 and form.element == "uint8":  # several vectors narrow to bytes faster than one
        totals = [_thousandths(form, start + j * pitch) for j in pixels]
        store(grey, 0, from_thousandths(_joined(totals)))
        return
    for j in pixels:
        if pitch == 1:
            channels = [load(advance(red, c * stride), j, lanes=lanes) for c in range(3)]
        else:
            channels = deinterleave([load(start, j * pitch + i * lanes) for i in range(pitch)])
        store(grey, j, luma(form.element, [channels[c] for c in order]))


@MoveBlock.routine()
def grey_vectors(
    form: Format, rows: int, columns: int, source: Matrix, target: Matrix, stride: int, _: Span
) -> None:
    """`stride` is that of the channels. The last vectors overlap the ones before."""
    element, last = form.element, columns - form.spare - form.step
    for i in range(rows):
        j = 0
        while last >= 0 and j < last + form.step:
            j = j if j < last else last
            _grey_line(form, at(source, i, j, element), stride, at(target, i, j, element))
            j += form.step
        for k in range(j, columns):
            grey_pixel(element, at(source, i, k, element), stride, at(target, i, k, element))


def _format(p: Grey) -> Format | None:
    size, (source, target) = size_of(p.element), p.axes[-1].strides
    if target == size == source:
        return Format(p.element, 1)
    if target == size == abs(p.channel_stride) and source in (3 * size, 4 * size):
        return Format(p.element, source // size, p.channel_stride < 0)
    return None


def pixels_are_contiguous(p: Grey) -> str | None:
    """The legality of `vectors`."""
    return None if _format(p) else "the pixels of image or out are not contiguous along a row"


def vectors(p: Grey, _: Settings) -> Schedule:
    """For interleaved channels in either order, and for planes."""
    return over_pixels(p, grey_vectors, _format(p), 0.5 * size_of(p.element))
