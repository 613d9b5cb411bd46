"""Symbolic sizes: running a planner once, and recording how its numbers follow from the shapes.

A `Symbolic` acts as the int or float that it holds. Arithmetic on it is noted, and each comparison
becomes a *guard*, which later shapes must pass with the same outcome. Planning `x[:n]` in rows of
16 bytes might leave

    guard n != 0;   r1 = n * 16;   guard r1 <= 4096;   the launch's word 9 is r1

For shapes that pass the guards, the planner would take the same branches, make the same checks and
get these very numbers. A use that cannot be followed (an index, a hash, `int`, `float`, a string)
*pins* the number: it adds a guard that it is the same again. That narrows the class, and is never
wrong. `replay.py` runs a recording.
"""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

MOST_REGISTERS = 4096
LARGEST = 2.0**52  # replay computes in float64, which is exact for integers below this

# A guard's code is the set of outcomes that pass it.
END, LESS, EQUAL, GREATER = 0, 1, 2, 4
ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, AND, OR, BIT_LENGTH = range(8, 16)
MINIMUM, MAXIMUM, EXCEEDS, CEIL_DIVIDE, REMAINDER = range(16, 21)


class Instruction(NamedTuple):
    """An operand is a register plus a constant. Register 0 holds -0.0, which changes no sum."""

    code: int
    a_register: int = 0
    a: float = -0.0
    b_register: int = 0
    b: float = -0.0


class Recording:
    """The instructions that the guards need, in their order. Nothing else is kept."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._registers = 1
        self._made: dict[Any, Symbolic] = {}  # by their formulas, so that each is computed once
        self._guards: set[Instruction] = set()

    def given(self, value: float) -> Any:
        """The next of the numbers that replay starts from."""
        x = self._made[self._registers] = Symbolic(self, value, None, self._registers)
        self._registers += 1
        return x

    def computed(self, code: int, a: Any, b: Any, value: float) -> "Symbolic":
        key = code, *(id(x) if type(x) is Symbolic else (type(x), x) for x in (a, b))
        if key not in self._made:
            self._made[key] = Symbolic(self, value, (code, a, b))
        return self._made[key]

    def operand(self, x: Any) -> tuple[int, float]:
        """Give a number's register and constant, after any instructions that compute it."""
        x = _resolved(x)
        if type(x) is not Symbolic or x.recording is not self:
            return 0, value_of(x)
        if not x.register:
            code, *operands = x.formula
            (i, a), (j, b) = map(self.operand, operands)
            if not (i or j):  # both have been pinned
                x.same = x.value
                return 0, x.value
            self._append(Instruction(code, i, a, j, b))
            x.register, self._registers = self._registers, self._registers + 1
        return x.register, -0.0

    def guard(self, outcomes: int, a: Any, b: Any) -> None:
        guard = Instruction(outcomes, *self.operand(a), *self.operand(b))
        if guard.a_register != guard.b_register and guard not in self._guards:
            self._guards.add(guard)
            self._append(guard)

    def _append(self, instruction: Instruction) -> None:
        if max(self._registers, len(self.instructions)) >= MOST_REGISTERS - 1:
            raise OverflowError("the plan takes too long to replay")
        self.instructions.append(instruction)

    def close(self) -> None:
        """Make each number a plain one, in case something has kept it."""
        for x in self._made.values():
            x.same = x.value


def _resolved(x: Any) -> Any:
    while type(x) is Symbolic and x.same is not None:
        x = x.same
    return x


def value_of(x: Any) -> Any:
    """The plain number, with no guard: only for what no plan depends on."""
    return x.value if type(x) is Symbolic else x


def pinned(x: Any) -> Any:
    """The plain number. A symbolic one must be the same in every call of the class."""
    x = _resolved(x)
    if type(x) is Symbolic:
        x.recording.guard(EQUAL, x, x.value)
        x.same = x.value
    return value_of(x)


def _binary(function: Callable[..., Any], follow: Callable[..., Any]) -> tuple[Any, Any]:
    """Make an operator's method and its reflection. `follow` is for a number that may vary."""

    def method(a: Any, b: Any) -> Any:
        a, b = _resolved(a), _resolved(b)
        if not _FOLLOWED.issuperset((type(a), type(b))):  # NumPy's scalars have their own rules
            is_number = isinstance(a, numbers.Number) and isinstance(b, numbers.Number)
            return function(pinned(a), pinned(b)) if is_number else NotImplemented
        if type(a) is not Symbolic and type(b) is not Symbolic:
            return function(a, b)
        recording = (a if type(a) is Symbolic else b).recording
        return follow(recording, a, b, function(value_of(a), value_of(b)))

    return method, lambda b, a: method(a, b)


def _arithmetic(function: Callable[..., Any], code: int, neutral: Any = None) -> tuple[Any, Any]:
    def follow(recording: Recording, a: Any, b: Any, value: Any) -> Any:
        if type(value) is not int:  # Python's `//` on floats is more than a rounded quotient
            if code > DIVIDE:
                return function(pinned(a), pinned(b))
            return recording.computed(code, a, b, value)
        for x, y in ((a, b), (b, a))[: 1 + (code in (ADD, MULTIPLY))]:
            if type(y) is not Symbolic and (y == neutral or (code, y) == (MULTIPLY, 0)):
                return x if y == neutral else 0
        return recording.computed(code, a, b, value)

    return _binary(function, follow)


def _comparison(function: Callable[..., Any], outcomes: int) -> Any:
    def follow(recording: Recording, a: Any, b: Any, holds: bool) -> bool:
        seen = outcomes if holds else (LESS | EQUAL | GREATER) ^ outcomes
        recording.guard(seen, a, b)
        if seen == EQUAL and a is not b and a.__class__ is b.__class__:
            stays, goes = sorted((a, b), key=lambda x: recording.operand(x)[0])
            if type(goes) is Symbolic:
                goes.same = stays
        return holds

    return _binary(function, follow)[0]


