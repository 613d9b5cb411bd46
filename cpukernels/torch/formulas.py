"""Chains of elementwise operations and reductions, as fused functions.

A chain has one result. A node joins it if no other reads the node, and none broadcasts it: so each
value is computed once. Each step converts as ATen does, and a 16-bit result is rounded as in eager.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node

import cpukernels as ck
from cpukernels.gradients.derivatives import gelu_slope, silu_slope
from cpukernels.torch.layers import convolution, linear
from cpukernels.torch.nodes import (
    FLOATS,
    arguments,
    aten,
    become,
    by_overload,
    candidates,
    is_tensor,
    numpy_dtype,
    same,
    value,
)

_MOST_STEPS = 16  # in a chain, which keeps it within the operands that `fuse` takes


def _times(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _relu6(x: Any) -> Any:
    return ck.clip(x, 0, 6)


def _softplus(x: Any, beta: Any, threshold: Any) -> Any:
    return ck.where(x * beta > threshold, x, ck.log1p(ck.exp(x * beta)) / beta)


def _elu(x: Any, alpha: Any, scale: Any, input_scale: Any) -> Any:
    return ck.where(x > 0, _times(x, scale), ck.expm1(_times(x, input_scale)) * (alpha * scale))


def _spread(op: Any) -> Callable[..., Any]:
    def spread(x: Any, axes: Any, correction: Any, keep: bool) -> Any:
        return op(x, axes or None, ddof=1 if correction is None else correction, keepdims=keep)

    return spread


def _reduction(op: Any) -> Callable[..., Any]:
    """In ATen, no axes means all. The `dtype` is already that of the step."""
    return lambda x, axes=None, keep=False, *_: op(x, axes or None, keepdims=keep)


_ALIKE = """abs cos cosh erf exp exp2 expm1 log log10 log1p log2 maximum minimum reciprocal relu
    sigmoid silu sin sinh sqrt tan tanh gelu"""
ELEMENTWISE: dict[Any, Callable[..., Any]] = by_overload(
    {
        **{name: getattr(ck, name) for name in _ALIKE.split()},
        **{name: getattr(np, name) for name in ("floor", "ceil", "trunc")},
        "add.Tensor add.Scalar": lambda a, b, alpha: a + _times(b, alpha),
        "sub.Tensor sub.Scalar": lambda a, b, alpha: a - _times(b, alpha),
        "rsub.Tensor rsub.Scalar": lambda a, b, alpha: b - _times(a, alpha),
        "mul.Tensor mul.Scalar": ck.multiply,
        "div.Tensor div.Scalar": ck.divide,
        "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": lambda x, y: x**y,
        "neg": ck.negative,
        "rsqrt": lambda x: 1 / ck.sqrt(x),
        "clamp clamp.Tensor hardtanh": ck.clip,
        "clamp_min clamp_min.Tensor": lambda x, low: ck.clip(x, low, None),
        "clamp_max clamp_max.Tensor": lambda x, high: ck.clip(x, None, high),
        "hardsigmoid": lambda x: _relu6(x + 3) / 6,
        "hardswish": lambda x: x * _relu6(x + 3) / 6,
        "leaky_relu _prelu_kernel": lambda x, slope: ck.where(x > 0, x, x * slope),
        "elu": _elu,
        "softplus": _softplus,
        "mish": lambda x: x * ck.tanh(ck.log1p(ck.exp(x))),
        "where.self": lambda condition, a, b: ck.where(condition != 0, a, b),
        "masked_fill.Scalar masked_fill.Tensor": lambda x, mask, y: ck.where(mask != 0, y, x),
        "_to_copy": lambda x, *_: x,
        # Gradients, from that of the result and either the input x or the result y.
        "threshold_backward": lambda g, x, threshold: ck.where(x <= threshold, 0, g),
        "hardtanh_backward": lambda g, x, low, high: ck.where((x <= low) | (x >= high), 0, g),
        "leaky_relu_backward": lambda g, x, slope, _: ck.where(x > 0, g, g * slope),
        "hardsigmoid_backward": lambda g, x: ck.where(abs(x) < 3, g / 6, 0),
        "hardswish_backward": lambda g, x: ck.where(
            x <= -3, 0, ck.where(x < 3, g * (x / 3 + 0.5), g)
        ),
        "gelu_backward": lambda g, x, approximate: g * gelu_slope(x, approximate),
        "silu_backward": lambda g, x: g * silu_slope(x),
        "sigmoid_backward": lambda g, y: g * (1 - y) * y,
        "tanh_backward": lambda g, y: g * (1 - y * y),
        "native_dropout_backward": lambda g, mask, scale: g * mask * scale,
    }
)
COMPARISONS: dict[Any, Callable[..., Any]] = by_overload(
    {
        "gt.Scalar gt.Tensor": np.greater,
        "ge.Scalar ge.Tensor": np.greater_equal,
        "lt.Scalar lt.Tensor": np.less,
        "le.Scalar le.Tensor": np.less_equal,
        "eq.Scalar eq.Tensor": np.equal,
        "ne.Scalar ne.Tensor": np.not_equal,
    }
)
REDUCTIONS: dict[Any, Callable[..., Any]] = by_overload(
    {
        "sum.dim_IntList": _reduction(ck.sum),
        "mean.dim": _reduction(ck.mean),
        "amax max": _reduction(ck.max),
        "amin min": _reduction(ck.min),
        "sum": lambda x, _: ck.sum(x),
        "mean": lambda x, _: ck.mean(x),
        "var.correction": _spread(ck.var),
        "std.correction": _spread(ck.std),
    }
)
STEPS = ELEMENTWISE | COMPARISONS | REDUCTIONS
_made: dict[str, Any] = {}  # the layers of a model share their functions, and so their plans


def _refusal(node: Node) -> str | None:
    tensors = [value(x) for x in node.all_input_nodes if is_tensor(x)]
    if not any(x.ndim for x in tensors):
        return "its inputs have no axes"
    if node.target in COMPARISONS:
        is_plain = {x.dtype for x in tensors} in ({torch.float32}, {torch.float64})
        return None if is_plain else "it compares integers, 16-bit floats or two dtypes"
    if node.target in REDUCTIONS and tensors[0].dtype != value(node).dtype:
        return "it converts"
    return None if value(node).dtype in FLOATS else f"it works on {value(node).dtype}"


def _chains(graph: Graph) -> list[list[Node]]:
    """Each chain's nodes, in the order of evaluation."""
    chain_of: dict[Node, list[Node]] = {}
    chains: list[list[Node]] = []
    for node in candidates(graph, STEPS, backwards=True):
        if reason := _refusal(node):
            node.meta["left"] = reason
            continue
        chain, shape = chain_of.get(next(iter(node.users)), []), value(node).shape
        joins = (
            chain_of.get(user) is chain
            and (user.target in REDUCTIONS or same(value(user).shape, shape))
            for user in node.users
        )
        is_cut = len(chain) == _MOST_STEPS or (
            _is_activation([node]) and any(x.target in REDUCTIONS for x in chain)
        )
        if is_cut or not all(joins):
            chains.append(chain := [])
        chain.insert(0, node)
        chain_of[node] = chain
    return chains


