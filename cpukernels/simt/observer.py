"""How counters and checks watch a launch. Execution knows none of them by name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cpukernels.runtime.compiled import Native

if TYPE_CHECKING:
    from cpukernels.simt.lanes import Batch, Group
    from cpukernels.simt.launch import Launch
    from cpukernels.simt.memory import Access
    from cpukernels.simt.program import Block, Instruction
    from cpukernels.simt.report import Report


class Observer:
    """Made once for each launch. Each method is an event, and does nothing unless overridden."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def visit(self, group: Group, block: Block) -> None:
        """These lanes are about to run a block."""

    def diverge(self, group: Group, block: Block, sides: tuple[Group, Group]) -> None:
        """The branch that ends a block has split these lanes."""

    def access(self, access: Access) -> None:
        """A load, a store or an atomic has happened. Lanes out of bounds are left out."""

    def meet(self, group: Group, step: Instruction, args: Sequence[Any]) -> None:
        """These lanes pass a barrier or a warp's collective operation, with these arguments."""

    def fence(self, group: Group, whole_device: bool) -> None:
        """These lanes pass a memory fence."""

    def retire(self, batch: Batch) -> None:
        """All threads of a batch have ended."""

    def finish(self, report: Report) -> None:
        """The launch is over."""


OBSERVERS: list[type[Observer]] = []


def observes(kind: type[Observer]) -> type[Observer]:
    """Have an observer watch every launch."""
    OBSERVERS.append(kind)
    return kind


def native(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop over lanes, and keep it on disk. It takes integers and C-contiguous arrays.

    The arrays arrive flat, and nothing is checked.
    """
    compiled = Native(function, holds_gil=True)

    @functools.cache
    def entry_point(*dtypes: Any) -> Callable[..., Any]:
        return compiled.entry_point(*(int if x is None else x.name for x in dtypes))

    def call(*args: Any) -> Any:
        return entry_point(*[x.dtype if type(x) is np.ndarray else None for x in args])(*args)

    return call
