"""`symmetric`: `x.T @ x`, BLAS's SYRK. It multiplies one triangle, and mirrors that.

These are the loops of `gemm.py`, but each sliver of A starts at the panel that holds the diagonal:

    # # # #       #  a square of nr by nr that is multiplied
    . # # #       .  one that is copied from its mirror image
    . . # #
    . . . #

A task is a band of rows. A small result has too few, so a long k is also cut into slices.
"""

from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import store_record
from cpukernels.loops.copy import CopyBlock, bits, convert_block
from cpukernels.loops.matrix import Matrix, Operand, absent, corner, flipped
from cpukernels.loops.staging import in_place
from cpukernels.loops.tasks import Tiling, block_count, block_of, even_block, tiling
from cpukernels.ops.matmul.blocking import tile_for
from cpukernels.ops.matmul.dots import add_slices
from cpukernels.ops.matmul.gemm import Gemm
from cpukernels.ops.matmul.microkernel import NO_ACTIVATION, Epilogue, Operands, operands_at
from cpukernels.ops.matmul.pack import pack_a, pack_b
from cpukernels.ops.matmul.packed import pack_blocks
from cpukernels.ops.matmul.plan import Strategy, cycles, fitted, gemm_parameters
from cpukernels.ops.matmul.prefetch import ENDLESS, Lookahead, Prefetcher, lookahead_slot
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.move.steps import Placed, Steps
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, Slot
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, cdiv, inline, maximum, minimum, round_up

SMALLEST = 1 << 12  # elements of x; for fewer, `matmul` does not ask whether b is `a.T`
_SLICE = 2048  # steps of k, at least
_PARTIAL_BYTES = 4 << 20
_MOST_SLICES = 16


class SymmetricParameters(NamedTuple):
    """The slices' results lie `slice_bytes` apart."""

    gemm: Gemm
    tasks: Tiling  # an item is a slice
    k: int
    slice_k: int
    slice_bytes: int
    mirror: CopyBlock


@kernel
def multiply_triangle(team: Team, p: SymmetricParameters, x: Span, c: Span) -> None:
    """Compute `c = a @ b` for each slice of k, where both operands start at `x`."""
    parallel(team, block_count(p.tasks), _band, (p, x, c))


@inline
def _band(index: int, workspace: Span, p: SymmetricParameters, x: Span, out: Span) -> None:
    """Compute m rows of C from the diagonal on, and the m columns below it."""
    g, (item, i, _, m, n) = p.gemm, block_of(p.tasks, index)
    n, start = n - i, item * p.slice_k
    a, b = corner(in_place(g.a, x), i, start), corner(in_place(g.b, x), start, i)
    c, k = corner(in_place(g.c, out + item * p.slice_bytes), i, i), minimum(p.k - start, p.slice_k)
    next_b, epilogue = lookahead_slot(), Epilogue(absent(), absent(), 0, NO_ACTIVATION)
    store_record(next_b, 0, Lookahead(x, 0, ENDLESS, 0, 0))
    for pc in range(0, k, g.kc):
        kc = minimum(k - pc, g.kc)
        a_block = pack_a(g.a, m, kc, corner(a, 0, pc), workspace)
        for jc in range(0, n, g.nc):
            nc = minimum(n - jc, g.nc)
            b_block = pack_b(g.b, kc, nc, corner(b, pc, jc), workspace)
            block = Operands(a_block, corner(b_block, 0, -jc), c, epilogue)
            for ir in range(0, minimum(m, jc + nc), g.mr):
                diagonal = maximum(ir - ir % g.nr, jc)
                for jr in range(diagonal, jc + nc, g.nr):
                    rows, columns = minimum(m - ir, g.mr), minimum(n - jr, g.nr)
                    ahead = Prefetcher(next_b, int(jr == diagonal))
                    g.micro_kernel(rows, columns, kc, operands_at(block, ir, jr), ahead)
        epilogue = Epilogue(absent(), c, 0, NO_ACTIVATION)  # C += from now on
    _mirror(p, m, n, c)


