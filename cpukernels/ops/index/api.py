"""The gathers and scatters: NumPy's rules for shapes and types, and the tables of algorithms."""

import math
import sys
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Run, numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.formats.quantized import Quantized
from cpukernels.ops.index.compress import analyse_compress, by_positions, is_one_line, streaming
from cpukernels.ops.index.driver import bind_check, schedule
from cpukernels.ops.index.gather import (
    indices_are_contiguous,
    lanes,
    panels,
    rows,
    scalar,
    table_is_packed,
)
from cpukernels.ops.index.naive import NAIVE_COMPRESS, NAIVE_GATHER, NAIVE_SCATTER, NAIVE_SEGMENTS
from cpukernels.ops.index.plan import (
    Indexed,
    Pairing,
    as_indices,
    bounds_of,
    by_cells,
    by_slices,
    check_integers,
    check_range,
    rows_are_contiguous,
    table_is_not_packed,
)
from cpukernels.ops.index.quantized import take_quantized
from cpukernels.ops.index.scatter import Scatter, cell_update, checked, row_update
from cpukernels.ops.index.segments import (
    Segments,
    buckets,
    rows_of_values_are_contiguous,
    through_table,
)
from cpukernels.ops.matmul.weights import Packed, PackedLinear, PackedQuantized
from cpukernels.ops.quantize.api import dequantize
from cpukernels.runtime.arrays import (
    ABSENT,
    Array,
    as_array,
    as_out,
    as_target,
    c_strides,
    either,
    element_of,
    overlaps_itself,
    result_for,
    stretched,
)
from cpukernels.runtime.dtypes import kind_of
from cpukernels.runtime.options import checked_axis, whole_number
from cpukernels.simd import ELEMENTS, size_of

_FEW = 64  # slices of a target for each index
_LARGE = 1 << 20  # bytes of a target, below which its shadow's pages cost nothing
_BOOL = np.dtype(np.bool_)
_GATHERS = (
    Algorithm("rows", partial(schedule, rows), rows_are_contiguous),
    Algorithm("lanes", partial(schedule, lanes), indices_are_contiguous),
    Algorithm("scalar", partial(schedule, scalar), table_is_not_packed),
    NAIVE_GATHER,
)


def _gather(op: str, x: Array, indices: Array, axis: int, pairing: Pairing, out: Any) -> Indexed:
    result, element = result_for(op, pairing.shape, x.dtype, out), element_of(x.dtype)
    axes, bounds = pairing.axes(result.strides), bounds_of(op, indices, axis, x.shape[axis])
    elements = element or "uint8", element or "uint8"
    return Indexed((result,), axes, bounds, x.strides[axis], *elements, exotic=element is None)


def _widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.itemsize > 2 else np.dtype(np.float32)


def _analyse_take(x: Array, indices: Array, out: Any, axis: int, packed: Any) -> Indexed:
    """If `packed` is a shape, `x` holds the panels of a weight that has it."""
    check_integers("take", "indices", indices, TypeError, kinds="iub")
    if not packed:
        x = x if x.ndim else x[None]
        axis = checked_axis("take", axis, x.ndim)
        return _gather("take", x, indices, axis, by_slices(x.shape, x.strides, indices, axis), out)
    pairing = by_slices(packed, x.strides[:2], indices, 0)
    result = result_for("take", pairing.shape, _widened(x.dtype), out)
    axes, bounds = pairing.axes(result.strides), bounds_of("take", indices, 0, packed[0])
    elements = element_of(x.dtype) or "", result.dtype.name
    return Indexed((result,), axes, bounds, x.strides[0], *elements, panel=x.shape[2])


def _analyse_along(x: Array, indices: Array, out: Any, axis: int) -> Indexed:
    op = "take_along_axis"
    axis = checked_axis(op, axis, x.ndim)
    check_integers(op, "indices", indices)
    return _gather(op, x, indices, axis, by_cells(op, x.shape, x.strides, indices, axis), out)


def _numpy_take(p: Indexed) -> Run:
    check = bind_check(p.bounds, 1)

    def launch(x: Array, indices: Array, out: Array) -> None:
        check(indices)
        if p.bounds.op == "take":
            np.take(x, indices, p.bounds.axis, out)
        else:
            out[...] = np.take_along_axis(x, indices, p.bounds.axis)

    return launch


