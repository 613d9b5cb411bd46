"""What the machine can do at best: its FMA peak and its memory bandwidth."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.machine import machine
from cpukernels.runtime.results import new_array
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import aligned_empty
from cpukernels.simd import Span, Vector, fma, inline, lanes, load, native_lanes, store, traced
from cpukernels.tuning.timing import race, why_busy

_CHAINS = 12  # more than latency times FMA units on x86, and few enough for 16 registers
_STREAMS = 4  # one core needs several to keep its memory requests in flight
_SUMS = 2 * _STREAMS  # with one for each, the latency of adding would hide the speed of L1
_LEAST_READ = 4 << 20  # bytes a thread, so that the launch takes no share of the time
_MOST_EVICTED = 1 << 30

Probe = tuple[Callable[[], None], int]  # a function, and the flops or bytes of one call


class Limits(NamedTuple):
    """The best that was measured on this many threads."""

    threads: int
    gflops: dict[str, float]  # for each dtype
    gbytes: dict[str, float]  # GB/s read from each level of cache, and from memory
    busy: str | None = None  # a sign that other work disturbed the probes


class _Job(NamedTuple):
    tasks: int
    steps: int
    passes: int = 1


@traced
def _first_vectors(data: Span, count: int) -> tuple[Vector, ...]:
    return tuple(load(data, i * lanes(data)) for i in range(count))


@traced
def _advance_chains(chains: tuple[Vector, ...], x: Vector) -> tuple[Vector, ...]:
    return tuple(fma(x, x, chain) for chain in chains)


@traced
def _total(vectors: tuple[Vector, ...]) -> Any:
    return sum(vectors[1:], vectors[0])


@inline
def _fma_task(index: int, _: Span, job: _Job, data: Span, out: Span) -> None:
    chains, x = _first_vectors(data, _CHAINS), load(data)
    for _step in range(job.steps):
        chains = _advance_chains(chains, x)
    store(out, index * lanes(out), _total(chains))


@kernel
def _fma_loop(team: Team, job: _Job, data: Span, out: Span) -> None:
    parallel(team, job.tasks, _fma_task, (job, data, out))


def fma_probe(element: str, threads: int) -> Probe:
    """A function that does nothing but FMAs, and its flops."""
    steps, width = 100_000, native_lanes(element)
    data, out = np.full(_CHAINS * width, 1e-3, element), np.empty(threads * width, element)
    launch = _fma_loop.bind(_Job(threads, steps), (element, element), threads)
    return functools.partial(launch, data, out), 2 * threads * steps * _CHAINS * width


@traced
def _add_streams(sums: tuple[Vector, ...], data: Span, length: int) -> tuple[Vector, ...]:
    places = (i // 2 * length + i % 2 * lanes(data) for i in range(len(sums)))
    return tuple(total + load(data, place) for total, place in zip(sums, places, strict=True))


@inline
def _read_task(index: int, _: Span, job: _Job, data: Span, out: Span) -> None:
    part = data + index * _STREAMS * job.steps
    sums = _first_vectors(part, _SUMS)
    for _pass in range(job.passes):
        for i in range(0, job.steps, 2 * lanes(data)):
            sums = _add_streams(sums, part + i, job.steps)
    store(out, index * lanes(out), _total(sums))


@kernel
def _read_loop(team: Team, job: _Job, data: Span, out: Span) -> None:
    parallel(team, job.tasks, _read_task, (job, data, out))


def read_probe(nbytes: int, threads: int, *, once: bool = False) -> Probe:
    """A probe that only reads about this many bytes. A few are read many times, unless `once`."""
    width = 2 * native_lanes("float32")
    steps = max(nbytes // (4 * _STREAMS * threads * width), 1) * width
    data = aligned_empty(4 * _STREAMS * threads * steps).view(np.float32)
    data[:] = 1
    job = _Job(threads, steps, 1 if once else max(_LEAST_READ * threads // data.nbytes, 1))
    launch = _read_loop.bind(job, ("float32", "float32"), threads)
    out = np.empty(threads * width, np.float32)
    return functools.partial(launch, data, out), job.passes * data.nbytes


@inline
def _copy_task(index: int, _: Span, job: _Job, data: Span, out: Span) -> None:
    for i in range(index * job.steps, (index + 1) * job.steps, lanes(data)):
        store(out, i, load(data, i))


@kernel
def _copy_loop(team: Team, job: _Job, data: Span, out: Span) -> None:
    parallel(team, job.tasks, _copy_task, (job, data, out))


def copy_probe(nbytes: int, threads: int) -> Probe:
    """A copy into a new array that reads and writes about this many bytes, and their number."""
    width = native_lanes("float32")
    steps = max(nbytes // (8 * threads * width), 1) * width
    data = np.ones(threads * steps, np.float32)
    launch = _copy_loop.bind(_Job(threads, steps), ("float32", "float32"), threads)
    return lambda: launch(data, new_array(data.shape, data.dtype)), 2 * data.nbytes


def limit_probe(limit: str, nbytes: int, threads: int, *, cold: bool = False) -> Probe:
    """The probe for "fma" (in float32), "read" or "copy"."""
    if limit == "fma":
        return fma_probe("float32", threads)
    if limit == "read":
        return read_probe(nbytes, threads, once=cold)
    return copy_probe(nbytes, threads)


def beyond_caches(threads: int) -> int:
    """Bytes that leave nothing else in the caches of these threads, once they have been read."""
    caches = machine().l3 + threads * machine().l2
    return min(max(4 * caches, 128 << 20), _MOST_EVICTED)  # some systems do not tell of their L3


@functools.lru_cache(1)
def evictor(threads: int) -> Callable[[], None]:
    """A function that empties the caches."""
    return read_probe(beyond_caches(threads), threads)[0]


def measure_limits(threads: int, rounds: int = 5) -> Limits:
    """Measure the FMA peak and the bandwidths.

    Each level of cache is read with half as much as it holds.
    """
    cpu = machine()
    sizes = {"L1": threads * cpu.l1 // 2, "L2": threads * cpu.l2 // 2}
    if cpu.l3:  # other cores use it too: take only enough to overflow L2
        sizes["L3"] = max(min(cpu.l3 // 2, 4 * threads * cpu.l2), 2 * threads * cpu.l2)
    sizes["memory"] = beyond_caches(threads)
    peaks = {element: fma_probe(element, threads) for element in ("float32", "float64")}
    probes = peaks | {level: read_probe(nbytes, threads) for level, nbytes in sizes.items()}
    for probe, _ in probes.values():
        probe()
    timings = race({name: probe for name, (probe, _) in probes.items()}, rounds=rounds)
    rates = {name: work / min(timings[name].turns) / 1e9 for name, (_, work) in probes.items()}
    gflops, gbytes = ({name: rates[name] for name in each} for each in (peaks, sizes))
    return Limits(threads, gflops, gbytes, why_busy(timings, threads))
