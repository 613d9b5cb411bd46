"""`gemv`, `skinny` and `tall`: one operand is small, and the other is read once, where it is.

These products are bound by memory, so the large operand must be read along its contiguous axis.
A tall product is a skinny one transposed, and a matrix-vector product is the extreme of either.

Two micro-kernels serve them beside the usual one: `multiply_sweep` if B's rows are contiguous, and
`multiply_dots` if its columns are.
"""

from typing import Any

from cpukernels.dispatch.cost import L2_BYTES, UNALIGNED_L2_BYTES, tile_step
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import at, flipped, present
from cpukernels.loops.tasks import even_block
from cpukernels.loops.vectors import fold_vectors
from cpukernels.ops.matmul.blocking import depth
from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    MicroKernel,
    Operands,
    Tile,
    apply_epilogue,
    load_row,
    multiply_tile,
    operands_at,
    row_starts,
    zeros,
)
from cpukernels.ops.matmul.packed import pack_blocks, prepacked, streaming_tiles
from cpukernels.ops.matmul.plan import TILES, Priced, Strategy, Variant, best
from cpukernels.ops.matmul.prefetch import Prefetcher
from cpukernels.ops.matmul.product import Product
from cpukernels.runtime.machine import machine
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    CORE,
    TARGET,
    address_of,
    advance,
    cast,
    cdiv,
    fma,
    load,
    minimum,
    native_lanes,
    pin_to_register,
    prefetch,
    reduce_sums,
    size_of,
    splat,
    store,
    traced,
)
from cpukernels.simd.pages import PAGE

THIN = 64  # rows or columns; beyond this, packing the large operand is repaid
DEPTH = CORE.sweep_depth


@MicroKernel.routine()
def multiply_sweep(
    tile: Tile, rows: int, n: int, k: int, operands: Operands, prefetcher: Prefetcher
) -> None:
    """Add the products of a few rows of A, which are contiguous, and `DEPTH` whole rows of B to C.

    The hardware prefetches along each row of B, and keeps the most lines in flight if all advance
    evenly, with few instructions between the loads. So this tile is narrow, takes its rows of B in
    straight-line code, and does nothing but add to C. The first and last blocks of k, which have an
    epilogue, take the usual tile. One tile that did both jobs was 3 to 19% slower on Zen 5.
    """
    if (tile.clamped or rows == tile.mr) and k == DEPTH and _only_adds(operands):
        registers, whole = _operands(tile, operands, rows), n & -tile.nr
        for j in range(0, whole, tile.nr):
            _add_tile(tile, registers, j, tile.nr)
        for j in range(whole, n, tile.lanes):
            _add_tile(tile.n_edge, registers, j, n - j)
    else:
        only_b = Prefetcher(prefetcher.next_b, 0)
        for j in range(0, n, tile.lanes):
            width = minimum(n - j, tile.lanes)
            multiply_tile(tile.n_edge, rows, width, k, operands_at(operands, 0, j), only_b)


@traced
def _only_adds(block: Operands) -> Any:
    """True for all blocks of k but the first and, with an activation, the last."""
    (bias, addend, relu, activation), c = block.epilogue, block.c
    same = (address_of(addend.data) == address_of(c.data)) & (addend.row_stride == c.row_stride)
    return same & ~present(bias) & (relu == 0) & ~activation.present


@traced
def _operands(tile: Tile, block: Operands, m: int) -> tuple[Any, ...]:
    """A's values, each in all lanes, and where the rows of B and of C start."""
    starts = row_starts(tile, block.a, m)
    factors = tuple(tuple(splat(x[p], tile.element) for x in starts) for p in range(DEPTH))
    rows = tuple(pin_to_register(at(block.b, p, 0, tile.b_element)) for p in range(DEPTH))
    return factors, rows, row_starts(tile, block.c, m)


@traced
def _add_tile(tile: Tile, operands: Any, j: int, columns: int) -> None:
    (factors, b, c), sums = operands, zeros(tile)
    for column, start in zip(factors, b, strict=True):
        row = load_row(tile, start + j, columns)
        sums = tuple(
            tuple(fma(x, y, total) for y, total in zip(row, line, strict=True))
            for x, line in zip(column, sums, strict=True)
        )
    # All is loaded first, since a clamped tile has its last row twice.
    olds = [load_row(tile, start + j, columns) for start in c]
    for line, old, start in zip(sums, olds, c, strict=True):
        for i, (x, y) in enumerate(zip(line, old, strict=True)):
            store(start + j, i * tile.lanes, x + y, columns if tile.masked else ALL)


