"""Launching, device arrays, counters by line, and switching existing code over."""

import json
import subprocess
import sys
import tracemalloc

import numba
import numpy as np
import pytest

from cpukernels import simt
from cpukernels.cli import main
from cpukernels.simt import cuda
from tests.support.checks import ROOT, run_python


@cuda.jit
def double(a):
    i = cuda.grid(1)
    if i < a.size:
        a[i] *= 2


def test_copies_streams_and_events():
    stream, start, end = cuda.stream(), cuda.event(), cuda.event()
    host = np.arange(600.0)
    with stream.auto_synchronize():
        start.record(stream)
        on_device = cuda.to_device(host, stream=stream)
        double.forall(300, stream=stream)(on_device[::2])
        end.record(stream)
        result = on_device.copy_to_host(cuda.pinned_array_like(host), stream=stream)
    np.testing.assert_array_equal(result, host * (2 - host % 2))
    assert (host[2], on_device[2], on_device.reshape(2, -1)[1, 0]) == (2, 4, 600)
    assert cuda.event_elapsed_time(start, end) > 0
    with pytest.raises(TypeError, match="incompatible dtype"):
        on_device.copy_to_host(np.zeros(600, np.float32))


def test_host_arrays_are_copied_back_unless_marked():
    a = np.ones(8)
    double[1, 8](a[::2])
    double[1, 8](cuda.In(a))
    double[1, 8](np.ones(0))
    assert a.tolist() == [2, 1] * 4


@pytest.mark.parametrize(
    ("grid", "block", "shared"),
    [
        *[(0, 1, 0), (1, -1, 0), (1, 1025, 0), (1, (33, 32), 0), (1, (1, 1, 65), 0)],
        *[((1, 65536), 1, 0), (2**70, 1, 0), (1.0, 1, 0), (None, 1, 0), ((1, 1, 1, 1), 1, 0)],
        *[(1, 1, -1), (1, 1, 2**20), (1, 1, "4")],
    ],
)
def test_illegal_launches(grid, block, shared):
    with pytest.raises(ValueError, match=r"grid|block|shared"):
        double[grid, block, 0, shared](np.ones(1))


@pytest.mark.parametrize("argument", [[1.0], "a", np.array([None]), np.ones(1, ">f4"), {}])
def test_illegal_arguments(argument):
    with pytest.raises(TypeError):
        double[1, 1](argument)


def test_record_and_config():
    @cuda.jit
    def stray(a):
        a[9] = 1

    with simt.record() as reports:
        double[1, 1](np.ones(1))
        with pytest.raises(simt.KernelError):
            stray[1, 1](np.ones(1))
        with simt.config(on_finding="warn"), pytest.warns(RuntimeWarning, match="out_of_bounds"):
            stray[1, 1](np.ones(1))
    double[1, 1](np.ones(1))
    assert [len(each.findings) for each in reports] == [0, 1, 1]
    with pytest.raises(ValueError, match="on_finding"):
        simt.config(on_finding="shout")


def test_counters_by_line():
    @cuda.jit
    def kernel(a, total):
        t = cuda.threadIdx.x
        if t % 4 == 0:
            a[t] = a[t] * a[t] + 1.0
        cuda.syncthreads()
        cuda.atomic.add(total, 0, 1)

    report = simt.run(kernel, 1, 64, np.ones(64, np.float32), np.zeros(1))
    first = kernel.py_func.__code__.co_firstlineno
    test, body, barrier, atomic = (report.lines[first + k] for k in range(3, 7))
    assert (test["branches"], test["divergent_branches"]) == (2, 2)
    assert (body["global_load_requests"], body["global_load_sectors"]) == (4, 16)
    assert (body["flops"], body["float64_flops"]) == (32, 16)
    assert body["active_lanes"] == 8 * body["instructions"]
    assert (barrier["barriers"], atomic["atomics"]) == (1, 64)
    assert report.counters == {x: sum(y[x] for y in report.lines.values()) for x in report.counters}


