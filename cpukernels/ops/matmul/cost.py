"""The cost model: cycles of one nominal core, with two FMA units and two load ports."""

from collections.abc import Iterable

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Operand
from cpukernels.ops.matmul.dots import Dots
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.strategy import Strategy, fitted, schedule
from cpukernels.ops.matmul.sweep import DEPTH, multiply_sweep
from cpukernels.ops.matmul.tile import Tile
from cpukernels.runtime.machine import machine
from cpukernels.simd import CACHE_LINE, CORE, cdiv, native_lanes, size_of
from cpukernels.simd.pages import PAGE

_FMA_LATENCY = 4
_INSTRUCTIONS = 3  # a cycle
_L2_BYTES = 32  # a cycle
_UNALIGNED_L2_BYTES = 26  # a cycle, where vectors straddle cache lines
MEMORY_BYTES = 5  # a cycle, from beyond L2
_CALL = 60  # of a routine


def orientations(p: Product) -> tuple[Product, ...]:
    """The product, and its transpose unless B's panels fix the orientation."""
    return (p,) if p.panel else (p, p.transposed())


def _step(rows: int, vectors: int, prefetches: int = 0) -> float:
    """One step of a tile: bound by the FMAs, all its instructions, or a sum's latency."""
    instructions = rows * vectors + rows + vectors + prefetches + 2
    return max(rows * vectors / 2, instructions / _INSTRUCTIONS, _FMA_LATENCY)


def _tile_cycles(s: Strategy, tile: Tile, blocks: int) -> float:
    p = s.product
    if s.routine is multiply_sweep:  # its tiles overlap, so that latency does not bind it
        return ((p.k + 2 * DEPTH) * (cdiv(p.n, tile.lanes) + 1) / 2 + p.k) * p.m
    tall, low = p.m // tile.mr, cdiv(p.m % tile.mr, tile.low.mr)
    wide, strips = p.n // tile.nr, cdiv(p.n % tile.nr, tile.lanes)
    shapes = (
        (tall * wide, tile.mr, tile.vectors),
        (low * wide, tile.low.mr, tile.vectors),
        (cdiv(p.m, tile.mr) * strips, tile.mr, 1),
    )
    ends = sum(count * (20 + 1.5 * rows * vectors) for count, rows, vectors in shapes)
    steps = sum(
        count * _step(rows, wide, wide * bool(tile.distance)) for count, rows, wide in shapes
    )
    return p.k * steps * _unpacked_slowdown(s) + blocks * ends


def _unpacked_slowdown(s: Strategy) -> float:
    """Reading a block in place is free only while it stays in L1."""
    p, l1, slowdown = s.product, machine().l1, 1.0
    if not (s.pack_b or p.panel or s.reads_ahead) and p.m > s.tile.mr:
        reused = (
            s.kc * abs(p.b.row_stride) if not s.tile.columns_first else s.kc * s.tile.nr * p.b.size
        )
        if reused > machine().l2 // 2:
            slowdown *= 2.0
        elif reused > l1:
            slowdown *= CORE.l2_slowdown
        else:  # most arrays start within a cache line, and so then does every load
            slowdown *= 1.04
    if not CORE.follows_many_rows and s.tile.distance and _defeats_prefetchers(s):
        slowdown *= 2.5
    if p.m == 1 < s.tile.mr and not (s.pack_b or p.panel) and p.k * p.n * p.b.size > l1:
        slowdown *= 2.0  # a lone row leaves the tile nothing to do while B arrives
    if not s.pack_a and not p.a.has_contiguous_rows and s.kc * abs(p.a.column_stride) > l1:
        slowdown *= 1.5
    return slowdown


def _dot_cycles(s: Strategy, dots: Dots, blocks: int) -> float:
    p = s.product
    tiles = cdiv(p.m, dots.mr) * cdiv(p.n, dots.nr)
    step = max(_step(dots.mr, dots.nr, dots.nr), dots.nr * CACHE_LINE / _L2_BYTES)
    size = size_of(p.element)
    if (min(p.m, s.mc) + dots.nr) * s.kc * size > machine().l1:  # A comes from L2 again and again
        step = max(step, (dots.mr + dots.nr) * dots.lanes * size / _UNALIGNED_L2_BYTES)
    return tiles * (cdiv(p.k, dots.lanes) * step + blocks * (30 + 4 * dots.mr * dots.nr))


def _copy_cycles(operand: Operand, rows: int, columns: int, element: str) -> float:
    lanes = min(native_lanes(element), 16)
    if operand.has_contiguous_rows:
        return rows * (2 + 2 * cdiv(columns, lanes))
    squares = (rows // lanes) * (columns // lanes) * lanes**2 * operand.has_contiguous_columns
    return squares * 8 / lanes + (rows * columns - squares) * 2


def _fetch_cycles(p: Product, nbytes: int) -> float:
    return nbytes / (MEMORY_BYTES if p.items * nbytes > machine().l2 // 2 else _L2_BYTES)


def _defeats_prefetchers(s: Strategy) -> bool:
    """The hardware follows some 32 streams, and each distant row of B is one."""
    if s.pack_b or s.product.panel or not isinstance(s.tile, Tile):
        return False
    if s.reads_ahead or (s.tile.distance and CORE.follows_many_rows):
        return False
    p = s.product
    once = p.m == s.tile.mr or p.m <= s.tile.low.mr
    if once and p.items * p.k * p.n * p.b.size <= machine().l2 // 2:  # L2 keeps up with one pass
        return False
    return s.kc > 32 and abs(p.b.row_stride) > PAGE // 4


def cycles(s: Strategy) -> float:
    """Copies take their time alone; what the tile reads in place arrives while it multiplies."""
    p, size = s.product, size_of(s.product.element)
    blocks, row_blocks = cdiv(max(p.k, 1), s.kc), cdiv(p.m, s.mc)
    multiplying = (_dot_cycles if isinstance(s.tile, Dots) else _tile_cycles)(s, s.tile, blocks)
    a, b = (
        _fetch_cycles(p, p.m * p.k * p.a.size),
        _fetch_cycles(p, p.k * p.n * p.b.size) * row_blocks,
    )
    copying, reading = 0.0, _fetch_cycles(p, p.m * p.n * size)
    if s.pack_a:
        packs = cdiv(p.n, max(s.task_columns, 1))
        copying += packs * (a + _copy_cycles(p.a, p.m, p.k, p.element) + blocks * _CALL)
    else:
        reading += a
    if s.pack_b:
        copying += row_blocks * _copy_cycles(p.b, p.k, p.n, p.element) + blocks * _CALL
    if s.pack_b and not s.reads_ahead:
        copying += b
    else:
        reading += b * (2 if _defeats_prefetchers(s) else 1)
    if s.staged:
        copying += _copy_cycles(p.c, p.m, p.n, p.element) + _CALL
    overlapped = max(multiplying, reading) + min(multiplying, reading) / 4
    return p.items * (copying + overlapped + blocks * _CALL)


def best(strategies: Iterable[Strategy], settings: Settings) -> tuple[Strategy, float]:
    """The cheapest strategy, fitted to its product, and its cost."""
    ready = (fitted(each, settings) for each in strategies)
    return min(((each, cycles(each)) for each in ready), key=lambda pair: pair[1])


def cheapest(strategies: Iterable[Strategy], settings: Settings) -> Schedule:
    """The schedule of the cheapest strategy."""
    return schedule(*best(strategies, settings), settings)
