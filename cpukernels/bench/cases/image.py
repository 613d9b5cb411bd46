"""Greyscale and blurs on 1080p RGB, against OpenCV, or SciPy and NumPy without it."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.ops.image.api import box_blur, gaussian_blur, greyscale
from cpukernels.runtime.arrays import Array

SHAPE = 1080, 1920, 3
_SIGMA, _RADIUS = 1.5, 3


def _greyscale(image: Array, cv2: Any) -> Contenders:
    ours = {OURS: partial(greyscale, image)}
    if cv2:
        return ours | {"opencv": partial(cv2.cvtColor, image, cv2.COLOR_RGB2GRAY)}
    return ours | {"numpy": partial(np.matmul, image, np.array([0.299, 0.587, 0.114], "f4"))}


def _gaussian(image: Array, cv2: Any) -> Contenders:
    ours = {OURS: partial(gaussian_blur, image, _SIGMA, radius=_RADIUS)}
    if cv2:
        size, border = (2 * _RADIUS + 1,) * 2, cv2.BORDER_REFLECT
        return ours | {"opencv": partial(cv2.GaussianBlur, image, size, _SIGMA, borderType=border)}
    if not (ndimage := peer("scipy.ndimage")):
        return ours
    theirs = partial(ndimage.gaussian_filter, radius=_RADIUS, axes=(0, 1))
    return ours | {"scipy": partial(theirs, image, _SIGMA, output="f4")}


def _box(size: int, image: Array, cv2: Any) -> Contenders:
    ours = {OURS: partial(box_blur, image, size)}
    if cv2:
        theirs = partial(cv2.blur, image, (size, size), borderType=cv2.BORDER_REFLECT)
        return ours | {"opencv": theirs}
    if not (ndimage := peer("scipy.ndimage")):
        return ours
    return ours | {"scipy": partial(ndimage.uniform_filter, image, size, "f4", axes=(0, 1))}


def _case(group: str, name: str, dtype: str, race: Callable[[Array, Any], Contenders]) -> Case:
    def prepare(_threads: int) -> Contenders:
        image = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
        return race(image.astype(dtype, copy=False), peer("cv2"))

    grey = race is _greyscale
    nbytes = prod(SHAPE[:2]) * (4 if grey else 6) * np.dtype(dtype).itemsize
    tolerance = 0.012 if dtype == "uint8" else 1e-5  # OpenCV rounds its weights to 8 bits
    op = "greyscale" if grey else "gaussian_blur" if race is _gaussian else "box_blur"
    limit: Any = "copy" if grey else None
    return Case(group, f"{name} {dtype}", prepare, 0, nbytes, tolerance, limit, op)


def cases() -> Iterator[Case]:
    """Every case that has a speed target, and the box blur, which has none."""
    for dtype in ("uint8", "float32"):
        yield _case("image filters", "greyscale", dtype, _greyscale)
        yield _case("image filters", "Gaussian 7x7", dtype, _gaussian)
        yield from (_case("box blur", f"{n}x{n}", dtype, partial(_box, n)) for n in (3, 7, 31))