def _fused(steps: tuple[Any, ...], literals: tuple[Any, ...]) -> Any:
    """A step is a function, the places of its arguments, their dtypes, and that of its result.

    This is written so that `fuse` can prove it pure, and so traces it only once.
    """

    def formula(*inputs: Any) -> Any:
        values = [*inputs]
        for function, places, dtypes, result in steps:
            given = []
            for i in range(len(places)):
                x = values[places[i]] if places[i] >= 0 else literals[-1 - places[i]]
                given.append(x if dtypes[i] is None else x.astype(dtypes[i]))
            y = function(*given)
            values.append(y if result is None else y.astype(result))
        return values[-1]

    return _made.setdefault(repr((steps, literals)), ck.fuse(formula))


def _arguments(node: Node) -> list[Any]:
    """Without those that the node's dtype and strides stand for."""
    unused = torch.dtype | torch.layout | torch.device | torch.memory_format
    return [None if isinstance(x, unused) else x for x in arguments(node)]


def _function(chain: list[Node], inputs: Sequence[Node], *, converts: bool = True) -> Any:
    places, steps = {node: i for i, node in enumerate([*inputs, *chain])}, []
    literals: list[Any] = []

    def place(x: Any) -> int:
        if isinstance(x, Node):
            return places[x]
        literals.append(x)
        return -len(literals)

    for node in chain:
        args, result = _arguments(node), value(node).dtype
        wide = torch.promote_types(result, torch.float32)
        converts_here = converts and node.target not in COMPARISONS
        dtypes = [
            numpy_dtype(wide) if converts_here and is_tensor(x) and value(x).dtype != wide else None
            for x in args
        ]
        rounded = numpy_dtype(result) if converts_here and result != wide else None
        steps.append((STEPS[node.target], (*map(place, args),), (*dtypes,), rounded))
    return _fused(tuple(steps), tuple(literals))


def _inputs(chain: list[Node]) -> list[Node]:
    return [*{x: None for node in chain for x in node.all_input_nodes if x not in chain}]


def _is_activation(chain: list[Node]) -> bool:
    """Whether a chain reads only a product, and can be its epilogue."""
    product, *others = _inputs(chain)
    return (
        not others
        and product.target in (linear, convolution)
        and product.kwargs.keys().isdisjoint(("activation", "output_padding"))
        and product.users.keys() <= {*chain}
        and all(x.target in ELEMENTWISE and value(x).dtype == value(product).dtype for x in chain)
    )


def fuse_chains(graph: Graph) -> None:
    """Make each chain a fused function, or the activation of the product before it."""
    for chain in reversed(_chains(graph)):
        inputs, last = _inputs(chain), chain[-1]
        names = ", ".join(node.target._opname for node in chain)
        if _is_activation(chain):
            (product,) = inputs
            is_relu = [node.target for node in chain] == [aten.relu.default]
            activation = "relu" if is_relu else _function(chain, inputs, converts=False)
            name, options = product.meta["ours"], {**product.kwargs, "activation": activation}
            become(last, f"{name} + {names}", product.target, *product.args, **options)
        elif len(chain) == 1 and last.target in REDUCTIONS:  # the operator may be compiled already
            become(last, names, STEPS[last.target], *_arguments(last))
        else:
            become(last, f"fuse({names})", _function(chain, inputs), *inputs)
