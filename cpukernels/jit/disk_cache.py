"""Compiled kernels on disk, one file for each function, signature and CPU.

A file is `sha256(source digest + body) + body`. One made from other source, or cut short, thus
fails its check and is replaced. Files appear by an atomic rename and there is no index, so any
number of processes may compile at once. If the folder cannot be written, nothing is kept.
"""

import functools
import hashlib
import marshal
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs

from cpukernels.files import write_atomically
from cpukernels.jit.core import CORE
from cpukernels.jit.target import TARGET
from cpukernels.jit.types import DATA_OFFSET

_STARTED = time.time()
_IMPORT = re.compile(r"^\s*(?:from ([\w.]+) import (\([^)]*\)|.*)|import ([\w.]+))", re.MULTILINE)
_NUMBA_FLAGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT", "BOUNDSCHECK")


def cache_folder() -> Path:
    """`CPUKERNELS_CACHE_DIR`, or else the user's cache folder: never the installation."""
    chosen = os.environ.get("CPUKERNELS_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("cpukernels")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@functools.cache
def note_sources(package: str) -> dict[Path, tuple[int, ...]]:
    """Remember which files a package has, while it is being imported.

    A source is read only when a kernel needs it, and by then an upgrade may have replaced it.
    """
    stamps = {}
    for folder in getattr(sys.modules.get(package), "__path__", ()):
        for path in Path(folder).rglob("*.py"):
            with suppress(OSError):
                stamps[path] = _stamp(path.stat())
    return stamps


@functools.cache
def _read_module(name: str) -> tuple[bytes, frozenset[str]]:
    """A module's digest, and the modules that it imports from its own package and from ours."""
    path = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    source, status, own = path.read_bytes(), path.stat(), name.partition(".")[0]
    # Installers set the time of modification, but cannot set that of the last change of status.
    edited = any(_STARTED < each <= time.time() for each in (status.st_mtime, status.st_ctime))
    if edited or note_sources(own).get(path) not in (None, _stamp(status)):
        raise OSError(f"{path} was replaced after it was imported")
    imported = set()
    for package, members, module in _IMPORT.findall(source.decode(errors="replace")):
        imported |= {package or module, *(f"{package}.{x}" for x in re.findall(r"\w+", members))}
    packages = ("cpukernels", own)
    ours = (each for each in imported if each.partition(".")[0] in packages and each in sys.modules)
    return hashlib.sha256(source).digest(), frozenset(ours)


def _source_digest(modules: Iterable[str]) -> bytes:
    digests, pending = {}, set(modules)
    while pending:
        name = pending.pop()
        digests[name], imported = _read_module(name)
        pending |= imported - digests.keys()
    return b"".join(digests[name] for name in sorted(digests))


class Entry:
    """The place of one compiled function."""

    def __init__(self, function: Callable[..., Any], signature: str) -> None:
        # A function that comes as a compile-time argument is part of the source too.
        named = {each.rpartition(".")[0] for each in re.findall(r"\w+(?:\.\w+)+", signature)}
        self._source: bytes | None = None
        if "<" not in function.__qualname__ + signature:  # lambdas and closures have no name
            with suppress(OSError):
                self._source = _source_digest({function.__module__} | named & sys.modules.keys())
        identity = (
            (function.__code__.co_filename, function.__qualname__, signature),
            (TARGET.triple, TARGET.cpu, sorted(TARGET.features), CORE),
            (sys.version, numba.__version__, llvmlite.__version__, DATA_OFFSET),
            [getattr(numba.config, flag) for flag in _NUMBA_FLAGS],
        )
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        self._path = cache_folder() / "kernels" / f"{function.__name__}-{key}"

    def read(self) -> Any:
        """What was written here from today's source, or None."""
        if self._source is not None:
            with suppress(OSError):
                content = self._path.read_bytes()
                if content[:32] == hashlib.sha256(self._source + content[32:]).digest():
                    return marshal.loads(content[32:])
        return None

    def write(self, dumped: Any) -> None:
        if self._source is not None:
            body = marshal.dumps(dumped)
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._path, hashlib.sha256(self._source + body).digest() + body)
