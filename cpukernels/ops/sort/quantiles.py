"""`median` and `quantile`: where in a sorted row each method looks, and the tables."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Run, numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.ops.move.steps import Placed, Steps, composed, placed, repeated
from cpukernels.ops.reduce.problem import AxisLike, plain_axis, split_axes
from cpukernels.ops.sort.bitonic import bitonic, longest_row
from cpukernels.ops.sort.keys import Encoding
from cpukernels.ops.sort.quicksort import quicksort
from cpukernels.ops.sort.ranks import MEAN, Point, Ranked, pick_points
from cpukernels.runtime.arrays import Array, Result, as_array, by_stride, element_of, result_for
from cpukernels.runtime.dtypes import kind_of
from cpukernels.runtime.options import flag


def _plotting(alpha: float, beta: float) -> Callable[[int, Array], Array]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# The place of the quantile q among n sorted values. Those that Hyndman and Fan list come first.
_DISCRETE: dict[str, Callable[[int, Array], Array]] = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
_PLACES: dict[str, Callable[[int, Array], Array]] = {
    "averaged_inverted_cdf": lambda n, q: (np.ceil(n * q - 1) + np.floor(n * q - 1) + 1) / 2,
    "interpolated_inverted_cdf": _plotting(0, 1),
    "hazen": _plotting(1 / 2, 1 / 2),
    "weibull": _plotting(0, 0),
    "linear": lambda n, q: (n - 1) * q,
    "median_unbiased": _plotting(1 / 3, 1 / 3),
    "normal_unbiased": _plotting(3 / 8, 3 / 8),
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    **_DISCRETE,
}


class Levels(NamedTuple):
    """The argument `q`, in a form that dispatch can remember."""

    values: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str  # empty for a Python number, which has no say in the result's

    def given(self) -> Any:
        return np.array(self.values, self.dtype).reshape(self.shape) if self.dtype else self[0][0]


class Quantiles(NamedTuple):
    """Each row of `x` gives a row of `out`, with a column for each point."""

    results: tuple[Result, ...]
    x: Placed
    groups: list[list[int]]  # of the axes of `x`: each kept one, and then those of a row
    out: Placed
    n: int
    points: list[Point]
    fallback: Callable[[Array], Any] | None

    @property
    def exotic(self) -> bool:
        return self.fallback is not None

    @property
    def flops(self) -> int:
        return self.x.size

    @property
    def bytes(self) -> int:
        return self.x.nbytes + self.out.nbytes


def _points(n: int, q: Levels | None, method: str) -> list[Point]:
    if q is None:
        return [Point((n - 1) // 2, 0.0 if n % 2 else MEAN)]
    places = np.clip(_PLACES[method](n, np.array(q.values)), 0, n - 1).tolist()
    return [Point(math.floor(x), x - math.floor(x)) for x in places]


def _result_dtype(x: np.dtype[Any], q: Levels | None, method: str) -> np.dtype[Any]:
    level = np.dtype(q.dtype) if q and q.dtype else None
    if method in _DISCRETE or (method == "linear" and level is not None and level.kind != "f"):
        return x
    if kind_of(x) != "f" or (level is not None and level != x and level.itemsize >= x.itemsize):
        return np.dtype(np.float32 if level == np.float32 and kind_of(x) == "f" else np.float64)
    return x


def _through_numpy(op: str, x: Array, q: Levels | None, method: str, **options: Any) -> Any:
    """Give the dtype of NumPy's result, and its function of `x`."""
    more = {"q": q.given(), "method": method} if q else {}
    function = partial(getattr(np, op), **more, **options)
    with warnings.catch_warnings(action="ignore"):
        try:
            return function(np.zeros((1, 1), x.dtype), axis=0).dtype, function
        except TypeError as error:
            raise TypeError(f"{op}: cannot take an array of {x.dtype}: {error}") from None


def _analyse(
    op: str, x: Array, out: Any, axis: AxisLike, keepdims: bool, q: Levels | None, method: str
) -> Quantiles:
    kept, reduced = split_axes(op, axis, x.ndim)
    n, lead = int(math.prod(x.shape[i] for i in reduced)), q.shape if q else ()
    if q and not n:
        raise IndexError(f"{op}: a has shape {x.shape}, so there is no element along axis={axis}")
    dtype, fallback = _result_dtype(x.dtype, q, method), None
    if not element_of(x.dtype):
        dtype, fallback = _through_numpy(op, x, q, method, axis=axis, keepdims=keepdims)
    axes = range(x.ndim) if keepdims else kept
    shape = (*lead, *(x.shape[i] if i in kept else 1 for i in axes))
    result = result_for(op, shape, dtype, out, contiguous=len(lead) > 1)
    whole = placed(1, result)
    groups = [*([len(lead) + axes.index(i)] for i in kept), [*range(len(lead))]]
    columns = whole.merged(groups) if whole.size else whole
    assert columns is not None
    rows = [*([i] for i in kept), [*by_stride(reduced, x.strides)]]
    return Quantiles((result,), placed(0, x), rows, columns, n, _points(n, q, method), fallback)


