"""Following undefined values: unset memory, unset variables, masked loads and absent lanes.

Such a value is harmless if it is thrown away, as in the edge threads of most tiled kernels. It is
a finding once it reaches memory, an address, a vote or a branch.

Each undefined number carries a mark, and a defined one 0. Where marks meet, the largest wins:

    is an error << 62 | its origin's number << 48 | the index that was read
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.simt.ir.program import Instruction, Number, Site

DEFINED = np.int64(0)
_FRESH = "fresh"  # the key of what the running instruction has made undefined


class Origin(NamedTuple):
    """What made a value undefined."""

    kind: str  # of the finding
    site: Site | None  # None if only the use has a line
    deed: str  # it goes on from a thread's name; `{}` stands for the element
    severity: str = "error"
    array: str | None = None


def aligned(value: Any, rank: int) -> Any:
    """Give a value a tile's rank. New axes go after that of the lanes, as Triton broadcasts."""
    return value[:, *(None,) * (rank + 1 - value.ndim)] if value.ndim else value


def worst(marks: Sequence[Any]) -> Any:
    """The marks of an elementwise function of values with these marks."""
    rank = max((each.ndim for each in marks), default=0) - 1
    return functools.reduce(np.maximum, (aligned(each, rank) for each in marks), DEFINED)


def of_choice(args: Sequence[Any], marks: Sequence[Any]) -> Any:
    """The marks of `where(*args)`: the side that is not taken does not count."""
    rank = max(each.ndim for each in marks) - 1
    return worst([marks[0], np.where(*(aligned(x, rank) for x in (args[0], *marks[1:])))])


def of_logic(decisive: bool, args: Sequence[Any], marks: Sequence[Any]) -> Any:
    """The marks of `&` or `|` on truth values, which one defined and decisive side settles."""
    result = worst(marks)
    for value, mark in zip(args, marks, strict=True):
        settles = (value == decisive) & (mark == 0)
        result = np.where(aligned(settles, result.ndim - 1), DEFINED, result)
    return result


class Undefined:
    """The marks of one batch. While there are none, the engine does not call on it."""

    def __init__(self) -> None:
        # For a variable, a mark for each lane of the batch; for a local buffer, for each byte.
        self.marks: dict[Any, Any] = {}
        self.accesses: Sequence[Any] = ()  # of the running instruction, to arrays of threads
        self._origins: dict[tuple[Origin, tuple[int, ...]], int] = {}

    def produce(self, origin: Origin, size: int, positions: Any, index: Sequence[Any] = ()) -> None:
        """Make these of the running instruction's `size` results undefined."""
        radices = tuple(2 << int(np.abs(each).max()).bit_length() for each in index)
        number = self._origins.setdefault((origin, radices), len(self._origins) + 1)
        element = np.ravel_multi_index(index, radices, mode="wrap") if index else 0
        fresh = self.marks.setdefault(_FRESH, np.zeros(size, np.int64))
        fresh[positions] = (origin.severity == "error") << 62 | number << 48 | element

    def of(self, group: Any, number: Number) -> Any:
        marks = self.marks.get(number)
        return DEFINED if marks is None else marks if group.is_whole else marks[group.lanes]

    def assign(self, group: Any, number: Number, marks: Any) -> None:
        shape = (group.batch.size, *number.shape)
        marks = aligned(marks, len(number.shape))
        if not group.is_whole and (number in self.marks or marks.any()):
            whole = np.array(self.marks.get(number, np.broadcast_to(DEFINED, shape)))
            whole[group.lanes] = marks
            marks = whole
        if marks.any():
            self.marks[number] = np.broadcast_to(marks, shape)
        else:
            self.marks.pop(number, None)

    def follow(self, group: Any, step: Instruction, args: Sequence[Any]) -> None:
        """Pass marks through an instruction that has just run."""
        keys = self.marks.keys()
        if not step.touches_memory and keys.isdisjoint((_FRESH, *step.args, *step.targets)):
            return
        marks = self.flow(group, step, args, [self.of(group, each) for each in step.args])
        for target in step.targets:
            self.assign(group, target, marks)
        for each in step.dead:
            self.assign(group, each, DEFINED)

    def flow(self, group: Any, step: Instruction, args: Sequence[Any], marks: list[Any]) -> Any:
        """Report what an instruction uses, and return the marks of its results."""
        accesses, self.accesses = self.accesses, ()
        results = [self._through_local_memory(group, step, accesses, marks)]
        if (fresh := self.marks.pop(_FRESH, None)) is not None:
            results.append(fresh.reshape(group.size, *step.targets[0].shape))
        if any(each.ndim for each in marks):
            if step.spread or step.uses:
                shapes = ((group.size, *each.shape) for each in step.args)
                marks = list(map(np.broadcast_to, marks, shapes))
            if step.spread:
                results.append(step.spread(group, args, marks))
            elif step.is_removable:
                results.append(worst(marks))
            if not step.is_removable:
                used = step.uses(args, marks) if step.uses else worst(marks)
                self.use(group, used, step.site)
        return worst(results)

    def _through_local_memory(
        self, group: Any, step: Instruction, accesses: Sequence[Any], marks: list[Any]
    ) -> Any:
        """Let marks rest in local arrays, which are registers in all but name."""
        loaded: Any = DEFINED
        for access in accesses if step.touches_memory else ():  # else they are an earlier one's
            buffer, positions = access.buffer, access.positions
            if buffer.space != "local" or access.reference.count > 1:
                continue
            if step.name == "store" and (marks[-1].ndim or buffer in self.marks):
                if buffer not in self.marks:
                    self.marks[buffer] = np.zeros(len(buffer.data), np.int64)
                marks[-1] = np.array(group.spread(marks[-1]))
                self.marks[buffer][access.address] = marks[-1][positions]
                marks[-1][positions] = DEFINED
            elif step.name == "load" and buffer in self.marks:
                loaded = group.spread(loaded)
                loaded[positions] = self.marks[buffer][access.address]
        return loaded

    def use(self, group: Any, marks: Any, site: Site) -> None:
        """Report the undefined values that have an effect on this line."""
        if not marks.any():
            return
        marks = marks.reshape(group.size, -1)
        for source in np.unique(marks[marks != 0] >> 48).tolist():
            origin, radices = list(self._origins)[source % 2**14 - 1]
            hits = marks >> 48 == source
            digits = np.unravel_index(marks[hits][0] % 2**48, radices) if radices else ()
            index = tuple(int(k - n * (2 * k >= n)) for k, n in zip(digits, radices, strict=True))
            deed = origin.deed.format(f"{origin.array}{list(index) or ''}")
            group.batch.launch.find(
                origin.kind,
                origin.site or site,
                f"{deed}, and uses it on line {site.line}" if origin.site else deed,
                group.batch.first_thread + group.lanes[hits.any(axis=1)],
                other=origin.site and site,
                count=int(hits.sum()),
                severity=origin.severity,
                array=origin.array,
                index=index or None,
            )
