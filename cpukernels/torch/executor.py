"""A graph as a list of steps. Ours take arrays and PyTorch's take tensors, on the same memory.

Our results may lie in any order in memory. One becomes a tensor with the strides that eager would
give it, so PyTorch's operators, and the caller, see what they would see in eager. A view is made
where it is read, from its base and on the reader's side. Results so alias as in eager too.

Only what a forward graph saves for its backward graph keeps our order. If PyTorch's operators read
it there, it gets eager's strides then.
"""

import functools
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Node

import cpukernels as ck
from cpukernels.torch.nodes import (
    DTYPES,
    arguments,
    aten,
    base_of,
    hint,
    is_constant,
    is_scalar,
    is_view,
    numpy_dtype,
    value,
)
from cpukernels.torch.views import VIEWS


def to_array(x: torch.Tensor) -> Any:
    """`Tensor.numpy` lacks bfloat16, so that crosses as integers."""
    if x.dtype is torch.bfloat16:
        return x.resolve_neg().view(torch.int16).numpy().view(numpy_dtype(x.dtype))
    return x.numpy(force=True)


def to_tensor(order: tuple[int, ...], x: Any) -> torch.Tensor:
    """A dense tensor whose axes lie in this order, from the outermost in memory."""
    dense = np.asarray(x).transpose(order)
    dense = dense if dense.flags.c_contiguous else ck.transpose(x, order)
    if dense.dtype.kind == "V":  # bfloat16
        tensor = torch.from_numpy(dense.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(dense)
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis], step = step, step * (x.shape[axis] or 1)
    return tensor.as_strided_(x.shape, strides)


def _order_of(x: torch.Tensor) -> tuple[int, ...]:
    """Of two axes with one stride, that of length 1 is the inner."""
    keys = [(-hint(stride), -hint(n)) for stride, n in zip(x.stride(), x.shape, strict=True)]
    return tuple(sorted(range(x.ndim), key=keys.__getitem__))


def _is_dense(x: Any) -> bool:
    """Whether it is a tensor whose strides `_order_of` tells, and which could have others."""
    is_plain = isinstance(x, torch.Tensor) and x.is_cpu and x.layout == torch.strided
    if not (is_plain and x.dtype in DTYPES and 1 < x.ndim <= 64 and all(map(hint, x.shape))):
        return False
    step = 1
    for axis in reversed(_order_of(x)):
        if hint(x.shape[axis]) > 1 and hint(x.stride(axis)) != step:
            return False
        step *= hint(x.shape[axis])
    return True


def _as_it_lies(x: Any) -> torch.Tensor:
    return to_tensor(tuple(sorted(range(x.ndim), key=lambda axis: -x.strides[axis])), x)


