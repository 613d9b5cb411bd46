"""The kernels that a wheel brings along: those of `warmup`, at any size, with their gradients.

`tools/build_backend.py` calls `for_wheel`, once for each level of the instruction set. The calls
here are planned and compiled but never run, so any machine can build for any other.
"""

import importlib
import itertools
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cpukernels.dispatch.settings import changed_settings, get_num_threads
from cpukernels.dispatch.signature import OPERATORS
from cpukernels.gradients.api import vjp
from cpukernels.gradients.rules import RULES
from cpukernels.jit.compiler import MachineCode
from cpukernels.jit.disk_cache import export
from cpukernels.ops.matmul.weights import pack_linear
from cpukernels.ops.quantize.api import quantize
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.objects import Builtin
from cpukernels.runtime.openmp import REGION
from cpukernels.runtime.pool import worker_loop
from cpukernels.tuning.calls import Call, operator_named, operator_names
from cpukernels.tuning.examples import example_calls
from cpukernels.tuning.warmup import by_family, common_calls, folder_of, in_processes, job_for

_EXTREMES = (1, 1), (300, 1), (2000, 3), (1, 300_000)  # rows and widths
# These operators have a kernel for each short width, or for each power of two.
_BY_WIDTH = """argsort compress cumsum median moe_route quantile segment_reduce softmax sort take
    topk transpose var"""
_WIDTHS = *range(1, 17), 24, 32, 48, 64, 96, 128, 192, 256, 384, 512
_WITH_A_NUMBER = "add divide maximum minimum multiply power subtract"
_STREAMING = "elementwise", "index", "move", "norm"  # families that may bypass the caches
_HUGE = 120 << 20  # bytes
_SIDES = 1, 2, 3, 4, 5, 6, 8, 12, 24, 39, 100, 500  # of small products


def _sized_calls(name: str, dtype: str) -> Iterator[Call]:
    """The first example at the sizes that have kernels of their own, and along the other axis."""
    widths = itertools.product((1, 4, 300), _WIDTHS) if name in _BY_WIDTH.split() else ()
    for size in (*_EXTREMES, *widths):
        with suppress(ValueError):  # the example cannot have this size
            yield (call := next(example_calls(name, dtype, *size)))
            if type(call.args[-1]) is int and call.args[-1] == -1:
                yield call._replace(args=(*call.args[:-1], 0))


def _huge_call(name: str, dtype: str) -> Call:
    """The first example with a result that no cache can keep. Its memory is never touched."""
    call, rows = (
        next(example_calls(name, dtype, 9, 1024)),
        _HUGE // 1024 // np.dtype(dtype).itemsize,
    )
    args = [
        np.zeros((rows, *x.shape[1:]), x.dtype) if getattr(x, "shape", ())[:1] == (9,) else x
        for x in call.args
    ]
    return call._replace(args=tuple(args))


def _further_arguments(name: str, dtype: str) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Sizes that the first example does not vary, and what the models in `benchmarks/` call."""

    def x(*shape: int, dtype: Any = dtype) -> Array:
        return np.zeros(shape, dtype)

    match name:
        case _ if name in _WITH_A_NUMBER.split():
            yield (x(3, 100), 2.5), {}
        case "mean":
            for rows, width, axis in itertools.product((40, 300, 5000), range(2, 17), (0, 1)):
                yield (x(rows, width), axis), {}
        case "rms_norm":
            yield (x(3, 384),), {}
        case "convert":
            yield (x(576, dtype="bfloat16"), "float32"), {}
        case "matmul":
            for m, n, k in itertools.product(_SIDES, _SIDES, (4, 500)):
                yield from (((x(m, k), b), {}) for b in (x(k, n), x(n, k).T))
        case "linear":
            for stored in ("float32", "bfloat16"):
                packed = pack_linear(x(1536, 576, dtype=stored))
                yield from (((x(m, 576), packed), {}) for m in (*range(1, 17), 40, 256))
        case "attention":
            for depth, queries in itertools.product((32, 64, 128), (*range(1, 9), 12, 24, 40, 200)):
                yield (x(2, queries, depth), x(2, 99, depth), x(2, 99, depth)), {}
        case "conv2d":
            layers = itertools.product((1, 64, 65), (1, 4, 8, 24, 64, 65), (6, 22, 64), (1, 3))
            for channels, filters, side, taps in layers:
                weight, padding = x(filters, channels, taps, taps), {"padding": taps // 2}
                yield (x(1, channels, side, side), weight), padding
                yield (x(1, side, side, channels), weight), padding | {"channels_last": True}
        case "take":
            for stored in ("float32", "bfloat16"):
                yield (pack_linear(x(99, 576, dtype=stored)), [1, 2], 0), {}
            for format, ids in itertools.product(("q8_0", "q4_0"), ([1], [1, 2], range(40))):
                yield (pack_linear(quantize(x(99, 576), format)), np.array(ids), 0), {}


def _both_ways(op: Any, *args: Any, **kwargs: Any) -> None:
    y, pullback = vjp(op, *args, **kwargs)
    pullback(y)


def _further_calls(name: str, dtype: str) -> Iterator[Call]:
    if name in RULES and dtype == "float32":
        yield from (Call(_both_ways, (op, *x), y) for op, x, y in example_calls(name, dtype))
    yield from _sized_calls(name, dtype)
    yield from (Call(OPERATORS[name], *each) for each in _further_arguments(name, dtype))
    if folder_of(name) in _STREAMING:
        yield _huge_call(name, dtype)


def _serve() -> None:
    """Do a job. An option may rule a size out, and Python may trip over an unset result."""
    importlib.import_module("ml_dtypes")
    for name, dtype in (each.split(":") for each in sys.argv[1:]):
        for threads, calls in ((1, common_calls), (4, _further_calls)):
            with changed_settings(threads=threads), np.errstate(all="ignore"):
                for call in calls(name, dtype):
                    with suppress(ValueError, IndexError, MemoryError):
                        call()


def _builtins() -> set[Builtin]:
    ours = [module for name, module in list(sys.modules.items()) if name.startswith("cpukernels.")]
    return {x for module in ours for x in vars(module).values() if isinstance(x, Builtin)}


def for_wheel(folder: str, *names: str) -> None:
    """Fill a folder with these operators' kernels or all: in float32, and NumPy's in float64 too.

    They pass through the cache, which should be empty.
    """
    chosen = [operator_named(name).__name__ for name in names] or operator_names()
    jobs = [
        job_for(family, "float32") + job_for([x for x in family if hasattr(np, x)], "float64")
        for family in by_family(chosen)
    ]
    worker_loop()
    REGION.load(int)
    for builtin in _builtins():  # first, or each process would compile those that all calls need
        builtin.load(int, int, int)
    failed = in_processes(jobs, get_num_threads(), lambda doing, share: None, __name__)
    export(Path(folder), lambda dumped: tuple(MachineCode(*dumped)._replace(bitcode=b"")))
    if failed:
        raise RuntimeError(f"compiling failed for the families of {', '.join(failed)}")
