"""`tune`, `sweep` and `explain`."""

import json
from pathlib import Path

import pytest

import cpukernels as ck
from cpukernels.dispatch.layouts import load_layout
from cpukernels.dispatch.settings import current_settings
from cpukernels.simd import TARGET
from cpukernels.tuning import sweep
from cpukernels.tuning import tune as search
from cpukernels.tuning.calls import Call, make_call
from tests.support.clocks import fake_race
from tests.support.lab import command

TRACE = Path(__file__).parents[1] / "stored/v1/trace.json"
PRODUCT = "matmul --shape 96x256x160 --algo packed --threads 1"


@pytest.fixture
def run(capsys, tunings, monkeypatch):
    """Blocks of 40 steps of k are the fastest here."""
    race = fake_race(lambda plan, _: 1e-3 + abs(plan.layout.get("kc", 40) - 40) * 1e-5)
    for module in (search, sweep):
        monkeypatch.setattr(module, "race", race)
    monkeypatch.setattr(search, "_tiles", lambda best, shown: [])
    monkeypatch.setattr(search, "HOPELESS", 1)

    def checked(line, *more, status=0):
        returned, out, err = command(capsys, line, *more)
        assert returned == status, err
        return json.loads(out) if "--json" in line else out + err

    return checked


def test_what_tune_stores_explain_shows(run):
    assert "2.20 times as fast with packed kc=40" in run(f"tune {PRODUCT} --budget 1000")
    plan = run(f"explain {PRODUCT} --json")["plan"]
    assert (plan["tuned"], plan["layout"]["kc"]) == (True, 40)


def trace_of(tmp_path, *ops):
    trace = json.loads(TRACE.read_bytes())
    trace["traceEvents"] = [each for each in trace["traceEvents"] if each["name"] in ops]
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    return tmp_path / "trace.json"


def test_tuning_a_trace_reaches_the_calls_that_it_recorded(run, tmp_path):
    found = run("tune --json --budget 1000 --from", trace_of(tmp_path, "matmul", "take"))
    rows = {row["call"].split()[0]: row for row in found["results"]}
    assert (rows["matmul"]["calls"], rows["matmul"]["tuned"]) == (2, True)
    assert "values of indices" in rows["take"]["skipped"]
    a, weight = make_call("linear", "100x190x160").args
    with ck.config(threads=1):
        assert ck.explain(ck.matmul, a, weight.T).layout["kc"] == 40


def test_ctrl_c_stops_cleanly_and_stores_no_half_result(run, monkeypatch, tunings):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    for module, line in ((search, "tune --budget 1000"), (sweep, "sweep")):
        monkeypatch.setattr(module, "race", interrupt)
        assert "stopped" in run(f"{line} {PRODUCT}", status=130)
    assert not tunings.exists()
    assert current_settings().threads is None


def test_sweep_times_each_combination_and_saves_the_winner(run, tmp_path):
    line = f"sweep {PRODUCT} --vary kc=8,20,40,160 --vary NC=64,256"
    found = run(f"{line} --json --save", tmp_path / "best.toml", "--html", tmp_path / "map.html")
    assert "96x256x160" in (tmp_path / "map.html").read_text(encoding="utf-8")
    shown = [(x["layout"]["kc"], x["layout"]["nc"], x["block_bytes"]) for x in found["points"]]
    assert shown == [(kc, nc, 4 * kc * nc) for kc in (8, 20, 40, 160) for nc in (64, 256)]
    wanted = [1e-3 + abs(kc - 40) * 1e-5 for kc, _, _ in shown]
    assert [each["seconds"] for each in found["points"]] == pytest.approx(wanted)
    assert load_layout(tmp_path / "best.toml").get("matmul", "kc") == found["best"]["kc"] == 40
    (row,) = (each for each in run(line).splitlines() if each.startswith(" kc=40"))
    assert row.split()[1:4] == ["\N{FULL BLOCK}" * 3, "7.9", "L1"]


