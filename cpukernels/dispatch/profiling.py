"""`profile`: which algorithm each call ran, and for how long."""

import itertools
import json
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from cpukernels.dispatch.settings import Settings, changed_settings, current_settings
from cpukernels.dispatch.signature import Request, signature_of
from cpukernels.files import write_atomically

TRACE_FORMAT = {"format": "cpukernels.trace", "version": 1}
_MOST_SHAPES = 8  # that a row shows
_MANY_LENGTHS, _SMALL_STEP = 8, 16  # a model's layers have fewer widths, which lie further apart

Shapes = tuple[tuple[int, ...], ...]
Pattern = tuple[tuple[int | None, ...], ...]  # shapes, with None for a length that varies


@dataclass(frozen=True)
class ProfiledCall:
    """One call. Its time leaves out planning and compiling."""

    op: str
    algo: str
    shapes: Shapes  # of the arguments as they were passed: a packed weight has its logical shape
    seconds: float
    start: float  # by `time.perf_counter`
    thread: int = 0  # the caller's `threading.get_native_id`
    _signature: str = field(default="{}", repr=False)  # JSON, which equal calls share


def _shapes_in(outlines: Iterable[Any]) -> Iterator[tuple[int, ...]]:
    for each in outlines:
        if isinstance(each, list):
            yield from _shapes_in(each)
        elif isinstance(each, dict) and "shape" in each:
            yield tuple(each["shape"])


def record(
    settings: Settings, request: Request, algo: str, inputs: tuple[Any, ...], start: float
) -> None:
    """Log a call that has just ended."""
    seconds = time.perf_counter() - start
    signature = signature_of(request, settings) or {}
    arguments = (x for name, x in signature.get("arguments", {}).items() if name != "out")
    unnamed = (x.shape for x in inputs if x is not None and x.shape)  # as a fused function's are
    shapes = tuple(_shapes_in(arguments)) or tuple(unnamed)
    thread, text = threading.get_native_id(), sys.intern(json.dumps(signature))
    call = ProfiledCall(request.op, algo, shapes, seconds, start, thread, text)
    for log in settings.logs:
        log.append(call)


def _series(distinct: Iterable[Shapes]) -> Iterable[list[Shapes]]:
    """Gather the shapes that differ only in a length that takes many values, or small steps."""
    left, lengths = dict.fromkeys(distinct), defaultdict[Pattern, list[int]](list)
    for shapes in left:
        for n in dict.fromkeys(itertools.chain(*shapes)):
            lengths[tuple(tuple(None if x == n else x for x in shape) for shape in shapes)].append(
                n
            )
    for pattern, found in sorted(lengths.items(), key=lambda item: -len(item[1])):
        is_dense = max(found) - min(found) <= _SMALL_STEP * (len(found) - 1)
        if len(found) > _MANY_LENGTHS or (len(found) > 2 and is_dense):
            # A length that happens to equal another extent was noted under another pattern.
            tried = dict.fromkeys([*found, *filter(None, itertools.chain(*pattern))])
            filled = (
                tuple(tuple(n if x is None else x for x in y) for y in pattern) for n in tried
            )
            if members := [each for each in filled if left.pop(each, True) is None]:
                yield members
    yield from ([each] for each in left)


def _spelled(series: list[Shapes]) -> str:
    """Such as "(8, 1, 64) (8, 1..512, 64)"."""

    def extent(*values: int) -> str:
        return f"{min(values)}..{max(values)}" if len(set(values)) > 1 else str(values[0])

    shapes = ([*map(extent, *each)] for each in zip(*series, strict=True))
    return " ".join(f"({', '.join(each)}{',' * (len(each) == 1)})" for each in shapes)


@dataclass
class Profile:
    """The calls made within a `profile` block, in order."""

    calls: list[ProfiledCall] = field(default_factory=list)

    def table(self) -> str:
        """The time for each operator, algorithm and shapes, longest first.

        Calls that differ only in a growing length share a row, which gives its range: `1..512`.
        """
        kinds = defaultdict[tuple[str, str, bool], defaultdict[Shapes, list[float]]](
            lambda: defaultdict(list)
        )
        for call in self.calls:
            kind = call.op, call.algo, len(call.shapes) > _MOST_SHAPES
            kinds[kind][call.shapes[:_MOST_SHAPES]].append(call.seconds)
        groups = [
            (op, algo, [x for each in series for x in times[each]], _spelled(series) + " ..." * cut)
            for (op, algo, cut), times in kinds.items()
            for series in _series(times)
        ]
        total = sum(call.seconds for call in self.calls) or 1.0
        rows = [("op", "algo", "calls", "ms", "share", "shapes")]
        for op, algo, x, shapes in sorted(groups, key=lambda group: -sum(group[2])):
            rows.append(
                (op, algo, str(len(x)), f"{1e3 * sum(x):.3f}", f"{sum(x) / total:.0%}", shapes)
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{side}{width}" for side, width in zip("<<>>><", widths, strict=True)]
        return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)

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
                "tid": call.thread,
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
