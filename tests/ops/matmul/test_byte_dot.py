import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.memory import poisoned
from cpukernels.testing.strategies import arrangements, arrays, random_values, sizes

MIXED = (("u1", "i1"), ("i1", "u1"), ("u1", "u1"))
PAIRS = [("i1", "i1"), *(pytest.param(*each, marks=pytest.mark.thorough) for each in MIXED)]


def assert_exact(a, b, out=None):
    result = ck.matmul(a, b, dtype=np.int32, out=out, algo="byte_dot")
    np.testing.assert_array_equal(result, (a.astype(np.int64) @ b).astype(np.int32))


@pytest.mark.parametrize(("a_dtype", "b_dtype"), PAIRS)
@given(data=st.data())
def test_exact_for_any_shape_and_strides(a_dtype, b_dtype, data):
    m, n, k = (data.draw(sizes()) for _ in range(3))
    batch = data.draw(st.sampled_from([(), (2,)]))
    a, b = data.draw(arrays((*batch, m, k), a_dtype)), data.draw(arrays((*batch, k, n), b_dtype))
    assert_exact(a, b, data.draw(arrangements)(poisoned((*batch, m, n), "i4")))


@pytest.mark.parametrize(("a_dtype", "b_dtype"), PAIRS)
def test_extremes_do_not_saturate_over_several_blocks(a_dtype, b_dtype):
    a, b = random_values((8, 2500), a_dtype), random_values((2500, 600), b_dtype)
    for x in (a, b.T):
        x[0], x[1] = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    assert_exact(a, b)
    assert_exact(a, np.asfortranarray(b))


def test_it_is_the_default_for_large_products_and_wraps_as_numpy_does():
    a, b = random_values((200, 300), "i1"), random_values((300, 250), "i1")
    assert ck.explain(ck.matmul, a, b, dtype=np.int32).algo == "byte_dot"
    np.testing.assert_array_equal(ck.matmul(a, b), a @ b, strict=True)
    with ck.config(threads=3):
        assert_exact(a, b)
