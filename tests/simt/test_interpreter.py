"""The compiled interpreter gives what the engine gives: results, counters and findings."""

import math

import numpy as np
import pytest
from numba import float32, int32, uint32

from cpukernels import simt
from cpukernels.simt import cuda
from cpukernels.simt.cuda import interpreter

ODD = [0.0, -0.0, 1.0, -2.5, 1 / 3, 7.25, 1e-40, 2e9, -1e30, math.inf, math.nan]


def arithmetic(x, out, n):
    t = cuda.threadIdx.x
    a, b, k = x[t % x.size], x[t // x.size % x.size], int32(t * 40503 - 2**21)
    r0 = r1 = r2 = r3 = r4 = a
    whole = 0
    for trip in range(n * 3, -t % 4, -2):
        if a < b or (a == b and not k & 1):
            r0, r1 = a * b - r0, min(a, b) / max(abs(b), -a)
        elif a >= b and a != 1:
            r2, r3 = a - r2 * b, math.sqrt(a) + float32(k * 977)
        else:
            r4 = cuda.selp(k > 0, a + b, float32(bool(a)))
        whole += (k // 7 ^ k % 5 | trip) + int32(k * k) + uint32(-k) + int(float32(k) / 3)
    out[t, 0], out[t, 1], out[t, 2], out[t, 3], out[t, 4], out[t, 5] = r0, r1, r2, r3, r4, whole


def insertion_sort(x, out, n):
    """With n of 7 it runs out of bounds, and with 5 it reads what is unset."""
    t, own, order = cuda.threadIdx.x, cuda.local.array((6, 2), float32), cuda.local.array(6, int32)
    for k in range(n):
        key, j = float32((k + 1) * t * 37 % 11), k
        while j > 0 and own[j - 1, 1] > key:
            own[j, 1], order[j] = own[j - 1, 1], order[j - 1]
            j -= 1
        own[j, 1], order[j] = key, k
    total = 0.0
    for k in range(6):
        if t % 3:
            total += own[k, 1] * order[k]
    out[t, 0] = total


def saturating(x, out, n):
    value, whole = x[cuda.threadIdx.x % x.size], 0
    for k in range(n):
        if k != 1:
            whole += int32(value) + k // (k - 2)
    out[cuda.threadIdx.x, 0] = whole


def endless(x, out, n):
    left = cuda.threadIdx.x
    while left != 0:
        left -= n if left > 0 else 1
    out[cuda.threadIdx.x, 0] = 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("function", "n", "finishes", "kinds"),
    [
        (arithmetic, 3, True, []),
        (insertion_sort, 6, True, []),
        (insertion_sort, 5, False, ["uninitialized"] * 2),
        (insertion_sort, 7, False, ["out_of_bounds"]),
        (saturating, 4, False, []),
        (endless, 1, True, []),
        (endless, 2, False, ["deadlock"]),
    ],
)
def test_same_as_the_engine(monkeypatch, function, n, finishes, kinds, dtype):
    outcomes, real = [], interpreter._interpret
    monkeypatch.setattr(
        interpreter, "_interpret", lambda *x: outcomes.append(real(*x)) or outcomes[-1]
    )
    ours, engines = np.zeros((2, 121, 6))
    with simt.config(step_limit=200):
        fast = simt.run(function, 1, 121, np.array(ODD, dtype), ours, n)
        monkeypatch.setattr(interpreter, "MOST_LANES", 0)
        slow = simt.run(function, 1, 121, np.array(ODD, dtype), engines, n)
    assert outcomes
    assert all(outcomes) == finishes
    np.testing.assert_array_equal(ours, engines)
    assert (fast.lines, fast.findings, fast.cost) == (slow.lines, slow.findings, slow.cost)
    assert {each.kind for each in fast.findings} == set(kinds)
