"""The one timing routine: contenders take turns, so that a drifting clock treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_TURN_SECONDS = 0.02  # long enough for the clock speed to settle on a contender's instructions
_SAMPLE_SECONDS = 0.001


class Timing(NamedTuple):
    """Seconds for one call, in each turn."""

    turns: list[float]

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        if len(self.turns) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.turns, n=4, method="inclusive")
        return (high - low) / self.seconds

    def per(self, work: float) -> "Timing":
        """The time for one unit of this much work."""
        return Timing([turn / work for turn in self.turns])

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


def race(
    contenders: Mapping[str, Callable[[], Any]],
    *,
    rounds: int = 7,
    threaded: bool = False,
    evict: Callable[[], Any] | None = None,
) -> dict[str, Timing]:
    """Time functions that have been called before. A turn counts as its fastest sample.

    With `evict`, a turn is one call instead, which follows a call of `evict`.
    """
    firsts = {name: max(_sample(f, 1), 1e-7) for name, f in contenders.items()}  # a clock's tick
    batch = {name: max(int(_SAMPLE_SECONDS / first), 1) for name, first in firsts.items()}
    timings = {name: Timing([]) for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            if evict:
                evict()
            if threaded:
                _let_workers_sleep()
            if evict:
                timings[name].turns.append(_sample(function, 1))
                continue
            samples: list[float] = []
            end = time.perf_counter() + _TURN_SECONDS
            # The first call warms the caches, unless it is too long for that to matter.
            while time.perf_counter() < end or (len(samples) < 2 and sum(samples) < 0.1):
                samples.append(_sample(function, batch[name]))
            timings[name].turns.append(min(samples))
    return timings


Progress = Callable[[str, float], None]  # of what is being done, and the share that is finished
