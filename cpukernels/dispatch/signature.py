"""A call in the terms of the public interface, which outlive any change inside the package.

Traces and tunings store these. A family plans from its operator's arguments in a private form, so
the operator hands over the public ones too, as a bare tuple that a repeated call never opens.
"""

import functools
import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.settings import Settings
from cpukernels.runtime.arrays import ABSENT, as_array, overrides
from cpukernels.runtime.pool import pool

Signature = dict[str, Any]  # holds only what both JSON and TOML can

OPERATORS: dict[str, Callable[..., Any]] = {}
# NumPy's name for an array that may be passed as `x` too, and is stored as that.
_ALSO_X = dict.fromkeys(("argsort", "compress", "sort", "take", "transpose"), "a")
_ALSO_X["take_along_axis"] = "arr"
_LONGEST_OPTION = 8  # items; a longer list of numbers is an array


class Request(NamedTuple):
    """A call as its caller made it."""

    op: str
    # In the operator's order, without `out` and `algo`. None for a call from within the package,
    # and for a fused function, which has no lasting name.
    arguments: tuple[Any, ...] | None
    out: Any
    algo: Any

    def by_name(self) -> dict[str, Any]:
        """All arguments, in the operator's order."""
        values, last = iter(self.arguments or ()), {"out": self.out, "algo": self.algo}
        return {x: last[x] if x in last else next(values) for x in defaults_of(self.op)}


def signature_of(request: Request, settings: Settings) -> Signature | None:
    """Describe a call. Defaults are left out, so that a new keyword changes no signature."""
    if request.arguments is None:
        return None
    op, values = request.op, request.by_name()
    arguments = {
        stored_name(op, name): outline(values[name])
        for name, default in defaults_of(op).items()
        if type(values[name]) is not type(default) or values[name] != default
    }
    signature: Signature = {"threads": settings.threads or pool.threads, "mode": settings.mode}
    if settings.workspace_limit is not None:
        signature["workspace_limit"] = min(settings.workspace_limit, 2**63 - 1)  # TOML's largest
    return signature | {"arguments": arguments}


def stored_name(op: str, name: str) -> str:
    """The name that a signature has for a parameter."""
    return "x" if name == _ALSO_X.get(op) else name


@functools.cache
def defaults_of(op: str) -> dict[str, Any]:
    """An operator's defaults by parameter, with `ABSENT` for a required one."""
    parameters = inspect.signature(OPERATORS[op]).parameters
    return {
        name: ABSENT if each.default is each.empty else each.default
        for name, each in parameters.items()
        if name != "rng" and not (name == "x" and op in _ALSO_X)
    }


@functools.singledispatch
def outline(value: Any) -> Any:
    """An argument without its data. Anything but an array or a plain option has a "type".

    `Packed` and `Quantized` register their own.
    """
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
    if hasattr(value, "nnz"):
        sizes = {"shape": list(map(int, value.shape)), "nnz": int(value.nnz)}
        return {"type": type(value).__name__, "dtype": value.dtype.name, **sizes}
    if overrides(value, "__array_function__"):  # it may be lazy, and costly to convert
        return {"type": type(value).__name__}
    if hasattr(value, "__array__") or isinstance(value, list | tuple | memoryview | range):
        with suppress(TypeError, ValueError):
            return outline(as_array(value, ""))
    return {"type": type(value).__name__}
