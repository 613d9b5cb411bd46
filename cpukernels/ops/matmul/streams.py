"""The micro-kernel for a few rows times one panel of a packed weight, which comes from memory.

One core reads memory faster along several pages at once than along one, and a panel is a single
stream. So the steps of k are taken in turn from a few stretches of it. Zen 5 gains 3 to 9%.
"""

from typing import Any

from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    MicroKernel,
    Operands,
    Tile,
    add_steps,
    apply_epilogue,
    operands_at,
    row_starts,
    zeros,
)
from cpukernels.ops.matmul.plan import Strategy, Variant, tile_cycles
from cpukernels.ops.matmul.prefetch import Prefetcher
from cpukernels.simd import minimum, select, traced
from cpukernels.simd.pages import PAGE

_STREAMS = 4


@MicroKernel.routine()
def multiply_streams(
    tile: Tile, rows: int, columns: int, k: int, operands: Operands, _: Prefetcher
) -> None:
    """Compute one tile, as `in_streams` plans it."""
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


@traced
def _stretch(tile: Tile) -> int:
    """Steps of k in a stream."""
    return max(PAGE // (tile.nr * tile.b_size), 1)


@traced
def _steps(
    tile: Tile, sums: Accumulators, a_rows: Any, operands: Operands, p: int, streams: int
) -> Accumulators:
    """Take one step in each stream, and prefetch for the next round."""
    ahead = tile._replace(distance=_STREAMS * _stretch(tile) * tile.nr * tile.b_size)
    for stream in range(streams):
        sums = add_steps(ahead, sums, a_rows, operands, p + stream * _stretch(tile), 1, tile.nr)
    return sums


@traced
def _strip(sums: Accumulators, j: int) -> Accumulators:
    """Load each row's vector that starts at column j."""
    strip = [line[0] for line in sums]
    for v in range(1, len(sums[0])):
        here = j == v * strip[0].lanes
        strip = [select(here, line[v], other) for line, other in zip(sums, strip, strict=True)]
    return tuple((each,) for each in strip)


STREAMS = Variant("streams", multiply_streams, tile_cycles)


def in_streams(s: Strategy, mr: int) -> Strategy:
    """Change a strategy for a packed weight, and contiguous rows of A, to use this micro-kernel."""
    tile = s.tile._replace(mr=mr, clamped=True, dense=True, in_panels=True)
    return s._replace(variant=STREAMS, tile=tile, reads_ahead=False)
