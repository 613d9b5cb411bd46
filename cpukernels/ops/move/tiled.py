"""`tiled` and `streamed`: squares are transposed in registers.

`tiled` takes one cache block at a time. `streamed` is for an array that is too large for the
caches.

Out of cache, a block reads and writes short pieces of many rows, and waits for each. So a band of
the source's contiguous lines is read from end to end, which the hardware prefetches. The band
gives two cache lines of each row of the target, which streaming stores write without reading them.

Those stores must fill aligned lines, and each row has its own alignment. So a row passes through
a stage, behind the last line of the band before, and is read from there at the right offset:

    stage    | carried  | this band           |
    target         | line     | line     |
"""

from dataclasses import replace
from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.copy import Conversion, bits, transpose_square
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.vectors import outgrows_caches
from cpukernels.ops.move.driver import MoveBlock, schedule
from cpukernels.ops.move.plan import CYCLES_PER_BYTE, Copy, crossing, swaps_words
from cpukernels.simd import (
    CACHE_LINE,
    CORE,
    TARGET,
    Span,
    Vector,
    address_of,
    inline,
    load,
    maximum,
    minimum,
    prefetch,
    select,
    stack,
    store,
    traced,
)
from cpukernels.simd.stream import finish_streams, stream

_SMALLEST, _LARGEST = 4, 16  # sides; a larger square does not fit the registers
_BLOCK_ROWS = 1024
_COLUMNS_PER_BYTE = 128  # of an item: small ones use a line of the source for several squares
_BAND = 2 * CACHE_LINE  # bytes; memory takes lines in pairs faster than one by one
_STAGE = CACHE_LINE + _BAND
_STAGE_BYTES = 16 * _STAGE  # for the rows of the largest square
_SHORTEST = 4 * _BAND  # bytes in a row of the target; its two ends are stored as usual
_WORTHWHILE = 16 * _BAND  # bytes in the lines of both arrays; shorter ones start too often
_PREFETCHES_SOURCE, _PREFETCHES_TARGET = not CORE.follows_many_rows, CORE.prefetches_transposed
_ROWS, _COLUMNS = 4096, 8192  # the carried lines stay in L2


class Square(NamedTuple):
    """A register tile, fixed at compile time."""

    size: int  # bytes in an item
    side: int

    @property
    def kinds(self) -> Conversion:
        return bits(self.size)

    @property
    def height(self) -> int:
        """Rows done together, lest a line of the source be evicted before its second half."""
        return self.side * (2 if self.size >= 4 and 2 * self.size * self.side == CACHE_LINE else 1)


@MoveBlock.routine()
def transpose_block(
    square: Square, rows: int, columns: int, source: Matrix, target: Matrix, _size: int, _: Span
) -> None:
    """Cover a block with squares. At an edge one overlaps its neighbour, and so needs no masks."""
    above = _lead(square, square.height, source.data, source.column_stride, rows)
    before = _lead(square, square.side, target.data, target.row_stride, columns)
    for top in range(-above, rows, square.height):
        for column in range(-before, columns, square.side):
            j = minimum(maximum(column, 0), columns - square.side)
            for row in range(top, minimum(top + square.height, rows), square.side):
                i = minimum(maximum(row, 0), rows - square.side)
                part, copy = corner(source, i, j), corner(target, i, j)
                for r in range(square.side if _PREFETCHES_TARGET else 0):
                    prefetch(at(copy, r, 0) + 2 * CACHE_LINE)
                transpose_square(square.kinds, square.side, part, copy)


@traced
def _lead(square: Square, step: int, start: Span, stride: int, extent: int) -> int:
    """How far to move the grid of squares back, so that no vector straddles two cache lines.

    That gains up to 47% in L2.
    """
    width = square.size * step
    helps = (stride & (width - 1) == 0) & (extent >= 4 * step)
    return select(helps, (address_of(start) & (width - 1)) >> (square.size.bit_length() - 1), 0)


