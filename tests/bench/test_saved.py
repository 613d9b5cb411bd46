import json
from pathlib import Path

import pytest

from cpukernels.bench.measure.conditions import power_mode
from cpukernels.bench.report.regression import judge
from cpukernels.bench.report.saved import Figures, load
from cpukernels.tuning.timing import Timing

# Every later release must open this file as it is.
SAMPLE = Path(__file__).parents[1] / "stored/v1/bench.json"
TEXT = SAMPLE.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens(tmp_path, encoding):
    (tmp_path / "run.json").write_text(TEXT, encoding, newline="\r\n")
    baseline, first = load(tmp_path / "run.json"), json.loads(TEXT)["cases"][0]
    figures = baseline.cases["elementwise", "exp 128x1024", 1]
    assert figures == (Timing(first["times"]["ours"]["turns"]), first["roofline"]["share"])
    assert (len(baseline.cases), baseline.cold) == (2, False)
    assert baseline.conditions["machine.isa"] == "avx512"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not JSON"),
        (TEXT[:500], "is not JSON"),
        ("[]", "was not written by"),
        (TEXT.replace("cpukernels.bench", "cpukernels.trace"), "was not written by"),
        (TEXT.replace('"version": 1', '"version": 2'), "has version 2"),
        (TEXT.replace('"turns"', '"other"'), "'turns' is missing"),
        (TEXT.replace('"turns": [', '"turns": [0,'), "expected a positive number, got 0"),
        (TEXT.replace('"turns": [', '"turns": [NaN,'), "got nan"),
        (TEXT.replace('"exp 128x1024"', "null"), "must be text"),
        (TEXT.replace('"threads": 1', '"threads": "one"'), "threads"),
    ],
    ids=range(10),
)
def test_a_damaged_file_is_named(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=rf"run\.json.*{message}"):
        load(tmp_path / "run.json")


@pytest.mark.parametrize(
    ("turns", "verdict"),
    [
        ([13, 13, 13, 13, 13], "regression"),
        ([11, 11, 13, 15, 15], "within noise"),  # the spread covers it
        ([9, 13, 13, 13, 13], "within noise"),  # one turn was as fast as before
    ],
)
def test_a_regression_lies_beyond_the_noise(turns, verdict):
    assert judge(Figures(Timing([10] * 5), None), Figures(Timing(turns), None)).verdict == verdict


def test_the_power_mode_is_read_where_linux_tells(tmp_path):
    (folder := tmp_path / "sys/devices/system/cpu/cpu0/cpufreq").mkdir(parents=True)
    (folder / "scaling_governor").write_text("powersave\n")
    mode = power_mode(tmp_path)
    assert mode["governor"] == "powersave"
    assert "profile" not in mode
