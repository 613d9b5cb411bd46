"""Planning `winograd`: its tile size and blocks, their workspace and cost, and its two passes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cpukernels.dispatch.algorithm import Hosted, Run, Schedule, function_of
from cpukernels.dispatch.cost import L2_BYTES, MEMORY_BYTES
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import smaller
from cpukernels.jit.compiled import Static
from cpukernels.loops.staging import Arena, Buffer, Staged, odd_lines
from cpukernels.loops.tasks import even_block
from cpukernels.ops.conv.microkernel import Stencil, convolve_tiles
from cpukernels.ops.conv.offsets import OffsetAxis, tables_bytes, two_tables
from cpukernels.ops.conv.patch import converting
from cpukernels.ops.conv.plan import copy_cycles, exceeds, shrunk_block, tile_cycles, tile_for
from cpukernels.ops.conv.problem import Convolution, Index, Tensor, strides_of, tensor
from cpukernels.ops.conv.weights import (
    BIAS,
    FORM,
    MARKS,
    OUT,
    RESIDUAL,
    WEIGHT,
    Form,
    Panels,
    X,
    packing_cycles,
    with_form,
)
from cpukernels.ops.conv.winograd.driver import (
    WeightParameters,
    WinogradParameters,
    convolve_winograd,
    transform_weights,
)
from cpukernels.ops.conv.winograd.guard import SourceTypes, sum_windows
from cpukernels.ops.conv.winograd.scheme import Scheme
from cpukernels.ops.conv.winograd.transforms import input_tiles, output_tiles
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.ops.matmul.plan import remembered
from cpukernels.ops.move.contiguous import through_copies
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.launch import Marks, arguments, sequence, temporary
from cpukernels.runtime.machine import machine
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import TARGET, cdiv, round_up

_LARGEST_WORKSPACE = 3 << 20  # for each thread, unless a single row of the register tile needs more
_RUN_BYTES = 256  # a few cache lines
_DIRECT_KC = 1024  # products of a sum in one block of the second pass


def small_square_kernel(p: Convolution) -> str | None:
    """`winograd` is legal for 3 by 3 or 2 by 2 taps at a stride of 1."""
    if [axis.taps for axis in p.axes[2:]] not in ([3, 3], [2, 2]):
        return "the kernel's last two axes are neither 3 by 3 nor 2 by 2"
    if any(axis.stride > 1 for axis in p.axes[2:]):
        return "the stride along the last two axes is not 1"
    if any(axis.dilation > axis.outputs for axis in p.axes[2:]):
        return "the dilation is larger than the output"
    return None


def winograd(p: Convolution, settings: Settings) -> Schedule:
    """Choose tiles of 4 by 4 or 6 by 6 inputs. The larger save more, but have larger weights."""
    nominal = remembered(_best, p, settings)
    b = _resized(nominal, p)
    m, mr, nr = b.scheme.m, b.tile.mr, b.tile.nr
    layout = {"mr": mr, "nr": nr, "mc": b.mc * m * m, "kc": b.kc, "nc": b.nc, "outputs": f"{m}x{m}"}
    tasks = p.groups * cdiv(b.tiles, mr) * cdiv(p.filters, nr)
    bind = functools.partial(_bind, nominal, p)
    return Schedule(nominal.cycles(1), bind, b.workspace, tasks, layout)


@dataclass(frozen=True)
class Blocking:
    """A tile size, and the blocks of a task."""

    p: Convolution
    scheme: Scheme
    tile: Tile  # of the registers; all other tiles here are Winograd's
    mc: int  # tiles
    kc: int
    nc: int

    @property
    def k(self) -> int:
        return self.p.channels * self.p.axes[1].taps

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """The tiles down and across a plane."""
        return tuple(cdiv(a.outputs, a.dilation * self.scheme.m) for a in self.p.axes[2:])

    @cached_property
    def tiles(self) -> int:
        n, depth, height, width = self.p.axes
        return n.outputs * depth.outputs * height.dilation * width.dilation * math.prod(self.grid)

    @cached_property
    def sharing(self) -> int:
        """The groups in a task: enough to touch a run of each pixel, which gains 20% or more."""
        p = self.p
        fitting = _RUN_BYTES // (max(p.channels, p.filters) * p.size)
        return min(max(fitting, 1), p.groups) if self.nc == p.filters else 1

    @cached_property
    def block(self) -> int:
        """The filters that are multiplied before their outputs are written: such a run."""
        return round_up(min(_RUN_BYTES // self.p.size, self.sharing * self.nc), self.tile.nr)

    @cached_property
    def statistics(self) -> tuple[int, ...]:
        """The offsets of the three parts of the guard's statistics, behind `u`, and of the end."""
        p, panels = self.p, cdiv(self.p.filters, self.tile.nr)
        u = p.groups * panels * self.tile.nr * self.scheme.n**2 * self.k
        counts = u, p.groups * p.filters, panels * p.groups * p.channels, 1
        return tuple(itertools.accumulate(count * p.size for count in counts))

    def is_ready(self, operand: Tensor) -> bool:
        """Tell whether the transforms can use an operand where it lies."""
        return operand.element == self.p.element and operand.strides.c == operand.size

    @cached_property
    def buffers(self) -> tuple[int, int, list[Buffer], int]:
        """The bytes of zeros; the norms' offset; v, the sums and two buffers; and all the bytes."""
        p, m, n, arena, buffers = self.p, self.scheme.m, self.scheme.n, Arena(), []
        zeros = max(self.sharing * p.channels, self.block) * p.size
        _, sink, norms = arena.take(zeros), arena.take(zeros), arena.take(self.mc * p.size)
        for row in (odd_lines(self.sharing * self.k * p.size), odd_lines(self.block * p.size)):
            element = odd_lines(self.mc * row)
            buffers.append(Buffer(arena.take(n * n * element), row, element))
        columns = smaller(self.mc, self.grid[1]) * m + n - m
        for operand, rows, count in ((p.x, n, self.sharing * p.channels), (p.out, m, self.block)):
            pixel = odd_lines(count * p.size)
            offset = arena.take(0 if self.is_ready(operand) else rows * columns * pixel)
            buffers.append(Buffer(offset, columns * pixel, pixel))
        return sink, norms, buffers, arena.nbytes

    @cached_property
    def forms_bytes(self) -> int:
        """The temporaries of a weight that is not packed."""
        panels = Panels(self.p, self.tile.nr).workspace
        return panels and panels + self.statistics[-1]

    @cached_property
    def workspace(self) -> Workspace:
        offsets = self.mc * self.scheme.m**2 + self.p.k  # of the second pass, which has more
        return Workspace(self.buffers[-1], self.forms_bytes + tables_bytes(offsets))

    def _moving_cycles(self) -> float:
        """Estimate a task's transforms, and the copies around them."""
        p, n, m, lanes = self.p, self.scheme.n, self.scheme.m, self.scheme.lanes
        channels, filters = self.sharing * p.channels, self.sharing * self.nc
        vectors = cdiv(channels, lanes) * p.axes[1].taps + cdiv(filters, lanes)
        cycles = self.mc * n * n * (vectors * 5 + 3.0)
        width, buffer = min(self.mc, self.grid[1]) * m, Index(0, 0, 0, 1 << 20, p.size)
        for x, rows, count in ((p.x, n, self.sharing * self.k), (p.out, m, filters)):
            if not self.is_ready(x):
                cycles += copy_cycles(self.mc * m * rows, width, count, x.strides, buffer, p.size)
        return cycles

    def cycles(self, threads: int) -> float:
        """Estimate the time until the last thread finishes."""
        p, products, l2 = self.p, self.sharing * self.scheme.n**2, machine().l2
        u, panels = products * self.k * self.nc * p.size, cdiv(self.nc, self.tile.nr)
        product = tile_cycles(Stencil(self.tile, "filters"), self.mc, self.nc, self.k) + 20 * panels
        product *= 1 + 3 / self.k  # a short sum hides none of its stores
        multiplying = products * product + u / L2_BYTES  # the first pass over a panel waits for L2
        # L2 starts to lose what it holds when it is some 60% full.
        held = self.workspace.per_thread
        lost = 1 if self.statistics[0] > l2 else min(max((held + u) / l2 - 0.6, 0) * 2, 1)
        refetched = u * lost + held * min(max(held / l2 - 0.6, 0), 1) * (panels + 1)
        reading = refetched / (1.2 * MEMORY_BYTES)  # mostly from L3, which is a little quicker
        waiting = 0.8 * reading * min(reading / multiplying, 1)
        task = self._moving_cycles() + multiplying + waiting + 500
        tasks = cdiv(p.groups, self.sharing) * cdiv(p.filters, self.nc) * cdiv(self.tiles, self.mc)
        packing = packing_cycles(p, 2 * self.forms_bytes)
        return cdiv(tasks, threads) * task + packing + 3000


