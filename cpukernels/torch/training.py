"""The table for training: ATen's gradients, and the layers whose further results those read.

Each result means what it means in PyTorch, so either half of a pair may stay there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch._decomp import get_decompositions
from torch.fx import Graph

import cpukernels as ck
from cpukernels.gradients.attention import attention_gradients, attention_with_statistics
from cpukernels.gradients.convolutions import convolution_gradients
from cpukernels.gradients.indexing import take_gradient
from cpukernels.gradients.norms import (
    channel_norm_gradients,
    cross_entropy_gradient,
    row_norm_gradients,
    softmax_gradient,
)
from cpukernels.gradients.windows import (
    interpolation_gradient,
    max_pool_gradient,
    mean_pool_gradient,
)
from cpukernels.torch.interpolation import INTERPOLATE_BACKWARD
from cpukernels.torch.layers import (
    Row,
    are_natural,
    has_channels_last,
    layer_norm,
    max_pool,
    to_first,
    to_last,
)
from cpukernels.torch.memory import lean_algorithm
from cpukernels.torch.nodes import (
    WIDE,
    arguments,
    aten,
    become,
    by_overload,
    candidates,
    overloads,
    same,
    value,
)
from cpukernels.torch.views import reshape

_BATCH_NORM_BACKWARD = aten.native_batch_norm_backward.default
_WRITTEN_OUT = get_decompositions([_BATCH_NORM_BACKWARD])[_BATCH_NORM_BACKWARD]
# A batch norm in training becomes `var_mean` and a chain, which takes in what follows it. With
# given statistics, its gradient is a chain too.
DECOMPOSITIONS = get_decompositions(
    overloads("_native_batch_norm_legit_functional _native_batch_norm_legit.no_stats")
) | {_BATCH_NORM_BACKWARD: lambda *args: NotImplemented if args[7] else _WRITTEN_OUT(*args)}


def _of_layer(found: dict[str, Any]) -> tuple[Any, ...]:
    return found.get("x"), found.get("weight"), found.get("bias")


def _convolution_backward(dy: Any, x: Any, weight: Any, _: Any, *rest: Any) -> Any:
    *window, transposed, extra, groups, needed = rest
    options = dict(zip(("stride", "padding", "dilation"), window, strict=True), groups=groups)
    options |= {"algo": lean_algorithm(x.shape, weight.shape)}
    options |= {"output_padding": extra} if transposed else {}
    wanted = [name for name, is_needed in zip(("x", "weight"), needed, strict=False) if is_needed]
    found = convolution_gradients(
        to_last(dy), to_last(x), weight, wanted, channels_last=True, **options
    )
    dbias = ck.sum(dy, (0, *range(2, dy.ndim))) if needed[2] else None
    return to_first(found["x"]) if needed[0] else None, found.get("weight"), dbias


@ck.fuse
def log_sum_exp(statistics: Any) -> Any:
    """PyTorch has 0 for a query that sees nothing."""
    total, peak = statistics[..., 0], statistics[..., 1]
    return ck.where(total == 0, 0, peak + ck.log(total))


def _attention(q: Any, k: Any, v: Any, _: float, causal: bool, mask: Any, scale: Any) -> Any:
    y, statistics = attention_with_statistics(q, k, v, mask, causal, scale, None, None)
    return y, log_sum_exp(statistics)


def _attention_backward(
    dy: Any, q: Any, k: Any, v: Any, y: Any, logarithms: Any, *rest: Any
) -> Any:
    (_, causal, mask, scale), statistics = rest, np.ones((*logarithms.shape, 2), y.dtype)
    statistics[..., 1] = logarithms
    found = attention_gradients(dy, y, statistics, (q, k, v, mask), causal, scale, None, None)
    return found["q"], found["k"], found["v"]


def _odd_attention(q: Any, k: Any, dropout: float, causal: bool) -> bool:
    is_aligned = not causal or same(q.shape[2], k.shape[2])
    return bool(dropout) or not (is_aligned and same(q.shape[0], k.shape[0]))


def _statistics(x: Any, axes: Any, eps: float) -> tuple[Any, Any]:
    gain = ck.reciprocal(ck.hypot(ck.std(x, axes, keepdims=True), eps**0.5))
    return ck.mean(x, axes, keepdims=True), gain


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    axes = tuple(range(-len(shape), 0))
    return layer_norm(x, shape, weight, bias, eps), *_statistics(x, axes, eps)


def _layer_norm_backward(
    dy: Any, x: Any, shape: Any, _: Any, gains: Any, weight: Any, *__: Any
) -> Any:
    axes = tuple(range(-len(shape), 0))
    return _of_layer(row_norm_gradients(dy, x, weight, axes, 0.0, centred=True, gains=gains))


def _group_norm(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    *_, groups, eps = rest
    split = x.reshape(len(x), groups, -1, *x.shape[2:])
    statistics = (
        y.reshape(len(x), groups) for y in _statistics(split, (*range(2, split.ndim),), eps)
    )
    return ck.group_norm(x, groups, weight, bias, eps=eps), *statistics


def _group_norm_backward(dy: Any, x: Any, _: Any, gains: Any, weight: Any, *rest: Any) -> Any:
    return _of_layer(channel_norm_gradients(dy, x, weight, rest[3], 0.0, gains))


def _batch_norm_backward(dy: Any, x: Any, weight: Any, *rest: Any) -> Any:
    return _of_layer(channel_norm_gradients(dy, x, weight, 0, 0.0, rest[3]))


def _var_mean(x: Any, axes: Any, correction: Any, keep: bool) -> Any:
    axes, ddof = axes or None, 1 if correction is None else correction
    return ck.var(x, axes, ddof=ddof, keepdims=keep), ck.mean(x, axes, keepdims=keep)


def _in_its_order(gradient: Callable[..., Any], rank: int, model: Any, *arrays: Any) -> Any:
    """Call `gradient(*arrays, channels_last)`, with the channels where `model` has them."""
    if model.ndim == rank + 2 and has_channels_last(model):
        return to_first(gradient(*map(to_last, arrays), True))
    return gradient(*arrays, False)


def _max_pool_backward(rank: int, dy: Any, x: Any, *rest: Any) -> Any:
    def gradient(dy: Any, x: Any, indices: Any, last: bool) -> Any:
        return max_pool_gradient(dy, indices, x.shape, rank, last)

    return _in_its_order(gradient, rank, rest[-1], dy, x, rest[-1])


def _avg_pool_backward(rank: int, dy: Any, x: Any, *window: Any) -> Any:
    def gradient(dy: Any, x: Any, last: bool) -> Any:
        if not window:
            size = dy.shape[-3:-1] if last else dy.shape[-2:]
            return mean_pool_gradient("adaptive_avg_pool2d", dy, x, size, last)
        return mean_pool_gradient(f"avg_pool{rank}d", dy, x, *window[:-1], last)

    return _in_its_order(gradient, rank, x, dy, x)


def _interpolate_backward(dy: Any, shape: Any, *options: Any) -> Any:
    def gradient(dy: Any, x: Any, last: bool) -> Any:
        size, factors, mode, corners, antialias = options
        return interpolation_gradient(dy, x, size, factors, mode, bool(corners), antialias, last)

    return _in_its_order(gradient, dy.ndim - 2, dy, dy, np.broadcast_to(dy.dtype.type(0), shape))


def _embedding_backward(dy: Any, indices: Any, rows: int, padding: int, _: bool) -> Any:
    table = take_gradient(reshape(dy, (-1, dy.shape[-1])), indices, (rows, dy.shape[-1]), 0)
    if padding >= 0:
        table[padding] = 0
    return table


def _row(name: str, function: Any, *refusal: Any, together: bool = True) -> Row:
    """A refusal is a test of the fake arguments, and its reason."""

    def refuse(*args: Any) -> str | None:
        if args[0].dtype not in WIDE or not args[0].ndim:
            return f"it works on {args[0].dtype}" if args[0].ndim else "its input has no axes"
        return refusal[1] if refusal and refusal[0](*args) else None

    return Row(name, (function,), refuse, together)


def _one(name: str, function: Any, *refusal: Any) -> Row:
    return _row(f"{name} gradient", function, *refusal, together=False)


def _pools(rank: int) -> dict[str, Row]:
    largest, mean = f"max_pool{rank}d", f"avg_pool{rank}d"
    overrides = lambda *args: args[-1] is not None, "it overrides the divisor"
    return {
        f"{largest}_with_indices": _row(largest, partial(max_pool, rank, return_indices=True)),
        f"{largest}_with_indices_backward": _one(largest, partial(_max_pool_backward, rank)),
        f"{mean}_backward": _one(mean, partial(_avg_pool_backward, rank), *overrides),
    }


_EPS = lambda *args: not are_natural(args[-1]), "eps is negative, or varies"
_ODD = "it has dropout, its batch broadcasts, or it is causal with fewer or more keys than queries"
TRAINING: dict[Any, Row] = by_overload(
    {
        "convolution_backward": _row("convolution gradient", _convolution_backward),
        "_scaled_dot_product_flash_attention_for_cpu": _row(
            "attention", _attention, lambda q, k, v, *x: _odd_attention(q, k, *x[:2]), _ODD
        ),
        "_scaled_dot_product_flash_attention_for_cpu_backward": _row(
            "attention gradient",
            _attention_backward,
            lambda dy, q, k, *x: _odd_attention(q, k, *x[3:5]),
            _ODD,
        ),
        "native_layer_norm": _row("layer_norm", _layer_norm, *_EPS),
        "native_layer_norm_backward": _row("layer_norm gradient", _layer_norm_backward),
        "native_group_norm": _row("group_norm", _group_norm, *_EPS),
        "native_group_norm_backward": _row("group_norm gradient", _group_norm_backward),
        "var_mean.correction": _row("var, mean", _var_mean),
        "native_batch_norm_backward": _row("batch_norm gradient", _batch_norm_backward),
        "_softmax_backward_data": _one(
            "softmax", lambda dy, y, axis, _: softmax_gradient(dy, y, axis, is_log=False)
        ),
        "_log_softmax_backward_data": _one(
            "log_softmax", lambda dy, y, axis, _: softmax_gradient(dy, y, axis, is_log=True)
        ),
        **_pools(2),
        **_pools(3),
        "_adaptive_avg_pool2d_backward": _one(
            "adaptive_avg_pool2d", partial(_avg_pool_backward, 2)
        ),
        "embedding_dense_backward": _one(
            "take", _embedding_backward, lambda *args: args[-1], "it scales by frequency"
        ),
    }
)
TRAINING[INTERPOLATE_BACKWARD] = _one("interpolate", _interpolate_backward)


def find_cross_entropies(graph: Graph) -> None:
    """Join the gradients of `nll_loss` and of the `log_softmax` before it."""
    for node in candidates(graph, [aten._log_softmax_backward_data.default]):
        loss, y, axis, _ = arguments(node)
        if loss.target is aten.nll_loss_backward.default and value(y).dtype in WIDE:
            dy, _, targets, weight, reduction, ignored, _ = arguments(loss)
            is_plain = weight is None and type(ignored) is int and value(targets).dtype.is_signed
            if is_plain and value(y).ndim == 2 and axis in (1, -1):
                options = ignored, 0.0, ("none", "mean", "sum")[reduction]
                become(
                    node, "cross_entropy gradient", cross_entropy_gradient, dy, y, targets, options
                )
