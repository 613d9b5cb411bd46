"""The routines that transform Winograd's tiles. Each lane of a vector is one channel."""

import math
from typing import Any, NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.conv.problem import Index
from cpukernels.ops.conv.winograd.guard import (
    Source,
    Summary,
    add_norms,
    check_windows,
    holds_integers,
    pixel_norms,
    tile_norm,
)
from cpukernels.ops.conv.winograd.scheme import Scheme, load_channels, sandwich, times
from cpukernels.simd import (
    Span,
    Vector,
    advance,
    fma,
    inline,
    load,
    maximum,
    minimum,
    pin_to_register,
    prefetch,
    select,
    splat,
    stack,
    store,
    traced,
    view,
)
from cpukernels.simd.compress import lowest_bit, mask_bits

_CHUNK = 64  # channels that are transformed at a time

Cells = tuple[Span, ...]


class Window(NamedTuple):
    """Rows of pixels with contiguous channels. Only those within the bounds may be touched."""

    data: Span  # row 0 and column 0, even if that is out of bounds
    row_stride: int
    column_stride: int
    top: int
    bottom: int
    left: int
    right: int


class Guard(NamedTuple):
    """What the guard needs for a row of tiles, from its first tile and channel on."""

    summary: Summary
    norms: Span  # for each tile, summed over the taps in depth
    marks: Span  # a byte for each tile, which is set if it must be done again directly


def _cell(scheme: Scheme, window: Window, i: int, j: int, spare: Span | None) -> Span:
    """`spare` stands in for a pixel that is out of bounds. Without it, the pixel must be within."""
    cell = window.data + (i * window.row_stride + j * window.column_stride)
    if spare is not None:
        inside = (window.top <= i) & (i < window.bottom) & (window.left <= j) & (j < window.right)
        cell = select(inside, cell, spare)
    return pin_to_register(view(cell, scheme.element))


@traced
def _column(scheme: Scheme, window: Window, j: int, spare: Span | None) -> Cells:
    return tuple(_cell(scheme, window, i, j, spare) for i in range(scheme.n))


@traced
def _square(scheme: Scheme, window: Window, first: int, spare: Span | None) -> Cells:
    """A tile's outputs, from column `first` on."""
    side = range(scheme.m)
    return tuple(_cell(scheme, window, i, first + j, spare) for i in side for j in side)


@interface
def transform_inputs(
    routine: int, tiles: int, channels: int, x: Window, zeros: Span, v: Matrix, guard: Guard
) -> None:
    """Transform a row of tiles. Element e of tile t goes to the channels at `at(v, t, e)`."""


@traced
def _half(scheme: Scheme) -> Span:
    return stack(scheme.element, scheme.n * scheme.n * _CHUNK)


@traced
def _no_shares(scheme: Scheme) -> tuple[Vector, ...]:
    """A vector for each pixel of a column, whose lanes will add up to its norm."""
    return (splat(0, scheme.element),) * scheme.n


@traced
def _input_column(
    scheme: Scheme,
    column: Cells,
    c: int,
    end: int,
    half: Span,
    ahead: int,
    guard: Guard,
    shares: tuple[Vector, ...],
) -> tuple[Vector, ...]:
    """It returns `shares` with these channels added."""
    for cell in column:
        prefetch(advance(cell + c, ahead), 2)
    vectors = [load(cell, c, scheme.live(end - c)) for cell in column]
    for i, x in enumerate(times(scheme.input_matrix(), vectors)):
        store(half, i * scheme.n * _CHUNK, x)
    if scheme.direct:
        return shares
    scales = load_channels(scheme, guard.summary.scales, c, end - c)
    return tuple(fma(abs(x), scales, share) for x, share in zip(vectors, shares, strict=True))


@traced
def _elements(scheme: Scheme, v: Matrix, t: int, i: int) -> Cells:
    """Row i of a transformed tile."""
    return tuple(
        pin_to_register(at(v, t, i * scheme.n + j, scheme.element)) for j in range(scheme.n)
    )


