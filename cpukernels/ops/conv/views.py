"""Arrays on the five axes as kernels see them, and copying a box from one to another."""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.loops.copy import Conversion, convert_block, copy_block
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.conv.problem import Index
from cpukernels.simd import Span, inline, maximum, minimum, prefetch, select, traced

_BAND = 16  # rows: a whole number of the squares that are transposed in registers


class View(NamedTuple):
    """A first element and strides, in bytes. An absent operand is null, with zero strides."""

    data: Span
    strides: Index


@traced
def dot(position: Any, strides: Any) -> Any:
    """The offset of a position."""
    return sum(i * stride for i, stride in zip(position, strides, strict=True))


@traced
def moved(view: View, position: Index) -> View:
    """The part that starts at a position."""
    return View(view.data + dot(position, view.strides), view.strides)


@inline
def divide(a: int, b: int) -> tuple[int, int]:
    """`divmod`, which traced functions can call, and which spends no time on a divisor of 1."""
    return (a, 0) if b == 1 else (a // b, a % b)


@inline
def clip(start: int, step: int, count: int, extent: int) -> tuple[int, int]:
    """The range of those i below `count` for which `0 <= start + i * step < extent`."""
    low, high = -start, extent - start
    if step != 1:
        low, high = (low + step - 1) // step, (high + step - 1) // step
    low = maximum(low, 0)
    return low, maximum(minimum(high, count), low)


class _Axis(NamedTuple):
    extent: Any
    source: Any
    target: Any


def _either(condition: Any, a: _Axis, b: _Axis) -> tuple[_Axis, _Axis]:
    """(a, b) if the condition holds, and else (b, a)."""
    first = _Axis(*(select(condition, x, y) for x, y in zip(a, b, strict=True)))
    return first, _Axis(*(select(condition, y, x) for x, y in zip(a, b, strict=True)))


def _merged(outer: _Axis, inner: _Axis) -> tuple[_Axis, _Axis]:
    """Fold `outer` into `inner`, if it goes on in both arrays where that one ends."""
    outer, inner = _either(inner.extent > 1, outer, inner)
    follows = outer.source == inner.extent * inner.source
    follows &= outer.target == inner.extent * inner.target
    longer = inner._replace(extent=inner.extent * select(follows, outer.extent, 1))
    return outer._replace(extent=select(follows, 1, outer.extent)), longer


@traced
def _loops(extents: Index, source: Index, target: Index) -> tuple[_Axis, ...]:
    """The five axes, such that the last two make the largest block that is quick to copy."""
    n, d, h, w, c = map(_Axis, extents, source, target)
    h, w = _merged(h, w)
    d, w = _merged(d, w)
    n, w = _merged(n, w)
    rows, columns = _merged(*_either(abs(w.target) > abs(c.target), w, c))
    transposes = (rows.extent > 1) & (abs(rows.source) < abs(columns.source))
    h, rows = _either(transposes | (rows.extent >= h.extent), h, rows)
    return n, d, h, rows, columns


class Copy(NamedTuple):
    """The addresses of two routines; 0 if there is nothing to copy."""

    box: int = 0  # the loops, which are compiled once for all kernels and types
    block: int = 0  # a `copy_block` routine


@interface
def _copy_by_blocks(routine: int, block: int, extents: Index, source: View, target: View) -> None:
    """Cut a box into calls of `copy_block`."""


@traced
def copy_box(copy: Copy, extents: Index, source: View, target: View) -> None:
    """Copy a box that is not empty."""
    _copy_by_blocks(copy.box, copy.block, extents, source, target)


def copier(source: str, target: str) -> Copy:
    """With which `copy_box` converts one element type to another."""
    return Copy(copy_blocks.address(None), convert_block.address(Conversion(source, target)))


@_copy_by_blocks.routine()
def copy_blocks(_: None, routine: int, extents: Index, source: View, target: View) -> None:
    """It takes the largest blocks that the strides allow."""
    n, d, h, rows, columns = _loops(extents, source.strides, target.strides)
    # A transposing copy walks down the target's columns. If its rows lie far apart, it must not
    # write to more of them at once than the prefetchers can follow.
    scatters = abs(rows.source) < abs(columns.source) < abs(rows.target)
    band = _BAND if scatters else rows.extent
    for i in range(n.extent):
        for j in range(d.extent):
            for k in range(h.extent):
                start = source.data + (i * n.source + j * d.source + k * h.source)
                end = target.data + (i * n.target + j * d.target + k * h.target)
                done = 0
                while done < rows.extent:
                    block = Matrix(start + done * rows.source, rows.source, columns.source)
                    copy = Matrix(end + done * rows.target, rows.target, columns.target)
                    height = minimum(rows.extent - done, band)
                    for r in range(height if scatters else 0):  # stores miss only one at a time
                        prefetch(at(copy, r, columns.extent) + columns.extent * columns.target, 2)
                    copy_block(routine, height, columns.extent, block, copy, 0)
                    done += band
