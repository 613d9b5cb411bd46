"""A product as the algorithms see it: sizes, element types and strides, but no data."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from cpukernels.dispatch.cost import coarse, rounded
from cpukernels.loops.axes import Axes, Axis, merge_axes, volume
from cpukernels.loops.matrix import Operand, operand
from cpukernels.runtime.arrays import Result, broadcast_strides, element_of
from cpukernels.runtime.cached import cached_property
from cpukernels.simd import CACHE_LINE, ELEMENTS, TARGET
from cpukernels.simd.pages import PAGE

_EXACT = 16  # up to here, it matters much which tile divides a side
_ALIGNMENTS = sorted({TARGET.vector_bytes, CACHE_LINE, PAGE // 2, PAGE})  # that strategies ask for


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


def _nominal_side(n: int, rounding: Callable[[int], int]) -> int:
    """Round a side of C, but leave it ragged: 63 columns cost much more than 64."""
    if n <= _EXACT:
        return operator.index(n)
    near = rounding(n)
    return near if n == near else near - 1


def _alignment(stride: int) -> int:
    found = 1
    for each in _ALIGNMENTS:
        if stride % each:
            break
        found = each
    return found


def _nominal_stride(stride: int) -> int:
    """Round a stride, but leave it no better aligned."""
    if stride < 0:
        return -_nominal_stride(-stride)
    if (near := rounded(stride)) <= _EXACT:
        return near
    alignment = _alignment(stride)
    return near if _alignment(near) == alignment else near - alignment


def _nominal_input(x: Operand) -> Operand:
    return Operand(x.element, _nominal_stride(x.row_stride), _nominal_stride(x.column_stride))


def _nominal_output(x: Operand) -> Operand:
    """Of C, a bias or a residual, only this counts: whether a stride is 0, an item, or neither."""
    steps = (x.size if step == x.size else PAGE if step else 0 for step in x[1:])
    return Operand(x.element, *steps)


class _Fields(NamedTuple):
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
    start_together: bool = False  # whether `a` and `b` begin at the same address


class Product(_Fields):
    """`c = activation(a @ b + bias + residual)`, with `a` m by k and `b` k by n, over a batch."""

    @cached_property
    def nominal(self) -> "Product":
        """The product that is planned in place of all those of about this size.

        No side is shorter, and just the same axes are contiguous, so its strategies serve them all.
        Rows vary most from call to call, and so take the longest steps.
        """
        return self._replace(
            results=(),
            m=_nominal_side(self.m, coarse),
            n=_nominal_side(self.n, rounded),
            k=rounded(self.k),
            a=_nominal_input(self.a),
            b=_nominal_input(self.b),
            c=_nominal_output(self.c),
            batch=self.batch and (Axis(coarse(self.items), (PAGE,) * 4),),
            bias=self.bias and _nominal_output(self.bias),
            residual=self.residual and _nominal_output(self.residual),
        )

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


def product_of(
    results: tuple[Result, ...], a: Any, b: Any, c: Any, loop: str | None, together: bool = False
) -> Product:
    """Describe `c = a @ b` for arrays of two axes or more, multiplied as the element `loop`."""
    elements = [*(element_of(x.dtype) for x in (a, b, c)), loop]
    *names, loop = (each or "uint8" for each in elements)
    pairs = zip(names, (a, b, c), strict=True)
    x, y, z = (operand(name, *w.shape[-2:], *w.strides[-2:]) for name, w in pairs)
    batches = ((x.shape[:-2], x.strides[:-2]) for x in (a, b, c))
    (m, k), n, batch = a.shape[-2:], b.shape[-1], batch_axes(c.shape[:-2], *batches, ((), ()))
    p = Product(results, m, n, k, arithmetic_for(loop, k), x, y, z, batch)
    return p._replace(exotic=None in elements, start_together=together).folded()
