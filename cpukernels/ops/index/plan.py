"""A gather or a scatter as the algorithms see it: extents and strides, but no data.

Each pairs the cells of a dense array with cells of a table, which an index picks along one axis:

    dense[i, j, ...]   <->   table[i, j, ...] + indices[i, j, ...] * step

A gather reads the table, and a scatter updates it. `take` and `take_along_axis` differ only in
which of the three arrays have a stride of zero along which axes.
"""

from typing import Any, NamedTuple

import numpy as np

from cpukernels.loops.axes import Axes, Axis, merge_axes, volume
from cpukernels.loops.copy import bits
from cpukernels.runtime.arrays import Array, Result, as_array, broadcast_strides, element_of
from cpukernels.simd import native_lanes, size_of

TABLE, INDICES, DENSE = range(3)  # among an axis's strides


class Bounds(NamedTuple):
    """The indices, and the axis that they must lie within."""

    op: str
    axis: int
    length: int
    element: str
    axes: Axes  # of the indices alone


def bounds_of(op: str, indices: Array, axis: int, length: int) -> Bounds:
    """Describe the indices to check. One that is broadcast counts once."""
    steps = zip(indices.shape, indices.strides, strict=True)
    shape, still = tuple(n if step else min(n, 1) for n, step in steps), (0,) * indices.ndim
    axes = merge_axes(shape, still, indices.strides, still, least=2)
    return Bounds(op, axis, length, element_of(indices.dtype) or "", axes)


def check_range(bounds: Bounds, indices: Array) -> None:
    """Raise for an index that is out of range. Kernels find out sooner whether there is one."""
    op, axis, length = bounds[:3]
    for index in (int(indices.max()), int(indices.min())) if indices.size else ():
        if not -length <= index < length:
            where = f"out of bounds for axis {axis} with size {length}"
            raise IndexError(f"{op}: index {index} is {where}")


class Pairing(NamedTuple):
    """The dense array's shape, and the strides with which the other two follow it."""

    shape: tuple[int, ...]
    table: tuple[int, ...]
    indices: tuple[int, ...]

    def axes(self, dense: tuple[int, ...]) -> Axes:
        return merge_axes(self.shape, self.table, self.indices, dense, least=2)


def by_slices(
    shape: tuple[int, ...], strides: tuple[int, ...], indices: Array, axis: int
) -> Pairing:
    """Pair cells as `take` does: the axes of `indices` take the place of the table's `axis`."""
    after = axis + 1
    return Pairing(
        (*shape[:axis], *indices.shape, *shape[after:]),
        (*strides[:axis], *[0] * indices.ndim, *strides[after:]),
        (*[0] * axis, *indices.strides, *[0] * len(shape[after:])),
    )


def by_cells(
    op: str, shape: tuple[int, ...], strides: tuple[int, ...], indices: Array, axis: int
) -> Pairing:
    """Pair cells as `take_along_axis` does: off `axis`, the table and the indices broadcast."""
    rank = len(shape)
    if indices.ndim != rank:
        raise ValueError(f"{op}: indices has shape {indices.shape}, expected {rank} axes")
    others = (*shape[:axis], 1, *shape[axis + 1 :])
    extents = list(zip(others, indices.shape, strict=True))
    if any(own != other and 1 not in (own, other) for own, other in extents):
        shapes = f"indices {indices.shape} and the array {shape}"
        raise IndexError(f"{op}: {shapes} do not broadcast on the axes other than {axis}")
    return Pairing(
        tuple(other if own == 1 else own for own, other in extents),
        broadcast_strides(others, strides, rank),
        broadcast_strides(indices.shape, indices.strides, rank),
    )


