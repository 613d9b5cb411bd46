"""Elementwise functions, reductions and the matrix product."""

import enum
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.simt.engine.undefined import of_choice, worst
from cpukernels.simt.intrinsics.libdevice import high_half
from cpukernels.simt.ir.builder import Builder
from cpukernels.simt.ir.registry import Intrinsic
from cpukernels.simt.tile.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int1,
    int8,
    int32,
    uint32,
)
from cpukernels.simt.tile.operators import implements
from cpukernels.simt.tile.shapes import checked_axis
from cpukernels.simt.tile.tensor import (
    Tensor,
    compute,
    converted,
    elementwise,
    method,
    promoted,
    tensor,
)

PropagateNan = enum.Enum("PropagateNan", ["NONE", "ALL"])


def _unary(name: str, function: Callable[[Any], Any]) -> Intrinsic:
    def rule(b: Builder, x: Any) -> Tensor:
        x = tensor(x)
        if x.dtype not in (float32, float64):
            raise TypeError(f"{name} takes float32 or float64, not {x}: use .to(tl.float32)")
        return elementwise(b, name, function, x.dtype, x, flops=1)

    return method(rule, name)


exp, exp2, log, log2, sin, cos, sqrt, floor, ceil = (
    _unary(each.__name__, each)
    for each in (np.exp, np.exp2, np.log, np.log2, np.sin, np.cos, np.sqrt, np.floor, np.ceil)
)
sqrt_rn = _unary("sqrt_rn", np.sqrt)
rsqrt = _unary("rsqrt", lambda x: 1 / np.sqrt(x))
erf = _unary("erf", np.frompyfunc(math.erf, 1, 1))


@Intrinsic
def fdiv(b: Builder, x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False) -> Tensor:
    if not (tensor(x).dtype.is_floating() and tensor(y).dtype.is_floating()):
        raise TypeError(f"fdiv takes floats, not {x!r} and {y!r}")
    return b.apply(operator.truediv, tensor(x), y)


div_rn = Intrinsic(lambda b, x, y: fdiv.rule(b, x, y), "div_rn")


@Intrinsic
def umulhi(b: Builder, x: Any, y: Any) -> Tensor:
    """The upper half of the product of two words, taken as unsigned."""
    x, y = promoted(b, x, y)
    if not x.dtype.is_int() or x.dtype.itemsize < 4:
        raise TypeError(f"umulhi takes integers of 32 or 64 bits, not {x}")
    word = f"u{x.dtype.itemsize}"
    return elementwise(
        b, "umulhi", lambda p, q: high_half(p.view(word), q.view(word)), x.dtype, x, y
    )


@method
def abs(b: Builder, x: Any) -> Tensor:
    x, _ = promoted(b, x, x)
    return elementwise(b, "abs", np.abs, x.dtype, x)


@Intrinsic
def fma(b: Builder, x: Any, y: Any, z: Any) -> Tensor:
    """Compute `x * y + z`. The product is exact, except in float64."""
    x, y = promoted(b, tensor(x), tensor(y))
    z, x = promoted(b, tensor(z), x)
    if not x.dtype.is_floating():
        raise TypeError(f"fma takes floats, not {x}")
    operands = (x, converted(b, y, x.dtype), z)
    return elementwise(b, "fma", lambda p, q, r: np.float64(p) * q + r, x.dtype, *operands, flops=2)


def _extremum(name: str, ignoring: Any, propagating: Any) -> Intrinsic:
    def rule(b: Builder, x: Any, y: Any, propagate_nan: Any = PropagateNan.NONE) -> Tensor:
        function = propagating if PropagateNan(propagate_nan) is PropagateNan.ALL else ignoring
        x, y = promoted(b, _without_bfloat16(b, x), _without_bfloat16(b, y))
        return elementwise(b, name, function, x.dtype, x, y, flops=x.dtype.is_floating())

    return Intrinsic(rule, name)


