import gc
import io
import json
import os
import pickle
import struct
import sys
import zipfile

import gguf
import numpy as np
import psutil
import pytest
import safetensors.numpy

import cpukernels as ck
from cpukernels.formats.safetensors_file import DTYPES
from cpukernels.testing.strategies import random_values
from tests.formats.writing import METADATA, assert_same_weights, write_gguf, write_shards
from tests.ops.quantize.weights import AFFINE, BLOCK, gguf_type, random_quantized


def test_what_is_saved_loads_back_identically(tmp_path):
    weights = {name: np.arange(1, 7).reshape(2, 3).astype(name) for name in DTYPES.values()}
    weights |= {f"{format} 字": random_quantized((3, 256), format) for format in BLOCK}
    for i, options in enumerate([{}, {"axis": 0}, {"block": 4}]):
        weights |= {f"{x}.{i}": random_quantized((3, 9), x, **options) for x in AFFINE}
    weights |= {"int8.0.scale": np.array(1.5), "empty": np.ones((0, 2)), "t": weights["int8"].T}
    path = tmp_path / "model.safetensors"
    ck.save_weights(path, weights, metadata={"note": "ü"})
    loaded = ck.load_weights(str(path))
    assert_same_weights(loaded, weights)
    assert loaded.metadata == {"note": "ü"}
    ck.save_weights(path, loaded)  # over the file that it maps
    assert_same_weights(pickle.loads(pickle.dumps(loaded)), weights)
    assert_same_weights(loaded, weights)
    del loaded  # Windows keeps the old file for as long as it is mapped
    gc.collect()
    assert os.listdir(tmp_path) == [path.name]


def write_by_hand(path, manifest, **tensors):
    safetensors.numpy.save_file(tensors, path, {"cpukernels": json.dumps(manifest)})
    return path


def test_version_1_is_read_for_good(tmp_path):
    """Never change this test: files like this one exist."""
    entries = {
        "a": {"format": "int4", "shape": [1, 3], "axis": 1, "block": 2}
        | {"scale": "s", "zero_point": "z", "added later": 0},
        "b": {"format": "q8_0", "shape": [32], "axis": None, "block": None}
        | {"scale": None, "zero_point": None},
    }
    path = write_by_hand(
        tmp_path / "old.safetensors",
        {"version": 1, "quantized": entries},
        a=np.uint8([[0xE1, 0x07]]),
        s=np.float32([[0.5, 2]]),
        z=np.int8([[1, -1]]),
        b=np.uint8([0, 0x40, *range(32)]),
    )
    loaded = {name: ck.dequantize(q).tolist() for name, q in ck.load_weights(path).items()}
    assert loaded == {"a": [[0, -1.5, 16]], "b": list(range(0, 64, 2))}


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"version": 2}, "format version 2, not 1; upgrade"),
        ([], "metadata 'cpukernels'"),
        ({"version": 1, "quantized": {"gone": {}}}, "gone"),
        ({"version": 1, "quantized": {"w": {"format": "q8_0", "shape": [64]}}}, "'w'.*needs 68"),
        ({"version": 1, "quantized": {"w": {"format": "q9_9", "shape": [32]}}}, "'w'.*q9_9"),
    ],
)
def test_a_manifest_that_does_not_fit_is_named(tmp_path, manifest, message):
    path = write_by_hand(tmp_path / "bad.safetensors", manifest, w=np.zeros(34, "u1"))
    with pytest.raises(ValueError, match=f"bad.safetensors: .*{message}"):
        dict(ck.load_weights(path))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, weights = tmp_path / "model.safetensors", {"w": np.ones(3)}
    ck.save_weights(path, weights)
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    for bad, message in [({"w": ["a"]}, "'w' has dtype"), ({1: [1]}, "name"), ([], "mapping")]:
        with pytest.raises(TypeError, match=f"save_weights: .*{message}"):
            ck.save_weights(path, bad)

    def fill_the_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        ck.save_weights(path, {"w": np.zeros(3)})
    assert_same_weights(ck.load_weights(path), weights)
    assert sorted(os.listdir(tmp_path)) == [path.name, "plain"]


