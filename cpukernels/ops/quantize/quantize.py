"""`quantize`: from floats to codes."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.family import Family
from cpukernels.formats.affine import CODES, Grid
from cpukernels.formats.block import Format
from cpukernels.formats.quantized import (
    Quantized,
    assemble,
    check_real,
    checked_scales,
    data_layout,
    grid_for,
    whole,
)
from cpukernels.formats.table import format_named
from cpukernels.ops.quantize.codecs import NOT_FINITE, SCALE_OVERFLOWS, STATUS_CELLS
from cpukernels.ops.quantize.int4 import pack_int4
from cpukernels.ops.quantize.ranges import not_finite, readable, scales_for, value_range
from cpukernels.ops.quantize.stream import RECODINGS, Recoding
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import Launch


def _divisors(x: Array, grid: Grid, scale: Array) -> Array:
    """The scales with 1 in place of 0, which may stand only for zeros."""
    low, high = value_range("quantize", "x", x, grid)
    if ((scale == 0) & (low != high)).any():
        expected = "finite and not 0 as a float32, unless all of its values are 0"
        raise ValueError(f"quantize: each scale must be {expected}")
    return np.where(scale == 0, np.float32(1), scale)


def _quantized(
    launch: Launch, format: Format, grid: Grid, x: Array, scale: Any, zero_point: Any
) -> Quantized:
    data, status = np.empty(*data_layout(format, grid.shape)), np.zeros(STATUS_CELLS, np.uint8)
    codes = np.empty(grid.shape, np.int8) if format.name == "int4" else data
    # Whether the step adds zero points is fixed before it is known that they are all 0.
    added = np.zeros_like(scale) if format.affine and zero_point is None else zero_point
    divisor = scale if scale is None or scale.all() else _divisors(x, grid, scale)
    launch(x, codes, divisor, added, status)
    if status[NOT_FINITE]:
        raise not_finite("quantize", "x")
    if status[SCALE_OVERFLOWS]:
        raise ValueError(f"quantize: x is too large for {format.name}: a scale overflows float16")
    if codes is not data and codes.size:
        pack_int4(codes, data)
    return assemble(data, format.name, grid, scale, zero_point)


def _analyse(
    x: Array, scale: Any, zero_point: Any, _out: None, name: Any, axis: Any, block: Any
) -> Recoding:
    format, dtype = format_named("quantize", name), readable(x.dtype)
    check_real("quantize", "x", x)
    if not (format.affine or format.pack):
        raise ValueError(f"quantize: {format.name} can only be read; llama.cpp's tools write it")
    grid = grid_for("quantize", format, x.shape, axis, block)
    measures = format.affine and scale is None and zero_point is None

    def wrap(launch: Launch) -> Launch:
        def run(x: Array, scale: Any, zero_point: Any) -> Quantized:
            x = np.asarray(x, dtype, order="C")
            if measures:
                scales = scales_for(format.name, *value_range("quantize", "x", x, grid))
                return _quantized(launch, format, grid, x, *scales)
            given = checked_scales("quantize", format, grid, scale, zero_point)
            return _quantized(launch, format, grid, x, *given)

        return run

    p = Recoding((), math.prod(grid.shape), dtype.name, format.name, wrap)
    if not format.affine:
        return p
    target, low, high = CODES[format.name]
    shifts = not format.minifloat and (format.name == "uint8" or zero_point is not None)
    return p._replace(
        target=target, low=low, high=high, grid=grid, to_codes=True, has_zero_point=shifts
    )


QUANTIZE = Family("quantize", _analyse, *RECODINGS, optional=(1, 2))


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
