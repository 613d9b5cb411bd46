"""A user's kernel as a contender: giving it an operator's arguments, and checking its result."""

import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np

from cpukernels.ops.matmul.weights import Packed
from cpukernels.tuning.calls import Call, strided_copy
from cpukernels.tuning.user_kernels import UserKernel, cause

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


def _own(x: Any) -> Any:
    """A plain array that a kernel may spoil without harm to the other contenders."""
    if isinstance(x, list):
        return list(map(_own, x))
    return strided_copy(np.asarray(x)) if isinstance(x, np.ndarray | Packed) else x


def _split(call: Call) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
    """A call's arrays and required arguments; the options that it sets; and all their defaults."""
    signature = inspect.signature(call.op)
    given = signature.bind(*call.args, **call.kwargs).arguments
    arrays: list[Any] = []
    options, defaults = {}, {}
    for name, p in signature.parameters.items():
        is_operand = p.default is p.empty or hasattr(given.get(name), "shape")
        if p.kind is p.VAR_POSITIONAL:
            arrays += map(_own, given.get(name, ()))
        elif is_operand and p.kind is not p.KEYWORD_ONLY:
            arrays.append(_own(given[name]))
        elif name not in ("out", "algo"):
            defaults[name] = p.default
            if name in given and repr(given[name]) != repr(p.default):
                options[name] = _own(given[name])
    return arrays, options, defaults


def _contender(kernel: UserKernel, call: Call) -> tuple[partial[Any], dict[str, Any]]:
    """Bind a kernel to a call, and name the options that it has no parameter for."""
    arrays, options, defaults = _split(call)
    try:
        signature = inspect.signature(kernel.function)
    except ValueError:  # a builtin may not tell
        return partial(kernel.function, *arrays, **options), {}
    parameters = list(signature.parameters.values())
    named = [p for p in parameters[len(arrays) :] if p.kind not in _VARIADIC]
    keywords = {p.name: defaults[p.name] for p in named if p.name in defaults}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    keywords |= {name: x for name, x in options.items() if takes_any or name in keywords}
    out = [p.name for p in named if p.default is p.empty and p.name not in keywords][:1]
    try:
        signature.bind(*arrays, **keywords, **dict.fromkeys(out))
    except TypeError as error:
        raise TypeError(
            f"{kernel.name} takes ({', '.join(signature.parameters)}), and {call.op.__name__} has"
            f" {len(arrays)} to pass by position: {error}"
        ) from None
    run = partial(kernel.function, *arrays, **keywords)
    unseen = {name: x for name, x in options.items() if name not in keywords}
    if not out:
        return run, unseen
    ours = np.asarray(call())

    def into_new_array() -> Any:
        result = np.zeros(ours.shape, ours.dtype)
        run(**{out[0]: result})
        return result

    return partial(into_new_array), unseen


def challenger(kernel: UserKernel, call: Call | None) -> Callable[[], Any]:
    """A kernel's call on a case's arguments, once its result is within the operator's bound.

    It gets copies of the arrays by position, and the options that it has parameters for by name.
    One further required parameter gets an array of zeros, for the result. Without that, a kernel
    that returns None works in place on its first array.
    """
    from cpukernels.testing import assert_close  # which no other run needs

    if call is None:
        raise ValueError(f"{kernel.name} cannot race here, as the case is not one operator's call")
    run, unseen = _contender(kernel, call)
    try:
        with redirect_stdout(sys.stderr):
            result = run()
    except (Exception, SystemExit) as error:
        raise RuntimeError(f"{kernel.name} raised {cause(error)}") from None
    hints = [f"It has no parameter for {name}={x!r}." for name, x in unseen.items()]
    if result is None:
        result = run.args[0]
        hints.append("It returned None, so its first argument was checked.")
    try:
        assert_close(result, call.op, *call.args, **call.kwargs)
    except AssertionError as error:
        raise AssertionError("\n".join([f"{kernel.name} is wrong: {error}", *hints])) from None
    return run
