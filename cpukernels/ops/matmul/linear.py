"""`linear`: a product with a transposed weight, finished in registers."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.family import Family
from cpukernels.formats.quantized import Quantized
from cpukernels.loops.matrix import Operand, operand
from cpukernels.ops.matmul.activations import Activation, activation_key, check_activation
from cpukernels.ops.matmul.coded import CodedProduct
from cpukernels.ops.matmul.coded_weights import TABLE, WIDTH, table_of
from cpukernels.ops.matmul.product import Product, arithmetic_for, batch_axes
from cpukernels.ops.matmul.table import CODED_PRODUCTS, PRODUCTS, refusing
from cpukernels.ops.matmul.weights import Packed, PackedLinear, PackedQuantized
from cpukernels.runtime.arrays import Array, element_of, result_for, stretched
from cpukernels.runtime.dtypes import common_dtype
from cpukernels.simd import ELEMENTS


def _analyse(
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

    if packed:  # see `multiply_tiles` for the strides of panels
        nr, size = weight.shape[2], weight.itemsize
        b = Operand(elements["weight"], nr * size, k * size)
    else:
        nr, b = 0, operand(elements["weight"], k, n, *weight.strides[::-1])
    skip = (
        stretched("linear: residual", residual, shape)
        if residual is not None
        else (0,) * len(shape)
    )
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


def _analyse_coded(x: Array, _table: Array, *rest: Any) -> CodedProduct:
    """The weight counts as being of x's float type, or else as float32. Sums are float32."""
    *others, coding = rest
    is_float = ELEMENTS[common_dtype("linear", x=x).name].kind == "f"
    stand_in = np.broadcast_to(np.zeros((), x.dtype if is_float else np.float32), coding.shape)
    p = _analyse(x, stand_in, *others, None)  # type: ignore[call-arg]
    return CodedProduct(p._replace(element="float32", b=TABLE, panel=WIDTH), coding)


_RULES: dict[str, Any] = {"optional": (2, 3), "in_place": (3,), "any_strides": True}
_DENSE = *PRODUCTS, *refusing(CODED_PRODUCTS, "the weight is not quantised")
_CODED = *refusing(PRODUCTS, "the weight is quantised"), *CODED_PRODUCTS
LINEAR = Family("linear", _analyse, *_DENSE, **_RULES)
CODED_LINEAR = Family("linear", _analyse_coded, *_CODED, **_RULES)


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
    if type(weight) is PackedLinear:
        return LINEAR.run(
            (x, weight.panels, bias, residual),
            (key, weight.shape),
            out,
            algo,
            (x, weight, bias, activation, residual),
        )
    if type(weight) is PackedQuantized:
        return CODED_LINEAR.run(
            (x, weight.table, bias, residual),
            (key, weight.coding),
            out,
            algo,
            (x, weight, bias, activation, residual),
        )
    if type(weight) is Quantized:
        table, coding = table_of("linear", "weight", weight)
        return CODED_LINEAR.run(
            (x, table, bias, residual),
            (key, coding),
            out,
            algo,
            (x, weight, bias, activation, residual),
        )
    return LINEAR.run(
        (x, weight, bias, residual), (key, None), out, algo, (x, weight, bias, activation, residual)
    )
