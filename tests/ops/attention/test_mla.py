import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.dispatch.family import forget_plans
from cpukernels.testing.strategies import arrangements, random_values, sizes
from tests.support.checks import assert_same_bits_on_any_threads, check


def inputs(b, h, queries, keys, d=16, r=8, c=32, dv=24, dtype="float32"):
    shapes = (
        (b, h, queries, d),
        (b, h, queries, r),
        (b, keys, c),
        (b, keys, r),
        (h, d, c),
        (h, dv, c),
    )
    scales = *[1] * 4, *[max(c, 1) ** -0.5] * 2
    pairs = enumerate(zip(shapes, scales, strict=True))
    return [(random_values(shape, "f8", i) * scale).astype(dtype) for i, (shape, scale) in pairs]


def check_mla(arrays, dtype="float32", **options):
    check(ck.mla_attention, *arrays, dtype=dtype, **options)


@given(data=st.data())
def test_every_algorithm_agrees_with_expanded_keys_and_values(data):
    draw = data.draw
    rows = draw(st.sampled_from([(1, 1), (4, 1), (16, 1), (2, 2), (2, 64), (0, 1), (1, 0)]))
    widths = [draw(sizes(0, 40)) for _ in range(4)]
    arrays = inputs(draw(st.integers(1, 2)), *rows, draw(sizes(0, 200) | st.just(1100)), *widths)
    check_mla(
        [draw(arrangements)(x) for x in arrays],
        arrange_out=draw(st.none() | arrangements),
        causal=draw(st.booleans()),
        scale=draw(st.sampled_from([None, 0.3])),
    )


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("queries", [1, 64])
def test_other_dtypes(dtype, queries):
    arrays = inputs(2, 4, queries, 200, dtype=dtype)
    check_mla(arrays, dtype)
    arrays[:2] = (x.astype("f4") for x in arrays[:2])
    check_mla(arrays, "float64" if dtype == "float64" else "float32")


@pytest.mark.parametrize("grow", [np.asarray, np.copy], ids=["sliced", "concatenated"])
def test_a_growing_cache_with_more_sequences_than_queries(grow):
    q, q_rope, latent, k_rope, *weights = inputs(3, 2, 2, 64)
    for n in (64, 33, 50):
        check_mla([q, q_rope, grow(latent[:, :n]), grow(k_rope[:, :n]), *weights])


@pytest.mark.parametrize("algo", ["latent", "expanded"])
def test_new_lengths_are_seldom_planned(plans, algo):
    forget_plans("mla_attention")
    q, q_rope, latent, k_rope, *weights = inputs(2, 2, 1, 128, dv=16)
    for n in range(97, 129):
        cache = latent[:, :n].copy(), k_rope[:, :n].copy()
        ck.mla_attention(q, q_rope, *cache, *weights, algo=algo)
    assert len(plans) <= 16


def test_decoding_stays_in_the_latent_space_and_prefill_expands():
    decoding = ck.explain(ck.mla_attention, *inputs(1, 16, 1, 4096, 128, 64, 512, 128))
    assert decoding.algo == "latent"
    assert decoding.workspace < 4096 * 512
    prefill = ck.explain(ck.mla_attention, *inputs(1, 16, 512, 512, 128, 64, 512, 128))
    assert prefill.algo == "expanded"


def test_a_later_token_changes_nothing_even_if_it_is_nan():
    arrays = inputs(1, 2, 64, 64)
    for algo in ck.algorithms(ck.mla_attention):
        arrays[2][:, -1] = arrays[3][:, -1] = 0
        clean = ck.mla_attention(*arrays, algo=algo)
        arrays[2][:, -1] = arrays[3][:, -1] = np.nan
        spoilt = ck.mla_attention(*arrays, algo=algo)
        np.testing.assert_array_equal(spoilt[:, :, :-1], clean[:, :, :-1])
        assert np.isnan(spoilt[:, :, -1]).all()


def test_threads_change_no_bit_and_a_profile_shows_one_call():
    arrays = inputs(1, 16, 1, 3000)
    assert_same_bits_on_any_threads(ck.mla_attention, *arrays)
    with ck.profile() as profile:
        ck.mla_attention(*arrays)
    assert [call.op for call in profile.calls] == ["mla_attention"]


def test_reproducible_decoding_gives_the_bits_of_prefill():
    q, q_rope, *cache = inputs(1, 4, 64, 200)
    with ck.config(mode="reproducible"):
        last = ck.mla_attention(q[:, :, -1:], q_rope[:, :, -1:], *cache)
        np.testing.assert_array_equal(last, ck.mla_attention(q, q_rope, *cache)[:, :, -1:])


@pytest.mark.parametrize("position", range(6))
def test_bad_arguments(position):
    for error, spoil in [(ValueError, lambda x: x[..., 1:]), (TypeError, lambda x: x.astype(int))]:
        arrays = inputs(1, 2, 3, 4)
        arrays[position] = spoil(arrays[position])
        with pytest.raises(error, match=r"mla_attention: \w+ has .*, expected"):
            ck.mla_attention(*arrays)
