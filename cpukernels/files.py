"""Replacing a file, so that a failed or killed write leaves the old one."""

import ctypes
import errno
import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a draft to write, which takes the place of `path` if the block ends without an error.

    As with `open`, a link is followed, a file keeps its permissions, a read-only one is refused,
    and a pipe or a device is written to.
    """
    given = Path(path).expanduser()
    if given.exists() and not given.is_file():
        with given.open("wb") as stream, tempfile.TemporaryDirectory() as spare:
            yield (draft := Path(spare, "draft"))
            with draft.open("rb") as file:
                shutil.copyfileobj(file, stream)
        return
    target = Path(os.path.realpath(given))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "Its folder does not exist", str(given))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(given))
    # Not `mkdtemp`. On Windows it retries without end where it may not write, and a file made in
    # its folder would stay closed to other users.
    folder = _hidden_beside(target)
    folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
    try:
        draft = folder / target.name
        draft.touch()  # to learn the permissions that a new file gets
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        _replace(draft, target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _hidden_beside(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(8)}")


def _replace(draft: Path, target: Path) -> None:
    """Windows cannot replace a mapped file, but can rename it and delete it on its last close."""
    try:
        draft.replace(target)
    except PermissionError:
        if sys.platform == "win32":
            aside = target.rename(_hidden_beside(target))
            try:
                draft.replace(target)
            except BaseException:
                aside.replace(target)
                raise
            with suppress(OSError):
                os.close(os.open(aside, os.O_TEMPORARY))
        else:
            raise


def open_replaceable(path: str | os.PathLike[str], flags: int) -> int:
    """An `opener` for reading that lets the file be replaced meanwhile, even on Windows."""
    if sys.platform == "win32":
        import msvcrt

        create = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
        create.restype = ctypes.c_ssize_t
        read, share_all, existing = ctypes.c_uint32(0x80000000), 7, 3
        if (handle := create(os.fspath(path), read, share_all, None, existing, 0, None)) == -1:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code), os.fspath(path), code)
        return msvcrt.open_osfhandle(handle, flags)
    return os.open(path, flags)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file through `replacing`. Readers see the old file or the new one."""
    with replacing(path) as draft:
        draft.write_bytes(content)