class _Gathers(Family[Any]):
    """A family that moves cells of the other byte order as they are, and swaps only the result."""

    def _run_slowly(self, given: Any, options: Any, out: Any, *others: Any) -> Any:
        at = int(self.op == "compress")
        table = given[at]
        if type(table) is not np.ndarray or table.dtype.isnative or table.dtype.kind not in "iuf":
            return super()._run_slowly(given, options, out, *others)
        raw = table.view(table.dtype.newbyteorder())
        result = self.run(
            (*given[:at], raw, *given[at + 1 :]), options, None, *others[:2]
        ).byteswap()
        return result if out is None else copy_into(self.op, out, result)


_PANELS = Algorithm("panels", partial(schedule, panels), table_is_packed)
TAKE = _Gathers(
    "take", _analyse_take, _PANELS, *_GATHERS, numpy_fallback(_numpy_take), any_strides=True
)
TAKE_ALONG_AXIS = _Gathers(
    "take_along_axis", _analyse_along, *_GATHERS, numpy_fallback(_numpy_take), any_strides=True
)


def _take_quantized(arguments: tuple[Any, ...], out: Any, algo: Any) -> Array:
    x, indices, _ = arguments

    def gather(table: Array, rows: Array) -> Array:
        return TAKE.run((table, rows), (0, None), None, algo if table.ndim > 1 else None, arguments)

    values = take_quantized(gather, x, indices)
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
    table, arguments = a, (a, indices, axis)
    if isinstance(a, (Quantized, PackedQuantized)):
        if len(a.shape) > 1 and axis in (0, -len(a.shape)):
            return _take_quantized(arguments, out, algo)
        table = dequantize(a) if isinstance(a, Quantized) else np.asarray(a)
    elif isinstance(a, PackedLinear):
        if axis in (0, -2):
            return TAKE.run((a.panels, indices), (0, a.shape), out, algo, arguments)
        table = np.asarray(a, _widened(a.dtype))
    if axis is None:
        table, axis = as_array(table, "take").reshape(-1), 0
    return TAKE.run((table, indices), (axis, None), out, algo, arguments)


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
    """Take from each line of `arr` along an axis the cells that its own indices name.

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


COMPRESS = _Gathers(
    "compress",
    analyse_compress,
    Algorithm("stream", streaming, is_one_line),
    Algorithm("rows", partial(by_positions, rows), lambda p: rows_are_contiguous(p.typical)),
    Algorithm("lanes", partial(by_positions, lanes), lambda p: indices_are_contiguous(p.typical)),
    Algorithm("scalar", partial(by_positions, scalar)),
    NAIVE_COMPRESS,
    numpy_fallback(lambda p: partial(np.compress, axis=p.axis)),
    any_strides=True,
)


def _as_mask(condition: Any, axis: int, size: int) -> Array:
    """Contiguous bools, no more than the axis has."""
    mask = as_array(condition, "compress")
    if mask.ndim != 1:
        raise ValueError(f"compress: condition has shape {mask.shape}, expected one axis")
    mask = np.ascontiguousarray(mask, np.bool_)
    if len(mask) > size and mask[size:].any():
        where = f"{size + mask[size:].argmax()} is out of bounds for axis {axis} with size {size}"
        raise IndexError(f"compress: the condition's index {where}")
    return mask if len(mask) <= size else mask[:size]


def _is_plain_selection(mask: Any, a: Any, axis: int) -> bool:
    """Whether the arguments need no converting, which would double a small call's time."""
    if not (type(mask) is type(a) is np.ndarray and 0 <= axis < a.ndim):
        return False
    return mask.dtype == _BOOL and mask.strides == (1,) and len(mask) == a.shape[axis]


def copy_into(op: str, out: Any, result: Array) -> Array:
    """Fill `out` with a result whose shape only the data told."""
    target = as_out(out, op)
    result_for(op, result.shape, result.dtype, target)
    if not target.flags.writeable:
        raise ValueError(f"{op}: out is read-only")
    np.copyto(target, result)
    return out


