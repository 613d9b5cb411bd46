"""`naive`: a plain `@njit` loop and a temporary for each step, as NumPy would evaluate a formula.

A step is computed in 64 bits with the C library's functions, and then rounded to its own dtype.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import as_strided

from cpukernels.loops.rungs import naive_row, widest
from cpukernels.ops.elementwise.operations import OPERATIONS
from cpukernels.ops.elementwise.plan import Map
from cpukernels.ops.elementwise.program import Step
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.simd import ELEMENTS


@njit
def sigmoid(x: float) -> float:
    """The exponent is never positive, so nothing overflows."""
    return (1.0 if x > 0 else math.exp(x)) / (1 + math.exp(-abs(x)))


@njit
def gated(x: float, gate: float) -> float:
    """`x * gate`, whose limit at -inf is 0."""
    return -0.0 if x == -math.inf else x * gate


@njit
def gelu(x: float) -> float:
    """x times the normal distribution function."""
    return gated(x, math.erfc(-x / math.sqrt(2)) / 2)


@njit
def gelu_tanh(x: float) -> float:
    """`(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, in which nothing cancels."""
    return gated(x, sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)))


@njit(error_model="numpy")
def cbrt(x: float) -> float:
    """A third is no float, so the power needs one step of Newton's."""
    y = math.copysign(abs(x) ** (1 / 3), x)
    return y + (x / (y * y) - y) / 3 if 0 < abs(y) < math.inf else y


@njit
def whole_power(x: int, exponent: int) -> int:
    """Square and multiply, wrapping around."""
    result, base, bits = np.uint64(1), np.uint64(x), np.uint64(exponent)
    while bits:
        result *= base if bits & np.uint64(1) else np.uint64(1)
        base, bits = base * base, bits >> np.uint64(1)
    return result  # type: ignore[return-value]


# A step that is not listed is one of NumPy's ufuncs, which Numba compiles for scalars.
_STEPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("astype", "assign"), lambda x, _: x),
    **dict.fromkeys(("copy", "positive"), lambda x: x),
    "where": lambda condition, x, y: x if condition else y,
    "masked_fill": lambda x, mask, value: value if mask else x,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "clip below": np.maximum,
    "clip above": np.minimum,
    "power 1/2": lambda x, _: np.sqrt(x),
    "round": lambda x, scale: np.rint(x * scale) / scale,
    "round to tens": lambda x, scale: np.rint(x / scale) * scale,
    "nan_to_num": lambda x, nan, high, low: (
        nan if x != x else high if x == math.inf else low if x == -math.inf else x
    ),
    "cbrt": cbrt,
    "erf": math.erf,
    "sigmoid": sigmoid,
    "silu": lambda x: gated(x, sigmoid(x)),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "swiglu": lambda gate, up: gated(gate, sigmoid(gate)) * up,
    "geglu": lambda gate, up: gelu(gate) * up,
    "geglu_tanh": lambda gate, up: gelu_tanh(gate) * up,
}
_OF_FLOATS = {
    **_STEPS,
    "relu": lambda x: 0.0 if x < 0 else x,
    "floor_divide": lambda x, y: divmod(x, y)[0] if y else x / y,
    "remainder": lambda x, y: divmod(x, y)[1] if y else math.nan,
}
_OF_INTEGERS = {
    **_STEPS,
    **dict.fromkeys(("floor", "ceil", "trunc"), _STEPS["copy"]),
    **dict.fromkeys(("power", *(f"power {n}" for n in (-1, 1, 2, 3, 4))), whole_power),
    "relu": lambda x: x ^ x if x < 0 else x,
    "round": _STEPS["assign"],
    "nan_to_num": lambda x, _nan, _high, _low: x,
    "reciprocal": lambda x: x if abs(x) == 1 else x ^ x,
}
_ROUND_WITHIN = "round", "round to tens", "floor_divide", "remainder"  # so they are not widened


@functools.cache
def loop_of(function: Any) -> Callable[..., None]:
    """Make the loop that applies a function of scalars."""
    if getattr(function, "__name__", "") == "<lambda>":
        function = njit(error_model="numpy")(function)

    @njit(nogil=True, error_model="numpy")
    def loop(out: Array, x: tuple[Array, ...]) -> None:
        for i in range(out.size):
            if len(x) == 1:
                out[i] = function(x[0][i])
            elif len(x) == 2:
                out[i] = function(x[0][i], x[1][i])
            elif len(x) == 3:
                out[i] = function(x[0][i], x[1][i], x[2][i])
            else:
                out[i] = function(x[0][i], x[1][i], x[2][i], x[3][i])

    return loop


def _value_of(step: Step, arguments: list[Array], shape: tuple[int, ...]) -> Array:
    def held(element: str) -> str:
        register = ELEMENTS[element].register
        return register if register == "bool" or step.op in _ROUND_WITHIN else widest(element)

    register = ELEMENTS[step.element].register
    if step.op == "largest":
        return np.nextafter(np.array(np.inf, dtype_named(step.element)), 0, dtype=step.element)
    given = [
        np.broadcast_to(x.astype(ELEMENTS[element].register), shape).astype(held(element), "C")
        for x, element in zip(arguments, step.converted, strict=True)
    ]
    table = _OF_FLOATS if given[0].dtype.kind == "f" else _OF_INTEGERS
    out = np.empty(shape, held(step.element))
    loop_of(table.get(step.op, OPERATIONS[step.op].numpy))(out.ravel(), (*map(np.ravel, given),))
    return out.astype(dtype_named(step.element) if step.op == "astype" else register)


def _run(p: Map, _: Any, record: Array | None, *arrays: Array) -> None:
    inputs, shape, values = iter(arrays), arrays[-1].shape, list[Array]()
    for step in p.program.steps:
        if step.op == "input":
            values.append(next(inputs))
        elif step.op == "constant":  # each has a word of the record
            dtype, start = dtype_named(step.element), 8 * step.detail[0]
            cell = as_strided(np.asarray(record), (start + dtype.itemsize,), (1,))[start:]
            values.append(cell.view(dtype).reshape(()))
        else:
            values.append(_value_of(step, [values[i] for i in step.arguments], shape))
    for result, i in zip(inputs, p.program.results, strict=True):
        result[...] = values[i]


NAIVE = naive_row(loop_of, _run, lambda p: 8 * p.size * (p.formula.steps + 5), reproducible=True)
