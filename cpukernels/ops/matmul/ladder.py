"""`naive` and `blocked`: ordinary loops left to the compiler, to show what the rest buys."""

from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import at
from cpukernels.ops.matmul.microkernel import (
    MicroKernel,
    Operands,
    Tile,
    apply_epilogue,
    load_row,
    operands_at,
)
from cpukernels.ops.matmul.plan import Strategy, Variant, fitted, schedule
from cpukernels.ops.matmul.prefetch import Prefetcher
from cpukernels.ops.matmul.product import Product
from cpukernels.simd import cast, minimum, splat, stack

_FLAGS = ("contract", "reassoc")  # all of fastmath that keeps NaN and infinity
_NC = 256


class Loops(NamedTuple):
    """The element types."""

    element: str
    b_element: str
    mr: int = 1
    nr: int = 1

    @property
    def cell(self) -> Tile:
        return Tile(self.element, self.element, 1, 1, width=1)

    @property
    def n_edge(self) -> Tile:
        return Tile(self.element, self.element, 1, 1, masked=True)


def weight_is_not_packed(p: Product) -> str | None:
    """`naive` and `blocked` are legal for any plain arrays."""
    return "the weight is packed" if p.panel else None


@MicroKernel.routine(fastmath=_FLAGS)
def multiply_naive(loops: Loops, m: int, n: int, k: int, block: Operands, _: Prefetcher) -> None:
    """The textbook's three loops. The innermost walks down a column of B."""
    for i in range(m):
        for j in range(n):
            a, b, c, epilogue = operands_at(block, i, j)
            total = cast(0, loops.element)
            for p in range(k):
                y = cast(at(b, p, 0, loops.b_element)[0], loops.element)
                total = cast(total + at(a, 0, p, loops.element)[0] * y, loops.element)
            apply_epilogue(loops.cell, ((splat(total, loops.element, 1),),), 1, 1, c, epilogue)


@MicroKernel.routine(fastmath=_FLAGS)
def multiply_blocked(loops: Loops, m: int, n: int, k: int, block: Operands, _: Prefetcher) -> None:
    """B's block stays in cache, and the innermost loop walks along its rows, so it vectorises."""
    sums = stack(loops.element, _NC)
    for i in range(m):
        for j in range(n):
            sums[j] = 0
        for p in range(k):
            x, row = at(block.a, i, p, loops.element)[0], at(block.b, p, 0, loops.b_element)
            for j in range(n):
                sums[j] += x * cast(row[j], loops.element)
        for j in range(0, n, loops.n_edge.nr):
            part, columns = operands_at(block, i, j), minimum(n - j, loops.n_edge.nr)
            line = load_row(loops.n_edge, sums + j, columns)
            apply_epilogue(loops.n_edge, (line,), 1, columns, part.c, part.epilogue)


NAIVE = Variant("naive", multiply_naive, all_rows=True, all_columns=True)
_BLOCKED = Variant("blocked", multiply_blocked, all_rows=True, all_columns=True)


def naive(p: Product, settings: Settings) -> Schedule:
    """Plan `naive`, whose huge blocks only bound the workspace and the length of a sum."""
    strategy = Strategy(p, NAIVE, Loops(p.element, p.b.element), 64, 4096, 1 << 20)
    return schedule(fitted(strategy, settings), 2 * p.flops + p.bytes, settings)


def blocked(p: Product, settings: Settings) -> Schedule:
    """Plan `blocked`. A 128 by 256 block of B fits any L2, and is copied if it is strided."""
    copy = not p.b.has_contiguous_rows
    loops = Loops(p.element, p.element if copy else p.b.element, nr=_NC)
    strategy = Strategy(p, _BLOCKED, loops, 256, 128, _NC, pack_b=copy)
    cost = p.flops / 4 + p.items * 20 * p.m * p.k + 2 * p.bytes
    return schedule(fitted(strategy, settings), cost, settings)
