"""How compiled code shares out tasks among threads.

Threads meet at the job slot, a small array of atomics. A caller claims the slot, posts its job and
takes tasks like any worker. One that finds the slot taken does all of its own work, so no
caller ever waits for another. The ticket, one word, is all that a worker needs to claim a task:

    | threads allowed (11 bits) | end (26 bits) | start (26 bits) |      start <= unclaimed < end

Even threads take from the start and odd ones from the end, so that each walks through
neighbouring tasks, and finds the same data in its cache when a call is repeated.

An idle worker spins for a while, and then sleeps on a lock of its own, which it leaves in the slot
for the next caller to release. CPython's locks serve on every system, and need no GIL.
"""

from typing import Any, NamedTuple

from cpukernels.jit.float_mode import float_mode, swap_float_mode
from cpukernels.simd import (
    Span,
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    inline,
    pause,
    span_at,
    traced,
)
from cpukernels.simd.calls import call_c, make_task, run_task

# Cells of the slot. Each group has other writers, so they lie 128 bytes apart.
TICKET, ENTRY, ARGUMENTS, FIRST, FLOAT_MODE, YIELD, STOP = range(7)
OPENMP, REGION, COUNT, ADMITTED = range(7, 11)  # these, and the four counters, are for `openmp.py`
UNFINISHED, ARRIVED, CLAIMED, FROM_START, FROM_END = range(16, 21)
TAKEN = 32
THREADS = 48  # the most that a call may use, unless `config` says otherwise
SPAWNED = 49  # workers that have been started
SLEEPERS = 50  # for each thread, the lock that it sleeps on, or 0 while it is awake

_BITS = 26
_MASK = (1 << _BITS) - 1
MAX_THREADS = 1024
SLOT_CELLS = SLEEPERS + MAX_THREADS
_SPINS_PER_YIELD = 256  # then let a thread that has work use this core


class Team(NamedTuple):
    """The threads and workspace of one call. Kernels only hand it to the functions below."""

    job_slot: int
    threads: int
    shared: int  # an address
    private: int  # the address of thread 0's part
    private_bytes: int


@traced
def shared_workspace(team: Team, element: str = "uint8") -> Span:
    """The bytes that all of this call's tasks see."""
    return span_at(team.shared, element)


@traced
def parallel(team: Team, count: int, task: Any, arguments: tuple[Any, ...]) -> None:
    """Run `task(index, workspace, *arguments)` for each index below `count`, and wait for all.

    `task` is an `@inline` function. `workspace` is a span of bytes that is the task's alone.
    """
    entry, place = make_task(_start, (task, team, arguments))
    _run_job(team.job_slot, team.threads, count, entry, place)


@traced
def _start(index: int, thread: int, task: Any, team: Team, arguments: tuple[Any, ...]) -> None:
    task(index, span_at(team.private + thread * team.private_bytes), *arguments)


@inline
def _run_job(job_slot: int, threads: int, count: int, entry: int, arguments: int) -> None:
    slot = span_at(job_slot, "int64")
    if threads == 1 or count <= 1 or not compare_and_swap(slot, TAKEN, 0, 1):
        for index in range(count):
            run_task(entry, arguments, index, 0)
        return
    slot[ENTRY], slot[ARGUMENTS], slot[FLOAT_MODE] = entry, arguments, float_mode()
    openmp = atomic_load(slot, OPENMP)
    if openmp:
        slot[COUNT], slot[ADMITTED] = count, threads
        slot[ARRIVED] = slot[CLAIMED] = slot[FROM_START] = slot[FROM_END] = 0
        call_c(openmp, slot[REGION], job_slot, 0, 0)  # on its usual team, lest it end threads
        atomic_store(slot, TAKEN, 0)
        return
    for first in range(0, count, _MASK):
        posted = count - first if count - first < _MASK else _MASK
        slot[FIRST], slot[UNFINISHED] = first, posted
        atomic_store(slot, TICKET, (threads << _BITS | posted) << _BITS)
        for thread in range(1, threads):
            lock = atomic_load(slot, SLEEPERS + thread)
            if lock and compare_and_swap(slot, SLEEPERS + thread, lock, 0):
                call_c("PyThread_release_lock", lock)
        spins = 0
        while atomic_load(slot, UNFINISHED):
            spins = _work_or_spin(slot, 0, spins)
    atomic_store(slot, TAKEN, 0)


@inline
def _work_or_spin(slot: Span, thread: int, spins: int) -> int:
    """Run a task if there is one. Return the number of tries in a row that found none."""
    ticket = atomic_load(slot, TICKET)
    start, end = ticket & _MASK, ticket >> _BITS & _MASK
    if start == end or thread >= ticket >> 2 * _BITS:
        pause()
        if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
            call_c(slot[YIELD])
        return spins + 1
    index, rest = (end - 1, ticket - (1 << _BITS)) if thread & 1 else (start, ticket + 1)
    if compare_and_swap(slot, TICKET, ticket, rest):
        # The job cannot end while a task is claimed, so only now is it safe to read.
        if thread:
            swap_float_mode(slot[FLOAT_MODE])
        run_task(slot[ENTRY], slot[ARGUMENTS], slot[FIRST] + index, thread)
        atomic_add(slot, UNFINISHED, -1)
    return 0


@traced
def _is_wanted(slot: Span, thread: int) -> Any:
    """Whether a job that admits this thread is under way. Another may follow it at once."""
    return (atomic_load(slot, TAKEN) != 0) & (thread < atomic_load(slot, TICKET) >> 2 * _BITS)


def worker_loop(thread: int, spin_count: int, slot: Span) -> None:
    """Run tasks until the pool stops, and sleep after `spin_count` idle spins in a row.

    As `MAX_THREADS`, which no job admits, it returns instead: that times the spins.
    """
    lock, spins = call_c("PyThread_allocate_lock"), 0
    while lock and not atomic_load(slot, STOP):
        spins = _work_or_spin(slot, thread, spins)
        if spins == spin_count:
            if thread == MAX_THREADS:
                break
            call_c("PyThread_acquire_lock", lock, 0)  # if it is not yet held, as the first time
            atomic_store(slot, SLEEPERS + thread, lock)
            # A caller that has just posted a job may have missed the lock.
            if not (
                _is_wanted(slot, thread) and compare_and_swap(slot, SLEEPERS + thread, lock, 0)
            ):
                call_c("PyThread_acquire_lock", lock, 1)
            spins = 0
