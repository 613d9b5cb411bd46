"""`depthwise` for contiguous channels, with no patch: inputs are loaded once for a row of taps.

The lanes are channels, and the tile is a few neighbouring pixels of one row. Each input that it
loads serves every tap that reads it, as the kernel slides along:

    input     x0  x1  x2  x3  x4 ...
    sum 0     w0  w1  w2
    sum 1         w0  w1  w2
    sum 2             w0  w1  w2

A task walks down a strip of the image, so that the rows it reads again are still in L1. A table
holds the address of each pixel of the strip, or of zeros where that is padding.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.tasks import even_block
from cpukernels.ops.conv import weights
from cpukernels.ops.conv.cost import overlapped, streaming_cycles
from cpukernels.ops.conv.patch import clear
from cpukernels.ops.conv.problem import Convolution, Index, Slide
from cpukernels.ops.conv.views import dot
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.ops.matmul.microkernel import (
    NO_ACTIVATION,
    Accumulators,
    Activate,
    Epilogue,
    Tile,
    apply_epilogue,
    load_row,
    zeros,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import ALIGNMENT, Workspace
from cpukernels.simd import (
    Span,
    address_of,
    advance,
    cdiv,
    fma,
    inline,
    minimum,
    native_lanes,
    prefetch,
    round_up,
    span_at,
    traced,
    view,
)

_ROWS = 64  # in a task, which bounds its table


class Slider(NamedTuple):
    """The tile, and the kernel along w, fixed at compile time."""

    tile: Tile
    taps: int
    stride: int
    by_columns: bool = False  # the order in which `planes.py` takes the taps

    @property
    def cells(self) -> int:
        """The inputs of one row that the tile reads."""
        return (self.tile.mr - 1) * self.stride + self.taps


class _Strips(NamedTuple):
    slider: Any  # a `Static`
    slides: tuple[Slide, ...]
    channels: int
    rows: int  # of a task
    x: Index
    out: Index
    residual: Index
    bias: int
    zeros_bytes: int  # the table follows them
    relu: int
    activation: Activate


def tile_length(outputs: int) -> int:
    """Two FMA units need about 8 independent sums, and 7 divides the usual sizes of images."""
    return min((8, 7), key=lambda length: round_up(outputs, length))


def can_slide(p: Convolution) -> bool:
    """Whether the kernel is a small one of one or two axes, and no operand needs a copy."""
    _, depth, height, width = p.slides
    tensors = (each for each in (p.x, p.out, p.residual) if each)
    ready = all(each.element == p.element and each.strides.c == p.size for each in tensors)
    flat = depth.taps == 1 and not depth.reads_padding and height.span <= _ROWS
    small = (
        width.taps in (3, 5, 7) and max(height.stride, width.stride) <= 2 and width.dilation == 1
    )
    return ready and flat and small and p.filters == 1 and p.groups >= native_lanes(p.element) // 2


@traced
def _add_row(
    slider: Slider, sums: Accumulators, cells: Span, c: int, taps: Span, live: int
) -> Accumulators:
    """One row of taps. Each sum takes them from left to right, as in the other algorithms."""
    tile, totals = slider.tile, [line[0] for line in sums]
    factors = [load_row(tile, taps + t * tile.nr, live)[0] for t in range(slider.taps)]
    for j in range(slider.cells):
        (x,) = load_row(tile, span_at(cells[j], tile.element) + c, live)
        for i in range(tile.mr):
            if 0 <= j - i * slider.stride < slider.taps:
                totals[i] = fma(x, factors[j - i * slider.stride], totals[i])
    return tuple((total,) for total in totals)


@traced
def prefetch_lines(start: Span, count: int, stride: int) -> None:
    """Bring a column of cache lines into L2."""
    for j in range(count):
        prefetch(advance(start, j * stride), 2)


@inline
def _fill_table(s: _Strips, x: Span, first: Index, rows: int, table: Span, blank: Span) -> None:
    _, depth, height, width = s.slides
    top, left = first.h * height.stride - height.before, first.w * width.stride - width.before
    for i in range((rows - 1) * height.stride + (height.taps - 1) * height.dilation + 1):
        for j in range(s.slider.cells):
            place = Index(first.n, first.d * depth.stride - depth.before, top + i, left + j, 0)
            inside = (0 <= place.h < height.inputs) & (0 <= place.w < width.inputs)
            table[i * s.slider.cells + j] = address_of(x + dot(place, s.x) if inside else blank)


@inline
def _strip(
    index: int,
    blank: Span,
    s: _Strips,
    x: Span,
    panels: Span,
    bias: Span,
    residual: Span,
    out: Span,
) -> None:
    (_, depth, height, width), slider, tile = s.slides, s.slider, s.slider.tile
    index, w = divmod(index, (width.outputs + tile.mr - 1) // tile.mr)
    index, h = divmod(index, (height.outputs + s.rows - 1) // s.rows)
    first = Index(index // depth.outputs, index % depth.outputs, h * s.rows, w * tile.mr, 0)
    rows = minimum(height.outputs - first.h, s.rows)
    pixels = minimum(width.outputs - first.w, tile.mr)
    table = view(blank + s.zeros_bytes, "int64")
    clear(blank, s.zeros_bytes)
    _fill_table(s, x, first, rows, table, blank)

    for row in range(rows):
        result = Matrix(out + (dot(first, s.out) + row * s.out.h), s.out.w, s.out.c)
        skip = residual + (dot(first, s.residual) + row * s.residual.h)
        cells = table + row * height.stride * slider.cells
        # The next row to be read, found from a cell in the middle, which is seldom padding.
        middle = (slider.cells + 1) // 2
        newest = cells[(height.taps - 1) * height.dilation * slider.cells + middle]
        upcoming = span_at(newest) + (height.stride * s.x.h - middle * s.x.w)
        for c in range(0, s.channels, tile.nr):
            live, sums = minimum(s.channels - c, tile.nr), zeros(tile)
            prefetch_lines(upcoming + c * s.x.c, slider.cells, s.x.w)
            prefetch_lines(at(result, 0, c) + s.out.h, tile.mr, s.out.w)
            for i in range(height.taps):
                taps = panels + (c * height.taps + i * tile.nr) * slider.taps
                sums = _add_row(
                    slider, sums, cells + i * height.dilation * slider.cells, c, taps, live
                )
            shift = Matrix(bias + c * s.bias, 0, s.bias)
            addend = corner(Matrix(skip, s.residual.w, s.residual.c), 0, c)
            epilogue = Epilogue(
                shift, addend, s.relu, NO_ACTIVATION
            )  # the row is activated at once
            apply_epilogue(tile, sums, pixels, live, corner(result, 0, c), epilogue)
        if s.activation:
            s.activation(pixels, s.channels, result)


@kernel
def slide_strips(
    team: Team, s: _Strips, x: Span, panels: Span, bias: Span, residual: Span, out: Span
) -> None:
    """`out = activation(convolve(x, weight) + bias + residual)`."""
    items, depth, height, width = s.slides
    down = (height.outputs + s.rows - 1) // s.rows
    across = (width.outputs + s.slider.tile.mr - 1) // s.slider.tile.mr
    tasks = items.outputs * depth.outputs * down * across
    parallel(team, tasks, _strip, (s, x, panels, bias, residual, out))


def sliding(p: Convolution, settings: Settings) -> Schedule:
    """The layout's `mc` bounds the pixels of a task."""
    mc = settings.layout.get("conv", "mc")
    (_, _, height, width), lanes = p.slides, native_lanes(p.element)
    mr = tile_length(width.outputs)
    tile = Tile(p.element, p.element, mr, 1, clamped=True, masked=p.groups % lanes > 0)
    slider = Slider(tile, width.taps, width.stride)
    panelled = p._replace(groups=1, filters=p.groups)
    most = even_block(height.outputs, min(cdiv(mc, mr), _ROWS) if mc else 16)
    blank = round_up(p.groups * p.size, ALIGNMENT)
    scratch = round_up(blank + 8 * slider.cells * (most * height.stride + height.span), ALIGNMENT)
    strips = p.pixels // width.outputs * cdiv(width.outputs, mr)

    def bind(threads: int) -> Launch:
        planes = strips // height.outputs
        rows = min(most, cdiv(height.outputs, cdiv(threads, planes)))
        residual = p.residual.strides if p.residual else Index(0, 0, 0, 0, 0)
        strides = p.x.strides, p.out.strides, residual, p.size if p.bias else 0
        ending = activation_code(p.activation, p.element)
        job = _Strips(Static(slider), p.slides, p.groups, rows, *strides, blank, *ending)
        elements = "uint8", p.element, "uint8", "uint8", "uint8"
        run = slide_strips.bind(job, elements, threads, Workspace(scratch))
        return weights.with_form(p, run, weights.panels(panelled, lanes, threads))

    row = max(mr * width.taps / 2, 1.5 * slider.cells)
    computing = strips * (cdiv(p.groups, lanes) * (height.taps * row + 20) + 40)
    reading = streaming_cycles(p.bytes / 2 * (p.bytes > machine().l2))
    workspace = Workspace(scratch, weights.panels_bytes(panelled, lanes))
    cost = overlapped(computing, reading) + weights.packing_cycles(p, workspace.shared)
    layout = {"mr": mr, "nr": lanes, "mc": most * mr, "lanes": "groups", "patch": False}
    return Schedule(cost, bind, workspace, strips, layout)
