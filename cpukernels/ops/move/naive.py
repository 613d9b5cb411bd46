"""`naive`: a transpose and a concatenation as plain `@njit` loops over bytes."""

import math
from typing import Any

import numpy as np
from numba import njit

from cpukernels.loops.rungs import naive_row
from cpukernels.ops.move.join import Join
from cpukernels.ops.move.plan import Copy
from cpukernels.runtime.arrays import Array, c_strides


@njit
def permute(x: Array, shape: Array, steps: Array, out: Array) -> None:
    """Fill `out` in order. A row is an item, and `steps` has the rows of `x` along each axis."""
    index, source = np.zeros_like(shape), 0
    for i in range(len(out)):
        for byte in range(out.shape[1]):
            out[i, byte] = x[source, byte]
        for axis in range(len(shape) - 1, -1, -1):  # count on, as an odometer does
            index[axis], source = index[axis] + 1, source + steps[axis]
            if index[axis] < shape[axis]:
                break
            index[axis], source = 0, source - shape[axis] * steps[axis]


@njit
def place(piece: Array, start: int, out: Array) -> None:
    """Copy a matrix to the columns of `out` from `start` on."""
    for i, j in np.ndindex(piece.shape):
        out[i, start + j] = piece[i, j]


def _bytes(x: Array, rows: int) -> Array:
    return np.ascontiguousarray(x).reshape(rows, -1).view(np.uint8)


def _transpose(p: Copy, loop: Any, x: Array, out: Array) -> None:
    if out.nbytes:
        result, steps = np.empty(out.shape, out.dtype), c_strides(x.shape, 1)
        axes = (np.array([each[i] for i in p.permutation], np.int64) for each in (x.shape, steps))
        loop(_bytes(x, x.size), *axes, _bytes(result, x.size))
        out[...] = result


def _join(p: Join, loop: Any, *arrays: Array) -> None:
    *pieces, out = arrays
    result, rows, start = np.empty(out.shape, out.dtype), math.prod(out.shape[: p.axis or 0]), 0
    for piece in (_bytes(x.astype(out.dtype, copy=False), rows) for x in pieces if x.nbytes):
        loop(piece, start, _bytes(result, rows))
        start += piece.shape[1]
    out[...] = result


NAIVE_TRANSPOSE = naive_row(permute, _transpose, lambda p: p.bytes, reproducible=True)
NAIVE_JOIN = naive_row(place, _join, lambda p: 2 * p.bytes, reproducible=True)
