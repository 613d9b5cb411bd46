"""Ordinary NumPy programs with one changed import, then with `fuse`; and `nansum` and its kin."""

import importlib
from functools import partial

import numba
import numpy as np
import pytest

import cpukernels as ck
from benchmarks import programs
from cpukernels.bench.measure.case import OURS, Case

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
each_program = pytest.mark.parametrize("name", programs.NAMES)
TOLERANCE = 1e-3  # NumPy's running sums down a long axis of float32 are this far off


def race_programs(compare, group, name, dtype, **versions):
    inputs = programs.load(name).inputs(dtype)
    contenders = {who: partial(program.main, *inputs) for who, program in versions.items()}
    compare(Case(group, f"{name} {dtype}", lambda _: contenders, tolerance=TOLERANCE))


def rewritten(name, rival):
    """A program with its formulas taken from a class of `rivals.py`."""
    return programs.load(name, decorator=lambda formula: getattr(rival, formula.__name__))


@each_dtype
@each_program
def test_with_the_import_changed(compare, name, dtype):
    ours = programs.load(name, importlib.import_module("cpukernels.numpy"))
    race_programs(compare, "one changed import", name, dtype, ours=ours, numpy=programs.load(name))


@each_dtype
@each_program
@pytest.mark.parametrize("peers", ["numpy", "numexpr and njit"])
def test_with_fuse(compare, threads, peers, name, dtype):
    versions = {OURS: programs.load(name, importlib.import_module("cpukernels.numpy"), ck.fuse)}
    if peers == "numpy":
        versions["numpy"] = programs.load(name)
    else:
        pytest.importorskip("numexpr").set_num_threads(threads)
        from benchmarks.programs.rivals import Loops, Numexpr

        versions |= {"numexpr": rewritten(name, Numexpr), "njit": rewritten(name, Loops)}
    race_programs(compare, f"fuse against {peers}", name, dtype, **versions)


@each_dtype
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(128, 1024), (2048, 2048), (500_000, 3)], ids=str)
@pytest.mark.parametrize("name", ["nansum", "nanmean", "nanvar", "nanstd", "nanmin", "nanmax"])
def test_reductions_that_skip_nan(compare, threads, name, shape, axis, dtype):
    peers = {each: pytest.importorskip(each) for each in ("bottleneck", "numbagg")}
    rng = np.random.default_rng(0)
    x = np.where(rng.random(shape) < 0.1, np.nan, rng.standard_normal(shape)).astype(dtype)
    options = {"axis": axis} | ({"ddof": 0} if name in ("nanvar", "nanstd") else {})
    libraries = {OURS: ck} | peers
    contenders = {
        who: partial(getattr(each, name), x, **options) for who, each in libraries.items()
    }
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    label = f"{name} {shape[0]}x{shape[1]} axis {axis} {dtype}"
    compare(Case("reductions that skip NaN", label, lambda _: contenders, tolerance=TOLERANCE))
