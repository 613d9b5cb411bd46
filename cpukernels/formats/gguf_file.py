"""Reading one GGUF file."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from cpukernels.formats.files import Contents, MappedFile, Tensor, extra, fault
from cpukernels.formats.quantized import Quantized
from cpukernels.formats.table import FORMATS
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.dtypes import dtype_named

_PLAIN = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
}


@functools.cache
def _reader_class() -> Any:
    gguf = extra("load_weights", "gguf")
    kinds = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):  # type: ignore[misc, name-defined]
        """The package's reader, changed in two places.

        It stops at the file's end. And it takes an array of metadata whole: with several memmaps
        for each item, a vocabulary costs seconds and more memory than a small model's weights.
        """

        def __init__(self, path: Path) -> None:
            self.arrays: dict[int, list[Any]] = {}  # by the `id` of a field's last part
            super().__init__(path)

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            self._check_end(offset + int(count) * np.dtype(dtype).itemsize)
            return super()._get(offset, dtype, count, override_order)

        def _check_end(self, end: int) -> None:
            if end > self.data.size:
                raise ValueError(f"it ends at byte {self.data.size:,}, before byte {end:,}")

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if raw_type != kinds.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            items, end = self._array(orig_offs)
            part = self._get(orig_offs, np.uint8, end - orig_offs)
            self.arrays[id(part)] = items
            return part.size, [part], [0], [kinds.ARRAY]

        def _array(self, at: int) -> tuple[list[Any], int]:
            kind, count = kinds(self._get(at, np.uint32)[0]), int(self._get(at + 4, np.uint64)[0])
            at, items, data = at + 12, [], memoryview(self.data)
            if kind in self.gguf_scalar_to_np:
                numbers = self._get(at, self.gguf_scalar_to_np[kind], count)
                return numbers.tolist(), at + numbers.nbytes
            self._check_end(at + 8 * count)
            for _ in range(count):
                item: Any
                if kind == kinds.ARRAY:
                    item, at = self._array(at)
                else:
                    start, at = at + 8, at + 8 + int.from_bytes(data[at : at + 8], "little")
                    self._check_end(at)
                    item = str(data[start:at], "utf-8", "surrogateescape")
                items.append(item)
            return items, at

        def contents(self, field: Any) -> Any:
            is_array = field.types[0] == kinds.ARRAY
            return self.arrays[id(field.parts[-1])] if is_array else field.contents()

    return Reader


def _tensor(
    path: Path, file: MappedFile, name: str, kind: str, shape: Any, start: int, nbytes: int
) -> Tensor:
    if kind not in _PLAIN and kind.lower() not in FORMATS:
        raise fault(path, f"tensor {name!r} has the unsupported type {kind}")
    data: Array = file.view(start, nbytes)
    if kind in _PLAIN:
        return data.view(dtype_named(_PLAIN[kind])).reshape(shape)
    return Quantized.from_blocks(data, kind, shape)


def read_gguf(path: Path) -> Contents:
    """Shapes come in NumPy's order, the reverse of the file's."""
    try:
        reader = _reader_class()(path)
        fields = ((key, x) for key, x in reader.fields.items() if not key.startswith("GGUF."))
        metadata = {key: reader.contents(field) for key, field in fields}
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise fault(path, f"it is truncated, damaged or not supported ({error})") from None
    if reader.byte_order != "I":
        raise fault(path, "it has the other byte order; gguf-convert-endian changes that")
    file = MappedFile(path)
    tensors: dict[str, Any] = {}
    for t in reader.tensors:
        facts = t.name, t.tensor_type.name, t.shape.tolist()[::-1], t.data_offset, t.n_bytes
        tensors[t.name] = functools.partial(_tensor, path, file, *facts)
    return Contents(tensors, metadata)
