import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing.strategies import arrangements, arrays, random_values, sizes
from tests.ops.moe.forms import FORMS, ODD_FORMS
from tests.support.checks import assert_same_bits_on_any_threads, check, legal_algorithms


def check_moe(x, gates, experts, weights, forms=(np.asarray,) * 3, dtype="float32", **kwargs):
    given = (form(each) for form, each in zip(forms, weights, strict=True))
    check(ck.moe, x, gates, experts, *given, dtype=dtype, **kwargs)


def random_weights(count, width, hidden, out, dtype="f4"):
    shapes = (count, hidden, width), (count, hidden, width), (count, out, hidden)
    return [(random_values(s, "f4", i) / 8).astype(dtype) for i, s in enumerate(shapes)]


def routed(tokens, width, count, k, favourite=0.0):
    logits = random_values((tokens, count), "f4", 7)
    logits[:, 1] += favourite
    return random_values((tokens, width), "f4", 8), *ck.moe_route(logits, k)


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype"),
    [
        ("float32", "float32"),
        *(
            pytest.param(*pair, marks=pytest.mark.thorough)
            for pair in [("float32", "bfloat16"), ("float16",) * 2, ("float64",) * 2]
        ),
    ],
)
@given(data=st.data())
def test_every_algorithm_agrees_with_a_wider_layer(x_dtype, weight_dtype, data):
    lead = data.draw(st.tuples(sizes(0, 50)) | st.sampled_from([(), (2, 3)]))
    count, k = data.draw(sizes(1, 5)), data.draw(sizes(0, 3))
    width, hidden, out = (data.draw(sizes(0, 70)) for _ in range(3))
    experts = np.random.default_rng(count).integers(-count, count, (*lead, k))
    check_moe(
        data.draw(arrays((*lead, width), x_dtype)),
        data.draw(arrays((*lead, k), x_dtype)),
        data.draw(arrangements)(experts),
        random_weights(count, width, hidden, out, weight_dtype),
        [data.draw(st.sampled_from(list(FORMS.values())))] * 3,
        x_dtype,
        arrange_out=data.draw(arrangements),
    )


@pytest.mark.parametrize("form", FORMS | ODD_FORMS)
def test_each_weight_may_have_a_form_of_its_own(form):
    odd, weights = (FORMS | ODD_FORMS)[form], random_weights(3, 40, 70, 40)
    for forms in [(odd, np.asarray, np.asarray), (odd, odd, np.asarray), (list, list, odd)]:
        check_moe(*routed(30, 40, 3, 2), weights, forms)


@pytest.mark.parametrize("form", FORMS)
def test_one_expert_gets_most_tokens_on_any_threads(form):
    tokens, weights = routed(450, 70, 6, 1, favourite=3), random_weights(6, 70, 1100, 130)
    assert np.bincount(tokens[2].ravel())[1] > 400
    assert_same_bits_on_any_threads(ck.moe, *tokens, *map(FORMS[form], weights))
    with ck.config(threads=3):
        check_moe(*tokens, weights, [FORMS[form]] * 3)


def test_nan_reaches_only_the_tokens_that_meet_it():
    (x, gates, experts), weights = routed(40, 20, 4, 2), random_weights(5, 20, 70, 20)
    x[3, 0], weights[0][2, 0, 0], weights[1][4] = np.nan, np.nan, np.nan  # expert 4 has no tokens
    expected = (experts == 2).any(-1) | (np.arange(40) == 3)
    for algo in legal_algorithms(ck.moe, x, gates, experts, *weights):
        result = ck.moe(x, gates, experts, *weights, algo=algo)
        assert np.array_equal(np.isnan(result), np.broadcast_to(expected[:, None], result.shape))


def test_a_workspace_limit_makes_slabs_and_reproducible_bits_depend_on_no_batch():
    tokens, weights = routed(301, 70, 4, 2), random_weights(4, 70, 600, 70)
    with ck.config(mode="reproducible"):
        whole = ck.moe(*tokens, *weights)
        for form in FORMS.values():
            alone = ck.moe(*(each[5] for each in tokens), *map(form, weights))
            assert alone.tobytes() == whole[5].tobytes()
        with ck.config(workspace_limit=600_000):
            plan = ck.explain(ck.moe, *tokens, *weights)
            assert plan.layout["slab"] < 301
            assert plan.workspace <= 600_000
            assert ck.moe(*tokens, *weights).tobytes() == whole.tobytes()


def test_out_may_be_x():
    (x, gates, experts), weights = routed(30, 20, 3, 2), random_weights(3, 20, 30, 20)
    expected = ck.moe(x, gates, experts, *weights)
    assert np.array_equal(ck.moe(x, gates, experts, *weights, out=x), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"experts": [[0, 3]]}, IndexError, "index 3 is out of bounds"),
        ({"experts": np.array([[0, 2**64 - 1]], "u8")}, IndexError, "out of bounds"),
        ({"experts": [[0.0, 1.0]]}, IndexError, "experts has dtype float64"),
        ({"experts": [0, 1]}, ValueError, r"gates has shape \(1, 2\) and experts \(2,\)"),
        ({"gates": [[1j, 0]]}, TypeError, "gates has dtype complex128"),
        ({"x": np.ones((2, 4), "f4")}, ValueError, r"expected \(2,\) and then k"),
        ({"x": np.ones((1, 5), "f4")}, ValueError, r"x has shape \(1, 5\)"),
        ({"x": 1.0}, ValueError, r"x has shape \(\)"),
        ({"w_down": np.ones((3, 5, 4), "f4")}, ValueError, r"w_down \(3, 5, 4\)"),
        ({"w_up": np.ones((2, 5, 4), "f4")}, ValueError, r"w_up \(2, 5, 4\)"),
        ({"w_gate": None}, TypeError, "w_gate has dtype object"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(changes, error, message):
    arguments = {"x": np.ones((1, 4), "f4"), "gates": [[0.5, 0.5]], "experts": [[0, 1]]}
    arguments |= zip(("w_gate", "w_up", "w_down"), random_weights(3, 4, 5, 4), strict=True)
    out = np.zeros((1, 4), "f4")
    with pytest.raises(error, match=f"moe: .*{message}"):
        ck.moe(**arguments | changes, out=out)
    assert not out.any()


@pytest.mark.thorough
def test_the_layer_agrees_with_pytorch():
    import torch

    from cpukernels.bench.cases.moe import loop_over_experts

    x, logits = random_values((50, 40), "f4"), random_values((50, 6), "f4", 1)
    weights = random_weights(6, 40, 70, 40)
    expected = loop_over_experts(torch, 2, *map(torch.from_numpy, (x, logits, *weights)))
    np.testing.assert_allclose(ck.moe(x, *ck.moe_route(logits, 2), *weights), expected, atol=1e-5)
