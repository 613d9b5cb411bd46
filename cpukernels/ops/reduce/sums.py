"""`sum`, `prod`, `mean` and `cumsum`."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cpukernels.ops.reduce import results
from cpukernels.ops.reduce.problem import (
    DType,
    exotic_dtype,
    family,
    mean_dtype,
    reader,
    reduction,
    sum_dtype,
)
from cpukernels.ops.reduce.rows import (
    AxisLike,
    Elements,
    Rows,
    axes_of,
    plain_axis,
    result_like_input,
    split_axes,
)
from cpukernels.ops.reduce.scan import SCAN
from cpukernels.ops.reduce.summaries import IntegerProduct, Product, Sum
from cpukernels.runtime.arrays import Array, c_strides, element_of, result_for
from cpukernels.runtime.dtypes import kind_of, optional_dtype
from cpukernels.runtime.options import flag


def _analyse(op: str, x: Array, out: Any, axis: AxisLike, asked: DType | None, keep: bool) -> Rows:
    dtype = (mean_dtype if op == "mean" else sum_dtype)(x, asked, out)
    is_float = kind_of(dtype) == "f"
    if op == "mean":
        how = reader(Sum, dtype, results.mean) if is_float else None
    elif op == "prod" and is_float:
        how = reader(Product, dtype, results.product)
    else:
        how = reader(Sum if op == "sum" else IntegerProduct, dtype, results.first_plane)
    return reduction(
        op, x, out, axis, keep, dtype, how, functools.partial(getattr(np, op), dtype=asked)
    )


def _analyse_scan(op: str, x: Array, out: Any, axis: int | None, asked: DType | None) -> Rows:
    kept, reduced = split_axes(op, axis, x.ndim)
    dtype, fallback = sum_dtype(x, asked, out), None
    source, target = element_of(x.dtype), element_of(dtype)
    if not (source and target):
        fallback = functools.partial(np.cumsum, axis=axis, dtype=asked)
        dtype = exotic_dtype("cumsum", fallback, x)
    result = result_like_input(op, x, dtype, out) if kept else result_for(op, (x.size,), dtype, out)
    steps = result.strides if kept else c_strides(x.shape, result.strides[0])
    axes = (axes_of(x.shape, each, x.strides, steps) for each in (kept, reduced))
    elements = Elements(source or "uint8", target or "uint8")
    return Rows((result,), next(axes), next(axes), elements, None, SCAN, True, fallback=fallback)


def _options(op: str, axis: Any, dtype: Any, keepdims: Any) -> tuple[Any, ...]:
    return plain_axis(op, axis), optional_dtype(op, dtype), flag(op, "keepdims", keepdims)


SUM, PROD, MEAN = (family(op, _analyse) for op in ("sum", "prod", "mean"))
CUMSUM = family("cumsum", _analyse_scan, scans=True)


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
    return SUM.run(
        (a, None, None),
        _options("sum", axis, dtype, keepdims),
        out,
        algo,
        (a, axis, dtype, keepdims),
    )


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
    return PROD.run(
        (a, None, None),
        _options("prod", axis, dtype, keepdims),
        out,
        algo,
        (a, axis, dtype, keepdims),
    )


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
    return MEAN.run(
        (a, None, None),
        _options("mean", axis, dtype, keepdims),
        out,
        algo,
        (a, axis, dtype, keepdims),
    )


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
    options = plain_axis("cumsum", axis, several=False), optional_dtype("cumsum", dtype)
    return CUMSUM.run((a, None, None), options, out, algo, (a, axis, dtype))
