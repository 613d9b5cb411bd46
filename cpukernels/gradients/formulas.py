"""Differentiating a formula into one more, in reverse mode.

The new formula has the old one's steps, and after them each step's derivative, from the last to the
first. What no gradient needs is then dropped. So nothing is saved: `x * exp(x)` becomes one loop
that reads x and dy, and computes the exponential again. Broadcasting is undone by sums.

Only the gradient of a slice is no formula, since it has zeros around it. It comes out as a result,
is put into an array of zeros, and seeds another round.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.symbolic import StandIn
from cpukernels.gradients.derivatives import DERIVATIVES, FLAT, REDUCTION_DERIVATIVES
from cpukernels.gradients.rules import Call, Gradients, Pullback, rule
from cpukernels.ops.elementwise import api as elementwise
from cpukernels.ops.elementwise.formula import WEAK, Formula, Node, formula_of
from cpukernels.ops.elementwise.fusion import Fused, Trace, formula_family, fuse
from cpukernels.ops.elementwise.operations import OPERATIONS, REDUCTIONS
from cpukernels.ops.elementwise.plan import broadcast, shapes_of
from cpukernels.ops.elementwise.program import packer
from cpukernels.ops.elementwise.symbols import ARRAY, Symbol, Tape, operand_of, record
from cpukernels.ops.elementwise.table import Elementwise
from cpukernels.ops.elementwise.views import VIEWS, Shape
from cpukernels.ops.reduce.problem import split_axes
from cpukernels.runtime.arrays import element_of
from cpukernels.runtime.dtypes import kind_of
from cpukernels.simd import ELEMENTS

_family = functools.lru_cache(maxsize=256)(formula_family)
_fused = functools.cache(fuse)


class _Pick(NamedTuple):
    """Stands for one of the old formula's constants, whose value may differ in the next call."""

    number: int


class Round(NamedTuple):
    """A formula for the gradients of some of the old one's nodes."""

    formula: Formula
    nodes: tuple[int, ...]  # for each result: an input or a slice
    inputs: tuple[int, ...]  # numbers among the old inputs, and then the seeds
    constants: tuple[Any, ...]
    shapes: Sequence[Shape]  # of the old nodes


def _dtypes(op: str, nodes: Sequence[Node], inputs: Sequence[Any]) -> list[Any]:
    """Give each node's dtype, or the class of a weak constant."""
    given, kinds = iter(inputs), list[Any]()
    for name, arguments, kind, detail in nodes:
        if arguments:
            kinds.append(OPERATIONS[name].typing(*(kinds[i] for i in arguments), *detail)[-1])
        else:
            kinds.append(WEAK.get(kind) or np.dtype(kind or next(given)))
        if kinds[-1] not in (int, float) and not element_of(np.dtype(kinds[-1])):
            raise TypeError(f"vjp: {op} has a value of {np.dtype(kinds[-1])}, expected real ones")
    return kinds


def _is_slice(node: Node, shapes: Sequence[Shape], i: int) -> bool:
    """Whether it is an index that leaves elements out."""
    return node.op == "index" and math.prod(shapes[i]) < math.prod(shapes[node.arguments[0]])


def _summed_to(g: Any, shape: Shape, target: Shape) -> Any:
    added = len(shape) - len(target)
    axes = tuple(i for i, n in enumerate((1,) * added + target) if n != shape[i])
    g = g.sum(axes, keepdims=True) if axes else g
    return g[(0,) * added] if added else g


def _undone(node: Node, g: Any, shape: Shape) -> Any:
    """Take a gradient back through a view that shows all elements."""
    if node.op == "transpose":
        (axes,) = node.detail
        return g.transpose(axes and sorted(range(len(axes)), key=lambda i: axes[i] % len(axes)))
    if node.op == "swapaxes":
        return g.swapaxes(*node.detail)
    if node.op == "reshape":
        return g.reshape(shape)
    # An integer has taken away an axis of length 1, and a slice can only have reversed one.
    opposites = {None: 0, ...: ...}
    return g[
        tuple(
            slice(None, None, -1 if (x[2] or 1) < 0 else 1)
            if type(x) is tuple
            else opposites.get(x)
            for x in node.detail
        )
    ]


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


