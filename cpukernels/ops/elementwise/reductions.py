"""The reductions that are formulas: those of truth values, and those that skip NaN.

Unlike NumPy's, they give no warning for a row that has only NaN.
"""

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from cpukernels.dispatch.family import Family
from cpukernels.ops.elementwise.chain import ACROSS, ALONG, NUMPY
from cpukernels.ops.elementwise.formula import Formula, Node, formula_of
from cpukernels.ops.elementwise.passes import Passes, analyse_passes
from cpukernels.ops.elementwise.symbols import over
from cpukernels.ops.reduce.problem import AxisLike
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.options import remembered


def _family(op: str) -> Family[Passes]:
    def analyse(a: Array, out: Array | None, formula: Formula) -> Passes:
        return analyse_passes(op, formula, [a], out, first=0)

    return Family(op, analyse, ALONG, ACROSS, NUMPY)


@remembered
def _options(op: str, *options: Any) -> tuple[Formula]:
    return (formula_of((Node("input"), Node(op, (0,), detail=(over(op, *options),))), (1,)),)


ANY, ALL, COUNT_NONZERO = map(_family, ("any", "all", "count_nonzero"))
NANSUM, NANMEAN, NANVAR, NANSTD = map(_family, ("nansum", "nanmean", "nanvar", "nanstd"))
NANMIN, NANMAX = map(_family, ("nanmin", "nanmax"))


@ANY.operator
def any(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """Whether any element is true, as `numpy.any`. The parameters and shapes are those of `max`.

    Notes
    -----
    Any value but 0 is true, NaN too. An empty axis gives False. Reading stops once the answer
    is known.

    Examples
    --------
    >>> ck.any([[0, 0], [0, 2]], axis=1)
    array([False,  True])
    """
    options = _options("any", axis, None, keepdims)
    return ANY.run((a,), options, out, algo, (a, axis, keepdims))


@ALL.operator
def all(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """Whether every element is true, as `numpy.all`. The parameters and shapes are those of `max`.

    Notes
    -----
    Any value but 0 is true, NaN too. An empty axis gives True. Reading stops once the answer
    is known.

    Examples
    --------
    >>> ck.all([[1, 0], [3, 2]], axis=1)
    array([False,  True])
    """
    options = _options("all", axis, None, keepdims)
    return ALL.run((a,), options, out, algo, (a, axis, keepdims))


@COUNT_NONZERO.operator
def count_nonzero(
    a: ArrayLike,
    axis: AxisLike = None,
    *,
    keepdims: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """The number of true elements, as `numpy.count_nonzero`. The parameters are those of `max`.

    Notes
    -----
    Any value but 0 is true, NaN too. The result is `numpy.intp`.

    Examples
    --------
    >>> ck.count_nonzero([[1, 0], [3, 2]], axis=0)
    array([2, 1])
    """
    options = _options("count_nonzero", axis, None, keepdims)
    return COUNT_NONZERO.run((a,), options, out, algo, (a, axis, keepdims))


@NANSUM.operator
def nansum(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The sum with NaN taken for 0, as `numpy.nansum`. The parameters are those of `sum`.

    Notes
    -----
    The numerics are those of `sum`.

    Examples
    --------
    >>> ck.nansum([[1.0, np.nan], [np.nan, np.nan]], axis=1)
    array([1., 0.])
    """
    options = _options("nansum", axis, dtype, keepdims)
    return NANSUM.run((a,), options, out, algo, (a, axis, dtype, keepdims))


@NANMEAN.operator
def nanmean(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The mean of what is not NaN, as `numpy.nanmean`. The parameters are those of `mean`.

    Notes
    -----
    It takes one pass, with the numerics of `mean`. A row that has only NaN gives NaN.

    Examples
    --------
    >>> ck.nanmean([1.0, np.nan, 4.0])
    np.float64(2.5)
    """
    options = _options("nanmean", axis, dtype, keepdims)
    return NANMEAN.run((a,), options, out, algo, (a, axis, dtype, keepdims))


@NANVAR.operator
def nanvar(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The variance of what is not NaN, as `numpy.nanvar`. The parameters are those of `var`.

    Notes
    -----
    One pass finds the mean, and another the squares about it, both in float64. A row that has no
    more than `ddof` numbers gives NaN.

    Examples
    --------
    >>> ck.nanvar(np.float32([30000, 30001, np.nan, 30002, 30005]))
    np.float32(3.5)
    """
    options = _options("nanvar", axis, dtype, keepdims, ddof)
    return NANVAR.run((a,), options, out, algo, (a, axis, dtype, ddof, keepdims))


@NANSTD.operator
def nanstd(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The root of `nanvar`, as `numpy.nanstd`. The parameters are those of `var`.

    Notes
    -----
    The root is taken in float64, so for float32 the variance itself may be out of range.

    Examples
    --------
    >>> ck.nanstd([1.0, np.nan, 3.0])
    np.float64(1.0)
    """
    options = _options("nanstd", axis, dtype, keepdims, ddof)
    return NANSTD.run((a,), options, out, algo, (a, axis, dtype, ddof, keepdims))


@NANMIN.operator
def nanmin(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The smallest element that is not NaN, as `numpy.nanmin`. The parameters are those of `max`.

    Notes
    -----
    A row that has only NaN gives NaN. An empty axis raises `ValueError`.

    Examples
    --------
    >>> ck.nanmin([[1.0, np.nan], [0.0, np.nan]], axis=0)
    array([ 0., nan])
    """
    options = _options("nanmin", axis, None, keepdims)
    return NANMIN.run((a,), options, out, algo, (a, axis, keepdims))


@NANMAX.operator
def nanmax(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    algo: str | None = None,
) -> Any:
    """The largest element that is not NaN, as `numpy.nanmax`. The parameters are those of `max`.

    Notes
    -----
    A row that has only NaN gives NaN. An empty axis raises `ValueError`.

    Examples
    --------
    >>> ck.nanmax([1.0, np.nan, 3.0])
    np.float64(3.0)
    """
    options = _options("nanmax", axis, None, keepdims)
    return NANMAX.run((a,), options, out, algo, (a, axis, keepdims))
