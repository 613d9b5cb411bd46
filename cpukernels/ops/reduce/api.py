"""The reductions and `cumsum`: NumPy's rules for their shapes and types, and their table."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cpukernels.dispatch.algorithm import Run, numpy_fallback
from cpukernels.dispatch.family import Family
from cpukernels.ops.reduce import reducers
from cpukernels.ops.reduce.naive import references
from cpukernels.ops.reduce.plan import ACROSS, ALONG
from cpukernels.ops.reduce.problem import (
    AxisLike,
    DType,
    Rows,
    axes_of,
    elements_of,
    plain_axis,
    reduction,
    result_like_input,
    split_axes,
)
from cpukernels.ops.reduce.scan import SCAN
from cpukernels.ops.reduce.single import COPY
from cpukernels.runtime.arrays import Array, c_strides, element_of, result_for
from cpukernels.runtime.dtypes import kind_of, optional_dtype
from cpukernels.runtime.options import flag, real_number


def _sum_dtype(x: Array, dtype: DType | None, out: Array | None) -> DType:
    """Small integers are summed in 64 bits, and an `out` that is wider still decides."""
    if dtype is not None:
        return dtype.newbyteorder("=")
    own = np.dtype({"b": np.int_, "i": np.int_, "u": np.uint}.get(kind_of(x.dtype), x.dtype))
    if out is not None and kind_of(own) and kind_of(out.dtype) and np.can_cast(own, out.dtype):
        return out.dtype.newbyteorder("=")
    return own


def _for_numpy(op: str, x: Array, axis: AxisLike, **options: Any) -> tuple[DType, Any]:
    """Give the dtype of NumPy's result, and its function of `x`. A wrong axis is reported first."""
    split_axes(op, axis, x.ndim)
    function = partial(getattr(np, op), axis=axis, **options)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return function(np.zeros((1, 1), x.dtype), axis=0).dtype, function
        except TypeError as error:
            raise TypeError(f"{op}: cannot reduce an array of {x.dtype}: {error}") from None


def _analyse_sum(
    op: str, x: Array, out: Any, axis: AxisLike, asked: DType | None, keep: bool, ddof: float
) -> Rows:
    (reducer, epilogue), divides = reducers.BY_NAME[op], op not in ("sum", "prod")
    whole = divides and asked is None and kind_of(x.dtype) in ("b", "i", "u")
    dtype, fallback = np.dtype(np.float64) if whole else _sum_dtype(x, asked, out), None
    if not (element_of(x.dtype) and element_of(dtype)) or (divides and kind_of(dtype) != "f"):
        options = {"ddof": ddof} if op in ("var", "std") else {}
        dtype, fallback = _for_numpy(op, x, axis, keepdims=keep, dtype=asked, **options)
    elif op == "prod" and kind_of(dtype) != "f":
        reducer, epilogue = reducers.IntegerProduct, reducers.first_plane
    return reduction(op, x, out, axis, keep, dtype, reducer, epilogue, ddof=ddof, fallback=fallback)


def _analyse_extreme(op: str, x: Array, out: Any, axis: AxisLike, keep: bool) -> Rows:
    finds = op.startswith("arg")
    dtype, fallback = np.dtype(np.intp) if finds else x.dtype, None
    if not element_of(x.dtype):
        dtype, fallback = _for_numpy(op, x, axis, keepdims=keep)
    how = reducers.BY_NAME[op]
    p = reduction(op, x, out, axis, keep, dtype, *how, ordered=finds, fallback=fallback)
    if not p.length:
        raise ValueError(f"{op}: a has shape {x.shape}, so there is no element along axis={axis}")
    return p


def _analyse_scan(op: str, x: Array, out: Any, axis: int | None, asked: DType | None) -> Rows:
    kept, reduced = split_axes(op, axis, x.ndim)
    dtype, fallback = _sum_dtype(x, asked, out), None
    if not (element_of(x.dtype) and element_of(dtype)):
        dtype, fallback = _for_numpy(op, x, axis, dtype=asked)
    result = result_like_input(op, x, dtype, out) if kept else result_for(op, (x.size,), dtype, out)
    strides = x.strides, result.strides if kept else c_strides(x.shape, result.strides[0])
    axes, elements = axes_of(x.shape, kept, reduced, strides), elements_of(x.dtype, dtype)
    return Rows((result,), *axes, elements, writer=SCAN, ordered=True, fallback=fallback)


