"""A product as the algorithms see it: sizes, element types and strides, but no data."""

from typing import Any, NamedTuple

from cpukernels.loops.axes import Axes, Axis, merge_axes, volume
from cpukernels.loops.matrix import Operand
from cpukernels.runtime.arrays import Result, broadcast_strides
from cpukernels.simd import ELEMENTS


def arithmetic_for(result: str, k: int) -> str:
    """The type to sum in. Integers wrap around, so a wider sum's low bits are right."""
    kind, size, register = ELEMENTS[result]
    if kind == "f":
        return register
    return "int64" if size == 8 or (kind == "b" and k >= 2**32) else "int32"


A, B, C, RESIDUAL = range(4)  # among the strides of a batch's axis


def batch_axes(shape: tuple[int, ...], *arrays: Any) -> Axes:
    """The fewest axes that cover a batch, given a (shape, strides) for each of its operands."""
    strides = (broadcast_strides(own, steps, len(shape)) for own, steps in arrays)
    return merge_axes(shape, *strides)


class Product(NamedTuple):
    """`c = activation(a @ b + bias + residual)`, with `a` m by k and `b` k by n, over a batch."""

    results: tuple[Result, ...]
    m: int
    n: int
    k: int
    element: str  # of the arithmetic
    a: Operand
    b: Operand
    c: Operand
    batch: Axes = ()
    bias: Operand | None = None
    residual: Operand | None = None
    activation: Any = None
    panel: int = 0  # `nr`, if `pack_linear` has packed B
    swapped: bool = False  # whether `a` and `b` stand for the caller's second and first array
    exotic: bool = False

    @property
    def items(self) -> int:
        return volume(self.batch)

    @property
    def flops(self) -> int:
        return 2 * self.items * self.m * self.n * self.k

    @property
    def bytes(self) -> int:
        def copies(which: int) -> int:
            return volume(axis for axis in self.batch if axis.strides[which])

        inputs = copies(A) * self.m * self.a.size + copies(B) * self.n * self.b.size
        output = self.items * self.m * self.n
        residual = self.residual.size if self.residual else 0
        bias = self.n * self.bias.size if self.bias else 0
        return self.k * inputs + output * (self.c.size + residual) + bias

    def transposed(self) -> "Product":
        """The same product as `c.T = b.T @ a.T`."""
        return self._replace(
            m=self.n,
            n=self.m,
            a=self.b.transposed(),
            b=self.a.transposed(),
            c=self.c.transposed(),
            batch=tuple(Axis(n, (b, a, *others)) for n, (a, b, *others) in self.batch),
            bias=self.bias and self.bias.transposed(),
            residual=self.residual and self.residual.transposed(),
            swapped=not self.swapped,
        )

    def folded(self) -> "Product":
        """Turn a batch that shares B into more rows, if the strides allow it."""
        if not self.batch or self.batch[-1].strides[B]:
            return self
        axis, m = self.batch[-1], self.m
        steps = {"a": axis.strides[A], "c": axis.strides[C]}
        steps |= {"residual": axis.strides[RESIDUAL]} if self.residual else {}
        taller = {}
        for name, step in steps.items():
            old = getattr(self, name)
            if m > 1 and step != m * old.row_stride:
                return self
            taller[name] = old if m > 1 else old._replace(row_stride=step)
        return self._replace(m=m * axis.extent, batch=self.batch[:-1], **taller)
