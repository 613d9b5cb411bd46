"""`naive` and `blocked`: ordinary loops left to the compiler, to show what the rest buys."""

from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import at
from cpukernels.ops.matmul.block import Block, Lookahead, block_at, multiply_block
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.strategy import Strategy, fitted, schedule
from cpukernels.ops.matmul.tile import Tile, finish_tile, load_row
from cpukernels.simd import cast, minimum, splat, stack

_FLAGS = ("contract", "reassoc")  # all of fastmath that keeps NaN and infinity
_NC = 256
_CALL = 1000  # so that a tie never goes to these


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
    def strip(self) -> Tile:
        return Tile(self.element, self.element, 1, 1, masked=True)


def weight_is_not_packed(p: Product) -> str | None:
    """The legality of both."""
    return "the weight is packed" if p.panel else None


@multiply_block.routine(fastmath=_FLAGS)
def multiply_naive(loops: Loops, m: int, n: int, k: int, block: Block, _: Lookahead) -> None:
    """The textbook's three loops. The innermost walks down a column of B."""
    for i in range(m):
        for j in range(n):
            a, b, c, finish = block_at(block, i, j)
            total = cast(0, loops.element)
            for p in range(k):
                y = cast(at(b, p, 0, loops.b_element)[0], loops.element)
                total = cast(total + at(a, 0, p, loops.element)[0] * y, loops.element)
            finish_tile(loops.cell, ((splat(total, loops.element, 1),),), 1, 1, c, finish)


@multiply_block.routine(fastmath=_FLAGS)
def multiply_blocked(loops: Loops, m: int, n: int, k: int, block: Block, _: Lookahead) -> None:
    """B's block stays in cache, and the innermost loop walks along its rows, so it vectorises."""
    sums = stack(loops.element, _NC)
    for i in range(m):
        for j in range(n):
            sums[j] = 0
        for p in range(k):
            x, row = at(block.a, i, p, loops.element)[0], at(block.b, p, 0, loops.b_element)
            for j in range(n):
                sums[j] += x * cast(row[j], loops.element)
        for j in range(0, n, loops.strip.nr):
            part, columns = block_at(block, i, j), minimum(n - j, loops.strip.nr)
            line = load_row(loops.strip, sums + j, columns)
            finish_tile(loops.strip, (line,), 1, columns, part.c, part.finish)


def naive(p: Product, settings: Settings) -> Schedule:
    """Blocks so large that they only bound the workspace and the length of a running sum."""
    strategy = Strategy(p, multiply_naive, Loops(p.element, p.b.element), 64, 4096, 1 << 20)
    return schedule(fitted(strategy, settings), 2 * p.flops + p.bytes + _CALL * p.items, settings)


def blocked(p: Product, settings: Settings) -> Schedule:
    """A 128 by 256 block of B fits any L2. If its rows are not contiguous, it is copied."""
    copy = not p.b.has_contiguous_rows
    loops = Loops(p.element, p.element if copy else p.b.element, nr=_NC)
    strategy = Strategy(p, multiply_blocked, loops, 256, 128, _NC, pack_b=copy)
    cost = p.flops / 4 + p.items * (20 * p.m * p.k + _CALL) + 2 * p.bytes
    return schedule(fitted(strategy, settings), cost, settings)