@pytest.mark.parametrize("split", [0, 5])
def test_gguf_with_a_type_for_each_tensor(tmp_path, split):
    weights = {x: random_quantized((2, 3, 256), x) for x in BLOCK if x != "mxfp8"}
    weights |= {x: random_values((3, 5), x) for x in ("float32", "float16", "bfloat16", "int32")}
    write_gguf(tmp_path / "model.gguf", weights, split_max_tensors=split)
    loaded = ck.load_weights(tmp_path)
    assert_same_weights(loaded, weights)
    expected = METADATA | {"general.architecture": "llama", "llama.block_count": 2}
    assert {key: loaded.metadata[key] for key in expected} == expected


@pytest.mark.parametrize(
    "kind",
    ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "NVFP4"],
)
def test_a_type_without_a_kernel_is_decoded_by_gguf_and_says_so(tmp_path, kind):
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf_type(kind)]
    blocks = random_values((3, 2 * nbytes), "u1") & 0x3B  # no scale is NaN
    loaded = ck.load_weights(write_gguf(tmp_path / "model.gguf", {"w": blocks}, raw=kind))
    with pytest.warns(UserWarning, match=f"{kind} has no kernel here.*gguf package") as said:
        w = loaded["w"]
    assert (w.shape, w.flags.writeable, said[0].filename) == ((3, 2 * size), False, __file__)
    np.testing.assert_array_equal(w, gguf.dequantize(blocks, gguf_type(kind)))


def test_an_unsupported_tensor_is_named_and_the_others_load(tmp_path):
    weights = {"odd": np.zeros((1, 292), "u1"), "w": np.ones(2, "f4")}
    loaded = ck.load_weights(write_gguf(tmp_path / "model.gguf", weights))
    assert "odd" in loaded
    assert loaded["w"].tolist() == [1, 1]
    with pytest.raises(
        ValueError, match=r"model\.gguf: tensor 'odd' has the unsupported type Q8_K"
    ):
        loaded["odd"]
    with pytest.raises(KeyError, match="no tensor 'absent'"):
        loaded["absent"]


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_every_truncation_and_a_git_lfs_pointer_are_named(tmp_path, name):
    weights = {"w": random_quantized((16, 32), "q4_0")}
    (write_gguf if name.endswith("gguf") else ck.save_weights)(tmp_path / name, weights)
    whole = (tmp_path / name).read_bytes()
    for length in range(0, len(whole), 3):
        (path := tmp_path / f"{length}-{name}").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"load_weights: .*{path.name}: it "):
            ck.load_weights(path)
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 269060552\n")
    with pytest.raises(ValueError, match=f"{name}: it is a Git LFS pointer"):
        ck.load_weights(tmp_path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count mapped pages differently")
def test_a_tensor_takes_memory_only_while_it_is_in_use(tmp_path):
    ck.save_weights(tmp_path / "big.safetensors", {"w": np.ones(64 << 20, "u1")})
    process = psutil.Process()
    before = process.memory_info().rss
    loaded = ck.load_weights(tmp_path)
    view = loaded["w"][::4096]
    assert process.memory_info().rss - before < 16 << 20
    assert view.all()
    assert process.memory_info().rss - before > 48 << 20
    del view
    assert process.memory_info().rss - before < 16 << 20


def gguf_by_hand(path, tensors, fields=(), version=3, alignment=32):
    """Tensors are (name, shape, type, bytes), and fields (key, type, bytes)."""
    head, body = struct.pack("<4sIQQ", b"GGUF", version, len(tensors), len(fields)), b""
    for key, kind, raw in fields:
        head += counted(key) + struct.pack("<I", kind) + raw
    for name, shape, kind, raw in tensors:
        body += bytes(-len(body) % alignment)
        head += counted(name)
        head += struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, len(body))
        body += raw
    path.write_bytes(head + bytes(-len(head) % alignment) + body)
    return path


def counted(raw):
    return struct.pack("<Q", len(raw)) + raw


SOUND = b"w", (2,), 0, np.float32([1, 2]).tobytes()


@pytest.mark.parametrize(
    ("shape", "kind", "nbytes", "message"),
    [
        ((64,), 1000, 18, "unsupported type number 1000"),
        ((32,), 4, 10, "unsupported type number 4"),  # withdrawn from ggml
        ((32,), 9, 36, "unsupported type Q8_1"),
        ((), 8, 34, "blocks of 32"),
        ((2, 16), 8, 34, "blocks of 32"),
        ((0, 1 << 63), 0, 0, "shape that no array can have"),
    ],
)
def test_one_odd_gguf_tensor_does_not_lock_out_the_others(tmp_path, shape, kind, nbytes, message):
    path = gguf_by_hand(tmp_path / "m.gguf", [SOUND, (b"odd", shape, kind, bytes(nbytes))])
    loaded = ck.load_weights(path)
    assert (list(loaded), loaded["w"].tolist()) == (["w", "odd"], [1, 2])
    with pytest.raises(ValueError, match=f"m.gguf: tensor 'odd'.*{message}"):
        loaded["odd"]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1, 1, 1, 2)])
