"""Emitting typed instructions, and merging values where paths join."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cpukernels.simt.ir import promotion
from cpukernels.simt.ir.program import (
    Allocation,
    Block,
    Const,
    DType,
    Instruction,
    Number,
    Program,
    Site,
    Var,
)

Rule = Callable[..., Any]


class Compound:
    """Base of the frozen dataclasses that lowering takes apart, such as an array or a range.

    Where paths join, fields that hold numbers are merged and the others must be equal.
    """

    def attribute(self, b: Builder, name: str) -> Any:
        raise TypeError(f"{describe(self)} has no attribute {name!r} in a kernel")

    def call(self, b: Builder, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{describe(self)} cannot be called")

    def length(self, b: Builder) -> Any:
        raise TypeError(f"{describe(self)} has no length")

    def item(self, b: Builder, index: Any) -> Any:
        raise TypeError(f"{describe(self)} cannot be indexed")

    def set_item(self, b: Builder, index: Any, value: Any) -> None:
        raise TypeError(f"{describe(self)} cannot be assigned to")

    def shown(self, group: Any, position: int) -> Any:
        """What `print` and the debugger show of it, for one lane of a group."""
        fields = (f"{key}={shown(x, group, position)}" for key, x in vars(self).items())
        return f"{describe(self)}({', '.join(fields)})"


@dataclasses.dataclass(frozen=True)
class Optional(Compound):
    """A value that is None in some lanes. Whatever needs the value checks that it is there."""

    is_present: Number
    value: Any


def shown(value: Any, group: Any, position: int) -> Any:
    """One lane's value as a Python object."""
    if isinstance(value, Number):
        return group[value][position] if group[value].ndim else group[value]
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([shown(each, group, position) for each in value])
    if isinstance(value, Optional):
        is_present = shown(value.is_present, group, position)
        return shown(value.value, group, position) if is_present else None
    return value.shown(group, position) if isinstance(value, Compound) else value


def numbers_in(value: Any) -> list[Number]:
    if isinstance(value, Compound):
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        return [number for each in value for number in numbers_in(each)]
    return [value] if isinstance(value, Number) else []


def describe(value: Any) -> str:
    """A value's type, for messages."""
    if isinstance(value, Number):
        return value.type_name
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, Compound):
        return type(value).__name__.strip("_").lower()
    return getattr(value, "__name__", None) or repr(value)


def constant(value: Any) -> Const:
    """A Python or NumPy number, with the type that Numba gives it."""
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError(f"{value} does not fit in 64 bits")
    return Const(np.asarray(value).flat[0])


def known(value: Any, what: str) -> Any:
    """The Python value of something that must be known before the kernel runs."""
    if isinstance(value, tuple):
        return tuple(known(each, what) for each in value)
    if isinstance(value, Var | Compound):
        raise TypeError(f"{what} must be a constant, not a run-time {describe(value)}")
    return value.value.item() if isinstance(value, Const) else value


def dtypes_of(*values: Any) -> tuple[DType, ...]:
    if not all(isinstance(each, Number) for each in values):
        raise TypeError(f"expected numbers, got {', '.join(map(describe, values))}")
    return tuple(each.dtype for each in values)


def convert(value: Any, dtype: DType) -> Any:
    """A cast as the GPU does it: a float saturates, at the ends of 16 bits for an 8-bit integer."""
    if value.dtype in promotion.NARROW:
        value = value.astype(np.float32)
    if dtype == promotion.BFLOAT16 and value.dtype != np.float32:
        # ml_dtypes goes by way of float32. An odd last bit there keeps it from rounding twice.
        near = value.astype(np.float32)
        nudge = (near != value) & (near.view(np.int32) & 1 == 0)
        away = np.where(value > near, np.float32(np.inf), np.float32(-np.inf))
        value = np.where(nudge, np.nextafter(near, away), near)[()]
    if value.dtype.kind != "f" or dtype.kind not in "iu":
        return value.astype(dtype)
    limits = np.iinfo(f"{dtype.kind}{max(dtype.itemsize, 2)}")
    wide = value.astype(np.float64)
    inside = (wide > limits.min) & (wide < limits.max)
    result = wide.astype(limits.dtype)
    if not inside.all():
        low, high = np.array([limits.min, limits.max], limits.dtype)
        nan = limits.dtype.type(0)
        if limits.bits == 64 or value.dtype == np.float64:
            nan = np.uint64(1 << limits.bits - 1).astype(limits.dtype)
        result = np.select([inside, wide > 0, wide <= 0], [result, high, low], nan)[()]
    return result.astype(dtype)


