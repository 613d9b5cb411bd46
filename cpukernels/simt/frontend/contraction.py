"""Fused multiply-add, and where the GPU's compiler makes one of `x * y + z`."""

import functools
from collections import Counter
from typing import Any

import numpy as np

from cpukernels.simd import TARGET, Span, fma
from cpukernels.simt.engine.native import native
from cpukernels.simt.ir.builder import convert
from cpukernels.simt.ir.program import Instruction, Number, Program


def contract(program: Program) -> None:
    """Fuse each product whose only use is a sum or a difference in the same block."""
    steps = (step for step in program.instructions() if step.name not in ("line", "breakpoint"))
    uses = Counter(each for step in steps for each in step.args)
    for block in program.blocks:
        products: dict[Number, Instruction] = {}
        for step in block.instructions:
            if step.name not in ("mul", "add", "sub") or not step.pure:
                continue
            [target] = step.targets
            if target.dtype.kind != "f" or target.shape:
                continue
            if step.name == "mul":
                if uses[target] == 1:
                    products[target] = step
            elif sides := [k for k, each in enumerate(step.args) if each in products]:
                side = sides[0]
                step.run = functools.partial(
                    _signed, step.name == "sub" and side == 1, step.name == "sub" and side == 0
                )
                step.args = (*products[step.args[side]].args, step.args[1 - side])
                step.name, step.flops = "fma", 2


def _signed(minus_product: bool, minus_term: bool, x: Any, y: Any, z: Any) -> Any:
    return fused_multiply_add(-x if minus_product else x, y, -z if minus_term else z)


@native
def _multiply_add(x: Span, y: Span, z: Span, out: Span, count: int) -> None:
    for i in range(count):
        out[i] = fma(x[i], y[i], z[i])


def fused_multiply_add(x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, rounded once."""
    if not TARGET.has_fma or x.dtype.itemsize == 2:
        return emulated_multiply_add(x, y, z)
    out = np.empty(x.shape or y.shape or z.shape, x.dtype)
    operands = (np.ascontiguousarray(v) if v.ndim else np.full(out.size, v) for v in (x, y, z))
    _multiply_add(*operands, out, out.size)
    return out[()]


def _two_sum(x: Any, y: Any) -> tuple[Any, Any]:
    total = x + y
    rest = total - x
    return total, (x - (total - rest)) + (y - rest)


def _add_to_odd(x: Any, y: Any) -> Any:
    """A float64 sum whose last bit says whether it is inexact, so that it can be rounded again."""
    total, error = _two_sum(x, y)
    nudge = (error != 0) & np.isfinite(error) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)[()]


def emulated_multiply_add(x: Any, y: Any, z: Any) -> Any:
    """The same from sums and products whose errors are kept, for a CPU without FMA."""
    if x.dtype != np.float64:  # the product is exact in float64
        wide_x, wide_y, wide_z = (each.astype(np.float64) for each in (x, y, z))
        return convert(_add_to_odd(wide_x * wide_y, wide_z), x.dtype)
    product = x * y
    x1, y1 = (each * (2.0**27 + 1) - (each * (2.0**27 + 1) - each) for each in (x, y))
    x2, y2 = x - x1, y - y1
    low = x2 * y2 - (((product - x1 * y1) - x2 * y1) - x1 * y2)
    high, middle = _two_sum(z, product)
    rest = _add_to_odd(middle, low)
    return np.where(np.isfinite(rest) & (rest != 0), high + rest, product + z)[()]