@traced
def _slot(scheme: Scheme, column: int) -> Any:
    """`column % n`, below 2 * n. The columns of `half` are a ring."""
    return select(column < scheme.n, column, column - scheme.n)


@traced
def _ring(scheme: Scheme, half: Span, first: int) -> Cells:
    """The first row of `half`, from slot `first` on."""
    return tuple(half + _slot(scheme, first + j) * _CHUNK for j in range(scheme.n))


@traced
def _input_row(scheme: Scheme, ring: Cells, index: int, c: int, end: int, elements: Cells) -> None:
    vectors = [load(column, index) for column in ring]
    for element, x in zip(elements, times(scheme.input_matrix(), vectors), strict=True):
        store(element, c, x, scheme.live(end - c))


@inline
def _guard_inputs(
    scheme: Scheme, x: Window, t: int, channels: int, norms: Span, guard: Guard
) -> None:
    left, right = maximum(x.left, t * scheme.m), minimum(x.right, t * scheme.m + scheme.n)
    norm, passes = tile_norm(scheme, norms, (x.bottom - x.top) * maximum(right - left, 0))
    view(guard.norms, scheme.element)[t] += norm
    if view(guard.summary.integers, scheme.element)[0]:
        for i in range(x.top, x.bottom):
            for j in range(left, right):
                pixel = x.data + (i * x.row_stride + j * x.column_stride)
                passes = passes and not holds_integers(scheme, pixel, channels)
    if not passes:
        guard.marks[t] = 1


@transform_inputs.routine()
def input_tiles(
    scheme: Scheme, tiles: int, channels: int, x: Window, zeros: Span, v: Matrix, guard: Guard
) -> None:
    """B' d B. It prefetches the next tile.

    A tile is more vectors than there are registers. So a first pass transforms its columns into
    `half[row][column][channel]`, and a second pass transforms the rows of that. If one chunk holds
    all channels, the columns that a tile shares with the one before are there already.
    """
    half, norms, ahead = _half(scheme), pixel_norms(scheme), scheme.m * x.column_stride
    whole = x.top == 0 and x.bottom == scheme.n
    for t in range(tiles):
        first = t * scheme.m % scheme.n
        known = scheme.n - scheme.m if t and channels <= _CHUNK else 0
        for start in range(0, channels, _CHUNK):
            end = minimum(start + _CHUNK, channels)
            for i in range(known, scheme.n):
                j, slot = t * scheme.m + i, _slot(scheme, first + i)
                inside = whole & (x.left <= j) & (j < x.right)
                column = _column(scheme, x, j, None) if inside else _column(scheme, x, j, zeros)
                shares = _no_shares(scheme)
                for c in range(start, end, scheme.lanes):
                    target = half + (slot * _CHUNK + c - start)
                    shares = _input_column(scheme, column, c, end, target, ahead, guard, shares)
                add_norms(scheme, norms, slot, shares, start == 0)
            ring = _ring(scheme, half, first)
            for i in range(scheme.n):
                row, elements = i * scheme.n * _CHUNK - start, _elements(scheme, v, t, i)
                for c in range(start, end, scheme.lanes):
                    _input_row(scheme, ring, row + c, c, end, elements)
        if not scheme.direct:
            _guard_inputs(scheme, x, t, channels, norms, guard)


class Ending(NamedTuple):
    """What the output transform needs beside its operand and result."""

    bias: Span
    addend: Window
    relu: int
    zeros: Span  # stands in for the addend's pixels that are out of bounds
    sink: Span  # and this for the result's
    guard: Guard
    check: int  # the address of a `check_windows` routine
    source: Source
    first: Index  # the first output


@interface
def transform_outputs(
    routine: int, tiles: int, filters: int, sums: Matrix, out: Window, ending: Ending
) -> None:
    """Turn a row of tiles into outputs, with the bias, the addend and relu."""


def _plain_outputs(scheme: Scheme, sums: Matrix, c: int, count: int, write: Any) -> None:
    matrix = scheme.output_matrix()

    def read(i: int, j: int) -> Vector:
        return load_channels(scheme, at(sums, 0, i * len(matrix[0]) + j), c, count)

    sandwich(matrix, read, write)


