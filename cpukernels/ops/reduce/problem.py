"""A reduction, norm or scan as a problem: which axes are kept, and what is done to each row."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.exceptions import AxisError

from cpukernels.jit.compiled import Routine
from cpukernels.loops.axes import Axes, Axis, merge_axes, volume
from cpukernels.loops.vectors import outgrows_caches
from cpukernels.ops.reduce.driver import FinishRows, VisitBlock
from cpukernels.ops.reduce.fold import write_results
from cpukernels.ops.reduce.reducers import Reducer, first_plane
from cpukernels.runtime.arrays import Array, Result, element_of, result_for, result_like
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.options import whole_number
from cpukernels.runtime.results import RECYCLED
from cpukernels.simd import size_of

Method = Literal["along", "across", "scalar"]
AxisLike = int | tuple[int, ...] | None
DType = np.dtype[Any]
X, OUT, WEIGHT, BIAS = range(4)  # the operands, among an axis's strides

_LONG_LINE = 256  # elements; the ends of a line are stored in the ordinary way
_ONE_AXIS = ("argmax", "argmin", "cumsum")  # the others take a tuple too
_NO_AXIS_IN_A_SCALAR = ("mean", "var", "std")  # NumPy's others take a scalar for a row of one


class Elements(NamedTuple):
    """Each operand's element type; empty if it is absent."""

    x: str
    out: str
    weight: str = ""
    bias: str = ""


class LoopCost(NamedTuple):
    """How fast a pass's routine is, and which blocks it wants."""

    lanes: int
    cycles: float  # for each vector
    block: int = 0  # columns; 0 for any number
    end_cycles: float = 10  # to end a block of one vector of state
    dense_block: int = 0  # where the columns are dense, a block may have this many ...
    dense_bytes: int = 0  # ... and span this much
    any_block: bool = False  # whether the routine cuts up a longer block by itself


class Writer(NamedTuple):
    """The pass that writes a result of the input's size."""

    routine: Callable[["Rows", Method, Axis, Axis], VisitBlock]  # given the band's and run's axes
    along: LoopCost
    whole_rows: bool = False  # whether a row is written by one task, from start to end


@dataclass(frozen=True)
class Rows:
    """The checked arguments. A reduction has a reducer, a scan has a writer, and a norm both."""

    results: tuple[Result, ...]
    kept: Axes
    reduced: Axes
    elements: Elements
    reducer: type[Reducer] | None = None
    epilogue: Any = first_plane
    writer: Writer | None = None
    finish: Routine[FinishRows] = write_results
    inputs: int = 1  # how many of x, weight and bias the operator takes
    ordered: bool = False  # whether a row has to be read in its logical order
    ddof: float = 0
    eps: float = 0.0  # beside which a tiny variance does not matter
    group: int = 1  # neighbours along the last kept axis that share their statistics
    given: tuple[tuple[str, int], ...] = ()  # element and stride of statistics that need no reducer
    fallback: Callable[[Array], Any] | None = None  # NumPy's function, for an exotic dtype

    @cached_property
    def rows(self) -> int:
        return volume(self.kept)

    @cached_property
    def length(self) -> int:
        return volume(self.reduced)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size_of(each) if each else 0 for each in self.elements)

    @property
    def exotic(self) -> bool:
        return self.fallback is not None

    @property
    def flops(self) -> int:
        return self.rows * self.length * ((self.reducer is not None) + (self.writer is not None))

    @cached_property
    def bytes(self) -> int:
        shape, dtype, *_ = self.results[0]
        return self.rows * self.length * self.sizes[X] + math.prod(shape) * dtype.itemsize

    def streams_along(self, vectors: Axis) -> bool:
        """Tell whether to bypass the caches, which makes a large norm 1.5 times as fast."""
        if not outgrows_caches(self.bytes):
            return False
        size, is_float = self.sizes[OUT], self.elements.out in ("float32", "float64")
        in_lines = vectors.strides[OUT] == size and vectors.extent >= _LONG_LINE
        nbytes = self.rows * self.length * size
        mapped = self.results[0].in_out or RECYCLED.start <= nbytes < RECYCLED.stop
        return is_float and in_lines and mapped


def reduction(
    op: str, x: Array, out: Any, axis: AxisLike, keep: bool, dtype: DType, *how: Any, **details: Any
) -> Rows:
    """State a reduction whose result has this dtype. The rest are further fields of `Rows`."""
    kept, reduced = split_axes(op, axis, x.ndim)
    places = range(x.ndim) if keep else kept
    result = result_for(op, tuple(x.shape[i] if i in kept else 1 for i in places), dtype, out)
    steps = dict(zip(places, result.strides, strict=True))
    strides = x.strides, [steps[i] if i in kept else 0 for i in range(x.ndim)]
    axes = axes_of(x.shape, kept, reduced, strides)
    return Rows((result,), *axes, elements_of(x.dtype, dtype), *how, **details)


def elements_of(*dtypes: DType | None) -> Elements:
    """Name the operands' element types. An exotic one counts as bytes."""
    return Elements(*("" if each is None else element_of(each) or "uint8" for each in dtypes))


def result_like_input(op: str, x: Array, dtype: DType, out: Array | None) -> Result:
    """Describe a result of the shape of `x`. A new one has its order, and so needs no staging."""
    result = result_for(op, x.shape, dtype, out)
    return result if result.in_out else result_like(x.shape, dtype, [x.strides])


def axes_of(
    shape: Sequence[int], kept: list[int], reduced: list[int], strides: Sequence[Sequence[int]]
) -> tuple[Axes, Axes]:
    """Give the kept axes and the reduced ones. Operands that have no `strides` stand still."""
    absent = (0,) * (4 - len(strides))
    axes = [Axis(n, (*steps, *absent)) for n, *steps in zip(shape, *strides, strict=True)]
    return tuple(axes[i] for i in kept), tuple(axes[i] for i in reduced)


def merged(axes: Iterable[Axis], *, reorder: bool) -> Axes:
    """Give the fewest axes that reach the same elements; with `reorder`, in the order of x."""
    axes = [axis for axis in axes if axis.extent != 1]
    if len(axes) < 2:
        return tuple(axes)
    if reorder:
        axes = sorted(axes, key=lambda axis: -abs(axis.strides[X]) or -math.inf)
    extents, strides = zip(*axes, strict=True)
    return merge_axes(extents, *zip(*strides, strict=True))


def plain_axis(op: str, axis: Any) -> AxisLike:
    """Turn `axis` into Python's integers. As a key, 1.0 or True would pass for a remembered 1."""
    if axis is None or type(axis) is int:
        return axis
    if op in _ONE_AXIS:
        return whole_number(op, "axis", axis, "None or an integer")
    expected = "None, an integer or a tuple of integers"
    if isinstance(axis, tuple):
        return tuple(whole_number(op, "axis", each, expected) for each in axis)
    return whole_number(op, "axis", axis, expected)


def split_axes(op: str, axis: AxisLike, ndim: int) -> tuple[list[int], list[int]]:
    """Give the numbers of the kept axes and of the reduced ones."""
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
