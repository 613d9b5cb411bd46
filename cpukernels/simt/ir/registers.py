"""An estimate of a thread's registers, from the values that are live at once.

The real count is the compiler's choice: it unrolls loops, and spends registers on early loads.
"""

import enum
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from cpukernels.simt.ir.program import Const, Instruction, Number, Program

_MOST_UNROLLED_BYTES = 512  # a larger local array is taken to stay in memory
_MOST_IN_FLIGHT = 24  # global accesses, each of which holds a register
_INDEXING = ("wrap", "index")  # arithmetic that checks an index, of a tuple and of a view


class Scope(enum.IntEnum):
    """What a value depends on."""

    CONSTANT = 0  # constants alone, as a loop's counter does: unrolling folds it away
    BLOCK = 1  # the arguments or the block's place: a warp keeps one copy
    THREAD = 2


@functools.lru_cache(maxsize=16)
def scopes(program: Program) -> Mapping[Number, Scope]:
    found: dict[Number, Scope] = defaultdict(lambda: Scope.CONSTANT)
    found.update(dict.fromkeys(program.parameters, Scope.BLOCK))
    changed = True
    while changed:
        changed = False
        for step in program.instructions():
            if step.pure or step.name in (*_INDEXING, "unset"):
                scope = max((found[each] for each in step.args), default=Scope.CONSTANT)
            else:
                scope = Scope.BLOCK if step.name.startswith(("block", "grid")) else Scope.THREAD
            for target in step.targets:
                if scope > found[target]:
                    found[target], changed = scope, True
    return found


def space_of(program: Program, step: Instruction) -> str:
    """The memory that an instruction touches, or "". One chosen at run time counts as global."""
    if not step.touches_memory:
        return ""
    buffer = step.args[0]
    return program.memory[int(buffer.value)].space if isinstance(buffer, Const) else "global"


def is_unrolled(program: Program, step: Instruction) -> bool:
    """Whether an instruction is gone once loops unroll and small local arrays are registers."""
    if step.pure or step.name in (*_INDEXING, "require"):
        deciding = step.args[:1] if step.name == "select" else step.args
        return all(scopes(program)[each] == Scope.CONSTANT for each in deciding)
    return space_of(program, step) == "local" and _local_words(program) > 0


def _local_words(program: Program) -> int:
    nbytes = program.bytes_in("local")
    return nbytes // 4 if nbytes <= _MOST_UNROLLED_BYTES else 0


def _peak_words(program: Program, scope: Scope) -> int:
    """The most 32-bit words of this scope that are live at once. Truth values have their own."""
    scope_of, peak = scopes(program), 0

    def words(values: Iterable[Number]) -> int:
        mine = (each for each in values if scope_of[each] == scope and each.dtype.kind != "b")
        return sum(-(-each.dtype.itemsize // 4) for each in mine)

    for block in program.blocks:
        live = set(block.live)
        for step in block.steps():
            live.update(step.targets)
            peak = max(peak, words(live))
            live.difference_update(step.dead)
    return peak


@functools.lru_cache(maxsize=16)
def estimate_registers(program: Program) -> int:
    """Estimate a thread's registers.

    The weights are fitted to what numba-cuda gives the recorded kernels on an H100.
    """
    accesses = sum(space_of(program, step) == "global" for step in program.instructions())
    unrolled = _peak_words(program, Scope.CONSTANT) + _local_words(program)
    own = _peak_words(program, Scope.THREAD)
    return 4 + own + 3 * unrolled // 2 + min(accesses, _MOST_IN_FLIGHT)
