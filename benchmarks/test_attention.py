import numpy as np
import pytest

import cpukernels as ck
from cpukernels.tuning.calls import random_array


def floats(*shapes):
    return [random_array(shape, np.float32, seed) for seed, shape in enumerate(shapes)]


def time_algorithm(benchmark, op, algo, *args):
    """Its result must be that of the operator's default."""
    benchmark.group = f"each algorithm of {op.__name__}"
    result = benchmark.pedantic(op, args, {"algo": algo}, rounds=9, warmup_rounds=1)
    np.testing.assert_allclose(result, op(*args), atol=1e-4 * np.abs(result).max())


@pytest.mark.parametrize("algo", ck.algorithms(ck.attention))
def test_attention(benchmark, algo):
    """`decode` on one token, and the others on a prompt."""
    queries, keys = (1, 4096) if algo == "decode" else (256, 256)
    time_algorithm(benchmark, ck.attention, algo, *floats((12, queries, 64), *[(4, keys, 64)] * 2))


@pytest.mark.parametrize("algo", ck.algorithms(ck.paged_attention))
def test_paged_attention(benchmark, algo):
    table = np.random.default_rng(0).permutation(256).reshape(4, 64)
    arrays = floats((4, 16, 1, 64), *[(256, 4, 16, 64)] * 2)
    time_algorithm(benchmark, ck.paged_attention, algo, *arrays, table, np.arange(400, 1001, 200))


def test_paged_append(benchmark):
    k_pages, v_pages, k, v = floats(*[(32, 8, 16, 128)] * 2, *[(1, 8, 512, 128)] * 2)
    arguments = k_pages, v_pages, np.arange(32)[None], np.array([0]), k, v
    benchmark.pedantic(ck.paged_append, arguments, rounds=9, warmup_rounds=1)
    np.testing.assert_array_equal(k_pages[-1], k[0, :, -16:])


@pytest.mark.parametrize("algo", ck.algorithms(ck.mla_attention))
def test_mla_attention(benchmark, algo):
    """`expanded` on a prompt, and the others on one token."""
    queries, keys = (256, 256) if algo == "expanded" else (1, 1024)
    arrays = floats((1, 16, queries, 128), (1, 16, queries, 64), (1, keys, 512), (1, keys, 64))
    weights = (w / 24 for w in floats(*[(16, 128, 512)] * 2))
    time_algorithm(benchmark, ck.mla_attention, algo, *arrays, *weights)


@pytest.mark.parametrize("algo", ck.algorithms(ck.rope))
def test_rope(benchmark, algo):
    time_algorithm(benchmark, ck.rope, algo, *floats((32, 256, 128)), np.arange(256))
