"""A SIMT simulator that runs Numba-CUDA kernels, counts what a GPU would do, and finds bugs.

A launch flows one way: `lowering` turns the source into a typed `program` with the rules in
`intrinsics`, `execution` runs it over batches of `lanes` and `memory`, and the observers in
`counters` and `races` fill the `report`. Its `advice`, `listing` and `page` explain it with the
samples of `patterns` and the model in `cost`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cpukernels.simt import cuda, patterns  # noqa: F401 (patterns registers an observer)
from cpukernels.simt.errors import CompileError, KernelError
from cpukernels.simt.installing import install
from cpukernels.simt.kernel import run
from cpukernels.simt.report import Finding, Report
from cpukernels.simt.residency import occupancy
from cpukernels.simt.settings import config, record

if TYPE_CHECKING:
    from cpukernels.simt import kernels, tile, wmma
    from cpukernels.simt.tuning import autotune

__all__ = [
    "CompileError",
    "Finding",
    "KernelError",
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
    """These are loaded on first use."""
    if name in ("kernels", "tile", "wmma"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "autotune":
        return importlib.import_module(f"{__name__}.tuning").autotune
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