def test_memory_grows_neither_with_the_grid_nor_with_the_run():
    @cuda.jit
    def kernel(out, trips):
        s, total = cuda.shared.array(256, np.int32), 0
        s[cuda.threadIdx.x] = 1
        cuda.syncthreads()
        for k in range(trips):
            total += s[k % 256]
        cuda.atomic.add(out, 0, total)

    def peak(blocks, trips):
        tracemalloc.start()
        kernel[blocks, 256](np.zeros(1, np.int64), trips)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(64, 1)
    assert peak(1024, 1) < 1.5 * peak(128, 1)
    assert peak(64, 400) < 1.5 * peak(64, 140)


SCRIPT = """
import sys
import numpy as np
from numba import cuda

@cuda.jit
def fill(a):
    a[cuda.grid(1)] = cuda.shfl_xor_sync(-1, cuda.laneid, 1)

def test_fill(size=32):
    a = np.zeros(size, np.int32)
    fill[1, 32](a)
    assert a[0] == 1

if __name__ == "__main__":
    test_fill(int(sys.argv[1]))
"""


def test_the_command(tmp_path, capsys):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    assert main(["simt", "run", "--report", str(path), "32"]) == 0
    assert "fill" in capsys.readouterr().out
    assert main(["simt", "run", str(path), "31"]) == 1
    printed = capsys.readouterr().err
    assert "script.py:8: out_of_bounds" in printed
    assert "script.py:12: called from\n    fill[1, 32](a)" in printed
    assert main(["simt", "run", str(tmp_path / "absent.py")]) == 2
    assert sys.modules["numba.cuda"] is not cuda


@pytest.mark.thorough
def test_the_pytest_flag(tmp_path):
    (tmp_path / "test_it.py").write_text(SCRIPT)
    (tmp_path / "conftest.py").write_text("from numba import cuda\nassert cuda.is_available()")
    script = f"""
        import pytest
        arguments = ["-p", "_cpukernels_pytest", "--rootdir", {str(tmp_path)!r}, "--simt"]
        raise SystemExit(pytest.main([*arguments, {str(tmp_path)!r}]))
    """
    assert "1 passed" in run_python(script, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)


def test_install_serves_numbas_own_helpers_and_exec():
    with simt.install():
        from numba import cuda as installed
        from numba.cuda import random

        scope = {}
        exec("def draw(states, out):\n    out[0] = uniform(states, 0)", scope)
        scope["uniform"] = random.xoroshiro128p_uniform_float64
        states, out = (
            cuda.to_device(np.array([(1, 2**63)], random.xoroshiro128p_dtype)),
            np.zeros(1),
        )
        installed.jit(scope["draw"])[1, 1](states, out)
        assert out[0] == 0.5
        assert states[0]["s0"] != 1
        assert installed.reduce(lambda x, y: x + y)(np.arange(1000.0)) == 499500


def test_install_serves_vectorize_and_guvectorize():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    with simt.install():

        @numba.vectorize(["float32(float32, float32)"], target="cuda")
        def less(a, b):
            return a - b

        @numba.guvectorize(["void(float32[:], int64, float32[:])"], "(n),()->()", target="cuda")
        def peak(row, length, out):
            out[0] = max(row[:length])

        np.testing.assert_array_equal(less(x, x[:1]), x - x[0])
        assert less(cuda.to_device(x[1]), np.float32(3)).copy_to_host().tolist() == [0, 1, 2]
        assert peak(x, 2).tolist() == [1, 4]


def test_host_memory_takes_numba_s_arguments():
    a = cuda.mapped_array((2, 3), np.float32, None, "F", 0, wc=True)
    assert cuda.mapped_array_like(a, 0).strides == a.strides == (4, 8)


def test_the_package_does_not_import_the_simulator():
    assert run_python("import sys, cpukernels; print('cpukernels.simt' in sys.modules)") == "False"


@pytest.mark.thorough
def test_numbas_own_tests():
    command = [sys.executable, "-m", "tests.simt.numba_suite", "simt"]
    printed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    rows = [json.loads(line) for line in printed.splitlines()]
    outcomes = {row["test"]: row.get("why", row["outcome"]) for row in rows}
    expected = (ROOT / "tests/simt/numba_passing.txt").read_text().split()
    assert {name: outcomes.get(name) for name in expected} == dict.fromkeys(expected, "passed")
