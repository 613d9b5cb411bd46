import json

import pytest

import cpukernels as ck
from cpukernels.tuning.calls import operator_names
from cpukernels.tuning.examples import example_calls
from tests.support.checks import run_python
from tests.support.lab import command

LISTEN = """
    import numpy as np, cpukernels as ck
    from cpukernels.jit.compiled import compile_listeners
    compile_listeners.append(print)
"""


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


def test_mistakes(capsys, monkeypatch, tmp_path):
    with pytest.raises(TypeError, match="op must be an operator"):
        ck.warmup("matmul")
    with pytest.raises(TypeError, match="dtype must be"):
        ck.warmup(ck.add, dtype=int)
    assert "no operator 'nothing'" in command(capsys, "warmup nothing")[2]
    (tmp_path / "file").touch()
    monkeypatch.setenv("CPUKERNELS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "cannot be written" in command(capsys, "warmup add")[2]


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("name", operator_names())
def test_every_common_call_is_legal(name, dtype):
    plans = [call.plan() for call in example_calls(name, dtype)]
    assert plans
    assert all(plan.algo != "numpy" for plan in plans)
