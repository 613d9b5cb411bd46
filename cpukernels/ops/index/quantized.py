"""Rows of a quantised weight: their codes and scales are gathered, and only those dequantised."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.dispatch.symbolic import as_options
from cpukernels.formats.affine import Grid
from cpukernels.formats.quantized import Quantized, grid_of
from cpukernels.ops.matmul.quantized.weights import unpack_codes
from cpukernels.ops.matmul.weights import PackedQuantized
from cpukernels.ops.quantize.api import DEQUANTIZE
from cpukernels.runtime.arrays import Array

Gather = Callable[[Array, Array], Array]  # some rows of a plain array


@functools.lru_cache(maxsize=256)
def _remembered(format: str, grid: Grid, count: int) -> tuple[Array, tuple[Any, ...]]:
    """A line to check indices against, and `dequantize`'s options for so many rows."""
    taken = grid._replace(shape=(count, *grid.shape[1:]))
    if grid.block and grid.axis == 0:
        taken = taken._replace(block=1)
    options = format, taken.axis, taken.block, np.dtype("f4"), *as_options(taken.shape)
    return np.ndarray(grid.shape[0], np.uint8, b"\0", 0, (0,)), options


def take_quantized(gather: Gather, x: Quantized | PackedQuantized, indices: Array) -> Array:
    """`take(dequantize(x), indices, axis=0)`, for two axes or more.

    A model does this for every token, so no `Quantized` is made of the rows.
    """
    if isinstance(x, Quantized):
        format, grid, scales = x.format, grid_of(x), x._operands[1:]
    else:
        format, grid, scales = x.layout.format, x.grid, x.scales
    line, options = _remembered(format, grid, indices.size)
    gather(line, indices)
    rows = indices.astype(np.int64).reshape(-1) % (len(line) or 1)
    if isinstance(x, Quantized):
        codes = gather(x._operands[0], rows)
    else:
        codes = unpack_codes(x.panels, x.layout, rows)
    own: Any = scales
    if grid.block or grid.axis == 0:  # else all rows share them
        places = rows // grid.block if grid.block and grid.axis == 0 else rows
        own = [each if each is None else gather(each, places) for each in scales]
    return DEQUANTIZE.run((codes, *own), options, None, None, None).reshape(
        indices.shape + x.shape[1:]
    )