def _without_bfloat16(b: Builder, x: Any) -> Tensor:
    return converted(b, x, float32) if tensor(x).dtype == bfloat16 else tensor(x)


maximum = _extremum("maximum", np.fmax, np.maximum)
minimum = _extremum("minimum", np.fmin, np.minimum)


@implements(min, max)
def _builtin_extremum(b: Builder, function: Any, *args: Any) -> Tensor:
    if len(args) < 2:
        raise TypeError(f"to reduce a tile, use tl.{function.__name__}")
    rule = minimum.rule if function.__name__ == "min" else maximum.rule
    return functools.reduce(functools.partial(rule, b), args)


@Intrinsic
def clamp(b: Builder, x: Any, min: Any, max: Any, propagate_nan: Any = PropagateNan.NONE) -> Tensor:
    result = minimum.rule(b, maximum.rule(b, x, min, propagate_nan), max, propagate_nan)
    if not result.dtype.is_floating():
        raise TypeError(f"clamp takes floats, not {result}")
    return result


@Intrinsic
def where(b: Builder, condition: Any, x: Any, y: Any) -> Tensor:
    if not (tensor(x).dtype.is_ptr() and tensor(x).dtype == tensor(y).dtype):
        x, y = promoted(b, x, y)
    return elementwise(
        b, "where", np.where, x.dtype, converted(b, condition, int1), x, y, spread=of_choice
    )


def reduced(b: Builder, function: Any, x: Tensor, kind: Any, axis: Any, keep_dims: bool) -> Tensor:
    """`function(values, axes)` reduces an array."""
    rank = len(x.shape)
    if not rank or x.dtype.is_ptr():
        raise TypeError(f"only a tile of numbers can be reduced, not {x}")
    axes = range(rank) if axis is None else [checked_axis(axis, rank)]
    shape = tuple(
        1 if k in axes else n for k, n in enumerate(x.shape) if keep_dims or k not in axes
    )

    def run(values: Any) -> Any:
        return function(values, tuple(k + 1 for k in axes)).reshape(-1, *shape)

    def spread(args: Any, marks: Any) -> Any:
        return marks[0].max(tuple(k + 1 for k in axes)).reshape(-1, *shape)

    flops = math.prod(x.shape) * kind.is_floating()
    return compute(b, "reduce", run, [x], kind, shape, flops, spread)


def _summand(b: Builder, x: Any, kind: Any) -> Tensor:
    own = tensor(x).dtype
    if kind is None and own.is_int() and own.primitive_bitwidth < 32:
        kind = int32 if own.is_int_signed() else uint32
    return converted(b, x, kind or own)


@method
def sum(
    b: Builder, input: Any, axis: Any = None, keep_dims: bool = False, dtype: Any = None
) -> Tensor:
    x = _summand(b, input, dtype)
    add = np.logical_xor if x.dtype.is_bool() else np.add  # a sum of one bit wraps round
    return reduced(b, add.reduce, x, x.dtype, axis, keep_dims)


def _scan(name: str, function: Any) -> Intrinsic:
    def rule(
        b: Builder, input: Any, axis: int = 0, reverse: bool = False, dtype: Any = None
    ) -> Tensor:
        x = _summand(b, _without_bfloat16(b, input), dtype)
        along = checked_axis(axis, len(x.shape)) + 1
        turn = (along,) if reverse else ()

        def run(values: Any, function: Any = function) -> Any:
            return np.flip(function.accumulate(np.flip(values, turn), along), turn)

        flops = math.prod(x.shape) * x.dtype.is_floating()
        return compute(
            b, name, run, [x], x.dtype, x.shape, flops, lambda _, m: run(m[0], np.maximum)
        )

    return method(rule, name)


cumsum, cumprod = _scan("cumsum", np.add), _scan("cumprod", np.multiply)


