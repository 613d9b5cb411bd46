"""Reading one .safetensors file.

    length of the header (uint64) | header (JSON) | the tensors' bytes, without gaps

The safetensors package would copy the tensors, and refuses a file for one type that it lacks.
"""

import json
import math
from functools import partial
from typing import Any

from cpukernels.formats.files import LARGEST_HEADER, Contents, MappedFile, fault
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


def is_safetensors(start: bytes) -> bool:
    """Whether a file begins with a length and a JSON object. The format has no magic number."""
    return start[4:8] == bytes(4) and start[8:].lstrip().startswith(b"{")


def _tensor(file: MappedFile, start: int, name: str, entry: dict[str, Any]) -> Array:
    if entry["dtype"] not in DTYPES:
        raise fault(file.path, f"tensor {name!r} has the unsupported type {entry['dtype']}")
    begin = start + entry["data_offsets"][0]
    return file.array(name, DTYPES[entry["dtype"]], entry["shape"], begin)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} stands twice")
        found[key] = value
    return found


def _end_of(name: str, entry: dict[str, Any], expected_begin: int) -> int:
    """Check a tensor's entry, and give the offset of its end."""
    (begin, end), shape = entry["data_offsets"], entry["shape"]
    if type(shape) is not list or not all(type(n) is int and n >= 0 for n in (begin, end, *shape)):
        raise ValueError(f"the shape and offsets of tensor {name!r} must be whole numbers")
    if begin != expected_begin or end < begin:
        raise ValueError(f"tensor {name!r} does not begin where the one before it ends")
    dtype = DTYPES.get(entry["dtype"])
    if dtype and end - begin != math.prod(shape) * dtype_named(dtype).itemsize:
        raise ValueError(f"tensor {name!r} has {end - begin:,} bytes, which do not fit its shape")
    return end


def _read(file: MappedFile) -> Contents:
    start = 8 + int.from_bytes(file.bytes[:8], "little")
    file.check_end(start)
    if start > LARGEST_HEADER:
        raise ValueError("its header is longer than 100 MiB")
    text = file.bytes[8:start].decode(errors="surrogateescape")
    header = json.loads(text, object_pairs_hook=_without_repeats)
    metadata, tensors, end = dict(header.pop("__metadata__", None) or {}), dict[str, Any](), 0
    for name in sorted(header, key=lambda name: header[name]["data_offsets"]):
        end = _end_of(name, header[name], end)
        tensors[name] = partial(_tensor, file, start, name, header[name])
    file.check_end(start + end)
    if start + end < len(file.bytes):
        raise ValueError(f"it goes on after its last tensor, which ends at byte {start + end:,}")
    return Contents(tensors, metadata, [file])


def read_safetensors(file: MappedFile) -> Contents:
    """Read and check the header."""
    try:
        return _read(file)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"a tensor lacks {error}" if isinstance(error, KeyError) else error
        raise fault(file.path, f"it is truncated or damaged ({cause})") from None
