"""Calls that NumPy would leave to an argument, such as a pandas Series, go to NumPy.

Such an object has rules of its own, for labels, missing values, units or laziness, which a kernel
that read only its values would ignore.
"""

import time
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpukernels.dispatch.algorithm import Explained, Plan
from cpukernels.dispatch.profiling import record
from cpukernels.dispatch.settings import current_settings
from cpukernels.dispatch.signature import Request, defaults_of
from cpukernels.runtime.arrays import ABSENT, as_array, is_tensor, overrides

_UFUNC, _FUNCTION = "__array_ufunc__", "__array_function__"


def _each(names: str, *protocols: str, method: bool = False) -> dict[str, Any]:
    return {name: (protocols, name if method else "") for name in names.split()}


# The protocols that NumPy's function follows, and the method of its array that it calls.
_HOOKS: dict[str, tuple[tuple[str, ...], str]] = {
    **_each("add subtract multiply divide power maximum minimum matmul", _UFUNC),
    **_each("sqrt exp expm1 log log1p sin cos tanh", _UFUNC, method=True),
    **_each("log2 log10 exp2 tan arcsin arccos arctan sinh cosh cbrt", _UFUNC, method=True),
    **_each("square reciprocal arctan2 hypot logaddexp", _UFUNC),
    "abs": ((_UFUNC,), "__abs__"),
    "negative": ((_UFUNC,), "__neg__"),
    **_each("sum prod mean var std max min cumsum clip any all", _UFUNC, _FUNCTION, method=True),
    **_each("argmax argmin argsort take compress transpose", _FUNCTION, method=True),
    **_each("sort take_along_axis concatenate where", _FUNCTION),
    **_each("count_nonzero nansum nanmean nanvar nanstd nanmin nanmax", _FUNCTION),
    **_each("dot tensordot einsum stack pad median quantile partition bincount", _FUNCTION),
    **_each("searchsorted", _FUNCTION, method=True),
    **_each("vecdot", _UFUNC),
}
_PLAIN = frozenset({np.ndarray, types.NoneType, bool, int, float, complex, list, tuple})


def defers(op: str, operands: Sequence[Any]) -> bool:
    """Whether NumPy has this operator, and would leave it to one of these arguments.

    A tensor and `np.matrix` have methods too, but only for the type and shape of the result.
    """
    protocols, method = _HOOKS.get(op, ((), ""))
    for position, x in enumerate(operands):
        if type(x) in _PLAIN or issubclass(type(x), np.generic) or is_tensor(x):
            continue
        if overrides(x, *protocols) or (method and type(x) is types.GeneratorType):
            return True
        if method and not position and type(x) is not np.matrix and overrides(x, method):
            return True
    return False


def call_numpy(op: str, out: Any, algo: Any, arguments: tuple[Any, ...] | None) -> Any:
    """NumPy's answer to a call of `op`. For `arguments`, see `Request`."""
    request = Request(op, arguments, out, algo)
    given, defaults = request.by_name(), defaults_of(op)
    del given["algo"]
    operands = [given.pop(name) for name, default in defaults.items() if default is ABSENT]
    if op == "clip":  # NumPy wants both bounds
        names = ("a_min", "a_max") if given["min"] is given["max"] is None else ("min", "max")
        operands += map(given.pop, names)
    options = {name: x for name, x in given.items() if x is not defaults[name] or name == "axis"}
    pieces = operands[0] if op in ("concatenate", "stack") else ()
    for x in (*operands, *options.values(), *pieces):
        if x is ABSENT or issubclass(type(x), np.ma.MaskedArray):
            as_array(x, op)  # which refuses it
    return hand_over(request, getattr(np, op), operands, options)


def hand_over(
    request: Request, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Call a function in place of a kernel, as the algorithm `numpy`."""
    op, algo = request.op, request.algo
    if not (algo is None or (isinstance(algo, str) and algo == "numpy")):
        reason = "is illegal here: an argument has rules of its own"
        raise ValueError(f"{op}: algo={algo!r} {reason}; legal: numpy")
    settings, start = current_settings(), time.perf_counter()
    if settings.explaining:
        raise Explained(Plan(op, "numpy", {}, {"numpy": 0.0}, 0, 0, 0, 1), None)
    result = function(*args, **keywords)
    if settings.logs:
        record(settings, request, "numpy", tuple(x for x in args if hasattr(x, "shape")), start)
    return result
