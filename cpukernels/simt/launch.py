"""One launch: its grid cut into batches, its memory, its observers and its findings."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cpukernels.simt.device import Device, Dim3
from cpukernels.simt.execution import Scheduler
from cpukernels.simt.lanes import Batch, unravel
from cpukernels.simt.memory import Buffer
from cpukernels.simt.observer import Observer
from cpukernels.simt.program import Program, Site
from cpukernels.simt.report import Finding, Report, Thread
from cpukernels.simt.residency import resident_blocks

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
        observers: Iterable[type[Observer]],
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
        self._findings: dict[Any, Finding] = {}
        self.observers = [kind(self) for kind in observers]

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
        if key not in self._findings:
            named = tuple(map(self.thread, threads[:_THREADS_NAMED]))
            self._findings[key] = Finding(
                kind, *site[:3], f"{named[0]} {message}", named, **details
            )
            self._findings[key].other_line = other.line if other else None
        self._findings[key].count += len(threads) if count is None else count

    def run(self) -> Report:
        with np.errstate(all="ignore"):
            self._run_batches()
        report = Report(self.program, self.grid, self.block, self.shared_bytes, self.device)
        for observer in self.observers:
            observer.finish(report)
        self.observers.clear()  # they refer back to this, and their memory should not wait for gc
        report.findings = list(self._findings.values())
        return report

    def _run_batches(self) -> None:
        """One batch after another, unless one waits for a later one that a GPU would have begun."""
        active: list[Scheduler] = []
        started = 0
        while not self.abandoned and (active or started < self.blocks):
            room = self.resident - sum(each.batch.blocks for each in active)
            if blocks := min(self.batch_blocks, self.blocks - started, room):
                active.append(Scheduler(Batch(self, started, blocks)))
                started += blocks
            elif all(each.is_stuck() for each in active):
                reason = "can never leave this loop: a trip changes nothing, and nobody else will"
                active[0].give_up(*active[0].spinning[0], reason)
            for scheduler in active[:]:
                if scheduler.run():
                    active.remove(scheduler)
                    for observer in self.observers:
                        observer.retire(scheduler.batch)
