import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.dispatch import family
from cpukernels.simd import TARGET
from cpukernels.testing import assert_close
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.memory import guarded
from cpukernels.testing.operators.attention import window_of
from cpukernels.testing.strategies import arrangements, broadcasting_to, random_values, sizes
from tests.support.checks import (
    assert_same_bits_on_any_threads,
    check,
    legal_algorithms,
    run_python,
)
from tests.support.memory import read_only, sparse_file

ALGORITHMS = ck.algorithms(ck.attention)
each_algorithm = pytest.mark.parametrize("algo", ALGORITHMS)


def inputs(heads, kv_heads, queries, keys, depth=16, *, batch=(), dtype="float32"):
    shapes = (heads, queries, depth), *[(kv_heads, keys, depth)] * 2
    return [random_values((*batch, *shape), dtype, seed) for seed, shape in enumerate(shapes)]


def check_attention(q, k, v, dtype="float32", arrange_out=None, **options):
    check(ck.attention, q, k, v, dtype=dtype, arrange_out=arrange_out, **options)


@st.composite
def with_nans(draw, shape, dtype):
    values = random_values(shape, dtype, draw(st.integers(0, 2**16)))
    if values.size and draw(st.integers(0, 3)) == 0:
        values.flat[draw(st.integers(0, values.size - 1))] = np.nan
    return draw(arrangements)(values)


@st.composite
def masks(draw, scores, dtype):
    shape, seed = draw(broadcasting_to(scores)), draw(st.integers(0, 2**16))
    seen = np.asarray(np.random.default_rng(seed).random(shape) < draw(st.sampled_from([0.1, 0.9])))
    additive = np.where(seen, 3 * random_values(shape, "f8", seed), -np.inf).astype(dtype)
    return draw(arrangements)(draw(st.sampled_from([seen, additive])))


@pytest.mark.parametrize(
    ("q_dtype", "kv_dtype"),
    [
        ("float32", "float32"),
        *(
            pytest.param(*pair, marks=pytest.mark.thorough)
            for pair in [
                ("float64", "float64"),
                ("float32", "float16"),
                ("bfloat16", "bfloat16"),
                ("float64", "float32"),
            ]
        ),
    ],
)
@given(data=st.data())
def test_every_algorithm_agrees_with_the_definition(q_dtype, kv_dtype, data):
    draw = data.draw
    batch = tuple(draw(st.lists(st.integers(1, 2), max_size=2)))
    kv_heads, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 3, 5]))
    queries, keys = draw(st.integers(1, 5) | sizes(1, 140)), draw(sizes(1, 260) | sizes(500, 700))
    depth, value_depth = draw(sizes(1, 70)), draw(sizes(1, 140))
    kv_batch = tuple(draw(st.sampled_from([n, n, 1])) for n in batch)
    side = st.none() | sizes(0, 130)
    check_attention(
        draw(with_nans((*batch, kv_heads * group, queries, depth), q_dtype)),
        draw(with_nans((*kv_batch, kv_heads, keys, depth), kv_dtype)),
        draw(with_nans((*kv_batch, kv_heads, keys, value_depth), kv_dtype)),
        q_dtype,
        draw(st.none() | arrangements),
        mask=draw(st.none() | masks((*batch, kv_heads * group, queries, keys), q_dtype)),
        causal=draw(st.booleans()),
        scale=draw(st.sampled_from([None, 1.0, -0.3])),
        window=draw(st.none() | sizes(1, 130) | st.tuples(side, side)),
        softcap=draw(st.sampled_from([None, None, 2.0])),
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "shape", [(8, 2, 1, 1500, 64), (6, 2, 2, 700, 40), (1, 1, 70, 2100, 8), (2, 2, 600, 600, 32)]
)
def test_many_blocks_and_splits(shape, causal):
    q, k, v = map(guarded, inputs(*shape))
    check_attention(q, k, v, causal=causal)
    check_attention(20 * q, k, v, causal=causal, window=650)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("q_dtype", "kv_dtype", "dtype"),
    [("f4", "f2", "f4"), ("f4", "bfloat16", "f4"), ("f2", "f2", "f2"), ("f8", "f4", "f8")],
)
def test_narrow_caches(q_dtype, kv_dtype, dtype):
    q, k, v = inputs(4, 1, 1, 150, 72)
    check_attention(q.astype(q_dtype), *(guarded(x.astype(kv_dtype)) for x in (k, v)), dtype)


