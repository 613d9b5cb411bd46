"""A few rows times one panel of a packed weight, which comes from memory.

One core reads memory faster along several pages at once than along one, and a panel is a single
stream. So the steps of k are taken in turn from a few stretches of it.
"""

from typing import Any

from cpukernels.loops.matrix import at
from cpukernels.ops.matmul.block import Block, Lookahead, block_at, multiply_block
from cpukernels.ops.matmul.tile import (
    Sums,
    Tile,
    add_outer_product,
    finish_tile,
    load_row,
    row_starts,
    zeros,
)
from cpukernels.simd import CACHE_LINE, minimum, prefetch, select, size_of, traced
from cpukernels.simd.pages import PAGE

_STREAMS = 4


@traced
def _stretch(tile: Tile) -> int:
    """Steps of k in a stream."""
    return max(PAGE // (tile.nr * tile.b_size), 1)


@traced
def _steps(tile: Tile, sums: Sums, starts: Any, block: Block, first: int, streams: int) -> Sums:
    for p in (first + stream * _stretch(tile) for stream in range(streams)):
        for j in range(0, tile.nr * tile.b_size, CACHE_LINE):
            prefetch(at(block.b, p + _STREAMS * _stretch(tile), 0) + j)
        row = load_row(tile, at(block.b, p, 0, tile.b_element), tile.nr)
        sums = add_outer_product(sums, starts, p * size_of(tile.element), row)
    return sums


@traced
def _strip(sums: Sums, j: int) -> Sums:
    """Each row's vector that starts at column j."""
    strip = [line[0] for line in sums]
    for v in range(1, len(sums[0])):
        here = j == v * strip[0].lanes
        strip = [select(here, line[v], other) for line, other in zip(sums, strip, strict=True)]
    return tuple((each,) for each in strip)


@multiply_block.routine()
def multiply_streams(tile: Tile, m: int, n: int, k: int, block: Block, _: Lookahead) -> None:
    """A's rows are contiguous, `tile` is clamped, and `n` is at most its width."""
    round_steps = _STREAMS * _stretch(tile)
    whole = k - k % round_steps
    for ir in range(0, m, tile.mr):
        part, rows = block_at(block, ir, 0), minimum(m - ir, tile.mr)
        sums, starts = zeros(tile), row_starts(tile, part.a, rows)
        for first in range(0, whole, round_steps):
            for p in range(first, first + _stretch(tile)):
                sums = _steps(tile, sums, starts, part, p, _STREAMS)
        for p in range(whole, k):
            sums = _steps(tile, sums, starts, part, p, 1)
        for j in range(0, n, tile.lanes):  # the last panel has more columns than C
            _a, _b, c, finish = block_at(part, 0, j)
            finish_tile(tile.strip, _strip(sums, j), rows, minimum(n - j, tile.lanes), c, finish)
