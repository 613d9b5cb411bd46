"""A launch's arguments. An array becomes a pointer to its first element, and keeps its strides.

The n-th array's pointer is n * SPACING, so a pointer tells which array it was derived from.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpukernels.simt.cuda.arrays import DeviceNDArray
from cpukernels.simt.engine.buffer import Buffer
from cpukernels.simt.ir.builder import Builder
from cpukernels.simt.ir.program import Allocation, Var
from cpukernels.simt.tile import dtypes
from cpukernels.simt.tile.tensor import Tensor

SPACING = 1_000_000_007 << 20  # not a round number, so that no stray offset hits another array
_ALIGNMENT = 128  # bytes, of an allocation


def _extent(array: Any) -> tuple[int, int]:
    """The first byte of an array and the one after its last, counted from its first element."""
    reach = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(each, 0) for each in reach), sum(max(each, 0) for each in reach)
    return (low, high + array.dtype.itemsize) if array.size else (0, 0)


class Region:
    """The bytes of a buffer that belong to one argument."""

    def __init__(self, name: str, array: Any, buffer: Buffer, start: int) -> None:
        self.name, self.array, self.buffer, self.start = name, array, buffer, start
        self.low, self.high = (start + each for each in _extent(array))
        self.gaps: Any = None  # for each byte, whether it lies between the elements of a view
        if not (array.flags["C_CONTIGUOUS"] or array.flags["F_CONTIGUOUS"]):
            self.gaps = np.ones(len(buffer.data), bool)
            self.view(self.gaps, f"u{array.dtype.itemsize}")[...] = 0

    def view(self, data: Any, dtype: Any) -> Any:
        return np.ndarray(self.array.shape, dtype, data, self.start, self.array.strides)

    def excludes(self, address: Any, size: int) -> Any:
        outside = (address < self.low) | (address > self.high - size) | (address & size - 1 != 0)
        if self.gaps is not None:
            outside |= self.gaps.take(address, mode="clip")
        return outside

    def __str__(self) -> str:
        strides = tuple(each // self.array.dtype.itemsize for each in self.array.strides)
        return f"an array of shape {self.array.shape} and strides {strides}"


def upload(arrays: list[tuple[str, Any]]) -> list[Region]:
    """Copy host arrays to the device. Those that overlap share a buffer, as on the host."""
    spans = sorted(
        (*(array.ctypes.data + each for each in _extent(array)), number)
        for number, (_, array) in enumerate(arrays)
        if isinstance(array, np.ndarray)
    )
    places = {k: x.gpu_data for k, (_, x) in enumerate(arrays) if isinstance(x, DeviceNDArray)}
    while spans:
        low, high, number = spans.pop(0)
        members, owner = [number], arrays[number][1]
        while spans and spans[0][0] < high:
            _, end, number = spans.pop(0)
            members, high = [*members, number], max(high, end)
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        low -= (low - (owner.ctypes.data & -8)) % _ALIGNMENT  # a slice keeps its misalignment
        buffer = Buffer("global", high - low)
        buffer.unset = None
        places |= {k: (buffer, arrays[k][1].ctypes.data - low) for k in members}
    regions = [Region(name, array, *places[k]) for k, (name, array) in enumerate(arrays)]
    for each in regions:
        if isinstance(each.array, np.ndarray):
            each.view(each.buffer.data, each.array.dtype)[...] = each.array
    return regions


def download(region: Region) -> None:
    if isinstance(region.array, np.ndarray):
        region.array[...] = region.view(region.buffer.data, region.array.dtype)
    region.buffer.settle()


class Static(NamedTuple):
    """A constexpr. Its spelling tells 1 from 1.0 and True, which are equal as keys."""

    value: Any
    spelling: str


@dataclass
class Arguments:
    """Takes arguments apart into types, which choose the program, and values, which it runs on."""

    values: list[Any]
    arrays: list[tuple[str, Any]]

    def take(self, name: str, value: Any, annotation: Any) -> Any:
        """The argument's type: a dtype, a `Static`, or a tuple of types."""
        spelled = annotation.rpartition(".")[2] if isinstance(annotation, str) else None
        fixed = annotation is dtypes.constexpr or spelled == "constexpr"
        fixed |= isinstance(value, dtypes.constexpr | dtypes.dtype | str | None) or callable(value)
        value = dtypes.unwrap(value)
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, tuple) or (fixed and isinstance(value, list)):
            each = dtypes.constexpr if fixed else None
            return tuple(self.take(f"{name}[{k}]", item, each) for k, item in enumerate(value))
        if fixed:
            if type(value).__hash__ is None:
                raise TypeError(f"{name} is a constexpr, and cannot be a {type(value).__name__}")
            return Static(value, repr(value))
        if isinstance(value, int | float):
            return self._number(name, value, getattr(dtypes, spelled or "", annotation))
        return self._array(name, value.detach().numpy() if hasattr(value, "data_ptr") else value)

    def _number(self, name: str, value: Any, kind: Any) -> dtypes.dtype:
        if not isinstance(kind, dtypes.dtype):
            kind = dtypes.float32 if isinstance(value, float) else dtypes.literal_type(value)
            kind = dtypes.int64 if kind == dtypes.uint32 else kind
        if not kind.is_floating() and not (isinstance(value, int) and kind.holds(value)):
            raise ValueError(f"{name} is {value}, which is not a value of {kind}")
        with np.errstate(all="ignore"):
            self.values.append(kind.round(value))
        return kind

    def _array(self, name: str, array: Any) -> dtypes.dtype:
        if not isinstance(array, np.ndarray | DeviceNDArray) or np.ma.isMaskedArray(array):
            raise TypeError(f"{name} is a {type(array).__name__}: expected an array or a number")
        if array.dtype not in dtypes.BY_NUMPY:
            raise TypeError(f"{name} holds {array.dtype}, which the tile language does not have")
        if isinstance(array, np.ndarray) and not array.flags.aligned:
            raise ValueError(f"{name} is not aligned to the size of its elements")
        self.values.append(np.int64(len(self.arrays) * SPACING))
        self.arrays.append((name, array))
        return dtypes.pointer_type(dtypes.BY_NUMPY[array.dtype])


def parameter(b: Builder, kind: Any, pointers: list[Var]) -> Any:
    """What a parameter of this type is inside the kernel, in the order of `Arguments.values`."""
    if isinstance(kind, Static):
        return kind.value
    if isinstance(kind, tuple):
        return tuple(parameter(b, each, pointers) for each in kind)
    b.program.parameters.append(number := Var(kind.held))
    if kind.is_ptr():
        b.allocate(number, Allocation("global"))
        pointers.append(number)
    return Tensor(kind, number)
