import numpy as np
import pytest

import cpukernels as ck
from cpukernels.tuning.calls import random_array

NAMES = [
    "softmax",
    "log_softmax",
    "logsumexp",
    "layer_norm",
    "rms_norm",
    "group_norm",
    "batch_norm",
]


@pytest.mark.parametrize(
    ("name", "algo"), [(name, algo) for name in NAMES for algo in ck.algorithms(getattr(ck, name))]
)
def test_each_algorithm(benchmark, name, algo):
    """Each on the order in memory that it is for."""
    op, x = getattr(ck, name), random_array((4, 128, 256), np.float32)
    if algo in ("across", "pooled"):
        x = np.ascontiguousarray(x.mT).mT
    ones = np.ones(128, np.float32)
    args = {"group_norm": (32,), "batch_norm": (ones, ones)}.get(name, ())
    options = {} if args else {"axis": -1}
    benchmark.group = f"each algorithm of {name}"
    result = benchmark.pedantic(op, (x, *args), options | {"algo": algo}, rounds=9, warmup_rounds=1)
    np.testing.assert_allclose(result, op(x.astype(float), *args, **options), atol=1e-5)
