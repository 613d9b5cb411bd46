"""Copy steps around a kernel that takes only C-contiguous arrays of one element type.

An operator's analysis calls `contiguous` on each such array, and its plan calls `through_copies`.
An array that is already as the kernel needs it costs nothing.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import threads_for
from cpukernels.loops.axes import Axes
from cpukernels.loops.copy import Conversion, bits, convert_block
from cpukernels.ops.move.driver import schedule
from cpukernels.ops.move.plan import ordered_axes
from cpukernels.runtime.arrays import Array, Result, c_strides
from cpukernels.runtime.launch import MOST_SLOTS, Launch, arguments, sequence, temporary
from cpukernels.simd import size_of

_BLOCK = 16, 4096


class Contiguous(NamedTuple):
    """A temporary that stands in for an input or a result, and the copy between the two."""

    nbytes: int
    kinds: Conversion
    axes: Axes
    is_result: bool


def contiguous(x: Array | Result | None, element: str) -> Contiguous | None:
    """Plan the temporary for `x`, unless it is absent or can be used where it lies."""
    if x is None or 0 in x.shape:
        return None
    own, size = x.dtype.name, size_of(element)
    dense = c_strides(x.shape, size)
    steps = zip(x.shape, x.strides, dense, strict=True)
    if own == element and all(n == 1 or stride == wanted for n, stride, wanted in steps):
        return None
    nbytes = math.prod(x.shape) * size
    if isinstance(x, Result):
        kinds, axes = Conversion(element, own), ordered_axes(x.shape, dense, x.strides)
    else:
        kinds, axes = Conversion(own, element), ordered_axes(x.shape, x.strides, dense)
    return Contiguous(nbytes, bits(size) if own == element else kinds, axes, isinstance(x, Result))


def copied_bytes(copies: Iterable[Contiguous | None]) -> int:
    """Add up the workspace that the temporaries take."""
    return sum(each.nbytes for each in copies if each)


def conversion(kinds: Conversion, axes: Axes) -> Schedule:
    """Plan a copy that converts. Its launch takes the source and the target."""
    return schedule(convert_block.of(kinds), axes, _BLOCK, 1)


def through_copies(launch: Launch, copies: Iterable[Contiguous | None], threads: int) -> Launch:
    """Pass a launch's first arguments through their temporaries. It takes the same arguments."""
    slots, before, after = arguments(MOST_SLOTS), [], []
    for position, each in enumerate(copies):
        if each:
            plan = conversion(each.kinds, each.axes)
            copy = plan.launch(threads_for(plan.cost, threads))
            given, slots[position] = slots[position], temporary(each.nbytes)
            if each.is_result:
                after.append(copy.on(slots[position], given))
            else:
                before.append(copy.on(given, slots[position]))
    return sequence(*before, launch.on(*slots), *after)
