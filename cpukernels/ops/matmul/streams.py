"""The micro-kernel for a few rows times one panel of a packed weight, which comes from memory.

One core reads memory faster along several pages at once than along one, and a panel is a single
stream. So the steps of k are taken in turn from a few stretches of it.
"""

from typing import Any

from cpukernels.loops.matrix import at
from cpukernels.loops.vectors import prefetch_range
from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    MicroKernel,
    Operands,
    Tile,
    apply_epilogue,
    load_row,
    operands_at,
    rank1_update,
    row_starts,
    zeros,
)
from cpukernels.ops.matmul.plan import Variant, tile_cycles
from cpukernels.ops.matmul.prefetch import Prefetcher
from cpukernels.simd import minimum, select, size_of, traced
from cpukernels.simd.pages import PAGE

_STREAMS = 4


@MicroKernel.routine()
def multiply_streams(
    tile: Tile, rows: int, columns: int, k: int, operands: Operands, _: Prefetcher
) -> None:
    """Compute one tile, which is clamped. A's rows are contiguous."""
    round_steps = _STREAMS * _stretch(tile)
    whole = k - k % round_steps
    sums, a_rows = zeros(tile), row_starts(tile, operands.a, rows)
    for first in range(0, whole, round_steps):
        for p in range(first, first + _stretch(tile)):
            sums = _steps(tile, sums, a_rows, operands, p, _STREAMS)
    for p in range(whole, k):
        sums = _steps(tile, sums, a_rows, operands, p, 1)
    for j in range(0, columns, tile.lanes):  # the last panel has more columns than C
        part, width = operands_at(operands, 0, j), minimum(columns - j, tile.lanes)
        apply_epilogue(tile.n_edge, _strip(sums, j), rows, width, part.c, part.epilogue)


STREAMS = Variant("streams", multiply_streams, tile_cycles)


@traced
def _stretch(tile: Tile) -> int:
    """Steps of k in a stream."""
    return max(PAGE // (tile.nr * tile.b_size), 1)


@traced
def _steps(
    tile: Tile, sums: Accumulators, starts: Any, block: Operands, first: int, streams: int
) -> Accumulators:
    for p in (first + stream * _stretch(tile) for stream in range(streams)):
        prefetch_range(at(block.b, p + _STREAMS * _stretch(tile), 0), tile.nr * tile.b_size)
        row = load_row(tile, at(block.b, p, 0, tile.b_element), tile.nr)
        sums = rank1_update(sums, starts, p * size_of(tile.element), row)
    return sums


@traced
def _strip(sums: Accumulators, j: int) -> Accumulators:
    """Load each row's vector that starts at column j."""
    strip = [line[0] for line in sums]
    for v in range(1, len(sums[0])):
        here = j == v * strip[0].lanes
        strip = [select(here, line[v], other) for line, other in zip(sums, strip, strict=True)]
    return tuple((each,) for each in strip)
