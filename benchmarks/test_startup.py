"""Import and first call, each in a new interpreter."""

import pickle

import pytest

from cpukernels.tuning.calls import operator_names
from cpukernels.tuning.examples import example_calls, typical_call
from tests.support.checks import run_python

SCRIPT = """
    import time, numba, numpy as np
    a, start = np.ones((512, 512), np.float32), time.perf_counter()
    import cpukernels as ck
    imported = time.perf_counter()
    assert ck.matmul(a, a)[0, 0] == 512
    print(imported - start, time.perf_counter() - imported)
"""


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_import_and_first_matmul(cache, note, tmp_path):
    times = []
    for attempt in range(3):
        folder = tmp_path / (str(attempt) if cache == "cold" else "kept")
        printed = run_python(SCRIPT, CPUKERNELS_CACHE_DIR=folder, PYTHONDONTWRITEBYTECODE="")
        times.append([float(each) for each in printed.split()])
    importing, calling = map(min, zip(*times, strict=True))
    note(f"{cache} cache: import {importing:.2f} s beyond Numba's, first matmul {calling:.2f} s")


FIRST_CALL = """
    import os, pathlib, pickle, time, cpukernels
    start = time.perf_counter()
    pickle.loads(pathlib.Path(os.environ["CALL"]).read_bytes())()  # this packs a weight anew
    print(time.perf_counter() - start)
"""


@pytest.mark.parametrize("name", operator_names())
def test_first_call(name, note, tmp_path):
    """Of the operator's typical call and its last example, each with nothing compiled before."""
    times = []
    for i, call in enumerate(
        [typical_call(name, "float32"), [*example_calls(name, "float32")][-1]]
    ):
        (tmp_path / "call").write_bytes(pickle.dumps(call))
        places = {"CALL": tmp_path / "call", "CPUKERNELS_CACHE_DIR": tmp_path / str(i)}
        times.append(float(run_python(FIRST_CALL, **places)))
    note(f"first {name}: {max(times):.1f} s")
