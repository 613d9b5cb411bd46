"""`depthwise`: each channel has filters of its own, so no load serves more than one product.

What can be shared is an input among the taps that read it. Two kernels do so for the usual sizes.
They are unrolled for the size, and read `x` where it lies. All else goes through the patch,
which takes about twice as long.

`slide_strips` is for contiguous channels. The lanes are channels, and the tile is a few
neighbouring pixels of one row. Each input is loaded once for a row of taps:

    input     x0  x1  x2  x3  x4 ...
    sum 0     w0  w1  w2
    sum 1         w0  w1  w2
    sum 2             w0  w1  w2

`convolve_planes` is for contiguous rows. The lanes are neighbouring pixels, and the tile is one
vector of each of a few rows. A load that is shifted by a tap straddles two cache lines and so costs
double, but it serves a column of taps. Masks leave out the padding at the sides.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Run, Schedule
from cpukernels.dispatch.cost import FMAS
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.tasks import Tiling, block_count, block_of, even_block, tiling
from cpukernels.loops.vectors import AHEAD
from cpukernels.loops.window import WindowAxis
from cpukernels.ops.conv import plan
from cpukernels.ops.conv.microkernel import Stencil
from cpukernels.ops.conv.patch import clear
from cpukernels.ops.conv.problem import (
    Convolution,
    Index,
    Tensor,
    View,
    Views,
    moved,
    row_of,
    views,
)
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
from cpukernels.ops.matmul.microkernel import (
    NO_ACTIVATION,
    Accumulators,
    Activate,
    Epilogue,
    Tile,
    apply_epilogue,
    epilogue_at,
    load_row,
    zeros,
)
from cpukernels.ops.move.contiguous import Contiguous, Strided, through_copies
from cpukernels.runtime.arrays import c_strides
from cpukernels.runtime.kernel import Kernel, kernel
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import ALIGNMENT, Workspace
from cpukernels.simd import (
    TARGET,
    Span,
    address_of,
    advance,
    cast,
    cdiv,
    fma,
    inline,
    iota,
    load,
    maximum,
    minimum,
    native_lanes,
    prefetch,
    round_up,
    select,
    shuffle,
    span_at,
    traced,
    view,
)

_MOST_TRANSPOSED = 4 << 20  # bytes of an input and its result, whose copies stay in the caches
_STRIP_ROWS = 64  # at most, which bounds a strip's table
_PLANE_WIDTH = 1024  # outputs in a task's rows at most, which bounds its row of zeros
_PLANE_TASK = 16384  # outputs


class Unrolled(NamedTuple):
    """The register tile, and the taps and stride along w, fixed at compile time."""

    tile: Tile
    taps: int
    stride: int
    by_columns: bool = False  # the order in which `convolve_planes` takes the taps

    @property
    def cells(self) -> int:
        """The inputs that the tile reads, along the axis of its rows."""
        return (self.tile.mr - 1) * self.stride + self.taps


class DepthwiseParameters(NamedTuple):
    """Sizes, and strides in bytes, for either kernel."""

    unrolled: Static[Unrolled]
    axes: tuple[WindowAxis, ...]
    filters: int  # of each channel
    outputs: int  # filters in all
    task_filters: int
    tasks: Tiling  # of h by w; its items count n, d and the blocks of filters
    strides: tuple[Index, ...]
    zeros_bytes: int  # the workspace starts with zeros, which stand in for padding
    relu: int
    activation: Activate  # applied to whole rows, which is quicker than a vector at a time


@kernel
def slide_strips(
    team: Team, p: DepthwiseParameters, x: Span, w: Span, bias: Span, skip: Span, out: Span
) -> None:
    """Convolve contiguous channels, with the weights in panels of one vector."""
    parallel(team, block_count(p.tasks), _strip, (p, views(p.strides, (x, bias, skip, out)), w))


@inline
def _strip(index: int, blank: Span, p: DepthwiseParameters, a: Views, weights: Span) -> None:
    """Walk down a strip of the image, so that the rows that are read again are still in L1."""
    (_, depth, height, _), u, tile = p.axes, p.unrolled, p.unrolled.tile
    plane, h, w, rows, pixels = block_of(p.tasks, index)
    first = Index(plane // depth.outputs, plane % depth.outputs, h, w, 0)
    table = view(blank + p.zeros_bytes, "int64")
    clear(blank, p.zeros_bytes)
    _fill_table(p, a.x, first, rows, table, blank)
    residual, out, x = moved(a.residual, first), moved(a.out, first), a.x.strides

    for row in range(rows):
        result = row_of(out, row)
        epilogue = Epilogue(row_of(a.bias, 0), row_of(residual, row), p.relu, NO_ACTIVATION)
        cells = table + row * height.stride * u.cells
        # The next row to be read, found from a cell in the middle, which is seldom padding.
        middle = (u.cells + 1) // 2
        newest = cells[(height.taps - 1) * height.dilation * u.cells + middle]
        upcoming = span_at(newest) + (height.stride * x.h - middle * x.w)
        for c in range(0, p.outputs, tile.nr):
            live, sums = minimum(p.outputs - c, tile.nr), zeros(tile)
            _prefetch_column(upcoming + c * x.c, u.cells, x.w)
            _prefetch_column(at(result, 0, c) + out.strides.h, tile.mr, out.strides.w)
            for i in range(height.taps):
                taps = weights + (c * height.taps + i * tile.nr) * u.taps
                sums = _add_row(u, sums, cells + i * height.dilation * u.cells, c, taps, live)
            end = corner(result, 0, c)
            apply_epilogue(tile, sums, pixels, live, end, epilogue_at(epilogue, 0, c))
        if p.activation:
            p.activation(pixels, p.outputs, result)


@inline
def _fill_table(
    p: DepthwiseParameters, x: View, first: Index, rows: int, table: Span, blank: Span
) -> None:
    """Note the address of each input pixel of a strip, or of zeros where that is padding."""
    (_, depth, height, width), cells = p.axes, p.unrolled.cells
    top, left = first.h * height.stride - height.before, first.w * width.stride - width.before
    for i in range((rows - 1) * height.stride + (height.taps - 1) * height.dilation + 1):
        for j in range(cells):
            place = Index(first.n, first.d * depth.stride - depth.before, top + i, left + j, 0)
            inside = (0 <= place.h < height.inputs) & (0 <= place.w < width.inputs)
            table[i * cells + j] = address_of(moved(x, place).data if inside else blank)


@traced
def _add_row(
    u: Unrolled, sums: Accumulators, cells: Span, c: int, taps: Span, live: int
) -> Accumulators:
    """Add a row of taps. Each sum takes them from left to right, as in the other algorithms."""
    tile, totals = u.tile, [line[0] for line in sums]
    factors = [load_row(tile, taps + t * tile.nr, live)[0] for t in range(u.taps)]
    for j in range(u.cells):
        (x,) = load_row(tile, span_at(cells[j], tile.element) + c, live)
        for i in range(tile.mr):
            if 0 <= j - i * u.stride < u.taps:
                totals[i] = fma(x, factors[j - i * u.stride], totals[i])
    return tuple((total,) for total in totals)


@kernel
def convolve_planes(
    team: Team, p: DepthwiseParameters, x: Span, w: Span, bias: Span, skip: Span, out: Span
) -> None:
    """Convolve contiguous rows, with the weights as they come."""
    parallel(team, block_count(p.tasks), _planes, (p, views(p.strides, (x, bias, skip, out)), w))


@inline
def _planes(index: int, blank: Span, p: DepthwiseParameters, a: Views, weights: Span) -> None:
    item, h, w, rows, width = block_of(p.tasks, index)
    item, block = divmod(item, cdiv(p.outputs, p.task_filters))
    n, d = divmod(item, p.axes[1].outputs)
    clear(blank, p.zeros_bytes)
    for c in range(block * p.task_filters, minimum((block + 1) * p.task_filters, p.outputs)):
        for i in range(h, h + rows, p.unrolled.tile.mr):
            _band(p, a, weights, Index(n, d, i, w, c), width, blank)


@inline
def _band(
    p: DepthwiseParameters, a: Views, weights: Span, o: Index, width: int, blank: Span
) -> None:
    """Compute a row of tiles, whose first output is `o`."""
    (_, depth, down, across), u, tile = p.axes, p.unrolled, p.unrolled.tile
    top, left = o.h * u.stride - down.before, o.w * u.stride - across.before
    channel = o.c if p.filters == 1 else o.c // p.filters  # a small plane has no time to divide
    rows = minimum(down.outputs - o.h, tile.mr)
    plane = moved(a.x, Index(o.n, o.d * depth.stride - depth.before, 0, left, channel))
    starts, upcoming = _row_starts(p, plane, top, blank), row_of(plane, top + u.cells)
    taps, result = weights + o.c * u.taps * u.taps, _plane_at(a.out, o)
    epilogue = Epilogue(_plane_at(a.bias, o), _plane_at(a.residual, o), p.relu, NO_ACTIVATION)
    for j in range(0, width, tile.nr):
        first, end = j * u.stride, corner(result, 0, j)
        if width > tile.nr:
            _prefetch_column(at(upcoming, first, 0), tile.mr, plane.strides.h * u.stride)
            _prefetch_column(at(end, tile.mr, 0), tile.mr, end.row_stride)
        else:  # narrower rows are one stream, but masked loads and stores start no prefetcher
            _prefetch_column(at(upcoming, first, 0) + AHEAD, tile.mr, plane.strides.h * u.stride)
            _prefetch_column(at(end, 0, 0) + AHEAD, tile.mr, end.row_stride)
        sums = _sum_tile(u, starts, first, -left, across.inputs - left, taps)
        apply_epilogue(tile, sums, rows, width - j, end, epilogue_at(epilogue, 0, j))
    if p.activation:
        p.activation(rows, width, result)


@traced
def _plane_at(array: View, first: Index) -> Matrix:
    return Matrix(moved(array, first).data, array.strides.h, array.strides.w)


@traced
def _row_starts(p: DepthwiseParameters, plane: View, top: int, blank: Span) -> tuple[Span, ...]:
    rows, height = [top + i for i in range(p.unrolled.cells)], p.axes[2].inputs
    starts = (select((i >= 0) & (i < height), row_of(plane, i).data, blank) for i in rows)
    return tuple(view(start, p.unrolled.tile.element) for start in starts)


@traced
def _sum_tile(u: Unrolled, starts: Any, j: int, begin: int, end: int, taps: Span) -> Accumulators:
    """Sum the inputs from cell j of each row on. Those from `begin` up to `end` are no padding."""
    totals, wide = [line[0] for line in zeros(u.tile)], u.stride * u.tile.lanes
    low, high = (cast(minimum(maximum(x - j, 0), wide + u.taps), "int32") for x in (begin, end))
    places = (iota("int32", wide) + t for t in range(u.taps))
    masks = [(place >= low) & (place < high) for place in places]
    cells = itertools.product(range(u.cells), range(u.taps))
    for r, t in sorted(cells, key=lambda cell: cell[u.by_columns]):
        x = load(starts[r], j + t, masks[t], lanes=wide)
        x = shuffle(x, x, range(0, wide, u.stride))
        for i in range(u.tile.mr):
            if 0 <= r - i * u.stride < u.taps:
                totals[i] = fma(x, taps[(r - i * u.stride) * u.taps + t], totals[i])
    return tuple((total,) for total in totals)


@traced
def _prefetch_column(start: Span, count: int, stride: int) -> None:
    """Prefetch a line of each row. Without, an image beyond L2 takes up to four times as long."""
    for j in range(count):
        prefetch(advance(start, j * stride), 2)


def one_channel_a_group(p: Convolution) -> str | None:
    """`depthwise` is legal if each group has one input channel."""
    return None if p.channels == 1 else f"a group has {p.channels} input channels, not 1"


def depthwise(p: Convolution, settings: Settings) -> Schedule:
    """Choose a kernel that needs no patch if one suits, and else the cheaper use of the patch."""
    for way in (_by_strips, _by_transposing, _by_planes):
        if (schedule := way(p, settings)) and not plan.exceeds(schedule.workspace, settings):
            return schedule
    schedule = plan.cheapest(p, settings, _with_patch)
    # `direct` may run the same tile for all but the same cost. A tie goes to the smaller patch.
    return replace(schedule, cost=0.99 * schedule.cost)


def _with_patch(p: Convolution, settings: Settings) -> Iterator[plan.Strategy]:
    """Put pixels in the lanes, with as many planes in the patch as stay in L1; or channels."""
    l1 = machine().l1
    count = max(l1 // 3 // (p.pixels // p.space[0] * p.size), 1)
    yield from plan.strategies(p, settings, plan.across_pixels(p, settings), count * p.taps, l1)
    if p.filters == 1 and p.groups > 1:
        stencil = Stencil(plan.tile_for(p, settings, p.groups), "groups")
        yield from plan.strategies(p, settings, stencil, 256 * p.taps)


def _by_strips(p: Convolution, settings: Settings) -> Schedule | None:
    """Schedule `slide_strips`, if the kernel is small and the channels fill half a vector."""
    (items, depth, height, width), lanes = p.axes, native_lanes(p.element)
    small = width.taps in (3, 5, 7) and width.dilation == 1 and height.span <= _STRIP_ROWS
    small &= max(height.stride, width.stride) <= 2
    if not (small and _is_plain(p, "c") and p.filters == 1 and p.groups >= lanes // 2):
        return None
    mc, mr = settings.layout.get("conv", "mc"), _tile_length(width.outputs)
    tile = Tile(p.element, p.element, mr, 1, clamped=True, masked=p.groups % lanes > 0)
    u, panels = Unrolled(tile, width.taps, width.stride), Panels(p, lanes, across_groups=True)
    most = even_block(height.outputs, min(cdiv(mc, mr), _STRIP_ROWS) if mc else 16)
    blank = round_up(p.groups * p.size, ALIGNMENT)
    scratch = round_up(blank + 8 * u.cells * (most * height.stride + height.span), ALIGNMENT)
    planes, across = items.outputs * depth.outputs, cdiv(width.outputs, mr)

    def bind(threads: int) -> Run:
        rows = min(most, cdiv(height.outputs, cdiv(threads, planes * across)))
        tasks = tiling(planes, height.outputs, width.outputs, rows, mr)
        return _bind(slide_strips, panels, u, p.groups, tasks, blank, scratch, threads)

    strips, row = planes * across * height.outputs, max(mr * width.taps / FMAS, 1.5 * u.cells)
    computing = strips * (cdiv(p.groups, lanes) * (height.taps * row + 20) + 40)
    workspace = Workspace(scratch, panels.workspace)
    cost = _cycles(p, computing) + packing_cycles(p, workspace.shared)
    layout = {"mr": mr, "nr": lanes, "mc": most * mr, "lanes": "groups", "patch": False}
    return Schedule(cost, bind, workspace, strips, layout)


def _by_transposing(p: Convolution, settings: Settings) -> Schedule | None:
    """Schedule `slide_strips` on copies with the channels last, for rows of half a vector or less.

    Threads share out the items: within one, they would wait for each other's cache lines.
    """
    lanes, (items, _, height, width) = native_lanes(p.element), p.axes
    is_small = 2 * width.inputs <= lanes <= p.groups and height.inputs * width.inputs >= lanes
    is_few = items.inputs > 1 and p.bytes <= _MOST_TRANSPOSED
    if not (is_small and is_few and _is_plain(p, "w")) or p.residual:
        return None

    def turned(x: Tensor, pixels: Iterable[int], is_result: bool) -> tuple[Tensor, Contiguous]:
        shape, dtype = (*pixels, p.groups), np.dtype(p.element)
        dense = Strided(shape, c_strides(shape, p.size), dtype)
        copy = Contiguous(dense._replace(strides=x.strides), dense, is_result)
        return Tensor(p.element, Index(*dense.strides)), copy

    x, before = turned(p.x, (axis.inputs for axis in p.axes), False)
    out, after = turned(p.out, p.space, True)
    copies = before, *p.copies[1:3], None, after
    if not (schedule := _by_strips(p._replace(x=x, out=out, copies=copies), settings)):
        return None
    per_thread, shared = schedule.workspace
    workspace = Workspace(per_thread, shared + before.nbytes + after.nbytes)
    cost = schedule.cost + p.bytes / 8
    return replace(schedule, cost=cost, workspace=workspace, tasks=items.inputs)


def _by_planes(p: Convolution, settings: Settings) -> Schedule | None:
    """Schedule `convolve_planes`, if the kernel is a usual square and masks are cheap."""
    shapes = {(axis.taps, axis.stride, axis.dilation) for axis in p.axes[2:]}
    usual = any(shapes == {(taps, stride, 1)} for taps in (3, 5, 7) for stride in (1, 2))
    if not (usual and _is_plain(p, "w") and TARGET.isa in ("avx2", "avx512")):
        return None
    (items, depth, height, width), outputs = p.space, p.groups * p.filters
    mc = settings.layout.get("conv", "mc", _PLANE_TASK)
    mr, lanes = _tile_length(height), native_lanes(p.element)
    lanes //= 2 if 2 * width <= lanes and TARGET.isa == "avx512" else 1  # fewer loads straddle
    tile = Tile(p.element, p.element, mr, 1, clamped=True, masked=True, width=lanes)
    # 16 registers hold only a column of taps, but the other algorithms add them row by row.
    by_columns = TARGET.registers < 32 and not settings.reproducible
    u = Unrolled(tile, p.axes[3].taps, p.axes[3].stride, by_columns)
    columns = even_block(width, min(cdiv(mc, mr), _PLANE_WIDTH), lanes)
    rows = even_block(height, mc // columns, mr)
    filters = min(max(_PLANE_TASK // (rows * columns), 1), outputs)
    tasks = tiling(items * depth * cdiv(outputs, filters), height, width, rows, columns)
    blank = round_up((columns * u.stride + u.taps) * p.size, ALIGNMENT)

    def bind(threads: int) -> Run:
        return _bind(convolve_planes, Panels(p, 1), u, filters, tasks, blank, blank, threads)

    bands = items * depth * outputs * cdiv(height, mr)
    step = max(mr * p.taps / FMAS, 2 * u.cells * u.taps * u.stride)
    cost = _cycles(p, bands * (cdiv(width, lanes) * (step + 40) + 40))
    layout = {"mr": mr, "nr": lanes, "mc": rows * columns, "lanes": "pixels", "patch": False}
    return Schedule(cost, bind, Workspace(blank, Panels(p, 1).workspace), bands, layout)


def _is_plain(p: Convolution, axis: str) -> bool:
    """Tell whether planes are independent, and each operand has vectors ready along this axis."""
    tensors = (each for each in (p.x, p.out, p.residual) if each)
    ready = all(x.element == p.element and getattr(x.strides, axis) == p.size for x in tensors)
    return ready and p.axes[1].taps == 1 and not p.axes[1].reads_padding


def _tile_length(outputs: int) -> int:
    """Choose 8 sums, which keep two FMA units busy, or 7, which divides usual sizes of images."""
    return min((8, 7), key=lambda length: round_up(outputs, length))


def _cycles(p: Convolution, computing: float) -> float:
    return plan.overlapped(computing, p.bytes / 2 * (p.bytes > machine().l2))


def _bind(
    loops: Kernel,
    panels: Panels,
    u: Unrolled,
    task_filters: int,
    tasks: Tiling,
    blank: int,
    workspace: int,
    threads: int,
) -> Run:
    p = panels.p
    sizes = Static(u), p.axes, p.filters, p.groups * p.filters, task_filters, tasks, p.strides
    parameters = DepthwiseParameters(*sizes, blank, *activation_code(p.activation, p.element))
    elements = "uint8", p.element, "uint8", "uint8", "uint8"
    run = loops.bind(parameters, elements, threads, Workspace(workspace))
    run = through_copies(run.on(X, FORM, BIAS, RESIDUAL, OUT), p.copies, threads)
    return with_form(p, run, panels.form(threads), threads)
