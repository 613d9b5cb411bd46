"""A formula: what to compute from each element, as plain data without dtypes or values.

`x * y + 0.5` is

    0 input    1 input    2 multiply(0, 1)    3 constant "float"    4 add(2, 3)

The 0.5 travels beside the formula, so another value needs neither new code nor a new plan.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpukernels.ops.elementwise.operations import (
    COMPARISONS,
    OPERATIONS,
    REDUCTIONS,
    SIMPLE_POWERS,
    Over,
)
from cpukernels.ops.elementwise.varying import Varying
from cpukernels.ops.elementwise.views import VIEWS
from cpukernels.runtime.arrays import element_of
from cpukernels.runtime.cached import cached_property

WEAK = {"int": int, "float": float, "complex": complex}  # these adapt to an array's dtype
_KINDS: dict[type, str] = {bool: "bool", **{kind: name for name, kind in WEAK.items()}}


class Node(NamedTuple):
    """An "input", a "constant", or one of `OPERATIONS` on earlier nodes."""

    op: str
    arguments: tuple[int, ...] = ()
    kind: str = ""  # of a constant: one of `WEAK`, or a dtype's name. Each is used once.
    detail: tuple[Any, ...] = ()  # what is no number to compute with, such as axes or slices


@dataclass(frozen=True, eq=False)
class Formula:
    """Nodes in the order of evaluation. Inputs and constants are passed in that order too.

    Every call looks its formula up, so they compare by identity: make them with `formula_of`.
    """

    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    def count_of(self, op: str) -> int:
        return sum(node.op == op for node in self.nodes)

    @property
    def steps(self) -> int:
        return sum(bool(node.arguments) for node in self.nodes)

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether it has no view and no reduction, and so takes one pass."""
        return not any(node.op in VIEWS or node.op in REDUCTIONS for node in self.nodes)


formula_of = functools.lru_cache(maxsize=4096)(Formula)


def constant_kind(x: Any) -> str | None:
    """The kind of a Python or NumPy number; None for anything else."""
    kind = type(x)
    return _KINDS.get(kind) or (element_of(x.dtype) if issubclass(kind, np.generic) else None)


def refined(op: str, operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The operation and operands to use in the few cases where a constant's value matters."""
    for x in operands[1:] if op == "power" else operands if op in COMPARISONS else ():
        if type(x) is Varying and (op == "power" or type(x.sample) is int):
            x.needs_value()
    if op == "power" and type(operands[1]) in (int, float):
        return SIMPLE_POWERS.get(operands[1], op), operands
    if op in COMPARISONS:
        return op, [np.uint64(x) if type(x) is int and x >> 63 == 1 else x for x in operands]
    return op, operands


def one_step(op: str, kinds: Sequence[str | None]) -> Formula:
    """An operation on constants of these kinds, and on inputs where the kind is None."""
    leaves = [Node("constant", kind=kind) if kind else Node("input") for kind in kinds]
    return formula_of((*leaves, Node(op, tuple(range(len(kinds))))), (len(kinds),))


def expanded(formula: Formula) -> Formula:
    """The same, with `nansum`, `nanvar` and `nanstd` written out. Equal steps become one."""
    nodes: list[Node] = []
    known: dict[Node, int] = {}

    def add(op: str, *arguments: int, detail: tuple[Any, ...] = (), kind: str = "") -> int:
        node = Node(op, arguments, kind, detail)
        if not arguments or node not in known:
            known[node] = len(nodes)
            nodes.append(node)
        return known[node]

    places: list[int] = []
    for op, arguments, kind, detail in formula.nodes:
        given = [places[each] for each in arguments]
        if op == "nansum":
            op, given = "sum", [add("nan to zero", *given)]
        elif op in ("nanvar", "nanstd"):  # the elements stay an argument, for their dtype
            wide, over = add("to float64", *given), Over(detail[0].axis, keepdims=True)
            given.insert(0, add("squared deviation", wide, add("nanmean", wide, detail=(over,))))
        places.append(add(op, *given, detail=detail, kind=kind))
    return Formula(tuple(nodes), tuple(places[each] for each in formula.results))


def evaluate_with_numpy(formula: Formula, inputs: Iterable[Any], constants: Iterable[Any]) -> Any:
    """The results, step by step."""
    leaves, values = {"input": iter(inputs), "constant": iter(constants)}, []
    for op, arguments, _, detail in formula.nodes:
        if op in leaves:
            values.append(next(leaves[op]))
        elif function := OPERATIONS[op].numpy:
            values.append(function(*(values[each] for each in arguments), *detail))
        else:
            dtypes = ", ".join(str(np.asarray(values[each]).dtype) for each in arguments)
            raise TypeError(f"{op} takes real floats, integers and bool, got {dtypes}")
    return [values[each] for each in formula.results]
