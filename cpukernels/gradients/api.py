"""`vjp`: its checks, and the way from positions and keywords to a rule and back."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpukernels.dispatch.family import public
from cpukernels.dispatch.signature import OPERATORS
from cpukernels.formats.quantized import Quantized
from cpukernels.gradients import attention, convolutions, indexing, norms, windows  # noqa: F401
from cpukernels.gradients.formulas import fused_rule
from cpukernels.gradients.rules import RULES, Call, Gradients, Rule, converted
from cpukernels.ops.elementwise.fusion import Fused, as_operand
from cpukernels.ops.matmul.weights import Packed
from cpukernels.runtime.arrays import ABSENT, Array, as_array, as_out, intake, is_sparse
from cpukernels.runtime.dtypes import kind_of
from cpukernels.runtime.options import whole_number


def _as_array(x: Any, is_asked: bool) -> Any:
    """An array-like as an array. A NumPy scalar becomes one only for the sake of its gradient."""
    if type(x) is np.ndarray and x.dtype.isnative:
        return x
    if x is ABSENT or isinstance(x, Packed | Quantized) or is_sparse(x):
        return x
    array = np.asarray(x) if is_asked and isinstance(x, np.floating) else as_operand(x, "vjp")
    return x if array is None else intake(array, "vjp", any_strides=True)


def _is_float(x: Any, key: Any) -> bool:
    if type(x) is np.ndarray and x.dtype.kind in "fc" and not kind_of(x.dtype):
        raise TypeError(f"vjp: argument {key!r} has dtype {x.dtype}, expected a real float")
    return type(x) is np.ndarray and kind_of(x.dtype) == "f"


def _keys(name: str, wrt: Any, positions: Sequence[Any], known: Any) -> list[Any]:
    """Turn `wrt` into the keys of a call's arguments."""
    keys = []
    for each in wrt if isinstance(wrt, tuple | list) else (wrt,):
        if not isinstance(each, str):
            each = whole_number("vjp", "wrt", each, "made of positions and keywords")
        if each not in (known if isinstance(each, str) else range(len(positions))):
            raise ValueError(f"vjp: wrt has {each!r}, which is no argument of this call of {name}")
        keys.append(known[each] if isinstance(each, str) else positions[each])
    return keys


