"""The loops of `winograd`.

    task    mc tiles, by nc filters of one group, or by a few small groups
      transform the tiles' inputs                   v[e][tile][k]
      block of filters
        panel, e    one product for each element    sums[e][tile][filter] = v[e] @ u[panel][e]
        transform the sums into outputs

Tiles are numbered along their rows, plane after plane, and are transformed a run at a time: those
of a task that share a row. A kernel's taps in depth count as more channels, so k is depth times
channels. A dilation of d makes d * d planes of each, which take every d-th row and column.

The transforms read and write pixels with contiguous channels. Other operands pass through a stage.

A second pass runs the same loops over the tiles that the guard has marked. Its transforms only
copy, and its one product is that of `implicit`: v is the patch, with a row for each output.
"""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix
from cpukernels.ops.conv.nest import Access
from cpukernels.ops.conv.patch import clear
from cpukernels.ops.conv.problem import Index, Slide
from cpukernels.ops.conv.tiles import Job, convolve_block
from cpukernels.ops.conv.views import Copy, View, clip, copy_box, dot, moved
from cpukernels.ops.conv.winograd.guard import Source, Summary
from cpukernels.ops.conv.winograd.transforms import (
    Ending,
    Guard,
    Window,
    transform_inputs,
    transform_outputs,
)
from cpukernels.ops.matmul.microkernel import NO_ACTIVATION, Activate, Epilogue
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, address_of, cast, inline, minimum, span_at, traced


class Buffer(NamedTuple):
    """A matrix in the workspace, in bytes."""

    offset: int
    row_stride: int
    column_stride: int


class Products(NamedTuple):
    """The matrix products that take v to the sums."""

    direct: int  # whether this is the second pass
    elements: int  # their number
    rows: int  # for each tile
    k: int
    kc: int


class Tiling(NamedTuple):
    """A convolution, cut into tiles of m by m outputs."""

    slides: tuple[Slide, ...]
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
    products: Products
    weight: Index  # its strides
    summary: tuple[int, int, int]  # the offsets in `u` of its parts
    x: Access
    out: Access
    residual: Access
    zeros_bytes: int  # the workspace starts with zeros, and then as many bytes of sink
    norms: int  # the offset of those of mc tiles
    v: Buffer  # tiles by elements
    sums: Buffer
    x_stage: Buffer  # rows by columns of pixels
    out_stage: Buffer
    inputs: int  # the addresses of the routines
    multiply: int
    outputs: int
    check: int
    relu: int
    activation: Activate


class _Arrays(NamedTuple):
    tables: Span  # the offsets in `v` of the rows of mc tiles, and then of the items of k
    x: Span
    weight: Span
    u: Span
    bias: Span
    residual: Span
    out: Span
    marks: Span  # a byte for each tile, for each task's groups


@traced
def _buffer(workspace: Span, buffer: Buffer, row: int) -> Matrix:
    return Matrix(workspace + (buffer.offset + row * buffer.row_stride), *buffer[1:])


@traced
def _guard(t: Tiling, arrays: _Arrays, workspace: Span, start: int, tile: int, c: int) -> Guard:
    """From a tile on, and from channel `c` of the input or of the output."""
    limits, scales, integers = (arrays.u + offset for offset in t.summary)
    summary = Summary(limits + c * t.size, scales + c * t.size, integers)
    return Guard(summary, workspace + (t.norms + (tile - start) * t.size), arrays.marks + tile)


@inline
def _run_at(t: Tiling, tile: int, end: int, c: int) -> tuple[Index, int]:
    """The first output of a tile, and how many tiles before `end` lie in its row from there on."""
    _, depth, height, width = t.slides
    rest, column = divmod(tile, t.across)
    rest, row = divmod(rest, t.down)
    rest, w = divmod(rest, width.dilation)
    rest, h = divmod(rest, height.dilation)
    n, d = divmod(rest, depth.outputs)
    first = Index(n, d, h + row * t.m * height.dilation, w + column * t.m * width.dilation, c)
    return first, minimum(t.across - column, end - tile)


