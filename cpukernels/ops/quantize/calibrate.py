"""`calibrate`: choosing a scale from samples of what will be quantised.

It counts absolute values in bins about 1% wide. A value's bin is the top 15 bits of its float32:
64 bins for each power of two. A channel keeps the 2048 bins up to its largest value so far, so no
range need be known ahead. Its first bin also counts all that is smaller.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.family import public
from cpukernels.formats.affine import CODES
from cpukernels.formats.block import Format
from cpukernels.formats.quantized import check_real, grid_for
from cpukernels.formats.table import format_named
from cpukernels.ops.quantize.scaling import readable, scales_for, steps_for, value_range
from cpukernels.runtime.arrays import Array, intake
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.options import real_number
from cpukernels.runtime.tasks import Team
from cpukernels.simd import Span, bitcast, cast, maximum

BINS = 2048
_DROPPED_BITS = 17
_METHODS = ("minmax", "percentile", "mse")
_MOST_CHANNELS = 1 << 17  # whose histograms take 2 GiB


class CountParameters(NamedTuple):
    """The shape of a contiguous batch."""

    outer: int
    channels: int
    inner: int


@kernel
def _count(_: Team, p: CountParameters, x: Span, firsts: Span, counts: Span) -> None:
    for channel in range(p.channels):  # one channel's bins stay in L1
        for i in range(p.outer):
            row = x + (i * p.channels + channel) * p.inner
            for j in range(p.inner):
                bits = bitcast(cast(row[j], "float32"), "int32") & 0x7FFFFFFF
                counts[channel * BINS + maximum((bits >> _DROPPED_BITS) - firsts[channel], 0)] += 1


class Histogram:
    """`counts[c, i]` values of channel c lie in bin `firsts[c] + i`."""

    def __init__(self, channels: int) -> None:
        self.counts = np.zeros((channels, BINS), np.int64)
        self.firsts = np.zeros(channels, np.int64)

    def add(self, x: Array, peaks: Array) -> None:
        """Count a contiguous (outer, channels, inner). No value so far exceeds its `peaks`."""
        lasts = peaks.astype(np.float32).view(np.int32).astype(np.int64) >> _DROPPED_BITS
        firsts = np.maximum(lasts + 1 - BINS, 0)
        for channel in np.flatnonzero(firsts > self.firsts):
            row = self.counts[channel]
            shift = min(firsts[channel] - self.firsts[channel], BINS - 1)
            row[:] = np.concatenate([[row[: shift + 1].sum()], row[shift + 1 :], [0] * shift])
        self.firsts = firsts
        elements = x.dtype.name, "int64", "int64"
        _count.bind(CountParameters(*x.shape), elements)(x, firsts, self.counts)

    def edges(self, channel: int) -> Array:
        """Where each of a channel's bins begins, and where the last one ends."""
        bits = np.minimum((self.firsts[channel] + np.arange(BINS + 1)) << _DROPPED_BITS, 0x7F7FFFFF)
        edges = bits.astype(np.int32).view(np.float32).astype(np.float64)
        edges[0] = 0
        return edges


def _percentile(counts: Array, edges: Array, percentile: float) -> float:
    """Find a percentile. Within its bin, the values count as evenly spread."""
    below = np.cumsum(counts)
    rank = percentile / 100 * below[-1]
    i = np.searchsorted(below, rank)
    return edges[i + 1] - (edges[i + 1] - edges[i]) * (below[i] - rank) / max(counts[i], 1)


def _least_error(counts: Array, edges: Array, format: Format, low: Any, high: Any) -> float:
    """Find the limit with the least expected squared error, among the bins' ends.

    A value beyond the limit is clipped. One within it is rounded, which costs `step**2 / 12`, or
    its own square if that is less. An fp8 format's step is that of its subnormals: its other
    errors are relative, and so the same under any limit.
    """
    limits, sizes = edges[1:], (edges[:-1] + edges[1:]) / 2
    count, total, squares = (np.cumsum(counts * sizes**power) for power in range(3))
    clipping = (count[-1] - count) * limits**2 - 2 * (total[-1] - total) * limits
    clipping += squares[-1] - squares
    steps = steps_for(format.name, np.maximum(low, -limits), np.minimum(high, limits))
    if kind := format.minifloat:
        steps *= 2.0 ** (1 - kind.bias - kind.fraction_bits)
    small = np.maximum(np.searchsorted(sizes, steps / 12**0.5) - 1, 0)
    rounding = squares[small] + (count - count[small]) * steps**2 / 12
    if kind:
        rounding += (squares - squares[small]) * 4.0**-kind.fraction_bits / 24
    return limits[np.argmin(clipping + rounding)]


