"""What the tests and the doctests share."""

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
import pytest

import cpukernels as ck
from cpukernels.dispatch.family import Family, forget_plans
from cpukernels.dispatch.signature import OPERATORS


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(ck=ck, np=np)


@pytest.fixture(autouse=True, scope="session")
def _no_stored_tunings(tmp_path_factory):
    """Tests and benchmarks measure the defaults, and leave the user's tunings alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPUKERNELS_TUNING_DIR", str(tmp_path_factory.mktemp("tunings")))
        yield


@pytest.fixture
def tunings(tmp_path, monkeypatch):
    """A folder for one test's tunings. No plan outlives the test."""
    monkeypatch.setenv("CPUKERNELS_TUNING_DIR", str(tmp_path / "tunings"))
    for op in OPERATORS:
        forget_plans(op)
    yield tmp_path / "tunings"
    for op in OPERATORS:
        forget_plans(op)


@pytest.fixture
def plans(monkeypatch):
    """Lists the calls that reach Python."""
    made, bound = [], Family._bound
    monkeypatch.setattr(Family, "_bound", lambda *given: made.append(1) or bound(*given))
    return made
