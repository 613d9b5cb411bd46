"""The bounds of `cpukernels.testing`, from subnormal to huge values and at length."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing import assert_close, calls
from cpukernels.testing.floats import wide
from cpukernels.testing.strategies import FLOATS, floats, sizes
from tests.ops.reduce.drawing import thorough
from tests.support.checks import check, legal_algorithms, needs_long_double

each_dtype = pytest.mark.parametrize("dtype", ["float32", *thorough(*FLOATS[1:])])
each_wide_dtype = pytest.mark.parametrize("dtype", FLOATS[:2])
each_softmax = pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])

_ALONG_ROWS = {"ndim": 2, "axis": st.sampled_from([0, 1])}
_EPS = {"eps": st.sampled_from([0.0, 1e-320, 1e-80, 1e-44, 1e-5, 1e38])}
_REDUCTIONS = "sum mean var std prod cumsum softmax log_softmax logsumexp"
# The operators whose error depends on their inputs' magnitudes, with limits that compile little.
LIMITS = {
    **dict.fromkeys(_REDUCTIONS.split(), _ALONG_ROWS),
    **dict.fromkeys(["layer_norm", "rms_norm"], _ALONG_ROWS | _EPS),
    "group_norm": {"ndim": 3, "channels_last": True} | _EPS,
    "moe_route": {},
    "matmul": {"ndim": 2, "max_side": 70, "contiguous": True},
    "rope": {},
    "avg_pool2d": {"kernel_size": 3, "stride": 1},
    "interpolate": {"ndim": 4, "mode": "bicubic"},
    "greyscale": {},
    "box_blur": {"size": 5},
    "gaussian_blur": {"sigma": 1.0, "radius": 2},
    "segment_reduce": {"ndim": 2, "reduce": st.sampled_from(["sum", "mean"])},
}


def check_bound(op, *args, **kwargs):
    for algo in legal_algorithms(op, *args, **kwargs):
        assert_close(op(*args, algo=algo, **kwargs), op, *args, algo=algo, **kwargs)


@pytest.mark.thorough
@each_dtype
@pytest.mark.parametrize("name", LIMITS)
@given(data=st.data())
def test_values_of_any_magnitude(name, dtype, data):
    op, limits = getattr(ck, name), {"extreme": True, "special": False} | LIMITS[name]
    (x, *args), kwargs = data.draw(calls(op, dtypes=dtype, keywords=(), broadcast=False, **limits))
    check_bound(op, x, *args, **kwargs)
    if op is ck.matmul and x.itemsize > 2:
        check_bound(op, scipy.sparse.csr_array(x), *args)


@each_wide_dtype
def test_a_subnormal_factor_keeps_its_bits(dtype):
    info = np.finfo(dtype)
    check(ck.prod, np.array([[0.7, 3 * info.smallest_subnormal, info.max / 3]] * 2, dtype), 1)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        ("f4", 1e-30),
        ("f4", 1e-44),
        pytest.param("f8", 1e-200, marks=needs_long_double),
        ("bfloat16", 1e-30),
    ],
)
@pytest.mark.parametrize("length", [16, 70000])
def test_the_deviation_of_tiny_values(dtype, size, length):
    x = np.tile([[size, -size], [1, -1], [0, 0]], length // 2).astype(dtype)
    check(ck.std, x, 1)
    check(ck.std, np.asfortranarray(x), 1)


@pytest.mark.parametrize("op", [ck.layer_norm, ck.rms_norm])
def test_norms_of_the_smallest_variance_and_of_small_values_beside_a_huge_one(op):
    x = np.zeros((2, 300_007), "f4")
    x[0, 0], x[1, 0], x[1, 1:] = 2.0**-149, 2.0**62, 1.2345e-21
    check(op, x, eps=0.0)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@each_dtype
@pytest.mark.parametrize("statistics", ["float64", *thorough("float32")])
@given(data=st.data())
def test_batch_norm(dtype, statistics, data):
    x = data.draw(floats((3, 19), dtype))
    any_size = floats(19, dtype).map(lambda each: each.astype(statistics)) | floats(19, statistics)
    nearby = (wide(x[0]) * (1 - 1e-9)).astype(statistics)
    mean, var, weight = data.draw(st.tuples(any_size | st.just(nearby), any_size, any_size))
    check(ck.batch_norm, x, mean, abs(var), weight, eps=0)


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
    check(ck.batch_norm, x[None].astype("f4"), mean, var, np.ones(7), eps=0)


@each_dtype
@each_softmax
def test_softmax_near_underflow(name, dtype):
    least = np.log(np.finfo("f8" if dtype == "float64" else "f4").smallest_subnormal)
    x = np.insert(least * np.linspace(0.8, 1.1, 19 * 300).reshape(19, 300), 0, 0, 1)
    check(getattr(ck, name), x.astype(dtype), 1)


def test_moe_route_near_underflow():
    check_bound(ck.moe_route, np.linspace(0, -np.arange(80, 120), 8, dtype="f4").T, 8)


def long_rows(dtype, length):
    """Rows whose rounding errors fall the same way: a peak over a floor, and slow rises."""
    x = np.zeros((4, length), dtype)
    x[0, 1:], x[1, 1:] = np.log(0.49 * np.finfo(dtype).eps), -0.3
    x[2], x[3] = np.linspace(0, 1, length), np.arange(length) * np.finfo(dtype).eps / 200
    return x


@each_wide_dtype
@each_softmax
@pytest.mark.parametrize("length", [4096, 1 << 18, *thorough(1 << 22)])
def test_softmax_of_long_rows(name, dtype, length):
    check(getattr(ck, name), long_rows(dtype, length), 1)


@each_wide_dtype
@pytest.mark.parametrize("name", ["sum", "var", "cumsum"])
def test_reductions_of_long_rows(name, dtype):
    x = long_rows(dtype, 1 << 18)
    x[0] = np.tile([0.1, -0.1], 1 << 17)
    check(getattr(ck, name), x, 1)


@each_dtype
@given(data=st.data())
def test_attention(dtype, data):
    keys = data.draw(sizes(1, 260) | st.just(1200))
    q, k, v = (data.draw(floats((n, 16), dtype)) for n in (1, keys, keys))
    # The second scale brings the scores to about 1, and may be outside float32's range.
    fitting = 1 / np.clip(abs(wide(q) @ wide(k).T).max(), 1e-300, 1e300)
    for scale in (0.25, float(fitting)):
        check(ck.attention, q, k, v, scale=scale)


def test_attention_with_scores_of_many_equal_products():
    q, v = np.ones((1, 256), "f4"), np.float32([[1], [-1]])
    for offset in np.linspace(0, 2e-5, 20):
        k = np.float32([[0.3], [0.3 + offset]]) * q
        check(ck.attention, q, k, v, scale=1.0)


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
    pages = [x.reshape(-1, 1, 16, 16) for x in (k, v)]
    paged = q[None, None], *pages, np.arange(keys // 16)[None], [keys]
    with ck.config(mode=mode):
        check(ck.attention, q, k, v, scale=1.0)
        check(ck.paged_attention, *paged, scale=1.0)


@pytest.mark.parametrize("scores", ["equal", "sink", "rising"])
def test_latent_attention_over_a_long_context(scores):
    q, k, v = long_context("f4", 1 << 17, scores)
    identity = np.eye(16, dtype="f4")[None]
    arrays = 0 * q[None, None], q[None, None], v[None], k[None], identity, identity
    check(ck.mla_attention, *arrays, scale=1.0)


def test_an_infinite_value_in_a_long_context_stays_infinite():
    q, k, v = long_context("f4", 40_000, "rising")
    v[5, 3] = np.inf
    for algo in ck.algorithms(ck.attention):
        result = ck.attention(q, k, v, algo=algo)[0]
        assert result[3] == np.inf
        assert np.isfinite(np.delete(result, 3)).all()
