"""Checks of the dtypes that an operator is given, and the dtype of its result."""

import functools
from typing import Any

import numpy as np

from cpukernels.runtime.arrays import Array, element_of
from cpukernels.simd import ELEMENTS

FLOATS = ("float16", "bfloat16", "float32", "float64")


@functools.lru_cache(maxsize=64)
def dtype_named(name: str) -> np.dtype[Any]:
    """`numpy.dtype`, for the names of `ml_dtypes` too. That is imported only when needed."""
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def as_dtype(op: str, dtype: Any) -> np.dtype[Any]:
    """The argument `dtype`. "bfloat16" is known even before `ml_dtypes` is imported."""
    try:
        return dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except (TypeError, ValueError, AttributeError, SyntaxError):
        raise TypeError(f"{op}: dtype must be a data type, got {dtype!r}") from None


def optional_dtype(op: str, dtype: Any) -> np.dtype[Any] | None:
    """Check a `dtype` argument that may be None, which NumPy would take for float64."""
    return None if dtype is None else as_dtype(op, dtype)


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's letter, which is "f" for bfloat16 too; empty for an exotic dtype."""
    element = element_of(dtype)
    return ELEMENTS[element].kind if element else ""


def element_among(op: str, name: str, x: Array, allowed: tuple[str, ...]) -> str:
    """The kernels' name for the dtype of `x`."""
    element = element_of(x.dtype)
    if element is None or element not in allowed:
        raise TypeError(f"{op}: {name} has dtype {x.dtype}, expected one of {', '.join(allowed)}")
    return element


def float_element(op: str, name: str, x: Array) -> str:
    """The element type of an argument that must be a float."""
    return element_among(op, name, x, FLOATS)


def common_dtype(op: str, **arrays: Array | None) -> np.dtype[Any]:
    """NumPy's promotion of real arrays, in which bfloat16 beside another type counts as float32."""
    given = {name: x.dtype for name, x in arrays.items() if x is not None}
    for name, dtype in given.items():
        if element_of(dtype) is None:
            raise TypeError(f"{op}: {name} has dtype {dtype}, expected a real float or integer")
    dtypes = set(given.values())
    if len(dtypes) > 1:
        dtypes = {np.dtype(np.float32) if element_of(x) == "bfloat16" else x for x in dtypes}
    return np.result_type(*dtypes)


def common_float(op: str, **arrays: Array) -> np.dtype[Any]:
    """`common_dtype` of arguments that must all be floats."""
    for name, x in arrays.items():
        float_element(op, name, x)
    return common_dtype(op, **arrays)
