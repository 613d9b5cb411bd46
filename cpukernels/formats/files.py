"""What the readers of checkpoint files share."""

import hashlib
import importlib
import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpukernels.files import open_replaceable
from cpukernels.formats.quantized import Quantized
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.dtypes import dtype_named

Tensor = Array | Quantized
LARGEST_HEADER = 100 << 20  # bytes of JSON, about as safetensors allows
_PIECE = 16 << 20  # bytes hashed at a time


class Contents(NamedTuple):
    """Tensors, each as a function that makes it, the metadata, and the files that hold them."""

    tensors: dict[str, Callable[[], Tensor]]
    metadata: dict[str, Any]
    files: list["MappedFile"]
    is_ours: bool = False  # whether `save_weights` wrote them, so that they must load as they were


class Stamp(NamedTuple):
    """What the file system says of a file. While this stays the same, so do the contents."""

    device: int
    inode: int
    size: int
    written: int
    changed: int  # unlike `written`, it cannot be set back, and permissions and links move it too


def stamp_of(facts: os.stat_result) -> Stamp:
    """The fields of a `stat` that identify a file's contents."""
    return Stamp(facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)


def fault(path: Path, what: str) -> ValueError:
    """The error for a file that cannot be used."""
    return ValueError(f"load_weights: {path}: {what}")


@contextmanager
def making(path: Path, name: str) -> Iterator[None]:
    """Name the file and the tensor in an error that its bytes cause."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise fault(path, f"tensor {name!r}: {error}") from None


def extra(op: str, package: str) -> Any:
    """Import an optional package."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"{op}: this needs {package}, from the extra `weights`") from error


class MappedFile:
    """A read-only mapping. It holds one file descriptor, however many tensors are in use.

    It keeps its contents when the file is replaced or deleted, but not when it is written to.
    """

    def __init__(self, path: Path) -> None:
        with open(path, "rb", opener=open_replaceable) as file:
            self.path, self._opened = path, stamp_of(os.fstat(file.fileno()))
            if not self._opened.size:
                raise fault(path, "it is empty")
            self.bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def stamp(self) -> Stamp | None:
        """The file's stamp, or None if its path no longer leads to it."""
        try:
            now = stamp_of(self.path.stat())
        except OSError:
            return None
        if (now.device, now.inode) != (self._opened.device, self._opened.inode):
            return None
        if (now.size, now.written) != (self._opened.size, self._opened.written):
            raise fault(self.path, "it was changed in place since it was loaded; load it again")
        return now

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the contents."""
        digest, size = hashlib.sha256(), len(self.bytes)
        for start in range(0, size, _PIECE):
            digest.update(self.view(start, min(_PIECE, size - start)).data)
        return digest.hexdigest()

    def view(self, start: int, nbytes: int) -> Array:
        """Bytes of the file. Their pages leave this process once the last view of them is gone.

        A model that packs one tensor after another thus never holds more than one of them twice.
        """
        self.stamp()
        array = np.frombuffer(self.bytes, np.uint8, nbytes, start)
        if nbytes and hasattr(mmap, "MADV_DONTNEED"):
            before = start % mmap.PAGESIZE
            pages = mmap.MADV_DONTNEED, start - before, nbytes + before
            weakref.finalize(array, self.bytes.madvise, *pages).atexit = False
        return array

    def check_end(self, end: int) -> None:
        """Raise unless the file has this many bytes."""
        if end > len(self.bytes):
            raise ValueError(f"it ends at byte {len(self.bytes):,}, before byte {end:,}")

    def array(self, name: str, dtype: str, shape: list[int], start: int) -> Array:
        """A tensor that is not quantised."""
        element = dtype_named(dtype)
        flat = self.view(start, math.prod(shape) * element.itemsize).view(element)
        try:
            return flat.reshape(shape)
        except ValueError as error:
            raise fault(self.path, f"tensor {name!r} has a shape that no array can have") from error
