"""Streams, events, devices and host memory. Everything runs at once and in order."""

import contextlib
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cpukernels.simt.cuda import settings
from cpukernels.simt.cuda.arrays import DeviceNDArray, order_of


def is_available() -> bool:
    return True


def synchronize() -> None:
    """Do nothing, since a launch has ended by the time it returns."""


class Stream:
    def synchronize(self) -> None:
        pass

    @contextlib.contextmanager
    def auto_synchronize(self) -> Iterator["Stream"]:
        yield self

    def add_callback(self, callback: Callable[..., Any], arg: Any = None) -> None:
        callback(self, 0, arg)

    async def async_done(self) -> "Stream":
        return self


class Event:
    """A point in time. Its times are the simulator's, and say nothing about a GPU's."""

    def __init__(self, timing: bool = True) -> None:
        self._seconds: float | None = None

    def record(self, stream: Any = 0) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = 0) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, evtend: "Event") -> float:
        """Milliseconds."""
        if self._seconds is None or evtend._seconds is None:
            raise ValueError("elapsed_time needs two events that have been recorded")
        return 1000 * (evtend._seconds - self._seconds)


class GPU(contextlib.nullcontext[None]):
    """The one device, with the attributes that Numba gives it."""

    id, supports_float16 = 0, True

    def __init__(self) -> None:
        super().__init__()
        device = settings.current().device
        self.name = f"Simulated {device.name}".encode()
        self.compute_capability = device.compute_capability
        self.WARP_SIZE, self.MULTIPROCESSOR_COUNT = device.warp_size, device.multiprocessors
        self.MAX_THREADS_PER_BLOCK = device.threads_per_block
        self.MAX_THREADS_PER_MULTI_PROCESSOR = device.threads_per_sm
        self.MAX_SHARED_MEMORY_PER_BLOCK = device.static_shared_bytes
        self.MAX_BLOCK_DIM_X, self.MAX_BLOCK_DIM_Y, self.MAX_BLOCK_DIM_Z = device.max_block
        self.MAX_GRID_DIM_X, self.MAX_GRID_DIM_Y, self.MAX_GRID_DIM_Z = device.max_grid

    def reset(self) -> None:
        pass


class _GPUs:
    current = property(lambda self: GPU())

    def __len__(self) -> int:
        return 1

    def __getitem__(self, number: int) -> GPU:
        return [GPU()][number]


gpus = _GPUs()


def select_device(device_id: int) -> GPU:
    if device_id != 0:
        raise ValueError(f"device_id is {device_id!r}: the simulator has only device 0")
    return GPU()


def list_devices() -> list[GPU]:
    return [GPU()]


def current_context(devnum: int | None = None) -> Any:
    def get_memory_info() -> Any:
        import psutil

        memory = psutil.virtual_memory()
        return _MemoryInfo(memory.available, memory.total)

    return SimpleNamespace(
        device=select_device(devnum or 0),
        get_memory_info=get_memory_info,
        synchronize=synchronize,
        reset=synchronize,
    )


class _MemoryInfo(NamedTuple):
    free: int
    total: int


def detect() -> bool:
    print(f"Found 1 CUDA devices\nid 0    {GPU().name.decode()}")
    return True


def is_cuda_array(obj: Any) -> bool:
    return isinstance(obj, DeviceNDArray)


def host_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: Any = "C", *_: Any, **__: Any
) -> Any:
    """Pinned, mapped or managed memory: an ordinary array, which each launch copies.

    The further arguments, such as `stream` and `portable`, only say where the memory lies.
    """
    array = np.zeros(shape, dtype, order)
    return array if strides is None else np.ndarray(shape, dtype, array, 0, strides)


def host_array_like(ary: Any, *_: Any, **__: Any) -> Any:
    return host_array(ary.shape, ary.dtype, order=order_of(ary))


def no_effect(*arrays: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def mapped(*arrays: Any, stream: Any = 0) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext(arrays[0] if len(arrays) == 1 else list(arrays))
