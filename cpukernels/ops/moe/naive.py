"""`naive`: grouped products, the layer and its router as plain `@njit` loops, in float64."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.loops.rungs import dense, naive_row
from cpukernels.ops.index.plan import check_range
from cpukernels.ops.matmul import ladder
from cpukernels.ops.matmul.rungs import activate
from cpukernels.ops.moe.plan import GroupedLinear, Mixture, check_sizes
from cpukernels.ops.moe.route import Routing
from cpukernels.runtime.arrays import Array


@njit
def dot(a: Array, b: Array) -> float:
    """The sum of products, in order."""
    total = 0.0
    for i in range(a.size):
        total += a[i] * b[i]
    return total


@njit
def add_expert(
    x: Array, gates: Array, is_chosen: Array, w_gate: Array, w_up: Array, w_down: Array, out: Array
) -> None:
    """Add one expert's results for the tokens that have chosen it."""
    hidden = np.empty(len(w_up))
    for token, slot in np.ndindex(is_chosen.shape):
        if is_chosen[token, slot]:
            for h in range(len(hidden)):
                z = dot(x[token], w_gate[h])
                hidden[h] = z / (1 + math.exp(-z)) * dot(x[token], w_up[h])
            for j in range(len(w_down)):
                out[token, j] += gates[token, slot] * dot(hidden, w_down[j])


@njit(error_model="numpy")
def route(logits: Array, normalize: bool, gates: Array, experts: Array) -> None:
    """Choose the best expert that is left, k times. NaN is the best, and the first wins a tie."""
    for token, row in enumerate(logits):
        is_free = np.ones(row.size, np.bool_)
        for place in range(experts.shape[1]):
            best = -1
            for e, x in enumerate(row):
                if is_free[e] and (best < 0 or (row[best] == row[best] and not x <= row[best])):
                    best = e
            experts[token, place], is_free[best] = best, False
        largest, total = row[experts[token, 0]], 0.0
        for e, x in enumerate(row):
            total += 0.0 if normalize and is_free[e] else math.exp(x - largest)
        for place, e in enumerate(experts[token]):
            gates[token, place] = math.exp(row[e] - largest) / total


def _weight(stack: Array, ids: Array | None, group: int) -> Array:
    """A list of weights comes as the ids of its arrays."""
    return stack[group] if ids is None else ctypes.cast(int(ids[group]), ctypes.py_object).value


def _linear(p: GroupedLinear, multiply: Any, *arrays: Any) -> None:
    x, stack, ids, sizes, bias, out = arrays
    check_sizes(sizes, len(x))
    x, sums, start = dense(x), np.zeros(out.shape), 0
    for group, size in enumerate(sizes.tolist()):
        rows, start = slice(start, start + size), start + size
        sums[rows] = 0 if bias is None else bias if bias.ndim == 1 else bias[group]
        multiply(x[rows], dense(_weight(stack, ids, group).T), sums[rows])
    sums = dense(sums, p.products[0].element)
    activate(sums, p.activation)
    out[...] = sums


def _mixture(p: Mixture, loop: Any, x: Array, gates: Array, experts: Array, *rest: Any) -> None:
    check_range(p.bounds, experts)
    (*stacks, out), pairs = rest, (p.tokens, p.top)
    chosen = dense(experts, "int64").reshape(pairs) % max(p.bounds.length, 1)
    given = dense(x).reshape(p.tokens, x.shape[-1]), dense(gates).reshape(pairs)
    sums = np.zeros((p.tokens, out.shape[-1]))
    for e in set(chosen.ravel().tolist()):
        weights = (dense(_weight(stacks[i], stacks[i + 1], e)) for i in (0, 2, 4))
        loop(*given, chosen == e, *weights, sums)
    out[...] = sums.reshape(out.shape)


def _route(p: Routing, loop: Any, logits: Array, gates: Array, experts: Array) -> None:
    shares, rows = np.empty((p.tokens, p.k)), dense(logits).reshape(p.tokens, p.experts)
    loop(rows, p.normalize, shares, experts.reshape(shares.shape))
    gates[...] = shares.reshape(gates.shape)


def _buffers(p: GroupedLinear | Mixture) -> int:
    return sum(8 * (x.stack.n * x.stack.k + x.rows * (x.stack.n + x.stack.k)) for x in p.products)


def naive_products(op: str, legal: Callable[[Any], str | None]) -> Algorithm[Any]:
    """Make the row for `grouped_linear` or for `moe`."""
    loop, run = (add_expert, _mixture) if op == "moe" else (ladder.naive, _linear)
    return naive_row(loop, run, _buffers, legal)


NAIVE_ROUTE = naive_row(route, _route, lambda p: 8 * p.tokens * (p.experts + p.k))
