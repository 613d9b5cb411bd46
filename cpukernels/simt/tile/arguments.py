"""A launch's arguments. An array becomes a pointer to its first element, and keeps its strides.

The n-th array's pointer is n * SPACING, so a pointer tells which array it was derived from. Only a
cast turns it into a real address, or back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpukernels.simt.cuda.arrays import DeviceNDArray, as_cuda_array, device_array, is_cuda_array
from cpukernels.simt.cuda.borrowing import Addresses, is_tensor, numpy_dtype
from cpukernels.simt.engine.buffer import Buffer
from cpukernels.simt.tile import dtypes

SPACING = 1_000_000_007 << 20  # not a round number, so that no stray offset hits another array
_ALIGNMENT = 128  # bytes, of an allocation


@dataclass
class TensorDescriptor:
    """A descriptor that the host makes, to pass to a kernel."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"

    @staticmethod
    def from_tensor(
        tensor: Any, block_shape: Sequence[int], padding: str = "zero"
    ) -> "TensorDescriptor":
        array = tensor.base if isinstance(tensor, TensorWrapper) else tensor
        array = as_cuda_array(array) if is_tensor(array) else array
        strides = [each // array.dtype.itemsize for each in array.strides]
        return TensorDescriptor(tensor, array.shape, strides, block_shape, padding)


@dataclass
class TensorWrapper:
    """An array whose bytes a kernel is to take as elements of another type."""

    base: Any
    dtype: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("base"), name)


def reinterpret(tensor: Any, dtype: Any) -> TensorWrapper:
    return TensorWrapper(tensor.base if isinstance(tensor, TensorWrapper) else tensor, dtype)


def _extent(array: Any) -> tuple[int, int]:
    """The first byte of an array and the one after its last, counted from its first element."""
    reach = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(each, 0) for each in reach), sum(max(each, 0) for each in reach)
    return (low, high + array.dtype.itemsize) if array.size else (0, 0)


def _is_dense(array: Any) -> bool:
    """Whether an array has no gaps, in whatever order its axes lie."""
    covered = array.dtype.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride > covered:
            return False
        covered += stride * (size - 1)
    return True


class Region:
    """The bytes of a buffer that belong to one argument."""

    def __init__(self, name: str, array: Any, buffer: Buffer, start: int) -> None:
        self.name, self.array, self.buffer, self.start = name, array, buffer, start
        self.low, self.high = (start + each for each in _extent(array))
        self.gaps: Any = None  # for each byte, whether it lies between the elements of a view
        if not _is_dense(array) and array.size:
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


