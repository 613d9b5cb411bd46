"""The one checker: every legal algorithm against a reference, within a stated bound."""

import os
import subprocess
import sys
import textwrap
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.bounds import Expected
from cpukernels.testing.comparing import assert_expected, assert_within, expected_of
from cpukernels.testing.floats import has_long_double
from cpukernels.testing.memory import poisoned

ROOT = Path(__file__).parents[2]

needs_long_double = pytest.mark.skipif(not has_long_double(), reason="long double is float64")


def legal_algorithms(op, *args, **kwargs):
    candidates = ck.explain(op, *args, **kwargs).candidates
    return [name for name, cost in candidates.items() if not isinstance(cost, str)]


def is_rung(op, algo):
    """Whether it is a plain `@njit` loop, which runs on one thread and takes no shortcut."""
    return any(each.name == algo and each.by_name for each in op._family.table)


def fast_algorithms(op, *args, **kwargs):
    return [algo for algo in legal_algorithms(op, *args, **kwargs) if not is_rung(op, algo)]


def bits_of(result):
    """All NaNs count as one: which operand's NaN an instruction passes on is LLVM's choice."""

    def plain(x):
        return np.where(np.isnan(x), np.array(np.nan, x.dtype), x) if x.dtype.char in "efd" else x

    parts = result if isinstance(result, tuple) else (result,)
    return tuple((type(x), x.dtype, x.shape, plain(x).tobytes()) for x in parts)


def repeated(run):
    """The result of `run()`, which must have the same bits on each way through dispatch.

    A family's first call takes the Python path, a signature's next leaves a shortcut, and only the
    third is sure to take the compiled path, which is the one that users run most.
    """
    results = [run() for _ in range(3)]
    assert len(set(map(bits_of, results))) == 1, "a repeated call gave another result"
    return results[-1]


def value_and_bound(op, *args, **kwargs):
    """The reference and the documented bound, for a test that works on them further."""
    (expected,) = expected_of(op, *args, **kwargs)
    assert np.all(expected.bound.in_range)
    return expected.value, expected.bound.error


def check(op, *args, expected=None, dtype=None, bound=0, arrange_out=None, **kwargs):
    """Run each legal algorithm; with `arrange_out`, also into a poisoned `out` so arranged.

    Unless `expected` is given, the reference and the bound are those of `cpukernels.testing`.
    """
    documented = cache(lambda algo: expected_of(op, *args, algo=algo, **kwargs))
    first = documented("naive")[0] if expected is None else Expected(expected, dtype)
    shape, dtype = np.shape(first.value), first.dtype if dtype is None else dtype

    def compare(result, algo, label):
        if expected is not None:
            return assert_within(result, expected, bound, label)
        has_own_bound = algo in ("winograd", "float_dot")
        return assert_expected(result, documented(algo if has_own_bound else "naive"), label)

    def run(algo, call):
        return call() if is_rung(op, algo) else repeated(call)

    def into_out(algo):
        out = arrange_out(blank)
        assert op(*args, out=out, algo=algo, **kwargs) is out
        return out

    for algo in legal_algorithms(op, *args, **kwargs):
        result = run(algo, partial(op, *args, algo=algo, **kwargs))
        assert result.dtype == dtype, algo
        assert type(result) is np.ndarray if shape else isinstance(result, np.generic)
        compare(result, algo, algo)
    if arrange_out:
        blank = poisoned(shape, dtype)
        for algo in legal_algorithms(op, *args, out=arrange_out(blank), **kwargs):
            compare(run(algo, partial(into_out, algo)), algo, f"{algo} into out")


def assert_same_bits_on_any_threads(op, *args, **kwargs):
    """For each legal algorithm. The arguments must be large enough for some to use threads."""
    most = 1
    for algo in fast_algorithms(op, *args, **kwargs):
        results = set()
        for threads in (1, 2, 3, 7):
            with ck.config(threads=threads):
                most = max(most, ck.explain(op, *args, algo=algo, **kwargs).threads)
                results.add(bits_of(op(*args, algo=algo, **kwargs)))
        assert len(results) == 1, algo
    assert most > 1


def run_python(code, *, cwd=ROOT, **environment):
    """What a script prints in a new interpreter."""
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env=os.environ | {key: str(value) for key, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()
