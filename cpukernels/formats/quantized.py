"""`Quantized`: codes, and all that says what they stand for."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.signature import outline
from cpukernels.formats.affine import CODES, Grid
from cpukernels.formats.block import Format
from cpukernels.formats.pickles import checked_state, versioned
from cpukernels.formats.table import format_named
from cpukernels.runtime.arrays import Array, as_array
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.runtime.options import whole_number

_MOST_AXES = 64  # as NumPy


def whole(op: str, name: str, value: Any) -> int | None:
    """An optional integer argument as a plain int."""
    return None if value is None else whole_number(op, name, value)


def grid_for(op: str, format: Format, shape: tuple[int, ...], axis: Any, block: Any) -> Grid:
    """Check a shape and a granularity against a format."""
    axis, block = whole(op, "axis", axis), whole(op, "block", block)
    if not format.affine:
        if not shape or shape[-1] % format.size:
            blocks = f"{format.name} has blocks of {format.size} along the last axis"
            raise ValueError(f"{op}: {blocks}, which do not fill the shape {shape}")
        if axis not in (None, -1, len(shape) - 1) or block not in (None, format.size):
            fixed = f"{format.name} always has blocks of {format.size} along the last axis"
            raise ValueError(f"{op}: {fixed}, got axis={axis} and block={block}")
        return Grid(shape)
    if block is not None and not 1 <= block < 1 << 63:
        raise ValueError(f"{op}: block must be from 1 to 2**63 - 1, got {block}")
    if axis is None and block is None:
        return Grid(shape)
    axis = -1 if axis is None else axis
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{op}: axis {axis} is out of bounds for the shape {shape}")
    return Grid(shape, axis % len(shape), block)


def data_layout(format: Format, shape: tuple[int, ...]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of `Quantized.data`."""
    if format.affine and format.name != "int4":
        return shape, dtype_named(CODES[format.name].dtype)
    row = -(-math.prod(shape[-1:]) * format.nbytes // format.size)
    return (*shape[:-1], row), np.dtype(np.uint8)


def check_real(op: str, name: str, x: Array) -> None:
    """Raise unless `x` holds floats or integers."""
    if x.dtype.kind == "b" or not np.can_cast(x.dtype, np.float64, "same_kind"):
        raise TypeError(f"{op}: {name} has dtype {x.dtype}, expected real numbers")


def _on_grid(op: str, name: str, given: Any, grid: Grid) -> Array:
    array, shape = as_array(given, op), grid.scale_shape
    check_real(op, name, array)
    if array.size != 1 and array.squeeze().shape != tuple(n for n in shape if n != 1):
        granularity = f"{grid.shape} with axis={grid.axis} and block={grid.block}"
        raise ValueError(f"{op}: {name} has shape {array.shape}, but {granularity} needs {shape}")
    with np.errstate(over="ignore"):
        flat = np.broadcast_to(array.reshape(-1), math.prod(shape))
        return np.array(flat.reshape(shape), np.float32, order="C")


def checked_scales(
    op: str, format: Format, grid: Grid, scale: Any, zero_point: Any
) -> tuple[Array | None, Array | None]:
    """Copies in float32, as kernels read them. Zero points that are all 0 give None."""
    if not format.affine:
        if scale is not None or zero_point is not None:
            raise ValueError(
                f"{op}: {format.name} takes no scale or zero_point: blocks hold theirs"
            )
        return None, None
    if scale is None:
        raise ValueError(f"{op}: {format.name} needs a scale here")
    scale = _on_grid(op, "scale", scale, grid)
    if not np.isfinite(scale).all():
        raise ValueError(f"{op}: each scale must be finite as a float32")
    if zero_point is None or not (zero_point := _on_grid(op, "zero_point", zero_point, grid)).any():
        return scale, None
    _, low, high = CODES[format.name]
    if format.minifloat:
        raise ValueError(f"{op}: the zero_point of {format.name} must be 0")
    if not (np.clip(np.rint(zero_point), low, high) == zero_point).all():
        raise ValueError(f"{op}: each zero_point must be a whole number from {low} to {high}")
    return scale, zero_point


def _frozen(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


class Quantized:
    """An array in a low-precision format. `quantize`, `load_weights` and `from_blocks` make one.

    Attributes
    ----------
    format : str
    shape : tuple of int
        Of the values that it stands for.
    data : ndarray
        The codes, read-only. A block format has uint8, with each row's blocks along the last axis.
        So has "int4": two codes a byte, the first in the low nibble, and each row from a new byte.
        The other affine formats have an array of `shape`.
    scale, zero_point : ndarray or None
        Of an affine format, in ONNX's shape. A block format keeps its scales within `data`.
    axis, block : int or None
        The granularity of an affine format's scales.
    nbytes : int
        Of the codes and the scales.
    """

    __module__ = "cpukernels"  # pickles outlive any move of this file
    __slots__ = ("_derived", "_operands", "axis", "block", "data", "format", "scale", "shape")

    format: str
    shape: tuple[int, ...]
    data: Array
    scale: Array | None
    axis: int | None
    block: int | None
    # What kernels take: the codes as bytes, and the scales and zero points as float32 or None.
    _operands: tuple[Array, Array | None, Array | None]
    _derived: list[Any]  # what the products work out on first use

    def __init__(self) -> None:
        raise TypeError("Quantized: make one with quantize or Quantized.from_blocks")

    @classmethod
    def from_blocks(
        cls,
        data: Any,
        format: str,
        shape: tuple[int, ...],
        *,
        scale: ArrayLike | None = None,
        zero_point: ArrayLike | None = None,
        axis: int | None = None,
        block: int | None = None,
    ) -> "Quantized":
        """Wrap codes that exist already. Contiguous ones are not copied, and need no alignment.

        Parameters
        ----------
        data : ndarray or bytes-like
            The bytes of `Quantized.data`, in any shape.
        format : str
        shape : tuple of int
        scale, zero_point, axis, block : optional
            For an affine format, as in `quantize`.

        Examples
        --------
        >>> block = np.float16(0.5).tobytes() + bytes(range(32))
        >>> ck.dequantize(ck.Quantized.from_blocks(block, "q8_0", (32,)))[:3]
        array([0. , 0.5, 1. ], dtype=float32)
        """
        op = "Quantized.from_blocks"
        kind, shape = format_named(op, format), _checked_shape(op, shape)
        grid = grid_for(op, kind, shape, axis, block)
        is_buffer = isinstance(data, bytes | bytearray | memoryview)
        codes = np.frombuffer(data, np.uint8) if is_buffer else as_array(data, op)
        data_shape, dtype = data_layout(kind, shape)
        if codes.dtype not in (np.uint8, dtype):
            raise TypeError(f"{op}: data has dtype {codes.dtype}, expected {dtype}")
        if codes.size != math.prod(data_shape):
            needed = f"{kind.name} of shape {shape} needs {math.prod(data_shape):,}"
            raise ValueError(f"{op}: data has {codes.size:,} bytes, but {needed}")
        codes = np.ascontiguousarray(codes).reshape(data_shape)
        return assemble(codes, kind.name, grid, *checked_scales(op, kind, grid, scale, zero_point))

    @property
    def zero_point(self) -> Array | None:
        if self.scale is None:
            return None
        dtype, zero_point = dtype_named(CODES[self.format].dtype), self._operands[2]
        if zero_point is None:
            return np.broadcast_to(np.zeros((), dtype), self.scale.shape)
        return _frozen(zero_point.astype(dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._operands if each is not None)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Quantized: {name} cannot be set; make a new one with from_blocks")

    def __repr__(self) -> str:
        grid = (
            f", {x}={getattr(self, x)}" for x in ("axis", "block") if getattr(self, x) is not None
        )
        return f"Quantized({self.format!r}, shape={self.shape}{''.join(grid)})"

    def __getstate__(self) -> dict[str, Any]:
        """The arguments of `from_blocks`, whose names are kept for good."""
        arrays = dict(zip(("data", "scale", "zero_point"), self._operands, strict=True))
        facts = {x: getattr(self, x) for x in ("format", "shape", "axis", "block")}
        return versioned(**arrays, **facts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        checked = self.from_blocks(**checked_state("Quantized", state))
        for name in self.__slots__:
            object.__setattr__(self, name, getattr(checked, name))


def _checked_shape(op: str, shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"{op}: shape must be a tuple of integers, got {shape!r}") from None
    if len(extents) > _MOST_AXES or not all(0 <= n < 1 << 62 for n in extents):
        raise ValueError(f"{op}: no array has the shape {extents}")
    return extents


def assemble(
    data: Array, format: str, grid: Grid, scale: Array | None, zero_point: Array | None
) -> Quantized:
    """A `Quantized` from contiguous parts that have been checked. `data` may be bytes."""
    dtype = dtype_named(CODES[format].dtype) if format in CODES and format != "int4" else np.uint8
    made, data = object.__new__(Quantized), _frozen(data).view(dtype)
    scale = None if scale is None else _frozen(scale)
    operands = data.view(np.uint8), scale, zero_point
    fields: dict[str, Any] = {
        "format": format,
        "data": data,
        "scale": scale,
        "_operands": operands,
        "_derived": [],
    }
    for name, value in (fields | grid._asdict()).items():
        object.__setattr__(made, name, value)
    return made


def grid_of(q: Quantized) -> Grid:
    """The shape and the granularity."""
    return Grid(q.shape, q.axis, q.block)


def weight_outline(kind: str, format: str, shape: Any, axis: Any, block: Any) -> dict[str, Any]:
    """What traces and tunings keep of a quantised weight."""
    grid = {name: x for name, x in (("axis", axis), ("block", block)) if x is not None}
    return {"type": kind, "format": format, "shape": list(shape), **grid}


outline.register(
    Quantized, lambda q: weight_outline("Quantized", q.format, q.shape, q.axis, q.block)
)
