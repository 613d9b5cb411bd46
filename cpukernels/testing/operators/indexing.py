"""Sorts, gathers, scatters and moves."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from cpukernels.runtime.arrays import Array
from cpukernels.testing.bounds import Bounds, Expected, exactly
from cpukernels.testing.floats import dense, double, finite, float_dtype, is_float, magnitude, wide

if TYPE_CHECKING:
    from cpukernels.testing.strategies import Draw


def _indices(indices: Any) -> Array:
    return dense(indices).astype(np.int64)


def stable_order(x: Array, axis: int, descending: bool = False, nan_first: bool = False) -> Array:
    """The indices that sort, with ties by the lowest index."""
    if x.dtype.kind in "biu":
        return np.argsort(~x if descending else x, axis, stable=True)
    with np.errstate(invalid="ignore"):  # signalling NaNs
        x = double(x)
    nan = np.isnan(x)
    return np.lexsort([np.where(nan, 0, -x if descending else x), nan ^ nan_first], axis)


def argsort(a: Any, axis: int | None, kind: Any, descending: Any, stable: Any) -> Expected:
    x, axis = (dense(a).ravel(), 0) if axis is None else (dense(a), axis)
    return exactly(stable_order(x, axis, bool(descending)))


def sort(a: Any, axis: int | None, kind: Any, descending: Any, stable: Any) -> Expected:
    return take_along_axis(a, argsort(a, axis, kind, descending, stable).value, axis)


def topk(x: Any, k: int, axis: int, largest: bool) -> tuple[Expected, Expected]:
    best = stable_order(dense(x), axis, largest, nan_first=largest).take(np.arange(k), axis)
    return take_along_axis(x, best, axis), exactly(best)


def take(a: Any, indices: Any, axis: int | None) -> Expected:
    return exactly(np.take(dense(a), _indices(indices), axis))


def take_along_axis(arr: Any, indices: Any, axis: int | None) -> Expected:
    return exactly(np.take_along_axis(dense(arr), _indices(indices), axis))


def compress(condition: Any, a: Any, axis: int | None) -> Expected:
    return exactly(np.compress(dense(condition), dense(a), axis))


def transpose(a: Any, axes: Any) -> Expected:
    return exactly(np.transpose(dense(a), axes))


def join(function: Callable[..., Any], arrays: Any, axis: int | None) -> Expected:
    """`concatenate` or `stack`."""
    return exactly(function([dense(x) for x in arrays], axis))


def pad(array: Any, pad_width: Any, mode: Any, **options: Any) -> Expected:
    given = {name: x for name, x in options.items() if x is not None}
    return exactly(np.pad(dense(array), pad_width, mode, **given))


def searchsorted(a: Any, v: Any, side: Any, sorter: Any) -> Expected:
    a, v = (double(x) if is_float(dense(x).dtype) else dense(x) for x in (a, v))
    return exactly(np.searchsorted(a, v, side, sorter))


def bincount(x: Any, weights: Any, minlength: int) -> Expected:
    return exactly(
        np.bincount(_indices(x), weights if weights is None else double(weights), minlength)
    )


_FOLDS = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}


def _folded(start: Array, cells: Array, values: Any, reduce: str) -> Array:
    """A copy of `start`, with each value folded into the cell whose flat index is beside it."""
    y, values = start.flatten(), np.broadcast_to(values, cells.shape).ravel()
    if reduce == "assign":  # the last wins, which an assignment does not promise
        last = np.full(y.shape, -1)
        np.maximum.at(last, cells.ravel(), np.arange(cells.size))
        y[last >= 0] = values[last[last >= 0]]
    else:
        _FOLDS[reduce].at(y, cells.ravel(), values.astype(y.dtype, copy=False))
    return y.reshape(start.shape)


def scatter(
    gather: Callable[..., Any], target: Any, indices: Any, values: Any, reduce: str, axis: Any
) -> Expected:
    """The target after the call. It is indexed as by the function `gather`."""
    x = dense(target)
    cells = gather(np.arange(x.size).reshape(x.shape), _indices(indices), axis)
    if not is_float(x.dtype):
        return exactly(_folded(x, cells, dense(values), reduce))
    y = _folded(double(x), cells, double(values), reduce)
    if reduce != "sum":
        return Expected(y, x.dtype)
    size = _folded(magnitude(double(x)), cells, magnitude(double(values)), "sum")
    n = _folded(np.zeros(x.shape), cells, 1, "sum")
    return Expected(y, x.dtype, Bounds(x.dtype).scatter(size, n))


def segment_reduce(values: Any, segment_ids: Any, num_segments: int, reduce: str) -> Expected:
    x = dense(values)
    shape = num_segments, *x.shape[1:]
    cells = np.arange(np.prod(shape)).reshape(shape)[_indices(segment_ids)]
    if reduce in ("max", "min"):
        y = double(x) if is_float(x.dtype) else x
        ends: Any = {"f": (-np.inf, np.inf), "b": (False, True)}.get(y.dtype.kind)
        ends = ends or (np.iinfo(y.dtype).min, np.iinfo(y.dtype).max)
        start = np.full(shape, ends[reduce == "min"], y.dtype)
        return Expected(_folded(start, cells, y, reduce), x.dtype)
    if reduce == "sum" and not is_float(x.dtype):
        return exactly(
            _folded(np.zeros(shape, "i8" if x.dtype == bool else x.dtype), cells, x, reduce)
        )
    dtype = float_dtype(x)
    x = wide(x, dtype)
    y, size, n = (_folded(np.zeros(shape, x.dtype), cells, v, reduce) for v in (x, magnitude(x), 1))
    y = y / n if reduce == "mean" else y
    return Expected(y, dtype, Bounds(dtype).segment(finite(y), size, n))


def _resized(shape: tuple[int, ...], axis: int | None, *middle: int) -> tuple[int, ...]:
    """The shape with other axes in place of `axis`, or of all axes if that is None."""
    return middle if axis is None else (*shape[:axis], *middle, *shape[axis:][1:])


def draw_sort(d: Draw) -> tuple[Any, ...]:
    d.axis()
    d.flag("descending")
    return (d.array(d.shape()),)


def draw_topk(d: Draw) -> tuple[Any, ...]:
    k, axis = d.option("k", lambda: d.few(40)), d.axis()
    d.flag("largest")
    return d.array(_resized(d.batch(d.ndim), axis, d.side(300, k))), k


def draw_take(d: Draw, *, along: bool = False) -> tuple[Any, ...]:
    """Indices pick whole slices or, `along` the axis, single cells."""
    axis, x, count = d.axis(), d.array(d.shape(1)), d.side(70)
    shape = _resized(x.shape, axis, count) if along else (count,)
    return x, d.indices(shape, x.size if axis is None else x.shape[axis])


def draw_scatter(d: Draw, *, along: bool = False) -> tuple[Any, ...]:
    d.option("reduce", "sum", "max", "min", "assign")
    x, indices = draw_take(d, along=along)
    axis = d.options.get("axis", d.defaults["axis"])
    return (
        x,
        indices,
        d.array(d.beside(indices.shape if along else _resized(x.shape, axis, indices.size))),
    )


def draw_compress(d: Draw) -> tuple[Any, ...]:
    axis, x = d.axis(), d.array(d.shape())
    return d.tame((x.size if axis is None else x.shape[axis],), bool), x


def draw_segment_reduce(d: Draw) -> tuple[Any, ...]:
    d.option("reduce", "sum", "mean", "max", "min")
    x, count = d.array(d.shape()), d.option("num_segments", lambda: d.few(12, 1))
    return x, d.indices(x.shape[:1], count), count


def draw_transpose(d: Draw) -> tuple[Any, ...]:
    d.option(
        "axes", lambda: tuple(np.random.default_rng(d.integer(0, 99)).permutation(d.ndim).tolist())
    )
    return (d.array(d.shape()),)


def draw_concatenate(d: Draw) -> tuple[Any, ...]:
    axis, shape = d.axis(), d.shape()
    return ([d.array(_resized(shape, axis or 0, d.few(40))) for _ in range(d.integer(1, 4))],)


def draw_stack(d: Draw) -> tuple[Any, ...]:
    d.option("axis", *range(-d.ndim - 1, d.ndim + 1))
    shape = d.shape()
    return ([d.array(shape) for _ in range(d.integer(1, 4))],)


def draw_pad(d: Draw) -> tuple[Any, ...]:
    d.option("mode", "constant", "edge", "reflect", "symmetric", "wrap")
    return d.array(d.shape(1)), d.option("pad_width", 1, 0, 5, more=[(2, 3)])


def draw_searchsorted(d: Draw) -> tuple[Any, ...]:
    d.option("side", "left", "right")
    return d.arranged(sort(d.array((d.side(300),)), 0, None, False, None).value), d.array(d.shape())


def draw_bincount(d: Draw) -> tuple[Any, ...]:
    x = np.abs(d.indices(d.shape(), d.side(least=1)))
    d.option("weights", lambda: d.array(x.shape))
    d.option("minlength", 0, 9)
    return (d.arranged(x),)