class Regions(list[Region]):
    """A launch's arrays: its arguments, and then those that it finds by their addresses."""

    def __init__(self, arrays: list[tuple[str, Any]]) -> None:
        super().__init__(_upload(arrays))
        self.found: Callable[[Region], object] = lambda region: None
        self._addresses, self._numbers = Addresses(), dict[Buffer | None, int]()

    def numbers_of(self, pointers: Any) -> Any:
        return np.clip((pointers + SPACING // 2) // SPACING, 0, len(self) - 1)

    def addresses_of(self, pointers: Any) -> Any:
        starts = [x.buffer.data.ctypes.data + x.start if x.buffer.nbytes else 0 for x in self]
        numbers = self.numbers_of(pointers)
        return pointers - numbers * SPACING + np.array(starts)[numbers]

    def pointers_to(self, addresses: Any) -> Any:
        distinct, places = np.unique(addresses.astype(np.int64), return_inverse=True)
        pointers = np.array(list(map(self._pointer_to, distinct.tolist())), np.int64)
        return pointers[places].reshape(addresses.shape)

    def _pointer_to(self, address: int) -> int:
        known = (each.buffer for each in self)
        buffer = next((x for x in known if 0 <= address - x.data.ctypes.data < x.nbytes), None)
        buffer = buffer or (self._addresses.find(address) if address else None)
        start = buffer.data.ctypes.data if buffer else 0
        if buffer not in self._numbers:
            whole = buffer or Buffer("global", 0)
            if all(each.buffer is not whole for each in self):
                whole.refresh()
            array = DeviceNDArray(whole.nbytes, None, np.uint8, 0, (whole, 0))
            self._numbers[buffer] = len(self)
            self.append(Region(f"({start:#x})" if buffer else "(no array)", array, whole, 0))
            self.found(self[-1])
        return self._numbers[buffer] * SPACING + (address - start) % (SPACING // 2)

    def spell(self, pointers: Any) -> Any:
        """Pointers as people read them."""

        def one(pointer: Any) -> str:
            region = self[number := int(self.numbers_of(pointer))]
            return f"{region.name} + {(pointer - number * SPACING) // region.array.dtype.itemsize}"

        return np.frompyfunc(one, 1, 1)(pointers)


def _upload(arrays: list[tuple[str, Any]]) -> list[Region]:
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
    if isinstance(region.array, np.ndarray) and region.array.flags.writeable:
        region.array[...] = region.view(region.buffer.data, region.array.dtype)
    region.buffer.settle()


class Static(NamedTuple):
    """A constexpr. Its spelling tells 1 from 1.0 and True, which are equal as keys."""

    value: Any
    spelling: str


class DescriptorType(NamedTuple):
    fields: tuple[Any, ...]  # the types of the arguments of `make_tensor_descriptor`


class NamedType(NamedTuple):
    kind: Any  # a named tuple's class
    fields: tuple[Any, ...]


@dataclass
class Arguments:
    """Takes arguments apart into types, which choose the program, and values, which it runs on."""

    values: list[Any]
    arrays: list[tuple[str, Any]]

    def take(self, name: str, value: Any, annotation: Any) -> Any:
        """The argument's type: a dtype, one of the classes above, or a tuple of types."""
        spelled = annotation.rpartition(".")[2] if isinstance(annotation, str) else None
        fixed = annotation is dtypes.constexpr or spelled == "constexpr"
        fixed |= isinstance(value, dtypes.constexpr | dtypes.dtype | str | None) or callable(value)
        value = dtypes.unwrap(value) if fixed else value  # a tuple may have constexprs among others
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, tuple) or (fixed and isinstance(value, list)):
            each = dtypes.constexpr if fixed else None
            items = tuple(self.take(f"{name}[{k}]", item, each) for k, item in enumerate(value))
            return NamedType(type(value), items) if hasattr(value, "_fields") else items
        if isinstance(value, TensorDescriptor):
            sizes = (tuple(map(int, each)) for each in (value.shape, value.strides))
            return DescriptorType(
                (
                    self.take(name, value.base, None),
                    *(self.take(name, each, None) for each in sizes),
                    self.take(name, (tuple(value.block_shape), value.padding), dtypes.constexpr),
                )
            )
        if fixed:
            if type(value).__hash__ is None:
                raise TypeError(f"{name} is a constexpr, and cannot be a {type(value).__name__}")
            return Static(value, repr(value))
        if isinstance(value, int | float):
            return self._number(name, value, getattr(dtypes, spelled or "", annotation))
        if isinstance(value, TensorWrapper):
            self._array(name, value.base)
            is_ours = isinstance(value.dtype, dtypes.dtype)
            return dtypes.pointer_type(
                value.dtype if is_ours else dtypes.BY_NUMPY[numpy_dtype(value.dtype)]
            )
        return self._array(name, value)

    def _number(self, name: str, value: Any, kind: Any) -> dtypes.dtype:
        if not isinstance(kind, dtypes.dtype) or kind.is_ptr():
            kind = dtypes.float32 if isinstance(value, float) else dtypes.literal_type(value)
            kind = dtypes.int64 if kind == dtypes.uint32 else kind
        if not kind.is_floating() and not (isinstance(value, int) and kind.holds(value)):
            raise ValueError(f"{name} is {value}, which is not a value of {kind}")
        with np.errstate(all="ignore"):
            self.values.append(kind.round(value))
        return kind

    def _array(self, name: str, array: Any) -> dtypes.dtype:
        if is_tensor(array) or is_cuda_array(array):
            array = as_cuda_array(array)
        elif type(array).__module__ == "torch" and type(array).__name__ == "dtype":
            array = device_array(0, numpy_dtype(array))  # `warmup` takes a dtype for a tensor
        if not isinstance(array, np.ndarray | DeviceNDArray) or np.ma.isMaskedArray(array):
            raise TypeError(f"{name} is a {type(array).__name__}: expected an array or a number")
        if array.dtype not in dtypes.BY_NUMPY:
            raise TypeError(f"{name} holds {array.dtype}, which the tile language does not have")
        if isinstance(array, np.ndarray) and not array.flags.aligned:
            raise ValueError(f"{name} is not aligned to the size of its elements")
        self.values.append(np.int64(len(self.arrays) * SPACING))
        self.arrays.append((name, array))
        return dtypes.pointer_type(dtypes.BY_NUMPY[array.dtype])
