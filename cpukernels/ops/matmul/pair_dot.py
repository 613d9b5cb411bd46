"""`pair_dot`: bfloat16 products by AVX-512's instruction that takes two steps of k at once.

It is `byte_dot` with two bfloat16 in each word, and float32 sums. The instruction treats subnormal
numbers as 0, which we must not. None arises while each factor is 0 or at least 2**-56, since all
sums are then multiples of 2**-126. So packing marks the rows and columns that hold a smaller one,
and their tiles take ordinary FMAs in the same order.
"""

from typing import Any

from cpukernels.dispatch.settings import Settings
from cpukernels.jit.core import CORE
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import prefetch_range
from cpukernels.ops.matmul.byte_dot import (
    TILE,
    Words,
    finish_tile,
    in_words,
    pack_panels,
    pack_rows,
)
from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    MicroKernel,
    Operands,
    Tile,
    load_row,
    row_starts,
    zeros,
)
from cpukernels.ops.matmul.plan import Priced, Variant
from cpukernels.ops.matmul.prefetch import Prefetcher
from cpukernels.ops.matmul.product import Product
from cpukernels.simd import Span, Vector, bitcast, cdiv, fma, round_up, splat, traced, view
from cpukernels.simd.bytes import HAS_BFLOAT16_DOT, dot_bfloat16
from cpukernels.simd.compress import any_true

_RUN, _NR = Words("bfloat16").run, TILE.nr
_ROW_BYTES, _UNROLL = 4 * _NR, 2


@MicroKernel.routine()
def multiply_pairs(
    tile: Tile, rows: int, columns: int, k: int, operands: Operands, _: Prefetcher
) -> None:
    """Compute one tile from packed rows and a packed panel, which both end with their marks."""
    a_rows, panel = _row_starts(operands.a, rows), view(operands.b.data, "int32")
    for i in range(rows):
        prefetch_range(at(operands.c, i, 0), _ROW_BYTES, 0, 2)
    sums = zeros(tile)
    if _is_marked(a_rows, panel, round_up(k, _RUN) // 2):
        for step in range(cdiv(k, 2)):
            sums = _steps(_two_fmas, sums, a_rows, panel, step, 1)
    else:
        for step in range(0, cdiv(k, 2), _UNROLL):
            sums = _steps(_one_dot, sums, a_rows, panel, step, _UNROLL)
    finish_tile(tile, sums, rows, columns, operands)


@traced
def _steps(dot: Any, sums: Accumulators, a_rows: Any, panel: Span, first: int, count: int) -> Any:
    for step in (first + i for i in range(count)):
        words = load_row(TILE, panel + step * _NR, _NR)
        sums = tuple(
            tuple(dot(x, splat(row[step], "int32"), b) for x, b in zip(line, words, strict=True))
            for row, line in zip(a_rows, sums, strict=True)
        )
    return sums


@traced
def _row_starts(a: Matrix, rows: int) -> Any:
    return row_starts(TILE, a, rows)


_one_dot = traced(dot_bfloat16)


@traced
def _two_fmas(total: Vector, a: Vector, b: Vector) -> Any:
    for x, y in (a & -65536, b & -65536), (a << 16, b << 16):
        total = fma(bitcast(x, "float32"), bitcast(y, "float32"), total)
    return total


@traced
def _is_marked(a_rows: Any, panel: Span, end: int) -> Any:
    marks: Any = sum(load_row(TILE, panel + end * _NR, _NR)) + sum(row[end] for row in a_rows)
    return any_true(marks != 0)


_VARIANT = Variant("pairs", multiply_pairs, pack_a=pack_rows, pack_b=pack_panels)


def bfloat16_operands(p: Product) -> str | None:
    """`pair_dot` is legal for bfloat16 operands, where the CPU has the instruction."""
    if not HAS_BFLOAT16_DOT:
        return "the CPU lacks AVX-512 BF16"
    if p.panel or (p.a.element, p.b.element, p.element) != ("bfloat16", "bfloat16", "float32"):
        return "it needs two bfloat16 operands that are not packed"
    return None


def pair_dot(p: Product, settings: Settings) -> Priced:
    """Plan `pair_dot`."""
    strategy, cost = in_words(p, settings, _VARIANT, TILE._replace(element="float32"))
    return strategy, cost * CORE.pair_dot_slowdown
