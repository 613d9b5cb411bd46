"""The guard that marks the tiles whose outputs Winograd's transforms may have spoilt.

The transforms mix all inputs of a tile and all taps of a filter. So an output errs by a multiple
of `eps * peak * norm`, whatever its own window holds:

    peak    the filter's largest abs(weight)
    scale   for a channel, the largest abs(weight) / peak of any filter
    norm    the largest, among the tile's pixels, of sum(scale * abs(x)) over the channels

That does no harm if the window's sum of `abs(x * weight)` is not far below `peak * norm`. The sum
would cost as much as the convolution, so cheaper tests stand in for it. A tile is marked

- if its pixels differ widely in norm, as they do around an outlier or at the edge of a mask;
- if an output is not finite, or its window's sum is below a limit, a fraction of `peak * norm`.
  `abs(output)` is a lower bound of the sum, so only outputs near zero need a look at the window;
- if it and a filter hold integers, or integers times a power of two, whose sums should be exact.

No test depends on how tiles and filters are shared among tasks.
"""

import functools
import math
from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.loops.window import WindowAxis
from cpukernels.ops.conv.problem import Index, View, dot
from cpukernels.ops.conv.winograd.scheme import Scheme, load_channels
from cpukernels.simd import (
    Span,
    Vector,
    bitcast,
    cast,
    inline,
    like,
    load,
    reduce_max,
    reduce_sums,
    select,
    splat,
    stack,
    store,
    traced,
    view,
)
from cpukernels.simd.compress import any_true, count_true

_FAINT_PIXEL = 2.0**-4  # of the tile's norm; in ResNet-18, no pixel is below 2**-3
_FAINT_WEIGHT = 2.0**-6  # of the filter's peak
# The limits. One ordinary output in a thousand is below the first, and costs hundreds of cycles.
# The second is for filters with a faint tap or few clear weights; ResNet-18's sums are above 2**-5.
_LIMIT, _UNEVEN_LIMIT = 2.0**-13, 2.0**-6
_UNIT = 2.0**24  # scales run from 1 to this, so that no product with an input underflows
_WEIGHT_BITS, _INPUT_BITS = 12, 16  # of a small integer times a power of two


class Statistics(NamedTuple):
    """What the guard knows of the weights."""

    limits: Span  # for each filter, in units of the norm
    scales: Span  # for each input channel
    integers: Span  # one number, which is not 0 if a filter holds integers


class Guard(NamedTuple):
    """What the guard needs for a row of tiles, from its first tile and channel on."""

    weights: Statistics
    norms: Span  # for each tile, summed over the taps in depth
    marks: Span  # a byte for each tile, which is set if it must be done again directly


class Source(NamedTuple):
    """The operands as the caller gave them, for looking at single windows."""

    depth: WindowAxis
    height: WindowAxis
    width: WindowAxis
    channels: int
    filters: int
    x: View
    weight: View


# The outputs.


class SourceTypes(NamedTuple):
    """The types that `sum_windows` reads, fixed at compile time."""

    scheme: Scheme
    x: str
    weight: str


class CheckWindows(Fn):
    """Sets `mark` unless one filter's outputs of a tile, from `first` on, all reach its limit.

    `y` holds the outputs a vector apart, and after them the limit.
    """

    def __call__(self, source: Source, first: Index, y: Span, mark: Span) -> None: ...


@CheckWindows.routine()
def sum_windows(types: SourceTypes, source: Source, first: Index, y: Span, mark: Span) -> None:
    """Sum the windows of small outputs. After one output's worth, redoing the tile is cheaper."""
    m, lanes, values = types.scheme.m, types.scheme.lanes, view(y, types.scheme.element)
    depth, height, width = source.depth, source.height, source.width
    limit, budget = values[m * m * lanes], source.channels * depth.taps * height.taps * width.taps
    for e in range(m * m):
        size = abs(values[e * lanes])
        if size - size == 0 and size >= limit:
            continue
        h, w = first.h + e // m * height.dilation, first.w + e % m * width.dilation
        count = _products_to_reach(types, source, Index(first.n, first.d, h, w, first.c), limit)
        budget -= count
        if count < 0 or budget < 0 or size - size != 0:
            mark[0] = 1
            return


@inline
def _products_to_reach(types: SourceTypes, source: Source, o: Index, limit: float) -> int:
    """Count the products of an output's window that add up to `limit`; -1 if all do not."""
    depth, height, width, _, _, x, weight = source
    total, count, channel = 0.0, 0, o.c // source.filters * source.channels
    for k in range(depth.taps):
        d = o.d * depth.stride + k * depth.dilation - depth.before
        for i in range(height.taps if 0 <= d < depth.inputs else 0):
            h = o.h + i * height.dilation - height.before
            for j in range(width.taps if 0 <= h < height.inputs else 0):
                w = o.w + j * width.dilation - width.before
                pixel = x.data + dot((o.n, d, h, w, channel), x.strides)
                tap = weight.data + dot((o.c, k, i, j, 0), weight.strides)
                for c in range(source.channels if 0 <= w < width.inputs else 0):
                    total += _magnitude(types, pixel + c * x.strides.c, tap + c * weight.strides.c)
                    count += 1
                    if total >= limit:
                        return count
    return -1


@traced
def _magnitude(types: SourceTypes, x: Span, weight: Span) -> Any:
    element = types.scheme.element
    factors = view(x, types.x)[0], view(weight, types.weight)[0]
    return abs(cast(factors[0], element) * cast(factors[1], element))


# The inputs.


