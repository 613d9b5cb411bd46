"""NumPy's rules for axes, dtypes and `out`, and what is refused."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from numpy.exceptions import AxisError

import cpukernels as ck
from cpukernels.testing.strategies import random_values
from tests.ops.reduce.drawing import thorough
from tests.support.checks import needs_long_double
from tests.support.memory import read_only

NAMES = ["sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "cumsum"]
X = np.arange(6, dtype="f4").reshape(2, 3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("axis", "error"),
    [(2, AxisError), (-3, AxisError), (10**30, AxisError)]
    + [(each, TypeError) for each in (1.0, True, "1", [1], (1.0,))],
)
def test_a_bad_axis_is_refused_even_after_an_equal_good_one(name, axis, error):
    op = getattr(ck, name)
    out = np.zeros_like(op(X, 1))
    op(X, 1, out=out.copy())
    with pytest.raises(error, match=f"{name}: axis"):
        op(X, axis, out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ck.sum(X, (0, -2)), ValueError, "sum: duplicate"),
        (lambda: ck.argmax(X, (0, 1)), TypeError, "argmax: axis"),
        (lambda: ck.cumsum(X, (0,)), TypeError, "cumsum: axis"),
        (lambda: ck.mean(1.0, 0), AxisError, "mean: axis 0"),
        (lambda: ck.var(X, ddof="1"), TypeError, "var: ddof"),
        (lambda: ck.var(X, ddof=None), TypeError, "var: ddof"),
        (lambda: ck.var(X, ddof=10**400), ValueError, "var: ddof"),
        (lambda: ck.sum(X, dtype="nonsense"), TypeError, "nonsense"),
        (lambda: ck.sum(X, where=True), TypeError, "where"),
        (lambda: ck.sum(X, 0, out=np.empty(2, "f4")), ValueError, r"sum: out has shape \(2,\)"),
        (lambda: ck.sum(X, 0, out=np.empty(3, int)), TypeError, "sum: out has dtype"),
        (lambda: ck.sum(X, 0, out=read_only(X[0])), ValueError, "read-only"),
        (lambda: ck.sum(np.ma.array(X)), TypeError, "masked"),
        (lambda: ck.sum(X, algo="fast"), ValueError, "legal: along, across, scalar, naive"),
        (lambda: ck.mean(["a", "b"]), TypeError, "add"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", NAMES)
def test_scalars_lists_numpy_integers_and_64_axes(name):
    op, reference = getattr(ck, name), getattr(np, name)
    tall = X.reshape(2, *[1] * 62, 3)
    for x, axis in [(X[1, 1], None), (X.tolist(), np.int8(-1)), (tall, 0), (tall, None)]:
        result, expected = op(x, axis), reference(x, axis)
        assert type(result) is type(expected)
        np.testing.assert_allclose(result, expected, rtol=1e-6, strict=True)
    assert pickle.loads(pickle.dumps(op)) is op


@pytest.mark.parametrize("name", ["sum", *thorough("prod", "cumsum")])
@pytest.mark.parametrize(
    ("source", "dtype"), [("f4", "f8"), ("f4", "i4"), ("i8", "i1"), ("i1", "f4"), ("f4", "?")]
)
def test_dtype_converts_each_element(name, source, dtype):
    x = np.array([[100.5, 100.5, -2.5], [0.5, -0.5, 0]]).astype(source)
    expected = getattr(np, name)(x, 1, dtype)
    np.testing.assert_array_equal(getattr(ck, name)(x, 1, dtype), expected, strict=True)


def test_a_wider_out_widens_the_sum():
    x, out = np.float32([[2**24, 1]]), np.empty(1)
    assert ck.sum(x, 1, out=out)[0] == np.sum(x, 1, out=np.empty(1))[0] == 2**24 + 1


def test_float16_is_summed_in_float32():
    assert ck.mean(np.full(5000, 60000, "f2")) == 60000


@pytest.mark.parametrize(
    ("name", "x"),
    [
        *((name, X * (1 + 2j)) for name in NAMES),
        pytest.param("std", X.astype(np.longdouble), marks=needs_long_double),
        ("sum", np.array([[Fraction(1, 3), 2], [3, 10**30]])),
        ("max", X.astype(int).astype("M8[s]")),
        ("mean", X.astype(int).astype("m8[s]")),
    ],
)
def test_exotic_dtypes_go_to_numpy(name, x):
    assert ck.explain(getattr(ck, name), x).algo == "numpy"
    for axis in (None, 1):
        result, expected = getattr(ck, name)(x, axis), getattr(np, name)(x, axis)
        assert type(result) is type(expected)
        np.testing.assert_array_equal(result, expected, strict=True)


def test_threads_do_not_cut_up_rows_that_are_shuffled_together():
    with ck.config(threads=2):
        assert ck.explain(ck.cumsum, np.empty((10**6, 3), "f4"), 0).threads == 1


def test_out_may_overlap_the_input():
    x = random_values((70, 70), "f4")
    for axis in (0, 1):
        y = x.copy()
        np.testing.assert_array_equal(ck.sum(y, axis, out=y[3]), ck.sum(x, axis))
        for view in (lambda z: z, np.transpose):
            y = x.copy()
            np.testing.assert_array_equal(ck.cumsum(y, axis, out=view(y)), ck.cumsum(x, axis))


@pytest.mark.parametrize(
    ("shape", "axis", "algo"),
    [
        ((128, 1024), 1, "along"),
        ((128, 1024), 0, "across"),
        ((10**6, 3), 1, "across"),
        ((10**6, 3), 0, "along"),
        ((8, 64, 56, 56), (0, 2, 3), "along"),
        ((8, 56, 56, 64), (1, 2), "across"),
    ],
)
def test_vectors_run_along_a_long_axis(shape, axis, algo):
    for op in (ck.sum, ck.var, ck.max):
        assert ck.explain(op, np.empty(shape, "f4"), axis).algo == algo
