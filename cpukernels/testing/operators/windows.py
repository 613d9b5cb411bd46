"""Convolutions, pools and image filters: each by its definition, a tap at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cpukernels.runtime.arrays import Array
from cpukernels.testing.bounds import Bounds, Expected
from cpukernels.testing.floats import dense, double, magnitude, wide
from cpukernels.testing.operators.products import activated, draw_epilogue, result_dtype

if TYPE_CHECKING:
    from cpukernels.testing.strategies import Draw


class Axis(NamedTuple):
    """Tap t of window i lies on cell `i * stride + t * dilation - before`.

    The kernels have such a class too. A reference shares nothing with them.
    """

    cells: int
    windows: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    def meetings(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that meets any cell, those cells, and the windows in which it does."""
        for tap in range(self.taps):
            shift = tap * self.dilation - self.before
            first = max(0, -(shift // self.stride))
            end = min(self.windows, -((shift - self.cells) // self.stride))
            if first < end:
                cells = slice(first * self.stride + shift, end * self.stride + shift, self.stride)
                yield tap, cells, slice(first, end)


def _taps(axes: Sequence[Axis]) -> Iterator[tuple[Any, ...]]:
    """`Axis.meetings` in all axes, as indices of an array's last ones."""
    for along in itertools.product(*(axis.meetings() for axis in axes)):
        yield tuple((..., *index) for index in zip(*along, strict=True))


def for_each_axis(option: Any, rank: int) -> list[Any]:
    """An option's value along each axis."""
    values = list(option) if isinstance(option, tuple | list) or np.ndim(option) else [option]
    return values * (rank // len(values))


def _axes(
    space: Sequence[int],
    kernel: Sequence[int],
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool = False,
    output_padding: Any = None,
) -> list[Axis]:
    """With an `output_padding`, the axes are a transposed convolution's: `space` counts windows."""
    axes, options = (
        [],
        (for_each_axis(x, len(space)) for x in (stride, padding, dilation, output_padding)),
    )
    for n, taps, step, pads, gap, more in zip(space, kernel, *options, strict=True):
        span = (taps - 1) * gap + 1
        if not isinstance(pads, str):
            before, after = for_each_axis(pads, 2)
        else:
            total = span - step if more is not None else max(span - 1 - (n - 1) % step, 0)
            before = max(total, 0) // 2 if pads == "same" else 0
            after = total - before if pads == "same" else 0
        if more is not None:
            cells, windows = (n - 1) * step + span - before - after + more, n
        else:
            slack = before + n + after - span + ceil_mode * (step - 1)
            cells, windows = n, slack // step + 1
            windows -= ceil_mode and (windows - 1) * step >= before + n
        axes.append(Axis(cells, windows, taps, step, gap, before, after))
    return axes


def _convolve(x: Array, weight: Array, axes: list[Axis], groups: int, transposed: bool) -> Array:
    """`x` is (N, C, *space). A transposed convolution writes the cells, and reads the windows."""
    space = [axis.cells if transposed else axis.windows for axis in axes]
    weight = weight.reshape(groups, len(weight) // groups, *weight.shape[1:])
    weight = weight.swapaxes(1, 2) if transposed else weight
    filters, channels = weight.shape[1:3]
    y = np.zeros((len(x), groups * filters, *space))
    for tap, cells, windows in _taps(axes):
        read, written = (x[windows], y[cells]) if transposed else (x[cells], y[windows])
        pixels = read.reshape(len(x), groups, channels, math.prod(read.shape[2:]))
        written += (weight[tap].copy() @ np.ascontiguousarray(pixels)).reshape(written.shape)
    return y


def convolution(
    x: Any,
    weight: Any,
    bias: Any,
    *,
    groups: int,
    channels_last: bool,
    algo: Any,
    activation: Any = None,
    residual: Any = None,
    **window: Any,
) -> Expected:
    """Of any rank, and transposed if there is an `output_padding`."""
    groups, transposed = max(groups, getattr(weight, "groups", 1)), "output_padding" in window
    dtype, x, weight = result_dtype(x, weight, bias, residual), double(x), double(weight)
    kernel, batched = weight.shape[2:], x.ndim == weight.ndim
    x = x if batched else x[None]
    x = np.moveaxis(x, -1, 1) if channels_last else x
    axes = _axes(x.shape[2:], kernel, **window)
    addends = [] if residual is None else [double(residual)]
    if bias is not None:
        addends.append(double(bias).reshape(-1, *[1] * (0 if channels_last else len(kernel))))

    def of(each: Any) -> Array:
        y = _convolve(each(x), each(weight), axes, groups, transposed)
        y = np.moveaxis(y, 1, -1) if channels_last else y
        return sum(map(each, addends), y if batched else y[0])

    bounds, k = Bounds(dtype), x.shape[1] // groups * math.prod(kernel)
    suits = len(kernel) > 1 and (transposed or kernel[-2:] in ((2, 2), (3, 3)))
    bound = bounds.winograd if suits and algo in (None, "winograd") else bounds.convolution
    return activated(Expected(of(np.asarray), dtype, bound(k, of(magnitude))), activation)


def pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    *,
    stride: Any,
    channels_last: bool,
    dilation: Any = 1,
    count_include_pad: bool | None = None,
    return_indices: bool = False,
    **window: Any,
) -> Expected | tuple[Expected, Expected]:
    """The maximum or, if there is a `count_include_pad`, the mean."""
    dtype, kernel = dense(x).dtype, for_each_axis(kernel_size, rank)
    channels = (-1 if channels_last else -1 - rank, -1 - rank)
    x = np.moveaxis(wide(x, dtype), *channels)
    axes = _axes(
        x.shape[-rank:], kernel, kernel if stride is None else stride, dilation=dilation, **window
    )

    def folded(x: Array, axes: list[Axis], fold: Any = np.add, start: float = 0) -> Array:
        y = np.full((*x.shape[:-rank], *(axis.windows for axis in axes)), start, x.dtype)
        for _, cells, windows in _taps(axes):
            fold(y[windows], x[cells], out=y[windows])
        return np.moveaxis(y, *channels[::-1])

    if count_include_pad is None:
        largest = Expected(folded(x, axes, np.maximum, -np.inf), dtype)
        if not return_indices:
            return largest
        indices = np.moveaxis(_indices_of_largest(x, axes), *channels[::-1])
        return largest, Expected(indices, np.dtype(np.int64))
    padded = [a._replace(cells=a.before + a.cells + a.after, before=0) for a in axes]
    counted = padded if count_include_pad else axes
    n = folded(np.ones((1, *(axis.cells for axis in counted))), counted)
    bound = Bounds(dtype).average(
        math.prod(kernel[:-1]) + kernel[-1], folded(magnitude(x), axes), n
    )
    return Expected(folded(x, axes) / n, dtype, bound)


def _indices_of_largest(x: Array, axes: list[Axis]) -> Array:
    """The first of equal cells, or the last NaN. The search starts at the first tap after the
    padding."""
    space, first = x.shape[-len(axes) :], np.zeros((), int)
    for axis in axes:
        starts = np.arange(axis.windows) * axis.stride - axis.before
        first = np.add.outer(first * axis.cells, np.maximum(starts, starts % axis.dilation))
    best = np.full(x.shape[: -len(axes)] + first.shape, -np.inf)
    indices, flat = first + np.zeros(best.shape, int), np.arange(math.prod(space)).reshape(space)
    for _, cells, windows in _taps(axes):
        wins = (x[cells] > best[windows]) | np.isnan(x[cells])
        np.copyto(best[windows], x[cells], where=wins)
        np.copyto(indices[windows], flat[cells], where=wins)
    return indices


# SciPy's names for the modes, and NumPy's.
MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
MODES |= {"constant": "constant"}
_ALIASES = {"grid-mirror": "reflect", "grid-wrap": "wrap", "grid-constant": "constant"}


def _blur(image: Any, filters: list[Array], mode: Any) -> Expected:
    dtype = dense(image).dtype
    x = y = wide(image, dtype)
    for weights, name in zip(filters, for_each_axis(mode, 2), strict=True) if x.size else ():
        pads = [(len(weights) // 2, (len(weights) - 1) // 2)] + [(0, 0)] * (x.ndim - 1)
        how: Any = MODES[_ALIASES.get(name, name)]
        padded, shares = np.pad(y, pads, how), (weights / weights.sum()).astype(x.dtype)
        terms = (share * padded[i : i + len(y)] for i, share in enumerate(shares))
        y = functools.reduce(np.add, terms).swapaxes(0, 1)
    if dtype == np.uint8:
        return Expected(y, dtype, Bounds(dtype).uint8_image())
    peak = magnitude(x).max(initial=0)
    return Expected(y, dtype, Bounds(dtype).blur(len(filters[0]), len(filters[1]), peak))


def box_blur(image: Any, size: Any, mode: Any) -> Expected:
    return _blur(image, [np.ones(n, np.longdouble) for n in for_each_axis(size, 2)], mode)


def gaussian_blur(image: Any, sigma: Any, radius: Any, mode: Any) -> Expected:
    filters = []
    for width, reach in zip(for_each_axis(sigma, 2), for_each_axis(radius, 2), strict=True):
        reach = 0 if not width else int(4 * width + 0.5) if reach is None else reach
        bell = np.exp(
            -((np.arange(-reach, reach + 1, dtype=np.longdouble) / (width or 1)) ** 2) / 2
        )
        filters.append(np.maximum(bell, 1e-300))  # a weight of 0 would make NaN of infinity
    return _blur(image, filters, mode)


def greyscale(image: Any) -> Expected:
    dtype = dense(image).dtype
    rgb, luma = wide(image, dtype)[..., :3], wide([299, 587, 114], dtype) / 1000
    bounds, sizes = Bounds(dtype), magnitude(rgb)
    bound = bounds.uint8_image() if dtype == "u1" else bounds.greyscale(sizes @ luma, sizes.max(-1))
    return Expected(rgb @ luma, dtype, bound)


def _draw_steps(d: Draw, name: str, rank: int, *choices: int, more: Sequence[Any] = ()) -> Any:
    """An option that is one of the choices, or one for each axis."""
    if name not in d.defaults:
        return 1
    return d.option(
        name, *choices, more=[lambda: tuple(d.pick(*choices) for _ in range(rank)), *more]
    )


def _draw_space(d: Draw, kernel: Sequence[int], dilation: Any, longest: int) -> list[int]:
    """An image that holds a window without any padding."""
    spans = [
        (n - 1) * gap + 1
        for n, gap in zip(kernel, for_each_axis(dilation, len(kernel)), strict=True)
    ]
    return [*(d.few(span + 6, span) for span in spans[:-1]), d.side(longest, spans[-1])]


def image_shape(d: Draw, items: tuple[int, ...], channels: int, space: Sequence[int]) -> Any:
    """The shape in the order of channels that has been drawn."""
    last = d.options.get("channels_last")
    return (*items, *space, channels) if last else (*items, channels, *space)


def draw_convolution(d: Draw, rank: int) -> tuple[Any, ...]:
    d.flag("channels_last")
    groups, most = d.option("groups", 1, 1, 2, 17), 33 if rank < 3 else 9
    channels, filters = (d.few(max(most // groups, 1), 1) for _ in range(2))
    kernel = d.pick([3] * rank, [1] * rank, lambda: [d.few(5, 1) for _ in range(rank)])
    stride, dilation = (_draw_steps(d, name, rank, 1, 1, 2, 3) for name in ("stride", "dilation"))
    pairs = [(1, 2), (0, 1), (2, 0)][:rank]
    padding = _draw_steps(d, "padding", rank, 0, 1, 2, more=["same", pairs])
    space, items = _draw_space(d, kernel, dilation, 70 // rank), d.batch(d.ndim - rank - 1)
    if "output_padding" in d.defaults:
        d.option("output_padding", *range(min(for_each_axis(stride, rank))))
        edges = [1] * rank if isinstance(padding, str) else for_each_axis(padding, rank)
        space = [
            max(n, sum(for_each_axis(edge, 2)) + 1) for n, edge in zip(space, edges, strict=True)
        ]
        weight, outputs = (groups * channels, filters), space
    else:
        outputs = [axis.windows for axis in _axes(space, kernel, stride, padding, dilation)]
        weight = groups * filters, channels
    draw_epilogue(d, groups * filters, image_shape(d, items, groups * filters, outputs))
    return d.array(image_shape(d, items, groups * channels, space)), d.array((*weight, *kernel))


def draw_pool(d: Draw, rank: int) -> tuple[Any, ...]:
    for name in ("channels_last", "ceil_mode", "count_include_pad"):
        if name in d.defaults:
            d.flag(name)
    least = 2 * int(np.max(0 if isinstance(pads := d.fixed.get("padding", 0), str) else pads))
    size = _draw_steps(d, "kernel_size", rank, *(max(n, least) for n in (2, 3, 1, 5)))
    kernel, dilation = for_each_axis(size, rank), _draw_steps(d, "dilation", rank, 1, 1, 2)
    _draw_steps(d, "stride", rank, 1, 2, 3)
    half = min(kernel) // 2
    _draw_steps(d, "padding", rank, 0, half, more=["same", [(0, half)] * rank])
    space = _draw_space(d, kernel, dilation, 70)
    return d.array(image_shape(d, d.batch(d.ndim - rank - 1), d.few(33, 1), space)), size


def draw_blur(d: Draw) -> tuple[Any, ...]:
    image = d.array((d.few(33, 1), d.side(70, 1), d.few(4, 1))[: d.ndim])
    d.option("mode", *MODES, more=[("wrap", "constant")])
    if "size" in d.defaults:
        return image, _draw_steps(d, "size", 2, 3, 1, 2, 7, 16)
    _draw_steps(d, "radius", 2, 1, 0, 9)
    return image, d.option("sigma", 1.0, 0.3, 2.5, more=[(0.7, 1.9)])


def draw_greyscale(d: Draw) -> tuple[Any, ...]:
    return (d.array((*d.batch(d.ndim - 2), d.side(200), d.pick(3, 4))[-d.ndim :]),)
