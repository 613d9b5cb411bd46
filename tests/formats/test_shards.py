"""A checkpoint of several files loads whole, or not at all."""

import json
import shutil

import numpy as np
import pytest

import cpukernels as ck
from tests.formats.writing import assert_same_weights, write_gguf, write_shards

WEIGHTS = {name: np.full(2, i, "f4") for i, name in enumerate("abc")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_are_found_by_their_index_their_folder_or_any_of_them(tmp_path, encoding):
    weights, index, path = write_shards(tmp_path)
    path.write_text(json.dumps(index, indent=2), encoding, newline="\r\n")
    for loaded in map(ck.load_weights, (tmp_path, *tmp_path.iterdir())):
        assert_same_weights(loaded, weights)
        assert loaded.metadata == {"format": "pt", "total_size": 17}


@pytest.mark.parametrize(
    ("homes", "error", "message"),
    [
        ({"a": "gone.safetensors"}, FileNotFoundError, "shard 'gone.safetensors' is missing"),
        ({"a": "../x.safetensors"}, ValueError, "outside its folder"),
        ({"a": "model-00002-of-00002.safetensors"}, ValueError, "tensor 'a' .* lacks it"),
        ({}, ValueError, "weight_map"),
        ({"a": 1}, ValueError, "weight_map"),
    ],
)
def test_a_bad_index_is_named(tmp_path, homes, error, message):
    path = write_shards(tmp_path)[2]
    path.write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(error, match=f"index.json: .*{message}"):
        ck.load_weights(path)


def test_a_tensor_that_the_index_leaves_out_is_loaded_too(tmp_path):
    weights, index, path = write_shards(tmp_path)
    path.write_text(json.dumps(index))
    weights["new"] = np.ones(1)
    ck.save_weights(tmp_path / index["weight_map"]["a"], {x: weights[x] for x in ("a", "new")})
    assert_same_weights(ck.load_weights(tmp_path), weights)


def split(folder, suffix, weights=WEIGHTS, pattern="m-{:05}-of-00003"):
    """A shard for each tensor, and no index."""
    folder.mkdir(exist_ok=True)
    if suffix == "gguf":
        write_gguf(folder / "m.gguf", weights, split_max_tensors=1)
    else:
        for i, (name, x) in enumerate(weights.items(), 1):
            ck.save_weights(folder / f"{pattern.format(i)}.safetensors", {name: x})
    return sorted(folder.glob(f"*.{suffix}"))


def assert_refused(paths, message):
    for path in paths:
        with pytest.raises((ValueError, FileNotFoundError), match=f"load_weights: .*{message}"):
            ck.load_weights(path)


each_format = pytest.mark.parametrize("suffix", ["gguf", "safetensors"])


@pytest.mark.parametrize(
    ("suffix", "pattern"),
    [
        ("gguf", None),
        ("safetensors", "m-{:05}-of-000003"),
        ("safetensors", "m-{}-of-3"),
        ("safetensors", "m.safetensors-{:05}-of-00003.fp16"),
    ],
)
def test_any_shard_stands_for_all(tmp_path, suffix, pattern):
    for path in (tmp_path, *split(tmp_path, suffix, pattern=pattern)):
        assert_same_weights(ck.load_weights(path), WEIGHTS)


@each_format
@pytest.mark.parametrize("gone", range(3))
def test_a_missing_shard_is_named(tmp_path, suffix, gone):
    shards = split(tmp_path, suffix)
    (path := shards.pop(gone)).unlink()
    assert_refused([tmp_path, *shards], f"{path.name}' is missing")


@each_format
def test_a_renamed_shard(tmp_path, suffix):
    first, second, _ = split(tmp_path, suffix)
    copy = second.rename(second.with_stem(f"{second.stem} (1)"))
    assert_refused([first, copy], "is missing")
    assert_refused([tmp_path], "several checkpoints")
    assert_refused([copy.rename(tmp_path / f"m-00004-of-00003.{suffix}")], "one shard too many")


@each_format
def test_a_shard_in_the_place_of_another(tmp_path, suffix):
    first, second, third = split(tmp_path, suffix)
    shutil.copyfile(second, third)
    assert_refused([tmp_path, first], "split.no is 1" if suffix == "gguf" else "'b' is in both")


def test_gguf_shards_are_known_by_their_headers(tmp_path):
    first, second, third = split(tmp_path, "gguf")
    lone = shutil.copyfile(second, tmp_path / "whole.gguf")
    assert_refused([lone], "it is shard 2 of 3; .*NAME-00002-of-00003.gguf")
    for i, shard in enumerate((first, second), 1):
        short = shutil.copyfile(shard, tmp_path / f"short-0000{i}-of-00002.gguf")
    assert_refused([short], "split.count is 3, but its name needs 2")
    write_gguf(third, {"c": WEIGHTS["c"]})
    assert_refused([first], f"{third.name}: .*a whole model")
    write_gguf(tmp_path / "other.gguf", dict.fromkeys("uvwxyz", WEIGHTS["a"]), split_max_tensors=2)
    (tmp_path / "other-00003-of-00003.gguf").replace(third)
    assert_refused([first], "3 tensors, but the shards hold 4")


def test_gguf_shards_saved_as_one_file_are_whole(tmp_path):
    loaded = ck.load_weights(split(tmp_path, "gguf")[0])
    ck.save_weights(tmp_path / "one.safetensors", loaded)
    assert_same_weights(ck.load_weights(tmp_path / "one.safetensors"), WEIGHTS)


@pytest.mark.parametrize("old", ["indexed", "gguf", "safetensors"])
@pytest.mark.parametrize("name", ["model.safetensors", "model.GGUF"])
def test_a_folder_with_two_checkpoints_is_refused(tmp_path, old, name):
    if old == "indexed":
        _, index, path = write_shards(tmp_path)
        path.write_text(json.dumps(index))
    else:
        split(tmp_path, old)
    (write_gguf if "GGUF" in name else ck.save_weights)(tmp_path / name, WEIGHTS)
    assert_refused([tmp_path], f"several checkpoints; .*{name}")
    assert_same_weights(ck.load_weights(tmp_path / name), WEIGHTS)
