import numpy as np
import pytest

import cpukernels as ck
from cpukernels.tuning.calls import random_array


@pytest.mark.parametrize("algo", ck.algorithms(ck.conv2d))
def test_each_algorithm(benchmark, algo):
    """Each on the kind of shape that it is for; the plain rungs on that of `implicit`."""
    x, weight = {
        "pointwise": ((1, 256, 28, 28), (64, 256, 1, 1)),
        "depthwise": ((1, 144, 56, 56), (144, 1, 3, 3)),
        "direct": ((1, 3, 224, 224), (4, 3, 7, 7)),
    }.get(algo, ((1, 64, 28, 28), (64, 64, 3, 3)))
    x, weight = random_array(x, np.float32), random_array(weight, np.float32, 1)
    weight = ck.pack_conv(weight, groups=x.shape[1] // weight.shape[1])
    benchmark.group = "each algorithm of conv2d"
    options = {"padding": "same", "algo": algo}
    result = benchmark.pedantic(ck.conv2d, (x, weight), options, rounds=5, warmup_rounds=1)
    expected = ck.conv2d(x, weight, padding="same", algo="im2col" if algo == "naive" else "naive")
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())