def _numpy(p: Rows) -> Run:
    def run(x: Array, result: Array) -> None:
        assert p.fallback
        result[()] = p.fallback(x)

    return run


def _family(op: str, analyse: Callable[..., Rows], in_place: tuple[int, ...] = ()) -> Family[Rows]:
    copy = [COPY] * (op in ("prod", "max", "min", "argmax", "argmin"))
    table = *copy, ALONG, ACROSS, *references(op), numpy_fallback(_numpy)
    return Family(op, partial(analyse, op), *table, in_place=in_place)


SUM, PROD, MEAN = (_family(op, _analyse_sum) for op in ("sum", "prod", "mean"))
VAR, STD = (_family(op, _analyse_sum) for op in ("var", "std"))
MAX, MIN = (_family(op, _analyse_extreme) for op in ("max", "min"))
ARGMAX, ARGMIN = (_family(op, _analyse_extreme) for op in ("argmax", "argmin"))
CUMSUM = _family("cumsum", _analyse_scan, in_place=(0,))


def _options(op: str, axis: Any, dtype: Any, keepdims: Any, ddof: Any = 0) -> tuple[Any, ...]:
    lost = 0.0 if type(ddof) is int and not ddof else real_number(op, "ddof", ddof)
    return plain_axis(op, axis), optional_dtype(op, dtype), flag(op, "keepdims", keepdims), lost


