"""The routines that transform Winograd's tiles. Each lane of a vector is one channel."""

import math
from typing import NamedTuple

from cpukernels.ops.blocks.matrix import Matrix, at
from cpukernels.ops.conv.winograd.scheme import Scheme, sandwich, times
from cpukernels.runtime.compiled import interface
from cpukernels.simd import (
    Span,
    Vector,
    advance,
    fma,
    load,
    minimum,
    opaque,
    prefetch,
    reduce_sum,
    select,
    splat,
    stack,
    store,
    traced,
    view,
)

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


def _cell(scheme: Scheme, window: Window, i: int, j: int, spare: Span) -> Span:
    """`spare` stands in for a pixel that is out of bounds."""
    inside = (window.top <= i) & (i < window.bottom) & (window.left <= j) & (j < window.right)
    cell = window.data + (i * window.row_stride + j * window.column_stride)
    return opaque(view(select(inside, cell, spare), scheme.element))


@traced
def _column(scheme: Scheme, window: Window, j: int, spare: Span) -> Cells:
    return tuple(_cell(scheme, window, i, j, spare) for i in range(scheme.n))


@traced
def _square(scheme: Scheme, window: Window, first: int, spare: Span) -> Cells:
    """A tile's outputs, from column `first` on."""
    side = range(scheme.m)
    return tuple(_cell(scheme, window, i, first + j, spare) for i in side for j in side)


@interface
def transform_inputs(
    routine: int, tiles: int, channels: int, x: Window, zeros: Span, v: Matrix
) -> None:
    """Transform a row of tiles. Element e of tile t goes to the channels at `at(v, t, e)`."""


@traced
def _half(scheme: Scheme) -> Span:
    return stack(scheme.element, scheme.n * scheme.n * _CHUNK)


@traced
def _input_column(scheme: Scheme, column: Cells, c: int, end: int, half: Span, ahead: int) -> None:
    for cell in column:
        prefetch(advance(cell + c, ahead), 2)
    vectors = [load(cell, c, scheme.live(end - c)) for cell in column]
    for i, x in enumerate(times(scheme.input_matrix(), vectors)):
        store(half, i * scheme.n * _CHUNK, x)


@traced
def _elements(scheme: Scheme, v: Matrix, t: int, i: int) -> Cells:
    """Row i of a transformed tile."""
    return tuple(opaque(at(v, t, i * scheme.n + j, scheme.element)) for j in range(scheme.n))


@traced
def _input_row(scheme: Scheme, half: Span, c: int, end: int, elements: Cells) -> None:
    vectors = [load(half, j * _CHUNK) for j in range(scheme.n)]
    for element, x in zip(elements, times(scheme.input_matrix(), vectors), strict=True):
        store(element, c, x, scheme.live(end - c))


@transform_inputs.routine()
def input_tiles(
    scheme: Scheme, tiles: int, channels: int, x: Window, zeros: Span, v: Matrix
) -> None:
    """B' d B. It prefetches the next tile.

    A tile is more vectors than there are registers. So a first pass transforms its columns into
    `half[row][column][channel]`, and a second pass transforms the rows of that.
    """
    half, ahead = _half(scheme), scheme.m * x.column_stride
    for t in range(tiles):
        for start in range(0, channels, _CHUNK):
            end = minimum(start + _CHUNK, channels)
            for j in range(scheme.n):
                column = _column(scheme, x, t * scheme.m + j, zeros)
                for c in range(start, end, scheme.lanes):
                    _input_column(scheme, column, c, end, half + (j * _CHUNK + c - start), ahead)
            for i in range(scheme.n):
                row, elements = half + i * scheme.n * _CHUNK, _elements(scheme, v, t, i)
                for c in range(start, end, scheme.lanes):
                    _input_row(scheme, row + (c - start), c, end, elements)


class Ending(NamedTuple):
    """What the output transform needs beside its operand and result."""

    bias: Span
    addend: Window
    relu: int
    zeros: Span  # stands in for the addend's pixels that are out of bounds
    sink: Span  # and this for the result's
    alarm: Span  # a byte that is set if a sum is not finite


@interface
def transform_outputs(
    routine: int, tiles: int, filters: int, sums: Matrix, out: Window, ending: Ending
) -> None:
    """Turn a row of tiles into outputs, with the bias, the addend and relu."""


@traced
def _output_tile(
    scheme: Scheme,
    sums: Matrix,
    cells: Cells,
    addends: Cells,
    bias: Span,
    floor: Vector,
    c: int,
    count: int,
) -> Vector:
    """It returns zeros if all of the sums are finite, and else some NaN."""
    live = scheme.live(count)
    shift, checks = load(view(bias, scheme.element), c, live), [splat(0, scheme.element)] * scheme.m

    def read(i: int, j: int) -> Vector:
        return load(at(sums, 0, i * scheme.n + j, scheme.element), c, live)

    def write(i: int, j: int, x: Vector) -> None:
        checks[j] = fma(x, 0.0, checks[j])
        x = x + shift + load(addends[i * scheme.m + j], c, live)
        store(cells[i * scheme.m + j], c, select(x < floor, floor, x), live)

    sandwich(scheme.output_matrix(), scheme.n, read, write)
    return sum(checks[1:], checks[0])


@transform_outputs.routine()
def output_tiles(
    scheme: Scheme, tiles: int, filters: int, sums: Matrix, out: Window, ending: Ending
) -> None:
    """A' s A."""
    floor = splat(0.0 if ending.relu else -math.inf, scheme.element)
    check = splat(0, scheme.element)
    for t in range(tiles):
        cells = _square(scheme, out, t * scheme.m, ending.sink)
        addends = _square(scheme, ending.addend, t * scheme.m, ending.zeros)
        tile = Matrix(at(sums, t, 0), sums.row_stride, sums.column_stride)
        for c in range(0, filters, scheme.lanes):
            check += _output_tile(scheme, tile, cells, addends, ending.bias, floor, c, filters - c)
    if reduce_sum(check) != 0:
        ending.alarm[0] = 1


@traced
def weight_tile(scheme: Scheme, taps: Span, tap_step: int, out: Span, element_step: int) -> None:
    """G g G', for one vector of filters. The steps count elements."""
    sandwich(
        scheme.weight_matrix(),
        scheme.taps,
        lambda i, j: load(taps, (scheme.taps * i + j) * tap_step),
        lambda i, j, x: store(out, (i * scheme.n + j) * element_step, x),
    )
