import json
import sys
from pathlib import Path

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.bench.measure.case import OURS, Case
from cpukernels.bench.measure.limits import fma_probe, read_probe
from tests.support.lab import command, fix_times, hide_peers

ADD = "bench add --shape 64x256 --threads 1"
SAMPLE = Path(__file__).parents[1] / "stored/v1/bench.json"


@pytest.fixture
def seconds(monkeypatch):
    times = {OURS: 1e-3, "numpy": 3e-3}
    hide_peers(monkeypatch)
    fix_times(monkeypatch, times)
    return times


def only_case(capsys, line):
    status, out, err = command(capsys, f"{line} --json")
    assert (status, err) == (0, "")
    (case,) = json.loads(out)["cases"]
    return case


def use_table(monkeypatch, **contenders):
    cases = [Case("group", name, lambda _, x=x: x, bytes=64) for name, x in contenders.items()]
    monkeypatch.setattr("cpukernels.bench.selection.cases_by_family", lambda: {"family": cases})


def test_json_has_each_figure(capsys, seconds):
    case, nbytes = only_case(capsys, ADD), 3 * 4 * 64 * 256
    assert (case["op"], case["dtype"], case["algo"]) == ("add", "float32", "vector")
    assert case["operands"] == [{"shape": [64, 256], "dtype": "float32", "order": "C"}] * 2
    assert (case["best_peer"], case["ratio"]) == ("numpy", pytest.approx(3))
    assert case["times"][OURS]["turns"] == [1e-3] * 5
    assert (case["bytes"], case["gbytes"]) == (nbytes, pytest.approx(nbytes / 1e6))
    assert case["roofline"]["intensity"] == pytest.approx(1 / 12)
    assert case["roofline"]["bound"] == "memory"
    assert case["roofline"]["share"] == pytest.approx(nbytes / read_probe(nbytes, 1)[1])
    assert set(case["phases"]) >= {"compile", "first_selection", "warm_selection", "kernel"}


def test_slow_arithmetic_makes_compute_the_bound(capsys, seconds):
    seconds["probe fma"] = 1.0
    roofline = only_case(capsys, ADD)["roofline"]
    assert roofline["bound"] == "compute"
    assert roofline["share"] == pytest.approx(64 * 256 / fma_probe("float32", 1)[1] / 1e-3)


@pytest.mark.parametrize("width", [80, 160])
def test_text_has_each_table(capsys, seconds, monkeypatch, width):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", str(width))
    status, out, _ = command(capsys, f"{ADD} --ladder --soak 0.02 --concurrent 2")
    assert status == 0
    for text in ("numpy 3.00 ms", "3.00x", "memory", "selection", "naive", "Soak", "2 callers"):
        assert text in out
    assert "\N{HORIZONTAL ELLIPSIS}" not in out


def test_the_ladder_has_every_legal_algorithm(capsys, seconds):
    x = np.ones((64, 256), np.float32)
    legal = {name for name, c in ck.explain(ck.add, x, x).candidates.items() if type(c) is float}
    ladder = only_case(capsys, f"{ADD} --ladder")["ladder"]
    assert set(ladder) == legal
    assert next(iter(ladder)) == "naive"


def test_concurrent_callers_share_the_time(capsys, seconds):
    crowd = only_case(capsys, f"{ADD} --concurrent 4")["concurrent"]
    assert crowd["times"][OURS]["seconds"] == pytest.approx(1e-3 / (4 * 10))


@pytest.mark.parametrize("line", ["swiglu --shape 8x64", "silu"])
def test_a_case_may_have_no_peer(capsys, seconds, line):
    case = only_case(capsys, f"bench {line} --match 128x --threads 1")
    assert (case["ratio"], case["best_peer"], list(case["times"])) == (None, None, [OURS])
    assert "No installed peer" in command(capsys, f"bench {line} --match 128x")[1]


def test_an_operator_outside_the_table_gets_a_typical_call(capsys, seconds):
    assert only_case(capsys, "bench sqrt")["name"] == "sqrt 128x1024 float32"


def test_an_operator_that_names_a_family_points_to_the_rest(capsys, seconds, monkeypatch):
    cases = [Case("", op, lambda _: {OURS: lambda: 1}, op=op) for op in ("sort", "topk")]
    monkeypatch.setattr("cpukernels.bench.selection.cases_by_family", lambda: {"sort": cases})
    assert "also has: cpukernels bench topk\n" in command(capsys, "bench sort")[1]
    assert "also has" not in command(capsys, "bench sort topk")[1]


