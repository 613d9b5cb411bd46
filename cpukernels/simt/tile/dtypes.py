"""Triton's types, and its rules for promoting them."""

import functools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from cpukernels.runtime.cached import cached_property
from cpukernels.simt.ir.program import DType

_IN_NUMPY = {
    "int1": np.bool_,
    "bfloat16": ml_dtypes.bfloat16,
    "float8e4nv": ml_dtypes.float8_e4m3fn,
    "float8e5": ml_dtypes.float8_e5m2,
    "float8e4b8": ml_dtypes.float8_e4m3fnuz,
    "float8e5b16": ml_dtypes.float8_e5m2fnuz,
}


@dataclass(frozen=True, eq=False)
class constexpr:
    """Marks a parameter or a variable that is known before the kernel runs, or wraps a global."""

    value: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)


def unwrap(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(unwrap, value))
    return unwrap(value.value) if isinstance(value, constexpr) else value


def _forward(
    name: str, function: Callable[..., Any], wrap: Any = constexpr, order: int = 1
) -> None:
    """Let the host compute with a constexpr as with its value."""
    setattr(constexpr, f"__{name}__", lambda *args: wrap(function(*unwrap(args)[::order])))


_BINARY = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
for _name in _BINARY.split():
    _forward(_name, getattr(operator, f"__{_name}__"))
    _forward(f"r{_name}", getattr(operator, f"__{_name}__"), order=-1)
for _name in ["eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "invert", "getitem"]:
    _forward(_name, getattr(operator, _name))
for _function in (bool, int, float, hash, iter, operator.index):
    _forward(_function.__name__, _function, unwrap)


class const:
    """Marks a pointer parameter that the kernel does not store through."""


@dataclass(frozen=True, repr=False)
class dtype:
    """The type of a tile's elements."""

    name: str
    kind: str  # b, u, i, f, or p for a pointer
    primitive_bitwidth: int

    @cached_property
    def stored(self) -> DType:
        """What memory holds."""
        if self.name == "float8e4b15":
            raise TypeError("float8e4b15 is not supported")
        return np.dtype("int64" if self.kind == "p" else _IN_NUMPY.get(self.name, self.name))

    @cached_property
    def held(self) -> DType:
        """What a variable holds. A narrower float is a float32, rounded after every operation."""
        return np.dtype("float32") if self.kind == "f" and self.itemsize < 4 else self.stored

    def round(self, values: Any) -> Any:
        return np.asarray(values, self.stored).astype(self.held, copy=False)[()]

    def holds(self, value: int) -> bool:
        half = 2 ** (self.primitive_bitwidth - 1)
        return -half <= value < half if self.kind == "i" else 0 <= value < 2 * half

    @property
    def itemsize(self) -> int:
        return self.primitive_bitwidth // 8

    @property
    def scalar(self) -> "dtype":
        return self

    def __getattr__(self, name: str) -> Any:
        """`is_fp16()`, `is_bf16()`, `is_uint8()` and their kin, and the widths of the fields."""
        if re.fullmatch(r"is_(u?int\d+|fp\d\w*|bf16)", name):
            asked = name[3:].replace("fp", "float").replace("bf", "bfloat")
            return functools.partial(
                operator.contains, (self.name, self.name.partition("e")[0]), asked
            )
        if name == "int_bitwidth" and self.is_int():
            return self.primitive_bitwidth
        if name in ("fp_mantissa_width", "exponent_bias") and self.is_floating():
            facts = ml_dtypes.finfo(self.stored)  # type: ignore[no-untyped-call]
            return int(facts.nmant if name == "fp_mantissa_width" else 1 - facts.minexp)
        raise AttributeError(f"a type has no attribute {name!r}")

    def get_int_max_value(self) -> int:
        return 2 ** (self.int_bitwidth - self.is_int_signed()) - 1

    def get_int_min_value(self) -> int:
        return -(2 ** (self.int_bitwidth - 1)) * self.is_int_signed()

    def is_bool(self) -> bool:
        return self.kind == "b"

    def is_block(self) -> bool:
        return False

    def is_standard_floating(self) -> bool:
        return self.kind == "f" and self.itemsize > 1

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


class pointer_type(dtype):
    """The type of a pointer to such elements."""

    element_ty: dtype

    def __init__(self, element_ty: dtype, address_space: Any = 1, const: bool = False) -> None:
        super().__init__(f"pointer<{checked(element_ty)}>", "p", 64)
        vars(self)["element_ty"] = element_ty


@dataclass(frozen=True)
class block_type:
    """The type of a tile."""

    element_ty: dtype
    shape: tuple[int, ...]

    @property
    def scalar(self) -> dtype:
        return self.element_ty

    def is_block(self) -> bool:
        return True


def get_int_dtype(bitwidth: int, signed: bool) -> dtype:
    return int1 if bitwidth == 1 else BY_NUMPY[np.dtype(f"{'i' if signed else 'u'}{bitwidth // 8}")]


def checked(kind: Any) -> dtype:
    if not isinstance(kind, dtype):
        raise TypeError(f"expected a type such as tl.float32, got {kind!r}")
    return kind


int1, bfloat16 = dtype("int1", "b", 1), dtype("bfloat16", "f", 16)
int8, int16, int32, int64 = (dtype(f"int{n}", "i", n) for n in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (dtype(f"uint{n}", "u", n) for n in (8, 16, 32, 64))
float16, float32, float64 = (dtype(f"float{n}", "f", n) for n in (16, 32, 64))
float8e4nv, float8e5, float8e4b8, float8e5b16, float8e4b15 = (
    dtype(f"float8{name}", "f", 8) for name in ("e4nv", "e5", "e4b8", "e5b16", "e4b15")
)
pi32_t = pointer_type(int32)
BY_NUMPY = {
    each.stored: each
    for each in (
        *(int1, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
        *(float16, bfloat16, float32, float64, float8e4nv, float8e5, float8e4b8, float8e5b16),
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
    if x.is_floating() or y.is_floating():
        if x.kind != y.kind:
            raise TypeError(f"this operation does not take {x} and {y}")
        return x if x == y else float16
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
