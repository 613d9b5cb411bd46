"""Barriers and a warp's collective operations: who waits for whom, and who never comes.

A thread that has returned holds nobody up. One that goes round the barrier and carries on with the
code after it is a bug, although the hardware may let it pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpukernels.simt.engine.lanes import Batch, Group, as_masks, by_warp, peers
from cpukernels.simt.ir.program import Block, Instruction

_WENT_ROUND, _CARRIED_ON = 1, 2  # past a barrier that others wait at; and touched memory there


@dataclass(eq=False)
class _Party:
    group: Group
    block: Block
    step: Instruction
    passers: Any = None  # for each lane of the batch, one of the marks above

    def values(self, k: int) -> Any:
        return self.group[self.step.args[k]]

    def marks(self, k: int) -> Any:
        return self.group.batch.undefined.of(self.group, self.step.args[k])


class Barriers:
    def __init__(self, batch: Batch, pending: defaultdict[int, list[Group]]) -> None:
        self.batch, self.launch, self.pending = batch, batch.launch, pending
        self.alive, self.alive_count = np.ones(batch.size, bool), batch.size
        self.waiting: list[_Party] = []
        self.everyone = Group(batch, batch.places.lane)
        self.full_mask = np.uint64(2**batch.warp_size - 1)

    def leave(self, group: Group) -> None:
        self.alive[group.lanes] = False
        self.alive_count -= group.size

    def arrive(self, group: Group, block: Block) -> None:
        assert block.barrier is not None
        party = _Party(group, block, block.barrier)
        mask = party.values(0) if party.step.scope == "warp" else self.full_mask
        named = not mask.ndim and mask == self.full_mask
        if not named and (unnamed := mask >> group.laneid.astype(np.uint64) & 1 == 0).any():
            i = int(unnamed.argmax())
            given = f"{int(group.spread(mask)[i]):#x}, which leaves out its own lane"
            self._find("mask", party, unnamed, f"calls {party.step.name} with the mask {given}")
        if named and group.size == self.alive_count:
            self._hold([party])
        else:
            self.waiting.append(party)
            self.release()

    def note_passing(self, group: Group, block: Block) -> None:
        mark = _WENT_ROUND + any(step.touches_memory for step in block.instructions)
        for party in self.waiting:
            if block in self.launch.program.after(party.block):
                if party.passers is None:
                    party.passers = np.zeros(self.batch.size, np.int8)
                party.passers[group.lanes] = np.maximum(party.passers[group.lanes], mark)

    def release(self) -> bool:
        """Release the barriers that everyone has come to, if there are any."""
        # Lanes of a warp may call the same collective operation from different lines.
        barriers: dict[Any, list[_Party]] = {}
        for party in self.waiting:
            step = party.step
            kind = (step.name, *(each.dtype for each in step.args))
            barriers.setdefault(kind if step.scope == "warp" else step, []).append(party)
        released = False
        for parties in barriers.values():
            ready = self._complete(parties)
            going = [self._take(party, ready[party.group.lanes]) for party in parties]
            if leaving := [party for party in going if party]:
                for party in leaving:
                    self._check_passers(party)
                self._hold(leaving)
                released = True
        return released

    def force(self) -> bool:
        """Report those who wait in vain, and let them go on.

        It is for when nothing else can run.
        """
        stuck = [party for party in self.waiting if party.step.scope == "warp"] or self.waiting[:]
        for party in stuck:
            others = [x for x in self.waiting if x is not party and self._awaits(party, x).any()]
            if others:
                other = next((x for x in others if x.step is not party.step), others[0])
                late = np.isin(self.batch.places.lane, other.group.lanes)
                where = f"the {other.step.name} on line {other.step.site.line}"
                if other.step is party.step:
                    where = "the same call with another mask"
                self._blame(party, self._awaits(party, other), late, f"waits at {where}", other)
        for party in stuck:
            self.waiting.remove(party)
            self._hold([party])
        return bool(stuck)

    def _joint(self, parties: Sequence[_Party], read: Any = _Party.values) -> tuple[Group, Any]:
        """All the parties' lanes, and their arguments or whatever else is read of those."""
        arguments = range(len(parties[0].step.args))
        if len(parties) == 1:
            return parties[0].group, [read(parties[0], k) for k in arguments]
        lanes = np.concatenate([party.group.lanes for party in parties])
        order = np.argsort(lanes, kind="stable")
        columns = ([x.group.spread(read(x, k)) for x in parties] for k in arguments)
        return Group(self.batch, lanes[order]), [np.concatenate(x)[order] for x in columns]

    def _complete(self, parties: Sequence[_Party]) -> Any:
        """For each lane of the batch, whether all those that it waits for are here."""
        group, args = self._joint(parties)
        absent = self.alive.copy()
        absent[group.lanes] = False
        ready = np.zeros(self.batch.size, bool)
        if parties[0].step.scope == "warp":
            alive = as_masks(by_warp(self.everyone, self.alive))[group.warp]
            ready[group.lanes] = args[0] & alive & ~peers(group, args[0]) == 0
        else:
            ready[group.lanes] = ~self._sees(group, parties[0].step, None, absent)
        return ready

    def _sees(self, group: Group, step: Instruction, mask: Any, marked: Any) -> Any:
        """For each lane of a group, whether one of those that it meets with is marked."""
        if step.scope == "warp":
            return as_masks(by_warp(self.everyone, marked))[group.warp] & mask != 0
        if step.scope == "block":
            return marked.reshape(self.batch.blocks, -1).any(axis=1)[group.block]
        return np.full(group.size, marked.any())

    def _awaits(self, party: _Party, other: _Party | Any) -> Any:
        """Which of a party's lanes wait for another party, or for the marked lanes."""
        if isinstance(other, _Party):
            other = np.isin(self.batch.places.lane, other.group.lanes)
        mask = party.values(0) if party.step.scope == "warp" else None
        return self._sees(party.group, party.step, mask, other)

    def _take(self, party: _Party, chosen: Any) -> _Party | None:
        """Split off the chosen lanes of a waiting party."""
        if chosen.all():
            self.waiting.remove(party)
            return party
        if not chosen.any():
            return None
        group, live = party.group, party.block.successors[0].live.union(party.step.args)
        going, party.group = group.split(chosen, live, live)
        return _Party(going, party.block, party.step, party.passers)

    def _check_passers(self, party: _Party) -> None:
        if party.passers is not None:
            guilty = party.passers >= np.where(self.alive, _WENT_ROUND, _CARRIED_ON)
            if (wronged := self._awaits(party, guilty)).any():
                self._blame(party, wronged, guilty, "goes round it and carries on")

    def _blame(
        self, party: _Party, wronged: Any, guilty: Any, deed: str, other: _Party | None = None
    ) -> None:
        batch, step, i = self.batch, party.step, int(wronged.argmax())
        near, named = guilty, ""
        if step.scope == "block":
            near = guilty & (batch.places.block == party.group.block[i])
        elif step.scope == "warp":
            mask = party.group.spread(party.values(0))[i]
            near = guilty & (batch.places.warp == party.group.warp[i])
            near &= mask >> batch.places.laneid.astype(np.uint64) & 1 != 0
            named = f", which its mask {int(mask):#x} names,"
        culprit = self.launch.thread(batch.first_thread + int(near.argmax()))
        message = f"waits at this {step.name}, but {culprit}{named} {deed}"
        kind = "mask" if step.scope == "warp" else "barrier"
        self._find(kind, party, wronged, message, other=other and other.step.site)

    def _find(self, kind: str, party: _Party, chosen: Any, message: str, **details: Any) -> None:
        threads = self.batch.first_thread + party.group.lanes[chosen]
        self.launch.find(kind, party.step.site, message, threads, **details)

    def _hold(self, parties: Sequence[_Party]) -> None:
        group, args = self._joint(parties)
        step = parties[0].step
        for observer in self.launch.observers:
            observer.barrier(group, step, args)
        result = step.run(group, *args)
        results = (result,) if len(step.targets) == 1 else result or ()
        undefined, marks = self.batch.undefined, None
        if undefined.marks:
            marks = undefined.flow(group, step, args, self._joint(parties, _Party.marks)[1])
        for party in parties:
            own = (
                slice(None) if party.group is group else group.lanes.searchsorted(party.group.lanes)
            )
            for target, value in zip(party.step.targets, results, strict=True):
                party.group[target] = value[own] if value.ndim else value
                if marks is not None:
                    undefined.assign(party.group, target, marks[own] if marks.ndim else marks)
            self.pending[party.block.successors[0].position].append(party.group)
