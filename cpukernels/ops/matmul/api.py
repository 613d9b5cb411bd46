"""`matmul` and `linear`: NumPy's rules for shapes, types and `out`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cpukernels.dispatch.algorithm import Run, numpy_fallback, only_for, refusing
from cpukernels.dispatch.deferring import call_numpy, defers
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.symbolic import StandIn
from cpukernels.formats.quantized import Quantized
from cpukernels.loops.matrix import Operand, operand
from cpukernels.ops.matmul.activations import Activation, activation_key, check_activation
from cpukernels.ops.matmul.complexes import (
    COMPLEX_PRODUCTS,
    PARTS,
    ComplexProduct,
)
from cpukernels.ops.matmul.pack import panel_strides
from cpukernels.ops.matmul.product import Product, arithmetic_for, batch_axes, product_of
from cpukernels.ops.matmul.quantized.plan import QuantizedProduct
from cpukernels.ops.matmul.quantized.weights import TABLE, WIDTH, table_of
from cpukernels.ops.matmul.sparse.api import ONLY_FOR_SPARSE, sparse_matmul
from cpukernels.ops.matmul.symmetric import SMALLEST, start_together
from cpukernels.ops.matmul.table import PRODUCTS, QUANTIZED_PRODUCTS, REAL_PRODUCTS
from cpukernels.ops.matmul.weights import Packed, PackedLinear, PackedQuantized
from cpukernels.ops.move.steps import placed
from cpukernels.runtime.arrays import (
    Array,
    Result,
    as_array,
    element_of,
    is_sparse,
    result_for,
    stretched,
)
from cpukernels.runtime.dtypes import as_dtype, common_dtype
from cpukernels.simd import ELEMENTS

_HALVES = ("float16", "bfloat16")
_NDARRAY = np.ndarray  # spares a small call the look-up in NumPy's module


def _loop_dtype(a: Array, b: Array, out: Array | None, dtype: Any) -> np.dtype[Any]:
    """The type that NumPy would multiply in. It raises NumPy's own errors."""
    given = a.dtype, b.dtype, None if out is None else out.dtype
    resolve: Any = np.matmul.resolve_dtypes
    if dtype is not None and element_of(dtype) == "bfloat16":  # NumPy has no loop for it
        resolve(given, signature=(None, None, np.float32))
        return dtype
    return resolve(given, signature=(None, None, dtype and type(dtype)))[2]


def _result(shape: tuple[int, ...], core: int, dtype: np.dtype[Any], out: Array | None) -> Result:
    if out is None or (out.shape == shape and out.dtype == dtype):
        return result_for("matmul", shape, dtype, out)
    if out.shape == shape and dtype == np.float32 and element_of(out.dtype) in _HALVES:
        return result_for("matmul", shape, out.dtype, out)
    # As in NumPy, `out` may have more batch than the operands, or lack leading axes of length 1.
    full = (1,) * (len(shape) - out.ndim) + out.shape
    tail = list(zip(shape[::-1], full[::-1], strict=False))
    if any(want != got and (axis < core or want != 1) for axis, (want, got) in enumerate(tail)):
        raise ValueError(f"matmul: out has shape {out.shape}, expected {shape}")
    return result_for("matmul", shape, dtype)


def _analyse_matmul(
    a: Array, b: Array, _bias: None, _residual: None, out: Any, dtype: Any, together: bool = False
) -> Product | ComplexProduct:
    loop = _loop_dtype(a, b, out, None if dtype is None else np.dtype(dtype))
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul: a and b need at least one axis, got {a.shape} and {b.shape}")
    x, y = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    (m, k), n = x.shape[-2:], y.shape[-1]
    if y.shape[-2] != k:
        shapes = f"a {a.shape} has {k} columns but b {b.shape} has {y.shape[-2]} rows"
        raise ValueError(f"matmul: mismatch in the inner dimension: {shapes}")
    try:
        batch = x.shape[:-2]
        batch = batch if batch == y.shape[:-2] else np.broadcast_shapes(batch, y.shape[:-2])
    except ValueError:
        raise ValueError(f"matmul: a {a.shape} and b {b.shape} do not broadcast") from None
    core = (m,) * (a.ndim > 1) + (n,) * (b.ndim > 1)
    result = _result(batch + core, len(core), loop, out)

    strides = iter(result.strides)
    axes = [(extent, next(strides)) for extent in batch]
    axes += [(extent, next(strides) if each.ndim > 1 else 0) for extent, each in ((m, a), (n, b))]
    return problem_of((result,), x, y, StandIn(axes, result.dtype), loop, together)


