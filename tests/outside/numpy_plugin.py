"""A pytest plugin that runs NumPy's tests with `cpukernels.numpy` as their `np`."""

import json
import random

import numpy as np
import pytest
from numpy.testing import assert_almost_equal, assert_array_equal, assert_equal

import cpukernels as ck
from cpukernels.numpy._table import TABLE
from tests.support.eager_numpy import eager_numpy

OURS = eager_numpy()
REPLACED = {id(x): vars(OURS)[name] for name, x in vars(np).items() if name in TABLE}
COUNTS = {"passed": 0, "with a kernel": 0, "but for rounding": 0, "failed": [], "operators": set()}
rounded = []


def but_for_rounding(strict):
    """Some tests ask for equal bits from two calls, of which only one goes to a kernel."""

    def check(actual, desired, *args, **kwargs):
        try:
            strict(actual, desired, *args, **kwargs)
        except AssertionError:
            a, b = np.asarray(actual), np.asarray(desired)
            if (a.dtype, a.shape) != (b.dtype, b.shape) or a.dtype.kind not in "fc":
                raise
            if np.array_equal(a, b, equal_nan=True):  # so the sign of a zero or a type is wrong
                raise
            largest = abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=0, atol=8 * np.finfo(a.dtype).eps * largest)
            rounded.append(True)

    return check


for each in assert_equal, assert_array_equal, assert_almost_equal:
    REPLACED[id(each)] = but_for_rounding(each)


def replaced(x):
    if type(x) is list and REPLACED.keys() & map(id, x):
        return [*map(replaced, x)]
    return OURS if x is np else REPLACED.get(id(x), x)


def pytest_collection_modifyitems(items):
    for scope in {each for item in items for each in (item.module, item.cls) if each}:
        for name, x in [*vars(scope).items()]:
            if (ours := replaced(x)) is not x:
                setattr(scope, name, ours)
    for item in items:
        given = getattr(getattr(item, "callspec", None), "params", {})
        given.update({name: REPLACED.get(id(x), x) for name, x in given.items()})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    rounded.clear()
    np.random.seed(0)
    random.seed(0)
    with ck.profile() as profile:
        result = yield
    COUNTS["but for rounding"] += bool(rounded)
    COUNTS["with a kernel"] += any(call.algo != "numpy" for call in profile.calls)
    COUNTS["operators"] |= {call.op for call in profile.calls}
    return result


def pytest_runtest_logreport(report):
    COUNTS["passed"] += report.when == "call" and report.passed
    COUNTS["failed"] += [report.nodeid.partition("::")[2]] * report.failed


def pytest_unconfigure():
    print(json.dumps(COUNTS, default=sorted))
