"""`algo=`, `algorithms`, `explain`, `config` and `profile`."""

import asyncio
import json
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.dispatch import family
from cpukernels.ops.matmul.api import MATMUL
from cpukernels.simd import TARGET
from cpukernels.testing.strategies import random_values
from tests.support.checks import run_python

A = random_values((300, 300), np.float32)


def test_explain_runs_nothing_and_gives_every_verdict(monkeypatch):
    monkeypatch.setattr("cpukernels.jit.compiled.Compiled.load", None)
    out = np.zeros((300, 300), np.int16)
    plan = ck.explain(ck.matmul, out + 1, out + 1, out=out)
    assert not out.any()
    assert tuple(plan.candidates) == ck.algorithms(ck.matmul)
    costs = {name: x for name, x in plan.candidates.items() if not isinstance(x, str)}
    assert plan.algo == min(costs, key=costs.get)
    assert (plan.flops, plan.bytes, plan.tuned) == (2 * 300**3, 3 * out.nbytes, False)
    assert "illegal: neither operand is a vector" in str(plan)


@pytest.mark.parametrize(
    ("algo", "reason"),
    [("fastest", "is unknown"), ("gemv", "neither operand is a vector"), ([], "is unknown")],
)
def test_a_bad_algo_gives_the_reason_and_the_legal_ones(algo, reason):
    with pytest.raises(ValueError, match=f"matmul: algo=.*{reason}; legal: direct, packed"):
        ck.matmul(A, A, algo=algo)


def test_only_operators_can_be_explained():
    for ask in (ck.algorithms, ck.explain):
        with pytest.raises(TypeError, match="must be an operator"):
            ask(np.matmul)


def test_config_nests_and_is_local_to_a_thread():
    before = ck.get_num_threads()
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()
        with ck.config(threads=11), ck.config(mode="reproducible"):
            assert ck.get_num_threads() == 11
            assert other.submit(ck.get_num_threads).result() == before
    assert ck.get_num_threads() == before


def test_config_is_local_to_a_task():
    async def task(threads):
        with ck.config(threads=threads):
            await asyncio.sleep(0)
            return ck.get_num_threads()

    async def both():
        return await asyncio.gather(task(3), task(4))

    assert asyncio.run(both()) == [3, 4]


@pytest.mark.parametrize(
    "bad", [{"mode": "exact"}, {"threads": 0}, {"workspace_limit": -1}, {"workspace_limit": "1M"}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"config: {next(iter(bad))}"):
        ck.config(**bad).__enter__()


def test_workspace_limit_shrinks_the_blocks_and_changes_no_bit():
    free = ck.matmul(A, A, algo="packed")
    with ck.config(workspace_limit=100_000, threads=4):
        assert 0 < ck.explain(ck.matmul, A, A, algo="packed").workspace <= 100_000
        assert (ck.matmul(A, A, algo="packed") == free).all()
    with ck.config(workspace_limit=0):
        assert ck.explain(ck.matmul, A, A).workspace == 0
        with pytest.raises(ValueError, match="workspace_limit is 0"):
            ck.matmul(A, A, algo="packed")


def test_profiles_nest_and_save_a_trace(tmp_path):
    ck.matmul(A, A, algo="direct")
    with ck.profile() as outer:
        ck.matmul(A, A, algo="direct")
        with ck.profile() as inner:
            ck.linear(A[0], A)
    ck.matmul(A, A)
    assert [(call.op, call.algo) for call in outer.calls] == [
        ("matmul", "direct"),
        ("linear", "gemv"),
    ]
    assert inner.calls == outer.calls[1:]
    assert "(300,) (300, 300)" in outer.table()
    outer.save_trace(tmp_path / "trace.json")
    first, second = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert 0 < first["ts"] + first["dur"] <= second["ts"]


def test_remembered_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(family, "_REMEMBERED", 8)
    for n in range(1, 30):
        assert ck.matmul(np.ones((1, n), "f4"), np.ones((n, 13), "f4"))[0, 0] == n
    assert max(len(MATMUL._calls), len(MATMUL._shortcuts.table)) <= 8


def test_a_remembered_call_still_checks_out():
    out = np.empty_like(A)
    ck.matmul(A, A, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ck.matmul(A, A, out=out)


@pytest.mark.thorough
@pytest.mark.skipif(
    TARGET.isa != "avx512", reason=f"needs two vector widths on {platform.machine()}"
)
def test_reproducible_bits_are_the_same_on_avx2():
    script = """
        import hashlib, numpy as np, cpukernels as ck
        a, b = np.random.default_rng(0).standard_normal((2, 700, 700), np.float32)
        with ck.config(mode="reproducible"):
            print(hashlib.sha256(b"".join(ck.matmul(a[:m], b.T) for m in (1, 5, 700))).digest())
    """
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi2"}
    assert run_python(script) == run_python(script, **avx2)
