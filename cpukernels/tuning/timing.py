"""The one timing routine: contenders take turns, so that a drifting clock treats them alike.

A race also notes the CPU time of this process and of all others, from which `why_busy` tells
whether its times can be trusted. Spinning workers, ours or a peer's, belong to this process.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import psutil

_TURN_SECONDS = 0.02  # long enough for the clock speed to settle on a contender's instructions
_SAMPLE_SECONDS = 0.001
_TICK = 1 / 64  # seconds: the coarsest step in which a system counts CPU time
_LEAST_WINDOW = 0.2  # seconds; over less, a tick on each CPU would look like a load
_LEAST_RUNNING = 0.8
_MOST_SPREAD = 0.5  # an idle virtual machine's speed swings by 40%
_LEAST_TURNS = 5  # with fewer, one stray turn moves a quartile
_SLACK, _SLACK_A_THREAD = 0.25, 0.03  # CPUs, for the odd jobs of an idle system
_WORKING = "user", "nice", "system", "irq", "softirq", "steal"  # the states of a CPU in use


class Timing(NamedTuple):
    """Seconds for one call, in each turn."""

    turns: list[float]
    running: float = 1.0  # the CPU time of this process over the wall time, during these turns
    others: float = 0.0  # the CPUs that other programs used during the race

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)

    @property
    def quartiles(self) -> tuple[float, float]:
        """The times between which the middle half of the turns lies."""
        if len(self.turns) < 2:
            return self.seconds, self.seconds
        low, _, high = statistics.quantiles(self.turns, n=4, method="inclusive")
        return low, high

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, high = self.quartiles
        return (high - low) / self.seconds

    def per(self, work: float) -> "Timing":
        """The time for one unit of this much work."""
        return self._replace(turns=[turn / work for turn in self.turns])

    def over(self, other: "Timing") -> float:
        """The ratio to another time from the same race: the median of the rounds' ratios."""
        return statistics.median(x / y for x, y in zip(self.turns, other.turns, strict=True))


def _sample(function: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def _let_workers_sleep() -> None:
    """Wait, a second at most, until no other thread spins: OpenBLAS's do for a tenth of one."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _cpu_seconds() -> list[float]:
    """How long each CPU that this process may run on has worked, for any process."""
    cpus, process = psutil.cpu_times(percpu=True), psutil.Process()
    ours = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(cpus))
    return [sum(getattr(cpus[i], x, 0) for x in _WORKING) for i in ours if i < len(cpus)]


def _turn(function: Callable[[], Any], calls: int, seconds: float) -> float:
    samples: list[float] = []
    end = time.perf_counter() + seconds
    # The first call warms the caches, unless it is too long for that to matter.
    while time.perf_counter() < end or (len(samples) < 2 and sum(samples) < 0.1):
        samples.append(_sample(function, calls))
    return min(samples)


def race(
    contenders: Mapping[str, Callable[[], Any]],
    *,
    rounds: int = 7,
    threaded: bool = False,
    evict: Callable[[], Any] | None = None,
    turn: float = _TURN_SECONDS,
) -> dict[str, Timing]:
    """Time functions that have been called before. A turn counts as its fastest sample.

    With `evict`, a turn is one call instead, which follows a call of `evict`.
    """
    firsts = {name: max(_sample(f, 1), 1e-7) for name, f in contenders.items()}  # a clock's tick
    batch = {name: max(int(_SAMPLE_SECONDS / first), 1) for name, first in firsts.items()}
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    cpu, wall = dict.fromkeys(contenders, _TICK), dict.fromkeys(contenders, 1e-7)
    start, others = time.perf_counter(), time.process_time() - sum(_cpu_seconds())
    for _ in range(rounds):
        for name, function in contenders.items():
            if evict:
                evict()
            if threaded:
                _let_workers_sleep()
            cpu_before, before = time.process_time(), time.perf_counter()
            turns[name].append(
                _sample(function, 1) if evict else _turn(function, batch[name], turn)
            )
            wall[name] += time.perf_counter() - before
            cpu[name] += time.process_time() - cpu_before
    others += sum(_cpu_seconds()) - time.process_time()
    others /= max(time.perf_counter() - start, _LEAST_WINDOW)
    return {name: Timing(turns[name], cpu[name] / wall[name], others) for name in contenders}


def why_busy(timings: Mapping[str, Timing], threads: int, *, cold: bool = False) -> str | None:
    """The sign, if there is one, that other work disturbed a race on this many threads.

    A load slows every contender, so one that sleeps or is erratic by itself is no sign. Nor is the
    spread of a `cold` race, whose turns are single calls.
    """
    all_of, cpus = timings.values(), len(_cpu_seconds())
    if (running := statistics.median_high(x.running for x in all_of)) < _LEAST_RUNNING:
        return f"this process ran for only {running:.0%} of the time"
    threads = min(threads, cpus)
    spare = cpus - threads + _SLACK + _SLACK_A_THREAD * threads
    if (others := max(x.others for x in all_of)) > spare:
        return f"other programs used {others:.1f} CPUs of {cpus}"
    spread = statistics.median_low(x.spread * (len(x.turns) >= _LEAST_TURNS) for x in all_of)
    if spread > _MOST_SPREAD and not cold:
        return f"the turns have a spread of {spread:.0%}"
    return None


def undisturbed(
    attempt: Callable[[], dict[str, Timing]], threads: int
) -> tuple[dict[str, Timing], str | None]:
    """Run a race, and once more if it was disturbed. Give the last one's times and `why_busy`."""
    timings = attempt()
    if why_busy(timings, threads):
        timings = attempt()
    return timings, why_busy(timings, threads)


Progress = Callable[[str, float], None]  # of what is being done, and the share that is finished
