"""Two ways in which a step of training takes less memory."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from torch._functorch.partitioners import default_partition
from torch.fx import Graph, GraphModule, Node

from cpukernels.torch.layers import convolution
from cpukernels.torch.nodes import aten, escaping, hint, insert, overloads, value

_UNPOOLS = overloads("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
_LARGE_WEIGHT = 1 << 21  # elements


def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Split a graph into its forward and its backward half, with less to save between them."""
    seen = escaping(joint.graph)
    for node in joint.graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        _mask_before_unpooling(node, seen)
    joint.recompile()
    return default_partition(joint, *args, **kwargs)


def _undetached(node: Node) -> Node:
    is_alias = node.target in (aten.detach.default, aten.alias.default)
    return _undetached(node.args[0]) if is_alias else node


def _mask_before_unpooling(node: Node, seen: set[Node]) -> None:
    """Of a ReLU under a max pool, only the winners get a gradient, and the pool's result has those.

    So the ReLU's own result, which is often a network's largest, need not be saved. A result that
    the caller has `seen` cannot take its place, since that may be changed in place.
    """
    unpool, y, threshold = node.args
    if unpool.target not in _UNPOOLS or len(unpool.users) > 1:
        return
    dy, x, *_, indices = unpool.args
    shape, parts = (
        value(x).shape,
        indices.args[0].users if indices.target is operator.getitem else (),
    )
    pooled = next((each for each in parts if each.args[1] == 0 and each not in seen), None)
    if pooled and _undetached(y) is x and all(type(n) is int for n in shape):
        blank = insert(unpool, aten.new_zeros.default, dy, [1] * len(shape))
        unpool.update_arg(0, insert(unpool, node.target, dy, pooled, threshold))
        unpool.update_arg(1, insert(unpool, aten.expand.default, blank, shape))
        node.replace_all_uses_with(unpool)
        node.graph.erase_node(node)


def lean_algorithm(x: Sequence[int], weight: Sequence[int]) -> str | None:
    """The `algo` for a convolution of these shapes, if the fastest would take too much workspace.

    Winograd's form of a weight has five times its size. The last layers of a network need it just
    when all activations are held. Doing without takes ResNet-18 a twentieth longer.
    """
    is_large = math.prod(weight) > max(math.prod(x), _LARGE_WEIGHT)
    return "implicit" if is_large and (*weight[-2:],) == (3, 3) else None


def choose_lean_algorithms(graph: Graph) -> None:
    """Apply `lean_algorithm` to a forward graph."""
    for node in graph.find_nodes(op="call_function", target=convolution):
        x, weight = ([*map(hint, value(each).shape)] for each in node.args[:2])
        node.update_kwarg("algo", lean_algorithm(x, weight))
