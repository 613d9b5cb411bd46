"""`naive` and `blocked`: ordinary loops left to the compiler, to show what the rest buys."""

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
from cpukernels.ops.matmul.plan import Priced, Strategy, Variant, fitted
from cpukernels.ops.matmul.prefetch import Prefetcher
from cpukernels.ops.matmul.product import Product
from cpukernels.simd import cast, minimum, native_lanes, splat, stack

_FLAGS = ("contract", "reassoc")  # all of fastmath that keeps NaN and infinity
_NC = 256


def weight_is_not_packed(p: Product) -> str | None:
    """`naive` and `blocked` are legal for any plain arrays."""
    return "the weight is packed" if p.panel else None


@MicroKernel.routine(fastmath=_FLAGS)
def multiply_naive(tile: Tile, m: int, n: int, k: int, block: Operands, _: Prefetcher) -> None:
    """The textbook's three tile. The innermost walks down a column of B."""
    for i in range(m):
        for j in range(n):
            a, b, c, epilogue = operands_at(block, i, j)
            total = cast(0, tile.element)
            for p in range(k):
                y = cast(at(b, p, 0, tile.b_element)[0], tile.element)
                total = cast(total + at(a, 0, p, tile.element)[0] * y, tile.element)
            apply_epilogue(tile, ((splat(total, tile.element, 1),),), 1, 1, c, epilogue)


@MicroKernel.routine(fastmath=_FLAGS)
def multiply_blocked(tile: Tile, m: int, n: int, k: int, block: Operands, _: Prefetcher) -> None:
    """B's block stays in cache, and the innermost loop walks along its rows, so it vectorises."""
    sums = stack(tile.element, _NC)
    for i in range(m):
        for j in range(n):
            sums[j] = 0
        for p in range(k):
            x, row = at(block.a, i, p, tile.element)[0], at(block.b, p, 0, tile.b_element)
            for j in range(n):
                sums[j] += x * cast(row[j], tile.element)
        for j in range(0, n, tile.lanes):
            part, columns = operands_at(block, i, j), minimum(n - j, tile.lanes)
            line = load_row(tile.n_edge, sums + j, columns)
            apply_epilogue(tile.n_edge, (line,), 1, columns, part.c, part.epilogue)


_NAIVE = Variant("naive", multiply_naive, all_rows=True, all_columns=True)
_BLOCKED = Variant("blocked", multiply_blocked, all_rows=True, all_columns=True)


def naive_strategy(p: Product) -> Strategy:
    """The strategy of `naive`, whose huge blocks only bound the workspace and a sum's length."""
    return Strategy(p, _NAIVE, Tile(p.element, p.b.element, 1, 1, width=1), 64, 4096, 1 << 20)


def naive_cycles(s: Strategy) -> float:
    """Price `naive`, which waits for each FMA before the next."""
    return 2 * s.product.flops + s.product.bytes


def naive(p: Product, settings: Settings) -> Priced:
    """Plan `naive`."""
    s = fitted(naive_strategy(p), settings)
    return s, naive_cycles(s)


def blocked(p: Product, settings: Settings) -> Priced:
    """Plan `blocked`. A 128 by 256 block of B fits any L2, and is copied if it is strided."""
    copy = not p.b.has_contiguous_rows
    tile = Tile(p.element, p.element if copy else p.b.element, 1, _NC // native_lanes(p.element))
    strategy = Strategy(p, _BLOCKED, tile, 256, 128, tile.nr, pack_b=copy)
    cost = p.flops / 4 + p.items * 20 * p.m * p.k + 2 * p.bytes
    return fitted(strategy, settings), cost
