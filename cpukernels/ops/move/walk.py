"""The one driver of the movers: it cuts two strided arrays into blocks, and calls a routine.

It knows only bytes, so it is compiled once. A block spans two axes; an odometer counts through
the blocks along those two, and then through the other axes.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.jit.compiled import Routine, interface
from cpukernels.loops.matrix import Matrix, corner
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, cdiv, inline, minimum, round_up, stack

_MOST_AXES = 64 + 2  # NumPy's, and the two that count blocks
_CYCLES_PER_BLOCK = 20
_FEWEST_ROWS = 256  # a block is not cut thinner just to give each thread one


class Axis(NamedTuple):
    """An extent, and the bytes from one index to the next in each array."""

    extent: int
    source: int
    target: int


ABSENT = Axis(1, 0, 0)


@interface
def move_block(
    routine: int, rows: int, columns: int, source: Matrix, target: Matrix, size: int, spare: Span
) -> None:
    """Fill a block of the target from the same block of the source.

    `size` is a count of bytes whose meaning is the routine's own, and `spare` is its workspace.
    """


class Side(NamedTuple):
    """One axis of a block."""

    axis: Axis
    step: int  # the extent of a block
    least: int = 1  # a last block that would be thinner starts earlier, and so repeats some work

    @property
    def blocks(self) -> int:
        return cdiv(self.axis.extent, self.step)


def side(axis: Axis, most: int, least: int = 1) -> Side:
    """Cut an axis evenly, into blocks of about `most` indices or fewer."""
    extent = max(axis.extent, 1)
    return Side(axis, min(round_up(cdiv(extent, cdiv(extent, most)), least), extent), least)


class Walk(NamedTuple):
    """The parameters of `walk_blocks`."""

    routine: int
    size: int
    rows: Side
    columns: Side
    wheels: int
    blocks: int
    task_blocks: int


@inline
def _cut(along: Side, block: int) -> tuple[int, int]:
    start = minimum(block * along.step, along.axis.extent - along.least)
    return start, minimum(along.axis.extent - start, along.step)


@inline
def _task(index: int, spare: Span, walk: Walk, wheels: Span, source: Span, target: Span) -> None:
    """`wheels` holds an `Axis` for each wheel of the odometer, the fastest first."""
    digits, first = stack("int64", _MOST_AXES), index * walk.task_blocks
    down, across, rest = walk.rows.axis, walk.columns.axis, first
    for w in range(walk.wheels):
        rest, digits[w] = divmod(rest, wheels[3 * w])
        source += digits[w] * wheels[3 * w + 1]
        target += digits[w] * wheels[3 * w + 2]
    for _ in range(minimum(walk.blocks - first, walk.task_blocks)):
        (j, columns), (i, rows) = _cut(walk.columns, digits[0]), _cut(walk.rows, digits[1])
        a = corner(Matrix(source, down.source, across.source), i, j)
        b = corner(Matrix(target, down.target, across.target), i, j)
        move_block(walk.routine, rows, columns, a, b, walk.size, spare)
        for w in range(walk.wheels):
            turn = 1 if digits[w] + 1 < wheels[3 * w] else -digits[w]
            digits[w] += turn
            source, target = source + turn * wheels[3 * w + 1], target + turn * wheels[3 * w + 2]
            if turn > 0:
                break


@kernel
def walk_blocks(team: Team, walk: Walk, wheels: Span, source: Span, target: Span) -> None:
    """Each task is a run of consecutive blocks."""
    tasks = (walk.blocks + walk.task_blocks - 1) // walk.task_blocks
    parallel(team, tasks, _task, (walk, wheels, source, target))


def walk(
    routine: Routine,
    static: Any,
    size: int,
    outer: Sequence[Axis],
    rows: Side,
    columns: Side,
    cycles_per_cell: float,
    spare_bytes: int = 0,
) -> Schedule:
    """The schedule that runs `routine`, specialised on `static`, on every block."""
    workspace = Workspace(spare_bytes)
    bands = math.prod(axis.extent for axis in outer) * columns.blocks

    def bind(threads: int) -> Launch:
        cut = rows
        while bands * cut.blocks < threads and cut.step >= 2 * _FEWEST_ROWS:
            cut = cut._replace(step=cdiv(cut.step, 2))
        wheels = [Axis(columns.blocks, 0, 0), Axis(cut.blocks, 0, 0), *outer[::-1]]
        blocks = bands * cut.blocks
        task_blocks = max(cdiv(blocks, 8 * threads), 1)
        job = Walk(routine.address(static), size, cut, columns, len(wheels), blocks, task_blocks)
        launch = walk_blocks.bind(job, ("int64", "uint8", "uint8"), threads, workspace)
        return functools.partial(launch, np.array(wheels, np.int64))

    blocks = bands * rows.blocks
    cells = math.prod(axis.extent for axis in (*outer, rows.axis, columns.axis))
    return Schedule(
        blocks * _CYCLES_PER_BLOCK + cells * cycles_per_cell,
        bind,
        workspace,
        tasks=blocks * max(rows.step // _FEWEST_ROWS, 1),
        layout={"rows": rows.step, "columns": columns.step},
    )
