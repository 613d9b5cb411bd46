"""The element types that spans and vectors hold, under their NumPy names."""

from typing import NamedTuple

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


def size_of(element: str) -> int:
    """Bytes that one element takes in memory."""
    return ELEMENTS[element].size


def native_lanes(element: str) -> int:
    """How many of these, once loaded, fill a vector register."""
    return TARGET.vector_bytes // size_of(ELEMENTS[element].register)
