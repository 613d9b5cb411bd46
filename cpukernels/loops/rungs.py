"""The adapter that lets `algo=` run a *rung*: a plain `@njit` function on contiguous arrays.

A family describes its problem as a `Batch` of small calls. For each of them, NumPy copies those
operands that are strided or of another dtype, so a rung is compiled once for a type of arithmetic.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cpukernels.dispatch.algorithm import Algorithm, P, Schedule, always
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.plain import Plain
from cpukernels.runtime.arrays import Array, c_strides
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import ELEMENTS, size_of

_PYTHON_CYCLES = 10_000  # for each item of a batch

plain = functools.cache(Plain)  # the operators that share a function share its code


class Part(NamedTuple):
    """What one call sees of an argument."""

    element: str  # of the argument
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes: along the batch, and then along `shape`
    wanted: str = ""  # the element that the rung takes, if it is not that of the arithmetic


class Batch(NamedTuple):
    """A problem as calls of `call(rung, *parts)`, which fills the last parts: the results."""

    call: Callable[..., Any]
    element: str  # of the arithmetic
    shape: Sequence[int]
    parts: Sequence[Part | None]  # for each input and result; with none, those come as they are
    flops: float
    buffers: int = 0  # bytes that a call allocates
    results: int = 1


def _is_dense(shape: Sequence[int], strides: Sequence[int], element: str) -> bool:
    pairs = zip(
        shape[::-1], strides[::-1], c_strides(tuple(shape), size_of(element))[::-1], strict=False
    )
    return all(n == 1 or stride == dense for n, stride, dense in pairs)


def _copied_bytes(part: Part, arithmetic: str) -> int:
    element = part.wanted or arithmetic
    is_ready = part.element == element and _is_dense(part.shape, part.strides, element)
    return 0 if is_ready else math.prod(part.shape) * size_of(element)


def _viewer(batch: Batch, part: Part | None) -> Callable[[Any], Any]:
    """Make the function that gives an argument the axes of the batch and of its part."""
    if part is None:
        return lambda _: None
    shape = *batch.shape, *part.shape
    size = math.prod(shape) if _is_dense(shape, part.strides, part.element) else None

    def view(x: Array) -> Array:
        is_whole = x.size == size and x.flags.c_contiguous  # which spares a small call 5 µs
        return x.reshape(shape) if is_whole else as_strided(x, shape, part.strides)

    return view


def _dense(x: Array, dtype: np.dtype[Any], *, is_read: bool) -> Array:
    if x.dtype == dtype and x.flags.c_contiguous and x.flags.aligned:
        return x
    return x.astype(dtype, "C") if is_read else np.empty(x.shape, dtype)


def _bind(function: Plain, batch: Batch) -> Callable[..., Any]:
    if not batch.parts:
        return np.errstate(all="ignore")(functools.partial(batch.call, function))
    viewers = [_viewer(batch, part) for part in batch.parts]
    dtypes = [np.dtype((part and part.wanted) or batch.element) for part in batch.parts]
    inputs, ranges = len(viewers) - batch.results, [range(n) for n in batch.shape]

    @np.errstate(all="ignore")  # a conversion may overflow
    def run(*arrays: Any) -> None:
        views = [view(x) for view, x in zip(viewers, arrays, strict=True)]
        for index in itertools.product(*ranges) if views[-1].size else ():
            items: list[Any] = [x if x is None else x[*index, ...] for x in views]
            parts = [
                x if x is None else _dense(x, dtypes[i], is_read=i < inputs)
                for i, x in enumerate(items)
            ]
            batch.call(function, *parts)
            for item, part in zip(items[inputs:], parts[inputs:], strict=True):
                if item is not part:
                    item[...] = part

    return run


def rung(
    name: str,
    function: Any,
    batch_of: Callable[[P], Batch],
    flops_a_cycle: float,
    legal: Callable[[P], str | None] = always,
    *,
    reproducible: bool = False,
) -> Algorithm[P]:
    """Make the row of a table for an `@njit` function. It runs on one thread, if it is named."""
    compiled = plain(function)

    def schedule(p: P, settings: Settings) -> Schedule:
        proposal = Schedule(0, lambda _: _bind(compiled, batch_of(p)))
        if settings.explaining or settings.workspace_limit is not None:  # else nobody asks
            batch = batch_of(p)
            copied = sum(_copied_bytes(part, batch.element) for part in batch.parts if part)
            proposal.cost = batch.flops / flops_a_cycle + _PYTHON_CYCLES * math.prod(batch.shape)
            proposal.workspace = Workspace(shared=copied + batch.buffers)
            proposal.layout = {"njit": function.__name__, "copied_by_numpy": copied}
        return proposal

    return Algorithm(name, schedule, legal, reproducible, reference=True, by_name=True)


def naive_row(
    function: Any,
    run: Callable[..., Any],
    buffers: Callable[[Any], int],
    legal: Callable[[Any], str | None] = always,
    reproducible: bool = False,
) -> Algorithm[Any]:
    """Make the row `naive`, for which `run(problem, function, *arrays)` makes its own copies."""

    def batch_of(p: Any) -> Batch:
        return Batch(functools.partial(run, p), "", (), (), p.flops + p.bytes, buffers(p))

    return rung("naive", function, batch_of, 0.1, legal, reproducible=reproducible)


def dense(x: Array, element: str = "float64") -> Array:
    """An array as a rung takes it: C-contiguous, aligned, and of this element."""
    return _dense(x, np.dtype(element), is_read=True)


def widest(element: str) -> str:
    """The 64-bit element that holds all values of this one."""
    if ELEMENTS[element].kind == "f":
        return "float64"
    return "uint64" if element == "uint64" else "int64"
