"""Standing in for `numba.cuda`."""

import contextlib
import functools
import importlib
import sys
from pathlib import Path
from typing import Any

import numba
from numba.np.ufunc.decorators import GUVectorize, Vectorize

from cpukernels.simt import cuda
from cpukernels.simt.installing.importing import ABSENT, Finder, Patches

_OURS = """
    api args bf16 cg cudaimpl dispatcher extending fp16 libdevice types
    cudadrv cudadrv.devicearray cudadrv.devices cudadrv.driver cudadrv.error cudadrv.libs
    cudadrv.nvvm cudadrv.runtime
"""
# These modules of Numba's own are written on top of `numba.cuda`, and touch no driver. They are
# taken from Numba even where NVIDIA's package is installed, since its copies need its compiler.
_KEPT = "random kernels deviceufunc vectorizers errors cuda_paths testing tests"


def serve(finder: Finder, patches: Patches) -> None:
    kept, fallback = _KEPT.split(), cuda.__getattr__

    def find(name: str) -> Any:
        if name in ("reduce", "Reduce"):
            return importlib.import_module("numba.cuda.kernels.reduction").Reduce
        return importlib.import_module(f"numba.cuda.{name}") if name in kept else fallback(name)

    with contextlib.suppress(ImportError):  # NVIDIA's package may need CUDA's libraries
        importlib.import_module("numba.cuda")  # so that there is one to put back
    register = functools.partial(finder.register, "numba.cuda", cuda, _OURS.split())
    finder.take_over("numba.cuda", register)
    register()
    folder = str(Path(numba.__file__).with_name("cuda"))
    finder.kept |= {f"numba.cuda.{name}": folder for name in kept}
    finder.after_import("numba.cuda.testing", _allow_cooperative_groups)
    patches.attributes(numba, cuda=cuda)
    patches.attributes(cuda, __getattr__=find, **dict.fromkeys(kept, ABSENT))
    for decorator, name in ((Vectorize, "CUDAVectorize"), (GUVectorize, "CUDAGUFuncVectorize")):
        targets = decorator.target_registry
        patches.item(targets, "cuda", ABSENT)
        patches.item(targets.ondemand, "cuda", lambda x=name: getattr(find("vectorizers"), x))


def _allow_cooperative_groups() -> None:
    """Numba's test helpers look for the library that a grid's barrier needs on a GPU."""
    vars(sys.modules["numba.cuda.testing"])["cudadevrt_missing"] = lambda: False