def _survey(
    batches: Iterable[Any], format: Format, axis: Any, counting: bool
) -> tuple[Array, Array, Histogram | None]:
    """The range of each channel and, if `counting`, its histogram."""
    low = high = histogram = None
    seen = 0
    for number, batch in enumerate(batches):
        x, name = intake(batch, "calibrate"), f"batch {number}"
        check_real("calibrate", name, x)
        x = np.asarray(x, readable(x.dtype), order="C")
        grid = grid_for("calibrate", format, x.shape, axis, None)
        channels = grid.folded[1]
        if low is None or high is None:
            if counting and channels > _MOST_CHANNELS:
                raise ValueError(f"calibrate: over {_MOST_CHANNELS:,} channels need 'minmax'")
            low = high = np.zeros(grid.scale_shape)
            histogram = Histogram(channels) if counting else None
        elif low.size != channels:
            expected = f"expected {low.size} along axis {axis}, as in batch 0"
            raise ValueError(f"calibrate: {name} has shape {x.shape}, {expected}")
        least, greatest = value_range("calibrate", name, x, grid)
        low, high, seen = np.minimum(low, least), np.maximum(high, greatest), seen + x.size
        if histogram:
            histogram.add(x.reshape(grid.folded), np.maximum(abs(high), abs(low)).reshape(-1))
    if low is None or high is None or not seen:
        raise ValueError("calibrate: batches holds no values")
    return low, high, histogram


@public
def calibrate(
    batches: Iterable[ArrayLike],
    format: str,
    *,
    method: str = "minmax",
    axis: int | None = None,
    percentile: float = 99.99,
) -> tuple[Any, Any]:
    """The `scale` and `zero_point` with which `quantize` suits values like these.

    Parameters
    ----------
    batches : iterable of array_like
        It is read once, and no batch is kept. One ndarray counts as one batch.
    format : {"int8", "uint8", "int4", "fp8_e4m3", "fp8_e5m2"}
    method : {"minmax", "percentile", "mse"}
        Cover all values; clip at a percentile of the absolute values, found to within 2%; or clip
        where the expected squared error is least.
    axis : int, optional
        Find a pair for each index of this axis of the batches.
    percentile : float
        Above 0 and at most 100.

    Returns
    -------
    scale, zero_point
        Scalars, or with `axis` vectors: float32, and of the codes' type.

    Examples
    --------
    >>> ck.calibrate([[-10.0, 3.0], [500.0]], "uint8")
    (np.float32(2.0), np.uint8(5))
    """
    kind = format_named("calibrate", format)
    if not kind.affine:
        raise ValueError(f"calibrate: format must be one of {', '.join(CODES)}; got {format!r}")
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"calibrate: method must be one of {_METHODS}, got {method!r}")
    percentile = real_number("calibrate", "percentile", percentile)
    if not 0 < percentile <= 100:
        raise ValueError(f"calibrate: percentile must be in (0, 100], got {percentile!r}")
    if isinstance(batches, np.ndarray):
        batches = [batches]
    elif not isinstance(batches, Iterable):
        raise TypeError(f"calibrate: batches must be iterable, got {type(batches).__name__}")
    low, high, histogram = _survey(batches, kind, axis, method != "minmax")
    if histogram:
        limits = np.empty(low.shape)
        for c, counts in enumerate(histogram.counts):
            edges = histogram.edges(c)
            if method == "mse":
                limits.flat[c] = _least_error(counts, edges, kind, low.flat[c], high.flat[c])
            else:
                limits.flat[c] = _percentile(counts, edges, percentile)
        low, high = np.maximum(low, -limits), np.minimum(high, limits)
    scale, zero_point = scales_for(kind.name, low, high)
    zero_point = np.zeros_like(scale) if zero_point is None else zero_point
    return scale[()], zero_point.astype(dtype_named(CODES[kind.name].dtype))[()]
