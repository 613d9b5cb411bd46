"""The gradient of a convolution's weight: the forward product, with its two tables exchanged.

The forward pass finds input (pixel, tap) at `patch + pixels[pixel] + taps[tap]`, and sums over the
taps. Here the same routine has a row for each channel and tap, and sums over the pixels:

    task        a split of the pixels, kc channels and nc filters of some groups     threads
      box       gather its patch, and pack its `dy` into panels                      L2
        tile    sums[channel and tap, filter] += patch * dy                          registers

If each channel has one filter, the lanes hold groups instead, as in `depthwise`. Boxes and splits
depend on the shape alone, and the splits' sums are added in order, so no bit depends on the threads
or the vector width. The error is that of a product with a term for each pixel.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.cost import FMAS, fetch_cycles
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import pinned
from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Matrix, absent, flipped
from cpukernels.loops.staging import Arena, Buffer, in_buffer
from cpukernels.loops.tasks import even_block, parallel_range
from cpukernels.loops.window import WindowAxis
from cpukernels.ops.conv.driver import box_of
from cpukernels.ops.conv.microkernel import MultiplyPatch, PatchProduct, Stencil, convolve_tiles
from cpukernels.ops.conv.offsets import offset_count, two_tables
from cpukernels.ops.conv.patch import (
    CopyBox,
    Patch,
    clear,
    clear_padding,
    converting,
    copy_box,
    gather,
    has_padding,
    lay_out,
    pixel_offsets,
    smallest_axis,
    tap_offsets,
)
from cpukernels.ops.conv.plan import flat_box, tile_for
from cpukernels.ops.conv.problem import Convolution, Index, View, index_of, moved, tensor
from cpukernels.ops.matmul.microkernel import NO_ACTIVATION, Epilogue
from cpukernels.runtime.arrays import Array, c_strides, result_for
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments, sequence, temporary
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import CACHE_LINE, ELEMENTS, Span, cdiv, inline, minimum, round_up, view

_PIXELS = 256  # in a box, so that a panel of `dy` stays in L1
_ROWS, _COLUMNS = 288, 128  # of a task's sums, which share L2 with the panels
_ENOUGH_TASKS = 16  # the pixels are split until there are this many, whatever the thread count
_LEAST_BOXES = 4  # in a split, to repay writing and adding its sums


class Parameters(NamedTuple):
    """A gradient, cut into tasks and boxes. Strides and offsets are in bytes."""

    space: Index  # the output's pixels; c is 1 here and in the next two
    box: Index
    boxes: Index
    splits: int
    split_boxes: int
    whole: Index  # n counts the groups, w a group's channels and c its filters; d and h are 1
    block: Index
    blocks: Index
    taps: int
    patch: Patch
    panels: int  # their place in the workspace
    panel: Index  # its strides
    width: int  # its filters
    joins_groups: int  # whether those may be of several groups
    column_bytes: int  # from a panel to the next, for each of its filters
    group_bytes: int
    sums: Buffer
    x: Index
    dy: Index
    pixels_offset: int  # in the tables, which begin with the taps
    copy_box: CopyBox
    convert_x: CopyBlock
    convert_dy: CopyBlock
    copy_sums: CopyBlock
    multiply: MultiplyPatch


@kernel
def correlate(
    team: Team, p: Parameters, tables: Span, x: Span, dy: Span, parts: Span, dw: Span
) -> None:
    """Write each split's sums to `parts`, and add them up. With one split, `parts` is `dw`."""
    tasks = p.splits * p.blocks.n * p.blocks.w * p.blocks.c
    parallel(team, tasks, _task, (p, tables, View(x, p.x), View(dy, p.dy), parts))
    if p.splits > 1:
        count = p.whole.n * p.whole.w * p.whole.c * p.taps
        parallel_range(team, count, _add_splits, (p.splits, count, parts, dw), CACHE_LINE)


