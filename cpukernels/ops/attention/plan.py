"""Attention as the algorithms see it, and how a strategy gets its cost, tasks and workspace."""

import functools
import math
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import L2_BYTES, MEMORY_BYTES, coarse
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import value_of
from cpukernels.jit.compiled import Routine, Static
from cpukernels.loops.copy import Conversion, CopyBlock, convert_block
from cpukernels.loops.matrix import Operand
from cpukernels.loops.staging import Arena, Buffer, Staged
from cpukernels.ops.attention.driver import (
    AttentionParameters,
    CacheLayout,
    Scoring,
    Splits,
    parallel_attention,
)
from cpukernels.ops.attention.growing import Strided
from cpukernels.ops.attention.pages import Paging, check_table
from cpukernels.ops.attention.softmax import STATISTICS, Attend
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.runtime.arrays import Array, Result, broadcast_strides
from cpukernels.runtime.launch import Launch, Slot, Table, sequence, temporary
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import CACHE_LINE, ELEMENTS, cdiv, round_up, size_of

CYCLES_PER_BYTE = (1 / L2_BYTES + 1 / MEMORY_BYTES) / 2  # a cache may lie in either
_ENOUGH_TASKS = 32  # a context is split until there are this many, whatever the thread count
_TASK_CYCLES = 400


class PageTable(NamedTuple):
    """The arrays that locate a paged cache. The first axis of `k` and `v` then runs over pages."""

    paging: Paging
    entries: Strided
    lengths: Strided


