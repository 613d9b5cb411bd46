"""`dequantize`: from codes back to floats."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cpukernels.dispatch.family import Family
from cpukernels.formats.affine import CODES, Grid
from cpukernels.formats.quantized import Quantized, grid_of
from cpukernels.ops.quantize.int4 import unpack_int4
from cpukernels.ops.quantize.stream import RECODINGS, Recoding
from cpukernels.runtime.arrays import Array, element_of, result_for
from cpukernels.runtime.dtypes import FLOATS, as_dtype
from cpukernels.runtime.launch import Launch


def _analyse(
    _data: Array, _scale: Any, zero_point: Any, out: Any, format: str, grid: Grid, dtype: Any
) -> Recoding:
    if element_of(dtype) not in FLOATS or not dtype.isnative:
        raise TypeError(f"dequantize: dtype is {dtype}, expected one of {', '.join(FLOATS)}")

    def wrap(launch: Launch) -> Launch:
        def run(data: Array, scale: Any, zero_point: Any, result: Array) -> None:
            codes = unpack_int4(data, grid.shape) if format == "int4" else data
            launch(codes, result, scale, zero_point, None)

        return run

    result = result_for("dequantize", grid.shape, dtype, out, contiguous=True)
    p = Recoding((result,), math.prod(grid.shape), format, dtype.name, wrap)
    if format not in CODES:
        return p
    return p._replace(source=CODES[format].dtype, grid=grid, has_zero_point=zero_point is not None)


DEQUANTIZE = Family("dequantize", _analyse, *RECODINGS, optional=(1, 2))


@DEQUANTIZE.operator
def dequantize(
    q: Quantized,
    dtype: DTypeLike = np.float32,
    *,
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """The values that a `Quantized` stands for.

    Parameters
    ----------
    q : Quantized
    dtype : {float32, float64, float16, bfloat16}
        The values are computed in float32, and then converted to this.
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(dequantize)`, in place of the cheapest.

    Returns
    -------
    ndarray
        Of `q.shape`. In float32, it equals what ONNX's DequantizeLinear or `gguf` gives.

    Examples
    --------
    >>> ck.dequantize(ck.quantize([0.9, -3.1], "int8", scale=0.5))
    array([ 1., -3.], dtype=float32)
    """
    if not isinstance(q, Quantized):
        raise TypeError(f"dequantize: q must be a Quantized, got {type(q).__name__}")
    options = q.format, grid_of(q), as_dtype("dequantize", dtype)
    return DEQUANTIZE.run(q._operands, options, out, algo, (q, dtype))