@traced
def tile_norm(scheme: Scheme, cells: Span, pixels: int) -> tuple[Any, Any]:
    """Give a tile's norm, and whether its `pixels` that are not padding are of about one size.

    A window of 3 by 3 can spare one faint pixel, which is common after a ReLU of few channels.
    """
    norms = [load(cells, i) for i in range(0, scheme.n * _column_length(scheme), scheme.lanes)]
    norm = reduce_max(_largest(norms))
    clear = sum(count_true(each >= norm * _FAINT_PIXEL) for each in norms)
    even = (clear + (scheme.taps - 2) >= pixels) & (norm - norm == 0)
    return _floored(scheme, norm, _UNIT) / _UNIT, even


@traced
def pixel_norms(scheme: Scheme) -> Span:
    """Reserve the norms of a tile's pixels. Each column is filled up with zeros."""
    return stack(scheme.element, scheme.n * _column_length(scheme))


def _column_length(scheme: Scheme) -> int:
    return 1 << (scheme.n - 1).bit_length()


@traced
def add_norms(scheme: Scheme, norms: Span, column: int, shares: Any, first: bool) -> None:
    """Add the lanes of each vector to one pixel of a column, or to 0 if these are the `first`."""
    length = _column_length(scheme)
    count = min(length, scheme.lanes)
    vectors = [*shares, *[like(0, shares[0])] * (length - scheme.n)]
    for i in range(0, length, count):
        before = select(first, 0, load(norms, column * length + i, lanes=count))
        store(norms, column * length + i, before + reduce_sums(vectors[i : i + count]))


@inline
def holds_integers(scheme: Scheme, pixel: Span, channels: int) -> bool:
    """Tell whether a channel is a whole number other than 0, or all channels have few bits."""
    short = True
    for c in range(0, channels, scheme.lanes):
        size = abs(load_channels(scheme, pixel, c, channels - c))
        if any_true((size > 0) & _is_whole(scheme, size)):
            return True
        short &= not any_true(size != _leading_bits(scheme, size, _INPUT_BITS))
    return short


# The weights.


@inline
def add_filters(
    scheme: Scheme, weights: Span, channels: int, depth: int, step: int, count: int, out: Statistics
) -> None:
    """Add a vector of `count` filters, whose weights lie `step` apart, to the statistics."""
    zero = peak = clear = splat(0, scheme.element)
    weakest = zero + math.inf  # of the taps that are not all 0
    for d in range(depth):
        taps = _sizes(scheme, weights, d, step)
        for c in range(1, channels):
            taps = _each_larger(taps, _sizes(scheme, weights, c * depth + d, step))
        for tap in taps:
            peak, weakest = _larger(peak, tap), select((tap > 0) & (tap < weakest), tap, weakest)
    faint, divisor = peak * _FAINT_WEIGHT, select(peak > 0, peak, 1)
    for c in range(channels):
        for d in range(depth):
            sizes = _sizes(scheme, weights, c * depth + d, step)
            clear += _count_clear(sizes, faint)
            scale = _largest(sizes) / divisor * _UNIT
            out.scales[c] = max(out.scales[c], reduce_max(scale), 1)
    k = channels * depth * scheme.taps * scheme.taps
    limit = select((clear * 8 > k) & (weakest >= faint), zero + _LIMIT, _UNEVEN_LIMIT)
    store(out.limits, 0, limit * _floored(scheme, peak), count)
    if _has_integer_filter(scheme, weights, k, step, peak):
        out.integers[0] = 1


@inline
def _has_integer_filter(scheme: Scheme, weights: Span, k: int, step: int, peak: Vector) -> bool:
    """Tell whether a lane's weights are whole, or small multiples of one power of two."""
    unit = _leading_bits(scheme, peak, 1) * 2.0 ** (1 - _WEIGHT_BITS)
    whole = scaled = peak > 0
    for i in range(k):
        size = abs(load(weights, i * step))
        whole, scaled = whole & _is_whole(scheme, size), scaled & _is_whole(scheme, size / unit)
        if not any_true(whole | scaled):
            return False
    return True


@traced
def _sizes(scheme: Scheme, weights: Span, square: int, step: int) -> tuple[Vector, ...]:
    """Load the sizes of the weights of one square of taps."""
    count = scheme.taps**2
    return tuple(abs(load(weights, (square * count + i) * step)) for i in range(count))


@traced
def _each_larger(a: tuple[Vector, ...], b: tuple[Vector, ...]) -> tuple[Vector, ...]:
    return tuple(map(_larger, a, b))


@traced
def _count_clear(sizes: tuple[Vector, ...], faint: Vector) -> Vector:
    return functools.reduce(lambda n, x: select(x >= faint, n + 1, n), sizes, like(0, faint))


@traced
def _largest(vectors: tuple[Vector, ...]) -> Vector:
    return functools.reduce(_larger, vectors)


@traced
def _floored(scheme: Scheme, x: Any, unit: float = 1.0) -> Any:
    """Raise a peak or a norm to where the transforms lose nothing to underflow. 0 stays."""
    floor = unit * 2.0 ** (-100 if scheme.size == 4 else -996)
    return select((x > 0) & (x < floor), floor, x)


@traced
def _larger(a: Vector, b: Vector) -> Vector:
    """Take the `maximum` in one instruction. A NaN shows in the outputs anyway."""
    return select(a > b, a, b)


@traced
def _is_whole(scheme: Scheme, size: Vector) -> Vector:
    """Tell which sizes are whole numbers. From `big` on, floats have no fraction."""
    big = 2.0 ** (scheme.precision - 1)
    return (size >= big) | (size + big - big == size)


@traced
def _leading_bits(scheme: Scheme, x: Vector, count: int) -> Vector:
    """Cut x to `count` significant bits."""
    bits = bitcast(x, f"int{8 * scheme.size}")
    return bitcast(bits & -(1 << scheme.precision - count), scheme.element)
