"""Arrays and records in a kernel: loads, stores and views."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cpukernels.simt.engine.memory import Reference, from_the_end, gather, locate
from cpukernels.simt.intrinsics.arithmetic import dtype_argument
from cpukernels.simt.intrinsics.containers import Slice, integer, steps_between
from cpukernels.simt.ir.builder import Builder, Compound, Rule, constant, describe, shown
from cpukernels.simt.ir.program import Const, DType, Number
from cpukernels.simt.ir.registry import Method

_ZERO, _ONE, _NONE = constant(0), constant(1), constant(-1)


@dataclass(frozen=True)
class Array(Compound):
    dtype: DType
    buffer: Number  # its number in the program's memory
    offset: Number  # bytes; this and the rest are int64
    shape: tuple[Number, ...]
    strides: tuple[Number, ...]
    # A view such as `a[i]` may be out of bounds, which is a bug only once it is used. This is then
    # the index and the axis's length; otherwise the length is -1.
    stray: tuple[Number, Number] = (_ZERO, _NONE)

    def attribute(self, b: Builder, name: str) -> Any:
        if name in ("shape", "strides", "dtype"):
            return getattr(self, name)
        if name in ("ndim", "itemsize"):
            return len(self.shape) if name == "ndim" else self.dtype.itemsize
        if name in ("size", "nbytes"):
            unit = _ONE if name == "size" else constant(self.dtype.itemsize)
            return _product(b, [*self.shape, unit])
        if name == "T":
            return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])
        if name in ("real", "imag") and self.dtype.kind == "c":
            part = np.empty(0, self.dtype).real.dtype
            return self._inner(b, part, part.itemsize * (name == "imag"))
        if name in (self.dtype.names or ()):
            return self.item(b, name)
        methods: dict[str, Rule] = {"view": _view, "reshape": _reshape, "fill": _fill}
        methods["ravel"] = lambda b, array: _reshape(b, array, _NONE)
        return Method(methods[name], self) if name in methods else super().attribute(b, name)

    def length(self, b: Builder) -> Any:
        return self.shape[0] if self.shape else super().length(b)

    def item(self, b: Builder, index: Any) -> Any:
        index = self._field_name(index)
        if isinstance(index, str):
            field = self._field(b, index)
            return field if field.shape else field.item(b, ())
        if self._is_element(index):
            return load(b, self, index)
        return self.view_at(b, index)

    def set_item(self, b: Builder, index: Any, value: Any) -> None:
        if isinstance(index := self._field_name(index), str):
            self._field(b, index).set_item(b, (), value)
        elif self._is_element(index):
            store(b, self, index, value)
        else:
            _fill(b, self.view_at(b, index), value)

    def shown(self, group: Any, position: int) -> Any:
        """A copy, in which the elements that nothing has written are masked."""
        fields = (self.buffer, self.offset, self.shape, self.strides, self.stray[1])
        number, offset, shape, strides, stray = shown(fields, group, position)
        buffer = group.batch.buffers[number]
        if stray >= 0:
            return "<a view out of bounds>"
        if 0 in shape:
            return np.empty(shape, self.dtype)
        copy = {"shared": group.block, "local": group.lanes}.get(buffer.space)
        start = offset + (0 if copy is None else copy[position] * buffer.stride)
        values = np.ndarray(shape, self.dtype, buffer.data, start, strides).copy()
        if buffer.unset is None or self.dtype.names:
            return values
        unset = np.ndarray(shape, np.bool_, buffer.unset, start, strides).copy()
        return np.ma.masked_array(values, unset) if unset.any() else values

    def _field_name(self, index: Any) -> Any:
        """A constant index into one record stands for a field."""
        names = () if self.shape else self.dtype.names
        return names[index.value] if names and isinstance(index, Const) else index

    def _is_element(self, index: Any) -> bool:
        indices = index if isinstance(index, tuple) else (index,)
        whole = len(indices) == len(self.shape) and not self.dtype.names
        return whole and all(isinstance(each, Number) for each in indices)

    def _inner(self, b: Builder, dtype: DType, offset: int) -> "Array":
        """The part of each element that starts at this offset. It may itself be an array."""
        shape, strides = dense(dtype.shape, dtype.base.itemsize)
        moved = b.apply(operator.add, self.offset, constant(offset))
        return Array(
            dtype.base, self.buffer, moved, self.shape + shape, self.strides + strides, self.stray
        )

    def _field(self, b: Builder, name: str) -> "Array":
        if name not in (self.dtype.names or ()) or not self.dtype.fields:
            raise TypeError(f"{self.dtype} has no field {name!r}")
        dtype, offset = self.dtype.fields[name][:2]
        dtype_argument(dtype.base)
        return self._inner(b, dtype, offset)

    def view_at(self, b: Builder, index: Any) -> "Array":
        """A view. One record is an array with no axes."""
        indices = list(index) if isinstance(index, tuple) else [index]
        missing = len(self.shape) - sum(x is not None and x is not ... for x in indices)
        if missing < 0:
            raise TypeError(f"too many indices for an array of {len(self.shape)} dimensions")
        at = indices.index(...) if ... in indices else len(indices)
        indices[at : at + 1] = [Slice(None, None, None)] * missing
        axes = zip(self.shape, self.strides, strict=True)
        offset, stray, shape, strides = self.offset, self.stray, [], []
        for each in indices:
            extent, stride = (_ONE, _ZERO) if each is None else next(axes)
            if each is None or each == Slice(None, None, None):
                shape.append(extent)
                strides.append(stride)
                continue
            if isinstance(each, Slice):
                step, (low, high) = each.step or _ONE, (each.start, each.stop)
                clip = functools.partial(_clip, low is not None, high is not None)
                operands = [low or _ZERO, high or _ZERO, step, extent]
                start, length = b.compute("slice", clip, operands, [np.int64] * 2)
                shape.append(length)
                strides.append(b.apply(operator.mul, stride, step))
            else:
                start, *rest = _index(b, self.dtype, len(shape), [integer(each), extent, *stray])
                stray = (rest[0], rest[1])
            offset = b.apply(operator.add, offset, b.apply(operator.mul, start, stride))
        return Array(self.dtype, self.buffer, offset, tuple(shape), tuple(strides), stray)


def _index(b: Builder, dtype: DType, axis: int, operands: list[Number]) -> Any:
    """Where a view starts along an axis, and its `stray`."""
    if isinstance(operands[0], Const):
        return b.compute("index", functools.partial(_wrap, None, None), operands, [np.int64] * 3)
    place = (Reference("load", b.site, b.subject, dtype), axis)
    return b.emit("index", functools.partial(_wrap, place), operands, [np.int64] * 3, inert=True)


def _wrap(
    place: Any, group: Any, index: Any, extent: Any, stray_index: Any, stray_extent: Any
) -> tuple[Any, ...]:
    wrapped = at = index.astype(np.int64)
    if index.dtype.kind != "u":
        wrapped = from_the_end(place, group, at, extent) if place else at + extent * (at < 0)
    bad = (wrapped < 0) | (wrapped >= extent)
    if not np.count_nonzero(bad):
        return wrapped, stray_index, stray_extent
    return wrapped, np.where(bad, at, stray_index)[()], np.where(bad, extent, stray_extent)[()]


def _clip(has_start: bool, has_stop: bool, start: Any, stop: Any, step: Any, extent: Any) -> Any:
    """Where a slice starts, and its length."""
    back = (step < 0).astype(np.int64)

    def end(given: bool, at: Any, last: Any) -> Any:
        if not given:
            return np.where(last, extent, 0) - back
        return np.clip(np.where(at < 0, at + extent, at), -back, extent - back)

    first = end(has_start, start, back)
    return first[()], steps_between(first, end(has_stop, stop, 1 - back), step)


def _product(b: Builder, factors: Sequence[Number]) -> Any:
    return functools.reduce(functools.partial(b.apply, operator.mul), factors, _ONE)


def dense(shape: Sequence[int], itemsize: int) -> tuple[tuple[Number, ...], tuple[Number, ...]]:
    """The shape and the strides of a C-contiguous array."""
    strides = (math.prod(shape[k + 1 :]) * itemsize for k in range(len(shape)))
    return tuple(map(constant, shape)), tuple(map(constant, strides))


def access(
    b: Builder, reference: Reference, array: Array, index: Any, perform: Rule, *values: Number
) -> Any:
    """Emit `perform(access, *values)` for the lanes that are in bounds, and gather its results."""
    indices = [integer(each) for each in (index if isinstance(index, tuple) else (index,))]
    if len(indices) != len(array.shape):
        raise TypeError(f"{len(indices)} indices for an array of {len(array.shape)} dimensions")
    if reference.kind != "load":
        number = int(array.buffer.value) if isinstance(array.buffer, Const) else None
        if number is not None and b.program.memory[number].space == "constant":
            raise TypeError(f"{reference.array} is a constant array")
        b.program.written.add(number)
    fields = [array.buffer, array.offset, *array.stray, *indices, *array.shape, *array.strides]
    size, count, returns = len(fields), reference.count, reference.kind != "store"

    def run(group: Any, *args: Any) -> Any:
        found = group.batch.undefined.accesses = list(locate(reference, group, args[:size]))
        parts = [(each, perform(each, *map(each.own, args[size:]))) for each in found]
        if not returns:
            return None
        result = gather(reference, group, parts)
        return tuple(result.T) if count > 1 else result

    name = ".".join(filter(None, (reference.kind, reference.operation)))
    result = [array.dtype] * count if count > 1 else array.dtype
    return b.emit(name, run, [*fields, *values], result if returns else None, is_vector=count > 1)


def load(b: Builder, array: Array, index: Any, count: int = 1) -> Any:
    """An element, or a tuple of `count` neighbours in memory, in one access of up to 16 bytes."""
    reference = Reference("load", b.site, b.subject, array.dtype, count)
    return access(b, reference, array, index, lambda each: each.load(each.group.size))


def store(b: Builder, array: Array, index: Any, *values: Any) -> None:
    """Write an element, or several neighbours in memory, in one access of up to 16 bytes."""

    def perform(each: Any, *columns: Any) -> None:
        each.store(columns[0] if len(columns) == 1 else np.stack(columns, axis=1))

    reference = Reference("store", b.site, b.subject, array.dtype, len(values))
    access(b, reference, array, index, perform, *(b.cast(x, array.dtype) for x in values))


def _fill(b: Any, target: Array, value: Any) -> None:
    """`target[...] = value`, element by element."""
    if not target.shape and target.dtype.names:
        if not isinstance(value, Array) or value.shape or value.dtype != target.dtype:
            raise TypeError(f"cannot assign {describe(value)} to a record")
        for name in target.dtype.names:
            target.set_item(b, name, value.item(b, name))
    elif not target.shape:
        store(b, target, (), value.item(b, ()) if isinstance(value, Array) else value)
    else:
        rank = len(value.shape) if isinstance(value, Array) else int(isinstance(value, tuple))
        if rank > len(target.shape):
            raise TypeError("cannot assign an array to one with fewer dimensions")
        extent, by_item = target.shape[0], rank == len(target.shape)
        if by_item:
            given = b.apply(len, value)
            b.require(lambda x, y: (x == y) | (x == 1), [given, extent], "the shapes differ")

        def body(k: Number) -> None:
            at = b.apply(operator.mod, k, given) if by_item else None
            target.set_item(b, k, b.apply(operator.getitem, value, at) if by_item else value)

        b.repeat(extent, body)


def _view(b: Builder, array: Array, kind: Any) -> Array:
    dtype = dtype_argument(kind)
    old, new = array.dtype.itemsize, dtype.itemsize
    if old == new:
        return replace(array, dtype=dtype)
    extent, stride = array.shape[-1], array.strides[-1]
    message = f"to be viewed as {dtype}, the last axis must be contiguous and divide evenly"
    b.require(lambda n, step: (step == old) & (n * old % new == 0), [extent, stride], message)
    extent = b.compute("view", lambda n: n * old // new, [extent], np.int64)
    shape, strides = (*array.shape[:-1], extent), (*array.strides[:-1], constant(new))
    return replace(array, dtype=dtype, shape=shape, strides=strides)


def _reshape(b: Builder, array: Array, *sizes: Any) -> Array:
    given = sizes[0] if isinstance(sizes[0], tuple) else sizes
    shape = [b.cast(integer(each), np.int64) for each in given]
    size, asked, itemsize = _product(b, array.shape), _product(b, shape), array.dtype.itemsize

    def infer(n: Any, have: Any, want: Any) -> Any:
        return np.where(n == -1, have // -want, n)[()]

    shape = [b.compute("reshape", infer, [each, size, asked], np.int64) for each in shape]
    message = "reshape needs a C-contiguous array and a shape of the same size"
    b.require(operator.eq, [size, _product(b, shape)], message)
    for k, (extent, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
        packed = _product(b, [*array.shape[k + 1 :], constant(itemsize)])
        b.require(lambda n, x, y: (n <= 1) | (x == y), [extent, stride, packed], message)
    strides = (_product(b, [*shape[k + 1 :], constant(itemsize)]) for k in range(len(shape)))
    return replace(array, shape=tuple(shape), strides=tuple(strides))
