"""Finding the plain reads that only guard an atomic, as in `if x > best[0]: atomic.max(...)`.

Such a read races with other threads' atomics, but a stale value costs only a needless atomic.
"""

import functools

from cpukernels.simt.ir.program import Block, Instruction, Number, Program, Site


@functools.lru_cache(maxsize=16)
def guarding_sites(program: Program) -> set[Site]:
    loads = (step for step in program.instructions() if step.name == "load")
    return {step.site for step in loads if _only_guards(program, step)}


def _only_guards(program: Program, load: Instruction) -> bool:
    derived: set[Number] = set(load.targets)
    while more := {
        target
        for step in program.instructions()
        if step.is_removable and derived.intersection(step.args)
        for target in step.targets
        if target not in derived
    }:
        derived |= more
    effects: list[Instruction | None] = [
        step
        for step in program.instructions()
        if not step.is_removable and derived.intersection(step.args)
    ]
    effects += (_first_write(program, x) for x in program.blocks if x.condition in derived)
    return bool(effects) and all(step and step.name.startswith("atomic") for step in effects)


def _first_write(program: Program, branch: Block) -> Instruction | None:
    """The first store or atomic that only one side of a branch leads to."""
    yes, no = ({side, *program.after(side)} for side in branch.successors)
    steps = (step for block in program.blocks if block in yes ^ no for step in block.steps())
    return next((step for step in steps if step.touches_memory and step.name != "load"), None)
