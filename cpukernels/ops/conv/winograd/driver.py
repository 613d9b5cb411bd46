"""The loops of `winograd`.

    task    mc tiles, by nc filters of one group, or by a few small groups
      transform the tiles' inputs                   v[e][tile][k]
      block of filters
        panel, e    one product for each element    sums[e][tile][filter] = v[e] @ u[panel][e]
        transform the sums into outputs

Tiles are numbered along their rows, plane after plane, and are transformed a run at a time: those
of a task that share a row. A kernel's taps in depth count as more channels, so k is depth times
channels. A dilation of d makes d * d planes of each, which take every d-th row and column.

The transforms read and write pixels with contiguous channels. Other operands pass through buffers.

A second pass runs the same loops over the tiles that the guard has marked. Its transforms only
copy, and its one product is that of `implicit`: v is the patch, with a row for each output.
"""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import Static
from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Matrix, absent, at, corner
from cpukernels.loops.staging import Buffer, Staged, in_buffer, in_place, stage
from cpukernels.loops.window import WindowAxis
from cpukernels.ops.conv.microkernel import MultiplyPatch, PatchProduct
from cpukernels.ops.conv.patch import clear, clip, copy_in_bands
from cpukernels.ops.conv.problem import Index, View, Views, moved, views
from cpukernels.ops.conv.winograd.guard import CheckWindows, Guard, Source, Statistics, add_filters
from cpukernels.ops.conv.winograd.scheme import Scheme
from cpukernels.ops.conv.winograd.transforms import (
    OutputOperands,
    Region,
    TransformInputs,
    TransformOutputs,
    weight_tile,
)
from cpukernels.ops.matmul.microkernel import NO_ACTIVATION, Activate, Epilogue
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, address_of, cast, cdiv, inline, minimum, round_up, traced


class WinogradParameters(NamedTuple):
    """A convolution, cut into tiles of m by m outputs."""

    axes: tuple[WindowAxis, ...]
    groups: int
    channels: int
    filters: int
    size: int  # of an element
    m: int
    n: int  # the side of a tile's inputs
    down: int  # tiles of a plane
    across: int
    tiles: int
    mc: int
    nc: int
    sharing: int  # groups in a task, if they are so small that one block holds several
    block: int  # filters whose sums the workspace holds
    nr: int
    direct: int  # whether this is the second pass
    elements: int  # the number of matrix products that take v to the sums
    rows: int  # of each product, for each tile
    k: int
    kc: int
    statistics: tuple[int, ...]  # the offsets in `u` of their three parts
    weight: Index  # its strides
    strides: tuple[Index, ...]
    x: Staged  # as rows by columns of pixels, each a dilation from the next
    residual: Staged  # if it has a copy, that goes to the result
    out: Staged
    zeros_bytes: int  # the workspace starts with zeros, and then as many bytes of sink
    norms: int  # the offset of those of mc tiles
    v: Buffer  # tiles by elements
    sums: Buffer
    inputs: TransformInputs
    multiply: MultiplyPatch
    outputs: TransformOutputs
    check: CheckWindows
    relu: int
    activation: Activate


class _Arrays(NamedTuple):
    views: Views
    weight: View
    u: Span
    tables: Span  # the offsets in `v` of the rows of mc tiles, and then of the items of k
    marks: Span  # a byte for each tile, for each task's groups


@kernel
def convolve_winograd(
    team: Team,
    p: WinogradParameters,
    tables: Span,
    x: Span,
    weight: Span,
    u: Span,
    bias: Span,
    residual: Span,
    out: Span,
    marks: Span,
) -> None:
    """Compute `out = activation(convolve(x, weight) + bias + residual)`, in one of the passes."""
    tasks = cdiv(p.filters, p.nc) * cdiv(p.tiles, p.mc) * cdiv(p.groups, p.sharing)
    operands = views(p.strides, (x, bias, residual, out))
    parallel(team, tasks, _task, (p, _Arrays(operands, View(weight, p.weight), u, tables, marks)))


@inline
def _task(index: int, workspace: Span, p: WinogradParameters, whole: _Arrays) -> None:
    index, group = divmod(index, cdiv(p.groups, p.sharing))
    first, start = divmod(index, cdiv(p.tiles, p.mc))
    arrays, start = _with_marks(whole, group * p.tiles), start * p.mc
    last = end = minimum(start + p.mc, p.tiles)
    while start < last:
        if p.direct:  # take the next run of marked tiles
            start = _skip(arrays.marks, 0, start, last)
            end = _skip(arrays.marks, 1, start, last)
        if start < end:
            _convolve(p, arrays, start, end, group * p.sharing, first * p.nc, workspace)
        start = end


