"""The one copy: a block from any strides to any others, converted on the way."""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.loops.matrix import Matrix, at, corner, flipped
from cpukernels.loops.vectors import AHEAD, for_vectors, prefetch_range
from cpukernels.simd import (
    ALL,
    TARGET,
    Span,
    Vector,
    address_of,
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

BAND = 8  # rows from a load to its prefetch
_WIDTH = TARGET.vector_bytes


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


def bits(size: int) -> Conversion:
    """The conversion for items that are only moved, which need code for their size alone."""
    return Conversion(f"uint{8 * size}", f"uint{8 * size}")


class CopyBlock(Fn):
    """Copies a block."""

    def __call__(self, rows: int, columns: int, source: Matrix, target: Matrix) -> None: ...


@CopyBlock.routine()
def convert_block(
    kinds: Conversion, rows: int, columns: int, source: Matrix, target: Matrix
) -> None:
    """Copy and convert a block, along the target's contiguous axis if it has one."""
    if target.column_stride != kinds.target_size == target.row_stride:
        rows, columns, source, target = columns, rows, flipped(source), flipped(target)
    copy_matrix(kinds, rows, columns, source, target)


@inline
def copy_matrix(kinds: Conversion, rows: int, columns: int, source: Matrix, target: Matrix) -> None:
    """Copy by vectors, by shuffles of every other element, by transposed squares, or one by one."""
    dense = target.column_stride == kinds.target_size
    if dense and source.column_stride == kinds.source_size:
        for i in range(rows):
            for_vectors(columns, kinds.lanes, _copy_vector, kinds, source, target, i)
        return
    if dense and source.column_stride == 2 * kinds.source_size and columns >= kinds.lanes:
        for i in range(rows):
            for column in range(0, columns, kinds.lanes):
                j = minimum(column, columns - kinds.lanes)  # the last overlaps the one before
                x = _load_alternate(kinds, at(source, i, j, kinds.source))
                store(at(target, i, 0, kinds.target), j, x)
        return
    squares = dense and source.row_stride == kinds.source_size
    side = kinds.lanes if squares else rows + columns + 1
    for j in range(0, columns, side):
        for i in range(0, rows, side):
            height, width = minimum(rows - i, side), minimum(columns - j, side)
            part, copy = corner(source, i, j), corner(target, i, j)
            if height == side and width == side:
                transpose_square(kinds, kinds.lanes, part, copy, True)
            elif not (squares and _transpose_edge(kinds, height, width, part, copy)):
                for r in range(height):
                    for c in range(width):
                        at(copy, r, c, kinds.target)[0] = at(part, r, c, kinds.source)[0]


@traced
def _copy_vector(
    j: int, live: Any, kinds: Conversion, source: Matrix, target: Matrix, i: int
) -> None:
    row = at(source, i, 0, kinds.source)
    if live is ALL:
        prefetch(advance(row + j, BAND * source.row_stride), 2)
    store(at(target, i, 0, kinds.target), j, load(row, j, live, lanes=kinds.lanes), live)


@traced
def _load_alternate(kinds: Conversion, x: Span) -> Vector:
    """Load elements 0, 2, 4, ... The two loads overlap by one, so that none passes the last."""
    prefetch_range(x, 2 * kinds.lanes * kinds.source_size, AHEAD)
    low, high = load(x, 0, lanes=kinds.lanes), load(x, kinds.lanes - 1, lanes=kinds.lanes)
    return shuffle(low, high, [i + (i >= kinds.lanes) for i in range(0, 2 * kinds.lanes, 2)])


@traced
def transpose_square(
    kinds: Conversion, side: int, source: Matrix, target: Matrix, prefetches: bool = False
) -> None:
    """Copy a square whose columns are contiguous to one whose rows are, through registers."""
    columns = []
    for j in range(side):
        if prefetches:
            prefetch(at(source, 0, j + side), 2)
        columns.append(load(at(source, 0, j, kinds.source), lanes=side))
    for i, row in enumerate(transpose(columns)):
        store(at(target, i, 0, kinds.target), 0, row)


@traced
def _transpose_edge(
    kinds: Conversion, rows: int, columns: int, source: Matrix, target: Matrix
) -> Any:
    """Copy part of a square with masks, unless one by one is quicker. Return whether it did."""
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
def copy_bytes(source: Span, target: Span, size: int) -> None:
    """`memcpy`. All stores but the first and the last are aligned."""
    if size < 2 * _WIDTH:
        _copy_short(source, target, size)
        return
    store(target, 0, load(source))
    for i in range(_WIDTH - (address_of(target) & (_WIDTH - 1)), size - _WIDTH, _WIDTH):
        store(target, i, load(source, i))
    store(target, size - _WIDTH, load(source, size - _WIDTH))


@traced
def _copy_short(source: Span, target: Span, size: int) -> None:
    """Under two vectors' worth: two moves of the widest power of two that fits, which overlap."""
    for width in (1 << bit for bit in range(_WIDTH.bit_length())):
        with when((size & -width) == width):
            store(target, 0, load(source, 0, lanes=width))
            store(target, size - width, load(source, size - width, lanes=width))
