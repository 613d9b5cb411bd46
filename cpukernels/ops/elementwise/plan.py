"""An elementwise call, checked: broadcasting, the result's layout and the order of the loops."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cpukernels.loops.axes import Axes, Axis, merge_axes, volume
from cpukernels.ops.elementwise.formula import Formula
from cpukernels.ops.elementwise.operations import EXTREMES, REDUCTIONS
from cpukernels.ops.elementwise.program import Program, typing_of
from cpukernels.ops.elementwise.views import VIEWS, Shape, View
from cpukernels.ops.reduce.problem import split_axes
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


@dataclass(frozen=True)
class Typed:
    """A call's formula, typed for its arrays."""

    op: str
    formula: Formula
    typed: Program | None  # None for exotic dtypes

    @property
    def exotic(self) -> bool:
        return self.typed is None

    @property
    def program(self) -> Program:
        assert self.typed is not None
        return self.typed


@dataclass(frozen=True)
class Map(Typed):
    """An elementwise formula over arrays. Its operands are the inputs and then the results."""

    results: tuple[Result, ...]  # those that dispatch makes
    axes: Axes  # outermost first; the last two are the rows and the columns
    bytes: int
    unfused_bytes: int  # the traffic if each step made an array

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


def loop_axes(shape: Shape, strides: Sequence[Shape], sizes: Sequence[int]) -> Axes:
    """Walk the last result in memory order, over the fewest axes."""
    order = by_stride(range(len(shape)), strides[-1])
    axes = [*merge_axes(*(tuple(each[axis] for axis in order) for each in (shape, *strides)))]
    columns = axes.pop() if axes and 0 not in shape else Axis(math.prod(shape), tuple(sizes))
    if not axes or 0 in shape:
        return Axis(1, (0,) * len(sizes)), columns
    # The rows run along a transposed operand, so that a block uses the whole of its cache lines.
    along = [
        x for x in axes for k, n in enumerate(sizes) if x.strides[k] == n < abs(columns.strides[k])
    ]
    rows = along[0] if along else axes[-1]
    if rows.extent * columns.extent < _SMALL_BLOCK and max(axes).extent > rows.extent:
        rows = max(axes)
    axes.remove(rows)
    return (*axes, rows, columns)


def _reduced_shape(op: str, name: str, shape: Shape, over: Any) -> Shape:
    kept, reduced = split_axes(op, over.axis, len(shape))
    if name in EXTREMES and any(shape[axis] == 0 for axis in reduced):
        raise ValueError(f"{op}: {name} of shape {shape} has no element along axis={over.axis}")
    return tuple(n if i in kept else 1 for i, n in enumerate(shape) if over.keepdims or i in kept)


def shapes_of(op: str, steps: Sequence[Any], inputs: Sequence[Array]) -> list[Shape]:
    """The shape that NumPy would give each node of a formula, or each step of a program."""
    given, shapes = iter(inputs), list[Shape]()
    for step in steps:
        used = [shapes[each] for each in step.arguments]
        if step.op in VIEWS:
            shapes.append(
                VIEWS[step.op](op, View(used[0], (0,) * len(used[0])), *step.detail).shape
            )
        elif step.op in REDUCTIONS:
            shapes.append(_reduced_shape(op, step.op, used[0], *step.detail))
        else:
            shapes.append(next(given).shape if step.op == "input" else broadcast(op, used))
    return shapes


def unfused_bytes(program: Program, shapes: Sequence[Shape]) -> int:
    """The traffic if each step but the views made an array."""
    nbytes, total = list[int](), 0
    for step, shape in zip(program.steps, shapes, strict=True):
        nbytes.append(0 if step.op == "constant" else math.prod(shape) * size_of(step.element))
        if step.arguments and step.op not in VIEWS:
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
    unfused = nbytes
    if program and formula.steps > 1:
        unfused = unfused_bytes(program, shapes_of(op, program.steps, inputs))
    axes = loop_axes(shape, strides, sizes)
    return Map(op, formula, program, () if given else tuple(results), axes, nbytes, unfused)