@MicroKernel.routine()
def multiply_dots(tile: Tile, m: int, n: int, k: int, block: Operands, _: Prefetcher) -> None:
    """Compute a block as tiles of dot products. A's rows and B's columns are contiguous.

    The vectors run along k, so B needs no transposing. Their lanes are added up at the end, which
    leaves one short vector for each row of the tile. Each few columns of B meet all of A, so that B
    is read from memory once.
    """
    for jr in range(0, n, tile.nr):
        for ir in range(0, m, tile.mr):
            rows, columns = minimum(m - ir, tile.mr), minimum(n - jr, tile.nr)
            part = operands_at(block, ir, jr)
            sums = _dot_products(tile, rows, columns, k, part)
            apply_epilogue(tile, sums, rows, columns, part.c, part.epilogue)


@traced
def _dot_products(tile: Tile, rows: int, columns: int, k: int, operands: Operands) -> Accumulators:
    a, b, lanes = operands.a, operands.b, native_lanes(tile.element)
    a_rows = row_starts(tile, a, rows)
    b_columns = row_starts(tile._replace(element=tile.b_element, mr=tile.nr), flipped(b), columns)

    def step(p: int, live: Any, sums: Accumulators) -> Accumulators:
        """Dead lanes are 0 on both sides, so they cannot meet an infinity."""
        for column in b_columns if live is ALL else ():  # the next tile's: it gains up to 30%
            prefetch(advance(column + p, tile.nr * b.column_stride))
        xs, by_column = [load(row, p, live) for row in a_rows], []
        for column, totals in zip(b_columns, zip(*sums, strict=True), strict=True):
            y = cast(load(column, p, live, lanes=lanes), tile.element)
            by_column.append([fma(x, y, total) for x, total in zip(xs, totals, strict=True)])
        return tuple(zip(*by_column, strict=True))

    sums = fold_vectors(k, lanes, step, ((splat(0, tile.element),) * tile.nr,) * tile.mr)
    return tuple((reduce_sums(line),) for line in sums)


def _sweep_cycles(s: Strategy, _: int) -> float:
    """The cost of a sweep. Its tiles overlap, so that latency does not bind it."""
    p = s.product
    return ((p.k + 2 * DEPTH) * (cdiv(p.n, s.tile.lanes) + 1) / 2 + p.k) * p.m


def _dot_cycles(s: Strategy, blocks: int) -> float:
    p, mr, nr = s.product, s.tile.mr, s.tile.nr
    lanes, size = native_lanes(p.element), size_of(p.element)
    step = max(tile_step(mr, nr, nr), nr * CACHE_LINE / L2_BYTES)
    if (min(p.m, s.mc) + nr) * s.kc * size > machine().l1:  # A comes from L2 again and again
        step = max(step, (mr + nr) * lanes * size / UNALIGNED_L2_BYTES)
    return cdiv(p.m, mr) * cdiv(p.n, nr) * (cdiv(p.k, lanes) * step + blocks * (30 + 4 * mr * nr))


_SWEEP = Variant("sweep", multiply_sweep, _sweep_cycles, all_columns=True)
_DOTS = Variant("dots", multiply_dots, _dot_cycles, all_rows=True, all_columns=True)


def one_side_is_a_vector(p: Product) -> str | None:
    """`gemv` is legal if an operand is a vector."""
    return None if p.m == 1 or (p.n == 1 and not p.panel) else "neither operand is a vector"


def few_rows(p: Product) -> str | None:
    """`skinny` is legal for a result with few rows."""
    return None if p.m <= THIN else f"the result has more than {THIN} rows"


def few_columns(p: Product) -> str | None:
    """`tall` is legal for a result with few columns."""
    if p.panel:
        return "the weight is packed"
    return None if p.n <= THIN else f"the result has more than {THIN} columns"


def gemv(p: Product, settings: Settings) -> Priced:
    """Plan a vector times a matrix, or a matrix times a vector."""
    return skinny(p if p.m == 1 else p.transposed(), settings)


def tall(p: Product, settings: Settings) -> Priced:
    """Plan many rows by a few columns."""
    return skinny(p.transposed(), settings)


