import numpy as np
import pytest

import cpukernels as ck
from cpukernels.bench.cases.index import random_indices
from cpukernels.tuning.calls import random_array

ROUNDS = {"rounds": 9, "warmup_rounds": 1}


def shape_for(algo):
    """Each algorithm gets the kind of array that it is for; `naive` that of `rows`."""
    return (1_000_000,) if algo in ("lanes", "stream") else (20_000, 64)


@pytest.mark.parametrize("algo", ck.algorithms(ck.take)[:-1])
def test_each_algorithm_of_take(benchmark, algo):
    x = random_array(shape_for(algo), np.float32)
    table, indices = ck.pack_linear(x) if algo == "panels" else x, random_indices(len(x), len(x))
    benchmark.group = "each algorithm of take"
    result = benchmark.pedantic(ck.take, (table, indices, 0), {"algo": algo}, **ROUNDS)
    assert np.array_equal(result, x[indices])


@pytest.mark.parametrize("algo", ck.algorithms(ck.compress)[:-1])
def test_each_algorithm_of_compress(benchmark, algo):
    x = random_array(shape_for(algo), np.float32)
    mask = random_indices(len(x), 2) > 0
    benchmark.group = "each algorithm of compress"
    result = benchmark.pedantic(ck.compress, (mask, x, 0), {"algo": algo}, **ROUNDS)
    assert np.array_equal(result, x[mask])


@pytest.fixture(scope="module")
def rows_ids_and_maxima():
    values, ids = random_array((100_000, 64), np.float32), random_indices(100_000, 10_000)
    maxima = np.full((10_000, 64), -np.inf, np.float32)
    np.maximum.at(maxima, ids, values)
    return values, ids, maxima


@pytest.mark.parametrize("algo", ck.algorithms(ck.scatter)[:-1])
def test_each_algorithm_of_scatter(benchmark, algo, rows_ids_and_maxima):
    values, ids, maxima = rows_ids_and_maxima
    target = np.full_like(maxima, -np.inf)
    benchmark.group = "each algorithm of scatter"
    benchmark.pedantic(ck.scatter, (target, ids, values), {"reduce": "max", "algo": algo}, **ROUNDS)
    assert np.array_equal(target, maxima)


@pytest.mark.parametrize("algo", ck.algorithms(ck.segment_reduce))
def test_each_algorithm_of_segment_reduce(benchmark, algo, rows_ids_and_maxima):
    values, ids, maxima = rows_ids_and_maxima
    benchmark.group, options = "each algorithm of segment_reduce", {"reduce": "max", "algo": algo}
    result = benchmark.pedantic(ck.segment_reduce, (values, ids, len(maxima)), options, **ROUNDS)
    assert np.array_equal(result, maxima)
