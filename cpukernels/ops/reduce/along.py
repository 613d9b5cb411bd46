"""`along`: vectors run along each row, and their lanes are combined at the end of a block.

    row 0   [ a0 a1 a2 a3 ] [ a4 a5 a6 a7 ] [ a8 . . . ]   ->   state[0]
    row 1   [ b0 b1 b2 b3 ] [ b4 b5 b6 b7 ] [ b8 . . . ]   ->   state[1]

The order of the additions depends only on the length of the row and the number of lanes, which
`mode="reproducible"` fixes.
"""

from typing import Any

from cpukernels.loops.matrix import at
from cpukernels.ops.reduce.blocks import Block, Progress, State, Vectors, visit
from cpukernels.ops.reduce.summary import Context, Summary, add_block, take_step
from cpukernels.ops.reduce.traffic import prefetch_vector
from cpukernels.simd import ALL, Span, inline, traced


@inline
def _body(summary: Summary, sums: Vectors, x: Span, end: int, context: Context, ahead: Any) -> Any:
    for i in range(0, end, summary.wide):
        prefetch_vector(x + i, summary.wide, ahead)
        sums = take_step(summary, sums, x + i, ALL, Context(context.pivot, context.scale, i))
    return sums


@inline
def _tail(summary: Summary, sums: Vectors, x: Span, i: int, end: int, context: Context) -> Any:
    while i < end:
        sums = take_step(summary, sums, x + i, end - i, Context(context.pivot, context.scale, i))
        i += summary.lanes
    return sums


def fold_row(summary: Summary, x: Span, count: Any, context: Context, ahead: Any) -> Vectors:
    """One pass over contiguous elements, down to a single lane. For traced functions."""
    scalars = Context(*(each if each is None else each[0] for each in context))
    whole = count & -summary.wide
    sums = _body(summary, summary.start(summary.running), x, whole, scalars, ahead)
    sums = _tail(summary, summary.narrowed(sums, summary.lanes), x, whole, count, scalars)
    return summary.collapse(sums, x, count)


@traced
def _add_row(
    summary: Summary, x: Span, columns: int, state: State, row: int, progress: Progress
) -> None:
    def fold(each: Summary, context: Context) -> Vectors:
        # A second pass finds its block in L1, and so has the memory bus free for the next.
        return fold_row(each, x, columns, context, progress.ahead if each is summary else None)

    add_block(summary, fold, columns, state, row, 1, ALL, progress)


@visit.routine()
def summarise_along(
    summary: Summary, rows: int, columns: int, block: Block, state: State, progress: Progress
) -> None:
    """Each row of the block is contiguous."""
    for row in range(rows):
        _add_row(summary, at(block.x, row, 0, summary.source), columns, state, row, progress)
