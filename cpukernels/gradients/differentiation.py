"""Differentiating a formula into one more, in reverse mode.

The new formula has the old one's steps, and after them each step's derivative, from the last to the
first. What no gradient needs is then dropped. So nothing is saved: `x * exp(x)` becomes one loop
that reads x and dy, and computes the exponential again. Broadcasting is undone by sums.

Only the gradient of a slice is no formula, since it has zeros around it. It comes out as a result,
is put into an array of zeros, and seeds another round: see `formulas.py`.
"""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cpukernels.gradients.derivatives import DERIVATIVES, FLAT, REDUCTION_DERIVATIVES
from cpukernels.ops.elementwise.formula import WEAK, Formula, Node, formula_of
from cpukernels.ops.elementwise.operations import OPERATIONS, REDUCTIONS
from cpukernels.ops.elementwise.plan import shapes_of
from cpukernels.ops.elementwise.symbols import ARRAY, Symbol, Tape, record
from cpukernels.ops.elementwise.views import VIEWS, Shape
from cpukernels.ops.reduce.problem import split_axes
from cpukernels.runtime.arrays import element_of
from cpukernels.runtime.dtypes import kind_of
from cpukernels.simd import ELEMENTS


class Pick(NamedTuple):
    """Stands for one of the old formula's constants, whose value may differ in the next call."""

    number: int


class Round(NamedTuple):
    """A formula for the gradients of some of the old one's nodes."""

    formula: Formula
    inputs: tuple[int, ...]  # their numbers among the old inputs, and then the seeds
    constants: tuple[Any, ...]
    nodes: tuple[int, ...]  # whose gradient each result is: an input or a slice
    shapes: Sequence[Shape]  # of the old nodes


def places_of(op: str, nodes: Sequence[Node]) -> list[int]:
    """Find the inputs, or the constants."""
    return [i for i, node in enumerate(nodes) if node.op == op]


def _dtypes(op: str, nodes: Sequence[Node], inputs: Sequence[Any]) -> list[Any]:
    """Give each node's dtype, or the class of a weak constant."""
    given, kinds = iter(inputs), list[Any]()
    for name, arguments, kind, detail in nodes:
        if arguments:
            kinds.append(OPERATIONS[name].typing(*(kinds[i] for i in arguments), *detail)[-1])
        else:
            kinds.append(WEAK.get(kind) or np.dtype(kind or next(given)))
        if not element_of(np.dtype(kinds[-1])):
            raise TypeError(f"vjp: {op} has a value of {np.dtype(kinds[-1])}, expected real ones")
    return kinds


def _summed_to(g: Any, shape: Shape, target: Shape) -> Any:
    added = len(shape) - len(target)
    axes = tuple(i for i, n in enumerate((1,) * added + target) if n != shape[i])
    g = g.sum(axes, keepdims=True) if axes else g
    return g[(0,) * added] if added else g


def _opposite(item: Any) -> Any:
    """Undo an item of an index that leaves nothing out: an integer has met an axis of length 1."""
    if type(item) is tuple:
        return slice(None, None, -1 if (item[2] or 1) < 0 else 1)
    return ... if item is ... else 0 if item is None else None


def _through_view(node: Node, g: Any, shape: Shape) -> Any:
    """The view shows all elements of an array of this shape."""
    if node.op == "transpose":
        (axes,) = node.detail
        return g.transpose(axes and sorted(range(len(axes)), key=lambda i: axes[i] % len(axes)))
    if node.op == "swapaxes":
        return g.swapaxes(*node.detail)
    return g.reshape(shape) if node.op == "reshape" else g[tuple(map(_opposite, node.detail))]


def _through_reduction(node: Node, g: Any, y: Any, x: Any, shape: Shape) -> Any:
    (how,) = node.detail
    axes = tuple(split_axes(node.op, how.axis, len(shape))[1])
    if not how.keepdims:
        kept = tuple(None if i in axes else slice(None) for i in range(len(shape)))
        g, y = g[kept], y[kept]
    length = 0 if node.op.startswith("nan") else math.prod(shape[i] for i in axes)

    def over(function: Any, terms: Any) -> Any:
        return function(terms, axes, keepdims=True)

    return REDUCTION_DERIVATIVES[node.op](g, y, x, over, float(length - how.ddof))


