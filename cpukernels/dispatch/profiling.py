"""`profile`: which algorithm each call ran, and for how long."""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from cpukernels.dispatch.settings import Settings, changed_settings, current_settings
from cpukernels.dispatch.signature import Request, signature_of
from cpukernels.files import write_atomically

TRACE_FORMAT = {"format": "cpukernels.trace", "version": 1}


@dataclass(frozen=True)
class ProfiledCall:
    """One call. Its time leaves out planning and compiling."""

    op: str
    algo: str
    shapes: tuple[tuple[int, ...], ...]
    seconds: float
    start: float  # by `time.perf_counter`
    _signature: str = field(default="{}", repr=False)  # JSON, which equal calls share


def record(
    settings: Settings, request: Request, algo: str, inputs: tuple[Any, ...], start: float
) -> None:
    """Log a call that has just ended."""
    seconds = time.perf_counter() - start
    shapes = tuple(x.shape for x in inputs if x is not None)
    signature = sys.intern(json.dumps(signature_of(request, settings) or {}))
    call = ProfiledCall(request.op, algo, shapes, seconds, start, signature)
    for log in settings.logs:
        log.append(call)


@dataclass
class Profile:
    """The calls made within a `profile` block, in order."""

    calls: list[ProfiledCall] = field(default_factory=list)

    def table(self) -> str:
        """The time for each operator, algorithm and shapes, longest first."""
        groups = defaultdict(list)
        for call in self.calls:
            groups[call.op, call.algo, " ".join(map(str, call.shapes))].append(call.seconds)
        total = sum(call.seconds for call in self.calls) or 1.0
        lines = [f"{'op':<16}{'algo':<12}{'calls':>7}{'ms':>11}{'share':>7}  shapes"]
        for (op, algo, shapes), times in sorted(groups.items(), key=lambda group: -sum(group[1])):
            figures = f"{len(times):>7}{1e3 * sum(times):>11.3f}{sum(times) / total:>7.0%}"
            lines.append(f"{op:<16}{algo:<12}{figures}  {shapes}")
        return "\n".join(lines)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the calls in the Chrome trace format, which Perfetto and `cpukernels tune` open."""
        origin = min((call.start for call in self.calls), default=0.0)
        events = [
            {
                "name": call.op,
                "ph": "X",  # a complete event; its times are in microseconds
                "ts": 1e6 * (call.start - origin),
                "dur": 1e6 * call.seconds,
                "pid": os.getpid(),
                "tid": 0,
                "args": {"algo": call.algo, "shapes": call.shapes, **json.loads(call._signature)},
            }
            for call in self.calls
        ]
        trace = {"traceEvents": events, "otherData": TRACE_FORMAT}
        write_atomically(path, json.dumps(trace).encode())


@contextmanager
def profile() -> Iterator[Profile]:
    """Record the operators that this thread or asyncio task calls within a `with` block.

    Examples
    --------
    >>> with ck.profile() as p:
    ...     _ = ck.matmul(np.ones((2, 3)), np.ones((3, 4)), algo="direct")
    >>> [(call.op, call.algo, call.shapes) for call in p.calls]
    [('matmul', 'direct', ((2, 3), (3, 4)))]
    """
    result = Profile()
    with changed_settings(logs=(*current_settings().logs, result.calls)):
        yield result