@inline
def _mirror(p: SymmetricParameters, m: int, n: int, c: Matrix) -> None:
    side = p.gemm.nr
    for j in range(0, minimum(m, n - side), side):
        p.mirror(n - j - side, side, flipped(corner(c, j, j + side)), corner(c, j + side, j))


def start_together(a: Array, b: Any) -> bool:
    """Whether `b` is a view that begins where `a` does. The cheap tests come first."""
    if type(b) is not np.ndarray or a.size != b.size:
        return False
    same_owner = (a if a.base is None else a.base) is (b if b.base is None else b.base)
    return same_owner and (a is b or a.ctypes.data == b.ctypes.data)


def b_is_a_transposed(p: Product) -> str | None:
    """`symmetric` is legal for `x.T @ x` and `x @ x.T`, into a result of the arithmetic's type."""
    if not (p.start_together and p.m == p.n > 1 and p.k and p.b == p.a.transposed()) or p.batch:
        return "it is for a large matrix times its own transpose"
    if not any(c.is_ready(p.element) for c in (p.c, p.c.transposed())):
        return f"the result is not {p.element} with a contiguous axis"
    return None


def _strategy(p: Product, settings: Settings) -> Strategy:
    """A few squares waste much on the diagonal, so a small result takes the narrow tile."""
    s = pack_blocks(p, settings)._replace(pack_b=True, reads_ahead=False)
    if p.n <= 2 * s.tile.nr and s.tile.vectors > 2:
        s = s._replace(tile=tile_for(p._replace(n=2 * s.tile.lanes), settings, p.element))
    return fitted(s, settings)


def _schedule(p: Product, slice_k: int, settings: Settings) -> Schedule:
    """Plan the step whose launch takes x and c."""
    near, s = _strategy(p.nominal, settings), _strategy(p._replace(k=slice_k), settings)
    (g, nbytes), slices, nr = gemm_parameters(s), cdiv(p.k, slice_k), s.tile.nr
    tallest = max(g.mc // nr, 1) * nr if g.mc < p.m else round_up(p.m, nr)
    if g.mc < min(nr, p.m):  # a band has whole squares, whatever the layout says
        g, nbytes = gemm_parameters(s._replace(mc=nr))

    def bind(threads: int) -> Launch:
        bands = cdiv(3 * threads, slices) if threads > 1 else 1
        rows = even_block(p.m, min(cdiv(p.m, bands), tallest), nr)
        sizes = p.k, slice_k, p.m * p.c.row_stride
        tasks, mirror = tiling(slices, p.m, p.n, rows, p.n), convert_block.of(bits(p.c.size))
        parameters = SymmetricParameters(g, tasks, *sizes, mirror)
        return multiply_triangle.bind(parameters, ("uint8", "uint8"), threads, Workspace(nbytes))

    squares = cdiv(p.n, nr)
    cost = cycles(near) * (squares + 1) / (2 * squares) + p.n * p.n / 4
    return Schedule(cost, bind, Workspace(nbytes), slices * squares)


def symmetric(p: Product, steps: Steps) -> None:
    """List the steps. The slices depend on the shape alone, and so the bits on no thread count."""
    p = p if p.c.has_contiguous_rows else p._replace(c=p.c.transposed())
    dtype, cells = np.dtype(p.element), p.m * p.n
    x, c = Placed(Slot(0), (), dtype), Placed(Slot(4), [(cells, p.c.size)], dtype)
    most = min(p.k // _SLICE, _PARTIAL_BYTES // (cells * p.c.size), _MOST_SLICES)
    if most < 2:
        return steps.add("triangle", _schedule(p, p.k, steps.settings), x, c)
    k = round_up(cdiv(p.k, most), 64)
    partials = steps.new((cdiv(p.k, k), cells), dtype)
    dense = p._replace(c=Operand(p.element, p.n * p.c.size, p.c.size))
    steps.add("triangle", _schedule(dense, k, steps.settings), x, partials)
    square = c.view([(p.m, p.c.row_stride), (p.n, p.c.size)])
    steps.writing(square, [(0, 1)], lambda c: add_slices(steps, partials, c, p.element))
