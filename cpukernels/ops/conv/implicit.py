"""`implicit`: a matrix product whose left operand, the im2col matrix, is never built.

The tile's rows are pixels and its lanes are filters. A step loads a row of packed weights and
broadcasts one input for each pixel, so the patch may have either channel order.
"""

from typing import Any

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.conv.blocking import cheapest, strategies, tile_for
from cpukernels.ops.conv.problem import Convolution
from cpukernels.ops.conv.tiles import Job, Stencil, pixel_starts, tap, weights_row
from cpukernels.ops.matmul.microkernel import Accumulators, Tile, rank1_update
from cpukernels.runtime.machine import machine
from cpukernels.simd import Span, traced


@traced
def _starts(tile: Tile, job: Job, i: int, _: int, rows: int) -> tuple[Span, ...]:
    return pixel_starts(tile, job, i, 0, rows)


@traced
def _step(
    tile: Tile, sums: Accumulators, starts: Any, job: Job, p: int, b: Span, columns: int
) -> Accumulators:
    return rank1_update(sums, starts, tap(job, p), weights_row(tile, job, p, b, columns))


def across_filters(tile: Tile) -> Stencil:
    """This use of the tile."""
    return Stencil(tile, "filters", _starts, _step)


def implicit(p: Convolution, settings: Settings) -> Schedule:
    """A block of k is as long as lets a panel of weights, and the next one, share a third of L2."""
    tile = tile_for(p, settings, p.filters)
    k_block = min(machine().l2 // 6 // (tile.nr * p.size), 1152)
    return cheapest(strategies(p, settings, across_filters(tile), k_block), settings)
