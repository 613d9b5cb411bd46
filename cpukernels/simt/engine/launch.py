"""The state of one launch: its grid, the size of its batches, its memory and its findings."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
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
_IGNORE = re.compile(r"#\s*simt:\s*ignore\[([^]]*)\]")


def _is_accepted(kind: str, sites: Sequence[Site]) -> bool:
    """Whether a comment accepts a finding. A deadlock ends the launch, so none accepts that."""
    lists = (found[1] for site in sites if (found := _IGNORE.search(site.text)))
    return kind != "deadlock" and any(kind in re.findall(r"\w+", each) for each in lists)


def _callers_name(array: str, site: Site) -> str:
    """What the outermost caller passes for an array of a device function, if anything."""
    text = ""
    for each in site.chain():
        name = re.split(r"\W", text or array)[0]
        if name not in (passed := dict(each.arguments)):
            break
        text = passed[name]
    return text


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
        interpreter: Any = None,
    ) -> None:
        """`values` are those of the program's parameters, and `buffers` its global memory.

        `interpreter(batch)` may offer a faster way through some blocks.
        """
        self.interpreter = interpreter
        static, local = program.bytes_in("shared"), program.bytes_in("local")
        device.check_launch(grid, block, static, shared_bytes, local)
        self.program, self.grid, self.block = program, grid, block
        self.block_size, self.blocks = math.prod(block), math.prod(grid)
        self.shared_bytes, self.device, self.step_limit = shared_bytes, device, step_limit
        self.parameters = list(zip(program.parameters, values, strict=True))
        given = iter(buffers)
        self.buffers = {  # global and constant memory, by number
            number: content or next(given)
            for number, (space, _, content, _) in enumerate(program.memory)
            if space in ("global", "constant")
        }
        for each in self.buffers.values():
            each.refresh()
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
        # The places in the source that have counted an index from the start, and from the end.
        self.forwards: set[Any] = set()
        self.backwards: dict[Any, Callable[[], None] | None] = {}  # see `from_the_end`
        self.observers: list[Any] = []  # each `Observer` that `execute` has made

    def buffers_for(self, blocks: int) -> list[Buffer]:
        """All memory as a batch sees it, by number."""
        buffers = []
        for number, (space, nbytes, *_) in enumerate(self.program.memory):
            if number in self.buffers:
                buffers.append(self.buffers[number])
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
        sites = (*site.chain(), *(other.chain() if other else ()))
        if _is_accepted(kind, sites):
            return
        pair = (site, other or site) if kind in ("race", "barrier") else (site,)
        key = (kind, frozenset(pair), details.get("array"), details.get("severity", "error"))
        if key not in self.findings:
            named = tuple(map(self.thread, threads[:_THREADS_NAMED]))
            array = details.get("array") or ""
            if (passed := _callers_name(array, site)) not in ("", array):
                message += f", where the caller passes {passed}"
            details |= {"other_line": other and other.line, "sites": sites}
            details["calls"] = tuple(site.chain()[1:])
            self.findings[key] = Finding(kind, *site[:3], f"{named[0]} {message}", named, **details)
        self.findings[key].count += len(threads) if count is None else count
