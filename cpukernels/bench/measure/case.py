"""A benchmark case, and measuring it beside its peers."""

import importlib
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numba
import numpy as np
import threadpoolctl

import cpukernels
from cpukernels.bench.measure.limits import Probe, evictor, limit_probe
from cpukernels.dispatch.profiling import profile
from cpukernels.tuning.timing import Timing, race, why_busy

OURS = "ours"
Contenders = Mapping[str, Callable[[], Any]]


@dataclass(frozen=True)
class Case:
    """One shape of one operator.

    `prepare(threads)` makes the inputs and returns a function for `OURS` and for each peer that is
    installed. Each allocates its own result. `limit` names what bounds the case: a probe of it
    then joins the race, with the case's `flops` or `bytes`.
    """

    group: str  # the cases that share a target
    name: str
    prepare: Callable[[int], Contenders]
    flops: int = 0
    bytes: int = 0
    tolerance: float = 1e-4  # between our result and a peer's, relative to the largest value
    limit: Literal["fma", "read", "copy"] | None = None
    op: str = ""  # needed only if it is not the first operator that the name or the group names


@dataclass(frozen=True)
class Composite:
    """Our contender, where it is more than a `partial` of one operator."""

    run: Callable[..., Any]  # passes its keywords on to that operator
    main: partial[Any]  # the call that reports describe

    def __call__(self, **keywords: Any) -> Any:
        return self.run(**keywords)


def peer(name: str) -> Any:
    """A peer's module, or None if it is not installed."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return None


@contextmanager
def everyone_on(threads: int) -> Iterator[None]:
    """Give us, `prange` and each peer that has been imported this many threads."""
    with ExitStack() as stack:
        with suppress(ValueError):  # Numba has started no threads, or has fewer than that
            numba.threading_layer()
            stack.callback(numba.set_num_threads, numba.get_num_threads())
            numba.set_num_threads(threads)
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if cv2 := sys.modules.get("cv2"):
            stack.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(threads)
        stack.enter_context(threadpoolctl.threadpool_limits(threads))
        yield


@dataclass(frozen=True)
class Measurement:
    """The outcome of a case."""

    case: Case
    threads: int
    algo: str
    timings: Mapping[str, Timing]
    probes: Mapping[str, Timing] = field(default_factory=dict)  # seconds a flop, or a byte
    rungs: Mapping[str, Timing] = field(default_factory=dict)  # our algorithms, if they raced
    kernels: Mapping[str, Timing] = field(default_factory=dict)  # a user's own
    busy: str | None = None  # a sign that other work disturbed the race

    @property
    def best_peer(self) -> str | None:
        peers = (name for name in self.timings if name != OURS)
        return min(peers, key=lambda name: self.timings[name].seconds, default=None)

    @property
    def ratio(self) -> float | None:
        """The best peer's time over ours."""
        return self.timings[self.best_peer].over(self.timings[OURS]) if self.best_peer else None

    @property
    def share(self) -> float | None:
        """The share of the case's limit that we reach."""
        limit = self.case.limit
        work = self.case.flops if limit == "fma" else self.case.bytes
        return work * self.probes[limit].over(self.timings[OURS]) if limit else None


def agree(ours: Any, theirs: Any, tolerance: float) -> bool:
    """Whether two results are equal, within a share of the largest value."""
    if isinstance(ours, tuple) != isinstance(theirs, tuple):  # PyTorch's `median` adds indices
        return False
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    for pair in pairs:
        # PyTorch cannot hand its bfloat16 to NumPy.
        mine, other = (np.asarray(x.double() if hasattr(x, "double") else x, float) for x in pair)
        allowed = tolerance * np.max(np.abs(other), initial=0, where=np.isfinite(other))
        if mine.shape != other.shape or not np.allclose(mine, other, 0, allowed, equal_nan=True):
            return False
    return True


def measure(
    case: Case,
    contenders: Contenders,
    threads: int,
    rounds: int = 7,
    *,
    cold: bool = False,
    probes: Mapping[str, Probe] | None = None,
    rungs: Contenders | None = None,
    kernels: Contenders | None = None,
) -> Measurement:
    """Check that a case's contenders agree, and then race them, beside the extras that are given.

    If `cold`, the caches are emptied before each call.
    """
    probes, rungs, kernels = dict(probes or {}), rungs or {}, kernels or {}
    if case.limit and case.limit not in probes:
        probes[case.limit] = limit_probe(case.limit, case.bytes, threads, cold=cold)
    with everyone_on(threads):
        with profile() as calls:
            ours = contenders[OURS]()
        for name in contenders.keys() - {OURS}:
            if not agree(ours, contenders[name](), case.tolerance):
                raise AssertionError(f"{case.group} {case.name}: our result differs from {name}'s")
        runners = dict(contenders) | {f"probe {name}": each[0] for name, each in probes.items()}
        runners |= {f"algo {name}": rung for name, rung in rungs.items()}
        runners |= {f"with {name}": kernel for name, kernel in kernels.items()}
        evict = evictor(threads) if cold else None
        timings = race(runners, rounds=rounds, threaded=threads > 1, evict=evict)
    algos = dict.fromkeys(call.algo for call in calls.calls)
    return Measurement(
        case,
        threads,
        "+".join(algos) if len(algos) < 3 else "several",
        {name: timings[name] for name in contenders},
        {name: timings[f"probe {name}"].per(work) for name, (_, work) in probes.items()},
        {name: timings[f"algo {name}"] for name in rungs},
        {name: timings[f"with {name}"] for name in kernels},
        why_busy(timings, threads, cold=cold),
    )


def geometric_mean(measurements: Iterable[Measurement]) -> float | None:
    """The geometric mean of the ratios, as far as there were peers."""
    ratios = [each.ratio for each in measurements if each.ratio]
    return statistics.geometric_mean(ratios) if ratios else None


def _words(case: Case) -> list[str]:
    return re.findall(r"\w+", f"{case.name} {case.group}")


def operator_of(case: Case) -> str:
    """Its operator's name, found without making its arrays."""
    return case.op or next((word for word in _words(case) if word in cpukernels.__all__), "")


def dtype_of(case: Case) -> str:
    """The dtype that a case names, or else float32."""
    named = (word for word in _words(case) if re.fullmatch(r"(b?float|u?int)\d+", word))
    return next(named, "float32")


def label(case: Case) -> str:
    """A name that can stand without its group."""
    operator = operator_of(case)
    return case.name if operator and operator in case.name else f"{case.group}: {case.name}"
