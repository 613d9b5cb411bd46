"""Branches, joins and loops, and the types that variables have after them.

As in Numba, each assignment makes a new variable, and types are unified only where paths join.
A loop is lowered again until the types at its head stop changing, so `acc = float32(0)` with
`acc += 0.5` in the body is float64 from the first trip.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cpukernels.simt.engine.undefined import Origin
from cpukernels.simt.frontend.errors import CompileError
from cpukernels.simt.ir.builder import (
    Builder,
    Conflict,
    Optional,
    Rule,
    constant,
    same_number,
    variable_for,
    zip_numbers,
)
from cpukernels.simt.ir.program import Block, Const, Number, Var

Names = dict[str, Any]


class Path(NamedTuple):
    """An unfinished block, and what the names mean at its end."""

    block: Block
    names: Names


@dataclass
class Loop:
    breaks: list[Path] = field(default_factory=list)
    continues: list[Path] = field(default_factory=list)


class Flow(Builder):
    def __init__(self, function: Any, rules: Mapping[Any, Rule]) -> None:
        super().__init__(function, rules)
        self.names: Names = {}
        self.reachable = True
        self.loops: list[Loop] = []
        # Reads of names that a later statement of an enclosing loop may yet turn out to set.
        self.unbound: list[CompileError] = []

    def leave(self) -> list[Path]:
        """End the current path, if there is one, so that it can be joined later."""
        paths = [Path(self.block, self.names)] if self.reachable else []
        self.reachable = False
        return paths

    def resume(self, paths: Sequence[Path]) -> None:
        """Go on from where all these paths meet."""
        self.reachable = bool(paths)
        if len(paths) == 1 and paths[0].block is self.program.blocks[-1]:
            self.block, self.names = paths[0].block, dict(paths[0].names)
        elif len(paths) == 1 and paths[0].block.position < 0:
            self.block, self.names = self.start(paths[0].block), dict(paths[0].names)
        elif paths:
            self.names = _merged([path.names for path in paths], _joined)
            join = self.start(Block())
            for path in paths:
                self._connect(path, join, self.names)

    def fork(self, condition: Number) -> tuple[list[Path], list[Path]]:
        """The paths on which the condition holds and fails. A constant leaves only one."""
        if isinstance(condition, Const):
            return (self.leave(), []) if condition.value else ([], self.leave())
        self.block.condition, self.block.site = condition, self.site
        self.block.successors = yes, no = Block(), Block()
        self.reachable = False
        return [Path(yes, self.names)], [Path(no, self.names)]

    def _connect(self, path: Path, target: Block, names: Names) -> None:
        if path.block.position < 0:
            # One side of a branch. Its block goes just before the join, to keep source order.
            self.program.blocks.insert(target.position, path.block)
            path.block.position, target.position = target.position, target.position + 1
        pairs: list[tuple[Var, Number]] = []

        def pair(mine: Number, theirs: Number) -> Number:
            if isinstance(mine, Var) and mine is not theirs:
                pairs.append((mine, theirs))
            return mine

        for name, value in names.items():
            if isinstance(value, Conflict):
                continue
            if name in path.names:
                zip_numbers(pair, value, _lifted(path.names[name], value))
            else:
                unset = functools.partial(self._unset, path.block, name)
                zip_numbers(pair, value, zip_numbers(unset, value))
        self.move(path.block, pairs)
        path.block.successors = (target,)

    def _unset(self, block: Block, name: str, like: Number) -> Number:
        """What a variable holds on a path that has not set it: 0, as in Numba, but undefined."""
        zero = like.dtype.type(0)
        origin = Origin("uninitialized", None, f"uses the variable {name}, which it has not set")

        def run(group: Any) -> Any:
            group.batch.undefined.produce(origin, group.size, slice(None))
            return zero

        current, self.block = self.block, block
        number = self.emit("unset", run, [], like.dtype, inert=True)
        self.block = current
        return number

    def loop(self, kind: str, assigned: Iterable[str], trip: Callable[[], list[Path]]) -> Loop:
        """Lower a loop. `trip` lowers its test and body, and returns the paths that fail the test.

        Afterwards the current path is the one that failed the test; the breaks are returned.
        """
        site, [entry] = self.site, self.leave()
        blocks, unbound = len(self.program.blocks), len(self.unbound)
        changing = set(assigned)
        carried = _merged([{k: v for k, v in entry.names.items() if k in changing}], variable_for)
        while True:
            del self.program.blocks[blocks:], self.unbound[unbound:]
            head = self.start(Block())
            self.names, self.reachable = entry.names | carried, True
            self.loops.append(Loop())
            finished = trip()
            loop = self.loops.pop()
            self.resume(self.leave() + loop.continues)
            back = self.leave()
            returning = [{k: v for k, v in p.names.items() if k in changing} for p in back]
            widened = _merged([carried, *returning], variable_for)
            if _same_types(carried, widened):
                break
            carried = widened
            self.retract(blocks)
        self.site = site
        self._connect(entry, head, carried)
        for path in back:
            self._connect(path, head, carried)
            path.block.loop, path.block.site = kind, site
        self.resume(finished)
        return loop

    def repeat(self, count: Number, body: Callable[[Number], None], *assigned: str) -> Loop:
        """Lower `for k in range(count): body(k)`, which may assign to these names."""
        trips = f"$trips{len(self.loops)}"
        self.names[trips] = constant(0)

        def trip() -> list[Path]:
            index = self.names[trips]
            going, finished = self.fork(self.apply(operator.lt, index, count))
            self.resume(going)
            self.names[trips] = self.apply(operator.add, index, constant(1))
            body(index)
            return finished

        return self.loop("for", [*assigned, trips], trip)

    def fold(self, sequence: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Lower `functools.reduce(combine, sequence)`, for an array or a range."""
        self.names["$total"] = self.apply(operator.getitem, sequence, constant(0))

        def body(index: Number) -> None:
            item = self.apply(
                operator.getitem, sequence, self.apply(operator.add, index, constant(1))
            )
            self.names["$total"] = combine(self.names["$total"], item)

        self.repeat(
            self.apply(operator.sub, self.apply(len, sequence), constant(1)), body, "$total"
        )
        return self.names.pop("$total")

    def retract(self, blocks: int) -> None:
        """Forget what refers to the blocks from this position on, before they are lowered again."""


