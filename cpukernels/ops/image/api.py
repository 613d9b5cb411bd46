"""`gaussian_blur`, `box_blur` and `greyscale`: their checks and their tables of algorithms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.dispatch.family import Family
from cpukernels.loops.window import per_axis
from cpukernels.ops.image.box import box, is_a_box
from cpukernels.ops.image.luma import Greyscale, one_by_one, pixels_are_contiguous, vectors
from cpukernels.ops.image.naive import NAIVE_BLUR, NAIVE_GREYSCALE
from cpukernels.ops.image.plan import (
    MODES,
    Blur,
    Geometry,
    Kind,
    Strides,
    arithmetic_of,
    fold_filter,
)
from cpukernels.ops.image.scalar import scalar
from cpukernels.ops.image.separable import separable
from cpukernels.ops.move.plan import ordered_axes
from cpukernels.runtime.arrays import Array, result_for
from cpukernels.runtime.dtypes import FLOATS, element_among
from cpukernels.runtime.options import real_number, remembered, whole_between

_PIXELS = "uint8", *FLOATS
_MOST = 1_000_000  # for a radius or a size
_TRUNCATE = 4.0  # SciPy's radius, in standard deviations
_NO_BLUR = 1e-15  # SciPy skips an axis with a sigma up to this
_MOST_FLOAT32_TAPS = 256  # a longer filter is summed in float64


def _mode(op: str, name: str, mode: Any) -> int:
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"{op}: {name} must be one of {', '.join(MODES)}, got {mode!r}")
    return MODES[mode]


def _sigma(op: str, name: str, sigma: Any) -> float:
    if (number := real_number(op, name, sigma)) < 0:
        raise ValueError(f"{op}: {name} must be at least 0, got {number}")
    return number


def _radius(op: str, name: str, radius: Any) -> int | None:
    return None if radius is None else whole_between(op, name, radius, 0, _MOST)


@remembered
def _gaussian_options(sigma: Any, radius: Any, mode: Any) -> tuple[Any, ...]:
    op = "gaussian_blur"
    return (
        per_axis(op, "sigma", sigma, 2, _sigma),
        per_axis(op, "radius", radius, 2, _radius),
        per_axis(op, "mode", mode, 2, _mode),
    )


@remembered
def _box_options(size: Any, mode: Any) -> tuple[Any, ...]:
    op = "box_blur"
    size = per_axis(op, "size", size, 2, whole_between, 1, _MOST)
    return size, per_axis(op, "mode", mode, 2, _mode)


def _gaussian(sigma: float, radius: int | None) -> Array:
    if sigma <= _NO_BLUR:
        return np.ones(1)
    if radius is None and _TRUNCATE * sigma > _MOST:
        raise ValueError(f"gaussian_blur: sigma is {sigma}, whose radius is over {_MOST:,}")
    radius = int(_TRUNCATE * sigma + 0.5) if radius is None else radius
    with np.errstate(under="ignore"):
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        return weights / weights.sum()


def _blur(op: str, image: Array, out: Any, filters: list[Array], modes: Any, box: bool) -> Blur:
    element = element_among(op, "image", image, _PIXELS)
    if image.ndim not in (2, 3):
        raise ValueError(f"{op}: image has shape {image.shape}, expected (H, W) or (H, W, C)")
    result = result_for(op, image.shape, image.dtype, out)
    folds = map(fold_filter, filters, image.shape, modes)
    (down, across), borders, folded = zip(*folds, strict=True)
    strides = (Strides(*(*each.strides, 0)[:3]) for each in (image, result))
    geometry = Geometry(down, across, (*image.shape, 1)[2], *borders, *strides)
    long = max(down.taps, across.taps) > _MOST_FLOAT32_TAPS
    arithmetic = "float64" if long else arithmetic_of(element)
    # A weight that underflowed to zero would turn an infinity into NaN.
    weights = np.concatenate(folded).clip(np.finfo(arithmetic).tiny).astype(arithmetic)
    whole = len(weights) == sum(map(len, filters))
    return Blur((result,), Kind(element, arithmetic, arithmetic), geometry, weights, box and whole)


def _analyse_gaussian(image: Array, out: Any, sigmas: Any, radii: Any, modes: Any) -> Blur:
    return _blur("gaussian_blur", image, out, list(map(_gaussian, sigmas, radii)), modes, False)


def _analyse_box(image: Array, out: Any, sizes: Any, modes: Any) -> Blur:
    return _blur("box_blur", image, out, [np.full(n, 1 / n) for n in sizes], modes, True)


BLURS = Algorithm("separable", separable), Algorithm("scalar", scalar, reference=True), NAIVE_BLUR
GAUSSIAN_BLUR = Family("gaussian_blur", _analyse_gaussian, *BLURS, any_strides=True)
BOX_BLUR = Family(
    "box_blur",
    _analyse_box,
    Algorithm("box", box, legal=is_a_box, reproducible=False),
    *BLURS,
    any_strides=True,
)


@GAUSSIAN_BLUR.operator
def gaussian_blur(
    image: ArrayLike,
    sigma: float | Sequence[float],
    *,
    radius: int | Sequence[int | None] | None = None,
    mode: str | Sequence[str] = "reflect",
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`scipy.ndimage.gaussian_filter` over the height and the width, each channel apart.

    Parameters
    ----------
    image : array_like
        uint8 or float, (H, W) or (H, W, C).
    sigma : float or (float, float)
        The standard deviation in pixels. 0 leaves an axis as it is.
    radius : int or (int, int), optional
        The filter has `2 * radius + 1` taps. The default is `int(4 * sigma + 0.5)`.
    mode : {"reflect", "mirror", "nearest", "wrap", "constant"}, or one for each axis
        What lies beyond the edges, as in SciPy. The constant is 0.
    out : ndarray, optional
        Where to put the result. If it overlaps `image`, the result passes through a new array.
    algo : str, optional
        One of `algorithms(gaussian_blur)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of the shape and dtype of `image`.

    Notes
    -----
    The result is rounded once, to nearest. A constant image stays exactly constant, and a NaN
    spreads no further than the radius.

    Examples
    --------
    >>> ck.gaussian_blur(np.array([[0, 0, 200, 0, 0]], np.uint8), 1.0, radius=1)
    array([[ 0, 55, 90, 55,  0]], dtype=uint8)
    """
    options = _gaussian_options(sigma, radius, mode)
    return GAUSSIAN_BLUR.run((image,), options, out, algo, (image, sigma, radius, mode))


