"""Attributes, tuples, slices and what a `for` loop runs over: anything with a length and items."""

import enum
import functools
import operator
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from cpukernels.simt.intrinsics.arithmetic import number_attribute, select
from cpukernels.simt.ir import promotion
from cpukernels.simt.ir.builder import Builder, Compound, constant, describe, dtypes_of, known
from cpukernels.simt.ir.program import Const, Number
from cpukernels.simt.ir.registry import implements


@implements(getattr)
def _attribute(b: Builder, owner: Any, name: str) -> Any:
    if isinstance(owner, Compound):
        return owner.attribute(b, name)
    if isinstance(owner, Number):
        return number_attribute(b, owner, name)
    if name == "type" and promotion.as_dtype(owner) is not None:
        return owner
    return getattr(owner, name)


@dataclass(frozen=True)
class Slice(Compound):
    start: Any
    stop: Any
    step: Any


@implements(slice)
def _slice(b: Builder, *parts: Any) -> Slice:
    start, stop, step = (None, *parts, None) if len(parts) == 1 else (*parts, None)[:3]
    return Slice(*(x if x is None else b.cast(integer(x), np.int64) for x in (start, stop, step)))


def integer(value: Any) -> Number:
    if not isinstance(value, Number) or value.dtype.kind not in "iub":
        raise TypeError(f"an index must be an integer, not {describe(value)}")
    return value


@implements(len)
def _length(b: Builder, sequence: Any) -> Any:
    if isinstance(sequence, Compound):
        return sequence.length(b)
    if not isinstance(sequence, tuple | str):
        raise TypeError(f"{describe(sequence)} has no length in a kernel")
    return constant(len(sequence))


@implements(operator.getitem)
def _item(b: Builder, owner: Any, index: Any) -> Any:
    if isinstance(owner, Compound):
        return owner.item(b, index)
    if isinstance(owner, enum.EnumMeta):
        return constant(owner[index].value)
    if not isinstance(owner, tuple):
        raise TypeError(f"{describe(owner)} cannot be indexed in a kernel")
    if isinstance(index, Slice):
        return owner[slice(*known((index.start, index.stop, index.step), "a tuple's slice"))]
    if isinstance(integer(index), Const):
        return owner[int(index.value)]
    size, site, name = len(owner), b.site, b.subject

    def wrap(group: Any, at: Any) -> Any:
        if (bad := group.spread((at < -size) | (at >= size))).any():
            first = int(group.spread(at)[bad.argmax()])
            message = f"reads {name}[{first}], outside a tuple of {size}"
            threads = group.batch.first_thread + group.lanes[bad]
            launch = group.batch.launch
            launch.find("out_of_bounds", site, message, threads, array=name, index=(first,))
        return at % size

    at, result = b.emit("wrap", wrap, [b.cast(index, np.int64)], np.int64), owner[0]
    for k in range(1, size):
        result = select(b, b.apply(operator.eq, at, constant(k)), owner[k], result)
    return result


@implements(operator.setitem)
def _set_item(b: Builder, owner: Any, index: Any, value: Any) -> None:
    if not isinstance(owner, Compound):
        raise TypeError(f"{describe(owner)} cannot be assigned to in a kernel")
    owner.set_item(b, index, value)


@implements(tuple)
def _tuple(b: Builder, items: Any) -> tuple[Any, ...]:
    if not isinstance(items, tuple):
        raise TypeError(f"expected a tuple, got {describe(items)}")
    return tuple(items)


@implements(operator.contains)
def _contains(b: Builder, items: Any, value: Any) -> Any:
    tests = (b.apply(operator.eq, each, value) for each in _tuple(b, items))
    return functools.reduce(functools.partial(b.apply, operator.or_), tests, constant(False))


@implements(sum)
def _sum(b: Builder, items: Any, start: Any = None) -> Any:
    add = functools.partial(b.apply, operator.add)
    return functools.reduce(add, _tuple(b, items), start or constant(0))


@implements(numba.literal_unroll, numba.literally)
def _unchanged(b: Builder, value: Any) -> Any:
    return value


def steps_between(start: Any, stop: Any, step: Any) -> Any:
    """The length of a range. It is 0 for a step of 0."""
    if not step.ndim and step == 1:
        return np.where(stop > start, stop - start, 0).astype(np.int64)[()]
    low, high = np.where(step > 0, start, stop), np.where(step > 0, stop, start)
    count = (high - low - 1).astype(np.uint64) // np.abs(step).astype(np.uint64) + 1
    return np.where((high > low) & (step != 0), count, 0).astype(np.int64)[()]


@dataclass(frozen=True)
class Range(Compound):
    start: Number
    stop: Number
    step: Number

    def attribute(self, b: Builder, name: str) -> Any:
        return vars(self)[name] if name in vars(self) else super().attribute(b, name)

    def length(self, b: Builder) -> Any:
        wide = np.uint64 if self.start.dtype == np.uint64 else np.int64
        parts = [b.cast(each, wide) for each in (self.start, self.stop, self.step)]
        return b.compute("len", steps_between, parts, np.int64)

    def item(self, b: Builder, index: Any) -> Any:
        dtype = self.start.dtype
        parts = [self.start, self.step, b.cast(integer(index), dtype)]
        return b.compute("next", lambda start, step, k: start + step * k, parts, dtype)


@implements(range, numba.prange)
def _range(b: Builder, *args: Any) -> Range:
    cases = ",".join(" ".join([each] * (len(args) + 1)) for each in ("i4", "i8", "u8"))
    signature = promotion.best_signature(cases, *dtypes_of(*args))
    if signature is None or not 1 <= len(args) <= 3:
        raise TypeError(f"range does not take {describe(args)}")
    if len(args) == 3 and isinstance(args[2], Const) and args[2].value == 0:
        raise ValueError("the step of a range must not be zero")
    parts = (constant(0), *args, constant(1)) if len(args) == 1 else (*args, constant(1))[:3]
    return Range(*(b.cast(each, signature[0]) for each in parts))


@dataclass(frozen=True)
class Zip(Compound):
    sequences: tuple[Any, ...]

    def length(self, b: Builder) -> Any:
        return b.apply(min, tuple(b.apply(len, each) for each in self.sequences))

    def item(self, b: Builder, index: Any) -> Any:
        return tuple(b.apply(operator.getitem, each, index) for each in self.sequences)


@implements(zip)
def _zip(b: Builder, *sequences: Any) -> Zip:
    return Zip(sequences)


@implements(enumerate)
def _enumerate(b: Builder, sequence: Any, start: Any = None) -> Zip:
    first = b.cast(integer(start or constant(0)), np.int64)
    stop = b.apply(operator.add, first, b.apply(len, sequence))
    return Zip((Range(first, stop, constant(1)), sequence))
