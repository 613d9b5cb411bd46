"""The table of rules, the call that each is given, and what most of them need."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from cpukernels.ops.elementwise.fusion import fuse
from cpukernels.ops.reduce import api as reduce
from cpukernels.runtime.arrays import Array

Gradients = dict[Any, Any]  # by parameter; for a fused function, by position or keyword
Pullback = Callable[[Any], Gradients]


class Call(NamedTuple):
    """A call of an operator. The array-likes that could have a gradient have become arrays."""

    op: Callable[..., Any]
    arguments: dict[Any, Any]  # all of them, defaults included
    wanted: Collection[Any]  # the float arrays whose gradients are asked for
    by_position: Collection[Any]

    def run(self, **changes: Any) -> Any:
        """Call the operator, with some keywords changed."""
        keywords = self.arguments | changes
        first = [keywords.pop(name) for name in self.by_position]
        return self.op(*first, **keywords)

    def get(self, names: str) -> list[Any]:
        """Some arguments, by their names."""
        return [self.arguments[name] for name in names.split()]

    def kept(self, y: Any) -> Any:
        """A result that the pullback reads. It becomes read-only or, if it is `out`, is copied."""
        if self.arguments["out"] is not None:
            return np.array(y)
        if isinstance(y, np.ndarray):
            y.flags.writeable = False
        return np.asarray(y)


Rule = Callable[[Call], tuple[Any, Pullback]]
RULES: dict[str, tuple[Rule, frozenset[str]]] = {}


def rule(operators: str, parameters: str) -> Callable[[Rule], Rule]:
    """Enter the rule for some operators, with those of their parameters that have gradients."""

    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators.split(), (function, frozenset(parameters.split()))))
        return function

    return enter


@functools.cache
def _conversion(dtype: np.dtype[Any]) -> Any:
    def astype(x: Any) -> Any:
        return x.astype(dtype)

    return fuse(astype)


def converted(x: Any, dtype: np.dtype[Any]) -> Any:
    """`x` itself if it has this dtype, and else a copy that keeps its order in memory."""
    return x if x.dtype == dtype else _conversion(dtype)(np.asarray(x))


def summed_to(x: Array, shape: tuple[int, ...]) -> Any:
    """Undo broadcasting, by a sum over the axes that it has added or stretched."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(i for i, n in enumerate(x.shape) if n != padded[i])
    return (reduce.sum(x, axes, keepdims=True) if axes else x).reshape(shape)