def _extreme(name: str, pick: Any) -> tuple[Intrinsic, Intrinsic]:
    """`max` and `argmax`, or `min` and `argmin`. NaN is ignored, and the first of equals wins."""

    def first(values: Any, axes: tuple[int]) -> Any:
        return (values == pick.reduce(values, axes, keepdims=True)).argmax(*axes)

    def index(
        b: Builder, input: Any, axis: int, tie_break_left: bool = True, keep_dims: bool = False
    ) -> Tensor:
        x = tensor(input)
        return reduced(b, first, x, int32, checked_axis(axis, len(x.shape)), keep_dims)

    def value(
        b: Builder,
        input: Any,
        axis: Any = None,
        return_indices: bool = False,
        return_indices_tie_break_left: bool = True,
        keep_dims: bool = False,
    ) -> Any:
        x = _without_bfloat16(b, input)
        if x.dtype.primitive_bitwidth < 32 and not return_indices:
            x = converted(b, x, float32 if x.dtype.is_floating() else int32)
        best = reduced(b, pick.reduce, x, x.dtype, axis, keep_dims)
        return (best, index(b, x, axis, keep_dims=keep_dims)) if return_indices else best

    return method(value, name), method(index, f"arg{name}")


reduce_max, argmax = _extreme("max", np.fmax)
reduce_min, argmin = _extreme("min", np.fmin)


def _tf32(x: Any) -> Any:
    """Tensor cores read only the first 10 bits of a float32's fraction."""
    return (x.view(np.int32) & ~0x1FFF).view(np.float32)


@Intrinsic
def dot(
    b: Builder,
    input: Any,
    other: Any,
    acc: Tensor | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = None,
) -> Tensor:
    """input @ other + acc. float32 is cut to TF32 only where the call asks for that by name."""
    x, y = tensor(input), tensor(other)
    out_dtype = out_dtype or (float32 if acc is None else tensor(acc).dtype)
    kinds = {int8: int32, bfloat16: float32, float32: float32, float64: float64}
    are_fp8 = x.dtype.is_fp8() and y.dtype.is_fp8()
    if not are_fp8 and (x.dtype != y.dtype or x.dtype not in (*kinds, float16)):
        raise TypeError(f"dot takes two tiles of int8 or of one float type, not {x} and {y}")
    rank, kind = len(x.shape), kinds.get(x.dtype, out_dtype)
    if rank < 2 or y.shape[:-1] != (*x.shape[:-2], x.shape[-1]):
        raise ValueError(f"dot cannot multiply {x} by {y}")
    if x.shape[-1] < (least := 32 if x.dtype.itemsize == 1 else 16):
        raise ValueError(f"dot needs an inner dimension of {least} or more, not {x} and {y}")
    if input_precision not in (None, "ieee", "tf32", "tf32x3", "bf16x3", "bf16x6"):
        raise ValueError(f"input_precision is {input_precision!r}: expected ieee, tf32 or tf32x3")
    if x.dtype not in kinds and kind not in (float16, float32):
        raise TypeError(f"out_dtype is {kind}: expected float16 or float32")
    shape = (*x.shape[:-1], y.shape[-1])
    if acc is not None and (tensor(acc).shape != shape or not acc.dtype == kind == out_dtype):
        raise TypeError(f"acc is {acc}, out_dtype {out_dtype}: the product is {kind}{list(shape)}")
    cut = x.dtype == float32 and (input_precision == "tf32" or allow_tf32)

    def run(p: Any, q: Any, start: Any) -> Any:
        return np.matmul(*((_tf32(p), _tf32(q)) if cut else (p, q)), dtype=kind.held) + start

    operands = [x, y, acc or tensor(0, kind)]
    flops = 2 * math.prod(shape) * x.shape[-1] * kind.is_floating()

    def spread(args: Any, marks: Any) -> Any:
        return worst([marks[0].max(-1, keepdims=True), marks[1].max(-2, keepdims=True), marks[2]])

    return compute(b, "dot", run, operands, kind, shape, flops, spread)
