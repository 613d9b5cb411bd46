"""The loops around every routine that moves data: outer axes, blocks and threads.

They see only bytes, and so are compiled once.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.jit.compiled import Fn
from cpukernels.loops.axes import Axes, axes_table, locate, matrices, volume
from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Matrix, corner
from cpukernels.loops.tasks import (
    Tiling,
    block_count,
    block_of,
    even_block,
    parallel_range,
    tiling_of,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, cdiv, inline, maximum, minimum

_CYCLES_PER_BLOCK = 20
_FEWEST_ROWS = 256  # a block is not cut thinner just to give each thread one


class MoveBlock(Fn):
    """Fills a block of the target from the same block of the source.

    `size` is a count of bytes whose meaning is the routine's own, and `spare` is its workspace.
    """

    def __call__(
        self, rows: int, columns: int, source: Matrix, target: Matrix, size: int, spare: Span
    ) -> None: ...


class MoveParameters(NamedTuple):
    """How to cut and move the blocks. One of the two routines is null."""

    move: MoveBlock
    convert: CopyBlock
    size: int
    block_rows: int
    block_columns: int
    least_rows: int  # a last block that would be thinner starts earlier, and so repeats some work
    least_columns: int


@kernel
def move_blocks(team: Team, p: MoveParameters, axes: Span, source: Span, target: Span) -> None:
    """Run the routine on every block."""
    tiling, both = tiling_of(axes, p.block_rows, p.block_columns), matrices(axes, (source, target))
    parallel_range(team, block_count(tiling), _task, (p, tiling, axes, both))


@inline
def _task(
    start: int, stop: int, spare: Span, p: MoveParameters, tiling: Tiling, axes: Span, both: Any
) -> None:
    for block in range(start, stop):
        item, i, j, rows, columns = block_of(tiling, block)
        i, rows = minimum(i, tiling.rows - p.least_rows), maximum(rows, p.least_rows)
        j, columns = minimum(j, tiling.columns - p.least_columns), maximum(columns, p.least_columns)
        source, target = locate(axes, 2, item, both)
        if p.convert:
            p.convert(rows, columns, corner(source, i, j), corner(target, i, j))
        else:
            p.move(rows, columns, corner(source, i, j), corner(target, i, j), p.size, spare)


def schedule(
    routine: MoveBlock | CopyBlock,
    axes: Axes,
    most: tuple[int, int],
    cycles: float,
    size: int = 0,
    least: tuple[int, int] = (1, 1),
    spare_per_row: int = 0,
) -> Schedule:
    """Run a routine that takes so many cycles a cell, on even blocks of the last two axes.

    A block has about `most` rows and columns or fewer, and at least `least`.
    """
    rows, columns = (max(axis.extent, 1) for axis in axes[-2:])
    height = min(even_block(rows, most[0], least[0]), rows)
    width = min(even_block(columns, most[1], least[1]), columns)
    bands = volume(axes[:-2]) * cdiv(axes[-1].extent, width)
    blocks = bands * cdiv(rows, height)
    workspace = Workspace((height + 2 * least[0]) * spare_per_row)

    def bind(threads: int) -> Launch:
        cut = height
        while bands * cdiv(rows, cut) < threads and cut >= 2 * _FEWEST_ROWS:
            cut = cdiv(cut, 2)
        both: Any = (MoveBlock(), routine) if type(routine) is CopyBlock else (routine, CopyBlock())
        parameters = MoveParameters(both[0], both[1], size, cut, width, *least)
        launch = move_blocks.bind(parameters, ("int64", "uint8", "uint8"), threads, workspace)
        return launch.on(axes_table(axes), *arguments(2))

    cost, tasks = blocks * _CYCLES_PER_BLOCK + volume(axes) * cycles, max(height // _FEWEST_ROWS, 1)
    return Schedule(cost, bind, workspace, blocks * tasks, {"rows": height, "columns": width})