@COMPRESS.operator
def compress(
    condition: ArrayLike,
    a: ArrayLike = ABSENT,
    axis: int | None = None,
    out: Array | None = None,
    *,
    x: ArrayLike = ABSENT,
    algo: str | None = None,
) -> Array:
    """The slices of `a` along an axis at which `condition` holds, as `numpy.compress`.

    Parameters
    ----------
    condition : array_like
        Of one axis. If it is shorter than `a` along `axis`, the rest of `a` is dropped.
    a : array_like
    axis : int, optional
        By default, `a` is flattened first.
    out : ndarray, optional
        Where to put the result. It must have the result's shape.
    x : array_like, optional
        Another name for `a`.
    algo : str, optional
        One of `algorithms(compress)`, in place of the cheapest.

    Returns
    -------
    ndarray
        As long along `axis` as there are true conditions, with the bits of `a`.

    Examples
    --------
    >>> ck.compress([True, False, True], [10, 20, 30])
    array([10, 30])
    """
    if x is not ABSENT:
        a = either("compress", "a", a, x)
    if not type(a) is type(condition) is np.ndarray and defers("compress", (a, condition)):
        return call_numpy("compress", out, algo, (condition, a, axis))
    if type(axis) is int and out is None and _is_plain_selection(condition, a, axis):
        return COMPRESS.run((condition, a), (axis,), None, algo, (condition, a, axis))
    array = as_array(a, "compress")
    if array.ndim != 1 and (axis is None or not array.ndim):
        array = array.reshape(-1)
    along = 0
    if axis is not None:
        along = checked_axis("compress", whole_number("compress", "axis", axis), array.ndim)
    mask = _as_mask(condition, along, array.shape[along])
    result = COMPRESS.run((mask, array), (along,), None, algo, (condition, a, axis))
    return result if out is None else copy_into("compress", out, result)


Reduce = Literal["sum", "max", "min", "assign"]


