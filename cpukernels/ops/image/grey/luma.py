"""The grey of one pixel, and `naive`, which takes one pixel at a time."""

import math
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Routine
from cpukernels.loops.axes import Axes
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.image.pixels import to_pixel
from cpukernels.ops.move.driver import MoveBlock, schedule
from cpukernels.runtime.arrays import Result
from cpukernels.simd import TARGET, Span, advance, cast, fma, size_of, traced

_BLOCK = 1 << 14  # pixels
THOUSANDTHS = 299, 587, 114  # of red, green and blue, by ITU-R BT.601


class Grey(NamedTuple):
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


@traced
def from_thousandths(total: Any) -> Any:
    """`(total + 500) // 1000` as uint8.

    float32's 0.001 is a little too large, which sends a tie upwards if the product is not rounded.
    Without FMA a quarter does that, and moves no other total across a half.
    """
    exact = cast(total, "float32")
    return to_pixel(exact if TARGET.has_fma else exact + 0.25, "uint8", 0.001)


@traced
def luma(element: str, rgb: Any) -> Any:
    """Of scalars or vectors."""
    if element == "uint8":
        r, g, b = (cast(x, "int32") * weight for x, weight in zip(rgb, THOUSANDTHS, strict=True))
        return from_thousandths(r + g + b)
    (r, g, b), (red, green, blue) = rgb, (weight / 1000 for weight in THOUSANDTHS)
    return fma(g, green, fma(b, blue, r * red))  # in this order, white is exactly 1


@traced
def grey_pixel(element: str, red: Span, channel_stride: int, grey: Span) -> None:
    """Read three channels and write one."""
    grey[0] = luma(element, [advance(red, c * channel_stride)[0] for c in range(3)])


@MoveBlock.routine()
def grey_pixels(
    element: str, rows: int, columns: int, source: Matrix, target: Matrix, stride: int, _: Span
) -> None:
    """`stride` is that of the channels."""
    for i in range(rows):
        for j in range(columns):
            grey_pixel(element, at(source, i, j, element), stride, at(target, i, j, element))


def over_pixels(p: Grey, routine: Routine[MoveBlock], static: Any, cycles: float) -> Schedule:
    """Run a routine on blocks of whole or partial rows."""
    most = max(_BLOCK // max(p.axes[-1].extent, 1), 1), _BLOCK
    return schedule(routine.of(static), p.axes, most, cycles, p.channel_stride)


def naive(p: Grey, _: Settings) -> Schedule:
    """For any strides."""
    return over_pixels(p, grey_pixels, p.element, 5)
