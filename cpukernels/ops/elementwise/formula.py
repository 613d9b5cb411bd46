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

from cpukernels.ops.elementwise.operations import COMPARISONS, OPERATIONS, SIMPLE_POWERS
from cpukernels.runtime.arrays import element_of

WEAK = {"int": int, "float": float, "complex": complex}  # these adapt to an array's dtype
_KINDS: dict[type, str] = {bool: "bool", **{kind: name for name, kind in WEAK.items()}}


class Node(NamedTuple):
    """An "input", a "constant", or one of `OPERATIONS` on earlier nodes."""

    op: str
    arguments: tuple[int, ...] = ()
    kind: str = ""  # of a constant: one of `WEAK`, or a dtype's name. Each is used once.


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


formula_of = functools.lru_cache(maxsize=4096)(Formula)


def constant_kind(x: Any) -> str | None:
    """The kind of a Python or NumPy number; None for anything else."""
    kind = type(x)
    return _KINDS.get(kind) or (element_of(x.dtype) if issubclass(kind, np.generic) else None)


def refined(op: str, operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The operation and operands to use in the few cases where a constant's value matters."""
    if op == "power" and type(operands[1]) in (int, float):
        return SIMPLE_POWERS.get(operands[1], op), operands
    if op in COMPARISONS:
        return op, [np.uint64(x) if type(x) is int and x >> 63 == 1 else x for x in operands]
    return op, operands


def one_step(op: str, kinds: Sequence[str | None]) -> Formula:
    """An operation on constants of these kinds, and on inputs where the kind is None."""
    leaves = [Node("constant", kind=kind) if kind else Node("input") for kind in kinds]
    return formula_of((*leaves, Node(op, tuple(range(len(kinds))))), (len(kinds),))


def evaluate_with_numpy(formula: Formula, inputs: Iterable[Any], constants: Iterable[Any]) -> Any:
    """The results, step by step."""
    leaves, values = {"input": iter(inputs), "constant": iter(constants)}, []
    for op, arguments, _ in formula.nodes:
        if op in leaves:
            values.append(next(leaves[op]))
        elif function := OPERATIONS[op].numpy:
            values.append(function(*(values[each] for each in arguments)))
        else:
            dtypes = ", ".join(str(np.asarray(values[each]).dtype) for each in arguments)
            raise TypeError(f"{op} takes real floats, integers and bool, got {dtypes}")
    return [values[each] for each in formula.results]
