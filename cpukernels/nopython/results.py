"""The type of a call's result, from a dry run of the operator on small stand-ins.

No operator states its rules a second time. Instead, a few extents and options are tried until its
own checks pass. Each real result is compared with the type that this has given.
"""

import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cpukernels.dispatch.settings import changed_settings
from cpukernels.jit.frames import NOTHING, Kind, function_of, leaves
from cpukernels.nopython.weights import weight_like
from cpukernels.ops.elementwise.fusion import Fused

_EXTENTS = 2, 1, 3
_OPTIONS = "literal", "default", "index", "two"  # what stands in for an integer
_LARGEST_LITERAL = 16  # a larger one decides no type, but might make a result large


def names_of(function: Any, count: int, keywords: tuple[str, ...]) -> list[str]:
    """The parameter that takes each argument of a call; "" if it is not one of ours."""
    parameters = () if isinstance(function, Fused) else inspect.signature(function).parameters
    named = itertools.takewhile(lambda x: x.kind < x.VAR_POSITIONAL, dict(parameters).values())
    positional = itertools.chain((each.name for each in named), itertools.repeat(""))
    return [*itertools.islice(positional, count - len(keywords)), *keywords]


def call(function: Any, values: Sequence[Any], keywords: tuple[str, ...]) -> Any:
    """Call a function. The keywords name the last values."""
    split = len(values) - len(keywords)
    return function(*values[:split], **dict(zip(keywords, values[split:], strict=True)))


def scalar(dtype: np.dtype[Any], number: Any) -> Any:
    """A number of this dtype: Python's own, which adapts to an array's dtype, if there is one."""
    value = np.asarray(number).astype(dtype)[()]
    return value.item() if dtype in (np.bool_, np.int64, np.float64) else value


def _stand_in(kind: Kind, extent: int, order: Any, option: str, default: Any, index: int) -> Any:
    match kind.form:
        case "array":  # as indices, zeros are in range
            return np.full((extent,) * kind.ndim, kind.dtype.kind not in "iu", kind.dtype, order)
        case "weight":
            return weight_like(kind, (extent,) * kind.ndim)
        case "tuple":
            items = enumerate(kind.value)
            return tuple(_stand_in(x, extent, order, option, None, i) for i, x in items)
        case "function":
            return function_of(kind)
        case "constant":
            return kind.value
    if kind.dtype.kind == "b":
        return bool(kind.value)
    usual = default if type(default) in (int, float) else 1
    is_small = kind.value is not None and abs(kind.value) <= _LARGEST_LITERAL
    numbers = kind.value if is_small else usual, usual, index, 2
    return scalar(kind.dtype, numbers[_OPTIONS.index(option)])


def _choices(values: Sequence[Any], applies: Sequence[bool]) -> Iterator[list[Any]]:
    """Give all arguments one value. Then give another to one argument, if it `applies` to that."""
    yield from ([value] * len(applies) for value in values[: None if any(applies) else 1])
    for (most, other), i in itertools.product(
        itertools.permutations(values, 2), range(len(applies))
    ):
        if applies[i]:
            yield [other if j == i else most for j in range(len(applies))]


def _attempts(kinds: Sequence[Kind], defaults: Sequence[Any], order: str) -> Iterator[list[Any]]:
    forms = [{leaf.form for leaf in leaves([kind])} for kind in kinds]
    for options in _choices(_OPTIONS, ["scalar" in each for each in forms]):
        for extents in _choices(_EXTENTS, [bool(each & {"array", "weight"}) for each in forms]):
            parts = zip(kinds, extents, options, defaults, strict=True)
            yield [_stand_in(kind, n, order, x, default, 0) for kind, n, x, default in parts]


def _kind_of(op: str, result: Any, order: str) -> Kind:
    """With Fortran's order, a result is C-contiguous only if it shows that it does not follow."""
    if result is None:
        return NOTHING
    if isinstance(result, tuple):
        return Kind("tuple", value=tuple(_kind_of(op, each, order) for each in result))
    if isinstance(result, np.ndarray):
        keeps_c = order == "C" or result.ndim < 2 or not result.flags.f_contiguous
        layout = "C" if keeps_c and result.flags.c_contiguous else "A"
        return Kind("array", result.dtype, result.ndim, layout)
    if isinstance(result, np.generic | int | float):
        return Kind("scalar", np.asarray(result).dtype)
    raise TypeError(f"{op}: the result would be a {type(result).__name__}, which @njit cannot hold")


@functools.lru_cache(maxsize=1024)
def result_kind(function: Any, kinds: tuple[Kind, ...], keywords: tuple[str, ...]) -> Kind:
    """Type a call, or raise a TypeError."""
    op, names, defaults = function.__name__, names_of(function, len(kinds), keywords), {}
    if not isinstance(function, Fused):
        signature = inspect.signature(function)
        try:
            call(signature.bind, kinds, keywords)
        except TypeError as error:
            raise TypeError(f"{op}: {error}") from None
        if str(signature.return_annotation) == "None":
            return NOTHING
        defaults = {name: each.default for name, each in signature.parameters.items()}
    if "out" in names and (out := kinds[names.index("out")]) != NOTHING:
        if any(leaf.form != "array" for leaf in leaves([out])):
            raise TypeError(f"{op}: out must be an array, or a tuple of arrays, inside @njit")
        is_wrapped = out.form == "tuple" and len(out.value) == 1
        return Kind("argument", value=(names.index("out"), *[0] * is_wrapped))
    # A call that is logged leaves no shortcut.
    with changed_settings(dry=True, explaining=False, logs=([],)), np.errstate(all="ignore"):
        return _search(function, kinds, keywords, names, list(map(defaults.get, names)))


def _search(
    function: Any, kinds: Sequence[Kind], keywords: Any, names: list[str], defaults: list[Any]
) -> Kind:
    op, arrays = function.__name__, [x for x in leaves(kinds) if x.form == "array"]
    order, refusals = "F" if any(x.ndim > 1 and x.layout != "C" for x in arrays) else "C", []

    def attempt(values: list[Any]) -> Kind | None:
        try:
            result = call(function, values, keywords)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            refusals.append(error)
            return None
        return _kind_of(op, result, order)

    for values in _attempts(kinds, defaults, order):
        if found := attempt(values):
            for i, kind in enumerate(kinds):
                is_flag = kind == Kind("scalar", np.dtype(bool)) and names[i]
                if is_flag and attempt([*values[:i], True, *values[i + 1 :]]) not in (None, found):
                    reason = "decides the type of the result, so it must be a constant inside @njit"
                    raise TypeError(f"{op}: {names[i]} {reason}")
            return found
    wrong_types = [each for each in refusals if isinstance(each, TypeError)]
    if wrong_types or not arrays:
        raise TypeError(str((wrong_types or refusals)[0]))
    # A rank or an option is wrong. The call itself will say so, with its real shapes.
    return Kind("array", arrays[0].dtype, arrays[0].ndim)
