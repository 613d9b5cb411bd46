"""Standing in for `numba.cuda`, for `triton`, and for PyTorch's CUDA device."""

import contextlib
import sys
from typing import Any

from cpukernels.simt.frontend import source
from cpukernels.simt.installing import numba_cuda
from cpukernels.simt.installing.importing import Finder, Patches

# Where Triton has a submodule, the tile language has an attribute.
_TRITON = """
    backends backends.compiler compiler compiler.compiler compiler.errors errors
    language language.core language.math language.random language.standard language.target_info
    language.extra language.extra.libdevice language.extra.cuda language.extra.cuda.libdevice
    runtime runtime.autotuner runtime.driver runtime.errors runtime.jit
    testing tools tools.tensor_descriptor
"""


def install() -> contextlib.ExitStack[Any]:
    """From here on, programs that are written for a GPU run on the simulator.

    `numba.cuda` and `triton` are the simulator's, whether or not NVIDIA's package and Triton are
    installed, and PyTorch has a device "cuda" whose tensors stay in the CPU's memory. Modules that
    have imported the real packages already keep them. As the subject of a `with` statement, this
    puts everything back at the end.
    """
    patches = Patches()
    if any(isinstance(each, Finder) for each in sys.meta_path):
        return patches
    source.remember_strings()
    finder = Finder(patches)
    numba_cuda.serve(finder, patches)
    finder.take_over("triton", lambda: _serve_triton(finder))
    finder.after_import("torch", lambda: _serve_torch(patches))
    return patches


def _serve_triton(finder: Finder) -> None:
    from cpukernels.simt import tile

    finder.register("triton", tile, _TRITON.split())


def _serve_torch(patches: Patches) -> None:
    from cpukernels.simt.installing import torch_cuda

    torch_cuda.serve(patches)
