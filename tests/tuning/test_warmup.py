import json
import shutil

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.tuning.calls import operator_names
from cpukernels.tuning.examples import example_calls
from cpukernels.tuning.replay import read_trace
from cpukernels.tuning.warmup import common_calls, compile_traced
from tests.support.checks import ROOT, run_python
from tests.support.lab import command

LISTEN = """
    import numpy as np, cpukernels as ck
    from cpukernels.jit.compiled import compile_listeners
    compile_listeners.append(print)
"""


@pytest.mark.thorough
def test_other_processes_compile_what_later_calls_need(tmp_path):
    script = """
    with ck.config(threads=2):
        ck.warmup(ck.exp, ck.concatenate)
        print("warm")
        x = np.ones((700, 300), np.float32)
        print(ck.exp(x - 1).max(), ck.concatenate([x, x], 1).shape)
    """
    *compiled, warm, result = run_python(LISTEN + script, CPUKERNELS_CACHE_DIR=tmp_path).split("\n")
    assert (warm, result) == ("warm", "1.0 (700, 600)")
    assert len(compiled) <= 1  # the workers' loop
    assert len(list((tmp_path / "kernels").iterdir())) > 2


def test_a_fused_function_is_warmed_too(monkeypatch):
    calls = []
    ck.warmup(ck.fuse(lambda x, y, scale=2.0: calls.append(1) or x * y + scale))
    assert calls


def test_the_command_tells_what_was_on_disk(capsys):
    ck.warmup(ck.add)
    result = json.loads(command(capsys, "warmup add --json")[1])
    assert (result["ops"], result["compiled"]) == (["add"], {"float32": []})


@pytest.mark.thorough
def test_a_trace_compiles_what_its_program_needs_and_no_more(tmp_path):
    program = """
    with ck.profile() as profile:
        x = ck.take(np.ones((3, 40), np.int16), np.array([2, 0]), 0)
        ck.negative(x)
    """
    save = "profile.save_trace('trace.json')"
    warm = "from cpukernels.cli import main; assert not main(['warmup', '--from', 'trace.json'])"

    def run(script):
        places = {"CPUKERNELS_CACHE_DIR": tmp_path / "cache", "PYTHONPATH": ROOT}
        return run_python(LISTEN + script, cwd=tmp_path, **places).splitlines()

    needed = run(program + save)
    shutil.rmtree(tmp_path / "cache")
    *compiled, summary, _ = run("    " + warm)
    assert summary == "The trace has 2 distinct calls."
    assert sorted(compiled) == sorted([*needed, "worker_loop"])
    assert run(program) == []


def test_a_call_that_a_trace_cannot_rebuild_is_named(capsys, tmp_path):
    with ck.profile() as profile:
        ck.fuse(lambda x: x + x)(np.ones(3, np.float32))
    profile.save_trace(tmp_path / "trace.json")
    status, printed, _ = command(capsys, "warmup --json --from", tmp_path / "trace.json")
    assert (status, len(json.loads(printed)["skipped"])) == (0, 1)


@pytest.mark.thorough
@pytest.mark.parametrize("name", operator_names())
def test_a_trace_of_any_operator_can_be_replayed(name, tmp_path):
    call = next(example_calls(name, "float32"))
    with ck.profile() as profile:
        call()
    profile.save_trace(tmp_path / "trace.json")
    with ck.profile() as again:
        assert not compile_traced(read_trace(tmp_path / "trace.json"), lambda doing, share: None)
    assert {(x.op, x.algo) for x in again.calls} >= {(x.op, x.algo) for x in profile.calls}


def test_mistakes(capsys, monkeypatch, tmp_path):
    with pytest.raises(TypeError, match="op must be an operator"):
        ck.warmup("matmul")
    with pytest.raises(TypeError, match="dtype must be"):
        ck.warmup(ck.add, dtype=int)
    assert "no operator 'nothing'" in command(capsys, "warmup nothing")[2]
    assert "takes no operators" in command(capsys, "warmup add --from trace.json")[2]
    assert "No such file" in command(capsys, "warmup --from", tmp_path / "trace.json")[2]
    (tmp_path / "file").touch()
    monkeypatch.setenv("CPUKERNELS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "cannot be written" in command(capsys, "warmup add")[2]


@pytest.mark.lengthy
@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("name", operator_names())
def test_every_common_call_is_legal(name, dtype):
    plans = [call.plan() for call in common_calls(name, dtype)]
    assert plans
    assert all(plan.algo != "numpy" for plan in plans)
