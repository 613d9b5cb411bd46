"""Packing: copying a block into the order in which the tile will read it, converted on the way."""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.ops.blocks.matrix import Matrix, at, corner, flipped
from cpukernels.simd import (
    CACHE_LINE,
    CORE,
    Span,
    Vector,
    advance,
    inline,
    load,
    minimum,
    native_lanes,
    prefetch,
    shuffle,
    size_of,
    store,
    traced,
    transpose,
    when,
)

_BAND = 8  # rows copied across all panels at a time, so that the source is read along its rows
_AHEAD = 2048  # bytes


class Conversion(NamedTuple):
    """The element types of a copy, fixed at compile time."""

    source: str
    target: str

    @property
    def lanes(self) -> int:
        return min(native_lanes(self.source), native_lanes(self.target), 16)

    @property
    def source_size(self) -> int:
        return size_of(self.source)

    @property
    def target_size(self) -> int:
        return size_of(self.target)


@interface
def copy_block(
    routine: int, rows: int, columns: int, source: Matrix, target: Matrix, nr: int
) -> None:
    """Copy a block. With `nr`, the target is cut into panels of that many contiguous columns.

    `at(target, 0, j)` is then the start of the panel with column j. Packed, it is one stream:

        source                  target
        a0 a1 | a2 a3           a0 a1 b0 b1 c0 c1 | a2 a3 b2 b3 c2 c3
        b0 b1 | b2 b3
        c0 c1 | c2 c3
    """


@inline
def _copy_rows(kinds: Conversion, rows: int, columns: int, source: Matrix, target: Matrix) -> None:
    whole = columns & -kinds.lanes
    for i in range(rows):
        row, copy = at(source, i, 0, kinds.source), at(target, i, 0, kinds.target)
        for j in range(0, whole, kinds.lanes):
            prefetch(at(source, i + _BAND, j), 2)
            store(copy, j, load(row, j, lanes=kinds.lanes))
        if whole < columns:
            live = columns - whole
            store(copy, whole, load(row, whole, live, lanes=kinds.lanes), live)


@traced
def _copy_band(kinds: Conversion, source: Matrix, target: Matrix) -> None:
    """One vector of each row. A panel is too narrow to repay a loop along its rows."""
    for i in range(_BAND):
        if CORE.follows_many_rows:  # where a second band would be too many streams
            prefetch(at(source, i + _BAND, 0), 2)
        x = load(at(source, i, 0, kinds.source), lanes=kinds.lanes)
        store(at(target, i, 0, kinds.target), 0, x)


@traced
def _load_alternate(kinds: Conversion, x: Span) -> Vector:
    """Elements 0, 2, 4, ... The two loads overlap by one, so that none passes the last of them."""
    for offset in range(0, 2 * kinds.lanes * kinds.source_size, CACHE_LINE):
        prefetch(advance(x, _AHEAD + offset))
    low, high = load(x, 0, lanes=kinds.lanes), load(x, kinds.lanes - 1, lanes=kinds.lanes)
    return shuffle(low, high, [i + (i >= kinds.lanes) for i in range(0, 2 * kinds.lanes, 2)])


@inline
def _copy_alternate(
    kinds: Conversion, rows: int, columns: int, source: Matrix, target: Matrix
) -> None:
    """Every other element of rows that fill a vector. The last vector overlaps the one before."""
    for i in range(rows):
        for column in range(0, columns, kinds.lanes):
            j = minimum(column, columns - kinds.lanes)
            x = _load_alternate(kinds, at(source, i, 0, kinds.source) + 2 * j)
            store(at(target, i, 0, kinds.target), j, x)


@traced
def _transpose_square(kinds: Conversion, source: Matrix, target: Matrix) -> None:
    side = kinds.lanes
    columns = []
    for j in range(side):
        prefetch(at(source, 0, j + side), 2)
        columns.append(load(at(source, 0, j, kinds.source), lanes=side))
    for i, row in enumerate(transpose(columns)):
        store(at(target, i, 0, kinds.target), 0, row)


@traced
def _transpose_edge(
    kinds: Conversion, rows: int, columns: int, source: Matrix, target: Matrix
) -> Any:
    """Part of a square, with masks. It declines where one by one would be quicker."""
    side = kinds.lanes
    if min(kinds.source_size, kinds.target_size) < 4:
        return False
    with when(worthwhile := rows * columns > 3 * side):
        starts = (at(source, 0, minimum(j, columns - 1), kinds.source) for j in range(side))
        for i, row in enumerate(transpose([load(each, 0, rows, lanes=side) for each in starts])):
            with when(i < rows):
                store(at(target, i, 0, kinds.target), 0, row, columns)
    return worthwhile


@inline
def _copy_any(kinds: Conversion, rows: int, columns: int, source: Matrix, target: Matrix) -> None:
    """Transpose squares in registers if the strides allow it, and copy the rest one by one."""
    squares = source.row_stride == kinds.source_size and target.column_stride == kinds.target_size
    side = kinds.lanes if squares else rows + columns + 1
    for j in range(0, columns, side):
        for i in range(0, rows, side):
            height, width = minimum(rows - i, side), minimum(columns - j, side)
            part, copy = corner(source, i, j), corner(target, i, j)
            if height == side and width == side:
                _transpose_square(kinds, part, copy)
            elif not (squares and _transpose_edge(kinds, height, width, part, copy)):
                for r in range(height):
                    for c in range(width):
                        at(copy, r, c, kinds.target)[0] = at(part, r, c, kinds.source)[0]


@copy_block.routine()
def convert_block(
    kinds: Conversion, rows: int, columns: int, source: Matrix, target: Matrix, nr: int
) -> None:
    """`copy_block` for any strides."""
    if not nr and target.column_stride != kinds.target_size == target.row_stride:
        rows, columns, source, target = columns, rows, flipped(source), flipped(target)
    width, step = (nr, kinds.target_size) if nr else (columns, target.column_stride)
    by_rows = source.column_stride == kinds.source_size and step == kinds.target_size
    alternate = source.column_stride == 2 * kinds.source_size and step == kinds.target_size
    band = _BAND if by_rows else rows
    i = 0
    while i < rows:
        j = 0
        while j < columns:
            height, breadth = minimum(rows - i, band), minimum(columns - j, width)
            panel = Matrix(at(target, i, j), target.row_stride, step)
            if by_rows and height == _BAND and breadth == nr and nr % kinds.lanes == 0:
                for c in range(0, nr, kinds.lanes):
                    _copy_band(kinds, corner(source, i, j + c), corner(panel, 0, c))
            elif by_rows:
                _copy_rows(kinds, height, breadth, corner(source, i, j), panel)
            elif alternate and breadth >= kinds.lanes:
                _copy_alternate(kinds, height, breadth, corner(source, i, j), panel)
            else:
                _copy_any(kinds, height, breadth, corner(source, i, j), panel)
            j += width
        i += band
