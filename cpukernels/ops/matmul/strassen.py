"""`strassen`: seven products of half the size in place of eight, and the same again for each.

    M1 = (A00 + A11) (B00 + B11)      C00 += M1,  C11 += M1
    M2 = (A10 + A11)  B00             C10 += M2,  C11 -= M2       and five more: see `_SCHEME`

Every product is thus a signed sum of parts of A, times one of B, added to some parts of C. Two
levels give 49 such products. Each runs the five loops of `gemm.py`, with the sums done while
packing, and with a strip of tiles that goes to all its parts of C from L1. No sum and no product
is ever stored whole (Huang, Smith, Henry and van de Geijn, "Strassen's Algorithm Reloaded", 2016).

The sums mix large values with small ones, so the error is small only beside the largest of the
result, and a NaN or an infinity spreads to other rows and columns. It therefore runs only by name.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Fn, load_record, store_record
from cpukernels.loops.axes import axes_table
from cpukernels.loops.matrix import Matrix, at, corner, flipped
from cpukernels.loops.staging import Arena, Buffer, in_buffer, in_place
from cpukernels.loops.tasks import Tiling, block_count, block_of, even_block, tiling
from cpukernels.loops.vectors import for_vectors
from cpukernels.ops.matmul.blocking import tile_for
from cpukernels.ops.matmul.gemm import Gemm, item_of
from cpukernels.ops.matmul.microkernel import Operands, no_epilogue
from cpukernels.ops.matmul.plan import TILES, Strategy, cycles, describe, fitted, gemm_parameters
from cpukernels.ops.matmul.prefetch import Lookahead, Prefetcher, lookahead_slot
from cpukernels.ops.matmul.product import Product
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    advance,
    cast,
    cdiv,
    inline,
    load,
    minimum,
    native_lanes,
    prefetch,
    round_up,
    size_of,
    store,
    traced,
)

# For each product, the signs of the quarters 00, 01, 10 and 11 of A, of B and of C.
_SCHEME = (
    ("+..+", "+..+", "+..+"),
    ("..++", "+...", "..+-"),
    ("+...", ".+.-", ".+.+"),
    ("...+", "-.+.", "+.+."),
    ("++..", "...+", "-+.."),
    ("-.+.", "++..", "...+"),
    (".+.-", "..++", "+..."),
)
SMALLEST = 512  # rows, columns and steps of k
_TWO_LEVELS = 1500
_BAND = 16  # lines that are summed in L1 before they are packed
_ROWS_AHEAD = 4  # with more, rows that lie a power of two apart evict one another
_C = 2  # among a product's lists


class Term(NamedTuple):
    """A part of a matrix, by its place among the parts."""

    row: int
    column: int
    sign: int  # 0 ends a list of terms
    adds: int  # or else it is the first to reach its target, and overwrites that


_TERMS = 5  # in a list: the most that two levels have, and the end


class AddBlock(Fn):
    """Adds a block with contiguous rows to another, or sets that, with a term's sign."""

    def __call__(
        self, rows: int, columns: int, x: Matrix, to: Matrix, t: Term, ahead: int
    ) -> None: ...


class StrassenParameters(NamedTuple):
    """The five loops for one product, and the sizes of the whole and of a part."""

    gemm: Gemm
    add: AddBlock
    tasks: Tiling  # of one part of C: a task has the same block of every part
    products: int
    m: int
    n: int
    k: int
    part_k: int
    band: Buffer
    strip: Buffer


@kernel
def strassen_gemm(
    team: Team, p: StrassenParameters, table: Span, axes: Span, a: Span, b: Span, c: Span
) -> None:
    """Compute `c = a @ b`. The table has three lists of `Term`s for each product."""
    g = p.gemm
    whole = Operands(in_place(g.a, a), in_place(g.b, b), in_place(g.c, c), no_epilogue())
    parallel(team, block_count(p.tasks), _task, (p, table, axes, whole))


