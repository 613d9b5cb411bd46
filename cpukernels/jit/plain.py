"""Running an ordinary `@njit` function as the kernels are run: without the GIL, and kept on disk.

Numba compiles it as it would a user's. But `cache=True` raises beside a read-only installation,
misses a change to `simd`, and races between processes, so the code goes to our own cache.
"""

import pickle
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import serialize, types
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from cpukernels.jit.compiled import Compiled, use_listeners
from cpukernels.jit.compiler import COMPILER_LOCK
from cpukernels.jit.disk_cache import Entry
from cpukernels.jit.listing import Listing


def _type_of(argument: Any) -> Any:
    """Whether an array is read-only makes no specialisation."""
    if isinstance(argument, np.ndarray):
        assert argument.flags.c_contiguous
        return types.Array(numba.from_dtype(argument.dtype), argument.ndim, "C")
    return numba.typeof(argument)


class Plain(Compiled):
    """An `@njit` function of aligned, C-contiguous arrays, numbers, and tuples of integers."""

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(getattr(dispatcher, "py_func", dispatcher))
        self._dispatcher = dispatcher
        self._calls: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        if self._dispatcher is self.function:  # as NUMBA_DISABLE_JIT asks
            return self.function(*arguments)
        key = tuple([(x.dtype, x.ndim) if type(x) is np.ndarray else type(x) for x in arguments])
        if key not in self._calls:
            self._calls[key] = self.load(*map(_type_of, arguments))
        listing, entry_point = self._calls[key]
        for listener in use_listeners:
            listener(self.function.__name__, None, listing)
        return entry_point(*arguments)

    def _load(self, outlines: tuple[Any, ...], may_compile: bool) -> None:
        with COMPILER_LOCK:
            if outlines in self._loaded:
                return
            context = cpu_target.target_context
            context.refresh()
            entry = Entry(self.function, repr((outlines, context.codegen().magic_tuple())))
            if dumped := entry.read():
                compiled = CompileResult._rebuild(context, *pickle.loads(dumped))
            elif may_compile:
                compiled = self._compile_by_numba(outlines)
                entry.write(serialize.dumps(compiled._reduce()))
            else:
                return
            loaded: Any = Listing(compiled.library), compiled.entry_point
            self._loaded[outlines] = loaded

    def _compile_by_numba(self, signature: tuple[Any, ...]) -> Any:
        options = self._dispatcher.targetoptions | {"nogil": True, "no_cfunc_wrapper": True}
        jit: Callable[..., Any] = numba.jit(signature, **options)
        return jit(self.function).overloads[signature]
