import numpy as np
import pytest

import cpukernels as ck
from cpukernels.ops.matmul.table import PRODUCTS
from cpukernels.tuning.calls import random_array


@pytest.mark.parametrize("algo", [each.name for each in PRODUCTS if each.name != "byte_dot"])
def test_each_algorithm(benchmark, algo):
    """Each on the kind of shape that it is for; the plain rungs on that of `packed`."""
    a, b = {
        "gemv": ((768,), (768, 3072)),
        "direct": ((64, 64), (64, 64)),
        "skinny": ((8, 768), (768, 3072)),
        "tall": ((100000, 64), (64, 16)),
        "split_k": ((64, 100000), (100000, 64)),
        "batched": ((1000, 8, 8), (1000, 8, 8)),
    }.get(algo, ((512, 512), (512, 512)))
    a, b = random_array(a, np.float32), random_array(b, np.float32, 1)
    benchmark.group = "each algorithm of matmul"
    result = benchmark.pedantic(ck.matmul, (a, b), {"algo": algo}, rounds=9, warmup_rounds=1)
    np.testing.assert_allclose(result, a @ b, atol=1e-5 * np.abs(result).max())
