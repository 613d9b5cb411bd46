"""Greyscale: `scalar` takes one pixel at a time, and `vectors` one in each lane."""

import math
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import Axes
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import AHEAD, prefetch_range
from cpukernels.ops.image.plan import arithmetic_of, to_pixel
from cpukernels.ops.move.driver import MoveBlock, schedule
from cpukernels.runtime.arrays import Result
from cpukernels.simd import (
    CACHE_LINE,
    TARGET,
    Span,
    Vector,
    advance,
    bitcast,
    cast,
    fma,
    load,
    native_lanes,
    shuffle,
    size_of,
    splat,
    store,
    traced,
)
from cpukernels.simd.bytes import dot_pairs, join
from cpukernels.simd.interleave import deinterleave

_BLOCK = 1 << 14  # pixels
_THOUSANDTHS = 299, 587, 114  # of red, green and blue, by ITU-R BT.601


@MoveBlock.routine()
def grey_pixels(
    element: str, rows: int, columns: int, source: Matrix, target: Matrix, stride: int, _: Span
) -> None:
    """Convert one pixel at a time. `stride` is that of the channels."""
    for i in range(rows):
        for j in range(columns):
            _grey_pixel(element, at(source, i, j, element), stride, at(target, i, j, element))


@traced
def _grey_pixel(element: str, red: Span, channel_stride: int, grey: Span) -> None:
    grey[0] = luma(element, [advance(red, c * channel_stride)[0] for c in range(3)])


@traced
def luma(element: str, rgb: Any) -> Any:
    """Weigh red, green and blue, which are scalars or vectors."""
    if element == "uint8":
        r, g, b = (cast(x, "int32") * weight for x, weight in zip(rgb, _THOUSANDTHS, strict=True))
        return _from_thousandths(r + g + b)
    (r, g, b), (red, green, blue) = rgb, (weight / 1000 for weight in _THOUSANDTHS)
    return fma(g, green, fma(b, blue, r * red))  # in this order, white is exactly 1


@traced
def _from_thousandths(total: Any) -> Any:
    """Compute `(total + 500) // 1000` as uint8.

    float32's 0.001 is a little too large, which sends a tie upwards if the product is not rounded.
    Without FMA a quarter does that, and moves no other total across a half.
    """
    exact = cast(total, "float32")
    return to_pixel(exact if TARGET.has_fma else exact + 0.25, "uint8", 0.001)


class Packing(NamedTuple):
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


@MoveBlock.routine()
def grey_vectors(
    packing: Packing, rows: int, columns: int, source: Matrix, target: Matrix, stride: int, _: Span
) -> None:
    """Convert a cache line of the result at a time. The last one overlaps the one before."""
    element, last = packing.element, columns - packing.spare - packing.step
    for i in range(rows):
        j = 0
        while last >= 0 and j < last + packing.step:
            j = j if j < last else last
            _grey_line(packing, at(source, i, j, element), stride, at(target, i, j, element))
            j += packing.step
        for k in range(j, columns):
            _grey_pixel(element, at(source, i, k, element), stride, at(target, i, k, element))


@traced
def _grey_line(packing: Packing, red: Span, stride: int, grey: Span) -> None:
    prefetch_range(red, packing.pitch * CACHE_LINE, AHEAD)
    prefetch_range(grey, CACHE_LINE, AHEAD // 2)
    pixels, lanes, pitch = range(0, packing.step, packing.lanes), packing.lanes, packing.pitch
    start, order = (red - 2, (2, 1, 0)) if packing.backwards else (red, (0, 1, 2))
    if pitch > 1 and packing.element == "uint8":  # several vectors narrow to bytes faster than one
        totals = [_thousandths(packing, start + j * pitch) for j in pixels]
        store(grey, 0, _from_thousandths(join(totals)))
        return
    for j in pixels:
        if pitch == 1:
            channels = [load(advance(red, c * stride), j, lanes=lanes) for c in range(3)]
        else:
            channels = deinterleave([load(start, j * pitch + i * lanes) for i in range(pitch)])
        store(grey, j, luma(packing.element, [channels[c] for c in order]))


def _thousandths(packing: Packing, start: Span) -> Vector:
    """Weigh uint8 pixels in pairs of channels. That is twice as fast as converting each channel.

    A shuffle gives each four bytes: red and blue even, and green odd.
    """
    raw, (red, green, blue) = load(start, lanes=4 * packing.lanes), _THOUSANDTHS
    spread = shuffle(raw, raw, [i // 4 * packing.pitch + i % 4 for i in range(raw.lanes)])
    pairs, outer = bitcast(spread, "uint16"), (blue, red) if packing.backwards else (red, blue)
    total = splat(0, "int32", packing.lanes)
    for values, (low, high) in ((pairs & 0xFF, outer), (pairs >> 8, (green, 0))):
        total = dot_pairs(total, values, splat(high << 16 | low, "int32", packing.lanes))
    return total


class Greyscale(NamedTuple):
    """A checked call. `axes` index pixels, in the result's order."""

    results: tuple[Result, ...]
    element: str
    axes: Axes
    channel_stride: int
    exotic: bool = False

    @property
    def flops(self) -> int:
        return 5 * math.prod(self.results[0].shape)

    @property
    def bytes(self) -> int:
        return 4 * math.prod(self.results[0].shape) * size_of(self.element)


def _packing(p: Greyscale) -> Packing | None:
    size, (source, target) = size_of(p.element), p.axes[-1].strides
    if target == size == source:
        return Packing(p.element, 1)
    if target == size == abs(p.channel_stride) and source in (3 * size, 4 * size):
        return Packing(p.element, source // size, p.channel_stride < 0)
    return None


def pixels_are_contiguous(p: Greyscale) -> str | None:
    """`vectors` is legal for planes, and for interleaved channels in either order."""
    return None if _packing(p) else "the pixels of image or out are not contiguous along a row"


def _schedule(p: Greyscale, routine: MoveBlock, cycles: float) -> Schedule:
    """Run a routine on blocks of whole or partial rows."""
    most = max(_BLOCK // max(p.axes[-1].extent, 1), 1), _BLOCK
    return schedule(routine, p.axes, most, cycles, p.channel_stride)


def one_by_one(p: Greyscale, _: Settings) -> Schedule:
    """Plan `scalar`, which takes any strides."""
    return _schedule(p, grey_pixels.of(p.element), 5)


def vectors(p: Greyscale, _: Settings) -> Schedule:
    """Plan `vectors`."""
    return _schedule(p, grey_vectors.of(_packing(p)), 0.5 * size_of(p.element))
