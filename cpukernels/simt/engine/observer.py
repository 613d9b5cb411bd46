"""How counters and checks watch a launch. Execution knows none of them by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cpukernels.simt.engine.lanes import Batch, Group
from cpukernels.simt.engine.launch import Launch
from cpukernels.simt.engine.memory import Access
from cpukernels.simt.engine.result import Result
from cpukernels.simt.ir.program import Block, Instruction


class Observer:
    """Made once for each launch. Each method is an event, and does nothing unless overridden."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def visit(self, group: Group, block: Block) -> None:
        """These lanes are about to run a block."""

    def visits(self, counts: Any) -> None:
        """Blocks have run without those events. Each has a row: warps, lanes and split warps."""

    def diverge(self, group: Group, block: Block, sides: tuple[Group, Group]) -> None:
        """The branch that ends a block has split these lanes."""

    def access(self, access: Access) -> None:
        """A load, a store or an atomic has happened. Lanes out of bounds are left out."""

    def barrier(self, group: Group, step: Instruction, args: Sequence[Any]) -> None:
        """These lanes pass a barrier or a warp's collective operation, with these arguments."""

    def fence(self, group: Group, whole_device: bool) -> None:
        """These lanes pass a memory fence."""

    def retire(self, batch: Batch) -> None:
        """All threads of a batch have ended."""

    def finish(self, result: Result) -> None:
        """The launch is over."""