def test_decode_reads_views_and_narrow_caches_in_place():
    cache = np.zeros((2, 1, 8192, 2, 64), np.float16).swapaxes(2, 3)[..., :5000, :]
    plan = ck.explain(ck.attention, np.zeros((1, 8, 1, 64), np.float32), *cache)
    assert (plan.algo, plan.layout["cache_in_place"]) == ("decode", True)
    assert plan.layout["splits"] > 1
    assert plan.workspace < cache[0].nbytes / 10


def test_conventions():
    q, k = np.zeros((4, 2, 1), np.float32), np.zeros((2, 4, 1), np.float32)
    v = np.float32([[0, 2, 4, 6], [10, 12, 14, 16]])[..., None]

    def means(**options):
        return ck.attention(q, k, v, **options)[..., 0].tolist()

    assert means(causal=True) == [[2, 3], [2, 3], [12, 13], [12, 13]]
    assert means(window=2)[0] == [3, 5]
    assert means(window=[0, 1])[0] == [5, 6]
    assert means(window=(0, 1), causal=True)[0] == means(window=1)[0] == [4, 6]
    assert means(window=10**30) == means(causal=True)
    assert ck.attention(q[0], k[0], v[0]).tolist() == [[3], [3]]


@each_algorithm
def test_a_query_that_sees_nothing_gives_zeros_and_a_nan_query_nan(algo):
    q, k, v = inputs(1, 1, 4, 600)
    q[0, 1, 3] = q[0, 2, 0] = np.nan
    seen = np.array([[False], [False], [True], [True]])
    for mask in (seen, np.where(seen, 0, -np.inf).astype("f4")):
        result = ck.attention(q, k, v, mask=mask, algo=algo)[0]
        assert (result[:2] == 0).all()
        assert np.isnan(result[2]).all()
        assert np.isfinite(result[3]).all()
    assert (ck.attention(q, k[:, :2], v[:, :2], causal=True, algo=algo)[0, :2] == 0).all()


@each_algorithm
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("how", ["causal", "window", "bool", "additive", "padding"])
def test_what_a_query_may_not_see_changes_none_of_its_bits(algo, poison, how):
    queries = 4 if algo == "decode" else 64
    q, k, v = inputs(2, 2, queries, 300, 67)
    seen = np.random.default_rng(0).random((1 if how == "padding" else queries, 300)) < 0.5
    options = {
        "causal": {"causal": True},
        "window": {"window": (100, 1)},
        "additive": {"mask": np.where(seen, 1, -np.inf).astype("f4")},
    }.get(how, {"mask": seen})
    seen = seen if "mask" in options else window_of(queries, 300, **options)
    clean = ck.attention(q, k, v, algo=algo, **options)
    for row in (0, queries - 2):
        hidden = ~np.broadcast_to(seen, (queries, 300))[row, :, None]
        spoilt = ck.attention(
            q, *(np.where(hidden, poison, x) for x in (k, v)), algo=algo, **options
        )
        np.testing.assert_array_equal(spoilt[:, row], clean[:, row])


@each_algorithm
def test_a_visible_nan_shows_even_under_a_weight_of_zero(algo):
    q, k, v = np.ones((4, 1), "f4"), np.float32([[0], [-1000], [0], [0]]), np.ones((4, 2), "f4")
    v[1, 0] = np.nan
    expected = [[1, 1], *[[np.nan, 1]] * 3]
    assert_within(ck.attention(q, k, v, causal=True, algo=algo), expected, 1e-6)


