"""NumPy's rules for the shape and type of a reduction, and the making of its family."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from cpukernels.dispatch.algorithm import numpy_fallback
from cpukernels.dispatch.family import Family
from cpukernels.ops.reduce.results import write_results
from cpukernels.ops.reduce.rows import AxisLike, Elements, Reader, Rows, axes_of, split_axes
from cpukernels.ops.reduce.summary import Summary
from cpukernels.ops.reduce.table import ACROSS, ALONG, NAIVE
from cpukernels.runtime.arrays import Array, element_of, result_for
from cpukernels.runtime.dtypes import kind_of
from cpukernels.runtime.launch import Launch
from cpukernels.simd import ELEMENTS

DType = np.dtype[Any]


def sum_dtype(x: Array, dtype: DType | None, out: Array | None) -> DType:
    """Small integers are summed in 64 bits, and an `out` that is wider still decides."""
    if dtype is not None:
        return dtype.newbyteorder("=")
    own = np.dtype({"b": np.int_, "i": np.int_, "u": np.uint}.get(kind_of(x.dtype), x.dtype))
    return out.dtype.newbyteorder("=") if out is not None and _widens(own, out.dtype) else own


def mean_dtype(x: Array, dtype: DType | None, out: Array | None) -> DType:
    """As `sum_dtype`, but integers give float64."""
    whole = dtype is None and kind_of(x.dtype) in ("b", "i", "u")
    return np.dtype(np.float64) if whole else sum_dtype(x, dtype, out)


def _widens(own: DType, other: DType) -> bool:
    return bool(kind_of(own) and kind_of(other)) and np.can_cast(own, other)


def reader(summary: type[Summary], dtype: DType, rule: Any) -> Reader | None:
    """A reduction that is computed in `dtype`; None if that is exotic."""
    element = element_of(dtype)
    return Reader(summary, ELEMENTS[element].register, rule, write_results) if element else None


def exotic_dtype(op: str, function: Callable[..., Any], x: Array) -> DType:
    """What NumPy's function makes of this dtype."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return function(np.zeros((1, 1), x.dtype), axis=0).dtype
        except TypeError as error:
            raise TypeError(f"{op}: cannot reduce an array of {x.dtype}: {error}") from None


def reduction(
    op: str,
    x: Array,
    out: Array | None,
    axis: AxisLike,
    keepdims: bool,
    dtype: DType,
    how: Reader | None,
    numpy_function: Callable[..., Any] | None = None,
    **details: Any,
) -> Rows:
    """The problem. Without a reader, or if `x` is exotic, it goes to `numpy_function`."""
    kept, reduced = split_axes(op, axis, x.ndim)
    places = range(x.ndim) if keepdims else kept
    shape = tuple(x.shape[i] if i in kept else 1 for i in places)
    source = element_of(x.dtype)
    if not (how and source):
        assert numpy_function
        dtype = exotic_dtype(op, numpy_function, x)
        details["fallback"] = functools.partial(numpy_function, axis=axis, keepdims=keepdims)
    result = result_for(op, shape, dtype, out)
    steps = dict(zip(places, result.strides, strict=True))
    return Rows(
        (result,),
        axes_of(x.shape, kept, x.strides, [steps.get(i, 0) for i in range(x.ndim)]),
        axes_of(x.shape, reduced, x.strides),
        Elements(source or "uint8", element_of(dtype) or "uint8"),
        how,
        **details,
    )


def _numpy(p: Rows) -> Launch:
    def launch(x: Array, _weight: None, _bias: None, result: Array) -> None:
        assert p.fallback
        result[()] = p.fallback(x)

    return launch


def family(op: str, analyse: Callable[..., Rows], *, scans: bool = False) -> Family[Rows]:
    """The inputs are `(x, None, None)`: norms run on the same kernel, with a weight and a bias."""
    return Family(
        op,
        lambda x, _weight, _bias, *rest: analyse(op, x, *rest),
        *(ALONG, ACROSS, NAIVE, numpy_fallback(_numpy)),
        optional=(1, 2),
        in_place=(0,) if scans else (),
    )