def _pinning(function: Callable[..., Any]) -> Any:
    return lambda *operands: function(*map(pinned, operands))


class Symbolic:
    """A number that follows from a call's extents, strides and float options."""

    __slots__ = ("formula", "recording", "register", "same", "value")
    __array_ufunc__ = None

    def __init__(self, recording: Recording, value: Any, formula: Any, register: int = 0) -> None:
        self.recording, self.value, self.formula = recording, value, formula
        self.register = register
        self.same: Any = None  # what a guard has shown it to equal

    __class__: Any = property(lambda self: type(self.value))  # for `isinstance`
    __add__, __radd__ = _arithmetic(operator.add, ADD, 0)
    __sub__, __rsub__ = _arithmetic(operator.sub, SUBTRACT, 0)
    __mul__, __rmul__ = _arithmetic(operator.mul, MULTIPLY, 1)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, DIVIDE)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, FLOOR_DIVIDE, 1)
    __mod__, __rmod__ = _arithmetic(operator.mod, REMAINDER)
    __and__, __rand__ = _arithmetic(operator.and_, AND)
    __or__, __ror__ = _arithmetic(operator.or_, OR)
    __lt__, __le__ = _comparison(operator.lt, LESS), _comparison(operator.le, LESS | EQUAL)
    __gt__, __ge__ = _comparison(operator.gt, GREATER), _comparison(operator.ge, GREATER | EQUAL)
    __eq__, __ne__ = _comparison(operator.eq, EQUAL), _comparison(operator.ne, LESS | GREATER)
    __index__, __int__, __float__ = map(_pinning, (operator.index, int, float))
    __hash__, __repr__, __format__ = map(_pinning, (hash, repr, format))
    __round__, __pow__ = _pinning(round), _pinning(pow)

    def __rpow__(self, base: Any) -> Any:
        return base ** pinned(self)

    def __rlshift__(self, x: Any) -> Any:
        return x << pinned(self)

    def __lshift__(self, bits: Any) -> Any:
        return self * (1 << bits)

    def __rshift__(self, bits: Any) -> Any:
        return self // (1 << bits)

    def __divmod__(self, divisor: Any) -> Any:
        return self // divisor, self % divisor

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        """Negate, so that `-(-n // d)`, the commonest formula of all, takes one instruction."""
        x = _resolved(self)
        code, a, b = getattr(x, "formula", None) or (END, 0, 0)
        if code == FLOOR_DIVIDE:
            return x.recording.computed(CEIL_DIVIDE, -a, b, -x.value)
        return a if code == MULTIPLY and type(b) is int and b == -1 else x * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __floor__(self) -> Any:
        return self._unary(FLOOR_DIVIDE, math.floor(self.value))

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def bit_length(self) -> int:
        return pinned(self._unary(BIT_LENGTH, self.value.bit_length()))

    def _unary(self, code: int, value: int) -> Any:
        x = _resolved(self)
        return x.recording.computed(code, x, 1, value) if type(x) is Symbolic else value


_FOLLOWED = frozenset((int, float, bool, Symbolic))


@functools.lru_cache(maxsize=256)
def as_options(shape: tuple[int, ...]) -> tuple[float, ...]:
    """Turn extents that no input has into floats, the one kind of option that varies in a class.

    `math.floor` turns each back.
    """
    return tuple(float(n) if n < LARGEST else n for n in shape)


def _unguarded(function: Callable[..., Any], code: int, a: Any, b: Any) -> Any:
    if type(a) is not Symbolic and type(b) is not Symbolic:
        return function(a, b)
    return _binary(function, lambda recording, *rest: recording.computed(code, *rest))[0](a, b)


def smaller(a: int, b: int) -> int:
    """`min` with no guard: both outcomes share a path, and if it is unused it costs nothing."""
    return _unguarded(min, MINIMUM, a, b)


def larger(a: int, b: int) -> int:
    """`max` with no guard; see `smaller`."""
    return _unguarded(max, MAXIMUM, a, b)


def exceeds(a: int, b: int) -> int:
    """`a > b` as 1 or 0, with no guard; see `smaller`."""
    return _unguarded(lambda a, b: int(a > b), EXCEEDS, a, b)


class StandIn:
    """An array without data, whose extents and strides may be symbolic."""

    __class__: Any = np.ndarray  # for `isinstance`

    def __init__(self, axes: Iterable[tuple[Any, Any]], dtype: np.dtype[Any]) -> None:
        self._axes, self.dtype, self.itemsize = tuple(axes), dtype, dtype.itemsize
        self.shape, self.strides = (tuple(axis[i] for axis in self._axes) for i in (0, 1))
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.itemsize

    def __array__(self, *_: Any, **__: Any) -> None:
        raise TypeError("a stand-in has no data")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "StandIn":
        """Add axes: each index is None or `:`."""
        items, axes = index if type(index) is tuple else (index,), iter(self._axes)
        if any(each not in (None, slice(None)) for each in items):
            raise TypeError("a stand-in takes no part of itself")
        return StandIn([*((1, 0) if x is None else next(axes) for x in items), *axes], self.dtype)

    def transpose(self, order: Sequence[int]) -> "StandIn":
        return StandIn((self._axes[axis] for axis in order), self.dtype)

    @property
    def flags(self) -> Any:
        dense, step = True, self.itemsize
        for extent, stride in reversed(self._axes):
            dense, step = dense and (stride == step or extent == 1), step * extent
        return SimpleNamespace(c_contiguous=dense or self.size == 0)
