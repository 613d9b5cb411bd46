import numpy as np
import pytest

import cpukernels as ck
from cpukernels.tuning.calls import random_array

ARGUMENTS = {
    ck.greyscale: ((540, 960, 3),),
    ck.gaussian_blur: ((270, 480, 3), 0.75),
    ck.box_blur: ((270, 480, 3), 15),
    ck.max_pool2d: ((1, 64, 64, 64), 3),
    ck.avg_pool2d: ((1, 64, 64, 64), 3),
    ck.interpolate: ((1, 64, 64, 64), 96),
}


@pytest.mark.parametrize(
    ("op", "algo"), [(op, algo) for op in ARGUMENTS for algo in ck.algorithms(op)]
)
def test_each_algorithm(benchmark, op, algo):
    shape, *rest = ARGUMENTS[op]
    arguments = random_array(shape, np.float32), *rest
    options = {"channels_last": True} if algo == "channels" else {}
    benchmark.group = f"each algorithm of {op.__name__}"
    result = benchmark.pedantic(op, arguments, options | {"algo": algo}, rounds=5, warmup_rounds=1)
    np.testing.assert_allclose(result, op(*arguments, **options), atol=1e-6)
