"""The tile size and the blocks of `winograd`, with their workspace and cost."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cpukernels.dispatch.settings import Settings
from cpukernels.loops.staging import odd_lines
from cpukernels.loops.tasks import even_block
from cpukernels.ops.conv import weights
from cpukernels.ops.conv.blocking import tile_for
from cpukernels.ops.conv.cost import copy_cycles, streaming_cycles, tile_cycles
from cpukernels.ops.conv.problem import Convolution, Index, Tensor
from cpukernels.ops.conv.winograd.nest import Buffer
from cpukernels.ops.conv.winograd.scheme import Scheme
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.machine import machine
from cpukernels.runtime.workspace import ALIGNMENT, Workspace
from cpukernels.simd import cdiv, round_up

# For each thread, unless a single row of the register tile needs more.
_LARGEST_WORKSPACE = 3 << 20
_RUN_BYTES = 256  # a few cache lines


@dataclass(frozen=True)
class Cut:
    """A tile size, and the blocks of a task."""

    p: Convolution
    scheme: Scheme
    tile: Tile
    mc: int  # tiles
    kc: int
    nc: int

    @property
    def k(self) -> int:
        return self.p.channels * self.p.slides[1].taps

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """The tiles down and across a plane."""
        return tuple(cdiv(s.outputs, s.dilation * self.scheme.m) for s in self.p.slides[2:])

    @cached_property
    def tiles(self) -> int:
        n, depth, height, width = self.p.slides
        return n.outputs * depth.outputs * height.dilation * width.dilation * math.prod(self.grid)

    @property
    def tasks(self) -> int:
        extents = self.p.groups, self.p.filters, self.tiles
        return math.prod(map(cdiv, extents, (self.sharing, self.nc, self.mc)))

    @cached_property
    def sharing(self) -> int:
        """The groups in a task: enough that it reads and writes a run of each pixel."""
        p = self.p
        fitting = _RUN_BYTES // (max(p.channels, p.filters) * p.size)
        return min(max(fitting, 1), p.groups) if self.nc == p.filters else 1

    @cached_property
    def block(self) -> int:
        """The filters that are multiplied before their outputs are written: such a run."""
        return round_up(min(_RUN_BYTES // self.p.size, self.sharing * self.nc), self.tile.nr)

    @cached_property
    def u_bytes(self) -> int:
        p = self.p
        return p.groups * round_up(p.filters, self.tile.nr) * self.scheme.n**2 * self.k * p.size

    @cached_property
    def summary(self) -> tuple[int, ...]:
        """The offsets of the parts of the guard's summary, which follows `u`, and of its end."""
        p, panels = self.p, cdiv(self.p.filters, self.tile.nr)
        counts = p.groups * p.filters, panels * p.groups * p.channels, 1
        return tuple(itertools.accumulate((n * p.size for n in counts), initial=self.u_bytes))

    def is_ready(self, tensor: Tensor) -> bool:
        return tensor.element == self.p.element and tensor.strides.c == tensor.size

    @cached_property
    def buffers(self) -> tuple[int, list[Buffer], int]:
        """The bytes of zeros; `v`, `sums` and the two stages; and the bytes of it all.

        The guard's norms lie between the sink and `v`.
        """
        p, m, n = self.p, self.scheme.m, self.scheme.n
        zeros = round_up(max(self.sharing * p.channels, self.block) * p.size, ALIGNMENT)
        buffers, offset = [], 2 * zeros + round_up(self.mc * p.size, ALIGNMENT)
        for row in (odd_lines(self.sharing * self.k * p.size), odd_lines(self.block * p.size)):
            buffers.append(Buffer(offset, row, odd_lines(self.mc * row)))
            offset += n * n * odd_lines(self.mc * row)
        columns = min(self.mc, self.grid[1]) * m + n - m
        for tensor, rows, channels in ((p.x, n, self.sharing * p.channels), (p.out, m, self.block)):
            pixel = odd_lines(channels * p.size)
            buffers.append(Buffer(offset, columns * pixel, pixel))
            offset += 0 if self.is_ready(tensor) else rows * columns * pixel
        return zeros, buffers, round_up(offset, ALIGNMENT)

    @cached_property
    def workspace(self) -> Workspace:
        panels = weights.panels_bytes(self.p, self.tile.nr)
        return Workspace(self.buffers[2], panels and panels + self.summary[-1])

    def _moving_cycles(self) -> float:
        """For a task's transforms, and the copies around them."""
        p, n, m, lanes = self.p, self.scheme.n, self.scheme.m, self.scheme.lanes
        channels, filters = self.sharing * p.channels, self.sharing * self.nc
        vectors = cdiv(channels, lanes) * p.slides[1].taps + cdiv(filters, lanes)
        cycles = self.mc * n * n * (vectors * 5 + 3.0)
        width, stage = min(self.mc, self.grid[1]) * m, Index(0, 0, 0, 1 << 20, p.size)
        for tensor, rows, count in ((p.x, n, self.sharing * self.k), (p.out, m, filters)):
            if not self.is_ready(tensor):
                pixels = self.mc * m * rows
                cycles += copy_cycles(pixels, width, count, tensor.strides, stage, p.size)
        return cycles

    def cycles(self, threads: int) -> float:
        """Until the last thread finishes."""
        p, products, l2 = self.p, self.sharing * self.scheme.n**2, machine().l2
        u, panels = products * self.k * self.nc * p.size, cdiv(self.nc, self.tile.nr)
        product = tile_cycles(self.tile, "filters", self.mc, self.nc, self.k) + 20 * panels
        multiplying = products * product + u / 32  # the first pass over a panel waits for L2
        # L2 starts to lose what it holds when it is some 60% full.
        held = self.buffers[2]
        lost = 1 if self.u_bytes > l2 else min(max((held + u) / l2 - 0.6, 0) * 2, 1)
        reading = streaming_cycles(u * lost + held * min(max(held / l2 - 0.6, 0), 1) * (panels + 1))
        waiting = 0.8 * reading * min(reading / multiplying, 1)
        task = self._moving_cycles() + multiplying + waiting + 500
        packing = weights.packing_cycles(p, 2 * self.workspace.shared)
        return cdiv(self.tasks, threads) * task + packing + 3000


