"""Where a call's time goes: compiling, choosing an algorithm, and the kernel."""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from cpukernels.dispatch.profiling import profile
from cpukernels.dispatch.settings import config
from cpukernels.jit.compiled import compile_listeners

_REPEAT_SECONDS = 0.01
_limits = itertools.count(1 << 60)  # of workspace: none binds, and each makes the call a new one


class Phases(NamedTuple):
    """Seconds."""

    compile: float  # what the first call took beyond the rest: compiling, or loading from disk
    compiled: int  # functions that were not on disk
    first_selection: float  # checking the arguments and ranking the algorithms, for a new shape
    warm_selection: float  # finding that choice again
    kernel: float  # with allocating the result


def _until_the_kernel(ours: Callable[[], Any], *, anew: bool) -> float:
    """The least time from a call to the start of its kernel."""
    times: list[float] = []
    end = time.perf_counter() + _REPEAT_SECONDS
    while not times or (time.perf_counter() < end and len(times) < (3 if anew else 100)):
        with config(workspace_limit=next(_limits) if anew else None), profile() as log:
            start = time.perf_counter()
            ours()
        times.append(log.calls[0].start - start if log.calls else 0.0)
    return min(times)


def first_calls(ours: Callable[[], Any]) -> Callable[[float], Phases]:
    """Make the first calls. The result takes the time of a whole warm call, from a race."""
    compiled: list[str] = []
    compile_listeners.append(compiled.append)
    try:
        start = time.perf_counter()
        ours()
        first = time.perf_counter() - start
    finally:
        compile_listeners.remove(compiled.append)
    selection, warm = (_until_the_kernel(ours, anew=anew) for anew in (True, False))

    def phases(whole: float) -> Phases:
        kernel = max(whole - warm, 0)
        return Phases(max(first - selection - kernel, 0), len(compiled), selection, warm, kernel)

    return phases
