"""Memory that the simulator does not own: PyTorch's tensors, and whatever a raw address names."""

import ctypes
import gc
import sys
import weakref
from typing import Any

import ml_dtypes
import numpy as np

from cpukernels.simt.engine.buffer import Buffer

# What `torch.empty` is filled with on the simulated device: a NaN in floats of 16 to 64 bits.
# PyTorch writes without telling the simulator, so the words that still hold it are the unset ones.
POISON = np.uint32(0x7FF77FF7)
_exported: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()


class StorageBuffer(Buffer):
    """The storage of some tensors, in place."""

    is_borrowed = True

    def __init__(self, storage: Any) -> None:
        super().__init__("global", 0, is_set=True)
        self.storage = storage
        if nbytes := storage.nbytes():
            memory = (ctypes.c_uint8 * nbytes).from_address(storage.data_ptr())
            self.data, self.nbytes, self.stride = np.frombuffer(memory, np.uint8), nbytes, nbytes

    def _words(self) -> Any:
        return self.data[: self.nbytes // 4 * 4].view(np.uint32)

    def poison(self) -> None:
        self._words()[...], self.storage.simt_poisoned = POISON, True

    def refresh(self) -> None:
        self.unset = None
        if getattr(self.storage, "simt_poisoned", False):
            left = self._words() == POISON
            self.storage.simt_poisoned = bool(left.any())
            if self.storage.simt_poisoned:
                self.unset = np.zeros_like(self.data)
                self.unset[: 4 * len(left)].view(np.uint32)[left] = 0x01010101


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def numpy_dtype(dtype: Any) -> Any:
    """NumPy's dtype for one of PyTorch's."""
    name = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise TypeError(f"a kernel cannot take a tensor of {dtype}") from None


def export(buffer: Buffer) -> int:
    """A buffer's address, by which `Addresses` can find it from now on."""
    _exported[buffer.data.ctypes.data] = buffer
    return buffer.data.ctypes.data


def buffer_of(storage: Any) -> Buffer:
    """One buffer for all tensors of a storage, so that the checks see where they overlap."""
    if storage.device.type != "cpu":
        raise TypeError(f"the simulator takes tensors in the CPU's memory, not on {storage.device}")
    buffer = _exported.get(storage.data_ptr())
    if buffer is None or buffer.nbytes < storage.nbytes():
        export(buffer := StorageBuffer(storage))
    return buffer


class Addresses:
    """Finds the buffer that holds an address. Only memory that is alive is ever touched."""

    def __init__(self) -> None:
        self._storages: list[Any] | None = None

    def find(self, address: int) -> Buffer | None:
        for start, buffer in list(_exported.items()):
            if start <= address < start + buffer.nbytes:
                return buffer
        if self._storages is None:  # nothing tells of a call of `data_ptr()`, so look everywhere
            self._storages = _live_storages()
        for storage in self._storages:
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return buffer_of(storage)
        return None


def _live_storages() -> list[Any]:
    if (torch := sys.modules.get("torch")) is None:
        return []
    plain = (torch.Tensor, torch.nn.Parameter)
    with torch._C.DisableTorchFunction():
        tensors = (each for each in gc.get_objects() if type(each) in plain)
        return [x.untyped_storage() for x in tensors if x.is_cpu and torch._C._has_storage(x)]
