"""`naive` for `rope`, `paged_attention` and `mla_attention`: plain `@njit` loops, in float64.

The last two gather or form each head's keys and values, and call the first rung of `ladder.py`.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from cpukernels.loops.rungs import dense, naive_row, plain
from cpukernels.ops.attention import ladder
from cpukernels.ops.attention.mla import Mla
from cpukernels.ops.attention.pages import check_table
from cpukernels.ops.attention.plan import Attention
from cpukernels.ops.matmul.ladder import naive as multiply
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import temporary


@njit
def rotate(x: Array, positions: Array, frequencies: Array, interleaved: bool) -> None:
    """Turn the pairs of `x` (sequences, heads, length, width) in place."""
    for b, h, t in np.ndindex(x.shape[:3]):
        for i, frequency in enumerate(frequencies):
            j, k = (2 * i, 2 * i + 1) if interleaved else (i, i + len(frequencies))
            angle, first, second = positions[b, t] * frequency, x[b, h, t, j], x[b, h, t, k]
            x[b, h, t, j] = first * math.cos(angle) - second * math.sin(angle)
            x[b, h, t, k] = first * math.sin(angle) + second * math.cos(angle)


def _rope(p: Any, loop: Any, x: Array, positions: Array, inv_freq: Any, out: Array) -> None:
    if x.size:
        places = dense(positions).reshape(-1, x.shape[-2])
        turned = x.astype(np.float64, "C").reshape(len(places), -1, *x.shape[-2:])
        usual = p.base ** -(np.arange(p.pairs) / p.pairs)
        loop(turned, places, usual if inv_freq is None else dense(inv_freq), p.interleaved)
        out[...] = turned.reshape(x.shape)


def _attend(p: Attention, loop: Any, q: Array, k: Array, v: Array) -> Array:
    scale, softcap, left, right = p.scoring
    scale = max(q.shape[1], 1) ** -0.5 if scale is None else float(scale)
    options = ladder.Options(scale, softcap, left, right)
    out = np.empty((len(q), v.shape[1]))
    loop(dense(q), dense(k), dense(v), np.empty((0, 0)), out, options)
    return out


def _paged(p: Attention, loop: Any, *arrays: Array) -> None:
    assert p.table
    (q, k, v, page_table, lengths, out), paging = arrays, p.table.paging
    check_table("paged_attention", "lengths", *p.table, temporary(paging.nbytes))(*arrays)
    for b, head in np.ndindex(q.shape[:2]):
        tokens = np.arange(max(int(lengths[b]) - paging.before, 0), int(lengths[b]))
        rows = page_table[b, tokens // paging.page_size], head // p.group, tokens % paging.page_size
        out[b, head] = _attend(p, loop, q[b, head], k[rows], v[rows])


def _expanded(latent: Array, weight: Array) -> Array:
    product = np.zeros((len(latent), len(weight)))
    plain(multiply)(dense(latent), dense(weight.T), product)
    return product


def _latent(p: Mla, loop: Any, *arrays: Array) -> None:
    q, q_rope, latent, k_rope, w_uk, w_uv, out = arrays
    for b, head in np.ndindex(q.shape[:2]):
        queries = np.hstack([dense(q[b, head]), dense(q_rope[b, head])])
        keys = np.hstack([_expanded(latent[b], w_uk[head]), dense(k_rope[b])])
        out[b, head] = _attend(p.given, loop, queries, keys, _expanded(latent[b], w_uv[head]))


def _head_bytes(p: Attention, more: int = 0) -> int:
    return 16 * (p.keys + p.queries) * (p.widths + more + 4)


NAIVE_ROPE = naive_row(rotate, _rope, lambda p: 2 * p.bytes, reproducible=True)
NAIVE_PAGED = naive_row(ladder.naive, _paged, _head_bytes)
NAIVE_MLA = naive_row(
    ladder.naive, _latent, lambda p: _head_bytes(p.given, p.w_uk.shape[1] + p.w_uv.shape[1])
)