@inline
def _convolve(
    p: WinogradParameters, a: _Arrays, start: int, end: int, group: int, first: int, workspace: Span
) -> None:
    """Compute the tiles from `start` to `end`, for the task's groups and filters."""
    groups, last = minimum(p.groups - group, p.sharing), minimum(first + p.nc, p.filters)
    clear(workspace, p.zeros_bytes)
    clear(workspace + p.norms, p.mc * p.size)
    _transform_inputs(p, a, start, end, group * p.channels, groups * p.channels, workspace)
    if not p.direct and _skip(a.marks, 1, start, end) == end:
        return  # the second pass will do them all: stopping here saves a fifth
    for j in range(first, last, p.block):
        filters = minimum(last - j, p.block)
        for g in range(groups):
            u = a.u + ((group + g) * round_up(p.filters, p.nr) + j) * p.elements * p.k * p.size
            _multiply(p, a.tables, end - start, filters, g, u, workspace)
        _transform_outputs(p, a, start, end, group * p.filters + j, groups * filters, workspace)


@inline
def _transform_inputs(
    p: WinogradParameters, a: _Arrays, start: int, end: int, c: int, channels: int, workspace: Span
) -> None:
    (_, depth, height, width), tile, tap_bytes = p.axes, start, p.sharing * p.channels * p.size
    while tile < end:
        o, count = _run_at(p, tile, end, c)
        v = corner(in_buffer(p.v, workspace), tile - start, 0)
        guard = _guard(p, a, workspace, start, tile, c)
        for tap in range(depth.taps):
            d = o.d * depth.stride + tap * depth.dilation - depth.before
            first = Index(o.n, d, o.h - height.before, o.w - width.before, o.c)
            rows = p.n, height.inputs if 0 <= d < depth.inputs else 0
            columns = (count - 1) * p.m + p.n, width.inputs
            pixels = _region(p, p.x, a.views.x, first, rows, columns)
            x = _staged(p.x, pixels, workspace)
            if p.x.copy:
                _copy(p.x.copy, channels, pixels, a.views.x.strides.c, x, p.size)
            part = Matrix(v.data + tap * tap_bytes, v.row_stride, v.column_stride)
            p.inputs(count, channels, x, workspace, part, guard)
        tile += count


