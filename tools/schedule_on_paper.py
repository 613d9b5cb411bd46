"""Estimate the efficiency on more cores than there are: python tools/schedule_on_paper.py

Each call is cut for 8 and for 16 threads, and its tasks are run and timed one after another. They
are then dealt out as the pool would deal them. The efficiency is the uncut call's time over the
threads' time until the last finishes, with all that is no task counted as serial. Shared caches and
memory bandwidth are left out, so this judges the cut alone. It needs Linux or macOS.
"""

import collections
import heapq
import os
import sys
import tempfile
import time
from typing import Any

import numpy as np

import cpukernels as ck
from cpukernels.runtime import tasks
from cpukernels.simd import address_of, inline, span_at, stack
from cpukernels.simd.calls import call_c, run_task
from cpukernels.tuning.calls import Call, make_call

CALLS: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("matmul", "1024x1024x1024", {}),
    ("linear", "512x3072x768", {}),
    ("linear", "128x768x3072", {"packed": True}),
    ("linear", "1x4096x4096", {"packed": True}),
    ("conv2d", "1x64x56x56x64x3", {"packed": True}),
    ("conv2d", "1x128x28x28x128x3", {"packed": True}),
    ("conv2d", "1x256x14x14x256x3", {"packed": True}),
    ("conv2d", "8x128x28x28x128x3", {"packed": True}),
    ("conv2d", "1x3x224x224x64x7", {"packed": True, "stride": 2}),
    ("conv2d", "1x256x56x56x64x1", {"packed": True}),
    ("conv2d", "8x96x56x56x96x3", {"packed": True, "groups": 96}),
    ("attention", "1x12x512x64", {}),
    ("attention", "1x12x1024x64", {"causal": True}),
    ("attention", "1x32x8x1x4096x128", {}),
    ("layer_norm", "2048x768", {}),
    ("softmax", "6144x512", {}),
    ("gelu", "512x3072", {}),
)
ROUNDS = 15
LOG = np.zeros(1 << 20, np.int64)  # its length; then each job's count and its tasks' nanoseconds
_ADDRESS, _CLOCK = LOG.ctypes.data, time.CLOCK_MONOTONIC


@inline
def _now() -> int:
    clock = stack("int64", 2)
    call_c("clock_gettime", _CLOCK, address_of(clock))
    return clock[0] * 1_000_000_000 + clock[1]


@inline
def _run_and_time(job_slot: int, threads: int, count: int, entry: int, arguments: int) -> None:
    log = span_at(_ADDRESS, "int64")
    job = log + (log[0] + 1)
    job[0], log[0] = count, log[0] + 1 + count
    start = _now()
    for index in range(count):
        run_task(entry, arguments, index, 0)
        job[1 + index] = _now() - start
        start += job[1 + index]


def makespan(times: Any, threads: int) -> float:
    """Even threads claim tasks from the start, and odd ones from the end."""
    waiting, free = collections.deque(times), [(0.0, thread) for thread in range(threads)]
    while waiting:
        when, thread = heapq.heappop(free)
        heapq.heappush(free, (when + (waiting.pop() if thread % 2 else waiting.popleft()), thread))
    return max(free)[0]


def timed(call: Call, threads: int) -> Any:
    """Give the log of a warm call, with the nanoseconds outside the tasks in its first place."""
    with ck.config(threads=threads):
        call()
        LOG[0], start = 0, time.perf_counter_ns()
        call()
        whole, log = time.perf_counter_ns() - start, LOG[: LOG[0] + 1].copy()
    log[0] = whole - sum(map(sum, jobs_of(log)))
    return log


def jobs_of(log: Any) -> list[Any]:
    jobs, at = [], 1
    while at < len(log):
        jobs.append(log[at + 1 : at + 1 + log[at]])
        at += 1 + log[at]
    return jobs


def main() -> None:
    for op, shape, options in CALLS:
        keywords = {key: x for key, x in options.items() if key != "packed"}
        call = make_call(op, shape, "float32", keywords, packed="packed" in options)
        if not all(word in f"{op} {shape}" for word in sys.argv[1:]):
            continue
        rounds = [[timed(call, threads) for threads in (1, 8, 16)] for _ in range(ROUNDS)]
        alone, *cuts = (np.min(logs, 0) for logs in zip(*rounds, strict=True))
        work, cells = alone[0] + sum(map(sum, jobs_of(alone))), []
        for threads, log in zip((8, 16), cuts, strict=True):
            wall = log[0] + sum(makespan(job, threads) for job in jobs_of(log))
            more = (log[0] + sum(map(sum, jobs_of(log)))) / work
            shares = f"{work / (threads * wall):4.0%} ({more:.2f} of the work"
            cells.append(f"{threads}: {shares}, {log[0] / wall:3.0%} serial)")
        print(f"{op} {shape} ({call.plan().algo})".ljust(40), *cells, sep="  ", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # these kernels must not be kept
        os.environ["CPUKERNELS_CACHE_DIR"] = cache
        tasks._run_job = _run_and_time
        main()
