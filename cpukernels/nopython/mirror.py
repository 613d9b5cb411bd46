"""Each thread's settings as a number, for compiled code to read without the GIL.

`config` keeps settings in a context variable, which only Python can read. So each change is
mirrored in a thread-local word of C. A thread's context also changes under asyncio, of which
nobody is told, but CPython counts those switches: a word is valid for the count that it holds.

Numba's `prange` workers have no context. They follow the block that was opened last.
"""

import contextvars
import ctypes
import itertools
from array import array
from typing import Any, NamedTuple

from cpukernels.dispatch.settings import Settings, current_settings
from cpukernels.simd import atomic_load, inline, span_at
from cpukernels.simd.calls import call_c

UNKNOWN = 1  # the number of settings that Python has to see to: a profile's, or a stale word's
_COUNT_BITS = 32
_COUNT_MASK = (1 << _COUNT_BITS) - 1
_STATE_WORDS = 32  # a `PyThreadState` has more


def _c_function(name: str, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *arguments)((name, ctypes.pythonapi))


_thread_state = _c_function("PyThreadState_Get")
_set_local = _c_function("PyThread_tss_set", ctypes.c_int64, ctypes.c_int64)


def thread_local_word() -> int:
    """A key for `PyThread_tss_get` and `PyThread_tss_set`. Each thread's word starts as 0."""
    key = _c_function("PyThread_tss_alloc")()
    _c_function("PyThread_tss_create", ctypes.c_int64)(key)
    return key


def _count_word() -> int:
    """Find `context_ver` in a thread's state, or give 0. It starts as 1."""
    state = (ctypes.c_int64 * _STATE_WORDS).from_address(_thread_state())
    before, runs = state[:], 7
    for _ in range(runs):
        contextvars.Context().run(int)
    found = [i for i in range(_STATE_WORDS) if state[i] - before[i] == 2 * runs]
    return found[0] if len(found) == 1 else 0


class Mirror(NamedTuple):
    """Where compiled code finds the numbers."""

    key: int  # of a word that holds a number, and below it the switches of context so far
    count_word: int
    latest: int  # the address of the workers' number


_DEFAULT = Settings()
_numbers, _unused_numbers = {_DEFAULT.key: 0}, itertools.count(UNKNOWN + 1)
_open: dict[int, Settings] = {}
_latest = array("q", [0])
MIRROR = Mirror(thread_local_word(), _count_word(), _latest.buffer_info()[0])


def number_of(settings: Settings) -> int:
    """A number that equal settings share."""
    if settings.logs or not MIRROR.count_word:
        return UNKNOWN
    if settings.key not in _numbers:
        _numbers.setdefault(settings.key, next(_unused_numbers))
    return _numbers[settings.key]


def latest_settings() -> Settings:
    """Those of the open block, in any thread, that was opened last."""
    return [_DEFAULT, *_open.values()][-1]


def refresh() -> None:
    """Mirror this thread's settings, and the workers'."""
    switches = ctypes.c_int64.from_address(_thread_state() + 8 * MIRROR.count_word).value - 1
    _set_local(MIRROR.key, number_of(current_settings()) << _COUNT_BITS | switches & _COUNT_MASK)
    while _latest[0] != (number := number_of(latest_settings())):  # another thread may write, too
        _latest[0] = number


def note_block(settings: Settings, is_open: bool) -> None:
    """Follow a block of settings that has just opened or closed."""
    if is_open and not (settings.explaining or settings.dry):
        _open[id(settings)] = settings
    else:
        _open.pop(id(settings), None)
    refresh()


@inline
def settings_number(mirror: Mirror, thread_state: int) -> int:
    """The number of this thread's settings. A worker has no state."""
    if not thread_state:
        return atomic_load(span_at(mirror.latest, "int64"), 0)
    word = call_c("PyThread_tss_get", mirror.key)
    switches = span_at(thread_state, "int64")[mirror.count_word] - 1
    return UNKNOWN if (word ^ switches) & _COUNT_MASK else word >> _COUNT_BITS
