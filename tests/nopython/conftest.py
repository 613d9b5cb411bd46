import pytest

from cpukernels.nopython.sites import Site


@pytest.fixture
def served(monkeypatch):
    """Lists the calls from @njit that take the GIL."""
    calls, run = [], Site._run
    monkeypatch.setattr(Site, "_run", lambda *given: calls.append(1) or run(*given))
    return calls
