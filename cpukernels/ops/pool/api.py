"""`max_pool2d` and `avg_pool2d`: their checks and their table of algorithms."""

from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.dispatch.family import Family
from cpukernels.loops.window import (
    Padding,
    PerAxis,
    WindowAxis,
    is_sequence,
    paddings,
    sizes,
    window_axis,
)
from cpukernels.ops.pool.channels import channels, channels_are_contiguous
from cpukernels.ops.pool.naive import NAIVE
from cpukernels.ops.pool.plan import Fold, Geometry, Pool, Strides, most_cells
from cpukernels.ops.pool.rows import rows, rows_are_contiguous
from cpukernels.ops.pool.scalar import scalar
from cpukernels.runtime.arrays import Array, result_for
from cpukernels.runtime.dtypes import FLOATS, element_among
from cpukernels.runtime.options import flag, remembered

_LONGEST_FLOAT32_SUM = 128  # along one side of a window; a longer one is added in float64
_FLAGS = "ceil_mode", "count_include_pad", "channels_last"


@remembered
def _options(
    op: str, kernel: Any, stride: Any, dilation: Any, padding: Any, *flags: Any
) -> tuple[Any, ...]:
    """Give (kernel, stride, dilation, padding) for each axis, and then the flags."""
    kernel = sizes(op, "kernel_size", kernel, 2)
    absent = stride is None or (is_sequence(stride) and len(stride) == 0)
    stride = kernel if absent else sizes(op, "stride", stride, 2)
    dilation, padding = sizes(op, "dilation", dilation, 2), paddings(op, padding, 2)
    windows = tuple(zip(kernel, stride, dilation, padding, strict=True))
    return windows, *map(partial(flag, op), _FLAGS, flags)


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


def _channels_first(values: tuple[int, ...], item: int, channels_last: bool) -> tuple[int, ...]:
    """A shape or strides in the order NCHW, with `item` for a missing N."""
    n, a, b, c = (item, *values)[-4:]
    return (n, c, a, b) if channels_last else (n, a, b, c)


def _analyse(
    op: str, x: Array, out: Any, windows: Any, ceil_mode: bool, count_pad: bool, last: bool
) -> Pool:
    element = element_among(op, "x", x, FLOATS)
    if x.ndim not in (3, 4) or 0 in x.shape[-3:]:
        axes = "H, W, C" if last else "C, H, W"
        raise ValueError(
            f"{op}: x has shape {x.shape}, expected (N, {axes}) or ({axes}); only N may be 0"
        )
    items, depth, height, width = _channels_first(x.shape, 1, last)
    down = _axis(op, x, height, windows[0], ceil_mode)
    across = _axis(op, x, width, windows[1], ceil_mode)
    space = down.outputs, across.outputs
    shape = x.shape[:-3] + ((*space, depth) if last else (depth, *space))
    result = result_for(op, shape, x.dtype, out)
    strides = (Strides(*_channels_first(each.strides, 0, last)) for each in (x, result))
    largest = op == "max_pool2d"
    long_sums = not largest and max(most_cells(down), most_cells(across)) > _LONGEST_FLOAT32_SUM
    fold = Fold(largest, element, "float64" if long_sums or element == "float64" else "float32")
    return Pool((result,), fold, Geometry(items, depth, down, across, count_pad, *strides))


POOLS = (
    Algorithm("channels", channels, legal=channels_are_contiguous),
    Algorithm("rows", rows, legal=rows_are_contiguous),
    Algorithm("scalar", scalar),
    NAIVE,
)
MAX_POOL, AVG_POOL = (
    Family(op, partial(_analyse, op), *POOLS, any_strides=True)
    for op in ("max_pool2d", "avg_pool2d")
)


@MAX_POOL.operator
def max_pool2d(
    x: ArrayLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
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
    window = kernel_size, stride, dilation, padding
    options = _options("max_pool2d", *window, ceil_mode, False, channels_last)
    given = x, kernel_size, stride, padding, dilation, ceil_mode, channels_last
    return MAX_POOL.run((x,), options, out, algo, given)


@AVG_POOL.operator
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
    window = kernel_size, stride, 1, padding
    options = _options("avg_pool2d", *window, ceil_mode, count_include_pad, channels_last)
    given = x, kernel_size, stride, padding, ceil_mode, count_include_pad, channels_last
    return AVG_POOL.run((x,), options, out, algo, given)