@each_algorithm
def test_no_finite_number_stands_in_for_minus_infinity(algo):
    q, k, v = np.ones((1, 1), "f4"), np.full((3, 1), -3e38, "f4"), np.float32([[1], [3], [100]])
    assert ck.attention(q, k, v, mask=[True, True, False], algo=algo) == 2
    lowest = np.float32([np.finfo("f4").min] * 2 + [-np.inf])
    assert ck.attention(q, 0 * k, v, mask=lowest, algo=algo) == 2


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("entry", [0, 1, -np.inf])
def test_a_mask_for_padding_with_one_other_entry(queries, entry):
    for place in (3, 100, 279):
        bias = np.where((np.arange(300) >= 3) & (np.arange(300) < 280), 0, -np.inf).astype("f4")
        bias[place] = entry
        for mask in (bias, bias == 0):
            check_attention(*inputs(2, 1, queries, 300), mask=mask)


@each_algorithm
def test_a_weight_below_two_to_the_minus_100_becomes_zero(algo):
    k = np.float32([[0], [-99], [-101]]) * np.float32(np.log(2))
    result = ck.attention(np.ones((1, 1), "f4"), k, np.eye(3, dtype="f4"), algo=algo)
    assert_within(result, [[1, 2.0**-99, 0]], [0, 2.0**-115, 0])


@pytest.mark.parametrize(
    "shape", [(0, 0, 3, 4, 5), (0, 1, 3, 4, 5), (2, 1, 0, 4, 5), (2, 1, 3, 0, 5), (2, 1, 3, 4, 0)]
)
def test_empty_axes(shape):
    q, k, v = inputs(*shape)
    check_attention(q, k, v, arrange_out=np.copy, causal=True)
    check_attention(q[None][:0], k, v)
    check_attention(q, k, random_values((*k.shape[:-1], 2), "f4"))


def test_out_may_overlap_an_input_or_have_another_dtype():
    q, k, v = inputs(2, 2, 128, 128)
    expected = ck.attention(q, k, v)
    np.testing.assert_array_equal(ck.attention(q, k, v, out=np.empty(q.shape)), expected)
    assert ck.attention(q, k, v, out=v) is v
    np.testing.assert_array_equal(v, expected)
    with pytest.raises(ValueError, match="out is read-only"):
        ck.attention(q, k, v, out=read_only(expected))


def test_offsets_past_two_to_the_31(tmp_path):
    cache = sparse_file(tmp_path / "cache", (3, 2**30 + 8), np.float32)[:, :16]
    cache[...] = random_values((3, 16), "f4")
    check_attention(random_values((1, 16), "f4"), cache, cache)


@pytest.mark.parametrize("shape", [(8, 2, 1, 3000, 64), (2, 1, 300, 300, 32), (1, 1, 64, 3000, 32)])
def test_threads_change_no_bit(shape):
    assert_same_bits_on_any_threads(ck.attention, *inputs(*shape), causal=True)


@pytest.mark.parametrize("window", [None, 70, 1300])
def test_reproducible_decoding_matches_prefill_over_several_stretches(window):
    q, k, v = inputs(1, 1, 2400, 2400)
    k *= np.linspace(0.5, 3, 2400, dtype="f4")[:, None]
    with ck.config(mode="reproducible"):
        whole = ck.attention(q, k, v, causal=True, window=window)
        for end in (50, 1030, 1056, 1057, 1100, 1400, 2112, 2113, 2400):
            token = ck.attention(q[:, end - 1 : end], k[:, :end], v[:, :end], window=window)
            np.testing.assert_array_equal(token, whole[:, end - 1 : end])