def _cuts(p: Convolution, settings: Settings) -> Iterator[Cut]:
    """More tiles in a task read the weights less often, but fewer stay in L2."""
    layout, tile = settings.layout, tile_for(p, settings, p.filters)
    k = p.channels * p.slides[1].taps
    kc = min(layout.get("conv", "kc", even_block(k, 512)), k)
    nc = min(round_up(layout.get("conv", "nc", p.filters), tile.nr), p.filters)
    for n in (4, 6):
        cut = Cut(p, Scheme(p.element, n, p.slides[3].taps), tile, 1, kc, nc)
        wanted = [rows * tile.mr for rows in (1, 2, 3, 4, 6, 9, 16)]
        if pixels := layout.get("conv", "mc"):
            wanted = [cdiv(pixels, cut.scheme.m**2)]
        for mc in {
            min(even_block(cut.tiles, x, min(x, tile.m_edge.mr)), cut.tiles) for x in wanted
        }:
            yield replace(cut, mc=mc)


def for_threads(cut: Cut, threads: int) -> Cut:
    """Sharing out tiles repeats the reading of weights; sharing out filters, the transforms."""
    count, mr, nr = cdiv(cut.tiles, cut.mc), cut.tile.m_edge.mr, cut.tile.nr
    counts = {count, round_up(count, threads)}
    heights = {min(round_up(cdiv(cut.tiles, n), mr), cut.mc) for n in counts}
    widths = {min(round_up(cdiv(cut.nc, n), nr), cut.nc) for n in (1, 2, 4, threads)}
    if cut.sharing > 1:  # the guard sees these groups as one, so they must stay together
        widths = {cut.nc}
    cuts = (replace(cut, mc=mc, nc=nc) for mc in heights for nc in widths)
    return cut if threads == 1 else min(cuts, key=lambda each: each.cycles(threads))


def best_cut(p: Convolution, settings: Settings) -> Cut:
    """The cheapest that meets `workspace_limit`."""
    limit = math.inf if settings.workspace_limit is None else settings.workspace_limit

    def ranking(cut: Cut) -> tuple[Any, ...]:
        large = cut.buffers[2] > _LARGEST_WORKSPACE and cut.mc > cut.tile.mr
        return cut.workspace.total(1) > limit, large, cut.cycles(1), cut.mc

    return min(_cuts(p, settings), key=ranking)
