"""NVIDIA's libdevice, as one table that both languages look their functions up in.

Elementary functions are evaluated in float64 and rounded once, also those named `fast_`.
"""

import ctypes
import ctypes.util
import functools
import math
import operator
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from cpukernels.simt.frontend.contraction import fused_multiply_add
from cpukernels.simt.intrinsics import threads
from cpukernels.simt.intrinsics.maths import BINARY, UNARY, each_of, rounded_once
from cpukernels.simt.ir.builder import convert
from cpukernels.simt.ir.program import DType

Function = Callable[..., Any]
MODES = ("rn", "rz", "rd", "ru")  # to the nearest, towards zero, down and up
TO_WHOLE = dict(zip(MODES, (np.rint, np.trunc, np.floor, np.ceil), strict=True))


@dataclass(frozen=True)
class Entry:
    family: str  # Triton's name, which is one for all types
    function: Function
    results: tuple[DType, ...]
    operands: tuple[DType, ...]

    def __call__(self, *args: Any) -> Any:
        found = self.function(*args)
        if len(self.results) == 1:
            return np.asarray(found).astype(self.results[0])[()]
        return tuple(np.asarray(x).astype(y)[()] for x, y in zip(found, self.results, strict=True))


TABLE: dict[str, Entry] = {}  # by the name in C, without `__nv_`


def _add(name: str, function: Function, signature: str, family: str = "") -> None:
    results, operands = (tuple(map(np.dtype, side.split())) for side in signature.split("="))
    TABLE[name] = Entry(family or name, function, results, operands)


def _add_floats(family: str, function: Function, signature: str, *names: str) -> None:
    """Add a function for float32 and for float64, for which `x` stands in the signature."""
    for name, kind in zip(names or (f"{family}f", family), ("f4", "f8"), strict=False):
        _add(name, function, signature.replace("x", kind), family)


def redirected(nearest: Any, excess: Any, mode: str) -> Any:
    """Round another way, given the nearest result and the sign of its excess over the exact one."""
    zero, infinity = nearest.dtype.type(0), nearest.dtype.type(np.inf)
    down = (excess > 0) & (mode == "rd" or (mode == "rz") & (nearest > zero))
    up = (excess < 0) & (mode == "ru" or (mode == "rz") & (nearest < zero))
    moved = np.nextafter(nearest, np.where(up, infinity, -infinity).astype(nearest.dtype))
    return np.where(down | up, moved, nearest)[()]


def directed(nearest: Function, excess: Function, mode: str) -> Function:
    """An operation in a rounding mode. `excess(result, *args)` is worked out in fractions."""

    def sign(result: float, *args: Any) -> float:
        if not all(map(math.isfinite, args)) or math.isnan(result):
            return 0
        if math.isinf(result):  # an overflow, unless it is the quotient by 0
            return result if args[-1] or len(args) == 3 else 0
        difference = excess(Fraction(result), *map(Fraction, args))
        return (difference > 0) - (difference < 0)

    def run(*args: Any) -> Any:
        result = np.asarray(nearest(*args))
        given = (result.astype(np.float64), *(np.asarray(each).astype(object) for each in args))
        signs = np.asarray(np.frompyfunc(sign, len(given), 1)(*given), np.float64)
        return redirected(result, signs, mode)

    return nearest if mode == "rn" else run


def conversion(dtype: Any, mode: str) -> Function:
    """A cast in a rounding mode."""
    cast = functools.partial(convert, dtype=np.dtype(dtype))
    if np.dtype(dtype) in (np.int8, np.uint8):  # unlike a plain cast, these saturate at 8 bits
        ends = np.iinfo(dtype).min, np.iinfo(dtype).max
        return lambda x: cast(np.clip(np.float32(TO_WHOLE[mode](x)), *ends))
    if np.dtype(dtype).kind in "iu":
        return lambda x: cast(TO_WHOLE[mode](x))
    return directed(cast, operator.sub, mode)