@functools.lru_cache(maxsize=1024)
def _differentiate(
    op: str, formula: Formula, operands: Any, seeds: tuple[int, ...], wanted: tuple[int, ...]
) -> Round:
    """Write the formula from the gradients of the nodes `seeds` to those of the inputs `wanted`.

    `operands` has each input's shape and dtype. Gradients are float32 or wider until the end.
    """
    nodes, tape = formula.nodes, Tape(f"the gradient of {op}")
    shapes = shapes_of(op, nodes, [StandIn(((n, 0) for n in x), y) for x, y in operands])  # type: ignore[misc]
    dtypes, values = _dtypes(op, nodes, [dtype for _, dtype in operands]), list[Any]()
    inputs = [i for i, node in enumerate(nodes) if node.op == "input"]
    picks = {i: _Pick(n) for n, i in enumerate(i for i, node in enumerate(nodes) if node.kind)}

    def value(i: int) -> Symbol:
        """A constant has a node for each use."""
        if i in picks:
            tape.constants.append(picks[i])
        return tape.add(nodes[i], ARRAY) if i in picks else values[i]

    def register(i: int) -> Any:
        return np.dtype(ELEMENTS[dtypes[i].name].register)

    active = {inputs[k] for k in wanted}
    for i, node in enumerate(nodes):
        arguments = tuple(value(k)._index for k in node.arguments)
        values.append(None if i in picks else tape.add(node._replace(arguments=arguments), ARRAY))
        if (
            active.intersection(node.arguments)
            and kind_of(dtypes[i]) == "f"
            and node.op not in FLAT
        ):
            active.add(i)

    gradients: dict[int, Any] = {}

    def add(i: int, g: Any) -> None:
        gradients[i] = gradients[i] + g if i in gradients else g

    for i in seeds:
        add(i, tape.add(Node("input"), ARRAY).astype(register(i)))
    results = {}
    for i, node in reversed([*enumerate(nodes)]):
        if i not in active or (g := gradients.pop(i, None)) is None:
            continue
        if node.op == "input" or _is_slice(node, shapes, i):
            results[i] = g.astype(dtypes[i] if node.op == "input" else register(i))
            continue
        first, shape = node.arguments[0], shapes[i]
        if node.op in VIEWS:
            parts, shape = [_undone(node, g, shapes[first])], shapes[first]
        elif node.op in REDUCTIONS:
            x, shape = values[first].astype(register(first)), shapes[first]
            parts = [_through_reduction(node, g, values[i], x, shape)]
        else:
            given = [value(k) for k in node.arguments]
            is_kept = (dtypes[k] in (bool, register(i)) and k not in picks for k in node.arguments)
            given = [x if next(is_kept) else record("like", x, g) for x in given]
            parts = DERIVATIVES[node.op](g, values[i].astype(register(i)), *given)
        for k, part in zip(node.arguments, parts, strict=False):
            if k in active and part is not None:
                part = part if register(k) == register(i) else part.astype(register(k))
                add(k, _summed_to(part, shape, shapes[k]))

    ends = [x._index for x in results.values()]
    new, used, constants = _pruned(tape, ends)
    read = [shapes[[*inputs, *seeds][k]] for k in used]
    if new.is_elementwise and any(shapes[i] != broadcast(op, read) for i in results):
        ends[0] = next(iter(results.values()))[...]._index  # a view lets each keep its own shape
        new, used, constants = _pruned(tape, ends)
    return Round(new, tuple(results), used, constants, shapes)


def _pruned(tape: Tape, results: Sequence[int]) -> tuple[Formula, tuple[int, ...], tuple[Any, ...]]:
    """Give the formula of what the results need, the numbers of its inputs, and its constants."""
    needed = set(results)
    for i in reversed(range(len(tape.nodes))):
        needed.update(tape.nodes[i].arguments if i in needed else ())
    places = {old: new for new, old in enumerate(sorted(needed))}
    nodes = [tape.nodes[i] for i in places]
    nodes = [x._replace(arguments=tuple(map(places.__getitem__, x.arguments))) for x in nodes]
    inputs, constants = (
        [
            n
            for n, i in enumerate(i for i, x in enumerate(tape.nodes) if x.op == leaf)
            if i in needed
        ]
        for leaf in ("input", "constant")
    )
    formula = formula_of(tuple(nodes), tuple(map(places.__getitem__, results)))
    return formula, tuple(inputs), tuple(tape.constants[n] for n in constants)


