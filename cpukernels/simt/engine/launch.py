"""The state of one launch: its grid, the size of its batches, its memory and its findings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cpukernels.simt.engine.buffer import Buffer
from cpukernels.simt.engine.result import Finding, Thread
from cpukernels.simt.hardware.device import Device, Dim3
from cpukernels.simt.hardware.occupancy import resident_blocks
from cpukernels.simt.ir.program import Program, Site


def unravel(number: Any, sizes: Sequence[int]) -> Any:
    """The x, y and z of a thread's or a block's number."""
    return number % sizes[0], number // sizes[0] % sizes[1], number // (sizes[0] * sizes[1])


BATCH_LANES = 16384  # enough to hide NumPy's call overhead; a variable still fits in L2
_BATCH_SHARED_BYTES = 2**22  # the race checks need several times as much
_BATCH_LOCAL_BYTES = 2**25
_THREADS_NAMED = 32  # in a finding


class Launch:
    def __init__(
        self,
        program: Program,
        grid: Dim3,
        block: Dim3,
        values: Sequence[Any],
        buffers: Sequence[Buffer],
        *,
        shared_bytes: int,
        device: Device,
        step_limit: int,
    ) -> None:
        """`values` are those of the program's parameters, and `buffers` its global memory."""
        static, local = program.bytes_in("shared"), program.bytes_in("local")
        device.check_launch(grid, block, static, shared_bytes, local)
        self.program, self.grid, self.block = program, grid, block
        self.block_size, self.blocks = math.prod(block), math.prod(grid)
        self.shared_bytes, self.device, self.step_limit = shared_bytes, device, step_limit
        self.parameters = list(zip(program.parameters, values, strict=True))
        self.buffers = buffers
        self.resident = resident_blocks(self.block_size, static + shared_bytes, device)
        self.batch_blocks = max(
            1,
            min(
                BATCH_LANES // self.block_size,
                _BATCH_SHARED_BYTES // (static + shared_bytes + 1),
                _BATCH_LOCAL_BYTES // (local * self.block_size + 1),
            ),
        )
        if any(step.scope == "grid" for step in program.instructions()):
            if self.blocks > self.resident:
                raise ValueError(f"a cooperative grid has at most {self.resident} such blocks")
            self.batch_blocks = self.blocks
        self.changes = 0  # accesses so far that changed memory
        self.polled: set[int] = set()  # positions of atomics that have just changed nothing
        self.abandoned = False
        self.findings: dict[Any, Finding] = {}
        self.observers: list[Any] = []  # each `Observer` that `execute` has made

    def buffers_for(self, blocks: int) -> list[Buffer]:
        """All memory as a batch sees it, by number."""
        given, buffers = iter(self.buffers), []
        for space, nbytes, content in self.program.memory:
            if space in ("global", "constant"):
                buffers.append(content or next(given))
            elif space == "shared":
                buffers.append(Buffer(space, nbytes or self.shared_bytes, blocks))
            else:
                buffers.append(Buffer(space, nbytes, blocks * self.block_size))
        return buffers

    def thread(self, number: int) -> Thread:
        block, thread = divmod(int(number), self.block_size)
        return Thread(unravel(block, self.grid), unravel(thread, self.block))

    def find(
        self,
        kind: str,
        site: Site,
        message: str,
        threads: Any,
        *,
        other: Site | None = None,
        count: int | None = None,
        **details: Any,
    ) -> None:
        """Record a bug. The message goes on from the first of `threads`, numbered over the grid."""
        key = (kind, frozenset(x[:2] for x in (site, other or site)), details.get("array"))
        if key not in self.findings:
            named = tuple(map(self.thread, threads[:_THREADS_NAMED]))
            self.findings[key] = Finding(kind, *site[:3], f"{named[0]} {message}", named, **details)
            self.findings[key].other_line = other.line if other else None
        self.findings[key].count += len(threads) if count is None else count
