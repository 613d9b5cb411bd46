"""Reading one GGUF file, of version 2 or 3.

    "GGUF", version | how many tensors and keys | each key, type and value
    | each tensor's name, shape, type and offset | padding | the tensors' bytes

The gguf package's reader refuses a file for one tensor or string that it cannot read, and takes
seconds over a vocabulary. Only its table of types is used, and its decoders for the types that have
no kernel here.
"""

import functools
import math
import struct
import warnings
from typing import Any

import numpy as np

from cpukernels.formats.files import Contents, MappedFile, Tensor, extra, fault, making
from cpukernels.formats.quantized import Quantized
from cpukernels.formats.table import FORMATS
from cpukernels.runtime.arrays import Array

_PLAIN = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
}
# The types of metadata. Numbers have the codes of `struct`.
_NUMBERS = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", 10))
_STRING, _ARRAY = 8, 9
_MOST_AXES = 64  # as NumPy


@functools.cache
def _tensor_types() -> dict[int, tuple[str, int, int]]:
    """Each type's name, and the values and bytes in a block."""
    sizes = extra("load_weights", "gguf").GGML_QUANT_SIZES
    types = {int(kind): (kind.name, *block) for kind, block in sizes.items()}
    return types | {9: ("Q8_1", 32, 36)}  # as in ggml; the package says 40 bytes


class _Header:
    """Reads a file's values one after another."""

    def __init__(self, file: MappedFile, at: int) -> None:
        self.file, self.at = file, at

    def take(self, nbytes: int) -> bytes:
        start, self.at = self.at, self.at + nbytes
        self.file.check_end(self.at)
        return self.file.bytes[start : self.at]

    def unsigned(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def string(self) -> str:
        """Bytes that are not UTF-8 are kept, as Python keeps those of a file's name."""
        return self.take(self.unsigned(8)).decode(errors="surrogateescape")

    def numbers(self, code: str, count: int) -> list[Any]:
        raw = self.take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", raw))

    def values(self, kind: int, count: int) -> list[Any]:
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind], count)
        self.file.check_end(self.at + 8 * count)
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind == _ARRAY:
            return [self.values(self.unsigned(4), self.unsigned(8)) for _ in range(count)]
        raise ValueError(f"its metadata has a value of the unknown type {kind}")

    def new_name(self, taken: dict[str, Any]) -> str:
        if (name := self.string()) in taken:
            raise ValueError(f"{name!r} stands twice")
        return name


def _decoded(file: MappedFile, name: str, kind: str, shape: list[int], data: Array) -> Array:
    gguf = extra("load_weights", "gguf")
    try:
        number, values = gguf.GGMLQuantizationType[kind], np.empty(0, np.float32)
        with making(file.path, name):
            if math.prod(shape):
                values = gguf.dequantize(data.reshape(math.prod(shape[:-1]), -1), number)
            shaped: Array = values.reshape(shape)
    except (KeyError, NotImplementedError):
        raise fault(file.path, f"tensor {name!r} has the unsupported type {kind}") from None
    how = "has no kernel here, so the gguf package decodes it to float32"
    warnings.warn(f"load_weights: {file.path}: {kind} {how}", stacklevel=4)
    shaped.flags.writeable = False
    return shaped


def _tensor(
    file: MappedFile, name: str, kind: str, shape: list[int], start: int, nbytes: int
) -> Tensor:
    if kind in _PLAIN:
        return file.array(name, _PLAIN[kind], shape, start)
    data = file.view(start, nbytes)
    if kind.lower() not in FORMATS:
        return _decoded(file, name, kind, shape, data)
    with making(file.path, name):
        return Quantized.from_blocks(data, kind, tuple(shape))


def _read(header: _Header) -> Contents:
    file, (tensor_count, key_count) = header.file, header.numbers("Q", 2)
    metadata, entries, tensors = dict[str, Any](), dict[str, Any](), dict[str, Any]()
    for _ in range(key_count):
        key = header.new_name(metadata)
        (metadata[key],) = header.values(header.unsigned(4), 1)
    for _ in range(tensor_count):
        name, ndim = header.new_name(entries), header.unsigned(4)
        if ndim > _MOST_AXES:
            raise ValueError(f"tensor {name!r} has {ndim:,} axes")
        entries[name] = header.numbers("Q", ndim)[::-1], header.unsigned(4), header.unsigned(8)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"general.alignment must be a power of two, got {alignment!r}")
    first = header.at + -header.at % alignment
    for name, (shape, number, offset) in entries.items():
        kind, size, block_bytes = _tensor_types().get(number, (f"number {number}", 1, 0))
        start, nbytes = first + offset, math.prod(shape) // size * block_bytes
        file.check_end(start + nbytes)
        tensors[name] = functools.partial(_tensor, file, name, kind, shape, start, nbytes)
    return Contents(tensors, metadata, [file])


def read_gguf(file: MappedFile) -> Contents:
    """Read and check the header. Shapes come in NumPy's order, the reverse of the file's."""
    header = _Header(file, at=4)
    try:
        if (version := header.unsigned(4)) in (2, 3):
            return _read(header)
    except (ValueError, RecursionError) as error:
        raise fault(file.path, f"it is truncated or damaged ({error})") from None
    if version in (2 << 24, 3 << 24):
        raise fault(file.path, "it has the other byte order; gguf-convert-endian changes that")
    raise fault(file.path, f"it has GGUF version {version}, expected 2 or 3")
