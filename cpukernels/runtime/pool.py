"""The worker threads: starting, waking and stopping them, and how many a call may use.

Workers are Python threads that spin in `tasks.serve`, without the GIL, for a moment after their
last task, and then sleep on a queue. Numba's own layers do not serve a library: OpenMP kills a
forked child and changes PyTorch's thread count, and workqueue aborts under concurrent callers.
"""

import atexit
import ctypes
import operator
import os
import sys
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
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

_SERVE = Native(tasks.serve, holds_gil=False)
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
    """`tasks.serve`, compiled."""
    return _SERVE.entry_point(int, int, "int64")


class _Pool:
    def __init__(self) -> None:
        self.board = aligned_empty(8 * tasks.BOARD_CELLS).view("int64")
        self.board_address: int = self.board.ctypes.data
        self.threads = _default_threads()
        self.reset()

    @property
    def threads(self) -> int:
        return self.board.item(tasks.THREADS)

    @threads.setter
    def threads(self, count: int) -> None:
        self.board[tasks.THREADS] = count

    def reset(self) -> None:
        """Start with no workers, as a forked child must."""
        self.board[: tasks.THREADS] = 0
        self.board[tasks.YIELD] = _yield_address()
        self._hiring = threading.Lock()
        self._workers: list[threading.Thread] = []
        self._alarms: list[SimpleQueue[None]] = []  # a signal's handler may enter `put` again

    def wake(self, workers: int) -> None:
        """Have this many workers look at the board.

        An alarm left ringing makes a worker that is about to sleep look once more, so that none
        misses a job. Until one has used its alarm up, `RUNG` tells the launcher to skip this.
        Correctness never depends on it: a caller takes the tasks that others leave.
        """
        if workers > len(self._alarms):
            uninterrupted(self._hire, workers, worker_loop())
        try:
            self.board[tasks.RUNG] = workers
            for alarm in self._alarms[:workers]:
                if alarm.empty():
                    alarm.put(None)
        except BaseException:  # from a signal's handler: the next call must ring the rest
            self.board[tasks.RUNG] = 0
            raise

    def _hire(self, workers: int, serve: Callable[..., None]) -> None:
        with self._hiring:
            patience = self._patience(serve)
            while len(self._alarms) < workers and not self.board[tasks.STOP]:
                number, alarm = len(self._alarms) + 1, SimpleQueue[None]()
                arguments = serve, number, patience, alarm
                worker = threading.Thread(
                    None, self._work, f"cpukernels-{number}", arguments, daemon=True
                )
                try:
                    worker.start()
                except RuntimeError:  # the system has no more threads: make do
                    return
                self._workers.append(worker)
                self._alarms.append(alarm)

    def _patience(self, serve: Callable[..., None]) -> int:
        """Spins in `_SPIN_SECONDS`. One `pause` takes 10 to 140 cycles, depending on the CPU."""
        spins, fastest = 1000, float("inf")
        for _ in range(3):
            start = time.perf_counter()
            serve(tasks.MAX_THREADS, spins, self.board)  # as a thread that no job admits
            fastest = min(fastest, time.perf_counter() - start)
        return max(int(spins * _SPIN_SECONDS / max(fastest, 2e-6)), spins)

    def _work(
        self, serve: Callable[..., None], number: int, patience: int, alarm: SimpleQueue[None]
    ) -> None:
        while not self.board[tasks.STOP]:
            alarm.get()
            self.board[tasks.RUNG] = 0
            serve(number, patience, self.board)

    def stop(self) -> None:
        """Get the workers out of compiled code before the interpreter frees it."""
        self.board[tasks.STOP] = 1
        self.wake(len(self._alarms))
        for worker in self._workers:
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
