"""`math`, `cmath`, NumPy's functions of scalars, and `cuda.fp16`.

Functions are evaluated in float64 and rounded once, so they may differ from the GPU's in the last
bits.
"""

import cmath
import functools
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from cpukernels.simt.frontend.contraction import fused_multiply_add
from cpukernels.simt.ir.builder import Builder, Rule, dtypes_of
from cpukernels.simt.ir.registry import RULES, Intrinsic, implements

_REAL = "f8 i8, f8 u8, f4 f4, f8 f8"
_PAIR = "f4 f4 f4, f8 f8 f8"
_COMPLEX = "c8 c8, c16 c16"


def _rounded_once(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        dtype = args[0].dtype if args[0].dtype.kind in "fc" else np.float64
        wide = np.result_type(dtype, np.float64)
        return np.asarray(function(*(each.astype(wide) for each in args))).astype(dtype)[()]

    return run


def _each(function: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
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
    return lambda b, *args: b.overloaded(name, function, cases, *args, flops=flops)


_INVERSES = {f"a{x}": getattr(np, f"arc{x}") for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_BOTH = {x: getattr(np, x) for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "sqrt")}
_BOTH |= {"log": np.log, "log10": np.log10, **_INVERSES}
_UNARY: dict[str, Any] = {
    **_BOTH,
    **{x: getattr(np, x) for x in ("exp2", "expm1", "log2", "log1p", "degrees", "radians")},
    **{x: getattr(np, x) for x in ("floor", "ceil", "trunc", "fabs", "cbrt")},
    "erf": _each(math.erf, lambda x: math.nan),
    "erfc": _each(math.erfc, lambda x: math.nan),
    "gamma": _each(math.gamma, _gamma_at_a_pole),
    "lgamma": _each(math.lgamma, lambda x: math.inf),
}
_BINARY: dict[str, Any] = {
    "copysign": np.copysign,
    "fmod": np.fmod,
    "remainder": _each(math.remainder, lambda x, y: math.nan),
}
for _name, _function in _UNARY.items():
    RULES[getattr(math, _name)] = _rule(_name, _rounded_once(_function), f"{_REAL}, f2 f2")
for _name, _function in _BINARY.items():
    RULES[getattr(math, _name)] = _rule(_name, _rounded_once(_function), _PAIR)
for _name, _function in (("atan2", np.arctan2), ("hypot", np.hypot)):
    _cases = f"f8 i8 i8, f8 u8 u8, {_PAIR}"
    RULES[getattr(math, _name)] = _rule(_name, _rounded_once(_function), _cases)
for _name, _function in _BOTH.items():
    RULES[getattr(cmath, _name)] = _rule(_name, _rounded_once(_function), _COMPLEX)
for _name in ("isnan", "isinf", "isfinite"):
    RULES[getattr(math, _name)] = _rule(_name, getattr(np, _name), "? i8, ? u8, ? f4, ? f8", 0)
    RULES[getattr(cmath, _name)] = _rule(_name, getattr(np, _name), "? c8, ? c16", 0)
RULES[math.pow] = _rule("pow", _rounded_once(np.power), f"{_PAIR}, f4 f4 i4, f8 f8 i4")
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
        z = _each(cmath.rect, lambda r, phi: complex(math.nan, math.nan))(r, phi)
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


def _ufunc(function: np.ufunc, b: Builder, *args: Any) -> Any:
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

_HALF: dict[str, tuple[Any, str]] = {
    **{x: (getattr(operator, x), "? f2 f2") for x in ("eq", "ne", "ge", "gt", "le", "lt")},
    **{x: (getattr(operator, x), "f2 f2 f2") for x in ("add", "sub", "mul")},
    **{"div": (operator.truediv, "f2 f2 f2"), "fma": (fused_multiply_add, "f2 f2 f2 f2")},
    **{"max": (np.fmax, "f2 f2 f2"), "min": (np.fmin, "f2 f2 f2")},
    **{
        name: (_rounded_once(function), "f2 f2")
        for name, function in (
            *((x, getattr(np, x)) for x in ("sin", "cos", "log", "log2", "log10", "exp", "exp2")),
            *((x, getattr(np, x)) for x in ("sqrt", "floor", "ceil", "rint", "trunc", "abs")),
            *(("neg", np.negative), ("rcp", np.reciprocal), ("exp10", lambda x: 10.0**x)),
            ("rsqrt", lambda x: 1 / np.sqrt(x)),
        )
    },
}
fp16 = SimpleNamespace(
    **{
        f"h{name}": Intrinsic(_rule(name, function, cases, 1 + (name == "fma")), f"fp16.h{name}")
        for name, (function, cases) in _HALF.items()
    }
)
