"""Triton's types, and its rules for promoting them."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from cpukernels.runtime.cached import cached_property
from cpukernels.simt.ir.program import DType


@dataclass(frozen=True)
class constexpr:
    """Marks a parameter or a variable that is known before the kernel runs, or wraps a global."""

    value: Any


def unwrap(value: Any) -> Any:
    return value.value if isinstance(value, constexpr) else value


@dataclass(frozen=True, repr=False)
class dtype:
    """The type of a tile's elements."""

    name: str
    kind: str  # b, u, i, f, or p for a pointer
    primitive_bitwidth: int

    @cached_property
    def stored(self) -> DType:
        """What memory holds."""
        special = {"int1": np.bool_, "bfloat16": ml_dtypes.bfloat16}
        return np.dtype("int64" if self.kind == "p" else special.get(self.name, self.name))

    @cached_property
    def held(self) -> DType:
        """What a variable holds. A 16-bit float is a float32, rounded after every operation."""
        return np.dtype("float32") if self in (float16, bfloat16) else self.stored

    def round(self, values: Any) -> Any:
        return np.asarray(values, self.stored).astype(self.held, copy=False)[()]

    def holds(self, value: int) -> bool:
        half = 2 ** (self.primitive_bitwidth - 1)
        return -half <= value < half if self.kind == "i" else 0 <= value < 2 * half

    def is_floating(self) -> bool:
        return self.kind == "f"

    def is_int(self) -> bool:
        return self.kind in "bui"

    def is_int_signed(self) -> bool:
        return self.kind == "i"

    def is_int_unsigned(self) -> bool:
        return self.kind in "bu"

    def is_ptr(self) -> bool:
        return self.kind == "p"

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class _Pointer(dtype):
    element_ty: dtype


def pointer_type(element_ty: dtype) -> dtype:
    """The type of a pointer to such elements."""
    if checked(element_ty).is_ptr():
        raise TypeError("a pointer to pointers is not supported")
    return _Pointer(f"pointer<{element_ty}>", "p", 64, element_ty)


def checked(kind: Any) -> dtype:
    if not isinstance(kind, dtype):
        raise TypeError(f"expected a type such as tl.float32, got {kind!r}")
    return kind


int1, bfloat16 = dtype("int1", "b", 1), dtype("bfloat16", "f", 16)
int8, int16, int32, int64 = (dtype(f"int{n}", "i", n) for n in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (dtype(f"uint{n}", "u", n) for n in (8, 16, 32, 64))
float16, float32, float64 = (dtype(f"float{n}", "f", n) for n in (16, 32, 64))
BY_NUMPY = {
    each.stored: each
    for each in (
        *(int1, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
        *(float16, bfloat16, float32, float64),
    )
}
_RANK = {"b": 0, "u": 1, "i": 1, "f": 2}


def literal_type(value: Any) -> dtype:
    """The type that a Python number gets when it becomes a tensor."""
    if isinstance(value, bool):
        return int1
    if isinstance(value, float):
        normal = 2.0**-126 <= abs(value) <= float(np.finfo(np.float32).max)
        return float32 if normal or value == 0 or not math.isfinite(value) else float64
    if not isinstance(value, int):
        raise TypeError(f"expected a number or a tensor, got {value!r}")
    for each in (int32, uint32, int64, uint64):
        if each.holds(value):
            return each
    raise ValueError(f"{value} does not fit in 64 bits")


def promote(x: dtype, y: dtype, divides: bool = False) -> dtype:
    """The type in which two tensors are combined. There is no division of 16-bit floats."""
    if x.is_ptr() or y.is_ptr():
        raise TypeError(f"this operation does not take {x} and {y}")
    for each in (float64, float32, float16):
        if each in (x, y):
            return float32 if divides and each == float16 else each
    if bfloat16 in (x, y):
        return bfloat16 if x == y and not divides else float32
    if divides and x.is_int_signed() != y.is_int_signed():
        raise TypeError(f"/, // and % do not take {x} and {y}: cast them to one signedness")
    return max(x, y, key=lambda each: (each.primitive_bitwidth, each.is_int_unsigned()))


def promote_with_literal(kind: dtype, value: Any, divides: bool) -> dtype:
    """Promote a tensor's type with a number's.

    A Python number takes the tensor's type, unless it is of a higher kind (bool, int, float).
    """
    own = literal_type(value)
    yields = not kind.is_ptr() and _RANK[own.kind] <= _RANK[kind.kind]
    return promote(kind, kind if yields else own, divides)
