"""Work that a signal must not cut short or enter a second time.

Python runs a signal's handler on the main thread, between any two calls. An exception from there
makes llvmlite free a module twice, and `threading` lose a thread; one that lands in a callback, a
finaliser or an `except` clause is swallowed. No handler runs on any other thread.
"""

import _thread
import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

from cpukernels.jit.compiler import COMPILER_LOCK

T = TypeVar("T")

_POLL_SECONDS = 0.05  # on Windows, a signal does not end a wait


def uninterrupted(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` on a thread of its own, and wait for it.

    A handler's exception ends the wait at once, and the function runs on to its end.
    """
    if COMPILER_LOCK.is_locked():  # by this thread, which the other might have to wait for
        return function(*arguments)
    results: list[T] = []
    errors: list[BaseException] = []
    running = _thread.allocate_lock()
    running.acquire()

    def run() -> None:
        try:
            results.append(function(*arguments))
        except BaseException as error:
            errors.append(error)
        running.release()

    try:  # in one step, which `Thread.start` is not
        _thread.start_new_thread(contextvars.copy_context().run, (run,))
    except RuntimeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # it is a handler's
            raise
        return function(*arguments)  # the system has no more threads, or Python is shutting down
    while not running.acquire(timeout=_POLL_SECONDS):
        pass
    if errors:
        raise errors.pop()
    return results[0]