@inline
def _multiply(
    p: WinogradParameters, tables: Span, tiles: int, n: int, group: int, u: Span, workspace: Span
) -> None:
    """Multiply by n filters, with the routine of `implicit`. It takes the elements for groups."""
    row, none = p.nr * p.size, cast(0, "int64")
    for j in range(0, n, p.nr):
        first = workspace + (p.sums.offset + (group * n + j) * p.size)
        sums = Matrix(first, p.sums.row_stride // p.rows, p.size)
        for pc in range(0, p.k, p.kc):
            addend = sums if pc else absent()
            next_k = pc + p.kc if pc + p.kc < p.k else p.elements * p.k
            product = PatchProduct(
                groups=p.elements,
                m=tiles * p.rows,
                n=minimum(n - j, p.nr),
                k=minimum(p.k - pc, p.kc),
                patch=workspace + (p.v.offset + group * p.channels * p.size),
                pixels=tables,
                taps=tables + 8 * (p.mc * p.rows + pc),
                weights=Matrix(u + pc * row, row, p.size),
                c=sums,
                epilogue=Epilogue(absent(), addend, none, NO_ACTIVATION),
                patch_step=p.v.column_stride,
                weights_step=p.k * row,
                column_step=p.sums.column_stride // p.size,
                next_weights=u + next_k * row,
                channels=none,
                next_inputs=absent(),
                destination=absent(),
            )
            p.multiply(product)
        u += p.elements * p.k * row


@inline
def _transform_outputs(
    p: WinogradParameters, a: _Arrays, start: int, end: int, c: int, filters: int, workspace: Span
) -> None:
    (x, bias, residual, out), (_, depth, height, width) = a.views, p.axes
    # The zeros at the start of the workspace stand in for an absent operand, whose strides are 0.
    shift = bias.data + c * p.size if address_of(bias.data) else workspace
    residual = residual if address_of(residual.data) else View(workspace, residual.strides)
    source = Source(depth, height, width, p.channels, p.filters, x, a.weight)
    sink, tile = workspace + p.zeros_bytes, start
    while tile < end:
        o, count = _run_at(p, tile, end, c)
        rows, columns = (p.m, height.outputs), (count * p.m, width.outputs)
        pixels = _region(p, p.out, out, o, rows, columns)
        result = _staged(p.out, pixels, workspace)
        addend = _region(p, p.residual, residual, o, rows, columns)
        if p.residual.copy:
            _copy(p.residual.copy, filters, addend, residual.strides.c, result, p.size)
            addend = result
        guard = _guard(p, a, workspace, start, tile, c)
        others = OutputOperands(shift, addend, p.relu, workspace, sink, guard, p.check, source, o)
        sums = corner(in_buffer(p.sums, workspace), tile - start, 0)
        p.outputs(count, filters, sums, result, others)
        for i in range(result.bottom if p.activation else 0):
            line = Matrix(result.data + i * result.row_stride, result.column_stride, p.size)
            p.activation(result.right, filters, line)
        if p.out.copy:
            _copy(p.out.copy, filters, result, p.size, pixels, out.strides.c)
        tile += count


@inline
def _run_at(p: WinogradParameters, tile: int, end: int, c: int) -> tuple[Index, int]:
    """Give a tile's first output, and how many tiles before `end` lie in its row from there on."""
    _, depth, height, width = p.axes
    rest, column = divmod(tile, p.across)
    rest, row = divmod(rest, p.down)
    rest, w = divmod(rest, width.dilation)
    rest, h = divmod(rest, height.dilation)
    n, d = divmod(rest, depth.outputs)
    first = Index(n, d, h + row * p.m * height.dilation, w + column * p.m * width.dilation, c)
    return first, minimum(p.across - column, end - tile)


@traced
def _region(p: Any, staged: Staged, array: View, first: Index, rows: Any, columns: Any) -> Region:
    """View pixels from `first` on. `rows` and `columns` are (how many to take, how many exist)."""
    bounds = *clip(first.h, p.axes[2].dilation, *rows), *clip(first.w, p.axes[3].dilation, *columns)
    return Region._make([*in_place(staged, moved(array, first).data), *bounds])


@traced
def _staged(staged: Staged, region: Region, workspace: Span) -> Region:
    """Give the region where the transforms find it: in the buffer, if there is one."""
    return Region._make([*stage(staged, Matrix(*region[:3]), workspace), *region[3:]])


@inline
def _copy(copy: CopyBlock, count: int, a: Region, a_step: int, b: Region, b_step: int) -> None:
    """Copy `count` channels of the pixels within bounds from a to b. The steps are a channel's."""
    for i in range(a.top, a.bottom):
        source = Matrix(at(a, i, a.left), a_step, a.column_stride)
        target = Matrix(at(b, i, a.left), b_step, b.column_stride)
        copy_in_bands(copy, count, a.right - a.left, source, target)


@traced
def _guard(p: Any, a: _Arrays, workspace: Span, start: int, tile: int, c: int) -> Guard:
    """View the guard's data from a tile on, and from channel `c` of the input or of the output."""
    limits, scales, integers = (a.u + offset for offset in p.statistics)
    statistics = Statistics(limits + c * p.size, scales + c * p.size, integers)
    return Guard(statistics, workspace + (p.norms + (tile - start) * p.size), a.marks + tile)


@traced
def _with_marks(arrays: _Arrays, offset: int) -> _Arrays:
    return arrays._replace(marks=arrays.marks + offset)


@inline
def _skip(marks: Span, mark: int, start: int, end: int) -> int:
    """Find the first tile from `start` on that has not this mark, or else `end`."""
    while start < end and marks[start] == mark:
        start += 1
    return start


class WeightParameters(NamedTuple):
    """Sizes for transforming the weights. Offsets count elements."""

    scheme: Static[Scheme]
    groups: int
    panels: int  # of a group
    filters: int
    channels: int
    depth: int
    nr: int
    statistics: tuple[int, ...]  # the offsets in `u` of their three parts, and of their end


@kernel
def transform_weights(team: Team, p: WeightParameters, panels: Span, u: Span) -> None:
    """Turn `panels[panel][c][d][tap][nr]` into `u[panel][e][d][c][nr]` and the guard's statistics.

    Each panel of a group has its own scales, until they are merged into the first panel's.
    """
    for i in range(p.statistics[1], p.statistics[3]):
        u[i] = 0
    parallel(team, p.groups * p.panels, _transform_panel, (p, panels, u))
    scales, count = u + p.statistics[1], p.groups * p.channels
    for panel in range(1, p.panels):
        for c in range(count):
            scales[c] = max(scales[c], scales[panel * count + c])


@inline
def _transform_panel(index: int, _: Span, p: WeightParameters, panels: Span, u: Span) -> None:
    k, square = p.channels * p.depth, p.scheme.taps * p.scheme.taps
    taps, out = panels + index * k * square * p.nr, u + index * k * p.scheme.n * p.scheme.n * p.nr
    for c in range(p.channels):
        for d in range(p.depth):
            source = taps + (c * p.depth + d) * square * p.nr
            row = out + (d * p.channels + c) * p.nr
            for j in range(0, p.nr, p.scheme.lanes):
                weight_tile(p.scheme, source + j, p.nr, row + j, k * p.nr)
    group, panel = divmod(index, p.panels)
    limits = u + (p.statistics[0] + group * p.filters + panel * p.nr)
    scales = u + (p.statistics[1] + (panel * p.groups + group) * p.channels)
    left = p.filters - panel * p.nr
    for j in range(0, min(left, p.nr), p.scheme.lanes):
        part = Statistics(limits + j, scales, u + p.statistics[2])
        add_filters(p.scheme, taps + j, p.channels, p.depth, p.nr, left - j, part)
