"""`save_weights`, and what it adds to a plain .safetensors file.

The metadata's key "cpukernels" holds JSON:

    {"version": 1,
     "quantized": {"w": {"format": "int4", "shape": [8, 64], "axis": 1, "block": 32,
                         "scale": "w.scale", "zero_point": null}},
     "metadata": {"layers": 2}}

The tensor "w" is then `Quantized.data`, and "scale" and "zero_point" name other tensors. "metadata"
is optional, and has what safetensors cannot hold: all but valid text. Every later release reads
this. One may add keys, which earlier ones ignore; it raises the version only for a file that they
would misread.
"""

import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cpukernels.dispatch.family import public
from cpukernels.files import replacing
from cpukernels.formats.files import Contents, extra, fault, making
from cpukernels.formats.quantized import Quantized
from cpukernels.formats.safetensors_file import DTYPES
from cpukernels.runtime.arrays import Array, intake

VERSION = 1
_KEY = "cpukernels"
_FACTS = ("format", "shape", "axis", "block")
_PARTS = ("scale", "zero_point")


def _quantized(path: Path, name: str, entry: dict[str, Any], parts: dict[str, Any]) -> Quantized:
    arguments: dict[str, Any] = {key: entry.get(key) for key in _FACTS}
    arguments |= {key: make() for key, make in parts.items()}
    with making(path, name):
        return Quantized.from_blocks(**arguments)


def with_quantized(path: Path, contents: Contents) -> Contents:
    """A file's contents, with the parts of each `Quantized` put together."""
    tensors, metadata = dict(contents.tensors), dict(contents.metadata)
    if _KEY not in metadata:
        return contents
    try:
        manifest = json.loads(metadata.pop(_KEY))
        version = manifest["version"]
        metadata |= manifest.get("metadata", {}) if version == VERSION else {}
        for name, entry in manifest["quantized"].items() if version == VERSION else ():
            parts = {key: tensors.pop(entry[key]) for key in _PARTS if entry.get(key)}
            parts["data"] = tensors[name]
            tensors[name] = functools.partial(_quantized, path, name, entry, parts)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise fault(path, f"its metadata {_KEY!r} does not fit its tensors ({error!r})") from None
    if version != VERSION:
        raise fault(path, f"it has format version {version!r}, not {VERSION}; upgrade cpukernels")
    return Contents(tensors, metadata, contents.files, is_ours=True)


def _is_text(value: Any) -> bool:
    """Whether this is a str that UTF-8 can hold."""
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def _plain(name: str, value: Any) -> Array:
    array = np.asarray(intake(value, "save_weights"), order="C")
    if array.dtype.name not in DTYPES.values():
        raise TypeError(f"save_weights: {name!r} has dtype {array.dtype}, which safetensors lacks")
    return array


def _flatten(weights: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, Any]]:
    tensors, entries = {}, {}
    for name, given in weights.items():
        if not _is_text(name) or name == "__metadata__":
            raise TypeError(f"save_weights: a name must be a str of valid text, and not {name!r}")
        value = given.quantized() if hasattr(given, "quantized") else given  # of a `Packed`
        if not isinstance(value, Quantized):
            tensors[name] = _plain(name, value)
            continue
        tensors[name] = value.data
        entry = entries[name] = {x: getattr(value, x) for x in _FACTS}
        for key, operand in zip(_PARTS, value._operands[1:], strict=True):
            entry[key] = None if operand is None else f"{name}.{key}"
            if operand is not None:
                while entry[key] in weights or entry[key] in tensors:
                    entry[key] += "_"
                tensors[entry[key]] = _plain(name, getattr(value, key))
    return tensors, entries


def _header_metadata(metadata: Any, entries: dict[str, Any]) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise TypeError("save_weights: metadata must be a mapping whose keys are str")
    if _KEY in metadata:
        raise ValueError(f"save_weights: the metadata's key {_KEY!r} is reserved")
    text = {key: x for key, x in metadata.items() if _is_text(key) and _is_text(x)}
    manifest = {"version": VERSION, "quantized": entries}
    if others := {key: x for key, x in metadata.items() if key not in text}:
        manifest["metadata"] = others
    try:
        return text | {_KEY: json.dumps(manifest)}
    except (TypeError, ValueError) as error:
        raise TypeError(f"save_weights: metadata must be what JSON can hold: {error}") from None


def _write(path: Path, tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    safetensors = extra("save_weights", "safetensors")
    specs = {
        name: safetensors.TensorSpec(
            dtype=x.dtype.name, shape=x.shape, data_ptr=x.ctypes.data, data_len=x.nbytes
        )
        for name, x in tensors.items()
    }
    with replacing(path) as draft:
        try:
            safetensors.serialize_file(specs, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"save_weights: cannot write {path}: {error}") from None


@public
def save_weights(
    path: str | os.PathLike[str],
    weights: Mapping[str, Any],
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write arrays and `Quantized`s to a .safetensors file, which every later release loads.

    The file appears whole or not at all, so `weights` may come from the file that it replaces.

    Parameters
    ----------
    path : path
    weights : mapping of str to array_like, Quantized or Packed
        A `Packed` is saved as the weights that were packed.
    metadata : mapping, optional
        Text, or anything else that JSON can hold, by name. By default, that of `weights` if they
        come from `load_weights`.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.safetensors")
    ...     ck.save_weights(path, {"w": ck.quantize(np.ones((2, 32)), "q4_0")})
    ...     ck.load_weights(path)["w"]
    Quantized('q4_0', shape=(2, 32))
    """
    file = Path(path).expanduser()
    if file.suffix.lower() in (".gguf", ".json"):
        raise ValueError(f"save_weights: {file}: only .safetensors files can be written")
    if not isinstance(weights, Mapping):
        raise TypeError(f"save_weights: weights must be a mapping, got {type(weights).__name__}")
    if metadata is None:
        metadata = own if isinstance(own := getattr(weights, "metadata", None), dict) else {}
    if not file.parent.is_dir():
        raise FileNotFoundError(f"save_weights: {file}: its folder does not exist")
    tensors, entries = _flatten(weights)
    _write(file, tensors, _header_metadata(metadata, entries))
