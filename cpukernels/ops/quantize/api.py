"""`convert`, `quantize` and `dequantize`: their checks and their table of algorithms."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cpukernels.dispatch.algorithm import Algorithm, Hosted, Run
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.symbolic import as_options
from cpukernels.formats import quantized
from cpukernels.formats.affine import CODES, Grid
from cpukernels.formats.quantized import Quantized, check_real, grid_for, whole
from cpukernels.formats.table import FORMATS, format_named
from cpukernels.ops.move.contiguous import Strided, contiguous, plan_copy, through_copies
from cpukernels.ops.quantize.naive import naive
from cpukernels.ops.quantize.scaling import divisors, readable, scales_for, value_range
from cpukernels.ops.quantize.stream import Recoding, schedule
from cpukernels.runtime.arrays import Array, element_of, result_for
from cpukernels.runtime.dtypes import FLOATS, as_dtype
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.options import flag
from cpukernels.simd import native_lanes
from cpukernels.simd.minifloat import FLOAT8

_LARGEST = {
    "float32": float(np.finfo(np.float32).max),
    "float16": 65504.0,
    "bfloat16": (2 - 2.0**-7) * 2.0**127,
    **{name: kind.limit for name, kind in FLOAT8.items()},
}
RECODINGS: tuple[Algorithm[Recoding], ...] = (
    Algorithm("stream", partial(schedule, native_lanes("float32"))),
    Algorithm("scalar", partial(schedule, 1), reference=True),
    Algorithm("naive", naive, reference=True, by_name=True),
)


def _analyse_convert(x: Array, out: Any, dtype: np.dtype[Any], saturate: bool) -> Recoding:
    if x.dtype.name not in _LARGEST and element_of(x.dtype) != "float64":
        expected = "float64, float32, float16, bfloat16 or an 8-bit float"
        raise TypeError(f"convert: x has dtype {x.dtype}, expected {expected}")
    if dtype.name not in _LARGEST or not dtype.isnative:
        expected = "float32, float16, bfloat16 or an 8-bit float of ml_dtypes"
        raise TypeError(f"convert: dtype is {dtype}, expected {expected}")
    high = _LARGEST[dtype.name] if saturate else math.inf
    result = result_for("convert", x.shape, dtype, out, contiguous=True)
    source, target = arguments(2)
    given, copy = Strided(x.shape, x.strides, x.dtype), contiguous(x, x.dtype.name)

    def adapt(launch: Run) -> Run:
        if given.dtype == dtype and not saturate:  # even NaN keeps its bits
            return plan_copy(given, given._replace(strides=result.strides)).launch(1)
        if not isinstance(launch, Launch):  # `naive` takes any strides
            return launch
        return through_copies(launch.on(source, None, None, target), [copy], 1)

    return Recoding((result,), x.shape, x.dtype.name, dtype.name, -high, high, adapt=adapt)


CONVERT = Family("convert", _analyse_convert, *RECODINGS)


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


def _analyse_quantize(
    x: Array, scale: Any, zero_point: Any, _out: None, name: Any, axis: Any, block: Any
) -> Recoding:
    format, dtype = format_named("quantize", name), readable(x.dtype)
    check_real("quantize", "x", x)
    if not (format.affine or format.pack):
        raise ValueError(f"quantize: {format.name} can only be read; llama.cpp's tools write it")
    grid = grid_for("quantize", format, x.shape, axis, block)

    def adapt(launch: Run) -> Run:
        return Hosted(_quantize, launch, format.name, grid, dtype)

    p = Recoding((), x.shape, dtype.name, format.name, adapt=adapt)
    if not format.affine:
        return p
    _, low, high = CODES[format.name]
    shifts = not format.minifloat and (format.name == "uint8" or zero_point is not None)
    return p._replace(low=low, high=high, grid=grid, has_zero_point=shifts)


def _quantize(
    launch: Any, name: str, grid: Grid, dtype: Any, x: Array, scale: Any, zero_point: Any
) -> Quantized:
    """The values decide the scales, and whether the result has zero points."""
    format, x = FORMATS[name], np.asarray(x, dtype, order="C")
    if format.affine and scale is None and zero_point is None:
        scale, zero_point = scales_for(name, *value_range("quantize", "x", x, grid))
    else:
        scale, zero_point = quantized.checked_scales("quantize", format, grid, scale, zero_point)
    # Whether the kernel adds zero points is fixed before it is known that they are all 0.
    added = np.zeros_like(scale) if format.affine and zero_point is None else zero_point
    data = np.empty(*quantized.data_layout(format, grid.shape))
    launch(x, divisors(x, grid, scale) if format.affine else None, added, data)
    return quantized.assemble(data, name, grid, scale, zero_point)


QUANTIZE = Family("quantize", _analyse_quantize, *RECODINGS, optional=(1, 2))


@QUANTIZE.operator
def quantize(
    x: ArrayLike,
    format: str,
    *,
    axis: int | None = None,
    block: int | None = None,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    algo: str | None = None,
) -> Quantized:
    """Round `x` to a low-precision format.

    Parameters
    ----------
    x : array_like
        Finite real numbers, taken as float32.
    format : str
        An affine format: "int8", "uint8", "int4", "fp8_e4m3" or "fp8_e5m2". Or a block format,
        whose blocks of 32 must fill the last axis: "mxfp4", "mxfp8", "q8_0", "q4_0", "q4_1",
        "q5_0" or "q5_1".
    axis : int, optional
        Give each index of this axis a scale of its own. By default, `x` has one scale.
    block : int, optional
        Give one to each run of this many values along `axis`, which defaults to the last.
    scale, zero_point : array_like, optional
        A scalar, `(x.shape[axis],)` or, with `block`, the shape of `x` with `axis` counted in
        blocks. By default the codes just cover the values; only "uint8" then has a zero point.
        A scale may be 0 where all of its values are.
    algo : str, optional
        One of `algorithms(quantize)`, in place of the cheapest.

    Returns
    -------
    Quantized
        An affine format has `clip(round(x / scale) + zero_point)`, ties to even, as ONNX's
        QuantizeLinear. A GGUF format has the bytes that the `gguf` package gives.

    Raises
    ------
    ValueError
        If `x` is not finite, or a scale overflows the type that stores it.

    Examples
    --------
    >>> q = ck.quantize([[1.0, -127.0], [254.0, 5.0]], "int8", axis=0)
    >>> q.data.tolist(), q.scale.tolist()
    ([[1, -127], [127, 2]], [1.0, 2.0])
    """
    options = format, whole("quantize", "axis", axis), whole("quantize", "block", block)
    return QUANTIZE.run(
        (x, scale, zero_point), options, None, algo, (x, format, axis, block, scale, zero_point)
    )


def _analyse_dequantize(
    _data: Array, scale: Any, zero_point: Any, out: Any, *options: Any
) -> Recoding:
    format, axis, block, dtype, *shape = options
    grid = Grid(tuple(map(math.floor, shape)), axis, block)
    if element_of(dtype) not in FLOATS or not dtype.isnative:
        raise TypeError(f"dequantize: dtype is {dtype}, expected one of {', '.join(FLOATS)}")
    result = result_for("dequantize", grid.shape, dtype, out, contiguous=True)
    p = Recoding((result,), grid.shape, format, dtype.name)
    return p if scale is None else p._replace(grid=grid, has_zero_point=zero_point is not None)


DEQUANTIZE = Family("dequantize", _analyse_dequantize, *RECODINGS, optional=(1, 2))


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
    options = q.format, q.axis, q.block, as_dtype("dequantize", dtype), *as_options(q.shape)
    return DEQUANTIZE.run(q._operands, options, out, algo, (q, dtype))
