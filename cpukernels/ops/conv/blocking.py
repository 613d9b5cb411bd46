"""Cache blocks: from the layout, or else from the machine's caches; and the cut into tasks."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Routine
from cpukernels.loops.tasks import even_block
from cpukernels.ops.conv.cost import cycles
from cpukernels.ops.conv.problem import Convolution
from cpukernels.ops.conv.strategy import Strategy, bind
from cpukernels.ops.conv.tiles import Stencil, convolve_tiles
from cpukernels.ops.matmul.blocking import REPRODUCIBLE_KC
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.runtime.machine import machine
from cpukernels.simd import cdiv, native_lanes, round_up

_MOST_PIXELS = 16384  # in a box: this bounds the table of their offsets


def tile_for(p: Convolution, settings: Settings, columns: int) -> Tile:
    """The layout's tile; a narrower and taller one if half of it would hang over the edge."""
    layout, lanes = settings.layout, native_lanes(p.element)
    mr, vectors = layout.get("matmul", "mr"), layout.get("matmul", "nr_vectors")
    while vectors % 2 == 0 and columns <= vectors // 2 * lanes:
        mr, vectors = layout.get("matmul", "narrow_mr"), vectors // 2
    return Tile(p.element, p.element, mr, vectors)


def _flat_box(space: tuple[int, ...], mc: int, multiple: int) -> tuple[int, ...]:
    """About `mc` consecutive pixels: part of a row, whole rows, whole planes or whole items."""
    box: list[int] = []
    for extent in space[::-1]:
        box.insert(0, min(even_block(extent, mc, multiple if mc >= multiple else 1), extent))
        mc, multiple = mc // extent, 1
    return tuple(box)


