"""Tables of offsets, which a step of the launch fills in so that no plan has to hold them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cpukernels.jit.compiled import load_record, records
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, Slot, sequence, temporary
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import ALIGNMENT
from cpukernels.simd import Span, minimum, round_up


class OffsetAxis(NamedTuple):
    """Index t has the offset `t // period * stride + t % period * within`."""

    extent: int
    stride: int
    period: int = 1
    within: int = 0


Offsets = Sequence[OffsetAxis]  # stands for each sum of one offset from every axis, in C order


@kernel
def tabulate(_: Team, p: tuple[int], axes: Span, table: Span) -> None:
    """Write the offsets of `p[0]` axes. Each pass copies what is there, so it fills vectors."""
    table[0], length = 0, 1
    for number in range(p[0] - 1, -1, -1):
        axis, t = load_record(axes, number, OffsetAxis), 1
        while t < axis.extent:
            count, offset = 1, t * axis.within
            if t >= axis.period:  # and so a multiple of it
                count, offset = minimum(t, axis.extent - t), t // axis.period * axis.stride
            for i in range(count * length):
                table[t * length + i] = table[i] + offset
            t += count
        length *= axis.extent


def offset_count(axes: Offsets) -> int:
    """Count the items of a table."""
    return math.prod(axis.extent for axis in axes)


def tables_bytes(count: int) -> int:
    """Give the workspace that tables of so many items take."""
    return round_up(8 * count, ALIGNMENT)


def two_tables(first: Offsets, second: Offsets) -> tuple[Launch, Slot]:
    """Give the steps that write two tables end to end, and their temporary. Neither is empty."""
    count = offset_count(first)
    tables = temporary(tables_bytes(count + offset_count(second)))
    steps = (
        tabulate.bind((len(axes),), ("int64", "int64")).on(records(axes), tables.plus(start))
        for axes, start in ((first, 0), (second, 8 * count))
    )
    return sequence(*steps), tables
