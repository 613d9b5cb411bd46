"""Numba's own rules for the types of numbers. All calls into its private typing stand here."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import ml_dtypes
import numpy as np
from numba.core import config, sigutils, types, typing
from numba.np import numpy_support

from cpukernels.simt.ir.program import DType

Signature = tuple[DType, ...]  # the result, then the arguments
HALF, BFLOAT16 = np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)
_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
NARROW = {BFLOAT16, *(np.dtype(getattr(ml_dtypes, f"float8_{each}")) for each in _FLOAT8)}
bfloat16 = types.Number("bfloat16")  # Numba's own CPU target has none
_HALF_OPERATORS = {
    getattr(operator, name): HALF for name in ("add", "sub", "mul", "truediv", "neg", "pos")
} | {getattr(operator, name): np.dtype(bool) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@functools.cache
def _context() -> Any:
    context = typing.BaseContext()
    context.refresh()
    return context


def numba_type(dtype: DType) -> Any:
    return bfloat16 if dtype == BFLOAT16 else _numba_type(dtype)


def _numba_type(dtype: DType) -> Any:
    """The type to ask Numba's rules about. The floats that it lacks act as float32."""
    if dtype in NARROW:
        return types.float32
    return types.float16 if dtype == HALF else numpy_support.from_dtype(dtype)


def as_dtype(kind: Any) -> DType | None:
    """The dtype that a Numba type, a NumPy scalar type or a dtype stands for."""
    if isinstance(kind, types.Number | types.Boolean):
        return np.dtype(kind.name)
    if isinstance(kind, types.Record):
        return numpy_support.as_dtype(kind)
    if isinstance(kind, np.dtype) or (isinstance(kind, type) and issubclass(kind, np.generic)):
        return np.dtype(kind)
    return None


def _dtypes(signature: Any) -> Signature | None:
    if signature is None:
        return None
    found = [as_dtype(each) for each in (signature.return_type, *signature.args)]
    known = tuple(each for each in found if each is not None)
    return known if len(known) == len(found) else None


@functools.cache
def operator_signature(function: Callable[..., Any], *dtypes: DType) -> Signature | None:
    context = _context()
    given = tuple(map(_numba_type, dtypes))
    if set(dtypes) == {BFLOAT16} and function in _HALF_OPERATORS:
        return (BFLOAT16 if _HALF_OPERATORS[function] == HALF else np.dtype(bool), *dtypes)
    # Numba's CUDA target keeps float16 beside another float16 or an 8-bit integer.
    narrow = all(each == HALF or (each.kind in "iu" and each.itemsize == 1) for each in dtypes)
    if HALF in dtypes and narrow and function in _HALF_OPERATORS:
        return (_HALF_OPERATORS[function], *[HALF] * len(dtypes))
    return _dtypes(context.resolve_function_type(context.resolve_value_type(function), given, {}))


@functools.cache
def best_signature(cases: str, *dtypes: DType) -> Signature | None:
    """The one that Numba picks from cases such as "f4 f4, f8 f8", each with its result first."""
    offered = [
        typing.signature(*(_numba_type(np.dtype(name)) for name in case.split()))
        for case in cases.split(",")
    ]
    return _dtypes(_context().resolve_overload(None, offered, tuple(map(_numba_type, dtypes)), {}))


@functools.cache
def unify(*dtypes: DType) -> DType:
    """The type of a variable that is given each of these."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    common = as_dtype(_context().unify_types(*map(_numba_type, dtypes)))
    if common is None:
        raise TypeError(f"no type holds {' and '.join(map(str, dtypes))}")
    return common


def parse_signature(signature: Any) -> tuple[Sequence[Any], Any]:
    """The types of the arguments, and of the result (None if it is not given)."""
    return sigutils.normalize_signature(signature)


def may_be_jitted(function: Any) -> bool:
    """Whether `@njit` may have marked a function: with `NUMBA_DISABLE_JIT` it stays plain."""
    return bool(vars(config)["DISABLE_JIT"]) and isinstance(function, FunctionType)


def is_jitable(function: Any) -> bool:
    """Whether `register_jitable` has marked a function. Any other overload has another body."""
    context = _context()
    context.refresh()
    templates = getattr(context._lookup_global(function), "templates", ())
    overloads = (getattr(each, "_overload_func", None) for each in templates)
    return any(
        getattr(each, "__qualname__", "").startswith("register_jitable") for each in overloads
    )
