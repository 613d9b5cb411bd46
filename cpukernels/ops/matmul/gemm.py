"""GEMM: the five loops around the micro-kernel, as in Goto's algorithm and BLIS.

    ic          mc rows of A and C
      pc        kc of k; pack the mc by kc block of A                   stays in L3
        jc      nc columns; pack the kc by nc block of B                stays in L2
          ir    mr rows of that block of A, a sliver                    stays in L1
            jr  nr columns of that block of B, a panel; a tile of C     in registers

This is BLIS's order with A and B exchanged, since NumPy's matrices have contiguous rows.

Threads take blocks of C, and each runs all five loops and packs for itself, so none waits for
another. An element's sum depends on `kc` alone, so the cut changes no bit.

These loops see only bytes and strides. What depends on the element types, the packing and the
micro-kernel, is called by address, so this file is compiled once for all products.
"""

from typing import NamedTuple

from cpukernels.loops.axes import locate
from cpukernels.loops.matrix import Matrix, absent, at, corner
from cpukernels.loops.staging import Staged, in_place, stage, stage_in, stage_out
from cpukernels.loops.tasks import Tiling, block_count, block_of
from cpukernels.ops.matmul.microkernel import (
    Activate,
    Epilogue,
    MicroKernel,
    Operands,
    epilogue_at,
    operands_at,
    partial_epilogue,
)
from cpukernels.ops.matmul.pack import pack_a, pack_b
from cpukernels.ops.matmul.prefetch import Lookahead, Prefetcher, aim_lookahead, lookahead_slot
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, address_of, cast, inline, maximum, minimum, select, traced, when


class Gemm(NamedTuple):
    """The parameters of the five loops, which `plan.py` chooses."""

    mc: int
    kc: int
    nc: int
    mr: int
    nr: int
    micro_kernel: MicroKernel
    a: Staged
    b: Staged
    # The micro-kernel needs contiguous rows of the arithmetic's type. Others go through a buffer.
    c: Staged
    bias: Staged
    residual: Staged


@inline
def gemm(
    g: Gemm, m: int, n: int, k: int, whole: Operands, ahead: Lookahead, workspace: Span
) -> None:
    """Compute `c = epilogue(a @ b)` on one thread, for an m by k `a` and a k by n `b`.

    `ahead` and `next_b` only steer prefetches: a first reading can skip them.
    """
    next_b = lookahead_slot()
    for ic in range(0, m, g.mc):
        mc = minimum(m - ic, g.mc)
        a, b, result, epilogue = operands_at(whole, ic, 0)
        c = stage(g.c, result, workspace)  # `result` itself, or a buffer that stands in for it
        epilogue = _staged_epilogue(g, mc, n, epilogue, c, workspace)
        for pc in range(0, maximum(k, 1), g.kc):  # k = 0 still has to write C
            kc = minimum(k - pc, g.kc)
            a_block = pack_a(g.a, mc, kc, corner(a, 0, pc), workspace)
            ending = partial_epilogue(epilogue, pc + kc == k)  # only the last block activates
            for jc in range(0, n, g.nc):
                nc = minimum(n - jc, g.nc)
                b_block = pack_b(g.b, kc, nc, corner(b, pc, jc), workspace)
                block = Operands(a_block, b_block, corner(c, 0, jc), epilogue_at(ending, 0, jc))
                aim_lookahead(next_b, ahead, b, (k, n), (pc, jc), (kc, nc))
                for ir in range(0, mc, g.mr):
                    for jr in range(0, nc, g.nr):
                        rows, columns = minimum(mc - ir, g.mr), minimum(nc - jr, g.nr)
                        tile = operands_at(block, ir, jr)
                        prefetcher = Prefetcher(next_b, cast(jr == 0, "int64"))
                        g.micro_kernel(rows, columns, kc, tile, prefetcher)
            epilogue = Epilogue(absent(), c, epilogue.relu, epilogue.activation)  # C += from now on
        stage_out(g.c, mc, n, result, workspace)


@traced
def _staged_epilogue(
    g: Gemm, m: int, n: int, epilogue: Epilogue, c: Matrix, workspace: Span
) -> Epilogue:
    """Convert a bias into its buffer and a residual into C, if they need it."""
    bias, addend = epilogue.bias, epilogue.addend
    along_rows = g.bias.buffer.column_stride != 0
    bias = stage_in(g.bias, select(along_rows, 1, m), select(along_rows, n, 1), bias, workspace)
    with when(g.residual.copy.present):
        g.residual.copy(m, n, addend, c)
    fields = (select(g.residual.copy.present, *each) for each in zip(c, addend, strict=True))
    return epilogue._replace(bias=bias, addend=Matrix(*fields))


class BatchParameters(NamedTuple):
    """A batch of products, cut into tasks."""

    gemm: Gemm
    tasks: Tiling  # of C; an item of it is `task_items` products
    items: int
    task_items: int
    k: int
    last_k: int  # the last item's k, which is less when the items are slices of one long k
    relu: int
    activation: Activate
    align: int  # a mask of the bits that should be 0 in the addresses of B's vectors
    pace: tuple[int, int, int]  # the width, row stride and step of a `Lookahead` over B


@kernel
def parallel_gemm(
    team: Team,
    p: BatchParameters,
    axes: Span,
    a: Span,
    b: Span,
    bias: Span,
    residual: Span,
    c: Span,
) -> None:
    """Compute `c = activation(a @ b + bias + residual)` at each place along the batch's axes."""
    g = p.gemm
    epilogue = Epilogue(
        in_place(g.bias, bias), in_place(g.residual, residual), p.relu, p.activation
    )
    whole = Operands(in_place(g.a, a), in_place(g.b, b), in_place(g.c, c), epilogue)
    parallel(team, block_count(p.tasks), _task, (p, axes, whole))


@inline
def _task(index: int, workspace: Span, p: BatchParameters, axes: Span, whole: Operands) -> None:
    group, i, j, m, n = block_of(p.tasks, index)
    for item in range(group * p.task_items, minimum((group + 1) * p.task_items, p.items)):
        part = item_of(operands_at(whole, i, j), item, axes)
        k = p.last_k if item == p.items - 1 else p.k
        ahead = Lookahead(at(part.b, k, 0), 0, *p.pace)
        # A load across two cache lines costs double, so the columns before B's first aligned vector
        # go apart. Where B is read in place, that gains up to 18% on Zen 5.
        unaligned = -address_of(part.b.data) & p.align
        head = minimum(unaligned // part.b.column_stride, n) if unaligned else 0
        for start, end in ((0, head), (head, n)):  # a loop, since two calls are compiled twice
            if start < end:
                gemm(p.gemm, m, end - start, k, operands_at(part, 0, start), ahead, workspace)


@traced
def item_of(operands: Operands, item: int, axes: Span) -> Operands:
    """Move to one product of a batch."""
    *matrices, epilogue = operands
    a, b, c, addend = locate(axes, 0, item, (*matrices, epilogue.addend))
    return Operands(a, b, c, epilogue._replace(addend=addend))
