"""`pad`: a copy into the middle of the result, and then copies within that, an axis at a time.

An edge is a copy with a stride of 0, and a reflection one with a negative stride. Where the padding
is wider than the array, each further copy repeats the whole periods that are there so far.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Run, numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.ops.move.steps import Placed, Steps, composed, placed
from cpukernels.runtime.arrays import Array, Result, as_array, broadcasts_to, intake, result_for
from cpukernels.runtime.options import checked_axis, whole_number

_COPYING = {
    "constant": ("constant_values",),
    "reflect": ("reflect_type",),
    "symmetric": ("reflect_type",),
    "edge": (),
    "wrap": (),
    "empty": (),
}
_MODES = {
    **_COPYING,
    **dict.fromkeys(("maximum", "mean", "median", "minimum"), ("stat_length",)),
    "linear_ramp": ("end_values",),
}

Widths = tuple[tuple[int, int], ...]


class Padding(NamedTuple):
    """The problem. `values` has a pair of constants for each axis."""

    results: tuple[Result, ...]
    x: Placed
    values: Placed | None
    widths: Widths
    mode: Any
    keywords: tuple[tuple[str, Any], ...]  # for NumPy
    exotic: bool
    flops: int = 0

    @property
    def bytes(self) -> int:
        return self.x.nbytes + placed(2, self.results[0]).nbytes


def _extend(steps: Steps, line: Placed, axis: int, before: int, n: int, mode: str) -> None:
    """Fill `line` from `before + n` to its end along an axis, from the n elements before that."""
    done, end = before + n, line.shape[axis]
    if mode == "edge" or n == 1:
        return steps.copy(
            line.part(axis, done - 1, end - done, 0), line.part(axis, done, end - done)
        )
    period, skip = n, int(mode == "reflect")
    if mode != "wrap":
        count, period = min(end - done, n - skip), 2 * (n - skip)
        steps.copy(line.part(axis, done - 1 - skip, count, -1), line.part(axis, done, count))
        done += count
    while done < end:
        shift = (done - before) // period * period
        count = min(end - done, shift)
        steps.copy(line.part(axis, done - shift, count), line.part(axis, done, count))
        done += count


def _list_steps(p: Padding, steps: Steps) -> None:
    regions = [placed(2, p.results[0])]  # from the whole result in to the middle
    for axis in reversed(range(p.x.ndim)):
        regions.append(regions[-1].part(axis, p.widths[axis][0], p.x.shape[axis]))
    steps.copy(p.x, regions.pop())
    for axis, (n, (before, after)) in enumerate(zip(p.x.shape, p.widths, strict=True)):
        line = regions.pop()
        backwards = line.part(axis, before + n + after - 1, before + n + after, -1)
        for side, view, start, width in ((0, backwards, after, before), (1, line, before, after)):
            if p.values is not None:
                target, value = view.part(axis, start + n, width), p.values.part(0, axis, 1)
                steps.copy(value.part(1, side, 1).view((m, 0) for m in target.shape), target)
            elif width and p.mode != "empty":
                _extend(steps, view, axis, start, n, p.mode)


def _analyse(x: Array, values: Any, out: Any, widths: Widths, mode: Any, keywords: Any) -> Padding:
    for axis, (n, pair) in enumerate(zip(x.shape, widths, strict=True)):
        if not n and any(pair) and mode not in ("constant", "empty") and not callable(mode):
            raise ValueError(f"pad: axis {axis} is empty, which only a constant can extend")
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True))
    if math.prod(n or 1 for n in shape) * x.itemsize >= 2**62:
        raise ValueError(f"pad: a result of shape {shape} is too large")
    exotic = x.dtype.hasobject or mode not in _COPYING or bool(keywords)
    constants = None if values is None else placed(1, values)
    results = (result_for("pad", shape, x.dtype, out),)
    return Padding(results, placed(0, x), constants, widths, mode, keywords, exotic)


def _numpy(p: Padding) -> Run:
    def run(x: Array, values: Array | None, out: Array) -> None:
        keywords = dict(p.keywords) if values is None else {"constant_values": values}
        out[...] = np.pad(x, p.widths, p.mode, **keywords) if x.ndim else x

    return run


_TABLE = Algorithm("copies", composed(_list_steps)), numpy_fallback(_numpy)
PAD = Family("pad", _analyse, *_TABLE, optional=(1,), any_strides=True)


def _pairs(name: str, given: Any, rank: int) -> Array:
    """NumPy's short forms for a value before and a value after each axis."""
    array = as_array(given, "pad")
    if not broadcasts_to(array.shape, (rank, 2)) and array.shape not in (
        (1,),
        (2,),
        (1, 1),
        (1, 2),
    ):
        raise ValueError(f"pad: {name} has shape {array.shape}, which does not fit ({rank}, 2)")
    return np.broadcast_to(array, (max(rank, 1), 2))[:rank]


