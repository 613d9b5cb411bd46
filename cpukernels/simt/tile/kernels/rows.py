"""Softmax and layer norm. Each program holds one whole row, so memory is read and written once."""

# Triton reads a kernel's annotations, so they are not Python's types.
# ruff: noqa: ANN001, ANN201
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import numpy as np

import cpukernels.simt.tile as triton
import cpukernels.simt.tile.language as tl
from cpukernels.simt.tile.kernels.operands import floats

_LONGEST = 2**20  # the most elements in a tile


@triton.jit
def softmax_kernel(x, out, n, BLOCK: tl.constexpr):
    inside = tl.arange(0, BLOCK) < n
    i = tl.program_id(0) * n + tl.arange(0, BLOCK)
    row = tl.load(x + i, mask=inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + i, weights / tl.sum(weights, axis=0), mask=inside)


@triton.jit
def layer_norm_kernel(x, weight, bias, out, n, eps, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside = column < n
    i = tl.program_id(0) * n + column
    row = tl.load(x + i, mask=inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row, axis=0) / n, 0.0)
    y = centred * tl.rsqrt(tl.sum(centred * centred, axis=0) / n + eps)
    if weight is not None:
        y *= tl.load(weight + column, mask=inside)
    if bias is not None:
        y += tl.load(bias + column, mask=inside)
    tl.store(out + i, y, mask=inside)


def _rows(operator: str, x: Any) -> tuple[int, int]:
    """How many rows there are, and their length."""
    if x.ndim == 0 or x.shape[-1] > _LONGEST:
        raise ValueError(f"{operator}: expected rows of at most {_LONGEST}, got shape {x.shape}")
    return x.size // (x.shape[-1] or 1), x.shape[-1]


def softmax(x: Any, axis: int = -1) -> Any:
    """exp(x) / sum(exp(x)) along an axis."""
    x = np.ascontiguousarray(np.moveaxis(floats("softmax", x)[0], axis, -1))
    (rows, n), out = _rows("softmax", x), np.empty_like(x)
    softmax_kernel[(rows,)](x, out, n, BLOCK=triton.next_power_of_2(n or 1))
    return np.moveaxis(out, -1, axis)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis."""
    [x] = floats("layer_norm", x)
    (rows, n), out = _rows("layer_norm", x), np.empty_like(x)
    affine = [None if each is None else floats("layer_norm", each)[0] for each in (weight, bias)]
    for name, each in zip(("weight", "bias"), affine, strict=True):
        if each is not None and each.shape != (n,):
            raise ValueError(f"layer_norm: {name} has shape {each.shape}: expected {(n,)}")
    layer_norm_kernel[(rows,)](x, *affine, out, n, float(eps), BLOCK=triton.next_power_of_2(n or 1))
    return out
