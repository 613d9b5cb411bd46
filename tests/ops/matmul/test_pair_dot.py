import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.simd.bytes import HAS_BFLOAT16_DOT
from cpukernels.testing import assert_close
from cpukernels.testing.memory import ARRANGEMENTS
from cpukernels.testing.strategies import random_values

pytestmark = pytest.mark.skipif(not HAS_BFLOAT16_DOT, reason="the CPU lacks AVX-512 BF16")
arrangements = st.sampled_from(list(ARRANGEMENTS.values()))


@given(
    st.tuples(st.integers(1, 20), st.integers(1, 150), st.integers(0, 1100)),
    arrangements,
    arrangements,
)
def test_any_shape_and_strides(sides, of_a, of_b):
    m, n, k = sides
    a, b = of_a(random_values((m, k), "bfloat16")), of_b(random_values((k, n), "bfloat16", 1))
    assert_close(ck.matmul(a, b, algo="pair_dot"), ck.matmul, a, b)


@pytest.mark.parametrize("flip", [False, True])
def test_subnormal_factors_and_products_are_kept_and_change_no_neighbour(flip):
    a, b = (random_values((40, 40), "bfloat16", seed) for seed in (0, 1))

    def product():
        return ck.matmul(b.T, a.T, algo="pair_dot").T if flip else ck.matmul(a, b, algo="pair_dot")

    before = product()
    a[:2] = 0
    a[0, 3], a[1, 4] = 2.0**-130, 2.0**-120
    after = product()
    np.testing.assert_array_equal(after[2:], before[2:])
    np.testing.assert_array_equal(after[:2], a[:2, 3:5].astype("f8") @ b[3:5].astype("f8"))
