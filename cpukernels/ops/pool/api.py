"""The pools: their checks and their table of algorithms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.dispatch.family import Family
from cpukernels.loops.window import (
    LARGEST,
    Padding,
    PerAxis,
    WindowAxis,
    five_axes,
    is_sequence,
    paddings,
    per_axis,
    sizes,
    window_axis,
)
from cpukernels.ops.move.steps import composed
from cpukernels.ops.pool.channels import channels, channels_are_contiguous
from cpukernels.ops.pool.copied import copy_and_pool, is_out_of_reach
from cpukernels.ops.pool.indices import or_with_indices
from cpukernels.ops.pool.naive import NAIVE
from cpukernels.ops.pool.plan import Fold, Geometry, Pool, most_cells, strides_of
from cpukernels.ops.pool.rows import rows, rows_are_contiguous
from cpukernels.ops.pool.scalar import scalar
from cpukernels.ops.pool.whole import one_window_of_all, whole
from cpukernels.runtime.arrays import Array, result_for
from cpukernels.runtime.dtypes import FLOATS, element_among
from cpukernels.runtime.options import flag, remembered, whole_between
from cpukernels.simd import cdiv

_LONGEST_FLOAT32_SUM = 128  # along a row or a column of a window; a longer one is added in float64
_FLAGS = "ceil_mode", "channels_last", "count_include_pad", "return_indices"


@remembered
def _options(
    op: str, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, *flags: Any
) -> tuple[Any, ...]:
    """Give (kernel, stride, dilation, padding) for each axis, and then the flags."""
    kernel = sizes(op, "kernel_size", kernel, rank)
    absent = stride is None or (is_sequence(stride) and len(stride) == 0)
    stride = kernel if absent else sizes(op, "stride", stride, rank)
    dilation, padding = sizes(op, "dilation", dilation, rank), paddings(op, padding, rank)
    windows = tuple(zip(kernel, stride, dilation, padding, strict=True))
    return windows, *map(partial(flag, op), _FLAGS, flags)


def _space(op: str, x: Array, rank: int, last: bool) -> tuple[int, ...]:
    element_among(op, "x", x, FLOATS)
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank - 1 :]:
        space = ("L", "H, W", "D, H, W")[rank - 1]
        axes = f"{space}, C" if last else f"C, {space}"
        raise ValueError(
            f"{op}: x has shape {x.shape}, expected (N, {axes}) or ({axes}); only N may be 0"
        )
    return x.shape[-rank - 1 : -1] if last else x.shape[-rank:]


def _axis(op: str, x: Array, size: int, window: Any, ceil_mode: bool) -> WindowAxis:
    taps, stride, dilation, padding = window
    axis = window_axis(size, taps, stride, dilation, padding, ceil_mode)
    padding, span = (axis.before, axis.after), axis.span
    if max(padding) > span // 2:
        raise ValueError(f"{op}: padding is {padding}, expected at most half the window of {span}")
    if axis.outputs < 1:
        misfit = f"a window of {span} does not fit an axis of {size} with padding {padding}"
        raise ValueError(f"{op}: x has shape {x.shape}; {misfit}")
    return axis


def _analyse(op: str, x: Array, out: Any, windows: Any, ceil_mode: bool, *flags: bool) -> Pool:
    space = _space(op, x, len(windows), flags[0])
    axes = [_axis(op, x, *each, ceil_mode) for each in zip(space, windows, strict=True)]
    return _state(op, x, out, axes, *flags)


def _analyse_adaptive(x: Array, out: Any, outputs: tuple[int | None, ...], last: bool) -> Pool:
    """An axis that the windows do not share out evenly gets a stride of 0."""
    op, axes = "adaptive_avg_pool2d", []
    for n, wanted in zip(_space(op, x, len(outputs), last), outputs, strict=True):
        count = n if wanted is None else wanted
        taps, is_even = cdiv(n, count), n % count == 0
        axes.append(WindowAxis(n, count, *((taps, taps) if is_even else (taps + 1, 0))))
    return _state(op, x, out, axes, last, False, False)


def _state(
    op: str, x: Array, out: Any, axes: Sequence[WindowAxis], last: bool, pads: bool, indexed: bool
) -> Pool:
    rank, space = len(axes), tuple(axis.outputs for axis in axes)
    items, depth, *_ = five_axes(x.shape, rank, last, 1)
    shape = x.shape[: -rank - 1] + ((*space, depth) if last else (depth, *space))
    results = [result_for(op, shape, x.dtype, out)]
    if indexed:
        results.append(result_for(op, shape, np.dtype(np.int64)))
    deep, down, across = [WindowAxis(1, 1)] * (3 - rank) + [*axes]
    strides = (strides_of(each, rank, last) for each in (x, results[0]))
    largest, element = op.startswith("max"), x.dtype.name
    longest = max(most_cells(deep) * most_cells(down), most_cells(across))
    is_wide = element == "float64" or (not largest and longest > _LONGEST_FLOAT32_SUM)
    adaptive = not all(axis.stride for axis in axes)
    fold = Fold(largest, element, "float64" if is_wide else "float32", rank == 3, adaptive)
    return Pool((*results,), fold, Geometry(items, depth, deep, down, across, pads, *strides))


_ALIKE = (
    Algorithm("channels", or_with_indices(channels, vectors=True), channels_are_contiguous),
    Algorithm("rows", rows, rows_are_contiguous),
    Algorithm("scalar", or_with_indices(scalar, vectors=False)),
)
POOLS = (
    *_ALIKE,
    Algorithm("whole", whole, one_window_of_all, reproducible=False),
    Algorithm("copied", composed(partial(copy_and_pool, _ALIKE)), is_out_of_reach),
    NAIVE,
)
MAX_POOL, AVG_POOL = (
    {
        rank: Family(f"{op}{rank}d", partial(_analyse, f"{op}{rank}d"), *POOLS, any_strides=True)
        for rank in (1, 2, 3)
    }
    for op in ("max_pool", "avg_pool")
)
ADAPTIVE = Family("adaptive_avg_pool2d", _analyse_adaptive, *POOLS, any_strides=True)


def _max_pool(rank: int, given: tuple[Any, ...], out: Any, algo: Any) -> Any:
    family, (x, *window, return_indices) = MAX_POOL[rank], given
    options = _options(family.op, rank, *window, False, return_indices)
    if out is None or not options[-1]:
        return family.run((x,), options, out, algo, given)
    indices = family.run((x,), options, None, algo, given)[1]  # first, since `out` may be `x`
    return _max_pool(rank, (x, *window, False), out, algo), indices


def _avg_pool(rank: int, given: tuple[Any, ...], out: Any, algo: Any) -> Array:
    family, (x, *window, ceil_mode, count_include_pad, last) = AVG_POOL[rank], given
    options = _options(family.op, rank, *window, 1, ceil_mode, last, count_include_pad, False)
    return family.run((x,), options, out, algo, given)


@MAX_POOL[1].operator
def max_pool1d(
    x: ArrayLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    return_indices: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """`max_pool2d` along one axis, with its keywords and its numerics.

    Parameters
    ----------
    x : array_like
        Floats, (N, C, L), or (N, L, C) with `channels_last`. N may be left out.
    kernel_size : int

    Returns
    -------
    ndarray
        Of the dtype and axis order of `x`.

    Examples
    --------
    >>> ck.max_pool1d([[1.0, 4.0, 3.0, 2.0]], 2, return_indices=True)
    (array([[4., 3.]]), array([[1, 2]]))
    """
    given = x, kernel_size, stride, padding, dilation, ceil_mode, channels_last, return_indices
    return _max_pool(1, given, out, algo)


@MAX_POOL[2].operator
def max_pool2d(
    x: ArrayLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    return_indices: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """The largest value in each window.

    Parameters
    ----------
    x : array_like
        Floats, (N, C, H, W), or (N, H, W, C) with `channels_last`. N may be left out.
    kernel_size, stride, dilation : int or (int, int)
        `stride` defaults to `kernel_size`.
    padding : int, an int or a (before, after) pair for each axis, "valid" or "same"
        At most half of the dilated window. It counts as `-inf`.
    ceil_mode : bool
        Keep a last window that overhangs the padded image, if it starts within the image.
    channels_last : bool
    return_indices : bool
        Give a pair: the result, and as int64 where each value lay, as `row * W + column`. As in
        PyTorch, that is the first of equal values, or the last NaN.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(max_pool2d)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of the dtype and axis order of `x`. It is exact, and NaN where a window holds a NaN.

    Examples
    --------
    >>> ck.max_pool2d(np.arange(8.0).reshape(1, 2, 4), 2)
    array([[[5., 7.]]])
    """
    given = x, kernel_size, stride, padding, dilation, ceil_mode, channels_last, return_indices
    return _max_pool(2, given, out, algo)


@MAX_POOL[3].operator
def max_pool3d(
    x: ArrayLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    return_indices: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """`max_pool2d` over three axes, with its keywords and its numerics.

    Parameters
    ----------
    x : array_like
        Floats, (N, C, D, H, W), or (N, D, H, W, C) with `channels_last`. N may be left out.
    kernel_size : int, or one for each axis

    Returns
    -------
    ndarray
        Of the dtype and axis order of `x`.

    Examples
    --------
    >>> ck.max_pool3d(np.arange(8.0).reshape(1, 2, 2, 2), 2)
    array([[[[7.]]]])
    """
    given = x, kernel_size, stride, padding, dilation, ceil_mode, channels_last, return_indices
    return _max_pool(3, given, out, algo)


@AVG_POOL[1].operator
def avg_pool1d(
    x: ArrayLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`avg_pool2d` along one axis, with its keywords and its numerics.

    Parameters
    ----------
    x : array_like
        Floats, (N, C, L), or (N, L, C) with `channels_last`. N may be left out.
    kernel_size : int

    Returns
    -------
    ndarray
        Of the dtype and axis order of `x`.

    Examples
    --------
    >>> ck.avg_pool1d([[1.0, 4.0, 3.0, 3.0]], 2)
    array([[2.5, 3. ]])
    """
    given = x, kernel_size, stride, padding, ceil_mode, count_include_pad, channels_last
    return _avg_pool(1, given, out, algo)


