"""`packed`: Goto's algorithm. It serves any product, and is the fastest for large ones."""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.matmul.blocking import cache_blocks, depth, streaming_tiles, tile_for
from cpukernels.ops.matmul.cost import cheapest, orientations
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.strategy import Strategy
from cpukernels.ops.matmul.streams import multiply_streams
from cpukernels.ops.matmul.tile import multiply_tiles
from cpukernels.runtime.machine import machine
from cpukernels.simd import CORE, size_of
from cpukernels.simd.pages import PAGE

# With more rows, fetching B is too small a share of the time to repay smaller blocks. On Zen, the
# prefetches cost more than they hide.
_FEW_ROWS = CORE.read_ahead_rows
_MANY_ROWS = 384  # beyond which a packed weight is best blocked like any other B, on Zen


def packed(p: Product, settings: Settings) -> Schedule:
    """Pack B into panels that stay in L2, and A too if reading it in place would be slow."""
    if p.panel:
        return cheapest(prepacked(p, settings), settings)
    return cheapest([pack_blocks(each, settings) for each in orientations(p)], settings)


def pack_blocks(p: Product, settings: Settings) -> Strategy:
    """A's rows are read in place if they are contiguous: each sliver is only `mr` streams."""
    # Rows that lie whole pages apart share their sets of L1. On Zen, a wide B repays the copy.
    collide = CORE.packs_colliding_rows and p.n >= 1024 and p.a.row_stride % PAGE == 0
    pack_a = settings.layout.get("matmul", "pack_a", collide or not p.a.has_contiguous_rows)
    pack_b = settings.layout.get("matmul", "pack_b", True) or not p.b.has_contiguous_rows
    tile = tile_for(p, settings, p.element if pack_b else p.b.element)
    reads_ahead = p.m <= _FEW_ROWS and p.items * p.k * p.n * p.b.size > machine().l2
    blocks = cache_blocks(p, settings, tile, reads_ahead=reads_ahead, packs_a=collide)
    return Strategy(p, multiply_tiles, tile, *blocks, pack_a, pack_b, reads_ahead)


def prepacked(p: Product, settings: Settings) -> list[Strategy]:
    """B comes from `pack_linear`, and so from memory: one panel at a time meets all of A.

    If that takes long enough, the next panel is read meanwhile. L2 holds A's block and both panels.
    """
    tile, l2, size = tile_for(p, settings, p.b.element), machine().l2, size_of(p.element)
    kc = depth(p, settings, min(l2 // 4 // (tile.nr * size), 1024))
    mc = settings.layout.get("matmul", "mc", max(l2 // 2 // (kc * size), 4 * tile.mr))
    pack_a = settings.layout.get("matmul", "pack_a", not p.a.has_contiguous_rows)
    plain = Strategy(p, multiply_tiles, tile, mc, kc, tile.nr, pack_a, reads_ahead=True)
    if 0 < p.m <= 2 and not settings.reproducible:  # only memory counts: read a panel to its end
        stream, kc = tile._replace(mr=p.m, clamped=True), depth(p, settings, 8192)
        return [plain._replace(routine=multiply_streams, tile=stream, kc=kc, reads_ahead=False)]
    if p.m > CORE.panel_rows:
        blocks = cache_blocks(p, settings, tile, packs_a=pack_a)
        return [Strategy(p, multiply_tiles, tile, *blocks, pack_a)]
    if p.m > 2 * tile.mr:
        return [plain]
    return [plain._replace(tile=each, reads_ahead=False) for each in streaming_tiles(p, settings)]
