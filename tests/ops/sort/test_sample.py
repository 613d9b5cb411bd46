from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import cpukernels as ck
from cpukernels.testing.strategies import arrangements, random_values, sizes
from tests.ops.sort.inputs import dtypes
from tests.support.checks import assert_same_bits_on_any_threads, repeated

EACH_ALGORITHM = pytest.mark.parametrize("algo", ck.algorithms(ck.sample))


def probabilities(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    """Of one row, by sorting."""
    logits = logits.astype(np.float64)
    order = np.argsort(-logits, stable=True)[:top_k]
    weights = np.exp((logits[order] - logits[order[0]]) / temperature)
    before = np.cumsum(weights) - weights
    kept = (before < top_p * weights.sum()) & (weights >= min_p)
    kept[0] = True
    result = np.zeros(logits.size)
    result[order[kept]] = weights[kept] / weights[kept].sum()
    return result


def draws(logits, count, **options):
    return ck.sample(np.broadcast_to(logits, (count, len(logits))), rng=0, **options)


class Fixed(np.random.Generator):
    """Gives one number for every row."""

    def __init__(self, number):
        super().__init__(np.random.PCG64(0))
        self.number = number

    def random(self, out):
        out[...] = self.number


@pytest.mark.thorough
@EACH_ALGORITHM
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 20},
        {"top_p": 0.8},
        {"min_p": 0.1},
        {"temperature": 1.7, "top_k": 100, "top_p": 0.9, "min_p": 0.2},
    ],
    ids=str,
)
def test_the_distribution_passes_a_chi_square_test(algo, options):
    logits, count = 0.7 * random_values(300, "f4"), 60_000 // (1 + 5 * (algo == "naive"))
    expected = count * probabilities(logits, **options)
    observed = np.bincount(draws(logits, count, algo=algo, **options), minlength=300)
    np.testing.assert_array_equal(observed[expected == 0], 0)
    assert observed[expected > 20].all()
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize("dtype", dtypes("float32", "float64", "bfloat16"))
@given(data=st.data())
def test_each_token_is_where_its_random_number_falls(dtype, data):
    shape = (*data.draw(st.lists(sizes(0, 4), max_size=2)), data.draw(sizes(1, 3000)))
    seed, spread = data.draw(st.integers(0, 99)), data.draw(st.sampled_from([0.01, 1, 8]))
    logits = spread * random_values(shape, "f8", seed)
    logits = (np.abs(logits) if np.dtype(dtype).kind in "ub" else logits).astype(dtype)
    if np.dtype(dtype).kind not in "biu" and data.draw(st.booleans()):
        logits[..., 1::3] = -np.inf
    options = {
        "temperature": data.draw(st.sampled_from([1.0, 0.05, 3.0])),
        "top_p": data.draw(st.sampled_from([1.0, 0.0, 0.3141, 0.9001, 0.99991])),
        "min_p": data.draw(st.sampled_from([0.0, 0.051])),
    }
    uniforms = np.random.default_rng(seed).random(shape[:-1])
    for algo in ck.algorithms(ck.sample):
        arranged = data.draw(arrangements)(logits)
        tokens = repeated(partial(ck.sample, arranged, rng=seed, algo=algo, **options))
        assert (tokens.shape, tokens.dtype) == (shape[:-1], np.int64)
        for row in np.ndindex(shape[:-1]):
            chances, token = probabilities(logits[row], **options), tokens[row]
            assert chances[token] > 0
            assert chances[:token].sum() - 1e-5 < uniforms[row] < chances[: token + 1].sum() + 1e-5


@EACH_ALGORITHM
@pytest.mark.parametrize(
    ("logits", "options", "kept"),
    [
        (np.log([0.2, 0.5, 0.3]), {"top_p": 0.0}, {1}),
        (np.log([0.2, 0.5, 0.3]), {"top_p": 0.49}, {1}),
        (np.log([0.2, 0.5, 0.3]), {"top_p": 0.51}, {1, 2}),
        (np.log([0.2, 0.5, 0.3]), {"top_p": 0.81}, {0, 1, 2}),
        (np.log([0.2, 0.5, 0.3]), {"top_p": 1 - 1e-16}, {0, 1, 2}),
        (np.log([0.2, 0.5, 0.3]), {"top_k": 2, "top_p": 0.6}, {1}),
        (np.log([0.2, 0.5, 0.3]), {"min_p": 0.5}, {1, 2}),
        (np.log([0.2, 0.5, 0.3]), {"top_k": 1 << 70}, {0, 1, 2}),
        ([0] * 40, {"top_p": 0.5}, set(range(20))),
        ([0] * 40, {"top_k": 3}, {0, 1, 2}),
        ([0, 1e-9, 0], {"top_p": 1e-9}, {1}),
        ([1, 2, 2], {"min_p": 1}, {1, 2}),
        ([1, 2, 2], {"temperature": 5e-324, "top_p": 0.9}, {1, 2}),
        ([1, -np.inf, 2], {"temperature": 1e300, "top_p": 0.9}, {0, 2}),
        ([1, -np.inf, 2, -np.inf], {"top_k": 3}, {0, 2}),
        ([3e38, -3e38, 3e38], {"top_p": 0.9}, {0, 2}),
        ([np.inf, 9, np.inf], {"top_p": 0.9}, {0, 2}),
        ([0, 1e-45, 3e-45, -1e-45], {"top_p": 0.4}, {1, 2}),
    ],
)
def test_which_tokens_are_kept(algo, logits, options, kept):
    assert set(draws(np.array(logits, "f4"), 500, algo=algo, **options).tolist()) == kept


