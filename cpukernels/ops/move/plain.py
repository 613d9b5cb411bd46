"""`runs`, `spaced`, `blocked` and `scalar`: the copies that transpose nothing in registers."""

from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import Axes, Axis
from cpukernels.loops.copy import bits, convert_block, copy_bytes
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.move.driver import MoveBlock, schedule
from cpukernels.ops.move.plan import CYCLES_PER_BYTE, Copy, crossing
from cpukernels.simd import Span, load, store

_SQUARE = 32  # runs on a side: the lines that a block touches in both arrays stay in L1
_STRIP = 4096  # runs in a block that has no such square
_WIDEST = 16  # bytes in one move
_LONG_RUN = 64  # bytes
_BLOCK_BYTES = 1 << 16


@MoveBlock.routine()
def copy_runs(
    _: None, rows: int, columns: int, source: Matrix, target: Matrix, _size: int, _spare: Span
) -> None:
    """Copy long runs: a row is a run, and a column is a byte."""
    for i in range(rows):
        copy_bytes(at(source, i, 0), at(target, i, 0), columns)


class Moves(NamedTuple):
    """How a run is copied, fixed at compile time."""

    width: int  # bytes in a move
    several: bool  # or else one move is the whole run


@MoveBlock.routine()
def move_runs(
    moves: Moves, rows: int, columns: int, source: Matrix, target: Matrix, size: int, _: Span
) -> None:
    """Copy short runs of `size` bytes. A run's last move may overlap the one before."""
    last = size - moves.width if moves.several else 0
    for i in range(rows):
        for j in range(columns):
            run, copy = at(source, i, j), at(target, i, j)
            for k in range(0, last, moves.width):
                store(copy, k, load(run, k, lanes=moves.width))
            store(copy, last, load(run, last, lanes=moves.width))


def runs_are_long(p: Copy) -> str | None:
    """`runs` is legal if the last axis stays last, and is long."""
    return None if p.size >= _LONG_RUN else f"no {_LONG_RUN} bytes are contiguous in both arrays"


def runs(p: Copy, _: Settings) -> Schedule:
    """Plan `runs`, which writes the target from its start to its end."""
    most = max(_BLOCK_BYTES // p.size, 1), _BLOCK_BYTES
    return schedule(copy_runs.of(), (*p.axes, Axis(p.size, (1, 1))), most, CYCLES_PER_BYTE)


def items_are_spaced(p: Copy) -> str | None:
    """`spaced` is legal for long rows that are reversed, repeat one item, or take every other."""
    extent, (step, target_step) = p.axes[-1]
    if p.size in (1, 2, 4, 8) and target_step == p.size and extent >= bits(p.size).lanes:
        return None if step in (-p.size, 0, 2 * p.size) else "a row has another stride"
    return "the result has no long rows of numbers"


def spaced(p: Copy, _: Settings) -> Schedule:
    """Plan `spaced`, which shuffles vectors."""
    most = max(_STRIP // p.axes[-1].extent, 1), _STRIP
    return schedule(convert_block.of(bits(p.size)), p.axes, most, 2 * CYCLES_PER_BYTE * p.size)


def _short_runs(p: Copy, axes: Axes, most: tuple[int, int], cycles: float) -> Schedule:
    width = 1 << min(p.size, _WIDEST).bit_length() - 1
    routine = move_runs.of(Moves(width, width < p.size))
    return schedule(routine, axes, most, cycles + 2 * CYCLES_PER_BYTE * p.size, p.size)


def scalar(p: Copy, _: Settings) -> Schedule:
    """Plan `scalar`: in the target's order, so a transpose reads a cache line for each item."""
    return _short_runs(p, p.axes, (1, _STRIP), 6)


def blocked(p: Copy, _: Settings) -> Schedule:
    """Plan `blocked`: squares where the arrays cross, with the longer side as the inner loop."""
    *outer, rows, columns = crossing(p)
    if columns.extent < min(rows.extent, 8):
        rows, columns = columns, rows
    crossed = any(abs(x) < abs(y) for x, y in zip(rows.strides, columns.strides, strict=True))
    most = _SQUARE * max(_SQUARE // max(rows.extent, 1), 1) if crossed else _STRIP
    return _short_runs(p, (*outer, rows, columns), (_SQUARE, most), 2)
