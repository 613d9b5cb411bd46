"""Winograd's F(m x m, r x r): its matrices, and their products with vectors.

With n = m + r - 1, the m by m outputs of an r by r filter g on an n by n tile d are

    A' [(G g G') * (B' d B)] A

which takes n * n products in place of r * r * m * m.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cpukernels.simd import ALL, Span, Vector, fma, load, native_lanes, size_of, traced, view

# Where the polynomials are evaluated, beside infinity. Floats hold these and their products
# exactly, and their magnitudes lie near 1, which keeps the transforms' rounding errors small.
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}

Coefficients = list[list[float]]


def _with_roots(roots: Sequence[float], length: int) -> list[float]:
    """Give the coefficients of the product of all (x - root), lowest first."""
    terms = [1.0] + [0.0] * (length - 1)
    for root in roots:
        terms = [lower - root * own for lower, own in zip([0.0, *terms], terms, strict=False)]
    return terms


def _identity(size: int) -> Coefficients:
    return [[i == j for j in range(size)] for i in range(size)]


class Scheme(NamedTuple):
    """A tile size and an element type, fixed at compile time."""

    element: str
    n: int
    taps: int
    masked: bool = False  # whether the last vector of a pixel may be partial
    direct: bool = False  # whether the transforms only copy, for a convolution by the definition

    @property
    def m(self) -> int:
        return self.n - self.taps + 1

    @property
    def lanes(self) -> int:
        return native_lanes(self.element)

    @property
    def size(self) -> int:
        return size_of(self.element)

    @property
    def precision(self) -> int:
        """The significant bits of an element."""
        return 24 if self.size == 4 else 53

    def live(self, count: Any) -> Any:
        """Give the lanes to touch when `count` channels are left."""
        return count if self.masked else ALL

    def input_matrix(self) -> Coefficients:
        """Give B'."""
        if self.direct:
            return _identity(self.n)
        points = _POINTS[self.n]
        return [_with_roots([b for b in points if b != a], self.n) for a in (*points, None)]

    def weight_matrix(self) -> Coefficients:
        """Give G."""
        points = _POINTS[self.n]
        scales = {a: math.prod(a - b for b in points if b != a) for a in points}
        rows = [[a**k / scales[a] for k in range(self.taps)] for a in points]
        return [*rows, [0.0] * (self.taps - 1) + [1.0]]

    def output_matrix(self) -> Coefficients:
        """Give A'."""
        if self.direct:
            return _identity(self.m)
        return [[*(a**i for a in _POINTS[self.n]), i == self.m - 1] for i in range(self.m)]


@traced
def load_channels(scheme: Scheme, pixel: Span, c: int, count: int) -> Vector:
    """Load the vector from channel `c` on, where `count` channels are left."""
    return load(view(pixel, scheme.element), c, scheme.live(count))


def _combine(factors: Sequence[float], vectors: Sequence[Vector]) -> Vector:
    """Add up multiples. Starting from a factor of 1, if there is one, saves a product."""
    terms = [(float(factor), x) for factor, x in zip(factors, vectors, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else fma(x, factor, total)
    return total


def _mirrored(a: Sequence[float], b: Sequence[float]) -> bool:
    """Tell whether two rows or columns belong to points p and -p: every other sign differs."""
    return any(
        all(x == y * (-1) ** (i + odd) for i, (x, y) in enumerate(zip(a, b, strict=True)))
        for odd in (0, 1)
    )


def times(matrix: Coefficients, vectors: Sequence[Vector]) -> list[Vector]:
    """Trace `matrix @ vectors`. Opposite points share their even and odd parts."""
    rows, vectors, results = [list(row) for row in matrix], list(vectors), []
    for j in range(1, len(vectors) - 1, 2):
        if _mirrored([row[j] for row in rows], [row[j + 1] for row in rows]):
            vectors[j : j + 2] = vectors[j] + vectors[j + 1], vectors[j] - vectors[j + 1]
            for row in rows:
                row[j : j + 2] = (row[j], 0) if row[j] == row[j + 1] else (0, row[j])
    while rows:
        a = rows.pop(0)
        if rows and _mirrored(a, rows[0]):
            pairs = list(zip(a, rows.pop(0), strict=True))
            lead = [x for x, y in pairs if x != y][-1]
            even = _combine([x * (x == y) for x, y in pairs], vectors)
            odd = _combine([x / lead * (x != y) for x, y in pairs], vectors)
            results += [_combine([1, sign * lead], [even, odd]) for sign in (1, -1)]
        else:
            results.append(_combine(a, vectors))
    return results


def sandwich(matrix: Coefficients, read: Any, write: Any) -> None:
    """Trace `write(i, j, x)` for each element of `matrix @ read @ matrix'`."""
    size = len(matrix[0])
    half = [times(matrix, [read(i, j) for i in range(size)]) for j in range(size)]
    for i, row in enumerate(zip(*half, strict=True)):
        for j, x in enumerate(times(matrix, row)):
            write(i, j, x)