@BOX_BLUR.operator
def box_blur(
    image: ArrayLike,
    size: int | Sequence[int],
    *,
    mode: str | Sequence[str] = "reflect",
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`scipy.ndimage.uniform_filter` over the height and the width, each channel apart.

    Parameters
    ----------
    image, mode, out, algo
        As for `gaussian_blur`.
    size : int or (int, int)
        The sides of the box. An even one has its extra pixel before the centre, as in SciPy.

    Returns
    -------
    ndarray
        Of the shape and dtype of `image`, with the numerics of `gaussian_blur`.

    Examples
    --------
    >>> ck.box_blur([[0.0, 3.0, 6.0, 9.0]], (1, 3), mode="nearest").round(6)
    array([[1., 3., 6., 8.]])
    """
    return BOX_BLUR.run((image,), _box_options(size, mode), out, algo, (image, size, mode))


def _analyse_greyscale(image: Array, out: Any) -> Greyscale:
    element = element_among("greyscale", "image", image, _PIXELS)
    if image.shape[-1:] not in ((3,), (4,)):
        raise ValueError(f"greyscale: image has shape {image.shape}, expected (..., 3 or 4)")
    result = result_for("greyscale", image.shape[:-1], image.dtype, out)
    axes = ordered_axes(result.shape, image.strides[:-1], result.strides)
    return Greyscale((result,), element, axes, image.strides[-1])


GREYSCALE = Family(
    "greyscale",
    _analyse_greyscale,
    Algorithm("vectors", vectors, legal=pixels_are_contiguous),
    Algorithm("scalar", one_by_one, reference=True),
    NAIVE_GREYSCALE,
    any_strides=True,
)


@GREYSCALE.operator
def greyscale(image: ArrayLike, *, out: Array | None = None, algo: str | None = None) -> Array:
    """`0.299 * red + 0.587 * green + 0.114 * blue`, the luma of ITU-R BT.601.

    Parameters
    ----------
    image : array_like
        uint8 or float, (..., 3) for RGB or (..., 4) for RGBA. Alpha is ignored. For BGR, pass
        `image[..., ::-1]`, which is just as fast.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(greyscale)`, in place of the cheapest.

    Returns
    -------
    ndarray
        (...), of the dtype of `image`. uint8 is rounded exactly, with halves going up.

    Examples
    --------
    >>> ck.greyscale(np.array([[255, 0, 0], [0, 255, 0], [9, 9, 9]], np.uint8))
    array([ 76, 150,   9], dtype=uint8)
    """
    return GREYSCALE.run((image,), (), out, algo, (image,))
