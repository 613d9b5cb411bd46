"""Planning for `driver.py`: the register tile, the cache blocks, their cost, and the tasks.

Strategies are listed, priced and cut for the nominal problem. `_resized` fits one to the exact.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from cpukernels.dispatch.algorithm import Run, Schedule
from cpukernels.dispatch.cost import CALL, MEMORY_BYTES, tile_step
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import smaller
from cpukernels.jit.compiled import Routine
from cpukernels.loops.axes import merge_axes
from cpukernels.loops.staging import Buffer, Staged, odd_lines
from cpukernels.loops.tasks import even_block, task_count
from cpukernels.ops.conv.driver import ConvParameters, convolve_boxes
from cpukernels.ops.conv.microkernel import MultiplyPatch, Stencil, convolve_tiles
from cpukernels.ops.conv.offsets import offset_count, tables_bytes, two_tables
from cpukernels.ops.conv.patch import (
    Patch,
    converting,
    copy_box,
    lay_out,
    pixel_offsets,
    smallest_axis,
    tap_offsets,
)
from cpukernels.ops.conv.problem import Convolution, Index, Tensor, index_of
from cpukernels.ops.conv.weights import (
    BIAS,
    FORM,
    OUT,
    RESIDUAL,
    Panels,
    X,
    packing_cycles,
    with_form,
)
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.ops.matmul.blocking import REPRODUCIBLE_KC
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.ops.matmul.plan import remembered
from cpukernels.ops.move.contiguous import through_copies
from cpukernels.runtime.arrays import c_strides
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.launch import sequence
from cpukernels.runtime.machine import machine
from cpukernels.runtime.workspace import ALIGNMENT, Workspace
from cpukernels.simd import CACHE_LINE, TARGET, cdiv, native_lanes, round_up

_MOST_PIXELS = 16384  # in a box: this bounds the table of their offsets
_STRADDLING = TARGET.vector_bytes / CACHE_LINE  # the share of unaligned vectors in two lines


def implicit(p: Convolution, settings: Settings) -> Schedule:
    """Put filters in the lanes. A panel of weights and the next one share a third of L2."""
    tile = tile_for(p, settings, p.filters)
    k_block = min(machine().l2 // 6 // (tile.nr * p.size), 1152)
    return cheapest(p, settings, strategies, Stencil(tile, "filters"), k_block)


def direct(p: Convolution, settings: Settings) -> Schedule:
    """Put pixels in the lanes. The inputs of a column of tiles stay in half of L1."""
    stencil = across_pixels(p, settings)
    row_bytes = (stencil.tile.nr + stencil.tile.lanes) * p.size
    k_block = machine().l1 // 2 // row_bytes * p.axes[3].taps
    return cheapest(p, settings, strategies, stencil, min(k_block, 1024))


def tile_for(p: Convolution, settings: Settings, columns: int) -> Tile:
    """Take the layout's tile, or a narrower and taller one if half would hang over the edge."""
    layout, lanes = settings.layout, native_lanes(p.element)
    mr, vectors = layout.get("matmul", "mr"), layout.get("matmul", "nr_vectors")
    while vectors % 2 == 0 and columns <= vectors // 2 * lanes:
        mr, vectors = layout.get("matmul", "narrow_mr"), vectors // 2
    return Tile(p.element, p.element, mr, vectors)


def across_pixels(p: Convolution, settings: Settings) -> Stencil:
    """Take the layout's tile, or a lower one that few filters fill."""
    tile = tile_for(p, settings, 1 << 30)
    if p.filters == 1:
        tile = tile._replace(mr=1, vectors=4)
    elif p.filters in (4, 8, 16) and tile.mr > 4:  # usual small groups, which gain 7 to 28%
        tile = tile._replace(mr=4)
    return Stencil(tile, "pixels")