def _list_steps(sorting: Any, p: Quantiles, steps: Steps) -> None:
    if not (p.n and p.out.size):
        return steps.copy(repeated(np.nan if p.out.size else 0, p.out.shape, p.out.dtype), p.out)
    if p.n == 1:
        kept = (p.x.axes[i] for (i,) in p.groups[:-1])
        return steps.copy(p.x.view((*kept, (len(p.points), 0))), p.out)
    x, result = steps.reading(p.x, p.groups), Result(p.out.shape, p.out.dtype, p.out.strides)
    ranks = {rank + step for rank, share in p.points for step in (0, share != 0)}
    described = x.shape, x.dtype, x.strides, x.ndim - 1, len(p.points)
    rows = Ranked((result,), *described, ranks=tuple(sorted(ranks)))
    steps.add("rank", pick_points(rows, p.points, sorting), x, p.out)


def _fits_the_registers(p: Quantiles) -> str | None:
    longest = longest_row(Encoding(p.x.dtype.name).word)
    return f"a row of over {longest} does not fit the registers" if p.n > longest else None


def _numpy(p: Quantiles) -> Run:
    def run(x: Array, out: Array) -> None:
        assert p.fallback
        out[()] = p.fallback(x)

    return run


_TABLE = (
    Algorithm("select", composed(partial(_list_steps, None))),
    Algorithm("bitonic", composed(partial(_list_steps, bitonic)), _fits_the_registers),
    Algorithm("quicksort", composed(partial(_list_steps, quicksort))),
    numpy_fallback(_numpy),
)
MEDIAN = Family("median", partial(_analyse, "median"), *_TABLE, any_strides=True)
QUANTILE = Family("quantile", partial(_analyse, "quantile"), *_TABLE, any_strides=True)


@MEDIAN.operator
def median(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The middle element, or the mean of the middle two, as `numpy.median`.

    Parameters
    ----------
    a : array_like
        Of any shape and strides.
    axis : int or tuple of int, optional
        By default, all axes.
    out : ndarray, optional
        Where to put the result.
    overwrite_input : bool
        Accepted as in NumPy. `a` is never changed.
    keepdims : bool
        Whether the reduced axes stay, with a length of 1.
    algo : str, optional
        One of `algorithms(median)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of the dtype of `a` if that is a float, and else float64. A row with a NaN gives NaN, as
        does an empty one.

    Examples
    --------
    >>> ck.median([[7, 1, 4], [2, 8, 2]], axis=1)
    array([4., 2.])
    """
    flag("median", "overwrite_input", overwrite_input)
    options = plain_axis("median", axis), flag("median", "keepdims", keepdims), None, ""
    return MEDIAN.run((a,), options, out, algo, (a, axis, overwrite_input, keepdims))


def _levels(q: Any, method: str) -> Levels:
    array = as_array(q, "quantile")
    if not element_of(array.dtype):
        raise TypeError(f"quantile: q has dtype {array.dtype}, expected real numbers")
    if array.ndim > 2 or array.size > 1 << 24:
        raise ValueError(f"quantile: q has shape {array.shape}, expected a few levels")
    values = tuple(map(float, array.ravel().tolist()))
    if not all(0 <= x <= 1 for x in values):
        raise ValueError(f"quantile: q must be from 0 to 1, got {array}")
    is_weak = type(q) is float or (type(q) is int and method != "linear")
    return Levels(values, array.shape, "" if is_weak else array.dtype.name)


@QUANTILE.operator
def quantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The values below which the shares `q` of the elements lie, as `numpy.quantile`.

    Parameters
    ----------
    a : array_like
        Of any shape and strides.
    q : float or array_like
        From 0 to 1.
    axis : int or tuple of int, optional
        By default, all axes.
    out : ndarray, optional
        Where to put the result.
    overwrite_input : bool
        Accepted as in NumPy. `a` is never changed.
    method : str
        Any of NumPy's thirteen.
    keepdims : bool
        Whether the reduced axes stay, with a length of 1.
    algo : str, optional
        One of `algorithms(quantile)`, in place of the cheapest.

    Returns
    -------
    ndarray
        With the axes of `q`, and then those that are left of `a`. A row with a NaN gives NaN.

    Notes
    -----
    It interpolates in float64 and rounds once. Beside an infinity it gives the limit.

    Examples
    --------
    >>> ck.quantile([4.0, 1.0, 2.0], [0.25, 1.0])
    array([1.5, 4. ])
    """
    given = a, q, axis, overwrite_input, method, keepdims
    if defers("quantile", (a, q)):
        return call_numpy("quantile", out, algo, given)
    if not isinstance(method, str) or method not in _PLACES:
        raise ValueError(f"quantile: method must be one of {', '.join(_PLACES)}, got {method!r}")
    flag("quantile", "overwrite_input", overwrite_input)
    options = plain_axis("quantile", axis), flag("quantile", "keepdims", keepdims)
    return QUANTILE.run((a,), (*options, _levels(q, method), method), out, algo, given)
