"""The arrays of an `@njit` function: checking them, and finding the span that a verb works on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import DTypeLike, NDArray

from cpukernels.jit.elements import ELEMENTS, bits_dtype
from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import ArrayValue, Span, Value, Vector, check_bounds
from cpukernels.jit.types import SpanType
from cpukernels.simd.arithmetic import select
from cpukernels.simd.convert import as_vector, cast

CACHE_LINE = TARGET.cache_line  # bytes

_OUT_OF_BOUNDS = "index is out of bounds"  # as Numba words it


@register_jitable
def aligned_empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """`np.empty`, starting on a cache line. A vector that straddles two takes two loads.

    Examples
    --------
    >>> simd.aligned_empty((2, 16), np.float32).ctypes.data % 64
    0
    """
    size = np.empty(shape, dtype).size  # which checks the shape, and touches no memory
    block = np.empty(size + CACHE_LINE, dtype)
    start = -np.intp(block.ctypes.data) % CACHE_LINE // block.itemsize
    return block[start : start + size].reshape(shape)


def as_bits(x: NDArray[Any]) -> NDArray[Any]:
    """View a float16 or bfloat16 array so that `@njit` takes it. Any other stays as it is.

    Numba has neither type. The view's dtype names it, so loads and stores convert from and to it.

    Examples
    --------
    >>> njit(lambda x: simd.load(x, 0, 1)[0])(simd.as_bits(np.float16([1.5])))
    1.5
    """
    is_half = x.dtype.name in ("float16", "bfloat16") and x.dtype.isnative
    return x.view(bits_dtype(x.dtype.name)) if is_half else x


def as_integer(name: str, number: Any) -> Value:
    """Check an index or a count."""
    is_scalar = type(number) is Value and not number.lanes
    if not (number.kind in "iu" if is_scalar else isinstance(number, int | np.integer)):
        raise TypeError(f"{name} is {number}, expected an integer")
    return cast(number, "int64")


def _as_array(x: Any) -> ArrayValue:
    if not isinstance(x, ArrayValue):
        raise TypeError(f"x is {x}, expected an array")
    return x


def writeable(x: Any) -> ArrayValue:
    """Check an array that is to be written."""
    if not _as_array(x).type.mutable:
        raise TypeError("x is read-only, as a global array is too: pass in x.copy()")
    return x


def vector_for(x: Any, v: Any) -> Vector:
    """Check a vector that is to be stored in an array."""
    wanted = ELEMENTS[writeable(x).element].register
    if as_vector(v).element != wanted:
        raise TypeError(f"v is {v}, but x takes {wanted}: write simd.cast(v, x.dtype)")
    return v


def _indices(x: ArrayValue, index: Any) -> list[Value]:
    indices = index if isinstance(index, tuple) else (index,)
    if len(indices) != x.type.ndim or not indices:
        advice = "take a row, as in x[i], or x.ravel(), or give a tuple with an index for each axis"
        raise TypeError(f"x has {x.type.ndim} axes, but got {len(indices)} index: {advice}")
    return [as_integer("an index", each) for each in indices]


def _span_at(x: ArrayValue, indices: list[Value]) -> Span:
    nbytes = sum(i * stride for i, stride in zip(indices, x.strides, strict=False))
    return Span(x.start.type, Span(SpanType("uint8"), x.start.llvm).moved(nbytes).llvm)


def _is_outside(x: ArrayValue, indices: list[Value]) -> Any:
    """As unsigned, a negative index is huge."""
    outside = cast(False, "bool")
    for i, extent in zip(indices, x.shape, strict=True):
        outside |= cast(i, "uint64") >= cast(extent, "uint64")
    return outside


def element_at(x: ArrayValue, index: Any) -> Span:
    """Find `x[index]`, for any strides. A negative index counts from the end."""
    indices = [select(i < 0, i + n, i) for i, n in zip(_indices(x, index), x.shape, strict=True)]
    check_bounds(lambda: _is_outside(x, indices), _OUT_OF_BOUNDS)
    return _span_at(x, indices)


class Row(NamedTuple):
    """A place along the last axis of an array."""

    array: ArrayValue
    outer: list[Value]  # the indices along the other axes
    column: Value

    @property
    def start(self) -> Span:
        return _span_at(self.array, self.outer)

    def check(self, offsets: Callable[[], Vector], live: Callable[[], Any]) -> None:
        """Under `boundscheck=True`, raise unless each live lane is within the row."""

        def is_outside() -> Any:
            return _is_outside(self.array, [*self.outer, self.column + offsets()]) & live()

        check_bounds(is_outside, _OUT_OF_BOUNDS)


def row_at(x: Any, index: Any) -> Row:
    """Check an array whose vectors are to be read or written from `index` on."""
    *outer, last = _indices(_as_array(x), index)
    if x.type.layout != "C":
        advice = "pass np.ascontiguousarray(x), or the whole array with an index for each axis"
        raise TypeError(f"x is {x}, expected a C-contiguous array: {advice}")
    return Row(x, outer, last)
