"""Fused functions with views and reductions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from benchmarks import programs
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.floats import eps
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import (
    arrangements,
    arrays,
    broadcasting_to,
    random_values,
    sizes,
)
from tests.ops.reduce.drawing import any_axes, shapes, single_axes, thorough
from tests.support.checks import assert_same_bits_on_any_threads, check, legal_algorithms
from tests.support.memory import read_only

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the references'
X, Y = random_values((7, 90), "float32"), random_values((7, 90), "float32", 1)


def distances(a, b):
    return ((a[:, None] - b) ** 2).sum(-1)


def stencil(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def normalised(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1) + 1e-5)[..., None]


def passes_of(function, *args):
    return [name for name, *_ in ck.explain(ck.fuse(function), *args).layout["passes"]]


def assert_as_unfused(function, *args, tolerance=0.0):
    results, expected = ck.fuse(function)(*args), function(*args)
    pairs = zip(results, expected, strict=True) if type(results) is tuple else [(results, expected)]
    for i, (result, wanted) in enumerate(pairs):
        assert (type(result), result.dtype) == (type(wanted), wanted.dtype), i
        assert_within(result, wanted, tolerance * (1 + np.abs(wanted)), f"result {i}")


@given(data=st.data(), n=sizes(0, 20), m=sizes(0, 600), d=sizes(0, 130))
def test_pairwise_distances_have_the_accuracy_of_sum(data, n, m, d):
    a, b = (data.draw(arrays(shape, "float32", special=True)) for shape in ((n, d), (m, d)))
    a, b = data.draw(st.permutations([a, b]))
    exact = ((a[:, None] - b) ** 2).sum(-1, np.float64)
    bound, out = 20 * eps("f4") * np.nan_to_num(exact), data.draw(arrangements)
    check(ck.fuse(distances), a, b, expected=exact, dtype="f4", bound=bound, arrange_out=out)


@pytest.mark.parametrize("name", ["argmin", *thorough("sum", "max")])
@given(data=st.data(), shape=shapes, keepdims=st.booleans())
def test_any_axes_of_any_broadcast(name, data, shape, keepdims):
    x = data.draw(arrays(shape, "float32", special=True))
    y = data.draw(arrays(data.draw(broadcasting_to(shape)), "float32"))
    axis = data.draw((single_axes if name == "argmin" else any_axes)(len(shape)))
    fused = ck.fuse(lambda x, y: getattr(x - y, name)(axis, keepdims=keepdims))
    try:
        exact = getattr(np, name)((x - y).astype(float), axis, keepdims=keepdims)
    except ValueError:
        with pytest.raises(ValueError, match="no element"):
            fused(x, y)
        return
    bound = 20 * eps("f4") * np.nansum(abs(x - y), axis, keepdims=keepdims) if name == "sum" else 0
    check(fused, x, y, expected=exact, dtype=np.intp if name == "argmin" else "f4", bound=bound)


@pytest.mark.parametrize("dtype", ["float32", *thorough("int16")])
def test_each_reduction_as_a_method_or_a_function(dtype):
    def function(x):
        y = x // 2
        methods = y.sum(1), y.mean(1), y.max(1), y.argmax(1), (y > 2).any(1), y.all(axis=1)
        functions = np.prod(x[:, :3], 1), np.std(y, 1, ddof=1), ck.var(y, 1), np.amin(a=y, axis=1)
        return *methods, *functions, ck.count_nonzero(y, -1), np.linalg.norm(y, axis=1)

    assert_as_unfused(function, (X * 3).astype(dtype), tolerance=1e-5)


ends = st.none() | st.integers(-7, 7)
slices = st.builds(slice, ends, ends, st.sampled_from([None, 1, 2, -1, -3]))
indices = st.lists(st.sampled_from([None, ...]) | st.integers(-5, 4) | slices, max_size=3)
views = st.one_of(
    indices.map(lambda index: lambda x: x[tuple(index)]),
    st.lists(st.sampled_from([-1, 1, 2, 4, 6]), max_size=3).map(lambda n: lambda x: x.reshape(n)),
    st.permutations([0, 1, -1]).map(lambda axes: lambda x: np.transpose(x, axes)),
    st.integers(-4, 3).map(lambda axis: lambda x: np.expand_dims(x, axis)),
    st.sampled_from([lambda x: x.T, lambda x: x.mT, np.ravel, lambda x: x.swapaxes(0, 1)]),
)


@pytest.mark.parametrize("of_a_value", [False, True])
@settings(max_examples=5 * settings().max_examples)
@given(x=arrays((4, 6, 2), "float32"), chain=st.lists(views, min_size=1, max_size=3))
def test_any_chain_of_views(of_a_value, x, chain):
    def function(x):
        x = x - x[0, :, :1] if of_a_value else x
        for view in chain:
            x = view(x)
        return -x

    try:
        expected = function(x)
    except (IndexError, ValueError):
        with pytest.raises((IndexError, ValueError)):
            ck.fuse(function)(x)
        return
    assert_within(ck.fuse(function)(x), expected)


def test_a_stencil_has_numpys_bits_even_into_its_own_argument():
    fused, u = ck.fuse(stencil), guarded(X)
    check(fused, u, expected=stencil(X), dtype="f4", arrange_out=guarded)
    shifted = ck.fuse(lambda x: -x[::-1])
    for _ in range(3):
        u[:] = X
        fused(u, out=u[1:-1, 1:-1])
        assert_within(u[1:-1, 1:-1], stencil(X))
        u[:] = X
        assert_within(shifted(u, out=u), -X[::-1])


def test_a_chain_of_stencils_reuses_its_temporaries():
    def function(u):
        for _ in range(12):
            u = u[:, :-2] + u[:, 2:] - u[:, 1:-1]
        return u

    def boxes(u):
        for _ in range(3):
            u = sum(u[i : i - 2 or None, j : j - 2 or None] for i in range(3) for j in range(3))
        return u

    def centred_often(x):
        for _ in range(9):
            x = x[:, :1] - x.max(1)[:, None]
            x = x.max(1)[:, None]
        return x

    assert_as_unfused(function, X)
    assert 1 < len(passes_of(function, X)) <= 12
    assert len(passes_of(boxes, np.empty((900, 900)))) == 3
    tall = np.empty((100_000, 3), "f4")
    assert ck.explain(ck.fuse(centred_often), tall).workspace < 5 * tall[:, 0].nbytes


def test_a_norm_with_its_own_mean():
    x = X + 100
    check(ck.fuse(normalised), x, expected=normalised(x.astype(float)), dtype="f4", bound=1e-4)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(distances, [(500, 40), (600, 40)]), (stencil, [(2000, 2000)]), (normalised, [(2000, 2000)])],
)
def test_no_temporary_has_the_broadcast_size(function, shapes):
    with ck.config(threads=1):
        plan = ck.explain(ck.fuse(function), *(np.empty(shape, "f4") for shape in shapes))
    assert plan.workspace < 1 << 20
    assert plan.layout["bytes_saved"] > 4 * 16_000_000
    assert "passes" in repr(plan)


def test_a_value_is_stored_if_that_is_cheaper_than_computing_it_again():
    def used_twice(step):
        return lambda x: (y := step(x)) - y.sum(0)

    x = np.empty((1000, 1000), "f4")
    assert passes_of(used_twice(np.negative), x) == ["sum", "results"]
    assert passes_of(used_twice(lambda x: (x**x) ** x), x) == ["power", "sum", "results"]
    assert passes_of(lambda x: (np.exp(x[0]) * x).sum(1), x) == ["exp", "sum"]
    assert passes_of(lambda x: x.mean(0) * x.mean(0), x) == ["mean", "results"]
    assert passes_of(lambda x: x.reshape(10, -1).sum(1), x) == ["sum"]
    assert passes_of(lambda x: x.T.reshape(10, -1).sum(1), x) == ["reshape", "sum"]


def test_sums_are_blocked_on_every_axis():
    x = np.ones((4097, 2), "f4")
    x[0] = 2**24
    check(ck.fuse(lambda x: (-x).sum(0)), x, expected=[-16781312] * 2, dtype="f4", bound=64)


def test_a_variance_does_not_overflow_on_the_way():
    x = np.tile(np.float32([6e20, -8e20]), (7, 45))
    assert_within(ck.fuse(lambda x: np.std(x // 2, 1, ddof=1))(x), [3.5196e20] * 7, 1e16)


@pytest.mark.parametrize("shapes", [[(300, 9), (700, 9)], [(1, 400_000), (2, 400_000)]])
def test_bits_do_not_depend_on_the_threads(shapes):
    a, b = (random_values(shape, "float32", i) for i, shape in enumerate(shapes))
    assert_same_bits_on_any_threads(ck.fuse(distances), a, b)
    assert_as_unfused(distances, a, b, tolerance=1e-5)


def test_a_new_shape_is_seldom_planned(plans):
    fused, x = ck.fuse(normalised), random_values((200, 90), "float32")
    results = {n: fused(x[:n]) for n in range(100, 200)}
    assert 0 < len(plans) < 100 / 3
    with ck.profile():
        assert all(fused(x[:n]).tobytes() == y.tobytes() for n, y in results.items())


def test_results_have_their_own_shapes_and_outs():
    def function(x):
        top = x.max(1)
        top += 1
        return top, x.max(1), x.max(1), x[0], x.max()

    fused, expected = ck.fuse(function), function(X)
    assert_as_unfused(function, X)
    out = tuple(np.zeros_like(each) for each in expected)
    for error, bad in [(ValueError, np.zeros(3, "f4")), (ValueError, read_only(out[-1]))]:
        with pytest.raises(error, match="function: out"):
            fused(X, out=(*out[:-1], bad))
    assert not out[0].any()
    for result, wanted in zip(fused(X, out=out), expected, strict=True):
        assert_within(result, wanted)


@pytest.mark.thorough
def test_16_bit_floats_stay_float32_between_passes():
    x = np.full((2, 300), 300, "f2")
    assert_within(ck.fuse(lambda x: x[:, 0] / x.sum(1))(x), np.float16([1 / 300] * 2))


def _grows(x):
    y = x[0] * 2
    y += x
    return y


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
        (lambda x: x.sum(1.0), TypeError, "axis must be"),
        (lambda x: x.argmax((0, 1)), TypeError, "axis must be"),
        (lambda x: x.max(dtype="f8"), TypeError, "takes only"),
        (lambda x: x[:0].max(0), ValueError, "no element"),
        (lambda x: x[7], IndexError, "index 7 is out of bounds"),
        (lambda x: x[0, 0, 0], IndexError, "3 indices"),
        (lambda x: x[::0], ValueError, "zero"),
        (lambda x: x.reshape(4, -1), ValueError, "cannot reshape"),
        (lambda x: x - x.sum(1), ValueError, "broadcast"),
        (lambda x: sum(x[:, i] for i in range(70)), ValueError, "at most 64"),
        (_grows, ValueError, "cannot hold"),
    ],
)
def test_mistakes(function, error, message):
    with pytest.raises(error, match=message):
        ck.fuse(function)(X)


def test_what_needs_one_elementwise_pass_refuses_others():
    with pytest.raises(ValueError, match="activation has a view or a reduction"):
        ck.linear(X, Y, activation=ck.fuse(normalised))
    with pytest.raises(TypeError, match="as a number"):
        ck.fuse(lambda a, b: (a**b).sum())(np.arange(3), np.array([1, -1, 1]))
    assert legal_algorithms(ck.fuse(stencil), X) == ["passes"]


def test_exotic_dtypes_go_to_numpy():
    z = X + 1j * Y
    assert ck.explain(ck.fuse(normalised), z).algo == "numpy"
    for function in (normalised, stencil, lambda z: np.nan_to_num(z.round(1)).T.sum()):
        np.testing.assert_allclose(ck.fuse(function)(z), function(z), 1e-5, strict=True)


def test_a_pure_function_is_traced_once():
    for function in (normalised, stencil, lambda x: ck.sum(x.T, 0) + np.nanmax(x)):
        fused = ck.fuse(function)
        ck.explain(fused, X)
        assert fused._latest is not None


@pytest.mark.thorough
@pytest.mark.parametrize("name", programs.NAMES)
def test_the_ordinary_programs_give_numpys_results(name):
    plain, fused = programs.load(name), programs.load(name, decorator=ck.fuse)
    inputs = plain.inputs("float32")
    results, expected = fused.main(*inputs), plain.main(*inputs)
    pairs = zip(results, expected, strict=True) if type(results) is tuple else [(results, expected)]
    for result, wanted in pairs:
        assert_within(result, wanted, 1e-3 * np.abs(wanted).max())
