"""`gemv`, `skinny` and `tall`: one operand is small, and the other is read once, where it is.

These products are bound by memory, so the large operand must be read along its contiguous axis.
A tall product is a skinny one transposed, and a matrix-vector product is the extreme of either.
"""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.matmul.blocking import depth, streaming_tiles
from cpukernels.ops.matmul.cost import cheapest
from cpukernels.ops.matmul.dots import Dots, multiply_dots
from cpukernels.ops.matmul.packed import pack_blocks, prepacked
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.strategy import Strategy, even_block, is_ready
from cpukernels.ops.matmul.sweep import DEPTH, multiply_sweep
from cpukernels.ops.matmul.tile import Tile, multiply_tiles
from cpukernels.runtime.machine import machine
from cpukernels.simd import CACHE_LINE, CORE, TARGET, native_lanes, size_of
from cpukernels.simd.pages import PAGE

THIN = 64  # beyond this, packing the large operand is repaid


def one_side_is_a_vector(p: Product) -> str | None:
    """The legality of `gemv`."""
    return None if p.m == 1 or (p.n == 1 and not p.panel) else "neither operand is a vector"


def few_rows(p: Product) -> str | None:
    """The legality of `skinny`."""
    return None if p.m <= THIN else f"the result has more than {THIN} rows"


def few_columns(p: Product) -> str | None:
    """The legality of `tall`."""
    if p.panel:
        return "the weight is packed"
    return None if p.n <= THIN else f"the result has more than {THIN} columns"


def gemv(p: Product, settings: Settings) -> Schedule:
    """A vector times a matrix, or a matrix times a vector."""
    return skinny(p if p.m == 1 else p.transposed(), settings)


def tall(p: Product, settings: Settings) -> Schedule:
    """Many rows by a few columns."""
    return skinny(p.transposed(), settings)


def skinny(p: Product, settings: Settings) -> Schedule:
    """A few rows by many columns."""
    return cheapest(thin_strategies(p, settings), settings)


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
    """Its first and last blocks of k are slow, and each block has a fixed cost."""
    large = p.k >= 8 * DEPTH and p.n >= 8 * native_lanes(p.element)
    # For over 4 rows a tall tile is leaner, but it reads more rows of B at once than Zen follows.
    distant = p.k * p.n * p.b.size > machine().l2 and abs(p.b.row_stride) > PAGE // 4
    most = CORE.sweep_rows if distant else 4
    return 0 < p.m <= most and large and depth(p, settings, DEPTH) == DEPTH


def _task_columns(p: Product) -> int:
    """C is read and written for each few rows of B, so a task is only as wide as keeps it in L2."""
    return machine().l2 // 4 // (max(p.m, 1) * size_of(p.element))


def _sweep(p: Product) -> Strategy:
    mr, pack_a = even_block(p.m, 4), not p.a.has_contiguous_rows
    tile = Tile(p.element, p.b.element, mr, 2, clamped=p.m % mr > 0)
    blocks, aligns = (THIN, DEPTH, _task_columns(p)), p.b.row_stride % TARGET.vector_bytes == 0
    return Strategy(
        p, multiply_sweep, tile, *blocks, pack_a, aligns_b=aligns and p.n >= 8 * tile.nr
    )


def _along_rows(p: Product, settings: Settings, tile: Tile) -> Strategy:
    """Take a few rows of B at a time, so that their lines stay in L1 once prefetched."""
    kc = depth(p, settings, 256 if p.n <= tile.nr else 16 if p.m <= 2 else 32 if p.m <= 4 else 64)
    nc = _task_columns(p)
    return Strategy(p, multiply_tiles, tile, THIN, kc, nc, aligns_b=p.n >= 16 * tile.nr)


def _rows_align(p: Product) -> bool:
    """Whether a large B can be read in whole cache lines, which spread over the sets of L2."""
    large = p.m >= 32 and p.n >= 512 and p.items * p.k * p.n * p.b.size > machine().l2
    spread = p.b.row_stride % CACHE_LINE == 0 and p.b.row_stride % 2048 != 0
    return large and spread and is_ready(p.b, p.element) and TARGET.registers >= 32


def _in_blocks(p: Product, settings: Settings) -> Strategy:
    """`packed` without its copy: a block of B that was read ahead is as quick where it lies."""
    mr = settings.layout.get("matmul", "narrow_mr")
    tile = Tile(p.element, p.element, mr, max((TARGET.registers - 2) // (mr + 1), 1))
    blocks = THIN, depth(p, settings, 256), 4 * tile.nr
    pack_a = not p.a.has_contiguous_rows
    return Strategy(p, multiply_tiles, tile, *blocks, pack_a, reads_ahead=True, aligns_b=True)


def _along_columns(p: Product) -> Strategy:
    """Dot products. A block of k is long, so that B streams, and only limits a sum's length."""
    lanes = native_lanes(p.element)
    mr = 1 if p.m == 1 else 2 if p.m == 2 or TARGET.registers < 32 else 4
    dots = Dots(p.element, p.b.element, mr, min(4 if p.n > 1 else 1, lanes))
    kc = even_block(p.k, 4096, lanes)
    pack_a = not p.a.has_contiguous_rows
    return Strategy(p, multiply_dots, dots, THIN, kc, 1 << 20, pack_a)
