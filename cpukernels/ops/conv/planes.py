"""`depthwise` for contiguous rows, with no patch: inputs are loaded once for a column of taps.

The lanes are neighbouring pixels, and the tile is one vector of each of a few rows. A load that
is shifted by a tap straddles two cache lines and so costs double, but it serves every row of the
tile that reads it. Masks leave out the padding at the sides; zeros stand in for a row of it.
"""

import itertools
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.matrix import Matrix, corner
from cpukernels.loops.tasks import even_block
from cpukernels.ops.conv import weights
from cpukernels.ops.conv.cost import overlapped, streaming_cycles
from cpukernels.ops.conv.patch import clear
from cpukernels.ops.conv.problem import Convolution, Index, Slide
from cpukernels.ops.conv.sliding import Slider, prefetch_lines, tile_length
from cpukernels.ops.conv.views import divide, dot
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.ops.matmul.microkernel import (
    NO_ACTIVATION,
    Accumulators,
    Activate,
    Epilogue,
    Tile,
    apply_epilogue,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import ALIGNMENT, Workspace
from cpukernels.simd import (
    TARGET,
    Span,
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
    round_up,
    select,
    shuffle,
    splat,
    traced,
    view,
)

_WIDEST = 1024  # outputs in a task's rows, which bounds its row of zeros
_TASK = 16384  # outputs


class _Planes(NamedTuple):
    slider: Any  # a `Static`
    slides: tuple[Slide, ...]
    filters: int  # of each channel
    outputs: int  # filters in all
    box: Index  # of a task
    x: Index
    out: Index
    residual: Index
    bias: int
    zeros_bytes: int
    relu: int
    activation: Activate


def has_plain_planes(p: Convolution) -> bool:
    """Whether the kernel is a usual square, no operand needs a copy, and masks are cheap."""
    _, depth, height, width = p.slides
    tensors = (each for each in (p.x, p.out, p.residual) if each)
    ready = all(each.element == p.element and each.strides.w == p.size for each in tensors)
    shapes = {(each.taps, each.stride, each.dilation) for each in (height, width)}
    usual = any(shapes == {(taps, stride, 1)} for taps in (3, 5, 7) for stride in (1, 2))
    flat = depth.taps == 1 and not depth.reads_padding
    return ready and usual and flat and TARGET.isa in ("avx2", "avx512")


@traced
def _row_starts(s: _Planes, plane: Span, top: int, blank: Span) -> tuple[Span, ...]:
    inside = [(top + i >= 0) & (top + i < s.slides[2].inputs) for i in range(s.slider.cells)]
    starts = (
        select(each, advance(plane, (top + i) * s.x.h), blank) for i, each in enumerate(inside)
    )
    return tuple(view(start, s.slider.tile.element) for start in starts)


@traced
def _convolve_tile(
    slider: Slider, starts: Any, j: int, before: int, after: int, taps: Span
) -> Accumulators:
    """The inputs from cell j of each row on. Those from `before` up to `after` are no padding."""
    tile, stride = slider.tile, slider.stride
    totals, wide = [splat(0, tile.element, tile.lanes)] * tile.mr, stride * tile.lanes
    reach = wide + slider.taps
    low, high = (cast(minimum(maximum(edge - j, 0), reach), "int32") for edge in (before, after))
    places = (iota("int32", wide) + t for t in range(slider.taps))
    masks = [(place >= low) & (place < high) for place in places]
    cells = itertools.product(range(slider.cells), range(slider.taps))
    for r, t in sorted(cells, key=lambda cell: cell[slider.by_columns]):
        x = load(starts[r], j + t, masks[t], lanes=wide)
        x = shuffle(x, x, range(0, wide, stride))
        for i in range(tile.mr):
            if 0 <= r - i * stride < slider.taps:
                totals[i] = fma(x, taps[(r - i * stride) * slider.taps + t], totals[i])
    return tuple((total,) for total in totals)


@inline
def _band(
    s: _Planes,
    o: Index,
    width: int,
    x: Span,
    taps: Span,
    c: Matrix,
    epilogue: Epilogue,
    blank: Span,
) -> None:
    """One row of tiles, whose first output is `o`."""
    (_, depth, down, across), slider, tile = s.slides, s.slider, s.slider.tile
    left, rows = o.w * slider.stride - across.before, minimum(down.outputs - o.h, tile.mr)
    channel, _ = divide(o.c, s.filters)
    plane = x + dot((o.n, o.d * depth.stride - depth.before, 0, left, channel), s.x)
    top = o.h * slider.stride - down.before
    starts = _row_starts(s, plane, top, blank)
    upcoming = plane + (top + slider.cells) * s.x.h
    for j in range(0, width, tile.nr):
        first, end = j * slider.stride, corner(c, 0, j)
        if width > tile.nr:  # narrower rows are one stream, which the hardware follows
            prefetch_lines(upcoming + first * s.x.w, tile.mr, s.x.h * slider.stride)
            prefetch_lines(end.data + tile.mr * s.out.h, tile.mr, s.out.h)
        sums = _convolve_tile(slider, starts, first, -left, across.inputs - left, taps)
        ending = Epilogue(
            epilogue.bias, corner(epilogue.addend, 0, j), epilogue.relu, NO_ACTIVATION
        )
        apply_epilogue(tile, sums, rows, width - j, end, ending)
    if epilogue.activation:  # on whole rows, which is quicker than a vector at a time
        epilogue.activation(rows, width, c)


@inline
def _task(
    index: int,
    blank: Span,
    s: _Planes,
    x: Span,
    weight: Span,
    bias: Span,
    residual: Span,
    out: Span,
) -> None:
    (_, depth, down, across), box = s.slides, s.box
    index, w = divmod(index, (across.outputs + box.w - 1) // box.w)
    index, h = divmod(index, (down.outputs + box.h - 1) // box.h)
    index, f = divmod(index, (s.outputs + box.c - 1) // box.c)
    n, d = divmod(index, depth.outputs)
    width = minimum(across.outputs - w * box.w, box.w)
    clear(blank, s.zeros_bytes)
    for c in range(f * box.c, minimum((f + 1) * box.c, s.outputs)):
        taps, shift = weight + c * s.slider.taps * s.slider.taps, Matrix(bias + c * s.bias, 0, 0)
        for i in range(h * box.h, minimum((h + 1) * box.h, down.outputs), s.slider.tile.mr):
            o = Index(n, d, i, w * box.w, c)
            addend = Matrix(residual + dot(o, s.residual), s.residual.h, s.residual.w)
            result = Matrix(out + dot(o, s.out), s.out.h, s.out.w)
            _band(
                s, o, width, x, taps, result, Epilogue(shift, addend, s.relu, s.activation), blank
            )


@kernel
def convolve_planes(
    team: Team, s: _Planes, x: Span, weight: Span, bias: Span, residual: Span, out: Span
) -> None:
    """`out = activation(convolve(x, weight) + bias + residual)`."""
    (items, depth, down, across), box = s.slides, s.box
    boxes = ((down.outputs + box.h - 1) // box.h) * ((across.outputs + box.w - 1) // box.w)
    tasks = items.outputs * depth.outputs * ((s.outputs + box.c - 1) // box.c) * boxes
    parallel(team, tasks, _task, (s, x, weight, bias, residual, out))


def planes(p: Convolution, settings: Settings) -> Schedule:
    """16 registers hold only a column of taps, but other algorithms add them row by row."""
    mc = settings.layout.get("conv", "mc")
    by_columns = TARGET.registers < 32 and not settings.reproducible
    (items, depth, height, width), outputs = p.space, p.groups * p.filters
    mr, lanes = tile_length(height), native_lanes(p.element)
    lanes //= 2 if 2 * width <= lanes and TARGET.isa == "avx512" else 1  # fewer loads straddle
    tile = Tile(p.element, p.element, mr, 1, clamped=True, masked=True, width=lanes)
    slider = Slider(tile, p.slides[3].taps, p.slides[3].stride, by_columns)
    columns = even_block(width, min(cdiv(mc or _TASK, mr), _WIDEST), lanes)
    rows = even_block(height, (mc or _TASK) // columns, mr)
    box = Index(1, 1, rows, columns, min(max(_TASK // (rows * columns), 1), outputs))
    blank = round_up((columns * slider.stride + slider.taps) * p.size, ALIGNMENT)

    def bind(threads: int) -> Launch:
        residual = p.residual.strides if p.residual else Index(0, 0, 0, 0, 0)
        strides = p.x.strides, p.out.strides, residual, p.size if p.bias else 0
        ending = activation_code(p.activation, p.element)
        job = _Planes(Static(slider), p.slides, p.filters, outputs, box, *strides, blank, *ending)
        elements = "uint8", p.element, "uint8", "uint8", "uint8"
        run = convolve_planes.bind(job, elements, threads, Workspace(blank))
        return weights.with_form(p, run, weights.rows(p))

    bands = items * depth * outputs * cdiv(height, mr)
    step = max(mr * p.taps / 2, 2 * slider.cells * slider.taps * slider.stride)
    computing = bands * (cdiv(width, lanes) * (step + 40) + 40)
    reading = streaming_cycles(p.bytes / 2 * (p.bytes > machine().l2))
    layout = {"mr": mr, "nr": lanes, "mc": rows * columns, "lanes": "pixels", "patch": False}
    workspace = Workspace(blank, weights.rows_bytes(p))
    return Schedule(overlapped(computing, reading), bind, workspace, bands, layout)
