import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.dispatch.family import forget_plans
from cpukernels.dispatch.shortcuts import Shortcut, Shortcuts
from tests.support.calls import OPERATORS, arguments, bits

pytestmark = pytest.mark.thorough


@pytest.fixture
def _frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.usefixtures("_frequent_switches")
@pytest.mark.parametrize(
    ("batches", "calls"),
    [((3,), 150), pytest.param((3, 70, 1500), 400, marks=pytest.mark.thorough)],
)
def test_eight_threads_call_mixed_operators(batches, calls):
    """Each with its own number of workers, while plans are forgotten and made again."""
    cases = [(name, n) for name in OPERATORS for n in batches]
    with ck.config(threads=1):
        expected = {(name, n): bits(name, arguments(name, n)) for name, n in cases}

    def wrong_answers(seed):
        wrong = []
        with ck.config(threads=1 + seed % 4):
            for turn, index in enumerate(
                np.random.default_rng(seed).integers(0, len(cases), calls)
            ):
                name, n = cases[index]
                if turn % 10 == 0:
                    forget_plans(name)
                if bits(name, arguments(name, n)) != expected[name, n]:
                    wrong.append((name, n))
        return wrong

    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(wrong_answers, range(8))) == [[]] * 8


def test_eight_threads_share_a_packed_weight_from_its_first_use():
    given = arguments("conv2d")
    expected = ck.conv2d(given["x"], ck.pack_conv(given["weight"]))
    with ThreadPoolExecutor(8) as callers:
        for _ in range(10):
            weight = ck.pack_conv(given["weight"])
            for result in callers.map(ck.conv2d, [given["x"]] * 8, [weight] * 8):
                np.testing.assert_array_equal(result, expected)


@pytest.mark.thorough
@pytest.mark.usefixtures("_frequent_switches")
def test_no_call_runs_the_shortcut_that_another_thread_puts_in_its_place():
    """More calls than slots, and a table that is emptied. It tells most without a GIL."""
    known = Shortcuts()
    run = known.runner(lambda inputs, *others: learn(others[-1], len(inputs[0])))

    def learn(key, size):
        known.table[key] = Shortcut(lambda *_: size, None, None, None)
        return size

    def wrong_answers(seed):
        calls = [(np.empty(n),) for n in np.random.default_rng(seed).permutation(600)]
        wrong = 0
        for turn in range(300):
            wrong += sum(run(inputs, (), None, None, None) != len(inputs[0]) for inputs in calls)
            if turn % 20 == seed:
                known.clear()
        return wrong

    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(wrong_answers, range(8))) == [0] * 8