class Indexed(NamedTuple):
    """A gather or a scatter."""

    results: tuple[Result, ...]
    axes: Axes
    bounds: Bounds
    step: int  # the table's stride along the indexed axis
    table_element: str
    dense_element: str
    reduce: str = ""  # how a scatter combines; empty for a gather
    panel: int = 0  # `nr`, if the table comes from `pack_linear`
    dense_step: int = 0  # if the indices move through the dense array as well
    exotic: bool = False

    @property
    def columns(self) -> Axis:
        return self.axes[-1]

    @property
    def cells(self) -> int:
        return volume(self.axes)

    @property
    def rows(self) -> int:
        return volume(self.axes[:-1])

    @property
    def flops(self) -> int:
        return self.cells if self.reduce not in ("", "assign") else 0

    @property
    def bytes(self) -> int:
        indices = volume(self.bounds.axes)
        sizes = size_of(self.table_element) + size_of(self.dense_element)
        return self.cells * sizes + indices * size_of(self.bounds.element)


def gather_at(op: str, x: Any, axis: int, positions: tuple[int, ...], result: Result) -> Indexed:
    """Describe a gather by int64 positions, with these strides, that a kernel of ours has found.

    `x` is anything that has the table's shape, strides and dtype.
    """
    table = [0 if i == axis else stride for i, stride in enumerate(x.strides)]
    axes = merge_axes(result.shape, table, positions, result.strides, least=2)
    own = tuple(each for each in axes if each.strides[INDICES])
    bounds, element = Bounds(op, axis, x.shape[axis], "int64", own), element_of(x.dtype) or "uint8"
    return Indexed((), axes, bounds, x.strides[axis], element, element)


def table_is_not_packed(p: Indexed) -> str | None:
    """`scalar` is legal for any plain array."""
    return "the table is a packed weight" if p.panel else None


def rows_are_contiguous(p: Indexed) -> str | None:
    """`rows` is legal if one index serves a row, which is contiguous in both arrays."""
    table, indices, dense = p.columns.strides
    if indices:
        return "the index changes along the last axis"
    if (table, dense) != (size_of(p.table_element), size_of(p.dense_element)):
        return "the rows are not contiguous"
    return table_is_not_packed(p)


class Kinds(NamedTuple):
    """What a routine is compiled for."""

    indices: str
    table: str = "uint8"
    dense: str = "uint8"
    reduce: str = ""
    lanes: int = 1
    row_bytes: int = 0  # if they are known
    streams: bool = False  # whether the result bypasses the caches
    panel: int = 0  # as in `Indexed`
    mean: bool = False  # whether a segment's sum is divided by its count

    @property
    def index_size(self) -> int:
        return size_of(self.indices)

    @property
    def size(self) -> int:
        return size_of(self.table)

    @property
    def dense_size(self) -> int:
        return size_of(self.dense)


def kinds_of(p: Indexed, lanes: int = 0) -> Kinds:
    """The types for a problem. Values that are only moved are moved as bits."""
    table, dense = p.table_element, p.dense_element
    if p.reduce in ("", "assign") and table == dense:
        table, dense = bits(size_of(table))
    widest = min(max(native_lanes(table), native_lanes(dense)), 2 * native_lanes(table))
    return Kinds(p.bounds.element, table, dense, p.reduce, lanes or widest)


def as_indices(indices: Any, op: str) -> Array:
    """An empty list holds integers, as in NumPy; an int beyond 64 bits raises `OverflowError`."""
    array = as_array(indices, op)
    if isinstance(indices, np.ndarray) or (array.size and array.dtype != object):
        return array
    try:
        return array.astype(np.intp)
    except OverflowError:
        raise OverflowError(f"{op}: got an integer beyond 64 bits") from None
    except (TypeError, ValueError):
        raise TypeError(f"{op}: got objects, expected integers") from None


def check_integers(
    op: str, name: str, x: Array, error: type[Exception] = IndexError, kinds: str = "iu"
) -> None:
    """Raise the error that NumPy's counterpart of the operator raises."""
    if x.dtype.kind not in kinds:
        raise error(f"{op}: {name} has dtype {x.dtype}, expected integers")
