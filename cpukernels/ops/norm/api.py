"""The norms and softmax: their checks, and their tables of algorithms."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.dispatch.family import Family
from cpukernels.loops.axes import Axis
from cpukernels.ops.norm import formulas
from cpukernels.ops.norm.apply import keep_coefficients, writer
from cpukernels.ops.norm.channels import given, groups_are_small, pooled
from cpukernels.ops.norm.naive import NAIVE_BATCH_NORM, NAIVE_LOGARITHM, NAIVE_NORM, SOFTMAX_RUNGS
from cpukernels.ops.norm.three_pass import a_row_is_one_block, three_pass
from cpukernels.ops.reduce.plan import ACROSS, ALONG, SCALAR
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
from cpukernels.ops.reduce.reducers import Moments, Squares
from cpukernels.runtime.arrays import Array, element_of
from cpukernels.runtime.dtypes import kind_of
from cpukernels.runtime.options import flag, real_number, whole_number

_NORMS = {  # each has a reducer, an epilogue and a formula
    "layer_norm": (Moments, formulas.standardising, formulas.STANDARDISED),
    "group_norm": (Moments, formulas.standardising, formulas.STANDARDISED),
    "batch_norm": (Moments, formulas.standardising, formulas.STANDARDISED),
    "rms_norm": (Squares, formulas.rescaling, formulas.RESCALED),
    "softmax": (formulas.Exponentials, formulas.weighing, formulas.WEIGHT),
    "log_softmax": (formulas.Excess, formulas.log_weighing, formulas.LOG_WEIGHT),
}


def _real_element(op: str, name: str, x: Array | None) -> str:
    """Give the element type of an operand, or "" if it is absent."""
    element = "" if x is None else element_of(x.dtype)
    if x is not None and element is None:
        raise TypeError(f"{op}: {name} has dtype {x.dtype}, expected a real float or integer")
    return element or ""


def _result_dtype(op: str, x: Array, eps: float = 0.0) -> DType:
    """Check `eps` and `x`, and give the dtype of `x`, or float64 for integers."""
    if not 0 <= eps < math.inf:
        raise ValueError(f"{op}: eps must be finite and at least 0, got {eps}")
    _real_element(op, "x", x)
    return x.dtype if kind_of(x.dtype) == "f" else np.dtype(np.float64)


def _parameter_strides(
    op: str, name: str, parameter: Array | None, x: Array, axes: Sequence[int]
) -> list[int]:
    """Give the strides with which a parameter, which has these axes of `x`, reads as all of `x`."""
    if parameter is None:
        return [0] * x.ndim
    _real_element(op, name, parameter)
    expected = tuple(x.shape[i] for i in axes)
    if parameter.shape != expected:
        shapes = f"{name} has shape {parameter.shape}, expected {expected}"
        raise ValueError(f"{op}: {shapes} for x of shape {x.shape}")
    steps = dict(zip(axes, parameter.strides, strict=True))
    return [steps.get(i, 0) for i in range(x.ndim)]


def _channel_axis(op: str, x: Array, channels_last: bool) -> int:
    if x.ndim < 2:
        expected = "(N, *space, C)" if channels_last else "(N, C, *space)"
        raise ValueError(f"{op}: x has shape {x.shape}, expected {expected}")
    return x.ndim - 1 if channels_last else 1


def _analyse(op: str, x: Array, *rest: Any, own: list[int] | None = None) -> Rows:
    """State a norm over `axis`. The `given` weight and bias have those axes, or their `own`.

    A softmax is given neither, and its `eps` is 0.
    """
    *given, out, eps, axis = rest
    dtype, (kept, reduced) = _result_dtype(op, x, eps), split_axes(op, axis, x.ndim)
    named = zip(("weight", "bias"), given, strict=False)
    steps = [_parameter_strides(op, name, each, x, own or reduced) for name, each in named]
    result = result_like_input(op, x, dtype, out)
    strides, reduced = (x.strides, result.strides, *steps), axis if own else reduced
    axes = axes_of(x.shape, kept, reduced, strides)
    elements = elements_of(x.dtype, dtype, *(None if y is None else y.dtype for y in given))
    reducer, epilogue, formula = _NORMS[op]
    writing, finish, inputs = writer(formula, elements.out), keep_coefficients, 1 + len(given)
    return Rows((result,), *axes, elements, reducer, epilogue, writing, finish, inputs, eps=eps)


def _analyse_logsumexp(x: Array, out: Any, axis: AxisLike, keep: bool) -> Rows:
    op, dtype = "logsumexp", _result_dtype("logsumexp", x)
    return reduction(op, x, out, axis, keep, dtype, formulas.Excess, formulas.log_of_sum)


def _analyse_groups(
    x: Array, weight: Any, bias: Any, out: Any, groups: int, eps: float, channels_last: bool
) -> Rows:
    """State a norm over whole samples, and then split the channels into groups and members."""
    op = "group_norm"
    _result_dtype(op, x, eps)
    channel = _channel_axis(op, x, channels_last)
    if not 1 <= groups <= max(x.shape[channel], 1) or x.shape[channel] % groups:
        raise ValueError(f"{op}: groups={groups} must divide the {x.shape[channel]} channels of x")
    order = channel, *(i for i in range(1, x.ndim) if i != channel)
    p = _analyse(op, x, weight, bias, out, eps, order, own=[channel])
    (extent, strides), *space = p.reduced
    members = Axis(extent // groups, strides)
    kept = *p.kept, Axis(groups, tuple(members.extent * stride for stride in strides))
    return replace(p, kept=kept, reduced=(members, *space))


def _analyse_batch(
    x: Array, mean: Array, var: Array, weight: Any, bias: Any, out: Any, eps: float, last: bool
) -> Rows:
    op, statistics = "batch_norm", {"mean": mean, "var": var, "weight": weight, "bias": bias}
    _result_dtype(op, x, eps)
    channel = _channel_axis(op, x, last)
    steps = [_parameter_strides(op, *each, x, [channel])[channel] for each in statistics.items()]
    elements = [_real_element(op, *each) for each in statistics.items()]
    p = _analyse(op, x, out, eps, tuple(i for i in range(x.ndim) if i != channel))
    return replace(p, reducer=None, epilogue=None, given=tuple(zip(elements, steps, strict=True)))


def _analyse_own(x: Array, weight: Any, bias: Any, out: Any, eps: float, last: bool) -> Rows:
    """State a batch norm on the batch's own statistics."""
    channel = _channel_axis("batch_norm", x, last)
    others = tuple(i for i in range(x.ndim) if i != channel)
    return _analyse("batch_norm", x, weight, bias, out, eps, others, own=[channel])


