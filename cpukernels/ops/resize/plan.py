"""An interpolation as its algorithms see it: where each output lies among the inputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cpukernels.loops.window import five_axes
from cpukernels.ops.move.steps import Placed
from cpukernels.runtime.arrays import Array, Result
from cpukernels.runtime.launch import Slot

LEAST_WEIGHT = 2.0**-40  # a smaller one is a 0 that rounding has missed
_MOST_FLOAT32_TAPS = 128  # more are summed in float64


class Filter(NamedTuple):
    """How the cells near an output are weighed."""

    reach: int  # in cells on each side: 0 for the nearest, 1 for a line, 2 for a cubic
    centred: int  # whether output i lies at `(i + 0.5) * step - 0.5`, or else at `i * step`
    antialias: int  # whether the reach grows with the step, and ends at the edges


class Scale(NamedTuple):
    """One axis."""

    inputs: int
    outputs: int
    taps: int  # the most cells that an output reads
    step: float  # inputs from one output to the next


def scale_of(how: Filter, inputs: int, outputs: int, factor: float | None, corners: bool) -> Scale:
    """As in PyTorch, an axis that keeps its size is copied, whatever the factor."""
    if inputs == outputs:
        return Scale(inputs, outputs, 1, 1.0)
    if corners:
        step = (inputs - 1) / (outputs - 1) if outputs > 1 else 0.0
    elif factor is None or (outputs == 2 * inputs and not how.reach and not how.centred):
        step = inputs / outputs
    else:
        step = 1 / factor
    if how.antialias:
        return Scale(inputs, outputs, 2 * math.ceil(how.reach * max(step, 1.0)) + 1, step)
    return Scale(inputs, outputs, 2 * how.reach or 1, step)


def on_five_axes(position: int, x: Array | Result, last: bool) -> Placed:
    """One of the launch's arguments, with the axes N, C, D, H and W."""
    rank = len(x.shape) - 2
    pairs = five_axes(x.shape, rank, last, 1), five_axes(x.strides, rank, last, 0)
    return Placed(Slot(position), zip(*pairs, strict=True), x.dtype)


def arithmetic_for(element: str, scales: Sequence[Scale]) -> str:
    """The type to sum in."""
    is_wide = element == "float64" or sum(each.taps for each in scales) > _MOST_FLOAT32_TAPS
    return "float64" if is_wide else "float32"


class Resize(NamedTuple):
    """A checked call. Both arrays have the axes N, C, D, H and W."""

    results: tuple[Result, ...]
    x: Placed
    out: Placed
    how: Filter
    scales: tuple[Scale, ...]  # along D, H and W
    arithmetic: str
    tables: Placed | None = None  # of the taps, if they are given and `how` does not count
    exotic: bool = False

    @property
    def flops(self) -> int:
        deep, down, across = self.scales
        row = deep.taps * down.taps * across.inputs + across.taps * across.outputs
        return 2 * math.prod(self.out.shape[:-1]) * row

    @property
    def bytes(self) -> int:
        return self.x.nbytes + self.out.nbytes
