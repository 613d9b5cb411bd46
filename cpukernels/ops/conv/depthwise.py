"""`depthwise`: each channel has filters of its own, so no load serves more than one product.

With the channels last, the lanes are channels: a step multiplies a vector of each pixel by a
vector of weights. With the channels first, the lanes are pixels, as in `direct`, and the patch
holds only as many planes as stay in L1. These two serve any kernel and type. The usual kernels
go to `sliding.py` and `planes.py`, which are unrolled for their size and copy nothing.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.conv.blocking import cheapest, strategies, tile_for
from cpukernels.ops.conv.direct import across_pixels
from cpukernels.ops.conv.planes import has_plain_planes, planes
from cpukernels.ops.conv.problem import Convolution
from cpukernels.ops.conv.sliding import can_slide, sliding
from cpukernels.ops.conv.strategy import Strategy
from cpukernels.ops.conv.tiles import Job, Stencil, pixel_starts, tap, weights_row
from cpukernels.ops.matmul.microkernel import Accumulators, Tile, load_row
from cpukernels.runtime.machine import machine
from cpukernels.simd import Span, advance, fma, size_of, traced


def one_channel_a_group(p: Convolution) -> str | None:
    """The legality of `depthwise`."""
    return None if p.channels == 1 else f"a group has {p.channels} input channels, not 1"


@traced
def _starts(tile: Tile, job: Job, i: int, j: int, rows: int) -> tuple[Span, ...]:
    return pixel_starts(tile, job, i, j * size_of(tile.element), rows)


@traced
def _step(
    tile: Tile, sums: Accumulators, starts: Any, job: Job, p: int, b: Span, columns: int
) -> Accumulators:
    weights, offset = weights_row(tile, job, p, b, columns), tap(job, p)
    return tuple(
        tuple(map(fma, load_row(tile, advance(start, offset), columns), weights, line))
        for start, line in zip(starts, sums, strict=True)
    )


def _strategies(p: Convolution, settings: Settings) -> Iterator[Strategy]:
    l1 = machine().l1
    count = max(l1 // 3 // (p.pixels // p.space[0] * p.size), 1)
    yield from strategies(p, settings, across_pixels(p, settings), count * p.taps, budget=l1)
    if p.filters == 1 and p.groups > 1:
        stencil = Stencil(tile_for(p, settings, p.groups), "groups", _starts, _step)
        yield from strategies(p, settings, stencil, 256 * p.taps)


def depthwise(p: Convolution, settings: Settings) -> Schedule:
    """A kernel that needs no patch if one suits, and else the cheaper use of the patch."""
    limit = settings.workspace_limit
    if way := sliding if can_slide(p) else planes if has_plain_planes(p) else None:
        schedule = way(p, settings)
        if limit is None or schedule.workspace.total(1) <= limit:
            return schedule
    schedule = cheapest(_strategies(p, settings), settings)
    # `direct` may run the same tile for all but the same cost. A tie goes to the smaller patch.
    return replace(schedule, cost=0.99 * schedule.cost)
