"""Scalars that change from call to call, without a new trace for each value.

A pure function is run once more, with a `Varying` in the place of each. That takes part in
arithmetic and in formulas, and refuses to show its value. If the run gets through, no branch, axis
or slice depended on the values, and so the formula holds for any others of the same types.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import numpy as np

KINDS = frozenset({int, float, np.float32, np.float64})


class Scalars:
    """A call's arguments with some of them varying, and the arithmetic that was done on those."""

    def __init__(self, arguments: Sequence[Any], places: Collection[int]) -> None:
        self.places, self.spoiled = places, False
        self.arguments = [
            Varying(self, i, x) if i in places else x for i, x in enumerate(arguments)
        ]
        self.steps: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def fit(self, arguments: Sequence[Any]) -> bool:
        """Whether another call differs only in the values of those that vary."""
        pairs = zip(arguments, self.arguments, strict=True)
        return all(type(x) is type(y.sample) if type(y) is Varying else x is y for x, y in pairs)

    def evaluate(self, constants: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, ...]:
        """A formula's constants for a call that fits."""
        values = [*arguments]

        def value_of(x: Any) -> Any:
            return values[x.number] if type(x) is Varying else x

        for function, operands in self.steps:
            values.append(function(*map(value_of, operands)))
        return tuple(map(value_of, constants))


def _computed(scalars: Scalars, function: Callable[..., Any], *operands: Any) -> Any:
    """These functions give a type that depends on no varying value."""
    if any(type(x) is not Varying and type(x) not in KINDS for x in operands):
        return NotImplemented
    sample = function(*(x.sample if type(x) is Varying else x for x in operands))
    scalars.steps.append((function, operands))
    return Varying(scalars, len(scalars.arguments) + len(scalars.steps) - 1, sample)


def _methods(function: Callable[..., Any]) -> tuple[Any, Any]:
    return (
        lambda x, y: _computed(x.scalars, function, x, y),
        lambda y, x: _computed(y.scalars, function, x, y),
    )


class Varying:
    """A number of which only the type may be known."""

    __slots__ = ("number", "sample", "scalars")

    def __init__(self, scalars: Scalars, number: int, sample: Any) -> None:
        self.scalars, self.number, self.sample = scalars, number, sample

    def needs_value(self, *_: Any, **__: Any) -> NoReturn:
        """End the run. It counts as failed even if a library swallows the error."""
        self.scalars.spoiled = True
        raise TypeError("the function depends on the value of a scalar")

    def __neg__(self) -> Any:
        return _computed(self.scalars, operator.neg, self)

    def __pow__(self, exponent: Any) -> Any:
        is_whole = type(exponent) is int  # another could make the result complex
        return _computed(self.scalars, operator.pow, self, exponent) if is_whole else NotImplemented

    __class__: Any = property(lambda self: type(self.sample))  # for `isinstance`
    __add__, __radd__ = _methods(operator.add)
    __sub__, __rsub__ = _methods(operator.sub)
    __mul__, __rmul__ = _methods(operator.mul)
    __truediv__, __rtruediv__ = _methods(operator.truediv)
    # What every object would answer by default. All else raises by itself.
    __bool__ = __eq__ = __hash__ = __repr__ = __array__ = __getattr__ = needs_value
