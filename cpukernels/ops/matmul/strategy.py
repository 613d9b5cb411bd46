"""A strategy is one way through `nest.py`. Here it gets its workspace, its tasks and its code."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Routine
from cpukernels.loops.copy import Conversion, convert_block
from cpukernels.loops.matrix import Operand
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.ops.matmul.nest import Access, Nest, run_nest
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.tile import Tile
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.workspace import ALIGNMENT, Workspace
from cpukernels.simd import CACHE_LINE, cdiv, round_up, size_of

_CLAIM = 16_000  # multiplications in the time that it takes to claim a task
_STAGE_BYTES = 1 << 20  # the most of C that a task sums in the workspace


class Strategy(NamedTuple):
    """A routine, cache blocks, and what is packed. A is packed anyway if it needs converting."""

    product: Product
    routine: Routine
    tile: Any  # the routine's compile-time value; has `mr` and `nr`
    mc: int
    kc: int
    nc: int
    pack_a: bool = False
    pack_b: bool = False
    reads_ahead: bool = False  # whether to prefetch B's next block
    aligns_b: bool = False  # whether to take the columns before B's first whole vector apart
    packers: Mapping[str, Routine] | None = None  # by operand, in place of `convert_block`
    a_row_bytes: int = 0  # what a packer needs for each row of A, if not that of kc elements

    @property
    def staged(self) -> bool:
        return not is_ready(self.product.c, self.product.element)

    @property
    def task_columns(self) -> int:
        """The most columns that a task may have."""
        p, size = self.product, size_of(self.product.element)
        if self.staged or _converts_bias(p):
            return min(max(_STAGE_BYTES // (self.mc * size * self.nc), 1) * self.nc, p.n)
        return p.n


def is_ready(operand: Operand, element: str) -> bool:
    """Whether the tile can load this operand's rows as they are."""
    return operand.element == element and operand.has_contiguous_rows


def _converts_bias(p: Product) -> bool:
    if p.bias is None:
        return False
    return p.bias.element != p.element or p.bias.column_stride not in (0, p.bias.size)


def even_block(n: int, most: int, multiple: int = 1) -> int:
    """A block size near `most` that cuts `n` into equal parts, so that no last one is a sliver."""
    n, most = max(n, 1), max(most, 1)
    return round_up(cdiv(n, cdiv(n, round_up(most, multiple))), multiple)


def odd_lines(nbytes: int) -> int:
    """An odd number of cache lines: rows that far apart fall into different sets of any cache."""
    return (cdiv(nbytes, CACHE_LINE) | 1) * CACHE_LINE


def _copies(s: Strategy) -> dict[str, tuple[int, int, int]]:
    """Bytes, row stride and column stride of each operand's copy in the workspace."""
    p, size, copies = s.product, size_of(s.product.element), {}
    rows, columns = min(s.mc, p.m), s.task_columns
    if s.pack_a:
        stride = odd_lines(s.a_row_bytes or s.kc * size)
        copies["a"] = rows * stride, stride, size
    if s.pack_b:
        copies["b"] = s.kc * s.nc * size, s.tile.nr * size, s.kc * size
    if s.staged:
        copies["c"] = rows * odd_lines(columns * size), odd_lines(columns * size), size
    if p.bias and _converts_bias(p):
        copies["bias"] = (rows * size, size, 0) if p.swapped else (columns * size, 0, size)
    return copies


def _workspace(s: Strategy) -> int:
    return sum(round_up(nbytes, ALIGNMENT) + ALIGNMENT for nbytes, *_ in _copies(s).values())