@functools.cache
def _from_libm(name: str) -> Function:
    function = getattr(ctypes.CDLL(ctypes.util.find_library("m")), name)
    function.restype = ctypes.c_double
    function.argtypes = [ctypes.c_int] * name.endswith("n") + [ctypes.c_double]
    return np.frompyfunc(function, len(function.argtypes), 1)


def _bessel(name: str, *args: Any) -> Any:
    result = np.asarray(_from_libm(name)(*args), np.float64)
    return np.where(args[0] < 0, np.nan, result) if len(args) == 2 else result


def _modified_bessel(order: int, x: Any) -> Any:
    term = total = (x / 2) ** order
    for k in range(1, 30 + int(np.nan_to_num(np.abs(x)).clip(0, 720).max())):
        term = term * (x / 2) ** 2 / (k * (k + order))
        total = total + term
    return total


def _normal_quantile(p: float) -> float:
    if 0 < p < 1:
        return statistics.NormalDist().inv_cdf(p)
    return {0.0: -math.inf, 1.0: math.inf}.get(p, math.nan)


def _inverse_erf(y: float) -> float:
    x = math.copysign(_normal_quantile((1 - abs(y)) / 2) / math.sqrt(2), y)
    if abs(y) < 0.5:  # 1 - y has lost digits, which a step of Newton's restores
        x -= (math.erf(x) - y) * math.exp(x * x) * math.sqrt(math.pi) / 2
    return x if abs(y) <= 1 else math.nan


def _scaled_erfc(x: float) -> float:
    if not x > 25:
        return math.exp(x * x) * math.erfc(x)
    series = sum(math.prod(range(1, 2 * k, 2)) * (-0.5 / x / x) ** k for k in range(8))
    return series / x / math.sqrt(math.pi)


def _sinpi(x: Any) -> Any:
    whole = np.rint(x)
    return np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2))


def _cospi(x: Any) -> Any:
    whole = np.rint(x)
    return np.sin(np.pi * (0.5 - np.abs(x - whole))) * (1 - 2 * (whole % 2))


def _round(x: Any) -> Any:
    """Halves go away from zero."""
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)[()]


def _logb(x: Any) -> Any:
    return np.select([x == 0, ~np.isfinite(x)], [-np.inf, np.abs(x)], np.frexp(x)[1] - 1.0)[()]


def _remquo(x: Any, y: Any) -> tuple[Any, Any]:
    rest = np.asarray(BINARY["remainder"](x, y), np.float64)
    quotient = np.rint((np.fmod(x, 8.0 * y) - rest) / y)
    return rest, np.nan_to_num(np.fmod(quotient, 8))


def _norm(*sides: Any) -> Any:
    return functools.reduce(np.hypot, sides)


def high_half(x: Any, y: Any) -> Any:
    """The upper half of a product of integers."""
    wide = np.dtype(object if x.itemsize == 8 else f"{x.dtype.kind}8")
    product = np.asarray(x).astype(wide) * np.asarray(y).astype(wide)
    return np.asarray(product >> 8 * x.itemsize, wide).astype(x.dtype)


def _byte_perm(x: Any, y: Any, selector: Any) -> Any:
    pool, picks = y.astype(np.uint64) << 32 | x, selector.astype(np.uint64)
    return sum((pool >> 8 * (picks >> 4 * k & 7) & 255) << 8 * k for k in range(4))