def test_a_failing_case_does_not_end_the_run(capsys, seconds, monkeypatch):
    wrong = {OURS: lambda: 1.0, "numpy": lambda: 2.0}
    use_table(monkeypatch, wrong=wrong, broken={OURS: lambda: 1 / 0}, sound={OURS: lambda: 1.0})
    status, out, err = command(capsys, "bench --all --json")
    result = json.loads(out)
    assert status == 1
    assert [case["name"] for case in result["cases"]] == ["sound"]
    assert [case["name"] for case in result["failures"]] == ["wrong", "broken"]
    assert "differs from numpy's" in err
    assert "ZeroDivisionError" in err


def test_ctrl_c_prints_what_is_done_and_keeps_the_old_file(capsys, seconds, monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    use_table(monkeypatch, first={OURS: lambda: 1.0}, second={OURS: interrupt})
    (kept := tmp_path / "kept.json").write_text("old")
    status, out, err = command(capsys, "bench --all --json --save", kept)
    result = json.loads(out)
    assert (status, err.strip(), kept.read_text()) == (130, "cpukernels: stopped", "old")
    assert (len(result["cases"]), result["complete"]) == (1, False)


@pytest.mark.parametrize(
    ("now", "status", "verdict"),
    [
        ({}, 0, "within noise"),
        ({OURS: 1.05e-3}, 0, "within noise"),
        ({OURS: 2e-3}, 1, "regression"),
        ({OURS: 0.5e-3}, 0, "faster"),
        ({OURS: 2e-3, "probe read": 2e-3}, 0, "the machine is slower"),
    ],
)
def test_compare(capsys, seconds, tmp_path, now, status, verdict):
    assert command(capsys, f"{ADD} --save", tmp_path / "run.json")[0] == 0
    seconds.update(now)
    result = command(capsys, f"{ADD} --json --compare", tmp_path / "run.json")
    assert (result[0], json.loads(result[1])["changes"][0]["verdict"]) == (status, verdict)


def test_compare_runs_the_cases_of_a_file_of_version_1(capsys, seconds):
    seconds[OURS] = 1e-9
    status, out, _ = command(capsys, "bench --json --compare", SAMPLE)
    changes = [
        (each["name"], each["threads"], each["verdict"]) for each in json.loads(out)["changes"]
    ]
    assert (status, changes) == (0, [("exp 128x1024", 1, "faster"), ("add 128x1024", 1, "faster")])
    assert "has none of these cases" in command(capsys, "bench tanh --compare", SAMPLE)[2]


def test_a_saved_case_that_the_table_lacks_is_named(capsys, seconds, tmp_path):
    (tmp_path / "run.json").write_text(SAMPLE.read_text().replace("exp 128", "gone 128"))
    err = command(capsys, "bench --compare", tmp_path / "run.json")[2]
    assert "not compared, as the table lacks it: 'elementwise' 'gone 128x1024'" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("matmull", "no operator 'matmull'; try matmul"),
        ("convolution", "the families are attention, contract, conv,"),
        ("topk --shape 4x4", "topk needs --set k=VALUE"),
        ("take --shape 4x4", "(a, indices each get --shape and --dtype)"),
        ("matmul --shape 4x4x4 --vary kc=4 --vary kc=8", "varied twice"),
        ("--shape 4x4", "name an operator and a shape"),
        ("matmul --shape 4x4", "MxNxK"),
        ("add --shape 99999999x99999999", "are free"),
        ("add --shape 4x4 --vary kc=4", "does not read 'kc'"),
        ("--match nothing", "no case matches"),
        ("attention --dtype int32", "attention"),
        ("--rounds 0", "from 1 to 1000"),
        ("--soak nan", "expected a number"),
        ("--concurrent many", "expected a whole number"),
        ("--save no/such/folder.json", "not a folder"),
        ("--html .", "not a plain file"),
        ("--plot picture.gif", ".png or .svg"),
        ("--compare missing.json", "missing.json: No such file"),
    ],
)
def test_a_mistake_is_refused_before_any_timing(capsys, monkeypatch, line, message):
    monkeypatch.delattr("cpukernels.bench.run.Run.measure")
    status, out, err = command(capsys, f"bench {line}")
    assert (status, out) == (2, "")
    assert message in err


def test_only_a_plot_needs_matplotlib(capsys, seconds, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "needs matplotlib" in command(capsys, f"{ADD} --plot", tmp_path / "a.png")[2]
    assert command(capsys, f"{ADD} --cold --html", tmp_path / "a.html")[0] == 0
    assert "Speed on 1 thread, with cold caches" in (tmp_path / "a.html").read_text()


@pytest.mark.thorough
def test_the_short_selection_runs_with_numpy_alone(capsys, seconds):
    status, out, err = command(capsys, "bench --json")
    assert (status, err) == (0, "")
    assert all(case["op"] and case["roofline"] for case in json.loads(out)["cases"])
