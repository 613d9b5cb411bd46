"""The operators that choose among their arguments, and so round nothing."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.ops.elementwise.engine import Elementwise
from cpukernels.ops.elementwise.symbols import clip_step
from cpukernels.ops.elementwise.ufuncs import binary
from cpukernels.runtime.arrays import Array

maximum = binary(
    "maximum",
    """The larger of each pair; NaN if either is NaN.

    >>> ck.maximum([1.0, 5.0, np.nan], 2)
    array([ 2.,  5., nan])
    """,
)
minimum = binary(
    "minimum",
    """The smaller of each pair; NaN if either is NaN.

    >>> ck.minimum([1.0, 5.0, np.nan], 2)
    array([ 1.,  2., nan])
    """,
)

CLIP, WHERE, MASKED_FILL = Elementwise("clip"), Elementwise("where"), Elementwise("masked_fill")


@CLIP.operator
def clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    out: Array | None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    algo: str | None = None,
) -> Any:
    """`minimum(maximum(a, a_min), a_max)`.

    Parameters
    ----------
    a : array_like
        Of any shape.
    a_min, a_max : array_like, optional
        Broadcast with `a`. None leaves that side open.
    out : ndarray, optional
        Where to put the result. It may be an argument, at no cost.
    min, max : array_like, optional
        Other names for the bounds.
    algo : str, optional
        One of `algorithms(clip)`, in place of the cheapest.

    Returns
    -------
    ndarray or scalar
        Of the arguments' common shape and type; NaN where any of them is NaN.

    Examples
    --------
    >>> ck.clip([-5, 3, 9], 0, 6)
    array([0, 3, 6])
    """
    if min is None and max is None:
        return CLIP.apply(*clip_step(a, a_min, a_max), out, algo, (a, a_min, a_max, min, max))
    if a_min is not None or a_max is not None:
        raise ValueError("clip: pass either a_min and a_max, or min and max, not both kinds")
    return CLIP.apply(*clip_step(a, min, max), out, algo, (a, a_min, a_max, min, max))


@WHERE.operator
def where(
    condition: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    /,
    *,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """`x` where `condition` holds, and else `y`.

    Parameters
    ----------
    condition, x, y : array_like
        Broadcast together. Any value but 0 counts as true.
    out : ndarray, optional
        Where to put the result. It may be an argument, at no cost.
    algo : str, optional
        One of `algorithms(where)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of the common type of `x` and `y`. A NaN that is not chosen has no effect.

    Examples
    --------
    >>> ck.where([True, False], [1.0, np.nan], 0)
    array([1., 0.])
    """
    result = WHERE.apply("where", (condition, x, y), out, algo)
    return np.asarray(result) if issubclass(type(result), np.generic) else result  # as in NumPy


@MASKED_FILL.operator
def masked_fill(
    x: ArrayLike,
    mask: ArrayLike,
    value: ArrayLike,
    *,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """A copy of `x` with `value` wherever `mask` is true.

    Parameters
    ----------
    x : array_like
        Of any shape.
    mask : array_like of bool
        Broadcast with `x`.
    value : scalar or array_like
        Converted to the dtype of `x`, as by `x[mask] = value`.
    out : ndarray, optional
        Where to put the result. `out=x` fills in place.
    algo : str, optional
        One of `algorithms(masked_fill)`, in place of the cheapest.

    Returns
    -------
    ndarray or scalar
        Of the arguments' common shape, and the dtype of `x`.

    Examples
    --------
    >>> ck.masked_fill(np.float32([1, 2]), [False, True], -np.inf)
    array([  1., -inf], dtype=float32)
    """
    return MASKED_FILL.apply("masked_fill", (x, mask, value), out, algo)
