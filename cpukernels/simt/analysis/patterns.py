"""Samples of each load's and store's requests: which lane touches which address.

The counters say how much a line costs. These say why, for advice and for the page's pictures.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cpukernels.runtime.cached import cached_property
from cpukernels.simt.analysis.counters import count_wavefronts
from cpukernels.simt.engine.lanes import Group
from cpukernels.simt.engine.memory import Access, Reference
from cpukernels.simt.engine.observer import Observer
from cpukernels.simt.engine.result import Result
from cpukernels.simt.ir.program import Instruction

SECTOR, BANKS, WORD = 32, 32, 4  # bytes, a count, bytes
_FIRST_VISITS = 8  # all are sampled; later ones ever more rarely


@dataclass(frozen=True)
class Request:
    """One access of one warp."""

    lanes: Any  # the active ones' numbers in the warp
    address: Any  # bytes from the start of the array's memory
    width: int  # bytes for each lane
    is_load: bool

    @property
    def sectors(self) -> int:
        return len(set((self.address // SECTOR).tolist()))

    @property
    def fewest_sectors(self) -> int:
        return -(-len(set(self.address.tolist())) * self.width // SECTOR)

    @cached_property
    def wavefronts(self) -> tuple[int, int]:
        """The wavefronts that shared memory takes, and those of them that are conflicts."""
        count, totals = len(self.lanes), np.zeros(2, np.int64)
        shift, one_warp = max(self.width.bit_length() - 1, 2), np.zeros(count, np.int64)
        places = (np.arange(count), count, one_warp, self.lanes)
        count_wavefronts(self.address, *places, shift, self.is_load, totals)
        return int(totals[0]), int(totals[1])

    @property
    def stride(self) -> int | None:
        """Bytes from one lane's address to the next one's, if most lanes agree on that."""
        steps = (np.diff(self.address) // np.diff(self.lanes)).tolist()
        commonest = max(steps, key=steps.count, default=None)
        return commonest if 2 * steps.count(commonest) > len(steps) else None


@dataclass
class Pattern:
    """What one load, store or atomic in the source does to one buffer."""

    reference: Reference
    space: str
    buffer: int  # its number in the program's memory
    nbytes: int  # of the buffer
    stride: int  # bytes from one block's copy of the buffer to the next
    row_bytes: int  # the stride of the last axis but one, or 0
    width: int  # bytes for each lane; a complex number is taken whole
    block: tuple[int, int]  # the threads of a block and of a warp
    visits: int = 0
    warps: int = 0  # summed over the visits
    # A lane, the lanes around it and their addresses. Most are never looked at.
    windows: list[tuple[Any, Any, Any]] = field(default_factory=list)

    @cached_property
    def samples(self) -> list[Request]:
        samples, (threads, warp_size) = [], self.block
        for lane, lanes, address in self.windows:
            laneid = lanes % threads % warp_size
            mine = lanes - laneid == lane - lane % threads % warp_size
            own = address[mine] % self.stride
            samples.append(Request(laneid[mine], own, self.width, self.reference.kind == "load"))
        return samples

    @property
    def line(self) -> int:
        return self.reference.site.anchor

    def excess(self, request: Request) -> int:
        """Sectors or wavefronts beyond the fewest that could serve a request."""
        if self.space == "shared":
            return request.wavefronts[1]
        return request.sectors - request.fewest_sectors

    @property
    def worst(self) -> Request:
        return max(self.samples, key=lambda each: (self.excess(each), len(each.lanes)))

    def total(self, measure: Any) -> float:
        """What a measure of one request adds up to, going by the samples."""
        return self.warps * sum(map(measure, self.samples)) / len(self.samples)


@dataclass
class Traffic:
    """What is left in `report.observed["traffic"]`."""

    patterns: list[Pattern]
    tensor_flops: int


class Patterns(Observer):
    def __init__(self, launch: Any) -> None:
        super().__init__(launch)
        self.patterns: dict[tuple[int, int], Pattern] = {}
        self.tensor_flops = 0

    def access(self, access: Access) -> None:
        buffer, batch = access.buffer, access.group.batch
        if buffer.space not in ("global", "shared"):
            return
        number = batch.buffers.index(buffer)
        key = (id(access.reference), number)
        if (pattern := self.patterns.get(key)) is None:
            row_bytes = self.launch.program.memory[number].row_bytes  # for `s[r][c]`
            if len(access.indices) > 1:
                row_bytes = int(np.ravel(access.fields[-2])[0])
            sizes = (buffer.nbytes, buffer.stride, row_bytes, access.size)
            block = (self.launch.block_size, batch.warp_size)
            pattern = Pattern(access.reference, buffer.space, number, *sizes, block)
            self.patterns[key] = pattern
        pattern.visits += 1
        pattern.warps += access.group.warps
        if pattern.visits <= _FIRST_VISITS or pattern.visits.bit_count() == 1:
            # The first warp often stands at an edge, so another is taken too.
            lanes, address = access.lanes, access.address
            for at in (0, len(lanes) * (5 * pattern.visits % 8 + 1) // 9):
                near = slice(max(at - batch.warp_size, 0), at + batch.warp_size)
                pattern.windows.append((lanes[at], lanes[near].copy(), address[near].copy()))

    def barrier(self, group: Group, step: Instruction, args: Any) -> None:
        self.tensor_flops += step.flops * group.size  # only a warp's matrix product has any

    def finish(self, result: Result) -> None:
        patterns = list(self.patterns.values())
        result.observed["traffic"] = Traffic(patterns, self.tensor_flops)
