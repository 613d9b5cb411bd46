"""A contraction as products of two operands at a time.

In `bhqd,bhkd->bhqk`, each label has a part in a batched matrix product:

    b, h    in both operands and the result     the batch
    q; k    in one operand and the result       the rows; the columns
    d       in both operands only               the inner dimension

`matmul` takes any strides, so no operand is transposed first. It needs only that the labels of one
part merge into one axis. Where rows, columns or the axes of a dot product do not, `strided` moves
the surplus to the batch, and `merged` copies. A diagonal is a stride, and a sum within one operand
is a product with ones.
"""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.ops.contract.subscripts import Labels
from cpukernels.ops.matmul.api import ALGORITHMS, problem_of
from cpukernels.ops.matmul.complexes import PARTS
from cpukernels.ops.move.steps import Placed, Steps, repeated
from cpukernels.runtime.arrays import Result, element_of
from cpukernels.simd import ELEMENTS


class Tensor(NamedTuple):
    """An array with another label for each axis."""

    labels: Labels
    array: Placed

    def axis(self, label: Any) -> tuple[int, int]:
        """A label's extent and stride."""
        return self.array.axes[self.labels.index(label)]

    def groups(self, *groups: Iterable[Any]) -> list[list[int]]:
        """The axes that have these labels. A label that it lacks is left out."""
        return [[self.labels.index(x) for x in each if x in self.labels] for each in groups]

    def by_stride(self, labels: Iterable[Any]) -> list[Any]:
        """Labels from the outermost in memory to the innermost."""
        return sorted(labels, key=lambda label: -abs(self.axis(label)[1]))


def tensor(labels: Labels, x: Placed) -> Tensor:
    """Drop the axes of length 1, which may broadcast, and take the diagonal of equal labels."""
    axes: dict[Any, tuple[int, int]] = {}
    for label, (extent, stride) in zip(labels, x.axes, strict=True):
        if extent != 1:
            axes[label] = extent, stride + axes.get(label, (0, 0))[1]
    return Tensor(tuple(axes), x.view(axes.values()))


class Contraction(NamedTuple):
    """The result is the sum of the operands' product, over the labels that it lacks."""

    results: tuple[Result, ...]
    operands: tuple[Tensor, ...]
    output: Tensor
    extents: dict[Any, int]
    path: Sequence[Sequence[int]]  # each step takes these operands, and appends their product
    start_together: bool  # whether the first two operands begin at the same address
    exotic: bool
    fallback: Callable[..., Any]  # of the operands

    @property
    def flops(self) -> int:
        left, total = [set(x.labels) for x in self.operands], 0
        for step in self.path:
            labels = set().union(*(left.pop(i) for i in sorted(step, reverse=True)))
            total += len(step) * math.prod(n for x, n in self.extents.items() if x in labels)
            left.append(labels & set(self.output.labels).union(*left))
        return total

    @property
    def bytes(self) -> int:
        return sum(x.array.nbytes for x in (*self.operands, self.output))


def find_path(operands: Sequence[Tensor], output: Tensor, search: str) -> list[Any]:
    """Choose the order of the products. NumPy's search looks only at the shapes."""
    numbers = list(dict.fromkeys(label for x in operands for label in x.labels))
    if len(operands) < 3 or len(numbers) > 52 or not all(x.array.size for x in operands):
        return [range(len(operands))]
    given: list[Any] = []
    for x in operands:
        given += np.broadcast_to(False, x.array.shape), [*map(numbers.index, x.labels)]
    wanted = [*map(numbers.index, output.labels)]
    return np.einsum_path(*given, wanted, optimize=(search, sys.maxsize))[0][1:]


def _longest_run(labels: Sequence[Any], *tensors: Tensor) -> list[Any]:
    """The neighbouring labels that merge in all these tensors, and so make the best matrix axis."""
    runs: list[list[Any]] = [[]]
    for label in labels:
        joined = [*runs[-1], label]
        if all(x.array.merged(x.groups(joined)) is not None for x in tensors):
            runs[-1] = joined
        else:
            runs.append([label])

    def worth(run: list[Any]) -> Any:
        """A contiguous axis has to be one of the matrix's."""
        contiguous = sum(x.axis(run[-1])[1] == x.array.itemsize for x in tensors) if run else 0
        return contiguous, math.prod(tensors[0].axis(label)[0] for label in run)

    return max(runs, key=worth)


