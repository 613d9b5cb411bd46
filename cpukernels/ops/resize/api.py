"""`interpolate`: its checks and its table of algorithms."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from cpukernels.dispatch.family import Family
from cpukernels.loops.window import PerAxis, five_axes, is_sequence, per_axis
from cpukernels.ops.resize.naive import NAIVE
from cpukernels.ops.resize.plan import Filter, Resize, arithmetic_for, on_five_axes, scale_of
from cpukernels.ops.resize.separable import RESIZES
from cpukernels.runtime.arrays import Array, result_for
from cpukernels.runtime.dtypes import FLOATS, element_among
from cpukernels.runtime.options import flag, real_number, remembered, whole_between

_OP = "interpolate"
_MODES = {  # each has a reach, and the number of axes that its name implies
    "nearest": (0, None),
    "nearest-exact": (0, None),
    "linear": (1, 1),
    "bilinear": (1, 2),
    "trilinear": (1, 3),
    "bicubic": (2, 2),
}
_LONGEST = 1 << 27  # of an axis, so that an offset within a row fits 32 bits


def _factor(op: str, name: str, value: Any) -> float:
    if (factor := real_number(op, name, value)) <= 0:
        raise ValueError(f"{op}: {name} must be above 0, got {factor}")
    return factor


@remembered
def _options(size: Any, factor: Any, mode: Any, *flags: Any) -> tuple[Any, ...]:
    """Give the sizes and the factors, each None or a tuple, and then the mode and the flags."""
    if (size is None) == (factor is None):
        raise ValueError(f"{_OP}: expected either size or scale_factor, and not both")
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"{_OP}: mode must be one of {', '.join(_MODES)}, got {mode!r}")
    flags = tuple(map(partial(flag, _OP), ("align_corners", "antialias", "channels_last"), flags))
    if any(flags[:2]) and not _MODES[mode][0]:
        raise ValueError(f"{_OP}: mode {mode!r} takes neither align_corners nor antialias")
    given = factor if size is None else size
    count = min(max(len(given), 1), 3) if is_sequence(given) else 1
    if size is None:
        return None, per_axis(_OP, "scale_factor", factor, count, _factor), mode, *flags
    return per_axis(_OP, "size", size, count, whole_between, 1, _LONGEST), None, mode, *flags


def _analyse(x: Array, out: Any, sizes: Any, factors: Any, mode: str, *flags: bool) -> Resize:
    (corners, antialias, last), (reach, implied), rank = flags, _MODES[mode], x.ndim - 2
    element, came = element_among(_OP, "x", x, FLOATS), f"{_OP}: x has shape"
    if rank not in ((implied,) if implied else (1, 2, 3)) or 0 in x.shape[1:]:
        expected = f"N, C and {implied or '1 to 3'} more axes for mode {mode!r}"
        raise ValueError(f"{came} {x.shape}, expected {expected}; only N may be 0")
    items, channels, *space = five_axes(x.shape, rank, last, 1)
    name, given = ("size", sizes) if sizes else ("scale_factor", factors)
    given = per_axis(_OP, name, given, rank, lambda *checked: checked[-1])
    inputs, factors = space[-rank:], given if factors else [None] * rank
    wanted = given if sizes else [n * each for n, each in zip(inputs, given, strict=True)]
    if not all(1 <= n <= _LONGEST for n in (*inputs, *wanted)) or math.prod(wanted) > 2**44:
        limits = f"an axis has 1 to {_LONGEST:,} cells, and an image up to 2**44"
        raise ValueError(f"{came} {x.shape} and {name} is {given}, but {limits}")
    outputs = [*map(math.floor, wanted)]
    shape = (items, *outputs, channels) if last else (items, channels, *outputs)
    result = result_for(_OP, shape, x.dtype, out)
    how = Filter(reach, int(mode != "nearest" and (antialias or not corners)), int(antialias))
    axes = [(1, 1, None)] * (3 - rank) + [*zip(inputs, outputs, factors, strict=True)]
    scales = tuple(scale_of(how, n, m, factor, corners) for n, m, factor in axes)
    arrays = on_five_axes(0, x, last), on_five_axes(1, result, last)
    return Resize((result,), *arrays, how, scales, arithmetic_for(element, scales))


def resize_of(x: Array, *options: Any) -> Resize:
    """State a call of `interpolate`, given its options in their order."""
    return _analyse(x, None, *_options(*options))


INTERPOLATE = Family(_OP, _analyse, *RESIZES, NAIVE, any_strides=True)


@INTERPOLATE.operator
def interpolate(
    x: ArrayLike,
    size: PerAxis | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """Resize signals, images or volumes, as `torch.nn.functional.interpolate`.

    Parameters
    ----------
    x : array_like
        Floats, (N, C, *space), or (N, *space, C) with `channels_last`. Space has 1 to 3 axes.
    size : int, or one for each axis
        The result's space.
    scale_factor : float, or one for each axis
        In place of `size`: n cells become `floor(n * scale_factor)`.
    mode : str
        "nearest" or "nearest-exact" for any space, "linear" for one axis, "bilinear" or "bicubic"
        for two, and "trilinear" for three.
    align_corners : bool
        Line up the centres of the corner cells, and not their outer edges.
    antialias : bool
        When shrinking, widen the filter so that every input counts, as Pillow does.
    channels_last : bool
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(interpolate)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of the dtype and axis order of `x`.

    Notes
    -----
    The nearest cell is copied exactly. Otherwise places and weights are found in float64, and the
    error is within `2 * (taps + 8) * eps` of the largest magnitude that an output reads, where
    `taps` adds up the cells that it reads along each axis. A cell of weight 0 is not read.

    Examples
    --------
    >>> ck.interpolate([[[0.0, 4.0]]], scale_factor=2, mode="linear")
    array([[[0., 1., 3., 4.]]])
    """
    given = x, size, scale_factor, mode, align_corners, antialias, channels_last
    return INTERPOLATE.run((x,), _options(*given[1:]), out, algo, given)