def test_gguf_tensors_without_axes_or_values(tmp_path, shape):
    kinds = {"float32": 0, "float16": 1, "int8": 24, "int64": 27, "float64": 28, "bfloat16": 30}
    weights = {dtype: np.full(shape, 3, dtype) for dtype in kinds}
    tensors = [(k.encode(), shape, kinds[k], x.tobytes()) for k, x in weights.items()]
    assert_same_weights(ck.load_weights(gguf_by_hand(tmp_path / "m.gguf", tensors)), weights)


def test_odd_gguf_metadata_is_kept_by_loading_and_by_saving(tmp_path):
    fields = [
        (b"general.name", 8, counted(b"caf\xe9\0")),
        (b"\xff", 8, counted(b"")),
        (b"GGUF.version", 7, b"\1"),
        (b"general.alignment", 4, struct.pack("<I", 256)),
        (b"none", 9, struct.pack("<IQ", 8, 0)),
        (b"limit", 6, struct.pack("<f", -np.inf)),
        (b"large", 10, struct.pack("<Q", 2**64 - 1)),
    ]
    expected = {"general.name": "caf\udce9\0", "\udcff": "", "GGUF.version": True}
    expected |= {"general.alignment": 256, "none": [], "limit": -np.inf, "large": 2**64 - 1}
    loaded = ck.load_weights(gguf_by_hand(tmp_path / "m.gguf", [SOUND], fields, 2, 256))
    ck.save_weights(tmp_path / "m.safetensors", loaded)
    for each in (loaded, ck.load_weights(tmp_path / "m.safetensors")):
        assert (each.metadata, each["w"].tolist()) == (expected, [1, 2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 1}, "GGUF version 1, expected 2 or 3"),
        ({"version": 3 << 24}, "other byte order"),
        ({"tensors": [SOUND, SOUND]}, "'w' stands twice"),
        ({"fields": [(b"k", 13, bytes(64))]}, "unknown type 13"),
        ({"fields": [(b"k", 9, struct.pack("<IQ", 8, 1 << 60))]}, "ends at byte"),
        ({"fields": [(b"k", 9, struct.pack("<IQ", 9, 1) * 5000)]}, "damaged"),
        ({"fields": [(b"general.alignment", 4, bytes(4))]}, "power of two, got 0"),
    ],
)
def test_a_bad_gguf_header_is_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=f"m.gguf: .*{message}"):
        ck.load_weights(gguf_by_hand(tmp_path / "m.gguf", **{"tensors": [SOUND]} | changes))


def safetensors_by_hand(path, entries, data=bytes(range(4))):
    """`entries` follow a tensor "w" of two bytes."""
    header = b'{"w": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}, %s}' % entries
    path.write_bytes(counted(header) + data)
    return path


def test_one_odd_safetensors_entry_does_not_lock_out_the_others(tmp_path):
    odd = b'"odd": {"dtype": "F2", "shape": [8], "data_offsets": [2, 4]}, '
    metadata = b'"__metadata__": {"name": "caf\xe9", "step": 3}'
    loaded = ck.load_weights(safetensors_by_hand(tmp_path / "m", odd + metadata))
    assert (loaded["w"].tolist(), loaded.metadata) == ([0, 1], {"name": "caf\udce9", "step": 3})
    with pytest.raises(ValueError, match="'odd' has the unsupported type F2"):
        loaded["odd"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (b'"w": {"dtype": "U8", "shape": [2], "data_offsets": [2, 4]}', "'w' stands twice"),
        (b'"v": {"dtype": "U8", "shape": [3], "data_offsets": [1, 4]}', "'v' does not begin"),
        (b'"v": {"dtype": "U8", "shape": [1], "data_offsets": [3, 4]}', "'v' does not begin"),
        (b'"v": {"dtype": "U8", "shape": [1], "data_offsets": [2, 3]}', "goes on after"),
        (b'"v": {"dtype": "F32", "shape": [2], "data_offsets": [2, 4]}', "do not fit its shape"),
        (b'"v": {"dtype": "U8", "shape": [-1, -2], "data_offsets": [2, 4]}', "whole numbers"),
        (b'"v": {"shape": [2], "data_offsets": [2, 4]}', "lacks 'dtype'"),
        (b'"v": 1', "damaged"),
    ],
)
def test_a_bad_safetensors_header_is_named(tmp_path, entry, message):
    with pytest.raises(ValueError, match=f"m.safetensors: .*{message}"):
        ck.load_weights(safetensors_by_hand(tmp_path / "m.safetensors", entry))


