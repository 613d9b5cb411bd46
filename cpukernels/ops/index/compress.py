"""`compress`: the slices at which a condition holds. Only the data tell the result's shape."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule, numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.index.indexed import Axis, Bounds, Indexed, bits_of, fewest_axes
from cpukernels.ops.index.lanes import indices_are_contiguous, lanes
from cpukernels.ops.index.naive import naive
from cpukernels.ops.index.rows import rows, rows_are_contiguous
from cpukernels.ops.index.stream import CHUNK, Packing, bind_stream
from cpukernels.ops.index.walk import axes_array
from cpukernels.runtime.arrays import (
    ABSENT,
    Array,
    Result,
    as_array,
    as_out,
    c_strides,
    either,
    element_of,
    result_for,
)
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.options import checked_axis, whole_number
from cpukernels.runtime.results import new_array
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import cdiv

_OP = "compress"


class Selection(NamedTuple):
    """The first `length` conditions choose among the slices of x along `axis`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    axis: int
    length: int
    exotic: bool
    bytes: int  # if half are kept
    flops: int = 0
    results: tuple[Result, ...] = ()

    def result_shape(self, kept: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], kept, *self.shape[self.axis + 1 :])

    def gather(self, kept: int) -> Indexed:
        """Of so many slices, by a list of their positions."""
        shape, element = self.result_shape(kept), element_of(self.dtype) or "uint8"
        table = [0 if axis == self.axis else step for axis, step in enumerate(self.strides)]
        positions = [8 * (axis == self.axis) for axis in range(len(shape))]
        axes = fewest_axes(shape, (*table,), (*positions,), c_strides(shape, self.dtype.itemsize))
        bounds = Bounds(_OP, self.axis, self.length, "int64", (Axis(kept, 0, 8, 0),))
        return Indexed((), axes, bounds, self.strides[self.axis], element, element)

    @property
    def typical(self) -> Indexed:
        return self.gather(max(self.length // 2, 2))


def _analyse(condition: Array, x: Array, _: None, axis: int) -> Selection:
    length, exotic = len(condition), element_of(x.dtype) is None
    nbytes = length + x.nbytes // max(x.shape[axis], 1) * length * 3 // 2
    return Selection(x.shape, x.strides, x.dtype, axis, length, exotic, nbytes)


def _is_one_line(p: Selection) -> str | None:
    if p.result_shape(1) != (1,) * len(p.shape) or p.strides[p.axis] != p.dtype.itemsize:
        return "x is not one contiguous line"
    return None


def _stream(p: Selection, _: Settings) -> Schedule:
    packing = Packing(bits_of(element_of(p.dtype) or ""), positions=False)

    def bind(threads: int) -> Launch:
        pack, shape = bind_stream(packing, p.dtype, p.length, threads), p.result_shape(-1)
        return pack if len(shape) == 1 else lambda condition, x: pack(condition, x).reshape(shape)

    return Schedule(
        p.bytes / 12, bind, tasks=cdiv(p.length, CHUNK), layout={"lanes": packing.lanes}
    )


def _by_positions(
    gather: Callable[[Indexed, Settings], Schedule], p: Selection, settings: Settings
) -> Schedule:
    """List the positions that are kept, and gather them."""
    typical = gather(p.typical, settings)

    def bind(threads: int) -> Launch:
        listers = threads if p.length > 2 * CHUNK else 1
        list_kept = bind_stream(Packing("int64", positions=True), np.int64, p.length, listers)
        # Extents and strides are linear in the number kept, so a new one needs no new plan.
        two, three = (axes_array(p.gather(kept).axes) for kept in (2, 3))
        walk, none, each = typical.bind(threads), 3 * two - 2 * three, three - two

        def launch(condition: Array, x: Array) -> Array:
            positions = list_kept(condition, None)
            out = new_array(p.result_shape(len(positions)), p.dtype)
            walk(x, positions, out, none + len(positions) * each)
            return out

        return launch

    workspace = Workspace(shared=8 * p.length)
    return Schedule(typical.cost + p.length + 3000, bind, workspace, typical.tasks, typical.layout)


COMPRESS = Family(
    _OP,
    _analyse,
    Algorithm("stream", _stream, legal=_is_one_line),
    Algorithm("rows", partial(_by_positions, rows), legal=lambda p: rows_are_contiguous(p.typical)),
    Algorithm(
        "lanes", partial(_by_positions, lanes), legal=lambda p: indices_are_contiguous(p.typical)
    ),
    Algorithm("naive", partial(_by_positions, naive)),
    numpy_fallback(lambda p: partial(np.compress, axis=p.axis)),
    any_strides=True,
)


def _as_mask(condition: Any, axis: int, size: int) -> Array:
    """Contiguous bools, no more than the axis has."""
    mask = as_array(condition, _OP)
    if mask.ndim != 1:
        raise ValueError(f"{_OP}: condition has shape {mask.shape}, expected one axis")
    mask = np.ascontiguousarray(mask, np.bool_)
    if len(mask) > size and mask[size:].any():
        where = f"{size + mask[size:].argmax()} is out of bounds for axis {axis} with size {size}"
        raise IndexError(f"{_OP}: the condition's index {where}")
    return mask if len(mask) <= size else mask[:size]


def _copy_into(out: Any, result: Array) -> Array:
    target = as_out(out, _OP)
    result_for(_OP, result.shape, result.dtype, target)
    if not target.flags.writeable:
        raise ValueError(f"{_OP}: out is read-only")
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
        a = either(_OP, "a", a, x)
    if not type(a) is type(condition) is np.ndarray and defers(_OP, (a, condition)):
        return call_numpy(_OP, out, algo, (condition, a, axis))
    array = as_array(a, _OP)
    if array.ndim != 1 and (axis is None or not array.ndim):
        array = array.reshape(-1)
    along = 0 if axis is None else checked_axis(_OP, whole_number(_OP, "axis", axis), array.ndim)
    mask = _as_mask(condition, along, array.shape[along])
    result = COMPRESS.run((mask, array), (along,), None, algo, (condition, a, axis))
    return result if out is None else _copy_into(out, result)
