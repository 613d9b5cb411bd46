"""`naive`: the textbook's merge sort of positions, as a plain `@njit` loop."""

from typing import Any

import numpy as np
from numba import njit

from cpukernels.loops.rungs import Batch, Part, rung
from cpukernels.ops.reduce.naive import widest
from cpukernels.ops.sort.plan import Rows
from cpukernels.runtime.arrays import Array


@njit
def precedes(a: Any, b: Any, descending: bool, nan_first: bool) -> bool:
    """Whether `a` must come before `b`. Ties, and all NaNs, keep their order."""
    if a != a or b != b:
        return b == b if nan_first else a == a
    return a > b if descending else a < b


@njit
def merge_sort(x: Array, order: Array, spare: Array, descending: bool, nan_first: bool) -> None:
    """Fill each row of `order` with positions, by merging runs of 1, 2, 4 and so on."""
    rows, n = x.shape
    for row in range(rows):
        for i in range(n):
            order[row, i] = i
        width = 1
        while width < n:
            for start in range(0, n, 2 * width):
                middle, stop = min(start + width, n), min(start + 2 * width, n)
                left, right = start, middle
                for i in range(start, stop):
                    a, b = order[row, min(left, n - 1)], order[row, min(right, n - 1)]
                    overtakes = precedes(x[row, b], x[row, a], descending, nan_first)
                    if left == middle or (right < stop and overtakes):
                        spare[i], right = b, right + 1
                    else:
                        spare[i], left = a, left + 1
                for i in range(start, stop):
                    order[row, i] = spare[i]
            width *= 2


def _batch(p: Rows) -> Batch:
    """Sort a widened copy, and then pick the caller's own values, which keeps their bits."""
    axes = [*range(p.axis), *range(p.axis + 1, len(p.shape)), p.axis]

    def part(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...], *_: Any) -> Part:
        return Part(dtype.name, [shape[i] for i in axes], [strides[i] for i in axes], dtype.name)

    def call(sort: Any, x: Array, *results: Array) -> None:
        keys = x.astype(widest(p.dtype.name), copy=False).reshape(p.count, p.n)
        order = np.empty(keys.shape, np.int64)
        sort(keys, order, np.empty(p.n, np.int64), p.descending, p.nan_first)
        kept = order.reshape(x.shape)[..., : p.kept]
        if p.tagged:
            results[-1][...] = kept
        if len(results) > p.tagged:
            results[0][...] = np.take_along_axis(x, kept, -1)

    parts = [part(p.shape, p.dtype, p.strides), *(part(*each) for each in p.results)]
    return Batch(
        call, p.dtype.name, (), parts, p.flops, 8 * p.n * (3 * p.count + 1), len(p.results)
    )


NAIVE = rung("naive", merge_sort, _batch, 0.04, reproducible=True)
