"""The routines that transform Winograd's tiles. Each lane of a vector is one channel."""

import functools
import math
import operator
from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.ops.conv.problem import Index
from cpukernels.ops.conv.winograd.guard import (
    CheckWindows,
    Guard,
    Source,
    add_norms,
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


class Region(NamedTuple):
    """Rows of pixels with contiguous channels. Only those within the bounds may be touched."""

    data: Span  # row 0 and column 0, even if that is out of bounds
    row_stride: int
    column_stride: int
    top: int
    bottom: int
    left: int
    right: int


class TransformInputs(Fn):
    """Transforms a row of tiles. Element e of tile t goes to the channels at `at(v, t, e)`."""

    def __call__(
        self, tiles: int, channels: int, x: Region, zeros: Span, v: Matrix, guard: Guard
    ) -> None: ...


@TransformInputs.routine()
def input_tiles(
    scheme: Scheme, tiles: int, channels: int, x: Region, zeros: Span, v: Matrix, guard: Guard
) -> None:
    """Compute B' d B, and prefetch the next tile.

    A tile is more vectors than there are registers. So a first pass transforms its columns into
    `half[row][column][channel]`, and a second pass transforms the rows of that. If one chunk holds
    all channels, the columns that a tile shares with the one before are there already, which
    saves 5 to 15%.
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


@traced
def _input_column(
    s: Scheme, column: Cells, c: int, end: int, half: Span, ahead: int, guard: Guard, shares: Any
) -> tuple[Vector, ...]:
    """Transform a vector of each pixel of a column. Return `shares` with these channels added."""
    for cell in column:
        prefetch(advance(cell + c, ahead), 2)
    vectors = [load(cell, c, s.live(end - c)) for cell in column]
    for i, x in enumerate(times(s.input_matrix(), vectors)):
        store(half, i * s.n * _CHUNK, x)
    if s.direct:
        return shares
    scales = load_channels(s, guard.weights.scales, c, end - c)
    return tuple(fma(abs(x), scales, share) for x, share in zip(vectors, shares, strict=True))


@traced
def _input_row(s: Scheme, ring: Cells, index: int, c: int, end: int, elements: Cells) -> None:
    vectors = [load(column, index) for column in ring]
    for element, x in zip(elements, times(s.input_matrix(), vectors), strict=True):
        store(element, c, x, s.live(end - c))


@inline
def _guard_inputs(s: Scheme, x: Region, t: int, channels: int, norms: Span, guard: Guard) -> None:
    left, right = maximum(x.left, t * s.m), minimum(x.right, t * s.m + s.n)
    norm, passes = tile_norm(s, norms, (x.bottom - x.top) * maximum(right - left, 0))
    view(guard.norms, s.element)[t] += norm
    if view(guard.weights.integers, s.element)[0]:
        for i in range(x.top, x.bottom):
            for j in range(left, right):
                pixel = at(x, i, j)
                passes = passes and not holds_integers(s, pixel, channels)
    if not passes:
        guard.marks[t] = 1


@traced
def _half(s: Scheme) -> Span:
    return stack(s.element, s.n * s.n * _CHUNK)


@traced
def _slot(s: Scheme, column: int) -> Any:
    """Give `column % n`, below 2 * n. The columns of `half` are a ring."""
    return select(column < s.n, column, column - s.n)


@traced
def _ring(s: Scheme, half: Span, first: int) -> Cells:
    """Find the first row of `half`, from slot `first` on."""
    return tuple(half + _slot(s, first + j) * _CHUNK for j in range(s.n))


@traced
def _no_shares(s: Scheme) -> tuple[Vector, ...]:
    """Make a vector for each pixel of a column, whose lanes will add up to its norm."""
    return (splat(0, s.element),) * s.n


@traced
def _elements(s: Scheme, v: Matrix, t: int, i: int) -> Cells:
    """Find row i of a transformed tile."""
    return tuple(pin_to_register(at(v, t, i * s.n + j, s.element)) for j in range(s.n))


@traced
def _column(s: Scheme, x: Region, j: int, spare: Span | None) -> Cells:
    return tuple(_cell(s, x, i, j, spare) for i in range(s.n))


def _cell(s: Scheme, x: Region, i: int, j: int, spare: Span | None) -> Span:
    """Find a pixel, or `spare` if it is out of bounds. Without a spare, it must be within.

    Inner tiles do without, which saves 4 to 8% with few channels.
    """
    cell = at(x, i, j)
    if spare is not None:
        cell = select((x.top <= i) & (i < x.bottom) & (x.left <= j) & (j < x.right), cell, spare)
    return pin_to_register(view(cell, s.element))


class OutputOperands(NamedTuple):
    """What the output transform needs beside the sums and the result."""

    bias: Span
    addend: Region
    relu: int
    zeros: Span  # stands in for the addend's pixels that are out of bounds
    sink: Span  # and this for the result's
    guard: Guard
    check: CheckWindows
    source: Source
    first: Index  # the first output


class TransformOutputs(Fn):
    """Turns a row of tiles into outputs, with the bias, the addend and relu."""

    def __call__(
        self, tiles: int, filters: int, sums: Matrix, out: Region, others: OutputOperands
    ) -> None: ...


@TransformOutputs.routine()
def output_tiles(
    scheme: Scheme, tiles: int, filters: int, sums: Matrix, out: Region, others: OutputOperands
) -> None:
    """Compute A' s A, and prefetch the next tile's outputs."""
    floor = splat(0.0 if others.relu else -math.inf, scheme.element)
    ahead = scheme.m * out.column_stride
    for t in range(tiles):
        j, tile = t * scheme.m, corner(sums, t, 0)
        if out.bottom == scheme.m and j + scheme.m <= out.right:
            cells, addends = _square(scheme, out, j, None), _square(scheme, others.addend, j, None)
        else:
            cells = _square(scheme, out, j, others.sink)
            addends = _square(scheme, others.addend, j, others.zeros)
        for c in range(0, filters, scheme.lanes):
            count = filters - c
            least = _output_tile(scheme, tile, cells, addends, others.bias, floor, ahead, c, count)
            if not scheme.direct:
                _guard_outputs(scheme, others, out, t, c, count, tile, least)


@traced
def _output_tile(
    s: Scheme,
    sums: Matrix,
    out: Cells,
    addends: Cells,
    bias: Span,
    floor: Vector,
    ahead: int,
    c: int,
    count: int,
) -> Vector:
    """Write a vector of filters. Return its least plain output in size, or NaN if not finite."""
    checks = [splat(0, s.element)] * 2
    shift, least = load_channels(s, bias, c, count), [splat(math.inf, s.element)] * 2

    def write(i: int, j: int, x: Vector) -> None:
        prefetch(advance(out[i * s.m + j] + c, ahead), 2)
        checks[j % 2] = fma(x, 0.0, checks[j % 2])
        least[j % 2] = select(least[j % 2] < abs(x), least[j % 2], abs(x))
        x = x + shift + load_channels(s, addends[i * s.m + j], c, count)
        store(out[i * s.m + j], c, select(x < floor, floor, x), s.live(count))

    _plain_outputs(s, sums, c, count, write)
    return select(least[0] < least[1], *least) + (checks[0] + checks[1])


def _plain_outputs(s: Scheme, sums: Matrix, c: int, count: int, write: Any) -> None:
    side = s.m if s.direct else s.n
    sandwich(
        s.output_matrix(), lambda i, j: load_channels(s, at(sums, 0, i * side + j), c, count), write
    )


@inline
def _guard_outputs(
    s: Scheme, a: OutputOperands, out: Region, t: int, c: int, count: int, sums: Matrix, least: Any
) -> None:
    guard, o = a.guard, a.first
    limits = load_channels(s, guard.weights.limits, c, count) * view(guard.norms, s.element)[t]
    if not mask_bits(~(least >= limits)):
        return
    y, suspects = _suspects(s, sums, c, count, limits, out.bottom, out.right - t * s.m)
    while suspects and not guard.marks[t]:
        lane, w = lowest_bit(suspects), o.w + t * s.m * a.source.width.dilation
        first = Index(o.n, o.d, o.h, w, o.c + c + lane)
        a.check(a.source, first, view(y + lane, "uint8"), guard.marks + t)
        suspects &= suspects - 1


@traced
def _suspects(
    s: Scheme, sums: Matrix, c: int, count: int, limits: Vector, rows: int, columns: int
) -> tuple[Span, Any]:
    """Give the plain outputs as `CheckWindows` takes them, and a bit for each lane that needs it.

    An output beyond the image's edge often reads only padding, and is near 0. It passes here.
    """
    y, doubts = stack(s.element, (s.m * s.m + 1) * s.lanes), []

    def write(i: int, j: int, x: Vector) -> None:
        x = select((i < rows) & (j < columns), x, limits)
        doubts.append(~(fma(x, 0.0, abs(x)) >= limits))
        store(y, (i * s.m + j) * s.lanes, x)

    _plain_outputs(s, sums, c, count, write)
    store(y, s.m * s.m * s.lanes, limits)
    return y, mask_bits(functools.reduce(operator.or_, doubts))


@traced
def _square(s: Scheme, out: Region, first: int, spare: Span | None) -> Cells:
    """Find a tile's outputs, from column `first` on."""
    return tuple(_cell(s, out, i, first + j, spare) for i in range(s.m) for j in range(s.m))


@traced
def weight_tile(s: Scheme, taps: Span, tap_step: int, out: Span, element_step: int) -> None:
    """Compute G g G' for one vector of filters. The steps count elements."""
    sandwich(
        s.weight_matrix(),
        lambda i, j: load(taps, (s.taps * i + j) * tap_step),
        lambda i, j, x: store(out, (i * s.n + j) * element_step, x),
    )
