"""NumPy's views, as arithmetic on an offset, a shape and strides.

NumPy cannot do it for us: a plan has no data, and its extents may be symbols.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cpukernels.loops.axes import merge_axes
from cpukernels.runtime.arrays import broadcast_strides
from cpukernels.runtime.options import checked_axis
from cpukernels.simd import cdiv

Shape = tuple[int, ...]
WHOLE = None, None, None  # the slice `:`. Slices are tuples here, since those can be hashed


class View(NamedTuple):
    """Where an array's elements lie, in bytes."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def distinct(self) -> int:
        """The number of elements, without those that broadcasting repeats."""
        return math.prod(n for n, stride in zip(self.shape, self.strides, strict=True) if stride)

    def stretched(self, shape: Shape) -> "View":
        """The same elements, broadcast."""
        return View(shape, broadcast_strides(self.shape, self.strides, len(shape)), self.offset)


def _sliced(extent: int, start: int | None, stop: int | None, step: int) -> tuple[int, int]:
    """A slice's first index and its length, as `slice.indices` has them."""
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(end: int | None, default: int) -> int:
        return default if end is None else min(max(end + extent if end < 0 else end, low), high)

    first, last = map(clamped, (start, stop), (low, high) if step > 0 else (high, low))
    return first, max(cdiv(last - first, step), 0)


def _index(op: str, x: View, *items: Any) -> View:
    """Each item is an integer, a slice, None or `...`."""
    spare = len(x.shape) - sum(item not in (None, ...) for item in items)
    if spare < 0:
        raise IndexError(f"{op}: {len(x.shape) - spare} indices for an array of shape {x.shape}")
    dots = items.index(...) if ... in items else len(items)
    old, new, offset = zip(x.shape, x.strides, strict=True), [], x.offset
    for item in (*items[:dots], *[WHOLE] * spare, *items[dots + 1 :]):
        extent, stride = (1, 0) if item is None else next(old)
        if isinstance(item, int):
            if not -extent <= item < extent:
                raise IndexError(f"{op}: index {item} is out of bounds for an axis of {extent}")
            offset += stride * (item + extent if item < 0 else item)
        else:
            start, stop, step = item or WHOLE
            first, count = _sliced(extent, start, stop, step or 1)
            new.append((count, stride * (step or 1) if count > 1 else 0))
            offset += first * stride
    return View(tuple(n for n, _ in new), tuple(step for _, step in new), offset)


def _transpose(op: str, x: View, axes: Shape | None) -> View:
    rank = len(x.shape)
    order = range(rank)[::-1] if axes is None else [checked_axis(op, i, rank) for i in axes]
    if sorted(order) != [*range(rank)]:
        raise ValueError(f"{op}: axes {axes} are no order for an array of shape {x.shape}")
    return View(tuple(x.shape[i] for i in order), tuple(x.strides[i] for i in order), x.offset)


def _swap_axes(op: str, x: View, first: int, second: int) -> View:
    order = [*range(len(x.shape))]
    i, j = (checked_axis(op, each, len(order)) for each in (first, second))
    order[i], order[j] = j, i
    return _transpose(op, x, tuple(order))


def _reshape(op: str, x: View, asked: Shape) -> View | None:
    """None if no strides can do it, so that NumPy would copy."""
    size, known = math.prod(x.shape), math.prod(n for n in asked if n >= 0)
    shape = tuple(size // (known or 1) if n < 0 else n for n in asked)
    if math.prod(shape) != size or sum(n < 0 for n in asked) > (known > 0):
        raise ValueError(f"{op}: cannot reshape an array of shape {x.shape} into {asked}")
    if not size:
        return View(shape, (0,) * len(shape))
    # Each new axis takes a factor of the innermost old one that has any left.
    axes, strides, left, stride = [*merge_axes(x.shape, x.strides)], list[int](), 1, 0
    for extent in reversed(shape):
        if left == 1 and extent > 1:
            left, (stride,) = axes.pop()
        if left % extent:
            return None
        strides.insert(0, stride)
        left, stride = left // extent, stride * extent
    return View(shape, tuple(strides), x.offset)


# Each takes the operator's name, a view and its step's detail.
VIEWS: dict[str, Callable[..., Any]] = {
    "index": _index,
    "transpose": _transpose,
    "swapaxes": _swap_axes,
    "reshape": _reshape,
}
