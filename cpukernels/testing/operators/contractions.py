"""`einsum` and its special cases. NumPy's function serves as the reference, as for `matmul`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cpukernels.testing.bounds import Bounds, Expected, exactly
from cpukernels.testing.floats import dense, double, is_float, magnitude
from cpukernels.testing.operators.products import result_dtype

if TYPE_CHECKING:
    from cpukernels.testing.strategies import Draw

_SUBSCRIPTS = "ij,jk->ik", "ij,kj->ik", "ij,ij->i", "ij,ji->", "ij->j", "bij,bjk->bik"


def _contraction(function: Callable[..., Any], operands: Any, dtype: Any = None) -> Expected:
    """Each further operand adds one rounding to a term."""
    dtype = result_dtype(*operands) if dtype is None else np.dtype(dtype)
    if not is_float(dtype):
        return exactly(function(*(dense(x).astype(dtype) for x in operands)))
    values = [double(x) for x in operands]
    k = function(*map(np.ones_like, values)) + max(len(values) - 2, 0)
    bound = Bounds(dtype).product(k, function(*map(magnitude, values)))
    # BLAS scales by a lone 0 without reading the other operand, and so loses its NaNs.
    wide = [x.astype(object) for x in values] if min(map(np.size, values)) == 1 else values
    return Expected(np.asarray(function(*wide), np.float64), dtype, bound)


def dot(a: Any, b: Any) -> Expected:
    return _contraction(np.dot, (a, b))


def vecdot(x1: Any, x2: Any, axis: int, dtype: Any) -> Expected:
    return _contraction(partial(np.vecdot, axis=axis), (x1, x2), dtype)


def tensordot(a: Any, b: Any, axes: Any) -> Expected:
    return _contraction(partial(np.tensordot, axes=axes), (a, b))


def einsum(subscripts: str, *operands: Any, dtype: Any, optimize: Any) -> Expected:
    return _contraction(partial(np.einsum, subscripts), operands, dtype)


def draw_vecdot(d: Draw) -> tuple[Any, ...]:
    d.axis()
    return d.array(shape := d.shape()), d.array(shape)


def draw_tensordot(d: Draw) -> tuple[Any, ...]:
    count, shape = d.option("axes", *range(1, d.ndim + 1)), d.shape()
    return d.array(shape), d.array((*shape[d.ndim - count :], d.side(70)))


def draw_einsum(d: Draw) -> tuple[Any, ...]:
    subscripts = d.option("subscripts", *_SUBSCRIPTS)
    terms = subscripts.replace(" ", "").partition("->")[0].split(",")
    extents = {label: d.side(34) for label in sorted(set("".join(terms)))}
    return subscripts, *(d.array(tuple(extents[label] for label in term)) for term in terms)
