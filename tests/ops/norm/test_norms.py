import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.exceptions import AxisError
from numpy.lib.array_utils import normalize_axis_tuple

import cpukernels as ck
from cpukernels.testing import assert_close
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.memory import ARRANGEMENTS
from cpukernels.testing.strategies import FLOATS, arrangements, arrays, random_values, sizes
from tests.ops.reduce.drawing import (
    any_axes,
    assert_reproducible_rows,
    every_way,
    shapes,
    thorough,
)
from tests.support.checks import assert_same_bits_on_any_threads, check, legal_algorithms

DTYPES = ["float32", *thorough(*FLOATS[1:])]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", [ck.layer_norm, ck.rms_norm])
@given(data=st.data())
def test_layer_and_rms_norm(op, dtype, data):
    x = data.draw(arrays(data.draw(shapes), dtype, special=True))
    axis = data.draw(any_axes(x.ndim))
    axes = range(x.ndim) if axis is None else sorted(normalize_axis_tuple(axis, x.ndim))
    parameters = st.none() | arrays(tuple(x.shape[i] for i in axes), dtype)
    centred = op is ck.layer_norm
    weight, bias = data.draw(parameters), data.draw(parameters) if centred else None
    operands = (x, weight, bias)[: 2 + centred]
    check(op, *operands, eps=1e-3, axis=axis, arrange_out=data.draw(arrangements), dtype=dtype)


@st.composite
def images(draw, channels, dtype):
    """An array, and whether its channels come last."""
    space = draw(st.tuples(sizes(0, 70)) | st.lists(st.integers(1, 7), max_size=3))
    samples, last = draw(st.sampled_from([0, 1, 1, 3, 3])), draw(st.booleans())
    shape = (samples, *space, channels) if last else (samples, channels, *space)
    return draw(arrays(shape, dtype, special=True)), last


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data())
def test_group_norm(dtype, data):
    groups, members = (data.draw(st.sampled_from([1, 3, 14])) for _ in range(2))
    x, last = data.draw(images(groups * members, dtype))
    weight, bias = (data.draw(st.none() | arrays((groups * members,), dtype)) for _ in range(2))
    kwargs = {"channels_last": last, "dtype": dtype}
    check(ck.group_norm, x, groups, weight, bias, arrange_out=data.draw(arrangements), **kwargs)


@pytest.mark.parametrize("shape", [(2, 1100, 60), (1, 9, 2100)])
def test_group_norm_with_channels_last_over_several_tiles_and_segments(shape):
    x, weight = random_values(shape, "f4") + 100, random_values(shape[-1], "f4")
    x[0, :, :2] *= 1e25
    check(ck.group_norm, x, 6, weight, channels_last=True)
    assert_same_bits_on_any_threads(ck.group_norm, np.tile(x, (1, 2, 1)), 6, channels_last=True)


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data())
def test_batch_norm(dtype, data):
    channels = data.draw(st.sampled_from([0, 1, 3, 17, 300]))
    x, last = data.draw(images(channels, dtype))
    parameters = arrays((channels,), dtype)
    mean, var = data.draw(parameters), abs(data.draw(parameters))
    weight, bias = (data.draw(parameters) for _ in range(2)) if last else (None, None)
    kwargs = {"dtype": dtype, "channels_last": last, "arrange_out": data.draw(arrangements)}
    check(ck.batch_norm, x, mean, var, weight, bias, **kwargs)


def test_batch_norm_over_several_segments_and_threads():
    x, mean, var = random_values((3, 5, 20000), "f4"), np.arange(5), np.full(5, 4.0)
    expected = (x - mean[:, None].astype("f4")) / 2
    check(ck.batch_norm, x, mean, var, eps=0, expected=expected, dtype="f4")
    assert_same_bits_on_any_threads(ck.batch_norm, x, mean, var)


def test_variances_are_centred():
    for y in every_way(ck.layer_norm, np.float32([[30000, 30001, 30002, 30005]] * 2)):
        assert_within(y, [[-1.069043, -0.534522, 0, 1.603565]] * 2, 1e-6)


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e6), ("float64", 1e14)])
def test_a_mean_that_no_float_holds(dtype, offset):
    x = (random_values((3, 9000), dtype) + offset).astype(dtype)
    for y in every_way(ck.layer_norm, x):
        assert_close(y, ck.layer_norm, x)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("length", [1, 3, 49, 1000, 70001])
def test_a_constant_row_gives_zeros(dtype, length):
    values = np.array([0, 0.1, -1e-30, 30000.7, np.finfo(dtype).max], dtype)
    for eps in (1e-5, 1e-40):
        for y in every_way(ck.layer_norm, np.repeat(values[:, None], length, 1), eps=eps):
            assert not y.any()


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("f4", 1e20), ("f4", 8e37), ("f4", 2.0**-149), ("f8", 4e307), ("f8", 1e-300), ("f2", 100)],
)
def test_squares_neither_overflow_nor_underflow(dtype, size):
    x = np.array([[3 * size, -4 * size], [3, -4]], dtype)
    tolerance = 1e-3 if dtype == "f2" else 1e-6
    for y in every_way(ck.rms_norm, x, eps=1e-6 if size > 1 else 0):
        assert_within(y, [[0.848528, -1.131371]] * 2, tolerance)
    for y in every_way(ck.layer_norm, x, eps=0):
        assert_within(y, [[1, -1]] * 2, tolerance)


def test_the_result_has_the_dtype_of_x():
    assert ck.layer_norm(np.ones(4, "f4"), np.ones(4), [0, 0, 0, 1]).dtype == np.float32
    assert ck.rms_norm([3, 4]).dtype == np.float64


