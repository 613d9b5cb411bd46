"""What saving does to the file that was there."""

import os
import stat
import sys

import numpy as np
import pytest

import cpukernels as ck

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes and pipes")


def save_trace(path):
    with ck.profile() as profile:
        pass
    profile.save_trace(path)


def save_weights(path):
    ck.save_weights(path, {"w": np.ones(3)})


pytestmark = pytest.mark.parametrize("save", [save_trace, save_weights])


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_bytes(b"old")
    return tmp_path / "old"


@POSIX
def test_a_write_that_fails_halfway_leaves_the_old_file(save, old):
    import resource

    save(old.with_name("new"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save(old)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (old.read_bytes(), sorted(os.listdir(old.parent))) == (b"old", ["new", "old"])


@POSIX
def test_a_link_and_the_permissions_stay(save, old):
    save(new := old.with_name("new"))
    assert new.stat().st_mode == old.stat().st_mode
    old.chmod(0o640)
    (link := old.with_name("link")).symlink_to(old.name)
    save(link)
    assert link.is_symlink()
    assert (old.read_bytes(), stat.S_IMODE(old.stat().st_mode)) == (new.read_bytes(), 0o640)


def test_a_read_only_file_is_refused(save, old):
    old.chmod(0o444)
    if os.access(old, os.W_OK):
        pytest.skip("this user may write any file")
    with pytest.raises(PermissionError, match=r"read-only.*old"):
        save(old)
    assert old.read_bytes() == b"old"


@POSIX
def test_a_pipe_is_written_to(save, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    save(tmp_path / "file")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save(pipe)
        assert reader.read() == (tmp_path / "file").read_bytes()
    assert pipe.is_fifo()


def test_a_missing_folder_is_named(save, tmp_path):
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        save(tmp_path / "absent" / "file")


def test_a_folder_that_denies_writing_is_tried_once(save, old, monkeypatch):
    """On Windows such a folder passes `os.access`, which makes `mkdtemp` try two billion names."""
    tried = []

    def deny(path, *_):
        tried.append(path)
        assert len(tried) == 1
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(os, "mkdir", deny)
    with pytest.raises(PermissionError):
        save(old)
    assert old.read_bytes() == b"old"
