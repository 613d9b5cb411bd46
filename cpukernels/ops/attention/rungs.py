"""The rows of the table for `ladder.py`, whose functions take one head."""

from typing import Any

import numpy as np

from cpukernels.loops.rungs import Batch, Part, rung
from cpukernels.ops.attention import ladder
from cpukernels.ops.attention.growing import Strided
from cpukernels.ops.attention.plan import Attention
from cpukernels.runtime.arrays import Array, broadcast_strides
from cpukernels.simd import native_lanes


def _batch(p: Attention) -> Batch:
    """The batch ends with the key heads, and the query heads that share each."""
    rank = max(len(p.out.shape), 3)

    def part(x: Strided, *, is_shared: bool = False) -> Part:
        *outer, head, row, column = broadcast_strides(x.shape, x.strides, rank)
        heads = (head, 0) if is_shared else (head * p.group, head)
        return Part(x.element, (1, 1, *x.shape)[-2:], [*outer, *heads, row, column])

    def call(attend: Any, q: Array, k: Array, v: Array, mask: Any, out: Array) -> None:
        scale, softcap, left, right = p.scoring
        scale = max(q.shape[1], 1) ** -0.5 if scale is None else scale
        if p.mask and p.mask.element == "bool":
            mask = np.where(mask, *np.array([0, -np.inf], q.dtype))
        entries = np.empty((0, 0), q.dtype) if mask is None else mask
        attend(q, k, v, entries, out, ladder.Options(float(scale), softcap, left, right))

    keys, values = part(p.k, is_shared=True), part(p.v, is_shared=True)
    parts = part(p.q), keys, values, p.mask and part(p.mask), part(p.out)
    heads = *p.out.shape[:-3], p.kv_heads, p.group
    flops = 2 * p.items * p.kv_heads * p.group * p.queries * p.typical_keys * p.widths
    rows = ladder.NV * native_lanes(p.element) * (p.widths + ladder.KEYS + ladder.MR)
    entries = p.queries * p.keys if p.mask and p.mask.element == "bool" else 0
    return Batch(call, p.element, heads, parts, flops, 8 * (rows + p.keys + entries))


def _sums_are_wider(p: Attention) -> str | None:
    return "it sums in float64, and so needs narrower inputs" if p.element == "float64" else None


RUNGS = (
    rung("njit_flash", ladder.flash, _batch, 8, _sums_are_wider),
    rung("naive", ladder.naive, _batch, 0.25),
)
