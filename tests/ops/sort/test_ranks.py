"""`partition`, `median`, `quantile` and `searchsorted`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import arrangements, arrays, random_values, sizes
from tests.support.checks import assert_same_bits_on_any_threads, check, legal_algorithms

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's

METHODS = """inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen
    weibull linear median_unbiased normal_unbiased lower higher midpoint nearest"""
LENGTHS = st.sampled_from([15, 300, 301, 3000])  # each short length has a network of its own


@settings(max_examples=30)
@given(st.data(), LENGTHS, st.integers(0, 1))
def test_partition(data, n, axis):
    x = data.draw(arrays((n, 3) if axis == 0 else (3, n), "float32", special=True))
    kth = data.draw(st.lists(st.integers(-n, n - 1), min_size=1, max_size=4))
    expected, bits = np.sort(x, axis), np.sort(x.astype("f4").view("u4"), axis)
    for algo in {*legal_algorithms(ck.partition, x, kth, axis)} & {"select", "quicksort"}:
        result = ck.partition(x, kth, axis, algo=algo)
        assert (np.sort(result.view("u4"), axis) == bits).all()
        for k in kth:
            pieces = np.split(result, [k % n, k % n + 1], axis)
            ordered = np.concatenate([np.sort(each, axis) for each in pieces], axis)
            np.testing.assert_array_equal(ordered, expected)


def test_a_partition_does_not_depend_on_its_neighbours():
    x = random_values((600, 400), "f4")
    x[5, ::7] = np.nan
    results = []
    for threads in (1, 3):
        with ck.config(threads=threads):
            results.append(ck.partition(x, 9, 0, algo="select").tobytes())
    assert results[0] == results[1]


@settings(max_examples=30)
@given(st.data(), LENGTHS, st.sampled_from([0, -1, (0, 2), None]), st.booleans(), arrangements)
def test_median(data, n, axis, keepdims, arrange):
    shape = (3, 2, n) if axis == -1 else (n, 2, 3)
    x = data.draw(arrays(shape, "float32", special=True))
    expected = np.median(x, axis, keepdims=keepdims)
    for algo in ("select", "quicksort"):
        result = ck.median(x, axis, keepdims=keepdims, algo=algo)
        np.testing.assert_array_equal(result, expected, strict=True)
    out = arrange(np.zeros_like(result))
    np.testing.assert_array_equal(ck.median(x, axis, out, keepdims=keepdims), expected)


@pytest.mark.parametrize("method", METHODS.split())
@pytest.mark.parametrize("n", [1, 16, 1001])
def test_each_method_of_quantile(method, n):
    x, q = guarded(random_values((3, n), "f8")), np.linspace(0, 1, 33).reshape(3, 11)
    for levels in (q, 0.3):
        expected = np.quantile(x, levels, 1, method=method)
        check(ck.quantile, x, levels, 1, method=method, expected=expected, dtype="f8", bound=1e-15)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["u1", "i8", "f2", "f4", "g", "m8[s]"])
def test_dtypes_are_numpys(dtype):
    x = (np.arange(600).reshape(2, 300) * 37 % 101).astype(dtype)
    np.testing.assert_array_equal(ck.median(x, 1), np.median(x, 1), strict=True)
    for q, method in ((0.5, "linear"), ([0.5], "linear"), ([1], "linear"), (0.4, "lower")):
        expected = np.quantile(x, q, 1, method=method)
        np.testing.assert_array_equal(ck.quantile(x, q, 1, method=method), expected, strict=True)


def test_extremes():
    huge, far = np.finfo("f8").max, [-np.inf, 1.0, 2.0, np.inf]
    assert ck.median([huge, huge / 2]) == 0.75 * huge
    assert ck.quantile([-huge, huge], 0.5) == 0
    assert ck.quantile(far, [0, 0.1, 0.5, 0.9, 1]).tolist() == [far[0], far[0], 1.5, far[3], far[3]]
    assert np.isnan(ck.median(np.empty((0, 2)), 0)).all()
    assert ck.quantile(np.empty((0, 2)), [0.5], 1).shape == (1, 0)
    with pytest.raises(IndexError, match="no element"):
        ck.quantile([], 0.5)
    with pytest.raises(ValueError, match="q must be from 0 to 1"):
        ck.quantile([1.0], np.nan)


@given(st.data(), sizes(0, 300), sizes(0, 70), st.sampled_from(["left", "right"]), arrangements)
def test_searchsorted(data, n, count, side, arrange):
    a, v = (data.draw(arrays((m,), "float32", special=True)).round(1) for m in (n, count))
    a, v = arrange(np.sort(a)), data.draw(arrangements)(v)
    expected = np.searchsorted(a, v, side)
    check(ck.searchsorted, a, v, side, expected=expected, dtype=np.intp, arrange_out=guarded)


def test_searchsorted_promotes_and_takes_a_sorter():
    a = np.float32([0.3, 0.1, 0.2])
    assert ck.searchsorted(a, 0.1, "right", np.argsort(a)) == 0
    assert ck.searchsorted(["a", "c"], "b") == 1
    with pytest.raises(ValueError, match="sorter has an index outside"):
        ck.searchsorted(a, 0.1, sorter=[0, 1, 3])
    x = random_values((50_000,), "f4")
    assert_same_bits_on_any_threads(ck.searchsorted, np.sort(x), x)


@pytest.mark.thorough
@pytest.mark.parametrize("dtypes", ["? ?", "u1 i2", "u8 u8", "f2 f2"])
def test_searchsorted_in_other_dtypes(dtypes):
    a, v = (random_values((99,), dtype, i) for i, dtype in enumerate(dtypes.split()))
    assert (ck.searchsorted(np.sort(a), v) == np.searchsorted(np.sort(a), v)).all()