@traced
def _window(t: Tiling, data: Span, strides: Index, first: Index, rows: Any, columns: Any) -> Window:
    """`rows` and `columns` are each (how many to take, how many the array has)."""
    height, width = t.slides[2].dilation, t.slides[3].dilation
    bounds = *clip(first.h, height, *rows), *clip(first.w, width, *columns)
    return Window(data + dot(first, strides), strides.h * height, strides.w * width, *bounds)


@traced
def _staged(window: Window, workspace: Span, stage: Buffer) -> Window:
    return Window(workspace + stage.offset, *stage[1:], *window[3:])


@inline
def _copy(
    copy: Copy, count: int, source: Window, source_c: int, target: Window, target_c: int
) -> None:
    """`count` channels of the pixels within bounds."""
    first = Index(0, 0, source.top, source.left, 0)
    extents = Index(1, 1, source.bottom - source.top, source.right - source.left, count)
    if extents.h and extents.w:
        a = View(source.data, Index(0, 0, source.row_stride, source.column_stride, source_c))
        b = View(target.data, Index(0, 0, target.row_stride, target.column_stride, target_c))
        copy_box(copy, extents, moved(a, first), moved(b, first))


@inline
def _transform_inputs(
    t: Tiling, arrays: _Arrays, start: int, end: int, c: int, channels: int, workspace: Span
) -> None:
    _, depth, height, width = t.slides
    tile = start
    while tile < end:
        o, count = _run_at(t, tile, end, c)
        v = _buffer(workspace, t.v, tile - start)
        guard = _guard(t, arrays, workspace, start, tile, c)
        for tap in range(depth.taps):
            d = o.d * depth.stride + tap * depth.dilation - depth.before
            first = Index(o.n, d, o.h - height.before, o.w - width.before, o.c)
            rows = t.n, height.inputs if 0 <= d < depth.inputs else 0
            window = _window(
                t, arrays.x, t.x.strides, first, rows, ((count - 1) * t.m + t.n, width.inputs)
            )
            if t.x.copy.box:
                stage = _staged(window, workspace, t.x_stage)
                _copy(t.x.copy, channels, window, t.x.strides.c, stage, t.size)
                window = stage
            part = Matrix(
                v.data + tap * t.sharing * t.channels * t.size, v.row_stride, v.column_stride
            )
            transform_inputs(t.inputs, count, channels, window, workspace, part, guard)
        tile += count


