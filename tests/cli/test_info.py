import json

import pytest

import cpukernels as ck
from cpukernels.bench.measure.limits import fma_probe
from tests.support.lab import command, fix_times


def test_info_describes_the_machine_and_its_limits(capsys, monkeypatch, tmp_path):
    fix_times(monkeypatch, {"float32": 0.5})
    result = json.loads(command(capsys, "info --threads 2 --json")[1])
    assert result["machine"]["l2"] == ck.machine().l2
    assert [each["threads"] for each in result["limits"]] == [1, 2]
    assert result["limits"][1]["gflops"]["float32"] == fma_probe("float32", 2)[1] / 0.5 / 1e9
    assert set(result["limits"][0]["gbytes"]) >= {"L1", "L2", "memory"}

    monkeypatch.setenv("CPUKERNELS_CACHE_DIR", str(tmp_path / "[bold]"))
    status, out, _ = command(capsys, "info --threads 1")
    assert status == 0
    for text in (ck.machine().isa, "FMA peak, float64", "read from L2", "[bold]"):
        assert text in out


@pytest.mark.parametrize(
    "name",
    [
        "info",
        "bench",
        "warmup",
        "tune",
        "sweep",
        "explain",
        "simt run",
        "simt ladder",
        "simt occupancy",
    ],
)
def test_help_has_an_example(capsys, name):
    status, out, _ = command(capsys, f"{name} --help")
    assert status == 0
    assert f"examples:\n  cpukernels {name}" in out
    assert ("--json" in out) == (name != "simt run")
