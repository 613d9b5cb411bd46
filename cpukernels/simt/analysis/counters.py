"""The counters, by the rules that an H100 follows. A request is one instruction of one warp."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from cpukernels.simd import Span, inline, stack
from cpukernels.simt.engine.lanes import Group, count_runs
from cpukernels.simt.engine.memory import Access
from cpukernels.simt.engine.native import native
from cpukernels.simt.engine.observer import Observer
from cpukernels.simt.engine.result import Result
from cpukernels.simt.ir.program import BOOKKEEPING, Block, Instruction

NAMES = (
    *(f"global_{way}_{what}" for way in ("load", "store") for what in ("requests", "sectors")),
    *(f"shared_{way}_{what}" for way in ("load", "store") for what in ("requests", "wavefronts")),
    *("shared_load_conflicts", "shared_store_conflicts", "global_load_bytes", "global_store_bytes"),
    *("branches", "divergent_branches", "instructions", "active_lanes", "atomics", "barriers"),
    *("flops", "float64_flops"),
)


@native
def count_sectors(address: Span, lanes: Span, count: int, warp_of: Span, offset: int) -> int:
    """The distinct 32-byte sectors of each warp, summed."""
    seen = stack("int64", 64)
    total = distinct = highest = 0
    warp = -1
    for i in range(count):
        sector = (address[i] + offset) >> 5
        if warp_of[lanes[i]] != warp:
            warp, distinct, highest = warp_of[lanes[i]], 0, -1
        k = -1 if sector > highest else distinct - 1
        while k >= 0 and seen[k] != sector:
            k -= 1
        if k < 0:
            seen[distinct] = sector
            distinct += 1
            total += 1
            highest = max(highest, sector)
    return total


@inline
def _pairs_agree(address: Span, lanes: Span, start: int, end: int, laneid: Span, bit: int) -> bool:
    """Whether each active lane has the address of the lane whose number differs in this bit."""
    for i in range(start, end):
        for j in range(i + 1, min(i + 4, end)):
            if laneid[lanes[j]] == laneid[lanes[i]] ^ bit and address[i] != address[j]:
                return False
    return True


@native
def count_wavefronts(
    address: Span,
    lanes: Span,
    count: int,
    warp_of: Span,
    laneid: Span,
    shift: int,
    is_load: int,
    totals: Span,
) -> None:
    """Leave the wavefronts and the conflicts in `totals`. A word has `1 << shift` bytes, from 4.

    A wide access is treated as one word of a memory with fewer and wider banks.
    """
    words, depth = stack("int64", 32 * 64), stack("int64", 32)  # each bank's distinct words
    banks = 128 >> shift
    wavefronts = groups = start = 0
    while start < count:
        end = start + 1
        while end < count and warp_of[lanes[end]] == warp_of[lanes[start]]:
            end += 1
        together = 7 - shift  # log2 of the lanes that are served at once
        if is_load and shift > 2:
            together += _pairs_agree(address, lanes, start, end, laneid, 1) or _pairs_agree(
                address, lanes, start, end, laneid, 2
            )
        group, deepest = -1, 0
        for i in range(start, end):
            if laneid[lanes[i]] >> together != group:
                group = laneid[lanes[i]] >> together
                groups, wavefronts, deepest = groups + 1, wavefronts + deepest, 0
                for bank in range(32):
                    depth[bank] = 0
            word = address[i] >> shift
            bank = word & (banks - 1)
            k = depth[bank] - 1
            while k >= 0 and words[k * 32 + bank] != word:
                k -= 1
            if k < 0:
                words[depth[bank] * 32 + bank] = word
                depth[bank] += 1
                deepest = max(deepest, depth[bank])
        wavefronts, start = wavefronts + deepest, end
    totals[0], totals[1] = wavefronts, wavefronts - groups


def cost(access: Access) -> dict[str, int]:
    """What an access adds to the counters."""
    kind, space, count = access.reference.kind, access.buffer.space, len(access.lanes)
    if kind == "atomic":
        return {"atomics": count}
    if space not in ("global", "shared"):
        return {}
    group, width, prefix = access.group, access.width, f"{space}_{kind}_"
    places, pieces = group.batch.places, access.size // width
    warps = group.warps if count == group.size else count_runs(places.warp[access.lanes])
    common = (access.address, access.lanes, count, places.warp)
    if space == "global":
        sectors = sum(count_sectors(*common, k * width) for k in range(pieces))
        rest = {"sectors": sectors, "bytes": count * access.size}
    else:
        totals, shift = np.zeros(2, np.int64), max(width.bit_length() - 1, 2)
        count_wavefronts(*common, places.laneid, shift, kind == "load", totals)
        rest = {"wavefronts": int(totals[0]), "conflicts": int(totals[1])}
    return {prefix + name: n for name, n in (("requests", warps * pieces), *rest.items())}


class Counters(Observer):
    def __init__(self, launch: Any) -> None:
        super().__init__(launch)
        self.lines: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self.warps, self.lanes = ([0] * len(launch.program.blocks) for _ in range(2))
        self.interpreted = np.zeros((len(self.warps), 3), np.int64)

    def visits(self, counts: Any) -> None:
        self.interpreted += counts

    def visit(self, group: Group, block: Block) -> None:
        self.warps[block.position] += group.warps
        self.lanes[block.position] += group.size

    def diverge(self, group: Group, block: Block, sides: tuple[Group, Group]) -> None:
        assert block.site is not None
        on_both = sides[0].warps + sides[1].warps - group.warps
        self.lines[block.site.anchor]["divergent_branches"] += on_both

    def access(self, access: Access) -> None:
        line = self.lines[access.reference.site.anchor]
        for name, amount in cost(access).items():
            line[name] += amount

    def barrier(self, group: Group, step: Instruction, args: Any) -> None:
        if step.scope != "warp":
            self.lines[step.site.anchor]["barriers"] += count_runs(group.block)

    def finish(self, result: Result) -> None:
        totals = self.interpreted + np.transpose([self.warps, self.lanes, [0] * len(self.warps)])
        result.observed["warps"] = totals[:, 0].tolist()  # that ran each block
        for block, (warps, lanes, split) in zip(
            result.program.blocks, totals.tolist(), strict=True
        ):
            if block.condition is not None and block.site is not None:
                self.lines[block.site.anchor].update(branches=warps, divergent_branches=split)
            for step in block.steps():
                if step.name not in BOOKKEEPING:
                    line = self.lines[step.site.anchor]
                    line.update(instructions=warps, active_lanes=lanes, flops=step.flops * lanes)
                    if step.flops and step.targets[0].dtype in (np.float64, np.complex128):
                        line["float64_flops"] += step.flops * lanes
        for number, line in sorted(self.lines.items()):
            if line.total():
                result.lines[number] = {name: line[name] for name in NAMES}
        result.counters = {name: sum(x[name] for x in result.lines.values()) for name in NAMES}
