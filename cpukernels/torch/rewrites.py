"""Patterns of several nodes: products with their epilogues, and idioms that are one operator."""

import functools
import math
from typing import Any

import torch
from torch.fx import Graph, Node

import cpukernels as ck
from cpukernels.torch.layers import (
    FURTHER_RESULTS,
    are_natural,
    attention,
    convolution,
    linear,
    widths_of,
)
from cpukernels.torch.nodes import (
    FLOATS,
    RESHAPES,
    WIDE,
    arguments,
    aten,
    base_of,
    become,
    candidates,
    escaping,
    hint,
    insert,
    is_constant,
    is_tensor,
    overloads,
    same,
    sole_user,
    source,
    value,
)

_ADD, _MUL, _VIEW = aten.add.Tensor, aten.mul.Tensor, aten.view.default
_CLONE, _EXPAND = [aten.clone.default], [aten.expand.default]
BATCH_NORM = aten._native_batch_norm_legit_no_training.default
PRODUCTS = overloads("mm addmm bmm convolution")


def _replace(old: Node, new: Node) -> None:
    """The new node gets the old one's strides, and is not frozen: it may be a result."""
    new.meta.update(val=value(old), constant=False)
    old.replace_all_uses_with(new)


def drop_clones(graph: Graph) -> None:
    """Drop the copies that change nothing, such as dropout leaves. They would cut a chain."""
    kept = escaping(graph)
    for node in candidates(graph, _CLONE):
        old, new = value(node.args[0]), value(node)
        is_input = base_of(node.args[0]).op == "placeholder"  # whose offset may change
        is_alike = same((*old.stride(), old.storage_offset()), (*new.stride(), 0))
        if is_alike and not is_input and node not in kept:
            node.replace_all_uses_with(node.args[0])


def drop_empty_parts(graph: Graph) -> None:
    """A cache of keys starts as an empty tensor, to which the first ones are joined."""
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        parts = [x for x in node.args[0] if not same(value(x).numel(), 0)]
        if 0 < len(parts) < len(node.args[0]) and value(parts[0]).dtype == value(node).dtype:
            _replace(node, insert(node, aten.cat.default, parts, *node.args[1:], **node.kwargs))


def expand_batch_norms(graph: Graph) -> None:
    """Write `x * scale + shift`, as eager computes it. A product or a chain then takes that in."""
    for node in candidates(graph, [BATCH_NORM]):
        if any(user.args[1] for user in node.users):
            node.meta["left"] = FURTHER_RESULTS
            continue
        *tensors, _, eps = arguments(node)
        call, dtype = functools.partial(insert, node), value(tensors[0]).dtype
        wide = torch.promote_types(dtype, torch.float32)
        x, weight, bias, mean, var = (each and _converted(node, each, wide) for each in tensors)
        scale = call(aten.rsqrt.default, call(_ADD, var, eps))
        scale = call(_MUL, scale, weight) if weight else scale
        scaled = call(_MUL, mean, scale)
        shift = call(aten.rsub.Tensor if bias else aten.rsub.Scalar, scaled, bias or 0)
        channels = [-1] + [1] * (value(x).ndim - 2)
        y = call(_ADD, call(_MUL, x, call(_VIEW, scale, channels)), call(_VIEW, shift, channels))
        for user in list(node.users):
            _replace(user, _converted(node, y, dtype))


def _converted(place: Node, x: Node, dtype: torch.dtype) -> Node:
    return x if value(x).dtype == dtype else insert(place, aten._to_copy.default, x, dtype=dtype)


def find_rms_norms(graph: Graph) -> None:
    """Find `x * rsqrt(mean(x**2, -1) + eps)`, and a weight that follows."""
    chain = [aten.rsqrt.default], [_ADD], [aten.mean.dim], [aten.pow.Tensor_Scalar]
    for node in candidates(graph, [_MUL]):
        x, root = node.args
        if source(root, *chain) is not x or not is_tensor(x) or value(x).dtype not in WIDE:
            continue
        mean, eps, alpha = arguments(root.args[0])
        squares, axes, *rest = arguments(mean)
        is_last = axes in ((-1,), (value(x).ndim - 1,)) and rest == [True, None]
        if is_last and squares.args[1] == 2 and alpha == 1 and type(eps) is float and eps >= 0:
            user = sole_user(node)
            weight = _other(user, node) if user and user.target is _MUL else None
            if user and weight and same(value(weight).shape, value(x).shape[-1:]):
                become(user, "rms_norm", ck.rms_norm, x, weight, eps=eps)
            else:
                become(node, "rms_norm", ck.rms_norm, x, eps=eps)


def simplify_attention(graph: Graph) -> None:
    """Undo what was done for PyTorch's kernel: repeating the keys' heads, and masks as floats."""
    for node in graph.find_nodes(op="call_function", target=attention):
        q, k, v, dropout, causal, mask, scale = node.args
        keys, values = map(_unrepeated, (k, v))
        if keys and values and same(value(keys).shape[1], value(values).shape[1]):
            k, v = keys, values
        if seen := source(mask, [aten.where.self]):
            fillers = [source(x, [aten.scalar_tensor.default]) for x in mask.args[1:]]
            mask = seen if fillers == [0, -math.inf] else mask
        node.args = q, k, v, dropout, causal, mask, scale


