"""Operators and Python's builtins on numbers, with the types that Numba gives them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.simt.engine import undefined
from cpukernels.simt.ir import promotion
from cpukernels.simt.ir.builder import (
    Builder,
    Compound,
    Optional,
    constant,
    describe,
    dtypes_of,
    known,
    zip_numbers,
)
from cpukernels.simt.ir.program import Number
from cpukernels.simt.ir.registry import RULES, Method, implements


def _power(base: Any, exponent: Any) -> Any:
    """Raise to a power; to a whole one by repeated squaring, as Numba does."""
    if exponent.dtype.kind not in "iu":
        return np.power(base, exponent)
    result, square, left = np.ones_like(base), base, np.abs(exponent).astype(np.uint64)
    while left.any():
        result = np.where(left & 1, result * square, result)
        square, left = square * square, left >> 1
    if base.dtype.kind in "iu":
        inverse = np.where(np.abs(base) == 1, result, 0)
        inverse = np.where(base == 0, np.iinfo(base.dtype).min, inverse)
    else:
        inverse = 1 / result
    return np.where(exponent < 0, inverse, result).astype(base.dtype)[()]


def _floor_divide(x: Any, y: Any) -> Any:
    if x.dtype.kind in "iu" and not y.ndim and (n := int(y)) > 0 and not n & n - 1:
        return x >> n.bit_length() - 1
    return x // y


def _remainder(x: Any, y: Any) -> Any:
    if x.dtype.kind in "iu" and not y.ndim and (n := int(y)) > 0:
        # `//` by a scalar is much faster than `%`.
        return x - x // y * y if n & n - 1 else x & n - 1
    return x % y


# The function, and its flops on real and on complex numbers.
_ARITHMETIC: dict[Any, tuple[Callable[..., Any], int, int]] = {
    operator.add: (operator.add, 1, 2),
    operator.sub: (operator.sub, 1, 2),
    operator.mul: (operator.mul, 1, 6),
    operator.truediv: (operator.truediv, 1, 11),
    operator.floordiv: (_floor_divide, 1, 0),
    operator.mod: (_remainder, 1, 0),
    operator.pow: (_power, 1, 1),
    **{
        getattr(operator, name): (getattr(operator, name), 0, 0)
        for name in ("neg", "pos", "invert", "and_", "or_", "xor", "lshift", "rshift")
    },
}
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def _signature(function: Any, args: tuple[Any, ...]) -> promotion.Signature:
    numbers = all(isinstance(each, Number) for each in args)
    signature = promotion.operator_signature(function, *dtypes_of(*args)) if numbers else None
    if signature is None:
        raise TypeError(f"{function.__name__.strip('_')} is not supported for {describe(args)}")
    return signature


def _arithmetic(function: Any, b: Builder, *args: Any) -> Any:
    if function is operator.add and all(isinstance(each, tuple) for each in args):
        return (*args[0], *args[1])
    result, *taken = _signature(function, args)
    run, real, complex_ = _ARITHMETIC[function]
    operands = list(map(b.cast, args, taken))
    name = function.__name__.strip("_")
    if len(args) == 1 and taken[0].kind in "iu":  # `~` and `-` widen only afterwards
        return b.cast(b.compute(name, run, operands, taken[0]), result)
    # Otherwise Numba computes in the result's type, except that an exponent may stay whole.
    operands[0] = b.cast(operands[0], result)
    if function is not operator.pow or taken[1].kind not in "iu":
        operands[-1] = b.cast(operands[-1], result)
    flops = {"f": real, "V": real, "c": complex_}.get(result.kind, 0)  # bfloat16 is of kind V
    is_logic = name in ("and", "or") and result.kind == "b"
    spread = functools.partial(undefined.of_logic, name == "or") if is_logic else None
    return b.compute(name, run, operands, result, flops, spread)


def _compare(function: Any, b: Builder, x: Any, y: Any) -> Any:
    if function in (operator.eq, operator.ne) and not isinstance(x, Number | Compound):
        if isinstance(x, tuple) and isinstance(y, tuple):
            equal = constant(len(x) == len(y))
            for pair in zip(x, y, strict=False):
                equal = b.apply(operator.and_, equal, b.apply(operator.eq, *pair))
        else:
            equal = constant(bool(x == y))
        return equal if function is operator.eq else b.apply(operator.not_, equal)
    if y is None and function in (operator.eq, operator.ne):
        return constant(function is operator.ne)
    operands = list(map(b.cast, (x, y), _signature(function, (x, y))[1:]))
    return b.compute(function.__name__, function, operands, bool)


RULES.update({each: functools.partial(_arithmetic, each) for each in _ARITHMETIC})
RULES.update({each: functools.partial(_compare, each) for each in _COMPARISONS})
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "xor"):
    RULES[getattr(operator, f"i{_name}")] = RULES[getattr(operator, _name)]
RULES.update({operator.iand: RULES[operator.and_], operator.ior: RULES[operator.or_]})
RULES[pow] = RULES[operator.pow]


@implements(bool, operator.truth)
def _truth(b: Builder, x: Any) -> Any:
    if isinstance(x, Optional):
        return b.apply(operator.and_, x.is_present, _truth(b, x.value))
    if isinstance(x, Compound):
        raise TypeError(f"{describe(x)} is neither true nor false")
    return b.cast(x, bool) if isinstance(x, Number) else constant(bool(x))


@implements(operator.not_)
def _not(b: Builder, x: Any) -> Any:
    return b.compute("not", np.logical_not, [b.apply(bool, x)], bool)


@implements(operator.is_)
def _is(b: Builder, x: Any, y: Any) -> Any:
    for one, other in ((x, y), (y, x)):
        if isinstance(one, Optional):
            if other is None:
                return _not(b, one.is_present)
            return b.apply(operator.and_, one.is_present, _is(b, one.value, other))
    if isinstance(x, Number) and isinstance(y, Number):
        return b.apply(operator.eq, x, y) if x.dtype == y.dtype else constant(False)
    if isinstance(x, Compound | tuple) and isinstance(y, Compound | tuple):
        raise TypeError(f"`is` is not supported for {describe((x, y))}")
    return constant(x is y)


@implements(operator.is_not)
def _is_not(b: Builder, x: Any, y: Any) -> Any:
    return _not(b, _is(b, x, y))


@implements(int)
def _int(b: Builder, x: Any) -> Any:
    return x if dtypes_of(x)[0].kind in "iu" else b.cast(x, np.int64)


@implements(float)
def _float(b: Builder, x: Any) -> Any:
    if isinstance(x, str):
        return constant(float(x))
    return x if dtypes_of(x)[0].kind == "f" else b.cast(x, np.float64)


@implements(complex)
def _complex(b: Builder, real: Any, imag: Any = None) -> Any:
    dtypes = dtypes_of(real, *([] if imag is None else [imag]))
    single = all(each in (np.float32, np.complex64) for each in dtypes)
    dtype, part = (np.complex64, np.float32) if single else (np.complex128, np.float64)
    if imag is None:
        return b.cast(real, dtype)

    def run(x: Any, y: Any) -> Any:
        z = np.empty(np.broadcast(x, y).shape, dtype)
        z.real, z.imag = x, y
        return z[()]

    return b.compute("complex", run, [b.cast(real, part), b.cast(imag, part)], dtype)


@implements(abs, operator.abs, np.abs)
def _abs(b: Builder, x: Any) -> Any:
    return b.compute("abs", np.abs, [x], np.empty(0, dtypes_of(x)[0]).real.dtype)


@implements(divmod)
def _divmod(b: Builder, x: Any, y: Any) -> Any:
    return b.apply(operator.floordiv, x, y), b.apply(operator.mod, x, y)


@implements(round)
def _round(b: Builder, x: Any, ndigits: Any = None) -> Any:
    if dtypes_of(x)[0].kind in "iu" and ndigits is None:
        return x
    if x.dtype.kind != "f":
        raise TypeError(f"round takes a float, not {describe(x)}")
    if ndigits is None:
        return b.cast(b.compute("rint", np.rint, [x], x.dtype), np.int64)

    def run(value: Any, digits: Any) -> Any:
        # 10**22 is the last power that is exact, and two factors put off overflow.
        wide, size = value.astype(np.float64), np.abs(digits)
        coarse = np.where(digits > 22, 1e22, 1.0)
        fine = 10.0 ** np.where(digits > 22, size - 22, size)
        scaled = np.where(digits >= 0, wide * fine * coarse, wide / fine)
        whole = np.rint(scaled)
        rounded = np.where(digits >= 0, whole / coarse / fine, whole * fine)
        return np.where(np.isfinite(scaled), rounded, wide).astype(value.dtype)[()]

    return b.compute("round", run, [x, b.cast(ndigits, np.int64)], x.dtype)


def _extreme(function: Any, b: Any, *args: Any) -> Any:
    """The GPU's minimum and maximum of floats ignore a NaN."""
    if len(args) == 1 and isinstance(args[0], Compound):
        return b.fold(args[0], functools.partial(_extreme, function, b))
    items = b.apply(tuple, args[0]) if len(args) == 1 else args
    result = items[0]
    for item in items[1:]:
        dtype = promotion.unify(*dtypes_of(result, item))
        if dtype.kind == "c":
            raise TypeError("complex numbers have no order")
        operands = [b.cast(result, dtype), b.cast(item, dtype)]
        result = b.compute(function.__name__[1:], function, operands, dtype, int(dtype.kind == "f"))
    return result


