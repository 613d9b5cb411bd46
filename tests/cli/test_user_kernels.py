"""`bench --with` and `explain`, on a user's own functions."""

import json
import sys
from pathlib import Path

import pytest

from cpukernels.bench.measure.case import OURS
from cpukernels.simd import TARGET
from cpukernels.tuning.user_kernels import load_kernel
from tests.support.checks import run_python
from tests.support.lab import command, fix_times, hide_peers

MINE = """
import numpy as np
from numba import njit, prange
from beside import DEPTH

print("importing")
SIZE = 3


@njit(fastmath=True, cache=True)
def axpy(alpha, x, y):
    for j in range(x.size):
        y[j] += alpha * x[j]


@njit(fastmath=True, cache=True)
def product(a, b):
    c = np.zeros((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for p in range(a.shape[1]):
            axpy(a[i, p], b[p], c[i])
    return c


@njit("float64(float64[::1])", cache=True)
def total(x):
    result = 0.0
    for each in x:
        result += each
    return result


@njit(parallel=True)
def squares(x, step=1):
    for i in prange(x.shape[0]):
        for j in range(0, x.shape[1], step):
            x[i, j] *= x[i, j]


@njit
def pairwise(x):  # recursion keeps it from being inlined
    if x.size > 100:
        return pairwise(x[: x.size // 2]) + pairwise(x[x.size // 2 :])
    result = 0.0
    for each in x:
        result += each * each
    return result


@njit
def norm(x):
    return pairwise(x) ** 0.5


@njit
def first(x):
    return x[0]


@njit
def untypable(x):
    return x.nothing


def into(a, b, c):
    c += a @ b


def spoiling(a, b):
    c = a @ b
    a[:] = np.nan
    return c


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def rows_softmax(x):
    return softmax(x, -1)


def linear(x, weight):
    return x @ weight.T


def ordered(x):
    x.sort()


def without_tail(a, b):
    return a[:, :DEPTH] @ b[:DEPTH]


def transposed(a, b):
    return (a @ b).T


def silent(a, b):
    a @ b


def wordy(a, b):
    return "done"


def raising(a, b):
    return 1 / 0
"""
PRODUCT = "bench matmul --shape 5x7x9 --threads 1"


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels") / "<b>&[red]"
    folder.mkdir()
    (folder / "mine.py").write_text(MINE)
    (folder / "beside.py").write_text("DEPTH = 8")
    (folder / "broken.py").write_text("import no_such_module")
    (folder / "script.py").write_text("raise SystemExit(3)")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        patch.chdir(folder)
        yield folder / "mine.py"
    for name in ("mine", "beside", "broken", "script"):
        sys.modules.pop(name, None)


@pytest.fixture
def run(capsys, monkeypatch, mine):
    hide_peers(monkeypatch)
    fix_times(monkeypatch, {"with mine.py:product": 4e-3, "with mine.py:into": 1e-4})
    return lambda *line: command(capsys, *line)


def test_kernels_race_beside_the_rungs_and_are_no_peers(run):
    status, out, _ = run(f"{PRODUCT} --ladder --json --with mine.py:product --with mine.py:into")
    (case,) = json.loads(out)["cases"]
    seconds = {name: x["seconds"] for name, x in case["with"].items()}
    assert (status, seconds) == (0, {"mine.py:product": 4e-3, "mine.py:into": 1e-4})
    assert (list(case["times"]), case["ratio"]) == ([OURS, "numpy"], 1)
    assert "naive" in case["ladder"]
    lines = run(f"{PRODUCT} --with mine.py:product")[1].splitlines()
    (row,) = (each.split() for each in lines if "(yours)" in each)
    assert (*row[:4], row[-1]) == ("mine.py:product", "(yours)", "4.00", "ms", "25.0%")


