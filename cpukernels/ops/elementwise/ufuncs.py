"""The operators that have the signature of a ufunc, and so differ only in their step and words."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from numpy import ndarray
from numpy.typing import ArrayLike

from cpukernels.ops.elementwise.engine import Elementwise, on_arrays
from cpukernels.runtime.arrays import Array

F = TypeVar("F", bound=Callable[..., Any])

_SECTIONS = """Parameters
----------
{operands}
out : ndarray, optional
    Where to put the result. It may be an argument, at no cost.
algo : str, optional
    One of `algorithms({name})`, in place of the cheapest.

Returns
-------
ndarray or scalar
    Of the arguments' shape, with the dtype that NumPy's promotion gives.

Examples
"""


class Unary(Protocol):
    """An operator on one array."""

    def __call__(
        self, x: ArrayLike, out: Array | None = None, *, algo: str | None = None
    ) -> Any: ...


class Binary(Protocol):
    """An operator on two arrays or scalars."""

    def __call__(
        self, x1: ArrayLike, x2: ArrayLike, /, out: Array | None = None, *, algo: str | None = None
    ) -> Any: ...


def _publish(family: Elementwise, function: F, operands: str, doc: str) -> F:
    summary, example = inspect.cleandoc(doc).split(">>>", 1)
    sections = _SECTIONS.format(operands=operands, name=family.op)
    function.__doc__ = f"{summary}{sections}--------\n>>>{example}\n"
    function.__name__ = function.__qualname__ = family.op
    return family.operator(function)


def unary(name: str, doc: str, op: str = "") -> Unary:
    """The operator for one of `OPERATIONS`. `doc` says what it does, and ends with an example."""
    family, op = Elementwise(name), op or name
    plain = on_arrays(op, 1)

    def function(x: ArrayLike, out: Array | None = None, *, algo: str | None = None) -> Any:
        if type(x) is ndarray:
            return family.run((None, x), plain, out, algo, (x,))
        return family.apply(op, (x,), out, algo)

    return _publish(family, function, "x : array_like\n    Of any shape.", doc)


def binary(name: str, doc: str) -> Binary:
    """As `unary`, with two operands."""
    family, plain = Elementwise(name), on_arrays(name, 2)

    def function(
        x1: ArrayLike, x2: ArrayLike, /, out: Array | None = None, *, algo: str | None = None
    ) -> Any:
        if type(x1) is ndarray and type(x2) is ndarray:
            return family.run((None, x1, x2), plain, out, algo, (x1, x2))
        return family.apply(name, (x1, x2), out, algo)

    operands = (
        "x1, x2 : array_like\n    Broadcast together. A Python scalar takes the other's dtype."
    )
    return _publish(family, function, operands, doc)