def _unrepeated(x: Node) -> Node | None:
    """The heads of which `x` holds each several times in a row."""
    split = source(x, RESHAPES, _CLONE, _EXPAND)
    if not split or split.target is not aten.unsqueeze.default:
        return None
    heads, axis = split.args
    few, many = value(heads).shape, value(x).shape
    is_repeat = axis == 2 and value(x.args[0]).ndim == 5 and same(few[1], value(x.args[0]).shape[1])
    return heads if is_repeat and same((few[0], *few[2:]), (many[0], *many[2:])) else None


def _other(user: Node, node: Node) -> Node | None:
    """The second operand of a sum or product, if that is a tensor of the same dtype."""
    others = [x for x in user.args if x is not node]
    if len(others) != 1 or not is_tensor(others[0]) or user.kwargs.get("alpha", 1) != 1:
        return None
    x = value(others[0])
    return others[0] if x.dtype == value(node).dtype and x.device.type == "cpu" else None


def _matrix(b: Node) -> Node | None:
    """The one matrix of a batch that only repeats it, as `linear` of a strided input leaves."""
    matrix = source(b, RESHAPES, _EXPAND) or source(b, _EXPAND)
    is_whole = matrix and same(value(matrix).shape, value(b).shape[1:])
    return matrix if is_whole else None


def _unpadded(x: Node, padding: tuple[Any, ...]) -> tuple[Node, Any]:
    """A convolution's input and padding, with any zeros that were put around it taken in."""
    rank = value(x).ndim - 2
    if x.target is not aten.constant_pad_nd.default or len(padding) != rank:
        return x, padding
    inner, pads, filler = arguments(x)
    if filler != 0 or len(pads) > 2 * rank or not are_natural(*pads, *padding):
        return x, padding
    pairs = zip(padding, widths_of(pads, rank), strict=True)
    return inner, tuple((own + before, own + after) for own, (before, after) in pairs)


def _state_convolution(node: Node) -> Node:
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = arguments(node)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = extra
    else:
        x, options["padding"] = _unpadded(x, padding)
    name = f"conv{'_transpose' * transposed}{value(x).ndim - 2}d"
    return become(node, name, convolution, x, weight, bias, **options)


def _state_linear(node: Node) -> Node | None:
    """None for a product of two batches, which the table has, or for one that stays."""
    args = arguments(node)
    addend, x, b, *factors = args if node.target is aten.addmm.default else (None, *args)
    if not (b := _matrix(b) if node.target is aten.bmm.default else b):
        return None
    shape = value(node).shape
    is_bias = addend is None or same(value(addend).shape, shape[1:])
    if any(each != 1 for each in factors) or not (is_bias or same(value(addend).shape, shape)):
        node.meta["left"] = "it has alpha or beta, or an addend that broadcasts and is no bias"
        return None
    weight = source(b, [aten.t.default]) or insert(node, aten.t.default, b)
    if is_bias:
        return become(node, "linear", linear, x, weight, addend)
    return become(node, "linear + residual", linear, x, weight, None, residual=addend)


def _repays_scaling(weight: Node, scale: Node, result: Node) -> bool:
    """A frozen weight is scaled once, if the scale is frozen too. Any other is at each call."""
    if is_constant(weight):
        return is_constant(scale)
    return hint(value(weight).numel()) < hint(value(result).numel())


def _is_per_channel(x: Node, product: Node) -> bool:
    shape = value(product).shape
    axis = 1 if product.target is convolution else len(shape) - 1
    expected = [n if i == axis else 1 for i, n in enumerate(shape)]
    return same([1] * (len(shape) - value(x).ndim) + [*value(x).shape], expected)


def _take_in(product: Node, user: Node) -> Node | None:
    """Have the only user of a product compute that too, if it fits into the epilogue."""
    (x, weight, bias), options, name = product.args, dict(product.kwargs), product.meta["ours"]
    if user.target in RESHAPES and product.target is linear:
        if not same(value(user).shape[-1:], value(product).shape[-1:]):
            return None
        return become(user, name, linear, x, weight, bias, **options | {"shape": user.args[1]})
    other = _other(user, product) if user.target in (_ADD, _MUL) else None
    is_open = options.keys().isdisjoint(("residual", "output_padding"))
    if not (other and is_open and same(value(user).shape, value(product).shape)):
        return None
    is_wide, is_vector = value(product).dtype in WIDE, _is_per_channel(other, product)
    if user.target is _MUL:  # in 16 bits, scaling a weight would be a visible rounding
        if not (is_wide and is_vector and _repays_scaling(weight, other, user)):
            return None
        column = insert(user, _VIEW, other, [-1] + [1] * (value(weight).ndim - 1))
        weight = insert(user, _MUL, weight, column)
        bias = bias and insert(user, _MUL, bias, insert(user, _VIEW, other, [-1]))
        name += " + scale"
    elif is_vector and (is_wide or not bias):
        vector = insert(user, _VIEW, other, [-1])
        bias = insert(user, _ADD, bias, vector) if bias else vector
        name += " + bias"
    elif same(value(other).shape, value(product).shape):
        options["residual"], name = other, f"{name} + residual"
    else:
        return None
    return become(user, name, product.target, x, weight, bias, **options)


def state_products(graph: Graph) -> None:
    """Make the products ours, each with the scales, biases and residual that follow it."""
    for node in candidates(graph, PRODUCTS):
        if value(node).dtype not in FLOATS:
            node.meta["left"] = f"it works on {value(node).dtype}"
            continue
        is_convolution = node.target is aten.convolution.default
        product = _state_convolution(node) if is_convolution else _state_linear(node)
        while product and (user := sole_user(product)):
            product = _take_in(product, user)
