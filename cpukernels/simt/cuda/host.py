"""Streams, events, devices and host memory. Everything runs at once and in order."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cpukernels.simt.cuda import settings
from cpukernels.simt.cuda.arrays import order_of


def is_available() -> bool:
    return True


def synchronize() -> None:
    """Do nothing, since a launch has ended by the time it returns."""


class Stream:
    def __init__(self, ptr: int = 0) -> None:
        self.handle = ptr

    def __int__(self) -> int:
        return self.handle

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

    id, supports_float16, uuid = 0, True, "GPU-00000000-0000-0000-0000-000000000000"
    COOPERATIVE_LAUNCH = MANAGED_MEMORY = UNIFIED_ADDRESSING = CAN_MAP_HOST_MEMORY = 1
    TOTAL_CONSTANT_MEMORY = 2**16

    def __init__(self) -> None:
        super().__init__()
        device = settings.current().device
        self.name = f"Simulated {device.name}".encode()
        self.compute_capability = device.compute_capability
        self.COMPUTE_CAPABILITY_MAJOR, self.COMPUTE_CAPABILITY_MINOR = device.compute_capability
        self.supports_bfloat16 = device.compute_capability >= (8, 0)
        self.CLOCK_RATE = round(device.clock_ghz * 1e6)  # kHz
        self.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = device.shared_per_sm
        self.MAX_REGISTERS_PER_MULTIPROCESSOR = device.register_files * device.registers_per_file
        self.MAX_REGISTERS_PER_BLOCK = self.MAX_REGISTERS_PER_MULTIPROCESSOR
        self.MAX_THREADS_PER_MULTIPROCESSOR = device.threads_per_sm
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


class MemoryInfo(NamedTuple):
    free: int
    total: int


class Context:
    """The device's one context. Memory is freed at once, so none waits in `deallocations`."""

    push = pop = reset = synchronize = staticmethod(synchronize)
    create_stream = get_default_stream = Stream
    create_event = Event

    def __init__(self) -> None:
        self.deallocations: list[Any] = []
        self.memory_manager = self

    @property
    def device(self) -> GPU:
        return GPU()

    def get_memory_info(self) -> MemoryInfo:
        """The host's, in which the simulated device's arrays lie."""
        import psutil

        memory = psutil.virtual_memory()
        return MemoryInfo(memory.available, memory.total)

    def defer_cleanup(self) -> contextlib.AbstractContextManager[None]:
        return no_effect()


_CONTEXT = Context()


def current_context(devnum: int | None = None) -> Context:
    select_device(devnum or 0)
    return _CONTEXT


def require_context(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def detect() -> bool:
    print(f"Found 1 CUDA devices\nid 0    {GPU().name.decode()}")
    return True


class MappedNDArray(np.ndarray):
    """Memory that both sides may touch: an ordinary array, with a device array's copies."""

    def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
        if ary is None:
            return np.array(self)
        ary[...] = self
        return ary

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        self[...] = ary

    def split(self, section: int, stream: Any = 0) -> list[Any]:
        return [self[start : start + section] for start in range(0, len(self), section)]


def host_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: Any = "C", *_: Any, **__: Any
) -> Any:
    """Pinned, mapped or managed memory: an ordinary array, which each launch copies.

    The further arguments, such as `stream` and `portable`, only say where the memory lies.
    """
    array = np.zeros(shape, dtype, order).view(MappedNDArray)
    return array if strides is None else MappedNDArray(shape, dtype, array, 0, strides)


def host_array_like(ary: Any, *_: Any, **__: Any) -> Any:
    return host_array(ary.shape, ary.dtype, order=order_of(ary))


def no_effect(*arrays: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def mapped(*arrays: Any, stream: Any = 0) -> contextlib.AbstractContextManager[Any]:
    views = [each.view(MappedNDArray) for each in arrays]
    return contextlib.nullcontext(views[0] if len(views) == 1 else views)