class Attention(NamedTuple):
    """`softmax(scores(q, k) + mask) @ v`. The last query's position is the last key's."""

    results: tuple[Result, ...]
    scoring: Scoring
    keys: int
    capacity: int  # the `bucket` of the keys, from which all choices are made
    q: Strided
    k: Strided
    v: Strided
    out: Strided
    mask: Strided | None = None
    q_rotary: Strided | None = None  # further columns of `q` and `k`, which MLA stores apart
    k_rotary: Strided | None = None
    table: PageTable | None = None
    statistics: Strided | None = None  # a further result: each query's row sum and row max
    exotic: bool = False

    @property
    def arrays(self) -> tuple[Strided | None, ...]:
        """The arrays in the kernel's order."""
        inputs = self.q, self.q_rotary, self.k, self.k_rotary, self.v, self.mask
        return *inputs, self.out, self.statistics

    @property
    def element(self) -> str:
        """The type of the arithmetic."""
        return ELEMENTS[self.out.element].register

    @property
    def hiding(self) -> float:
        """The entry of the mask that hides a key: see `BlockMask`."""
        return math.nan if self.mask is None else 0.0 if self.mask.element == "bool" else -math.inf

    @property
    def scale(self) -> Any:
        depth = self.widths - self.v.shape[-1]
        return max(depth, 1) ** -0.5 if self.scoring.scale is None else self.scoring.scale

    @property
    def items(self) -> int:
        return math.prod(self.out.shape[:-3])

    @property
    def kv_heads(self) -> int:
        return (1, *self.k.shape)[-3]

    @property
    def group(self) -> int:
        """The query heads for each key head."""
        return (1, *self.q.shape)[-3] // max(self.kv_heads, 1)

    @property
    def queries(self) -> int:
        return self.q.shape[-2]

    @property
    def widths(self) -> int:
        """The multiplications for each pair of a query and a key."""
        return sum(x.shape[-1] for x in (self.k, self.k_rotary, self.v) if x)

    @property
    def key_bytes(self) -> int:
        """The bytes of one key with its value."""
        return sum(x.shape[-1] * size_of(x.element) for x in (self.k, self.k_rotary, self.v) if x)

    @property
    def typical_keys(self) -> int:
        """Give the length that costs assume: one in the middle of those that the plan serves."""
        return max(self.capacity * 3 // 4, min(coarse(self.queries), self.capacity))

    def reach(self, keys: int) -> int:
        """Count how many of so many keys some query can see."""
        return min(keys, self.queries + self.scoring.left)

    def pairs(self, queries: int, keys: int) -> int:
        """Count the pairs of a query and a key within the window, in one head."""

        def at_most(distance: int) -> int:
            """Pairs whose key lies at most so far after the query: a sum of clamped ramps."""
            ends = keys + distance, keys + distance - queries
            ramps = (max(n, 0) * (n + 1) - max(n - keys, 0) * (n - keys + 1) for n in ends)
            return (next(ramps) - next(ramps)) // 2

        return at_most(self.scoring.right) - at_most(-self.scoring.left - 1)

    @property
    def flops(self) -> int:
        pairs = self.pairs(value_of(self.queries), value_of(self.keys))  # only `explain` asks
        return 2 * self.items * self.kv_heads * self.group * pairs * self.widths

    @property
    def bytes(self) -> int:
        keys = min(value_of(self.keys), value_of(self.queries) + self.scoring.left)
        cache = self.items * self.kv_heads * keys * self.key_bytes
        return cache + sum(x.nbytes for x in (self.q, self.out, self.mask) if x)


class Strategy(NamedTuple):
    """One way through the loops of `driver.py`: a step's routine, its panels, and cache blocks."""

    problem: Attention
    routine: Routine[Attend]
    tiles: tuple[Tile, Tile]  # for a full panel, and for a last one that has fewer queries
    panel_heads: int
    panel_queries: int
    query_block: int
    key_block: int
    split_keys: int = 0  # the fewest that are worth a task of their own; 0 forbids splitting
    stretch_keys: int = 1024  # about ten blocks, whose sums lose little more than 1 eps
    transposed: bool = False  # whether the panel's matrices have contiguous columns, and not rows

    @property
    def panel_rows(self) -> int:
        """The rows that the routine computes: at least heads times queries."""
        return self.tiles[0].nr if self.transposed else self.tiles[0].mr

    @property
    def panels(self) -> int:
        """The panels of one key head."""
        p = self.problem
        return cdiv(p.group, self.panel_heads) * cdiv(p.queries, self.panel_queries)

    @property
    def task_panels(self) -> int:
        return max(min(self.query_block // self.panel_rows, self.panels), 1)

    @property
    def splits(self) -> int:
        """The most splits that a sequence gets."""
        p = self.problem
        tasks = p.items * p.kv_heads * (self.panels if self.transposed else 1)
        worthwhile = p.reach(p.capacity) // self.split_keys if self.split_keys else 1
        return max(min(worthwhile, _ENOUGH_TASKS // max(tasks, 1)), 1)

    def converts(self, cache: Strided) -> bool:
        """Whether each block of these keys or values goes through the workspace."""
        return not (cache.element == self.tiles[0].b_element and cache.has_contiguous_rows)


def schedule(s: Strategy, cycles: float, settings: Settings) -> Schedule:
    """Hand a strategy to dispatch. `cycles` is what one key costs a panel.

    Only the block of queries shrinks to meet `workspace_limit`, so that no result changes.
    """
    p, limit = s.problem, settings.workspace_limit
    while limit is not None and s.task_panels > 1 and _parameters(s)[1].total(1) > limit:
        s = s._replace(query_block=s.task_panels // 2 * s.panel_rows)
    blocks = s.panels if s.transposed else cdiv(s.panels, s.task_panels)
    layout = {
        "mr": s.tiles[0].mr,
        "nr": s.tiles[0].nr,
        "query_block": s.task_panels * s.panel_rows,
        "key_block": s.key_block,
        "splits": s.splits,
        "cache_in_place": not (s.converts(p.k) or s.converts(p.v)),
    }
    tasks = p.items * p.kv_heads * blocks * s.splits
    return Schedule(_cost(s, cycles), functools.partial(_bind, s), _parameters(s)[1], tasks, layout)


def _cost(s: Strategy, cycles: float) -> float:
    p, length, queries = s.problem, s.problem.typical_keys, coarse(s.problem.queries)
    keys = min(p.pairs(queries, length) / max(queries, 1) + coarse(s.panel_queries) / 2, length)
    converting = sum(s.converts(cache) for cache in (p.k, p.v)) * p.widths / 8
    reading = p.reach(length) * (p.key_bytes * CYCLES_PER_BYTE + converting)
    passes = cdiv(s.panels, s.task_panels)
    ends = s.panel_rows * p.widths * (1 if s.transposed else 0.5)  # queries in and totals out
    steps = s.panels * (keys * cycles + ends)
    return p.items * p.kv_heads * (steps + passes * (reading + _TASK_CYCLES))


def _in_lines(count: int, element: str) -> int:
    """Round a number of elements up to whole cache lines, and so to whole vectors."""
    return round_up(max(count, 1), CACHE_LINE // size_of(element))


def copy_from(source: Strided | None, target: str) -> CopyBlock:
    """Name the routine that converts an array, or the null one if it is absent."""
    if source is None:
        return CopyBlock()
    return convert_block.of(Conversion(source.element.replace("bool", "uint8"), target))


def _parameters(s: Strategy) -> tuple[AttentionParameters, Workspace]:
    """Carve up a task's workspace, and fill in the kernel's parameters. This compiles nothing."""
    p, rows, arena = s.problem, s.panel_rows, Arena()
    element, size, block = p.element, size_of(p.element), min(s.key_block, p.capacity)
    value_depth, stretch = p.v.shape[-1], round_up(s.stretch_keys, s.key_block)
    depth, state_width = p.widths - value_depth, value_depth + STATISTICS

    def cells(columns: int) -> int:
        return rows * (columns if s.transposed else _in_lines(columns, element))

    def panel_matrix(columns: int) -> Buffer:
        strides = (size, rows * size) if s.transposed else (cells(columns) // rows * size, size)
        return Buffer(arena.take(cells(columns) * size), *strides)

    def step(tile: Tile) -> tuple[Attend, Buffer]:
        return s.routine.of(tile), q._replace(column_stride=tile.nr * size) if s.transposed else q

    def cache_layout(x: Strided | None) -> CacheLayout:
        staged, wanted = Staged(), s.tiles[0].b_element
        if x and s.converts(x):  # its strides are in the table of axes
            width = _in_lines(x.shape[-1], wanted)
            staged = arena.input(Operand(x.element, 0, 0), wanted, block, width, dense=True)
        return CacheLayout(x.shape[-1] if x else 0, arena.take(8 * block), staged)

    q, state = panel_matrix(depth), panel_matrix(state_width)
    grand = panel_matrix(state_width) if p.capacity > stretch else state
    panel_bytes = arena.nbytes
    arena.take((s.task_panels - 1) * panel_bytes)
    overhang = max(tile.mr for tile in s.tiles) * s.transposed  # of a block's last tile
    mask = panel_matrix(block) if p.mask else Buffer()  # a step reads on into the scores
    copies_state = s.splits > 1 or p.statistics
    splits = Splits(s.splits, s.split_keys, _in_lines(state_width, element) * size)
    parameters = AttentionParameters(
        element=Static(element),
        size=size,
        items=p.items,
        kv_heads=p.kv_heads,
        group=p.group,
        queries=p.queries,
        value_depth=value_depth,
        page_size=p.table.paging.page_size if p.table else 0,
        table_width=p.table.paging.width if p.table else 0,
        scoring=p.scoring._replace(scale=p.scale),
        hiding=p.hiding,
        panel_rows=rows,
        panel_heads=s.panel_heads,
        panel_queries=s.panel_queries,
        panels_across=cdiv(p.group, s.panel_heads),
        panels=s.panels,
        task_panels=s.task_panels,
        query_blocks=cdiv(s.panels, s.task_panels),
        key_block=s.key_block,
        stretch=stretch,
        splits=splits,
        panel_bytes=panel_bytes,
        query_cells=cells(depth),
        state=state,
        grand=grand,
        steps=tuple(map(step, s.tiles)),
        mask=mask,
        scores=panel_matrix(block + overhang),
        caches=tuple(map(cache_layout, (p.k, p.k_rotary, p.v))),
        copy_q=(copy_from(p.q, element), copy_from(p.q_rotary, element)),
        copy_mask=copy_from(p.mask, element),
        copy_state=convert_block.of(Conversion(element, element)) if copies_state else CopyBlock(),
        copy_out=convert_block.of(Conversion(element, p.out.element)),
    )
    states = p.items * p.kv_heads * p.group * p.queries * s.splits if s.splits > 1 else 0
    return parameters, Workspace(arena.nbytes, states * splits.row_stride)


def _axes_table(p: Attention) -> Table:
    """Lay out the arrays' strides as `Call.axes` describes."""
    rank = max(len(p.out.shape), 3)
    strides = [broadcast_strides(x.shape, x.strides, rank) if x else (0,) * rank for x in p.arrays]
    extents = (*p.out.shape[:-3], 0, p.keys, 0)  # the kernel's parameters have the others
    lines: list[Any] = list(zip(extents, *strides, strict=True))[::-1]
    pages = [0] * len(lines[0])
    if p.table:  # the caches' outermost axis is no batch
        is_cache = [False, *(x is p.k or x is p.v for x in p.arrays)]
        pages = [word * own for word, own in zip(lines[3], is_cache, strict=True)]
        lines[3] = [word - own for word, own in zip(lines[3], pages, strict=True)]
    lines.insert(3, pages)
    return len(lines), len(pages), *chain(*lines)


@functools.cache
def _positions(rows: int, element: str) -> Array:
    """Tabulate each row's query within a panel. Line `i` is for panels of `i + 1` queries."""
    return (np.arange(_in_lines(rows, element)) % np.arange(1, rows + 1)[:, None]).astype(element)


def _bind(s: Strategy, threads: int) -> Launch:
    """Make the launch, which takes the operator's arrays."""
    p, check, table = s.problem, None, None
    if p.table:
        table = temporary(p.table.paging.nbytes)
        check = check_table("paged_attention", "lengths", *p.table, table)
    if not p.out.nbytes:
        return sequence(check)
    if threads > 1 and s.transposed:  # several tasks a thread let fast cores make up for slow ones
        blocks = cdiv(4 * threads, p.items * p.kv_heads * s.splits)
        s = s._replace(query_block=min(s.task_panels, cdiv(s.panels, blocks)) * s.panel_rows)
    parameters, workspace = _parameters(s)
    positions = _positions(s.panel_rows, p.element)
    run = parallel_attention.bind(parameters, ("int64",) * 2 + ("uint8",) * 9, threads, workspace)
    constants = (
        _axes_table(p),
        table,
        Slot(positions).plus((s.panel_queries - 1) * positions.strides[0]),
    )
    return sequence(check, run.on(*constants, *(x.slot if x else None for x in p.arrays)))
