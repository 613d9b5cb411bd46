"""`scatter` and `scatter_along_axis`: updates in place, in the order of the indices."""

from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, numpy_fallback
from cpukernels.dispatch.family import Family
from cpukernels.ops.index.arguments import as_indices
from cpukernels.ops.index.bounds import bind_check
from cpukernels.ops.index.naive import naive
from cpukernels.ops.index.rows import rows, rows_are_contiguous
from cpukernels.ops.index.updates import Scatter, analyse, checked
from cpukernels.runtime.arrays import (
    Array,
    as_array,
    as_target,
)
from cpukernels.runtime.dtypes import kind_of
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.options import whole_number

Reduce = Literal["sum", "max", "min", "assign"]


def _numpy(p: Scatter) -> Launch:
    bounds, check = p.update.bounds, bind_check(p.update.bounds, 1)
    ufunc: Any = {"sum": np.add, "max": np.maximum, "min": np.minimum}.get(p.update.reduce)

    def launch(target: Array, indices: Array, values: Array) -> None:
        check(indices)
        where: Any = [slice(None)] * target.ndim
        if bounds.op != "scatter":
            where = list(np.ix_(*map(np.arange, target.shape)))
        where[bounds.axis] = indices
        if ufunc:
            ufunc.at(target, tuple(where), values)
        else:
            target[tuple(where)] = values

    return launch


SCATTER, SCATTER_ALONG_AXIS = (
    Family(
        op,
        partial(analyse, op),
        Algorithm("rows", partial(checked, rows), legal=lambda p: rows_are_contiguous(p.update)),
        Algorithm("naive", partial(checked, naive)),
        numpy_fallback(_numpy),
        any_strides=True,
    )
    for op in ("scatter", "scatter_along_axis")
)


def _converted(op: str, values: Array, dtype: np.dtype[Any], reduce: Any) -> Array:
    """In the target's type, except that the kernels add floats of any type as they are."""
    given, wanted = kind_of(values.dtype), kind_of(dtype)
    if given and wanted == "f" and isinstance(reduce, str) and reduce == "sum":
        return values if given == "f" else values.astype(np.float64)
    fits = wanted == "f" or given != "f" or not values.size
    if not (fits if given and wanted else np.can_cast(values.dtype, dtype, "same_kind")):
        raise TypeError(
            f"{op}: values has dtype {values.dtype}, which a {dtype} target cannot hold"
        )
    return values.astype(dtype)


def _run(
    family: Family[Scatter],
    given: Any,
    indices: Any,
    values: Any,
    reduce: Any,
    axis: Any,
    algo: Any,
) -> None:
    op, arguments = family.op, (given, indices, values, reduce, axis)
    target = as_target(given, op, "target")
    indices, values = as_indices(indices, op), as_array(values, op)
    if not target.dtype.isnative:
        native = target.astype(target.dtype.newbyteorder("="))
        _run(family, native, indices, values, reduce, axis, algo)
        np.copyto(target, native)
        return
    if values.dtype != target.dtype:
        values = _converted(op, values, target.dtype, reduce)
    if np.may_share_memory(target, indices) or np.may_share_memory(target, values):
        indices, values = indices.copy(), values.copy()
    if axis is None:
        if target.ndim > 1 and not target.flags.c_contiguous:
            raise ValueError(f"{op}: with axis=None, target must be C-contiguous")
        target, axis = target.reshape(-1), 0
    elif type(axis) is not int:
        axis = whole_number(op, "axis", axis)
    family.run((target, indices, values), (reduce, axis), None, algo, arguments)


@SCATTER.operator
def scatter(
    target: Array,
    indices: ArrayLike,
    values: ArrayLike,
    *,
    reduce: Reduce,
    axis: int | None = 0,
    algo: str | None = None,
) -> None:
    """Combine `values` into the slices of `target` that `indices` names, in place.

    Parameters
    ----------
    target : ndarray
    indices : array_like of int
        Of any shape and integer type. They may repeat, and a negative one counts from the end.
    values : array_like
        Broadcast to the shape of `take(target, indices, axis)`.
    reduce : {"sum", "max", "min", "assign"}
        The first three are `numpy.add.at` and its kin. With "assign", the last index wins.
    axis : int or None
        With None, the indices count through a C-contiguous `target`.
    algo : str, optional
        One of `algorithms(scatter)`, in place of the cheapest.

    Raises
    ------
    IndexError
        If an index is out of range. `target` is then unchanged.

    Notes
    -----
    Each cell takes its values in the order of the indices, on any number of threads, so a sum has
    the bits of `numpy.add.at`. A 16-bit float target is summed in float32 and rounded once.
    `segment_reduce` gives more accurate sums.

    Examples
    --------
    >>> totals = np.zeros(3)
    >>> ck.scatter(totals, [0, 2, 0], [1.0, 5.0, 2.0], reduce="sum")
    >>> totals
    array([3., 0., 5.])
    """
    _run(SCATTER, target, indices, values, reduce, axis, algo)


@SCATTER_ALONG_AXIS.operator
def scatter_along_axis(
    target: Array,
    indices: ArrayLike,
    values: ArrayLike,
    *,
    reduce: Reduce,
    axis: int | None = -1,
    algo: str | None = None,
) -> None:
    """`scatter`, with indices of its own for each line, as in `numpy.put_along_axis`.

    `indices` has as many axes as `target`, and broadcasts with it on those other than `axis`.
    `values` is broadcast to the shape of `take_along_axis(target, indices, axis)`. The other
    arguments, the errors and the numerics are those of `scatter`.

    Examples
    --------
    >>> one_hot = np.zeros((2, 3))
    >>> ck.scatter_along_axis(one_hot, [[2], [0]], 1.0, reduce="assign")
    >>> one_hot
    array([[0., 0., 1.],
           [1., 0., 0.]])
    """
    _run(SCATTER_ALONG_AXIS, target, indices, values, reduce, axis, algo)