def problem_of(
    results: tuple[Result, ...], a: Any, b: Any, c: Any, loop: Any, together: bool
) -> Product | ComplexProduct:
    """State the problem for `ALGORITHMS`, whose launch takes (a, b, None, None, c)."""
    known = all(element_of(x.dtype) or x.dtype.name in PARTS for x in (a, b))
    if loop.kind == "c" and loop.name in PARTS and known and "c" in (a.dtype.kind, b.dtype.kind):
        return ComplexProduct(results, placed(0, a), placed(1, b), placed(4, c))
    return product_of(results, a, b, c, element_of(loop), together)


def _numpy(p: Product | ComplexProduct) -> Run:
    dtype = p.results[0].dtype
    return lambda a, b, _bias, _residual, c: np.matmul(a, b, out=c, dtype=dtype)


ALGORITHMS = (
    *only_for(Product, "the operands are complex", *REAL_PRODUCTS),
    *only_for(ComplexProduct, "the operands are real", *COMPLEX_PRODUCTS),
)
MATMUL = Family(
    "matmul",
    _analyse_matmul,
    *ALGORITHMS,
    *ONLY_FOR_SPARSE,
    numpy_fallback(_numpy, also=ComplexProduct),
    optional=(2, 3),
    any_strides=True,
)


@MATMUL.operator
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    out: Array | None = None,
    *,
    dtype: DTypeLike | None = None,
    algo: str | None = None,
) -> Any:
    """The matrix product, as `numpy.matmul`.

    Parameters
    ----------
    a, b : array_like
        (..., m, k) and (..., k, n), with any strides. The batch axes broadcast. A 1-D `a` is a
        row and a 1-D `b` a column, and the result lacks that axis. `a` may be a `scipy.sparse`
        array; the result is dense.
    dtype : dtype, optional
        The type to multiply in, and of the result: `numpy.int32` keeps int8 products exact.
    out : ndarray, optional
        Where to put the result. It may be strided, and may overlap an operand.
    algo : str, optional
        One of `algorithms(matmul)`, in place of the cheapest.

    Returns
    -------
    ndarray
        (..., m, n); a NumPy scalar for two vectors.

    Notes
    -----
    The error is at most `k * eps * (abs(a) @ abs(b))` plus `k` subnormal steps, if
    `abs(a) @ abs(b)` is in range. In practice it is far less, since long sums are added in blocks.
    float16 and bfloat16 are summed in float32 and rounded once. Integers wrap around as in NumPy.
    Each part of a complex result is a real sum of `2 * k` terms. `x.T @ x` takes half the work.

    Examples
    --------
    >>> ck.matmul([[1.0, 2.0], [3.0, 4.0]], [10.0, 1.0])
    array([12., 34.])
    """
    if type(a) is not _NDARRAY:
        if is_sparse(a):
            return sparse_matmul(a, b, dtype, out, algo)
    elif a.size >= SMALLEST and dtype is None and start_together(a, b):
        return MATMUL.run((a, b, None, None), (None, True), out, algo, (a, b, None))
    if dtype is not None:
        dtype = as_dtype("matmul", dtype)
        if not type(a) is type(b) is _NDARRAY and defers("matmul", (a, b)):
            return call_numpy("matmul", out, algo, (a, b, dtype))
        a, b = _rounded(a, dtype), _rounded(b, dtype)
    return MATMUL.run((a, b, None, None), (dtype,), out, algo, (a, b, dtype))


def _rounded(x: ArrayLike, dtype: np.dtype[Any]) -> Array:
    """Round an operand to a 16-bit `dtype` first, as NumPy does. Packing does all other casts."""
    array = as_array(x, "matmul")
    narrows = element_of(dtype) in _HALVES and array.dtype != dtype
    return array.astype(dtype) if narrows and element_of(array.dtype) else array


