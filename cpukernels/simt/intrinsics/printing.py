"""`print` in a kernel: one line for each thread, as the GPU's printf would give."""

from typing import Any

import numpy as np

from cpukernels.simt.ir.builder import Builder, known, numbers_in, shown
from cpukernels.simt.ir.promotion import BFLOAT16
from cpukernels.simt.ir.registry import implements


def _as_printf(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(each.item() if isinstance(each, np.number) else each for each in value)
    is_float = isinstance(value, np.floating | BFLOAT16.type)
    return f"{float(value):f}" if is_float else value


@implements(print)
def _print(b: Builder, *args: Any, sep: str = " ", end: str = "\n", flush: Any = False) -> None:
    """Arrays, tuples and f-strings are for debugging here: Numba refuses them."""
    options = {"sep": known(sep, "sep"), "end": known(end, "end"), "flush": known(flush, "flush")}

    def run(group: Any, *values: Any) -> None:
        for position in range(group.size):
            print(*map(_as_printf, shown(args, group, position)), **options)

    b.emit("print", run, numbers_in(args))
