"""Vector add and the activations. Each program takes one block of a flat array."""

# Triton reads a kernel's annotations, so they are not Python's types.
# ruff: noqa: ANN001, ANN201
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import numpy as np

import cpukernels.simt.tile as triton
import cpukernels.simt.tile.language as tl
from cpukernels.simt.tile.kernels.operands import floats


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    tl.store(out + i, tl.load(x + i, mask=inside) + tl.load(y + i, mask=inside), mask=inside)


@triton.jit
def activate(x, KIND: tl.constexpr):
    """x times a gate that rises from 0 to 1."""
    if KIND == "silu":
        gate = tl.sigmoid(x)
    elif KIND == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 sqrt(2 / pi)
        gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return x * gate


@triton.jit
def gelu_kernel(x, out, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    tl.store(out + i, activate(tl.load(x + i, mask=inside).to(tl.float32), KIND), mask=inside)


@triton.jit
def gated_kernel(gate, up, out, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """The activation never goes to memory: three arrays move instead of five."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    opened = activate(tl.load(gate + i, mask=inside).to(tl.float32), KIND)
    tl.store(out + i, opened * tl.load(up + i, mask=inside), mask=inside)


def _launch(operator: str, kernel: Any, *values: Any, **constants: Any) -> Any:
    arrays = [np.asarray(x, order="C") for x in np.broadcast_arrays(*floats(operator, *values))]
    out = np.empty_like(arrays[0])
    kernel[lambda meta: (triton.cdiv(out.size, meta["BLOCK"]),)](
        *arrays, out, out.size, BLOCK=1024, **constants
    )
    return out[()]


def _form(operator: str, approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"{operator}: approximate is {approximate!r}: expected 'none' or 'tanh'")
    return approximate


def add(x: Any, y: Any) -> Any:
    """x + y, broadcast."""
    return _launch("add", add_kernel, x, y)


def gelu(x: Any, approximate: str = "none") -> Any:
    """x times the normal distribution function of x, or its approximation by "tanh"."""
    return _launch("gelu", gelu_kernel, x, KIND=_form("gelu", approximate))


def geglu(gate: Any, up: Any, approximate: str = "none") -> Any:
    """gelu(gate) * up, broadcast."""
    return _launch("geglu", gated_kernel, gate, up, KIND=_form("geglu", approximate))


def swiglu(gate: Any, up: Any) -> Any:
    """gate * sigmoid(gate) * up, broadcast."""
    return _launch("swiglu", gated_kernel, gate, up, KIND="silu")
