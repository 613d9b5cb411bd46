"""The debugger, `print`, and the page."""

import bdb
import io
import re
import sys

import numpy as np
import pytest

import cpukernels.simt.tile as triton
import cpukernels.simt.tile.language as tl
from cpukernels import simt
from cpukernels.cli import main
from cpukernels.simt import cuda
from tests.support.checks import run_python


@cuda.jit(device=True)
def doubled(value):
    twice = 2 * value
    return twice


@cuda.jit
def reverse(x, out):
    s, t = cuda.shared.array(4, np.int32), cuda.threadIdx.x
    mine = x[cuda.grid(1)]
    if t < 3:
        s[t] = mine
    breakpoint()
    mine = doubled(mine)
    s[t] = mine
    cuda.syncthreads()
    out[cuda.grid(1)] = s[3 - t]


@pytest.fixture
def debug(monkeypatch, capsys):
    """Runs a launch with these commands typed, and gives what follows each prompt."""
    monkeypatch.setattr(sys, "breakpointhook", sys.__breakpointhook__)
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)

    def session(*commands, launch=None):
        out = np.zeros(8, np.int32)
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{x}\n" for x in commands)))
        if launch:
            launch()
        else:
            reverse[2, 4](np.arange(10, 18, dtype=np.int32), out)
            assert out.tolist() == [26, 24, 22, 20, 34, 32, 30, 28]
        return [each.strip() for each in capsys.readouterr().out.split("(simt) ")]

    return session


def test_a_breakpoint_shows_the_thread_its_warp_and_shared_memory(debug):
    stop, value, warp, shared, listing, _ = debug(
        "p int(mine)", "warp mine + t", "shared", "ll", "c"
    )
    assert stop.startswith("thread (0, 0, 0) of block (0, 0, 0)")
    assert stop.endswith("reverse()\n-> breakpoint()")
    assert (value, shared) == ("10", "s = [10 11 12 --]")
    assert warp.split()[-4:] == ["10", "12", "14", "16"]
    assert re.search(r"def reverse.*->\s+breakpoint", listing, re.DOTALL)


def test_switching_threads(debug):
    replies = debug(
        "thread 2 1", "p int(mine), s.tolist()", "thread 4", "block 0", "p int(mine)", "c"
    )
    assert replies[1].startswith("thread (2, 0, 0) of block (1, 0, 0)")
    assert replies[2] == "(16, [14, 15, 16, None])"
    assert "expected a thread of (4, 1, 1)" in replies[3]
    assert replies[5] == "10"


@pytest.mark.parametrize(
    ("commands", "line"),
    [
        (["n"], "mine = doubled(mine)"),
        (["n", "n"], "s[t] = mine"),
        (["n", "s"], "twice = 2 * value"),
        (["n", "s", "r"], "s[t] = mine"),
        (["barrier"], "out[cuda.grid(1)] = s[3 - t]"),
        ([f"tbreak {reverse.py_func.__code__.co_firstlineno + 9}", "c"], "cuda.syncthreads()"),
    ],
)
def test_going_on(debug, commands, line):
    replies = debug(*commands, "c")
    bdb.Breakpoint.clearBreakpoints()
    assert replies[len(commands)].endswith(f"-> {line}")


def test_quitting_abandons_the_launch(debug):
    with pytest.raises(bdb.BdbQuit):
        debug("q")


def test_a_tile_kernel_stops_too(debug):
    @triton.jit
    def kernel(x):
        pointer = x + 2 * tl.program_id(0)
        tile = tl.load(pointer + tl.arange(0, 2))  # noqa: F841
        breakpoint()

    replies = debug(
        "program 1", "p tile.tolist(), pointer", "c", launch=lambda: kernel[(2,)](np.arange(4))
    )
    assert replies[2] == "([2, 3], 'x + 2')"


@pytest.mark.thorough
def test_pytest_gives_the_debugger_the_terminal(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "from numba import cuda\n@cuda.jit\ndef kernel(n):\n    breakpoint()\n"
        "def test_it():\n    kernel[1, 1](6)\n"
    )
    script = f"""
        import io, pytest, sys
        sys.stdin = io.StringIO("p int(n) * 7\\nc\\n")
        arguments = ["-p", "_cpukernels_pytest", "--rootdir", {str(tmp_path)!r}, "--simt"]
        raise SystemExit(pytest.main([*arguments, {str(tmp_path)!r}]))
    """
    assert "(simt) 42" in run_python(script, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, PYTHONBREAKPOINT="")


def test_print_takes_arrays_tiles_and_f_strings(capsys):
    @cuda.jit
    def threads(x):
        t = cuda.threadIdx.x
        print(f"{{{t}}} {x[t, 0]} {x[t, 1]:.2f}", x[t], x.shape, sep="|")

    @triton.jit
    def tiles(N: tl.constexpr):
        tl.static_print(f"N is {N}")
        print(f"{tl.arange(0, N)}!", tl.program_id(0))
        tl.device_print("bits", tl.arange(0, N) + 254, hex=True)

    threads[1, 2](np.array([[0.1, 2], [3, 4]], np.float32))
    tiles[(1,)](2)
    assert capsys.readouterr().out.splitlines() == [
        "{0} 0.1 2.00|[0.1 2. ]|(2, 2)",
        "{1} 3.0 4.00|[3. 4.]|(2, 2)",
        "N is 2",
        "program (0, 0, 0): [0 1]! 0",
        "program (0, 0, 0): bits [0xfe 0xff]",
    ]


SCRIPT = """
import numpy as np, triton, triton.language as tl
from numba import cuda

@triton.jit
def square(x):
    tl.store(x, tl.load(x) * tl.load(x))

@cuda.jit
def shift(x):
    value = x[(cuda.grid(1) + 1) % 64] * 2
    cuda.nanosleep(1)
    x[cuda.grid(1)] = value  # <b>

for _ in range(3):
    square[(1,)](np.ones(1))
shift[2, 32](np.ones(64))
"""


def test_the_page_of_a_script_that_fails(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    assert main(["simt", "run", "--html", str(tmp_path / "page.html"), str(script)]) == 1
    page = (tmp_path / "page.html").read_text()
    assert re.findall("<h1>(.*?)</h1>", page) == ["Launch 4", "Launch 1, and 2 more like it"]
    assert re.findall("<h3>(.*?)</h3>", page)[:2] == ["Findings", "Source"]
    assert re.findall(r'<tr class="bug">.*?"line">(\d+)<.*?1\. race', page) == ["11", "13"]
    assert page.count('<svg viewBox="0 0 570 250"') == 2
    assert "<b></td>" not in page


def test_advice_on_rows_and_on_the_grid():
    @cuda.jit
    def kernel(x):
        s = cuda.shared.array((2, 32, 32), np.float32)
        s[1][cuda.threadIdx.x][0] = 1
        for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
            x[i] = 0

    few, many = (
        {x.kind: x.message for x in simt.run(kernel, n, 32, np.ones(2**15)).advice}
        for n in (2, 100)
    )
    assert "from 32 to 33" in few["bank_conflict"]
    assert "leaves 130 of the 132 SMs idle" in few["small_grid"]
    assert "small_grid" not in many
