import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.strategies import arrangements, arrays, sizes


@given(st.data(), sizes(), st.sampled_from([1, 9, 4097, 10**5]), st.sampled_from([0, 5, 5000]))
def test_counts_and_sums_are_numpys(data, n, limit, minlength):
    x = data.draw(arrangements)(np.random.default_rng(n).integers(0, limit, n))
    for weights in (None, data.draw(arrays((n,), "float32", special=True))):
        result, expected = ck.bincount(x, weights, minlength), np.bincount(x, weights, minlength)
        np.testing.assert_array_equal(result, expected, strict=n > 0)


def test_the_table_grows_with_sorted_values():
    assert ck.bincount(np.arange(100_000)).tolist() == [1] * 100_000


@pytest.mark.parametrize("value", [-1, -(2**63), 2**62])
def test_a_value_without_a_bin_is_refused(value):
    out = np.full(1, 7)
    with pytest.raises(ValueError, match=f"bincount: a value must be from 0 .* got {value}"):
        ck.bincount([0] * 20 + [value] + [0] * 20, out=out)
    assert out == 7