@inline
def _task(
    index: int, workspace: Span, p: StrassenParameters, table: Span, axes: Span, whole: Operands
) -> None:
    """Run all products for one block. The last parts may be smaller than the others."""
    g, (item, ic, left, height, width) = p.gemm, block_of(p.tasks, index)
    a, b, c, _ = item_of(whole, item, axes)
    strip, a_block, b_block = (
        in_buffer(p.strip, workspace),
        in_buffer(g.a.buffer, workspace),
        in_buffer(g.b.buffer, workspace),
    )
    of_a = Parts(a, p.m, p.k, p.tasks.rows, p.part_k)
    of_b = Parts(b, p.k, p.n, p.part_k, p.tasks.columns)
    of_c = Parts(c, p.m, p.n, p.tasks.rows, p.tasks.columns)
    ahead = lookahead_slot()
    for product in range(p.products):
        a_terms, b_terms, c_terms = _lists(table, product)
        m, k = _extent(of_a, load_record(a_terms, 0, Term), ic, 0, height, p.part_k)
        k, n = _extent(of_b, load_record(b_terms, 0, Term), 0, left, k, width)
        for pc in range(0, k, g.kc):
            kc = minimum(k - pc, g.kc)
            _pack_sum(p, g.a, of_a, a_terms, (ic, pc, m, kc), _BAND, workspace)
            for jc in range(0, n, g.nc):
                nc = minimum(n - jc, g.nc)
                _pack_sum(p, g.b, of_b, b_terms, (pc, left + jc, kc, nc), g.nr, workspace)
                for ir in range(0, m, g.mr):
                    rows, sliver = minimum(m - ir, g.mr), corner(a_block, ir, 0)
                    block = ic + ir, left + jc, rows, nc
                    for number, jr in enumerate(range(0, nc, g.nr)):
                        store_record(ahead, 0, _lookahead(of_c, c_terms, number, block, kc))
                        tile = Operands(
                            sliver, corner(b_block, 0, jr), corner(strip, 0, jr), no_epilogue()
                        )
                        prefetcher = Prefetcher(ahead, cast(jr == 0, "int64"))
                        g.micro_kernel(rows, minimum(nc - jr, g.nr), kc, tile, prefetcher)
                    _add_to_parts(p, of_c, c_terms, block, strip, pc)


class Parts(NamedTuple):
    """A matrix, its shape, and that of its parts."""

    whole: Matrix
    rows: int
    columns: int
    part_rows: int
    part_columns: int


@traced
def _lists(table: Span, product: int) -> tuple[Span, ...]:
    return tuple(table + (3 * product + i) * _TERMS * len(Term._fields) for i in range(3))


@traced
def _extent(x: Parts, t: Term, i: int, j: int, rows: int, columns: int) -> tuple[int, int]:
    """How much of a block at (i, j) of a part lies within the matrix."""
    i, j = t.row * x.part_rows + i, t.column * x.part_columns + j
    return minimum(rows, x.rows - i), minimum(columns, x.columns - j)


@traced
def _corner(x: Parts, t: Term, i: int, j: int) -> Matrix:
    return corner(x.whole, t.row * x.part_rows + i, t.column * x.part_columns + j)


@inline
def _pack_sum(
    p: StrassenParameters, how: Any, x: Parts, terms: Span, block: Any, across: int, workspace: Span
) -> None:
    """Sum a block of some parts, a band of contiguous lines at a time, and pack each band."""
    top, left, rows, columns = block
    band, packed = in_buffer(p.band, workspace), in_buffer(how.buffer, workspace)
    by_rows = x.whole.column_stride == band.column_stride
    down, along = (_BAND, columns) if by_rows else (rows, across)
    for i in range(0, rows, down):
        for j in range(0, columns, along):
            height, width = minimum(rows - i, down), minimum(columns - j, along)
            for number in range(_TERMS):
                t = load_record(terms, number, Term)
                if not t.sign:
                    break
                m, n = _extent(x, t, top + i, left + j, height, width)
                lines = _corner(x, t, top + i, left + j)
                if not by_rows:
                    m, n, lines = n, m, flipped(lines)
                p.add(m, n, lines, band, t, _ROWS_AHEAD * lines.row_stride)
            how.copy(height, width, band if by_rows else flipped(band), corner(packed, i, j))


@traced
def _lookahead(c: Parts, terms: Span, number: int, block: Any, kc: int) -> Lookahead:
    """Have each tile of a strip fetch one of the strip's targets, while it multiplies."""
    i, j, rows, columns = block
    t = load_record(terms, minimum(number, _TERMS - 1), Term)
    width = columns * c.whole.column_stride + CACHE_LINE
    step = cdiv(rows * width, kc) * (t.sign & 1)
    return Lookahead(_corner(c, t, i, j).data, 0, width, c.whole.row_stride, step)


@inline
def _add_to_parts(
    p: StrassenParameters, c: Parts, terms: Span, block: Any, tile: Matrix, pc: int
) -> None:
    i, j, rows, columns = block
    for number in range(_TERMS):
        t = load_record(terms, number, Term)
        if not t.sign:
            break
        m, n = _extent(c, t, i, j, rows, columns)
        p.add(m, n, tile, _corner(c, t, i, j), Term(t.row, t.column, t.sign, t.adds | pc), 0)


