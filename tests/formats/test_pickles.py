"""Copies and pickles give the values of their original, or refuse."""

import copy
import io
import json
import os
import pickle
import shutil
import sys

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.formats import pickles
from tests.formats.writing import assert_same_weights, write_shards

OLD = {"w": np.zeros(4096), "q": ck.Quantized.from_blocks(bytes(34), "q8_0", (1, 32))}
NEW = OLD | {"w": np.r_[np.zeros(4095), 1]}
POSIX = pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be changed there")


@pytest.fixture
def path(tmp_path):
    ck.save_weights(tmp_path / "m.safetensors", OLD, metadata={"k": "v"})
    return tmp_path / "m.safetensors"


def repickled(x):
    return pickle.loads(pickle.dumps(x))


@pytest.mark.parametrize(
    "change", [pytest.param(os.remove, marks=POSIX), lambda path: ck.save_weights(path, NEW)]
)
@pytest.mark.parametrize("twin_of", [copy.copy, copy.deepcopy, repickled])
def test_a_twin_has_the_old_values_after_the_file_is_gone(path, change, twin_of):
    loaded = ck.load_weights(path)
    change(path)
    twin = twin_of(twin_of(loaded))
    assert_same_weights(twin, OLD)
    assert (type(twin), twin.metadata) == (ck.Weights, {"k": "v"})


def test_a_pickle_is_small_and_loads_only_while_the_contents_are_the_same(path):
    pickled, before = pickle.dumps(ck.load_weights(path)), path.stat()
    assert len(pickled) < 1000
    assert_same_weights(pickle.loads(pickled), OLD)
    shutil.copyfile(path, path.with_name("copy")).replace(path)  # as on another machine
    assert_same_weights(pickle.loads(pickled), OLD)
    ck.save_weights(path, NEW, metadata={"k": "v"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ValueError, match=r"m\.safetensors: it has changed since"):
        pickle.loads(pickled)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"m\.safetensors"):
        pickle.loads(pickled)


def test_a_pickle_notices_one_changed_shard(tmp_path):
    weights, index, path = write_shards(tmp_path)
    path.write_text(json.dumps(index))
    pickled = pickle.dumps(ck.load_weights(tmp_path))
    assert_same_weights(pickle.loads(pickled), weights)
    ck.save_weights(tmp_path / index["weight_map"]["b"], {"b": np.ones(1)})
    with pytest.raises(ValueError, match="has changed since"):
        pickle.loads(pickled)


@POSIX
def test_a_file_that_was_overwritten_in_place_is_not_read(path):
    loaded = ck.load_weights(path)
    path.write_bytes(b"shorter than the mapping")
    for use in (dict, pickle.dumps):
        with pytest.raises(ValueError, match="changed in place"):
            use(loaded)


def test_pickles_name_only_what_is_public_and_carry_a_version(path, monkeypatch):
    class Public(pickle.Unpickler):
        def find_class(self, module, name):
            assert "cpukernels" not in module or (module == "cpukernels" and name in ck.__all__)
            return super().find_class(module, name)

    packed = ck.pack_linear(np.ones((2, 2), "f4")), ck.pack_linear(OLD["q"])
    for x in (OLD["q"], *packed, ck.pack_conv(np.ones((1, 1, 1))), ck.load_weights(path)):
        assert type(Public(io.BytesIO(pickle.dumps(x))).load()) is type(x)
        with monkeypatch.context() as later_release:
            later_release.setattr(pickles, "VERSION", 2)
            pickled = pickle.dumps(x)
        with pytest.raises(ValueError, match="version 2, not 1; upgrade"):
            pickle.loads(pickled)
