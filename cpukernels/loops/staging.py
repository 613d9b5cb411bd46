"""Operands that pass through the workspace, because a kernel cannot use them where they lie.

A plan carves its workspace with an `Arena`, and describes each operand by a `Staged`. A kernel then
calls `stage_in` and `stage_out` on each block. They do nothing for an operand that stays in place.
"""

from typing import NamedTuple

from cpukernels.loops.copy import Conversion, CopyBlock, convert_block
from cpukernels.loops.matrix import Matrix, Operand
from cpukernels.runtime.workspace import ALIGNMENT
from cpukernels.simd import CACHE_LINE, Span, cdiv, round_up, select, size_of, traced, when


class Buffer(NamedTuple):
    """A matrix in the workspace, in bytes."""

    offset: int = 0
    row_stride: int = 0
    column_stride: int = 0


class Staged(NamedTuple):
    """An operand's own strides and, unless it is used in place, its copy and its buffer."""

    row_stride: int = 0
    column_stride: int = 0
    copy: CopyBlock = CopyBlock()
    buffer: Buffer = Buffer()


def odd_lines(nbytes: int) -> int:
    """Round up to an odd number of cache lines. Rows so far apart use different cache sets."""
    return (cdiv(nbytes, CACHE_LINE) | 1) * CACHE_LINE


class Arena:
    """Hands out the parts of a workspace, and counts its bytes. It compiles nothing."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, nbytes: int) -> int:
        """Reserve aligned bytes, and give their offset."""
        offset, self.nbytes = self.nbytes, self.nbytes + round_up(nbytes, ALIGNMENT)
        return offset

    def buffer(self, rows: int, columns: int, size: int, *, dense: bool = False) -> Buffer:
        """Reserve a matrix with contiguous rows, which lie `odd_lines` apart unless it is dense."""
        row_stride = columns * size if dense else odd_lines(columns * size)
        return Buffer(self.take(rows * row_stride), row_stride, size)

    def input(
        self, x: Operand, element: str, rows: int, columns: int, *, dense: bool = False
    ) -> Staged:
        """Stage blocks of this shape from `x`, converted to `element`."""
        buffer = self.buffer(rows, columns, size_of(element), dense=dense)
        return Staged(*x[1:], convert_block.of(Conversion(x.element, element)), buffer)

    def output(
        self, x: Operand, element: str, rows: int, columns: int, *, dense: bool = False
    ) -> Staged:
        """Stage blocks of this shape on their way to `x`, converted from `element`."""
        buffer = self.buffer(rows, columns, size_of(element), dense=dense)
        return Staged(*x[1:], convert_block.of(Conversion(element, x.element)), buffer)


def unstaged(x: Operand | None) -> Staged:
    """Describe an operand that is used in place, or absent."""
    return Staged(*x[1:]) if x else Staged()


@traced
def in_place(staged: Staged, data: Span) -> Matrix:
    """The operand where it lies."""
    return Matrix(data, staged.row_stride, staged.column_stride)


@traced
def in_buffer(buffer: Buffer, workspace: Span) -> Matrix:
    """The matrix in a buffer."""
    return Matrix(workspace + buffer.offset, buffer.row_stride, buffer.column_stride)


@traced
def stage(staged: Staged, block: Matrix, workspace: Span) -> Matrix:
    """Where the kernel finds a block: in the buffer if there is one, and else in place."""
    pairs = zip(in_buffer(staged.buffer, workspace), block, strict=True)
    return Matrix(*(select(staged.copy.present, *pair) for pair in pairs))


@traced
def stage_in(staged: Staged, rows: int, columns: int, block: Matrix, workspace: Span) -> Matrix:
    """Copy a block of an input to its buffer, if it has one. Return its `stage`."""
    with when(staged.copy.present):
        staged.copy(rows, columns, block, in_buffer(staged.buffer, workspace))
    return stage(staged, block, workspace)


@traced
def stage_out(staged: Staged, rows: int, columns: int, block: Matrix, workspace: Span) -> None:
    """Copy a block of a result from its buffer, if it has one."""
    with when(staged.copy.present):
        staged.copy(rows, columns, in_buffer(staged.buffer, workspace), block)
