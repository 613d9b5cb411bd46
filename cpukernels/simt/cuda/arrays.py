"""Arrays in the simulated GPU's global memory, as the host sees them."""

import math
import operator
from typing import Any

import numpy as np

from cpukernels.simt.cuda import borrowing
from cpukernels.simt.engine.buffer import Buffer


class DeviceNDArray:
    """A view of a buffer. Its bytes count as unset until the host or a kernel writes them."""

    __cuda_ndarray__ = True
    stream = 0
    gpu_data: tuple[Buffer, int]

    def __init__(
        self, shape: Any, strides: Any, dtype: Any, stream: Any = 0, gpu_data: Any = None
    ) -> None:
        """Make an array, with Numba's arguments.

        `gpu_data` is a buffer, and the byte at which the view starts.
        """
        if gpu_data is None:
            gpu_data = device_array(shape, dtype, strides).gpu_data
        buffer, start = gpu_data
        view: Any = np.ndarray(shape, dtype, buffer.data, start, strides)
        self.gpu_data, self._view = gpu_data, view
        self.shape, self.strides, self.dtype = view.shape, view.strides, view.dtype
        self.ndim, self.size, self.nbytes = view.ndim, view.size, view.nbytes
        self.alloc_size = view.nbytes

    def _unset(self) -> Any:
        """The flags of this view's bytes, with a last axis over those of an element."""
        buffer, start = self.gpu_data
        if buffer.unset is None:
            return None
        shape, strides = (*self.shape, self.dtype.itemsize), (*self.strides, 1)
        return np.ndarray(shape, np.uint8, buffer.unset, start, strides)

    def _derive(self, view: Any) -> "DeviceNDArray":
        if view.size and not np.may_share_memory(view, self.gpu_data[0].data):
            raise NotImplementedError("a device array cannot do this without a copy")
        return _viewing(self.gpu_data[0], view)

    def _check_like(self, other: Any) -> None:
        if other.dtype != self.dtype:
            raise TypeError(f"incompatible dtype: {self.dtype} vs. {other.dtype}")
        if [n for n in other.shape if n != 1] != [n for n in self.shape if n != 1]:
            raise ValueError(f"incompatible shape: {self.shape} vs. {other.shape}")

    def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
        """Copy into `ary`, or into a new array."""
        if ary is None:
            return self._view.copy(order="A")
        self._check_like(ary)
        if isinstance(ary, np.void):  # a record is a view of its array's memory
            for name in self.dtype.names:
                ary[name] = self._view[name]
        else:
            ary[...] = self._view.reshape(ary.shape)
        return ary

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        """Copy from a host array or another device array."""
        ary = ary if isinstance(ary, DeviceNDArray) else np.asarray(ary)
        self._check_like(ary)
        self[...] = ary.reshape(self.shape)

    def _select(self, key: Any) -> "DeviceNDArray":
        if isinstance(key, str):
            return self._derive(self._view[key])
        keys = key if isinstance(key, tuple) else (key,)
        if not all(x is None or x is ... or isinstance(x, slice | int | np.integer) for x in keys):
            raise TypeError(f"a device array takes integers and slices as indices, not {key!r}")
        return self._derive(self._view[keys if ... in keys else (*keys, ...)])

    def __getitem__(self, key: Any) -> Any:
        part = self._select(key)
        return part if part.ndim or part.dtype.names else part.copy_to_host()[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        part, on_device = self._select(key), isinstance(value, DeviceNDArray)
        part._view[...] = value._view if on_device else value
        if (flags := part._unset()) is not None:
            given = value._unset() if on_device else None
            flags[...] = 0 if given is None else given.any(axis=-1, keepdims=True)

    def __len__(self) -> int:
        return len(self._view)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.copy_to_host().astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return f"<DeviceNDArray of {self.dtype} and shape {self.shape}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return to_device, (self.copy_to_host(),)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Its address is the host's, so only the simulator can use it."""
        buffer, start = self.gpu_data
        address = borrowing.export(buffer) + start if self.size else 0
        return self._view.__array_interface__ | {"data": (address, False), "stream": None}

    @property
    def flags(self) -> dict[str, bool]:
        return {name: self._view.flags[name] for name in ("C_CONTIGUOUS", "F_CONTIGUOUS")}

    def is_c_contiguous(self) -> bool:
        return self.flags["C_CONTIGUOUS"]

    def is_f_contiguous(self) -> bool:
        return self.flags["F_CONTIGUOUS"]

    def reshape(self, *shape: Any, order: str = "C") -> "DeviceNDArray":
        return self._derive(self._view.reshape(*shape, order=order))

    def ravel(self, order: str = "C", stream: Any = 0) -> "DeviceNDArray":
        return self._derive(self._view.ravel(order))

    def squeeze(self, axis: Any = None, stream: Any = 0) -> "DeviceNDArray":
        return self._derive(self._view.squeeze(axis))

    def view(self, dtype: Any) -> "DeviceNDArray":
        return self._derive(self._view.view(dtype))

    def transpose(self, axes: Any = None) -> "DeviceNDArray":
        """A transposed copy, as in Numba."""
        turned = self._derive(self._view.transpose(axes))
        copy = device_array(turned.shape, self.dtype)
        copy[...] = turned
        return copy

    T = property(transpose)

    def split(self, section: int, stream: Any = 0) -> list["DeviceNDArray"]:
        return [self[start : start + section] for start in range(0, len(self), section)]

    def bind(self, stream: Any = 0) -> "DeviceNDArray":
        return self


def _viewing(buffer: Buffer, view: Any) -> DeviceNDArray:
    start = view.ctypes.data - buffer.data.ctypes.data if view.size else 0
    return DeviceNDArray(view.shape, view.strides, view.dtype, gpu_data=(buffer, start))


def _plain(dtype: Any) -> Any:
    if np.dtype(dtype).hasobject:
        raise TypeError(f"a device array cannot hold {np.dtype(dtype)}")
    return dtype


def device_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: Any = "C", stream: Any = 0
) -> DeviceNDArray:
    """An array that nothing has written yet."""
    shape = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    dtype = np.dtype(_plain(getattr(dtype, "name", dtype) if hasattr(dtype, "bitwidth") else dtype))
    if min(shape, default=0) < 0:
        raise ValueError(f"shape is {shape}: expected no negative size")
    nbytes = math.prod(shape) * dtype.itemsize
    if strides is not None and nbytes:
        nbytes = dtype.itemsize + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    buffer = Buffer("global", nbytes)
    return _viewing(buffer, np.ndarray(shape, dtype, buffer.data, 0, strides, order))


