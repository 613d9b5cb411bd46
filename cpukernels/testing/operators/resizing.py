"""`interpolate` and `adaptive_avg_pool2d`: along one axis after the other, an output at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from cpukernels.runtime.arrays import Array
from cpukernels.testing.bounds import Bounds, Expected
from cpukernels.testing.floats import dense, magnitude, wide
from cpukernels.testing.operators.windows import for_each_axis, image_shape

if TYPE_CHECKING:
    from cpukernels.testing.strategies import Draw

Taps = list[tuple[Array, Array]]  # for each output, the cells that it reads and their weights


def _applied(x: Array, taps: dict[int, Taps], fold: Callable[[Array, Array], Array]) -> Array:
    for axis, outputs in taps.items():
        x = np.moveaxis(x, axis, -1)
        x = np.stack([fold(x[..., cells], weights) for cells, weights in outputs], axis)
    return x


def _weighted(x: Array, weights: Array) -> Array:
    return (x * weights).sum(-1)


def _keys(t: Array, a: float) -> Array:
    """The cubic of R. Keys, 1981, in factors, so that its zeros are exact."""
    return (t - 1) * np.where(t < 1, (a + 2) * t**2 - t - 1, a * (t - 2) ** 2)


def _taps(
    n: int, m: int, factor: Any, mode: str, corners: bool, antialias: bool
) -> Iterator[tuple[Array, Array]]:
    step = (n - 1) / max(m - 1, 1) * (m > 1) if corners else 1 / factor if factor else n / m
    reach, widening = 2 if mode == "bicubic" else 1, max(step, 1) if antialias else 1
    for i in range(m):
        if n == m or (mode == "nearest" and m == 2 * n):
            yield np.array([i * n // m]), np.ones(1)
        elif mode.startswith("nearest"):
            place = float(np.float32((i + (mode != "nearest") / 2) * float(np.float32(step))))
            yield np.array([min(int(place), n - 1)]), np.ones(1)
        else:
            place = i * step if corners and not antialias else (i + 0.5) * step - 0.5
            cells = np.arange(n) if antialias else np.arange(-2, 3) + math.floor(place)
            t = abs(cells - place) / widening
            weights = _keys(t, -0.5 if antialias else -0.75) if reach == 2 else 1 - t
            read = (t < reach) & (abs(weights) >= 2.0**-40)
            yield cells[read].clip(0, n - 1), weights[read] / weights[read].sum()


def interpolate(
    x: Any,
    size: Any,
    *,
    scale_factor: Any,
    mode: str,
    align_corners: bool,
    antialias: bool,
    channels_last: bool,
) -> Expected:
    dtype, taps = dense(x).dtype, {}
    x = wide(x, dtype)
    sizes, factors = (for_each_axis(each, x.ndim - 2) for each in (size, scale_factor))
    for axis, (m, factor) in enumerate(zip(sizes, factors, strict=True), 2 - channels_last):
        n = x.shape[axis]
        taps[axis] = [*_taps(n, m or int(n * factor), factor, mode, align_corners, antialias)]
    if mode.startswith("nearest"):
        return Expected(_applied(x, taps, lambda cells, _: cells[..., 0]), dtype)
    peak = _applied(magnitude(x), taps, lambda cells, _: cells.max(-1))
    count = sum(max(len(cells) for cells, _ in each) for each in taps.values())
    return Expected(_applied(x, taps, _weighted), dtype, Bounds(dtype).interpolation(count, peak))


def adaptive_pool(x: Any, output_size: Any, *, channels_last: bool) -> Expected:
    dtype, taps = dense(x).dtype, {}
    x = wide(x, dtype)
    for axis, m in enumerate(for_each_axis(output_size, 2), -2 - channels_last):
        n, m = x.shape[axis], m or x.shape[axis]
        windows = (np.arange(i * n // m, math.ceil((i + 1) * n / m)) for i in range(m))
        taps[axis] = [(cells, np.ones(1)) for cells in windows]
    total, size, n = (_applied(y, taps, _weighted) for y in (x, magnitude(x), np.ones(x.shape)))
    sides = sum(max(len(cells) for cells, _ in each) for each in taps.values())
    return Expected(total / n, dtype, Bounds(dtype).average(sides, size, n))


def _draw_image(d: Draw, rank: int, items: tuple[int, ...]) -> Any:
    d.flag("channels_last")
    space = *(d.few(9, 1) for _ in range(rank - 1)), d.side(70, 1)
    return d.array(image_shape(d, items, d.few(33, 1), space))


def draw_adaptive_pool(d: Draw) -> tuple[Any, ...]:
    size = d.option("output_size", 1, 2, 3, 7, more=[lambda: (d.pick(None, 1, 4), d.few(40, 1))])
    return _draw_image(d, 2, d.batch(d.ndim - 3)), size


def draw_interpolate(d: Draw) -> tuple[Any, ...]:
    rank = d.ndim - 2
    smooth = (["linear"], ["bilinear", "bicubic"], ["trilinear"])[rank - 1]
    if d.option("mode", "nearest", "nearest-exact", *smooth, *smooth) in smooth:
        d.flag("align_corners")
        d.flag("antialias")
    x = _draw_image(d, rank, (d.few(3, 1),))
    if "size" not in d.fixed and d.option("scale_factor", None, None, 2, 1.5, 2.3):
        return (x,)
    size = d.option("size", 1, 4, 9, more=[lambda: tuple(d.few(24, 1) for _ in range(rank))])
    return x, size or 3  # an option whose default is None may be drawn so
