"""Every step that a formula can take: its arithmetic, its rule for dtypes and its cost."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.simd import ELEMENTS, cast, like, maths, maximum, minimum, select, sqrt
from cpukernels.simd.integers import divide_integers, integer_power
from cpukernels.simd.maths.floats import bits_of, copysign, to_whole
from cpukernels.simd.maths.sigmoids import gelu_slope
from cpukernels.simd.narrow import narrow, widen
from cpukernels.simd.remainder import divide_floats

# Takes each argument's dtype, or `int` or `float` for a Python scalar, which is weak (NEP 50), and
# then the step's detail. Gives the dtypes that the arguments are converted to, and the result's.
Typing = Callable[..., tuple[np.dtype[Any], ...]]
_BOOL, _DOUBLE, _INDEX = np.dtype(bool), np.dtype(float), np.dtype(np.intp)


class Operation(NamedTuple):
    """One kind of step."""

    compute: Callable[..., Any]  # traced, on vectors or scalars that have been converted
    typing: Typing
    numpy: Callable[..., Any] | None = None  # what serves exotic dtypes
    instructions: int = 1  # roughly, for one vector of float32
    sees_element: bool = False  # whether `compute` is also told its result's, which may be 16 bits


class Over(NamedTuple):
    """The detail of a reduction."""

    axis: int | tuple[int, ...] | None
    keepdims: bool
    dtype: np.dtype[Any] | None = None
    ddof: float = 0.0


def _common(*kinds: Any) -> np.dtype[Any]:
    return np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))


def _all_alike(*kinds: Any) -> tuple[np.dtype[Any], ...]:
    return (_common(*kinds),) * (len(kinds) + 1)


def _all_floats(*kinds: Any) -> tuple[np.dtype[Any], ...]:
    """The typing in which integers give float64, as in SciPy."""
    dtype = _common(*kinds)
    return (_DOUBLE if dtype.kind in "biu" else dtype,) * (len(kinds) + 1)


def _fill_typing(x: Any, mask: Any, _value: Any) -> tuple[np.dtype[Any], ...]:
    if _common(mask) != _BOOL:
        raise TypeError(f"mask has dtype {_common(mask)}, expected bool")
    return _common(x), _BOOL, _common(x), _common(x)


def _assign_typing(x: Any, model: Any) -> tuple[np.dtype[Any], ...]:
    if not np.can_cast(x, model, "same_kind"):
        raise TypeError(f"an array of {model} cannot hold a {x} result")
    return model, model, model


def _filled(x: Any, mask: Any, value: Any) -> Any:
    _fill_typing(np.asarray(x).dtype, np.asarray(mask).dtype, value)
    return np.where(mask, np.array(value, np.asarray(x).dtype), x)


def _converted(x: Any, model: Any) -> Any:
    return np.asarray(x).astype(model.dtype)


def _ufunc(ufunc: Any, compute: Callable[..., Any], instructions: int = 1) -> Operation:
    return Operation(
        compute, lambda *kinds: ufunc.resolve_dtypes((*kinds, None)), ufunc, instructions
    )


def _comparison(ufunc: Any, compare: Callable[[Any, Any], Any]) -> Operation:
    """Integers compare by value, even where no one type holds both sides."""

    def typing(*kinds: Any) -> tuple[np.dtype[Any], ...]:
        if _common(*kinds).kind in "iu":
            kinds = tuple(np.dtype(np.int64) if kind is int else kind for kind in kinds)
        return ufunc.resolve_dtypes((*kinds, None))

    def compute(a: Any, b: Any) -> Any:
        if a.element == b.element:
            return compare(a, b)
        signed = a if a.kind == "i" else b
        if_negative = compare(-1, 0) if signed is a else compare(0, -1)
        return select(signed < 0, if_negative, compare(cast(a, "uint64"), cast(b, "uint64")))

    return Operation(compute, typing, ufunc)


def _unless_bool(function: Callable[..., Any], for_bool: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *rest: (for_bool if x.kind == "b" else function)(x, *rest)


def _reciprocal(x: Any) -> Any:
    return 1 / x if x.kind == "f" else select((x == 1) | ((x < 0) & (x == -1)), x, 0)


def _sign(x: Any) -> Any:
    return select(x > 0, 1, select(x < 0, -1, abs(x)))


def _relu(x: Any) -> Any:
    return select(x < 0, 0, x)  # NaN stays


def _power(x: Any, y: Any) -> Any:
    return maths.power(x, y) if x.kind == "f" else integer_power(x, y)


def _divmod(a: Any, b: Any) -> Any:
    return divide_floats(a, b) if a.kind == "f" else divide_integers(a, b)


def _ours(compute: Callable[..., Any], instructions: int) -> Operation:
    return Operation(compute, _all_floats, None, instructions)


def _gated(activation: Callable[[Any], Any], instructions: int) -> Operation:
    return _ours(lambda gate, up: activation(gate) * up, instructions)


def _rounded_to(x: Any, _model: Any, element: str) -> Any:
    return x if x.element == element else widen(narrow(x, element), element)


def _rounding(compute: Callable[[Any, Any], Any], in_floats: bool = False) -> Operation:
    """`np.round`, of x and a power of ten. The detail is the number of decimals."""

    def typing(x: Any, _scale: Any, decimals: int) -> tuple[np.dtype[Any], ...]:
        result, floats = np.round(np.empty(0, x), decimals).dtype, _all_floats(x)[0]
        return floats if in_floats else result, floats, result

    def unless_whole(x: Any, scale: Any, element: str) -> Any:
        return cast(compute(x, scale), ELEMENTS[element].register) if x.kind == "f" else x

    return Operation(unless_whole, typing, lambda x, _, decimals: np.round(x, decimals), 22, True)


def _largest(x: Any, element: str) -> Any:
    """The largest finite float. For the 16-bit ones `np.finfo` may need an import."""
    short = {"float16": 65504.0, "bfloat16": 255 * 2.0**120}
    return like(short.get(element) or float(np.finfo(element).max), x)


def _nan_to_num(x: Any, nan: Any, high: Any, low: Any) -> Any:
    if x.kind != "f":
        return x
    return select(x != x, nan, select(x == math.inf, high, select(x == -math.inf, low, x)))


def _view(function: Callable[..., Any]) -> Operation:
    """A step that computes nothing: see `views.py`."""
    return Operation(NotImplemented, lambda x, *_: (x, x), function, 0)


def _indexed(x: Any, *items: Any) -> Any:
    return x[tuple(slice(*item) if type(item) is tuple else item for item in items)]


def _reduction(name: str, dtypes: Callable[[Any, Any], tuple[Any, Any]]) -> Operation:
    """`dtypes` takes the elements' and the one asked for. It gives the terms' and the result's."""

    def typing(*given: Any) -> tuple[np.dtype[Any], ...]:
        *kinds, over = given
        term, result = dtypes(kinds[-1], over.dtype)
        return *[term] * len(kinds), result

    def with_numpy(x: Any, over: Over) -> Any:
        options: dict[str, Any] = {} if over.dtype is None else {"dtype": over.dtype}
        options |= {"ddof": over.ddof} if over.ddof else {}
        return getattr(np, name)(x, over.axis, keepdims=over.keepdims, **options)

    return Operation(NotImplemented, typing, with_numpy, 0)


