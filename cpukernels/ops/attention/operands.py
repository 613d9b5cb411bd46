"""How the kernel finds its arrays: strides that come with each call, heads, and pages."""

import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cpukernels.loops.copy import copy_block
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.ops.attention.pages import line_of
from cpukernels.ops.attention.parameters import Room, Source
from cpukernels.ops.attention.problem import UNBOUNDED, Attention, Operand
from cpukernels.runtime.arrays import Array
from cpukernels.simd import Span, address_of, inline, minimum, traced, view

# The geometry is a table of int64. Each line is an axis, and holds the six arrays' strides along
# it, in bytes, and then its extent. The batch's axes follow `_PAGE`, innermost first.
_COLUMN, _ROW, _HEAD, _PAGE, _BATCH = range(5)
_EXTENT, _LINE = 6, 7


def geometry_of(p: Attention) -> Callable[..., Array]:
    """A function that gives the geometry, from the six arrays and the page table's width.

    Each entry is picked from: the length, that width, all the strides, 0, and the batch's shape.
    """
    arrays = p.q, p.k, p.v, p.mask, p.rotary, p.out
    constants = (0, *p.batch)
    starts = np.cumsum([2, *(len(each.shape) if each else 0 for each in arrays)]).tolist()
    zero = starts[-1]

    def stride(position: int, x: Operand | None, axis: int) -> int:
        """`axis` counts from the end. Only a mask broadcasts along rows and columns."""
        if x is None or len(x.shape) < -axis:
            return zero
        stretched = x.shape[axis] == 1 and (axis < -2 or position == 3)
        return zero if stretched else starts[position + 1] + axis

    def line(axis: int, extent: int) -> list[int]:
        return [*(stride(position, x, axis) for position, x in enumerate(arrays)), extent]

    lines = [line(-1, zero), line(-2, 0), line(-3, zero), [*[zero] * _EXTENT, 1]]
    lines += [line(-4 - i, zero + len(p.batch) - i) for i in range(len(p.batch))]
    if p.page_size:
        lines[_PAGE][1:3], lines[_BATCH][1:3] = lines[_BATCH][1:3], (zero, zero)
    pick = operator.itemgetter(*(index for each in lines for index in each))
    pack = struct.Struct(f"{len(lines) * _LINE}q").pack

    def geometry(q: Any, k: Any, v: Any, mask: Any, rotary: Any, out: Any, pages: int) -> Array:
        rare = (() if mask is None else mask.strides) + (() if rotary is None else rotary.strides)
        strides = q.strides + k.strides + v.strides + rare + out.strides
        return np.frombuffer(pack(*pick((k.shape[-2], pages, *strides, *constants))))

    return geometry


class Heads(NamedTuple):
    """One item of the batch: a matrix for each head, and for each page if there are pages."""

    first: Matrix
    head_stride: int
    page_stride: int


@traced
def head_of(heads: Heads, index: int) -> Matrix:
    """One head's matrix."""
    return heads.first._replace(data=heads.first.data + index * heads.head_stride)


@inline
def sequence_of(geometry: Span, page_table: Span, item: int) -> tuple[int, Span]:
    """The number of keys, and the numbers of their pages if there are pages."""
    if address_of(page_table):
        return line_of(page_table, geometry[_PAGE * _LINE + _EXTENT], item)
    return geometry[_ROW * _LINE + _EXTENT], page_table


@traced
def _moved(arrays: tuple[Span, ...], line: Span, index: int) -> tuple[Span, ...]:
    return tuple(data + index * line[i] for i, data in enumerate(arrays))


@traced
def _as_heads(arrays: tuple[Span, ...], geometry: Span) -> tuple[Heads, ...]:
    def heads(data: Span, i: int) -> Heads:
        column, row, head, page = (geometry[axis * _LINE + i] for axis in range(_BATCH))
        return Heads(Matrix(data, row, column), head, page)

    return tuple(heads(data, i) for i, data in enumerate(arrays))


@inline
def item_of(arrays: tuple[Span, ...], geometry: Span, axes: int, item: int) -> tuple[Heads, ...]:
    """q, k, v, mask, rotary and out, for one item of the batch."""
    for axis in range(axes):
        line = geometry + (_BATCH + axis) * _LINE
        arrays = _moved(arrays, line, item % line[_EXTENT])
        item //= line[_EXTENT]
    return _as_heads(arrays, geometry)


@traced
def matrix_in(workspace: Span, room: Room, slot: int = 0) -> Matrix:
    """The matrix in a room; of the task's panel `slot`, if each has one."""
    return Matrix(workspace + (room.offset + slot * room.size), *room[2:])


class Context(NamedTuple):
    """One key head of one sequence."""

    head: int
    pages: Span  # the sequence's line of the page table
    page_size: int  # 0 if there are no pages


@inline
def locate(
    source: Source, heads: Heads, context: Context, start: int, end: int, workspace: Span
) -> None:
    """Write the addresses of rows `start` to `end`, a page at a time."""
    addresses, j = view(workspace + source.addresses, "int64") - start, start
    copies, head = matrix_in(workspace, source.copies), head_of(heads, context.head)
    room = context.page_size if context.page_size else UNBOUNDED
    entry, slot = divmod(start, room)
    while j < end:
        page = context.pages[entry] if context.page_size else 0
        first, count = at(head, slot, 0) + page * heads.page_stride, minimum(end - j, room - slot)
        run = Matrix(first, head.row_stride, head.column_stride)
        if source.copy:
            copy_block(source.copy, count, source.width, run, corner(copies, j - start, 0), 0)
            run = corner(copies, j - start, 0)
        for i in range(count):
            addresses[j + i] = address_of(at(run, i, 0))
        j, entry, slot = j + count, entry + 1, 0
