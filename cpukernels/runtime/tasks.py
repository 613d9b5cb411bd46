"""How compiled code shares out tasks among threads.

Threads meet on the board, a small array of atomics. A caller claims the board, posts its job and
takes tasks like any worker. One that finds the board taken does all of its own work, so no
caller ever waits for another. The ticket, one word, is all that a worker needs to claim a task:

    | threads allowed (11 bits) | end (26 bits) | start (26 bits) |      start <= unclaimed < end

Even threads take from the start and odd ones from the end, so that each walks through
neighbouring tasks, and finds the same data in its cache when a call is repeated.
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

# Cells of the board. The four groups have different writers, so they lie 128 bytes apart.
TICKET, ENTRY, ARGUMENTS, FIRST, FLOAT_MODE, YIELD, STOP = range(7)
UNFINISHED, TAKEN, BOARD_CELLS = 16, 32, 64
RUNG = 48  # this many workers need no waking; see `pool.wake`
THREADS = 49  # the most that a call may use, unless `config` says otherwise

_BITS = 26
_MASK = (1 << _BITS) - 1
MAX_THREADS = 1024
_SPINS_PER_YIELD = 256  # then let a thread that has work use this core


class Team(NamedTuple):
    """The threads and workspace of one call. Kernels only hand it to the functions below."""

    board: int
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
    _run_job(team.board, team.threads, count, entry, place)


@traced
def _start(index: int, thread: int, task: Any, team: Team, arguments: tuple[Any, ...]) -> None:
    task(index, span_at(team.private + thread * team.private_bytes), *arguments)


@inline
def _run_job(board_address: int, threads: int, count: int, entry: int, arguments: int) -> None:
    board = span_at(board_address, "int64")
    if threads == 1 or count <= 1 or not compare_and_swap(board, TAKEN, 0, 1):
        for index in range(count):
            run_task(entry, arguments, index, 0)
        return
    board[ENTRY], board[ARGUMENTS], board[FLOAT_MODE] = entry, arguments, float_mode()
    for first in range(0, count, _MASK):
        posted = count - first if count - first < _MASK else _MASK
        board[FIRST], board[UNFINISHED] = first, posted
        atomic_store(board, TICKET, (threads << _BITS | posted) << _BITS)
        spins = 0
        while atomic_load(board, UNFINISHED):
            spins = _work_or_spin(board, 0, spins)
    atomic_store(board, TAKEN, 0)


@inline
def _work_or_spin(board: Span, thread: int, spins: int) -> int:
    """Run a task if there is one. Return the number of tries in a row that found none."""
    ticket = atomic_load(board, TICKET)
    start, end = ticket & _MASK, ticket >> _BITS & _MASK
    if start == end or thread >= ticket >> 2 * _BITS:
        pause()
        if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
            call_c(board[YIELD])
        return spins + 1
    index, rest = (end - 1, ticket - (1 << _BITS)) if thread & 1 else (start, ticket + 1)
    if compare_and_swap(board, TICKET, ticket, rest):
        # The job cannot end while a task is claimed, so only now is it safe to read.
        if thread:
            swap_float_mode(board[FLOAT_MODE])
        run_task(board[ENTRY], board[ARGUMENTS], board[FIRST] + index, thread)
        atomic_add(board, UNFINISHED, -1)
    return 0


def serve(thread: int, patience: int, board: Span) -> None:
    """A worker's loop, which it leaves after `patience` idle spins in a row.

    Only Python can wake it, so a kernel's serial stretch should be shorter than that.
    """
    spins = 0
    while spins < patience and not atomic_load(board, STOP):
        spins = _work_or_spin(board, thread, spins)
        in_a_job = spins == patience // 2 and atomic_load(board, TAKEN)
        if in_a_job and thread < atomic_load(board, TICKET) >> 2 * _BITS:
            spins = 0  # stay to its end, since another may follow