@AVG_POOL[2].operator
def avg_pool2d(
    x: ArrayLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """The mean of each window.

    Parameters
    ----------
    x, kernel_size, stride, padding, ceil_mode, channels_last, out, algo
        As for `max_pool2d`, but padding counts as 0.
    count_include_pad : bool
        Whether padding counts towards the divisor. What overhangs the padding never does.

    Returns
    -------
    ndarray
        Of the dtype and axis order of `x`.

    Notes
    -----
    The columns of a window are summed apart, in float32 for the 16-bit types, and in float64 if
    the window is longer than 128 on a side. The error is within `(height + width) * eps` of the
    mean magnitude plus one subnormal step, before the result is rounded to its dtype, if the
    window's sum of magnitudes is in range.

    Examples
    --------
    >>> ck.avg_pool2d(np.arange(8.0).reshape(1, 2, 4), 2)
    array([[[2.5, 4.5]]])
    """
    given = x, kernel_size, stride, padding, ceil_mode, count_include_pad, channels_last
    return _avg_pool(2, given, out, algo)


@AVG_POOL[3].operator
def avg_pool3d(
    x: ArrayLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`avg_pool2d` over three axes, with its keywords and its numerics.

    Parameters
    ----------
    x : array_like
        Floats, (N, C, D, H, W), or (N, D, H, W, C) with `channels_last`. N may be left out.
    kernel_size : int, or one for each axis

    Returns
    -------
    ndarray
        Of the dtype and axis order of `x`.

    Examples
    --------
    >>> ck.avg_pool3d(np.arange(8.0).reshape(1, 2, 2, 2), 2)
    array([[[[3.5]]]])
    """
    given = x, kernel_size, stride, padding, ceil_mode, count_include_pad, channels_last
    return _avg_pool(3, given, out, algo)


def mean_windows(op: str, x: Array, given: Sequence[Any]) -> Pool:
    """State a call of an average pool, given its options in their order."""
    if op == ADAPTIVE.op:
        return _analyse_adaptive(x, None, *_adaptive_options(*given))
    *window, ceil_mode, count_include_pad, last = given
    options = _options(op, int(op[-2]), *window, 1, ceil_mode, last, count_include_pad, False)
    return _analyse(op, x, None, *options)


def _output_size(op: str, name: str, size: Any) -> int | None:
    return None if size is None else whole_between(op, name, size, 1, LARGEST)


@remembered
def _adaptive_options(output_size: Any, last: Any) -> tuple[Any, ...]:
    op = ADAPTIVE.op
    return per_axis(op, "output_size", output_size, 2, _output_size), flag(op, _FLAGS[1], last)


@ADAPTIVE.operator
def adaptive_avg_pool2d(
    x: ArrayLike,
    output_size: int | Sequence[int | None],
    *,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """The means of so many windows that between them cover an image of any size.

    Parameters
    ----------
    x, channels_last, out, algo
        As for `max_pool2d`.
    output_size : int or (int, int)
        The height and width of the result. None keeps that of `x`. Of m windows along n cells,
        window i runs from `floor(i * n / m)` up to `ceil((i + 1) * n / m)`.

    Returns
    -------
    ndarray
        Of the dtype and axis order of `x`, with the numerics of `avg_pool2d`.

    Examples
    --------
    >>> ck.adaptive_avg_pool2d([[[1.0, 2.0, 6.0]]], (1, 2))
    array([[[1.5, 4. ]]])
    """
    options = _adaptive_options(output_size, channels_last)
    return ADAPTIVE.run((x,), options, out, algo, (x, output_size, channels_last))
