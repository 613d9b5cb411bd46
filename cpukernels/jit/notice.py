"""Telling the user why a call is slow, once it has spent a second compiling."""

import _thread
import logging
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PATIENCE = 1.0  # seconds
_LONGEST_GAP = 0.25  # seconds between two compilations that the user feels as one wait

_wait_began = _last_ended = -math.inf


def _show(text: str, done: threading.Event) -> None:
    """Keep a line on a terminal or in a notebook until `done` is set, or else log it."""
    stream = sys.stderr
    in_notebook = type(stream).__module__.startswith("ipykernel")
    if not (in_notebook or (hasattr(stream, "isatty") and stream.isatty())):
        logging.getLogger("cpukernels").info(text)
        return
    print(f"\rcpukernels: {text}", end="", file=stream, flush=True)
    done.wait()
    print("\r", " " * len(f"cpukernels: {text}"), "\r", sep="", end="", file=stream, flush=True)


@contextmanager
def announcing(name: str) -> Iterator[None]:
    """Name the function that this block compiles, if the wait grows long. One block runs at a time.

    A call may need a dozen short compilations in a row, so the wait counts from the first of them.
    """
    global _wait_began, _last_ended
    done, erased = threading.Event(), threading.Event()

    def watch() -> None:
        with suppress(OSError, ValueError):  # the stream is closed
            if not done.wait(_wait_began + _PATIENCE - time.monotonic()):
                _show(f"compiling {name} for its first use", done)
        erased.set()

    if time.monotonic() - _last_ended > _LONGEST_GAP:
        _wait_began = time.monotonic()
    try:
        _thread.start_new_thread(watch, ())
    except RuntimeError:  # the system has no more threads, or Python is shutting down
        erased.set()
    try:
        yield
    finally:
        done.set()
        erased.wait(_PATIENCE)  # no longer: our caller may hold the stream's lock
        _last_ended = time.monotonic()
