"""`searchsorted`: binary searches without a branch, many at a time.

Every search of n elements takes the same steps, so a vector of them advances together, and the
loads of a few vectors are in flight at once. One search alone waits for each load in turn.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Run, Schedule, numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import current_settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.tasks import parallel_range
from cpukernels.ops.index.api import take
from cpukernels.ops.index.plan import as_indices, check_integers
from cpukernels.ops.move.steps import Placed, Steps, composed, placed, repeated
from cpukernels.runtime.arrays import Array, Result, as_array, element_of, result_for
from cpukernels.runtime.dtypes import common_dtype, kind_of
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team
from cpukernels.simd import (
    Span,
    cast,
    cdiv,
    inline,
    load,
    native_lanes,
    select,
    splat,
    store,
    traced,
)
from cpukernels.simd.gather import gather

_LANES = native_lanes("int64")
_VECTORS = 4
_GROUP = _LANES * _VECTORS
_INDEX = np.dtype(np.intp)


class SearchParameters(NamedTuple):
    """`a` has n elements, which lie `stride` bytes apart, and `v` has so many `values`."""

    right: Static[bool]
    n: int
    stride: int
    values: int


@kernel
def search_sorted(team: Team, p: SearchParameters, a: Span, v: Span, out: Span) -> None:
    """For each of `v`, count the elements of `a` that come before it, compared in its type."""
    parallel_range(team, p.values, _task, (p, a, v, out), _GROUP)


@inline
def _task(start: int, stop: int, _: Span, p: SearchParameters, a: Span, v: Span, out: Span) -> None:
    for i in range(start, stop, _GROUP):
        (values, places), n = _begin(v + i, stop - i), p.n
        while n > 1:  # the answer lies from the place to n beyond it
            places, n = _advance(p, a, values, places, n // 2, n // 2), n - n // 2
        _finish(out + i, stop - i, _advance(p, a, values, places, 0, 1))


@traced
def _begin(v: Span, count: int) -> tuple[Any, Any]:
    """A place is an index, and its offset in bytes."""
    values = tuple(load(v, j, count - j, lanes=_LANES) for j in range(0, _GROUP, _LANES))
    return values, ((splat(0, "int64", _LANES),) * 2,) * _VECTORS


@traced
def _advance(p: Any, a: Span, values: Any, places: Any, ahead: int, step: int) -> Any:
    """Take a step in each search whose element so far ahead comes before its value."""

    def less(x: Any, y: Any) -> Any:
        return (x < y) | ((y != y) & (x == x))  # NaN is last

    moved = []
    for value, (index, offset) in zip(values, places, strict=True):
        x = cast(gather(a, offset + ahead * p.stride), value.element)
        before = ~less(value, x) if p.right else less(x, value)
        index, offset = (
            select(before, y + n, y) for y, n in ((index, step), (offset, step * p.stride))
        )
        moved.append((index, offset))
    return tuple(moved)


@traced
def _finish(out: Span, count: int, places: Any) -> None:
    for j, (index, _) in zip(range(0, _GROUP, _LANES), places, strict=True):
        store(out, j, index, count - j)


class Search(NamedTuple):
    """The problem. `a` and `v` compare as `dtype`."""

    results: tuple[Result, ...]
    a: Placed
    v: Placed
    dtype: np.dtype[Any]
    side: Any
    exotic: bool

    @property
    def flops(self) -> int:
        return self.v.size * self.a.size.bit_length()

    @property
    def bytes(self) -> int:
        return self.v.size * (self.v.itemsize + _INDEX.itemsize) + self.a.nbytes


def _analyse(a: Array, v: Array, out: Any, side: str) -> Search:
    if a.ndim != 1:
        raise ValueError(f"searchsorted: a has shape {a.shape}, expected one axis")
    exotic = not (element_of(a.dtype) and element_of(v.dtype))
    dtype = a.dtype if exotic else common_dtype("searchsorted", a=a, v=v)
    result = result_for("searchsorted", v.shape, _INDEX, out, contiguous=True)
    return Search((result,), placed(0, a), placed(1, v), dtype, side, exotic)


def _gathered(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A type with the same order that a vector can be gathered of."""
    if kind_of(dtype) == "f" and dtype.itemsize == 2:
        return np.dtype(np.float32)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def _list_steps(p: Search, steps: Steps) -> None:
    out, count = placed(2, p.results[0]), p.v.size
    if not (count and p.a.size):
        return steps.copy(repeated(0, out.shape, _INDEX), out)
    a, dtype = steps.reading(p.a, [[0]], _gathered(p.a.dtype)), _gathered(p.dtype)
    v = p.v
    if v.dtype != dtype or not v.flags.c_contiguous:
        v = steps.new(v.shape, dtype)
        steps.copy(p.v, v)

    def bind(threads: int) -> Launch:
        parameters = SearchParameters(Static(p.side == "right"), *a.axes[0], count)
        return search_sorted.bind(parameters, (a.dtype.name, dtype.name, "int64"), threads)

    steps.add("search", Schedule(2 * p.flops, bind, tasks=cdiv(count, _GROUP)), a, v, out)


def _numpy(p: Search) -> Run:
    return lambda a, v, out: np.copyto(out, np.searchsorted(a, v, p.side))


_TABLE = Algorithm("lanes", composed(_list_steps)), numpy_fallback(_numpy)
SEARCHSORTED = Family("searchsorted", _analyse, *_TABLE, any_strides=True)


def _in_order(a: Array, sorter: Any) -> Array:
    order = as_indices(sorter, "searchsorted")
    check_integers("searchsorted", "sorter", order, TypeError)
    if order.shape != a.shape:
        raise ValueError(f"searchsorted: sorter has shape {order.shape}, expected {a.shape}")
    if order.size and not 0 <= order.min() <= order.max() < a.size:
        raise ValueError(f"searchsorted: sorter has an index outside 0 to {a.size - 1}")
    return a if current_settings().explaining else take(a, order)


@SEARCHSORTED.operator
def searchsorted(
    a: ArrayLike,
    v: ArrayLike,
    side: Literal["left", "right"] = "left",
    sorter: ArrayLike | None = None,
    *,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """The places at which values would keep a sorted array sorted, as `numpy.searchsorted`.

    Parameters
    ----------
    a : array_like
        One axis, in ascending order with any NaN last. That is not checked.
    v : array_like
        Of any shape.
    side : {"left", "right"}
        Whether a value goes before its equals, or after them.
    sorter : array_like of int, optional
        The indices that sort `a`, which is then gathered first.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(searchsorted)`, in place of the cheapest.

    Returns
    -------
    ndarray
        int64, of the shape of `v`.

    Examples
    --------
    >>> ck.searchsorted([1.0, 2.0, 2.0, 5.0], [2.0, 9.0], side="right")
    array([3, 4])
    """
    given = a, v, side, sorter
    if not isinstance(side, str) or side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right', got {side!r}")
    if sorter is not None:
        if defers("searchsorted", (a, v, sorter)):
            return call_numpy("searchsorted", out, algo, given)
        a = _in_order(as_array(a, "searchsorted"), sorter)
    return SEARCHSORTED.run((a, v), (side,), out, algo, given)