@EACH_ALGORITHM
def test_a_token_of_probability_0_is_not_drawn_at_either_end(algo):
    logits = np.full(1000, -np.inf, "f4")
    logits[300:700] = random_values(400, "f4")
    assert ck.sample(logits, rng=Fixed(0.0), algo=algo) == 300
    assert ck.sample(logits, rng=Fixed(1 - 2.0**-53), algo=algo) == 699


def test_temperature_0_is_argmax():
    logits = random_values((6, 5, 900), "f4").round()
    logits[0, 0], logits[1, 1, [7, 9]] = -np.inf, np.nan
    np.testing.assert_array_equal(ck.sample(logits, temperature=0), logits.argmax(-1), strict=True)
    assert type(ck.sample(logits[2, 2], temperature=0, top_p=0.5)) is np.int64


def test_a_generator_moves_on_by_one_number_a_row_and_not_for_explain():
    logits, rng = random_values((5, 999), "f4"), np.random.default_rng(3)
    ck.explain(ck.sample, logits, rng=rng)
    one_by_one = [ck.sample(row, top_k=40, top_p=0.9, rng=rng) for row in logits]
    assert one_by_one == ck.sample(logits, top_k=40, top_p=0.9, rng=3).tolist()


@pytest.mark.parametrize("options", [{"top_p": 0.9}, {"top_k": 50}, {"temperature": 0}], ids=str)
def test_tokens_do_not_depend_on_threads(options):
    assert_same_bits_on_any_threads(ck.sample, random_values((9, 70_000), "f4"), rng=1, **options)


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"temperature": 0}], ids=str)
def test_out_may_be_strided_or_narrower(options):
    logits = random_values((6, 50), "f4")
    for out in (np.zeros(6, "i8"), np.zeros(12, "i8")[::2], np.zeros(6, "i4")):
        assert ck.sample(logits, rng=0, out=out, **options) is out
        np.testing.assert_array_equal(out, ck.sample(logits, rng=0, **options))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": [[0, 1], [np.nan, 1]]}, ValueError, r"logits\[1\] has a NaN"),
        ({"logits": [[0, 1], [0, np.nan]], "top_k": 1}, ValueError, r"logits\[1\] has a NaN"),
        ({"logits": [[-np.inf] * 2, [0, 1]], "top_p": 0.5}, ValueError, r"logits\[0\].*-inf"),
        (
            {"logits": [[[0], [0]], [[np.nan], [np.nan]]], "out": np.zeros((2, 2), "i8")},
            ValueError,
            r"logits\[1, 0\] has a NaN",
        ),
        ({"logits": [np.nan], "out": np.zeros((), "i8")}, ValueError, "logits has a NaN"),
        ({"logits": np.ones((2, 0))}, ValueError, r"logits has shape \(2, 0\)"),
        ({"logits": 1.0}, ValueError, "logits has shape"),
        ({"logits": np.ones((2, 2), complex)}, TypeError, "logits has dtype"),
        ({"logits": np.ones((3, 2))}, ValueError, "out has shape"),
        ({"temperature": -1}, ValueError, "temperature"),
        ({"temperature": np.inf}, ValueError, "temperature"),
        ({"temperature": 10**400}, ValueError, "temperature"),
        ({"temperature": None}, TypeError, "temperature"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"top_k": 1.0}, TypeError, "top_k"),
        ({"top_p": 1.5}, ValueError, "top_p"),
        ({"top_p": np.nan}, ValueError, "top_p"),
        ({"top_p": True}, TypeError, "top_p"),
        ({"min_p": "0.1"}, TypeError, "min_p"),
        ({"rng": "seed"}, TypeError, "rng"),
        ({"rng": -1}, ValueError, "rng"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(changes, error, message):
    arguments = {"logits": [[0, 99.0], [0, 99.0]], "out": np.zeros(2, "i8")} | changes
    with pytest.raises(error, match=f"sample: .*{message}"):
        ck.sample(**arguments)
    assert not arguments["out"].any()
