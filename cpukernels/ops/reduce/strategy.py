"""Cutting a problem into tiles and segments, by its shape and strides alone."""

import math
from dataclasses import dataclass
from typing import Any

from cpukernels.dispatch.settings import Settings
from cpukernels.ops.reduce.blocks import CELL_BYTES, MOST_LANES, PLANES
from cpukernels.ops.reduce.passes import (
    Pass,
    innermost_choices,
    lone_axis,
    summary_pass,
    writing_pass,
)
from cpukernels.ops.reduce.rows import Axis, Method, Rows, simplified
from cpukernels.ops.reduce.summary import Summary
from cpukernels.ops.reduce.walk import STATE_PLANES
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.machine import machine
from cpukernels.simd import CACHE_LINE, TARGET, cdiv, round_up

_REPRODUCIBLE_BYTES = 64  # the vector that `mode="reproducible"` imitates on every machine
_L2_BYTES = 256 << 10  # of a tile that is read twice, if it cannot be small enough for L1
_WIDEST = 4096  # rows of `across`: long lines suit the prefetcher, and their state fits L2
_WIDEST_STAGED, _WIDEST_ALONG = 512, 256  # enough to hide the calls for each tile
_SEGMENT = {"along": 1 << 15, "across": 512, "naive": 1 << 12}  # columns, at least
_MOST_SEGMENTS = 64
_SPLIT_BYTES = 4 << 20  # of state for all segments; with more, there are tiles for every thread
_BYTES_PER_CYCLE = 16  # from L2, with loads that straddle cache lines


def naive_cost(p: Rows) -> float:
    """`naive` is there to be compared with, so it must not win even a tiny call."""
    return 20 * p.flops + 200 * p.rows + 2000


@dataclass
class Strategy:
    """One way to run a problem."""

    p: Rows
    method: Method
    kept: tuple[Axis, ...]  # tiles lie along the last
    summary: Summary | None
    reading: Pass | None
    writing: Pass | None

    @property
    def passes(self) -> list[Pass]:
        return [each for each in (self.reading, self.writing) if each]

    @property
    def staged(self) -> bool:
        return any(any(each.staging) for each in self.passes)

    @property
    def cost(self) -> float:
        if self.method == "naive":
            return naive_cost(self.p)
        return self.p.rows * sum(x.cycles for x in self.passes) + self.p.bytes / _BYTES_PER_CYCLE

    @cached_property
    def width(self) -> int:
        """The most rows in a tile."""
        p, size = self.p, self.p.elements.sizes[0]
        row_bytes = max(p.length, 1) * size
        if self.method == "along":
            run_bytes = max(self.passes[0].run.extent, self.passes[0].block) * size
            width = min(machine().l1 * 2 // 3 // run_bytes, _WIDEST_ALONG)
            width = min(width, _L2_BYTES // row_bytes) if p.writer else width
            width = max(width, 16 if self.staged else 1)  # the side of a transposed square
        elif self.method == "across":
            fitting = _L2_BYTES // row_bytes // 256 * 256 if len(self.passes) > 1 else _WIDEST
            width = _WIDEST_STAGED if self.staged else min(max(fitting, 256), _WIDEST)
        else:
            width = 1
        return max(min(round_up(width, p.group), self.kept[-1].extent), 1)

    @property
    def least_width(self) -> int:
        """Threads may cut a tile at multiples of this: never within a strip, group or shuffle."""
        if self.method == "across":
            return math.lcm(64, self.p.group)
        return self.width if self.staged else 1

    @cached_property
    def segment(self) -> int:
        """Columns in a segment: whole blocks."""
        if self.p.writer and self.p.writer.whole_rows:
            return max(self.p.length, 1)
        least = max(_SEGMENT[self.method], cdiv(self.p.length, _MOST_SEGMENTS))
        return round_up(least, self.reading.block) if self.reading else least

    @property
    def segments(self) -> int:
        return cdiv(self.p.length, self.segment) or 1

    def tiles(self, width: int) -> int:
        if 0 in self.p.results[0].shape:
            return 0
        return self.p.rows // self.kept[-1].extent * cdiv(self.kept[-1].extent, width)

    @property
    def pitch(self) -> int:
        return round_up(self.width, MOST_LANES) * CELL_BYTES

    @property
    def shared_bytes(self) -> int:
        """For the state of every segment."""
        return self.tiles(self.width) * self.segments * PLANES * self.pitch

    @cached_property
    def may_split(self) -> bool:
        """Whether threads may share a tile, segment by segment."""
        if not self.reading or self.method == "naive":
            return False
        return self.segments > 1 and self.shared_bytes <= _SPLIT_BYTES

    def staged_strides(self, plan: Pass, size: int) -> tuple[int, int, int]:
        """A staged block's strides and bytes. An extra cache line keeps its lines from aliasing."""
        along = self.method == "along"
        lines, length = (self.width, plan.block) if along else (plan.block, self.width)
        line = round_up(length * size, CACHE_LINE) + CACHE_LINE
        return (line, size, lines * line) if along else (size, line, lines * line)

    @cached_property
    def private_bytes(self) -> int:
        """For a task's states, and the staged blocks of one pass."""

        def staged(plan: Pass) -> int:
            return sum(self.staged_strides(plan, each.size)[2] for each in plan.staging if each)

        return STATE_PLANES * self.pitch + max(map(staged, self.passes))

    @property
    def layout(self) -> dict[str, Any]:
        return {"rows": self.width, "block": self.passes[0].block, "staged": self.staged}


def best_strategy(p: Rows, method: Method, settings: Settings) -> Strategy:
    """The cheapest choice of axes for a method."""
    fixed, summary = settings.reproducible, None
    if p.reader:
        vector_bytes = _REPRODUCIBLE_BYTES if fixed else TARGET.vector_bytes
        vector_bytes = 0 if method == "naive" else vector_bytes
        summary = p.reader.summary(p.elements.x, p.reader.element, vector_bytes)

    def strategy(kept: tuple[Axis, ...]) -> Strategy:
        reading = summary_pass(p, summary, method, kept[-1], fixed) if summary else None
        writing = writing_pass(p, method, kept[-1], fixed) if p.writer else None
        return Strategy(p, method, kept, summary, reading, writing)

    free = p.group == 1
    kept = simplified(p.kept, reorder=free) if p.rows > 1 else (lone_axis(p, p.rows),)
    return min(map(strategy, innermost_choices(kept, free=free)), key=lambda each: each.cost)
