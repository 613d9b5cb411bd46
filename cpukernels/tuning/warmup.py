"""`warmup`: compile ahead of time, in parallel processes."""

import importlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cpukernels.dispatch.settings import changed_settings, get_num_threads
from cpukernels.dispatch.signature import OPERATORS
from cpukernels.jit.compiled import compile_listeners
from cpukernels.jit.disk_cache import cache_folder
from cpukernels.runtime.pool import worker_loop
from cpukernels.tuning.calls import Call
from cpukernels.tuning.examples import example_calls, plain_call
from cpukernels.tuning.replay import Traced
from cpukernels.tuning.timing import Progress

_MOST_PROCESSES = 16  # each takes some 300 MB
# Rows and widths for each first example. Short, odd and long rows have kernels of their own.
_SIZES = (2, 16), (3, 33), (8, 256), (37, 300), (1000, 64), (5, 20000), (700, 2000)


class _NotOnDisk(Exception):
    """Stops a call that is about to compile."""


def common_calls(name: str, dtype: str) -> Iterator[Call]:
    """An operator's examples, and the first of them at several sizes."""
    yield from example_calls(name, dtype)
    yield from (next(example_calls(name, dtype, *size)) for size in _SIZES)


def _run(op: Any, dtype: str) -> None:
    """`op` is an operator's name, or a fused function."""
    calls = common_calls(op, dtype) if isinstance(op, str) else [plain_call(op, dtype)]
    with changed_settings(threads=1, logs=()):
        for call in calls:
            call()


@contextmanager
def _never_compiling() -> Iterator[None]:
    caller = threading.get_ident()

    def refuse(_name: str) -> None:
        if threading.get_ident() == caller:
            raise _NotOnDisk

    compile_listeners.insert(0, refuse)
    try:
        yield
    finally:
        compile_listeners.remove(refuse)


def _loads(name: str, dtype: str) -> bool:
    try:
        with _never_compiling():
            _run(name, dtype)
    except _NotOnDisk:
        return False
    return True


def can_keep_kernels() -> bool:
    """Whether the cache folder can be written."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError:
        return False
    return True


def folder_of(name: str) -> str:
    """An operator's family, as in `cpukernels.ops.<family>`."""
    return OPERATORS[name].__globals__["__name__"].split(".")[2]


def by_family(names: Sequence[str]) -> list[list[str]]:
    """A family's operators share kernels, and so a process. The slowest families go first."""
    families = defaultdict(list)
    for name in names:
        families[folder_of(name)].append(name)
    slowest = "conv", "matmul", "attention", "sort", "reduce", "elementwise"
    return [families[each] for each in sorted(families, key=lambda each: each not in slowest)]


def job_for(names: Sequence[str], dtype: str) -> list[str]:
    """The arguments of a process that compiles these operators."""
    return [f"{name}:{dtype}" for name in names]


def _start(job: Sequence[str], server: str) -> subprocess.Popen[bytes]:
    """Start a process that does a job. `multiprocessing` would run the caller's script again."""
    script = f"from {server} import _serve; _serve()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command, nothing = [sys.executable, "-P", "-c", script, *job], subprocess.DEVNULL
    errors = nothing if server == __name__ else None  # `compile_ahead` meets them again
    return subprocess.Popen(command, env=environment, stdin=nothing, stdout=nothing, stderr=errors)


def _serve() -> None:
    importlib.import_module("ml_dtypes")
    for each in sys.argv[1:]:
        _run(*each.split(":"))


def in_processes(
    jobs: list[list[str]], processes: int, report: Progress, server: str = __name__
) -> list[str]:
    """Give the jobs to a module's `_serve`. Returns the first operator of each that failed."""
    waiting = jobs[::-1]
    started: dict[subprocess.Popen[bytes], str] = {}
    try:
        while (running := [child for child in started if child.poll() is None]) or waiting:
            while waiting and len(running) < min(processes, _MOST_PROCESSES):
                running.append(_start(waiting[-1], server))
                started[running[-1]] = waiting.pop()[0].partition(":")[0]
            done = 1 - (len(waiting) + len(running)) / len(jobs)
            report(f"compiling {', '.join(started[child] for child in running)}", done)
            time.sleep(0.1)
    finally:
        for child in started:
            child.kill()
            child.wait()
    return [name for child, name in started.items() if child.returncode]


def compile_ahead(
    ops: Sequence[Any], dtype: str, processes: int, report: Progress = lambda doing, share: None
) -> list[str]:
    """Returns the names of the operators that had kernels to compile.

    What the other processes leave undone, for whatever reason, is done or refused by this one.
    """
    names, missing = [op for op in ops if isinstance(op, str)], []
    for done, name in enumerate(names):
        report(f"looking for {name}", done / len(names))
        missing += [name] * (not _loads(name, dtype))
    jobs = [job_for(family, dtype) for family in by_family(missing)]
    is_python = sys.executable and not getattr(sys, "frozen", False)
    if len(jobs) > 1 and processes > 1 and is_python and can_keep_kernels():
        in_processes(jobs, processes, report)
    rest = missing + [op for op in ops if not isinstance(op, str)]
    for done, op in enumerate(rest):
        report(f"loading {op}", done / len(rest))
        _run(op, dtype)
    worker_loop()
    return missing


def compile_traced(calls: Sequence[Traced], report: Progress) -> dict[str, str]:
    """Make each of a trace's calls once. Returns those that could not be made, with the reasons."""
    skipped = {}
    for done, traced in enumerate(calls):
        report(str(traced), done / len(calls))
        try:
            with traced.config(), np.errstate(all="ignore"):
                traced.rebuild(for_timing=False)()
        except (ValueError, IndexError) as error:
            skipped[str(traced)] = str(error)
    worker_loop()
    return skipped


def float_name(dtype: Any) -> str:
    """The name of a float dtype, which every operator takes. Any other raises TypeError."""
    name = dtype if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype).name
    if name not in ("float32", "float64", "float16", "bfloat16"):
        raise TypeError(f"warmup: dtype must be float32, float64, float16 or bfloat16, got {name}")
    importlib.import_module("ml_dtypes")
    return name


def warmup(*ops: Callable[..., Any], dtype: DTypeLike = "float32") -> None:
    """Compile and load the kernels that common calls of these operators need.

    Families of operators are compiled in parallel processes, as many as `get_num_threads()`, and
    kept on disk. A rare shape, layout or option may still compile a kernel on first use.

    Parameters
    ----------
    *ops : operators or `fuse` functions
        All operators, if none is given.
    dtype : dtype
        float32, float64, float16 or bfloat16.

    Examples
    --------
    >>> ck.warmup(ck.exp, ck.add)
    """
    known = {id(op): name for name, op in sorted(OPERATORS.items())}
    for op in ops:
        if not hasattr(op, "_family"):
            raise TypeError(f"warmup: op must be an operator such as cpukernels.matmul, got {op!r}")
    chosen = [known.get(id(op), op) for op in ops] or list(known.values())
    compile_ahead(chosen, float_name(dtype), get_num_threads())
