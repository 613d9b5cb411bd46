"""`naive`: the textbook's merge sort of positions, and a draw after it, as plain `@njit` loops."""

import math
from typing import Any

import numpy as np
from numba import njit

from cpukernels.loops.rungs import Batch, Part, dense, naive_row, plain, rung, widest
from cpukernels.ops.sort.plan import Rows, Sampling, no_token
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


@njit
def draw(x: Array, order: Array, scale: float, top_p: float, min_p: float, uniform: float) -> int:
    """Draw from the tokens that `order` lists, best first. Give -1 if none can be drawn."""
    peak, weights = x[order[0]], np.zeros(len(order))
    if not peak > -math.inf:
        return -1
    for rank, token in enumerate(order):
        weights[rank] = 1.0 if x[token] == peak else math.exp((x[token] - peak) * scale)
    missing = top_p * weights.sum() if top_p < 1 else math.inf
    for rank, weight in enumerate(weights):
        weights[rank] = weight if (missing > 0 and weight >= min_p) or not rank else 0
        missing -= weight
    if len(order) == len(x):  # without a top-k, the tokens take their turns by index
        weights[order], order = weights.copy(), np.arange(len(x))
    rest, found = uniform * weights.sum(), -1
    for token, weight in zip(order, weights):  # noqa: B905
        found, rest = token if weight > 0 and rest >= 0 else found, rest - weight
    return found


def _sample(p: Sampling, loop: Any, logits: Array, uniforms: Array, out: Array) -> None:
    rows = dense(logits).reshape(-1, logits.shape[-1])
    order = np.empty(rows.shape, np.int64)
    plain(merge_sort)(rows, order, np.empty(rows.shape[1], np.int64), True, True)
    kept, filters = p.best.kept if p.best else None, [*map(float, p.filters)]
    tokens = [
        best[0] if p.greedy else loop(x, best[:kept], *filters, uniform)
        for x, best, uniform in zip(rows, order, uniforms.ravel().tolist(), strict=True)
    ]
    if -1 in tokens:
        raise no_token(tokens.index(-1), logits.shape)
    out[...] = np.reshape(tokens, out.shape)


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
NAIVE_SAMPLE = naive_row(draw, _sample, lambda p: 12 * p.flops)
