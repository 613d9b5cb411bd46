"""The quantised layers of checkpoints from the Hugging Face hub, each as one `Quantized`.

A layer has n outputs, and k inputs in g groups. Each int32 holds eight nibbles, lowest first.

    fp8    weight (n, k)         weight_scale_inv (n / 128, k / 128), by which it is multiplied
    GPTQ   qweight (k / 8, n)    scales (g, n)    qzeros (g, n / 8)    g_idx (k,)
    AWQ    qweight (k, n / 8)    scales (g, n)    qzeros (g, n / 8)

GPTQ and AWQ stand for `(code - zero) * scale`. Their nibbles are moved, and become "int4".
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpukernels.formats.affine import CODES
from cpukernels.formats.files import Contents, fault, making
from cpukernels.formats.quantized import Quantized
from cpukernels.runtime.arrays import Array
from cpukernels.simd import cdiv

KEY = "quantization_config"
_CONFIGS = "config.json", "quantize_config.json", "quant_config.json"
_FP8 = {CODES[name].dtype: name for name in ("fp8_e4m3", "fp8_e5m2")}
_PARTS = "qweight", "scales", "qzeros", "g_idx"
_AWQ_ORDER = 0, 4, 1, 5, 2, 6, 3, 7  # the nibble that holds each of eight outputs
Config = dict[str, Any]


def _fp8(config: Config, weight: Array, scale: Array) -> Quantized:
    if weight.dtype.name not in _FP8 or scale.dtype.kind in "iu":
        raise ValueError(f"{weight.dtype} codes with {scale.dtype} scales are not supported")
    format, (*stack, n, k) = _FP8[weight.dtype.name], weight.shape
    if scale.size == 1:
        return Quantized.from_blocks(weight, format, weight.shape, scale=scale)
    rows, columns = config.get("weight_block_size") or (128, 128)
    if min(rows, columns) < 1 or scale.shape != (*stack, cdiv(n, rows), cdiv(k, columns)):
        blocks = f"blocks of {rows} x {columns} in {weight.shape}"
        raise ValueError(f"scales of shape {scale.shape} do not fit {blocks}")
    scale = scale[..., np.arange(n) // rows, :]
    return Quantized.from_blocks(weight, format, weight.shape, scale=scale, block=columns)


def _nibbles(words: Array, is_awq: bool) -> Array:
    """Eight uint8 for each int32 of a row."""
    pairs = words.view(np.uint8)
    nibbles = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(words), -1, 8)
    return (nibbles[..., _AWQ_ORDER] if is_awq else nibbles).reshape(len(words), -1)


def _variant(config: Config, is_awq: bool) -> str:
    """The name of a layout that we can read. Programs differ in what they call its key."""
    method = str(config.get("quant_method", "awq" if is_awq else "gptq")).lower()
    keys = ("version", "format") if method == "awq" else ("checkpoint_format", "format")
    variant = str(next(filter(None, map(config.get, keys)), "gemm" if method == "awq" else "gptq"))
    variant = "marlin" if config.get("is_marlin_format") else variant.lower()
    if (bits := config.get("bits", config.get("w_bit", 4))) != 4:
        raise ValueError(f"{method} with {bits} bits is not supported, only with 4")
    if (method, variant) not in (("awq", "gemm"), ("gptq", "gptq"), ("gptq", "gptq_v2")):
        raise ValueError(f"{method} in the layout {variant!r} is not supported")
    if method == "gptq" and not config:
        raise ValueError("GPTQ needs its config.json beside it, to say how zero points are stored")
    return variant


def _four_bits(config: Config, qweight: Array, *others: Array | None) -> Quantized:
    scales, qzeros, g_idx = others
    narrower = scales is not None and qweight.shape[-1:] < scales.shape[-1:]
    variant = _variant(config, is_awq=narrower or "w_bit" in config)
    if scales is None or qzeros is None or {qweight.dtype, qzeros.dtype} != {np.dtype("int32")}:
        raise ValueError("it needs scales, and a qweight and qzeros of int32")
    is_awq, (groups, n) = variant == "gemm", scales.shape
    k = len(qweight) * (1 if is_awq else 8)
    shapes = (k, n / 8) if is_awq else (k // 8, n), (groups, n / 8)
    if (qweight.shape, qzeros.shape) != shapes or not k * groups * n or k % 2:
        found = f"qweight {qweight.shape}, qzeros {qzeros.shape} and scales {scales.shape}"
        raise ValueError(f"{found} do not fit 4 bits in the layout {variant!r}")
    # A config may give some layers a size of their own, so it counts only for a last, short group.
    size = int(config.get("group_size") or config.get("q_group_size") or -1)
    size = size if size > 0 and cdiv(k, size) == groups else cdiv(k, groups)
    if g_idx is not None and not np.array_equal(g_idx, np.arange(k) // size):
        raise ValueError("GPTQ with groups in activation order (desc_act) is not supported")
    if is_awq:
        codes = _nibbles(qweight, is_awq)
        data = (codes[0::2] | codes[1::2] << 4).T.copy()
    else:
        data = qweight.T.copy().view(np.uint8)
    data ^= 0x88  # "int4" is signed: each code less 8
    zeros = (_nibbles(qzeros, is_awq) + (variant == "gptq")) & 15  # the first GPTQ stores one less
    zeros = zeros.T.astype(np.int8) - 8
    return Quantized.from_blocks(data, "int4", (n, k), scale=scales.T, zero_point=zeros, block=size)


def _layers(contents: Contents) -> dict[str, tuple[Callable[..., Quantized], list[str]]]:
    """The name of each quantised weight, what makes it, and from which tensors."""
    found = dict[str, tuple[Callable[..., Quantized], list[str]]]()
    for name in () if contents.is_ours else contents.tensors:
        layer = name.removesuffix("qweight")
        if f"{name}_scale_inv" in contents.tensors:
            found[name] = _fp8, [name, f"{name}_scale_inv"]
        elif name.rpartition(".")[2] == "qweight" and f"{layer}weight" not in contents.tensors:
            found[f"{layer}weight"] = _four_bits, [layer + part for part in _PARTS]
    return found


def _weight(path: Path, name: str, make: Callable[..., Quantized], parts: list[Any]) -> Quantized:
    arrays = [part and part() for part in parts]
    with making(path, name):
        return make(*arrays)


def _read_config(folder: Path) -> Config:
    for path in filter(Path.is_file, (folder / name for name in _CONFIGS)):
        try:
            whole = dict(json.loads(path.read_bytes()))
            if config := whole.get(KEY) if path.name == _CONFIGS[0] else whole:
                return dict(config)
        except (TypeError, ValueError, RecursionError) as error:
            raise fault(path, f"it is not a JSON object: {error}") from None
    return {}


def with_config(path: Path, contents: Contents) -> Contents:
    """If there are quantised layers, add to the metadata what the files beside say of them."""
    if not _layers(contents):
        return contents
    return contents._replace(metadata=contents.metadata | {KEY: _read_config(path.parent)})


def with_layers(path: Path, contents: Contents) -> Contents:
    """Put the parts of each quantised layer together, by the metadata from `with_config`."""
    tensors, config = dict(contents.tensors), contents.metadata.get(KEY)
    for name, (make, names) in _layers(contents).items() if isinstance(config, dict) else ():
        parts = [tensors.pop(part, None) for part in names]
        tensors[name] = partial(_weight, path, name, partial(make, config), parts)
    return contents._replace(tensors=tensors)
