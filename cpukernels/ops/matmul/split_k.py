"""`split_k`: a small result with a long inner dimension, which only k can share among threads.

Both phases are batched products. The first multiplies slices of k; the second adds the slices'
results in order, as a row of ones times them, and applies the bias, residual and activation.
"""

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.axes import Axis
from cpukernels.loops.matrix import Operand, operand
from cpukernels.ops.matmul.packed import pack_blocks, unpacked
from cpukernels.ops.matmul.plan import (
    Strategy,
    best,
    bind,
    gemm_parameters,
    layout_for,
    orientations,
    remembered,
)
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.skinny import THIN, thin_strategies
from cpukernels.runtime.launch import Launch, arguments, sequence, temporary
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import cdiv, round_up, size_of

_LARGEST_RESULT = 256 * 256
_PARTIAL_BYTES = 2 << 20
_MOST_SLICES = 32
_SLICE_WORK = 1 << 17  # multiplications that make a slice worth its second phase


def small_result(p: Product) -> str | None:
    """`split_k` is legal for a single product with a small result."""
    if p.panel:
        return "the weight is packed"
    if p.batch:
        return "it is for a single product, not a batch"
    if not 0 < p.m * p.n <= _LARGEST_RESULT:
        return f"the result does not have 1 to {_LARGEST_RESULT:,} elements"
    return None if p.k > 1 else "there is no inner dimension to split"


def _phases(p: Product, most_slices: int) -> tuple[Product, Product]:
    """The product of the slices, and their sum."""
    m, n, size = p.m, p.n, size_of(p.element)
    length = cdiv(p.k, most_slices)
    length = round_up(length, 64) if length > 64 else length  # keep the slices' alignment
    slices = cdiv(p.k, length)

    along_k = Axis(slices, (length * p.a.column_stride, length * p.b.row_stride, m * n * size, 0))
    partial = operand(p.element, m, n, n * size, size)
    first = Product((), m, n, length, p.element, p.a, p.b, partial, (along_k,))

    along_m = Axis(m, (0, n * size, p.c.row_stride, p.residual.row_stride if p.residual else 0))
    ones, stacked = Operand(p.element, 0, 0), Operand(p.element, m * n * size, size)
    return first, p._replace(m=1, k=slices, a=ones, b=stacked, batch=(along_m,))


def _propose(p: Product, settings: Settings) -> tuple[int, Strategy, Strategy, float, Workspace]:
    """The most slices, a strategy for each phase, and what they cost."""
    cells, size = p.m * p.n, size_of(p.element)
    wanted = min(cells * p.k // _SLICE_WORK, p.k // 1024, _PARTIAL_BYTES // (cells * size))
    most_slices = max(min(wanted, _MOST_SLICES), 2)
    first, second = _phases(p, most_slices)
    strategies = [pack_blocks(each, settings) for each in orientations(first)]
    for each in orientations(first):
        strategies += thin_strategies(each, settings) if each.m <= THIN else []
    multiply, cost = best(strategies, settings)
    add, add_cost = best([unpacked(second._replace(k=most_slices), settings)], settings)

    per_thread = max(gemm_parameters(each)[1] for each in (multiply, add))
    workspace = Workspace(per_thread, shared=most_slices * cells * size)
    # Costs are for one core. Where nothing else can use a second, that is worth a tenth more work.
    discount = 0.9 if max(p.m, p.n) <= THIN and wanted >= 2 else 1.1
    return most_slices, multiply, add, discount * (cost + add_cost + 10_000), workspace


def split_k(p: Product, settings: Settings) -> Schedule:
    """Plan `split_k`. The slices depend on the shape alone, and so the bits on no thread count."""
    most_slices, multiply, add, cost, workspace = remembered(_propose, p, settings)

    def bind_both(threads: int) -> Launch:
        (first, second), (a, b, bias, residual, c) = _phases(p, most_slices), arguments(5)
        last_k = p.k - (first.items - 1) * first.k
        partials, one = temporary(first.items * second.b.row_stride), np.ones(1, p.element)
        return sequence(
            bind(multiply, first, settings, threads, last_k).on(a, b, None, None, partials),
            bind(add, second, settings, 1).on(one, partials, bias, residual, c),
        )

    first = _phases(p, most_slices)[0] if settings.explaining else multiply.product
    layout = layout_for(multiply, first, settings) | {"slices": first.items}
    return Schedule(cost, bind_both, workspace, most_slices, layout)
