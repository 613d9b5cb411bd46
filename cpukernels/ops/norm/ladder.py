"""Three ways to take the softmax of each row of a matrix.

Each rung is an ordinary `@njit` function of C-contiguous `x` and `out`, which have one shape and
one float dtype, and may be the same array.

    naive        the maximum, the sum and the quotients, an element at a time
    three_pass   the same in vectors; for rows that stay in cache
    online       the maximum and the sum in one pass; for longer rows
"""

import math
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from cpukernels import simd

Array = NDArray[Any]

STEPS = 16  # vectors in a block, whose plain sum loses little
AHEAD = 1024  # elements


@njit
def add(total: float, lost: float, x: float) -> tuple[float, float]:
    """Kahan's sum: what rounding has lost joins the next term. `fastmath` would delete this."""
    x += lost
    return total + x, x - ((total + x) - total)


@njit
def naive(x: Array, out: Array) -> None:
    """Subtract the maximum, so that no exponential overflows."""
    rows, n = x.shape
    for i in range(rows):
        peak, total, lost = -math.inf, 0.0, 0.0
        for j in range(n):
            peak = max(peak, x[i, j])
        for j in range(n):
            total, lost = add(total, lost, math.exp(x[i, j] - peak))
        for j in range(n):
            out[i, j] = math.exp(x[i, j] - peak) / total if total > 0 else math.nan


@simd.unrolled
def wide(x: Array) -> int:
    """The lanes of four registers, whose chains of instructions overlap."""
    return 4 * simd.lanes(x)


@simd.unrolled
def piece(x: Array, i: int, j: int) -> Any:
    """A wide vector from `x[i, j]` on. Past the row's end it holds -inf, whose weight is 0."""
    return simd.load(x, (i, j), x.shape[1] - j, -math.inf, wide(x))


@simd.unrolled
def prefetch_ahead(x: Array, i: int, j: int) -> None:
    """Ask for what will be needed soon, while the exponentials keep the core busy."""
    for lane in range(0, wide(x), 64 // x.dtype.itemsize):
        simd.prefetch(x, (i, j + lane + AHEAD))


@njit(inline="always")
def largest(x: Array, i: int, start: int, stop: int) -> float:
    """The maximum of `x[i, start:stop]`. A NaN that it misses reaches the sum."""
    peaks = simd.splat(-math.inf, x.dtype, wide(x))
    for j in range(start, stop, wide(x)):
        values = piece(x, i, j)
        peaks = simd.select(values > peaks, values, peaks)
    return simd.reduce_max(peaks)


@simd.unrolled
def store_scaled(out: Array, i: int, j: int, weights: Any, factor: float) -> None:
    """Write the quotients. A row whose sum is no positive number is all NaN."""
    quotients = simd.select(factor > 0, weights * factor, math.nan)
    simd.store(out, (i, j), quotients, out.shape[1] - j)


@njit(error_model="numpy")
def three_pass(x: Array, out: Array) -> None:
    """Keep the exponentials in `out`, so that each is computed once."""
    (rows, n), block = x.shape, STEPS * wide(x)
    for i in range(rows):
        peak, total, lost = largest(x, i, 0, n), 0.0, 0.0
        for start in range(0, n, block):
            sums = simd.splat(0, x.dtype, wide(x))
            for j in range(start, min(start + block, n), wide(x)):
                prefetch_ahead(x, i, j)
                prefetch_ahead(out, i, j)
                weights = simd.exp(piece(x, i, j) - peak)
                simd.store(out, (i, j), weights, n - j)
                sums += weights
            total, lost = add(total, lost, simd.reduce_sum(sums))
        for j in range(0, n, wide(x)):
            store_scaled(out, i, j, piece(out, i, j), 1 / total)


@njit(error_model="numpy")
def online(x: Array, out: Array) -> None:
    """Sum relative to the maximum so far, and shrink the sum whenever that rises."""
    (rows, n), block = x.shape, STEPS * wide(x)
    for i in range(rows):
        peak, total, lost = np.finfo(x.dtype).min, 0.0, 0.0
        for start in range(0, n, block):
            stop = min(start + block, n)
            top = largest(x, i, start, stop)
            if top > peak + 1:  # each shrinking rounds, so a small rise is not followed
                decay = math.exp(np.float64(peak) - top)
                peak, total, lost = top, total * decay, lost * decay
            sums = simd.splat(0, x.dtype, wide(x))
            for j in range(start, stop, wide(x)):
                prefetch_ahead(x, i, j)
                sums += simd.exp(piece(x, i, j) - peak)
            total, lost = add(total, lost, simd.reduce_sum(sums))
        factor = 1 / total if total else 0.0
        for j in range(0, n, wide(x)):
            prefetch_ahead(x, i, j)
            prefetch_ahead(out, i, j)
            store_scaled(out, i, j, simd.exp(piece(x, i, j) - peak), factor)