def _best(p: Convolution, settings: Settings) -> Blocking:
    def ranking(b: Blocking) -> tuple[Any, ...]:
        large = b.workspace.per_thread > _LARGEST_WORKSPACE and b.mc > b.tile.mr
        return exceeds(b.workspace, settings), large, b.cycles(1), b.mc

    return min(_blockings(p, settings), key=ranking)


def _resized(b: Blocking, p: Convolution) -> Blocking:
    """Even out a nominal blocking's tasks over the exact tiles."""
    tiles = replace(b, p=p).tiles
    return replace(b, p=p, mc=shrunk_block(tiles, cdiv(b.tiles, b.mc), b.mc, b.tile.m_edge.mr))


def _blockings(p: Convolution, settings: Settings) -> Iterator[Blocking]:
    """List the candidates. More tiles in a task read the weights less often, but crowd L2."""
    layout, tile, k = settings.layout, tile_for(p, settings, p.filters), p.channels * p.axes[1].taps
    kc = min(layout.get("conv", "kc", even_block(k, 512)), k)
    nc = min(round_up(layout.get("conv", "nc", p.filters), tile.nr), p.filters)
    for n in (4, 6):
        b = Blocking(p, Scheme(p.element, n, p.axes[3].taps), tile, 1, kc, nc)
        wanted = [rows * tile.mr for rows in (1, 2, 3, 4, 6, 9, 16)]
        if pixels := layout.get("conv", "mc"):
            wanted = [cdiv(pixels, b.scheme.m**2)]
        for mc in {min(even_block(b.tiles, x, min(x, tile.m_edge.mr)), b.tiles) for x in wanted}:
            yield replace(b, mc=mc)


