"""A kernel after lowering: flat blocks of typed instructions, in source order.

Only numbers exist at run time. Tuples, arrays and ranges are taken apart while lowering, and
functions, modules, dtypes, strings and None are known by then and stand for themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

DType = np.dtype[Any]
BOOKKEEPING = ("move", "fill", "unset", "line", "breakpoint")  # instructions that no GPU would run


class Site(NamedTuple):
    """A source line."""

    file: str
    line: int
    text: str
    anchor: int  # the line in the kernel's own file that leads here
    caller: Site | None = None  # the call that this function was inlined at
    arguments: tuple[tuple[str, str], ...] = ()  # its parameters, and the caller's text for each

    def chain(self) -> list[Site]:
        """This line, and the calls that lead to it, innermost first."""
        return [self, *self.caller.chain()] if self.caller else [self]


class Number:
    """A number in each lane, or a tile of them.

    At run time it is an array whose first axis is the lanes, or a NumPy scalar if all lanes agree.
    Nothing changes such an array in place, so that they can be shared.
    """

    def __init__(self, dtype: Any, shape: tuple[int, ...] = ()) -> None:
        self.dtype: DType = np.dtype(dtype)
        self.shape = shape

    @property
    def type_name(self) -> str:
        return f"{self.dtype}{list(self.shape) or ''}"


class Var(Number):
    """The result of one instruction, or of one move on each path into a join."""


class Const(Number):
    def __init__(self, value: np.generic) -> None:
        super().__init__(value.dtype)
        self.value: Any = value


@dataclass(eq=False, slots=True)
class Instruction:
    name: str
    run: Callable[..., Any]  # takes the group of lanes, unless pure, and then the arguments
    args: tuple[Number, ...]
    targets: tuple[Var, ...]
    site: Site
    pure: bool = False
    flops: int = 0  # for each lane
    scope: str = ""  # who must meet here: "warp" (the first argument is the mask), "block", "grid"
    dead: tuple[Number, ...] = ()  # never read after this
    is_vector: bool = False  # an access to several elements at once
    inert: bool = False  # it takes the group, yet has no effect but its results
    # For undefined values, if the instruction is not elementwise. See engine/undefined.py.
    spread: Callable[..., Any] | None = None  # (group, args, marks) to the results' marks
    uses: Callable[..., Any] | None = None  # (args, marks) to the marks that have an effect

    @property
    def is_removable(self) -> bool:
        return self.pure or self.inert

    @property
    def touches_memory(self) -> bool:
        return self.name.partition(".")[0] in ("load", "store", "atomic")


@dataclass(eq=False)
class Block:
    """Instructions, perhaps a barrier, and then a jump, a branch or (with no successor) the end."""

    position: int = -1
    instructions: list[Instruction] = field(default_factory=list)
    barrier: Instruction | None = None
    condition: Number | None = None  # true leads to the first successor
    successors: tuple[Block, ...] = ()
    site: Site | None = None  # of the branch or the back edge
    loop: str = ""  # "for" or "while", on the one block that jumps back to the loop's head
    live: frozenset[Number] = frozenset()  # on entry

    def steps(self) -> list[Instruction]:
        return [*self.instructions, self.barrier] if self.barrier else self.instructions

    def only_jumps(self) -> bool:
        return len(self.successors) == 1 and not self.steps() and not self.loop


class Allocation(NamedTuple):
    """Memory that the kernel declares or is given. Its place in `Program.memory` is its number."""

    space: str  # "global", "shared", "local" or "constant"
    nbytes: int = 0  # for each block or thread; 0 for an argument and for dynamic shared memory
    content: Any = None  # the buffer of a constant array, or of a device array that is a global
    row_bytes: int = 0  # of a shared array with several axes, as it is declared


@dataclass(eq=False)
class Program:
    function: Any
    warp_size: int = 32
    parameters: list[Var] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    memory: list[Allocation] = field(default_factory=list)
    written: set[int | None] = field(default_factory=set)  # None: one that is chosen at run time
    _after: dict[Block, set[Block]] = field(default_factory=dict)

    def after(self, start: Block) -> set[Block]:
        """The blocks that a lane can reach from this one, but for those of a loop's next trip."""
        if start not in self._after:
            reached = self._after[start] = set(start.successors)
            for block in self.blocks[start.position + 1 :]:
                if block in reached and not block.loop:
                    reached.update(block.successors)
                elif block in reached:
                    body = self.blocks[block.successors[0].position : block.position]
                    exits = (x for each in body for x in each.successors)
                    reached.update(x for x in exits if x.position > block.position)
        return self._after[start]

    def instructions(self) -> Iterator[Instruction]:
        for block in self.blocks:
            yield from block.steps()

    def bytes_in(self, space: str) -> int:
        """What the kernel declares, for each block (shared) or each thread (local)."""
        return sum(each.nbytes for each in self.memory if each.space == space)

    def finish(self) -> None:
        """Drop the arithmetic that nothing needs, and mark where each value dies."""
        changed = True
        while changed:
            changed = False
            for block in reversed(self.blocks):
                live = _sweep(block)[0]
                changed |= live != block.live
                block.live = live
        for block in self.blocks:
            block.instructions = [each for each in _sweep(block)[1] if each is not block.barrier]
        for block in reversed(self.blocks):
            block.successors = tuple(
                each.successors[0] if each.only_jumps() else each for each in block.successors
            )

    def __str__(self) -> str:
        names: dict[Number, str] = {}

        def name(each: Number) -> str:
            if isinstance(each, Const):
                return str(each.value)
            return names.setdefault(each, f"%{len(names)}")

        lines = [f"{self.function.__name__}({', '.join(map(name, self.parameters))})"]
        for block in self.blocks:
            lines.append(f"{block.position}:")
            for step in block.steps():
                targets = ", ".join(f"{name(each)}: {each.type_name}" for each in step.targets)
                call = f"{step.name}({', '.join(map(name, step.args))})"
                lines.append(f"    {targets}{' = ' * bool(targets)}{call}  # {step.site.line}")
            test = f" if {name(block.condition)} else " if block.condition else ""
            lines.append(f"    -> {test.join(str(s.position) for s in block.successors) or 'end'}")
        return "\n".join(lines)


def _sweep(block: Block) -> tuple[frozenset[Number], list[Instruction]]:
    """Walk a block backwards: what is live on entry, and which instructions are needed."""
    live = {each for successor in block.successors for each in successor.live}
    if isinstance(block.condition, Var):
        live.add(block.condition)
    needed = []
    for step in reversed(block.steps()):
        if not step.is_removable or live.intersection(step.targets):
            read = {each for each in step.args if isinstance(each, Var)}
            step.dead = tuple(read.union(step.targets) - live)
            live = live.difference(step.targets) | read
            needed.append(step)
    return frozenset(live), needed[::-1]
