import doctest
import inspect
from pathlib import Path

import numpy as np
import pytest

import cpukernels as ck
from tests.support.checks import run_python

FUNCTIONS = [name for name in ck.__all__ if not inspect.isclass(getattr(ck, name))]


@pytest.mark.thorough
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_has_an_example_that_runs(name):
    names = {"ck": ck, "np": np}
    example = doctest.DocTestParser().get_doctest(getattr(ck, name).__doc__, names, name, None, 0)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted
    assert not outcome.failed


def test_import_loads_no_extra_starts_no_thread_and_changes_no_setting():
    printed = run_python("""
        import os, sys, threading, numba, threadpoolctl
        def state():
            pools = [x for x in threadpoolctl.threadpool_info() if x["user_api"] != "cpukernels"]
            return dict(os.environ), pools, threading.active_count()
        before = state()
        import cpukernels
        heavy = {"torch", "ml_dtypes", "rich", "safetensors", "gguf", "matplotlib", "scipy.sparse"}
        print(state() == before, heavy & set(sys.modules))
    """)
    assert printed == "True set()"


def interface():
    """A line for each public function: its parameters with their defaults, and its algorithms."""
    for name in FUNCTIONS:
        function = getattr(ck, name)
        found = inspect.signature(function).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in found])
        algos = sorted(ck.algorithms(function)) if hasattr(function, "_family") else []
        yield " ".join([f"{name}{bare}", *algos])


def test_names_signatures_and_algorithms_are_the_recorded_ones():
    assert [*interface()] == Path(__file__).with_name("interface.txt").read_text().splitlines()
