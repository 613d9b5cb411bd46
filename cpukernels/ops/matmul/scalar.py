"""`scalar`: one sum at a time, on any strides. It is the last resort under a `workspace_limit`."""

from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import at
from cpukernels.ops.matmul.microkernel import (
    MicroKernel,
    Operands,
    Tile,
    apply_epilogue,
    operands_at,
)
from cpukernels.ops.matmul.plan import Priced, Strategy, Variant, fitted
from cpukernels.ops.matmul.prefetch import Prefetcher
from cpukernels.ops.matmul.product import Product
from cpukernels.simd import cast, splat

_FLAGS = ("contract", "reassoc")  # all of fastmath that keeps NaN and infinity


def weight_is_not_packed(p: Product) -> str | None:
    """`scalar` and the rungs are legal for any plain arrays."""
    return "the weight is packed" if p.panel else None


@MicroKernel.routine(fastmath=_FLAGS)
def multiply_scalar(tile: Tile, m: int, n: int, k: int, block: Operands, _: Prefetcher) -> None:
    """The textbook's three loops. The innermost walks down a column of B."""
    for i in range(m):
        for j in range(n):
            a, b, c, epilogue = operands_at(block, i, j)
            total = cast(0, tile.element)
            for p in range(k):
                y = cast(at(b, p, 0, tile.b_element)[0], tile.element)
                total = cast(total + at(a, 0, p, tile.element)[0] * y, tile.element)
            apply_epilogue(tile, ((splat(total, tile.element, 1),),), 1, 1, c, epilogue)


_SCALAR = Variant("scalar", multiply_scalar, all_rows=True, all_columns=True)


def scalar_strategy(p: Product) -> Strategy:
    """The strategy of `scalar`, whose huge blocks only bound the workspace and a sum's length."""
    return Strategy(p, _SCALAR, Tile(p.element, p.b.element, 1, 1, width=1), 64, 4096, 1 << 20)


def scalar_cycles(s: Strategy) -> float:
    """Price `scalar`, which waits for each FMA before the next."""
    return 2 * s.product.flops + s.product.bytes


def scalar(p: Product, settings: Settings) -> Priced:
    """Plan `scalar`."""
    s = fitted(scalar_strategy(p), settings)
    return s, scalar_cycles(s)
