"""`segment_reduce`: one sum, mean, maximum or minimum for each group of rows."""

import math
import sys
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.dispatch.family import Family
from cpukernels.ops.index.arguments import as_indices, check_integers, check_reduce
from cpukernels.ops.index.buckets import buckets, rows_of_values_are_contiguous
from cpukernels.ops.index.indexed import Indexed, bounds_of, by_slices
from cpukernels.ops.index.naive import naive
from cpukernels.ops.index.rows import rows, rows_are_contiguous
from cpukernels.ops.index.segments import Segments
from cpukernels.ops.index.table import through_table
from cpukernels.runtime.arrays import Array, c_strides, element_of, result_for
from cpukernels.runtime.options import whole_number
from cpukernels.simd import ELEMENTS, size_of

_OP = "segment_reduce"


def _types(values: Array, reduce: str) -> tuple[str, str, np.dtype[Any]]:
    """The values' element, the totals' element and the result's dtype."""
    element = element_of(values.dtype)
    if element is None:
        raise TypeError(f"{_OP}: values has dtype {values.dtype}, expected a real float or integer")
    kind = ELEMENTS[element].kind
    if reduce == "mean" or (reduce == "sum" and kind == "f"):
        return element, "float64", values.dtype if kind == "f" else np.dtype(np.float64)
    if reduce == "sum" and kind == "b":
        return element, "int64", np.dtype(np.int64)
    return element, element, values.dtype


def _analyse(values: Array, ids: Array, out: Any, segments: int, reduce: str) -> Segments:
    check_reduce(_OP, reduce, ("sum", "mean", "max", "min"))
    check_integers(_OP, "segment_ids", ids)
    if not values.ndim or ids.shape != values.shape[:1]:
        shapes = f"values has shape {values.shape} and segment_ids {ids.shape}"
        raise ValueError(f"{_OP}: {shapes}, expected (n, ...) and (n,)")
    shape = (segments, *values.shape[1:])
    if not 0 <= 16 * segments * math.prod(max(n, 1) for n in shape[1:]) <= sys.maxsize:
        raise ValueError(
            f"{_OP}: num_segments must be a count that an array can have, got {segments}"
        )
    element, total, dtype = _types(values, reduce)
    result = result_for(_OP, shape, dtype, out, contiguous=True)
    strides = c_strides(shape, size_of(total))
    axes = by_slices(shape, strides, ids, 0).axes(values.strides)
    bounds = bounds_of(_OP, ids, 0, segments)
    update = Indexed((), axes, bounds, strides[0], total, element, reduce.replace("mean", "sum"))
    return Segments((result,), update, len(ids), ids.strides[0], reduce == "mean")


SEGMENT_REDUCE = Family(
    _OP,
    _analyse,
    Algorithm("table", partial(through_table, rows), legal=lambda p: rows_are_contiguous(p.update)),
    Algorithm("buckets", buckets, legal=rows_of_values_are_contiguous),
    Algorithm("naive", partial(through_table, naive)),
    any_strides=True,
)


@SEGMENT_REDUCE.operator
def segment_reduce(
    values: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    reduce: Literal["sum", "mean", "max", "min"] = "sum",
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """Reduce the rows of `values` that have the same id.

    Parameters
    ----------
    values : array_like
        (n, ...).
    segment_ids : array_like of int
        (n,), in any order. A negative id counts from the end.
    num_segments : int
    reduce : {"sum", "mean", "max", "min"}
        An empty segment gives 0, NaN, `-inf` and `inf`; for integers, the type's extremes.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(segment_reduce)`, in place of the cheapest.

    Returns
    -------
    ndarray
        (num_segments, ...), of the values' type. The mean of integers is float64, and the sum of
        bools int64.

    Raises
    ------
    IndexError
        If an id is out of range. `out` is then unchanged.

    Notes
    -----
    Floats are summed in float64, in the order of the rows, and then rounded. NaN propagates.

    Examples
    --------
    >>> ck.segment_reduce([1.0, 5.0, 2.0], [0, 2, 0], 3, reduce="max")
    array([  2., -inf,   5.])
    """
    if type(segment_ids) is not np.ndarray:
        segment_ids = as_indices(segment_ids, _OP)
    if type(num_segments) is not int:
        num_segments = whole_number(_OP, "num_segments", num_segments)
    return SEGMENT_REDUCE.run(
        (values, segment_ids),
        (num_segments, reduce),
        out,
        algo,
        (values, segment_ids, num_segments, reduce),
    )