def _box_of_rows(space: tuple[int, ...], mc: int, multiple: int) -> tuple[int, ...]:
    """Pieces of some 8 rows or more, so that the halo is a small part of a wide image's patch."""
    width = _flat_box(space, max(mc // 8, min(mc, 4 * multiple)), multiple)[3]
    return 1, 1, even_block(space[2], mc // width), width


def _multiples(s: Strategy) -> tuple[int, int, int]:
    """What a row's pixels, a block's filters and a block's groups should be multiples of."""
    mr, nr = s.stencil.tile.mr, s.stencil.tile.nr
    return {"filters": (mr, nr, 1), "pixels": (nr, mr, 1), "groups": (mr, 1, nr)}[s.stencil.across]


def _with_pixels(s: Strategy, mc: int) -> Strategy:
    shape = _box_of_rows if s.by_rows else _flat_box
    return replace(s, box=shape(s.p.space, max(mc, 1), _multiples(s)[0]))


def _shrunk(s: Strategy, limit: int, budget: int) -> Strategy:
    """With a workspace of at most `limit` bytes if it can be, and a box that fits `budget`.

    `kc` stays, so that a limit does not change the order of summation.
    """
    _, filters, groups = _multiples(s)
    mc = math.prod(s.box)
    while mc > 1 and s.workspace.per_thread > min(limit, budget):
        wanted = mc * min(limit, budget) // s.workspace.per_thread
        mc = max(min(wanted, mc * 7 // 8), mc // 4, 1)
        if mc < 4 * s.stencil.tile.nr and s.workspace.per_thread <= limit:
            break  # what remains is halo, as with a long kernel
        s = _with_pixels(s, mc)
    while s.workspace.per_thread > limit and (s.block_groups > groups or s.nc > filters):
        fewer = round_up(max(s.block_groups // 2, 1), groups)
        nc = round_up(max(s.nc // 2, 1), filters) if s.block_groups == 1 else s.nc
        s = replace(s, nc=nc, block_groups=min(fewer, s.block_groups))
    return s


def strategies(
    p: Convolution,
    settings: Settings,
    stencil: Stencil,
    k_block: int,
    *,
    budget: int = 0,
    routine: Routine = convolve_tiles,
) -> Iterator[Strategy]:
    """The ways to cut a problem into boxes, given the best length for a block of k.

    kc: the channels whose taps fill `k_block`. Small groups share a block.
    nc: the patch is gathered anew for each block of filters, so those are wide.
    mc: the patch and the box's sums share `budget` bytes, by default half of L2.
    """
    layout, budget = settings.layout, budget or min(machine().l2 // 2, 1 << 20)
    orders = {"pixels": [False], "groups": [True]}.get(stencil.across, [p.channels_last, True])
    s = Strategy(p, routine, stencil, p.space, False, 1, 1, 1, p.groups, orders[0])
    _, filters, groups = _multiples(s)
    channels = layout.get("conv", "kc", max(k_block // p.taps, 1))
    kc = layout.get("conv", "kc", even_block(p.channels, channels))
    kc = max(REPRODUCIBLE_KC // p.taps, 1) if settings.reproducible else kc
    outputs = layout.get("conv", "nc", 512)
    nc = min(even_block(p.filters, outputs, filters), p.filters)
    sharing = min(channels // p.channels, outputs // p.filters) if kc >= p.channels else 1
    if p.channels_last and stencil.across != "groups":  # so that a block is whole vectors of x
        whole = stencil.tile.lanes // math.gcd(stencil.tile.lanes, p.channels)
        groups = whole if 2 * sharing > whole and sharing > 1 else 1
    sharing = min(even_block(p.groups, sharing, groups), p.groups)
    s = replace(s, kc=min(kc, p.channels), nc=nc, block_groups=sharing)

    mc = layout.get("conv", "mc")
    fitting = min(budget // (sharing * (s.kc + nc) * p.size), _MOST_PIXELS)
    item = p.pixels // p.space[0]
    if s.across_pixels and item >= 2 * stencil.tile.nr:  # more items would add only waste
        fitting = min(fitting, item)
    limit = settings.workspace_limit
    limit = 1 << 62 if limit is None else limit - s.workspace.shared
    for last, by_rows in itertools.product(set(orders), {False, p.space[2] > 1}):
        sized = _with_pixels(replace(s, by_rows=by_rows, channels_last=last), mc or fitting)
        yield _shrunk(sized, limit, limit if mc else budget)


def _cuts(s: Strategy, parts: int) -> Iterator[Strategy]:
    """With more tasks along one axis: of the pixels, the filters or the groups."""
    p, (pixels, filters, _) = s.p, _multiples(s)
    axis = next((i for i, extent in enumerate(s.box) if extent > 1), 3)
    extent = cdiv(p.space[axis], s.boxes[axis] + parts)
    extent = min(round_up(extent, pixels if axis == 3 else 1), s.box[axis])
    yield replace(s, box=(*s.box[:axis], extent, *s.box[axis + 1 :]))
    if p.groups > s.block_groups:
        yield replace(s, task_groups=round_up(cdiv(p.groups, 1 + parts), s.block_groups))
    elif p.groups > 1:
        groups = min(round_up(cdiv(p.groups, 1 + parts), _multiples(s)[2]), p.groups)
        yield replace(s, task_groups=groups, block_groups=groups)
    else:
        yield replace(s, nc=min(round_up(cdiv(p.filters, s.boxes.c + parts), filters), s.nc))


def _for_threads(s: Strategy, threads: int) -> Strategy:
    """The cut with which the last thread finishes first."""
    if threads == 1 or s.tasks >= 8 * threads:
        return s
    extra = {1, 2, 3, *(n * threads - have for n in (1, 2) for have in (1, s.tasks))}
    cuts = (cut for parts in sorted(extra) if parts > 0 for cut in _cuts(s, parts))
    fitting = [s, *(cut for cut in cuts if cut.workspace.per_thread <= s.workspace.per_thread)]
    return min(fitting, key=lambda cut: cycles(cut, threads))


def cheapest(candidates: Iterable[Strategy], settings: Settings) -> Schedule:
    """The schedule of the cheapest strategy that meets `workspace_limit`."""
    limit = math.inf if settings.workspace_limit is None else settings.workspace_limit
    costs = [(s.workspace.total(1) > limit, cycles(s, 1), s) for s in candidates]
    _, cost, s = min(costs, key=lambda each: each[:2])
    tiles = cdiv(s.p.pixels * s.p.groups * s.p.filters, s.stencil.tile.mr * s.stencil.tile.nr)
    return Schedule(
        cost,
        lambda threads: bind(_for_threads(s, threads), threads),
        s.workspace,
        tiles,
        s.describe(),
    )
