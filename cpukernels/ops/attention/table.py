"""The algorithms that the dense, paged and latent forms share: their tiles, blocks and costs."""

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.attention.decode import attend_decode, vectors_beside
from cpukernels.ops.attention.flash import PanelTile, attend_flash
from cpukernels.ops.attention.naive import attend_naive
from cpukernels.ops.attention.problem import Attention
from cpukernels.ops.attention.strategy import Strategy, schedule
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.runtime.machine import machine
from cpukernels.simd import TARGET, cdiv, native_lanes, size_of

# A panel's scores take half of L1 on AVX-512. mode="reproducible" promises this very number.
_FLASH_KEYS = 96
_DECODE_KEYS = 128
_NAIVE_KEYS = 48  # as deep as the running sums of `flash`
_MOST_QUERIES = 16  # for `decode`
_SOFTMAX_COST = 18  # vector instructions for each vector of scores


def _panel_tile(p: Attention, settings: Settings, rows: int) -> Tile:
    """The layout's tile; a narrower and taller one if that holds all the rows."""
    layout, vectors = settings.layout, max(cdiv(rows, native_lanes(p.element)), 1)
    widest = layout.get("matmul", "nr_vectors")
    mr = layout.get("matmul", "narrow_mr" if vectors < widest else "mr")
    return PanelTile(p.element, p.element, mr, min(vectors, widest))


def flash(p: Attention, settings: Settings, *, one_tile: bool = False) -> Schedule:
    """A task's queries and totals take half of L2, and reuse each block of keys from there.

    With `one_tile`, a short last panel is padded, so that no narrower routine is compiled for it.
    """
    widest = _panel_tile(p, settings, p.queries * p.group).nr
    queries = max(min(p.queries, widest), 1)
    heads = max(min(widest // queries, p.group), 1)
    tile = _panel_tile(p, settings, heads * queries)
    rest = 0 if one_tile else p.queries % queries
    last_tile = _panel_tile(p, settings, rest) if rest else tile
    query_block = min(machine().l2 // 2 // (max(p.widths, 1) * size_of(p.element)), 1024)
    key_block = settings.layout.get("attention", "key_block", _FLASH_KEYS)
    strategy = Strategy(
        p,
        attend_flash,
        tile,
        last_tile,
        panel_rows=tile.nr,
        panel_heads=heads,
        panel_queries=queries,
        transposed=True,
        cache_element=p.element,
        query_block=settings.layout.get("attention", "query_block", query_block),
        key_block=_FLASH_KEYS if settings.reproducible else key_block,
        split_keys=0 if settings.reproducible else 512,
    )
    # With one vector of queries every FMA needs a load, and the loads set the pace.
    cycles = max(1.2 * tile.vectors, 2.2) * (p.widths + _SOFTMAX_COST) / 2
    return schedule(strategy, cycles, settings)


def few_queries(p: Attention) -> str | None:
    """The legality of `decode`."""
    return None if p.queries <= _MOST_QUERIES else f"there are more than {_MOST_QUERIES} queries"


def _even_part(n: int, most: int) -> int:
    return cdiv(n, cdiv(n, most)) if n else 1


def decode(p: Attention, settings: Settings) -> Schedule:
    """One task takes all the queries of a key head, and a share of its keys."""
    most_rows = TARGET.registers // 4
    queries = _even_part(p.queries, most_rows)
    heads = _even_part(p.group, most_rows // queries)
    rows, lanes = heads * queries, native_lanes(p.element)
    whole = p.v.shape[-1] // lanes  # vectors in a value; what the tile leaves over is slower
    fitting = (n for n in (8, 4, 3) if n <= vectors_beside(rows) and whole % n <= whole // 8)
    vectors = next(fitting, 2)
    same = p.k.element == p.v.element
    tile = Tile(p.element, p.k.element if same else p.element, rows, vectors)
    strategy = Strategy(
        p,
        attend_decode,
        tile,
        tile,
        panel_rows=rows,
        panel_heads=heads,
        panel_queries=queries,
        transposed=False,
        cache_element=tile.b_element,
        query_block=settings.layout.get("attention", "query_block", 64),
        key_block=settings.layout.get("attention", "key_block", _DECODE_KEYS),
        split_keys=256,
    )
    cycles = cdiv(p.widths, lanes) * (0.7 + 0.6 * rows) + 5 * rows
    return schedule(strategy, cycles, settings)


def naive(p: Attention, settings: Settings) -> Schedule:
    """Every query reads all of its keys and values again."""
    tile = Tile(p.element, p.element, 1, 1, width=1)
    strategy = Strategy(
        p,
        attend_naive,
        tile,
        tile,
        panel_rows=1,
        panel_heads=1,
        panel_queries=1,
        transposed=False,
        cache_element=p.element,
        query_block=1,
        key_block=_NAIVE_KEYS,
        split_keys=0,
        stretch_keys=_NAIVE_KEYS,  # it adds each key straight to the state
    )
    return schedule(strategy, 100 + 2 * p.widths, settings)


ALGORITHMS = (
    Algorithm("flash", flash),
    Algorithm("decode", decode, legal=few_queries, reproducible=False),
    Algorithm("naive", naive, reproducible=False),
)
