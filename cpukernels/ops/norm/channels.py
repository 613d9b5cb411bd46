"""`group_norm` and `batch_norm`."""

import functools
from typing import Any

from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.dispatch.family import Family
from cpukernels.ops.norm.apply import writer
from cpukernels.ops.norm.formulas import STANDARDISED, standardising
from cpukernels.ops.norm.given import Channels, given
from cpukernels.ops.norm.pooled import groups_are_small, pooled
from cpukernels.ops.norm.problem import (
    check_eps,
    float_dtype,
    normalisation,
    parameter_strides,
    real_element,
)
from cpukernels.ops.reduce.moments import Moments
from cpukernels.ops.reduce.rows import Axis, Elements, Rows, axes_of, result_like_input
from cpukernels.ops.reduce.table import ACROSS, ALONG, NAIVE
from cpukernels.runtime.arrays import Array, element_of
from cpukernels.runtime.options import flag, real_number, whole_number


def _channel_axis(op: str, x: Array, channels_last: bool) -> int:
    if x.ndim < 2:
        expected = "(N, *space, C)" if channels_last else "(N, C, *space)"
        raise ValueError(f"{op}: x has shape {x.shape}, expected {expected}")
    return x.ndim - 1 if channels_last else 1


def _analyse_groups(
    x: Array, weight: Any, bias: Any, out: Any, groups: int, eps: float, channels_last: bool
) -> Rows:
    op = "group_norm"
    check_eps(op, eps)
    dtype, channel = float_dtype(op, x), _channel_axis(op, x, channels_last)
    if not 1 <= groups <= max(x.shape[channel], 1) or x.shape[channel] % groups:
        raise ValueError(f"{op}: groups={groups} must divide the {x.shape[channel]} channels of x")
    weight_strides = parameter_strides(op, "weight", weight, x, [channel])
    bias_strides = parameter_strides(op, "bias", bias, x, [channel])
    result = result_like_input(op, x, dtype, out)
    order = 0, channel, *(i for i in range(1, x.ndim) if i != channel)
    strides = x.strides, result.strides, weight_strides, bias_strides
    samples, channels, *space = axes_of(x.shape, order, *strides)
    members = channels._replace(extent=channels.extent // groups)
    kept = samples, Axis(groups, *(members.extent * stride for stride in members[1:]))
    recipe = Moments, standardising, STANDARDISED
    return normalisation(result, kept, (members, *space), (x, weight, bias), recipe, eps=eps)


def _analyse_batch(
    x: Array, mean: Array, var: Array, weight: Any, bias: Any, out: Any, eps: float, last: bool
) -> Channels:
    op, statistics = "batch_norm", {"mean": mean, "var": var, "weight": weight, "bias": bias}
    check_eps(op, eps)
    dtype, channel = float_dtype(op, x), _channel_axis(op, x, last)
    steps = [parameter_strides(op, *each, x, [channel])[channel] for each in statistics.items()]
    result, target = result_like_input(op, x, dtype, out), element_of(dtype) or ""
    others = (i for i in range(x.ndim) if i != channel)
    return Channels(
        (result,),
        axes_of(x.shape, [channel], x.strides, result.strides),
        axes_of(x.shape, others, x.strides, result.strides),
        Elements(real_element(op, "x", x), target),
        writer=writer(STANDARDISED, target),
        eps=eps,
        given_elements=tuple(real_element(op, *each) for each in statistics.items()),
        given_strides=tuple(steps),
    )


GROUP_NORM = Family(
    "group_norm",
    _analyse_groups,
    *(ALONG, ACROSS, Algorithm("pooled", pooled, groups_are_small, reproducible=False), NAIVE),
    optional=(1, 2),
    in_place=(0,),
)
BATCH_NORM = Family(
    "batch_norm",
    _analyse_batch,
    *(Algorithm(name, functools.partial(given, name)) for name in ("along", "across", "naive")),
    optional=(3, 4),
    in_place=(0,),
)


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
    groups = whole_number("group_norm", "groups", groups)
    options = (
        groups,
        real_number("group_norm", "eps", eps),
        flag("group_norm", "channels_last", channels_last),
    )
    return GROUP_NORM.run(
        (x, weight, bias), options, out, algo, (x, groups, weight, bias, eps, channels_last)
    )


@BATCH_NORM.operator
def batch_norm(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, with given statistics for each channel.

    Parameters
    ----------
    x : array_like
        (N, C, *space), or (N, *space, C) with `channels_last`.
    mean, var : array_like
        (C,).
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
    options = (
        real_number("batch_norm", "eps", eps),
        flag("batch_norm", "channels_last", channels_last),
    )
    return BATCH_NORM.run(
        (x, mean, var, weight, bias),
        options,
        out,
        algo,
        (x, mean, var, weight, bias, eps, channels_last),
    )
