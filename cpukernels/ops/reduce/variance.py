"""`var` and `std`."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cpukernels.ops.reduce import results
from cpukernels.ops.reduce.moments import Moments
from cpukernels.ops.reduce.problem import DType, family, mean_dtype, reader, reduction
from cpukernels.ops.reduce.rows import AxisLike, Rows, plain_axis
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.dtypes import kind_of, optional_dtype
from cpukernels.runtime.options import flag, real_number


def _analyse(
    op: str, x: Array, out: Any, axis: AxisLike, asked: DType | None, ddof: float, keep: bool
) -> Rows:
    dtype, rule = mean_dtype(x, asked, out), results.variance if op == "var" else results.deviation
    how = reader(Moments, dtype, rule) if kind_of(dtype) == "f" else None
    numpy_function = functools.partial(getattr(np, op), dtype=asked, ddof=ddof)
    return reduction(op, x, out, axis, keep, dtype, how, numpy_function, ddof=ddof)


def _options(op: str, axis: Any, dtype: Any, ddof: Any, keepdims: Any) -> tuple[Any, ...]:
    lost = 0.0 if type(ddof) is int and not ddof else real_number(op, "ddof", ddof)
    return plain_axis(op, axis), optional_dtype(op, dtype), lost, flag(op, "keepdims", keepdims)


VAR, STD = family("var", _analyse), family("std", _analyse)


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
    return VAR.run(
        (a, None, None),
        _options("var", axis, dtype, ddof, keepdims),
        out,
        algo,
        (a, axis, dtype, ddof, keepdims),
    )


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
    return STD.run(
        (a, None, None),
        _options("std", axis, dtype, ddof, keepdims),
        out,
        algo,
        (a, axis, dtype, ddof, keepdims),
    )