@functools.lru_cache(maxsize=512)
def _parameters(name: str, count: int, *keywords: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Check the form of a call. Give the operator's defaults, and its names as keys."""
    signature = inspect.signature(OPERATORS[name])
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    parameters = signature.parameters
    return {x: parameters[x].default for x in parameters}, {x: x for x in parameters}


def _bind(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Rule, Any, Any, Any]:
    """Give the rule, the keys that have gradients, the arguments by key, and the keys by name."""
    if isinstance(op, Fused):
        arguments = dict[Any, Any](enumerate(args)) | {"out": None, "algo": None} | kwargs
        names: Any = {name: i for i, name in enumerate(op.positional[: len(args)])}
        return fused_rule, arguments.keys() - {"out"}, arguments, names | {x: x for x in kwargs}
    name = getattr(op, "__name__", None)
    if not isinstance(name, str) or OPERATORS.get(name) is not op:
        expected = "expected an operator such as cpukernels.matmul, or a function under @fuse"
        raise TypeError(f"vjp: op is {name or op!r}, {expected}")
    if name not in RULES:
        raise TypeError(f"vjp: {name} has no gradient")
    defaults, names = _parameters(name, len(args), *kwargs)
    return *RULES[name], defaults | dict(zip(defaults, args, strict=False)) | kwargs, names


def _checked(dy: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    array = intake(dy, "pullback")
    if not kind_of(array.dtype):
        raise TypeError(f"pullback: dy has dtype {array.dtype}, expected a real float or integer")
    if array.shape != shape:
        raise ValueError(f"pullback: dy has shape {array.shape}, expected the result's {shape}")
    return np.asarray(converted(array, dtype))


def _cotangents(dy: Any, results: list[Any]) -> list[Any]:
    """Check `dy` for a tuple of results. Those that are no floats need no entry at its end."""
    given = [*dy] if isinstance(dy, tuple | list) else [dy]
    if len(given) > len(results) or any(kind_of(x) == "f" for _, x in results[len(given) :]):
        raise ValueError(
            f"pullback: expected a tuple of {len(results)} arrays, one for each result"
        )
    pairs = zip(given + [None] * (len(results) - len(given)), results, strict=True)
    return [None if x is None or kind_of(y[1]) != "f" else _checked(x, *y) for x, y in pairs]


@public
def vjp(
    op: Callable[..., Any], /, *args: Any, wrt: Any = None, **kwargs: Any
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """An operator's result, and the *pullback* that takes its gradient to those of the arguments.

    Parameters
    ----------
    op : operator or fused function
        A product, convolution, norm, pool, reduction, gather, scatter or elementwise operator,
        `attention`, `rope`, `interpolate`, a softmax or `cross_entropy`.
    *args, **kwargs
        Its arguments.
    wrt : tuple of int and str, optional
        The arguments whose gradients are wanted, by position or name. By default, all of `args`.

    Returns
    -------
    y
        `op(*args, **kwargs)`; for a scatter, its target. If the pullback reads it, it is read-only.
    pullback : callable
        Takes `dy`, of the shape of `y`, and gives a tuple with a gradient for each wanted argument:
        a new array of its shape and dtype, or None if it is no float array. It holds the arguments
        themselves and not copies, so change none of them before it has run.

    Raises
    ------
    TypeError
        If the operator has no gradient.

    Examples
    --------
    >>> y, pullback = ck.vjp(ck.multiply, np.array([2.0, 3.0]), np.array([10.0]))
    >>> pullback(np.ones(2))
    (array([10., 10.]), array([5.]))
    """
    function, differentiable, arguments, names = _bind(op, args, kwargs)
    positions = [*arguments][: len(args)]
    keys = positions if wrt is None else _keys(op.__name__, wrt, positions, names)
    for key in () if wrt is None else keys:
        if key not in differentiable and _is_float(_as_array(arguments[key], True), key):
            raise TypeError(f"vjp: {op.__name__} has no gradient for {key}")
    out = arguments.get("out")
    outs = [
        as_out(x, op.__name__) for x in (out if type(out) is tuple else (out,)) if x is not None
    ]
    for key in arguments.keys() & differentiable - {"target"}:
        x = arguments[key] = _as_array(arguments[key], key in keys)
        if outs and type(x) is np.ndarray and any(np.may_share_memory(x, each) for each in outs):
            arguments[key] = x.copy("K")
    given = {key: _as_array(arguments[key], True) for key in keys if key in differentiable}
    wanted = {key: (x.shape, x.dtype) for key, x in given.items() if _is_float(x, key)}
    y, backward = function(Call(op, arguments, wanted, positions))
    is_tuple = type(y) is tuple
    results = [(x.shape, x.dtype) for x in (as_array(x, "vjp") for x in (y if is_tuple else (y,)))]

    def pullback(dy: Any) -> tuple[Any, ...]:
        seeds = _cotangents(dy, results) if is_tuple else [_checked(dy, *results[0])]
        is_void = all(0 in shape for shape, _ in wanted.values())
        is_void = is_void or not any(x is not None and x.size for x in seeds)
        found = {} if is_void else backward(seeds if is_tuple else seeds[0])
        return tuple(
            _finished(found, key, *wanted[key], seeds) if key in wanted else None for key in keys
        )

    return y, pullback


def _finished(found: Gradients, key: Any, shape: Any, dtype: Any, seeds: list[Any]) -> Any:
    """A gradient as its argument has it. That of one that the result does not depend on is 0."""
    x = converted(found[key], dtype) if key in found else np.zeros(shape, dtype)
    if not shape:
        return x.reshape(())[()]
    is_shared = any(each is not None and np.may_share_memory(x, each) for each in seeds)
    return (x.copy("K") if is_shared else x).reshape(shape)
