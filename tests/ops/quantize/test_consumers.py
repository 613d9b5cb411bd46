"""`take`, `grouped_linear` and `moe` on quantised weights."""

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.memory import ARRANGEMENTS, poisoned
from cpukernels.testing.quantized import values_of
from cpukernels.testing.strategies import random_values
from tests.ops.quantize.weights import random_quantized
from tests.support.checks import assert_same_bits_on_any_threads


@pytest.mark.parametrize(
    ("format", "granularity"),
    [
        ("q4_0", {}),
        ("q6_k", {}),
        ("int8", {}),
        ("uint8", {"axis": 0}),
        ("uint8", {"axis": 0, "block": 4}),
        ("fp8_e4m3", {"axis": 1}),
        ("int4", {"block": 7}),
    ],
)
def test_take_gives_float32_rows(format, granularity):
    q = random_quantized((70, 256 if format[0] == "q" else 45), format, **granularity)
    values = values_of(q)
    for weight in (q, ck.pack_linear(q)):
        for indices in (69, [], [[0, -1, 33], [33, -70, 5]], np.uint8([7, 64])):
            expected = np.take(values, np.asarray(indices, int), axis=0)
            np.testing.assert_array_equal(ck.take(weight, indices, axis=0), expected, strict=True)
        out = ARRANGEMENTS["strided"](poisoned(expected.shape, "f4"))
        for bad in (70, -71):
            with pytest.raises(IndexError, match=f"take: .*{bad}"):
                ck.take(weight, [0, bad], axis=0, out=out)
        assert np.isnan(out).all()
        assert ck.take(weight, indices, axis=0, out=out) is out
        np.testing.assert_array_equal(out, expected)
        np.testing.assert_array_equal(ck.take(weight, [3], axis=1), values[:, [3]])


SIZES = [3, 0, 400, 17]
ALGOS = ("integer_dot", "float_dot")


def experts(n, k, format="q4_0", seed=0, **granularity):
    return [random_quantized((n, k), format, seed + i, **granularity) for i in range(len(SIZES))]


def by_linear(x, weights, bias, algo):
    parts = np.split(x, np.cumsum(SIZES)[:-1])
    groups = zip(parts, weights, bias, strict=True)
    return np.concatenate([ck.linear(*each, activation="relu", algo=algo) for each in groups])


@pytest.mark.parametrize("algo", ALGOS)
def test_grouped_linear_has_the_bits_of_linear(algo):
    x, weights = random_values((sum(SIZES), 96), "f4"), experts(150, 96)
    bias = random_values((len(SIZES), 150), "f4")
    stacked = ck.Quantized.from_blocks(np.stack([q.data for q in weights]), "q4_0", (4, 150, 96))
    for form in (weights, stacked, [ck.pack_linear(q) for q in weights]):
        result = ck.grouped_linear(x, form, SIZES, bias, activation="relu", algo=algo)
        np.testing.assert_array_equal(result, by_linear(x, weights, bias, algo), strict=True)
    assert ck.grouped_linear(x.astype("f2"), stacked, SIZES, algo=algo).dtype == np.float16


@pytest.mark.parametrize(
    "granularity", [{}, {"axis": 0}, {"axis": 1}, {"block": 64}, {"axis": 0, "block": 3}]
)
@pytest.mark.thorough
def test_each_group_of_a_stack_finds_its_scales(granularity):
    x = random_values((sum(SIZES), 100), "f4")
    values = random_values((4, 40, 100), "f4") * np.float32([1, 5, 30, 0.1])[:, None, None]
    q = ck.quantize(values, "uint8", **granularity)
    expected = ck.grouped_linear(x, values_of(q), SIZES)
    result = ck.grouped_linear(x, q, SIZES, algo="float_dot")
    assert (np.abs(result - expected).max(1) <= 1e-5 * np.abs(expected).max(1)).all()


@pytest.mark.parametrize("algo", ALGOS)
def test_moe_is_its_linear_layers(algo):
    x, logits = random_values((60, 64), "f4"), random_values((60, 4), "f4", 1)
    gates, chosen = ck.moe_route(logits, 2)
    gate, up, down = experts(160, 64), experts(160, 64, seed=9), experts(70, 160, "uint8", block=64)
    expected = np.zeros((60, 70))
    for e in range(len(SIZES)):
        hidden = ck.swiglu(ck.linear(x, gate[e], algo=algo), ck.linear(x, up[e], algo=algo))
        expected += (gates * (chosen == e)).sum(1)[:, None] * ck.linear(hidden, down[e], algo=algo)
    for count in (1, 60):
        result = ck.moe(x[:count], gates[:count], chosen[:count], gate, up, down, algo=algo)
        np.testing.assert_allclose(result, expected[:count], atol=1e-6 * np.abs(expected).max())
    assert_same_bits_on_any_threads(ck.moe, x, gates, chosen, gate, up, down)
    if algo == "float_dot":
        mixed = ck.moe(x, gates, chosen, gate, up, list(map(values_of, down)), algo=algo)
        np.testing.assert_allclose(mixed, expected, atol=1e-5 * np.abs(expected).max())


def test_weights_that_do_not_match_are_named():
    x, weights, other = np.ones((sum(SIZES), 32), "f4"), experts(32, 32), experts(32, 32, "q8_0")
    for odd in (other[0], values_of(other[0]), ck.pack_linear(weights[0])):
        with pytest.raises(ValueError, match="grouped_linear: weights mixes kinds"):
            ck.grouped_linear(x, [odd, *weights[1:]], SIZES)
    with pytest.raises(ValueError, match=r"weights has shape \(32, 32\), expected \(groups"):
        ck.grouped_linear(x, weights[0], SIZES)
    with pytest.raises(ValueError, match="moe: w_gate and w_up must be quantised"):
        ck.moe(x[:1], [[1.0]], [[0]], weights, other, weights)
