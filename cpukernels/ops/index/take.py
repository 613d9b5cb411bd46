"""`take` and `take_along_axis`: gathers, with NumPy's rules for shapes and types."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.formats.quantized import Quantized
from cpukernels.ops.index.arguments import as_indices, check_integers
from cpukernels.ops.index.bounds import bind_check
from cpukernels.ops.index.coded import take_coded
from cpukernels.ops.index.indexed import Indexed, Pairing, bounds_of, by_cells, by_slices
from cpukernels.ops.index.lanes import indices_are_contiguous, lanes
from cpukernels.ops.index.naive import naive, table_is_not_packed
from cpukernels.ops.index.panels import panels, table_is_packed
from cpukernels.ops.index.rows import rows, rows_are_contiguous
from cpukernels.ops.matmul.weights import Packed, PackedLinear, PackedQuantized
from cpukernels.ops.quantize.dequantize import dequantize
from cpukernels.runtime.arrays import ABSENT, Array, as_array, either, element_of, result_for
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.options import checked_axis, whole_number

_GATHERS = (
    Algorithm("rows", rows, legal=rows_are_contiguous),
    Algorithm("lanes", lanes, legal=indices_are_contiguous),
    Algorithm("naive", naive, legal=table_is_not_packed),
)


def _gather(op: str, x: Array, indices: Array, axis: int, pairing: Pairing, out: Any) -> Indexed:
    result, element = result_for(op, pairing.shape, x.dtype, out), element_of(x.dtype)
    axes, bounds = pairing.axes(result.strides), bounds_of(op, indices, axis, x.shape[axis])
    elements = element or "uint8", element or "uint8"
    return Indexed((result,), axes, bounds, x.strides[axis], *elements, exotic=element is None)


def _widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.itemsize > 2 else np.dtype(np.float32)


def _gather_packed(x: Array, indices: Array, out: Any, shape: tuple[int, int]) -> Indexed:
    """`x` holds the panels of a weight that has this shape."""
    pairing = by_slices(shape, x.strides[:2], indices, 0)
    result = result_for("take", pairing.shape, _widened(x.dtype), out)
    axes, bounds = pairing.axes(result.strides), bounds_of("take", indices, 0, shape[0])
    elements = element_of(x.dtype) or "", result.dtype.name
    return Indexed((result,), axes, bounds, x.strides[0], *elements, panel=x.shape[2])


def _analyse_take(x: Array, indices: Array, out: Any, axis: int, packed: Any) -> Indexed:
    check_integers("take", "indices", indices, TypeError, kinds="iub")
    if packed:
        return _gather_packed(x, indices, out, packed)
    x = np.atleast_1d(x)
    axis = checked_axis("take", axis, x.ndim)
    return _gather("take", x, indices, axis, by_slices(x.shape, x.strides, indices, axis), out)


def _analyse_along(x: Array, indices: Array, out: Any, axis: int) -> Indexed:
    op = "take_along_axis"
    axis = checked_axis(op, axis, x.ndim)
    check_integers(op, "indices", indices)
    return _gather(op, x, indices, axis, by_cells(op, x.shape, x.strides, indices, axis), out)


def _numpy(p: Indexed) -> Launch:
    check = bind_check(p.bounds, 1)

    def launch(x: Array, indices: Array, out: Array) -> None:
        check(indices)
        if p.bounds.op == "take":
            np.take(x, indices, p.bounds.axis, out)
        else:
            out[...] = np.take_along_axis(x, indices, p.bounds.axis)

    return launch


_PANELS = Algorithm("panels", panels, legal=table_is_packed)
TAKE = Family("take", _analyse_take, _PANELS, *_GATHERS, numpy_fallback(_numpy), any_strides=True)
TAKE_ALONG_AXIS = Family(
    "take_along_axis", _analyse_along, *_GATHERS, numpy_fallback(_numpy), any_strides=True
)


def _take_coded(arguments: tuple[Any, ...], out: Any, algo: Any) -> Array:
    x, indices, _ = arguments

    def gather(table: Array, rows: Array) -> Array:
        return TAKE.run((table, rows), (0, None), None, algo if table.ndim > 1 else None, arguments)

    values = take_coded(gather, x, indices)
    return values if out is None else TAKE.run((values[None], 0), (0, None), out, None, arguments)


@TAKE.operator
def take(
    a: ArrayLike | Quantized | Packed = ABSENT,
    indices: ArrayLike = ABSENT,
    axis: int | None = None,
    out: Array | None = None,
    *,
    x: ArrayLike | Quantized | Packed = ABSENT,
    algo: str | None = None,
) -> Any:
    """The slices of `a` that `indices` names along an axis, as `numpy.take`.

    Parameters
    ----------
    a : array_like, Quantized or Packed
        With `axis=0`, the rows of a quantised or packed weight are read without unpacking the
        rest. Such a weight gives float32, unless it is float64.
    indices : array_like of int
        Of any shape and integer type. A negative one counts from the end.
    axis : int, optional
        By default, `a` is flattened first.
    out : ndarray, optional
        Where to put the result.
    x : array_like, optional
        Another name for `a`.
    algo : str, optional
        One of `algorithms(take)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of shape `a.shape[:axis] + indices.shape + a.shape[axis + 1:]`, with the bits of `a`.

    Raises
    ------
    IndexError
        If an index is out of range. `out` is then unchanged.

    Examples
    --------
    >>> ck.take([[1, 2], [3, 4], [5, 6]], [2, 0], axis=0)
    array([[5, 6],
           [1, 2]])
    """
    if x is not ABSENT:
        a = either("take", "a", a, x)
    if type(a) is not np.ndarray and defers("take", (a,)):
        return call_numpy("take", out, algo, (a, indices, axis))
    if type(indices) is not np.ndarray:
        indices = as_indices(indices, "take")
    if axis is not None and type(axis) is not int:
        axis = whole_number("take", "axis", axis)
    table = a
    if isinstance(a, (Quantized, PackedQuantized)):
        if len(a.shape) > 1 and axis in (0, -len(a.shape)):
            return _take_coded((a, indices, axis), out, algo)
        table = dequantize(a) if isinstance(a, Quantized) else np.asarray(a)
    elif isinstance(a, PackedLinear):
        if axis in (0, -2):
            return TAKE.run((a.panels, indices), (0, a.shape), out, algo, (a, indices, axis))
        table = np.asarray(a, _widened(a.dtype))
    if axis is None:
        return TAKE.run(
            (as_array(table, "take").reshape(-1), indices), (0, None), out, algo, (a, indices, axis)
        )
    return TAKE.run((table, indices), (axis, None), out, algo, (a, indices, axis))


@TAKE_ALONG_AXIS.operator
def take_along_axis(
    arr: ArrayLike = ABSENT,
    indices: ArrayLike = ABSENT,
    axis: int | None = -1,
    *,
    x: ArrayLike = ABSENT,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """From each line of `arr` along an axis, the cells that its own indices name.

    It follows `numpy.take_along_axis`, and applies the result of `argsort` or `topk`.

    Parameters
    ----------
    arr : array_like
    indices : array_like of int
        With as many axes as `arr`. On the axes other than `axis`, the two broadcast.
    axis : int or None
        With None, `arr` is flattened first.
    out : ndarray, optional
        Where to put the result.
    x : array_like, optional
        Another name for `arr`.
    algo : str, optional
        One of `algorithms(take_along_axis)`, in place of the cheapest.

    Returns
    -------
    ndarray
        As long along `axis` as `indices`, with the bits of `arr`.

    Raises
    ------
    IndexError
        If an index is out of range. `out` is then unchanged.

    Examples
    --------
    >>> ck.take_along_axis([[10, 20, 30], [40, 50, 60]], [[2], [0]])
    array([[30],
           [40]])
    """
    if x is not ABSENT:
        arr = either("take_along_axis", "arr", arr, x)
    if type(arr) is not np.ndarray or type(indices) is not np.ndarray:
        if defers("take_along_axis", (arr, indices)):
            return call_numpy("take_along_axis", out, algo, (arr, indices, axis))
        indices = as_indices(indices, "take_along_axis")
    if axis is None:
        flat = as_array(arr, "take_along_axis").reshape(-1)
        return TAKE_ALONG_AXIS.run((flat, indices), (0,), out, algo, (arr, indices, axis))
    if type(axis) is not int:
        axis = whole_number("take_along_axis", "axis", axis)
    return TAKE_ALONG_AXIS.run((arr, indices), (axis,), out, algo, (arr, indices, axis))