def _joined(*numbers: Number) -> Number:
    same = all(same_number(numbers[0], each) for each in numbers[1:])
    return numbers[0] if same else variable_for(*numbers)


def _lifted(value: Any, like: Any) -> Any:
    """A value or None as an `Optional`, if `like` is one."""
    if not isinstance(like, Optional) or isinstance(value, Optional):
        return value
    if value is None:
        return Optional(constant(False), zip_numbers(lambda x: Const(x.dtype.type(0)), like.value))
    return Optional(constant(True), value)


def _as_optionals(values: list[Any]) -> list[Any]:
    some = next((each for each in values if each is not None), None)
    if some is None:
        return values
    like = some if isinstance(some, Optional) else Optional(constant(True), some)
    return [_lifted(each, like) for each in values]


def _merged(tables: Sequence[Names], merge: Callable[..., Number]) -> Names:
    merged = {}
    for name in {name: None for table in tables for name in table}:
        values = [table[name] for table in tables if name in table]
        conflicts = [each for each in values if isinstance(each, Conflict)]
        try:
            rule = merge if len(values) == len(tables) else variable_for
            if not conflicts and any(x is None or isinstance(x, Optional) for x in values):
                values = _as_optionals(values)
            merged[name] = conflicts[0] if conflicts else zip_numbers(rule, *values)
        except TypeError as error:
            merged[name] = Conflict(str(error))
    return merged


def _same_types(first: Names, second: Names) -> bool:
    same = [first.keys() == second.keys()]
    for name in first:
        if isinstance(second[name], Conflict | Optional) and (
            type(first[name]) is not type(second[name])
        ):
            same.append(False)
        elif isinstance(second[name], Conflict):
            continue
        else:
            zip_numbers(lambda x, y: same.append(x.dtype == y.dtype), first[name], second[name])
    return all(same)
