"""Operators on a crowded machine, and the cost of `mode="reproducible"`."""

import functools
import subprocess
import sys

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.tuning.calls import random_array
from cpukernels.tuning.timing import race

# `race` keeps a turn's fastest sample, which would hide a stalled thread. A stretch of calls this
# long is a turn's only sample, and spans many of the scheduler's time slices.
STRETCH_SECONDS = 0.12

CASES = {
    "matmul 512³": (ck.matmul, [(512, 512), (512, 512)], {}),
    "matmul 128³": (ck.matmul, [(128, 128), (128, 128)], {}),
    "linear, one row": (ck.linear, [(1, 768), (3072, 768)], {}),
    "conv2d 3x3": (ck.conv2d, [(1, 64, 56, 56), (64, 64, 3, 3)], {"padding": 1}),
    "attention, prefill": (ck.attention, [(8, 256, 64)] * 3, {"causal": True}),
    "attention, decoding": (ck.attention, [(32, 1, 128), (8, 2048, 128), (8, 2048, 128)], {}),
    "layer_norm": (ck.layer_norm, [(512, 768)], {}),
    "softmax": (ck.softmax, [(512, 1024)], {}),
    "sum, last axis": (ck.sum, [(1024, 1024)], {"axis": 1}),
    "sum, first axis": (ck.sum, [(1024, 1024)], {"axis": 0}),
}
UNDER_LOAD = ["matmul 512³", "matmul 128³", "linear, one row", "conv2d 3x3", "softmax"]


def repeated(name, calls, **settings):
    """A function that makes so many calls, already compiled."""
    op, shapes, keywords = CASES[name]
    arrays = [random_array(shape, np.float32, seed) for seed, shape in enumerate(shapes)]
    once = functools.partial(op, *arrays, **keywords)

    def run(calls=calls):
        with ck.config(**settings):
            for _ in range(calls):
                once()

    run(1)
    return run


@pytest.fixture(params=["idle", "busy"])
def neighbours(request):
    """When busy, one spinning process for each core."""
    count = ck.machine().cores if request.param == "busy" else 0
    command = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
    spinners = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
    for each in spinners:
        each.stdout.readline()
    yield request.param
    for each in spinners:
        each.kill()
        each.communicate()


@pytest.mark.parametrize("name", UNDER_LOAD)
def test_many_threads_against_one(name, neighbours, note, pytestconfig):
    seconds = race({"one": repeated(name, 10, threads=1)}, rounds=1)["one"].seconds / 10
    calls, cores = int(STRETCH_SECONDS / seconds) + 1, ck.machine().cores
    contenders = {n: repeated(name, calls, threads=n) for n in (1, cores, 4 * cores)}
    times = race(contenders, rounds=pytestconfig.getoption("rounds"))
    ratios = ", ".join(f"{times[n].over(times[1]):.2f} on {n}" for n in (cores, 4 * cores))
    note(f"{name}, {neighbours} neighbours: time over that on one thread is {ratios}")


@pytest.mark.parametrize("name", CASES)
def test_reproducible_against_fast(name, threads, note, pytestconfig):
    modes = {x: repeated(name, 5, threads=threads, mode=x) for x in ("fast", "reproducible")}
    times = race(modes, rounds=pytestconfig.getoption("rounds"))
    ratio = times["reproducible"].over(times["fast"])
    note(f"{name}, threads={threads}: reproducible takes {ratio:.2f} times as long")
