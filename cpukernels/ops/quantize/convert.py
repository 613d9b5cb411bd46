"""`convert`: rounding between the float types."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cpukernels.dispatch.family import Family
from cpukernels.ops.quantize.stream import RECODINGS, Recoding
from cpukernels.runtime.arrays import Array, element_of, result_for
from cpukernels.runtime.dtypes import as_dtype
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.options import flag
from cpukernels.simd.minifloat import FLOAT8

LARGEST = {
    "float32": float(np.finfo(np.float32).max),
    "float16": 65504.0,
    "bfloat16": (2 - 2.0**-7) * 2.0**127,
    **{name: kind.limit for name, kind in FLOAT8.items()},
}


def float_name(op: str, x: Array) -> str:
    """The name of a float type that can be decoded."""
    if x.dtype.name not in LARGEST and element_of(x.dtype) != "float64":
        expected = "float64, float32, float16, bfloat16 or an 8-bit float"
        raise TypeError(f"{op}: x has dtype {x.dtype}, expected {expected}")
    return x.dtype.name


def _analyse(x: Array, out: Any, dtype: np.dtype[Any], saturate: bool) -> Recoding:
    source = float_name("convert", x)
    if dtype.name not in LARGEST or not dtype.isnative:
        expected = "float32, float16, bfloat16 or an 8-bit float of ml_dtypes"
        raise TypeError(f"convert: dtype is {dtype}, expected {expected}")
    high = LARGEST[dtype.name] if saturate else math.inf
    x_is_the_result = x.dtype == dtype and not saturate

    def wrap(launch: Launch) -> Launch:
        if x_is_the_result:  # even NaN keeps its bits
            return lambda x, result: np.copyto(result, x)
        return lambda x, result: launch(np.ascontiguousarray(x), result, None, None, None)

    result = result_for("convert", x.shape, dtype, out, contiguous=True)
    return Recoding((result,), x.size, source, dtype.name, wrap, -high, high)


CONVERT = Family("convert", _analyse, *RECODINGS)


@CONVERT.operator
def convert(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    saturate: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """`x` in another float type, with the bits that `astype` gives under `ml_dtypes`.

    Parameters
    ----------
    x : array_like
        float64, or of one of the types below.
    dtype : dtype
        float32, float16, bfloat16, or any `float8_*` type of `ml_dtypes`.
    saturate : bool
        Whether values beyond the type's range, infinity among them, become its largest. Otherwise
        they become infinite, or NaN in a type that has no infinity.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(convert)`, in place of the cheapest.

    Returns
    -------
    ndarray
        C-contiguous, of the same shape. Each value is rounded once, ties to even.

    Examples
    --------
    >>> ck.convert([0.3, 1000.0], "float8_e4m3fn", saturate=True).tolist()
    [0.3125, 448.0]
    """
    options = as_dtype("convert", dtype), flag("convert", "saturate", saturate)
    return CONVERT.run((x,), options, out, algo, (x, dtype, saturate))