@dataclass(frozen=True)
class Strategy:
    """One way through the driver: a task's share of the output, and its blocks of the input."""

    p: Convolution
    routine: Routine[MultiplyPatch]
    stencil: Stencil
    box: tuple[int, ...]  # n, d, h, w
    by_rows: bool  # if not, the box is whole along every axis after its first longer than 1
    kc: int  # channels of one group
    nc: int  # filters of one group
    block_groups: int
    task_groups: int
    channels_last: bool  # in the patch

    @property
    def across_pixels(self) -> bool:
        return self.stencil.across == "pixels"

    @property
    def multiples(self) -> tuple[int, int, int]:
        """What a row's pixels, a block's filters and a block's groups should be multiples of."""
        mr, nr, across = self.stencil.tile.mr, self.stencil.tile.nr, self.stencil.across
        return {"filters": (mr, nr, 1), "pixels": (nr, mr, 1), "groups": (mr, 1, nr)}[across]

    @cached_property
    def patch(self) -> Patch:
        p, pairs = self.p, zip(self.p.axes, self.box, strict=True)
        axes = [smallest_axis(*pair, neighbours=self.across_pixels) for pair in pairs]
        return lay_out(axes, self.box, self.block_groups * self.kc, p.size, self.channels_last)

    @property
    def patch_bytes(self) -> int:
        """The patch's bytes, and some more for the last vector to run over."""
        return round_up(self.patch.nbytes + CACHE_LINE, ALIGNMENT)

    @property
    def line(self) -> tuple[int, ...]:
        """The pixels that one call of the routine covers."""
        return (1, 1, 1, self.box[3]) if self.by_rows else self.box

    @cached_property
    def numbering(self) -> tuple[int, ...]:
        """The steps along each axis within a line. Vectors of pixels run on through the halo."""
        if self.by_rows:
            return 0, 0, 0, 1
        if self.across_pixels:
            return tuple(stride // self.p.size for stride in self.patch.strides[:4])
        return c_strides(self.box, 1)

    @cached_property
    def length(self) -> int:
        """The places in a line."""
        return 1 + sum((n - 1) * step for n, step in zip(self.box, self.numbering, strict=True))

    def in_place(self, tensor: Tensor | None) -> Staged | None:
        """Describe an operand of the output's shape, if the tile can use it where it lies."""
        if tensor is None or tensor.element != self.p.element:
            return None
        axes = merge_axes(self.line, tensor.strides[:4])
        pixels, (pixel_stride,) = axes[-1] if axes else (1, (tensor.size,))
        lane_stride = pixel_stride if self.across_pixels else tensor.strides.c
        usable = pixels == self.length and len(axes) <= 1 and lane_stride == tensor.size
        return Staged(pixel_stride, tensor.strides.c) if usable else None

    @cached_property
    def staged(self) -> bool:
        return self.in_place(self.p.out) is None

    @cached_property
    def sums(self) -> tuple[Buffer, Index, int]:
        """If the output is staged: the sums' buffer behind the patch, their strides and bytes."""
        size, filters = self.p.size, self.block_groups * self.nc
        steps = (0, 0, self.length, 1) if self.by_rows else self.numbering
        pixels = self.length * (self.box[2] if self.by_rows else 1)
        pixel, channel = odd_lines(filters * size), size
        if self.across_pixels:
            pixel, channel = size, odd_lines(pixels * size)
        strides = index_of([step * pixel for step in steps], channel)
        nbytes = max(pixels * pixel, filters * channel) * self.staged
        return Buffer(self.patch_bytes, pixel, channel), strides, nbytes

    @property
    def panels(self) -> Panels:
        """The form in which the tile reads the weight."""
        width = 1 if self.across_pixels else self.stencil.tile.nr
        return Panels(self.p, width, across_groups=self.stencil.across == "groups")

    @cached_property
    def workspace(self) -> Workspace:
        per_thread = round_up(self.patch_bytes + self.sums[2], ALIGNMENT)
        offsets = math.prod(self.tabulated) + self.kc * self.p.taps
        return Workspace(per_thread, self.panels.workspace + tables_bytes(offsets))

    @property
    def tabulated(self) -> tuple[int, ...]:
        """The pixels whose offsets the tile looks up."""
        return (1, 1, 1, 1) if self.across_pixels else self.line

    @property
    def boxes(self) -> Index:
        return Index(*map(cdiv, (*self.p.space, self.p.filters), (*self.box, self.nc)))

    @property
    def tasks(self) -> int:
        return math.prod(self.boxes) * cdiv(self.p.groups, self.task_groups)


def strategies(
    p: Convolution,
    settings: Settings,
    stencil: Stencil,
    k_block: int,
    budget: int = 0,
    routine: Routine[MultiplyPatch] = convolve_tiles,
) -> Iterator[Strategy]:
    """List the ways to cut a problem into boxes, given the best length for a block of k.

    kc: the channels whose taps fill `k_block`. Small groups share a block.
    nc: the patch is gathered anew for each block of filters, so those are wide.
    mc: the patch and the box's sums share `budget` bytes, by default half of L2.
    """
    layout, budget = settings.layout, budget or min(machine().l2 // 2, 1 << 20)
    orders = {"pixels": [False], "groups": [True]}.get(stencil.across, [p.channels_last, True])
    s = Strategy(p, routine, stencil, p.space, False, 1, 1, 1, p.groups, orders[0])
    _, filters, groups = s.multiples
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
    if s.across_pixels and item >= 2 * stencil.tile.nr:  # more items cost up to 23%
        fitting = min(fitting, item)
    limit = settings.workspace_limit
    limit = 1 << 62 if limit is None else limit
    for last, by_rows in itertools.product(set(orders), {False, p.space[2] > 1}):
        sized = _with_pixels(replace(s, by_rows=by_rows, channels_last=last), mc or fitting)
        yield _shrunk(sized, limit, limit if mc else budget)


def _with_pixels(s: Strategy, mc: int) -> Strategy:
    """Give a strategy a box of about `mc` pixels."""
    space, multiple, mc = s.p.space, s.multiples[0], max(mc, 1)
    if not s.by_rows:
        return replace(s, box=flat_box(space, mc, multiple))
    # Pieces of some 8 rows or more have little halo, which saves a tenth on a wide image.
    width = flat_box(space, max(mc // 8, min(mc, 4 * multiple)), multiple)[3]
    return replace(s, box=(1, 1, even_block(space[2], mc // width), width))


def flat_box(space: tuple[int, ...], mc: int, multiple: int) -> tuple[int, ...]:
    """Take about `mc` consecutive pixels: part of a row, or whole rows, planes or items."""
    box: list[int] = []
    for extent in space[::-1]:
        box.insert(0, min(even_block(extent, mc, multiple if mc >= multiple else 1), extent))
        mc, multiple = mc // extent, 1
    return tuple(box)


def _shrunk(s: Strategy, limit: int, budget: int) -> Strategy:
    """Shrink the box to fit `budget`, and the workspace to `limit` bytes if it can be.

    `kc` stays, so that a limit does not change the order of summation.
    """
    (_, filters, groups), mc = s.multiples, math.prod(s.box)
    while mc > 1 and s.workspace.per_thread > (room := min(limit - s.workspace.shared, budget)):
        wanted = mc * room // s.workspace.per_thread
        mc = max(min(wanted, mc * 7 // 8), mc // 4, 1)
        if mc < 4 * s.stencil.tile.nr and s.workspace.total(1) <= limit:
            break  # what remains is halo, as with a long kernel
        s = _with_pixels(s, mc)
    while s.workspace.total(1) > limit and (s.block_groups > groups or s.nc > filters):
        fewer = round_up(max(s.block_groups // 2, 1), groups)
        nc = round_up(max(s.nc // 2, 1), filters) if s.block_groups == 1 else s.nc
        s = replace(s, nc=nc, block_groups=min(fewer, s.block_groups))
    return s


def exceeds(workspace: Workspace, settings: Settings) -> bool:
    """Tell whether even one thread would pass `workspace_limit`."""
    return settings.workspace_limit is not None and workspace.total(1) > settings.workspace_limit


def cheapest(
    p: Convolution, settings: Settings, propose: Callable[..., Iterable[Strategy]], *more: Any
) -> Schedule:
    """Schedule the best of the strategies that `propose(p.nominal, settings, *more)` lists."""
    s, cost, cuts = remembered(_best, p, settings, propose, *more)
    exact, (tile, across), groups = _resized(s, p), s.stencil, s.block_groups

    def bind(threads: int) -> Run:
        cut = cuts.get(threads) or cuts.setdefault(threads, _for_threads(s, threads))
        cut = exact if cut is s else _resized(cut, p)
        return _bind(cut if cut.workspace.per_thread <= workspace.per_thread else exact, threads)

    tiles, workspace = cdiv(p.pixels * p.groups * p.filters, tile.mr * tile.nr), exact.workspace
    blocks = {"mc": math.prod(exact.box), "kc": groups * s.kc, "nc": groups * s.nc}
    layout = {"mr": tile.mr, "nr": tile.nr, **blocks, "lanes": across}
    return Schedule(cost, bind, workspace, tiles, layout)


def _best(
    p: Convolution, settings: Settings, propose: Callable[..., Iterable[Strategy]], *more: Any
) -> tuple[Strategy, float, dict[int, Strategy]]:
    """Give the cheapest that meets `workspace_limit`, its cost, and a place to keep its cuts."""
    candidates = propose(p, settings, *more)
    costs = [(exceeds(s.workspace, settings), _cycles(s, 1), s) for s in candidates]
    _, cost, s = min(costs, key=lambda each: each[:2])
    return s, cost, {}


def _resized(s: Strategy, p: Convolution) -> Strategy:
    """Even out a nominal strategy's boxes over the exact pixels. None of them grows."""
    sides = zip(p.space, s.boxes, s.box, (1, 1, 1, s.multiples[0]), strict=False)
    box = (shrunk_block(*each) for each in sides)
    return replace(s, p=p, box=tuple(box))


def shrunk_block(n: int, count: int, most: int, multiple: int) -> int:
    """Give the size, up to `most`, that cuts `n` into `count` equal blocks."""
    return 1 if most == 1 else smaller(round_up(cdiv(n, count), multiple), smaller(n, most))


def _for_threads(s: Strategy, threads: int) -> Strategy:
    """Choose the cut with which the last thread finishes first."""
    if s.tasks >= task_count(threads):
        return s
    extra = {1, 2, 3, *(n * threads - have for n in (1, 2) for have in (1, s.tasks))}
    cuts = (cut for parts in sorted(extra) if parts > 0 for cut in _cuts(s, parts))
    fitting = [s, *(cut for cut in cuts if cut.workspace.per_thread <= s.workspace.per_thread)]
    return min(fitting, key=lambda cut: _cycles(cut, threads))


def _cuts(s: Strategy, parts: int) -> Iterator[Strategy]:
    """Make more tasks along one axis: of the pixels, the filters or the groups."""
    p, (pixels, filters, groups) = s.p, s.multiples
    axis = next((i for i, extent in enumerate(s.box) if extent > 1), 3)
    extent = cdiv(p.space[axis], s.boxes[axis] + parts)
    extent = min(round_up(extent, pixels if axis == 3 else 1), s.box[axis])
    yield replace(s, box=(*s.box[:axis], extent, *s.box[axis + 1 :]))
    if p.groups > s.block_groups:
        yield replace(s, task_groups=round_up(cdiv(p.groups, 1 + parts), s.block_groups))
    elif p.groups > 1:
        groups = min(round_up(cdiv(p.groups, 1 + parts), groups), p.groups)
        yield replace(s, task_groups=groups, block_groups=groups)
    else:
        yield replace(s, nc=min(round_up(cdiv(p.filters, s.boxes.c + parts), filters), s.nc))


def _bind(s: Strategy, threads: int) -> Run:
    p, (buffer, sums, _) = s.p, s.sums
    out = s.in_place(p.out) or Staged(0, 0, converting(p.element, p.out.element), buffer)
    residual = None if s.staged else s.in_place(p.residual)
    if p.residual and not residual:
        residual = Staged(copy=converting(p.residual.element, p.element))
    pixels = pixel_offsets(s.patch, s.tabulated)
    relu, activation = activation_code(p.activation, p.element)
    parameters = ConvParameters(
        extents=index_of(p.space, p.filters),
        box=index_of(s.box, s.nc),
        boxes=s.boxes,
        groups=p.groups,
        task_groups=s.task_groups,
        block_groups=s.block_groups,
        channels=p.channels,
        kc=s.kc,
        taps=p.taps,
        by_rows=s.by_rows,
        numbering=index_of(s.numbering, 0),
        patch=s.patch,
        # Wasted lanes read cells that nothing fills, and a subnormal there would slow them down.
        cleared=s.patch_bytes * (s.across_pixels and s.staged),
        strides=p.strides,
        copy_box=copy_box.of(),
        convert_x=converting(p.x.element, p.element),
        residual=residual or Staged(),
        out=out,
        sums=sums,
        weights=s.panels.strides,
        taps_offset=8 * offset_count(pixels),
        multiply=s.routine.of(s.stencil),
        relu=relu,
        activation=activation,
    )
    run = convolve_boxes.bind(parameters, ["uint8"] * 6, threads, Workspace(s.workspace.per_thread))
    fill, tables = two_tables(pixels, tap_offsets(s.patch, p, s.kc))
    run = through_copies(run.on(tables, X, FORM, BIAS, RESIDUAL, OUT), p.copies, threads)
    return with_form(p, sequence(fill, run), s.panels.form(threads), threads)


# Costs, in the cycles of `dispatch.cost`.


def _cycles(s: Strategy, threads: int) -> float:
    """Estimate the time until the last thread finishes."""
    p, pixels, filters = s.p, math.prod(s.box), s.block_groups * s.nc
    box = _block_cycles(s) * p.channels / s.kc
    if s.staged:
        width = s.box[3] if s.across_pixels or s.by_rows else pixels
        box += copy_cycles(pixels, width, filters, s.sums[1], p.out.strides, p.size)
    # The last boxes along each axis are smaller, which helps only a thread that is alone.
    share = p.pixels * p.filters * p.groups / (pixels * filters)
    busiest = cdiv(s.tasks, threads) * cdiv(s.task_groups, s.block_groups)
    boxes = share if threads == 1 else busiest
    reading = boxes * filters * p.k * p.size * (p.weights * p.size > machine().l2 // 2)
    images = (p.bytes - p.weights * p.weight.size) * (p.bytes > machine().l2)
    gathering = images / threads / 2 / MEMORY_BYTES  # the copies overlap with no arithmetic
    # These corrections are fitted to the timings of `tools/check_choices.py`.
    if s.across_pixels and p.channels_last:  # the transposing copies overlap with the arithmetic
        box *= 1 - 0.2 * _STRADDLING
    elif s.across_pixels:
        box *= 1 + 12 / max(p.k, 36) if p.k < 128 else 1  # a short sum hides no unaligned stores
        if images:  # there are too many planes for the prefetchers
            reading += p.pixels * p.filters * p.groups * p.size / threads
    elif s.stencil.across == "filters":
        box *= 0.85
    overhead = packing_cycles(p, s.panels.workspace) + s.tasks * CALL / threads
    return overlapped(boxes * box, reading) + gathering + overhead


def _block_cycles(s: Strategy) -> float:
    """Estimate one box, in one block of groups and channels."""
    p, across, patch = s.p, s.stencil.across, s.patch
    length, k = s.length, s.kc * p.taps
    shapes = {"filters": (length, s.nc), "pixels": (s.nc, length)}
    m, n = shapes.get(across, (length, s.block_groups))
    line = tile_cycles(s.stencil, m, n, k) * (1 if across == "groups" else s.block_groups)
    if across == "filters" and not s.channels_last and s.kc >= 16:
        # Each row of taps then reads other cache lines, too many to stay in L1.
        line *= 1 + 0.4 * min(p.axes[3].stride / p.axes[3].taps, 1)
    cells = [axis.cells(n) for axis, n in zip(patch.axes, s.box, strict=True)]
    source = p.x.strides._replace(w=p.x.strides.w * patch.axes[3].step)
    channels = s.block_groups * s.kc
    run = copy_cycles(math.prod(cells), cells[3], channels, source, patch.strides, p.size)
    runs = math.prod(axis.runs for axis in patch.axes)
    return (line + CALL) * (s.box[2] if s.by_rows else 1) + runs * (run + 3 * CALL)


def tile_cycles(stencil: Stencil, m: int, n: int, k: int) -> float:
    """Estimate covering m rows by n columns, with the smaller tiles at the edges."""
    tile, across = stencil
    wide, narrow = n // tile.nr, cdiv(m, tile.mr) * cdiv(n % tile.nr, tile.lanes)
    shapes = (
        (m // tile.mr * wide, tile.mr, tile.vectors),
        (cdiv(m % tile.mr, tile.m_edge.mr) * wide, tile.m_edge.mr, tile.vectors),
        (narrow, tile.mr, 1),
    )
    masks = 40 * narrow  # the n edge's clamped rows and masked stores
    return masks + sum(n * (k * _step(across, r, v) + 20 + 1.5 * r * v) for n, r, v in shapes)


def _step(across: str, rows: int, vectors: int) -> float:
    """Estimate a step of k: the matmul's, unless the two load ports cannot keep up with that."""
    # A vector of pixels is seldom aligned: across two lines, it counts as five loads.
    loads = {"filters": rows + vectors, "pixels": rows + (1 + 4 * _STRADDLING) * vectors}
    count = loads.get(across, (rows + 1) * vectors * 2) + 1  # and one for the tap's offset
    # With one vector, each FMA has a load of its own.
    return max(tile_step(rows, vectors), count / 2 if vectors > 1 else rows + 1)


def copy_cycles(
    pixels: int, width: int, channels: int, source: Index, target: Index, size: int
) -> float:
    """Estimate copying a box whose rows hold `width` pixels."""
    lanes, both = native_lanes(f"float{8 * size}"), (source, target)
    last = [abs(each.c) < abs(each.w) and channels > 1 for each in both]
    if any(abs(x.c if inner else x.w) > size for x, inner in zip(both, last, strict=True)):
        return pixels * channels * (1.5 + 8 / width)  # one by one
    if last[0] != last[1]:  # in transposed squares
        return pixels / width * round_up(width, lanes) * round_up(channels, lanes) * 18 / lanes
    run = channels if last[0] else width
    return pixels * channels / run * (3 + 3 * cdiv(run, lanes))


def overlapped(computing: float, nbytes: float) -> float:
    """Estimate computing while bytes come from memory. Prefetching hides most of the shorter."""
    reading = nbytes / MEMORY_BYTES
    return max(computing, reading) + min(computing, reading) / 4