@pytest.mark.parametrize("op", [ck.layer_norm, ck.rms_norm])
@pytest.mark.parametrize(("shape", "axis"), [((2, 100_000), 1), ((190, 999), 1), ((2000, 70), 0)])
def test_bits_do_not_depend_on_threads_or_on_working_in_place(op, shape, axis):
    x, weight = random_values(shape, "f4"), random_values(shape[axis], "f4")
    x[0, 0] = 1e30
    assert_same_bits_on_any_threads(op, x, weight, axis=axis)
    for algo in legal_algorithms(op, x, axis=axis):
        y = x.copy()
        op(y, weight, axis=axis, out=y, algo=algo)
        np.testing.assert_array_equal(y, op(x, weight, axis=axis, algo=algo))


@pytest.mark.parametrize("op", [ck.layer_norm, ck.rms_norm])
@pytest.mark.parametrize("shape", [(20, 7, 33), (4, 300, 131)])
def test_reproducible_rows_depend_on_neither_batch_nor_strides(op, shape):
    x = random_values(shape, "f4")
    x[3] *= 1e30
    assert_reproducible_rows(op, x)


@pytest.mark.parametrize("op", [ck.layer_norm, ck.softmax])
@pytest.mark.parametrize("shape", [(1000, 1000), (300_000, 3)])
def test_the_workspace_is_small_beside_the_input(op, shape):
    x = np.empty(shape, "f4")
    with ck.config(threads=2):
        assert all(ck.explain(op, x, axis=axis).workspace < x.nbytes // 8 for axis in (0, 1, None))


X, C = np.ones((2, 6), "f4"), np.ones(6, "f4")


@pytest.mark.parametrize(
    ("op", "args", "kwargs", "error", "message"),
    [
        (ck.layer_norm, (X, C[:5]), {}, ValueError, r"weight has shape \(5,\), expected \(6,\)"),
        (ck.layer_norm, (X, C, X), {}, ValueError, r"bias has shape \(2, 6\)"),
        (ck.layer_norm, (X, C * 1j), {}, TypeError, "weight has dtype complex64"),
        (ck.layer_norm, (X,), {"axis": 2}, AxisError, "axis 2"),
        (ck.layer_norm, (X,), {"axis": (1, -1)}, ValueError, "duplicate"),
        (ck.rms_norm, (X,), {"eps": -1.0}, ValueError, "eps"),
        (ck.rms_norm, (X,), {"eps": np.nan}, ValueError, "eps"),
        (ck.rms_norm, (X,), {"eps": None}, TypeError, "eps"),
        (ck.rms_norm, (X,), {"eps": "1"}, TypeError, "eps"),
        (ck.rms_norm, (None,), {}, TypeError, "x has dtype object"),
        (ck.group_norm, (X, 4), {}, ValueError, "groups=4 must divide the 6 channels"),
        (ck.group_norm, (X, 0), {}, ValueError, "groups=0"),
        (ck.group_norm, (X, 10**30), {}, ValueError, "groups"),
        (ck.group_norm, (X, 2.0), {}, TypeError, "groups"),
        (ck.group_norm, (X, True), {}, TypeError, "groups"),
        (ck.group_norm, (C, 2), {}, ValueError, r"expected \(N, C"),
        (ck.batch_norm, (X, C[:2], C), {}, ValueError, r"mean has shape \(2,\)"),
        (ck.batch_norm, (X, C, None), {}, TypeError, "var has dtype object"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(op, args, kwargs, error, message):
    out = np.zeros_like(X)
    with pytest.raises(error, match=f"{op.__name__}: .*{message}"):
        op(*args, out=out, **kwargs)
    assert not out.any()


@pytest.mark.thorough
def test_the_conventions_are_pytorchs():
    torch = pytest.importorskip("torch")
    functional, x = torch.nn.functional, random_values((2, 6, 5, 4), "f4")
    a, b, plane = x[0, :, 0, 0], abs(x[1, :, 0, 0]), x[0, 0]
    tx, ta, tb, tplane = map(torch.from_numpy, (x, a, b, plane))
    for ours, theirs in [
        (
            ck.layer_norm(x, plane, plane, axis=(-2, -1)),
            functional.layer_norm(tx, (5, 4), tplane, tplane),
        ),
        (ck.rms_norm(x, plane, axis=(-1, -2)), functional.rms_norm(tx, (5, 4), tplane, 1e-6)),
        (ck.group_norm(x, 3, a, b), functional.group_norm(tx, 3, ta, tb)),
        (ck.batch_norm(x, a, b, b, a), functional.batch_norm(tx, ta.contiguous(), tb, tb, ta)),
    ]:
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-5)


@pytest.mark.parametrize("op", [ck.layer_norm, ck.cumsum])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_result_that_bypasses_the_caches_is_the_same(op, axis):
    x = np.tile(random_values((1021, 1030), "f4"), (8, 1) if axis else (1, 8))
    part = x[:1021, :1030]
    expected = np.tile(op(part, axis=axis), (8, 1) if axis else (1, 8))
    assert x.nbytes >= 32 << 20
    unaligned = ARRANGEMENTS["unaligned"](x)
    for result in (op(x, axis=axis), op(unaligned, axis=axis, out=unaligned)):
        assert np.abs(result - expected).max() < 1e-4


@pytest.mark.parametrize("op", [ck.layer_norm, ck.softmax, ck.cumsum])
def test_a_new_result_has_the_order_of_the_input(op):
    assert op(np.ones((5, 7), "f4", order="F"), axis=0).flags.f_contiguous


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_nans_of_a_row_have_the_same_bits_at_any_address(dtype):
    x, memory = random_values(300, dtype), np.empty(400, dtype)
    x[[5, 200]] = np.inf, np.nan
    results = {ck.layer_norm(x, out=memory[i : i + 300]).tobytes() for i in range(0, 32, 4)}
    assert len(results) == 1
