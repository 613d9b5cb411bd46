from typing import Any, NamedTuple

import numpy as np
import pytest

from cpukernels.jit.compiled import Static
from cpukernels.runtime.kernel import kernel
from cpukernels.simd import lanes, load, native_lanes, store, traced
from cpukernels.simd.bytes import byte_bias, dot_bytes, dot_pairs, lookup
from cpukernels.testing.strategies import random_values

LANES, WORDS = native_lanes("int32"), 8
TABLE = [7 * i + 130 for i in range(16)]


class Job(NamedTuple):
    function: Any
    option: Any


@traced
def call(job, a, b, out):
    store(out, 0, job.function(job.option, a, b, out))


@kernel
def run(_, job, a, b, out):
    call(job, a, b, out)


def result_of(function, option, a, b, out):
    run.bind(Job(Static(function), Static(option)), [out.dtype.name] * 3)(a, b, out)
    return out


@traced
def bytes_dot(largest, a, b, out):
    unsigned, signed = ([load(x, i * lanes(x)) for i in range(WORDS)] for x in (a, b))
    return dot_bytes(load(out), unsigned, signed, largest)


@pytest.mark.parametrize("largest", [15, 31, 63, 255])
def test_dot_bytes_never_saturates(largest):
    u, s = random_values((WORDS, LANES, 4), "u1") & largest, random_values((WORDS, LANES, 4), "i1")
    u[:, :2], s[:, 0], s[:, 1] = largest, -128, 127
    expected = 5 + ((u.astype(int) - byte_bias(largest)) * s).sum((0, 2))
    np.testing.assert_array_equal(
        result_of(bytes_dot, largest, u, s, np.full(LANES, 5, "i4")), expected
    )


@traced
def pairs_dot(_, a, b, out):
    return dot_pairs(load(out), load(a), load(b))


def test_dot_pairs():
    a, b = (random_values((LANES, 2), "i2", seed) // 2 for seed in (0, 1))
    result = result_of(pairs_dot, None, a, b, np.ones(LANES, "i4"))
    np.testing.assert_array_equal(result, 1 + (a.astype(int) * b).sum(1))


@traced
def looked_up(count, a, _b, _out):
    return lookup(TABLE, load(a, lanes=count))


@pytest.mark.parametrize("count", [4, 4 * LANES])
def test_lookup_at_the_native_width_and_another(count):
    indices = (np.arange(count, dtype="u1") * 5 + 3) & 15
    result = result_of(looked_up, count, indices, None, np.empty(count, "u1"))
    np.testing.assert_array_equal(result, np.take(TABLE, indices))
