"""A strided matrix: a `Matrix` in a kernel, and an `Operand` in a plan, which has no data."""

from typing import Any, NamedTuple

from cpukernels.simd import Span, address_of, size_of, span_at, traced, view


class Matrix(NamedTuple):
    """A first element and strides, in bytes. Each routine is compiled for its element types."""

    data: Span
    row_stride: int
    column_stride: int


@traced
def at(matrix: Matrix, i: int, j: int, element: str = "uint8") -> Any:
    """A span that starts at element (i, j)."""
    return view(matrix.data + (i * matrix.row_stride + j * matrix.column_stride), element)


@traced
def corner(matrix: Matrix, i: int, j: int) -> Matrix:
    """The block that starts at element (i, j)."""
    return matrix._replace(data=at(matrix, i, j))


@traced
def flipped(matrix: Matrix) -> Matrix:
    """The transpose."""
    return Matrix(matrix.data, matrix.column_stride, matrix.row_stride)


@traced
def absent() -> Matrix:
    """A matrix for an operand that is not given."""
    return Matrix(span_at(0), 0, 0)


@traced
def present(matrix: Matrix) -> Any:
    """Whether an operand is given. If not, it and all of its corners are null."""
    return address_of(matrix.data) != 0


class Operand(NamedTuple):
    """A matrix's element type and strides in bytes."""

    element: str
    row_stride: int
    column_stride: int

    @property
    def size(self) -> int:
        return size_of(self.element)

    @property
    def has_contiguous_rows(self) -> bool:
        return self.column_stride == self.size

    @property
    def has_contiguous_columns(self) -> bool:
        return self.row_stride == self.size

    def is_ready(self, element: str) -> bool:
        """Whether vectors of this type can be loaded from its rows as they are."""
        return self.element == element and self.has_contiguous_rows

    def transposed(self) -> "Operand":
        return Operand(self.element, self.column_stride, self.row_stride)


def operand(element: str, rows: int, columns: int, row_stride: int, column_stride: int) -> Operand:
    """An `Operand` that counts as contiguous if it is empty, or along an axis of length 1."""
    size = size_of(element)
    if not rows * columns:
        return Operand(element, size, size)
    return Operand(
        element, row_stride if rows > 1 else size, column_stride if columns > 1 else size
    )
