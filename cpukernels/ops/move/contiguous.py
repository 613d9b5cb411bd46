"""The table of copies, and copies as steps of another operator's launch.

If a kernel takes only C-contiguous arrays of one type, the analysis calls `contiguous` on each,
and the plan calls `through_copies`. An array that is already as the kernel needs it costs nothing.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.cost import threads_for
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.copy import Conversion, convert_block
from cpukernels.ops.move.driver import schedule
from cpukernels.ops.move.plain import blocked, items_are_spaced, runs, runs_are_long, scalar, spaced
from cpukernels.ops.move.plan import Copy, copy_of, ordered_axes
from cpukernels.ops.move.shuffled import has_few_channels, shuffled
from cpukernels.ops.move.tiled import holds_a_square, rows_are_long, streamed, tiled
from cpukernels.runtime.arrays import Array, Result, c_strides
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.runtime.launch import MOST_SLOTS, Launch, arguments, sequence, temporary

COPIES = (
    Algorithm("runs", runs, legal=runs_are_long),
    Algorithm("tiled", tiled, legal=holds_a_square),
    Algorithm("streamed", streamed, legal=rows_are_long),
    Algorithm("shuffled", shuffled, legal=has_few_channels),
    Algorithm("spaced", spaced, legal=items_are_spaced),
    Algorithm("blocked", blocked),
    Algorithm("scalar", scalar),
)
_BLOCK = 16, 4096  # of a copy that converts


class Strided(NamedTuple):
    """One side of a copy."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


def plan_copy(x: Strided, to: Strided, copies: Iterable[Algorithm[Copy]] = COPIES) -> Schedule:
    """Plan the cheapest copy that needs no workspace. Its launch takes source and target."""
    if x.dtype != to.dtype:
        routine = convert_block.of(Conversion(x.dtype.name, to.dtype.name))
        return schedule(routine, ordered_axes(x.shape, x.strides, to.strides), _BLOCK, 1)
    copy, settings = copy_of(x.shape, x.strides, to.strides, x.dtype.itemsize), Settings()
    offers = (each.schedule(copy, settings) for each in copies if not each.legal(copy))
    return min((each for each in offers if not any(each.workspace)), key=lambda each: each.cost)


class Contiguous(NamedTuple):
    """A temporary that stands in for an input or a result."""

    given: Strided
    dense: Strided
    is_result: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.dense.shape) * self.dense.dtype.itemsize


def contiguous(x: Array | Result | None, element: str) -> Contiguous | None:
    """Plan the temporary for `x`, unless it is absent or can be used where it lies."""
    if x is None or 0 in x.shape:
        return None
    dtype = x.dtype if x.dtype.name == element else dtype_named(element)
    dense = Strided(x.shape, c_strides(x.shape, dtype.itemsize), dtype)
    steps = zip(x.shape, x.strides, dense.strides, strict=True)
    if dtype is x.dtype and all(n == 1 or stride == wanted for n, stride, wanted in steps):
        return None
    return Contiguous(Strided(x.shape, x.strides, x.dtype), dense, isinstance(x, Result))


def copied_bytes(copies: Iterable[Contiguous | None]) -> int:
    """Add up the workspace that the temporaries take."""
    return sum(each.nbytes for each in copies if each)


def through_copies(launch: Launch, copies: Iterable[Contiguous | None], threads: int) -> Launch:
    """Pass a launch's first arguments through their temporaries. It takes the same arguments."""
    slots, before, after = arguments(MOST_SLOTS), [], []
    for position, each in enumerate(copies):
        if each:
            plan = plan_copy(*((each.dense, each.given) if each.is_result else each[:2]))
            copy = plan.launch(threads_for(plan.cost, threads))
            given, slots[position] = slots[position], temporary(each.nbytes)
            if each.is_result:
                after.append(copy.on(slots[position], given))
            else:
                before.append(copy.on(given, slots[position]))
    return sequence(*before, launch.on(*slots), *after)