@traced
def _output_tile(
    scheme: Scheme,
    sums: Matrix,
    cells: Cells,
    addends: Cells,
    bias: Span,
    floor: Vector,
    ahead: int,
    c: int,
    count: int,
) -> Vector:
    """It returns the least of the plain outputs in size, or NaN if one is not finite."""
    live = scheme.live(count)
    shift, checks = load(view(bias, scheme.element), c, live), [splat(0, scheme.element)] * 2
    least = [splat(math.inf, scheme.element)] * 2

    def write(i: int, j: int, x: Vector) -> None:
        prefetch(advance(cells[i * scheme.m + j] + c, ahead), 2)
        checks[j % 2] = fma(x, 0.0, checks[j % 2])
        least[j % 2] = select(least[j % 2] < abs(x), least[j % 2], abs(x))
        x = x + shift + load(addends[i * scheme.m + j], c, live)
        store(cells[i * scheme.m + j], c, select(x < floor, floor, x), live)

    _plain_outputs(scheme, sums, c, count, write)
    return select(least[0] < least[1], *least) + (checks[0] + checks[1])


@traced
def _kept_outputs(scheme: Scheme, sums: Matrix, c: int, count: int, limits: Vector) -> Span:
    """The plain outputs once more, as `check_windows` takes them."""
    m, lanes = scheme.m, scheme.lanes
    y = stack(scheme.element, (m * m + 1) * lanes)
    _plain_outputs(scheme, sums, c, count, lambda i, j, x: store(y, (i * m + j) * lanes, x))
    store(y, m * m * lanes, limits)
    return y


@inline
def _guard_outputs(
    scheme: Scheme, ending: Ending, t: int, c: int, count: int, sums: Matrix, least: Vector
) -> None:
    guard, o = ending.guard, ending.first
    limits = load_channels(scheme, guard.summary.limits, c, count)
    limits *= view(guard.norms, scheme.element)[t]
    suspects = mask_bits(~(least >= limits))
    if not suspects:
        return
    y = _kept_outputs(scheme, sums, c, count, limits)
    while suspects and not guard.marks[t]:
        lane, w = lowest_bit(suspects), o.w + t * scheme.m * ending.source.width.dilation
        first = Index(o.n, o.d, o.h, w, o.c + c + lane)
        check_windows(ending.check, ending.source, first, view(y + lane, "uint8"), guard.marks + t)
        suspects &= suspects - 1


@transform_outputs.routine()
def output_tiles(
    scheme: Scheme, tiles: int, filters: int, sums: Matrix, out: Window, ending: Ending
) -> None:
    """A' s A. It prefetches the next tile's outputs."""
    floor = splat(0.0 if ending.relu else -math.inf, scheme.element)
    ahead = scheme.m * out.column_stride
    for t in range(tiles):
        j = t * scheme.m
        if out.bottom == scheme.m and j + scheme.m <= out.right:
            cells, addends = _square(scheme, out, j, None), _square(scheme, ending.addend, j, None)
        else:
            cells = _square(scheme, out, j, ending.sink)
            addends = _square(scheme, ending.addend, j, ending.zeros)
        tile = Matrix(at(sums, t, 0), sums.row_stride, sums.column_stride)
        for c in range(0, filters, scheme.lanes):
            count = filters - c
            least = _output_tile(scheme, tile, cells, addends, ending.bias, floor, ahead, c, count)
            if not scheme.direct:
                _guard_outputs(scheme, ending, t, c, count, tile, least)


@traced
def weight_tile(scheme: Scheme, taps: Span, tap_step: int, out: Span, element_step: int) -> None:
    """G g G', for one vector of filters. The steps count elements."""
    sandwich(
        scheme.weight_matrix(),
        lambda i, j: load(taps, (scheme.taps * i + j) * tap_step),
        lambda i, j, x: store(out, (i * scheme.n + j) * element_step, x),
    )