def test_reproducible_rows_depend_on_nothing_else(tmp_path):
    q, k, v = inputs(4, 2, 200, 1200, 40)
    layout = tmp_path / "layout.toml"
    layout.write_text("version = 1\n[matmul]\nmr = 3\nnr_vectors = 1\n[attention]\nkey_block = 7")
    with ck.config(mode="reproducible"):
        whole = ck.attention(q, k, v, causal=True)
        decoded = ck.attention(q[2:3, 150:151], k[1:, :1151], v[1:, :1151], causal=True)
        with ck.config(layout=layout):
            strided = ck.attention(*map(np.asfortranarray, (q, k, v)), causal=True)
    np.testing.assert_array_equal(decoded, whole[2:3, 150:151])
    np.testing.assert_array_equal(strided, whole)


@pytest.mark.parametrize(("query_block", "key_block"), [(1, 1), (128, 7), (2**20, 2**20)])
def test_the_layout_sets_the_blocks(tmp_path, query_block, key_block):
    layout = tmp_path / "layout.toml"
    layout.write_text(f"version = 1\n[attention]\n{query_block = }\n{key_block = }")
    with ck.config(layout=layout):
        blocks = ck.explain(ck.attention, *inputs(1, 1, 640, 640)).layout
        assert blocks["key_block"] == key_block
        nr = blocks["nr"]  # a block is whole panels
        assert blocks["query_block"] == min(max(query_block // nr, 1), -(-640 // nr)) * nr
        check_attention(*inputs(1, 1, 256, 300), causal=True)
        check_attention(*inputs(4, 1, 1, 600), mask=np.arange(600) % 3 > 0)


def test_workspace_does_not_grow_with_the_length_and_can_be_limited():
    def workspace(length):
        x = np.broadcast_to(np.zeros(64, "f4"), (8, length, 64))
        return ck.explain(ck.attention, x, x, x, mask=np.ones(length, bool), causal=True).workspace

    assert workspace(32768) == workspace(4096)
    q, k, v = inputs(1, 1, 2048, 2048, 64)
    expected, mask = ck.attention(q, k, v, mask=np.ones(2048, bool)), np.ones(2048, bool)
    tracemalloc.start()
    with ck.config(workspace_limit=120_000):
        assert ck.explain(ck.attention, q, k, v, mask=mask).workspace <= 120_000
        limited = ck.attention(q, k, v, mask=mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * q.nbytes
    np.testing.assert_array_equal(limited, expected)


@pytest.mark.parametrize("grow", [np.asarray, np.copy], ids=["sliced", "concatenated"])
def test_a_growing_cache_is_planned_once_for_each_doubling(plans, grow):
    family.forget_plans("attention")
    (q, k, v), mask = inputs(4, 1, 1, 1024, 24), np.arange(4096).reshape(4, 1, -1) % 7 > 0
    for n in range(257, 1025, 13):
        arguments, options = (q, grow(k[:, :n]), grow(v[:, :n])), {"mask": grow(mask[..., :n])}
        assert_close(ck.attention(*arguments, **options), ck.attention, *arguments, **options)
    assert len(plans) <= 2 + 2  # the first calls, and then one for each bucket
    with pytest.raises(ValueError, match="shapes"):
        ck.attention(q, k[:, :1000], v[:, :999], mask=mask[..., :1000])
    with pytest.raises(ValueError, match="mask has shape"):
        ck.attention(q, k[:, :1000], v[:, :1000], mask=mask[..., :999])


def test_a_new_scale_or_softcap_is_not_planned(plans):
    family.forget_plans("attention")
    arrays = inputs(4, 2, 3, 50, 24)
    for i in range(1, 20):
        options = {"scale": 1 / i, "softcap": 0.5 * i}
        assert_close(ck.attention(*arrays, **options), ck.attention, *arrays, **options)
    assert len(plans) <= 3


def test_a_plan_depends_on_the_bucket_alone():
    q, k, v = inputs(8, 2, 1, 2048, 32)
    first, last = (ck.explain(ck.attention, q, k[:, :n], v[:, :n]) for n in (1025, 2048))
    assert (first.layout, first.candidates) == (last.layout, last.candidates)


def test_explain_and_profile():
    prefill, step = inputs(4, 2, 128, 128, 64), inputs(4, 2, 1, 128, 64)
    with ck.profile() as profile:
        ck.attention(*prefill)
        ck.attention(*step)
    assert [call.algo for call in profile.calls] == ["flash", "decode"]
    assert profile.calls[1].shapes == ((4, 1, 64), (2, 128, 64), (2, 128, 64))
    assert legal_algorithms(ck.attention, *prefill) == ["flash", "scalar", "njit_flash", "naive"]
    assert pickle.loads(pickle.dumps(ck.attention)) is ck.attention


@given(sizes(0, 40), sizes(0, 40), st.booleans(), st.none() | st.tuples(sizes(0, 40), sizes(0, 40)))
def test_flops_count_the_visible_pairs(queries, keys, causal, window):
    plan = ck.explain(ck.attention, *inputs(1, 1, queries, keys, 1), causal=causal, window=window)
    assert plan.flops == 4 * window_of(queries, keys, causal, window).sum()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": np.ones((2, 3, 4), int)}, TypeError, "q has dtype int64"),
        ({"k": np.ones((2, 5, 4), complex)}, TypeError, "k has dtype complex128"),
        ({"v": None}, TypeError, "v has dtype object"),
        ({"q": np.ma.ones((2, 3, 4))}, TypeError, "masked arrays"),
        ({"q": np.ones(4)}, ValueError, "have shapes"),
        ({"k": 1.0}, ValueError, "have shapes"),
        ({"k": np.ones((2, 5, 3))}, ValueError, "have shapes"),
        ({"v": np.ones((1, 5, 4))}, ValueError, "have shapes"),
        ({"q": np.ones((2, 2, 3, 4)), "k": np.ones((3, 2, 5, 4))}, ValueError, "have shapes"),
        ({"q": np.ones((3, 3, 4))}, ValueError, "q has 3 heads, expected a multiple"),
        ({"mask": np.ones((3, 5), int)}, TypeError, "mask has dtype int64"),
        ({"mask": np.ones((5, 3))}, ValueError, "mask has shape"),
        ({"mask": np.ones((1, 2, 3, 5))}, ValueError, "mask has shape"),
        ({"causal": "no"}, TypeError, "causal must be True or False"),
        ({"scale": "1"}, TypeError, "scale must be a real number"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": 10**400}, ValueError, "scale must be finite"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": True}, TypeError, "window must be an integer"),
        ({"window": 2.0}, TypeError, "window must be an integer"),
        ({"window": (1, -1)}, ValueError, "window must be at least 0"),
        ({"window": (1, 2, 3)}, ValueError, "window must be n or"),
        ({"softcap": 0}, ValueError, "softcap must be from"),
        ({"out": np.ones((2, 3, 5))}, ValueError, "out has shape"),
        ({"out": [0]}, TypeError, "out must be an ndarray"),
        ({"algo": "fast"}, ValueError, "legal: flash, decode, scalar"),
        ({"algo": ["flash"]}, ValueError, "is unknown"),
    ],
)
def test_bad_arguments(changes, error, message):
    good = dict(zip("qkv", inputs(2, 2, 3, 5, 4), strict=True))
    with pytest.raises(error, match=f"attention: .*{message}"):
        ck.attention(**good | changes)


@pytest.mark.thorough
def test_reproducible_bits_do_not_depend_on_the_vector_width():
    if "avx512f" not in TARGET.features:
        pytest.skip("it takes a CPU that has two widths with FMA")
    code = """
        import hashlib, numpy as np, cpukernels as ck
        q, k, v = np.random.default_rng(0).standard_normal((3, 2, 200, 40), np.float32)
        with ck.config(mode="reproducible"):
            result = ck.attention(ck.rope(q, np.arange(200)), k, v, causal=True, softcap=5)
        print(hashlib.sha256(result).hexdigest())
    """
    narrow = run_python(code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c")
    assert run_python(code) == narrow