def _widths(given: Any, rank: int) -> Widths:
    if type(given) is int and given >= 0:
        return ((given, given),) * rank
    if isinstance(given, dict):
        axes = (checked_axis("pad", whole_number("pad", "an axis", i), rank) for i in given)
        named = dict(zip(axes, given.values(), strict=True))
        return tuple(_widths(named.get(axis, 0), 1)[0] for axis in range(rank))
    pairs = _pairs("pad_width", given, rank)
    if pairs.dtype.kind not in "iu":
        raise TypeError(f"pad: pad_width has dtype {pairs.dtype}, expected integers")
    widths = tuple(map(tuple, pairs.tolist()))
    if any(min(pair) < 0 for pair in widths):
        raise ValueError(f"pad: pad_width must not be negative, got {widths}")
    return widths


def _constants(given: Any, x: Array) -> Array:
    """Convert as NumPy does, by assigning each value."""
    values = np.empty((x.ndim, 2), x.dtype)
    pairs = given if type(given) in (int, float) else _pairs("constant_values", given, x.ndim)
    try:
        values[...] = pairs if type(given) in (int, float) else pairs.tolist() or values
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(f"pad: constant_values do not fit {x.dtype}: {error}") from None
    return values


@PAD.operator
def pad(
    array: ArrayLike,
    pad_width: Any,
    mode: str | Callable[..., Any] = "constant",
    *,
    constant_values: Any = None,
    reflect_type: str | None = None,
    stat_length: Any = None,
    end_values: Any = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """Extend an array at both ends of each axis, as `numpy.pad`.

    Parameters
    ----------
    array : array_like
        Of any dtype and any strides.
    pad_width : int, (before, after), a pair for each axis, or a dictionary of those by axis
    mode : str or function
        "constant", "edge", "reflect", "symmetric", "wrap" and "empty" have kernels. NumPy does its
        other modes.
    constant_values : scalar, (before, after), or a pair for each axis, optional
        For "constant". By default, 0.
    reflect_type, stat_length, end_values : optional
        As in NumPy, which does "odd" reflections too.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(pad)`.

    Returns
    -------
    ndarray
        C-contiguous, with the dtype and the bits of `array`.

    Examples
    --------
    >>> ck.pad([1, 2, 3], (2, 1), "reflect")
    array([3, 2, 1, 2, 3, 2])
    """
    given = array, pad_width, mode, constant_values, reflect_type, stat_length, end_values
    if defers("pad", (array,)):
        return call_numpy("pad", out, algo, given)
    x = intake(array, "pad", any_strides=True)
    if not (mode in _MODES if isinstance(mode, str) else inspect.isfunction(mode)):
        raise ValueError(
            f"pad: mode must be a function or one of {', '.join(_MODES)}, got {mode!r}"
        )
    names = "constant_values", "reflect_type", "stat_length", "end_values"
    keywords = {name: x for name, x in zip(names, given[3:], strict=True) if x is not None}
    if surplus := keywords.keys() - _MODES.get(str(mode), ()):
        raise ValueError(f"pad: mode {mode!r} does not take {', '.join(sorted(surplus))}")
    values = _constants(keywords.pop(names[0], 0), x) if mode == "constant" else None
    if reflect_type is not None and str(reflect_type) not in ("even", "odd"):
        raise ValueError(f"pad: reflect_type must be 'even' or 'odd', got {reflect_type!r}")
    rest = tuple(
        (name, each if name == names[1] else tuple(map(tuple, _pairs(name, each, x.ndim).tolist())))
        for name, each in keywords.items()
        if str(each) != "even"
    )
    target = np.empty_like(x) if out is None and not x.ndim else out  # an array, and no scalar
    return PAD.run((x, values), (_widths(pad_width, x.ndim), mode, rest), target, algo, given)
