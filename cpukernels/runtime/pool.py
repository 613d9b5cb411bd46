"""The worker threads: starting and stopping them, and how many a call may use.

Workers are Python threads that stay in `tasks.worker_loop`, without the GIL. Numba's own layers do
not serve a library: OpenMP kills a forked child and changes PyTorch's thread count, and workqueue
aborts under concurrent callers.
"""

import atexit
import ctypes
import operator
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cpukernels.jit.compiled import Native
from cpukernels.jit.interrupts import uninterrupted
from cpukernels.runtime import tasks
from cpukernels.runtime.machine import machine
from cpukernels.runtime.workspace import aligned_empty

# Importing threadpoolctl sets this, which turns off a safety check of Intel's OpenMP.
_was_set = "KMP_DUPLICATE_LIB_OK" in os.environ
import threadpoolctl  # noqa: E402

if not _was_set:
    os.environ.pop("KMP_DUPLICATE_LIB_OK", None)

_WORKER_LOOP = Native(tasks.worker_loop, holds_gil=False)
_SPIN_SECONDS = 500e-6  # outlasts the Python between two operators; a wake-up costs 50 to 100 µs


def check_threads(threads: Any, source: str) -> int:
    """`threads` as an int, or an error that names its source."""
    expected = f"{source} must be a whole number from 1 to {tasks.MAX_THREADS}, got {threads!r}"
    if isinstance(threads, bool) or not hasattr(threads, "__index__"):
        raise TypeError(expected)
    if not 1 <= threads <= tasks.MAX_THREADS:
        raise ValueError(expected)
    return operator.index(threads)


def _default_threads() -> int:
    if text := os.environ.get("CPUKERNELS_NUM_THREADS", "").strip():
        return check_threads(int(text) if text.isdecimal() else text, "CPUKERNELS_NUM_THREADS")
    cores = min(machine().cores, tasks.MAX_THREADS)
    # joblib and Dask set this in their worker processes, to share out the cores.
    shared = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(shared), cores) if shared.isdecimal() and int(shared) else cores


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.WinDLL("kernel32").SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def worker_loop() -> Callable[..., None]:
    """`tasks.worker_loop`, compiled."""
    return _WORKER_LOOP.entry_point(int, int, "int64")


class _Pool:
    def __init__(self) -> None:
        self.job_slot = aligned_empty(8 * tasks.SLOT_CELLS).view("int64")
        self.job_slot_address: int = self.job_slot.ctypes.data
        self.threads = _default_threads()
        self.reset()

    @property
    def threads(self) -> int:
        return self.job_slot.item(tasks.THREADS)

    @threads.setter
    def threads(self, count: int) -> None:
        self.job_slot[tasks.THREADS] = count

    def reset(self) -> None:
        """Start with no workers, as a forked child must."""
        self.job_slot[: tasks.THREADS] = self.job_slot[tasks.SPAWNED :] = 0
        self.job_slot[tasks.YIELD] = _yield_address()
        self._spawning = threading.Lock()
        self._workers: list[threading.Thread] = []

    def spawn(self, workers: int) -> None:
        """Have this many workers. No result depends on it: a caller takes what others leave."""
        if workers > self.job_slot[tasks.SPAWNED]:
            uninterrupted(self._spawn, workers, worker_loop())

    def _spawn(self, workers: int, loop: Callable[..., None]) -> None:
        with self._spawning:
            spin_count = self._spin_count(loop)
            with suppress(RuntimeError):  # the system has no more threads: make do
                for number in range(len(self._workers) + 1, workers + 1):
                    arguments = number, spin_count, self.job_slot
                    worker = threading.Thread(
                        None, loop, f"cpukernels-{number}", arguments, daemon=True
                    )
                    worker.start()
                    self._workers.append(worker)
            self.job_slot[tasks.SPAWNED] = max(workers, self.job_slot[tasks.SPAWNED])

    def _spin_count(self, loop: Callable[..., None]) -> int:
        """Spins in `_SPIN_SECONDS`. One `pause` takes 10 to 140 cycles, depending on the CPU."""
        spins, fastest = 1000, float("inf")
        for _ in range(3):
            start = time.perf_counter()
            loop(tasks.MAX_THREADS, spins, self.job_slot)
            fastest = min(fastest, time.perf_counter() - start)
        return max(int(spins * _SPIN_SECONDS / max(fastest, 2e-6)), spins)

    def stop(self) -> None:
        """Let no worker run compiled code once the interpreter frees it. Sleepers sleep on."""
        self.job_slot[tasks.STOP] = 1
        for number, worker in enumerate(self._workers, 1):
            if not self.job_slot[tasks.SLEEPERS + number]:
                worker.join(timeout=0.1)


pool = _Pool()
atexit.register(pool.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)


def set_num_threads(n: int) -> None:
    """Set how many threads an operator may use, in the whole process.

    The default is `CPUKERNELS_NUM_THREADS` if that is set, and else `machine().cores`, or
    `OMP_NUM_THREADS` if that is lower. Results do not depend on it, not even in their last bit.

    Examples
    --------
    >>> before = ck.get_num_threads()
    >>> ck.set_num_threads(1)
    >>> ck.get_num_threads()
    1
    >>> ck.set_num_threads(before)
    """
    pool.threads = check_threads(n, "set_num_threads: n")


class _Controller(threadpoolctl.LibController):
    """Lets `threadpool_limits` steer the pool.

    threadpoolctl finds pools by their shared library. Ours has none, so it goes by llvmlite's.
    """

    user_api = internal_api = "cpukernels"
    filename_prefixes = ("libllvmlite", "llvmlite")
    check_symbols = ("LLVMPY_GetVersionInfo",)

    def get_num_threads(self) -> int:
        return pool.threads

    def set_num_threads(self, num_threads: int) -> None:
        pool.threads = min(max(num_threads, 1), tasks.MAX_THREADS)

    def get_version(self) -> None:
        return None


threadpoolctl.register(_Controller)
