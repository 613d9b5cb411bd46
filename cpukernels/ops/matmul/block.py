"""The operands of one block of a product, and the routine that multiplies them."""

from typing import NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.loops.matrix import Matrix, corner
from cpukernels.simd import Span, cast, traced, view


class Finish(NamedTuple):
    """What happens to a sum on its way out: `activation(sum + bias + addend)`."""

    bias: Matrix  # constant along one axis, contiguous along the other; may be absent
    addend: Matrix  # a residual, or the sum over earlier blocks of k; may be absent
    relu: int
    activation: int  # the address of an `activate` routine, or 0


class Block(NamedTuple):
    """The operands of `c = finish(a @ b)`."""

    a: Matrix
    b: Matrix
    c: Matrix
    finish: Finish


@traced
def block_at(block: Block, i: int, j: int) -> Block:
    """The part of a product that starts at element (i, j) of `c`."""
    a, b, c, finish = block
    finish = finish._replace(bias=corner(finish.bias, i, j), addend=corner(finish.addend, i, j))
    return Block(corner(a, i, 0), corner(b, 0, j), corner(c, i, j), finish)


class Lookahead(NamedTuple):
    """The block to bring into L2 while another is multiplied. It never changes a result."""

    row: Span
    done: int  # bytes of this row
    width: int  # bytes in a row
    row_stride: int
    step: int  # bytes for each step of k


@traced
def read_ahead(start: Span, step: int) -> Lookahead:
    """A `Lookahead` along contiguous bytes."""
    done, endless, step = (cast(each, "int64") for each in (0, 1 << 62, step))
    return Lookahead(view(start, "uint8"), done, endless, done, step)


@interface
def multiply_block(routine: int, m: int, n: int, k: int, block: Block, ahead: Lookahead) -> None:
    """Multiply an m by k and a k by n block. The rows of `c` are contiguous."""


@interface
def activate(routine: int, rows: int, columns: int, c: Matrix) -> None:
    """Apply a function in place to a block with contiguous rows, while it is still in L1."""
