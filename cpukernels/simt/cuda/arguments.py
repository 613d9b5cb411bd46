"""A launch's arguments: their types, the values and buffers behind them, and the copies back."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from cpukernels.simt.cuda.arrays import (
    DeviceNDArray,
    as_cuda_array,
    device_array_like,
    is_cuda_array,
    pointed_at,
    to_device,
)
from cpukernels.simt.cuda.borrowing import is_tensor
from cpukernels.simt.engine.buffer import Buffer
from cpukernels.simt.intrinsics.arithmetic import dtype_argument
from cpukernels.simt.intrinsics.arrays import Array
from cpukernels.simt.ir.builder import Builder, constant, convert
from cpukernels.simt.ir.program import Allocation, DType, Var
from cpukernels.simt.ir.promotion import BFLOAT16, as_dtype, may_be_jitted, numba_type


@dataclass(frozen=True)
class InOut:
    """A host array that is copied to the device and back, as an unmarked one is."""

    value: Any


class In(InOut):
    """A host array that is only copied to the device."""


class Out(InOut):
    """A host array that is only copied back."""


class ArrayType(NamedTuple):
    dtype: DType
    ndim: int


class TupleType(NamedTuple):
    kind: Any  # tuple, or a named tuple's class
    items: tuple[Any, ...]


class Static(NamedTuple):
    """None, a function or a dtype: each gets its own program."""

    value: Any


class Arguments:
    """Takes arguments apart. A type is an `ArrayType`, a `TupleType`, a `Static` or a dtype."""

    def __init__(self, args: Sequence[Any], declared: Sequence[Any] | None) -> None:
        self.values: list[Any] = []
        self.buffers: list[Buffer] = []
        self._copies: list[tuple[int, DeviceNDArray, Any]] = []
        self.types = tuple(map(self._take, args, declared or [None] * len(args)))

    def _take(self, arg: Any, declared: Any) -> Any:
        if isinstance(arg, enum.Enum):
            arg = arg.value
        if isinstance(declared, types.CPointer) and isinstance(arg, int | np.integer):
            arg = pointed_at(int(arg), declared_type(declared).dtype)
        if isinstance(declared, types.Optional):
            declared = declared.type
        if isinstance(arg, tuple):
            kinds = getattr(declared, "types", [None] * len(arg))
            items = tuple(self._take(*pair) for pair in zip(arg, kinds, strict=True))
            return TupleType(type(arg), items)
        if isinstance(arg, int | float | complex | np.number | np.bool_ | BFLOAT16.type):
            value, dtype = constant(arg).value, as_dtype(declared)
            if declared is not None and (dtype is None or value.dtype.kind == "c" != dtype.kind):
                raise TypeError(f"the signature has {declared}, not {value.dtype}")
            with np.errstate(all="ignore"):
                self.values.append(value if dtype is None else convert(value, dtype))
            return self.values[-1].dtype
        is_function = hasattr(arg, "py_func") or may_be_jitted(arg)
        if arg is None or as_dtype(arg) is not None or is_function:
            return Static(arg)
        return self._take_array(arg, declared)

    def _take_array(self, arg: Any, declared: Any) -> ArrayType:
        host = arg.value if isinstance(arg, InOut) else arg
        record = host if isinstance(host, np.void) else None
        if record is not None:
            host = np.array(record)
        if is_tensor(host) or is_cuda_array(host):
            host = as_cuda_array(host)
        if not isinstance(host, np.ndarray | DeviceNDArray):
            raise TypeError(f"a kernel takes arrays, numbers and tuples, not {type(host).__name__}")
        kind = ArrayType(dtype_argument(host.dtype), host.ndim)
        if not host.dtype.isnative:
            raise TypeError(f"a kernel takes arrays in the machine's byte order, not {host.dtype}")
        array: Any = host
        if isinstance(host, np.ndarray):
            array = device_array_like(host) if isinstance(arg, Out) else to_device(host)
            if not isinstance(arg, In) and host.flags.writeable:
                self._copies.append((len(self.buffers), array, host if record is None else record))
        layout = getattr(declared, "layout", "A")
        if declared is not None and (
            kind != declared_type(declared) or not array.flags.get(f"{layout}_CONTIGUOUS", True)
        ):
            given = f"a {host.ndim}-d array of {host.dtype} with strides {host.strides}"
            raise TypeError(f"the signature has {declared}, not {given}")
        buffer, offset = array.gpu_data
        self.buffers.append(buffer)
        self.values += map(np.int64, (offset, *array.shape, *array.strides))
        return kind

    def copy_back(self, written: set[int | None]) -> None:
        for number, array, host in self._copies:
            if {number, None} & written:
                array.copy_to_host(host)
        for number, buffer in enumerate(self.buffers):
            if {number, None} & written:
                buffer.settle()


def declared_type(numba_type: Any) -> Any:
    """The type that a signature's entry stands for."""
    if isinstance(numba_type, types.Array):
        return ArrayType(dtype_argument(numba_type.dtype), numba_type.ndim)
    if isinstance(numba_type, types.CPointer):
        return ArrayType(dtype_argument(numba_type.dtype), 1)
    if isinstance(numba_type, types.Optional):
        return declared_type(numba_type.type)
    if isinstance(numba_type, types.BaseTuple):
        kind = getattr(numba_type, "instance_class", tuple)
        return TupleType(kind, tuple(map(declared_type, numba_type.types)))
    if isinstance(numba_type, types.NoneType):
        return Static(None)
    dtype = dtype_argument(numba_type)
    return ArrayType(dtype, 0) if dtype.names else dtype


def numba_type_of(kind: Any) -> Any:
    """The reverse of `declared_type`. A program serves every layout of an array."""
    if isinstance(kind, ArrayType):
        return types.Array(numba_type(kind.dtype), kind.ndim, "A")
    if isinstance(kind, TupleType):
        return types.Tuple(list(map(numba_type_of, kind.items)))
    if isinstance(kind, Static):
        return types.none if kind.value is None else types.Omitted(kind.value)
    return numba_type(kind)


def parameter(b: Builder, kind: Any) -> Any:
    """What a parameter of this type is inside the kernel, in the order of `Arguments.values`."""

    def variables(count: int, dtype: Any = np.int64) -> tuple[Var, ...]:
        made = tuple(Var(dtype) for _ in range(count))
        b.program.parameters += made
        return made

    if isinstance(kind, ArrayType):
        number = b.allocate(object(), Allocation("global"))
        [offset], shape, strides = variables(1), variables(kind.ndim), variables(kind.ndim)
        return Array(kind.dtype, number, offset, shape, strides)
    if isinstance(kind, TupleType):
        return getattr(kind.kind, "_make", tuple)([parameter(b, each) for each in kind.items])
    return kind.value if isinstance(kind, Static) else variables(1, kind)[0]
