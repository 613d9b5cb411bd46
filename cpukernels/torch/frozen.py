"""`freeze`: what depends on the weights alone is computed and packed once.

Weights reach a graph as inputs, and one graph serves all modules of a class. So the constants are
made by the first call with a set of weights, and live as long as those. A model's graphs, such as
those for a prompt and for the next token, share their packed weights.
"""

import weakref
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

import cpukernels as ck
from cpukernels.torch.executor import to_array
from cpukernels.torch.layers import convolution, linear
from cpukernels.torch.nodes import (
    escaping,
    is_constant,
    is_tensor,
    numpy_dtype,
    obstacle,
    value,
)

# Where a format has a choice: blocks of 32 for the coarsest, and else a scale for each row.
_SCALES: dict[str, Any] = {"int4": {"block": 32}} | {
    format: {"axis": 0} for format in ("int8", "uint8", "fp8_e4m3", "fp8_e5m2")
}
packed: weakref.WeakValueDictionary[Any, ck.Packed] = weakref.WeakValueDictionary()


def quantized(weight: Any, format: str) -> ck.Quantized:
    """A linear layer's weight in one of `quantize`'s formats."""
    return ck.quantize(weight, format, **_SCALES.get(format, {}))


def _pack_linear(weight: torch.Tensor, format: str | None) -> ck.Packed:
    return ck.pack_linear(quantized(to_array(weight), format) if format else to_array(weight))


def _pack_conv(weight: torch.Tensor, groups: int) -> ck.Packed:
    return ck.pack_conv(to_array(weight), groups=groups)


def mark_constants(graph: Graph, weights: Container[int]) -> None:
    """Mark these inputs, and what follows from them. A result has to be new in each call."""
    results = escaping(graph)
    for position, node in enumerate(graph.nodes):
        if node.op == "placeholder":
            node.meta["constant"] = position in weights
        elif node.op == "call_function" and node not in results and not node.is_impure():
            is_plain = is_tensor(node) or isinstance(value(node), list | tuple)
            if is_plain and not obstacle(node):
                node.meta["constant"] = is_constant(*node.all_input_nodes)


def _refusal(weight: torch.Tensor, format: str) -> str | None:
    try:
        ck.explain(ck.quantize, np.zeros((1, weight.shape[1]), numpy_dtype(weight.dtype)), format)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def pack_weights(graph: Graph, format: str | None) -> None:
    """Give each product with a constant weight a packed one."""
    for node in graph.nodes:
        if node.target not in (linear, convolution) or not is_constant(weight := node.args[1]):
            continue
        own = format if node.target is linear else None
        name = f"pack as {own}" if own else "pack"
        if own and (reason := _refusal(value(weight), own)):
            own, name = None, f"pack without quantising ({reason})"
        how = (_pack_linear, own) if node.target is linear else (_pack_conv, node.kwargs["groups"])
        with graph.inserting_before(node):
            pack = graph.call_function(how[0], (weight, how[1]))
        pack.meta.update(constant=True, ours=name)
        node.update_arg(1, pack)


def _ancestry(node: Node) -> list[Node]:
    """The node and all that it depends on, in the order of evaluation."""
    found, waiting = {node}, [node]
    while waiting:
        waiting += (new := set(waiting.pop().all_input_nodes) - found)
        found |= new
    return sorted(found)


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


class Constants:
    """The values of a graph's frozen nodes, for each set of weights that it has met."""

    def __init__(self, module: GraphModule, wanted: Sequence[tuple[Node, bool]]) -> None:
        self._recipes = [(_ancestry(node), as_array) for node, as_array in wanted]
        used = {node for nodes, _ in self._recipes for node in nodes if node.op == "placeholder"}
        self._positions = {node: i for i, node in enumerate(module.graph.nodes) if node in used}
        self._known: dict[tuple[int, ...], tuple[list[int], list[Any], Any]] = {}

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        weights = [inputs[i] for i in self._positions.values()]
        key, versions = tuple(map(torch.Tensor.data_ptr, weights)), [*map(_version, weights)]
        known = self._known.get(key)
        if not known or known[0] != versions:
            given = dict(zip(self._positions, weights, strict=True))
            with torch.no_grad():
                values = [_evaluate(*recipe, given) for recipe in self._recipes]
            watchers = [
                weakref.ref(x.untyped_storage(), lambda _: self._known.pop(key, None))
                for x in weights
            ]
            known = self._known[key] = versions, values, watchers
        return known[1]


def _evaluate(nodes: list[Node], as_array: bool, weights: dict[Node, torch.Tensor]) -> Any:
    def identity(node: Node) -> Any:
        if (x := weights.get(node)) is not None:
            memory = weakref.ref(x.untyped_storage())  # since an address may be used again
            return memory, x.data_ptr(), _version(x), x.dtype, x.shape, x.stride()
        return node.target, repr(map_arg((node.args, node.kwargs), nodes.index))

    is_packed = "ours" in nodes[-1].meta
    key = tuple(map(identity, nodes)) if is_packed else None
    if (shared := packed.get(key)) is not None:
        return shared
    values: dict[Node, Any] = {}
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = weights[node] if node.op == "placeholder" else node.target(*args, **kwargs)
    if is_packed:
        return packed.setdefault(key, values[nodes[-1]])
    return to_array(values[nodes[-1]]) if as_array else values[nodes[-1]]
