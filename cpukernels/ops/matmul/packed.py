"""`packed` and `direct`: the five loops with the usual micro-kernel, with and without packing.

`packed` serves any product, and is the fastest for large ones. `direct` is for products so small
that a copy would not be repaid.
"""

from cpukernels.dispatch.settings import Settings
from cpukernels.ops.matmul.blocking import cache_blocks, depth, tile_for
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.ops.matmul.plan import TILES, Priced, Strategy, best, orientations
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.streams import in_streams
from cpukernels.runtime.machine import machine
from cpukernels.simd import CORE, TARGET, size_of
from cpukernels.simd.pages import PAGE


def packed(p: Product, settings: Settings) -> Priced:
    """Pack B into panels that stay in L2, and A too if reading it in place would be slow."""
    if p.panel:
        return best(prepacked(p, settings), settings)
    return best([pack_blocks(each, settings) for each in orientations(p)], settings)


def pack_blocks(p: Product, settings: Settings) -> Strategy:
    """The strategy that packs B. A's rows are read in place if they are contiguous."""
    # Rows that lie whole pages apart share their sets of L1. A wide B can repay the copy.
    collide = CORE.packs_colliding_rows and p.n >= 1024 and p.a.row_stride % PAGE == 0
    pack_a = settings.layout.get("matmul", "pack_a", collide or not p.a.has_contiguous_rows)
    pack_b = settings.layout.get("matmul", "pack_b", True) or not p.b.has_contiguous_rows
    tile = tile_for(p, settings, p.element if pack_b else p.b.element)
    # With many rows, fetching B is too small a share of the time to repay smaller blocks.
    reads_ahead = p.m <= CORE.read_ahead_rows and p.items * p.k * p.n * p.b.size > machine().l2
    blocks = cache_blocks(p, settings, tile, reads_ahead=reads_ahead, packs_a=collide)
    return Strategy(p, TILES, tile, *blocks, pack_a, pack_b, reads_ahead)


def prepacked(p: Product, settings: Settings) -> list[Strategy]:
    """The strategies for a B from `pack_linear`, and so from memory: each panel meets all of A.

    If that takes long enough, the next panel is read meanwhile. L2 holds A's block and both panels.
    """
    tile, l2, size = tile_for(p, settings, p.b.element), machine().l2, size_of(p.element)
    kc = depth(p, settings, min(l2 // 4 // (tile.nr * size), 1024))
    mc = settings.layout.get("matmul", "mc", max(l2 // 2 // (kc * size), 4 * tile.mr))
    pack_a = settings.layout.get("matmul", "pack_a", not p.a.has_contiguous_rows)
    plain = Strategy(p, TILES, tile, mc, kc, tile.nr, pack_a, reads_ahead=True)
    if 0 < p.m <= 2 and not settings.reproducible:  # only memory counts: read a panel to its end
        return [in_streams(plain._replace(kc=depth(p, settings, 8192)), p.m)]
    if p.m > CORE.panel_rows:
        return [Strategy(p, TILES, tile, *cache_blocks(p, settings, tile, packs_a=pack_a), pack_a)]
    if p.m > 2 * tile.mr:
        return [plain]
    return [plain._replace(tile=each, reads_ahead=False) for each in streaming_tiles(p, settings)]


def streaming_tiles(p: Product, settings: Settings) -> list[Tile]:
    """List the tiles to try for a few rows of A.

    A height that divides them spares a pass over B: that often gains a third on Zen 5.
    """
    tile = tile_for(p, settings, p.b.element)
    if p.m <= 2 and not p.panel:  # with so little else to do, the loads themselves run ahead
        return [tile, tile._replace(mr=1, vectors=8)] if p.m == 1 else [tile]
    tiles, tall = [tile], settings.layout.get("matmul", "narrow_mr")
    if 2 < p.m <= 4 < tile.mr:
        tiles.append(tile._replace(mr=4))
    if p.m > tile.mr and not p.panel:
        # Beside the sums, registers hold a row of B and a broadcast or two.
        vectors = min((TARGET.registers - 2) // (tall + 1), tile.vectors)
        tiles.append(tile._replace(mr=tall, vectors=max(vectors, 1)))
    # Rows of a plain B may all fall into one set of L1, and would be gone again before their use.
    level = 1 if p.panel else 2
    return [each._replace(distance=512, level=level) for each in tiles]


def rows_of_b_are_contiguous(p: Product) -> str | None:
    """`direct` is legal if B is row-major or A is column-major."""
    if p.panel:
        return "the weight is packed"
    if not any(each.b.has_contiguous_rows for each in orientations(p)):
        return "neither b's rows nor a's columns are contiguous"
    return None


def direct(p: Product, settings: Settings) -> Priced:
    """Run the tile on the operands where they are."""
    usable = (each for each in orientations(p) if each.b.has_contiguous_rows)
    return best([unpacked(each, settings) for each in usable], settings)


def unpacked(p: Product, settings: Settings) -> Strategy:
    """The strategy that copies nothing. B's rows must be contiguous."""
    tile = tile_for(p, settings, p.b.element)
    return Strategy(p, TILES, tile, *cache_blocks(p, settings, tile))
