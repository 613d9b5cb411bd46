"""The cost model: cycles of one nominal core, with two FMA units and two load ports."""

import math

from cpukernels.ops.conv.problem import Index
from cpukernels.ops.conv.strategy import Strategy
from cpukernels.ops.conv.weights import packing_cycles
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.runtime.machine import machine
from cpukernels.simd import CACHE_LINE, TARGET, cdiv, native_lanes, round_up

_FMA_LATENCY = 4
_CALL = 60  # of a routine
_STREAM_BYTES = 6  # a cycle, from beyond L2
_STRADDLING = TARGET.vector_bytes / CACHE_LINE  # the share of unaligned vectors in two lines


def _step(across: str, rows: int, vectors: int) -> float:
    """One step of k. A vector of pixels is seldom aligned: across two lines, it is five loads."""
    loads = {"filters": rows + vectors, "pixels": rows + (1 + 4 * _STRADDLING) * vectors}
    count = loads.get(across, (rows + 1) * vectors * 2)
    if vectors == 1:  # each FMA has a load of its own
        return max(rows + 1, _FMA_LATENCY)
    return max(rows * vectors / 2, (count + 1) / 2, _FMA_LATENCY)


def tile_cycles(tile: Tile, across: str, m: int, n: int, k: int) -> float:
    """For covering m rows by n columns, with the smaller tiles at the edges."""
    wide, strips = n // tile.nr, cdiv(n % tile.nr, tile.lanes)
    low = cdiv(m % tile.mr, tile.m_edge.mr)
    shapes = (
        (m // tile.mr * wide, tile.mr, tile.vectors),
        (low * wide, tile.m_edge.mr, tile.vectors),
        (cdiv(m, tile.mr) * strips, tile.mr, 1),
    )
    masks = 40 * shapes[2][0]  # a strip's clamped rows and masked stores
    return masks + sum(n * (k * _step(across, r, v) + 20 + 1.5 * r * v) for n, r, v in shapes)


def copy_cycles(
    pixels: int, width: int, channels: int, source: Index, target: Index, size: int
) -> float:
    """For copying a box whose rows hold `width` pixels."""
    lanes = native_lanes(f"float{8 * size}")
    inner = [abs(each.c) < abs(each.w) and channels > 1 for each in (source, target)]
    steps = [
        abs(each.c if last else each.w) for each, last in zip((source, target), inner, strict=True)
    ]
    if max(steps) > size:
        return pixels * channels * 1.5
    if inner[0] != inner[1]:
        return pixels / width * round_up(width, lanes) * round_up(channels, lanes) * 18 / lanes
    run = channels if inner[0] else width
    return pixels * channels / run * (3 + 3 * cdiv(run, lanes))


def streaming_cycles(nbytes: float) -> float:
    """For reading from beyond L2."""
    return nbytes / _STREAM_BYTES


def overlapped(computing: float, reading: float) -> float:
    """Prefetching hides most of the shorter one."""
    return max(computing, reading) + min(computing, reading) / 4


def _block_cycles(s: Strategy) -> float:
    """For one box, in one block of groups and channels."""
    p, across, patch = s.p, s.stencil.across, s.patch
    length, k = round_up(s.length, s.quantum), s.kc * p.taps
    shapes = {"filters": (length, s.nc), "pixels": (s.nc, length)}
    line = tile_cycles(s.stencil.tile, across, *shapes.get(across, (length, s.block_groups)), k)
    line *= 1 if across == "groups" else s.block_groups
    if across == "filters" and not s.channels_last and s.kc >= 16:
        # Each row of taps then reads other cache lines, too many to stay in L1.
        line *= 1 + 0.4 * min(p.slides[3].stride / p.slides[3].taps, 1)
    cells = [each.cells(n) for each, n in zip(patch.reaches, s.box, strict=True)]
    source = p.x.strides._replace(w=p.x.strides.w * patch.reaches[3].step)
    channels = s.block_groups * s.kc
    run = copy_cycles(math.prod(cells), cells[3], channels, source, patch.strides, p.size)
    runs = math.prod(each.runs for each in patch.reaches)
    return (line + _CALL) * (s.box[2] if s.by_rows else 1) + runs * (run + 3 * _CALL)


def _pixels_correction(s: Strategy) -> float:
    """Fitted to the timings of `tools/check_choices.py`, for vectors of pixels."""
    if s.p.channels_last:  # the transposing copies overlap with the arithmetic
        return 1 - 0.2 * _STRADDLING
    # A short sum does not hide the unaligned stores that end it.
    return 1 + 12 / max(s.p.k, 36) if s.p.k < 128 else 1


def cycles(s: Strategy, threads: int) -> float:
    """Until the last thread finishes."""
    p, pixels, filters = s.p, math.prod(s.box), s.block_groups * s.nc
    box = _block_cycles(s) * p.channels / s.kc
    if s.staged:
        width = s.box[3] if s.across_pixels or s.by_rows else pixels
        box += copy_cycles(pixels, width, filters, s.stage[0].strides, p.out.strides, p.size)
    # The last boxes along each axis are smaller, which helps only a thread that is alone.
    share = p.pixels * p.filters * p.groups / (pixels * filters)
    busiest = cdiv(s.tasks, threads) * cdiv(s.task_groups, s.block_groups)
    boxes = share if threads == 1 else busiest
    spills = p.weights * p.size > machine().l2 // 2
    reading = streaming_cycles(spills * boxes * filters * p.k * p.size)
    packing = packing_cycles(p, s.workspace.shared)
    images = (p.bytes - p.weights * p.weight.size) * (p.bytes > machine().l2)
    gathering = streaming_cycles(images / threads) / 2  # the copies overlap with no arithmetic
    if s.across_pixels and images and not p.channels_last:  # too many planes for the prefetchers
        reading += streaming_cycles(p.pixels * p.filters * p.groups * p.size / threads)
    if s.across_pixels:
        box *= _pixels_correction(s)
    return overlapped(boxes * box, reading) + gathering + packing + s.tasks * _CALL / threads
