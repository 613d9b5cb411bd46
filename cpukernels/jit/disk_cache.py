"""Compiled kernels on disk: those that came with the wheel, and those in the user's cache.

A file's name holds a digest of all that decides its code: source, signature, level of instructions
and compiler. No path is among these, so one entry serves every environment. The file is
`sha256(name + body) + body`, and is replaced if it fails that check. Files appear by an atomic
rename and there is no index, so any number of processes may compile at once. If the folder cannot
be written, nothing is kept.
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
from cpukernels.jit.core import CORE, LLVM_TUNING
from cpukernels.jit.target import TARGET
from cpukernels.jit.types import DATA_OFFSET

_STARTED = time.time()
_IMPORT = re.compile(r"^\s*(?:from ([\w.]+) import (\([^)]*\)|.*)|import ([\w.]+))", re.MULTILINE)
_NUMBA_FLAGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT", "BOUNDSCHECK")
_PRECOMPILED = Path(__file__).parent.parent / "precompiled"  # only a wheel has this folder
_ENTRY_NAME = re.compile(r".+-[0-9a-f]{32}\.cpukernel")


def _size_limit() -> int:
    text = os.environ.get("CPUKERNELS_CACHE_MIB", "").strip() or "512"
    if not text.isdecimal():
        raise ValueError(f"CPUKERNELS_CACHE_MIB must be a whole number, got {text!r}")
    return int(text) << 20


_SIZE_LIMIT = _size_limit()
_room = 0  # bytes that this process may write before it measures the cache again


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


# The triple without its vendor and the system's version, which change no code.
_PLATFORM = re.sub(r"-\w+-([a-z]+)[\d.]*", r"-\1", TARGET.triple, count=1).replace(
    "arm64", "aarch64"
)
_COMPILER = (
    (_PLATFORM, TARGET.level, TARGET.cache_line, TARGET.page),
    (numba.__version__, llvmlite.__version__, CORE, LLVM_TUNING),
    # The binary interfaces of Python and NumPy. The offset differs in a free-threaded Python.
    (sys.implementation.cache_tag, getattr(sys, "abiflags", ""), DATA_OFFSET),
)


def _trim(folder: Path, size: int) -> None:
    """Delete the entries used longest ago, until the rest have at most `size` bytes.

    Another process may be doing the same, or be about to read one: it then compiles that again.
    """
    entries = []
    with os.scandir(folder) as files:
        for file in files:
            with suppress(OSError):
                if _ENTRY_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    entries.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
    for _, nbytes, path in sorted(entries, reverse=True):
        size -= nbytes
        if size < 0:
            with suppress(OSError):
                os.unlink(path)


def _sealed(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest() + body


def export(folder: Path, change: Callable[[Any], Any]) -> None:
    """Copy the user's cache to a folder, with a change to what each entry holds."""
    for path in (cache_folder() / "kernels").glob("*.cpukernel"):
        body = marshal.dumps(change(marshal.loads(path.read_bytes()[32:])))
        (folder / path.name).write_bytes(_sealed(path.name, body))


class Entry:
    """The place of one compiled function. One whose source is unknown has none."""

    def __init__(self, function: Callable[..., Any], signature: str) -> None:
        self._folder, self._name = cache_folder() / "kernels", ""
        if "<" in function.__qualname__ + signature:  # lambdas and closures have no name
            return
        # A function that comes as a compile-time argument is part of the source too.
        named = {each.rpartition(".")[0] for each in re.findall(r"\w+(?:\.\w+)+", signature)}
        with suppress(OSError):
            identity = (
                _source_digest({function.__module__} | named & sys.modules.keys()),
                (function.__module__, function.__qualname__, signature),
                (_COMPILER, [getattr(numba.config, flag) for flag in _NUMBA_FLAGS]),
            )
            key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
            self._name = f"{function.__name__}-{key}.cpukernel"

    def read(self) -> Any:
        """What was written here, or None."""
        for folder in (_PRECOMPILED, self._folder) if self._name else ():
            with suppress(OSError):
                content = (folder / self._name).read_bytes()
                if content == _sealed(self._name, content[32:]):
                    if folder is self._folder:
                        with suppress(OSError):  # a cache may be read-only
                            os.utime(folder / self._name)  # `_trim` takes this for the last use
                    return marshal.loads(content[32:])
        return None

    def write(self, dumped: Any) -> None:
        """Keep this. Listing the cache is slow, so it is trimmed by a sixteenth at a time."""
        global _room
        if not self._name:
            return
        content = _sealed(self._name, marshal.dumps(dumped))
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / self._name, content)
            _room -= len(content)
            if _room < 0:
                _room = _SIZE_LIMIT // 16
                _trim(self._folder, _SIZE_LIMIT - _room)
