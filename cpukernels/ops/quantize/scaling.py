"""The scales of the affine formats: applying them to values, and finding them from a range."""

from typing import Any, NamedTuple

import numpy as np

from cpukernels.formats.affine import CODES, Grid
from cpukernels.jit.compiled import Fn
from cpukernels.loops.vectors import fold_vectors
from cpukernels.ops.quantize.codecs import check_finite, largest_bits
from cpukernels.ops.reduce import api as reductions
from cpukernels.runtime.arrays import Array, element_of
from cpukernels.simd import Span, Vector, cdiv, like, load, minimum, splat, store, traced, view

_ROUNDER = 1.5 * 2.0**23  # adding it rounds, ties to even; what is too large for that is clipped
_FLOAT32 = np.finfo(np.float32)


class ScaleLayout(NamedTuple):
    """Where each value's scale is. The array is cut into planes, and each plane into runs.

    A run has one scale or, if `row` is not 0, a scale for each column of its rows.
    """

    plane: int  # values
    run: int
    row: int
    plane_step: int  # scales
    run_step: int


class Scales(NamedTuple):
    """The float32 scales and zero points of a call, and its status."""

    layout: ScaleLayout
    scale: Span
    zero_point: Span
    status: Span


class Affine(NamedTuple):
    """What is done to each value, fixed at compile time."""

    quantizes: bool  # or else it dequantizes
    rounds: bool
    has_zero_point: bool
    lanes: int


class Rescale(Fn):
    """Scales `count` float32 values, which start at value `start` of their C-contiguous array."""

    def __call__(self, start: int, count: int, source: Span, target: Span, s: Scales) -> None: ...


@Rescale.routine()
def rescale_runs(
    affine: Affine, start: int, count: int, source: Span, target: Span, s: Scales
) -> None:
    """Go from run to run. Only the start costs divisions: runs may be as short as a vector."""
    layout, lanes, largest = s.layout, affine.lanes, splat(0, "int32", affine.lanes)
    plane, at = start // layout.plane, start % layout.plane
    run, column = at // layout.run, at % layout.row if layout.row else 0
    x, y = view(source, "float32"), view(target, "float32")
    while count:
        run_end = minimum((run + 1) * layout.run, layout.plane)
        n = minimum(count, layout.row - column if layout.row else run_end - at)
        cell = plane * layout.plane_step + run * layout.run_step + column
        if layout.row:
            largest = fold_vectors(n, lanes, _rescale_vector, largest, affine, x, y, s, cell, True)
        else:
            largest = fold_vectors(n, lanes, _rescale_vector, largest, affine, x, y, s, cell, False)
        x, y, count, at, column = x + n, y + n, count - n, at + n, 0
        if at == run_end:
            run += 1
        if at == layout.plane:
            plane, run, at = plane + 1, 0, 0
    if affine.quantizes:
        check_finite(largest, s.status)


@traced
def _rescale_vector(j: int, live: Any, largest: Vector, affine: Affine, *run: Any) -> Vector:
    source, target, s, cell, per_column = run
    x = load(source, j, live, lanes=affine.lanes)

    def factor(span: Span) -> Any:
        span = view(span, "float32") + cell
        return load(span, j, live, 1, affine.lanes) if per_column else like(span[0], x)

    if affine.quantizes:
        y = x / factor(s.scale)
        y = (y + _ROUNDER) - _ROUNDER if affine.rounds else y
        y = y + factor(s.zero_point) if affine.has_zero_point else y
    else:
        y = (x - factor(s.zero_point) if affine.has_zero_point else x) * factor(s.scale)
    store(target, j, y, live)
    return largest_bits(largest, x)


def scale_layout(grid: Grid) -> ScaleLayout:
    """Lay out the scales of an array that is not empty."""
    outer, length, inner = grid.folded
    if grid.block is None and inner == 1:
        return ScaleLayout(outer * length, outer * length, length, 0, 0)
    if grid.block is None:
        return ScaleLayout(length * inner, inner, 0, 0, 1)
    run, blocks = min(grid.block, length) * inner, cdiv(length, grid.block)
    return ScaleLayout(length * inner, run, inner if inner > 1 else 0, blocks * inner, inner)


def readable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which kernels read such values."""
    return dtype if "float" in (element_of(dtype) or "") else np.dtype(np.float32)


def not_finite(op: str, name: str) -> ValueError:
    """The error for values that no code stands for."""
    return ValueError(f"{op}: {name} must be finite as float32, but holds NaN or infinity")


def _extreme(reduce: Any, x: Array, grid: Grid) -> Array:
    (outer, length, inner), block = grid.folded, grid.block
    x = x.reshape(outer, length, inner)
    if block is None:
        return reduce(x, (0, 2))
    count, rest = divmod(length, block)
    parts = [reduce(x[:, : count * block].reshape(outer, count, block, inner), 2)] if count else []
    parts += [reduce(x[:, count * block :], 1, keepdims=True)] if rest else []
    return np.concatenate(parts, axis=1)


def value_range(op: str, name: str, x: Array, grid: Grid) -> tuple[Array, Array]:
    """The least and the greatest value for each scale, widened to hold 0. `x` is contiguous."""
    if not x.size:
        return np.zeros(grid.scale_shape), np.zeros(grid.scale_shape)
    low, high = (
        _extreme(reduce, x, grid).astype(np.float64).reshape(grid.scale_shape)
        for reduce in (reductions.min, reductions.max)
    )
    if not (low.min() >= _FLOAT32.min and high.max() <= _FLOAT32.max):
        raise not_finite(op, name)
    return np.minimum(low, 0), np.maximum(high, 0)


def steps_for(format: str, low: Array, high: Array) -> Array:
    """The scale at which the codes just cover a range. Only "uint8" is not symmetric about 0."""
    return (high - low if format == "uint8" else np.maximum(high, -low)) / CODES[format].high


def scales_for(format: str, low: Array, high: Array) -> tuple[Array, Array | None]:
    """The float32 scales and zero points for a range. Zeros alone get the scale 1."""
    steps = steps_for(format, low, high)
    scale = np.where(steps > 0, np.maximum(steps, _FLOAT32.tiny), 1).astype(np.float32)
    if format != "uint8":
        return scale, None
    zero_point = np.array(np.rint(abs(low) / scale), np.float32)
    return scale, zero_point if zero_point.any() else None


def divisors(x: Array, grid: Grid, scale: Array) -> Array:
    """The scales with 1 in place of 0, which may stand only for zeros."""
    if scale.all():
        return scale
    low, high = value_range("quantize", "x", x, grid)
    if ((scale == 0) & (low != high)).any():
        expected = "finite and not 0 as a float32, unless all of its values are 0"
        raise ValueError(f"quantize: each scale must be {expected}")
    return np.where(scale == 0, np.float32(1), scale)
