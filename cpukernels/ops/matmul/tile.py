"""The register tile: the innermost loop of every matrix product.

A tile of C, `mr` rows by `nr` columns, lives in vector registers for a whole block of k. Each
step loads one row of B, broadcasts one column of A, and adds their outer product:

                     b0    b1    b2    b3      nr / lanes loads
              a0  [ c00   c01   c02   c03 ]
              a1  [ c10   c11   c12   c13 ]    mr * nr / lanes FMAs
              ..
    mr loads  a5  [ c50   c51   c52   c53 ]

Every element of C is thus one chain of FMAs in the order of k, whatever the tile's shape, the
vector width or the element's place. That is what keeps results the same for any thread count.
"""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, at, present
from cpukernels.ops.matmul.block import Block, Finish, Lookahead, activate, block_at, multiply_block
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    Span,
    Vector,
    advance,
    cast,
    fma,
    inline,
    like,
    load,
    minimum,
    native_lanes,
    pin_to_register,
    prefetch,
    scheduling_barrier,
    select,
    size_of,
    splat,
    store,
    traced,
    when,
)

Sums = tuple[tuple[Vector, ...], ...]  # rows of vectors

# Steps of k between two rounds of prefetches. The inner loop has none: L2 keeps up with it, and
# where two threads share a core, each instruction beside the FMAs costs a few percent.
_STINT = 32