def test_a_name_stays_text(run, mine, tmp_path):
    status, out, _ = run(f"{PRODUCT} --with", f"{mine}:into", "--html", tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert (status, "<b>" in page) == (0, False)
    assert page.count("&lt;b&gt;&amp;[red]") >= 2  # on the roofline and the ladder
    assert "<b>&[red]" in out


@pytest.mark.parametrize(
    "line",
    [
        "matmul --shape 5x7x9 --with mine.py:spoiling",
        "softmax --shape 5x7 --with mine.py:softmax --with mine.py:rows_softmax",
        "softmax --shape 5x7 --set axis=0 --with mine.py:softmax",
        "softmax --match 128x1024 --with mine.py:rows_softmax",
        "linear --shape 5x7x9 --packed --with mine.py:linear",
        "sort --shape 5x7 --with mine.py:ordered",
    ],
)
def test_a_kernel_gets_the_arguments_that_it_takes(run, line):
    status, out, err = run(f"bench {line} --threads 1 --json")
    assert status == 0, err
    assert len(json.loads(out)["cases"][0]["with"]) == line.count("--with")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("matmul --shape 5x7x9 --with mine.py:without_tail", "without_tail is wrong"),
        ("matmul --shape 5x7x9 --with mine.py:transposed", "(7, 5)"),
        ("matmul --shape 5x7x9 --with mine.py:wordy", "wordy is wrong"),
        ("matmul --shape 5x7x9 --with mine.py:silent", "It returned None"),
        ("matmul --shape 5x7x9 --with mine.py:raising", "raising raised ZeroDivisionError"),
        ("matmul --shape 5x7x9 --with mine.py:ordered", "takes (x), and matmul has 2 to pass"),
        ("softmax --shape 5x7 --with mine.py:untypable", "Unknown attribute 'nothing'"),
        ("softmax --shape 5x7 --set axis=0 --with mine.py:rows_softmax", "no parameter for axis=0"),
    ],
)
def test_a_faulty_kernel_is_not_timed(run, line, message):
    status, out, err = run(f"bench {line} --threads 1 --json")
    assert (status, json.loads(out)["cases"]) == (1, [])
    assert message in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench --with mine.py:product", "--with needs one operator"),
        ("bench matmul softmax --with mine.py:product", "--with needs one operator"),
        (f"{PRODUCT} --with mine.py", "expected FILE.py:FUNCTION"),
        (rf"{PRODUCT} --with C:\work\mine.py", "expected FILE.py:FUNCTION"),
        (rf"{PRODUCT} --with C:\work\mine.py:product", "there is no file C:\\work\\mine.py\n"),
        (f"{PRODUCT} --with mine.py:produkt", "has no function 'produkt'; try product"),
        (f"{PRODUCT} --with mine.py:SIZE", "must be a function, got int"),
        (f"{PRODUCT} --with broken.py:f", "importing broken.py raised ModuleNotFoundError"),
        ("explain script.py:f", "importing script.py raised SystemExit: 3"),
        ("explain mine.py", "expected FILE.py:FUNCTION"),
        ("explain mine.py:into", "not an @njit function; try axpy, product"),
        ("explain mine.py:untypable", "Unknown attribute 'nothing'"),
        ("explain mine.py:total --signature flaot32[:]", "'flaot32' is not defined"),
        ("explain mine.py:axpy --set beta=1", "has no 'beta'; it takes alpha, x, y"),
        ("explain mine.py:axpy --algo naive", "--algo is for an operator"),
        ("explain matmul --shape 8x8x8 --signature int64", "--signature is for FILE:FUNCTION"),
        ("explain matmul", "an operator needs a shape"),
    ],
)
def test_a_mistake_names_its_cause(run, line, message):
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert message in err


def test_two_files_may_share_a_name(mine, tmp_path):
    (tmp_path / "mine.py").write_text("def into(): return 'other'")
    ours = load_kernel(f"{mine}:into").function
    assert load_kernel(f"{tmp_path / 'mine.py'}:into").function() == "other"
    assert load_kernel("mine.py:into").function is ours


def test_a_file_in_a_package_is_that_package_s_module(mine):
    file = Path(sys.modules[load_kernel.__module__].__file__)
    assert load_kernel(f"{file}:load_kernel").function is load_kernel


def test_explain_finds_the_loop_of_a_cached_callee(run, mine):
    run_python(
        f"import sys; sys.path.insert(0, {str(mine.parent)!r}); import mine, numpy as np;"
        "mine.product(*np.ones((2, 4, 4), 'f4'))"
    )
    found = json.loads(run("explain mine.py:product --asm --json --dtype float32")[1])
    loop = found["loops"][0]
    assert found["signature"] == "float32[:, ::1], float32[:, ::1]"
    assert loop["loads"] == 2 * loop["fmas"] == 2 * loop["stores"] > 0
    assert (loop["spills"], len(loop["assembly"])) == ({}, loop["instructions"])
    assert 0 < loop["registers"] <= TARGET.registers
    assert "0.50 FMAs a load" in run("explain mine.py:product --dtype float32")[1]


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("total", "(float64[::1])\n\nInner loop of total"),
        ("total --signature int32[:]", "(int32[:])\n\nInner loop of total"),
        ("axpy --set alpha=2.0 --dtype float64", "(float64, float64[::1], float64[::1])\n\nInner"),
        ("norm", "(float32[::1])\n\nInner loop of pairwise"),
        ("first --signature float32[:]", "has no loop"),
    ],
)
def test_explain_takes_types_from_the_function_or_the_options(run, line, text):
    assert text in run(f"explain mine.py:{line}")[1]


@pytest.mark.thorough
def test_prange_is_listed_and_gets_the_threads_of_the_race(mine):
    """In a process of its own, since Numba's threads never end."""
    run_python(
        f"""
        import numba
        from cpukernels.bench.measure.case import everyone_on
        from cpukernels.tuning.user_kernels import compiled_loops, load_kernel
        types, loops = compiled_loops(load_kernel({f"{mine}:squares"!r}), None, None, {{}})
        assert types.startswith("float32[:, ::1], omitted"), types
        assert loops[0].function == "prange", loops
        with everyone_on(1):
            assert numba.get_num_threads() == 1
        assert numba.get_num_threads() == 2
    """,
        NUMBA_NUM_THREADS="2",
    )
