"""`direct`: vectors of neighbouring pixels, times one weight at a time.

The tile's rows are filters and its lanes are pixels. It needs no packed weights, and fills its
vectors however few channels and filters there are. A vector runs on from one row of the patch
into the next; the lanes that fall on the halo between them are wasted.
"""

from typing import Any

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import corner
from cpukernels.ops.conv.blocking import cheapest, strategies, tile_for
from cpukernels.ops.conv.problem import Convolution
from cpukernels.ops.conv.tiles import Job, Stencil, tap
from cpukernels.ops.matmul.microkernel import Accumulators, Tile, load_row, rank1_update, row_starts
from cpukernels.runtime.machine import machine
from cpukernels.simd import Span, advance, size_of, traced


@traced
def _starts(tile: Tile, job: Job, i: int, _: int, rows: int) -> tuple[Span, ...]:
    return row_starts(tile, corner(job.weights, i, 0), rows)


@traced
def _step(
    tile: Tile, sums: Accumulators, starts: Any, job: Job, p: int, b: Span, columns: int
) -> Accumulators:
    pixels = load_row(tile, advance(b, tap(job, p)), columns)
    return rank1_update(sums, starts, p * size_of(tile.element), pixels)


def across_pixels(p: Convolution, settings: Settings) -> Stencil:
    """The layout's tile, or a lower one that few filters fill."""
    tile = tile_for(p, settings, 1 << 30)
    if p.filters == 1:
        tile = tile._replace(mr=1, vectors=4)
    elif p.filters in (4, 8, 16) and tile.mr > 4:  # the usual sizes of a small group
        tile = tile._replace(mr=4)
    return Stencil(tile, "pixels", _starts, _step)


def direct(p: Convolution, settings: Settings) -> Schedule:
    """A block of k is as long as lets the inputs of a column of tiles stay in half of L1."""
    stencil = across_pixels(p, settings)
    row_bytes = (stencil.tile.nr + stencil.tile.lanes) * p.size
    k_block = machine().l1 // 2 // row_bytes * p.slides[3].taps
    return cheapest(strategies(p, settings, stencil, min(k_block, 1024)), settings)
