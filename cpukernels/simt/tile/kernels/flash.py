"""Flash attention. Each program keeps a tile of queries, and the scores never go to memory."""

# Triton reads a kernel's annotations, so they are not Python's types.
# ruff: noqa: ANN001, ANN201
# mypy: disable-error-code="no-untyped-def"

import math
from typing import Any

import numpy as np

import cpukernels.simt.tile as triton
import cpukernels.simt.tile.language as tl
from cpukernels.simt.tile.kernels.operands import floats


@triton.jit
def rows_of(matrix, row, rows, width, WIDTH: tl.constexpr):
    """The pointers to some rows of a contiguous matrix, and which of them lie inside it."""
    column = tl.arange(0, WIDTH)[None, :]
    return matrix + row[:, None] * width + column, (row[:, None] < rows) & (column < width)


@triton.jit
def load_rows(matrix, row, rows, width, WIDTH: tl.constexpr):
    pointers, inside = rows_of(matrix, row, rows, width, WIDTH)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def attention_kernel(
    q, k, v, out, queries, keys, d, dv, group, scale,
    CAUSAL: tl.constexpr, BLOCK: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
):  # fmt: skip
    """Attend with an online softmax: old sums shrink when a row's maximum rises."""
    tiles = tl.cdiv(queries, BLOCK)
    head, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK
    k += head // group * keys * d
    v += head // group * keys * dv
    query = first + tl.arange(0, BLOCK)
    mine = load_rows(q + head * queries * d, query, queries, d, D)
    peak = tl.full((BLOCK,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    mixed = tl.zeros((BLOCK, DV), tl.float32)
    ahead = keys - queries  # the last query stands at the last key
    end = tl.minimum(keys, first + BLOCK + ahead) if CAUSAL else keys
    for start in range(0, end, BLOCK):
        key = start + tl.arange(0, BLOCK)
        scores = tl.dot(mine, tl.trans(load_rows(k, key, keys, d, D)), input_precision="ieee")
        seen = key[None, :] < keys
        if CAUSAL:
            seen = seen & (key[None, :] <= query[:, None] + ahead)
        scores = tl.where(seen, scores * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, axis=1))
        shift = tl.where(higher == -float("inf"), 0.0, higher)  # a query may have seen no key
        weights, shrink = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        total = total * shrink + tl.sum(weights, axis=1)
        values = load_rows(v, key, keys, dv, DV)
        mixed *= shrink[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
        peak = higher
    pointers, inside = rows_of(out + head * queries * dv, query, queries, dv, DV)
    tl.store(pointers, mixed / tl.where(total == 0, 1.0, total)[:, None], mask=inside)


def attention(q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None) -> Any:
    """softmax(scale * q @ k.T) @ v, with scale 1 / sqrt(D) by default.

    The shapes are q (..., Hq, Lq, D), k (..., Hkv, Lk, D) and v (..., Hkv, Lk, Dv), where Hkv
    divides Hq. If causal, the last query stands at the last key. A query that sees no key gives 0.
    """
    q, k, v = floats("attention", q, k, v)
    fits = q.ndim == k.ndim >= 2 and q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1]
    heads, shared = math.prod(q.shape[:-2]), math.prod(k.shape[:-2])
    group = heads // (shared or 1)
    if not fits or q.shape[-1] != k.shape[-1] or group * shared != heads:
        raise ValueError(
            "attention: expected q (..., Hq, Lq, D), k (..., Hkv, Lk, D) and v (..., Hkv, Lk, Dv) "
            f"where Hkv divides Hq, got {q.shape}, {k.shape} and {v.shape}"
        )
    (queries, d), (keys, dv) = q.shape[-2:], v.shape[-2:]
    out = np.empty((*q.shape[:-1], dv), q.dtype)
    factor = 1 / math.sqrt(d or 1) if scale is None else float(scale)
    padded = [triton.next_power_of_2(max(each, 16)) for each in (d, dv)]  # dot needs 16
    attention_kernel[(heads * triton.cdiv(queries, 32),)](
        q, k, v, out, queries, keys, d, dv, group, factor, bool(causal), 32, *padded
    )
    return out
