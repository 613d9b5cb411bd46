"""Winograd's F(m x m, r x r): its matrices, and the routines that apply them to vectors.

With n = m + r - 1, the m by m outputs of an r by r filter g on an n by n tile d are

    A' [(G g G') * (B' d B)] A

which takes n * n products in place of r * r * m * m. Each lane of a vector is one channel.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cpukernels.ops.blocks.matrix import Matrix, at
from cpukernels.runtime.compiled import interface
from cpukernels.simd import (
    ALL,
    Span,
    Vector,
    advance,
    fma,
    load,
    native_lanes,
    opaque,
    prefetch,
    reduce_sum,
    select,
    size_of,
    splat,
    store,
    traced,
    view,
)

# Where the polynomials are evaluated, beside infinity. Floats hold these and their products
# exactly, and their magnitudes lie near 1, which keeps the transforms' rounding errors small.
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}

Rows = list[list[float]]


def _with_roots(roots: Sequence[float], length: int) -> list[float]:
    """The coefficients of the product of all (x - root), lowest first."""
    terms = [1.0] + [0.0] * (length - 1)
    for root in roots:
        terms = [lower - root * own for lower, own in zip([0.0, *terms], terms, strict=False)]
    return terms


class Scheme(NamedTuple):
    """A tile size and an element type, fixed at compile time."""

    element: str
    n: int
    taps: int
    masked: bool = False  # whether the last vector of a pixel may be partial

    @property
    def m(self) -> int:
        return self.n - self.taps + 1

    @property
    def lanes(self) -> int:
        return native_lanes(self.element)

    @property
    def size(self) -> int:
        return size_of(self.element)

    def input_matrix(self) -> Rows:
        """B'."""
        points = _POINTS[self.n]
        return [_with_roots([b for b in points if b != a], self.n) for a in (*points, None)]

    def weight_matrix(self) -> Rows:
        """G."""
        points = _POINTS[self.n]
        scales = {a: math.prod(a - b for b in points if b != a) for a in points}
        rows = [[a**k / scales[a] for k in range(self.taps)] for a in points]
        return [*rows, [0.0] * (self.taps - 1) + [1.0]]

    def output_matrix(self) -> Rows:
        """A'."""
        return [[*(a**i for a in _POINTS[self.n]), i == self.m - 1] for i in range(self.m)]


def _combine(factors: Sequence[float], vectors: Sequence[Vector]) -> Vector:
    """A linear combination. It starts from a factor of 1 if it has one, which saves a product."""
    terms = [(float(factor), x) for factor, x in zip(factors, vectors, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else fma(x, factor, total)
    return total


def _sandwich(matrix: Rows, size: int, read: Any, write: Any) -> None:
    """`write(i, j, x)` for each element of `matrix @ square @ matrix'`; `read` gives the square."""
    half = []
    for j in range(size):
        column = [read(i, j) for i in range(size)]
        half.append([_combine(factors, column) for factors in matrix])
    for i, row in enumerate(zip(*half, strict=True)):
        for j, factors in enumerate(matrix):
            write(i, j, _combine(factors, row))


class Window(NamedTuple):
    """Rows of pixels with contiguous channels. Only those within the bounds may be touched."""

    data: Span  # row 0 and column 0, even if that is out of bounds
    row_stride: int
    column_stride: int
    top: int
    bottom: int
    left: int
    right: int


@traced
def _cells(window: Window, side: int, first: int, spare: Span) -> tuple[Span, ...]:
    """The pixels of a square from column `first` on. `spare` stands in for any out of bounds."""
    rows = [(window.top <= i) & (i < window.bottom) for i in range(side)]
    columns = [(window.left <= first + j) & (first + j < window.right) for j in range(side)]
    start = window.data + first * window.column_stride
    return tuple(
        opaque(
            select(row & column, start + (i * window.row_stride + j * window.column_stride), spare)
        )
        for i, row in enumerate(rows)
        for j, column in enumerate(columns)
    )


@interface
def transform_inputs(
    routine: int, tiles: int, channels: int, x: Window, zeros: Span, v: Matrix
) -> None:
    """Transform a row of tiles. Element e of tile t goes to the channels at `at(v, t, e)`."""


@traced
def _input_tile(scheme: Scheme, cells: Any, c: int, live: int, ahead: int, v: Matrix) -> None:
    def read(i: int, j: int) -> Vector:
        cell = view(cells[i * scheme.n + j], scheme.element) + c
        if j >= scheme.taps - 1:  # the next tile's new columns
            prefetch(advance(cell, ahead), 2)
        return load(cell, 0, live if scheme.masked else ALL)

    def write(i: int, j: int, x: Vector) -> None:
        store(at(v, 0, i * scheme.n + j, scheme.element), c, x, live if scheme.masked else ALL)

    _sandwich(scheme.input_matrix(), scheme.n, read, write)


@transform_inputs.routine()
def input_tiles(
    scheme: Scheme, tiles: int, channels: int, x: Window, zeros: Span, v: Matrix
) -> None:
    """B' d B."""
    for t in range(tiles):
        cells = _cells(x, scheme.n, t * scheme.m, zeros)
        tile = Matrix(at(v, t, 0), v.row_stride, v.column_stride)
        for c in range(0, channels, scheme.lanes):
            _input_tile(scheme, cells, c, channels - c, scheme.m * x.column_stride, tile)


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
    cells: Any,
    addends: Any,
    bias: Span,
    floor: Any,
    c: int,
    count: int,
) -> Vector:
    """It returns zeros if all of the sums are finite, and else some NaN."""
    live = count if scheme.masked else ALL
    shift, checks = load(view(bias, scheme.element), c, live), [splat(0, scheme.element)] * scheme.m

    def read(i: int, j: int) -> Vector:
        return load(at(sums, 0, i * scheme.n + j, scheme.element), c, live)

    def write(i: int, j: int, x: Vector) -> None:
        checks[j] = fma(x, 0.0, checks[j])
        x = x + shift + load(view(addends[i * scheme.m + j], scheme.element), c, live)
        store(view(cells[i * scheme.m + j], scheme.element), c, select(x < floor, floor, x), live)

    _sandwich(scheme.output_matrix(), scheme.n, read, write)
    return sum(checks[1:], checks[0])


@transform_outputs.routine()
def output_tiles(
    scheme: Scheme, tiles: int, filters: int, sums: Matrix, out: Window, ending: Ending
) -> None:
    """A' s A."""
    floor = splat(0.0 if ending.relu else -math.inf, scheme.element)
    check = splat(0, scheme.element)
    for t in range(tiles):
        cells = _cells(out, scheme.m, t * scheme.m, ending.sink)
        addends = _cells(ending.addend, scheme.m, t * scheme.m, ending.zeros)
        tile = Matrix(at(sums, t, 0), sums.row_stride, sums.column_stride)
        for c in range(0, filters, scheme.lanes):
            check += _output_tile(scheme, tile, cells, addends, ending.bias, floor, c, filters - c)
    if reduce_sum(check) != 0:
        ending.alarm[0] = 1


@traced
def weight_tile(scheme: Scheme, taps: Span, tap_step: int, out: Span, element_step: int) -> None:
    """G g G', for one vector of filters. The steps count elements."""
    _sandwich(
        scheme.weight_matrix(),
        scheme.taps,
        lambda i, j: load(taps, (scheme.taps * i + j) * tap_step),
        lambda i, j, x: store(out, (i * scheme.n + j) * element_step, x),
    )
