"""Winograd's F(m x m, r x r): its matrices, and their products with vectors.

With n = m + r - 1, the m by m outputs of an r by r filter g on an n by n tile d are

    A' [(G g G') * (B' d B)] A

which takes n * n products in place of r * r * m * m.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cpukernels.simd import ALL, Vector, fma, native_lanes, size_of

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

    def live(self, count: Any) -> Any:
        """The lanes to touch when `count` channels are left."""
        return count if self.masked else ALL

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


def times(matrix: Rows, vectors: Sequence[Vector]) -> list[Vector]:
    """`matrix @ vectors`, for traced functions."""
    return [_combine(factors, vectors) for factors in matrix]


def sandwich(matrix: Rows, size: int, read: Any, write: Any) -> None:
    """`write(i, j, x)` for each element of `matrix @ square @ matrix'`; `read` gives the square."""
    half = [times(matrix, [read(i, j) for i in range(size)]) for j in range(size)]
    for i, row in enumerate(zip(*half, strict=True)):
        for j, x in enumerate(times(matrix, row)):
            write(i, j, x)
