import numpy as np
import pytest

import cpukernels as ck
from cpukernels.tuning.calls import random_array


@pytest.mark.parametrize("algo", ck.algorithms(ck.exp)[:-1])
def test_each_algorithm(benchmark, algo):
    """Each on the kind of input that it is for; `naive` on that of `vector`."""
    x = random_array((4096, 4096) if algo == "streamed" else (128, 1024), np.float32)
    x = x[:, ::2] if algo == "buffered" else x
    keywords = {"algo": algo, "out": np.empty(x.shape, x.dtype)}
    benchmark.group = "each algorithm of exp"
    result = benchmark.pedantic(ck.exp, (x,), keywords, rounds=9, warmup_rounds=1)
    np.testing.assert_allclose(result, np.exp(x), rtol=1e-6)