def fitted(s: Strategy, settings: Settings) -> Strategy:
    """With A converted, blocks no larger than the product, and `workspace_limit` met if it can be.

    Only `mc` and `nc` shrink to meet the limit, so that it does not change the order of summation.
    """
    p, (mr, nr) = s.product, (s.tile.mr, s.tile.nr)
    cells = _STAGE_BYTES // size_of(p.element)
    if s.staged and min(s.mc, p.m) * min(s.nc, p.n) > cells:
        nc = min(s.nc, p.n, max(cells // min(s.mc, p.m), 512))
        s = s._replace(mc=min(s.mc, cells // nc), nc=nc)
    s = s._replace(
        mc=even_block(p.m, s.mc, mr),
        kc=max(min(s.kc, p.k), 1),
        nc=even_block(p.n, s.nc, nr),
        pack_a=s.pack_a or p.a.element != p.element,
    )
    if isinstance(s.tile, Tile):
        in_panels = s.pack_b or (p.panel == nr and p.b.row_stride == nr * p.b.size)
        dense = s.pack_a or p.a.has_contiguous_rows
        s = s._replace(tile=s.tile._replace(dense=dense, in_panels=in_panels))
    limit = math.inf if settings.workspace_limit is None else settings.workspace_limit
    while limit < math.inf and _workspace(s) > limit and (s.mc > mr or s.nc > nr):
        if s.nc == nr or (s.mc > max(s.nc, mr) and (s.pack_a or s.staged)):
            s = s._replace(mc=round_up(s.mc // 2, mr))
        else:
            s = s._replace(nc=round_up(s.nc // 2, nr))
    return s


def _cut(s: Strategy, threads: int) -> tuple[int, int, int]:
    """The items, rows and columns of a task."""
    p, (mr, nr) = s.product, (s.tile.mr, s.tile.nr)
    items, rows, columns = max(p.items, 1), s.mc, round_up(max(s.task_columns, 1), nr)
    if threads == 1:
        return items, rows, columns
    if items >= 4 * threads:  # several tasks a thread let fast cores make up for slow ones
        return cdiv(items, 8 * threads), rows, columns

    def slowest_thread(grid: tuple[int, int]) -> float:
        """Its multiplications for each step of k, with some 48 more for each element it packs.

        Cores differ in speed, so the others wait for about a sixth of its last task, unless there
        are so few rows that memory sets the pace.
        """
        height, width = grid
        tasks = items * cdiv(p.m, height) * cdiv(p.n, width)
        width += 8 * nr * s.aligns_b  # each row of B starts a new stream, and has two ragged ends
        fetching = 48 * (width + height * s.pack_a) + 8 * height * cdiv(width, s.nc)
        return (cdiv(tasks, threads) + (p.m > 2) / 6) * (height * width + fetching + _CLAIM / s.kc)

    def sizes(n: int, most: int, multiple: int) -> set[int]:
        fewest = cdiv(n, most)
        counts = range(fewest, fewest + 4 * threads, cdiv(threads, 4))
        return {round_up(cdiv(n, count), multiple) for count in counts}

    grids = ((h, w) for h in sizes(p.m, rows, mr) for w in sizes(p.n, columns, nr))
    return 1, *min(grids, key=slowest_thread)


def _accesses(s: Strategy, alignment: int) -> dict[str, Access]:
    p, copies, accesses, offset = s.product, _copies(s), {}, 0
    for name in ("a", "b", "c", "bias", "residual"):
        operand: Operand | None = getattr(p, name)
        accesses[name] = access = Access(*operand[1:]) if operand else Access()
        if operand and name in copies:
            nbytes, *strides = copies[name]
            kinds = (p.element, operand.element) if name == "c" else (operand.element, p.element)
            routine = (s.packers or {}).get(name, convert_block).address(Conversion(*kinds))
            start = offset + alignment % ALIGNMENT  # aligned to that, and no better
            accesses[name] = Access(*access[:2], routine, start, *strides)
            offset += round_up(nbytes, ALIGNMENT) + ALIGNMENT
    if p.residual and not is_ready(p.residual, p.element):
        routine = convert_block.address(Conversion(p.residual.element, p.element))
        accesses["residual"] = accesses["residual"]._replace(copy=routine)
    return accesses


def _ahead(s: Strategy, rows: int, columns: int) -> tuple[int, int, int]:
    """A pace at which the next block of B has just arrived when this one is done."""
    b, tiles = s.product.b, cdiv(rows, s.tile.mr) * cdiv(columns, s.tile.nr)
    step = cdiv(columns * b.size, tiles) if s.reads_ahead else 0
    if s.product.panel or b.row_stride == columns * b.size:
        return 1 << 62, 0, step
    # A row that starts within a cache line touches one more.
    width, stride = (columns, b.row_stride) if b.has_contiguous_rows else (s.kc, b.column_stride)
    return width * b.size + CACHE_LINE, stride, step + cdiv(step * CACHE_LINE, width * b.size)


def bind(s: Strategy, settings: Settings, threads: int, last_k: int | None = None) -> Launch:
    """A function of (a, b, bias, residual, c)."""
    p = s.product
    if not p.items * p.m * p.n:
        return lambda *arrays: None
    items, rows, columns = _cut(s, threads)
    relu, activation = activation_code(p.activation, p.element)
    nest = Nest(
        m=p.m,
        n=p.n,
        k=p.k,
        last_k=p.k if last_k is None else last_k,
        items=p.items,
        axes=len(p.batch),
        swapped=p.swapped,
        task_items=items,
        task_rows=rows,
        task_columns=columns,
        row_tasks=cdiv(p.m, rows),
        column_tasks=cdiv(p.n, columns),
        kc=s.kc,
        nc=s.nc,
        nr=s.tile.nr,
        multiply=s.routine.address(s.tile),
        relu=relu,
        activation=activation,
        align=s.tile.lanes * p.b.size - 1 if s.aligns_b else 0,
        ahead=_ahead(s, min(rows, p.m), min(columns, s.nc)),
        **_accesses(s, settings.layout.get("matmul", "alignment")),
    )
    launch = run_nest.bind(nest, ("int64", *["uint8"] * 5), threads, Workspace(_workspace(s)))
    return functools.partial(launch, np.array(p.batch[::-1], np.int64))


def describe(s: Strategy) -> dict[str, Any]:
    """What `explain` shows of a strategy."""
    blocks = {"mr": s.tile.mr, "nr": s.tile.nr, "mc": s.mc, "kc": s.kc, "nc": s.nc}
    choices = {"pack_a": s.pack_a, "pack_b": s.pack_b, "transposed": s.product.swapped}
    return {"kernel": s.routine.function.__name__.removeprefix("multiply_"), **blocks, **choices}


def schedule(s: Strategy, cost: float, settings: Settings) -> Schedule:
    """Hand a strategy to dispatch."""
    p = s.product
    tasks = p.items * cdiv(p.m, s.tile.mr) * cdiv(p.n, s.tile.nr)
    launch = functools.partial(bind, s, settings)
    return Schedule(cost, launch, Workspace(_workspace(s)), tasks, describe(s))
