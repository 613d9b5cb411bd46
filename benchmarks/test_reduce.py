import numpy as np
import pytest

import cpukernels as ck
from cpukernels.tuning.calls import random_array


@pytest.mark.parametrize("algo", ck.algorithms(ck.sum)[:-1])
@pytest.mark.parametrize("name", ["sum", "var", "max", "argmax", "cumsum"])
def test_each_algorithm(benchmark, name, algo):
    """`across` down the columns, which is what it is for; the others along the rows."""
    x, axis = random_array((128, 1024), np.float32), 0 if algo == "across" else 1
    benchmark.group = f"each algorithm of {name}"
    result = benchmark.pedantic(
        getattr(ck, name), (x, axis), {"algo": algo}, rounds=9, warmup_rounds=1
    )
    np.testing.assert_allclose(result, getattr(np, name)(x.astype(float), axis), atol=1e-4)