def zip_numbers(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function to the numbers that stand at the same place in values of one structure."""
    first = values[0]
    if all(isinstance(each, Number) for each in values):
        return function(*values)
    if all(isinstance(each, tuple) and len(each) == len(first) for each in values):
        items = [zip_numbers(function, *column) for column in zip(*values, strict=True)]
        return getattr(first, "_make", tuple)(items)
    if all(type(each) is type(first) for each in values):
        if isinstance(first, Compound):
            fields = {
                name: zip_numbers(function, *(getattr(each, name) for each in values))
                for name in vars(first)
            }
            vars(made := object.__new__(type(first))).update(fields)
            return made
        if all(each is first or each == first for each in values):
            return first
    raise TypeError(f"{' and '.join(map(describe, values))} have no common type")


class Builder:
    """What a rule works with."""

    site: Site  # of what is being lowered
    subject = ""  # the source text of what is being indexed, to name an array in findings

    def __init__(self, function: Any, rules: Mapping[Any, Rule]) -> None:
        self.program, self.rules = Program(function), rules
        self.block = self.start(Block())
        self._allocations: dict[Any, int] = {}
        self.occurrence: Any = None  # tells one call in the source from another

    def start(self, block: Block) -> Block:
        block.position = len(self.program.blocks)
        self.program.blocks.append(block)
        self.block = block
        return block

    def apply(self, function: Any, *args: Any) -> Any:
        """Lower a call of something that has a rule, such as `operator.add`."""
        if function in (operator.eq, operator.ne) and Optional in map(type, args) and None in args:
            function = operator.is_ if function is operator.eq else operator.is_not
        if function not in (operator.is_, operator.is_not, operator.not_, bool):
            args = tuple(map(self.present, args))
        return self.rules[function](self, *args)

    def present(self, value: Any) -> Any:
        """A value, which must not be None here even if it may be elsewhere."""
        if not isinstance(value, Optional):
            return value
        self.require(lambda x: x, [value.is_present], "a value is None where a number is needed")
        return value.value

    def emit(
        self, name: str, run: Rule, args: Sequence[Number], result: Any = None, **options: Any
    ) -> Any:
        """Emit `run(group, *args)`. `result` is a dtype or a Var, a list of them, or None.

        The options are fields of `Instruction`. `run` returns a tuple for two results or more.
        """
        kinds = [] if result is None else result if isinstance(result, list) else [result]
        targets = tuple(each if isinstance(each, Var) else Var(each) for each in kinds)
        step = Instruction(name, run, tuple(args), targets, self.site, **options)
        if step.scope:
            self.block.barrier = step
            self.block.successors = (Block(),)
            self.start(self.block.successors[0])
        else:
            self.block.instructions.append(step)
        return targets if isinstance(result, list) else targets[0] if targets else None

    def compute(
        self,
        name: str,
        function: Rule,
        args: Sequence[Number],
        result: Any,
        flops: int = 0,
        spread: Rule | None = None,
    ) -> Any:
        """Emit `function(*args)`, which has no effect. On constants it is evaluated now.

        `spread(args, marks)` tells which results are undefined, unless that goes elementwise.
        """
        values = [each.value for each in args if isinstance(each, Const)]
        if len(values) < len(args) or isinstance(result, Var):
            marks = spread and (lambda group, args, marks: spread(args, marks))
            return self.emit(name, function, args, result, pure=True, flops=flops, spread=marks)
        with np.errstate(all="ignore"):
            folded = function(*values)
        return tuple(map(Const, folded)) if isinstance(result, list) else Const(folded)

    def cast(self, value: Any, dtype: Any) -> Any:
        dtype, value = np.dtype(dtype), self.present(value)
        if not isinstance(value, Number) or (value.dtype.kind == "c" and dtype.kind not in "cb"):
            raise TypeError(f"cannot convert {describe(value)} to {dtype}")
        if value.dtype == dtype:
            return value
        result = Var(dtype, value.shape) if value.shape else dtype
        return self.compute("cast", functools.partial(convert, dtype=dtype), [value], result)

    def overloaded(self, name: str, function: Rule, cases: str, *args: Any, flops: int = 0) -> Any:
        """`compute` with the best of several signatures: see `promotion.best_signature`."""
        signature = promotion.best_signature(cases, *dtypes_of(*args))
        if signature is None:
            raise TypeError(f"{name} does not take {describe(args)}")
        operands = list(map(self.cast, args, signature[1:]))
        return self.compute(name, function, operands, signature[0], flops)

    def require(self, test: Rule, args: Sequence[Number], message: str) -> None:
        """Raise ValueError from the launch unless `test(*args)` holds in every lane."""
        site = self.site

        def run(group: Any, *values: Any) -> None:
            if np.count_nonzero(~test(*values)):
                raise ValueError(f"{site.file}:{site.line}: {message}\n    {site.text}")

        self.emit("require", run, args)

    def allocate(self, key: Any, allocation: Allocation) -> Const:
        """The number of the memory that `key` names."""
        if key not in self._allocations:
            self._allocations[key] = len(self.program.memory)
            self.program.memory.append(allocation)
        return constant(self._allocations[key])

    def move(self, block: Block, pairs: Sequence[tuple[Var, Number]]) -> None:
        """At the end of a block, give all these variables their values at once."""
        current, self.block = self.block, block
        targets = {target for target, _ in pairs}
        sources = [self.cast(source, target.dtype) for target, source in pairs]
        sources = [
            self._copy(each, Var(each.dtype, each.shape)) if each in targets else each
            for each in sources
        ]
        for (target, _), source in zip(pairs, sources, strict=True):
            self._copy(source, target)
        self.block = current

    def _copy(self, source: Number, target: Var) -> Var:
        if isinstance(source, Const) and target.shape:  # a tile always has an axis of lanes
            shape, value = target.shape, source.value
            return self.emit(
                "fill", lambda g: np.full((g.size, *shape), value), [], target, inert=True
            )
        return self.emit("move", lambda value: value, [source], target, pure=True)


@dataclasses.dataclass(frozen=True)
class Conflict:
    """A variable with values of no common type. That is an error only if it is read."""

    reason: str


def variable_for(*numbers: Number) -> Var:
    """A new variable that can hold any of these."""
    if len({each.shape for each in numbers}) > 1:
        raise TypeError(f"{' and '.join(map(describe, numbers))} have no common type")
    return Var(promotion.unify(*(each.dtype for each in numbers)), numbers[0].shape)


def same_number(first: Number, second: Number) -> bool:
    if isinstance(first, Const) and isinstance(second, Const):
        return first.dtype == second.dtype and first.value.tobytes() == second.value.tobytes()
    return first is second
