import pytest

from cpukernels.bench.cases import all_cases
from cpukernels.bench.measure.case import OURS, dtype_of, measure, operator_of
from cpukernels.bench.measure.peers import case_for
from cpukernels.bench.measure.stress import Soak, Window
from cpukernels.bench.selection import SHORT, select
from cpukernels.tuning.calls import make_call
from cpukernels.tuning.timing import Timing, race
from tests.support.lab import fix_times


def test_names_are_unique_and_the_short_selection_exists():
    names = [(case.group, case.name) for case in all_cases()]
    assert len(set(names)) == len(names)
    assert [(case.group, case.name) for case in select([])] == list(SHORT)


def test_selection_by_operator_family_and_dtype():
    assert {operator_of(case) for case in select(["softmax"], everything=True)} == {"softmax"}
    assert {operator_of(case) for case in select(["pool"], everything=True)} == {
        *(f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)),
        "adaptive_avg_pool2d",
        "interpolate",
    }
    assert {dtype_of(case) for case in select(["sort"], dtype="int32")} == {"int32"}
    assert {case.group for case in select(["paged_attention"])} == {"attention, paged"}


def test_a_cold_race_evicts_before_each_timed_call():
    log = []
    contenders = {name: lambda name=name: log.append(name) for name in "ab"}
    timings = race(contenders, rounds=2, evict=lambda: log.append("-"))
    assert "".join(log) == "ab-a-b-a-b"
    assert [len(each.turns) for each in timings.values()] == [2, 2]


def test_statistics():
    assert (Timing([1, 2, 3, 4, 5]).spread, Timing([7]).spread) == (2 / 3, 0)
    assert Timing([2, 4, 40]).over(Timing([1, 2, 1])) == 2
    soak = Soak([Window(i, 1.0 if i < 4 else 1.5, 100 + i, None) for i in range(8)])
    assert (soak.slowdown, soak.growth) == (0.5, 7)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("op", "shape", "dtype", "keywords", "peers"),
    [
        ("matmul", "3x5x7x9", "float32", {}, "numpy torch onnxruntime"),
        ("matmul", "50x70x900", "bfloat16", {}, "numpy torch"),
        ("linear", "5x7x9", "float32", {"activation": "relu"}, ""),
        ("conv2d", "1x8x10x11x8x3", "float32", {"stride": 2}, "torch"),
        ("conv2d", "1x8x10x11x8x3", "float32", {"channels_last": True}, "torch"),
        ("attention", "1x4x2x5x9x16", "float32", {"causal": True}, "torch"),
        ("softmax", "9x33", "float32", {"axis": 0}, "scipy torch onnxruntime"),
        ("rms_norm", "9x33", "float32", {}, "torch"),
        ("var", "9x33", "float32", {"axis": 1}, "numpy torch"),
        ("max", "9x33", "float32", {"axis": 1}, "numpy torch"),
        ("log", "9x33", "float32", {}, "numpy torch onnxruntime"),
        ("argsort", "9x33", "float32", {}, "numpy torch"),
        ("transpose", "9x33", "float32", {}, "numpy torch"),
    ],
)
def test_the_peers_of_a_given_call_agree(monkeypatch, op, shape, dtype, keywords, peers):
    fix_times(monkeypatch, {})
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)  # which would keep ONNX Runtime out
    case = case_for(make_call(op, shape, dtype, keywords), op)
    assert list(measure(case, case.prepare(1), 1).timings) == [OURS, *peers.split()]
