"""Matrix products, and the mixture of experts.

A product of float64 needs no wider reference. In any order, a sum errs by at most half of the
bound, so NumPy's and the one under test differ by no more than the whole.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cpukernels.runtime.arrays import Array, is_sparse
from cpukernels.runtime.dtypes import as_dtype, common_dtype
from cpukernels.testing.bounds import Bound, Bounds, Expected, exactly
from cpukernels.testing.floats import (
    dense,
    double,
    finite,
    float_dtype,
    is_float,
    is_quantized,
    magnitude,
    wide,
)
from cpukernels.testing.operators.elementwise import FUNCTIONS
from cpukernels.testing.operators.indexing import topk

if TYPE_CHECKING:
    from cpukernels.testing.strategies import Draw

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")


def result_dtype(*operands: Any) -> np.dtype[Any]:
    """The common type of the operands that are not None."""
    given = {f"operand {i}": dense(x) for i, x in enumerate(operands) if x is not None}
    return common_dtype("reference", **given)


def activated(plain: Expected, activation: Any) -> Expected:
    """A product or a convolution after its `activation`."""
    y, dtype, (error, in_range) = plain
    if activation in (None, "relu"):
        return plain._replace(value=np.maximum(y, 0)) if activation else plain
    if activation not in ACTIVATIONS:
        raise TypeError(f"reference: activation must be one of {ACTIVATIONS}, got {activation!r}")
    y = FUNCTIONS[activation](wide(y, dtype))
    return Expected(y, dtype, Bound(Bounds(dtype).activation(error, finite(y)).error, in_range))


def _product(a: Any, b: Any, dtype: Any, *optional: Any) -> Expected:
    a, b, *addends = (double(x) for x in (a, b, *optional) if x is not None)
    size = sum(map(magnitude, addends), magnitude(a) @ magnitude(b))
    return Expected(
        sum(addends, a @ b), dtype, Bounds(dtype).product(a.shape[-1] + len(addends), size)
    )


def _sparse_product(a: Any, b: Array, dtype: Any) -> Expected:
    """Only stored values take part, repeated ones too."""
    entries = a.copy().tocoo()  # a copy has index types that SciPy takes

    def times(values: Array, b: Array) -> Array:
        rows = np.moveaxis(b, max(b.ndim - 2, 0), 0)
        y = np.zeros((a.shape[0] if a.ndim > 1 else 1, *rows.shape[1:]), b.dtype)
        for start in range(0, len(values), 4096):  # to bound the memory
            part = slice(start, start + 4096)
            np.add.at(y, entries.row[part], (rows[entries.col[part]].T * values[part]).T)
        return np.moveaxis(y, 0, max(b.ndim - 2, 0)) if a.ndim > 1 else y[0]

    if not is_float(dtype):
        return exactly(times(entries.data.astype(dtype), b.astype(dtype)))
    values, b = double(entries.data), double(b)
    k = times(np.ones_like(values), np.ones((*b.shape[:-1], 1) if b.ndim > 1 else b.shape))
    bound = Bounds(dtype).product(k, times(magnitude(values), magnitude(b)))
    return Expected(times(values, b), dtype, bound)


def matmul(a: Any, b: Any, dtype: Any = None) -> Expected:
    a, b = a if is_sparse(a) else dense(a), dense(b)
    promoted = (np.zeros(1, a.dtype) @ np.zeros(1, b.dtype)).dtype
    dtype = promoted if dtype is None else as_dtype("reference", dtype)
    if is_sparse(a):
        return _sparse_product(a, b, dtype)
    if is_float(dtype):
        return _product(a.astype(dtype, copy=False), b.astype(dtype, copy=False), dtype)
    if a.itemsize == b.itemsize == 1:  # exact in float64, which NumPy multiplies far faster
        return exactly((double(a) @ double(b)).astype(np.int64).astype(dtype))
    return exactly(np.matmul(a, b, dtype=dtype.type))


def linear(x: Any, weight: Any, bias: Any, activation: Any, residual: Any, algo: Any) -> Expected:
    x, values = dense(x), dense(weight)
    if not is_quantized(weight):
        dtype = result_dtype(x, values, bias, residual)
        return activated(_product(x, values.T, dtype, bias, residual), activation)
    dtype = result_dtype(x if is_float(x.dtype) else np.float32(0), bias, residual)
    y, _, (error, in_range) = _product(x, values.T, np.float32, bias, residual)
    if algo != "float_dot" and x.dtype != np.float64 and x.size:
        k = x.shape[-1]
        peak = np.maximum.reduceat(magnitude(double(x)), range(0, k, 32), -1).repeat(32, -1)
        error, _ = Bounds(np.float32).integer_dot(error, peak[..., :k], double(values))
    return activated(Expected(y, dtype, Bound(error, in_range)), activation)


def _stack(weights: Any) -> list[Array]:
    return [dense(x) for x in weights] if isinstance(weights, list | tuple) else [*dense(weights)]


def _without_integer_dot(op: str, algo: Any, *stacks: Any) -> None:
    firsts = (each[0] if isinstance(each, list | tuple) else each for each in stacks)
    if algo != "float_dot" and any(map(is_quantized, firsts)):
        raise TypeError(f"reference: {op} of quantised weights has a bound only with 'float_dot'")


def grouped_linear(
    x: Any, weights: Any, group_sizes: Any, bias: Any, activation: Any, algo: Any
) -> Expected:
    _without_integer_dot("grouped_linear", algo, weights)
    weights, ends = _stack(weights), np.cumsum(dense(group_sizes), dtype=np.int64)
    dtype, shape = result_dtype(x, weights[0], bias), (len(weights), len(weights[0]))
    biases: Any = [None] * len(weights) if bias is None else np.broadcast_to(dense(bias), shape)
    groups = zip(np.split(dense(x), ends[:-1]), weights, biases, strict=True)
    parts = [_product(rows, weight.T, dtype, each) for rows, weight, each in groups]
    y, *bound = map(np.concatenate, zip(*((p.value, *p.bound) for p in parts), strict=True))
    return activated(Expected(y, dtype, Bound(*bound)), activation)


def moe(
    x: Any, gates: Any, experts: Any, w_gate: Any, w_up: Any, w_down: Any, algo: Any
) -> Expected:
    _without_integer_dot("moe", algo, w_gate, w_up, w_down)
    stacks = [_stack(each) for each in (w_gate, w_up, w_down)]
    dtype, (out, hidden) = result_dtype(x, *(each[0] for each in stacks)), stacks[2][0].shape
    x, gates, experts = wide(x, dtype), wide(gates, dtype), dense(experts).astype(np.int64)
    y, size = (np.zeros((*x.shape[:-1], out), x.dtype) for _ in range(2))
    for expert, weights in enumerate(zip(*stacks, strict=True)):
        chosen = experts % len(stacks[0]) == expert
        tokens, shares = chosen.any(-1), np.where(chosen, gates, 0)
        for total, each, activation in ((y, np.asarray, FUNCTIONS["silu"]), (size, magnitude, abs)):
            rows, gate, up, down = (
                each(a) for a in (x[tokens], *(wide(w, dtype) for w in weights))
            )
            layer = (activation(rows @ gate.T) * (rows @ up.T)) @ down.T
            total[tokens] += each(shares[tokens]).sum(-1, keepdims=True) * layer
    return Expected(y, dtype, Bounds(dtype).moe(x.shape[-1], hidden, gates.shape[-1], size))


def moe_route(logits: Any, k: int, normalize: bool) -> tuple[Expected, Expected]:
    dtype, experts = float_dtype(dense(logits)), topk(logits, k, -1, largest=True)[1]
    gaps = wide(logits, dtype).max(-1, keepdims=True) - wide(logits, dtype)
    chosen = np.take_along_axis(np.exp(-gaps), experts.value, -1)
    y = chosen / (chosen if normalize else np.exp(-gaps)).sum(-1, keepdims=True)
    bound = Bounds(dtype).moe_route(finite(y), finite(gaps).max(-1, keepdims=True))
    return Expected(y, dtype, bound), experts


def draw_matmul(d: Draw) -> tuple[Any, ...]:
    batch, (m, n, k) = d.batch(d.ndim - 2), (d.side(130 if d.ndim < 3 else 34) for _ in "mnk")
    b = (k,) if d.ndim == 1 else (*d.beside(batch), k, n)
    b = d.pick(b, b, (k,), (k, n)) if d.broadcast else b
    return d.array((*batch, m, k)[-d.ndim :]), d.array(b)


def draw_epilogue(d: Draw, channels: int, shape: tuple[int, ...]) -> None:
    """The options `bias`, `residual` and `activation`, as far as the operator has them."""
    d.option("bias", lambda: d.array((channels,)))
    if "residual" in d.defaults:
        d.option("residual", lambda: d.array(d.beside(shape)))
    if "activation" in d.defaults:
        d.option("activation", *ACTIVATIONS, more=[None] * 3)


def draw_linear(d: Draw) -> tuple[Any, ...]:
    rows, n, k = (*d.batch(d.ndim - 2), d.side(70))[: d.ndim - 1], d.side(), d.side()
    draw_epilogue(d, n, (*rows, n))
    return d.array((*rows, k)), d.array((n, k))


def draw_grouped_linear(d: Draw) -> tuple[Any, ...]:
    counts, n, k = [d.pick(lambda: d.few(40), 0) for _ in range(d.few(4, 1))], d.side(), d.side()
    draw_epilogue(d, n, ())
    return d.array((sum(counts), k)), d.array((len(counts), n, k)), np.array(counts)


def draw_moe(d: Draw) -> tuple[Any, ...]:
    rows, count, k = (*d.batch(d.ndim - 2), d.side(50))[: d.ndim - 1], d.few(5, 1), d.few()
    width, hidden = d.side(70), d.side(70)
    shapes = (count, hidden, width), (count, hidden, width), (count, width, hidden)
    routes = d.tame((*rows, k)), d.indices((*rows, k), count)
    return d.tame((*rows, width)), *routes, *map(d.tame, shapes)


def draw_moe_route(d: Draw) -> tuple[Any, ...]:
    k = d.option("k", lambda: d.few(9, 1))
    d.flag("normalize")
    return d.array((*d.batch(d.ndim - 1), d.side(least=k))), k
