"""`max`, `min`, `argmax` and `argmin`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.ops.reduce.problem import family, reader, reduction
from cpukernels.ops.reduce.results import last_plane
from cpukernels.ops.reduce.rows import AxisLike, Rows, plain_axis
from cpukernels.ops.reduce.summaries import Largest, Smallest, WhereLargest, WhereSmallest
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.options import flag

_SUMMARIES = {"max": Largest, "min": Smallest, "argmax": WhereLargest, "argmin": WhereSmallest}


def _analyse(op: str, x: Array, out: Any, axis: AxisLike, keepdims: bool) -> Rows:
    finds, how = op.startswith("arg"), reader(_SUMMARIES[op], x.dtype, last_plane)
    dtype = np.dtype(np.intp) if finds else x.dtype
    p = reduction(op, x, out, axis, keepdims, dtype, how, getattr(np, op), ordered=finds)
    if not p.length:
        raise ValueError(f"{op}: a has shape {x.shape}, so there is no element along axis={axis}")
    return p


MAX, MIN, ARGMAX, ARGMIN = (family(op, _analyse) for op in _SUMMARIES)


@MAX.operator
def max(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The largest element over some axes, as `numpy.max`.

    Parameters
    ----------
    a, axis, out, keepdims, algo
        As for `sum`.

    Returns
    -------
    ndarray
        The shape of `a` without `axis`, and its dtype; a NumPy scalar if no axis is left.

    Notes
    -----
    A NaN makes the result NaN. An empty axis raises `ValueError`.

    Examples
    --------
    >>> ck.max([[1.0, 5.0], [np.nan, 2.0]], axis=0)
    array([nan,  5.])
    """
    options = plain_axis("max", axis), flag("max", "keepdims", keepdims)
    return MAX.run((a, None, None), options, out, algo, (a, axis, keepdims))


@MIN.operator
def min(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The smallest element over some axes, as `numpy.min`. All else is as for `max`.

    Examples
    --------
    >>> ck.min([[1, 5], [4, 2]], axis=1)
    array([1, 2])
    """
    options = plain_axis("min", axis), flag("min", "keepdims", keepdims)
    return MIN.run((a, None, None), options, out, algo, (a, axis, keepdims))


@ARGMAX.operator
def argmax(
    a: ArrayLike,
    axis: int | None = None,
    out: Array | None = None,
    *,
    keepdims: bool = False,
    algo: str | None = None,
) -> Any:
    """The index of the largest element along an axis, as `numpy.argmax`.

    Parameters
    ----------
    a, out, keepdims, algo
        As for `sum`.
    axis : int, optional
        By default, `a` is read as if it were flat.

    Returns
    -------
    ndarray
        `numpy.intp`, in the shape of `a` without `axis`; a NumPy scalar if no axis is left.

    Notes
    -----
    It finds the first NaN, or else the first of equal elements. An empty axis raises `ValueError`.

    Examples
    --------
    >>> ck.argmax([[1, 5, 5], [4, 2, 0]], axis=1)
    array([1, 0])
    """
    options = plain_axis("argmax", axis, several=False), flag("argmax", "keepdims", keepdims)
    return ARGMAX.run((a, None, None), options, out, algo, (a, axis, keepdims))


@ARGMIN.operator
def argmin(
    a: ArrayLike,
    axis: int | None = None,
    out: Array | None = None,
    *,
    keepdims: bool = False,
    algo: str | None = None,
) -> Any:
    """The index of the smallest element, as `numpy.argmin`. All else is as for `argmax`.

    Examples
    --------
    >>> ck.argmin([3.0, 1.0, np.nan, 0.0])
    np.int64(2)
    """
    options = plain_axis("argmin", axis, several=False), flag("argmin", "keepdims", keepdims)
    return ARGMIN.run((a, None, None), options, out, algo, (a, axis, keepdims))
