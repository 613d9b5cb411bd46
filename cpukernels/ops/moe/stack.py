"""One weight for each group: a 3-D array or `Quantized`, or a list of weights. None is copied."""

from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from cpukernels.formats.quantized import Quantized
from cpukernels.loops.matrix import Operand, operand
from cpukernels.ops.matmul.quantized.weights import TABLE, WIDTH, QuantizedLayout, table_of
from cpukernels.ops.matmul.weights import PackedLinear, PackedQuantized
from cpukernels.runtime.arrays import Array, intake
from cpukernels.runtime.dtypes import common_dtype, float_element
from cpukernels.simd import ELEMENTS

_describe = attrgetter("__class__", "shape", "strides", "dtype")
_CODED = {Quantized, PackedQuantized}
_panels, _shape = attrgetter("panels"), attrgetter("shape")


class Weights(NamedTuple):
    """An argument as dispatch sees it: a list goes by its first array and its arrays' ids."""

    array: Array
    ids: Array | None = None
    packed: Any = None  # the shape of panels, or the `QuantizedLayout` of a table
    listed: Any = ()  # keeps the arrays alive

    @property
    def layout(self) -> tuple[Any, ...]:
        """Of one weight."""
        return self.array.dtype, self.array.strides[-2:], self.packed


def _are_alike(arrays: list[Any]) -> bool:
    first = arrays[0]
    if not isinstance(first, np.ndarray) or hasattr(first, "mask") or not first.dtype.isnative:
        return False
    return set(map(type, arrays)) == {type(first)} and len(set(map(_describe, arrays))) == 1


def _listed_tables(op: str, name: str, given: Any) -> Weights:
    coded = (x for x in given if type(x) in _CODED)
    pairs = (table_of(op, name, x) if type(x) is Quantized else (x.table, x.coding) for x in coded)
    tables, codings = zip(*pairs, strict=True)
    if len(tables) < len(given) or len(set(codings)) > 1:
        expected = "one format and shape, with scales alike, and all packed or none"
        raise ValueError(f"{op}: {name} mixes kinds of quantised weights, expected {expected}")
    return Weights(tables[0], np.fromiter(map(id, tables), np.int64), codings[0], list(given))


def as_weights(op: str, name: str, given: Any, out: Any) -> Weights:
    """A list is copied only if its weights differ in strides or packing, or overlap `out`."""
    if type(given) is Quantized:
        table, coding = table_of(op, name, given, ndim=3)
        return Weights(table, None, coding)
    if not isinstance(given, list | tuple):
        return Weights(intake(given, op, any_strides=True))
    if not given:
        raise ValueError(f"{op}: {name} is empty, expected a weight for each group")
    arrays, packed, kinds_given = list(given), None, set(map(type, given))
    if kinds_given & _CODED:
        return _listed_tables(op, name, given)
    if kinds_given == {PackedLinear} and len(set(map(_shape, given))) == 1:
        arrays, packed = list(map(_panels, given)), given[0].shape
    checked = isinstance(out, np.ndarray) and not packed
    if not _are_alike(arrays) or (checked and any(map(np.may_share_memory, arrays, repeat(out)))):
        arrays, packed = [intake(each, op).copy() for each in given], None
        kinds = sorted({f"{each.shape} {each.dtype}" for each in arrays})
        if len(kinds) > 1:
            raise ValueError(f"{op}: {name} mixes {kinds[0]} and {kinds[1]}, expected one kind")
    return Weights(arrays[0], np.fromiter(map(id, arrays), np.int64, len(arrays)), packed, arrays)


class Stack(NamedTuple):
    """The weights without their data. Each is n by k, and `b` is its transpose."""

    groups: int
    n: int
    k: int
    b: Operand
    panel: int  # `nr`, if they are packed
    group_stride: int | None  # None for a list
    coding: QuantizedLayout | None = None  # if they are quantised

    @property
    def nbytes(self) -> int:
        """Of one weight."""
        return self.coding.nbytes if self.coding else self.n * self.k * self.b.size


def stack_of(op: str, name: str, array: Array, ids: Array | None, packed: Any) -> Stack:
    """Check the fields of a `Weights`."""
    if isinstance(packed, QuantizedLayout):
        count, stride = (len(array), array.strides[0]) if ids is None else (len(ids), None)
        return Stack(count, packed.shape[-2], packed.shape[-1], TABLE, WIDTH, stride, packed)
    element = float_element(op, name, array)
    shape = array.shape if ids is None else (len(ids), *(packed or array.shape))
    if len(shape) != 3:
        raise ValueError(f"{op}: {name} has shape {shape}, expected (groups, out, in)")
    groups, n, k = shape
    if packed:  # see `multiply_tiles` for the strides of panels
        nr, size = array.shape[2], array.itemsize
        return Stack(groups, n, k, Operand(element, nr * size, k * size), nr, None)
    b = operand(element, k, n, array.strides[-1], array.strides[-2])
    return Stack(groups, n, k, b, 0, array.strides[0] if ids is None else None)


def common_type(op: str, **arrays: Array | None) -> tuple[np.dtype[Any], str]:
    """The result's dtype, by the rule of `linear`, and the element to compute in."""
    dtype = common_dtype(op, **arrays)
    return dtype, ELEMENTS[dtype.name].register


def result_type(
    op: str, stacks: dict[str, tuple[Array, Stack]], x: Array, **others: Array | None
) -> tuple[np.dtype[Any], str]:
    """`common_type`, in which a quantised weight has no say. With one, sums are float32."""
    dense = {name: array for name, (array, stack) in stacks.items() if not stack.coding}
    if len(dense) == len(stacks):
        return common_type(op, x=x, **dense, **others)
    stand_in = np.empty(0, np.float32) if x.dtype.kind in "biu" else None
    return common_type(op, x=x, **dense, **others, quantised=stand_in)[0], "float32"
