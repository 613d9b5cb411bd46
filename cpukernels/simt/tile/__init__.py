"""A tile language with Triton's spelling and semantics, run by the simulator.

    import cpukernels.simt.tile as triton
    import cpukernels.simt.tile.language as tl

After `simt.install()`, `import triton` gives this package. The names of `language` are offered here
too, so one import is enough for a kernel that stays here.
"""

import importlib
from typing import Any

from cpukernels.simt.tile import language, testing
from cpukernels.simt.tile.arguments import TensorWrapper, reinterpret
from cpukernels.simt.tile.autotuner import Config, autotune, heuristics
from cpukernels.simt.tile.host import (
    CompilationError,
    OutOfResources,
    TritonError,
    backends,
    compiler,
    errors,
    runtime,
    set_allocator,
    tools,
)
from cpukernels.simt.tile.kernel import JITFunction, KernelInterface, jit, run
from cpukernels.simt.tile.lowering import aggregate, constexpr_function
from cpukernels.simt.tile.operators import cdiv, next_power_of_2

__version__ = "3.6.0"  # the release of Triton whose answers the tests hold it to
__all__ = [
    "CompilationError",
    "Config",
    "JITFunction",
    "KernelInterface",
    "OutOfResources",
    "TensorWrapper",
    "TritonError",
    "aggregate",
    "autotune",
    "backends",
    "cdiv",
    "compiler",
    "constexpr_function",
    "errors",
    "heuristics",
    "jit",
    "language",
    "next_power_of_2",
    "reinterpret",
    "run",
    "runtime",
    "set_allocator",
    "testing",
    "tools",
]


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return importlib.import_module(f"{__name__}.kernels")
    return getattr(language, name)