@inline
def _task(
    index: int, patch: Span, p: Parameters, tables: Span, x: View, dy: View, parts: Span
) -> None:
    """Sum one block of the weight over one split. The workspace starts with the patch."""
    split, (group, _, _, channel, column), (groups, _, _, kc, nc) = box_of(
        p.whole, p.block, p.blocks, index
    )
    sums, panels, size = in_buffer(p.sums, patch), patch + p.panels, p.sums.column_stride
    clear(sums.data, kc * p.taps * sums.row_stride)
    first_channel, first_filter = group * p.whole.w + channel, group * p.whole.c + column
    runs, run = (1, groups * nc) if p.joins_groups else (groups, nc)  # filters that share panels
    total = p.boxes.n * p.boxes.d * p.boxes.h * p.boxes.w
    for number in range(split * p.split_boxes, minimum((split + 1) * p.split_boxes, total)):
        _, origin, box = box_of(p.space, p.box, p.boxes, number)
        if has_padding(p.patch, origin, box):
            clear_padding(p.patch, x, origin, box, patch)
        inputs = index_of(origin, first_channel), index_of(box, groups * kc)
        gather(p.copy_box, p.convert_x, p.patch, x, inputs[0], inputs[1], patch)
        for i in range(runs):
            for j in range(0, run, p.width):
                source = moved(dy, index_of(origin, first_filter + i * run + j))
                panel = View(panels + i * p.group_bytes + j * p.column_bytes, p.panel)
                p.copy_box(p.convert_dy, index_of(box, minimum(run - j, p.width)), source, panel)
        product = PatchProduct(
            groups=groups,
            m=kc * p.taps,
            n=nc,
            k=box.n * box.d * box.h * box.w,
            patch=patch,
            pixels=tables,
            taps=tables + p.pixels_offset,
            weights=Matrix(panels, p.panel.w, p.column_bytes),
            c=sums,
            epilogue=Epilogue(absent(), sums, 0, NO_ACTIVATION),
            patch_step=kc * p.patch.strides.c,
            weights_step=p.group_bytes,
            column_step=nc,
            next_weights=panels,
            channels=0,
            next_inputs=absent(),
            destination=absent(),
        )
        p.multiply(product)
    k = p.whole.w * p.taps
    start = parts + (split * p.whole.n * p.whole.c + first_filter) * k + channel * p.taps
    target = Matrix(view(start, "uint8"), k * size, size)
    p.copy_sums(groups * nc, kc * p.taps, flipped(sums), target)


@inline
def _add_splits(
    start: int, stop: int, _: Span, splits: int, count: int, parts: Span, dw: Span
) -> None:
    for i in range(start, stop):
        dw[i] = parts[i]
    for first in range(count, splits * count, count):
        for i in range(start, stop):
            dw[i] += parts[first + i]


