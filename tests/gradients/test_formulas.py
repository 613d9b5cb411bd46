"""The gradients of fused functions, against central differences of the plain function."""

import numpy as np
import pytest
import scipy.special

import cpukernels as ck
from cpukernels.gradients.derivatives import DERIVATIVES, FLAT, REDUCTION_DERIVATIVES
from cpukernels.ops.elementwise.operations import COMPARISONS, OPERATIONS
from cpukernels.ops.elementwise.views import VIEWS
from tests.gradients.calls import assert_near, normal

TABLE = normal(4, seed=9)

pytestmark = pytest.mark.thorough


def _in_place(x, y):
    z = x * 2
    z += y
    return z.astype(np.float64) ** 3 + np.floor(x) * (x > y) + np.round(y, 1)


def _rare_steps(x, y):
    steps = np.fmax(x, y), np.fmin(x, 0.3), np.copysign(x, y), x % (2 + y * y), np.radians(x)
    more = np.arcsinh(x), np.arccosh(2 + y * y), np.arctanh(np.tanh(x) / 2), np.degrees(+y)
    return sum(
        (*steps, *more, np.nan_to_num(x), np.fabs(y) ** 0.5, x**4, (3 + x * x) ** -1, 2.0**x)
    )


FUNCTIONS = {
    "broadcasting": (lambda x, y, z: scipy.special.expit(x * y + z) * TABLE, (3, 1, 4), (5, 1), ()),
    "in place, and flat steps": (_in_place, (3, 4), (4,)),
    "rare steps": (_rare_steps, (9,), (9,)),
    "results of one shape": (lambda x, y: (x * y, np.sin(y), x > 0), (3, 4), (4,)),
    "results of two shapes": (lambda x, y: (x * 2, y.sum()), (3, 4), (5,)),
    "softmax": (lambda x: (e := np.exp(x - x.max(1, keepdims=True))) / e.sum(1)[:, None], (3, 9)),
    "distances": (lambda a, b: ((a[:, None] - b) ** 2).sum(-1).min(1), (5, 3), (4, 3)),
    "views": (lambda x: x.transpose(2, 0, -2).reshape(4, 6).T[::-1, None].mT ** 2, (2, 3, 4)),
    "stencil": (lambda u: u[2:, 1:-1] * u[:-2, 2:] - u[1:-1, ::-1][:, 1:-1] + u[0, 0], (6, 5)),
    "slices of slices": (lambda x: ((d := np.sin(x[1:] - x[:-1]))[::2] * d[0]).sum() + x, (8,)),
    "unused": (lambda x, y: x * 3 + y.argmax(), (4,), (4,)),
    "norm": (lambda x: np.linalg.norm(x, axis=0) + x.std(0, ddof=1), (5, 2)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_differences(name):
    function, *shapes = FUNCTIONS[name]
    arrays = [np.asarray(normal(shape, seed=seed)) for seed, shape in enumerate(shapes)]
    y, pullback = ck.vjp(ck.fuse(function), *arrays)
    results = y if type(y) is tuple else (y,)
    seeds = [normal(x.shape, seed=7) * (x.dtype != bool) for x in results]

    def total():
        values = function(*arrays) if type(y) is tuple else [function(*arrays)]
        return sum((x * seed).sum() for x, seed in zip(values, seeds, strict=True))

    for x, gradient in zip(arrays, pullback(seeds if type(y) is tuple else seeds[0]), strict=True):
        expected = np.zeros(x.shape)
        for place in np.ndindex(x.shape):
            for step in (1e-6, -1e-6):
                x[place] += step
                expected[place] += total() / (2 * step)
                x[place] -= step
        assert_near(gradient, expected, 1e-7)


def test_each_step_that_gives_floats_has_a_derivative_or_is_flat():
    others = OPERATIONS.keys() - {*DERIVATIVES, *REDUCTION_DERIVATIVES, *FLAT, *VIEWS, *COMPARISONS}
    truths = "signbit isnan isinf isfinite invert any all argmax argmin count_nonzero"
    internal = {"nan to zero", "to float64", "squared deviation", "gelu slope"}
    assert {x for x in others if not x.startswith(("logical", "bitwise"))} == {
        *truths.split(),
        *internal,
    }


def test_an_elementwise_gradient_is_one_loop_whatever_the_scalars():
    function, x = ck.fuse(lambda x, y, a: ck.where(x > a, x * y, a * x)), normal(50, "float32")
    for a in (0.25, -0.5):
        pullback = ck.vjp(function, x, x, a)[1]
        with ck.profile() as log:
            dx, dy, da = pullback(np.ones(50, np.float32))
        assert [call.op for call in log.calls] == ["<lambda>_gradient"]
        np.testing.assert_array_equal([dx, dy], [np.where(x > a, x, a), np.where(x > a, x, 0)])
        assert (da, dx.dtype) == (None, np.float32)


def test_both_passes_see_the_same_random_numbers():
    rng = np.random.default_rng(0)
    y, pullback = ck.vjp(ck.fuse(lambda x: x * (rng.random(99) < 0.5)), np.ones(99))
    np.testing.assert_array_equal(pullback(np.ones(99))[0], y)


def test_keywords_names_and_mixed_dtypes():
    function = ck.fuse(lambda x, scale, *, shift: x * scale + shift)
    x, scale = np.float16([1, 2]), np.float32(3)
    _, pullback = ck.vjp(function, x, scale, shift=[0.5], wrt=("shift", "scale", 0))
    found = pullback([1, 1])
    assert [(g.tolist(), g.dtype) for g in found] == [([2], "f8"), (3, "f4"), ([3, 3], "f2")]


@pytest.mark.parametrize("name", ["gelu", "silu", "sigmoid", "tanh"])
def test_an_activations_slope_has_its_limits_and_keeps_its_tail(name):
    x = np.float32([-np.inf, -3e38, -9, 3e38, np.inf, np.nan])
    (slope,) = ck.vjp(getattr(ck, name), x)[1](np.ones(6))
    s, density = scipy.special.expit(-9), np.exp(-40.5) / np.sqrt(2 * np.pi)
    tails = {"gelu": scipy.special.ndtr(-9) - 9 * density, "silu": s * (1 - 9 * (1 - s))}
    tail = (tails | {"sigmoid": s * (1 - s), "tanh": np.cosh(9) ** -2})[name]
    np.testing.assert_allclose(slope, [0, 0, tail, *[name in tails] * 2, np.nan], 1e-5)


@pytest.mark.parametrize("name", ["nansum", "nanmean", "nanvar", "nanstd", "nanmax"])
def test_a_nan_that_is_skipped_gets_0(name):
    (found,) = ck.vjp(getattr(ck, name), np.array([1, np.nan, 4, 2]))[1](2.0)
    (expected,) = ck.vjp(getattr(ck, name[3:]), np.array([1.0, 4, 2]))[1](2.0)
    np.testing.assert_allclose(found, np.insert(expected, 1, 0))
