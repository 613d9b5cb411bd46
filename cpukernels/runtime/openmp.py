"""Running tasks on another library's OpenMP threads, in place of our workers.

Those threads spin for milliseconds after their own work, and never yield. Calls that alternate with
that library's would lose the cores to them, so within `borrowed` a job is a parallel region of its.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from cpukernels.jit.compiled import CFunction
from cpukernels.jit.float_mode import swap_float_mode
from cpukernels.runtime import tasks
from cpukernels.runtime.pool import pool
from cpukernels.simd import atomic_add, atomic_store, span_at
from cpukernels.simd.calls import run_task


def _take_tasks(job_slot: int) -> None:
    """Threads are numbered as they arrive. As with our workers, the odd ones start at the end."""
    slot = span_at(job_slot, "int64")
    atomic_store(slot, tasks.TICKET, 0)  # the last job's would keep our workers awake
    thread, count = atomic_add(slot, tasks.ARRIVED, 1), slot[tasks.COUNT]
    if thread < slot[tasks.ADMITTED]:
        before = swap_float_mode(slot[tasks.FLOAT_MODE])
        while atomic_add(slot, tasks.CLAIMED, 1) < count:
            taken = atomic_add(slot, tasks.FROM_START + (thread & 1), 1)
            index = count - 1 - taken if thread & 1 else taken
            run_task(slot[tasks.ENTRY], slot[tasks.ARGUMENTS], index, thread)
        swap_float_mode(before)


REGION = CFunction(_take_tasks)  # what each thread of an OpenMP team calls


def find_openmp(library: str) -> int:
    """The address of `GOMP_parallel` in the runtime that a loaded library uses, or else 0."""
    function = getattr(ctypes.CDLL(library), "GOMP_parallel", 0)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@contextmanager
def borrowed(openmp: int) -> Iterator[None]:
    """Send all jobs to the runtime from `find_openmp`. That changes no result."""
    pool.job_slot[tasks.REGION] = REGION.load(int)[1]
    pool.job_slot[tasks.OPENMP] = openmp
    try:
        yield
    finally:
        pool.job_slot[tasks.OPENMP] = 0
