"""Packing: copying blocks of A and B into the order in which the micro-kernel reads them.

B is packed into panels of `nr` columns, so that the micro-kernel reads one contiguous stream:

    B, with nr = 2          packed
    a0 a1 | a2 a3           a0 a1 b0 b1 c0 c1 | a2 a3 b2 b3 c2 c3
    b0 b1 | b2 b3
    c0 c1 | c2 c3

A packed block is still a `Matrix`: its rows lie `nr` apart, and its column stride is `kc`, so that
`at(block, 0, j)` is the start of the panel that begins with column j. The same holds for a plain B
with contiguous rows, so a small product skips the copy.

A's rows stay rows. The micro-kernel only broadcasts single elements from `mr` of them, which is as
quick where they lie, so A is packed only if its rows are strided or need converting.
"""

from typing import Any

from cpukernels.jit.tracing import loop, once_if
from cpukernels.loops.copy import BAND, Conversion, CopyBlock, copy_matrix
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.staging import Staged, stage_in
from cpukernels.simd import (
    CORE,
    Span,
    Vector,
    advance,
    load,
    maximum,
    minimum,
    prefetch,
    size_of,
    splat,
    stack,
    store,
    traced,
)


def panel_strides(k: int, nr: int, size: int) -> tuple[int, int]:
    """Give the row and column strides of a packed block of k rows, for elements of this size."""
    return nr * size, k * size


@traced
def pack_a(how: Staged, mc: int, kc: int, a: Matrix, workspace: Span) -> Matrix:
    """Give an mc by kc block of A: where it lies or, if the plan says so, copied row by row."""
    return stage_in(how, mc, kc, a, workspace)


@traced
def pack_b(how: Staged, kc: int, nc: int, b: Matrix, workspace: Span) -> Matrix:
    """Give a kc by nc block of B: where it lies or, if the plan says so, after `copy_panels`."""
    return stage_in(how, kc, nc, b, workspace)


@CopyBlock.routine()
def copy_panels(kinds: Conversion, k: int, n: int, b: Matrix, panels: Matrix) -> None:
    """Pack and convert a block with any strides.

    If B's rows are contiguous, a band of them goes to all panels before the next, so that B is read
    along its rows. Otherwise each panel is filled whole.
    """
    nr = panels.row_stride // kinds.target_size
    by_rows = b.column_stride == kinds.source_size
    band = BAND if by_rows else maximum(k, 1)
    for p in range(0, k, band):
        for j in range(0, n, nr):
            rows, columns = minimum(k - p, band), minimum(n - j, nr)
            panel = Matrix(at(panels, p, j), panels.row_stride, kinds.target_size)
            if by_rows and rows == BAND and columns == nr and nr % kinds.lanes == 0:
                for c in range(0, nr, kinds.lanes):
                    _copy_band(kinds, corner(b, p, j + c), corner(panel, 0, c))
            else:
                copy_matrix(kinds, rows, columns, corner(b, p, j), panel)


@traced
def _copy_band(kinds: Conversion, source: Matrix, target: Matrix) -> None:
    """Copy one vector of each row. With AVX2, a loop along such short rows costs up to 4%."""
    for i in range(BAND):
        if CORE.follows_many_rows:  # or else a second band would be too many
            prefetch(at(source, i + BAND, 0), 2)
        x = load(at(source, i, 0, kinds.source), lanes=kinds.lanes)
        store(at(target, i, 0, kinds.target), 0, x)


@traced
def load_padded(start: Span, stride: int, count: int, lanes: int, fill: int = 0) -> Vector:
    """Load a vector from `count` elements that lie `stride` bytes apart, and then from `fill`."""

    def copy(_: Span) -> Span:
        spare, end = stack(start.element, lanes), minimum(count, lanes)
        store(spare, 0, splat(fill, "int32", lanes))
        loop(0, end, 1, lambda i, _: store(spare, i, advance(start, i * stride)[0]), None)
        return spare

    needs_copy: Any = (stride != size_of(start.element)) | (count < lanes)
    return load(once_if(needs_copy, copy, start), lanes=lanes)
