"""The element types that spans and vectors hold, under their NumPy names."""

from typing import Any, NamedTuple

import numpy as np

from cpukernels.jit.target import TARGET


class Element(NamedTuple):
    """One element type."""

    kind: str  # as NumPy: "f" float, "i" signed, "u" unsigned, "b" bool
    size: int  # bytes in memory
    register: str  # what a load gives: the 16-bit floats exist in memory only


ELEMENTS = {
    "bool": Element("b", 1, "bool"),
    **{f"int{8 * size}": Element("i", size, f"int{8 * size}") for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": Element("u", size, f"uint{8 * size}") for size in (1, 2, 4, 8)},
    "float16": Element("f", 2, "float32"),
    "bfloat16": Element("f", 2, "float32"),
    "float32": Element("f", 4, "float32"),
    "float64": Element("f", 8, "float64"),
}


def element_named(dtype: Any) -> str:
    """The element for a dtype or a name. A record with one field stands for that field's name."""
    if isinstance(dtype, str) and dtype in ELEMENTS:
        return dtype
    name = dtype
    if isinstance(dtype, np.dtype | type):
        dtype = np.dtype(dtype)
        name = dtype.names[0] if dtype.names and dtype == bits_dtype(dtype.names[0]) else dtype.name
        if name in ELEMENTS and size_of(name) == dtype.itemsize:
            return name
    raise TypeError(f"got {name!r}, expected a real dtype, such as x.dtype or np.float32")


def bits_dtype(element: str) -> np.dtype[Any]:
    """What carries a 16-bit float through Numba, which has no arrays of them."""
    return np.dtype([(element, np.uint16)])


def size_of(element: str) -> int:
    """Bytes that one element takes in memory."""
    return ELEMENTS[element].size


def native_lanes(element: str) -> int:
    """How many of these, once loaded, fill a vector register."""
    return TARGET.vector_bytes // size_of(ELEMENTS[element].register)
