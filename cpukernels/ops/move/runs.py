"""`runs`: the last axis stays last, so long runs of bytes are copied whole."""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.move.copy import CYCLES_PER_BYTE, Copy, innermost
from cpukernels.ops.move.walk import Axis, move_block, side, walk
from cpukernels.simd import TARGET, Span, address_of, inline, load, store, traced, when

_WIDTH = TARGET.vector_bytes
_SHORTEST = 64  # bytes in a run
_BLOCK = 1 << 16  # bytes


@traced
def _copy_short(source: Span, target: Span, size: int) -> None:
    """Under two vectors' worth: two moves of the widest power of two that fits, which overlap."""
    for width in (1 << bit for bit in range(_WIDTH.bit_length())):
        with when((size & -width) == width):
            store(target, 0, load(source, 0, lanes=width))
            store(target, size - width, load(source, size - width, lanes=width))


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


@move_block.routine()
def copy_runs(
    _: None, rows: int, columns: int, source: Matrix, target: Matrix, _size: int, _spare: Span
) -> None:
    """A row is a run, and a column is a byte."""
    for i in range(rows):
        copy_bytes(at(source, i, 0), at(target, i, 0), columns)


def runs_are_long(p: Copy) -> str | None:
    """The legality of `runs`."""
    return None if p.size >= _SHORTEST else f"no {_SHORTEST} bytes are contiguous in both arrays"


def runs(p: Copy, _: Settings) -> Schedule:
    """The target is written from its start to its end."""
    outer, rows, columns = innermost((*p.axes, Axis(p.size, 1, 1)))
    down, across = side(rows, max(_BLOCK // p.size, 1)), side(columns, _BLOCK)
    return walk(copy_runs, None, 1, outer, down, across, CYCLES_PER_BYTE)