def device_array_like(ary: Any, stream: Any = 0) -> DeviceNDArray:
    """An array of the same shape, dtype and order, that nothing has written yet."""
    return device_array(ary.shape, ary.dtype, order=order_of(ary))


def order_of(ary: Any) -> str:
    """Gives "F" if the strides grow from the first axis to the last, and otherwise "C"."""
    strides = [abs(s) for s, n in zip(ary.strides, ary.shape, strict=True) if n > 1]
    return "F" if len(strides) > 1 and all(map(operator.lt, strides, strides[1:])) else "C"


def to_device(obj: Any, stream: Any = 0, copy: bool = True, to: Any = None) -> Any:
    """Copy an array to the device, into `to` if that is given."""
    if to is not None:
        if copy:
            to.copy_to_device(obj)
        return to
    if is_cuda_array(obj):
        return as_cuda_array(obj)
    if isinstance(obj, np.ma.MaskedArray):
        raise TypeError("a masked array cannot be copied to the device")
    array = np.asarray(obj)
    _plain(array.dtype)
    return _viewing(*Buffer.holding("global", array)) if copy else device_array_like(array)


def as_cuda_array(obj: Any, sync: bool = True) -> DeviceNDArray:
    """A view of a PyTorch tensor, or of anything with a `__cuda_array_interface__`."""
    if isinstance(obj, DeviceNDArray):
        return obj
    if borrowing.is_tensor(obj):
        dtype, buffer = borrowing.numpy_dtype(obj.dtype), borrowing.buffer_of(obj.untyped_storage())
        strides = tuple(each * dtype.itemsize for each in obj.stride())
        start = obj.storage_offset() * dtype.itemsize if obj.numel() else 0
        return DeviceNDArray(tuple(obj.shape), strides, dtype, gpu_data=(buffer, start))
    if not is_cuda_array(obj):
        raise TypeError(f"a {type(obj).__name__} does not implement the cuda array interface")
    return from_cuda_array_interface(obj.__cuda_array_interface__)


def is_cuda_array(obj: Any) -> bool:
    return hasattr(obj, "__cuda_array_interface__")


def from_cuda_array_interface(desc: Any, owner: Any = None, sync: bool = True) -> DeviceNDArray:
    """A view of a device array or a tensor, from a description with its address."""
    if desc.get("mask") is not None:
        raise NotImplementedError("Masked arrays are not supported")
    dtype = np.dtype(desc["descr"] if "V" in desc["typestr"] else desc["typestr"])
    if not math.prod(desc["shape"]):
        return device_array(desc["shape"], dtype)
    return DeviceNDArray(desc["shape"], desc.get("strides"), dtype, 0, _place(desc["data"][0]))


def pointed_at(address: int, dtype: Any) -> DeviceNDArray:
    """The elements from an address to the end of its allocation."""
    buffer, start = _place(address)
    return DeviceNDArray((buffer.nbytes - start) // dtype.itemsize, None, dtype, 0, (buffer, start))


def _place(address: int) -> tuple[Buffer, int]:
    if (buffer := borrowing.Addresses().find(address)) is None:
        raise ValueError(f"no array on the simulated device has the address {address:#x}")
    return buffer, address - buffer.data.ctypes.data