class _Writer(NamedTuple):
    """Lists the steps of one contraction."""

    p: Contraction
    steps: Steps
    copies: bool  # whether all rows, and all columns, are made to merge

    def loop_dtype(self, *tensors: Tensor) -> np.dtype[Any]:
        """The type to multiply these in. 16-bit floats are rounded only at the very end."""
        dtype = self.p.results[0].dtype
        if dtype.kind == "c":
            return dtype if any(x.array.dtype.kind == "c" for x in tensors) else PARTS[dtype.name]
        kind, _, register = ELEMENTS[element_of(dtype) or ""]
        return np.dtype(register) if kind == "f" else dtype

    def multiply(self, x: Tensor, y: Tensor, kept: set[Any], z: Tensor | None) -> Tensor:
        """Sum `x * y` over the shared labels that are not kept, into `z` or a new tensor."""
        steps, dtype, shared = self.steps, self.loop_dtype(x, y), set(x.labels) & set(y.labels)
        larger = x if x.array.size >= y.array.size or not any(y.array.strides) else y
        inner = larger.by_stride(i for i in x.labels if i in shared and i not in kept)
        rows, columns = (t.by_stride(i for i in t.labels if i not in shared) for t in (x, y))
        batch = larger.by_stride(i for i in x.labels if i in shared and i in kept)
        if not (self.copies or rows or columns) and (run := _longest_run(inner, x, y)) != inner:
            return self.summed(self.multiply(x, y, shared - set(run), None), kept, z)
        if z is None:
            labels = (*batch, *rows, *columns)
            z = Tensor(labels, steps.new([self.p.extents[i] for i in labels], dtype))
        if batch and not inner and not (rows and columns):  # elementwise: all is batch
            rows, columns = [], []
        elif not self.copies:
            rows, columns = _longest_run(rows, x, z), _longest_run(columns, y, z)
        items = [[i] for i in z.by_stride(i for i in z.labels if i not in (*rows, *columns))]
        a = steps.reading(x.array, x.groups(*items, rows, inner))
        b = steps.reading(y.array, y.groups(*items, inner, columns))
        together = self.p.start_together and all(type(t.slot.base) is int for t in (a, b))

        def write(c: Placed) -> None:
            results = (Result(c.shape, c.dtype, c.strides),)
            product = problem_of(results, a, b, c, dtype, together)
            steps.run("matmul", ALGORITHMS, product, a, b, None, None, c)

        steps.writing(z.array, z.groups(*items, rows, columns), write)
        return z

    def summed(self, x: Tensor, kept: set[Any], z: Tensor | None = None) -> Tensor:
        """Sum over the labels that are not kept, as many at a time as merge."""
        while surplus := x.by_stride(i for i in x.labels if i not in kept):
            run, dtype = _longest_run(surplus, x), self.loop_dtype()
            ones = Tensor(tuple(run), repeated(1, [self.p.extents[i] for i in run], dtype))
            x = self.multiply(x, ones, set(x.labels) - set(run), z if run == surplus else None)
        if z is not None and x is not z:
            self.steps.copy(x.array.view(map(x.axis, z.labels)), z.array)
        return x


def contract(copies: bool, p: Contraction, steps: Steps) -> None:
    """List the steps along the path."""
    writer, left, output = _Writer(p, steps, copies), list(p.operands), p.output
    if not all(x.array.size for x in left):
        return steps.copy(repeated(0, output.array.shape, output.array.dtype), output.array)
    if len(left) == 1:
        writer.summed(left[0], set(output.labels), output)
        return
    for step in p.path:
        x, *others = [left.pop(i) for i in sorted(step, reverse=True)][::-1]
        while others:
            y = others.pop(0)
            kept = set(output.labels).union(*(each.labels for each in (*left, *others)))
            x, y = writer.summed(x, kept | {*y.labels}), writer.summed(y, kept | {*x.labels})
            x = writer.multiply(x, y, kept, None if left or others else output)
        left.append(x)
