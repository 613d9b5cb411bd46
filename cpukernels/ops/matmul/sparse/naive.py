"""`naive`: a sparse product as a plain `@njit` loop, in 64 bits."""

from typing import Any

import numpy as np
from numba import njit

from cpukernels.loops.rungs import dense, naive_row
from cpukernels.ops.matmul.sparse.driver import SparseProduct, check_structure
from cpukernels.runtime.arrays import Array
from cpukernels.simd import ELEMENTS


@njit
def multiply(blocks: Array, indices: Array, indptr: Array, b: Array, c: Array) -> None:
    """For each stored value, add a multiple of a row of B to a row of C."""
    _, height, width = blocks.shape
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            for i, p in np.ndindex((height, width)):
                for j in range(c.shape[1]):
                    c[row * height + i, j] += blocks[entry, i, p] * b[indices[entry] * width + p, j]


def _run(p: SparseProduct, loop: Any, *arrays: Array) -> None:
    data, indices, indptr, b, out = arrays
    check_structure(indices, indptr, p.k // p.block[1])
    wide = "float64" if ELEMENTS[p.element].kind == "f" else "int64"
    a = dense(data, wide).reshape(-1, *p.block), dense(indices, "int64"), dense(indptr, "int64")
    sums = np.zeros((p.items, p.m, p.n), wide)
    for y, c in zip(dense(b, p.element).reshape(p.items, p.k, p.n), sums, strict=True):
        loop(*a, y, c)
    out[...] = sums.reshape(out.shape)


NAIVE = naive_row(multiply, _run, lambda p: 8 * (2 * p.stored + p.items * p.n * (p.m + p.k)))
