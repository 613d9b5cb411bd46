"""`points`: many rows of a few coordinates, times a tiny matrix.

The usual tile would fill only a few lanes of each vector. Here a vector holds one coordinate of
many rows: shuffles split the rows of A into such vectors, and join those of C again.

    x0 y0 x1 y1 x2 y2 x3 y3   ->   [x0 x1 x2 x3] * b[0, j] + [y0 y1 y2 y3] * b[1, j]
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import AHEAD, prefetch_range
from cpukernels.ops.matmul.microkernel import MicroKernel, Operands
from cpukernels.ops.matmul.plan import Priced, Strategy, Variant, best
from cpukernels.ops.matmul.prefetch import Prefetcher
from cpukernels.ops.matmul.product import Product
from cpukernels.simd import fma, load, native_lanes, size_of, splat, store, traced
from cpukernels.simd.interleave import deinterleave, interleave

_MOST = 4  # coordinates; the shuffles grow with the square of their number
_FEWEST_ROWS = 1024  # that repay a routine for each shape of B
_BLOCK = 1 << 14  # rows


class Points(NamedTuple):
    """The element type and B's shape, fixed at compile time."""

    element: str
    k: int
    nr: int

    @property
    def mr(self) -> int:
        return native_lanes(self.element)


@MicroKernel.routine()
def multiply_points(p: Points, m: int, n: int, k: int, block: Operands, _: Prefetcher) -> None:
    """Multiply a vector of rows at a time, and the last ones singly."""
    factors, whole = _factors(p, block.b), m & -p.mr
    for i in range(0, whole, p.mr):
        _multiply_rows(p, p.mr, factors, block, i)
    for i in range(whole, m):
        _multiply_rows(p, 1, factors, block, i)


@traced
def _factors(p: Points, b: Matrix) -> Any:
    return tuple(tuple(at(b, i, j, p.element)[0] for i in range(p.k)) for j in range(p.nr))


@traced
def _multiply_rows(p: Points, lanes: int, factors: Any, block: Operands, i: int) -> None:
    a, c = at(block.a, i, 0, p.element), at(block.c, i, 0, p.element)
    prefetch_range(a, p.k * lanes * size_of(p.element), AHEAD)
    pieces = [load(a, j * lanes, lanes=lanes) for j in range(p.k)]
    coordinates, sums = deinterleave(pieces) if min(lanes, p.k) > 1 else pieces, []
    for column in factors:
        total = splat(0, p.element, lanes)
        for x, factor in zip(coordinates, column, strict=True):
            total = fma(x, factor, total)
        sums.append(total)
    for j, piece in enumerate(interleave(sums) if min(lanes, p.nr) > 1 else sums):
        store(c, j * lanes, piece)


def _cycles(s: Strategy, _: int) -> float:
    p = s.product
    return p.m / s.tile.mr * (p.k + p.n) ** 2 / 2


_VARIANT = Variant("points", multiply_points, _cycles, all_rows=True, all_columns=True)


def rows_are_points(p: Product) -> str | None:
    """`points` is legal for many short rows without gaps, of one type, and with no epilogue."""
    if not (0 < p.k <= _MOST and 0 < p.n <= _MOST and p.m >= _FEWEST_ROWS):
        return f"it needs {_FEWEST_ROWS} rows or more, and at most {_MOST} rows and columns of b"
    if p.panel or p.bias or p.residual or p.activation or p.b.element != p.element:
        return "it takes no packed or converted b, no bias, no residual and no activation"
    sides = (p.a, p.k), (p.c, p.n)
    if not all(x.is_ready(p.element) and x.row_stride == n * x.size for x, n in sides):
        return "a or the result has gaps, or needs converting"
    return None


def points(p: Product, settings: Settings) -> Priced:
    """Plan `points`."""
    return best([Strategy(p, _VARIANT, Points(p.element, p.k, p.n), _BLOCK, p.k, p.n)], settings)
