"""Cutting work into tasks: ranges of a loop, and blocks of a matrix."""

from typing import Any, NamedTuple

from cpukernels.jit.tracing import once_if
from cpukernels.loops.axes import count_places, line_of
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, cast, cdiv, divide, inline, minimum, round_up, traced

TASKS_PER_THREAD = 8  # so that fast cores make up for slow ones


def task_count(threads: int) -> int:
    """Into how many tasks to cut work that can be cut at will."""
    return 1 if threads == 1 else TASKS_PER_THREAD * threads


def even_block(n: int, most: int, multiple: int = 1) -> int:
    """A block size near `most` that cuts `n` into equal parts, so that no last one is a sliver."""
    n, most = max(n, 1), max(most, 1)
    return round_up(cdiv(n, cdiv(n, round_up(most, multiple))), multiple)


@traced
def _run_range(
    index: int, workspace: Span, task: Any, each: int, count: int, arguments: Any
) -> None:
    task(index * each, minimum((index + 1) * each, count), workspace, *arguments)


@traced
def parallel_range(
    team: Team, count: int, task: Any, arguments: tuple[Any, ...], grain: int = 1
) -> None:
    """Cover `range(count)` with calls of `task(start, stop, workspace, *arguments)`, in parallel.

    Each start is a multiple of `grain`. The ranges depend on the threads, so no result may.
    """
    count = cast(count, "int64")

    def cut(_: Any) -> Any:
        each = round_up(cdiv(count, TASKS_PER_THREAD * team.threads), grain)
        return each, cdiv(count, each)

    # A small call has one thread, and no time for divisions.
    each, tasks = once_if((team.threads > 1) & (count > 0), cut, (count, minimum(count, 1)))
    parallel(team, tasks, _run_range, (task, each, count, arguments))


class Tiling(NamedTuple):
    """Some matrices of one shape, each cut into `down` by `across` blocks."""

    items: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    down: int
    across: int


@traced
def tiling(items: int, rows: int, columns: int, block_rows: int, block_columns: int) -> Tiling:
    """Make a `Tiling`, in a plan or in a kernel."""
    counts = cdiv(rows, block_rows), cdiv(columns, block_columns)
    return Tiling(items, rows, columns, block_rows, block_columns, *counts)


@traced
def tiling_of(axes: Span, block_rows: int, block_columns: int) -> Tiling:
    """Tile a table's two innermost axes. The others count the items."""
    rows, columns = line_of(axes, 1)[0], line_of(axes, 0)[0]
    return tiling(count_places(axes, 2), rows, columns, block_rows, block_columns)


@traced
def block_count(t: Tiling) -> int:
    """The blocks of all items."""
    return t.items * t.down * t.across


@traced
def block_of(t: Tiling, index: int) -> tuple[int, int, int, int, int]:
    """A block's item, its first row and column, and its numbers of rows and columns."""

    def split(number: Any, count: Any) -> Any:
        return once_if(cast(count, "int64") > 1, lambda _: divide(number, count), (number, 0))

    index, j = split(cast(index, "int64"), t.across)
    index, i = split(index, t.down)
    i, j = i * t.block_rows, j * t.block_columns
    return index, i, j, minimum(t.rows - i, t.block_rows), minimum(t.columns - j, t.block_columns)


@inline
def first_group(starts: Span, groups: int, task: int, tasks: int) -> int:
    """Where a task begins, if all are to have equal work: one unit a group, and one an item."""
    wanted = (starts[groups] + groups) * task // tasks
    low, high = 0, groups
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if starts[middle] + middle < wanted else (low, middle)
    return low
