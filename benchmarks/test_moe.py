import numpy as np
import pytest

import cpukernels as ck
from cpukernels.bench.cases.moe import (
    EXPERTS,
    PRODUCTS,
    TOKENS,
    TOP,
    random_tokens,
    random_weights,
    stage_shares,
)
from cpukernels.bench.measure.case import everyone_on

FOR_FLOATS = [each for each in ck.algorithms(ck.moe) if not each.endswith("_dot")]
ROUNDS = {"rounds": 3, "warmup_rounds": 1}


@pytest.fixture(scope="module")
def weights():
    return random_weights()


@pytest.mark.parametrize("tokens", TOKENS)
def test_each_stages_share(benchmark, note, pytestconfig, weights, tokens, threads):
    x, logits = random_tokens(tokens)
    benchmark.group = f"moe by stages, threads={threads}"
    with everyone_on(threads):
        benchmark.pedantic(lambda: ck.moe(x, *ck.moe_route(logits, TOP), *weights), **ROUNDS)
        shares = stage_shares(x, logits, weights, pytestconfig.getoption("rounds"))
    benchmark.extra_info.update(shares)
    outside = 1 - sum(shares[name] for name in PRODUCTS)
    each = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
    note(f"moe, tokens={tokens}, threads={threads}: {outside:.1%} outside the products ({each})")


@pytest.mark.parametrize("algo", FOR_FLOATS)
def test_each_algorithm_of_moe(benchmark, weights, algo):
    x, logits = random_tokens(32)
    arguments = x, *ck.moe_route(logits, TOP), *weights
    benchmark.group = "each algorithm of moe"
    result = benchmark.pedantic(ck.moe, arguments, {"algo": algo}, **ROUNDS)
    np.testing.assert_allclose(result, ck.moe(*arguments), atol=1e-5 * np.abs(result).max())


@pytest.mark.parametrize("algo", FOR_FLOATS)
def test_each_algorithm_of_grouped_linear(benchmark, weights, algo):
    x, _ = random_tokens(4 * EXPERTS)
    arguments = x, weights[0], np.full(EXPERTS, 4)
    benchmark.group = "each algorithm of grouped_linear"
    result = benchmark.pedantic(ck.grouped_linear, arguments, {"algo": algo}, **ROUNDS)
    expected = x.reshape(EXPERTS, 4, -1) @ weights[0].mT
    np.testing.assert_allclose(result, expected.reshape(result.shape), atol=1e-4)


@pytest.mark.parametrize("algo", ck.algorithms(ck.moe_route))
def test_each_algorithm_of_moe_route(benchmark, algo):
    _, logits = random_tokens(1024)
    benchmark.group = "each algorithm of moe_route"
    _, experts = benchmark.pedantic(ck.moe_route, (logits, TOP), {"algo": algo}, **ROUNDS)
    assert np.array_equal(experts, np.argsort(-logits, stable=True)[:, :TOP])