def skinny(p: Product, settings: Settings) -> Priced:
    """Plan a few rows by many columns."""
    return best(thin_strategies(p, settings), settings)


def thin_strategies(p: Product, settings: Settings) -> list[Strategy]:
    """The ways to read B once."""
    if p.panel:
        return prepacked(p, settings)
    # Transposed, B is the operand that the tile broadcasts, and only the small A is packed.
    strategies = [pack_blocks(p.transposed(), settings)]
    if p.b.has_contiguous_rows and _suits_a_sweep(p, settings):
        strategies.append(_sweep(p))
    elif p.b.has_contiguous_rows:
        strategies += [_along_rows(p, settings, each) for each in streaming_tiles(p, settings)]
    if _rows_align(p):
        strategies.append(_in_blocks(p, settings))
    if p.b.has_contiguous_columns and not settings.reproducible:
        strategies.append(_along_columns(p))
    return strategies


def _suits_a_sweep(p: Product, settings: Settings) -> bool:
    """Whether B is large enough to repay a sweep's slow first and last blocks of k."""
    large = p.k >= 8 * DEPTH and p.n >= 8 * native_lanes(p.element)
    # For over 4 rows a tall tile is leaner, unless the core cannot follow its many rows of B.
    distant = p.k * p.n * p.b.size > machine().l2 and abs(p.b.row_stride) > PAGE // 4
    most = CORE.sweep_rows if distant else 4
    return 0 < p.m <= most and large and depth(p, settings, DEPTH) == DEPTH


def _task_columns(p: Product) -> int:
    """C is read and written for each few rows of B, so a task is only as wide as keeps it in L2."""
    return machine().l2 // 4 // (max(p.m, 1) * size_of(p.element))


def _sweep(p: Product) -> Strategy:
    mr, pack_a = even_block(p.m, 4), not p.a.has_contiguous_rows
    tile = Tile(p.element, p.b.element, mr, 2, clamped=p.m % mr > 0, dense=True)
    blocks, aligns = (THIN, DEPTH, _task_columns(p)), p.b.row_stride % TARGET.vector_bytes == 0
    return Strategy(p, _SWEEP, tile, *blocks, pack_a, aligns_b=aligns and p.n >= 8 * tile.nr)


def _along_rows(p: Product, settings: Settings, tile: Tile) -> Strategy:
    """Take a few rows of B at a time, so that their lines stay in L1 once prefetched."""
    kc = depth(p, settings, 256 if p.n <= tile.nr else 16 if p.m <= 2 else 32 if p.m <= 4 else 64)
    return Strategy(p, TILES, tile, THIN, kc, _task_columns(p), aligns_b=p.n >= 16 * tile.nr)


def _rows_align(p: Product) -> bool:
    """Whether a large B can be read in whole cache lines, which spread over the sets of L2."""
    large = p.m >= 32 and p.n >= 512 and p.items * p.k * p.n * p.b.size > machine().l2
    spread = p.b.row_stride % CACHE_LINE == 0 and p.b.row_stride % 2048 != 0
    return large and spread and p.b.is_ready(p.element) and TARGET.registers >= 32


def _in_blocks(p: Product, settings: Settings) -> Strategy:
    """Run `packed` without its copy, since B is read ahead. That gains 15 to 35% on Zen 5."""
    mr = settings.layout.get("matmul", "narrow_mr")
    tile = Tile(p.element, p.element, mr, max((TARGET.registers - 2) // (mr + 1), 1))
    blocks = THIN, depth(p, settings, 256), 4 * tile.nr
    pack_a = not p.a.has_contiguous_rows
    return Strategy(p, TILES, tile, *blocks, pack_a, reads_ahead=True, aligns_b=True)


def _along_columns(p: Product) -> Strategy:
    """Dot products. A block of k is long, so that B streams, and only limits a sum's length."""
    lanes = native_lanes(p.element)
    mr = 1 if p.m == 1 else 2 if p.m == 2 or TARGET.registers < 32 else 4
    nr = min(4 if p.n > 1 else 1, lanes)
    tile = Tile(p.element, p.b.element, mr, 1, clamped=True, masked=True, width=nr)
    kc = even_block(p.k, 4096, lanes)
    return Strategy(p, _DOTS, tile, THIN, kc, 1 << 20, pack_a=not p.a.has_contiguous_rows)
