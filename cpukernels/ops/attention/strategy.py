"""A strategy is one way through `nest.py`. Here it gets its workspace, its tasks and its code."""

import functools
import math
from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Routine, Static
from cpukernels.loops.copy import Conversion, convert_block
from cpukernels.ops.attention.launch import launch_for
from cpukernels.ops.attention.nest import run_nest
from cpukernels.ops.attention.parameters import Form, Nest, Room, Source, Splits
from cpukernels.ops.attention.problem import Attention, Operand
from cpukernels.ops.attention.step import STATISTICS
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import CACHE_LINE, cdiv, round_up, size_of

_ENOUGH_TASKS = 32  # a context is split until there are this many, whatever the thread count
_MEMORY_BYTES = 8  # a cycle, for a cache that may lie anywhere from L2 to memory
_TASK_CYCLES = 400
_ELEMENTS = ("int64", "uint8", "int64", *["uint8"] * 5)  # of the kernel's spans


class Strategy(NamedTuple):
    """A routine, the shape of its panels, and cache blocks."""

    problem: Attention
    routine: Routine
    tile: Tile
    last_tile: Tile  # for a last panel that has fewer queries
    panel_rows: int  # that the routine computes: at least heads times queries
    panel_heads: int
    panel_queries: int
    transposed: bool  # whether the panel's matrices have contiguous columns, and not rows
    cache_element: str  # in which the routine reads keys and values
    query_block: int
    key_block: int
    split_keys: int  # the fewest that are worth a task of their own; 0 forbids splitting
    stretch_keys: int = 1024  # about ten blocks, whose sums lose little more than 1 eps

    @property
    def stretch(self) -> int:
        return round_up(self.stretch_keys, self.key_block)

    @property
    def panels_across(self) -> int:
        return cdiv(self.problem.group, self.panel_heads)

    @property
    def panels(self) -> int:
        """Of one key head."""
        return self.panels_across * cdiv(self.problem.queries, self.panel_queries)

    @property
    def task_panels(self) -> int:
        return max(min(self.query_block // self.panel_rows, self.panels), 1)

    @property
    def splits(self) -> Splits:
        p = self.problem
        tasks = p.items * p.kv_heads * (self.panels if self.transposed else 1)
        worthwhile = p.reach(p.capacity) // self.split_keys if self.split_keys else 1
        most = max(min(worthwhile, _ENOUGH_TASKS // max(tasks, 1)), 1)
        return Splits(most, self.split_keys, _line(p.v.shape[-1] + STATISTICS, p.element))

    def converts(self, cache: Operand | None) -> bool:
        """Whether each block of these keys or values goes through the workspace."""
        ready = cache is None or (cache.element == self.cache_element and cache.has_contiguous_rows)
        return not ready


def _line(count: int, element: str) -> int:
    return round_up(max(count, 1) * size_of(element), CACHE_LINE)


class _Floor:
    """Hands out a task's workspace, in whole cache lines."""

    def __init__(self, s: Strategy) -> None:
        self.used, self._s = 0, s
        p, block = s.problem, min(s.key_block, s.problem.capacity)
        self.q = self._room(p.q.shape[-1], s.task_panels)
        self.state = self._room(p.v.shape[-1] + STATISTICS, s.task_panels)
        states = self.used - self.state.offset
        self.grand_totals = self._take(states * (p.capacity > s.stretch)) - self.state.offset
        overhang = max(s.tile.mr, s.last_tile.mr) * s.transposed  # of a block's last tile
        self.scores = self._room(block + overhang)
        self.positions = self._take(_line(s.panel_rows, p.element))
        # Without a mask, a step reads entries that it ignores.
        self.mask = self._room(block) if p.mask else Room(self.positions, 0, 0, 0)
        self._take(_line(s.panel_rows, p.element))  # and it reads a vector past the mask's end
        self.sources = tuple(self._source(cache, block) for cache in (p.k, p.rotary, p.v))

    def _take(self, nbytes: int) -> int:
        start, self.used = self.used, self.used + round_up(nbytes, CACHE_LINE)
        return start

    def _room(self, columns: int, count: int = 1) -> Room:
        rows, element = self._s.panel_rows, self._s.problem.element
        size = size_of(element)
        if self._s.transposed:
            nbytes, strides = _line(rows * columns, element), (size, rows * size)
        else:
            nbytes, strides = rows * _line(columns, element), (_line(columns, element), size)
        return Room(self._take(count * nbytes), nbytes, *strides)

    def _source(self, cache: Operand | None, block: int) -> Source:
        width, element = cache.shape[-1] if cache else 0, self._s.cache_element
        addresses, row = self._take(8 * block), _line(width, element)
        copies = self._take(block * row * self._s.converts(cache))
        return Source(width, addresses, 0, Room(copies, 0, row, size_of(element)))


def _workspace(s: Strategy) -> Workspace:
    p, splits = s.problem, s.splits
    states = p.items * p.heads * p.queries * splits.most if splits.most > 1 else 0
    return Workspace(_Floor(s).used, states * splits.row_stride)


def _copy(source: str, target: str) -> int:
    return convert_block.address(Conversion("uint8" if source == "bool" else source, target))


def _form(s: Strategy, tile: Tile, floor: _Floor) -> Form:
    rows, rooms = s.panel_rows, [floor.q, floor.state]
    if s.transposed:  # a narrower panel has shorter columns
        rows = tile.nr
        rooms = [room._replace(column_stride=rows * room.row_stride) for room in rooms]
    return Form(s.routine.address(tile), rows, *rooms)


def _nest(s: Strategy) -> Nest:
    p, floor, element = s.problem, _Floor(s), s.problem.element
    scale, softcap, left, right = p.scoring
    sources = tuple(
        source._replace(copy=_copy(cache.element, s.cache_element))
        if cache and s.converts(cache)
        else source
        for source, cache in zip(floor.sources, (p.k, p.rotary, p.v), strict=True)
    )
    return Nest(
        element=Static(element),
        size=size_of(element),
        axes=len(p.batch),
        items=p.items,
        kv_heads=p.kv_heads,
        group=p.group,
        queries=p.queries,
        depth=p.q.shape[-1],
        value_depth=p.v.shape[-1],
        page_size=p.page_size,
        scale=max(p.q.shape[-1], 1) ** -0.5 if scale is None else scale,
        softcap=softcap,
        left=left,
        right=right,
        hiding=math.nan if p.mask is None else 0.0 if p.mask.element == "bool" else -math.inf,
        panel_heads=s.panel_heads,
        panel_queries=s.panel_queries,
        panels_across=s.panels_across,
        panels=s.panels,
        task_panels=s.task_panels,
        query_blocks=cdiv(s.panels, s.task_panels),
        key_block=s.key_block,
        stretch=s.stretch,
        grand_totals=floor.grand_totals,
        splits=s.splits,
        forms=(_form(s, s.tile, floor), _form(s, s.last_tile, floor)),
        sources=sources,
        scores=floor.scores,
        mask=floor.mask,
        positions=floor.positions,
        copy_q=_copy(p.q.element, element),
        copy_mask=_copy(p.mask.element, element) if p.mask else 0,
        copy_state=_copy(element, element) if s.splits.most > 1 else 0,
        copy_out=_copy(element, p.out.element),
    )


def _bind(s: Strategy, threads: int) -> Launch:
    p = s.problem
    if not math.prod(p.out.shape):
        return launch_for(p, lambda *arrays: None)  # a page table is checked all the same
    if threads > 1 and s.transposed:  # several tasks a thread let fast cores make up for slow ones
        blocks = cdiv(4 * threads, p.items * p.kv_heads * s.splits.most)
        s = s._replace(query_block=min(s.task_panels, cdiv(s.panels, blocks)) * s.panel_rows)
    return launch_for(p, run_nest.bind(_nest(s), _ELEMENTS, threads, _workspace(s)))


def _cost(s: Strategy, cycles: float) -> float:
    p, length = s.problem, s.problem.typical_keys
    keys = min(p.pairs(length) / max(p.queries, 1) + s.panel_queries / 2, length)
    converting = sum(s.converts(cache) for cache in (p.k, p.v)) * p.widths / 8
    reading = p.reach(length) * (p.key_bytes / _MEMORY_BYTES + converting)
    passes = cdiv(s.panels, s.task_panels)
    ends = s.panel_rows * p.widths * (1 if s.transposed else 0.5)  # queries in and totals out
    steps = s.panels * (keys * cycles + ends)
    return p.items * p.kv_heads * (steps + passes * (reading + _TASK_CYCLES))


def schedule(s: Strategy, cycles: float, settings: Settings) -> Schedule:
    """Hand a strategy to dispatch. `cycles` is what one key costs a panel.

    Only the block of queries shrinks to meet `workspace_limit`, so that no result changes.
    """
    p, limit = s.problem, settings.workspace_limit
    while limit is not None and s.task_panels > 1 and _workspace(s).total(1) > limit:
        s = s._replace(query_block=s.task_panels // 2 * s.panel_rows)
    blocks = s.panels if s.transposed else cdiv(s.panels, s.task_panels)
    layout = {
        "mr": s.tile.mr,
        "nr": s.tile.nr,
        "query_block": s.task_panels * s.panel_rows,
        "key_block": s.key_block,
        "splits": s.splits.most,
        "cache_in_place": not (s.converts(p.k) or s.converts(p.v)),
    }
    tasks = p.items * p.kv_heads * blocks * s.splits.most
    return Schedule(_cost(s, cycles), functools.partial(_bind, s), _workspace(s), tasks, layout)