def test_sweep_compares_layout_files(run, tmp_path):
    (tmp_path / "mine.toml").write_text("version = 1\nmatmul.kc = 32")
    found = run(f"sweep {PRODUCT} --json --layout no-packing", tmp_path / "mine.toml")
    assert [each["layout"]["pack_b"] for each in found["points"]] == [False, True]
    assert found["best"] == {"layout": str(tmp_path / "mine.toml")}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("call", "key"),
    [
        ("conv2d --shape 1x32x16x16x32x3 --algo implicit", "kc"),
        ("conv2d --shape 1x32x16x16x32x3 --algo winograd", "kc"),
        ("conv2d --shape 1x32x16x16x32x1 --algo pointwise", "kc"),
        ("attention --shape 1x2x64x32 --set causal=true", "key_block"),
    ],
)
def test_sweep_reaches_convolution_and_attention(run, call, key):
    points = run(f"sweep {call} --vary {key}=8,16 --json")["points"]
    assert [each["layout"][key] for each in points] == [8, 16]
    assert "Every result agrees" in run(f"sweep {call}")


def test_sweep_notices_a_wrong_result(run):
    call = make_call("matmul", "96x256x160", keywords={"algo": "packed"})

    def wrong(*args, **kwargs):
        return ck.matmul(*args, **kwargs) + (current_settings().layout.get("matmul", "kc") == 8)

    wrong._family = ck.matmul._family
    with pytest.raises(ValueError, match=r"'kc': 8.* differs"):
        sweep.sweep(Call(wrong, call.args, call.kwargs), {"kc": (16, 8)}, "")


def test_explain_gives_the_verdicts_the_blocks_and_the_loop(run):
    text = " ".join(run(f"explain {PRODUCT} --asm").split())
    for part in (
        "chosen: as asked",
        "gemv illegal neither operand is a vector",
        "the block of B kc x nc 160 KiB",
        f"vectors {8 * TARGET.vector_bytes} bits",
        "spills none",
    ):
        assert part in text
    (loop,) = run(f"explain {PRODUCT} --asm --json")["loops"]
    assert len(loop["assembly"]) == loop["instructions"] > loop["fmas"] > 0
    assert " ".join(loop["assembly"][0].split()) in text


def test_explain_reports_an_oversized_tile(run, tmp_path):
    mr = TARGET.registers // 4
    (tmp_path / "big.toml").write_text(f"version = 1\n[matmul]\nmr = {mr}\nnr_vectors = 4")
    text = run(f"explain {PRODUCT} --layout", tmp_path / "big.toml")
    assert "live on the stack (sums: " in text
    assert "the register tile is too large" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune", "either an operator and --shape, or --from"),
        ("tune matmul --from trace.json", "either an operator"),
        ("tune --from trace.json --algo packed", "keep their own keywords"),
        ("tune --from missing.json", "missing.json"),
        (f"tune {PRODUCT} --budget nan", "--budget: expected a number"),
        ("explain matmull --shape 8x8x8", "try matmul"),
        ("explain matmul --shape 8x8", "MxNxK or BxMxNxK"),
        ("explain matmul --shape 8x0x8", "positive whole numbers"),
        ("explain matmul --shape 9999999x9999999x1", "are free"),
        ("explain matmul --shape 8x8x8 --dtype object", "dtype must be"),
        ("explain matmul --shape 8x8x8 --threads 0", "from 1 to"),
        ("explain matmul --shape 8x8x8 --set stride=2", "stride"),
        ("explain matmul --shape 8x8x8 --algo gemv", "is illegal here"),
        ("explain matmul --shape 8x8x8 --packed", "takes no packed weight"),
        ("explain conv2d --shape 1x8x8x8x8x3 --set groups=3", "groups must divide"),
        ("explain matmul --shape 8x8x8 --layout nothing", "shipped: .*no-packing"),
        (f"sweep {PRODUCT} --vary kc", "KEY=VALUE"),
        (f"sweep {PRODUCT} --vary kc=8,0", "matmul.kc = 0; allowed"),
        (f"sweep {PRODUCT} --vary key_block=8", "does not read 'key_block'"),
        (f"sweep {PRODUCT} --vary kc=8 --vary kc=16", "varied twice"),
        (f"sweep {PRODUCT} --save no/such/best.toml", "not a folder that can be written"),
        ("sweep softmax --shape 8x8", "no layout to vary"),
    ],
)
def test_a_mistake_gets_a_message(run, line, message):
    assert all(part in run(line, status=2) for part in message.split(".*"))
