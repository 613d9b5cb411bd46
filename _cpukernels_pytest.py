"""The pytest flag `--simt`.

pytest imports this in every run of every project that has cpukernels installed, so it stands
outside the package and imports nothing unless the flag is given. It must load in old releases of
pytest too, which have no `pytest.Parser`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import pytest


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("simt", "cpukernels' GPU simulator").addoption(
        "--simt", action="store_true", help="run Numba-CUDA and Triton kernels on the simulator"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> None:
    """Before any conftest.py, which may import `numba.cuda` itself."""
    if early_config.known_args_namespace.simt:
        from cpukernels import simt
        from cpukernels.simt.frontend import debugger

        early_config.add_cleanup(simt.install().close)
        debugger.terminal = lambda: _uncaptured(early_config)


@contextlib.contextmanager
def _uncaptured(config: Any) -> Iterator[None]:
    """Give the terminal to a kernel's debugger, as pytest gives it to pdb."""
    if capture := config.pluginmanager.getplugin("capturemanager"):
        capture.suspend(in_=True)
    try:
        yield
    finally:
        if capture:
            capture.resume()