_PLAIN = ALONG, ACROSS, SCALAR, NAIVE_NORM
_ONLINE = Algorithm("online", ALONG.schedule), ACROSS, SCALAR
_THREE_PASS = Algorithm("three_pass", three_pass, a_row_is_one_block, reproducible=False)
_POOLED = Algorithm("pooled", pooled, groups_are_small, reproducible=False)
_GIVEN = (
    Algorithm("along", partial(given, "along")),
    Algorithm("across", partial(given, "across")),
    Algorithm("scalar", partial(given, "scalar"), reference=True),
    NAIVE_BATCH_NORM,
)
_family = partial(Family[Rows], in_place=(0,))
LAYER_NORM = _family("layer_norm", partial(_analyse, "layer_norm"), *_PLAIN, optional=(1, 2))
RMS_NORM = _family("rms_norm", partial(_analyse, "rms_norm"), *_PLAIN, optional=(1,))
GROUP_NORM = _family(
    "group_norm", _analyse_groups, ALONG, ACROSS, _POOLED, SCALAR, NAIVE_NORM, optional=(1, 2)
)
BATCH_NORM = _family("batch_norm", _analyse_batch, *_GIVEN, optional=(3, 4))
OWN_BATCH_NORM = _family("batch_norm", _analyse_own, *_PLAIN, optional=(1, 2))
SOFTMAX = _family("softmax", partial(_analyse, "softmax"), _THREE_PASS, *_ONLINE, *SOFTMAX_RUNGS)
LOG_SOFTMAX = _family("log_softmax", partial(_analyse, "log_softmax"), *_ONLINE, NAIVE_LOGARITHM)
LOGSUMEXP = Family("logsumexp", _analyse_logsumexp, *_ONLINE, NAIVE_LOGARITHM)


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
    return RMS_NORM.run((x, weight), (eps, axis), out, algo, (x, weight, eps, axis))


@GROUP_NORM.operator
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`layer_norm` over each sample's groups of channels, with a weight and bias for each channel.

    Parameters
    ----------
    x : array_like
        (N, C, *space), or (N, *space, C) with `channels_last`.
    groups : int
        It divides C. With C groups, this is instance normalisation.
    weight, bias : array_like, optional
        (C,).
    eps, out, algo
        As for `layer_norm`.
    channels_last : bool

    Returns
    -------
    ndarray
        The shape and dtype of `x`; float64 for integers.

    Notes
    -----
    The numerics are those of `layer_norm`.

    Examples
    --------
    >>> ck.group_norm([[1.0, 3.0, 10.0, 30.0]], 2, eps=0)
    array([[-1.,  1., -1.,  1.]])
    """
    op = "group_norm"
    groups = whole_number(op, "groups", groups)
    options = groups, real_number(op, "eps", eps), flag(op, "channels_last", channels_last)
    arguments = x, groups, weight, bias, eps, channels_last
    return GROUP_NORM.run((x, weight, bias), options, out, algo, arguments)


@BATCH_NORM.operator
def batch_norm(
    x: ArrayLike,
    mean: ArrayLike | None,
    var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, with statistics for each channel.

    Parameters
    ----------
    x : array_like
        (N, C, *space), or (N, *space, C) with `channels_last`.
    mean, var : array_like or None
        (C,). With None for both, as in training, they are those of `x` itself, with `ddof=0`.
    weight, bias : array_like, optional
        (C,).
    eps, out, algo
        As for `layer_norm`.
    channels_last : bool

    Returns
    -------
    ndarray
        The shape and dtype of `x`; float64 for integers.

    Notes
    -----
    The mean is subtracted first, so data far from 0 lose no accuracy. Statistics that are wider
    than `x` keep their precision and their range.

    Examples
    --------
    >>> ck.batch_norm([[1.0, 10.0], [3.0, 30.0]], [2.0, 20.0], [1.0, 100.0], eps=0)
    array([[-1., -1.],
           [ 1.,  1.]])
    """
    op, arguments = "batch_norm", (x, mean, var, weight, bias, eps, channels_last)
    options = real_number(op, "eps", eps), flag(op, "channels_last", channels_last)
    if mean is None and var is None:
        return OWN_BATCH_NORM.run((x, weight, bias), options, out, algo, arguments)
    return BATCH_NORM.run((x, mean, var, weight, bias), options, out, algo, arguments)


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
    return SOFTMAX.run((x,), (0.0, plain_axis("softmax", axis)), out, algo, (x, axis))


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
    return LOG_SOFTMAX.run((x,), (0.0, plain_axis("log_softmax", axis)), out, algo, (x, axis))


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
    return LOGSUMEXP.run((x,), options, out, algo, (x, axis, keepdims))
