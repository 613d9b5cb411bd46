"""`layer_norm` and `rms_norm`."""

import functools
from typing import Any

from numpy.typing import ArrayLike

from cpukernels.dispatch.family import Family
from cpukernels.ops.norm.formulas import RESCALED, STANDARDISED, rescaling, standardising
from cpukernels.ops.norm.problem import check_eps, float_dtype, normalisation, parameter_strides
from cpukernels.ops.reduce.moments import Moments, Squares
from cpukernels.ops.reduce.rows import (
    AxisLike,
    Rows,
    axes_of,
    plain_axis,
    result_like_input,
    split_axes,
)
from cpukernels.ops.reduce.table import ACROSS, ALONG, NAIVE
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.options import real_number

_RECIPES = {
    "layer_norm": (Moments, standardising, STANDARDISED),
    "rms_norm": (Squares, rescaling, RESCALED),
}


def _analyse(
    op: str, x: Array, weight: Any, bias: Any, out: Any, eps: float, axis: AxisLike
) -> Rows:
    check_eps(op, eps)
    dtype, (kept, reduced) = float_dtype(op, x), split_axes(op, axis, x.ndim)
    weight_strides = parameter_strides(op, "weight", weight, x, reduced)
    bias_strides = parameter_strides(op, "bias", bias, x, reduced)
    result = result_like_input(op, x, dtype, out)
    strides = x.strides, result.strides, weight_strides, bias_strides
    axes = axes_of(x.shape, kept, *strides), axes_of(x.shape, reduced, *strides)
    return normalisation(result, *axes, (x, weight, bias), _RECIPES[op], eps=eps)


LAYER_NORM, RMS_NORM = (
    Family(
        op, functools.partial(_analyse, op), ALONG, ACROSS, NAIVE, optional=(1, 2), in_place=(0,)
    )
    for op in _RECIPES
)


@LAYER_NORM.operator
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    axis: AxisLike = -1,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, with the mean and variance over `axis`.

    Parameters
    ----------
    x : array_like
        Any shape and strides.
    weight, bias : array_like, optional
        Their axes are those that `axis` names, in the order in which `x` has them.
    eps : float
    axis : int or tuple of int
    out : ndarray, optional
        Where to put the result. It may be `x` itself, at no cost.
    algo : str, optional
        One of `algorithms(layer_norm)`, in place of the cheapest.

    Returns
    -------
    ndarray
        The shape and dtype of `x`; float64 for integers.

    Notes
    -----
    The variance is that of `var`, with `ddof=0`. The result is accurate however far a row lies
    from 0, and finite for any finite row. A constant row gives `bias`.

    Examples
    --------
    >>> ck.layer_norm(np.float32([30000, 30001, 30002, 30005])).round(4)
    array([-1.069 , -0.5345,  0.    ,  1.6036], dtype=float32)
    """
    if type(eps) is not float or type(axis) is not int:
        eps, axis = real_number("layer_norm", "eps", eps), plain_axis("layer_norm", axis)
    return LAYER_NORM.run((x, weight, bias), (eps, axis), out, algo, (x, weight, bias, eps, axis))


@RMS_NORM.operator
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    axis: AxisLike = -1,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight`. The parameters and shapes are those of `layer_norm`.

    Notes
    -----
    The squares do not overflow, nor do they underflow where `eps` is too small to hide it.

    Examples
    --------
    >>> ck.rms_norm(np.float32([3e20, -4e20])).round(4)
    array([ 0.8485, -1.1314], dtype=float32)
    """
    if type(eps) is not float or type(axis) is not int:
        eps, axis = real_number("rms_norm", "eps", eps), plain_axis("rms_norm", axis)
    return RMS_NORM.run((x, weight, None), (eps, axis), out, algo, (x, weight, eps, axis))
