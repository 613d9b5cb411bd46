"""The micro-kernel: the innermost loop of every matrix product.

A tile of C, `mr` rows by `nr` columns, lives in vector registers for a whole block of k. Each step
is a rank-1 update: it loads one row of B, broadcasts one column of A, and adds their outer product.

                     b0    b1    b2    b3      nr / lanes loads
              a0  [ c00   c01   c02   c03 ]
              a1  [ c10   c11   c12   c13 ]    mr * nr / lanes FMAs
              ..
    mr loads  a5  [ c50   c51   c52   c53 ]

Every element of C is thus one chain of FMAs in the order of k, whatever the tile's shape, the
vector width or the element's place. That is what keeps results the same for any thread count.

The tile's shape is known at compile time, and the `@traced` functions run then: their Python loops
and tuples leave no trace but straight-line vector code. The other functions' loops are real.
"""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.loops.matrix import Matrix, absent, at, corner, present
from cpukernels.loops.vectors import prefetch_range
from cpukernels.ops.matmul.prefetch import INTERVAL, Prefetcher, prefetch_for_later
from cpukernels.simd import (
    ALL,
    Span,
    Vector,
    advance,
    cast,
    cdiv,
    fma,
    inline,
    like,
    load,
    minimum,
    native_lanes,
    pin_to_register,
    scheduling_barrier,
    select,
    size_of,
    splat,
    store,
    traced,
    when,
)

Accumulators = tuple[tuple[Vector, ...], ...]  # a tile of C in registers: rows of vectors


