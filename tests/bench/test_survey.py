import json

import numpy as np
import pytest

from cpukernels.bench.measure import conditions
from cpukernels.bench.measure.case import OURS
from cpukernels.bench.report.tables import threads_of_race
from cpukernels.bench.survey import run
from cpukernels.bench.survey.calls import random_call
from cpukernels.cli import main
from cpukernels.runtime.machine import machine
from cpukernels.tuning.calls import operator_names


def test_each_operator_has_valid_calls_that_depend_on_the_seed_alone():
    for name in operator_names():
        first, again = (random_call(name, 1, len(name)) for _ in range(2))
        assert first.plan() == again.plan()


def test_the_command_lists_the_worst_first(capsys):
    assert main(["bench", "add", "--survey", "4", "--seed", "3", "--threads", "1", "--json"]) == 0
    ratios = [each["ratio"] for each in json.loads(capsys.readouterr().out)["calls"]]
    assert (len(ratios), ratios) == (4, sorted(ratios))
    assert main(["bench", "add", "--survey", "1", "--seed", "3"]) == 0
    assert "Of 1 call, " in capsys.readouterr().out


def test_a_peer_with_another_result_does_not_count(monkeypatch):
    call = random_call("add", 3)
    wrong = {OURS: call, "quick": lambda: np.zeros(1), "pair": lambda: (call(), [0, 0])}
    monkeypatch.setattr(run, "contenders_for", lambda *_: wrong)
    outcome = run.race_call(0, call, 1, 1)
    assert (outcome.peer, outcome.ratio) == (None, None)
    assert "1 call had no peer" in run.sheets([outcome], 1)[0].note


@pytest.mark.skipif(machine().cores == 1, reason="one core holds every library to one thread")
@pytest.mark.parametrize(
    ("blas", "limit", "unlimited"),
    [("accelerate", "", True), ("accelerate", "1", False), ("scipy-openblas", "", False)],
)
def test_accelerate_is_not_said_to_have_one_thread(monkeypatch, blas, limit, unlimited):
    built = {"Build Dependencies": {"blas": {"name": blas}}}
    monkeypatch.setattr(conditions.np, "show_config", lambda mode: built)
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", limit)
    assert (threads_of_race(1) != "1 thread") == unlimited
