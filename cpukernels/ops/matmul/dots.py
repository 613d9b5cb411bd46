"""A tile of dot products, for when A's rows and B's columns are both contiguous.

The vectors run along k, so B needs no transposing; the lanes are added up at the end. That pays
when B is used too few times to repay packing, as in `x @ weight.T` for a few rows of x.
"""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import flipped
from cpukernels.ops.matmul.block import Block, Lookahead, block_at, multiply_block
from cpukernels.ops.matmul.tile import Sums, Tile, finish_tile, row_starts
from cpukernels.simd import (
    ALL,
    Span,
    advance,
    cast,
    fma,
    load,
    minimum,
    native_lanes,
    prefetch,
    reduce_sums,
    splat,
    traced,
)


class Dots(NamedTuple):
    """`mr` rows of A against `nr` columns of B; `nr` is a power of two, at most `lanes`."""

    element: str
    b_element: str
    mr: int
    nr: int

    @property
    def lanes(self) -> int:
        return native_lanes(self.element)

    @property
    def of_c(self) -> Tile:
        """The finished sums: one short vector a row."""
        return Tile(
            self.element, self.element, self.mr, 1, clamped=True, masked=True, width=self.nr
        )

    @property
    def of_b(self) -> Tile:
        return Tile(self.b_element, self.b_element, self.nr, 1, clamped=True)


@traced
def _zeros(dots: Dots) -> Sums:
    return ((splat(0, dots.element),) * dots.nr,) * dots.mr


@traced
def _add_products(dots: Dots, sums: Sums, a_rows: Any, b_columns: Any, p: int, live: Any) -> Sums:
    xs = [load(row, p, live) for row in a_rows]
    by_column = []
    for column, totals in zip(b_columns, zip(*sums, strict=True), strict=True):
        y = cast(load(column, p, live, lanes=dots.lanes), dots.element)
        by_column.append([fma(x, y, total) for x, total in zip(xs, totals, strict=True)])
    return tuple(zip(*by_column, strict=True))


@traced
def _prefetch(columns: tuple[Span, ...], p: int, distance: int) -> None:
    for column in columns:
        prefetch(advance(column + p, distance))


@traced
def _add_lanes(sums: Sums) -> Sums:
    return tuple((reduce_sums(line),) for line in sums)


@multiply_block.routine()
def multiply_dots(dots: Dots, m: int, n: int, k: int, block: Block, _: Lookahead) -> None:
    """Take each few columns of B against all of A, so that B is read from memory once."""
    whole = k & -dots.lanes
    for jr in range(0, n, dots.nr):
        for ir in range(0, m, dots.mr):
            rows, columns = minimum(m - ir, dots.mr), minimum(n - jr, dots.nr)
            a, b, c, finish = block_at(block, ir, jr)
            a_rows = row_starts(dots.of_c, a, rows)
            b_columns = row_starts(dots.of_b, flipped(b), columns)
            sums = _zeros(dots)
            for p in range(0, whole, dots.lanes):
                _prefetch(b_columns, p, dots.nr * b.column_stride)
                sums = _add_products(dots, sums, a_rows, b_columns, p, ALL)
            if whole < k:  # dead lanes are 0 on both sides, so they cannot meet an infinity
                sums = _add_products(dots, sums, a_rows, b_columns, whole, k - whole)
            finish_tile(dots.of_c, _add_lanes(sums), rows, columns, c, finish)
