import numpy as np
import pytest

import cpukernels as ck
from cpukernels.tuning.calls import random_array


@pytest.mark.parametrize("algo", ck.algorithms(ck.transpose))
def test_each_transpose(benchmark, algo):
    """Each on 16 MB: a square, unless it is for another kind of shape."""
    shape, axes = {
        "runs": ((256, 256, 64), (1, 0, 2)),
        "shuffled": ((1024, 1024, 4), (2, 0, 1)),
    }.get(algo, ((2048, 2048), (1, 0)))
    x = np.empty((1024, 2048), object) if algo == "numpy" else random_array(shape, np.float32)
    benchmark.group = "each algorithm of transpose"
    result = benchmark.pedantic(ck.transpose, (x, axes), {"algo": algo}, rounds=5, warmup_rounds=1)
    assert np.array_equal(result, x.transpose(axes))


@pytest.mark.parametrize("algo", ck.algorithms(ck.concatenate))
def test_each_concatenate(benchmark, algo):
    dtype = object if algo == "numpy" else np.float32
    arrays = [random_array((1024, 256), np.float32, seed).astype(dtype) for seed in range(4)]
    benchmark.group = "each algorithm of concatenate"
    run = benchmark.pedantic
    result = run(ck.concatenate, (arrays, 1), {"algo": algo}, rounds=5, warmup_rounds=1)
    assert np.array_equal(result, np.concatenate(arrays, 1))
