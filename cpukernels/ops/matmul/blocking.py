"""Register tiles and cache blocks: from the layout, or else from the machine's caches."""

from cpukernels.dispatch.settings import Settings
from cpukernels.loops.tasks import even_block
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.ops.matmul.product import Product
from cpukernels.runtime.machine import machine
from cpukernels.simd import native_lanes, size_of

REPRODUCIBLE_KC = 256  # part of what mode="reproducible" promises: changing it changes results
_PASSING_BYTES = 512 << 10  # of L2 are enough for the slivers of A and tiles of C that pass through


def tile_for(p: Product, settings: Settings, b_element: str) -> Tile:
    """The layout's tile; a narrower and taller one if half of it would hang over the edge."""
    layout, lanes = settings.layout, native_lanes(p.element)
    mr, vectors = layout.get("matmul", "mr"), layout.get("matmul", "nr_vectors")
    if p.panel:
        vectors = p.panel // lanes
    else:
        while vectors % 2 == 0 and p.n <= vectors // 2 * lanes:
            mr, vectors = layout.get("matmul", "narrow_mr"), vectors // 2
    return Tile(p.element, b_element, mr, vectors)


def depth(p: Product, settings: Settings, automatic: int) -> int:
    """`kc`, the one block size that a result depends on."""
    if settings.reproducible:
        return REPRODUCIBLE_KC
    return settings.layout.get("matmul", "kc", even_block(p.k, automatic, 4))


def cache_blocks(
    p: Product, settings: Settings, tile: Tile, *, reads_ahead: bool = False, packs_a: bool = False
) -> tuple[int, int, int]:
    """Choose `mc`, `kc` and `nc`.

    kc: C is read and written once for each block of k, so it should be long. But the mr by kc
        sliver of A is reused across B's block, and may take only 3/8 of L1 while B streams by.
        Beyond 384, or 512 with large caches, B's block gets so narrow that A's traffic outweighs
        the saving on C.
    nc: the kc by nc block of B is reused for every sliver of A. It gets half of a small L2 and
        more of a large one, which it shares with the next block if that is read ahead.
    mc: B is packed again for each block of rows, so those are as tall as L3 allows: 2 MiB,
        or 4 if there is room and A needs no copy.
    """
    layout, caches, size = settings.layout, machine(), size_of(p.element)
    b_bytes = min(max(caches.l2 // 2, 0 if reads_ahead else caches.l2 - _PASSING_BYTES), 1 << 20)
    is_large = b_bytes > _PASSING_BYTES or caches.l1 > 32 << 10
    longest = 128 if reads_ahead else 512 if is_large else 384
    kc = depth(p, settings, min(caches.l1 * 3 // 8 // (tile.mr * size), longest))
    row_bytes = max(min(kc, p.k), 1) * size
    nc = max(b_bytes // (row_bytes * tile.nr * (1 + reads_ahead)), 1) * tile.nr
    roomy = caches.l3 >= caches.cores * (4 << 20) and p.a.is_ready(p.element) and not packs_a
    mc = min((4 << 20 if roomy else 2 << 20) // row_bytes, 2048)
    return layout.get("matmul", "mc", mc), kc, layout.get("matmul", "nc", nc)
