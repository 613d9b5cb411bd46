"""A call in the terms of the public interface, which outlive any change inside the package.

Traces and tunings store these. A family is handed its operator's arguments in a private form, and
passing the public one along too would slow every call. So the few calls that need it, those that
are profiled or planned, read it from the operator's frame. An operator therefore must not rebind
a parameter to a private form.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np

from cpukernels.dispatch.settings import Settings
from cpukernels.runtime.arrays import ABSENT, as_array, overrides
from cpukernels.runtime.pool import pool

Signature = dict[str, Any]  # holds only what both JSON and TOML can

OPERATORS: dict[str, Callable[..., Any]] = {}
# NumPy's name for an array that may be passed as `x` too, and is stored as that.
_ALSO_X = dict.fromkeys(("argsort", "compress", "sort", "take", "transpose"), "a")
_ALSO_X["take_along_axis"] = "arr"
_DEEPEST = 13  # frames from an operator down to here
_LONGEST_OPTION = 8  # items; a longer list of numbers is an array


def arguments_of(op: str) -> dict[str, Any] | None:
    """Those of the running call of `op`, by name. None for a fused function."""
    code = getattr(OPERATORS.get(op), "__code__", None)
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_DEEPEST):
        if frame is None or frame.f_code is code:
            break
        frame = frame.f_back
    if frame is None or frame.f_code is not code:
        return None
    values = frame.f_locals
    return {name: values[name] for name in defaults_of(op)}


def signature_of(op: str, settings: Settings) -> Signature | None:
    """Of the running call of `op`. None for a fused function, which has no lasting name.

    Arguments at their defaults are left out, so that a new keyword changes no signature.
    """
    if (values := arguments_of(op)) is None:
        return None
    arguments = {
        "x" if name == _ALSO_X.get(op) else name: outline(values[name])
        for name, default in defaults_of(op).items()
        if type(values[name]) is not type(default) or values[name] != default
    }
    signature: Signature = {"threads": settings.threads or pool.threads, "mode": settings.mode}
    if settings.workspace_limit is not None:
        signature["workspace_limit"] = min(settings.workspace_limit, 2**63 - 1)  # TOML's largest
    return signature | {"arguments": arguments}


@functools.cache
def defaults_of(op: str) -> dict[str, Any]:
    """By parameter, with `ABSENT` for a required one."""
    parameters = inspect.signature(OPERATORS[op]).parameters
    return {
        name: ABSENT if each.default is each.empty else each.default
        for name, each in parameters.items()
        if name != "rng" and not (name == "x" and op in _ALSO_X)
    }


def outline(value: Any) -> Any:
    """An argument without its data. Anything but an array or a plain option has a "type"."""
    if isinstance(value, np.ndarray):
        dtype = value.dtype.name if value.dtype.isnative else value.dtype.str
        return {"dtype": dtype, "shape": list(value.shape), "strides": list(value.strides)}
    if isinstance(value, np.bool_ | np.integer | np.float32 | np.float64 | np.str_):
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return {"type": "float", "value": str(value)}
    if type(value) in (bool, float, str) or (type(value) is int and value.bit_length() < 64):
        return value
    if isinstance(value, list | tuple) and not _is_long_array(value):
        return [outline(each) for each in value]
    if isinstance(value, np.dtype | type):
        with suppress(TypeError):
            return {"type": "dtype", "value": np.dtype(value).name}
    return _outline_of_object(value)


def _is_long_array(items: Any) -> bool:
    return len(items) > _LONGEST_OPTION and isinstance(items[0], list | tuple | int | float)


def _outline_of_object(value: Any) -> Any:
    """`Packed` and `Quantized` stand in higher layers, and so are known by name."""
    kinds = {each.__name__ for each in type(value).__mro__}
    if "Quantized" in kinds:
        return _quantized("Quantized", value.format, value.shape, value.axis, value.block)
    if "PackedQuantized" in kinds:
        return _quantized("Packed", value.coding.format, *value.grid)
    if "Packed" in kinds:
        groups = {"groups": value.groups} if hasattr(value, "groups") else {}
        return {"type": "Packed", "dtype": value.dtype.name, "shape": list(value.shape), **groups}
    if hasattr(value, "nnz"):
        sizes = {"shape": list(map(int, value.shape)), "nnz": int(value.nnz)}
        return {"type": type(value).__name__, "dtype": value.dtype.name, **sizes}
    if overrides(value, "__array_function__"):  # it may be lazy, and costly to convert
        return {"type": type(value).__name__}
    if hasattr(value, "__array__") or isinstance(value, list | tuple | memoryview | range):
        with suppress(TypeError, ValueError):
            return outline(as_array(value, ""))
    return {"type": type(value).__name__}


def _quantized(kind: str, format: str, shape: Any, axis: Any, block: Any) -> dict[str, Any]:
    grid = {name: x for name, x in (("axis", axis), ("block", block)) if x is not None}
    return {"type": kind, "format": format, "shape": list(shape), **grid}
