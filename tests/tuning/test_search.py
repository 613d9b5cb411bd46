import numpy as np
import pytest

import cpukernels as ck
from cpukernels.dispatch.layouts import load_layout
from cpukernels.testing.strategies import random_values
from cpukernels.tuning import tune as search
from tests.support.clocks import fake_race

A, B = random_values((100, 160), np.float32), random_values((160, 190), np.float32, 1)

pytestmark = pytest.mark.thorough


@pytest.fixture
def times(monkeypatch, tunings):
    monkeypatch.setattr(search, "_tiles", lambda best, shown: [])  # each would be compiled
    monkeypatch.setattr(search, "HOPELESS", 2)
    return lambda seconds: monkeypatch.setattr(search, "race", fake_race(seconds))


def likes_short_blocks(plan, _):
    return (1 if plan.algo == "packed" else 2) + abs(plan.layout["kc"] - 40) / 100


def test_the_search_climbs_to_the_best_and_stores_it(times, tunings):
    times(likes_short_blocks)
    plan = ck.tune(ck.matmul, A, B, budget=1000)
    assert (plan.tuned, plan.algo, plan.layout["kc"]) == (True, "packed", 40)
    assert plan == ck.explain(ck.matmul, A, B)
    (file,) = tunings.iterdir()
    assert load_layout(file).tuned["seconds"] == 1


@pytest.mark.parametrize(
    "rival",
    [lambda _: 0.98, lambda i: 0.5 if i % 3 else 1.1, lambda i: 0.5 if i < 3 else 1],
    ids=["small gain", "noise", "one lucky race"],
)
def test_no_clear_gain_keeps_the_default_and_drops_an_earlier_tuning(times, tunings, rival):
    default = ck.explain(ck.matmul, A, B)
    times(likes_short_blocks)
    ck.tune(ck.matmul, A, B, budget=1000)
    times(lambda plan, i: 1 if plan.algo == default.algo else rival(i))
    assert ck.tune(ck.matmul, A, B, budget=1000) == default
    assert not list(tunings.iterdir())


def test_a_budget_too_short_for_a_race_changes_nothing(times):
    times(likes_short_blocks)
    tuned = ck.tune(ck.matmul, A, B, budget=1000)
    found = search.search(ck.matmul, (A, B), {}, 0.01)
    assert (found.tried, found.plan) == (0, tuned)


def test_reproducible_mode_is_not_tuned(times, tunings):
    times(likes_short_blocks)
    with ck.config(mode="reproducible"):
        assert not ck.tune(ck.matmul, A, B, budget=1000).tuned
    assert not tunings.exists()


def test_tuning_changes_no_argument_and_enters_no_profile(times):
    times(lambda plan, _: 1)
    out, target, rng = np.zeros((100, 380), np.float32), np.zeros(4), np.random.default_rng(0)
    with ck.profile() as profile:
        ck.tune(ck.matmul, A, B, out=out[::-1, ::2], budget=0.01)
        ck.tune(ck.scatter, target, [1, 1], [2.0, 3.0], reduce="sum", budget=0.01)
    assert search._rehearsal(ck.sample, (A,), {"rng": rng}).keywords["rng"] is not rng
    assert (out.any(), target.any(), profile.calls) == (False, False, [])


@pytest.mark.filterwarnings("ignore:.*the machine is busy")
def test_with_a_real_clock_the_result_stays_right(tunings):
    assert ck.tune(ck.matmul, A, B, algo="packed", budget=0.8).algo == "packed"
    np.testing.assert_allclose(ck.matmul(A, B, algo="packed"), A @ B, atol=1e-3)


@pytest.mark.parametrize("budget", [0, -1, np.nan, np.inf, True, "1", None, 10**400])
def test_a_bad_budget_is_named(budget):
    with pytest.raises((TypeError, ValueError), match="tune: budget"):
        ck.tune(ck.matmul, A, B, budget=budget)


def test_only_named_operators_with_valid_arguments_are_tuned():
    with pytest.raises(TypeError, match="tune: op must be an operator"):
        ck.tune(np.matmul, A, B)
    with pytest.raises(TypeError, match="fused function"):
        ck.tune(ck.fuse(lambda x: x + x), A)
    with pytest.raises(ValueError, match="inner dimension"):
        ck.tune(ck.matmul, A, A)