def _analyse_linear(
    x: Array, weight: Array, bias: Any, residual: Any, out: Any, activation: Any, packed: Any
) -> Product:
    check_activation("linear", activation)
    given = {"x": x, "weight": weight, "bias": bias, "residual": residual}
    dtype = common_dtype("linear", **given)
    elements = {name: each.dtype.name for name, each in given.items() if each is not None}
    weight_shape = packed or weight.shape
    if len(weight_shape) != 2 or x.shape[-1:] != weight_shape[1:]:
        shapes = f"x has shape {x.shape} and weight {weight_shape}"
        raise ValueError(f"linear: {shapes}, expected (..., in) and (out, in)")
    n, k = weight_shape
    shape = (*x.shape[:-1], n)
    c_element = element_of(dtype) or ""
    if ELEMENTS[c_element].kind != "f":
        raise TypeError(f"linear: the result would have dtype {dtype}; for integers use matmul")
    result = result_for("linear", shape, dtype, out)

    if packed:
        nr = weight.shape[2]
        b = Operand(elements["weight"], *panel_strides(k, nr, weight.itemsize))
    else:
        nr, b = 0, operand(elements["weight"], k, n, *weight.strides[::-1])
    skip = (0,) * len(shape) if residual is None else stretched("linear: residual", residual, shape)
    step = stretched("linear: bias", bias, (n,))[0] if bias is not None else 0

    # Every row starts as an item of a batch, and as many as the strides allow are folded back.
    rows = shape[:-1]
    arrays = (rows, x.strides[:-1]), ((), ()), (rows, result.strides[:-1]), (rows, skip[:-1])
    return Product(
        (result,),
        1,
        n,
        k,
        arithmetic_for(c_element, k),
        operand(elements["x"], 1, k, 0, x.strides[-1]),
        b,
        operand(c_element, 1, n, 0, result.strides[-1]),
        batch_axes(rows, *arrays),
        None if bias is None else Operand(elements["bias"], 0, step),
        None if residual is None else operand(elements["residual"], 1, n, 0, skip[-1]),
        activation,
        panel=nr,
    ).folded()


def _analyse_quantized(x: Array, _table: Array, *rest: Any) -> QuantizedProduct:
    """The weight counts as being of x's float type, or else as float32. Sums are float32."""
    *others, layout = rest
    is_float = ELEMENTS[common_dtype("linear", x=x).name].kind == "f"
    dtype = x.dtype if is_float else np.dtype(np.float32)
    stand_in: Any = StandIn(((extent, 0) for extent in layout.shape), dtype)
    p = _analyse_linear(x, stand_in, *others, None)  # type: ignore[call-arg]
    return QuantizedProduct(p._replace(element="float32", b=TABLE, panel=WIDTH), layout)


_RULES: dict[str, Any] = {"optional": (2, 3), "in_place": (3,), "any_strides": True}
_DENSE = *PRODUCTS, *refusing(QUANTIZED_PRODUCTS, "the weight is not quantised")
_QUANTIZED = *refusing(PRODUCTS, "the weight is quantised"), *QUANTIZED_PRODUCTS
LINEAR = Family("linear", _analyse_linear, *_DENSE, **_RULES)
QUANTIZED_LINEAR = Family("linear", _analyse_quantized, *_QUANTIZED, **_RULES)


@LINEAR.operator
def linear(
    x: ArrayLike,
    weight: ArrayLike | Quantized | Packed,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """`activation(x @ weight.T + bias + residual)`, in one pass over the result.

    Parameters
    ----------
    x : array_like
        (..., in_features).
    weight : array_like, Quantized or Packed
        (out_features, in_features). For a weight that is used often, see `pack_linear`.
    bias : array_like, optional
        (out_features,).
    activation : str or fused function, optional
        "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", or a one-argument `fuse` function.
    residual : array_like, optional
        Broadcast to the result's shape.
    out : ndarray, optional
        Where to put the result. It may be `residual` itself, at no cost.
    algo : str, optional
        One of `algorithms(linear)`, in place of the cheapest.

    Returns
    -------
    ndarray
        (..., out_features), of the arguments' common type. A quantised weight has no say in it.

    Notes
    -----
    The numerics are those of `matmul`. 16-bit weights beside float32 input are converted in
    registers or while packing, never as a whole. So are quantised ones, whose sums are float32.
    With an integer format, x is rounded to 8 bits under one scale for each 32 values, which costs
    under 1% of a typical result. Outliers and float64 are not, nor is any x by `algo="float_dot"`.

    Examples
    --------
    >>> ck.linear([1.0, 2.0], [[1.0, 1.0], [1.0, -1.0]], [0.5, 0.5], activation="relu")
    array([3.5, 0. ])
    """
    key = None if activation is None else activation_key(activation)
    given = x, weight, bias, activation, residual
    if type(weight) is PackedLinear:
        return LINEAR.run((x, weight.panels, bias, residual), (key, weight.shape), out, algo, given)
    if type(weight) is PackedQuantized:
        table, layout = weight.table, weight.layout
    elif type(weight) is Quantized:
        table, layout = table_of("linear", "weight", weight)
    else:
        return LINEAR.run((x, weight, bias, residual), (key, None), out, algo, given)
    return QUANTIZED_LINEAR.run((x, table, bias, residual), (key, layout), out, algo, given)
