import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.exceptions import AxisError

import cpukernels as ck
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import FLOATS, arrangements, arrays, random_values
from tests.ops.reduce.drawing import any_axes, assert_reproducible_rows, every_way, shapes, thorough
from tests.support.checks import assert_same_bits_on_any_threads, check, legal_algorithms

NAMES = ["softmax", "log_softmax", "logsumexp"]


@pytest.mark.parametrize("dtype", ["float32", *thorough(*FLOATS[1:], "int8")])
@pytest.mark.parametrize("name", NAMES)
@given(data=st.data())
def test_every_algorithm_agrees_with_a_wider_type(name, dtype, data):
    x = data.draw(arrays(data.draw(shapes), dtype, special=True))
    axis = data.draw(any_axes(x.ndim))
    result = dtype if dtype in FLOATS else "float64"
    check(getattr(ck, name), x, axis, arrange_out=data.draw(arrangements), dtype=result)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 127, 129, 1025, 5000])
def test_three_pass_stays_within_its_rows(dtype, length):
    x = guarded(30 * random_values((3, length), dtype))
    assert length == 1 or "three_pass" in legal_algorithms(ck.softmax, x)
    check(ck.softmax, x, arrange_out=guarded)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("axis", [0, 1])
def test_long_rows_whose_maximum_keeps_rising(name, axis):
    rows = random_values((3, 70001), "f4") + np.linspace(1000, 1030, 70001, dtype="f4")
    rows[1, :40000] = -np.inf
    x = rows if axis else rows.T.copy()
    check(getattr(ck, name), x, axis)


@pytest.mark.parametrize("length", [3, 100, 9000])
def test_infinities_and_nan(length):
    x = np.full((5, length), -np.inf, "f4")
    x[1:, -1], x[2:4, 0], x[3:, 1] = -3e38, np.inf, np.nan
    for weights in every_way(ck.softmax, x):
        assert weights[1].tolist() == [0] * (length - 1) + [1]
        assert np.isnan(weights[[0, 2, 3, 4]]).all()
    for logarithms in every_way(ck.log_softmax, x):
        assert logarithms[1].tolist() == [-np.inf] * (length - 1) + [0]
        assert np.isnan(logarithms[[0, 2, 3, 4]]).all()
    for total in every_way(ck.logsumexp, x):
        np.testing.assert_array_equal(total, np.float32([-np.inf, -3e38, np.inf, np.nan, np.nan]))


def test_subnormal_weights_are_kept():
    for weights in every_way(ck.softmax, np.float32([[0, -100], [0, -100]])):
        np.testing.assert_array_equal(weights[:, 1], np.float32(np.exp(-100.0)))


def test_three_pass_is_for_rows_in_cache_and_online_for_longer_ones():
    assert ck.explain(ck.softmax, np.empty((128, 1024), "f4")).algo == "three_pass"
    assert ck.explain(ck.softmax, np.empty(1 << 24, "f4")).algo == "online"
    with pytest.raises(ValueError, match="contiguous"):
        ck.softmax(np.ones((4, 4)), axis=0, algo="three_pass")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("shape", "axis"), [((2, 100_000), 1), ((90, 999), 1), ((2000, 70), 0)])
def test_bits_do_not_depend_on_threads(name, shape, axis):
    assert_same_bits_on_any_threads(getattr(ck, name), random_values(shape, "f4"), axis)


@pytest.mark.parametrize("name", NAMES)
def test_reproducible_rows_depend_on_neither_batch_nor_strides(name):
    assert_reproducible_rows(getattr(ck, name), random_values((4, 300, 131), "f4"))


@pytest.mark.parametrize("name", NAMES[:2])
@pytest.mark.parametrize("axis", [0, 1])
def test_out_may_be_the_input(name, axis):
    op, x = getattr(ck, name), random_values((70, 300), "f4")
    for algo in legal_algorithms(op, x, axis):
        y = x.copy()
        np.testing.assert_array_equal(op(y, axis, out=y, algo=algo), op(x, axis, algo=algo))


@pytest.mark.parametrize("name", NAMES)
def test_bad_arguments_are_named(name):
    op = getattr(ck, name)
    with pytest.raises(AxisError, match=f"{name}: axis 1"):
        op([1.0], axis=1)
    with pytest.raises(TypeError, match=f"{name}: axis"):
        op([1.0], axis=0.0)
    with pytest.raises(TypeError, match=f"{name}: x has dtype complex128"):
        op([1j])


@pytest.mark.parametrize("length", [2, 70, 9000])
def test_a_logarithm_near_zero_keeps_its_relative_accuracy(length):
    x, places = np.full((3, length), -30, np.float32), [0, length // 2, length - 1]
    x[range(3), places] = 0
    exact = np.log1p((length - 1) * np.exp(-30.0))
    for algo in ("online", "across", "naive"):
        np.testing.assert_allclose(ck.logsumexp(x, -1, algo=algo), exact, 1e-5)
        np.testing.assert_allclose(ck.log_softmax(x, algo=algo)[range(3), places], -exact, 1e-5)


@pytest.mark.parametrize("length", [3, 1025, 4096, 4097])
def test_three_pass_takes_strided_rows_that_fit_one_block(length):
    wide = guarded(30 * random_values((3, 2 * length - 1), "f4"))
    for x in (wide[:, ::2], np.asfortranarray(wide[:, ::2])):
        out = np.empty(x.shape, "f4")
        assert ("three_pass" in legal_algorithms(ck.softmax, x, out=out)) == (length <= 4096)
        check(ck.softmax, x, arrange_out=guarded)


def test_every_algorithm_writes_the_same_nan():
    x = np.zeros((2, 300), "f4")
    x[0, 5], x[1, 299] = -np.nan, np.inf
    expected = np.full_like(x, np.nan).tobytes()
    for algo in ck.algorithms(ck.softmax):
        assert ck.softmax(x, algo=algo).tobytes() == expected
