"""Assertions, printing, and the promises that a kernel makes to Triton's compiler."""

from typing import Any

import numpy as np

from cpukernels.simt.engine.lanes import Group
from cpukernels.simt.ir.builder import Builder
from cpukernels.simt.ir.registry import Intrinsic
from cpukernels.simt.tile import dtypes
from cpukernels.simt.tile.operators import RULES
from cpukernels.simt.tile.tensor import Tensor, converted, expand, tensor


@Intrinsic
def static_assert(b: Builder, cond: Any, msg: str = "") -> None:
    if isinstance(cond, Tensor):
        raise TypeError(f"static_assert takes a constexpr, not {cond}")
    if not cond:
        raise ValueError(f"static assertion failed: {msg}")


@Intrinsic
def static_print(b: Builder, *values: Any) -> None:
    print(*values)


def _for_each_program(b: Builder, value: Any) -> Any:
    return expand(b, tensor(value), tensor(value).shape).number


@Intrinsic
def device_assert(b: Builder, cond: Any, msg: str = "") -> None:
    """Triton checks this only in its debug mode. Here it is always checked."""
    site = b.site

    def run(group: Group, holds: Any) -> None:
        if not holds.all():
            program = group.thread(int(np.argwhere(~holds)[0, 0]))
            raise AssertionError(f"{site.file}:{site.line}: {program}: {msg}\n    {site.text}")

    b.emit("assert", run, [_for_each_program(b, converted(b, cond, dtypes.int1))])


@Intrinsic
def assume(b: Builder, cond: Any) -> None:
    device_assert.rule(b, cond, "the assumption is false")


@Intrinsic
def device_print(b: Builder, prefix: str, *args: Any) -> None:
    if not isinstance(prefix, str):
        raise TypeError(f"the first thing to print must be a string, not {prefix!r}")

    def run(group: Group, *values: Any) -> None:
        for position in range(group.size):
            print(f"{group.thread(position)}: {prefix}", *(each[position] for each in values))

    b.emit("print", run, [_for_each_program(b, each) for each in args])


RULES[print] = device_print.rule
# These steer only the code that Triton generates. A program's accesses here are already in order.
multiple_of, max_contiguous, max_constancy = (
    Intrinsic(lambda b, input, values: input, name)
    for name in ("multiple_of", "max_contiguous", "max_constancy")
)
debug_barrier = Intrinsic(lambda b: None, "debug_barrier")
