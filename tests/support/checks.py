"""The one checker: every legal algorithm against a reference, within a stated bound."""

import os
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import cpukernels as ck

ROOT = Path(__file__).parents[2]


def eps(dtype):
    return float(ml_dtypes.finfo(np.dtype(dtype).newbyteorder("=")).eps)


def rounding_error(exact, dtype):
    """The most that rounding `exact` once to `dtype` can change it."""
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    return eps(dtype) / 2 * np.abs(exact) + tiny


def legal_algorithms(op, *args, **kwargs):
    candidates = ck.explain(op, *args, **kwargs).candidates
    return [name for name, cost in candidates.items() if not isinstance(cost, str)]


def assert_within(result, expected, bound=0, label=""):
    """NaN and infinity stand exactly where expected, and all else is within `bound` of it."""
    result, expected = np.asarray(result), np.asarray(expected)
    assert result.shape == expected.shape, label
    if result.dtype.kind in "biu" and np.all(bound == 0):
        np.testing.assert_array_equal(result, expected, label)
        return
    wide, expected = result.astype(np.longdouble), expected.astype(np.longdouble)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(wide[~finite], expected[~finite], label)
    error, bound = np.abs(wide[finite] - expected[finite]), np.broadcast_to(bound, finite.shape)
    wrong = ~(error <= bound[finite])
    assert not wrong.any(), f"{label}: off by {error[wrong][:3]}, over {bound[finite][wrong][:3]}"


def poisoned(shape, dtype):
    """An `out` whose old contents would show in any result that used them."""
    return np.full(shape, 1 if np.dtype(dtype).kind in "biu" else np.nan, dtype)


def _bits(result):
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
    assert len(set(map(_bits, results))) == 1, "a repeated call gave another result"
    return results[-1]


def check(op, *args, expected, dtype, bound=0, arrange_out=None, **kwargs):
    """Run each legal algorithm; with `arrange_out`, also into a poisoned `out` so arranged."""

    def into_out(algo):
        out = arrange_out(blank)
        assert op(*args, out=out, algo=algo, **kwargs) is out
        return out

    for algo in legal_algorithms(op, *args, **kwargs):
        result = repeated(partial(op, *args, algo=algo, **kwargs))
        assert result.dtype == dtype, algo
        assert type(result) is np.ndarray if np.ndim(expected) else isinstance(result, np.generic)
        assert_within(result, expected, bound, algo)
    if arrange_out:
        blank = poisoned(np.shape(expected), dtype)
        for algo in legal_algorithms(op, *args, out=arrange_out(blank), **kwargs):
            assert_within(repeated(partial(into_out, algo)), expected, bound, f"{algo} into out")


def assert_same_bits_on_any_threads(op, *args, **kwargs):
    """For each legal algorithm. The arguments must be large enough for some to use threads."""
    most = 1
    for algo in legal_algorithms(op, *args, **kwargs):
        results = set()
        for threads in (1, 2, 3, 7):
            with ck.config(threads=threads):
                most = max(most, ck.explain(op, *args, algo=algo, **kwargs).threads)
                results.add(_bits(op(*args, algo=algo, **kwargs)))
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