def _block(p: Convolution, in_lanes: bool) -> Index:
    """Choose a task's share of the weight. Small groups share a task."""
    if in_lanes:
        return Index(min(p.groups, _COLUMNS // 2), 1, 1, 1, 1)
    channels = max(_ROWS // p.taps, 1)
    kc, nc = even_block(p.channels, channels), even_block(p.filters, _COLUMNS, _COLUMNS // 2)
    sharing = max(min(channels // p.channels, _COLUMNS // 2 // p.filters, p.groups), 1)
    return Index(sharing, 1, 1, kc, min(nc, p.filters))


def _implicit(p: Convolution, settings: Settings) -> Schedule:
    in_lanes, size, arena = p.groups > 1 and p.channels == p.filters == 1, p.size, Arena()
    whole, block = Index(p.groups, 1, 1, p.channels, p.filters), _block(p, in_lanes)
    space, box = index_of(p.space, 1), index_of(flat_box(p.space, _PIXELS, 1), 1)
    blocks, boxes = Index(*map(cdiv, whole, block)), Index(*map(cdiv, space, box))
    wanted = min(cdiv(_ENOUGH_TASKS, math.prod(blocks)), math.prod(boxes) // _LEAST_BOXES)
    split_boxes = cdiv(math.prod(boxes), max(wanted, 1))
    splits = cdiv(math.prod(boxes), split_boxes)

    tile = tile_for(p, settings, block.n if in_lanes else block.c)
    axes = [smallest_axis(axis, n, neighbours=False) for axis, n in zip(p.axes, box, strict=False)]
    last = in_lanes or (p.channels_last and (p.taps == 1 or p.groups * p.channels < tile.lanes))
    patch = lay_out(axes, box[:4], block.n * block.w, size, last)
    arena.take(patch.nbytes + CACHE_LINE)
    # The tile at an edge takes any width, so groups that are narrower than a tile share one panel.
    joins = in_lanes or p.filters < tile.nr
    if p.filters in (4, 8) and p.filters < tile.lanes:  # masks would take three times as long
        tile = tile._replace(vectors=1, width=p.filters)
    width, column = block.n * block.c if joins and not in_lanes else tile.nr, math.prod(box) * size
    panel = index_of(c_strides(box[:4], width * size), size)
    group = block.c * size if joins else round_up(block.c, width) * column
    panels = arena.take(round_up(block.n * block.c, width) * column if joins else block.n * group)
    sums = arena.buffer(block.w * p.taps, block.n * block.c, size)
    partial_bytes = splits * p.weights * size if splits > 1 else 0

    def bind(threads: int) -> Launch:
        taps, (x, dy, dw) = tap_offsets(patch, p, block.w), arguments(3)
        parameters = Parameters(
            space=space,
            box=box,
            boxes=boxes,
            splits=splits,
            split_boxes=split_boxes,
            whole=whole,
            block=block,
            blocks=blocks,
            taps=p.taps,
            patch=patch,
            panels=panels,
            panel=panel,
            width=width,
            joins_groups=joins,
            column_bytes=column,
            group_bytes=group,
            sums=sums,
            x=p.x.strides,
            dy=p.out.strides,
            pixels_offset=8 * offset_count(taps),
            copy_box=copy_box.of(),
            convert_x=converting(p.x.element, p.element),
            convert_dy=converting(p.out.element, p.element),
            copy_sums=converting(p.element, p.element),
            multiply=convolve_tiles.of(Stencil(tile, "groups" if in_lanes else "filters")),
        )
        spans = *["uint8"] * 3, p.element, p.element
        run = correlate.bind(parameters, spans, threads, Workspace(arena.nbytes))
        fill, tables = two_tables(taps, pixel_offsets(patch, box))
        parts = temporary(partial_bytes) if splits > 1 else dw
        return sequence(fill, run.on(tables, x, dy, parts, dw))

    cost = p.flops / (2 * FMAS * tile.lanes) + fetch_cycles(p.bytes, p.bytes)
    layout = {"mr": tile.mr, "nr": tile.nr, "splits": splits}
    workspace = Workspace(arena.nbytes, partial_bytes)
    return Schedule(cost, bind, workspace, splits * math.prod(blocks), layout)


def _analyse(x: Array, dy: Array, _: None, groups: int, last: bool, windows: Any) -> Convolution:
    rank, dtype = len(windows), np.dtype(ELEMENTS[dy.dtype.name].register)
    space, channel = slice(1, -1) if last else slice(2, None), -1 if last else 1
    sides = zip(x.shape[space], dy.shape[space], windows, strict=True)
    axes = [WindowAxis(n, m, *window).simplified() for n, m, window in sides]
    axes = [WindowAxis(x.shape[0], x.shape[0]), *[WindowAxis(1, 1)] * (3 - rank), *axes]
    channels, filters = (pinned(each.shape[channel]) // groups for each in (x, dy))
    dw = result_for("", (groups * filters, channels, *(each[0] for each in windows)), dtype)
    inputs, outputs = (tensor(y.dtype.name, y.shape, y.strides, rank, last) for y in (x, dy))
    weight = tensor(dtype.name, dw.shape, dw.strides, rank, False)
    sizes = groups, channels, filters, dtype.name
    rest: Any = None, None, (), None, False, False, channel
    return Convolution((dw,), tuple(axes), *sizes, inputs, weight, outputs, *rest)


# It takes x and dy, neither empty and each with its batch axis. The options are the groups, whether
# the channels come last, and for each axis its taps, stride, dilation and padding before.
WEIGHT_GRADIENT = Family(
    "conv_weight_gradient", _analyse, Algorithm("implicit", _implicit), any_strides=True
)
