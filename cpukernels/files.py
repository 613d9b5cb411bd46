"""Replacing a file, so that a failed or killed write leaves the old one."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a draft to write, which takes the place of `path` if the block ends without an error.

    As with `open`, a link is followed, a file keeps its permissions, a read-only one is refused,
    and a pipe or a device is written to.
    """
    given = Path(path).expanduser()
    if given.exists() and not given.is_file():
        with given.open("wb") as stream, tempfile.TemporaryDirectory() as folder:
            yield (draft := Path(folder, "draft"))
            with draft.open("rb") as file:
                shutil.copyfileobj(file, stream)
        return
    target = Path(os.path.realpath(given))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "Its folder does not exist", str(given))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(given))
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as folder:
        draft = Path(folder, target.name)
        draft.touch()  # to learn the permissions that a new file gets
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(target)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file through `replacing`. Readers see the old file or the new one."""
    with replacing(path) as draft:
        draft.write_bytes(content)