_quantile = np.frompyfunc(_normal_quantile, 1, 1)
ELEMENTARY: dict[str, Function] = {
    **{name: each for name, each in UNARY.items() if name not in ("degrees", "radians", "gamma")},
    **{"tgamma": UNARY["gamma"], "rint": np.rint, "nearbyint": np.rint, "round": _round},
    **{"sinpi": _sinpi, "cospi": _cospi, "logb": _logb, "normcdfinv": _quantile},
    **{name: functools.partial(_bessel, name) for name in ("j0", "j1", "y0", "y1")},
    **{f"cyl_bessel_i{k}": functools.partial(_modified_bessel, k) for k in (0, 1)},
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "erfinv": np.frompyfunc(_inverse_erf, 1, 1),
    "erfcinv": lambda x: -_quantile(x / 2) / math.sqrt(2),
    "erfcx": each_of(_scaled_erfc, lambda x: math.inf),
    "normcdf": lambda x: UNARY["erfc"](-x / math.sqrt(2)) / 2,
}
for _name, _function in ELEMENTARY.items():
    _add_floats(_name, rounded_once(_function), "x = x")
for _name in ("sin", "cos", "tan", "tanh", "exp", "exp10", "log", "log2", "log10"):
    _add(f"fast_{_name}f", TABLE[f"{_name}f"], "f4 = f4")
for _name, _function in {
    **BINARY,
    **{"atan2": np.arctan2, "hypot": np.hypot, "pow": np.power, "fmax": np.fmax, "fmin": np.fmin},
    **{"rhypot": lambda x, y: 1 / np.hypot(x, y), "fdim": lambda x, y: np.where(x <= y, 0, x - y)},
}.items():
    _add_floats(_name, rounded_once(_function), "x = x x")
for _n in (3, 4):
    _add_floats(f"norm{_n}d", rounded_once(_norm), "x =" + " x" * _n)
    _add_floats(f"rnorm{_n}d", rounded_once(lambda *x: 1 / _norm(*x)), "x =" + " x" * _n)
for _name in ("jn", "yn"):
    _add_floats(_name, functools.partial(_bessel, _name), "x = i4 x")
for _name in ("ldexp", "scalbn"):
    _add_floats(_name, np.ldexp, "x = x i4")
_add_floats("abs", np.abs, "x = x", "fabsf", "fabs")
_add_floats("pow", rounded_once(np.power), "x = x i4", "powif", "powi")
_add_floats("nextafter", np.nextafter, "x = x x")
_add_floats("fma", fused_multiply_add, "x = x x x")
_add_floats("frexp", np.frexp, "x i4 = x")
_add_floats("modf", np.modf, "x x = x")
_add_floats("remquo", _remquo, "x i4 = x x")
_add_floats("sincos", lambda x: (np.sin(np.float64(x)), np.cos(np.float64(x))), "x x = x")
_add_floats("sincospi", lambda x: (_sinpi(np.float64(x)), _cospi(np.float64(x))), "x x = x")
_add_floats("ilogb", lambda x: convert(_logb(np.float64(x)), np.dtype("i4")), "i4 = x")
_add_floats("llrint", conversion("i8", "rn"), "i8 = x")
_add_floats("llround", lambda x: convert(_round(x), np.dtype("i8")), "i8 = x")
for _name in ("isnan", "isinf", "signbit"):
    _add_floats(_name, getattr(np, _name), "i4 = x", f"{_name}f", f"{_name}d")
_add("finitef", np.isfinite, "i4 = f4")
_add("isfinited", np.isfinite, "i4 = f8")
_add("fast_sincosf", TABLE["sincosf"], "f4 f4 = f4")
_add("fast_powf", TABLE["powf"], "f4 = f4 f4")
_add("fast_fdividef", operator.truediv, "f4 = f4 f4", "fast_dividef")
_add("frsqrt_rn", TABLE["rsqrtf"], "f4 = f4", "rsqrt_rn")
_add("saturatef", lambda x: np.where(x > 0, np.minimum(x, 1), 0), "f4 = f4")

