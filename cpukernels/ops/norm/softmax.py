"""`softmax`, `log_softmax` and `logsumexp`."""

import functools
from typing import Any

from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.dispatch.family import Family
from cpukernels.ops.norm.formulas import LOG_WEIGHT, WEIGHT, weighing
from cpukernels.ops.norm.logarithms import Excess, log_of_sum, log_weighing
from cpukernels.ops.norm.problem import float_dtype, normalisation
from cpukernels.ops.norm.three_pass import a_row_is_one_block, three_pass
from cpukernels.ops.reduce.problem import reader, reduction
from cpukernels.ops.reduce.rows import (
    AxisLike,
    Rows,
    axes_of,
    plain_axis,
    result_like_input,
    split_axes,
)
from cpukernels.ops.reduce.summaries import Exponentials
from cpukernels.ops.reduce.table import ACROSS, NAIVE, along
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.options import flag

_RECIPES = {
    "softmax": (Exponentials, weighing, WEIGHT),
    "log_softmax": (Excess, log_weighing, LOG_WEIGHT),
}


def _analyse(op: str, x: Array, _weight: None, _bias: None, out: Any, axis: AxisLike) -> Rows:
    dtype, (kept, reduced) = float_dtype(op, x), split_axes(op, axis, x.ndim)
    result = result_like_input(op, x, dtype, out)
    strides = x.strides, result.strides
    axes = axes_of(x.shape, kept, *strides), axes_of(x.shape, reduced, *strides)
    return normalisation(result, *axes, (x, None, None), _RECIPES[op])


def _analyse_sum(
    x: Array, _weight: None, _bias: None, out: Any, axis: AxisLike, keep: bool
) -> Rows:
    dtype = float_dtype("logsumexp", x)
    return reduction("logsumexp", x, out, axis, keep, dtype, reader(Excess, dtype, log_of_sum))


_TABLE = Algorithm("online", along), ACROSS, NAIVE
SOFTMAX = Family(
    "softmax",
    functools.partial(_analyse, "softmax"),
    Algorithm("three_pass", three_pass, legal=a_row_is_one_block, reproducible=False),
    *_TABLE,
    optional=(1, 2),
    in_place=(0,),
)
LOG_SOFTMAX = Family(
    "log_softmax",
    functools.partial(_analyse, "log_softmax"),
    *_TABLE,
    optional=(1, 2),
    in_place=(0,),
)
LOGSUMEXP = Family("logsumexp", _analyse_sum, *_TABLE, optional=(1, 2))


@SOFTMAX.operator
def softmax(
    x: ArrayLike, axis: AxisLike = -1, *, out: Array | None = None, algo: str | None = None
) -> Array:
    """`exp(x) / sum(exp(x))` over some axes.

    Parameters
    ----------
    x : array_like
        Any shape and strides.
    axis : int, tuple of int or None
        None stands for all axes.
    out : ndarray, optional
        Where to put the result. It may be `x` itself, at no cost.
    algo : str, optional
        One of `algorithms(softmax)`, in place of the cheapest.

    Returns
    -------
    ndarray
        The shape and dtype of `x`; float64 for integers.

    Notes
    -----
    The maximum is subtracted first, so nothing overflows. `-inf` gets a weight of exactly 0. A
    row that holds a NaN, `inf`, or only `-inf` gives NaN throughout.

    Examples
    --------
    >>> ck.softmax([1000.0, 1000.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    return SOFTMAX.run((x, None, None), (plain_axis("softmax", axis),), out, algo, (x, axis))


@LOG_SOFTMAX.operator
def log_softmax(
    x: ArrayLike, axis: AxisLike = -1, *, out: Array | None = None, algo: str | None = None
) -> Array:
    """`x - logsumexp(x)` over some axes. The parameters and shapes are those of `softmax`.

    Notes
    -----
    It is finite where `log(softmax(x))` would underflow.

    Examples
    --------
    >>> ck.log_softmax([0.0, -1000.0])
    array([    0., -1000.])
    """
    return LOG_SOFTMAX.run(
        (x, None, None), (plain_axis("log_softmax", axis),), out, algo, (x, axis)
    )


@LOGSUMEXP.operator
def logsumexp(
    x: ArrayLike,
    axis: AxisLike = None,
    *,
    keepdims: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """`log(sum(exp(x)))` over some axes, in one pass over memory.

    Parameters
    ----------
    x, axis, keepdims, out, algo
        As for `sum`.

    Returns
    -------
    ndarray
        The shape of `x` without `axis`, and its dtype (float64 for integers); a NumPy scalar if
        no axis is left.

    Notes
    -----
    Nothing overflows. An empty row, or one of only `-inf`, gives `-inf`.

    Examples
    --------
    >>> ck.logsumexp([[1000.0, 1000.0], [-np.inf, -np.inf]], axis=1).round(4)
    array([1000.6931,      -inf])
    """
    options = plain_axis("logsumexp", axis), flag("logsumexp", "keepdims", keepdims)
    return LOGSUMEXP.run((x, None, None), options, out, algo, (x, axis, keepdims))
