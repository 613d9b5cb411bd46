"""The one copy: a block from any strides to any others, converted on the way."""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.jit.tracing import loop
from cpukernels.loops.matrix import Matrix, at, corner, flipped
from cpukernels.loops.vectors import AHEAD, for_overlapping_vectors, for_vectors, prefetch_range
from cpukernels.simd import (
    ALL,
    TARGET,
    Span,
    Vector,
    address_of,
    advance,
    inline,
    load,
    maximum,
    minimum,
    native_lanes,
    prefetch,
    shuffle,
    size_of,
    splat,
    store,
    traced,
    transpose,
    when,
)
from cpukernels.simd.calls import call_c

BAND = 8  # rows from a load to its prefetch
_WIDTH = TARGET.vector_bytes
_NARROW, _SHORT = 2, 8  # columns that do not repay a mask, and a loop along them
_THIN = 4  # rows or columns, below which no part of a square repays its transpose
_CELLS_BAND, _CELLS_UNROLLED = 128, 4
_LONG = 1 << 13  # bytes, from which the C library's copy is as fast or faster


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
    """Copy by vectors, by shuffles along a row, by transposed squares, or one by one."""
    dense, step, size = (
        target.column_stride == kinds.target_size,
        source.column_stride,
        kinds.source_size,
    )
    if dense and step == size and columns > _NARROW:
        for i in range(rows):
            for_vectors(columns, kinds.lanes, _copy_vector, kinds, source, target, i)
        return
    if dense and (step == 2 * size or step == -size or step == 0) and columns >= kinds.lanes:
        for i in range(rows):
            _copy_spaced(
                kinds, columns, at(source, i, 0, kinds.source), step, at(target, i, 0, kinds.target)
            )
        return
    crosses = dense and source.row_stride == size and step != size
    squares = crosses and minimum(rows, columns) >= minimum(kinds.lanes, _THIN)
    side = kinds.lanes if squares else rows + columns + 1
    for j in range(0, columns, side):
        for i in range(0, rows, side):
            height, width = minimum(rows - i, side), minimum(columns - j, side)
            part, copy = corner(source, i, j), corner(target, i, j)
            if height == side and width == side:
                transpose_square(kinds, kinds.lanes, part, copy, True)
            elif not (squares and _transpose_edge(kinds, height, width, part, copy)):
                _copy_cells(kinds, height, width, part, copy)


@inline
def _copy_cells(kinds: Conversion, rows: int, columns: int, source: Matrix, target: Matrix) -> None:
    """Copy one by one. Short rows go a column at a time, in bands that stay in L1."""
    if columns < minimum(rows, _SHORT):
        band, rows, columns = _CELLS_BAND, columns, rows
        source, target = flipped(source), flipped(target)
    else:
        band = columns
    for start in range(0, columns, maximum(band, 1)):
        for i in range(rows):
            count = minimum(band, columns - start)
            copy_line(kinds, count, corner(source, i, start), corner(target, i, start))


@traced
def copy_line(kinds: Conversion, count: int, source: Matrix, target: Matrix) -> None:
    """Copy the start of a row, with any strides."""

    def copy(j: Any, together: int) -> None:
        x, y = corner(source, 0, j), corner(target, 0, j)
        for k in range(together):
            at(y, 0, k, kinds.target)[0] = at(x, 0, k, kinds.source)[0]

    whole = count & -_CELLS_UNROLLED
    loop(0, whole, _CELLS_UNROLLED, lambda j, _: copy(j, _CELLS_UNROLLED), None, short=True)
    loop(whole, count, 1, lambda j, _: copy(j, 1), None, short=True)


@traced
def _copy_spaced(kinds: Conversion, count: int, x: Span, step: int, target: Span) -> None:
    """Copy a vector or more of every other element, of a reversed row, or of a repeated one."""
    lanes, backwards = kinds.lanes, range(kinds.lanes)[::-1]

    def reverse(j: int) -> Vector:
        prefetch(advance(x - j, -AHEAD))
        return shuffle(y := load(x, 1 - lanes - j, lanes=lanes), y, backwards)

    readers = {
        2: lambda j: _load_alternate(kinds, x + 2 * j),
        -1: reverse,
        0: lambda _: splat(x[0], x[0].element, lanes),
    }
    for items, read in readers.items():
        with when(step == items * kinds.source_size):
            for_overlapping_vectors(count, lanes, lambda j, f=read: store(target, j, f(j)))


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
    if size >= _LONG:
        call_c("memmove", address_of(target), address_of(source), size)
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
            _copy_ends(source, target, size, width)


@traced
def _copy_ends(source: Span, target: Span, size: int, width: int) -> None:
    store(target, 0, load(source, 0, lanes=width))
    store(target, size - width, load(source, size - width, lanes=width))


@traced
def copy_short_runs(rows: int, source: Matrix, target: Matrix, size: int) -> None:
    """Copy so many bytes of each row. The test of their number stands outside the loop."""

    def for_rows(copy: Any, *more: int) -> None:
        step = lambda i, _: copy(at(source, i, 0), at(target, i, 0), size, *more)  # noqa: E731
        loop(0, rows, 1, step, None, short=True)

    for width in (1 << bit for bit in range(5)):
        with when((size & -width) == width):
            for_rows(_copy_ends, width)
    with when(size >= 32):
        for_rows(copy_bytes)
