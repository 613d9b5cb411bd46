"""A strided matrix as kernels see it."""

from typing import Any, NamedTuple

from cpukernels.simd import Span, address_of, traced, view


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
def present(matrix: Matrix) -> Any:
    """An absent operand is null, with zero strides so that its corners are too."""
    return address_of(matrix.data) != 0
