"""Assertions, printing, and the promises that a kernel makes to Triton's compiler."""

import operator
from typing import Any

import numpy as np

from cpukernels.simt.engine.lanes import Group
from cpukernels.simt.ir.builder import Builder, numbers_in, shown
from cpukernels.simt.ir.registry import Intrinsic
from cpukernels.simt.tile import dtypes
from cpukernels.simt.tile.operators import RULES
from cpukernels.simt.tile.tensor import Tensor, converted, expand, tensor


class StaticAssertionError(ValueError):
    """The autotuner passes over a configuration that causes this."""


@Intrinsic
def static_assert(b: Builder, cond: Any, msg: str = "") -> None:
    if isinstance(cond, Tensor):
        raise TypeError(f"static_assert takes a constexpr, not {cond}")
    if not cond:
        raise StaticAssertionError(f"static assertion failed: {msg}")


@Intrinsic
def static_print(b: Builder, *values: Any, **options: Any) -> None:
    print(*values, **options)


def _for_each_program(b: Builder, value: Any) -> Any:
    return expand(b, tensor(value), tensor(value).shape).number


@Intrinsic
def device_assert(b: Builder, cond: Any, msg: str = "", mask: Any = None) -> None:
    """Triton checks this only in its debug mode. Here it is always checked."""
    site, cond = b.site, converted(b, cond, dtypes.int1)
    if mask is not None:
        cond = b.apply(operator.or_, b.apply(operator.invert, tensor(mask)), cond)

    def run(group: Group, holds: Any) -> None:
        if not holds.all():
            program = group.thread(int(np.argwhere(~holds)[0, 0]))
            raise AssertionError(f"{site.file}:{site.line}: {program}: {msg}\n    {site.text}")

    b.emit("assert", run, [_for_each_program(b, cond)])


@Intrinsic
def assume(b: Builder, cond: Any) -> None:
    device_assert.rule(b, cond, "the assumption is false")


def _print(b: Builder, *args: Any, hex: bool = False, **options: Any) -> None:
    """Print a line for each program. As in Triton's interpreter, any value may come first."""

    def run(group: Group, *values: Any) -> None:
        with np.printoptions(formatter={"int": "{:#x}".format} if hex else None):
            for position in range(group.size):
                print(f"{group.thread(position)}:", *shown(args, group, position), **options)

    b.emit("print", run, numbers_in(args))


device_print, RULES[print] = Intrinsic(_print, "device_print"), _print
# These steer only the code that Triton generates. A program's accesses here are already in order.
multiple_of, max_contiguous, max_constancy = (
    Intrinsic(lambda b, input, values: input, name)
    for name in ("multiple_of", "max_contiguous", "max_constancy")
)
debug_barrier = Intrinsic(lambda b: None, "debug_barrier")
condition = Intrinsic(lambda b, arg1, disable_licm=False: arg1, "condition")
