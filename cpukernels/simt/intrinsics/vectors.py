"""CUDA's vector types, such as `float32x4`: tuples with the fields x, y, z and w."""

import collections
import functools
from typing import Any

from cpukernels.simt.ir.builder import Builder
from cpukernels.simt.ir.registry import Intrinsic

_C_NAMES = {
    **{"int8": "char", "int16": "short", "int32": "int", "int64": "long longlong"},
    **{"uint8": "uchar", "uint16": "ushort", "uint32": "uint", "uint64": "ulong ulonglong"},
    **{"float32": "float", "float64": "double"},
}


@functools.cache
def _constructor(dtype: str, count: int) -> Intrinsic:
    name = f"{dtype}x{count}"
    vector = collections.namedtuple(name, list("xyzw"[:count]))  # type: ignore[misc]

    def rule(b: Builder, *parts: Any) -> Any:
        items = [x for part in parts for x in (part if isinstance(part, tuple) else (part,))]
        if len(items) != count:
            raise TypeError(f"{name} takes {count} numbers, not {len(items)}")
        return vector._make(b.cast(each, dtype) for each in items)

    return Intrinsic(rule, name)


CONSTRUCTORS = {
    f"{prefix}{count}": _constructor(dtype, count)
    for dtype, aliases in _C_NAMES.items()
    for prefix in (f"{dtype}x", *aliases.split())
    for count in range(1, 5)
}