def test_saving_keeps_the_metadata_of_loaded_weights_unless_it_is_given(tmp_path):
    _, index, path = write_shards(tmp_path)
    path.write_text(json.dumps(index))
    loaded, path = ck.load_weights(path), tmp_path / "new.safetensors"
    for given in (None, {}, {"sizes": [1, 2.5], "format": "np"}):
        ck.save_weights(path, loaded, metadata=given)
        assert ck.load_weights(path).metadata == (loaded.metadata if given is None else given)
    with safetensors.safe_open(path, "numpy") as theirs:
        assert theirs.metadata()["format"] == "np"
    for bad in ({1: "a"}, {"a": b"bytes"}, "text"):
        with pytest.raises(TypeError, match="save_weights: metadata must be"):
            ck.save_weights(path, loaded, metadata=bad)


def written_by(save, *args):
    save(buffer := io.BytesIO(), *args)
    return buffer.getvalue()


def zip_of(buffer, name):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, b"")


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (written_by(np.save, np.ones(2)), "a NumPy .npy file"),
        (written_by(np.savez, np.ones(2)), "a NumPy .npz archive"),
        (written_by(zip_of, "archive/data.pkl"), "a PyTorch checkpoint"),
        (written_by(zip_of, "model.gguf"), "a zip archive"),
        (written_by(zip_of, "model.gguf")[:40], "a damaged zip archive"),
        (pickle.dumps({}), "a Python pickle"),
        (b"\x89HDF\r\n\x1a\n" + bytes(40), "an HDF5"),
        (b"\x08\x0a\x12\x07pytorch", "an ONNX model"),
        (b"\n<!DOCTYPE html>", "a web page"),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("name", ["m.bin", "m.gguf", "m-00001-of-00002.safetensors"])
def test_a_file_of_another_format_is_called_what_it_is(tmp_path, name, content, kind):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: it is {kind}"):
        ck.load_weights(tmp_path / name)


@pytest.mark.thorough
def test_so_are_the_files_that_pytorch_and_onnx_write(tmp_path):
    torch, onnx = pytest.importorskip("torch"), pytest.importorskip("onnx")
    for zipped in (True, False):
        torch.save({"w": torch.ones(2)}, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
        with pytest.raises(ValueError, match="it is a PyTorch checkpoint"):
            ck.load_weights(tmp_path / "m.pt")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [])), tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="it is an ONNX model"):
        ck.load_weights(tmp_path / "m.onnx")
    with pytest.raises(FileNotFoundError, match=r"only m\.onnx, m\.pt"):
        ck.load_weights(tmp_path)


def test_a_header_whose_length_looks_like_a_magic_number(tmp_path):
    header = b'{"w": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}}'
    (tmp_path / "m.pt").write_bytes(counted(header.ljust(0x120A08)) + b"\7")  # as ONNX begins
    assert ck.load_weights(tmp_path / "m.pt")["w"] == 7


@pytest.mark.parametrize("format", AFFINE)
def test_a_dead_channel_may_have_a_scale_of_0(tmp_path, format):
    x, scale = np.float32([[1, 2] * 16, [0, 0] * 16]), [0.5, 0]
    q = ck.quantize(x, format, axis=0, scale=scale)
    wrapped = ck.Quantized.from_blocks(q.data, format, x.shape, scale=scale, axis=0)
    ck.save_weights(tmp_path / "m.safetensors", {"w": wrapped})
    loaded = ck.load_weights(tmp_path)["w"]
    assert (loaded.scale.tolist(), ck.dequantize(loaded).tolist()) == (scale, x.tolist())
    if format == "int8":
        np.testing.assert_allclose(ck.linear(np.ones(32, "f4"), loaded), [48, 0], 1e-5)
    with pytest.raises(ValueError, match=r"quantize: .*unless all of its values are 0"):
        ck.quantize(x[::-1], format, axis=0, scale=scale)