def _check_reduce(op: str, reduce: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(reduce, str) or reduce not in choices:
        raise ValueError(f"{op}: reduce must be one of {choices}, got {reduce!r}")


def _analyse_scatter(
    op: str, target: Array, indices: Array, values: Array, _: None, reduce: str, axis: int
) -> Scatter:
    _check_reduce(op, reduce, get_args(Reduce))
    axis = checked_axis(op, axis, target.ndim)
    check_integers(op, "indices", indices)
    if target.size and overlaps_itself(target):
        raise ValueError(f"{op}: target overlaps itself, with strides {target.strides}")
    pair = by_slices if op == "scatter" else partial(by_cells, op)
    pairing = pair(target.shape, target.strides, indices, axis)
    dense = stretched(f"{op}: values", values, pairing.shape)
    bounds, step = bounds_of(op, indices, axis, target.shape[axis]), target.strides[axis]
    element, source = (element_of(each.dtype) or "uint8" for each in (target, values))
    update = Indexed((), pairing.axes(dense), bounds, step, element, source, reduce)
    problem = Scatter(update, update.flops, update.bytes, element_of(target.dtype) is None)
    if reduce != "sum" or ELEMENTS[element].register == element:
        return problem

    strides = c_strides(target.shape, 4)
    shadow, wide = pair(target.shape, strides, indices, axis), (bounds, strides[axis], "float32")
    back = bounds, step, element, "float32"
    widen = Indexed((), shadow.axes(pairing.table), *wide, element, "assign", dense_step=step)
    update = Indexed((), shadow.axes(dense), *wide, source, "sum")
    narrow = Indexed((), pairing.axes(shadow.table), *back, "assign", dense_step=strides[axis])
    return problem._replace(update=update, copies=(widen, narrow), shadow=target.size)


def _numpy_scatter(p: Scatter) -> Run:
    bounds, check = p.update.bounds, bind_check(p.update.bounds, 1)
    ufunc: Any = {"sum": np.add, "max": np.maximum, "min": np.minimum}.get(p.update.reduce)

    def launch(target: Array, indices: Array, values: Array) -> None:
        check(indices)
        where: Any = [slice(None)] * target.ndim
        if bounds.op != "scatter":
            where = list(np.ix_(*map(np.arange, target.shape)))
        where[bounds.axis] = indices
        if ufunc:
            ufunc.at(target, tuple(where), values)
        else:
            target[tuple(where)] = values

    return launch


SCATTER, SCATTER_ALONG_AXIS = (
    Family(
        op,
        partial(_analyse_scatter, op),
        Algorithm("rows", partial(checked, row_update), lambda p: rows_are_contiguous(p.update)),
        Algorithm("scalar", partial(checked, cell_update)),
        NAIVE_SCATTER,
        numpy_fallback(_numpy_scatter),
        any_strides=True,
    )
    for op in ("scatter", "scatter_along_axis")
)


def _converted(op: str, values: Array, dtype: np.dtype[Any], reduce: Any) -> Array:
    """Convert values to the target's type, except that the kernels add any floats as they are."""
    given, wanted = kind_of(values.dtype), kind_of(dtype)
    if given and wanted == "f" and isinstance(reduce, str) and reduce == "sum":
        return values if given == "f" else values.astype(np.float64)
    fits = wanted == "f" or given != "f" or not values.size
    if not (fits if given and wanted else np.can_cast(values.dtype, dtype, "same_kind")):
        raise TypeError(
            f"{op}: values has dtype {values.dtype}, which a {dtype} target cannot hold"
        )
    return values.astype(dtype)


def _slices_in_use(op: str, target: Array, indices: Array, axis: Any) -> tuple[Any, Array]:
    """Give a subscript for the part of a target that has to be converted, and indices into that.

    It is `...`, unless the indices name few of its slices.
    """
    if target.nbytes < _LARGE and target.dtype.isnative:
        return ..., indices
    if type(axis) is not int or indices.dtype.kind not in "iu" or overlaps_itself(target):
        return ..., indices
    length = target.shape[axis := checked_axis(op, axis, target.ndim)]
    if _FEW * indices.size >= length:
        return ..., indices
    check_range(bounds_of(op, indices, axis, length), indices)
    used: dict[int, int] = {}
    places = [used.setdefault(i % length, len(used)) for i in indices.ravel().tolist()]
    return (*[slice(None)] * axis, list(used)), np.array(places, np.intp).reshape(indices.shape)


def _scatter(
    family: Family[Scatter],
    given: Any,
    indices: Any,
    values: Any,
    reduce: Any,
    axis: Any,
    algo: Any,
) -> None:
    op, arguments = family.op, (given, indices, values, reduce, axis)
    target = as_target(given, op, "target")
    indices, values = as_indices(indices, op), as_array(values, op)
    if not target.dtype.isnative or (target.itemsize == 2 and kind_of(target.dtype) == "f"):
        part, places = _slices_in_use(op, target, indices, axis)
        if part is not ... or not target.dtype.isnative:
            native = target[part].astype(target.dtype.newbyteorder("="))
            _scatter(family, native, places, values, reduce, axis, algo)
            target[part] = native
            return
    if values.dtype != target.dtype:
        values = _converted(op, values, target.dtype, reduce)
    if np.may_share_memory(target, indices) or np.may_share_memory(target, values):
        indices, values = indices.copy(), values.copy()
    if axis is None:
        if target.ndim > 1 and not target.flags.c_contiguous:
            raise ValueError(f"{op}: with axis=None, target must be C-contiguous")
        target, axis = target.reshape(-1), 0
    elif type(axis) is not int:
        axis = whole_number(op, "axis", axis)
    family.run((target, indices, values), (reduce, axis), None, algo, arguments)


@SCATTER.operator
def scatter(
    target: Array,
    indices: ArrayLike,
    values: ArrayLike,
    *,
    reduce: Reduce,
    axis: int | None = 0,
    algo: str | None = None,
) -> None:
    """Combine `values` into the slices of `target` that `indices` names, in place.

    Parameters
    ----------
    target : ndarray
    indices : array_like of int
        Of any shape and integer type. They may repeat, and a negative one counts from the end.
    values : array_like
        Broadcast to the shape of `take(target, indices, axis)`.
    reduce : {"sum", "max", "min", "assign"}
        The first three are `numpy.add.at` and its kin. With "assign", the last index wins.
    axis : int or None
        With None, the indices count through a C-contiguous `target`.
    algo : str, optional
        One of `algorithms(scatter)`, in place of the cheapest.

    Raises
    ------
    IndexError
        If an index is out of range. `target` is then unchanged.

    Notes
    -----
    Each cell takes its values in the order of the indices, on any number of threads, so a sum has
    the bits of `numpy.add.at`. A 16-bit float target is summed in float32 and rounded once.
    `segment_reduce` gives more accurate sums.

    Examples
    --------
    >>> totals = np.zeros(3)
    >>> ck.scatter(totals, [0, 2, 0], [1.0, 5.0, 2.0], reduce="sum")
    >>> totals
    array([3., 0., 5.])
    """
    _scatter(SCATTER, target, indices, values, reduce, axis, algo)


@SCATTER_ALONG_AXIS.operator
def scatter_along_axis(
    target: Array,
    indices: ArrayLike,
    values: ArrayLike,
    *,
    reduce: Reduce,
    axis: int | None = -1,
    algo: str | None = None,
) -> None:
    """`scatter`, with indices of its own for each line, as in `numpy.put_along_axis`.

    `indices` has as many axes as `target`, and broadcasts with it on those other than `axis`.
    `values` is broadcast to the shape of `take_along_axis(target, indices, axis)`. The other
    arguments, the errors and the numerics are those of `scatter`.

    Examples
    --------
    >>> one_hot = np.zeros((2, 3))
    >>> ck.scatter_along_axis(one_hot, [[2], [0]], 1.0, reduce="assign")
    >>> one_hot
    array([[0., 0., 1.],
           [1., 0., 0.]])
    """
    _scatter(SCATTER_ALONG_AXIS, target, indices, values, reduce, axis, algo)


def _types(values: Array, reduce: str) -> tuple[str, str, np.dtype[Any]]:
    """The values' element, the totals' element and the result's dtype."""
    element = element_of(values.dtype)
    if element is None:
        raise TypeError(
            f"segment_reduce: values has dtype {values.dtype}, expected a real float or integer"
        )
    kind = ELEMENTS[element].kind
    if reduce == "mean" or (reduce == "sum" and kind == "f"):
        return element, "float64", values.dtype if kind == "f" else np.dtype(np.float64)
    if reduce == "sum" and kind == "b":
        return element, "int64", np.dtype(np.int64)
    return element, element, values.dtype


def _analyse_segments(values: Array, ids: Array, out: Any, segments: int, reduce: str) -> Segments:
    _check_reduce("segment_reduce", reduce, ("sum", "mean", "max", "min"))
    check_integers("segment_reduce", "segment_ids", ids)
    if not values.ndim or ids.shape != values.shape[:1]:
        shapes = f"values has shape {values.shape} and segment_ids {ids.shape}"
        raise ValueError(f"segment_reduce: {shapes}, expected (n, ...) and (n,)")
    shape = (segments, *values.shape[1:])
    if not 0 <= 16 * segments * math.prod(max(n, 1) for n in shape[1:]) <= sys.maxsize:
        raise ValueError(
            f"segment_reduce: num_segments must be a count that an array can have, got {segments}"
        )
    element, total, dtype = _types(values, reduce)
    result = result_for("segment_reduce", shape, dtype, out, contiguous=True)
    strides = c_strides(shape, size_of(total))
    axes = by_slices(shape, strides, ids, 0).axes(values.strides)
    bounds = bounds_of("segment_reduce", ids, 0, segments)
    update = Indexed((), axes, bounds, strides[0], total, element, reduce.replace("mean", "sum"))
    return Segments((result,), update, ids.shape[0], ids.strides[0], reduce == "mean")


SEGMENT_REDUCE = Family(
    "segment_reduce",
    _analyse_segments,
    Algorithm("table", partial(through_table, row_update), lambda p: rows_are_contiguous(p.update)),
    Algorithm("buckets", buckets, rows_of_values_are_contiguous),
    Algorithm("scalar", partial(through_table, cell_update)),
    NAIVE_SEGMENTS,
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
        segment_ids = as_indices(segment_ids, "segment_reduce")
    if type(num_segments) is not int:
        num_segments = whole_number("segment_reduce", "num_segments", num_segments)
    arrays, options = (values, segment_ids), (num_segments, reduce)
    return SEGMENT_REDUCE.run(arrays, options, out, algo, arrays + options)
