"""An elementwise call, checked: broadcasting, the result's layout and the order of the loops."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cpukernels.loops.axes import Axes, Axis, merge_axes, volume
from cpukernels.ops.elementwise.formula import Formula
from cpukernels.ops.elementwise.program import Program, typing_of
from cpukernels.runtime.arrays import (
    Array,
    Result,
    broadcast_strides,
    broadcasts_to,
    by_stride,
    result_for,
    result_like,
)
from cpukernels.simd import size_of

MAX_OPERANDS = 64  # inputs and results together, as in NumPy
_SMALL_BLOCK = 256  # elements: with fewer, finding a block takes longer than computing it

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Map:
    """A formula over arrays. Its operands are the inputs and then the results."""

    op: str
    formula: Formula
    typed: Program | None  # None for exotic dtypes
    results: tuple[Result, ...]  # those that dispatch makes
    axes: Axes  # outermost first; the last two are the rows and the columns
    bytes: int
    unfused_bytes: int  # the traffic if each step made an array

    @property
    def exotic(self) -> bool:
        return self.typed is None

    @property
    def program(self) -> Program:
        assert self.typed is not None
        return self.typed

    @property
    def size(self) -> int:
        return volume(self.axes)

    @property
    def flops(self) -> int:
        return self.size * self.formula.steps

    @property
    def itemsizes(self) -> list[int]:
        return [size_of(each) for each in self.program.operands]


def broadcast(op: str, shapes: Sequence[Shape]) -> Shape:
    """`np.broadcast_shapes`, which stops at 32 axes."""
    common = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(common) - len(shape)):
            if common[axis] == 1:
                common[axis] = extent
            elif extent not in (1, common[axis]):
                listed = ", ".join(map(str, shapes))
                raise ValueError(f"{op}: shapes {listed} could not be broadcast together")
    return tuple(common)


def _loop_axes(shape: Shape, strides: Sequence[Shape], sizes: Sequence[int]) -> Axes:
    """Walk the last result in memory order, over the fewest axes."""
    order = by_stride(range(len(shape)), strides[-1])
    axes = [*merge_axes(*(tuple(each[axis] for axis in order) for each in (shape, *strides)))]
    columns = axes.pop() if axes and 0 not in shape else Axis(math.prod(shape), tuple(sizes))
    if not axes or 0 in shape:
        return Axis(1, (0,) * len(sizes)), columns
    # The rows run along a transposed operand, so that a block uses the whole of its cache lines.
    along = [x for x in axes for k, n in enumerate(sizes) if x.strides[k] == n < columns.strides[k]]
    is_small = axes[-1].extent * columns.extent < _SMALL_BLOCK
    rows = along[0] if along else max(axes) if is_small else axes[-1]
    axes.remove(rows)
    return (*axes, rows, columns)


def _unfused_bytes(op: str, program: Program, inputs: Sequence[Array]) -> int:
    given, shapes, nbytes, total = iter(inputs), list[Shape](), [], 0
    for step in program.steps:
        used = [shapes[each] for each in step.arguments]
        shapes.append(next(given).shape if step.op == "input" else broadcast(op, used))
        nbytes.append(0 if step.op == "constant" else math.prod(shapes[-1]) * size_of(step.element))
        if used:
            total += nbytes[-1] + sum(nbytes[each] for each in set(step.arguments))
    return total


def analyse(op: str, _constants: Any, *arguments: Any) -> Map:
    """Check a call: the inputs, perhaps an array for each result, `out` and the formula."""
    *arrays, out, formula = arguments
    count = formula.count_of("input")
    if count + len(formula.results) > MAX_OPERANDS:
        operands = f"{count} arrays and {len(formula.results)} results"
        raise ValueError(f"{op}: got {operands}, expected at most {MAX_OPERANDS} together")
    inputs, given = arrays[:count], arrays[count:]
    program, dtypes = typing_of(op, formula, [x.dtype for x in inputs])
    shape = broadcast(op, [x.shape for x in inputs])
    if out is not None and broadcasts_to(shape, out.shape):
        shape = out.shape  # the inputs are stretched to fit it
    written = math.prod(shape) * sum(dtype.itemsize for dtype in dtypes)
    if written > sys.maxsize:
        raise ValueError(f"{op}: the result, of shape {shape}, is too big for any memory")

    strides = [broadcast_strides(x.shape, x.strides, len(shape)) for x in inputs]
    results = [result_like(shape, dtype, strides) for dtype in dtypes]
    if out is not None and (direct := result_for(op, shape, dtypes[0], out)).in_out:
        results = [direct]
    strides += [each.strides for each in given or results]
    sizes = [x.itemsize for x in inputs] + [dtype.itemsize for dtype in dtypes]
    nbytes = written + sum(x.nbytes for x in inputs)
    unfused = _unfused_bytes(op, program, inputs) if program and formula.steps > 1 else nbytes
    axes = _loop_axes(shape, strides, sizes)
    return Map(op, formula, program, () if given else tuple(results), axes, nbytes, unfused)