@MoveBlock.routine()
def stream_block(
    square: Square, rows: int, columns: int, source: Matrix, target: Matrix, _: int, carried: Span
) -> None:
    """Transpose a block band by band. `carried` has a cache line for each row."""
    line, band = CACHE_LINE // square.size, _BAND // square.size
    height = square.height if rows >= square.height else square.side
    end = columns - (columns - line) % band
    stage = stack("uint8", _STAGE_BYTES)
    fresh = Matrix(stage + CACHE_LINE, _STAGE, square.size)
    for row in range(0, rows, height):
        i = minimum(row, rows - height)
        head = Matrix(carried + row * CACHE_LINE, CACHE_LINE, square.size)
        _transpose(square, height, line, corner(source, i, 0), head)
        for r in range(height):
            store(at(target, i + r, 0), 0, _line(at(head, r, 0)))
    for j in range(line, end, band):
        for row in range(0, rows, height):
            i = minimum(row, rows - height)
            if _PREFETCHES_SOURCE and square.size >= 4:  # smaller items' lines evict one another
                for c in range(band):
                    prefetch(at(source, i, j + c) + 3 * CACHE_LINE, 2)
            _transpose(square, height, band, corner(source, i, j), fresh)
            for r in range(height):
                kept, staged = carried + (row + r) * CACHE_LINE, stage + r * _STAGE
                store(staged, 0, _line(kept))
                store(kept, 0, _line(staged, _BAND))
            for r in range(height):
                _stream_row(stage + r * _STAGE, at(target, i + r, j))
    finish_streams()
    j = end - line
    _transpose(square, rows, columns - j, corner(source, 0, j), corner(target, 0, j))


@traced
def _line(span: Span, offset: int = 0) -> Vector:
    return load(span, offset, lanes=CACHE_LINE)


@traced
def _stream_row(stage: Span, target: Span) -> None:
    back = address_of(target) & (CACHE_LINE - 1)
    for offset in range(0, _BAND, CACHE_LINE):
        stream(target - back, offset, _line(stage - back, CACHE_LINE + offset))


@inline
def _transpose(square: Square, rows: int, columns: int, source: Matrix, to: Matrix) -> None:
    """Cover a small block."""
    for column in range(0, columns, square.side):
        for row in range(0, rows, square.side):
            i, j = minimum(row, rows - square.side), minimum(column, columns - square.side)
            transpose_square(square.kinds, square.side, corner(source, i, j), corner(to, i, j))


def _square(p: Copy) -> Square:
    """The largest that fits both the registers and the array."""
    most = min(TARGET.vector_bytes // p.size, _LARGEST, *(axis.extent for axis in crossing(p)[-2:]))
    return Square(p.size, 1 << (most.bit_length() - 1))


def holds_a_square(p: Copy) -> str | None:
    """`tiled` is legal if the arrays are contiguous along two different, long enough axes."""
    thin = min(axis.extent for axis in crossing(p)[-2:]) < _SMALLEST
    return swaps_words(p) or (f"a side is shorter than {_SMALLEST}" if thin else None)


def rows_are_long(p: Copy) -> str | None:
    """`streamed` is legal where `tiled` is, if the result's rows are long."""
    short = p.axes[-1].extent * p.size < _SHORTEST
    return holds_a_square(p) or (
        f"the result's rows are under {_SHORTEST} bytes" if short else None
    )


def tiled(p: Copy, _: Settings) -> Schedule:
    """Plan `tiled`. A row of squares touches a line for each column, and these stay in L1."""
    square, most = _square(p), (_BLOCK_ROWS, _COLUMNS_PER_BYTE * min(p.size, 4))
    cycles, least = 2 * CYCLES_PER_BYTE * p.size + 2 / square.side, (square.side, square.side)
    plan = schedule(transpose_block.of(square), crossing(p), most, cycles, least=least)
    return replace(plan, layout={"square": square.side, **plan.layout})


def streamed(p: Copy, _: Settings) -> Schedule:
    """Plan `streamed`. It leaves the result in memory: a loss, if the caches could hold it."""
    axes, square = crossing(p), _square(p)
    # A transpose's short pieces of many rows make use of about a quarter of a cache.
    pays = outgrows_caches(4 * p.bytes) and min(x.extent for x in axes[-2:]) * p.size >= _WORTHWHILE
    cycles = (1.5 if pays else 4) * CYCLES_PER_BYTE * p.size + 2 / square.side
    least = square.side, _SHORTEST // p.size
    plan = schedule(stream_block.of(square), axes, (_ROWS, _COLUMNS), cycles, 0, least, CACHE_LINE)
    return replace(plan, layout={"square": square.side, **plan.layout})
