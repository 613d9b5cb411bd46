"""A reduction, norm or scan as a problem: which axes are kept, and what is done to each row."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.exceptions import AxisError

from cpukernels.ops.reduce.blocks import Terms
from cpukernels.ops.reduce.summary import Summary
from cpukernels.runtime.arrays import Array, Result, merge_axes, result_for, result_like
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.options import whole_number
from cpukernels.runtime.results import RECYCLED
from cpukernels.simd import size_of

Method = Literal["along", "across", "naive"]
AxisLike = int | tuple[int, ...] | None

_LONG_LINE = 256  # elements; the ends of a line are stored in the ordinary way
_NO_AXIS_IN_A_SCALAR = ("mean", "var", "std")  # NumPy's others take a scalar for a row of one


class Axis(NamedTuple):
    """An extent, and each operand's stride in bytes."""

    extent: int
    x: int
    out: int = 0
    weight: int = 0
    bias: int = 0


class Elements(NamedTuple):
    """Each operand's element type; empty if it is absent."""

    x: str
    out: str
    weight: str = ""
    bias: str = ""

    @property
    def sizes(self) -> tuple[int, ...]:
        return _sizes(self)


@functools.cache
def _sizes(elements: Elements) -> tuple[int, ...]:
    return tuple(size_of(each) if each else 0 for each in elements)


class Reader(NamedTuple):
    """The pass that summarises rows."""

    summary: type[Summary]
    element: str  # what each is converted to
    rule: Any  # see `results.Ending`
    finish: Any  # the `finish` routine that applies the rule


class Writer(NamedTuple):
    """The pass that writes a result of the input's size."""

    address: Callable[["Rows", Method, Axis, Axis], int]  # of a `visit`, given tile and run axes
    lanes: int
    cycles: float  # for each vector
    row_cycles: float = 10
    depth: int = 0  # vectors in a block along a row, if that is part of the numerics
    whole_rows: bool = False  # whether a row is written by one task, from start to end


@dataclass(frozen=True)
class Rows:
    """The checked arguments."""

    results: tuple[Result, ...]
    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    elements: Elements
    reader: Reader | None = None
    writer: Writer | None = None
    ordered: bool = False  # whether a row has to be read in its logical order
    ddof: float = 0
    eps: float = 0.0  # beside which a tiny variance does not matter
    group: int = 1  # neighbours along the last kept axis that share their statistics
    fallback: Callable[[Array], Any] | None = None  # NumPy's function, for an exotic dtype

    @cached_property
    def rows(self) -> int:
        return math.prod(axis.extent for axis in self.kept)

    @cached_property
    def length(self) -> int:
        return math.prod(axis.extent for axis in self.reduced)

    @property
    def terms(self) -> Terms:
        count = float(self.length * self.group)
        return Terms(count, max(count - self.ddof, 0.0), self.eps)

    def streams_along(self, vectors: Axis) -> bool:
        """Whether to bypass the caches: for long lines of a large result whose pages are mapped."""
        shape, dtype, _, in_out = self.results[0]
        nbytes = math.prod(shape) * dtype.itemsize
        large = nbytes in RECYCLED or (in_out and nbytes > RECYCLED.start)
        in_lines = vectors.out == dtype.itemsize and vectors.extent >= _LONG_LINE
        return large and in_lines and self.elements.out in ("float32", "float64")

    @property
    def exotic(self) -> bool:
        return self.fallback is not None

    @property
    def flops(self) -> int:
        return self.rows * self.length * ((self.reader is not None) + (self.writer is not None))

    @cached_property
    def bytes(self) -> int:
        shape, dtype, *_ = self.results[0]
        return self.rows * self.length * self.elements.sizes[0] + math.prod(shape) * dtype.itemsize


def result_like_input(op: str, x: Array, dtype: np.dtype[Any], out: Array | None) -> Result:
    """A result of the shape of `x`. A new one has its order in memory, and so needs no staging."""
    result = result_for(op, x.shape, dtype, out)
    return result if result.in_out else result_like(x.shape, dtype, [x.strides])


def axes_of(
    shape: Sequence[int], numbers: Iterable[int], *strides: Sequence[int]
) -> tuple[Axis, ...]:
    """Some of the axes of operands that have one shape."""
    return tuple(Axis(shape[i], *(each[i] for each in strides)) for i in numbers)


def simplified(axes: Sequence[Axis], *, reorder: bool) -> tuple[Axis, ...]:
    """The fewest axes that reach the same elements; with `reorder`, in the order of memory."""
    axes = [axis for axis in axes if axis.extent != 1]
    if len(axes) < 2:
        return tuple(axes)
    if reorder:
        axes = sorted(axes, key=lambda axis: -abs(axis.x) if axis.x else -math.inf)
    return tuple(Axis(*each) for each in merge_axes(*zip(*axes, strict=True)))


def plain_axis(op: str, axis: Any, *, several: bool = True) -> AxisLike:
    """`axis` in Python's own integers. As a key, 1.0 or True would pass for a remembered 1."""
    if axis is None or type(axis) is int:
        return axis
    expected = "None, an integer or a tuple of integers" if several else "None or an integer"
    if several and isinstance(axis, tuple):
        return tuple(whole_number(op, "axis", each, expected) for each in axis)
    return whole_number(op, "axis", axis, expected)


def split_axes(op: str, axis: AxisLike, ndim: int) -> tuple[list[int], list[int]]:
    """The numbers of the kept axes and of the reduced ones."""
    if axis is None or (not ndim and axis in (0, -1) and op not in _NO_AXIS_IN_A_SCALAR):
        return [], list(range(ndim))
    given = axis if isinstance(axis, tuple) else (axis,)
    for each in given:
        if not -ndim <= each < ndim:
            raise AxisError(each, ndim, op)
    reduced = {each % ndim for each in given}
    if len(reduced) < len(given):
        raise ValueError(f"{op}: duplicate value in axis={axis}")
    return [i for i in range(ndim) if i not in reduced], sorted(reduced)