@SUM.operator
def sum(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The sum over some axes, as `numpy.sum`.

    Parameters
    ----------
    a : array_like
        Any shape and strides.
    axis : int or tuple of int, optional
        The axes to reduce; all of them by default.
    dtype : dtype, optional
        The type of the result, to which each element is converted. By default that of `a`, or
        64 bits for smaller integers.
    out : ndarray, optional
        Where to put the result. It may be strided, and may overlap `a`.
    keepdims : bool
        Whether the reduced axes stay, with length 1.
    algo : str, optional
        One of `algorithms(sum)`, in place of the cheapest.

    Returns
    -------
    ndarray
        The shape of `a` without `axis`; a NumPy scalar if no axis is left.

    Notes
    -----
    Floats are added in blocks on every axis. The error is within `20 * eps * sum(abs(a))` at any
    length, if `sum(abs(a))` is in range; subnormals add exactly. Integers wrap around. An empty
    sum is 0.

    Examples
    --------
    >>> ck.sum([[1, 2], [3, 4]], axis=0)
    array([4, 6])
    """
    options = _options("sum", axis, dtype, keepdims)
    return SUM.run((a,), options, out, algo, (a, axis, dtype, keepdims))


@PROD.operator
def prod(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The product over some axes, as `numpy.prod`. The parameters and shapes are those of `sum`.

    Notes
    -----
    Floats are multiplied in float64 with the exponent kept apart, so only the final result can
    overflow or underflow. Integers wrap around. An empty product is 1.

    Examples
    --------
    >>> ck.prod([[1, 2], [3, 4]], axis=1)
    array([ 2, 12])
    """
    options = _options("prod", axis, dtype, keepdims)
    return PROD.run((a,), options, out, algo, (a, axis, dtype, keepdims))


@MEAN.operator
def mean(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The mean over some axes, as `numpy.mean`. The parameters and shapes are those of `sum`.

    Notes
    -----
    Integers give float64. The numerics are those of `sum`, and the division may lose one subnormal
    step. The mean of no elements is NaN.

    Examples
    --------
    >>> ck.mean([[1, 2], [3, 4]], axis=-1, keepdims=True)
    array([[1.5],
           [3.5]])
    """
    options = _options("mean", axis, dtype, keepdims)
    return MEAN.run((a,), options, out, algo, (a, axis, dtype, keepdims))


@VAR.operator
def var(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The variance over some axes, as `numpy.var`, in one pass over memory.

    Parameters
    ----------
    a, axis, dtype, out, keepdims, algo
        As for `mean`.
    ddof : float
        The sum of squares is divided by `n - ddof`, or by 0 if that is negative.

    Returns
    -------
    ndarray
        The shape of `a` without `axis`; a NumPy scalar if no axis is left.

    Notes
    -----
    The squares are taken about the mean, so the relative error stays within `40 * eps` however
    far the data lie from 0, plus one subnormal step. Only the result can overflow or underflow,
    not the squares. A constant row gives exactly 0.

    Examples
    --------
    >>> ck.var(np.float32([30000, 30001, 30002, 30005]))
    np.float32(3.5)
    """
    options = _options("var", axis, dtype, keepdims, ddof)
    return VAR.run((a,), options, out, algo, (a, axis, dtype, ddof, keepdims))


@STD.operator
def std(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The standard deviation, as `numpy.std`. The parameters and shapes are those of `var`.

    Notes
    -----
    The numerics are those of `var`. It is accurate even where the variance is out of range.

    Examples
    --------
    >>> ck.std([[1, 3], [2, 8]], axis=1)
    array([1., 3.])
    """
    options = _options("std", axis, dtype, keepdims, ddof)
    return STD.run((a,), options, out, algo, (a, axis, dtype, ddof, keepdims))


@MAX.operator
def max(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The largest element over some axes, as `numpy.max`.

    Parameters
    ----------
    a, axis, out, keepdims, algo
        As for `sum`.

    Returns
    -------
    ndarray
        The shape of `a` without `axis`, and its dtype; a NumPy scalar if no axis is left.

    Notes
    -----
    A NaN makes the result NaN. An empty axis raises `ValueError`.

    Examples
    --------
    >>> ck.max([[1.0, 5.0], [np.nan, 2.0]], axis=0)
    array([nan,  5.])
    """
    options = plain_axis("max", axis), flag("max", "keepdims", keepdims)
    return MAX.run((a,), options, out, algo, (a, axis, keepdims))


@MIN.operator
def min(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The smallest element over some axes, as `numpy.min`. All else is as for `max`.

    Examples
    --------
    >>> ck.min([[1, 5], [4, 2]], axis=1)
    array([1, 2])
    """
    options = plain_axis("min", axis), flag("min", "keepdims", keepdims)
    return MIN.run((a,), options, out, algo, (a, axis, keepdims))


@ARGMAX.operator
def argmax(
    a: ArrayLike,
    axis: int | None = None,
    out: Array | None = None,
    *,
    keepdims: bool = False,
    algo: str | None = None,
) -> Any:
    """The index of the largest element along an axis, as `numpy.argmax`.

    Parameters
    ----------
    a, out, keepdims, algo
        As for `sum`.
    axis : int, optional
        By default, `a` is read as if it were flat.

    Returns
    -------
    ndarray
        `numpy.intp`, in the shape of `a` without `axis`; a NumPy scalar if no axis is left.

    Notes
    -----
    It finds the first NaN, or else the first of equal elements. An empty axis raises `ValueError`.

    Examples
    --------
    >>> ck.argmax([[1, 5, 5], [4, 2, 0]], axis=1)
    array([1, 0])
    """
    options = plain_axis("argmax", axis), flag("argmax", "keepdims", keepdims)
    return ARGMAX.run((a,), options, out, algo, (a, axis, keepdims))


@ARGMIN.operator
def argmin(
    a: ArrayLike,
    axis: int | None = None,
    out: Array | None = None,
    *,
    keepdims: bool = False,
    algo: str | None = None,
) -> Any:
    """The index of the smallest element, as `numpy.argmin`. All else is as for `argmax`.

    Examples
    --------
    >>> ck.argmin([3.0, 1.0, np.nan, 0.0])
    np.int64(2)
    """
    options = plain_axis("argmin", axis), flag("argmin", "keepdims", keepdims)
    return ARGMIN.run((a,), options, out, algo, (a, axis, keepdims))


@CUMSUM.operator
def cumsum(
    a: ArrayLike,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    *,
    algo: str | None = None,
) -> Array:
    """The cumulative sum along an axis, as `numpy.cumsum`.

    Parameters
    ----------
    a, dtype, algo
        As for `sum`.
    axis : int, optional
        By default, `a` is read as if it were flat.
    out : ndarray, optional
        Where to put the result. It may be `a` itself, at no cost.

    Returns
    -------
    ndarray
        The shape of `a`, or `(a.size,)` without `axis`.

    Notes
    -----
    All floats are added in float64, in blocks, and each result is rounded once.

    Examples
    --------
    >>> ck.cumsum([[1, 2], [3, 4]], axis=1)
    array([[1, 3],
           [3, 7]])
    """
    options = plain_axis("cumsum", axis), optional_dtype("cumsum", dtype)
    return CUMSUM.run((a,), options, out, algo, (a, axis, dtype))
