"""`transpose`, `concatenate` and `stack`: their checks and their tables of algorithms."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Run, numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import current_settings
from cpukernels.dispatch.tunings import store
from cpukernels.ops.move.contiguous import COPIES, Strided
from cpukernels.ops.move.join import Join, one_by_one, pieces_are_rows, rows
from cpukernels.ops.move.naive import NAIVE_JOIN, NAIVE_TRANSPOSE
from cpukernels.ops.move.plan import Copy, copy_of
from cpukernels.ops.move.ragged import MOST_PLANNED, joiner
from cpukernels.runtime.arrays import (
    ABSENT,
    Array,
    as_array,
    either,
    element_of,
    result_for,
)
from cpukernels.runtime.options import checked_axis, whole_number

_INTS = frozenset({int})


def _analyse_transpose(x: Array, out: Any, axes: tuple[int, ...] | None) -> Copy:
    if axes is not None and len(axes) != x.ndim:
        raise ValueError(f"transpose: axes has {len(axes)} entries, but x has shape {x.shape}")
    given = range(x.ndim)[::-1] if axes is None else axes
    order = tuple(checked_axis("transpose", axis, x.ndim) for axis in given)
    if len(set(order)) < x.ndim:
        raise ValueError(f"transpose: axes is {axes}, expected each axis once")
    view = x.transpose(order)
    result = result_for("transpose", view.shape, x.dtype, out)
    copy = copy_of(view.shape, view.strides, result.strides, x.itemsize)
    return copy._replace(results=(result,), exotic=x.dtype.hasobject, permutation=order)


def _numpy_transpose(p: Copy) -> Run:
    return lambda x, out: np.copyto(out, x.transpose(p.permutation))


TRANSPOSE = Family(
    "transpose",
    _analyse_transpose,
    *COPIES,
    NAIVE_TRANSPOSE,
    numpy_fallback(_numpy_transpose),
    any_strides=True,
)


@TRANSPOSE.operator
def transpose(
    a: ArrayLike = ABSENT,
    axes: Sequence[int] | None = None,
    *,
    x: ArrayLike = ABSENT,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """A C-contiguous copy of `a` with its axes permuted.

    Parameters
    ----------
    a : array_like
        Of any dtype and any strides.
    axes : sequence of int, optional
        Axis `i` of the result is axis `axes[i]` of `a`. By default the axes are reversed.
    out : ndarray, optional
        Where to put the result. If it overlaps `a`, the result passes through a new array.
    x : array_like, optional
        Another name for `a`.
    algo : str, optional
        One of `algorithms(transpose)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Never a view, unlike `np.transpose`. Every bit of each item is kept.

    Examples
    --------
    >>> ck.transpose([[1, 2, 3], [4, 5, 6]])
    array([[1, 4],
           [2, 5],
           [3, 6]])
    """
    if x is not ABSENT:
        a = either("transpose", "a", a, x)
    if type(a) is not np.ndarray and defers("transpose", (a,)):
        return call_numpy("transpose", out, algo, (a, axes))
    array = a if type(a) is np.ndarray else as_array(a, "transpose")
    if axes is not None and not (type(axes) is tuple and _INTS.issuperset(map(type, axes))):
        given: Any = axes if np.iterable(axes) else [axes]
        axes = tuple([whole_number("transpose", "an axis", axis) for axis in given])
    # Without axes, NumPy gives an array here and not a scalar.
    target = np.empty_like(array) if out is None and not array.ndim else out
    return TRANSPOSE.run((array,), (axes,), target, algo, (a, axes))


def _joined_shape(arrays: Sequence[Array], axis: int) -> tuple[int, ...]:
    first = arrays[0].shape
    before, after = first[:axis], first[axis + 1 :]
    for i, x in enumerate(arrays):
        if x.ndim != len(first) or x.shape[:axis] != before or x.shape[axis + 1 :] != after:
            raise ValueError(
                f"concatenate: arrays[{i}] has shape {x.shape} and arrays[0] {first}, "
                f"expected them to differ only along axis {axis}"
            )
    return (*before, sum(x.shape[axis] for x in arrays), *after)


def _analyse_stack(*arguments: Any) -> Join:
    *arrays, out, axis = arguments
    if not arrays:
        raise ValueError("stack: arrays is empty, expected at least one array")
    for i, x in enumerate(arrays):
        if x.shape != arrays[0].shape:
            shapes = f"arrays[{i}] has shape {x.shape} and arrays[0] {arrays[0].shape}"
            raise ValueError(f"stack: {shapes}, expected the same")
    axis = checked_axis("stack", whole_number("stack", "axis", axis), arrays[0].ndim + 1)
    taller = [x[(*[slice(None)] * axis, None)] for x in arrays]
    return _join("stack", taller, out, _joined_shape(taller, axis), axis)


def _analyse_concatenate(*arguments: Any) -> Join:
    *arrays, out, axis = arguments
    if not arrays:
        raise ValueError("concatenate: arrays is empty, expected at least one array")
    if axis is None:
        shape: tuple[int, ...] = (sum(x.size for x in arrays),)
    elif not arrays[0].ndim:
        raise ValueError("concatenate: arrays[0] has no axes; only axis=None joins such arrays")
    else:
        axis = checked_axis("concatenate", axis, arrays[0].ndim)
        shape = _joined_shape(arrays, axis)
    return _join("concatenate", arrays, out, shape, axis)


def _join(op: str, arrays: Sequence[Array], out: Any, shape: tuple[int, ...], axis: Any) -> Join:
    dtypes = dict.fromkeys(x.dtype for x in arrays)
    try:  # `result_type` has other rules for strings beside numbers
        dtype = np.concatenate([np.empty(0, each) for each in dtypes]).dtype
    except TypeError as error:
        names = ", ".join(map(str, dtypes))
        raise type(error)(f"{op}: arrays have dtypes {names}, with no common one") from None
    converted = [each for each in dtypes if each != dtype]
    exotic = dtype.hasobject or any(not (element_of(x) and element_of(dtype)) for x in converted)
    pieces = tuple(Strided(x.shape, x.strides, x.dtype) for x in arrays)
    return Join((result_for(op, shape, dtype, out),), pieces, axis, exotic)


def _numpy_join(op: str, p: Join) -> Run:
    def run(*arrays: Array) -> None:
        getattr(np, op)(arrays[:-1], p.axis, arrays[-1])

    return run


class _Joins(Family[Join]):
    """A family with a way around its plans, which opens once a call has succeeded untuned."""

    unplanned: Callable[..., Array | None] | None = None

    def __init__(self, op: str) -> None:
        super().__init__(
            op,
            _analyse_stack if op == "stack" else _analyse_concatenate,
            Algorithm("rows", rows, legal=pieces_are_rows),
            Algorithm("pieces", partial(one_by_one, COPIES)),
            Algorithm("scalar", partial(one_by_one, COPIES[-1:])),
            NAIVE_JOIN,
            numpy_fallback(partial(_numpy_join, op)),
            any_strides=True,
        )

    def forget(self) -> None:
        super().forget()
        self.unplanned = None


CONCATENATE, STACK = _Joins("concatenate"), _Joins("stack")


@CONCATENATE.operator
def concatenate(
    arrays: Sequence[ArrayLike] | Array,
    axis: int | None = 0,
    out: Array | None = None,
    *,
    algo: str | None = None,
) -> Array:
    """Join arrays along an axis that they have.

    Parameters
    ----------
    arrays : sequence of array_like
        Their shapes differ only along `axis`. They may have any dtypes and strides.
    axis : int or None
        With None, each array is flattened first.
    out : ndarray, optional
        Where to put the result. If it overlaps an input, the result passes through a new array.
    algo : str, optional
        One of `algorithms(concatenate)`, in place of the cheapest.

    Returns
    -------
    ndarray
        C-contiguous, with the dtype and the values that `np.concatenate` gives.

    Examples
    --------
    >>> ck.concatenate([[[1, 2]], [[0.5]]], axis=1)
    array([[1. , 2. , 0.5]])
    """
    along = axis if axis is None or type(axis) is int else whole_number("concatenate", "axis", axis)
    return _run_join(CONCATENATE, arrays, along, out, algo, (arrays, axis))


@STACK.operator
def stack(
    arrays: Sequence[ArrayLike] | Array,
    axis: int = 0,
    out: Array | None = None,
    *,
    algo: str | None = None,
) -> Array:
    """Join arrays along a new axis, as `numpy.stack`.

    Parameters
    ----------
    arrays : sequence of array_like
        Of one shape. They may have any dtypes and strides.
    axis : int
        The new axis's place in the result.
    out : ndarray, optional
        Where to put the result. If it overlaps an input, the result passes through a new array.
    algo : str, optional
        One of `algorithms(stack)`, in place of the cheapest.

    Returns
    -------
    ndarray
        C-contiguous, with the dtype and the values that `np.stack` gives.

    Examples
    --------
    >>> ck.stack([[1, 2], [3, 4]], axis=1)
    array([[1, 3],
           [2, 4]])
    """
    along = axis if axis is None else whole_number("stack", "axis", axis)  # None may be deferred
    return _run_join(STACK, arrays, along, out, algo, (arrays, axis))


def _run_join(family: _Joins, arrays: Any, axis: Any, out: Any, algo: Any, given: Any) -> Array:
    if type(arrays) not in (list, tuple):
        indexed = hasattr(arrays, "__getitem__") and not isinstance(arrays, Mapping)
        if not (indexed and np.iterable(arrays)):
            raise TypeError(f"{family.op}: arrays must be a sequence, got {type(arrays).__name__}")
    inputs, join, settings = tuple(arrays), family.unplanned, current_settings()
    is_plain = algo is None and not (settings.explaining or settings.logs)
    if join and is_plain and (result := join(inputs, axis, out)) is not None:
        return result
    copies = len(inputs) > MOST_PLANNED and settings.workspace_limit is None
    if join and is_plain and copies:  # a plan for each strided piece would take longer
        dense = tuple(np.asarray(x, order="C") if type(x) is np.ndarray else x for x in inputs)
        if (result := join(dense, axis, out)) is not None:
            return result
    # What a family remembers of a call grows with the number of arrays.
    planner = family if len(inputs) <= MOST_PLANNED else _Joins(family.op)
    result = planner.run(inputs, (axis,), out, algo, given)
    if not join and is_plain and family.op not in store().ops:
        family.unplanned = joiner(family is STACK)
    return result
