"""Running a batch: each block with NumPy over the lanes that stand at it, lowest position first.

Blocks are in source order, so lanes that skip ahead wait for the others, and warps reconverge.
Only lanes that spin give way to those ahead of them.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cpukernels.simt.engine.barriers import Barriers
from cpukernels.simt.engine.lanes import Batch, Group, merge
from cpukernels.simt.engine.launch import Launch
from cpukernels.simt.engine.observer import Observer
from cpukernels.simt.engine.result import Result
from cpukernels.simt.ir.program import Block

_COMPARE_EVERY = 32  # trips between checks of whether a loop has changed anything at all
_TIME_SLICE = 2**14  # trips after which a `while` loop gives way, in case it waits for another lane
_PATIENCE = 80  # rounds of spinning that change no memory, before other batches get their turn


def execute(launch: Launch, observers: Iterable[type[Observer]]) -> Result:
    """Run a launch to its end, with one observer of each kind."""
    launch.observers += [kind(launch) for kind in observers]
    with np.errstate(all="ignore"):
        _run_batches(launch)
    for place, report in launch.backwards.items():
        if report and place in launch.forwards:  # an index that runs one past 0 is seldom meant
            report()
    result = Result(launch.program, launch.grid, launch.block, launch.shared_bytes, launch.device)
    for observer in launch.observers:
        observer.finish(result)
    launch.observers.clear()  # they refer back to it, and their memory should not wait for gc
    launch.backwards.clear()
    result.findings = sorted(launch.findings.values(), key=lambda each: each.severity != "error")
    return result


def _run_batches(launch: Launch) -> None:
    """Run one batch after another, unless one waits for a later one that a GPU would have begun."""
    active: list[Scheduler] = []
    started = 0
    while not launch.abandoned and (active or started < launch.blocks):
        room = launch.resident - sum(each.batch.blocks for each in active)
        if blocks := min(launch.batch_blocks, launch.blocks - started, room):
            active.append(Scheduler(Batch(launch, started, blocks)))
            started += blocks
        elif all(each.is_stuck() for each in active):
            reason = "can never leave this loop: a trip changes nothing, and nobody else will"
            active[0].give_up(*active[0].spinning[0], reason)
        for scheduler in active[:]:
            if scheduler.run():
                active.remove(scheduler)
                scheduler.batch.undefined.accesses = ()  # they refer back to the batch
                for observer in launch.observers:
                    observer.retire(scheduler.batch)


@dataclass
class _Progress:
    """How a loop has gone since it was entered, or since lanes last left it."""

    lanes: int
    trips: int = 0
    state: list[Any] = field(default_factory=list)
    stuck_at: int = -1  # the count of changes to memory at which a trip changed nothing


class Scheduler:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.launch = batch, batch.launch
        self.blocks = self.launch.program.blocks
        self.pending = defaultdict(list, {0: [Group(batch, batch.places.lane)]})  # by position
        self.spinning: list[tuple[Block, Group]] = []  # each at a back edge
        self.barriers = Barriers(batch, self.pending)
        self.interpreter = self.launch.interpreter and self.launch.interpreter(batch)
        self.loops: dict[Block, _Progress] = {}
        self._visits = [x.visit for x in self.launch.observers if type(x).visit != Observer.visit]

    def schedule(self, group: Group, block: Block) -> None:
        self.pending[block.position].append(group)

    def run(self) -> bool:
        """Run until all lanes have ended (True), or spin on something that nobody here will do."""
        idle, changes = 0, self.launch.changes
        self._wake()
        while not self.launch.abandoned:
            if self.pending:
                position = min(self.pending)
                block = self.blocks[position]
                group = merge(self.pending.pop(position), block.live)
                if not self._interpret(group, block):
                    self._run_block(group, block)
            elif self.barriers.release():
                pass
            elif self.spinning:
                idle, changes = (idle + 1) * (changes == self.launch.changes), self.launch.changes
                if idle > _PATIENCE or self.is_stuck():
                    return False
                self._wake()
            elif not self.barriers.force():
                break
        return True

    def is_stuck(self) -> bool:
        """Whether every spinning lane is sure to repeat its last trip for ever."""
        return all(
            edge in self.loops and self.loops[edge].stuck_at == self.launch.changes
            for edge, _ in self.spinning
        )

    def give_up(self, edge: Block, group: Group, reason: str) -> None:
        assert edge.site is not None
        if self.barriers.waiting:
            step = self.barriers.waiting[0].step
            reason += f", while other threads wait at the {step.name} on line {step.site.line}"
        self.launch.find("deadlock", edge.site, reason, self.batch.first_thread + group.lanes)
        self.launch.abandoned = True

    def _wake(self) -> None:
        for edge, group in self.spinning:
            self.schedule(group, edge.successors[0])
        self.spinning.clear()

    def _interpret(self, group: Group, block: Block) -> bool:
        """Take the interpreter's way, if it has one and nothing on that way needs watching."""
        if not self.interpreter or block not in self.interpreter.entries:
            return False
        if self.barriers.waiting or self.batch.undefined.marks:
            return False
        arrivals = self.interpreter.run(group, block, min(self.pending, default=len(self.blocks)))
        for arrival in arrivals or ():
            self.schedule(*arrival)
        return arrivals is not None

    def _run_block(self, group: Group, block: Block) -> None:
        for visit in self._visits:
            visit(group, block)
        if self.barriers.waiting:
            self.barriers.note_passing(group, block)
        value_of, undefined = group.__getitem__, self.batch.undefined
        for step in block.instructions:
            args = list(map(value_of, step.args))
            result = step.run(*args) if step.pure else step.run(group, *args)
            if undefined.marks:
                undefined.follow(group, step, args)
            if len(step.targets) == 1:
                group[step.targets[0]] = result
            elif step.targets:
                group.update(zip(step.targets, result, strict=True))
            for each in step.dead:
                group.pop(each, None)
        if block.barrier:
            self.barriers.arrive(group, block)
        elif block.condition is not None:
            if undefined.marks and block.site:
                undefined.use(group, undefined.of(group, block.condition), block.site)
            self._branch(group, block, group[block.condition])
        elif block.loop:
            self._go_round(group, block)
        elif block.successors:
            self.schedule(group, block.successors[0])
        else:
            self.barriers.leave(group)

    def _branch(self, group: Group, block: Block, taken: Any) -> None:
        yes, no = block.successors
        count = np.count_nonzero(taken) if taken.ndim else group.size * bool(taken)
        if count in (0, group.size):
            self.schedule(group, yes if count else no)
            return
        sides = group.split(np.ascontiguousarray(taken), yes.live, no.live)
        for observer in self.launch.observers:
            observer.diverge(group, block, sides)
        self.schedule(sides[0], yes)
        self.schedule(sides[1], no)

    def _go_round(self, group: Group, edge: Block) -> None:
        head, launch = edge.successors[0], self.launch
        for inner in [x for x in self.loops if head.position <= x.position < edge.position]:
            del self.loops[inner]
        # An atomic whose result matters and which changed nothing is a lock that is taken.
        gives_way = False
        if launch.polled:
            gives_way = any(head.position <= each <= edge.position for each in launch.polled)
            launch.polled.clear()
        if edge.loop == "while":
            progress = self.loops.get(edge)
            if progress is None or group.size < progress.lanes:
                progress = self.loops[edge] = _Progress(group.size)
            progress.trips += 1
            if progress.trips > launch.step_limit:
                limit = f"{launch.step_limit:,} trips, the step limit"
                self.give_up(edge, group, f"is still in this loop after {limit}")
            if progress.trips % _COMPARE_EVERY < 2:
                state = [launch.changes, group.lanes, *(group[each] for each in head.live)]
                if progress.state and all(map(np.array_equal, state, progress.state)):
                    progress.stuck_at, gives_way = launch.changes, True
                progress.state = state
            gives_way |= progress.trips % _TIME_SLICE == 0
        if gives_way:
            self.spinning.append((edge, group))
        else:
            self.schedule(group, head)
