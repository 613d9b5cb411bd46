"""The rows of the table for `ladder.py`, and the epilogue that a rung lacks."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.loops.matrix import Matrix, Operand
from cpukernels.loops.rungs import Batch, Part, rung
from cpukernels.ops.matmul import ladder
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.ops.matmul.microkernel import Activate
from cpukernels.ops.matmul.product import RESIDUAL, A, B, C, Product
from cpukernels.ops.matmul.scalar import weight_is_not_packed
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team
from cpukernels.simd import ELEMENTS, Span, maximum, size_of, view


class _Activation(NamedTuple):
    relu: int
    routine: Activate
    size: int


@kernel
def _activate(_: Team, p: _Activation, c: Span) -> None:
    for i in range(p.size if p.relu else 0):
        c[i] = maximum(c[i], 0)
    if p.routine:
        p.routine(1, p.size, Matrix(view(c, "uint8"), 0, 0))


def start_sums(c: Array, bias: Array | None, residual: Array | None) -> None:
    """Fill `c` with what a rung is to add its products to."""
    if bias is None or residual is None:
        c[...] = next((each for each in (bias, residual) if each is not None), 0)
    else:
        np.add(bias, residual, out=c)


def activate(c: Array, activation: Any) -> None:
    """Apply an activation to the finished sums."""
    if activation is not None:
        element = c.dtype.name
        _activate.bind(_Activation(*activation_code(activation, element), c.size), [element])(c)


def _batch(p: Product, packs: bool = False) -> Batch:
    def part(x: Operand, which: int, *shape: int) -> Part:
        return Part(x.element, shape, [*(axis.strides[which] for axis in p.batch), *x[1:]])

    def call(multiply: Any, a: Array, b: Array, bias: Any, residual: Any, c: Array) -> None:
        start_sums(c, bias, residual)
        multiply(a, b, c)
        activate(c, p.activation)

    parts = (
        part(p.a, A, p.m, p.k),
        part(p.b, B, p.k, p.n),
        p.bias and Part(p.bias.element, [p.n], [0] * len(p.batch) + [p.bias.column_stride]),
        p.residual and part(p.residual, RESIDUAL, p.m, p.n),
        part(p.c, C, p.m, p.n),
    )
    element = p.element if _sums_floats(p) else "int64"  # whose low bits are right for any integer
    blocks = (ladder.MC + 2 * ladder.NC) * ladder.KC * size_of(element) * packs
    return Batch(call, element, [axis.extent for axis in p.batch], parts, p.flops, blocks)


def _sums_floats(p: Product) -> bool:
    return ELEMENTS[p.element].kind == "f"


def _floats_not_packed(p: Product) -> str | None:
    return weight_is_not_packed(p) if _sums_floats(p) else "it is compiled only for floats"


RUNGS = (
    rung("njit_packed", ladder.packed, partial(_batch, packs=True), 16, _floats_not_packed),
    rung("tiled", ladder.tiled, _batch, 8, _floats_not_packed),
    rung("blocked", ladder.blocked, _batch, 4, weight_is_not_packed),
    rung("naive", ladder.naive, _batch, 0.25, weight_is_not_packed),
)
