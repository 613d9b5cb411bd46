"""`across`: each lane holds one row, so lanes are never combined.

    in memory   [ a0 b0 c0 d0 ] [ e0 f0 . . ]
                [ a1 b1 c1 d1 ] [ e1 f1 . . ]        a strip of vectors is summed downwards,
                [ a2 b2 c2 d2 ] [ e2 f2 . . ]        in registers, and then merged into the state
                       v               v
    state       [ a  b  c  d  ] [ e  f  . . ]

With a single lane the strides may be anything, and that is the algorithm `naive`.
"""

from typing import Any

from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.ops.reduce.blocks import Block, Progress, State, Vectors, visit
from cpukernels.ops.reduce.summary import Context, Summary, add_block, take_step
from cpukernels.ops.reduce.traffic import elements_to_line, prefetch_vector
from cpukernels.simd import ALL, Span, inline, lanes, minimum, traced


@inline
def for_each_strip(strip: Any, kind: Any, rows: int, aligned: Span, arguments: Any) -> None:
    """Call `strip(kind, row, live, *arguments)` for wide strips, and masked ones at both ends.

    The wide ones start where `aligned` is. A cache line that two strips shared would be fetched
    twice, since lines that lie a power of two apart evict one another.
    """
    row, head = 0, minimum(elements_to_line(aligned), rows) if rows >= 8 * kind.wide else 0
    while row < rows:
        if row >= head and row + kind.wide <= rows:
            strip(kind, row, ALL, *arguments)
            row += kind.wide
        else:
            live = minimum((head if row < head else rows) - row, kind.lanes)
            strip(kind, row, live, *arguments)
            row += live


@inline
def _fold_strip(
    summary: Summary, sums: Vectors, x: Matrix, columns: int, live: Any, known: Context, ahead: Any
) -> Any:
    for column in range(columns):
        elements = at(x, 0, column, summary.source)
        prefetch_vector(elements, lanes(sums[0]), ahead)
        sums = take_step(summary, sums, elements, live, Context(known.pivot, known.scale, column))
    return sums


@traced
def _add_strip(
    summary: Summary, row: int, live: Any, x: Matrix, columns: int, state: State, progress: Progress
) -> None:
    width, strip = summary.wide if live is ALL else summary.lanes, corner(x, row, 0)

    def fold(each: Summary, context: Context) -> Vectors:
        ahead = progress.ahead if each is summary and width > 1 else None
        return _fold_strip(each, each.start(width), strip, columns, live, context, ahead)

    add_block(summary, fold, columns, state, row, width, live, progress)


@visit.routine()
def summarise_across(
    summary: Summary, rows: int, columns: int, block: Block, state: State, progress: Progress
) -> None:
    """Each column of the block is contiguous."""
    start = at(block.x, 0, 0, summary.source)
    for_each_strip(_add_strip, summary, rows, start, (block.x, columns, state, progress))
