"""`sort` and `argsort`: NumPy's stable results, from one table of algorithms."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.ops.sort.rows import Rows
from cpukernels.ops.sort.schedule import BITONIC, NAIVE, QUICKSORT, RADIX, SAMPLESORT
from cpukernels.ops.sort.tags import check_positions
from cpukernels.runtime.arrays import ABSENT, Array, as_array, either, result_for
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.options import checked_axis, flag, whole_number

_KINDS = ("quicksort", "mergesort", "heapsort", "stable")


def _analyse(op: str, x: Array, out: Array | None, axis: int, descending: bool) -> Rows:
    tagged = op == "argsort"
    if tagged and not x.ndim:  # as NumPy, whose `sort` refuses the same
        x = x[None]
    axis = checked_axis(op, axis, x.ndim)
    if tagged:
        check_positions(op, x, axis)
    result = result_for(op, x.shape, np.dtype(np.intp) if tagged else x.dtype, out)
    described = x.shape, x.dtype, x.strides, result.strides
    return Rows((result,), *described, axis, x.shape[axis], descending, tagged=tagged)


def _numpy_order(x: Array, axis: int, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, axis, stable=True)
    backwards = np.argsort(np.flip(x, axis), axis, stable=True)
    order = x.shape[axis] - 1 - np.flip(backwards, axis)
    nan = np.take_along_axis(x != x, order, axis)
    return np.take_along_axis(order, np.argsort(nan, axis, stable=True), axis)


def _numpy(p: Rows) -> Launch:
    def launch(x: Array, out: Array) -> None:
        order = _numpy_order(x.reshape(p.shape), p.axis, p.descending)
        out[...] = order if p.tagged else np.take_along_axis(x, order, p.axis)

    return launch


_TABLE = BITONIC, QUICKSORT, SAMPLESORT, RADIX, NAIVE, numpy_fallback(_numpy)
SORT = Family("sort", partial(_analyse, "sort"), *_TABLE, any_strides=True)
ARGSORT = Family("argsort", partial(_analyse, "argsort"), *_TABLE, any_strides=True)


def _run(family: Family[Rows], arguments: tuple[Any, ...], out: Any, algo: Any) -> Array:
    op, (x, axis, _, descending, _) = family.op, arguments
    if axis is None:
        if defers(op, (x,)):
            return call_numpy(op, out, algo, arguments)
        x, axis = as_array(x, op).reshape(-1), 0
    descending = descending is not None and flag(op, "descending", descending)
    return family.run((x,), (whole_number(op, "axis", axis), descending), out, algo, arguments)


def _check_kind(op: str, kind: Any, stable: Any) -> None:
    """NumPy goes by the first letter, in either case."""
    if stable is not None:
        raise ValueError(f"{op}: kind and stable cannot both be given")
    expected = f"{op}: kind must be one of {', '.join(map(repr, _KINDS))}, got {kind!r}"
    if not isinstance(kind, str):
        raise TypeError(expected)
    if kind[:1].lower() not in [each[0] for each in _KINDS]:
        raise ValueError(expected)


@SORT.operator
def sort(
    a: ArrayLike = ABSENT,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    x: ArrayLike = ABSENT,
    descending: bool = False,
    stable: bool | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """A sorted copy, as `numpy.sort` with `stable=True`.

    Parameters
    ----------
    a : array_like
        Of any shape and strides.
    axis : int or None
        The axis to sort along. None sorts the flattened array.
    descending : bool
        Whether the largest comes first. Ties keep their order, and NaN stays last.
    kind, stable : optional
        Accepted as in NumPy. The result is the stable one whatever they say.
    out : ndarray, optional
        Where to put the result. It may be strided, and may be `a`.
    x : array_like, optional
        Another name for `a`.
    algo : str, optional
        One of `algorithms(sort)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of the shape and dtype of `a`.

    Notes
    -----
    Every element keeps its bits. `-0.0` ties with `0.0`, and NaN of either sign comes last.

    Examples
    --------
    >>> ck.sort([2.0, np.nan, 0.0, -0.0, -1.0])
    array([-1.,  0., -0.,  2., nan])
    """
    if kind is not None:
        _check_kind("sort", kind, stable)
    if x is not ABSENT:
        a = either("sort", "a", a, x)
    return _run(SORT, (a, axis, kind, descending, stable), out, algo)


@ARGSORT.operator
def argsort(
    a: ArrayLike = ABSENT,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    x: ArrayLike = ABSENT,
    descending: bool = False,
    stable: bool | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """The indices that sort an array, as `numpy.argsort` with `stable=True`.

    Parameters
    ----------
    a : array_like
        Of any shape and strides, with at most 2**32 elements along `axis`.
    axis : int or None
        The axis to sort along. None sorts the flattened array.
    descending : bool
        Whether the largest comes first. Ties keep their order, and NaN stays last.
    kind, stable : optional
        Accepted as in NumPy. The result is the stable one whatever they say.
    out : ndarray, optional
        Where to put the result. It may be strided.
    x : array_like, optional
        Another name for `a`.
    algo : str, optional
        One of `algorithms(argsort)`, in place of the cheapest.

    Returns
    -------
    ndarray
        int64, of the shape of `a`.

    Notes
    -----
    Equal elements come in the order of their indices. `-0.0` ties with `0.0`, and all NaNs tie.

    Examples
    --------
    >>> ck.argsort([3, 1, 3, 2], descending=True)
    array([0, 2, 3, 1])
    """
    if kind is not None:
        _check_kind("argsort", kind, stable)
    if x is not ABSENT:
        a = either("argsort", "a", a, x)
    return _run(ARGSORT, (a, axis, kind, descending, stable), out, algo)