@functools.lru_cache(maxsize=1024)
def _for_threads(b: Blocking, threads: int) -> Blocking:
    """Make more tasks. Fewer tiles in each reread the weights; fewer filters redo transforms."""
    count, mr, nr = cdiv(b.tiles, b.mc), b.tile.m_edge.mr, b.tile.nr
    downs = (round_up(count, cdiv(threads, across)) for across in (1, 2, 4, 8, threads))
    heights = {min(round_up(cdiv(b.tiles, n), mr), b.mc) for n in downs}
    widths = {min(round_up(cdiv(b.nc, n), nr), b.nc) for n in (1, 2, 4, 8, threads)}
    if b.sharing > 1:  # the guard sees these groups as one, so they must stay together
        widths = {b.nc}
    cuts = (replace(b, mc=mc, nc=nc) for mc in heights for nc in widths)
    return b if threads == 1 else min(cuts, key=lambda each: each.cycles(threads))


def _bind(nominal: Blocking, p: Convolution, threads: int) -> Run:
    """Join the passes in Python, so that only data that need the second one pay to compile it."""
    cut = _for_threads(nominal, threads)
    b, nr = _resized(cut, p), cut.tile.nr
    sizes = p.groups, cdiv(p.filters, nr), p.filters, p.channels, p.axes[1].taps, nr
    statistics = tuple(x // p.size for x in b.statistics)
    parameters = WeightParameters(Static(b.scheme), *sizes, statistics)
    transform = transform_weights.bind(parameters, (p.element, p.element), threads)
    panels = Panels(p, nr).form(threads)
    (source, target), between = arguments(2), temporary(panels.nbytes)
    steps = sequence(panels.build.on(source, between), transform.on(between, target))
    u = Form((b.scheme, p.groups, nr), b.statistics[-1], steps)
    count = b.tiles * cdiv(p.groups, b.sharing)
    return Hosted(_run_passes, _bind_pass(b, u, threads), count, (cut, p, threads))


def _run_passes(first: Callable[..., None], count: int, plan: Any, *arrays: Any) -> None:
    (cut, p, threads), (x, weight, bias, residual, out) = plan, arrays
    in_place = residual is not None and np.may_share_memory(residual, out)
    saved = residual.copy("K") if in_place else residual
    marks = np.zeros(count, np.uint8).view(Marks)
    first(x, weight, bias, residual, out, marks)
    if np.count_nonzero(marks) or TARGET.compiles_only:  # a wheel brings both passes
        if in_place:  # the copy may have other strides
            rank, last = weight.ndim - 2, p.channel_axis == -1
            operand = tensor(p.residual.element, saved.shape, saved.strides, rank, last)
            p = p._replace(residual=operand)
        _second_pass(cut, p, threads)(x, weight, bias, saved, out, marks)


@functools.lru_cache(maxsize=1024)
def _second_pass(cut: Blocking, p: Convolution, threads: int) -> Callable[..., None]:
    b = replace(_resized(cut, p), scheme=cut.scheme._replace(direct=True))
    return function_of(_bind_pass(b, Panels(p, b.tile.nr).form(threads), threads))


def _bind_pass(b: Blocking, form: Form, threads: int) -> Run:
    """Make a run on (x, weight, bias, residual, out, marks)."""
    p, scheme, (zeros, norms, (v, sums, inputs, outputs), nbytes) = b.p, b.scheme, b.buffers

    def staged(operand: Tensor | None, buffer: Buffer, *, writes: bool = False) -> Staged:
        _, _, h, w, _ = strides_of(operand)
        steps = h * p.axes[2].dilation, w * p.axes[3].dilation
        if operand is None or b.is_ready(operand):
            return Staged(*steps)
        kinds = (p.element, operand.element) if writes else (operand.element, p.element)
        return Staged(*steps, converting(*kinds), buffer)

    # The offsets in `v` of the products' rows, and of the items of k.
    tiles, channels = OffsetAxis(b.mc, v.row_stride), OffsetAxis(p.channels, p.size)
    depths = OffsetAxis(p.axes[1].taps, b.sharing * p.channels * p.size)
    rows, items, products = [tiles], [depths, channels], (False, scheme.n**2, 1, b.k, b.kc)
    if scheme.direct:
        steps = scheme.n * v.column_stride, v.column_stride  # between the pixels of a tile
        rows = [tiles, *(OffsetAxis(scheme.m, step) for step in steps)]
        items = [channels, depths, *(OffsetAxis(scheme.taps, step) for step in steps)]
        products = True, 1, scheme.m**2, p.k, _DIRECT_KC
        sums = Buffer(sums.offset, scheme.m**2 * sums.row_stride, sums.row_stride)
    sizes = p.axes, p.groups, p.channels, p.filters, p.size, scheme.m, scheme.n, *b.grid, b.tiles
    blocks = b.mc, b.nc, b.sharing, b.block, b.tile.nr, *products
    operands = staged(p.x, inputs), staged(p.residual, outputs), staged(p.out, outputs, writes=True)
    routines = (
        input_tiles.of(scheme._replace(masked=p.channels % scheme.lanes > 0)),
        convolve_tiles.of(Stencil(b.tile, "filters")),
        output_tiles.of(scheme._replace(masked=p.filters % scheme.lanes > 0)),
        sum_windows.of(SourceTypes(scheme._replace(direct=False), p.x.element, p.weight.element)),
        *activation_code(p.activation, p.element),
    )
    arrays = b.statistics[:3], p.weight.strides, p.strides, *operands, zeros, norms, v, sums
    parameters = WinogradParameters._make([*sizes, *blocks, *arrays, *routines])
    run = convolve_winograd.bind(parameters, ["uint8"] * 8, threads, Workspace(nbytes))
    fill, tables = two_tables(rows, items)
    run = sequence(fill, run.on(tables, X, WEIGHT, FORM, BIAS, RESIDUAL, OUT, MARKS))
    run = through_copies(run, p.copies, threads)
    # In the first pass, a weight that is not finite marks every tile.
    return with_form(p, run, form, threads, checks=scheme.direct)
