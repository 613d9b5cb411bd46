"""A call under load: for a long time, and from several threads at once."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import psutil

from cpukernels.bench.measure.case import Contenders, Measurement
from cpukernels.bench.measure.conditions import clock_mhz
from cpukernels.tuning.timing import Timing, race

_WINDOWS = 20
_SHIFT_SECONDS = 0.01  # of calls by each caller, so that starting it takes no share of the time


class Window(NamedTuple):
    """A stretch of a soak."""

    elapsed: float  # at its end
    seconds: float  # for one call
    resident: int  # bytes of this process in memory
    mhz: float | None


class Soak(NamedTuple):
    """Calls without a pause."""

    windows: list[Window]

    @property
    def ends(self) -> tuple[float, float]:
        """The time of a call, in the first quarter and in the last."""
        times, quarter = [each.seconds for each in self.windows], max(len(self.windows) // 4, 1)
        return statistics.median(times[:quarter]), statistics.median(times[-quarter:])

    @property
    def slowdown(self) -> float:
        return self.ends[1] / self.ends[0] - 1

    @property
    def growth(self) -> int:
        """Bytes."""
        return self.windows[-1].resident - self.windows[0].resident


def soak(ours: Callable[[], Any], seconds: float, report: Callable[[float], None]) -> Soak:
    """`report` is told what share of the time has passed."""
    windows: list[Window] = []
    start, process = time.perf_counter(), psutil.Process()
    for count in range(1, _WINDOWS + 1):
        turns: list[float] = []
        while time.perf_counter() < start + seconds * count / _WINDOWS or not (turns or windows):
            turns += race({"soak": ours}, rounds=1)["soak"].turns
            report(min((time.perf_counter() - start) / seconds, 1))
        if turns:
            elapsed, resident = time.perf_counter() - start, process.memory_info().rss
            windows.append(Window(elapsed, statistics.median(turns), resident, clock_mhz()))
    return Soak(windows)


class Crowd(NamedTuple):
    """Several callers at once. A timing is the time that passes for each call that ends."""

    callers: int
    timings: dict[str, Timing]


def crowd(contenders: Contenders, alone: Measurement, callers: int, rounds: int) -> Crowd:
    """Race each contender as this many threads call it."""
    calls = {name: max(int(_SHIFT_SECONDS / x.seconds), 1) for name, x in alone.timings.items()}

    def shift(name: str) -> None:
        for _ in range(calls[name]):
            contenders[name]()

    with ThreadPoolExecutor(callers) as threads:

        def together(name: str) -> None:
            list(threads.map(shift, [name] * callers))

        runners = {name: partial(together, name) for name in contenders}
        timings = race(runners, rounds=rounds, threaded=True)
    return Crowd(callers, {name: x.per(callers * calls[name]) for name, x in timings.items()})
