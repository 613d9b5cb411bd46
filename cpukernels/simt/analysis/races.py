"""Finding races: two threads touch the same bytes, one changes them, and nothing orders the two.

This observer tells `ordering` of barriers, fences and locks, and `shadow` of each access.
"""

from typing import Any

import numpy as np

from cpukernels.simt.analysis.ordering import Clocks, hand_over
from cpukernels.simt.analysis.shadow import ATOMIC, LOAD, STORE, count_races
from cpukernels.simt.engine.buffer import Buffer
from cpukernels.simt.engine.lanes import Batch, Group, count_runs
from cpukernels.simt.engine.memory import VERBS, Access, Reference
from cpukernels.simt.engine.observer import Observer
from cpukernels.simt.ir.program import Instruction

_KINDS = {"load": LOAD, "store": STORE, "atomic": ATOMIC}
_SWAPS = ("cas", "exch")
_MOST_POSTPONED = 2**21  # addresses, for each buffer


class _Shadow:
    """The shadow memory of a buffer, in cells as large as its smallest access so far."""

    def __init__(self, buffer: Buffer, grain: int) -> None:
        self.grain, self.kinds_seen = grain, 0
        self.cells = np.zeros((6, len(buffer.data) // grain, 2), np.int64)
        self.locations: Any = None  # see `hand_over`
        # Loads of shared memory that nothing has written since the last barrier, with their times.
        # They can race only with a later write, and mostly the next barrier comes first.
        self.postponed: list[tuple[Access, int]] = []

    def refine(self, grain: int) -> None:
        factor, self.grain = self.grain // grain, grain
        self.cells = np.repeat(self.cells, factor, axis=1)
        if self.locations is not None:
            self.locations = np.repeat(self.locations, factor, axis=0)


class Races(Observer):
    def __init__(self, launch: Any) -> None:
        super().__init__(launch)
        self.now = 1
        self.clocks: dict[Batch, Clocks] = {}
        self.shadows: dict[Buffer, _Shadow] = {}
        self.references: dict[Reference, int] = {}
        program = launch.program
        names = {step.name for step in program.instructions()}
        self.hands_over = bool(names & {"fence", "atomic.cas", "atomic.exch"})
        self.published = np.zeros(launch.blocks if self.hands_over else 1, np.int64)
        written = (x for k, x in enumerate(launch.buffers) if {k, None} & program.written)
        self.read_only = set(launch.buffers).difference(written)

    def _clocks(self, batch: Batch) -> Clocks:
        if batch not in self.clocks:
            self.clocks[batch] = Clocks(batch)
        return self.clocks[batch]

    def barrier(self, group: Group, step: Instruction, args: Any) -> None:
        if step.scope == "warp" and step.name != "syncwarp":
            return  # shuffles and votes promise nothing about memory
        if step.scope == "grid":
            self.shadows.clear()
            return
        batch = group.batch
        everywhere = step.scope == "block" and (
            group.is_whole or count_runs(group.block) == batch.blocks
        )
        for buffer in batch.buffers:
            if buffer.space == "shared" and (shadow := self.shadows.get(buffer)):
                if everywhere:
                    shadow.kinds_seen, shadow.postponed = 0, []
                self._catch_up(shadow)
        if step.scope == "block":
            self._clocks(batch).barrier(group, self.now)
        else:
            self._clocks(batch).syncwarp(group, args[0], self.now)

    def fence(self, group: Group, whole_device: bool) -> None:
        self._clocks(group.batch).fence(group, whole_device, self.now)

    def retire(self, batch: Batch) -> None:
        self.clocks.pop(batch, None)
        for buffer in batch.buffers:
            if buffer.space == "shared":
                self.shadows.pop(buffer, None)

    def access(self, access: Access) -> None:
        buffer = access.buffer
        if buffer.space in ("local", "constant") or buffer in self.read_only:
            return
        if buffer not in self.shadows:
            self.shadows[buffer] = _Shadow(buffer, access.grain)
        shadow = self.shadows[buffer]
        if buffer.space == "shared" and access.changed is None and shadow.kinds_seen <= 1 << LOAD:
            shadow.postponed.append((access, self.now))
            if len(shadow.postponed) * max(access.group.batch.size, 4096) >= _MOST_POSTPONED:
                self._catch_up(shadow)
        else:
            self._catch_up(shadow)
            self._record(access, shadow, self.now)
        self.now += len(access.lanes)

    def _catch_up(self, shadow: _Shadow) -> None:
        for access, then in shadow.postponed:
            self._record(access, shadow, then)
        shadow.postponed.clear()

    def _record(self, access: Access, shadow: _Shadow, now: int) -> None:
        if access.grain < shadow.grain:
            shadow.refine(access.grain)
        cells = access.key if shadow.grain == access.size else access.address // shadow.grain
        kind, swaps = _KINDS[access.reference.kind], access.reference.operation in _SWAPS
        if kind == STORE and shadow.locations is not None:
            holders = access.group.batch.first_thread + access.lanes + 1
            if (shadow.locations[cells, 1] == holders).all():  # a plain store releases a lock
                kind, swaps = ATOMIC, True
        if kind == ATOMIC and self.hands_over:
            self._hand_over(access, shadow, cells, swaps)
        shadow.kinds_seen |= 1 << kind
        for k in range(access.size // shadow.grain):
            self._check(access, shadow, cells + k if k else cells, kind, now)

    def _hand_over(self, access: Access, shadow: _Shadow, cells: Any, swaps: bool) -> None:
        batch = access.group.batch
        clocks = self._clocks(batch)
        if shadow.locations is None:
            shadow.locations = np.zeros(shadow.cells.shape[1:], np.int64)
        clocks.has_fenced |= hand_over(
            *(cells, access.changed.view(np.uint8), access.lanes, len(cells), swaps, self.now),
            *(batch.first_thread, batch.places.block, batch.places.warp),
            *(clocks.lanes, clocks.blocks, clocks.warps),
            *(self.published[batch.first_block :], shadow.locations),
        )

    def _check(self, access: Access, shadow: _Shadow, cells: Any, kind: int, now: int) -> None:
        batch, reference = access.group.batch, access.reference
        clocks, places, found = self._clocks(batch), batch.places, np.zeros(2, np.int64)
        written, changed = (cells, cells) if kind == LOAD else (access.written, access.changed)
        has_pairs = clocks.pairs is not None
        races = count_races(
            *(cells, access.lanes, len(cells), written, changed.view(np.uint8), kind),
            reference.operation == "cas",
            self.references.setdefault(reference, len(self.references)),
            *(now, shadow.cells, 2 * shadow.cells.shape[1], shadow.kinds_seen),
            *(places.thread, places.laneid, self.launch.block_size, batch.warp_size),
            *(places.block, places.warp, batch.size, batch.first_thread),
            *(clocks.lanes, clocks.blocks, clocks.warps, clocks.pairs if has_pairs else found),
            *(has_pairs, self.published, found),
        )
        if races:
            i, tag = found.tolist()
            other = list(self.references)[tag >> 1 & 2**23 - 1]
            where = f"line {other.site.line}"
            if other.site.file != reference.site.file:
                where += f" of {other.site.file}"
            self.launch.find(
                "race",
                reference.site,
                f"{VERBS[reference.kind]} {access.spell(i)} in {access.buffer.space} memory, which "
                f"{self.launch.thread(tag >> 24)} {VERBS[other.kind]} on {where}, and nothing "
                "orders the two",
                [batch.first_thread + access.lanes[i], tag >> 24],
                other=other.site,
                count=races,
                array=reference.array,
                index=access.index_of(i),
            )
