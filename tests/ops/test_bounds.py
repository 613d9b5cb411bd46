"""The bounds of docs/testing.md, as written there, from subnormal to huge values and at length."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import cpukernels as ck
from tests.ops.matmul.reference import product_and_bound
from tests.ops.norm.reference import standardised
from tests.ops.reduce.drawing import thorough, wide, work_dtype
from tests.support.checks import assert_within, legal_algorithms, rounding_error
from tests.support.strategies import FLOATS, sizes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the references' own
each_dtype = pytest.mark.parametrize("dtype", ["float32", *thorough(*FLOATS[1:])])
each_wide_dtype = pytest.mark.parametrize("dtype", FLOATS[:2])


class Units(NamedTuple):
    """`eps`, `tiny` and `huge` of the docs."""

    eps: float
    tiny: float
    huge: float


def units(dtype):
    info = np.finfo(work_dtype(dtype))
    return Units(*wide([info.eps, info.smallest_subnormal, info.max]))


@st.composite
def floats(draw, shape, dtype):
    """Finite values of one magnitude or many, anywhere in the range, perhaps far from 0."""
    info, rng = ml_dtypes.finfo(dtype), np.random.default_rng(draw(st.integers(0, 2**16)))
    low, high = info.minexp - info.nmant, info.maxexp
    edges = [low, low + 5, info.minexp, low // 2, info.minexp // 2, 0, 3, high // 2, high - 2]
    exponent = draw(st.sampled_from(edges) | st.integers(low, high))
    exponents = exponent - rng.integers(0, draw(st.sampled_from([1, 1, 8, high - low])), shape)
    values = rng.standard_normal(shape) + draw(st.sampled_from([0, 0, 1000]))
    return (
        np.ldexp(wide(values), exponents)
        .clip(-float(info.max), float(info.max))
        .astype(np.float64)
        .astype(dtype)
    )


def rows(dtype):
    """A matrix whose rows or columns are contiguous."""
    x = st.tuples(st.sampled_from([1, 19]), sizes(1, 300)).flatmap(lambda n: floats(n, dtype))
    return x | x.map(np.asfortranarray)


def check_bound(op, *args, exact, bound, in_range=True, **kwargs):
    """Each algorithm is within `bound` wherever the inputs and the result are in range."""
    for algo in legal_algorithms(op, *args, **kwargs):
        result = op(*args, algo=algo, **kwargs).reshape(exact.shape)  # one head has no batch
        whole = bound + (rounding_error(exact, result.dtype) if result.itemsize == 2 else 0)
        applies = in_range & (abs(exact) + whole < float(ml_dtypes.finfo(result.dtype).max))
        assert_within(*(np.where(applies, x, 0) for x in (wide(result), exact, whole)), algo)


def check_reduction(name, x):
    (eps, tiny, huge), exact, n = units(x.dtype), wide(x), x.shape[1]
    if name in ("var", "std"):
        exact = exact - exact[:, :1]
    y, size = getattr(np, name)(exact, axis=1), abs(exact).sum(1)
    if name == "cumsum":
        size = abs(exact).cumsum(1)
        bound = 300 * eps * size if x.itemsize == 8 else eps / 2 * abs(y) + n * 2.0**-52 * size
    elif name in ("sum", "mean"):
        bound = 20 * eps * size if name == "sum" else 20 * eps * size / n + tiny
    else:
        size, bound = 0, (n if name == "prod" else 40) * eps * abs(y) + tiny
    check_bound(getattr(ck, name), x, axis=1, exact=y, bound=bound, in_range=size < huge / 2)


@each_dtype
@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "cumsum"])
@given(data=st.data())
def test_reductions(name, dtype, data):
    check_reduction(name, data.draw(rows(dtype)))


@each_wide_dtype
@given(data=st.data())
def test_prod(dtype, data):
    factors = [data.draw(floats((19, 1), dtype)) for _ in range(data.draw(st.integers(1, 6)))]
    check_reduction("prod", np.hstack(factors))  # so few that long double holds every product


@each_wide_dtype
def test_a_subnormal_factor_keeps_its_bits(dtype):
    _, tiny, huge = units(dtype)
    check_reduction("prod", np.array([[0.7, 3 * tiny, huge / 3]] * 2, dtype))


@pytest.mark.parametrize(
    ("dtype", "size"), [("f4", 1e-30), ("f4", 1e-44), ("f8", 1e-200), ("bfloat16", 1e-30)]
)
@pytest.mark.parametrize("length", [16, 70000])
def test_the_deviation_of_tiny_values(dtype, size, length):
    x = np.tile([[size, -size], [1, -1], [0, 0]], length // 2).astype(dtype)
    check_reduction("std", x)
    check_reduction("std", np.asfortranarray(x))


def check_norm(op, x, added):
    (eps, tiny, _), centred = units(x.dtype), op is ck.layer_norm
    y, error = standardised(x, 1, added, centred=centred)
    check_bound(op, x, eps=added, exact=y, bound=error * eps + (0 if centred else tiny))


@each_dtype
@pytest.mark.parametrize("op", [ck.layer_norm, ck.rms_norm])
@given(data=st.data())
def test_layer_and_rms_norm(op, dtype, data):
    added = data.draw(st.sampled_from([0.0, 1e-320, 1e-80, 1e-44, 1e-5, 1e38]))
    check_norm(op, data.draw(rows(dtype)), added)


@pytest.mark.parametrize("op", [ck.layer_norm, ck.rms_norm])
def test_norms_of_the_smallest_variance_and_of_small_values_beside_a_huge_one(op):
    x = np.zeros((2, 300_007), "f4")
    x[0, 0], x[1, 0], x[1, 1:] = 2.0**-149, 2.0**62, 1.2345e-21
    check_norm(op, x, 0.0)


@each_dtype
@given(data=st.data())
def test_group_norm(dtype, data):
    x = data.draw(floats((2, data.draw(sizes(1, 70)), 6), dtype))
    y, error = standardised(x.reshape(2, -1, 2, 3), (1, 3), 0)
    reference = {"exact": y.reshape(x.shape), "bound": error.reshape(x.shape) * units(dtype).eps}
    check_bound(ck.group_norm, x, 2, eps=0, channels_last=True, **reference)


def check_batch_norm(x, mean, var, weight):
    eps, tiny, huge = units(x.dtype)
    gain = wide(weight) / np.sqrt(wide(var))
    y, held = (wide(x) - wide(mean)) * gain, (abs(gain) > 2.0**-1022) & (abs(gain) < huge)
    reference = {"exact": y, "bound": 4 * (eps * abs(y) + tiny)}
    in_range = held & (abs(y) < huge / 2)
    check_bound(ck.batch_norm, x, mean, var, weight, eps=0, in_range=in_range, **reference)


@each_dtype
@pytest.mark.parametrize("statistics", ["float64", *thorough("float32")])
@given(data=st.data())
def test_batch_norm(dtype, statistics, data):
    x = data.draw(floats((3, 19), dtype))
    any_size = floats(19, dtype).map(lambda each: each.astype(statistics)) | floats(19, statistics)
    nearby = (wide(x[0]) * (1 - 1e-9)).astype(statistics)
    mean, var, weight = data.draw(st.tuples(any_size | st.just(nearby), any_size, any_size))
    check_batch_norm(x, mean, abs(var), weight)


def test_batch_norm_keeps_the_precision_and_range_of_its_statistics():
    x, mean, var = np.transpose(
        [
            (30001, 30000.0009, 1),
            (1e-30, 0, 1e-60),
            (1e30, 0, 1e100),
            (3e38, -3e38, 100),
            (1, 1e100, 1e200),
            (1e-44, 1e-50, 1e-70),
            (1.5 * 2.0**127, 1.5 * 2.0**127, 2.0**-254),
        ]
    )
    check_batch_norm(x[None].astype("f4"), mean, var, np.ones(7))


def check_softmax(name, x):
    (eps, tiny, _), peak = units(x.dtype), wide(x).max(1, keepdims=True)
    shifted = np.ascontiguousarray(wide(x) - peak)  # NumPy adds pairwise only along a row
    logarithm = np.log(np.exp(shifted).sum(1, keepdims=True))
    if name == "softmax":
        y = np.exp(shifted - logarithm)
        bound = (20 - shifted) * y * eps + 2 * tiny
    else:
        y = shifted - logarithm if name == "log_softmax" else (peak + logarithm)[:, 0]
        bound = (20 + abs(y)) * eps
    check_bound(getattr(ck, name), x, axis=1, exact=y, bound=bound)


each_softmax = pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])


@each_dtype
@each_softmax
@given(data=st.data())
def test_softmax(name, dtype, data):
    x = data.draw(rows(dtype))
    check_softmax(name, x)
    near_underflow = (np.log(units(dtype).tiny) * np.linspace(0.8, 1.1, x.size)).astype("f8")
    check_softmax(name, np.insert(near_underflow.reshape(x.shape), 0, 0, 1).astype(dtype))


@given(data=st.data())
def test_moe_route(data):
    eps, tiny, _ = units("f4")
    for x in (
        data.draw(floats((19, 8), "f4")),
        np.linspace(0, -np.arange(80, 120), 8, dtype="f4").T,
    ):
        shifted = np.sort(wide(x) - wide(x).max(1, keepdims=True))[:, ::-1]
        y = np.exp(shifted) / np.exp(shifted).sum(1, keepdims=True)
        assert_within(ck.moe_route(x, 8)[0], y, (12 - shifted[:, -1:]) * eps * y + 2 * tiny)


def long_rows(dtype, length):
    """Rows whose rounding errors fall the same way: a peak over a floor, and slow rises."""
    x = np.zeros((4, length), dtype)
    x[0, 1:], x[1, 1:] = np.log(0.49 * units(dtype).eps), -0.3
    x[2], x[3] = np.linspace(0, 1, length), np.arange(length) * units(dtype).eps / 200
    return x


@each_wide_dtype
@each_softmax
@pytest.mark.parametrize("length", [4096, 1 << 18, *thorough(1 << 22)])
def test_softmax_of_long_rows(name, dtype, length):
    check_softmax(name, long_rows(dtype, length))


@each_wide_dtype
@pytest.mark.parametrize("name", ["sum", "var", "cumsum"])
def test_reductions_of_long_rows(name, dtype):
    x = long_rows(dtype, 1 << 18)
    x[0] = np.tile([0.1, -0.1], 1 << 17)
    check_reduction(name, x)


@each_dtype
@given(data=st.data())
def test_matmul(dtype, data):
    m, k, n = (data.draw(st.sampled_from([1, 3, 70])) for _ in range(3))
    a, b = data.draw(floats((m, k), dtype)), data.draw(floats((k, n), dtype))
    exact, bound = product_and_bound(a, b, (a[:0] @ b).dtype)
    in_range = abs(wide(a)) @ abs(wide(b)) < units(dtype).huge / 2
    for left in (a, scipy.sparse.csr_array(a)) if a.itemsize > 2 else (a,):
        check_bound(ck.matmul, left, b, exact=exact, bound=bound, in_range=in_range)


def attention_reference(q, k, v, scale, factor=1):
    """For one head. `factor` multiplies `s`."""
    (eps, tiny, huge), (q, k, v) = units(q.dtype), map(wide, (q, k, v))
    scores, keys = scale * q @ k.T, len(k)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    exact = (weights[:, None] * np.ascontiguousarray(v.T)).sum(2) / weights.sum(1, keepdims=True)
    s, largest = ((abs(scale * q) + tiny / eps) @ abs(k).T).max(1, keepdims=True), abs(v).max(0)
    in_range = (s < huge / 2) & (abs(scale * q).max() < huge / 2) & (keys * largest < huge / 4)
    return {
        "exact": exact,
        "bound": 8 * eps * (2 + factor * s) * largest + keys * tiny,
        "in_range": in_range,
    }


@each_dtype
@given(data=st.data())
def test_attention(dtype, data):
    keys = data.draw(sizes(1, 260) | st.just(1200))
    q, k, v = (data.draw(floats((n, 16), dtype)) for n in (1, keys, keys))
    # The second scale brings the scores to about 1, and may be outside float32's range.
    fitting = 1 / np.clip(abs(wide(q) @ wide(k).T).max(), 1e-300, 1e300)
    for scale in (0.25, float(fitting)):
        check_bound(ck.attention, q, k, v, scale=scale, **attention_reference(q, k, v, scale))


def test_attention_with_scores_of_many_equal_products():
    q, v = np.ones((1, 256), "f4"), np.float32([[1], [-1]])
    for offset in np.linspace(0, 2e-5, 20):
        k = np.float32([[0.3], [0.3 + offset]]) * q
        reference = attention_reference(q, k, v, 1.0, factor=256 / 16)
        check_bound(ck.attention, q, k, v, scale=1.0, **reference)


def long_context(dtype, keys, scores):
    """Values that are constant in each half of the context, under nearly equal weights."""
    q, k = np.zeros((1, 16), dtype), np.zeros((keys, 16), dtype)
    q[0, 0], v = 0.01, np.tile(np.linspace(0.1, 0.7, 16, dtype=dtype), (keys, 1))
    if scores == "sink":
        k[0, 0] = 1
    elif scores == "rising":
        k[:, 0] = np.linspace(0, 200, keys)
        v[keys // 2 :] *= -1
    return q, k, v


@each_wide_dtype
@pytest.mark.parametrize("scores", ["equal", "sink", "rising"])
@pytest.mark.parametrize("mode", ["fast", "reproducible"])
@pytest.mark.parametrize("keys", [128, 1 << 17])
def test_attention_over_a_long_context(dtype, scores, mode, keys):
    q, k, v = long_context(dtype, keys, scores)
    reference = attention_reference(q, k, v, 1.0)
    pages = [x.reshape(-1, 1, 16, 16) for x in (k, v)]
    paged = q[None, None], *pages, np.arange(keys // 16)[None], [keys]
    with ck.config(mode=mode):
        check_bound(ck.attention, q, k, v, scale=1.0, **reference)
        check_bound(ck.paged_attention, *paged, scale=1.0, **reference)


@pytest.mark.parametrize("scores", ["equal", "sink", "rising"])
def test_latent_attention_over_a_long_context(scores):
    q, k, v = long_context("f4", 1 << 17, scores)
    identity = np.eye(16, dtype="f4")[None]
    arrays = 0 * q[None, None], q[None, None], v[None], k[None], identity, identity
    check_bound(ck.mla_attention, *arrays, scale=1.0, **attention_reference(q, k, v, 1.0))


def test_an_infinite_value_in_a_long_context_stays_infinite():
    q, k, v = long_context("f4", 40_000, "rising")
    v[5, 3] = np.inf
    for algo in ck.algorithms(ck.attention):
        result = ck.attention(q, k, v, algo=algo)[0]
        assert result[3] == np.inf
        assert np.isfinite(np.delete(result, 3)).all()


@each_dtype
@given(data=st.data())
def test_rope(dtype, data):
    x, (eps, tiny, huge) = data.draw(floats((19, 2), dtype)), units(dtype)
    turned = (wide(x) @ [1, 1j] * np.exp(1j * wide(np.arange(19))))[:, None]
    exact, bound = np.hstack([turned.real, turned.imag]), 4 * eps * abs(turned) + 2 * tiny
    check_bound(
        ck.rope, x, np.arange(19), exact=exact, bound=bound, in_range=abs(turned) < huge / 2
    )


@each_dtype
@given(data=st.data())
def test_avg_pool2d(dtype, data):
    x, (eps, tiny, huge) = data.draw(floats((1, 2, 5, 40), dtype)), units(dtype)
    windows = sliding_window_view(wide(x), (3, 3), (2, 3))
    exact, size = windows.mean((4, 5)), abs(windows).mean((4, 5))
    reference = {"exact": exact, "bound": 6 * eps * size + tiny, "in_range": 9 * size < huge / 2}
    check_bound(ck.avg_pool2d, x, 3, stride=1, **reference)


@each_dtype
@given(data=st.data())
def test_blurs_and_greyscale(dtype, data):
    x, (eps, tiny, huge) = data.draw(floats((7, 40, 3), dtype)), units(dtype)
    largest, luma = abs(wide(x)).max(), wide([299, 587, 114]) / 1000
    reference = {"bound": 2 * (eps * largest + tiny), "in_range": largest < huge / 4}
    check_bound(ck.greyscale, x, exact=wide(x) @ luma, **reference)
    padded = np.pad(wide(x), [(2, 2), (2, 2), (0, 0)], "symmetric")
    windows, bell = (
        sliding_window_view(padded, (5, 5), (0, 1)),
        np.exp(-(wide(range(-2, 3)) ** 2) / 2),
    )
    reference = {"bound": 14 * (eps * largest + tiny), "in_range": 25 * largest < huge / 4}
    check_bound(ck.box_blur, x, 5, exact=windows.mean((3, 4)), **reference)
    exact = windows @ bell @ bell / bell.sum() ** 2
    check_bound(ck.gaussian_blur, x, 1.0, radius=2, exact=exact, **reference)


@each_dtype
@pytest.mark.parametrize("reduce", ["sum", "mean"])
@given(data=st.data())
def test_segment_reduce(dtype, reduce, data):
    x, (eps, tiny, _) = data.draw(floats((20, 19), dtype)), units(dtype)
    y, size = getattr(wide(x), reduce)(0, keepdims=True), abs(wide(x)).sum(0)
    reference = {"exact": y, "bound": eps / 2 * abs(y) + 20 * 2.0**-52 * size + tiny}
    in_range = size < np.finfo("f8").max / 2
    check_bound(ck.segment_reduce, x, [0] * 20, 1, reduce=reduce, in_range=in_range, **reference)
