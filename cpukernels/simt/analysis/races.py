"""Finding races: two threads touch the same bytes, one changes them, and nothing orders the two.

This observer tells `ordering` of barriers, fences and locks, and `shadow` of each access.
"""

from typing import Any

import numpy as np

from cpukernels.simt.analysis.guards import guarding_sites
from cpukernels.simt.analysis.ordering import Clocks, hand_over
from cpukernels.simt.analysis.shadow import ATOMIC, LOAD, STORE, Shadow, count_races
from cpukernels.simt.engine.buffer import Buffer
from cpukernels.simt.engine.lanes import Batch, Group, count_runs
from cpukernels.simt.engine.memory import VERBS, Access, Reference
from cpukernels.simt.engine.observer import Observer
from cpukernels.simt.ir.program import Instruction

_KINDS = {"load": LOAD, "store": STORE, "atomic": ATOMIC}
_SWAPS = ("cas", "exch")
_MOST_POSTPONED = 2**21  # addresses, for each buffer


class Races(Observer):
    def __init__(self, launch: Any) -> None:
        super().__init__(launch)
        self.now = 1
        self.clocks: dict[Batch, Clocks] = {}
        self.shadows: dict[Buffer, Shadow] = {}
        self.references: dict[Reference, int] = {}  # their numbers in records
        program = launch.program
        names = {step.name for step in program.instructions()}
        self.hands_over = bool(names & {"fence", "atomic.cas", "atomic.exch"})
        self.published = np.zeros(launch.blocks if self.hands_over else 1, np.int64)
        written = (x for k, x in launch.buffers.items() if {k, None} & program.written)
        self.read_only = set(launch.buffers.values()).difference(written)
        # The fields of a record: see `shadow`.
        self.thread_shift = 63 - (launch.blocks * launch.block_size).bit_length()
        accesses = sum(step.touches_memory for step in program.instructions())
        self.time_bits = self.thread_shift - accesses.bit_length() - 1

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
        if self.now + len(access.lanes) >> self.time_bits:  # the records' clock has run out
            self.now, self.clocks, self.shadows, self.published[:] = 1, {}, {}, 0
        if buffer not in self.shadows:
            self.shadows[buffer] = Shadow(buffer, access.grain)
        shadow = self.shadows[buffer]
        if buffer.space == "shared" and access.changed is None and shadow.kinds_seen <= 1 << LOAD:
            shadow.postponed.append((access, self.now))
            if len(shadow.postponed) * max(access.group.batch.size, 4096) >= _MOST_POSTPONED:
                self._catch_up(shadow)
        else:
            self._catch_up(shadow)
            self._record(access, shadow, self.now)
        self.now += 1

    def _catch_up(self, shadow: Shadow) -> None:
        for access, then in shadow.postponed:
            self._record(access, shadow, then)
        shadow.postponed.clear()

    def _record(self, access: Access, shadow: Shadow, now: int) -> None:
        if access.grain < shadow.grain:
            shadow.refine(access.grain)
        cells = access.key if shadow.grain == access.size else access.address // shadow.grain
        kind, swaps = _KINDS[access.reference.kind], access.reference.operation in _SWAPS
        if kind == STORE and shadow.locations is not None:
            holders = access.group.batch.first_thread + access.lanes + 1
            if (shadow.locations[cells] >> self.time_bits == holders).all():
                kind, swaps = ATOMIC, True  # a plain store releases a lock
        if kind == ATOMIC and self.hands_over:
            self._hand_over(access, shadow, cells, swaps)
        shadow.kinds_seen |= 1 << kind
        if not shadow.present >> 2 * kind & 1:
            shadow.add_plane(2 * kind)
        for k in range(access.size // shadow.grain):
            self._check(access, shadow, cells + k if k else cells, kind, now)

    def _hand_over(self, access: Access, shadow: Shadow, cells: Any, swaps: bool) -> None:
        batch = access.group.batch
        clocks = self._clocks(batch)
        if shadow.locations is None:
            shadow.add_locations()
        clocks.has_fenced |= hand_over(
            *(cells, access.changed.view(np.uint8), access.lanes, len(cells), swaps, self.now),
            *(batch.first_thread, batch.places.block, batch.places.warp),
            *(clocks.lanes, clocks.blocks, clocks.warps),
            *(self.published[batch.first_block :], shadow.locations, self.time_bits),
        )

    def _check(self, access: Access, shadow: Shadow, cells: Any, kind: int, now: int) -> None:
        batch, reference = access.group.batch, access.reference
        clocks, places, found = self._clocks(batch), batch.places, np.zeros(4, np.int64)
        written, changed = (cells, cells) if kind == LOAD else (access.written, access.changed)
        has_pairs, done = clocks.pairs is not None, 0
        while True:
            done = count_races(
                *(done, cells, access.lanes, len(cells), written, changed.view(np.uint8), kind),
                *(reference.operation == "cas", access.is_observed),
                self.references.setdefault(reference, len(self.references)),
                *(now, self.time_bits, self.thread_shift),
                *(*shadow.planes, shadow.present, shadow.kinds_seen),
                *(shadow.slots, shadow.slots < shadow.cells, shadow.tenants),
                *(places.thread, places.laneid, self.launch.block_size, batch.warp_size),
                *(places.block, places.warp, batch.size, batch.first_thread),
                *(clocks.lanes, clocks.blocks, clocks.warps, clocks.pairs if has_pairs else found),
                *(has_pairs, self.published, found),
            )
            if done == len(cells):
                break
            shadow.add_plane(2 * kind + 1)
        if found[0]:
            self._report(access, *found[:3].tolist())

    def _report(self, access: Access, count: int, i: int, record: int) -> None:
        reference, thread = access.reference, record >> self.thread_shift
        other = list(self.references)[record % 2**self.thread_shift >> self.time_bits + 1]
        where = f"line {other.site.line}"
        if other.site.file != reference.site.file:
            where += f" of {other.site.file}"
        sites = {each.kind: each.site for each in (reference, other)}
        guards = "atomic" in sites and sites.get("load") in guarding_sites(self.launch.program)
        self.launch.find(
            "race",
            reference.site,
            f"{VERBS[reference.kind]} {access.spell(i)} in {access.buffer.space} memory, which "
            f"{self.launch.thread(thread)} {VERBS[other.kind]} on {where}, and nothing orders the "
            f"two{'; but the read only guards an atomic' * guards}",
            [access.group.batch.first_thread + access.lanes[i], thread],
            other=other.site,
            count=count,
            severity="warning" if guards else "error",
            array=access.name,
            index=access.index_of(i),
        )
