"""`naive` and `blocked`: one run at a time, for any strides and any size."""

from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.move.copy import CYCLES_PER_BYTE, Copy, crossing, innermost
from cpukernels.ops.move.walk import Axis, Side, move_block, side, walk
from cpukernels.simd import Span, load, store

_SQUARE = 32  # runs on a side: the lines that a block touches in both arrays stay in L1
_STRIP = 4096  # runs in a block that has no such square
_WIDEST = 16  # bytes in one move


class Moves(NamedTuple):
    """How a run is copied, fixed at compile time."""

    width: int  # bytes in a move
    several: bool  # or else one move is the whole run


@move_block.routine()
def move_runs(
    moves: Moves, rows: int, columns: int, source: Matrix, target: Matrix, size: int, _: Span
) -> None:
    """A run's last move overlaps the one before, if the run is no multiple of their width."""
    last = size - moves.width if moves.several else 0
    for i in range(rows):
        for j in range(columns):
            run, copy = at(source, i, j), at(target, i, j)
            for k in range(0, last, moves.width):
                store(copy, k, load(run, k, lanes=moves.width))
            store(copy, last, load(run, last, lanes=moves.width))


def _schedule(p: Copy, outer: list[Axis], rows: Side, columns: Side, cycles: float) -> Schedule:
    width = min(1 << (p.size.bit_length() - 1), _WIDEST)
    moves, cycles = Moves(width, width < p.size), cycles + 2 * CYCLES_PER_BYTE * p.size
    return walk(move_runs, moves, p.size, outer, rows, columns, cycles)


def naive(p: Copy, _: Settings) -> Schedule:
    """In the target's order, so a transpose reads a new cache line for every item."""
    outer, rows, columns = innermost(p.axes)
    return _schedule(p, outer, side(rows, 1), side(columns, _STRIP), 6)


def blocked(p: Copy, _: Settings) -> Schedule:
    """Squares where the arrays run across each other, with the longer side as the inner loop."""
    outer, rows, columns = crossing(p)
    if columns.extent < min(rows.extent, 8):
        rows, columns = columns, rows
    crossed = abs(rows.source) < abs(columns.source) or abs(rows.target) < abs(columns.target)
    most = _SQUARE * max(_SQUARE // max(rows.extent, 1), 1) if crossed else _STRIP
    return _schedule(p, outer, side(rows, _SQUARE), side(columns, most), 2)
