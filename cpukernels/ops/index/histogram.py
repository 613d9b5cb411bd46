"""`bincount`, in one pass: the table grows when a value lies beyond it.

NumPy first reads all values to find the largest, which takes as long as counting them.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Hosted, Run, Schedule
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import larger, smaller
from cpukernels.loops.axes import is_outside
from cpukernels.loops.vectors import AHEAD
from cpukernels.ops.index.api import copy_into
from cpukernels.ops.index.plan import as_indices, check_integers
from cpukernels.ops.move.contiguous import Contiguous, contiguous, copied_bytes
from cpukernels.runtime.arrays import Array, Result, as_out
from cpukernels.runtime.dtypes import common_dtype
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.options import whole_between
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, advance, cast, load, prefetch, traced
from cpukernels.simd.compress import any_true

_NEXT, _LENGTH, _ROOM = range(3)  # the state: the next value, and the bins in use and in all
_FIRST_ROOM = 4096
_UNROLL = 8
_INT64 = np.dtype(np.int64)
_PLAIN = np.ndarray, type(None)


class CountParameters(NamedTuple):
    """The number of values, and the least that the state's numbers of bins are."""

    n: int
    length: int
    room: int


@kernel
def count_values(
    _: Team, p: CountParameters, x: Span, weights: Span, bins: Span, state: Span
) -> None:
    """Add to the bins in order, until a value is negative or lies beyond their room."""
    i, length, room = state[_NEXT], max(state[_LENGTH], p.length), max(state[_ROOM], p.room)
    while i < p.n:
        value = cast(x[i], "int64")
        if is_outside(value, room):
            break
        _add(bins, value, weights, i)
        i, length = i + 1, max(length, value + 1)
        while i + _UNROLL <= p.n:
            prefetch(advance(x + i, 2 * AHEAD))
            values, inside = _next_values(x + i, length)
            if not inside:
                break
            _add_all(bins, values, weights, i)
            i += _UNROLL
    state[_NEXT], state[_LENGTH] = i, length


@traced
def _next_values(x: Span, length: int) -> tuple[Any, Any]:
    values = cast(load(x, lanes=_UNROLL), "int64")
    return tuple(values[j] for j in range(_UNROLL)), ~any_true(is_outside(values, length))


@traced
def _add(bins: Span, value: int, weights: Span, i: int) -> None:
    bins[value] = bins[value] + (cast(weights[i], "float64") if bins.element == "float64" else 1)


@traced
def _add_all(bins: Span, values: tuple[int, ...], weights: Span, i: int) -> None:
    if bins.element == "float64":
        prefetch(advance(weights + i, 2 * AHEAD))
    for j, value in enumerate(values):
        _add(bins, value, weights, i + j)


class Histogram(NamedTuple):
    """The problem. Only the data tell the result's length."""

    n: int
    elements: tuple[str, str, str]  # of the values, the weights and the bins
    minlength: int
    copies: tuple[Contiguous | None, ...]
    bytes: int
    results: tuple[Result, ...] = ()
    exotic: bool = False

    @property
    def flops(self) -> int:
        return self.n


def _analyse(x: Array, weights: Array | None, _: None, minlength: int) -> Histogram:
    check_integers("bincount", "x", x, TypeError, "biu")
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
        shapes = f"x has shape {x.shape}" + (
            "" if weights is None else f", weights {weights.shape}"
        )
        raise ValueError(f"bincount: {shapes}, expected (n,)")
    elements = x.dtype.name, "uint8", "int64"
    if weights is not None:
        elements = x.dtype.name, common_dtype("bincount", weights=weights).name, "float64"
    copies = contiguous(x, elements[0]), contiguous(weights, elements[1])
    nbytes = x.nbytes + (0 if weights is None else weights.nbytes) + 8 * minlength
    return Histogram(x.size, elements, minlength, copies, nbytes)


def _count(count: Any, room: int, dtype: np.dtype[Any], x: Array, weights: Array | None) -> Array:
    x, weights = np.ascontiguousarray(x), None if weights is None else np.ascontiguousarray(weights)
    bins, state = np.zeros(room, dtype), np.zeros(3, _INT64)
    while count(x, weights, bins, state) or state.item(_NEXT) < x.size:
        value = whole_between("bincount", "a value", int(x[state[_NEXT]]), 0, sys.maxsize // 32)
        state[_ROOM] = max(value + 1, 2 * bins.size)
        old, bins = bins[: state[_LENGTH]], np.zeros(state[_ROOM], dtype)
        bins[: old.size] = old
    if room <= _FIRST_ROOM and not state.item(_ROOM):  # a third of the time of `resize`
        return bins[: state.item(_LENGTH)].copy()
    bins.resize(state.item(_LENGTH), refcheck=False)
    return bins


def _one_pass(p: Histogram, _: Settings) -> Schedule:
    def bind(_threads: int) -> Run:
        room = larger(p.minlength, smaller(p.n, _FIRST_ROOM))
        count = count_values.bind(CountParameters(p.n, p.minlength, room), (*p.elements, "int64"))
        return Hosted(_count, count, room, np.dtype(p.elements[2]))

    return Schedule(2 * p.n, bind, Workspace(shared=copied_bytes(p.copies)))


BINCOUNT = Family(
    "bincount", _analyse, Algorithm("one_pass", _one_pass), optional=(1,), any_strides=True
)


@BINCOUNT.operator
def bincount(
    x: ArrayLike,
    /,
    weights: ArrayLike | None = None,
    minlength: int = 0,
    *,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """Count how often each whole number occurs, as `numpy.bincount`.

    Parameters
    ----------
    x : array_like of int
        (n,), and not negative.
    weights : array_like, optional
        (n,). They are added in place of ones: in float64 and in order, as NumPy adds them.
    minlength : int
        The fewest bins.
    out : ndarray, optional
        Where to put the result. It must have the result's shape.
    algo : str, optional
        One of `algorithms(bincount)`.

    Returns
    -------
    ndarray
        (max(x) + 1,), or (minlength,) if that is longer. int64, or float64 with `weights`.

    Examples
    --------
    >>> ck.bincount([3, 1, 3, 0])
    array([1, 1, 0, 2])
    """
    given = x, weights, minlength
    if type(x) is np.ndarray and type(minlength) is int and not minlength and out is None:
        return BINCOUNT.run((x, weights), (0,), None, algo, given)
    if not (type(x) is np.ndarray and type(weights) in _PLAIN) and defers("bincount", (x, weights)):
        return call_numpy("bincount", out, algo, given)
    options = (whole_between("bincount", "minlength", minlength, 0, sys.maxsize // 32),)
    if out is not None:
        as_out(out, "bincount")
    result = BINCOUNT.run((as_indices(x, "bincount"), weights), options, None, algo, given)
    return result if out is None else copy_into("bincount", out, result)
