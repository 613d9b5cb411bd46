"""The algorithms that every elementwise operator and fused function shares."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, Run, numpy_fallback
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.ops.elementwise.formula import (
    Formula,
    constant_kind,
    evaluate_with_numpy,
    one_step,
)
from cpukernels.ops.elementwise.naive import NAIVE
from cpukernels.ops.elementwise.plan import MAX_OPERANDS, Map, analyse
from cpukernels.ops.elementwise.program import packer, typing_of
from cpukernels.ops.elementwise.scalar import scalar
from cpukernels.ops.elementwise.scalars import Recipe, applier, recipe_for
from cpukernels.ops.elementwise.symbols import Symbol, record
from cpukernels.ops.elementwise.vector import (
    buffered,
    one_result_in_long_rows,
    rows_are_contiguous,
    streamed,
    vector,
)
from cpukernels.runtime.arrays import as_array, element_of, overrides
from cpukernels.runtime.cached import cached_property

dtype_of = operator.attrgetter("dtype")


def with_numpy(p: Map) -> Run:
    inputs = p.formula.count_of("input")

    def launch(box: Any, *arrays: Any) -> None:
        constants = () if box is None else box[()]
        # With an axis more, even a 0-d result comes as an array, whatever objects it holds.
        given = [x if x.ndim else x[None] for x in arrays[:inputs]]
        values = evaluate_with_numpy(p.formula, given, constants)
        for result, value in zip(arrays[inputs:], values, strict=True):
            np.copyto(result if result.ndim else result[None], value)

    return launch


MAPS = (
    Algorithm("vector", vector, legal=rows_are_contiguous),
    Algorithm("streamed", streamed, legal=one_result_in_long_rows),
    Algorithm("buffered", buffered),
    Algorithm("scalar", scalar, reference=True),
    NAIVE,
    numpy_fallback(with_numpy),
)


def on_arrays(op: str, count: int) -> tuple[Formula]:
    """The options for an operation on so many ndarrays, with which a caller can skip `apply`."""
    return (one_step(op, [None] * count),)


def _labels(x: Any) -> list[Any]:
    """The names of an xarray object's axes, and its labels or a pandas object's."""
    indexes = x.indexes.values() if hasattr(x, "indexes") else getattr(x, "axes", ())
    return [getattr(x, "dims", None), *map(list, indexes)]


def _check_labels(op: str, x: Any, operands: tuple[Any, ...]) -> None:
    """Refuse to pair by position the elements that arithmetic would pair by label."""
    if op == "where" or not overrides(x, "__array_ufunc__"):  # NumPy's `where` ignores labels
        return
    for other in operands:
        if other is not x and type(other) is type(x) and _labels(other) != _labels(x):
            came = f"got {type(x).__name__} arguments with different labels"
            raise TypeError(f"{op}: {came}; align them, or pass their values")


def _are_plain(operands: tuple[Any, ...], dtypes: list[Any]) -> bool:
    """Whether all arrays came as ndarrays, with dtypes that a recipe's key tells apart."""
    return sum(type(x) is np.ndarray for x in operands) == len(dtypes) and all(
        map(element_of, dtypes)
    )


class Elementwise(Family[Map]):
    """A family whose option is a formula. Its first input is the packed constants, or None."""

    def __init__(
        self, op: str, check: Any = analyse, table: Sequence[Algorithm[Any]] = MAPS
    ) -> None:
        self.in_place = {*range(1, 1 + MAX_OPERANDS)}  # the inputs that `out` may be
        problem = functools.partial(check, op)
        super().__init__(
            op, problem, *table, optional=(0,), in_place=self.in_place, any_strides=True
        )
        self._options: dict[Any, tuple[Any, ...]] = {}
        self._recipes: dict[Any, Recipe | None] = {}
        # Runs one of `OPERATIONS` on a tuple of array-likes and scalars or, within `fuse`, records
        # it. It also takes `out`, `algo` and the operator's own arguments.
        self.apply: Callable[[str, tuple[Any, ...], Any, Any, Any], Any] = self._apply_slowly

    def _apply_slowly(
        self, op: str, operands: Any, out: Any, algo: Any, arguments: Any, recipe_key: Any = None
    ) -> Any:
        arrays, constants, key = [], [], [op]
        for x in operands:
            if type(x) is Symbol:
                return record(op, *operands, out=out, algo=algo)
            if kind := constant_kind(x):
                constants.append(x)
            elif type(x) is np.ndarray:
                arrays.append(x)
            elif defers(self.op, operands):
                return call_numpy(self.op, out, algo, arguments)
            else:
                _check_labels(self.op, x, operands)
                arrays.append(as_array(x, self.op))
            key.append(kind or "")
        options = self._options.get(tuple(key))
        if options is None:
            options = self._options[tuple(key)] = (one_step(op, key[1:]),)
        dtypes = [*map(dtype_of, arrays)]
        packed = packer(self.op, *options, *dtypes)(constants) if constants else None
        result = self.run((packed, *arrays), options, out, algo, arguments)
        if not recipe_key:
            self.apply = self._applier
        elif recipe_key not in self._recipes and _are_plain(operands, dtypes):
            program, _ = typing_of(self.op, options[0], dtypes)
            self._recipes[recipe_key] = recipe_for(op, options, program, constants)
        return result

    @cached_property
    def _applier(self) -> Callable[..., Any]:
        """It is made after a call has succeeded, so that a mistake compiles nothing."""
        return applier(self._recipes, self.run, self._apply_slowly)
