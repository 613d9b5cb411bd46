"""Following what a shuffle reads from a lane that takes no part in it.

That value is undefined, which is harmless if it is thrown away, as in the upper lanes of most
reductions. It is a finding once it reaches memory, an address, a vote or a branch.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpukernels.simt.engine.lanes import Batch, Group, ballot, by_warp
from cpukernels.simt.engine.observer import Observer
from cpukernels.simt.intrinsics.warp import SHUFFLES, source_lanes
from cpukernels.simt.ir.program import Block, Instruction, Number, Site


class UndefinedValues(Observer):
    def __init__(self, launch: Any) -> None:
        super().__init__(launch)
        self.shuffles: list[Instruction] = []
        # For each variable and lane: 1 + the place in `shuffles` of the one to blame, or 0.
        self.marks: dict[Batch, dict[Number, Any]] = {}

    def _get(self, group: Group, number: Number | None) -> Any:
        marks = self.marks.get(group.batch, {}).get(number)  # type: ignore[arg-type]
        return np.int16(0) if marks is None else marks[group.lanes]

    def _set(self, group: Group, number: Number, marks: Any) -> None:
        table = self.marks.get(group.batch, {})
        if number not in table and marks.any():
            table[number] = np.zeros(group.batch.size, np.int16)
            self.marks[group.batch] = table
        if number in table:
            table[number][group.lanes] = marks

    def _use(self, group: Group, marks: Any, site: Site) -> None:
        if marks.any():
            shuffle = self.shuffles[marks[marks.nonzero()[0][0]] - 1]
            message = (
                f"gets a value from a lane that takes no part in this {shuffle.name} (it is "
                f"outside the mask, has returned or does not exist), and uses it on "
                f"line {site.line}"
            )
            threads = group.batch.first_thread + group.lanes[marks != 0]
            self.launch.find("mask", shuffle.site, message, threads)

    def visit(self, group: Group, block: Block) -> None:
        if group.batch not in self.marks:
            return
        for step in block.steps():
            marks = [self._get(group, each) for each in step.args]
            if step.name == "select":  # the side that is not taken may be undefined
                marks[1:] = [np.minimum(*marks[1:])]
            elif step.name in SHUFFLES:
                continue
            worst = functools.reduce(np.maximum, marks, np.int16(0))
            if not step.pure:
                self._use(group, worst, step.site)
            for target in step.targets:
                self._set(group, target, worst * step.pure)
        if block.site is not None:
            self._use(group, self._get(group, block.condition), block.site)

    def barrier(self, group: Group, step: Instruction, args: Sequence[Any]) -> None:
        if step.name not in SHUFFLES:
            return
        batch, mask = group.batch, args[0]
        complete = group.size == group.warps * batch.warp_size
        if complete and batch not in self.marks and (mask == 2**batch.warp_size - 1).all():
            return
        if step not in self.shuffles:
            self.shuffles.append(step)
        source = source_lanes(step.name, group, args[2])
        absent = (ballot(group) & mask) >> source.astype(np.uint64) & 1 == 0
        passed_on = by_warp(group, self._get(group, step.args[1]))[group.warp, source]
        # A lane outside its own mask has been reported already.
        absent &= mask >> group.laneid.astype(np.uint64) & 1 != 0
        blame = np.int16(self.shuffles.index(step) + 1)
        self._set(group, step.targets[0], np.where(absent, blame, passed_on))

    def retire(self, batch: Batch) -> None:
        self.marks.pop(batch, None)
