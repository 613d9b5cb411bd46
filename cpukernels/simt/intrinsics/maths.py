"""`math`, `cmath`, and NumPy's ufuncs.

Functions are evaluated in float64 and rounded once, so they may differ from the GPU's in the last
bits.
"""

import cmath
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.simt.frontend.contraction import fused_multiply_add
from cpukernels.simt.intrinsics.arrays import Array
from cpukernels.simt.ir.builder import Builder, Rule, dtypes_of
from cpukernels.simt.ir.promotion import BFLOAT16
from cpukernels.simt.ir.registry import RULES, Intrinsic, implements

_REAL = "f8 i8, f8 u8, f4 f4, f8 f8"
_PAIR = "f4 f4 f4, f8 f8 f8"
_COMPLEX = "c8 c8, c16 c16"


def rounded_once(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        dtype = args[0].dtype if args[0].dtype.kind in "fcV" else np.dtype(np.float64)
        wide = np.complex128 if dtype.kind == "c" else np.float64
        return np.asarray(function(*(each.astype(wide) for each in args))).astype(dtype)[()]

    return run


def each_of(function: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """One of Python's functions over arrays, and the value to give where it raises."""

    def one(*args: Any) -> Any:
        try:
            return function(*args)
        except (ValueError, OverflowError):
            return otherwise(*args)

    return np.frompyfunc(one, otherwise.__code__.co_argcount, 1)


def _gamma_at_a_pole(x: float) -> float:
    return math.nan if x <= -1 else math.copysign(math.inf, x)


def _rule(name: str, function: Callable[..., Any], cases: str, flops: int = 1) -> Rule:
    def rule(b: Builder, *args: Any) -> Any:
        result = b.overloaded(name, function, cases, *args, flops=flops)
        is_narrow = dtypes_of(*args) == (BFLOAT16,) and result.dtype.kind == "f"
        return b.cast(result, BFLOAT16) if is_narrow else result

    return rule


_INVERSES = {f"a{x}": getattr(np, f"arc{x}") for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_BOTH = {x: getattr(np, x) for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "sqrt")}
_BOTH |= {"log": np.log, "log10": np.log10, **_INVERSES}
UNARY: dict[str, Any] = {
    **_BOTH,
    **{x: getattr(np, x) for x in ("exp2", "expm1", "log2", "log1p", "degrees", "radians")},
    **{x: getattr(np, x) for x in ("floor", "ceil", "trunc", "fabs", "cbrt")},
    "erf": each_of(math.erf, lambda x: math.nan),
    "erfc": each_of(math.erfc, lambda x: math.nan),
    "gamma": each_of(math.gamma, _gamma_at_a_pole),
    "lgamma": each_of(math.lgamma, lambda x: math.inf),
}
BINARY: dict[str, Any] = {
    "copysign": np.copysign,
    "fmod": np.fmod,
    "remainder": each_of(math.remainder, lambda x, y: math.nan),
}
for _name, _function in UNARY.items():
    RULES[getattr(math, _name)] = _rule(_name, rounded_once(_function), f"{_REAL}, f2 f2")
for _name, _function in BINARY.items():
    RULES[getattr(math, _name)] = _rule(_name, rounded_once(_function), _PAIR)
for _name, _function in (("atan2", np.arctan2), ("hypot", np.hypot)):
    _cases = f"f8 i8 i8, f8 u8 u8, {_PAIR}"
    RULES[getattr(math, _name)] = _rule(_name, rounded_once(_function), _cases)
for _name, _function in _BOTH.items():
    RULES[getattr(cmath, _name)] = _rule(_name, rounded_once(_function), _COMPLEX)
for _name in ("isnan", "isinf", "isfinite"):
    RULES[getattr(math, _name)] = _rule(_name, getattr(np, _name), "? i8, ? u8, ? f4, ? f8", 0)
    RULES[getattr(cmath, _name)] = _rule(_name, getattr(np, _name), "? c8, ? c16", 0)
RULES[math.pow] = _rule("pow", rounded_once(np.power), f"{_PAIR}, f4 f4 i4, f8 f8 i4")
RULES[math.ldexp] = _rule("ldexp", np.ldexp, "f4 f4 i4, f8 f8 i4")
RULES[math.nextafter] = _rule("nextafter", np.nextafter, _PAIR)
RULES[cmath.phase] = _rule("phase", np.angle, "f4 c8, f8 c16")
_logarithm = RULES[cmath.log]


@implements(cmath.log)
def _complex_logarithm(b: Builder, z: Any, base: Any = None) -> Any:
    if base is None:
        return _logarithm(b, z)
    return b.apply(operator.truediv, _logarithm(b, z), _logarithm(b, base))


@implements(cmath.polar)
def _polar(b: Builder, z: Any) -> Any:
    return b.apply(abs, z), b.apply(cmath.phase, z)


@implements(cmath.rect)
def _rect(b: Builder, r: Any, phi: Any) -> Any:
    def run(r: Any, phi: Any) -> Any:
        z = each_of(cmath.rect, lambda r, phi: complex(math.nan, math.nan))(r, phi)
        return np.asarray(z).astype(np.result_type(r.dtype, np.complex64))[()]

    return b.overloaded("rect", run, "c8 f4 f4, c16 f8 f8", r, phi, flops=4)


def _float(b: Builder, x: Any) -> Any:
    return x if dtypes_of(x)[0] == np.float32 else b.cast(x, np.float64)


@implements(math.frexp)
def _frexp(b: Builder, x: Any) -> Any:
    x = _float(b, x)
    return b.compute("frexp", np.frexp, [x], [x.dtype, np.int32])


@implements(math.modf)
def _modf(b: Builder, x: Any) -> Any:
    x = _float(b, x)
    return b.compute("modf", np.modf, [x], [x.dtype, x.dtype])


def _into(function: np.ufunc, b: Any, *args: Any) -> None:
    """`function(*inputs, out)`, element by element in each thread. The inputs broadcast."""
    *inputs, out = args
    if not out.shape:
        scalars = (x.item(b, ()) if isinstance(x, Array) else x for x in inputs)
        out.set_item(b, (), _ufunc(function, b, *scalars))
        return
    if any(isinstance(x, Array) and len(x.shape) > len(out.shape) for x in inputs):
        raise TypeError(f"an input of {function.__name__} has more dimensions than its output")
    along = [isinstance(x, Array) and len(x.shape) == len(out.shape) for x in args]
    for each in itertools.compress(inputs, along):
        sizes = [each.shape[0], out.shape[0]]
        b.require(lambda x, y: (x == y) | (x == 1), sizes, "the shapes differ")

    def body(k: Any) -> None:
        rows = (
            x.view_at(b, b.apply(operator.mod, k, x.shape[0])) if is_along else x
            for x, is_along in zip(args, along, strict=True)
        )
        _into(function, b, *rows)

    b.repeat(out.shape[0], body)


def _ufunc(function: np.ufunc, b: Builder, *args: Any) -> Any:
    if len(args) == function.nin + 1 and isinstance(args[-1], Array):
        _into(function, b, *args)
        return args[-1]
    *taken, result = function.resolve_dtypes((*dtypes_of(*args), None))
    if result == np.float16 and all(each.dtype.kind != "f" for each in args):
        taken, result = [np.dtype(np.float32)] * len(args), np.dtype(np.float32)
    operands = list(map(b.cast, args, taken))
    return b.compute(function.__name__, function, operands, result, int(result.kind == "f"))


for _function in vars(np).values():
    if isinstance(_function, np.ufunc) and _function.nout == 1 and not _function.signature:
        RULES.setdefault(_function, functools.partial(_ufunc, _function))


fma = Intrinsic(_rule("fma", fused_multiply_add, "f4 f4 f4 f4, f8 f8 f8 f8", 2), "fma")
cbrt = Intrinsic(RULES[math.cbrt], "cbrt")
