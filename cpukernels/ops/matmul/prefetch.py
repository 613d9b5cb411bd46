"""What the micro-kernel prefetches. Nothing here changes a result, so a first reading can skip it.

Every `INTERVAL` steps of k, the micro-kernel calls `prefetch_for_later`, which asks L2 for a little
of each of three things: this tile of C, the next sliver of A, and the next block of B. On Zen 5,
the first gains up to 11% and the second up to 30%, where A and C lie beyond L2.
"""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import load_record, store_record
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import prefetch_range
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    inline,
    prefetch,
    select,
    size_of,
    stack,
    traced,
    view,
    when,
)

# The inner loop has no prefetch: L2 keeps up with it, and where two threads share a core, each
# instruction beside the FMAs costs a few percent.
INTERVAL = 32
ENDLESS = 1 << 62  # the width of a block that is one contiguous run


class Lookahead(NamedTuple):
    """A place in the block of B that is brought into L2 while another is multiplied."""

    row: Span
    done: int  # bytes of this row
    width: int  # bytes in a row
    row_stride: int
    step: int  # bytes for each step of k; with 0, nothing is prefetched


class Prefetcher(NamedTuple):
    """What one call of a micro-kernel is to prefetch."""

    next_b: Span  # holds a `Lookahead`, which each tile takes a little further
    is_first: int  # whether this is the first tile of its sliver of A, and so fetches the next


@traced
def lookahead_slot() -> Span:
    """Make room on the stack for a `Lookahead`."""
    return view(stack("int64", len(Lookahead._fields)), "uint8")


@traced
def aim_lookahead(
    next_b: Span, ahead: Lookahead, b: Matrix, shape: Any, start: Any, block: Any
) -> None:
    """Aim the prefetches at the block of B that follows; after the last, at `ahead.row`."""
    (k, n), (pc, jc), (kc, nc) = shape, start, block
    below = select(pc + kc < k, at(b, pc + kc, 0), ahead.row)
    store_record(next_b, 0, ahead._replace(row=select(jc + nc < n, at(b, pc, jc + nc), below)))


@traced
def prefetch_for_later(
    tile: Any, prefetcher: Prefetcher, a: Matrix, a_rows: Any, c: Matrix, p: int
) -> None:
    """Do the prefetches that are due at step p of a `Tile`."""
    size = size_of(tile.element)
    row = p >> (INTERVAL // 2).bit_length() - 1
    with when(row < tile.mr):  # two rows at a time: all at once would stall the loads of B
        for i in range(min(tile.mr, 2)):
            prefetch_range(at(c, row + i, 0), tile.nr * size, level=2)
    with when(prefetcher.is_first != 0):
        for start in a_rows:
            prefetch_range(start, INTERVAL * size, tile.mr * a.row_stride + p * a.column_stride, 2)
    _prefetch_b(prefetcher.next_b)


@inline
def _prefetch_b(next_b: Span) -> None:
    row, done, width, row_stride, step = load_record(next_b, 0, Lookahead)
    end = done + step * INTERVAL
    if step:
        while done < end:
            prefetch(row + done, 2)
            done += CACHE_LINE
            if done >= width:
                row, done, end = row + row_stride, 0, end - done
        store_record(next_b, 0, Lookahead(row, done, width, row_stride, step))
