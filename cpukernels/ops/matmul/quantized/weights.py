"""Quantised weights as the products see them: where they lie, or packed in interleaved panels.

A panel is `WIDTH` rows of the weight. Such a weight has codes, scales and zero points, which no
one address and two strides can describe. So the B that the shared loops step through is a table
with one `Entry` for each panel, and only the innermost routine looks at what that points to.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cpukernels.formats.affine import Grid
from cpukernels.formats.interleave import SideBySide, fields_of, interleave
from cpukernels.formats.quantized import Quantized, data_layout, grid_of
from cpukernels.formats.table import FORMATS
from cpukernels.jit.compiled import Static
from cpukernels.loops.matrix import Operand
from cpukernels.runtime.arrays import Array, c_strides
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import aligned_empty
from cpukernels.simd import Span, cdiv, native_lanes

LANES = native_lanes("float32")
WIDTH = 2 * LANES


class Entry(NamedTuple):
    """A panel. Its scales move on by a stride after each block of rows, and of columns."""

    codes: int  # the address of the panel's first byte
    scale: int  # the addresses of float32 arrays, or 0
    zero_point: int
    first_row: int
    row_block: int
    row_stride: int  # bytes
    column_block: int
    column_stride: int


TABLE = Operand("uint8", 0, 8 * len(Entry._fields) // WIDTH)


class QuantizedLayout(NamedTuple):
    """All that a plan needs to know of a quantised weight."""

    format: str
    shape: tuple[int, ...]  # (..., n, k)
    packed: bool
    has_zero_point: bool
    fine: bool  # whether the scale may change within a group

    @property
    def row_bytes(self) -> int:
        return data_layout(FORMATS[self.format], self.shape)[0][-1]

    @property
    def nbytes(self) -> int:
        """Of one matrix's codes."""
        return self.shape[-2] * self.row_bytes


@functools.lru_cache(maxsize=256)
def _shared(layout: QuantizedLayout) -> QuantizedLayout:
    """One object for equal layouts, so that finding a call's plan need not compare them."""
    return layout


def _scale_steps(grid: Grid) -> list[tuple[int, int]]:
    """For each axis, how many indices share a scale, and the bytes from one scale to the next."""
    steps = [(max(n, 1), 0) for n in grid.shape]
    if grid.block is not None:
        steps = [(1, stride) for stride in c_strides(grid.scale_shape, 4)]
    if grid.axis is not None:
        steps[grid.axis] = (grid.block, steps[grid.axis][1]) if grid.block else (1, 4)
    return steps


def _address(x: Array | None) -> int:
    return 0 if x is None else x.ctypes.data


def tabulate(
    format: str, grid: Grid, operands: tuple[Array, Any, Any], packed: bool
) -> tuple[Array, QuantizedLayout]:
    """The table of a matrix or a stack, (..., panels, fields). `operands` must outlive it."""
    (codes, scale, zero_point), (*stack, n, k) = operands, grid.shape
    *outer, rows, columns = _scale_steps(grid)
    fine = columns[0] < k and columns[0] % FORMATS[format].group > 0
    layout = _shared(QuantizedLayout(format, grid.shape, packed, zero_point is not None, fine))
    table = np.empty((*stack, cdiv(n, WIDTH), len(Entry._fields)), np.int64)
    table[...] = Entry(_address(codes), _address(scale), _address(zero_point), 0, *rows, *columns)
    field: Any = Entry(*np.moveaxis(table, -1, 0))
    field.first_row[...] = np.arange(0, n, WIDTH)
    field.codes[...] += field.first_row * (codes.shape[-1] // WIDTH if packed else layout.row_bytes)
    if stack:
        groups, (block, stride) = np.arange(stack[0])[:, None], outer[0]
        field.codes[...] += groups * layout.nbytes
        field.scale[...] += groups // block * stride
        field.zero_point[...] += groups // block * stride
    return table, layout


def check_matrix(op: str, name: str, shape: tuple[int, ...], ndim: int = 2) -> None:
    """Raise unless a weight is a matrix or, for `ndim` 3, a stack of them."""
    if len(shape) != ndim:
        expected = "(out, in)" if ndim == 2 else "(groups, out, in)"
        raise ValueError(f"{op}: {name} has shape {shape}, expected {expected}")


def table_of(op: str, name: str, q: Quantized, ndim: int = 2) -> tuple[Array, QuantizedLayout]:
    """The table of a weight where it lies. It is made once."""
    check_matrix(op, name, q.shape, ndim)
    if not q._derived:
        q._derived.append(tabulate(q.format, grid_of(q), q._operands, packed=False))
    return q._derived[0]


class _PackParameters(NamedTuple):
    panels: Static[SideBySide]
    n: int
    blocks: int
    row_bytes: int


@kernel
def _pack(_: Team, p: _PackParameters, codes: Span, panels: Span) -> None:
    nbytes = p.panels.format.nbytes
    for j in range(0, p.n, WIDTH):
        for b in range(p.blocks):
            source, left = codes + j * p.row_bytes + b * nbytes, p.row_bytes - b * nbytes
            target = panels + (j * p.blocks + b * WIDTH) * nbytes
            interleave(p.panels, source, p.row_bytes, p.n - j, left, target)


def pack_codes(q: Quantized) -> Array:
    """(panels, bytes): each panel's blocks in the order of k, interleaved."""
    format, (n, k), codes = FORMATS[q.format], q.shape, q._operands[0]
    blocks = cdiv(k, format.size)
    shape = cdiv(n, WIDTH), blocks * format.nbytes * WIDTH
    panels = aligned_empty(math.prod(shape)).reshape(shape)
    packing = _PackParameters(Static(SideBySide(format, WIDTH)), n, blocks, codes.shape[1])
    _pack.bind(packing, ("uint8", "uint8"))(codes, panels)
    panels.flags.writeable = False
    return panels


class _UnpackParameters(NamedTuple):
    rows: int
    row_bytes: int
    block_bytes: int
    panel_bytes: int


@kernel
def _unpack(
    _: Team, p: _UnpackParameters, places: Span, panels: Span, rows: Span, codes: Span
) -> None:
    """`places` has, for each byte of a block, where lane 0 has it and the size of its field."""
    for r in range(p.rows):
        panel, lane = panels + rows[r] // WIDTH * p.panel_bytes, rows[r] % WIDTH
        for start in range(0, p.row_bytes, p.block_bytes):
            block, target = panel + start * WIDTH, codes + r * p.row_bytes + start
            for i in range(min(p.row_bytes - start, p.block_bytes)):
                target[i] = block[places[2 * i] + lane * places[2 * i + 1]]


@functools.lru_cache(maxsize=64)
def _unpacker(format: str, sizes: _UnpackParameters) -> Any:
    fields = fields_of(FORMATS[format])
    places = [(offset * WIDTH + i, size) for offset, size in fields for i in range(size)]
    launch = _unpack.bind(sizes, ("int64", "uint8", "int64", "uint8"))
    return functools.partial(launch, np.array(places, np.int64))


def unpack_codes(panels: Array, layout: QuantizedLayout, rows: Array) -> Array:
    """The bytes of some rows. `rows` is contiguous int64, within range and not negative."""
    codes = np.empty((*rows.shape, layout.row_bytes), np.uint8)
    sizes = rows.size, codes.shape[-1], FORMATS[layout.format].nbytes, panels.shape[1]
    _unpacker(layout.format, _UnpackParameters(*sizes))(panels, rows, codes)
    return codes
