"""`greyscale` and its algorithms."""

from typing import Any

from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.dispatch.family import Family
from cpukernels.ops.image.arguments import PIXELS
from cpukernels.ops.image.grey.luma import Grey, naive
from cpukernels.ops.image.grey.vectors import pixels_are_contiguous, vectors
from cpukernels.ops.move.plan import ordered_axes
from cpukernels.runtime.arrays import Array, result_for
from cpukernels.runtime.dtypes import element_among


def _analyse(image: Array, out: Any) -> Grey:
    element = element_among("greyscale", "image", image, PIXELS)
    if image.shape[-1:] not in ((3,), (4,)):
        raise ValueError(f"greyscale: image has shape {image.shape}, expected (..., 3 or 4)")
    result = result_for("greyscale", image.shape[:-1], image.dtype, out)
    axes = ordered_axes(result.shape, image.strides[:-1], result.strides)
    return Grey((result,), element, axes, image.strides[-1])


GREYSCALE = Family(
    "greyscale",
    _analyse,
    Algorithm("vectors", vectors, legal=pixels_are_contiguous),
    Algorithm("naive", naive),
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
