"""A SIMT simulator that runs Numba-CUDA kernels, counts what a GPU would do, and finds bugs.

A launch flows one way. `cuda` or `tile` takes the call. The `frontend` lowers the source to the
`ir`, with the rules in `intrinsics`. The `engine` runs that on a model of the `hardware`, while
the observers of `analysis` count and find bugs. `report` presents the result.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cpukernels.simt import cuda
from cpukernels.simt.cuda.kernel import run
from cpukernels.simt.cuda.settings import config, record
from cpukernels.simt.engine.result import Finding
from cpukernels.simt.frontend.errors import CompileError
from cpukernels.simt.hardware.occupancy import occupancy
from cpukernels.simt.installing import install
from cpukernels.simt.report.report import KernelError, KernelWarning, Report

if TYPE_CHECKING:
    from cpukernels.simt import kernels, tile, wmma
    from cpukernels.simt.tuning import autotune

__all__ = [
    "CompileError",
    "Finding",
    "KernelError",
    "KernelWarning",
    "Report",
    "autotune",
    "config",
    "cuda",
    "install",
    "kernels",
    "occupancy",
    "record",
    "run",
    "tile",
    "wmma",
]


def __getattr__(name: str) -> Any:
    """Load the larger submodules on first use."""
    if name in ("kernels", "tile", "wmma"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "autotune":
        return importlib.import_module(f"{__name__}.tuning").autotune
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
