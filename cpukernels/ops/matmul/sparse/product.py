"""A sparse product as the algorithms see it, and the routine that multiplies some of its rows.

CSR is BSR with blocks of 1 by 1. Block row i holds the entries `indptr[i]` to `indptr[i + 1]`, and
entry e is the block `data[e]` at block column `indices[e]`. Entries may come in any order and may
repeat: nothing here relies on either.
"""

import math
from typing import NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.loops.matrix import Matrix, Operand
from cpukernels.runtime.arrays import Result
from cpukernels.simd import Span, size_of


class SparseProduct(NamedTuple):
    """`c = a @ b` with `a` m by k and `b` k by n, for each matrix of a batch of `b`."""

    results: tuple[Result, ...]
    m: int
    n: int
    k: int
    block: tuple[int, int]
    entries: int
    element: str  # of the arithmetic
    a_element: str
    index_element: str
    b: Operand
    batch: tuple[int, ...]
    exotic: bool

    @property
    def stored(self) -> int:
        return self.entries * math.prod(self.block)

    @property
    def items(self) -> int:
        return math.prod(self.batch)

    @property
    def flops(self) -> int:
        return 2 * self.items * self.stored * self.n

    @property
    def bytes(self) -> int:
        indices = (self.entries + self.m // self.block[0]) * size_of(self.index_element)
        dense = self.k * self.b.size + self.m * self.results[0].dtype.itemsize
        return self.stored * size_of(self.a_element) + indices + self.items * self.n * dense


class Compressed(NamedTuple):
    """The sparse operand. `indptr` has been checked; `indices` is checked as it is read."""

    data: Span
    indices: Span
    indptr: Span
    block_columns: int
    failed: Span  # a routine that meets an index out of range sets this byte, and stops


@interface
def multiply_rows(
    routine: int, first: int, end: int, columns: int, a: Compressed, b: Matrix, c: Matrix
) -> None:
    """Write some block rows of one panel of `c`, whose rows are contiguous."""
