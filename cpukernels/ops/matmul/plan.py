"""Planning a product: a strategy, its cost, and its parameters for `gemm.py`.

An algorithm proposes some strategies, and `best` fits each to the product and prices it. All of
that is done for the *nominal* product, whose sizes are rounded up, and is remembered. Only `bind`
sees the exact sizes and strides, so a recording of the plan is short and serves many shapes.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import CALL, fetch_cycles, rounded, tile_step
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Routine
from cpukernels.loops.axes import axes_table
from cpukernels.loops.copy import Conversion, CopyBlock, convert_block
from cpukernels.loops.matrix import Operand
from cpukernels.loops.staging import Arena, Buffer, Staged, odd_lines, unstaged
from cpukernels.loops.tasks import even_block, task_count, tiling
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.ops.matmul.blocking import depth
from cpukernels.ops.matmul.gemm import BatchParameters, Gemm, parallel_gemm
from cpukernels.ops.matmul.microkernel import MicroKernel, micro_kernel
from cpukernels.ops.matmul.pack import copy_panels, panel_strides
from cpukernels.ops.matmul.prefetch import ENDLESS
from cpukernels.ops.matmul.product import Product
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.machine import machine
from cpukernels.runtime.workspace import ALIGNMENT, Workspace
from cpukernels.simd import CACHE_LINE, CORE, cdiv, native_lanes, round_up, size_of
from cpukernels.simd.pages import PAGE

T = TypeVar("T")

_CLAIM = 16_000  # multiplications in the time that it takes to claim a task
_STAGE_BYTES = 1 << 20  # the most of C that a task sums in the workspace


class Variant(NamedTuple):
    """A micro-kernel with what goes with it. Its compile-time value has an `mr` and an `nr`."""

    name: str  # as `explain` shows it
    routine: Routine[MicroKernel]
    cycles: Any = None  # gives the cost of multiplying, as `tile_cycles` does
    all_rows: bool = False  # whether one call takes all rows of a block, and not only `mr`
    all_columns: bool = False
    pack_a: Any = convert_block  # like a `Routine[CopyBlock]`, it has `of`
    pack_b: Routine[CopyBlock] = copy_panels
    fetching: tuple[int, int] = (48, 48)  # an element of A and one of B, in multiplications


class Strategy(NamedTuple):
    """One way through the five loops. A is packed anyway if it needs converting."""

    product: Product
    variant: Variant
    tile: Any  # the micro-kernel's compile-time value
    mc: int
    kc: int
    nc: int
    pack_a: bool = False
    pack_b: bool = False
    reads_ahead: bool = False  # whether to prefetch B's next block
    aligns_b: bool = False  # whether to take the columns before B's first whole vector apart
    columns_first: bool = False  # whether each panel of B meets all of A's block before the next
    a_row_bytes: int = 0  # what packing needs for each row of A, if not that of kc elements

    @property
    def staged(self) -> bool:
        """Whether C is summed in the workspace."""
        return not self.product.c.is_ready(self.product.element)

    @property
    def task_columns(self) -> int:
        """The most columns that a task may have."""
        p, size = self.product, size_of(self.product.element)
        if self.staged or _converts_bias(p):
            return min(max(_STAGE_BYTES // (self.mc * size * self.nc), 1) * self.nc, p.n)
        return p.n


Priced = tuple[Strategy, float]  # fitted to its product, and with its cost


def _converts_bias(p: Product) -> bool:
    if p.bias is None:
        return False
    return p.bias.element != p.element or p.bias.column_stride not in (0, p.bias.size)


def fitted(s: Strategy, settings: Settings) -> Strategy:
    """Fit the blocks to the product, and to `workspace_limit` if that can be met.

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
    if s.variant is TILES:
        packed = s.pack_b or (p.panel == nr and p.b.row_stride == nr * p.b.size)
        tile = s.tile._replace(dense=s.pack_a or p.a.has_contiguous_rows, in_panels=packed)
        by_columns = tile.distance > 0 or settings.layout.get("matmul", "loop_order") == "jr_ir"
        s = s._replace(tile=tile, columns_first=by_columns)
    limit = math.inf if settings.workspace_limit is None else settings.workspace_limit
    while limit < math.inf and gemm_parameters(s)[1] > limit and (s.mc > mr or s.nc > nr):
        if s.nc == nr or (s.mc > max(s.nc, mr) and (s.pack_a or s.staged)):
            s = s._replace(mc=round_up(s.mc // 2, mr))
        else:
            s = s._replace(nc=round_up(s.nc // 2, nr))
    return s


# Costs


def tile_cycles(s: Strategy, blocks: int) -> float:
    """The cost of multiplying by a `Tile` and its edges."""
    p, tile = s.product, s.tile
    tall, low = p.m // tile.mr, cdiv(p.m % tile.mr, tile.m_edge.mr)
    wide, strips = p.n // tile.nr, cdiv(p.n % tile.nr, tile.lanes)
    shapes = (
        (tall * wide, tile.mr, tile.vectors),
        (low * wide, tile.m_edge.mr, tile.vectors),
        (cdiv(p.m, tile.mr) * strips, tile.mr, 1),
    )
    ends = sum(count * (20 + 1.5 * rows * vectors) for count, rows, vectors in shapes)
    ends += CALL * shapes[-1][0]  # a strip is too small to hide its call and its masks
    steps = sum(
        count * tile_step(rows, wide, wide * bool(tile.distance)) for count, rows, wide in shapes
    )
    return p.k * steps * _unpacked_slowdown(s) + blocks * ends


def _unpacked_slowdown(s: Strategy) -> float:
    """Reading a block in place is free only while it stays in L1."""
    p, l1, slowdown = s.product, machine().l1, 1.0
    if not (s.pack_b or p.panel or s.reads_ahead) and p.m > s.tile.mr:
        reused = s.kc * abs(p.b.row_stride) if not s.columns_first else s.kc * s.tile.nr * p.b.size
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


TILES = Variant("tiles", micro_kernel, tile_cycles)


def _copy_cycles(operand: Operand, rows: int, columns: int, element: str) -> float:
    lanes = min(native_lanes(element), 16)
    if operand.has_contiguous_rows:
        return rows * (2 + 2 * cdiv(columns, lanes))
    squares = (rows // lanes) * (columns // lanes) * lanes**2 * operand.has_contiguous_columns
    return squares * 8 / lanes + (rows * columns - squares) * 2


def _defeats_prefetchers(s: Strategy) -> bool:
    """Whether B is read along more distant rows at once than the hardware can follow."""
    if s.pack_b or s.product.panel or s.variant is not TILES:
        return False
    if s.reads_ahead or (s.tile.distance and CORE.follows_many_rows):
        return False
    p = s.product
    once = p.m == s.tile.mr or p.m <= s.tile.m_edge.mr
    if once and p.items * p.k * p.n * p.b.size <= machine().l2 // 2:  # L2 keeps up with one pass
        return False
    return s.kc > 32 and abs(p.b.row_stride) > PAGE // 4


def cycles(s: Strategy) -> float:
    """A strategy's cost. Copies take their time alone; what is read in place arrives meanwhile."""
    p, size = s.product, size_of(s.product.element)
    blocks, row_blocks = cdiv(max(p.k, 1), s.kc), cdiv(p.m, s.mc)
    multiplying = s.variant.cycles(s, blocks)
    sizes = p.m * p.k * p.a.size, p.k * p.n * p.b.size, p.m * p.n * size
    a, b, c = (fetch_cycles(nbytes, p.items * nbytes) for nbytes in sizes)
    copying, reading, b = 0.0, c, b * row_blocks
    if s.pack_a:
        packs = cdiv(p.n, max(s.task_columns, 1))
        copying += packs * (a + _copy_cycles(p.a, p.m, p.k, p.element) + blocks * CALL)
    else:
        reading += a
    if s.pack_b:
        copying += row_blocks * _copy_cycles(p.b, p.k, p.n, p.element) + blocks * CALL
    if s.pack_b and not s.reads_ahead:
        copying += b
    else:
        reading += b * (2 if _defeats_prefetchers(s) else 1)
    if s.staged:
        copying += _copy_cycles(p.c, p.m, p.n, p.element) + CALL
    overlapped = max(multiplying, reading) + min(multiplying, reading) / 4
    return p.items * (copying + overlapped + blocks * CALL)


def best(strategies: Iterable[Strategy], settings: Settings) -> Priced:
    """The cheapest strategy, fitted to its product, and its cost."""
    ready = (fitted(each, settings) for each in strategies)
    return min(((each, cycles(each)) for each in ready), key=lambda pair: pair[1])


def orientations(p: Product) -> tuple[Product, ...]:
    """The product, and its transpose unless B's panels fix the orientation."""
    return (p,) if p.panel else (p, p.transposed())


# From a strategy to a launch


def gemm_parameters(s: Strategy, alignment: int = 0) -> tuple[Gemm, int]:
    """The parameters of the five loops, and the bytes of workspace that they use."""
    p, size, arena = s.product, size_of(s.product.element), Arena()
    rows, columns, (mr, nr) = min(s.mc, p.m), s.task_columns, (s.tile.mr, s.tile.nr)

    def copied(x: Operand, routine: Any, nbytes: int, *strides: int) -> Staged:
        offset = arena.take(nbytes + ALIGNMENT) + alignment % ALIGNMENT  # aligned no better
        copy = routine.of(Conversion(x.element, p.element))
        return Staged(x.row_stride, x.column_stride, copy, Buffer(offset, *strides))

    a, b, c, bias, residual = map(unstaged, (p.a, p.b, p.c, p.bias, p.residual))
    if s.pack_a:
        stride = odd_lines(s.a_row_bytes or s.kc * size)
        a = copied(p.a, s.variant.pack_a, rows * stride, stride, size)
    if s.pack_b:
        b = copied(p.b, s.variant.pack_b, s.kc * s.nc * size, *panel_strides(s.kc, nr, size))
    if s.staged:
        c = arena.output(p.c, p.element, rows, columns)
    if p.bias and _converts_bias(p):
        line = (rows * size, size, 0) if p.swapped else (columns * size, 0, size)
        bias = copied(p.bias, convert_block, *line)
    if p.residual and not p.residual.is_ready(p.element):  # C is its buffer
        copy = convert_block.of(Conversion(p.residual.element, p.element))
        residual = residual._replace(copy=copy)
    nc = nr if s.columns_first and p.m > mr and not s.variant.all_columns else s.nc
    steps = ENDLESS if s.variant.all_rows else mr, ENDLESS if s.variant.all_columns else nr
    kernel = s.variant.routine.of(s.tile)
    return Gemm(s.mc, s.kc, nc, *steps, kernel, a, b, c, bias, residual), arena.nbytes


def _resized(s: Strategy, p: Product, settings: Settings) -> Strategy:
    """Even out a nominal strategy's blocks over the exact product. None of them grows."""
    p = p if p.swapped == s.product.swapped else p.transposed()
    kc = s.kc
    if s.variant is TILES:  # the others have blocks of k that suit their own loops
        kc = max(p.k, 1) if p.k <= kc else depth(p, settings, kc)
    mc, nc = even_block(p.m, s.mc, s.tile.mr), even_block(p.n, s.nc, s.tile.nr)
    return s._replace(product=p, mc=mc, kc=kc, nc=nc)


def _cut(s: Strategy, exact: Strategy, threads: int) -> tuple[int, int, int]:
    """The items, rows and columns of a task."""
    p, (mr, nr) = exact.product, (s.tile.mr, s.tile.nr)
    columns = round_up(s.task_columns, nr)
    if threads == 1:
        return p.items, round_up(p.m, mr), columns
    if p.items >= 4 * threads:
        return cdiv(p.items, task_count(threads)), exact.mc, columns
    down, across = _grid(s, rounded(cdiv(p.m, mr)) * mr, rounded(cdiv(p.n, nr)) * nr, threads)
    return 1, round_up(cdiv(p.m, down), mr), round_up(cdiv(p.n, across), nr)


@functools.lru_cache(maxsize=1024)
def _grid(s: Strategy, m: int, n: int, threads: int) -> tuple[int, int]:
    """How many tasks to make down and across an m by n result."""
    items, (mr, nr) = s.product.items, (s.tile.mr, s.tile.nr)

    def slowest_thread(grid: tuple[int, int]) -> float:
        """The slowest thread's multiplications a step of k, with more for each packed element.

        Cores differ in speed, so the others wait for about a sixth of its last task, unless there
        are so few rows that memory sets the pace.
        """
        height, width = grid
        tasks = items * cdiv(m, height) * cdiv(n, width)
        width += 8 * nr * s.aligns_b  # each row of B starts a new stream, and has two ragged ends
        of_a, of_b = s.variant.fetching
        fetching = of_a * height * s.pack_a + of_b * width + 8 * height * cdiv(width, s.nc)
        rounds = cdiv(tasks, threads) + (s.product.m > 2) / 6
        return rounds * (height * width + fetching + _CLAIM / s.kc)

    def sizes(n: int, most: int, multiple: int) -> set[int]:
        fewest = cdiv(n, most)
        counts = range(fewest, fewest + 4 * threads, cdiv(threads, 4))
        return {round_up(cdiv(n, count), multiple) for count in counts}

    widths = sizes(n, round_up(s.task_columns, nr), nr)
    height, width = min(((h, w) for h in sizes(m, s.mc, mr) for w in widths), key=slowest_thread)
    return cdiv(m, height), cdiv(n, width)


def lookahead_pace(s: Strategy, rows: int, columns: int) -> tuple[int, int, int]:
    """The pace at which the next block of B has just arrived when one of this size is done."""
    if not s.reads_ahead:
        return ENDLESS, 0, 0
    b, tiles = s.product.b, cdiv(rows, s.tile.mr) * cdiv(columns, s.tile.nr)
    step = cdiv(columns * b.size, tiles)
    if s.product.panel or b.row_stride == columns * b.size:
        return ENDLESS, 0, step
    # A row that starts within a cache line touches one more.
    width, stride = (columns, b.row_stride) if b.has_contiguous_rows else (s.kc, b.column_stride)
    return width * b.size + CACHE_LINE, stride, step + cdiv(step * CACHE_LINE, width * b.size)


def bind(
    s: Strategy, p: Product, settings: Settings, threads: int, last_k: int | None = None
) -> Launch:
    """Make the launch of a nominal strategy for `p`. It takes (a, b, bias, residual, c)."""
    if not p.items * p.m * p.n:
        return Launch()
    exact = _resized(s, p, settings)
    p, (g, nbytes) = exact.product, gemm_parameters(s, settings.layout.get("matmul", "alignment"))
    operands = {"a": p.a, "b": p.b, "c": p.c, "bias": p.bias, "residual": p.residual}
    staged: Any = {name: Staged(*x[1:], *getattr(g, name)[2:]) for name, x in operands.items() if x}
    nc = exact.nc if g.nc == s.nc else g.nc  # which is then one panel
    g = g._replace(mc=exact.mc, kc=exact.kc, nc=nc, **staged)
    items, rows, columns = _cut(s, exact, threads)
    relu, activation = activation_code(p.activation, p.element)
    parameters = BatchParameters(
        gemm=g,
        tasks=tiling(cdiv(p.items, items), p.m, p.n, rows, columns),
        items=p.items,
        task_items=items,
        k=p.k,
        last_k=p.k if last_k is None else last_k,
        relu=relu,
        activation=activation,
        align=s.tile.lanes * p.b.size - 1 if s.aligns_b else 0,
        pace=lookahead_pace(exact, min(rows, g.mc), min(columns, g.nc)),
    )
    launch = parallel_gemm.bind(parameters, ("int64", *["uint8"] * 5), threads, Workspace(nbytes))
    x, y, *others = arguments(5)
    return launch.on(axes_table(p.batch), *((y, x) if p.swapped else (x, y)), *others)


def describe(s: Strategy) -> dict[str, Any]:
    """What `explain` shows of a strategy."""
    blocks = {"mr": s.tile.mr, "nr": s.tile.nr, "mc": s.mc, "kc": s.kc, "nc": s.nc}
    choices = {"pack_a": s.pack_a, "pack_b": s.pack_b, "transposed": s.product.swapped}
    return {"kernel": s.variant.name, **blocks, **choices}


def layout_for(s: Strategy, p: Product, settings: Settings) -> dict[str, Any]:
    """Describe a nominal strategy as it would run `p`, if `explain` is asking."""
    return describe(_resized(s, p, settings) if settings.explaining else s)


@functools.lru_cache(maxsize=1024)
def _memory(_nominal: Hashable, _settings_key: str) -> dict[Any, Any]:
    return {}


def remembered(plan: Callable[..., T], p: Any, settings: Settings, *more: Any) -> T:
    """Give `plan(p.nominal, settings, *more)`, which is worked out once. Any problem will do."""
    memory, key = _memory(p.nominal, settings.key), (plan, *more)
    if key not in memory:
        memory[key] = plan(p.nominal, settings, *more)
    return memory[key]


def _proposal(
    p: Product, settings: Settings, propose: Callable[..., Priced], *more: Any
) -> tuple[Strategy, float, Workspace, int]:
    s, cost = propose(p, settings, *more)
    tasks = p.items * cdiv(s.product.m, s.tile.mr) * cdiv(s.product.n, s.tile.nr)
    return s, cost, Workspace(gemm_parameters(s)[1]), tasks


def schedule(
    propose: Callable[..., Priced], p: Product, settings: Settings, *more: Any
) -> Schedule:
    """Hand dispatch the strategy that `propose(p.nominal, settings, *more)` gives."""
    s, cost, workspace, tasks = remembered(_proposal, p, settings, propose, *more)
    launch = functools.partial(bind, s, p, settings)
    return Schedule(cost, launch, workspace, tasks, layout_for(s, p, settings))
