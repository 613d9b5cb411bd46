"""The functions of the tile language that are written in it."""

from typing import Any

from cpukernels.simt.tile.access import atomic_or, atomic_xchg
from cpukernels.simt.tile.checks import device_assert, static_assert
from cpukernels.simt.tile.dtypes import (
    float8e4nv,
    float8e5,
    float32,
    get_int_dtype,
    int32,
    pointer_type,
    uint8,
)
from cpukernels.simt.tile.kernel import jit
from cpukernels.simt.tile.maths import dot, exp, exp2, minimum, reduce_max, where
from cpukernels.simt.tile.maths import sum as reduce_sum
from cpukernels.simt.tile.shapes import expand_dims, join, reshape
from cpukernels.simt.tile.tensor import METHODS


def _method(function: Any) -> Any:
    jitted = jit(function)
    METHODS[function.__name__] = lambda b, *args, **kwargs: b.call_jitted(jitted, args, kwargs)
    return jitted


@_method
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(-x))


@_method
def softmax(x: Any, dim: Any = None, keep_dims: Any = False, ieee_rounding: Any = False) -> Any:
    """The default axis is the first, as in Triton."""
    weights = exp(x - reduce_max(x, dim or 0, keep_dims=True))
    return weights / reduce_sum(weights, dim or 0, keep_dims=True)


@jit
def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> Any:
    """Renumber a row-major grid, so that each band of `size_g` rows is walked column by column."""
    number = i * size_j + j
    top = number // (size_g * size_j) * size_g
    height, within = minimum(size_i - top, size_g), number - top * size_j
    return top + within % height, within // height


@jit
def interleave(a: Any, b: Any) -> Any:
    pairs = join(a, b)
    if len(pairs.shape) == 1:
        return pairs
    return reshape(pairs, (*pairs.shape[:-2], 2 * pairs.shape[-2]))


@jit
def expect_zero(x: Any, mask: Any) -> Any:
    device_assert(x == 0, "expect_zero has met something else", mask)
    return x


@jit
def _as_integers(pointer: Any) -> Any:
    return pointer.to(
        pointer_type(get_int_dtype(pointer.dtype.element_ty.primitive_bitwidth, True))
    )


@_method
def atomic_load(pointer: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Any:
    found = atomic_or(_as_integers(pointer), 0, mask, sem or "acquire", scope)
    return found.to(pointer.dtype.element_ty, bitcast=True)


@_method
def atomic_store(
    pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None
) -> None:
    atomic_xchg(pointer, val, mask, sem or "release", scope)


@jit
def _unpacked(x: Any, form: Any) -> Any:
    """An operand of `dot_scaled` in float32, with its inner axis last."""
    if form == "e2m1":
        codes = interleave(x & 15, x >> 4).to(int32)
        exponent, fraction = codes >> 1 & 3, codes & 1
        size = where(exponent == 0, fraction, (2 + fraction) << exponent >> 1) * 0.5
        return where(codes > 7, -size, size)
    if x.dtype == uint8:
        static_assert(form == "e4m3" or form == "e5m2", "bytes must be e2m1, e4m3 or e5m2")
        return x.to(float8e4nv if form == "e4m3" else float8e5, bitcast=True).to(float32)
    return x.to(float32)


@jit
def _scaled(x: Any, scale: Any) -> Any:
    """Multiply each run of a row by a power of two, given as a biased exponent."""
    if scale is None:
        return x
    factors = where(scale == 255, float("nan"), exp2(scale.to(float32) - 127))
    runs = reshape(x, (*scale.shape, x.shape[-1] // scale.shape[-1]))
    return reshape(runs * expand_dims(factors, -1), x.shape)


@jit
def dot_scaled(
    lhs: Any,
    lhs_scale: Any,
    lhs_format: Any,
    rhs: Any,
    rhs_scale: Any,
    rhs_format: Any,
    acc: Any = None,
    fast_math: Any = False,
    lhs_k_pack: Any = True,
    rhs_k_pack: Any = True,
    out_dtype: Any = float32,
) -> Any:
    """A product of microscaled matrices. Both scales have the inner axis last."""
    static_assert(lhs_k_pack and rhs_k_pack, "e2m1 is supported only in pairs along the inner axis")
    left = _scaled(_unpacked(lhs, lhs_format), lhs_scale)
    return dot(left, _scaled(_unpacked(rhs.T, rhs_format), rhs_scale).T, acc)
