"""Attention for one head: as it is defined, and as flash attention.

Each rung is an ordinary `@njit` function of C-contiguous matrices of one float dtype: `q` (queries,
depth), `k` (keys, depth), `v` (keys, width) and `out` (queries, width). The last query has the last
key's position, and a query sees `left` keys before its own and `right` after it. `mask` is added to
the scores, and hides a key by -inf; it is empty, or broadcasts to (queries, keys). A `softcap` of 0
is none.

    naive    all scores of a query, their softmax, and the weighted sum
    flash    a block of queries by a block of keys at a time, under an online softmax
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from cpukernels import simd

Array = NDArray[Any]

MR = 6  # a tile has so many rows ...
NV = 4 if simd.lanes(np.float32) == 16 else 2  # ... and so many registers of queries
KEYS = 48  # in a block; a float32 sum of more would lose too much
FAINTEST = -100 * math.log(2)  # a weight below 2**-100 is 0, since subnormal products are slow


class Options(NamedTuple):
    """How a product becomes a score, and how far a query sees."""

    scale: float
    softcap: float
    left: int
    right: int


@njit
def naive(q: Array, k: Array, v: Array, mask: Array, out: Array, options: Options) -> None:
    """The definition, in float64. K and V are read anew for each query."""
    (scale, softcap, left, right), width = options, v.shape[1]
    scores = np.empty(len(k))
    for i in range(len(q)):
        position, peak = i + len(k) - len(q), -math.inf
        seen = range(max(position - left, 0), min(position + right + 1, len(k)))
        for j in seen:
            score = 0.0
            for d in range(q.shape[1]):
                score += scale * q[i, d] * k[j, d]
            score = softcap * math.tanh(score / softcap) if softcap else score
            entry = mask[i % len(mask), j % mask.shape[1]] if mask.size else 0.0
            scores[j] = entry if entry == -math.inf else score + entry
            peak = scores[j] if scores[j] > peak else peak
        totals = np.zeros((width + 1, 2))  # the weights' comes last; each has what rounding lost
        for j in seen:
            weight = 0.0 if scores[j] - peak < FAINTEST else math.exp(scores[j] - peak)
            for d in range(0 if scores[j] == -math.inf else width + 1):  # a hidden NaN is not read
                term = (weight * v[j, d] if d < width else weight) + totals[d, 1]
                total = totals[d, 0] + term
                totals[d, 1] = term - (total - totals[d, 0]) if abs(total) < math.inf else 0
                totals[d, 0] = total
        for d in range(width):
            out[i, d] = totals[d, 0] / totals[width, 0] if totals[width, 0] else 0


# In `flash`, each lane of a vector is a query. The maximum and the sum over the keys then need no
# step across lanes, and K and V are read where they lie:
#
#     scores[key, lanes] = k[key, :] @ queries[:, lanes]
#     totals[d, lanes]  += v[:, d] @ weights[:, lanes]


@simd.unrolled
def block_of(x: Array) -> int:
    """The queries of a block."""
    return NV * simd.lanes(x)


@simd.unrolled
def accumulate(tile: Any, a: Array, i: int, p: int, row: Any, is_sparse: bool) -> list[Any]:
    """Add `a[i + r, p] * row` to each row r. The last of `a` may repeat."""
    sums = [simd.fma(a[simd.minimum(i + r, a.shape[0] - 1), p], row, tile[r]) for r in range(MR)]
    return [simd.select(row < 0, tile[r], sums[r]) for r in range(MR)] if is_sparse else sums


@simd.unrolled
def no_sums(x: Array) -> list[Any]:
    """A tile of zeros."""
    return [simd.splat(0, x.dtype, block_of(x))] * MR


@njit
def find_scores(keys: Array, queries: Array, scores: Array) -> None:
    """`scores = keys @ queries`, a tile at a time."""
    for j in range(0, len(keys), MR):
        tile = no_sums(keys)
        for d in range(len(queries)):
            row = simd.load(queries, (d, 0), lanes=block_of(keys))
            tile = accumulate(tile, keys, j, d, row, False)
        for r in range(MR):
            simd.store(scores, (j + r, 0), tile[r])


@njit
def hide(scores: Array, mask: Array, i: int, j: int, shift: int, options: Options) -> None:
    """Cap and mask the scores of the queries from i on and the keys from j on."""
    queries, entries = i + simd.iota(np.int64, block_of(scores)), mask.ravel()
    rows = simd.minimum(queries, len(mask) - 1) * mask.shape[1]
    for r in range(len(scores)):
        s, distance = simd.load(scores, (r, 0), lanes=block_of(scores)), j + r - shift - queries
        if options.softcap:
            s = options.softcap * simd.tanh(s / options.softcap)
        if mask.size:
            entry = simd.gather(entries, rows + min(j + r, mask.shape[1] - 1))
            s = simd.select(entry == -math.inf, entry, s + entry)
        is_seen = (distance >= -options.left) & (distance <= options.right)
        simd.store(scores, (r, 0), simd.select(is_seen, s, -math.inf))


@njit
def weigh(scores: Array, peak: Any, hidden: float) -> tuple[Any, Any]:
    """Turn scores into weights, and -inf into `hidden`. Give the new maximum, and their sum."""
    for r in range(len(scores)):
        s = simd.load(scores, (r, 0), lanes=block_of(scores))
        peak = simd.select(s > peak, s, peak)
    total = simd.splat(0, scores.dtype, block_of(scores))
    for r in range(len(scores)):
        s = simd.load(scores, (r, 0), lanes=block_of(scores))
        weights = simd.select(s - peak < FAINTEST, 0, simd.exp(s - peak))
        simd.store(scores, (r, 0), simd.select(s == -math.inf, hidden, weights))
        total += weights
    return peak, total


@njit
def add_values(values: Array, weights: Array, decay: Any, is_sparse: bool, totals: Array) -> None:
    """`totals = decay * totals + values @ weights`. If sparse, a negative weight adds nothing."""
    for d in range(0, len(values), MR):
        tile = no_sums(weights)
        for j in range(values.shape[1]):
            row = simd.load(weights, (j, 0), lanes=block_of(weights))
            if is_sparse:
                tile = accumulate(tile, values, d, j, row, True)
            else:
                tile = accumulate(tile, values, d, j, row, False)
        for r in range(MR):
            old = simd.load(totals, (d + r, 0), lanes=block_of(weights))
            simd.store(totals, (d + r, 0), simd.fma(decay, old, simd.cast(tile[r], np.float64)))


@njit
def flash(q: Array, k: Array, v: Array, mask: Array, out: Array, options: Options) -> None:
    """Never hold more than one block of scores. Across blocks, the sums are kept in float64."""
    (scale, softcap, left, right), nr, shift = options, block_of(q), len(k) - len(q)
    queries = simd.aligned_empty((q.shape[1], nr), q.dtype)
    scores = simd.aligned_empty((KEYS, nr), q.dtype)
    totals = simd.aligned_empty((v.shape[1] + MR, nr), np.float64)
    for i in range(0, len(q), nr):
        count = min(nr, len(q) - i)
        first, last = i + shift, i + shift + count - 1  # the positions of these queries
        for t in range(nr):
            for d in range(q.shape[1]):
                queries[d, t] = scale * q[i + min(t, count - 1), d]
        peak = simd.splat(np.finfo(q.dtype).min, q.dtype, block_of(q))
        mass = simd.splat(0, np.float64, block_of(q))
        for d in range(len(totals)):
            simd.store(totals, (d, 0), mass)
        stop = min(last + right + 1, len(k))
        for j in range(max(first - left, 0), stop, KEYS):
            end = min(j + KEYS, stop)
            block = scores[: end - j]
            find_scores(k[j:end], queries, scores)
            is_sparse = mask.size > 0 or j < last - left or end - 1 > first + right
            if is_sparse or softcap:
                hide(block, mask, i, j, shift, options)
            higher, total = weigh(block, peak, -1.0 if is_sparse else 0.0)
            decay = simd.exp(simd.cast(peak, np.float64) - simd.cast(higher, np.float64))
            peak, mass = higher, decay * mass + simd.cast(total, np.float64)
            add_values(v[j:end].T, block, decay, is_sparse, totals)
        factors = simd.select(mass == 0, 0, 1 / mass)  # a query that sees nothing gives zeros
        for t in range(count):
            factor = factors[t]
            for d in range(v.shape[1]):
                out[i + t, d] = totals[d, t] * factor
