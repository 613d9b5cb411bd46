"""Large activations do not erase their neighbours in a product with a quantised weight."""

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.quantized import values_of
from tests.ops.quantize.weights import READ_ONLY, random_quantized
from tests.support.checks import assert_same_bits_on_any_threads, value_and_bound

K = 512
OTHERS = ("q8_0", "q4_1", "q5_0", "q5_1", *READ_ONLY, "mxfp4", "int8", "uint8", "int4")
FORMATS = ["q4_0", *(pytest.param(each, marks=pytest.mark.thorough) for each in OTHERS)]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def places(count, *rows):
    """A mask of `count` in each 32 columns."""
    return (normal(*rows, K // 32, 32, seed=7).argsort() < count).reshape(*rows, K)


def ignoring(columns, n=256, seed=1):
    return ck.quantize(normal(n, K, seed=seed) * ~columns, "q4_0")


def assert_within_one_percent(result, x, q):
    exact = x.astype(float) @ values_of(q).T
    assert ((result - exact).std(-1) < 0.01 * exact.std(-1)).all()


@pytest.mark.parametrize("count", [1, 3, 6])
@pytest.mark.parametrize("size", [5, 30, 1000, 1e30])
def test_outliers_that_the_weights_ignore(size, count):
    """Of one size, in proportion to the values that they replace, and of all sizes up to that."""
    x, columns = normal(3, K), places(count)
    x[0, columns] = size
    x[1, columns] *= size
    x[2, columns] = np.geomspace(5, size, columns.sum())
    q = ignoring(columns)
    assert_within_one_percent(ck.linear(x, q), x, q)


@pytest.mark.parametrize("count", [8, 12, 16])
def test_up_to_half_of_a_row_may_be_outliers(count):
    x, columns = normal(5, K), places(count)
    x[:4, columns] = [[6], [-10], [30], [1e30]]
    x[4, columns] *= 1000
    q = ignoring(columns)
    assert_within_one_percent(ck.linear(x, q), x, q)


@pytest.mark.parametrize("count", [1, 2, 4, 8, 12])
def test_few_large_values_share_the_allowance_for_rounding(count):
    """Those just beyond the usual limit may be rounded, but only while they spoil few groups."""
    x, columns = normal(9, K), np.isin(np.arange(K), 32 * np.arange(count))
    x[:, columns] = np.linspace(4, 8, 9)[:, None]
    q = ignoring(columns, n=1024)
    assert_within_one_percent(ck.linear(x, q), x, q)


@pytest.mark.parametrize("format", FORMATS)
def test_outliers_that_vary_by_row_are_not_rounded(format):
    """The bound allows for rounding only the other values."""
    q, mask = random_quantized((70, K), format), places(3, 133)
    usual = normal(133, K) * ~mask
    outliers = mask * np.float32(1000) * (2 + np.tanh(normal(133, K, seed=1)))
    (first, slack), (second, more) = (
        value_and_bound(ck.linear, usual, q, algo="integer_dot"),
        value_and_bound(ck.linear, outliers, q, algo="float_dot"),
    )
    result = ck.linear(usual + outliers, q)
    assert_within(result, first + second, slack + more)
    for rows in (132, slice(3, 8)):
        alone = ck.linear((usual + outliers)[rows], ck.pack_linear(q))
        assert alone.tobytes() == result[rows].tobytes()


def test_heavy_tails_and_sparse_rows():
    rng, q = np.random.default_rng(0), random_quantized((256, K), "q4_0")
    tails = rng.standard_cauchy(K), rng.standard_t(3, K), rng.lognormal(0, 4, K)
    x = np.float32([*tails, normal(2, K).prod(0), normal(K) * places(2)] * 30)
    assert_within_one_percent(ck.linear(x, q), x, q)
    assert_same_bits_on_any_threads(ck.linear, x, q)


def test_grouped_products_carry_outliers_apart():
    columns, sizes = places(2), [300, 1]
    clean, weights = normal(301, K) * ~columns, [ignoring(columns, seed=i) for i in (1, 2)]
    x = clean + np.float32(1e6) * columns
    parts = np.split(ck.grouped_linear(x, weights, sizes), [300]), np.split(x, [300])
    for result, rows, q in zip(*parts, weights, strict=True):
        assert_within_one_percent(result, rows, q)
    down = [random_quantized((64, 256), "q4_0")] * 2
    routing = ck.moe_route(normal(301, 2), 2)
    exact = ck.moe(clean, *routing, weights, weights, down, algo="float_dot")
    error = ck.moe(x, *routing, weights, weights, down) - exact
    assert error.std() < 0.015 * exact.std()  # of three products


@pytest.mark.parametrize("algo", [None, "integer_dot"])
def test_float64_is_not_rounded_to_8_bits(algo):
    x, q = normal(5, 64).astype(float), random_quantized((64, 64), "q4_0")
    expected, bound = value_and_bound(ck.linear, x, q, algo="float_dot")
    assert_within(ck.linear(x, q, algo=algo), expected, bound)
    assert_within(ck.grouped_linear(x, [q], [5], algo=algo), expected, bound)
    routed = x, np.ones((5, 1)), np.zeros((5, 1), int)
    exact = ck.moe(*routed, *[[values_of(q)]] * 3)
    assert_within(ck.moe(*routed, [q], [q], [q], algo=algo), exact, 1e-5 * np.abs(exact).max())
