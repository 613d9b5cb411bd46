import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.memory import guarded, poisoned


def operands(m, n, k, dtype, orders="CC", batch=()):
    """Small whole numbers, whose products and sums are all exact."""
    rng = np.random.default_rng(m)
    a, b = (rng.integers(-4, 5, (*batch, *x)).astype(dtype) for x in ((m, k), (k, n)))
    return (
        guarded(x) if o == "C" else guarded(x.mT).mT for x, o in zip((a, b), orders, strict=True)
    )


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    ("sides", "orders", "batch"),
    [
        ((512, 512, 512), "CC", (2,)),
        ((513, 601, 1035), "CF", ()),
        ((1027, 515, 513), "FC", ()),
        ((1501, 1503, 1502), "CC", ()),
    ],
)
def test_every_part_of_a_ragged_product_is_right(dtype, sides, orders, batch):
    a, b = operands(*sides, dtype, orders, batch)
    expected = a @ b
    for out in poisoned(expected.shape, dtype), poisoned(expected.mT.shape, dtype).mT:
        np.testing.assert_array_equal(ck.matmul(a, b, out, algo="strassen"), expected)


def test_the_error_is_normwise_and_the_same_for_any_threads():
    a, b = np.random.default_rng(0).standard_normal((2, 1536, 1536), np.float32)
    results = []
    for threads in (1, 5):
        with ck.config(threads=threads):
            results.append(ck.matmul(a, b, algo="strassen"))
    np.testing.assert_array_equal(*results)
    bound = 4 * len(b) * np.finfo("f4").eps * abs(a).max() * abs(b).max()
    assert abs(results[0] - a.astype("f8") @ b).max() < bound


def test_it_runs_only_by_name_and_has_no_workspace_of_the_operands_size():
    a = np.empty((4096, 4096), np.float32)
    with ck.config(threads=1):
        assert ck.explain(ck.matmul, a, a).algo != "strassen"
        assert ck.explain(ck.matmul, a, a, algo="strassen").workspace < a.nbytes / 8
    for x in a[:100], a[:, ::2], np.empty((600, 600), np.int32):
        with pytest.raises(ValueError, match="'strassen' is illegal"):
            ck.matmul(x, x.T, algo="strassen")