class Tile(NamedTuple):
    """A register tile's shape and types, fixed at compile time."""

    element: str  # of A, C and the arithmetic
    b_element: str  # of B in memory; converted in registers
    mr: int
    vectors: int  # in a row
    clamped: bool = False  # whether rows may be missing: the last one stands in for them
    masked: bool = False  # whether lanes of the last vector may be missing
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
    def m_edge(self) -> "Tile":
        """The tile for the last rows: the fewest with the 8 accumulators that keep FMAs busy."""
        return self._replace(mr=min(cdiv(8, self.vectors), self.mr // 2 + 1), clamped=True)

    @property
    def n_edge(self) -> "Tile":
        """The tile for the last columns, a vector at a time. Only it pays for masks."""
        return self._replace(vectors=1, clamped=True, masked=True, in_panels=False)


class Activate(Fn):
    """Applies a function in place to a block with contiguous rows, while it is still in L1."""

    def __call__(self, rows: int, columns: int, c: Matrix) -> None: ...


NO_ACTIVATION = Activate()


class Epilogue(NamedTuple):
    """What happens to a sum on its way out of the registers: `activation(sum + bias + addend)`."""

    bias: Matrix  # constant along one axis, contiguous along the other; may be absent
    addend: Matrix  # a residual, or the sum over earlier blocks of k; may be absent
    relu: int  # the one activation that is applied in registers
    activation: Activate  # any other; may be null


class Operands(NamedTuple):
    """The operands of `c = epilogue(a @ b)`."""

    a: Matrix
    b: Matrix
    c: Matrix
    epilogue: Epilogue


class MicroKernel(Fn):
    """Computes `rows` by `columns` of C, which has contiguous rows, from k steps of A and B."""

    def __call__(
        self, rows: int, columns: int, k: int, operands: Operands, prefetcher: Prefetcher
    ) -> None: ...


@MicroKernel.routine()
def micro_kernel(
    tile: Tile, rows: int, columns: int, k: int, operands: Operands, prefetcher: Prefetcher
) -> None:
    """Compute one tile of C or, at an edge of C, the smaller tiles that cover what is left."""
    a, b, c, epilogue = operands
    operands = Operands(a, Matrix(b.data, b.row_stride, tile.b_size), c, epilogue)  # one panel
    if columns < tile.nr:
        for j in range(0, columns, tile.lanes):
            width = minimum(columns - j, tile.lanes)
            multiply_tile(tile.n_edge, rows, width, k, operands_at(operands, 0, j), prefetcher)
    elif rows < tile.mr:
        last = Prefetcher(prefetcher.next_b, 0)  # no sliver of A follows
        for i in range(0, rows, tile.m_edge.mr):
            height = minimum(rows - i, tile.m_edge.mr)
            multiply_tile(tile.m_edge, height, tile.nr, k, operands_at(operands, i, 0), last)
    else:
        multiply_tile(tile, tile.mr, tile.nr, k, operands, prefetcher)


@inline
def multiply_tile(
    tile: Tile, rows: int, columns: int, k: int, operands: Operands, prefetcher: Prefetcher
) -> None:
    """Zero the accumulators, add k rank-1 updates, and apply the epilogue."""
    a, _, c, epilogue = operands
    sums, a_rows = zeros(tile), row_starts(tile, a, rows)
    unrolled = k & -tile.unroll  # k, rounded down to a multiple of that power of two
    for start in range(0, unrolled, INTERVAL):
        prefetch_for_later(tile, prefetcher, a, a_rows, c, start)
        for p in range(start, minimum(start + INTERVAL, unrolled), tile.unroll):
            sums = add_steps(tile, sums, a_rows, operands, p, tile.unroll, columns)
    for p in range(unrolled, k):
        sums = add_steps(tile, sums, a_rows, operands, p, 1, columns)
    apply_epilogue(tile, sums, rows, columns, c, epilogue)


@traced
def add_steps(
    tile: Tile, sums: Accumulators, a_rows: Any, operands: Operands, first: int, count: int, n: int
) -> Accumulators:
    """Take `count` steps of k, for n columns. A stride that the tile knows becomes a constant."""
    a_step = size_of(tile.element) if tile.dense else operands.a.column_stride
    b = operands.b._replace(row_stride=tile.nr * tile.b_size) if tile.in_panels else operands.b
    for p in (first + i for i in range(count)):
        b_row = at(b, p, 0, tile.b_element)
        if tile.distance:
            prefetch_range(b_row, tile.nr * tile.b_size, tile.distance, tile.level)
        sums = rank1_update(sums, a_rows, p * a_step, load_row(tile, b_row, n))
    return sums


@traced
def rank1_update(
    sums: Accumulators, a_rows: tuple[Span, ...], offset: int, b_row: Any
) -> Accumulators:
    """Add an outer product: `sums[i][j] += a_rows[i][offset] * b_row[j]`, the offset in bytes."""
    updated = []
    for a_row, line in zip(a_rows, sums, strict=True):
        x = like(advance(a_row, offset)[0], b_row[0])  # one element of A, in every lane
        products = tuple(fma(x, y, total) for y, total in zip(b_row, line, strict=True))
        updated.append(scheduling_barrier(products))
    return tuple(updated)


@inline
def apply_epilogue(
    tile: Tile, sums: Accumulators, rows: int, columns: int, c: Matrix, epilogue: Epilogue
) -> None:
    """Add the bias and the addend in registers, activate, and store."""
    if present(epilogue.bias):
        if epilogue.bias.column_stride:
            sums = _plus_bias(tile, sums, epilogue.bias, columns)
        else:
            sums = _plus_row_bias(tile, sums, epilogue.bias, rows)
    if present(epilogue.addend):
        sums = add_tile(tile, sums, epilogue.addend, rows, columns)
    if epilogue.relu:
        sums = _relu(sums)
    store_tile(tile, sums, c, rows, columns)
    if epilogue.activation:
        epilogue.activation(rows, columns, c)


@traced
def zeros(tile: Tile) -> Accumulators:
    """Make a tile's accumulators."""
    return ((splat(0, tile.element, tile.lanes),) * tile.vectors,) * tile.mr


@traced
def load_row(tile: Tile, row: Span, columns: int) -> tuple[Vector, ...]:
    """Load a tile's width of a contiguous row, as vectors of the arithmetic's type."""
    loaded = (load(row, j, live, lanes=tile.lanes) for j, live in _vectors(tile, columns))
    return tuple(cast(x, tile.element) for x in loaded)


def _vectors(tile: Tile, columns: int) -> list[tuple[int, Any]]:
    """Give the first column and the live lanes of each vector in a row."""
    *whole, last = range(0, tile.nr, tile.lanes)
    return [*((j, ALL) for j in whole), (last, columns - last if tile.masked else ALL)]


@traced
def row_starts(tile: Tile, a: Matrix, rows: int) -> tuple[Span, ...]:
    """Find where each of the tile's rows of `a` begins."""
    indices = [minimum(i, rows - 1) if tile.clamped else i for i in range(tile.mr)]
    return tuple(pin_to_register(at(a, i, 0, tile.element)) for i in indices)


@traced
def add_tile(tile: Tile, sums: Accumulators, x: Matrix, rows: int, columns: int) -> Accumulators:
    """Add a tile that lies in memory, with contiguous rows."""
    return tuple(
        tuple(a + b for a, b in zip(line, load_row(tile, start, columns), strict=True))
        for line, start in zip(sums, row_starts(tile, x, rows), strict=True)
    )


@traced
def _plus_bias(tile: Tile, sums: Accumulators, bias: Matrix, columns: int) -> Accumulators:
    row = load_row(tile, at(bias, 0, 0, tile.element), columns)
    return tuple(tuple(x + y for x, y in zip(line, row, strict=True)) for line in sums)


@traced
def _plus_row_bias(tile: Tile, sums: Accumulators, bias: Matrix, rows: int) -> Accumulators:
    starts = row_starts(tile, bias, rows)
    return tuple(tuple(x + y[0] for x in line) for line, y in zip(sums, starts, strict=True))


@traced
def _relu(sums: Accumulators) -> Accumulators:
    return tuple(tuple(select(x < 0, 0, x) for x in line) for line in sums)  # NaN stays


@traced
def store_tile(tile: Tile, sums: Accumulators, c: Matrix, rows: int, columns: int) -> None:
    """Write the rows and columns that exist."""
    for i, line in enumerate(sums):
        with when(i < rows if tile.clamped else True):
            for x, (j, live) in zip(line, _vectors(tile, columns), strict=True):
                store(at(c, i, 0, tile.element), j, x, live)


@traced
def operands_at(operands: Operands, i: int, j: int) -> Operands:
    """Move to the part of a product that starts at element (i, j) of C."""
    a, b, c, epilogue = operands
    return Operands(corner(a, i, 0), corner(b, 0, j), corner(c, i, j), epilogue_at(epilogue, i, j))


@traced
def epilogue_at(epilogue: Epilogue, i: int, j: int) -> Epilogue:
    """Move an epilogue to element (i, j) of C."""
    return epilogue._replace(bias=corner(epilogue.bias, i, j), addend=corner(epilogue.addend, i, j))


@traced
def partial_epilogue(epilogue: Epilogue, is_last: Any) -> Epilogue:
    """The epilogue for one block of k. Only a finished sum is activated."""
    relu, activation = select(is_last, epilogue.relu, 0), select(is_last, epilogue.activation, None)
    return epilogue._replace(relu=relu, activation=activation)


@traced
def no_epilogue() -> Epilogue:
    """The epilogue that only stores."""
    return Epilogue(absent(), absent(), 0, NO_ACTIVATION)