def _pull_back(op: str, trace: Trace, inputs: Any, seeds: Any, wanted: Any) -> Gradients:
    """Give the gradients of some inputs by their numbers, from pairs of a node and its gradient."""
    formula, name = trace.formula, f"{op}_gradient"
    operands = tuple((x.shape, x.dtype) for x in inputs)
    while True:
        step = _differentiate(op, formula, operands, tuple(i for i, _ in seeds), wanted)
        if not step.nodes:
            return {}
        known = *inputs, *(g for _, g in seeds)
        arrays = [known[k] for k in step.inputs]
        constants = [trace.constants[x.number] if type(x) is _Pick else x for x in step.constants]
        packed = (
            packer(name, step.formula, *(x.dtype for x in arrays))(constants) if constants else None
        )
        made = _family(name).run((packed, *arrays), (step.formula,), None, None, None)
        found, wholes = (
            dict(zip(step.nodes, made if type(made) is tuple else (made,), strict=True)),
            {},
        )
        for i in [i for i in found if formula.nodes[i].op == "index"]:
            (whole,), g = formula.nodes[i].arguments, found.pop(i)
            if whole not in wholes:
                wholes[whole] = np.zeros(step.shapes[whole], g.dtype)
            view = OPERATIONS["index"].numpy(
                wholes[whole][..., None], *_with_dots(formula.nodes[i])
            )  # type: ignore[misc]
            elementwise.add(view, np.asarray(g)[..., None], out=view)
        if not wholes:
            numbers = [i for i, node in enumerate(formula.nodes) if node.op == "input"]
            return {numbers.index(i): g for i, g in found.items()}
        seeds = [(i, np.asarray(g)) for i, g in (*found.items(), *wholes.items())]


def _with_dots(node: Node) -> tuple[Any, ...]:
    """An index for an array with one axis more at its end, which so gives a view and no scalar."""
    return (*node.detail, (None, None, None)) if ... in node.detail else node.detail


def traced(function: Fused, given: dict[Any, Any], wanted: Collection[Any]) -> tuple[Any, ...]:
    """Trace a call whose keys are positions and then keywords. Give the trace, its arrays and its pullback."""
    # Views, so that an array that is passed twice has a gradient for each time.
    arrays = {key: x[...] for key, x in given.items() if type(x) is np.ndarray}
    operands = [
        operand_of(np.ndarray, x.ndim > 0) if key in arrays else x for key, x in given.items()
    ]
    keywords, inputs = tuple(x for x in given if isinstance(x, str)), [*arrays.values()]
    trace, keys = function.trace(operands, keywords, inputs), [*arrays]
    numbers = tuple(i for i, key in enumerate(keys) if key in wanted)

    def backward(dy: Any) -> Gradients:
        pairs = zip(trace.formula.results, dy if trace.returns_tuple else [dy], strict=True)
        seeds = [(i, g) for i, g in pairs if g is not None and kind_of(g.dtype) == "f"]
        found = _pull_back(function.__name__, trace, [*inputs, *trace.captured], seeds, numbers)
        return {keys[i]: g for i, g in found.items()}

    return trace, inputs, backward


def fused_rule(call: Call) -> tuple[Any, Pullback]:
    """One trace serves both ways, since another might draw other random numbers."""
    function: Any = call.op
    given = dict(call.arguments)
    ours = {name: given.pop(name) for name in ("out", "algo")}
    function.check_keywords(**ours)
    trace, inputs, backward = traced(function, given, call.wanted)
    return function.run(trace, inputs, **ours), backward


_FORMULAS = [
    x for x in vars(elementwise).values() if isinstance(getattr(x, "_family", 0), Elementwise)
]
_OPERANDS = "x x1 x2 y a a_min a_max min max gate up value condition mask"


@rule(" ".join([*REDUCTION_DERIVATIVES, *(x.__name__ for x in _FORMULAS)]), _OPERANDS)
def _formula(call: Call) -> tuple[Any, Pullback]:
    y, names = call.run(), [*call.by_position]
    if not call.wanted:
        return y, dict
    given = {
        names.index(name) if name in names else name: None if name == "out" else x
        for name, x in call.arguments.items()
        if name != "algo"
    }
    wanted = [names.index(name) if name in names else name for name in call.wanted]
    backward = traced(_fused(call.op), given, wanted)[2]
    return y, lambda dy: {names[x] if type(x) is int else x: g for x, g in backward(dy).items()}
