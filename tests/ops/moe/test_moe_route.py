from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing import assert_close
from cpukernels.testing.strategies import FLOATS, arrays, random_values, sizes
from tests.support.checks import assert_same_bits_on_any_threads, repeated


def check_route(logits, k, normalize):
    for algo in ck.algorithms(ck.moe_route):
        result = repeated(partial(ck.moe_route, logits, k, normalize=normalize, algo=algo))
        assert (result[0].dtype, result[1].dtype) == (logits.dtype.name, np.int64)
        assert_close(result, ck.moe_route, logits, k, normalize=normalize)


@pytest.mark.parametrize(
    "dtype", [FLOATS[0], *(pytest.param(each, marks=pytest.mark.thorough) for each in FLOATS[1:])]
)
@given(data=st.data())
def test_it_agrees_with_a_softmax_and_a_stable_sort(dtype, data):
    shape = (*data.draw(st.lists(sizes(0, 5), max_size=2)), data.draw(sizes(1, 130)))
    logits = data.draw(arrays(shape, dtype, special=True))
    check_route(logits, data.draw(sizes(1, shape[-1])), data.draw(st.booleans()))


@pytest.mark.parametrize("normalize", [True, False])
def test_ties_infinities_and_large_logits(normalize):
    rows = [[0, -0.0, 0, -0.0], [-0.0, 0, 1, 1], [-np.inf, 3, -np.inf, -np.inf], [-np.inf] * 4]
    rows += [[1e30, -1e30, 1e30, 0], [1, -np.nan, 2, np.nan]]
    check_route(np.array(rows, "f4"), 3, normalize)
    assert ck.moe_route(np.array(rows[2], "f4"), 2, normalize=normalize)[0].tolist() == [1, 0]


def test_bits_do_not_depend_on_threads():
    assert_same_bits_on_any_threads(ck.moe_route, random_values((1001, 60), "f4"), 4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": 0}, ValueError, "k must be from 1 to the 3 experts"),
        ({"k": 4}, ValueError, "k must be from 1"),
        ({"k": 1025, "logits": np.ones(2000)}, ValueError, "at most 1024"),
        ({"k": 1.0}, TypeError, "k must be an integer"),
        ({"normalize": None}, TypeError, "normalize must be True or False"),
        ({"logits": 1.0}, ValueError, r"logits has shape \(\)"),
        ({"logits": [1j]}, TypeError, "logits has dtype complex128"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=f"moe_route: .*{message}"):
        ck.moe_route(**{"logits": np.ones((2, 3), "f4"), "k": 1} | changes)
