"""Noticing a busy machine. Every clock here is made up."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.bench.measure import case, limits
from cpukernels.tuning import sweep, timing
from cpukernels.tuning import tune as search
from cpukernels.tuning.timing import Timing, race, why_busy
from tests.support.clocks import fake_race
from tests.support.lab import command, fix_times, hide_peers

PRODUCT = "matmul --shape 96x256x160 --algo packed --threads 1"
SIGN = "this process ran for only 50% of the time"


class Machine:
    """Four CPUs, of which other programs use some. It stands in for the module `time`."""

    def __init__(self, monkeypatch, others=0.0):
        self.wall, self.cpu, self.others = 100.0, 7.0, others
        monkeypatch.setattr(timing, "time", self)
        monkeypatch.setattr(timing, "_cpu_seconds", lambda: [self.worked() / 4] * 4)

    def worked(self):
        return self.cpu + self.others * self.wall

    def perf_counter(self):
        return self.wall

    def process_time(self):
        return self.cpu

    def sleep(self, seconds, cpus=0.0):
        self.wall += seconds
        self.cpu += cpus * seconds


@pytest.mark.parametrize(
    ("threads", "used", "others", "sign"),
    [
        (1, (1, 1, 1), 0, None),
        (4, (4, 4, 1), 0.2, None),
        (1, (4, 4, 4), 0, None),  # idle workers spin on every other CPU
        (1, (1, 1, 0), 0, None),  # one contender sleeps
        (1, (1, 1, 1), 3, None),  # a CPU is left for us
        (8, (4, 4, 4), 0, None),
        (4, (3, 3, 1), 1, "other programs used 1.0 CPUs of 4"),
        (1, (0.4, 0.4, 0.4), 0, "this process ran for only 5"),  # as under a container's quota
    ],
)
def test_cpu_time_against_wall_time(monkeypatch, threads, used, others, sign):
    machine = Machine(monkeypatch, others)
    contenders = {str(i): lambda x=x: machine.sleep(0.003, x) for i, x in enumerate(used)}
    found = why_busy(race(contenders, threaded=threads > 1), threads)
    assert (found and found[: len(sign or found)]) == sign


def test_the_spread_counts_if_most_contenders_have_it():
    steady, erratic = Timing([1, 1, 1, 1, 1]), Timing([1, 1, 2, 3, 9])
    assert why_busy({"a": steady, "b": erratic}, 1) is None
    most = {"a": steady, "b": erratic, "c": erratic}
    assert why_busy(most, 1) == "the turns have a spread of 100%"
    assert why_busy(most, 1, cold=True) is None
    assert why_busy({"a": Timing([1, 1, 9])}, 1) is None


def test_only_the_cpus_that_we_may_use_count(monkeypatch):
    cpus = [SimpleNamespace(user=i, system=1, idle=50, steal=2) for i in (10, 20, 30)]
    monkeypatch.setattr(timing.psutil, "cpu_times", lambda percpu: cpus)
    monkeypatch.setattr(timing.psutil.Process, "cpu_affinity", lambda _: [0, 2, 9], raising=False)
    assert timing._cpu_seconds() == [13, 33]


def load(monkeypatch, module, is_loaded=lambda rounds: True):
    """Halve the CPU time in a module's races."""
    quiet = module.race

    def loaded(contenders, *, rounds, **options):
        running = 0.5 if is_loaded(rounds) else 1.0
        found = quiet(contenders, rounds=rounds, **options)
        return {name: x._replace(running=running) for name, x in found.items()}

    monkeypatch.setattr(module, "race", loaded)


@pytest.fixture
def short_blocks_win(monkeypatch, tunings):
    for module in (search, sweep):
        seconds = fake_race(lambda plan, _: 1e-3 + abs(plan.layout["kc"] - 40) * 1e-5)
        monkeypatch.setattr(module, "race", seconds)
    monkeypatch.setattr(search, "_tiles", lambda best, shown: [])


def tune():
    a = np.ones((96, 160), np.float32)
    return ck.tune(ck.matmul, a, a.T, algo="packed", budget=1000)


@pytest.mark.parametrize("least_rounds", [1, 9], ids=["throughout", "in the final race"])
def test_tune_stores_nothing(monkeypatch, short_blocks_win, tunings, least_rounds):
    load(monkeypatch, search, lambda rounds: rounds >= least_rounds)
    with pytest.warns(RuntimeWarning, match=f"nothing was stored.*busy: {SIGN}"):
        assert not tune().tuned
    assert not tunings.exists()


def test_tune_outlasts_a_busy_moment_and_later_drops_nothing(monkeypatch, short_blocks_win):
    moments = iter([True])
    load(monkeypatch, search, lambda _: next(moments, False))
    assert (tuned := tune()).tuned
    load(monkeypatch, search)
    with pytest.warns(RuntimeWarning, match="busy"):
        assert tune() == tuned


def test_the_tune_command_says_so(capsys, monkeypatch, short_blocks_win):
    load(monkeypatch, search)
    out = command(capsys, f"tune {PRODUCT} --budget 1000")[1]
    assert f"the machine is busy: {SIGN}" in out
    assert "Nothing was stored" in out
    (row,) = json.loads(command(capsys, f"tune {PRODUCT} --budget 1000 --json")[1])["results"]
    assert (row["busy"], row["file"]) == (SIGN, None)


def test_a_sweep_says_so_and_saves_nothing(capsys, monkeypatch, short_blocks_win, tmp_path):
    load(monkeypatch, sweep)
    line, best, page = f"sweep {PRODUCT} --vary kc=8,40", tmp_path / "a.toml", tmp_path / "a.html"
    status, out, err = command(capsys, f"{line} --save", best, "--html", page)
    assert (status, best.exists()) == (1, False)
    assert "a.toml was not written" in err
    assert all(f"The machine was busy: {SIGN}" in x for x in (out, page.read_text("utf-8")))
    assert json.loads(command(capsys, f"{line} --json")[1])["busy"] == SIGN


@pytest.mark.parametrize("busy", [False, True])
def test_bench_and_info_say_so(capsys, monkeypatch, tmp_path, busy):
    hide_peers(monkeypatch)
    fix_times(monkeypatch, {})
    for module in (case, limits):
        load(monkeypatch, module, lambda _: busy)
    line, page, saved = "bench add --shape 64x256", tmp_path / "a.html", tmp_path / "a.json"
    status, out, _ = command(capsys, f"{line} --html", page, "--save", saved)
    document = json.loads(saved.read_text())
    assert (status, document["busy"]) == (0, busy)
    assert document["cases"][0]["busy"] == (SIGN if busy else None)
    for text in (out, page.read_text("utf-8"), command(capsys, "info")[1]):
        assert (f"The machine was busy: {SIGN}" in " ".join(text.split())) == busy
    assert (
        "saved run was made on a busy" in command(capsys, f"{line} --compare", saved)[1]
    ) == busy
