"""Layers in block-wise fp8, GPTQ and AWQ, as those programs write them."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import cpukernels as ck
from cpukernels.testing.strategies import random_values
from tests.formats.writing import assert_same_weights

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def words(nibbles, order=range(8)):
    """Nibble i of a word is the value `order[i]` of eight along a row."""
    packed = np.zeros((len(nibbles), nibbles.shape[1] // 8), np.uint32)
    for i, source in enumerate(order):
        packed |= (nibbles[:, source::8].astype(np.uint32) & 15) << 4 * i
    return packed.view(np.int32)


def four_bits(config, n=24, k=160):
    """A layer's tensors, and the values that they stand for."""
    rng, size = np.random.default_rng(0), config["group_size"]
    group = np.arange(k, dtype=np.int32) // (size if size > 0 else k)
    codes, zeros = (rng.integers(0, 16, (rows, n)) for rows in (k, group[-1] + 1))
    scales = rng.uniform(0.01, 0.1, zeros.shape).astype(np.float16)
    if config["quant_method"] == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        tensors = {"qweight": words(codes, order), "qzeros": words(zeros, order)}
    else:
        stored = zeros - (config.get("checkpoint_format") != "gptq_v2")
        tensors = {"qweight": words(codes.T).T.copy(), "qzeros": words(stored), "g_idx": group}
    return tensors | {"scales": scales}, ((codes - zeros[group]) * scales[group].astype("f4")).T


def fp8(config, shape=(130, 300)):
    rows, columns = config["weight_block_size"]
    weight, cells = random_values(shape, ml_dtypes.float8_e4m3fn), np.indices(shape)
    where = *cells[:-2], cells[-2] // rows, cells[-1] // columns
    scale = random_values(tuple(x.max() + 1 for x in where), "f4")
    return {"weight": weight, "weight_scale_inv": scale}, weight.astype("f4") * scale[where]


def write(folder, tensors, config):
    """Each tensor has a shard of its own."""
    tensors = {f"up.{name}": x for name, x in tensors.items()} | {"up.bias": np.ones(3, "f2")}
    for i, (name, x) in enumerate(tensors.items(), 1):
        path = folder / f"model-{i:05}-of-{len(tensors):05}.safetensors"
        safetensors.numpy.save_file({name: x}, path)
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


@pytest.mark.parametrize(
    ("layer", "config"),
    [
        (four_bits, GPTQ),
        (four_bits, GPTQ | {"checkpoint_format": "gptq_v2"}),
        (four_bits, GPTQ | {"group_size": -1, "desc_act": True}),
        (four_bits, GPTQ | {"group_size": 128}),
        (four_bits, AWQ),
        (fp8, FP8),
        (fp8, FP8 | {"weight_block_size": [32, 64]}),
    ],
)
def test_a_layer_is_one_weight_with_the_values_that_it_stands_for(tmp_path, layer, config):
    tensors, values = layer(config)
    loaded = ck.load_weights(write(tmp_path, tensors, config))
    assert sorted(loaded) == ["up.bias", "up.weight"]
    assert loaded.metadata["quantization_config"] == config
    q = loaded["up.weight"]
    np.testing.assert_array_equal(ck.dequantize(q), values)
    assert q.data.nbytes == values.size // (1 if layer is fp8 else 2)
    x = random_values(q.shape[1], "f4")
    np.testing.assert_allclose(ck.linear(x, q), values @ x, atol=0.01 * np.abs(values @ x).max())
    assert_same_weights(pickle.loads(pickle.dumps(loaded)), dict(loaded))
    ck.save_weights(path := tmp_path / "again", loaded)
    assert_same_weights(ck.load_weights(path), dict(loaded))


def test_awq_and_a_stack_in_fp8_need_no_config(tmp_path):
    for tensors, values in four_bits(AWQ), fp8(FP8, (2, 130, 129)):
        (folder := tmp_path / str(len(tensors))).mkdir()
        q = ck.load_weights(write(folder, tensors, None))["up.weight"]
        np.testing.assert_array_equal(ck.dequantize(q), values)


def test_the_config_may_be_a_file_of_its_own_as_an_editor_saves_it(tmp_path):
    tensors, values = four_bits(config := GPTQ | {"checkpoint_format": "gptq_v2"})
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "quantize_config.json").write_text(json.dumps(config), "utf-8-sig")
    q = ck.load_weights(write(tmp_path, tensors, None))["up.weight"]
    np.testing.assert_array_equal(ck.dequantize(q), values)


@pytest.mark.parametrize(
    ("written", "config", "changes", "message"),
    [
        (GPTQ, GPTQ | {"bits": 3}, {}, "gptq with 3 bits"),
        (GPTQ, GPTQ | {"checkpoint_format": "marlin"}, {}, "gptq in the layout 'marlin'"),
        (GPTQ, GPTQ | {"quant_method": "auto-round"}, {}, "auto-round"),
        (GPTQ, GPTQ, {"g_idx": np.arange(160, dtype="i4") % 5}, "desc_act"),
        (GPTQ, GPTQ, {"qzeros": np.zeros((5, 6), "i4")}, r"qzeros \(5, 6\).* do not fit 4 bits"),
        (GPTQ, None, {}, "GPTQ needs its config.json"),
        (AWQ, AWQ | {"version": "gemv"}, {}, "awq in the layout 'gemv'"),
        (AWQ, AWQ, {"qweight": np.zeros((160, 6), "i2")}, "int32"),
        (FP8, FP8 | {"weight_block_size": [64, 64]}, {}, "do not fit blocks of 64 x 64"),
        (FP8, FP8, {"weight": np.zeros((130, 150), "i1")}, "int8 codes"),
    ],
)
def test_a_variant_that_is_not_served_is_named(tmp_path, written, config, changes, message):
    tensors, _ = (fp8 if written is FP8 else four_bits)(written)
    loaded = ck.load_weights(write(tmp_path, tensors | changes, config))
    assert loaded["up.bias"].tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match=f"tensor 'up.weight': .*{message}"):
        loaded["up.weight"]


def test_parts_that_we_saved_load_as_they_were_saved(tmp_path):
    tensors = fp8(FP8)[0] | {f"up.{name}": x for name, x in four_bits(AWQ)[0].items()}
    ck.save_weights(tmp_path / "model.safetensors", tensors)
    assert_same_weights(ck.load_weights(tmp_path), tensors)