class _Replay:
    """The old formula on a new tape. A gradient has its node's shape, and float32 or more."""

    def __init__(self, op: str, nodes: Sequence[Node], operands: Any) -> None:
        self.nodes, self.tape = nodes, Tape(f"the gradient of {op}")
        inputs: Any = [SimpleNamespace(shape=shape) for shape, _ in operands]
        self.shapes = shapes_of(op, nodes, inputs)
        self.dtypes = _dtypes(op, nodes, [dtype for _, dtype in operands])
        self._picks = {i: Pick(n) for n, i in enumerate(places_of("constant", nodes))}
        self._values: dict[int, Symbol] = {}
        for i, node in enumerate(nodes):
            if i not in self._picks:
                arguments = tuple(self._value(k)._index for k in node.arguments)
                self._values[i] = self.tape.add(node._replace(arguments=arguments), ARRAY)

    def _value(self, i: int) -> Symbol:
        """A constant has a node for each use."""
        if i not in self._picks:
            return self._values[i]
        self.tape.constants.append(self._picks[i])
        return self.tape.add(self.nodes[i], ARRAY)

    def work(self, i: int) -> np.dtype[Any]:
        """The dtype of a node's gradient."""
        return np.dtype(ELEMENTS[self.dtypes[i].name].register)

    def depending_on(self, inputs: set[int]) -> set[int]:
        """Find the floats that vary smoothly with these nodes."""
        found = set(inputs)
        for i, node in enumerate(self.nodes):
            is_smooth = node.arguments and kind_of(self.dtypes[i]) == "f" and node.op not in FLAT
            if is_smooth and found.intersection(node.arguments):
                found.add(i)
        return found

    def is_leaf(self, i: int) -> bool:
        """Whether it is an input, or an index that leaves elements out."""
        op, arguments, *_ = self.nodes[i]
        sizes = [math.prod(self.shapes[k]) for k in (i, *arguments)]
        return op == "input" or (op == "index" and sizes[0] < sizes[1])

    def step_back(self, i: int, g: Any) -> tuple[Sequence[Any], Shape]:
        """From a node's gradient to its parts in those of its arguments, and their one shape."""
        node, y = self.nodes[i], self._values[i].astype(self.work(i))
        first = node.arguments[0]
        if node.op in VIEWS:
            return [_through_view(node, g, self.shapes[first])], self.shapes[first]
        if node.op in REDUCTIONS:
            x = self._values[first].astype(self.work(first))
            return [_through_reduction(node, g, y, x, self.shapes[first])], self.shapes[first]

        def argument(k: int) -> Symbol:
            is_ready = k not in self._picks and self.dtypes[k] in (self.work(i), np.float64)
            return self._value(k) if is_ready else record("like", self._value(k), g)

        return DERIVATIVES[node.op](g, y, *map(argument, node.arguments)), self.shapes[i]


@functools.lru_cache(maxsize=1024)
def differentiate(op: str, formula: Formula, operands: Any, seeds: Any, wanted: Any) -> Round:
    """Write the formula from the gradients of some nodes to those of some inputs.

    `operands` has each input's shape and dtype, `seeds` a node and a shape for each given gradient,
    and `wanted` the inputs' numbers.
    """
    nodes, old = formula.nodes, _Replay(op, formula.nodes, operands)
    active = old.depending_on({places_of("input", nodes)[k] for k in wanted})
    gradients, results = dict[int, Any](), dict[int, Symbol]()

    def add(i: int, part: Any, shape: Shape) -> None:
        if i in active and part is not None:
            part = _summed_to(part.astype(old.work(i)), shape, old.shapes[i])
            gradients[i] = gradients[i] + part if i in gradients else part

    for i, shape in seeds:
        add(i, old.tape.add(Node("input"), ARRAY), shape)
    for i in reversed(range(len(nodes))):
        if i in gradients and old.is_leaf(i):
            results[i] = gradients[i].astype(old.work(i) if nodes[i].arguments else old.dtypes[i])
        elif i in gradients:
            parts, shape = old.step_back(i, gradients[i])
            for k, part in zip(nodes[i].arguments, parts, strict=False):
                add(k, part, shape)

    new, inputs, constants = _pruned(old.tape, [*results.values()])
    if new.is_elementwise and len({old.shapes[i] for i in results}) > 1:
        # Only beside a view does each result keep a shape of its own.
        new, inputs, constants = _pruned(old.tape, [x[...] for x in results.values()])
    return Round(new, inputs, constants, tuple(results), old.shapes)


def _pruned(tape: Tape, results: Sequence[Symbol]) -> tuple[Formula, Any, Any]:
    """Give the formula of what the results need, the numbers of its inputs, and its constants."""
    needed = {x._index for x in results}
    for i in reversed(range(len(tape.nodes))):
        needed.update(tape.nodes[i].arguments if i in needed else ())
    places = {old: new for new, old in enumerate(sorted(needed))}
    nodes = (tape.nodes[i] for i in places)
    nodes = (x._replace(arguments=tuple(places[i] for i in x.arguments)) for x in nodes)
    inputs = tuple(n for n, i in enumerate(places_of("input", tape.nodes)) if i in needed)
    constants = zip(tape.constants, places_of("constant", tape.nodes), strict=True)
    formula = formula_of(tuple(nodes), tuple(places[x._index] for x in results))
    return formula, inputs, tuple(x for x, i in constants if i in needed)
