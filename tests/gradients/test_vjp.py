"""What `vjp` promises beside the values: its interface, hard inputs, and the same bits."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.memory import ARRANGEMENTS
from tests.gradients.calls import NAMES, apply, assert_near, calls, first, normal
from tests.support.calls import OPERATORS


def singles(*shapes):
    return [normal(shape, "float32", seed) for seed, shape in enumerate(shapes)]


def gradients(op, *args, dy=None, **kwargs):
    y, pullback = ck.vjp(op, *args, **kwargs)
    return pullback(normal(np.shape(y), y.dtype, 9) if dy is None else dy)


def test_any_other_operator_is_refused_by_name():
    for name in sorted({*OPERATORS} - {*NAMES}):
        with pytest.raises(TypeError, match=f"vjp: {name} has no gradient"):
            ck.vjp(getattr(ck, name), np.ones(3))
    with pytest.raises(TypeError, match="op is 'exp', expected an operator"):
        ck.vjp(np.exp, np.ones(3))


def test_wrt_picks_and_orders_the_gradients():
    x, weight, bias, skip = singles((3, 4), (5, 4), (5,), (3, 5))
    call = partial(gradients, ck.linear, x, weight, bias, residual=skip, activation="gelu")
    _, dweight, dbias = call()
    with ck.profile() as log:
        found = call(wrt=("residual", 1, "bias"))
    assert [each.op for each in log.calls].count("linear") == 2
    np.testing.assert_array_equal(found[1], dweight)
    np.testing.assert_allclose([found[0].sum(0), found[2]], [dbias] * 2, 1e-6)
    assert gradients(ck.take, x, [1], 0)[1:] == (None, None)
    assert gradients(ck.multiply, np.arange(3), 2.5) == (None, None)


@pytest.mark.parametrize(
    ("error", "words", "changes"),
    [
        (ValueError, "wrt has 1, which is no argument", {"wrt": 1}),
        (ValueError, "wrt has 'dim', which is no argument", {"wrt": ("dim",)}),
        (TypeError, "wrt must be", {"wrt": (0.0,)}),
        (TypeError, "layer_norm has no gradient for eps", {"wrt": "eps", "eps": np.float32(1)}),
        (TypeError, "layer_norm: .*'dim'", {"dim": 0}),
        (ValueError, r"dy has shape \(4,\), expected the result's \(3, 4\)", {"dy": np.ones(4)}),
        (TypeError, "dy has dtype complex128", {"dy": np.ones((3, 4), complex)}),
    ],
)
def test_mistakes(error, words, changes):
    with pytest.raises(error, match=words):
        gradients(ck.layer_norm, *singles((3, 4)), **changes)


def test_complex_arguments_are_refused():
    with pytest.raises(TypeError, match="'x' has dtype complex128"):
        ck.vjp(ck.exp, np.ones(3, complex))


def test_what_the_pullback_reads_is_safe_from_out_and_from_updates_of_the_result():
    x, dy = singles((3, 4), (3, 4))
    for op in (ck.exp, ck.softmax, ck.layer_norm):
        y, pullback = ck.vjp(op, own := x.copy(), out=own)
        assert y is own
        np.testing.assert_array_equal(y, op(x))
        y += 1
        np.testing.assert_array_equal(pullback(dy), gradients(op, x, dy=dy))
    with pytest.raises(ValueError, match="read-only"):
        ck.vjp(ck.softmax, x)[0][0] = 1
    (dskip,) = gradients(ck.linear, x, np.eye(4, dtype="f4"), residual=x, wrt="residual", dy=dy)
    assert not np.may_share_memory(dskip, dy)


@pytest.mark.parametrize("form", ["packed", "q8_0", "packed q4_0"])
def test_a_packed_or_quantised_weight_passes_the_gradient_on(form, monkeypatch):
    monkeypatch.setattr("cpukernels.gradients.products._EXPANDED", 640)
    x, weight, dy = singles((2, 3, 64), (25, 64), (2, 3, 25))
    weight = ck.quantize(weight, form[-4:]) if form != "packed" else weight
    values = weight if form == "packed" else ck.dequantize(weight)
    dx, none = gradients(
        ck.linear, x, ck.pack_linear(weight) if "packed" in form else weight, dy=dy
    )
    assert none is None
    assert_near(dx, dy.astype(float) @ values, 1e-6)


def test_a_packed_convolution_and_a_sparse_matrix():
    x, weight = singles((2, 4, 7, 6), (6, 2, 3, 3))
    packed, plain = (
        gradients(ck.conv2d, x, w, stride=2, groups=2)
        for w in (ck.pack_conv(weight, groups=2), weight)
    )
    assert_near(packed[0], plain[0], 1e-6)
    a, b = singles((5, 4), (4, 3))
    assert_near(
        gradients(ck.matmul, scipy.sparse.csr_array(a), b)[1], gradients(ck.matmul, a, b)[1], 1e-6
    )


LARGE = {
    "conv2d": (singles((4, 9, 30, 33), (20, 9, 3, 3), (20,)), {"padding": 1}),
    "conv1d": (singles((2, 3000, 70), (70, 1, 5)), {"groups": 70, "channels_last": True}),
    "conv3d": (singles((2, 24, 9, 9, 9), (24, 4, 2, 2, 2)), {"groups": 6}),
    "attention": (singles((4, 300, 20), (2, 700, 20), (2, 700, 9)), {"causal": True}),
    "layer_norm": (singles((300, 1100), (1100,), (1100,)), {}),
    "group_norm": ([*singles((3, 3000, 42)), 6, *singles(42, 42)], {"channels_last": True}),
    "batch_norm": ([*singles((6, 42, 1100)), None, None, *singles(42, 42)], {}),
    "softmax": (singles((300, 1100)), {}),
    "cross_entropy": ([*singles((90, 4500)), np.arange(90) * 50], {"label_smoothing": 0.1}),
    "interpolate": (
        singles((2, 9, 70, 61)),
        {"size": (90, 40), "mode": "bicubic", "antialias": True},
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", LARGE)
def test_the_same_bits_on_any_threads_and_beside_guard_pages(name):
    """They also pass the identity `<dy, J v> = <J.T dy, v>`, at sizes that take several blocks."""
    op, (args, kwargs), found = getattr(ck, name), LARGE[name], set()
    for threads, side in ((1, "after"), (2, "before"), (7, "after")):
        arrange = ARRANGEMENTS[f"{side} a guard page"]
        moved = [arrange(x) if isinstance(x, np.ndarray) else x for x in args]
        with ck.config(threads=threads):
            y, pullback = ck.vjp(op, *moved, **kwargs)
            each = pullback(dy := arrange(normal(y.shape, y.dtype, 9)))
        found.add(tuple(x.tobytes() for x in each if x is not None))
    assert len(found) == 1
    for i, gradient in ((i, x) for i, x in enumerate(each) if x is not None):
        v = normal(gradient.shape)
        wide = [x.astype(float) if getattr(x, "dtype", 0) == "f4" else x for x in args]
        ahead, behind = (
            op(*wide[:i], wide[i] + h * v, *wide[i + 1 :], **kwargs) for h in (1e-6, -1e-6)
        )
        expected = np.sum(dy * (ahead - behind)) / 2e-6
        assert np.sum(gradient * v) == pytest.approx(
            expected, abs=1e-5 * np.linalg.norm(gradient.astype(float))
        )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [x for x in NAMES if len(x) > 6 or x in ("sum", "take", "matmul", "linear")]
)
@settings(max_examples=10)
@given(data=st.data())
def test_empty_arrays(name, data):
    arguments, count, floats = data.draw(calls(name, "float32", min_side=0, max_side=2))
    y, pullback = apply(ck.vjp, getattr(ck, name), arguments, count, wrt=floats)
    for key, gradient in zip(floats, pullback(np.zeros(np.shape(first(y)))), strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(arguments[key]), strict=True)


@pytest.mark.parametrize("how", [{"mask": np.arange(150) < 140}, {"window": (None, 0)}])
def test_what_a_query_cannot_see_neither_spoils_its_gradient_nor_gets_any(how):
    q, k, v, dy = singles((150, 8), (150, 8), (150, 5), (150, 5))
    clean = gradients(ck.attention, q, k, v, dy=dy, **how)
    spoilt = [np.where(np.arange(150)[:, None] < 140, x, np.nan) for x in (k, v)]
    assert_near(gradients(ck.attention, q, *spoilt, dy=dy, **how)[0][:140], clean[0][:140], 1e-6)
    q[3], dy[5] = np.nan, np.inf
    for ours, expected in zip(
        gradients(ck.attention, q, k, v, dy=dy, **how)[1:], clean[1:], strict=True
    ):
        assert np.isnan(ours[:4]).all()
        assert_near(ours[140:], expected[140:], 1e-6)


def test_a_query_that_sees_nothing_and_masked_logits_get_0():
    q, k, v = singles((2, 4), (3, 4), (3, 4))
    assert not gradients(ck.attention, q, k, v, mask=np.array([[True], [False]]))[0][1].any()
    x = np.float32([[1, -np.inf, 2], [np.nan, 0, 0]])
    assert gradients(ck.softmax, x)[0][0, 1] == 0
    (dx, _) = gradients(ck.cross_entropy, x, [0, -100], dy=1)
    np.testing.assert_allclose(dx, [[-0.7310586, 0, 0.7310586], [0, 0, 0]], 1e-6)


def test_attention_takes_memory_in_proportion_to_the_length():
    q, k, v = singles(*[(4096, 8)] * 3)
    gradients(ck.attention, q, k, v)
    tracemalloc.start()
    gradients(ck.attention, q, k, v)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * q.nbytes


def test_an_infinite_gradient_does_not_meet_the_padding():
    dy = np.ones((1, 1, 4), "f4")
    dy[..., 0] = np.inf
    dweight = gradients(
        ck.conv1d, np.ones((1, 1, 4), "f4"), np.ones((1, 1, 3), "f4"), padding=1, dy=dy
    )[1]
    assert dweight.ravel().tolist() == [3, np.inf, np.inf]


@pytest.mark.parametrize("row", [[30000, 30001, 30002, 30005], [3e20, -4e20, 0, 1e20], [1e30] * 4])
def test_a_norms_gradient_holds_far_from_0(row):
    x, dy = np.float32([row]), np.float32([[1, -2, 0.5, 3]])
    centred = x.astype(float) - x.mean(dtype=float)
    gain = (centred.var() + 1e-5) ** -0.5
    expected = (dy - dy.mean() - centred * gain * np.mean(dy * centred * gain)) * gain
    assert_near(gradients(ck.layer_norm, x, dy=dy)[0], expected, 1e-6)
    assert_near(gradients(ck.batch_norm, x.T, None, None, dy=dy.T)[0].T, expected, 1e-6)


def test_ties_in_a_maximum():
    x = np.float32([[2, 2, 1, 2]])
    assert gradients(ck.max, x, dy=3)[0].tolist() == [[1, 1, 0, 1]]
    assert gradients(ck.max_pool1d, x, 4, dy=[[3]])[0].tolist() == [[3, 0, 0, 0]]
    assert gradients(ck.segment_reduce, x[0], [0] * 4, 1, reduce="max", dy=[3])[0].tolist() == [
        1,
        1,
        0,
        1,
    ]
    assert gradients(ck.maximum, x, 2.0, dy=np.ones((1, 4)))[0].tolist() == [[0.5, 0.5, 0, 0.5]]


def test_a_window_that_lies_in_the_padding_has_no_gradient():
    options = {"kernel_size": 2, "dilation": 3, "padding": 1, "stride": 1}
    assert gradients(ck.max_pool1d, np.ones((1, 2), "f4"), **options, wrt="x", dy=[[1]])[
        0
    ].tolist() == [[0, 0]]


def test_many_rows_that_are_one_add_up_exactly():
    dy = np.ones((4097, 2), "f4")
    dy[0] = 2**24
    assert gradients(ck.take, np.ones((1, 2), "f4"), [0] * 4097, 0, dy=dy)[0].tolist() == [
        [16781312] * 2
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("name", LARGE)
def test_a_replayed_plan_gives_the_bits_of_a_new_one(name):
    """Each limit, which nothing comes near, starts a class of shapes of its own."""
    op, (args, kwargs) = getattr(ck, name), LARGE[name]
    axis = {"cross_entropy": 0, "batch_norm": -1}.get(name, -2)
    count = {"attention": 3, "cross_entropy": 2}.get(name, 1)
    for n in (5, 6, 9, 8, 29, 30, 28, 89, 600, 2999):
        cut = [np.take(x, range(min(n, x.shape[axis])), axis) for x in args[:count]]
        ours = gradients(op, *cut, *args[count:], **kwargs)
        with ck.config(workspace_limit=2**50 + n):
            np.testing.assert_equal(ours, gradients(op, *cut, *args[count:], **kwargs))
