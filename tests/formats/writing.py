"""Checkpoints as other programs write them."""

import gguf
import numpy as np
import safetensors.numpy

import cpukernels as ck
from cpukernels.testing.strategies import random_values
from tests.ops.quantize.weights import assert_same, gguf_type

METADATA = {"tokens": ["a", "", "字"], "numbers": [1, 2, 3], "nested": [[1], [2, 3]]}


def write_gguf(path, weights, raw="q8_k", **options):
    """A uint8 array stands for blocks of the type `raw`."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_uint32("llama.block_count", 2)
    for key, value in METADATA.items():
        writer.add_array(key, value)
    for name, x in weights.items():
        if isinstance(x, ck.Quantized):
            writer.add_tensor(name, x.data, raw_dtype=gguf_type(x.format))
        elif x.dtype.name in ("bfloat16", "uint8"):
            kind = gguf_type(raw if x.dtype == np.uint8 else "bf16")
            writer.add_tensor(name, x.view(np.uint8), raw_dtype=kind)
        else:
            writer.add_tensor(name, x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_shards(folder):
    weights = {"a": random_values((2, 3), "bfloat16"), "b": random_values(5, "float8_e4m3fn")}
    homes = {name: f"model-0000{i + 1}-of-00002.safetensors" for i, name in enumerate(weights)}
    for name, file in homes.items():
        safetensors.numpy.save_file({name: weights[name]}, folder / file, {"format": "pt"})
    index = {"metadata": {"total_size": 17}, "weight_map": homes}
    return weights, index, folder / "model.safetensors.index.json"


def assert_same_weights(loaded, weights):
    assert set(loaded) == set(weights)
    for name, expected in weights.items():
        if isinstance(expected, ck.Quantized):
            assert_same(loaded[name], expected)
        else:
            x = loaded[name]
            assert (type(x), x.dtype, x.shape) == (np.ndarray, expected.dtype, expected.shape)
            assert x.tobytes() == expected.tobytes()
            assert not x.flags.writeable
