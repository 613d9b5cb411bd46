"""Reading one .safetensors file."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from cpukernels.formats.files import Contents, MappedFile, extra, fault
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.dtypes import dtype_named

DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


def _tensor(path: Path, file: MappedFile, start: int, name: str, entry: dict[str, Any]) -> Array:
    if entry["dtype"] not in DTYPES:
        raise fault(path, f"tensor {name!r} has the unsupported type {entry['dtype']}")
    begin, end = entry["data_offsets"]
    flat = file.view(start + begin, end - begin).view(dtype_named(DTYPES[entry["dtype"]]))
    try:
        return flat.reshape(entry["shape"])
    except ValueError as error:
        raise fault(path, f"tensor {name!r} has a shape that no array can have: {error}") from None


def read_safetensors(path: Path) -> Contents:
    """The package checks the header. Its own tensors would be copies, and lack the 8-bit floats."""
    safetensors = extra("load_weights", "safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as checked:
            names, metadata = checked.offset_keys(), checked.metadata()
    except safetensors.SafetensorError as error:
        raise fault(path, f"it is truncated, damaged or no safetensors file ({error})") from None
    file = MappedFile(path)
    length = int.from_bytes(file.view(0, 8), "little")
    header = json.loads(file.view(8, length).tobytes())
    make = partial(_tensor, path, file, 8 + length)
    return Contents({name: partial(make, name, header[name]) for name in names}, metadata or {})