@AddBlock.routine()
def add_block(
    element: str, rows: int, columns: int, x: Matrix, to: Matrix, t: Term, ahead: int
) -> None:
    """Add row by row, and prefetch `ahead` bytes past x."""
    for i in range(rows if columns > 0 else 0):
        source, target = at(x, i, 0, element), at(to, i, 0, element)
        later = advance(source, ahead)
        if t.adds:
            for_vectors(columns, _lanes(element), _add_vector, source, target, later, t.sign, True)
        else:
            for_vectors(columns, _lanes(element), _add_vector, source, target, later, t.sign, False)


@traced
def _lanes(element: str) -> int:
    return native_lanes(element)


@traced
def _add_vector(j: int, live: Any, x: Span, to: Span, later: Span, sign: int, adds: bool) -> None:
    prefetch(later + j, 2)
    term = load(x, j, live) * cast(sign, x.element)
    store(to, j, load(to, j, live) + term if adds else term, live)


@functools.cache
def _table(levels: int) -> Array:
    """Multiply out the scheme. A sum's largest part comes first, and so covers the others."""
    table, reached = np.zeros((7**levels, 3, _TERMS, len(Term._fields)), np.int64), set()
    for lists, steps in zip(table, itertools.product(_SCHEME, repeat=levels), strict=True):
        for which, terms in enumerate(lists):
            quarters = (np.reshape(["-.+".index(x) - 1 for x in s[which]], (2, 2)) for s in steps)
            signs = functools.reduce(np.kron, quarters)
            for number, (i, j) in enumerate(np.argwhere(signs).tolist()):
                terms[number] = i, j, signs[i, j], (i, j) in reached if which == _C else number > 0
                reached |= {(i, j)} if which == _C else set()
    return table.ravel()


def large_and_contiguous(p: Product) -> str | None:
    """`strassen` is legal for large matrices of one float type, in C or Fortran order."""
    if min(p.m, p.n, p.k) < SMALLEST:
        return f"a side is shorter than {SMALLEST}"
    if p.element[0] != "f" or {p.a.element, p.b.element, p.c.element} != {p.element}:
        return "it needs operands and a result that are all float32 or all float64"
    if not all(x.has_contiguous_rows or x.has_contiguous_columns for x in (p.a, p.b, p.c)):
        return "an operand is contiguous along neither axis"
    return None


def strassen(p: Product, settings: Settings) -> Schedule:
    """Plan `strassen`. Blocks of k are long, since each reads and writes several parts of C."""
    p = p if p.c.has_contiguous_rows else p.transposed()
    levels, size = 1 + (min(p.m, p.n, p.k) >= _TWO_LEVELS), size_of(p.element)
    m, n, k = (cdiv(side, 1 << levels) for side in (p.m, p.n, p.k))
    tile, layout = tile_for(p, settings, p.element), settings.layout
    kc = layout.get("matmul", "kc", even_block(k, 512, 4))
    nc = layout.get("matmul", "nc", max(machine().l2 // 2 // (kc * size), tile.nr))
    mc = layout.get("matmul", "mc", (2 << 20) // (kc * size))
    s = fitted(Strategy(p._replace(m=m, n=n, k=k), TILES, tile, mc, kc, nc, True, True), settings)
    (g, packed_bytes), arena = gemm_parameters(s), Arena()
    arena.take(packed_bytes)
    band = arena.buffer(max(_BAND, tile.nr), max(s.kc, s.nc, s.mc), size)
    spare = arena.buffer(tile.mr, s.nc, size)

    def bind(threads: int) -> Launch:
        down = cdiv(m, s.mc)
        across = 1 << (cdiv(threads, down * p.items).bit_length() - 1) // 2
        down = max(down, cdiv(threads, across * p.items))
        blocks = round_up(cdiv(m, down), tile.mr), round_up(cdiv(n, across), tile.nr)
        tasks, add = tiling(p.items, m, n, *blocks), add_block.of(p.element)
        parameters = StrassenParameters(
            g._replace(nc=s.nc), add, tasks, 7**levels, p.m, p.n, p.k, k, band, spare
        )
        spans = "int64", "int64", "uint8", "uint8", "uint8"
        a, b, _, _, c = arguments(5)
        launch = strassen_gemm.bind(parameters, spans, threads, Workspace(arena.nbytes))
        return launch.on(_table(levels), axes_table(p.batch), *((b, a) if p.swapped else (a, b)), c)

    tasks = p.items * cdiv(m, 8 * tile.mr) * cdiv(n, tile.nr)
    details = describe(s) | {"levels": levels}
    return Schedule(7**levels * cycles(s), bind, Workspace(arena.nbytes), tasks, details)
