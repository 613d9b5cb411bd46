"""Loops over lanes that are compiled, where NumPy would need several passes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.jit.compiled import Native


def native(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop over lanes, and keep it on disk. It takes integers and C-contiguous arrays.

    The arrays arrive flat, and nothing is checked.
    """
    compiled = Native(function, holds_gil=True)

    @functools.cache
    def entry_point(*dtypes: Any) -> Callable[..., Any]:
        return compiled.entry_point(*(int if x is None else x.name for x in dtypes))

    def call(*args: Any) -> Any:
        return entry_point(*[x.dtype if type(x) is np.ndarray else None for x in args])(*args)

    return call
