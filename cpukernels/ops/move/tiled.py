"""`tiled`: squares are transposed in registers, one cache block at a time."""

from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.ops.move.copy import CYCLES_PER_BYTE, Copy, crossing, swaps_words
from cpukernels.ops.move.walk import move_block, side, walk
from cpukernels.simd import (
    CACHE_LINE,
    TARGET,
    Span,
    address_of,
    load,
    maximum,
    minimum,
    prefetch,
    select,
    store,
    traced,
)
from cpukernels.simd.shuffle import transpose

_SMALLEST, _LARGEST = 4, 16  # sides; a larger square does not fit the registers
_BLOCK_ROWS = 1024
_COLUMNS_PER_BYTE = 128  # of an item: small ones use a line of the source for several squares


class Square(NamedTuple):
    """A register tile, fixed at compile time."""

    size: int  # bytes in an item
    side: int

    @property
    def word(self) -> str:
        return f"uint{8 * self.size}"

    @property
    def band(self) -> int:
        """Rows done together, lest a line of the source be evicted before its second half."""
        return self.side * (2 if self.size >= 4 and 2 * self.size * self.side == CACHE_LINE else 1)


def square_for(p: Copy) -> Square:
    """The largest that fits both the registers and the array."""
    _, rows, columns = crossing(p)
    most = min(TARGET.vector_bytes // p.size, _LARGEST, rows.extent, columns.extent)
    return Square(p.size, 1 << (most.bit_length() - 1))


@traced
def transpose_square(square: Square, source: Matrix, target: Matrix) -> None:
    """The source's columns are contiguous, and the target's rows."""
    columns = [load(at(source, 0, j, square.word), lanes=square.side) for j in range(square.side)]
    for i, row in enumerate(transpose(columns)):
        store(at(target, i, 0, square.word), 0, row)


@traced
def _lead(square: Square, step: int, start: Span, stride: int, extent: int) -> int:
    """How far to move the grid of squares back, so that no vector straddles two cache lines."""
    width = square.size * step
    helps = (stride & (width - 1) == 0) & (extent >= 4 * step)
    return select(helps, (address_of(start) & (width - 1)) >> (square.size.bit_length() - 1), 0)


@move_block.routine()
def transpose_block(
    square: Square, rows: int, columns: int, source: Matrix, target: Matrix, _size: int, _: Span
) -> None:
    """At an edge a square overlaps its neighbour, and so needs no masks."""
    above = _lead(square, square.band, source.data, source.column_stride, rows)
    before = _lead(square, square.side, target.data, target.row_stride, columns)
    for top in range(-above, rows, square.band):
        for column in range(-before, columns, square.side):
            j = minimum(maximum(column, 0), columns - square.side)
            for row in range(top, minimum(top + square.band, rows), square.side):
                i = minimum(maximum(row, 0), rows - square.side)
                for r in range(square.side):
                    prefetch(at(target, i + r, j) + 2 * CACHE_LINE)
                transpose_square(square, corner(source, i, j), corner(target, i, j))


def holds_a_square(p: Copy) -> str | None:
    """The legality of `tiled`."""
    _, rows, columns = crossing(p)
    thin = min(rows.extent, columns.extent) < _SMALLEST
    return swaps_words(p) or (f"a side is shorter than {_SMALLEST}" if thin else None)


def tiled(p: Copy, _: Settings) -> Schedule:
    """A row of squares touches a line of the source for each column, and these stay in L1."""
    (outer, rows, columns), square = crossing(p), square_for(p)
    down = side(rows, _BLOCK_ROWS, square.side)
    across = side(columns, _COLUMNS_PER_BYTE * min(p.size, 4), square.side)
    cycles = 2 * CYCLES_PER_BYTE * p.size + 2 / square.side
    schedule = walk(transpose_block, square, p.size, outer, down, across, cycles)
    schedule.layout = {"square": square.side, **schedule.layout}
    return schedule