def _reordered(order: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    return x if x.permute(order).is_contiguous() else to_tensor(order, to_array(x))


class Step(NamedTuple):
    """A call. Each value has a slot in one list."""

    function: Callable[..., Any]
    reads: Sequence[int]
    writes: int
    frees: list[int]  # the slots that no later step reads


def _run(calls: list[Any], values: list[Any]) -> None:
    for function, reads, writes, frees in calls:
        values[writes] = function(*reads(values))
        for slot in frees:
            values[slot] = None


# CPython keeps frames in chunks of 16 KiB, and maps a new one for each call that does not fit. If
# the caller's depth puts a chunk's end in that loop, decoding takes twice as long. A frame that is
# larger than a chunk gets one of its own, with room for all steps.
_run_on_new_stack = types.FunctionType(_run.__code__.replace(co_stacksize=2048), globals())
_MANY_STEPS = 100


class Program:
    """Runs a graph whose nodes are ours or PyTorch's.

    `returned` is the number of results before those that it saves, or None for a backward graph.

    Attributes
    ----------
    frozen : list of (Node, bool)
        The constants that it needs after the graph's inputs, and whether each is to be an array.
    """

    def __init__(self, module: GraphModule, returned: int | None) -> None:
        self._slots: list[Any] = []  # those of literals are filled
        self._steps: list[Step] = []
        self._made: dict[tuple[Node, bool], int] = {}  # by node, and whether it is an array
        self._inputs: list[int] = []
        self._saved: dict[Node, int] = {}  # the inputs that may lie in any order
        self.frozen: list[tuple[Node, bool]] = []
        self._result = self._compile(module, returned)
        last_reader = {slot: step for step in self._steps for slot in step.reads}
        for slot, step in last_reader.items():
            step.frees.append(slot)
        self._calls = [(x.function, _getter(x.reads), x.writes, x.frees) for x in self._steps]
        del self._made, self._saved, self._steps

    def __call__(self, inputs: list[Any], constants: Iterable[Any]) -> Any:
        values = self._slots.copy()
        for slot, x in zip(self._inputs, (*inputs, *constants), strict=True):
            values[slot] = x
        inputs.clear()  # so that a backward graph frees what was saved for it
        (_run if len(self._calls) < _MANY_STEPS else _run_on_new_stack)(self._calls, values)
        return values[self._result]

    def _compile(self, module: GraphModule, returned: int | None) -> int:
        for node in module.graph.nodes:
            is_ours = "ours" in node.meta
            if node.op == "placeholder" and returned is None and _is_dense(value(node)):
                self._inputs.append(self._saved.setdefault(node, self._slot()))
            elif node.op == "placeholder":
                self._inputs.append(self._made.setdefault((node, False), self._slot()))
            elif node.op == "get_attr":
                self._made[node, False] = self._slot(operator.attrgetter(node.target)(module))
            elif node.target is aten.sym_size.int:  # which must not cost a copy into a tensor
                is_array = self._is_array(node.args[0]) or node.args[0] in self._saved
                self._made[node, False] = self._call(_size, node.args, {}, is_array)
            elif not (node.op == "output" or is_constant(node) or is_lazy(node)):
                self._made[node, is_ours] = self._call(node.target, node.args, node.kwargs, is_ours)
        results = module.graph.output_node().args[0]
        seen = {base_of(x) for x in results[:returned] if isinstance(x, Node)}

        def result(x: Any) -> int:
            is_saved = isinstance(x, Node) and base_of(x) not in seen and not is_constant(x)
            if is_saved and self._is_array(x) and _is_dense(value(x)):
                return self._emit(_as_it_lies, [self._argument(x, True)])
            return self._argument(x, False)

        return self._emit(_list, [*map(result, results)])

    def _slot(self, literal: Any = None) -> int:
        self._slots.append(literal)
        return len(self._slots) - 1

    def _emit(self, function: Callable[..., Any], reads: Sequence[int]) -> int:
        self._steps.append(Step(function, reads, writes := self._slot(), []))
        return writes

    def _call(self, function: Any, args: Iterable[Any], keywords: Any, on_arrays: bool) -> int:
        varying = {name: x for name, x in keywords.items() if _has_nodes(x)}
        if fixed := {name: x for name, x in keywords.items() if name not in varying}:
            function = functools.partial(function, **fixed)
        if varying:
            function = functools.partial(_with_keywords, function, (*varying,))
        reads = [self._argument(x, on_arrays) for x in (*varying.values(), *args)]
        return self._emit(function, reads)

    def _argument(self, x: Any, as_array: bool) -> int:
        if not _has_nodes(x):
            return self._slot(x)
        if not isinstance(x, Node):
            return self._call(_list if isinstance(x, list) else _tuple, x, {}, as_array)
        as_array &= not is_scalar(x)
        if (x, as_array) not in self._made:
            self._made[x, as_array] = self._convert(x, as_array)
        return self._made[x, as_array]

    def _convert(self, node: Node, as_array: bool) -> int:
        """Make a view, ask for a constant, or take a value to the other side."""
        if node in self._saved:
            reorder = functools.partial(_reordered, _order_of(value(node)))
            return self._emit(to_array if as_array else reorder, [self._saved[node]])
        if is_lazy(node) and not as_array:
            return self._call(node.target, node.args, node.kwargs, False)
        if is_lazy(node) and node.target in VIEWS and self._has_array(node.args[0]):
            given = node.args if node.target is operator.getitem else arguments(node)
            return self._call(VIEWS[node.target], given, {}, True)
        if is_constant(node) and node.op == "call_function" and not is_lazy(node):
            self.frozen.append((node, as_array))
            self._inputs.append(self._slot())
            return self._inputs[-1]
        if as_array:
            return self._emit(to_array, [self._argument(node, False)])
        convert = functools.partial(to_tensor, _order_of(value(node)))
        return self._emit(convert, [self._made[node, True]])

    def _is_array(self, node: Node) -> bool:
        """Whether it is our result, or a view of one that we can make."""
        if is_lazy(node):
            return node.target in VIEWS and self._is_array(node.args[0])
        return "ours" in node.meta

    def _has_array(self, node: Node) -> bool:
        """Whether it is one tensor that NumPy can hold, or a split that we can make."""
        if isinstance(value(node), torch.Tensor):
            return value(node).dtype in DTYPES and value(node).ndim <= 64
        return node.target in VIEWS and self._has_array(node.args[0])


def is_lazy(node: Node) -> bool:
    """Whether it is made only where it is read."""
    return is_view(node) or node.target is aten.clone.default


def _has_nodes(x: Any) -> bool:
    return isinstance(x, Node) or (isinstance(x, list | tuple) and any(map(_has_nodes, x)))


def _size(x: Any, axis: int) -> int:
    return x.shape[axis]


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _list(*items: Any) -> list[Any]:
    return [*items]


def _with_keywords(function: Any, names: tuple[str, ...], *args: Any) -> Any:
    return function(*args[len(names) :], **dict(zip(names, args, strict=False)))


def _getter(slots: Sequence[int]) -> Callable[[list[Any]], Any]:
    """`itemgetter`, but a sequence for one slot or none too."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
