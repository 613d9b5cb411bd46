"""What a launch did, and what is wrong with it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cpukernels.simt.hardware.device import Device, Dim3
from cpukernels.simt.hardware.occupancy import Occupancy, occupancy
from cpukernels.simt.ir.program import Program, Site
from cpukernels.simt.ir.registers import estimate_registers


class Thread(NamedTuple):
    block: Dim3
    thread: Dim3

    def __str__(self) -> str:
        return f"thread {self.thread} of block {self.block}"


@dataclass
class Finding:
    """One bug, however many threads hit it. The details are those of the first hit."""

    kind: str  # race, out_of_bounds, negative_index, uninitialized, barrier, mask or deadlock
    file: str
    line: int
    source: str
    message: str
    threads: tuple[Thread, ...]  # of a race, the later and the earlier; otherwise the first few
    array: str | None = None
    index: tuple[int, ...] | None = None
    other_line: int | None = None  # the earlier access of a race, or the use of an undefined value
    count: int = 0  # hits
    severity: str = "error"  # or "warning", if a correct program may do this
    calls: tuple[Site, ...] = ()  # that lead into a device function, innermost first
    sites: tuple[Site, ...] = field(default=(), repr=False)  # every line that has a part in it

    @property
    def block(self) -> Dim3:
        return self.threads[0].block

    def __str__(self) -> str:
        hits = f" ({self.count} times in all)" if self.count > 1 else ""
        kind = self.kind + " (warning)" * (self.severity == "warning")
        calls = "".join(f"\n{x.file}:{x.line}: called from\n    {x.text}" for x in self.calls)
        return f"{self.file}:{self.line}: {kind}: {self.message}{hits}\n    {self.source}{calls}"


@dataclass(repr=False)
class Result:
    """A finished launch as plain data. `Report` documents the fields, and explains them."""

    program: Program
    grid: Dim3
    block: Dim3
    shared_bytes: int  # dynamic
    device: Device
    counters: dict[str, int] = field(default_factory=dict)
    lines: dict[int, dict[str, int]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    observed: dict[str, Any] = field(default_factory=dict)  # what further observers have left
    known_registers: int | None = None

    @property
    def errors(self) -> list[Finding]:
        return [each for each in self.findings if each.severity == "error"]

    @property
    def block_shared_bytes(self) -> int:
        """Static and dynamic."""
        return self.program.bytes_in("shared") + self.shared_bytes

    @property
    def registers(self) -> int:
        if self.known_registers is not None:
            return self.known_registers
        return min(estimate_registers(self.program), self.device.registers_per_thread)

    @property
    def occupancy(self) -> Occupancy:
        threads = math.prod(self.block)
        return occupancy(threads, self.registers, self.block_shared_bytes, self.device)
