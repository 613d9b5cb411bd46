"""Stored tunings: a folder of small layout files, each named by a hash of the call that it is for.

Files appear by an atomic rename and there is no index, so any number of processes may tune at once.
A process lists the folder once, and reads a file only when its operator's plans need it.
"""

import functools
import hashlib
import json
import os
import warnings
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from cpukernels.dispatch.layouts import Layout, layout_text, load_layout
from cpukernels.dispatch.signature import Signature
from cpukernels.files import write_atomically
from cpukernels.jit.interrupts import uninterrupted
from cpukernels.runtime.machine import machine

Key = dict[str, Any]


class Tuning(NamedTuple):
    """What to use in place of the cost model's choice."""

    algo: str
    layout: Layout


def key_for(op: str, signature: Signature) -> Key:
    """A tuning's key: all that a timing depends on."""
    return {"op": op, "cpu": machine().cpu, "isa": machine().isa, **signature}


def file_name(key: Key) -> str:
    """Part of the format: a later release must find the same name."""
    canonical = json.dumps(key, sort_keys=True, separators=(",", ":"))
    return f"{key['op']}-{hashlib.sha256(canonical.encode()).hexdigest()[:16]}.toml"


class Store:
    """A folder of tunings, as it was when first used, with this process's own changes."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._unread = folder, set[str]()
        with suppress(OSError):
            self._unread.update(os.listdir(folder))
        self.ops = {name.partition("-")[0] for name in self._unread}  # those that may have tunings
        self._read: dict[str, Tuning | None] = {}
        self._keys: dict[str, Key] = {}

    def tuned_arguments(self, op: str) -> list[dict[str, Any]]:
        """The "arguments" in the key of each of an operator's tunings."""
        for name in [*self._unread]:
            if name.startswith(f"{op}-") and name not in self._keys:
                self._keys[name] = uninterrupted(_key_in, self.folder / name)
        return [key["arguments"] for _, key in sorted(self._keys.items()) if key.get("op") == op]

    def find(self, key: Key, algorithms: Container[str]) -> Tuning | None:
        """A damaged file counts as absent, after one warning."""
        name = file_name(key)
        if name in self._unread and (error := uninterrupted(self._try_reading, key, algorithms)):
            advice = "the defaults apply; tune again, or delete the file"
            warnings.warn(f"cpukernels: {error}; {advice}", RuntimeWarning, stacklevel=2)
        return self._read.get(name)

    def _try_reading(self, key: Key, algorithms: Container[str]) -> Exception | None:
        """Read a tuning once, and return what is wrong with it."""
        name = file_name(key)
        try:
            self._read[name], self._keys[name] = _load(self.folder / name, key, algorithms), key
        except FileNotFoundError:  # another process has found the default to be best
            pass
        except (OSError, ValueError) as error:
            return error
        finally:
            self._unread.discard(name)
        return None

    def keep(self, key: Key, tuning: Tuning, timings: Mapping[str, Any]) -> Path:
        """Write a tuning, with what was measured for those who read the file."""
        name, tuned = file_name(key), {"algo": tuning.algo, **timings, "key": key}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / name, layout_text(tuning.layout, tuned).encode())
        self._read[name], self._keys[name] = tuning, key
        self._unread.discard(name)
        self.ops.add(key["op"])
        return self.folder / name

    def drop(self, key: Key) -> None:
        name = file_name(key)
        with suppress(FileNotFoundError, NotADirectoryError):
            (self.folder / name).unlink()
        self._read.pop(name, None)
        self._keys.pop(name, None)
        self._unread.discard(name)


def _key_in(path: Path) -> Key:
    """The key that a file is named for. A damaged file has an empty one."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        key = load_layout(path).tuned["key"]
        if file_name(key) == path.name and isinstance(key["arguments"], dict):
            return key
    return {}


def _load(path: Path, key: Key, algorithms: Container[str]) -> Tuning:
    layout = load_layout(path)
    algo = layout.tuned.get("algo")
    if layout.tuned.get("key") != key:
        raise ValueError(f"tuning {path}: [tuned.key] is not that of the call that it is named for")
    if not isinstance(algo, str) or algo not in algorithms:
        raise ValueError(f"tuning {path}: tuned.algo is no algorithm of {key['op']}")
    return Tuning(algo, layout)


@functools.cache
def _store_in(chosen: str) -> Store:
    usual = platformdirs.user_data_path("cpukernels") / "tunings"
    return uninterrupted(Store, Path(chosen).expanduser().absolute() if chosen else usual)


def store() -> Store:
    """The tunings in `CPUKERNELS_TUNING_DIR`, or else in the user's data folder.

    A cache may be deleted.
    """
    return _store_in(os.environ.get("CPUKERNELS_TUNING_DIR", ""))
