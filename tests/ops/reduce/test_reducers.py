"""A reducer of a few lines, as the manual shows it, runs on every algorithm."""

import math

import numpy as np
import pytest

from cpukernels.dispatch.family import Family
from cpukernels.ops.reduce.plan import ACROSS, ALONG, SCALAR
from cpukernels.ops.reduce.problem import reduction
from cpukernels.ops.reduce.reducers import Reducer, Sum
from cpukernels.simd import minimum
from tests.support.checks import repeated


class Minimum(Reducer):
    identity = math.inf

    def operation(self, a, b):
        return minimum(a, b)


class SumOfMagnitudes(Sum):
    def step(self, sums, x, context):
        return (sums[0] + abs(x),)


def reduce_rows(reducer, x, algo):
    def analyse(x, out):
        return reduction("custom", x, out, 1, False, x.dtype, reducer=reducer)

    family = Family("custom", analyse, ALONG, ACROSS, SCALAR)
    return repeated(lambda: family.run((x,), (), None, algo, (x,)))


@pytest.mark.parametrize("algo", ["along", "across", "scalar"])
def test_an_identity_and_an_operation_make_a_reducer(algo):
    x = np.random.default_rng(0).integers(1, 2**31, (70, 333), np.int32)
    np.testing.assert_array_equal(reduce_rows(Minimum, x, algo), x.min(1))


@pytest.mark.parametrize("algo", ["along", "across", "scalar"])
def test_a_sum_with_its_own_step_is_still_added_in_blocks(algo):
    x = np.full((2, 4097), -1, np.float32)
    x[:, 0] = 2**24  # a running sum would never leave it
    assert abs(reduce_rows(SumOfMagnitudes, x, algo) - (2**24 + 4096)).max() <= 64
