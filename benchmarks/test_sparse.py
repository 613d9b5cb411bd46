import numpy as np
import pytest

import cpukernels as ck
from cpukernels.bench.cases.sparse import random_sparse
from cpukernels.tuning.calls import random_array


@pytest.mark.parametrize(("algo", "block"), [("csr", 1), ("scalar", 1), ("bsr", 16), ("naive", 16)])
def test_each_algorithm(benchmark, algo, block):
    a, b = random_sparse(4096, 0.01, block), random_array((4096, 64), np.float32, 1)
    benchmark.group = "each algorithm of sparse matmul"
    result = benchmark.pedantic(ck.matmul, (a, b), {"algo": algo}, rounds=9, warmup_rounds=1)
    np.testing.assert_allclose(result, a @ b, atol=1e-5 * np.abs(result).max())
