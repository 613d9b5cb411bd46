"""Checks of an operator's scalar arguments.

Each gives a plain Python value, since dispatch remembers a call by its options, and as keys
`1 == 1.0 == True`.
"""

import functools
import math
import numbers
import operator
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from cpukernels.runtime.arrays import element_of

T = TypeVar("T")

_SCALARS = frozenset({int, bool, float, str, type(None)})


def whole_number(op: str, name: str, value: Any, expected: str = "an integer") -> int:
    """`value` as an int. A bool is refused, as NumPy refuses it for an axis."""
    if type(value) is int:
        return value
    try:
        if not isinstance(value, bool | np.bool_):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{op}: {name} must be {expected}, got {reprlib.repr(value)}")


def whole_between(op: str, name: str, value: Any, low: int, high: float = math.inf) -> int:
    """An integer within limits, both included."""
    number = whole_number(op, name, value)
    if not low <= number <= high:
        expected = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
        shown = number if number.bit_length() < 128 else "a huge number"
        raise ValueError(f"{op}: {name} must be {expected}, got {shown}")
    return number


def real_number(op: str, name: str, value: Any) -> float:
    """A finite float, from a Python or NumPy number or an array without axes."""
    if type(value) is not float:
        number = value[()] if isinstance(value, np.ndarray) else value
        is_numpys = isinstance(number, np.generic) and element_of(number.dtype)
        if isinstance(number, bool | np.bool_) or not (
            is_numpys or isinstance(number, numbers.Real)
        ):
            raise TypeError(f"{op}: {name} must be a real number, got {reprlib.repr(value)}")
        too_long = isinstance(number, int) and number.bit_length() > 1023
        value = math.inf if too_long else float(number)
    if not math.isfinite(value):
        raise ValueError(f"{op}: {name} must be finite, got {value}")
    return value


def flag(op: str, name: str, value: Any) -> bool:
    """True or False, or 1 or 0. Other objects have a truth value too, but are likely a mistake."""
    if value is True or value is False:
        return value
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{op}: {name} must be True or False, got a {type(value).__name__}")
    return bool(value)


def checked_axis(op: str, axis: int, ndim: int) -> int:
    """The axis, counted from the front."""
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim, op)
    return axis % ndim


def remembered(check: Callable[..., T]) -> Callable[..., T]:
    """Skip a check of options that has passed before, since it takes longer than a small call.

    The cache tells 2 from 2.0 and 1 from True, but not within a tuple, so only some may use it.
    """
    cached = functools.lru_cache(maxsize=256, typed=True)(check)

    def checked(*options: Any) -> T:
        if _SCALARS.issuperset(map(type, options)):  # the usual case, with no loop in Python
            return cached(*options)
        for x in options:
            if type(x) not in _SCALARS and not (type(x) is tuple and {*map(type, x)} == {int}):
                return check(*options)
        return cached(*options)

    return checked
