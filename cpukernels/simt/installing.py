"""Standing in for `numba.cuda`."""

import contextlib
import importlib
import sys
from collections.abc import MutableMapping
from typing import Any

import numba

from cpukernels.simt import cuda
from cpukernels.simt.cuda.arrays import DeviceNDArray
from cpukernels.simt.frontend import source

# These bind `cuda` or its `jit` when they are imported, so they must be imported afresh.
_USERS_OF_CUDA = ("numba.cuda.random",)
_ABSENT = object()


def install() -> contextlib.ExitStack[Any]:
    """From here on, `from numba import cuda` gives the simulator's.

    Modules that have imported it already keep Numba's. As the subject of a `with` statement, this
    puts Numba's back at the end. What the simulator lacks is still looked up in Numba's package, so
    `numba.cuda.random`, `cuda.reduce` and `numba.cuda.testing` work on top of it.
    """
    undo: contextlib.ExitStack[Any] = contextlib.ExitStack()
    if sys.modules.get("numba.cuda") is cuda:
        return undo

    def put(table: MutableMapping[str, Any], name: str, value: Any) -> Any:
        old = table.pop(name, _ABSENT)
        if value is not _ABSENT:
            table[name] = value
        return old

    def replace(table: MutableMapping[str, Any], name: str, value: Any) -> None:
        undo.callback(put, table, name, put(table, name, value))

    source.remember_strings()
    with contextlib.suppress(ImportError):  # NVIDIA's numba-cuda may need CUDA's libraries
        real = importlib.import_module("numba.cuda")
        for name in _USERS_OF_CUDA:
            replace(sys.modules, name, _ABSENT)
            for module in (real, cuda):
                replace(vars(module), name.rpartition(".")[2], _ABSENT)
        replace(vars(cuda), "__path__", real.__path__)
        replace(vars(cuda), "__getattr__", lambda name: getattr(real, name))
        devices = importlib.import_module("numba.cuda.cudadrv.devices")
        replace(vars(devices), "get_context", cuda.current_context)
        arrays = importlib.import_module("numba.cuda.cudadrv.devicearray")
        replace(vars(arrays), "DeviceNDArray", DeviceNDArray)
    replace(sys.modules, "numba.cuda", cuda)
    replace(vars(numba), "cuda", cuda)
    return undo
