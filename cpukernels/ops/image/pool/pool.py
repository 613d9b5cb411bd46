"""`max_pool2d` and `avg_pool2d`, and the algorithms that they share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.dispatch.family import Family
from cpukernels.ops.image.arguments import is_sequence, per_axis
from cpukernels.ops.image.pixels import arithmetic_of
from cpukernels.ops.image.pool.channels import channels, channels_are_contiguous
from cpukernels.ops.image.pool.naive import naive
from cpukernels.ops.image.pool.rows import rows, rows_are_contiguous
from cpukernels.ops.image.pool.windows import Axis, Fold, Geometry, Pool, Strides
from cpukernels.runtime.arrays import Array, result_for
from cpukernels.runtime.dtypes import FLOATS, element_among
from cpukernels.runtime.options import flag, remembered, whole_between
from cpukernels.simd import cdiv

Size = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

_MOST = 2**31 - 1  # for each option, so that the product of two fits 64 bits
_LONGEST_FLOAT32_SUM = 128  # along one side of a window; a longer one is added in float64


def _sides(op: str, name: str, padding: Any) -> tuple[int, int]:
    if is_sequence(padding) and len(padding) != 2:
        raise ValueError(f"{op}: {name} has {padding!r} for an axis, expected (before, after)")
    return per_axis(op, name, padding, whole_between, 0, _MOST)


@remembered
def _options(
    op: str, kernel: Any, stride: Any, dilation: Any, padding: Any, *flags: Any
) -> tuple[Any, ...]:
    """(kernel, stride, dilation, padding) for each axis, and then the flags."""
    kernel = per_axis(op, "kernel_size", kernel, whole_between, 1, _MOST)
    absent = stride is None or (is_sequence(stride) and len(stride) == 0)
    stride = kernel if absent else per_axis(op, "stride", stride, whole_between, 1, _MOST)
    dilation = per_axis(op, "dilation", dilation, whole_between, 1, _MOST)
    if not isinstance(padding, str):
        padding = per_axis(op, "padding", padding, _sides)
    elif padding in ("valid", "same"):
        padding = padding, padding
    else:
        raise ValueError(f"{op}: padding must be 'valid', 'same' or integers, got {padding!r}")
    windows = tuple(zip(kernel, stride, dilation, padding, strict=True))
    return windows, *map(
        partial(flag, op), ("ceil_mode", "count_include_pad", "channels_last"), flags
    )


def _axis(op: str, x: Array, size: int, window: Any, ceil_mode: bool, count_pad: bool) -> Axis:
    kernel, stride, dilation, padding = window
    reach = (kernel - 1) * dilation + 1
    if padding == "same":
        total = max((cdiv(size, stride) - 1) * stride + reach - size, 0)
        padding = total // 2, total - total // 2
    before, after = (0, 0) if padding == "valid" else padding
    if max(before, after) > reach // 2:
        raise ValueError(f"{op}: padding is {padding}, expected at most half the window of {reach}")
    room = before + size + after - reach
    windows = 1 + (cdiv(room, stride) if ceil_mode else room // stride)
    if (windows - 1) * stride >= before + size:  # the last would start past the image
        windows -= 1
    if windows < 1:
        raise ValueError(
            f"{op}: x has shape {x.shape}; a window of {reach} does not fit an axis of {size} "
            f"with padding {(before, after)}"
        )
    counted = (-before, size + after) if count_pad else (0, size)
    return Axis(size, windows, kernel, stride, dilation, before, counted)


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
    down = _axis(op, x, height, windows[0], ceil_mode, count_pad)
    across = _axis(op, x, width, windows[1], ceil_mode, count_pad)
    space = down.windows, across.windows
    shape = x.shape[:-3] + ((*space, depth) if last else (depth, *space))
    result = result_for(op, shape, x.dtype, out)
    strides = (Strides(*_channels_first(each.strides, 0, last)) for each in (x, result))
    largest = op == "max_pool2d"
    long_sums = not largest and max(down.taps, across.taps) > _LONGEST_FLOAT32_SUM
    fold = Fold(largest, element, "float64" if long_sums else arithmetic_of(element))
    return Pool((result,), fold, Geometry(items, depth, down, across, *strides))


POOLS = (
    Algorithm("channels", channels, legal=channels_are_contiguous),
    Algorithm("rows", rows, legal=rows_are_contiguous),
    Algorithm("naive", naive),
)
MAX_POOL, AVG_POOL = (
    Family(op, partial(_analyse, op), *POOLS, any_strides=True)
    for op in ("max_pool2d", "avg_pool2d")
)


@MAX_POOL.operator
def max_pool2d(
    x: ArrayLike,
    kernel_size: Size,
    *,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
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
    return MAX_POOL.run(
        (x,),
        options,
        out,
        algo,
        (x, kernel_size, stride, padding, dilation, ceil_mode, channels_last),
    )


@AVG_POOL.operator
def avg_pool2d(
    x: ArrayLike,
    kernel_size: Size,
    *,
    stride: Size | None = None,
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
    return AVG_POOL.run(
        (x,),
        options,
        out,
        algo,
        (x, kernel_size, stride, padding, ceil_mode, count_include_pad, channels_last),
    )