def _sum_dtypes(x: Any, asked: Any) -> tuple[Any, Any]:
    usual = np.dtype({"b": np.int_, "i": np.int_, "u": np.uint}.get(x.kind, x))
    return (usual, usual) if asked is None else (asked, asked)


def _mean_dtypes(x: Any, asked: Any) -> tuple[Any, Any]:
    return _all_floats(x if asked is None else asked)  # type: ignore[return-value]


AVERAGES = "mean", "var", "std", "nanmean", "nanvar", "nanstd"
EXTREMES = "max", "min", "nanmax", "nanmin", "argmax", "argmin"
REDUCTIONS: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    **dict.fromkeys(("sum", "prod", "nansum"), _sum_dtypes),
    **dict.fromkeys(AVERAGES[:4], _mean_dtypes),
    **dict.fromkeys(AVERAGES[4:], lambda x, asked: (_DOUBLE, _mean_dtypes(x, asked)[1])),
    **dict.fromkeys(EXTREMES[:4], lambda x, _: (x, x)),
    **dict.fromkeys(EXTREMES[4:], lambda x, _: (x, _INDEX)),
    **dict.fromkeys(("any", "all"), lambda *_: (_BOOL, _BOOL)),
    "count_nonzero": lambda *_: (_BOOL, _INDEX),
}

