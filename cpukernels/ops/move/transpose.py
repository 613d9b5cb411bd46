"""`transpose`, and the algorithms for a copy between strided arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.ops.move.copy import Copy, copy_of
from cpukernels.ops.move.plain import blocked, naive
from cpukernels.ops.move.runs import runs, runs_are_long
from cpukernels.ops.move.shuffled import has_few_channels, shuffled
from cpukernels.ops.move.streamed import rows_are_long, streamed
from cpukernels.ops.move.tiled import holds_a_square, tiled
from cpukernels.runtime.arrays import ABSENT, Array, as_array, either, result_for
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.options import checked_axis, whole_number


def _analyse(x: Array, out: Any, axes: tuple[int, ...] | None) -> Copy:
    if axes is not None and len(axes) != x.ndim:
        raise ValueError(f"transpose: axes has {len(axes)} entries, but x has shape {x.shape}")
    given = range(x.ndim)[::-1] if axes is None else axes
    order = tuple(checked_axis("transpose", axis, x.ndim) for axis in given)
    if len(set(order)) < x.ndim:
        raise ValueError(f"transpose: axes is {axes}, expected each axis once")
    view = x.transpose(order)
    result = result_for("transpose", view.shape, x.dtype, out)
    copy = copy_of(view.shape, view.strides, result.strides, x.itemsize)
    return copy._replace(results=(result,), exotic=x.dtype.hasobject, permutation=order)


def _with_numpy(p: Copy) -> Launch:
    return lambda x, out: np.copyto(out, x.transpose(p.permutation))


COPIES = (
    Algorithm("runs", runs, legal=runs_are_long),
    Algorithm("tiled", tiled, legal=holds_a_square),
    Algorithm("streamed", streamed, legal=rows_are_long),
    Algorithm("shuffled", shuffled, legal=has_few_channels),
    Algorithm("blocked", blocked),
    Algorithm("naive", naive),
)
TRANSPOSE = Family("transpose", _analyse, *COPIES, numpy_fallback(_with_numpy), any_strides=True)


@TRANSPOSE.operator
def transpose(
    a: ArrayLike = ABSENT,
    axes: Sequence[int] | None = None,
    *,
    x: ArrayLike = ABSENT,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """A C-contiguous copy of `a` with its axes permuted.

    Parameters
    ----------
    a : array_like
        Of any dtype and any strides.
    axes : sequence of int, optional
        Axis `i` of the result is axis `axes[i]` of `a`. By default the axes are reversed.
    out : ndarray, optional
        Where to put the result. If it overlaps `a`, the result passes through a new array.
    x : array_like, optional
        Another name for `a`.
    algo : str, optional
        One of `algorithms(transpose)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Never a view, unlike `np.transpose`. Every bit of each item is kept.

    Examples
    --------
    >>> ck.transpose([[1, 2, 3], [4, 5, 6]])
    array([[1, 4],
           [2, 5],
           [3, 6]])
    """
    if x is not ABSENT:
        a = either("transpose", "a", a, x)
    if type(a) is not np.ndarray and defers("transpose", (a,)):
        return call_numpy("transpose", out, algo, (a, axes))
    array = as_array(a, "transpose")
    if axes is not None:
        given: Any = axes if np.iterable(axes) else [axes]
        axes = tuple([whole_number("transpose", "an axis", axis) for axis in given])
    # Without axes, NumPy gives an array here and not a scalar.
    target = np.empty_like(array) if out is None and not array.ndim else out
    return TRANSPOSE.run((array,), (axes,), target, algo, (a, axes))