_TYPES = {"int": "i4", "uint": "u4", "ll": "i8", "ull": "u8", "float": "f4", "double": "f8"}
_ROUNDED: dict[str, tuple[Function, Function, int]] = {
    "add": (operator.add, lambda result, x, y: result - x - y, 2),
    "sub": (operator.sub, lambda result, x, y: result - x + y, 2),
    "mul": (operator.mul, lambda result, x, y: result - x * y, 2),
    "div": (operator.truediv, lambda result, x, y: result - x / y, 2),
    "rcp": (lambda x: 1 / x, lambda result, x: result - 1 / x, 1),
    "sqrt": (np.sqrt, lambda result, x: result * result - x, 1),
    "fma": (fused_multiply_add, lambda result, x, y, z: result - x * y - z, 3),
}
for _mode in MODES:
    for _name, (_nearest, _excess, _n) in _ROUNDED.items():
        _stems = ("fmaf", "fma") if _name == "fma" else (f"f{_name}", f"d{_name}")
        _function = directed(_nearest, _excess, _mode)
        _add_floats(
            f"{_name}_{_mode}", _function, "x =" + " x" * _n, *(f"{x}_{_mode}" for x in _stems)
        )
    for _source, _old in _TYPES.items():
        for _target, _new in _TYPES.items():
            if (_old[0] == "f") != (_new[0] == "f") or (_old, _new) == ("f8", "f4"):
                _add(f"{_source}2{_target}_{_mode}", conversion(_new, _mode), f"{_new} = {_old}")
for _whole, _real in (("int", "float"), ("uint", "float"), ("longlong", "double")):
    _old, _new = _TYPES.get(_whole, "i8"), _TYPES[_real]
    _add(f"{_whole}_as_{_real}", operator.methodcaller("view", _new), f"{_new} = {_old}")
    _add(f"{_real}_as_{_whole}", operator.methodcaller("view", _old), f"{_old} = {_new}")
_add("double2hiint", lambda x: x.view("i8") >> 32, "i4 = f8")
_add("double2loint", lambda x: x.view("i8"), "i4 = f8")
_add("hiloint2double", lambda x, y: (np.int64(x) << 32 | y.view("u4")).view("f8"), "f8 = i4 i4")
_add("float2half_rn", lambda x: x.astype("f2").view("i2"), "i2 = f4")
_add("half2float", lambda x: x.view("f2"), "f4 = i2")

for _name, _function in (
    ("clz", threads.leading_zeros),
    ("ffs", threads.first_set),
    ("popc", threads.count_ones),
):
    _add(_name, _function, "i4 = i4")
    _add(f"{_name}ll", _function, "i4 = i8", _name)
for _name, _size in (("brev", 4), ("brevll", 8)):
    _add(
        _name,
        lambda x: threads.reverse_bits(x.view(f"u{x.itemsize}")),
        f"i{_size} = i{_size}",
        "brev",
    )
_add("abs", np.abs, "i4 = i4")
_add("llabs", np.abs, "i8 = i8", "abs")
_add("byte_perm", lambda *x: _byte_perm(*(each.view("u4") for each in x)), "i4 = i4 i4 i4")
for _u, _kind in (("", "i"), ("u", "u")):
    _short, _long = (f"{_kind}{n} = {_kind}{n} {_kind}{n}" for n in (4, 8))
    for _name, _function in (("max", np.maximum), ("min", np.minimum)):
        _add(f"{_u}{_name}", _function, _short, _name)
        _add(f"{_u}ll{_name}", _function, _long, _name)
    _add(f"{_u}mulhi", high_half, _short, "mulhi")
    _add(f"{_u}mul64hi", high_half, _long, "mulhi")
    _add(f"{_u}mul24", lambda x, y: (x << 8 >> 8) * (y << 8 >> 8), _short, "mul24")
    _add(f"{_u}hadd", lambda x, y: np.int64(x) + y >> 1, _short, "hadd")
    _add(f"{_u}rhadd", lambda x, y: np.int64(x) + y + 1 >> 1, _short, "rhadd")
    _add(f"{_u}sad", lambda x, y, z: np.abs(np.int64(x) - y) + z, f"{_short} u4", "sad")