RULES.update({min: functools.partial(_extreme, np.fmin), max: functools.partial(_extreme, np.fmax)})


def select(b: Builder, condition: Any, yes: Any, no: Any) -> Any:
    """One of two values of the same structure, without a branch."""

    def pick(x: Number, y: Number) -> Any:
        dtype = promotion.unify(x.dtype, y.dtype)
        operands = [condition, b.cast(x, dtype), b.cast(y, dtype)]
        return b.compute(
            "select", lambda *values: np.where(*values)[()], operands, dtype, 0, undefined.of_choice
        )

    return zip_numbers(lambda x, y: x if x is y else pick(x, y), yes, no)


def dtype_argument(kind: Any) -> Any:
    """The dtype that a kernel names with a Numba type, a NumPy type or a string."""
    dtype = np.dtype(kind) if isinstance(kind, str) else promotion.as_dtype(kind)
    if dtype is None or not (dtype.kind in "biufc" or dtype.names or dtype in promotion.NARROW):
        raise TypeError(f"{describe(known(kind, 'a dtype'))} is not a dtype that a kernel can hold")
    return dtype


for _describe in (np.dtype, np.iinfo, np.finfo):
    RULES[_describe] = functools.partial(lambda f, b, kind: f(dtype_argument(kind)), _describe)


def number_attribute(b: Builder, x: Number, name: str) -> Any:
    """`real`, `imag`, and the methods of a number."""
    if name in ("real", "imag"):
        return b.compute(name, operator.attrgetter(name), [x], np.empty(0, x.dtype).real.dtype)
    if name == "conjugate":
        return Method(lambda b, z: b.compute(name, np.conjugate, [z], z.dtype), x)
    if name == "item":
        return Method(lambda b, number: number, x)
    if name == "view":
        return Method(reinterpret, x)
    raise TypeError(f"{describe(x)} has no attribute {name!r}")


def reinterpret(b: Builder, x: Number, kind: Any) -> Any:
    dtype = dtype_argument(kind)
    if dtype.itemsize != x.dtype.itemsize:
        raise TypeError(f"cannot view {describe(x)} as {dtype}, which has another size")
    return b.compute("view", lambda value: value.view(dtype), [x], dtype)