_UFUNCS = (
    _ufunc(np.add, _unless_bool(operator.add, operator.or_)),
    _ufunc(np.subtract, operator.sub),
    _ufunc(np.multiply, _unless_bool(operator.mul, operator.and_)),
    _ufunc(np.divide, operator.truediv, 20),
    _ufunc(np.floor_divide, lambda a, b: _divmod(a, b)[0], 200),
    _ufunc(np.remainder, lambda a, b: _divmod(a, b)[1], 200),
    _ufunc(np.maximum, maximum, 3),
    _ufunc(np.minimum, minimum, 3),
    _ufunc(np.power, _power, 120),
    _ufunc(np.square, lambda x: x * x),
    _ufunc(np.reciprocal, _reciprocal, 20),
    _ufunc(np.negative, operator.neg),
    _ufunc(np.positive, lambda x: x),
    _ufunc(np.absolute, _unless_bool(abs, lambda x: x)),
    _ufunc(np.fabs, abs),
    _ufunc(np.sign, _sign, 4),
    _ufunc(np.copysign, copysign),
    *(_ufunc(getattr(np, x), partial(to_whole, how=x)) for x in ("floor", "ceil", "trunc", "rint")),
    _ufunc(np.sqrt, sqrt, 30),
    _ufunc(np.exp, maths.exp, 12),
    _ufunc(np.expm1, maths.expm1, 18),
    _ufunc(np.log, maths.log, 15),
    _ufunc(np.log1p, maths.log1p, 30),
    _ufunc(np.sin, maths.sin, 24),
    _ufunc(np.cos, maths.cos, 24),
    _ufunc(np.tanh, maths.tanh, 20),
    _ufunc(np.exp2, maths.exp2, 12),
    _ufunc(np.log2, maths.log2, 15),
    _ufunc(np.log10, maths.log10, 17),
    _ufunc(np.logaddexp, maths.logaddexp, 75),
    _ufunc(np.tan, maths.tan, 45),
    _ufunc(np.arcsin, maths.arcsin, 45),
    _ufunc(np.arccos, maths.arccos, 45),
    _ufunc(np.arctan, maths.arctan, 40),
    _ufunc(np.arctan2, maths.arctan2, 45),
    _ufunc(np.sinh, maths.sinh, 42),
    _ufunc(np.cosh, maths.cosh, 35),
    _ufunc(np.arcsinh, maths.arcsinh, 90),
    _ufunc(np.arccosh, maths.arccosh, 70),
    _ufunc(np.arctanh, maths.arctanh, 55),
    _ufunc(np.hypot, maths.hypot, 45),
    _ufunc(np.cbrt, maths.cbrt, 75),
    *(_ufunc(each, lambda x: x * (np.pi / 180)) for each in (np.radians, np.deg2rad)),
    *(_ufunc(each, lambda x: x * (180 / np.pi)) for each in (np.degrees, np.rad2deg)),
    _ufunc(np.fmax, lambda a, b: select((a > b) | (b != b), a, b), 3),
    _ufunc(np.fmin, lambda a, b: select((a < b) | (b != b), a, b), 3),
    _ufunc(np.signbit, lambda x: bits_of(x) < 0),
    _ufunc(np.isnan, lambda x: x != x),
    _ufunc(np.isinf, lambda x: (x - x != 0) & (x == x) if x.kind == "f" else x != x),
    _ufunc(np.isfinite, lambda x: x - x == 0 if x.kind == "f" else x == x),
    _ufunc(np.invert, operator.invert),
    _ufunc(np.bitwise_and, operator.and_),
    _ufunc(np.bitwise_or, operator.or_),
    _ufunc(np.bitwise_xor, operator.xor),
    _ufunc(np.logical_not, lambda x: x == 0),
    _ufunc(np.logical_and, lambda a, b: (a != 0) & (b != 0)),
    _ufunc(np.logical_or, lambda a, b: (a != 0) | (b != 0)),
    _ufunc(np.logical_xor, lambda a, b: (a != 0) ^ (b != 0)),
)
COMPARISONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
# Exponents that are worth a formula of their own. The steps still take the exponent, for its type.
SIMPLE_POWERS = {n: "power 1/2" if n == 0.5 else f"power {n}" for n in (-1, 0.5, 1, 2, 3, 4)}

