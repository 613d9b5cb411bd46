"""`streamed`: the transpose of an array that is too large for the caches.

Out of cache, a block reads and writes short pieces of many rows, and waits for each. Here a band
of the source's contiguous lines is read from end to end, which the hardware prefetches. The band
gives two cache lines of each row of the target, which streaming stores write without reading them.

Those stores must fill aligned lines, and each row has its own alignment. So a row passes through
a stage, behind the last line of the band before, and is read from there at the right offset:

    stage    | carried  | this band           |
    target         | line     | line     |
"""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.ops.move.copy import CYCLES_PER_BYTE, Copy, crossing
from cpukernels.ops.move.tiled import Square, holds_a_square, square_for, transpose_square
from cpukernels.ops.move.walk import move_block, side, walk
from cpukernels.runtime.machine import machine
from cpukernels.simd import (
    CACHE_LINE,
    CORE,
    Span,
    Vector,
    address_of,
    inline,
    load,
    minimum,
    prefetch,
    stack,
    store,
    traced,
)
from cpukernels.simd.stream import finish_streams, stream

_BAND = 2 * CACHE_LINE  # bytes; memory takes lines in pairs faster than one by one
_STAGE = CACHE_LINE + _BAND
_STAGE_BYTES = 16 * _STAGE  # for the rows of the largest square
_SHORTEST = 4 * _BAND  # bytes in a row of the target; its two ends are stored as usual
_WORTHWHILE = 16 * _BAND  # bytes in the lines of both arrays; shorter ones start too often
_ROWS, _COLUMNS = 4096, 8192  # the carried lines stay in L2


@traced
def _line(span: Span, offset: int = 0) -> Vector:
    return load(span, offset, lanes=CACHE_LINE)


@traced
def _stream_row(stage: Span, target: Span) -> None:
    back = address_of(target) & (CACHE_LINE - 1)
    for offset in range(0, _BAND, CACHE_LINE):
        stream(target - back, offset, _line(stage - back, CACHE_LINE + offset))


@traced
def _prefetch_band(square: Square, source: Matrix) -> None:
    """A band is more lines than Zen follows. Those of small items would evict one another."""
    if not CORE.follows_many_rows and square.size >= 4:
        for j in range(_BAND // square.size):
            prefetch(at(source, 0, j) + 3 * CACHE_LINE, 2)


@inline
def _transpose(square: Square, rows: int, columns: int, source: Matrix, to: Matrix) -> None:
    """Cover a small block."""
    for column in range(0, columns, square.side):
        for row in range(0, rows, square.side):
            i, j = minimum(row, rows - square.side), minimum(column, columns - square.side)
            transpose_square(square, corner(source, i, j), corner(to, i, j))


@move_block.routine()
def stream_block(
    square: Square, rows: int, columns: int, source: Matrix, target: Matrix, _: int, carried: Span
) -> None:
    """`carried` has a line for each row."""
    line, band = CACHE_LINE // square.size, _BAND // square.size
    height = square.band if rows >= square.band else square.side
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
            _prefetch_band(square, corner(source, i, j))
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


def rows_are_long(p: Copy) -> str | None:
    """The legality of `streamed`."""
    short = crossing(p)[2].extent * p.size < _SHORTEST
    return holds_a_square(p) or (
        f"the result's rows are under {_SHORTEST} bytes" if short else None
    )


def streamed(p: Copy, _: Settings) -> Schedule:
    """It leaves the result in memory, which is a loss if the caches could have held it."""
    (outer, rows, columns), square = crossing(p), square_for(p)
    down, across = side(rows, _ROWS, square.side), side(columns, _COLUMNS, _SHORTEST // p.size)
    large = p.bytes > max(machine().l3 // 4, 4 * machine().l2)
    pays = large and min(rows.extent, columns.extent) * p.size >= _WORTHWHILE
    cycles = (1.5 if pays else 4) * CYCLES_PER_BYTE * p.size + 2 / square.side
    carried = (down.step + square.band) * CACHE_LINE
    schedule = walk(stream_block, square, p.size, outer, down, across, cycles, carried)
    schedule.layout = {"square": square.side, **schedule.layout}
    return schedule
