"""The plain `@njit` rungs beside the default, on one thread."""

from functools import partial

import pytest

import cpukernels as ck
from cpukernels.bench.measure.case import everyone_on
from cpukernels.tuning.calls import make_call
from cpukernels.tuning.timing import race

_SOFTMAX = "naive", "njit_3pass", "njit_online"
LADDERS = [
    ("matmul", "1024x1024x1024", {}, ("blocked", "tiled", "njit_packed")),
    ("matmul", "1000x1000x1000", {}, ("tiled", "njit_packed")),
    ("conv2d", "1x64x56x56x128x3", {"stride": 2}, ("naive", "blocked", "njit_packed")),
    ("conv2d", "1x64x56x56x64x3", {}, ("njit_packed", "implicit")),
    ("conv2d", "1x256x28x28x256x1", {}, ("njit_packed",)),
    ("conv2d", "1x3x224x224x64x7", {"stride": 2}, ("njit_packed",)),
    ("softmax", "128x1024", {}, _SOFTMAX),
    ("softmax", "16x200000", {}, _SOFTMAX),
    ("attention", "1x4x1024x64", {}, ("njit_flash",)),
    ("attention", "1x4x1024x64", {"causal": True}, ("njit_flash",)),
]


@pytest.mark.parametrize(("op", "shape", "options", "rungs"), LADDERS, ids=str)
def test_share_of_the_default(note, pytestconfig, op, shape, options, rungs):
    _, args, kwargs = make_call(op, shape, "float32", options)
    calls = {x: partial(getattr(ck, op), *args, **kwargs, algo=x) for x in (None, *rungs)}
    with everyone_on(1):
        for call in calls.values():
            call()
        times = race(calls, rounds=pytestconfig.getoption("rounds"))
    shares = ", ".join(f"{x} {times[None].over(times[x]):.0%}" for x in rungs)
    note(f"{op} {shape} {options or ''}: {1e3 * times[None].seconds:.2f} ms; {shares}")