class Tile(NamedTuple):
    """A register tile's shape and types, fixed at compile time."""

    element: str  # of A, C and the arithmetic
    b_element: str  # of B in memory; converted in registers
    mr: int
    vectors: int  # in a row
    columns_first: bool = False  # the order of the two loops around the tile
    clamped: bool = False  # whether rows may be missing: the last one stands in for them
    masked: bool = False  # whether lanes may be missing
    width: int = 0  # lanes in a vector, if fewer than a register's
    dense: bool = False  # whether the rows of A are known to be contiguous
    in_panels: bool = False  # whether the rows of B are known to lie `nr` apart
    distance: int = 0  # bytes from each load of B to its prefetch, if any
    level: int = 1  # the cache that this prefetch fills

    @property
    def lanes(self) -> int:
        return self.width or native_lanes(self.element)

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    @property
    def b_size(self) -> int:
        return size_of(self.b_element)

    @property
    def unroll(self) -> int:
        """Steps of k in one trip of the inner loop.

        With a run-time stride, LLVM would keep a pointer for each row and step, and spill them.
        """
        return 1 if self.clamped or not self.dense else 8 if self.mr * self.vectors <= 12 else 4

    # The edges of a block. Each shape is more code to compile, so there are only these.

    @property
    def low(self) -> "Tile":
        """For the last rows: the fewest that have the 8 independent sums to keep FMAs busy."""
        return self._replace(mr=min(-(-8 // self.vectors), self.mr // 2 + 1), clamped=True)

    @property
    def strip(self) -> "Tile":
        """For the last columns, a vector at a time. Only this tile pays for masks."""
        return self._replace(vectors=1, clamped=True, masked=True, in_panels=False)


@traced
def zeros(tile: Tile) -> Sums:
    """An empty tile."""
    return ((splat(0, tile.element, tile.lanes),) * tile.vectors,) * tile.mr


@traced
def load_row(tile: Tile, row: Span, columns: int) -> tuple[Vector, ...]:
    """A tile's width of a contiguous row."""
    live, starts = columns if tile.masked else ALL, range(0, tile.nr, tile.lanes)
    return tuple(cast(load(row, j, live, lanes=tile.lanes), tile.element) for j in starts)


@traced
def row_starts(tile: Tile, a: Matrix, rows: int) -> tuple[Span, ...]:
    """Where each of the tile's rows of `a` begins."""
    indices = [minimum(i, rows - 1) if tile.clamped else i for i in range(tile.mr)]
    return tuple(pin_to_register(at(a, i, 0, tile.element)) for i in indices)


@traced
def add_outer_product(sums: Sums, starts: tuple[Span, ...], offset: int, row: Any) -> Sums:
    """`sums[i][j] += starts[i][offset] * row[j]`, with `offset` in bytes."""

    def add_row(start: Span, line: tuple[Vector, ...]) -> tuple[Vector, ...]:
        x = like(advance(start, offset)[0], row[0])
        return scheduling_barrier(
            tuple(fma(x, y, total) for y, total in zip(row, line, strict=True))
        )

    return tuple(map(add_row, starts, sums))


@traced
def _steps(
    tile: Tile, sums: Sums, starts: Any, block: Block, first: int, count: int, columns: int
) -> Sums:
    stride = size_of(tile.element) if tile.dense else block.a.column_stride
    b = block.b._replace(row_stride=tile.nr * tile.b_size) if tile.in_panels else block.b
    for p in (first + i for i in range(count)):
        for j in range(0, tile.nr * tile.b_size if tile.distance else 0, CACHE_LINE):
            prefetch(at(b, p, 0) + (tile.distance + j), tile.level)
        row = load_row(tile, at(b, p, 0, tile.b_element), columns)
        sums = add_outer_product(sums, starts, p * stride, row)
    return sums


@traced
def _prefetch_c(tile: Tile, c: Matrix, p: int) -> None:
    """Two rows in each stint: all at once would stall the loads of B behind them."""
    first = p >> (_STINT // 2).bit_length() - 1
    with when(first < tile.mr):
        for i in range(min(tile.mr, 2)):
            for j in range(0, tile.nr * size_of(tile.element), CACHE_LINE):
                prefetch(at(c, first + i, 0) + j, 2)


@traced
def _prefetch_next_sliver(tile: Tile, a: Matrix, starts: tuple[Span, ...], p: int) -> None:
    for start in starts:
        for j in range(0, _STINT * size_of(tile.element), CACHE_LINE):
            prefetch(advance(start, tile.mr * a.row_stride + p * a.column_stride + j), 2)


@inline
def _prefetch_stint(ahead: Lookahead) -> Lookahead:
    row, done, width, row_stride, step = ahead
    end = done + step * _STINT
    while done < end:
        prefetch(row + done, 2)
        done += CACHE_LINE
        if done >= width:
            row, done, end = row + row_stride, 0, end - done
    return Lookahead(row, done, width, row_stride, step)


@traced
def _plus(tile: Tile, sums: Sums, other: Matrix, rows: int, columns: int) -> Sums:
    return tuple(
        tuple(x + y for x, y in zip(line, load_row(tile, start, columns), strict=True))
        for line, start in zip(sums, row_starts(tile, other, rows), strict=True)
    )


@traced
def _plus_bias(tile: Tile, sums: Sums, bias: Matrix, columns: int) -> Sums:
    row = load_row(tile, at(bias, 0, 0, tile.element), columns)
    return tuple(tuple(x + y for x, y in zip(line, row, strict=True)) for line in sums)


@traced
def _plus_row_bias(tile: Tile, sums: Sums, bias: Matrix, rows: int) -> Sums:
    starts = row_starts(tile, bias, rows)
    return tuple(tuple(x + y[0] for x in line) for line, y in zip(sums, starts, strict=True))


@traced
def _relu(sums: Sums) -> Sums:
    return tuple(tuple(select(x < 0, 0, x) for x in line) for line in sums)  # NaN stays


@traced
def store_tile(tile: Tile, sums: Sums, c: Matrix, rows: int, columns: int) -> None:
    """Write the rows and columns that exist."""
    for i, line in enumerate(sums):
        with when(i < rows if tile.clamped else True):
            for j, x in enumerate(line):
                store(at(c, i, 0, tile.element), j * tile.lanes, x, columns if tile.masked else ALL)


@inline
def finish_tile(tile: Tile, sums: Sums, rows: int, columns: int, c: Matrix, finish: Finish) -> None:
    """Add the bias and the addend in registers, activate, and store."""
    if present(finish.bias):
        if finish.bias.column_stride:
            sums = _plus_bias(tile, sums, finish.bias, columns)
        else:
            sums = _plus_row_bias(tile, sums, finish.bias, rows)
    if present(finish.addend):
        sums = _plus(tile, sums, finish.addend, rows, columns)
    if finish.relu:
        sums = _relu(sums)
    store_tile(tile, sums, c, rows, columns)
    if finish.activation:
        activate(finish.activation, rows, columns, c)


@inline
def multiply_tile(
    tile: Tile, rows: int, columns: int, k: int, block: Block, leading: bool, ahead: Lookahead
) -> Lookahead:
    """The micro-kernel. The `leading` tile of a sliver of A prefetches the next sliver."""
    a, _, c, finish = block
    sums, starts = zeros(tile), row_starts(tile, a, rows)
    whole = k & -tile.unroll
    for stint in range(0, whole, _STINT):
        _prefetch_c(tile, c, stint)
        if leading:
            _prefetch_next_sliver(tile, a, starts, stint)
        ahead = _prefetch_stint(ahead)
        for p in range(stint, minimum(stint + _STINT, whole), tile.unroll):
            sums = _steps(tile, sums, starts, block, p, tile.unroll, columns)
    for p in range(whole, k):
        sums = _steps(tile, sums, starts, block, p, 1, columns)
    finish_tile(tile, sums, rows, columns, c, finish)
    return ahead


@multiply_block.routine()
def multiply_tiles(tile: Tile, m: int, n: int, k: int, block: Block, ahead: Lookahead) -> None:
    """Cover a block with tiles: BLIS's loops `ir` and `jr`.

    B is read in panels of `nr` contiguous columns, and the one with column j starts at
    `at(b, 0, j)`. That describes a packed block as well as a plain one with contiguous rows.
    """
    mr, nr = tile.mr, tile.nr
    down, across = range(0, m, mr), range(0, n, nr)
    for outer in across if tile.columns_first else down:
        for inner in down if tile.columns_first else across:
            ir, jr = (inner, outer) if tile.columns_first else (outer, inner)
            rows, columns = minimum(m - ir, mr), minimum(n - jr, nr)
            a, b, c, finish = block_at(block, ir, jr)
            whole = Block(a, Matrix(b.data, b.row_stride, tile.b_size), c, finish)
            if columns < nr:
                for j in range(0, columns, tile.lanes):
                    part, width = block_at(whole, 0, j), minimum(columns - j, tile.lanes)
                    ahead = multiply_tile(tile.strip, rows, width, k, part, jr + j == 0, ahead)
            elif rows < mr:
                for i in range(0, rows, tile.low.mr):
                    part, height = block_at(whole, i, 0), minimum(rows - i, tile.low.mr)
                    ahead = multiply_tile(tile.low, height, nr, k, part, False, ahead)
            else:
                ahead = multiply_tile(tile, mr, nr, k, whole, jr == 0, ahead)
