import math
from functools import partial

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.bench.measure.case import everyone_on
from cpukernels.tuning.calls import random_array
from cpukernels.tuning.timing import race


def time_algorithm(benchmark, op, algo, *args, **kwargs):
    benchmark.group = f"each algorithm of {op.__name__}"
    return benchmark.pedantic(op, args, {"algo": algo, **kwargs}, rounds=5, warmup_rounds=1)


def million(algo):
    """Short rows for `bitonic`, and one long row for the others."""
    return random_array((62_500, 16) if algo == "bitonic" else (1_000_000,), np.float32)


@pytest.mark.parametrize("algo", ck.algorithms(ck.sort)[:-1])
@pytest.mark.parametrize("op", [ck.sort, ck.argsort])
def test_each_algorithm_of_the_sorts(benchmark, op, algo):
    x = million(algo)
    expected = getattr(np, op.__name__)(x, stable=True)
    np.testing.assert_array_equal(time_algorithm(benchmark, op, algo, x), expected)


@pytest.mark.parametrize("algo", ck.algorithms(ck.topk))
def test_each_algorithm_of_topk(benchmark, algo):
    x = million(algo)
    values, _ = time_algorithm(benchmark, ck.topk, algo, x, 8, largest=False)
    np.testing.assert_array_equal(values, np.sort(x)[..., :8])


@pytest.mark.parametrize("algo", ck.algorithms(ck.sample))
def test_each_algorithm_of_sample(benchmark, algo):
    logits = random_array((50257,), np.float32)
    token = time_algorithm(benchmark, ck.sample, algo, logits, top_p=0.9, rng=0)
    assert np.exp(logits[logits > logits[token]]).sum() < 0.9 * np.exp(logits).sum()


@pytest.mark.parametrize(
    ("op", "n", "options"),
    [
        (ck.sort, 1_000_000, {}),
        (ck.argsort, 1_000_000, {}),
        (ck.topk, 1_000_000, {"k": 50}),
        (ck.sample, 50257, {"top_p": 0.9, "rng": 0}),
    ],
)
def test_growth_at_ten_times_the_size(note, threads, op, n, options):
    """The larger input no longer fits the cache, so the bound leaves room for memory's speed."""
    inputs = {str(size): random_array((size,), np.float32) for size in (n, 10 * n)}
    calls = {name: partial(op, x, **options) for name, x in inputs.items()}
    with everyone_on(threads):
        for call in calls.values():
            call()
        small, large = race(calls, rounds=3).values()
    growth, n_log_n = large.over(small), 10 * math.log(10 * n) / math.log(n)
    note(f"{op.__name__}, {threads} threads: x{growth:.1f} for x10 (n log n is x{n_log_n:.1f})")
    assert growth < 3 * n_log_n
