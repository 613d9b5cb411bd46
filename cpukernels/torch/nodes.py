"""Asking a graph's nodes about themselves, and making new ones.

A node's `meta` has PyTorch's "val", a fake tensor with eager's dtype, shape and strides. We add:

    "ours"       the node is a function of arrays, and this is what `explain` calls it
    "left"       why it stays in PyTorch
    "constant"   it depends on frozen weights alone
"""

import functools
import importlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

T = TypeVar("T")

_MOST_AXES = 32  # NumPy broadcasts no more
aten = torch.ops.aten
FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
WIDE = FLOATS[:2]
DTYPES = {*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """That of one of `DTYPES`. The package that has bfloat16 takes a second to import."""
    if dtype is torch.bfloat16:
        importlib.import_module("ml_dtypes")
    return np.dtype(str(dtype).removeprefix("torch."))


def overloads(names: str) -> list[Any]:
    """ATen's operators by names such as "add.Tensor relu"."""
    return [operator.attrgetter(x if "." in x else f"{x}.default")(aten) for x in names.split()]


def by_overload(rows: dict[str, T]) -> dict[Any, T]:
    """A table in which each key names one or more operators."""
    return {op: row for names, row in rows.items() for op in overloads(names)}


RESHAPES = overloads("view _unsafe_view")


def value(x: Any) -> Any:
    """The fake tensor or symbolic number of a node, also within a list."""
    return map_arg(x, lambda node: node.meta.get("val"))


def is_tensor(x: Any) -> bool:
    """Whether an argument is a node that gives one tensor."""
    return isinstance(value(x), torch.Tensor)


def is_scalar(node: Node) -> bool:
    """Whether it gives a Python number, such as a size."""
    return isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def is_constant(*arguments: Any) -> bool:
    """Whether each is a frozen node, or no node at all."""
    return all(x.meta.get("constant") for x in arguments if isinstance(x, Node))


def is_view(node: Node) -> bool:
    """Whether it shows the memory of its first argument."""
    if node.target is operator.getitem:  # a part of a split
        return is_view(node.args[0])
    return node.target in RESHAPES or getattr(node.target, "is_view", False)


def base_of(node: Node) -> Node:
    """The node that is no view, and whose memory this one shows."""
    return base_of(node.args[0]) if is_view(node) else node


def same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are equal in every call. Asking adds no guard."""
    a, b = (tuple(x) if isinstance(x, Sequence) else x for x in (a, b))
    return statically_known_true(sym_eq(a, b))


def hint(n: Any) -> Any:
    """A size in the call that was traced, or None if the data decide it."""
    return n.node.hint if isinstance(n, torch.SymInt) else n


def arguments(node: Node) -> list[Any]:
    """All arguments of an ATen operator, in the order of its schema."""
    rest = node.target._schema.arguments[len(node.args) :]
    given = *node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)
    return [tuple(x) if isinstance(x, list) else x for x in given]


def obstacle(node: Node) -> str | None:
    """What keeps any operator of ours from a node's inputs, or from its first result."""
    result = value(node)
    if isinstance(result, Sequence):  # a gradient that is not needed is None
        result = next((x for x in result if x is not None), None)
    for x in (result, *value(node.all_input_nodes)):
        if x is None:
            return "its shapes are unknown"
        if not isinstance(x, torch.Tensor):
            continue
        if x.device.type != "cpu" or x.layout != torch.strided:
            return "a tensor is not dense, or not on the CPU"
        if x.dtype not in DTYPES:
            return f"a tensor is {x.dtype}"
        if None in (sizes := [*map(hint, x.shape)]):
            return "a shape depends on the data"
        if 0 in sizes:
            return "a tensor is empty"
        if len(sizes) > _MOST_AXES:
            return f"a tensor has over {_MOST_AXES} axes"
    return None


def candidates(graph: Graph, targets: Any, *, backwards: bool = False) -> Iterator[Node]:
    """The nodes of these operators that could be ours. The graph may change meanwhile."""
    for node in list(graph.nodes)[:: -1 if backwards else 1]:
        if node.target in targets and node.users and not is_constant(node):
            if reason := obstacle(node):
                node.meta["left"] = reason
            else:
                yield node


def escaping(graph: Graph) -> set[Node]:
    """The results of the graph, and all whose memory they show."""
    found = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in found and (is_view(node) or node.target is operator.getitem):
            found.add(node.args[0])
    return found


def sole_user(node: Node) -> Node | None:
    """The one node that reads this one, if there is no other."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def source(node: Any, *chain: Iterable[Any]) -> Node | None:
    """Go back along first arguments, through one operator of each set."""
    for targets in chain:
        if not isinstance(node, Node) or node.target not in targets:
            return None
        node = node.args[0]
    return node


def insert(place: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Call an ATen operator just before a node."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(op, args, kwargs)
    with enable_python_dispatcher(), torch.no_grad():
        node.meta["val"] = op(*value(args), **value(kwargs))
    node.meta["constant"] = is_constant(*node.all_input_nodes)
    return node


def become(node: Node, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Have a function of arrays take a node's place. The old node is left without users."""
    with node.graph.inserting_before(node):
        new = node.graph.create_node("call_function", function, args, kwargs, "step")
    new.meta.update(val=value(node), ours=name)
    node.replace_all_uses_with(new)
    return new