OPERATIONS: dict[str, Operation] = {
    **{each.numpy.__name__: each for each in _UFUNCS if each.numpy},
    **{name: _comparison(getattr(np, name), each) for name, each in COMPARISONS.items()},
    "power 1": _ufunc(np.power, lambda x, _: x),
    "power 2": _ufunc(np.power, lambda x, _: x * x),
    "power 3": _ufunc(np.power, lambda x, _: x * x * x, 2),
    "power 4": _ufunc(np.power, lambda x, _: (x * x) * (x * x), 2),
    "power 1/2": _ufunc(np.power, lambda x, _: sqrt(x), 30),
    "power -1": _ufunc(np.power, lambda x, _: _reciprocal(x), 20),
    "where": Operation(select, lambda _, a, b: (_BOOL, *_all_alike(a, b)), np.where),
    "masked_fill": Operation(lambda x, mask, value: select(mask, value, x), _fill_typing, _filled),
    "clip": Operation(lambda x, low, high: minimum(maximum(x, low), high), _all_alike, np.clip, 6),
    "clip below": Operation(maximum, _all_alike, lambda x, low: np.clip(x, low, None), 3),
    "clip above": Operation(minimum, _all_alike, lambda x, high: np.clip(x, None, high), 3),
    "copy": Operation(lambda x: x, _all_alike, np.array),
    # These give their first argument the dtype of the second. Only `astype` rounds to 16 bits.
    "like": Operation(lambda x, _: x, lambda _, model: (model,) * 3, _converted, 0),
    "astype": Operation(_rounded_to, lambda _, model: (model,) * 3, _converted, 1, True),
    "assign": Operation(lambda x, _: x, _assign_typing, _converted),
    "round": _rounding(lambda x, scale: to_whole(x * scale) / scale),
    "round to tens": _rounding(lambda x, scale: to_whole(x / scale) * scale, in_floats=True),
    "largest": Operation(
        _largest, _all_floats, lambda x: np.finfo(_all_floats(x.dtype)[0]).max, 0, True
    ),
    "nan_to_num": Operation(
        _nan_to_num,
        lambda x, *_: (_common(x), *_all_floats(x, x), _common(x)),
        lambda x, *numbers: np.nan_to_num(x, True, *numbers),
        6,
    ),
    "index": _view(_indexed),
    **{name: _view(getattr(np, name)) for name in ("transpose", "swapaxes", "reshape")},
    **{name: _reduction(name, dtypes) for name, dtypes in REDUCTIONS.items()},
    # What `formula.expanded` makes the reductions that skip NaN of.
    "nan to zero": Operation(lambda x: select(x == x, x, 0), _all_alike, None, 2),
    "to float64": Operation(lambda x: x, lambda _: (_DOUBLE, _DOUBLE)),
    "squared deviation": _ours(lambda x, mean: select(x == x, (x - mean) * (x - mean), -1), 4),
    "relu": Operation(_relu, _all_alike),
    "erf": _ours(maths.erf, 18),
    "sigmoid": _ours(maths.sigmoid, 20),
    "silu": _ours(maths.silu, 20),
    "gelu": _ours(maths.gelu, 32),
    "gelu slope": _ours(gelu_slope, 30),
    "gelu_tanh": _ours(maths.gelu_tanh, 28),
    "swiglu": _gated(maths.silu, 21),
    "geglu": _gated(maths.gelu, 33),
    "geglu_tanh": _gated(maths.gelu_tanh, 29),
}
