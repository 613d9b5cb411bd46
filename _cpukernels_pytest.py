"""The pytest flag `--simt`.

pytest imports this in every run of every project that has cpukernels installed, so it stands
outside the package and imports nothing unless the flag is given. It must load in old releases of
pytest too, which have no `pytest.Parser`.
"""

from typing import Any

import pytest


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("simt", "cpukernels' GPU simulator").addoption(
        "--simt", action="store_true", help="run numba.cuda kernels on the simulator"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> None:
    """Before any conftest.py, which may import `numba.cuda` itself."""
    if early_config.known_args_namespace.simt:
        from cpukernels import simt

        early_config.add_cleanup(simt.install().close)