@inline
def _multiply(
    t: Tiling, tables: Span, tiles: int, filters: int, group: int, u: Span, workspace: Span
) -> None:
    """The elements are the groups of a job for the routine of `implicit`."""
    (_, elements, rows, k, kc), row = t.products, t.nr * t.size
    absent, none = Matrix(span_at(0), 0, 0), cast(0, "int64")
    for j in range(0, filters, t.nr):
        first = workspace + (t.sums.offset + (group * filters + j) * t.size)
        sums = Matrix(first, t.sums.row_stride // rows, t.size)
        for pc in range(0, k, kc):
            job = Job(
                elements,
                tiles * rows,
                minimum(filters - j, t.nr),
                minimum(k - pc, kc),
                workspace + (t.v.offset + group * t.channels * t.size),
                tables,
                tables + 8 * (t.mc * rows + pc),
                Matrix(u + pc * row, row, t.size),
                sums,
                Epilogue(absent, sums if pc else absent, none, NO_ACTIVATION),
                t.v.column_stride,
                k * row,
                t.sums.column_stride // t.size,
                u + (pc + kc if pc + kc < k else elements * k) * row,
                none,
                absent,
                absent,
            )
            convolve_block(t.multiply, job)
        u += elements * k * row


@inline
def _transform_outputs(
    t: Tiling, arrays: _Arrays, start: int, end: int, c: int, filters: int, workspace: Span
) -> None:
    bias = arrays.bias + c * t.size if address_of(arrays.bias) else workspace
    residual = arrays.residual if address_of(arrays.residual) else workspace  # its strides are 0
    x, weight = View(arrays.x, t.x.strides), View(arrays.weight, t.weight)
    (_, depth, height, width), sink = t.slides, workspace + t.zeros_bytes
    source = Source(depth, height, width, t.channels, t.filters, x, weight)
    tile = start
    while tile < end:
        o, count = _run_at(t, tile, end, c)
        rows, columns = (t.m, height.outputs), (count * t.m, width.outputs)
        out = _window(t, arrays.out, t.out.strides, o, rows, columns)
        result = _staged(out, workspace, t.out_stage) if t.out.copy.box else out
        addend = _window(t, residual, t.residual.strides, o, rows, columns)
        if t.residual.copy.box:
            _copy(t.residual.copy, filters, addend, t.residual.strides.c, result, t.size)
            addend = result
        guard = _guard(t, arrays, workspace, start, tile, c)
        ending = Ending(bias, addend, t.relu, workspace, sink, guard, t.check, source, o)
        sums = _buffer(workspace, t.sums, tile - start)
        transform_outputs(t.outputs, count, filters, sums, result, ending)
        for i in range(result.bottom if t.activation else 0):
            line = Matrix(result.data + i * result.row_stride, result.column_stride, t.size)
            t.activation(result.right, filters, line)
        if t.out.copy.box:
            _copy(t.out.copy, filters, result, t.size, out, t.out.strides.c)
        tile += count


@inline
def _skip(marks: Span, mark: int, start: int, end: int) -> int:
    """The first tile from `start` on that has not this mark, or else `end`."""
    while start < end and marks[start] == mark:
        start += 1
    return start


@inline
def _convolve(
    t: Tiling, arrays: _Arrays, start: int, end: int, group: int, first: int, workspace: Span
) -> None:
    """Some tiles, by the filters of a task."""
    groups, padded = minimum(t.groups - group, t.sharing), (t.filters + t.nr - 1) // t.nr * t.nr
    last, each_filter = (
        minimum(first + t.nc, t.filters),
        t.products.elements * t.products.k * t.size,
    )
    clear(workspace, t.zeros_bytes)
    clear(workspace + t.norms, t.mc * t.size)
    _transform_inputs(t, arrays, start, end, group * t.channels, groups * t.channels, workspace)
    if not t.products.direct and _skip(arrays.marks, 1, start, end) == end:
        return
    for j in range(first, last, t.block):
        filters = minimum(last - j, t.block)
        for g in range(groups):
            u = arrays.u + ((group + g) * padded + j) * each_filter
            _multiply(t, arrays.tables, end - start, filters, g, u, workspace)
        _transform_outputs(
            t, arrays, start, end, group * t.filters + j, groups * filters, workspace
        )


@traced
def _with_marks(arrays: _Arrays, offset: int) -> _Arrays:
    return arrays._replace(marks=arrays.marks + offset)


@inline
def _task(index: int, workspace: Span, t: Tiling, whole: _Arrays) -> None:
    index, group = divmod(index, (t.groups + t.sharing - 1) // t.sharing)
    first, start = divmod(index, (t.tiles + t.mc - 1) // t.mc)
    arrays, start = _with_marks(whole, group * t.tiles), start * t.mc
    last = end = minimum(start + t.mc, t.tiles)
    while start < last:
        if t.products.direct:
            start = _skip(arrays.marks, 0, start, last)
            end = _skip(arrays.marks, 1, start, last)
        if start < end:
            _convolve(t, arrays, start, end, group * t.sharing, first * t.nc, workspace)
        start = end


@kernel
def run_tiles(
    team: Team,
    t: Tiling,
    tables: Span,
    x: Span,
    weight: Span,
    u: Span,
    bias: Span,
    residual: Span,
    out: Span,
    marks: Span,
) -> None:
    """`out = activation(convolve(x, weight) + bias + residual)`, in one of the two passes."""
    tasks = ((t.filters + t.nc - 1) // t.nc) * ((t.tiles + t.mc - 1) // t.mc)
    tasks *= (t.groups + t.sharing - 1) // t.sharing
    parallel(team, tasks, _task, (t, _Arrays(tables, x, weight, u, bias, residual, out, marks)))
