"""`import cpukernels.numpy as np`."""

import inspect
import pickle
import warnings

import numba
import numpy as np
import pytest

import cpukernels as ck
import cpukernels.numpy as ours
from cpukernels.numpy._table import TABLE
from tests.support.checks import run_python
from tests.support.eager_numpy import eager_numpy

EAGER = eager_numpy()
CUBE = np.random.default_rng(0).uniform(0.1, 0.9, (6, 6, 6)).astype("f4")
ORDERS = [CUBE, CUBE.T, CUBE.transpose(1, 0, 2), CUBE[::-1], np.broadcast_to(CUBE[:1], CUBE.shape)]
ORDERS += [CUBE[0], CUBE[0].T, CUBE[:, :, 0]]


def calls(name, x):
    """Arguments and keywords, from the simplest on."""
    axes = [{"axis": 0}, {"axis": -1}]
    match name:
        case "clip":
            return [((x, 0.3, 0.6), {})]
        case "where":
            return [((x > 0.5, x, 0), {})]
        case "matmul" | "dot" | "vecdot" | "tensordot":
            return [((x, x), {}), ((CUBE, x), {})]
        case "einsum":
            forms = "...j,...j->...", "i...,j...->j...i", "...i,...j"
            return [((form, x, x), {"optimize": flag}) for form in forms for flag in (False, True)]
        case "quantile":
            return [((x, q), each) for q in (0.3, [0.1, 0.5]) for each in axes]
        case "argsort":
            return [((x,), each | {"kind": "stable"}) for each in axes]
        case "searchsorted":
            return [((np.sort(x, None), x), {})]
        case "bincount":
            return [(((9 * x).astype(int).ravel(), x.ravel()), {})]
        case "take" | "take_along_axis":
            return [((x, np.argsort(x)), each) for each in axes]
        case "compress":
            return [((CUBE[0, 0] > 0.5, x), each) for each in axes]
        case "concatenate" | "stack":
            return [(([x, x],), each) for each in axes]
        case "pad":
            return [((x, 1), {}), ((x, 2, "edge"), {})]
        case _ if isinstance(function := getattr(np, name), np.ufunc):
            return [((x, x)[: function.nin], {}), ((x, CUBE[0])[: function.nin], {})]
    return [((x,), each) for each in (*axes, {})]


def traits(x):
    return type(x), x.dtype, x.shape, [s for n, s in zip(x.shape, x.strides, strict=True) if n > 1]


@pytest.mark.thorough
@pytest.mark.parametrize("name", [x for x in TABLE if getattr(ours, x) is not getattr(np, x)])
def test_a_kernel_gives_numpys_values_type_and_order(name):
    with ck.profile() as profile:
        for args, keywords in (each for x in ORDERS for each in calls(name, x)):
            result, expected = (getattr(x, name)(*args, **keywords) for x in (EAGER, np))
            np.testing.assert_allclose(result, expected, rtol=1e-5)
            assert type(result) is int or traits(result) == traits(expected), (args[-1], keywords)
    assert {call.algo for call in profile.calls} - {"numpy"}


def ran(function, *args, **keywords):
    with ck.profile() as profile:
        function(*args, **keywords)
    return [call.op for call in profile.calls]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_only_a_large_plain_call_takes_a_kernel():
    x = np.ones((512, 512), "f4")
    assert (ran(ours.exp, x), ran(ours.amax, x, axis=0)) == (["exp"], ["max"])
    assert ran(ours.exp, x, out=np.empty_like(x)) == ["exp"]
    assert not ran(ours.sum, x, where=x > 0)
    assert not ran(ours.argsort, x)
    assert not ran(ours.exp, x, out=x)
    for other in (x[0], np.matrix(x), np.ma.array(x), x.astype(">f4"), x.astype("f2")):
        assert not ran(ours.exp, other)
    with pytest.raises(TypeError, match="algo"):
        ours.sum(x, algo="naive")
    with pytest.raises(ValueError, match="operands could not be broadcast"):
        ours.maximum(x, x[:3])


@pytest.mark.parametrize(
    ("name", "value"), [("log", 0), ("log", -1), ("exp", 99), ("sum", 3e38), ("std", 3e19)]
)
def test_a_warning_or_an_error_is_numpys(name, value):
    x = np.ones(1 << 18, "f4")
    x[[7, 8]] = value

    def outcome(library):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return getattr(library, name)(x).tobytes(), [str(each.message) for each in caught]

    assert outcome(np)[1]
    assert outcome(ours) == outcome(np)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        getattr(ours, name)(x)


def test_an_underflow_raises_if_it_is_asked_to():
    with np.errstate(under="raise"), pytest.raises(FloatingPointError):
        ours.exp(np.full(1 << 18, -200, "f4"))


def test_every_other_name_is_numpys():
    assert all(getattr(ours, name) in [getattr(np, name)] for name in {*vars(np)} & {*np.__all__})
    assert (ours.linalg, ours.ndarray, ours.transpose) == (np.linalg, np.ndarray, np.transpose)
    assert ours.absolute is ours.abs is not np.abs
    assert dir(ours) == dir(np)
    with pytest.raises(AttributeError, match="was removed"):
        _ = ours.float_


def test_a_replacement_looks_like_the_original():
    assert isinstance(ours.add, ours.ufunc)
    assert (ours.add.reduce([1, 2]), ours.add.nin, ours.add.__name__) == (3, 2, "add")
    assert {np.sum: "found"}[ours.sum] == "found"
    assert (inspect.signature(ours.sum), ours.sum.__doc__) == (
        inspect.signature(np.sum),
        np.sum.__doc__,
    )
    assert pickle.loads(pickle.dumps(ours.abs)) is ours.abs


def test_numba_and_fuse_take_it_for_numpy():
    x = np.zeros(4, "f4")
    assert numba.njit(lambda x: ours.sum(ours.exp(x[0]) + ours.ones(2)))(x) == 4
    assert (ck.fuse(lambda x: ours.exp(x) + 1)(x) == 2).all()


def test_each_form_of_import():
    printed = run_python("""
        from cpukernels.numpy.random import default_rng
        import cpukernels.numpy.lib.stride_tricks as tricks
        from cpukernels.numpy import *
        import numpy, cpukernels.numpy.typing
        try:
            import cpukernels.numpy.nothing
        except ModuleNotFoundError:
            print(default_rng is numpy.random.default_rng, tricks is numpy.lib.stride_tricks)
            print(sum is cpukernels.numpy.sum, fft is numpy.fft, numpy.random.__name__)
    """)
    assert printed.split() == [*["True"] * 4, "numpy.random"]
