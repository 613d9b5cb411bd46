"""Three steps from the definition of a convolution to a packed matrix product.

Each rung is an ordinary `@njit` function that adds to `out` (filters, height, width) the
convolution of one image `x` (channels, height, width) with `weight` (filters, channels, rows,
columns). The arrays are C-contiguous and of one float dtype. `stride`, `padding` and `dilation`
are (down, across): tap r of output i reads input `i * stride + r * dilation - padding`.

    naive       six loops
    blocked     a row of the output at a time, along which the inner loop vectorises
    packed      the inputs of a few pixels copied to a panel, which a register tile multiplies
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from cpukernels import simd

Array = NDArray[Any]
Pair = tuple[int, int]

MR = 6  # a tile has so many filters ...
NV = 4 if simd.lanes(np.float32) == 16 else 2  # ... and so many registers of pixels
KC = 600  # about so many rows of a panel stay in L2, and spare `out` many visits


@njit
def naive(x: Array, weight: Array, out: Array, stride: Pair, padding: Pair, dilation: Pair) -> None:
    """The definition, with a test for the padding at every tap."""
    channels, height, width = x.shape
    for f, i, j in np.ndindex(out.shape):
        total = 0.0
        for c in range(channels):
            for r in range(weight.shape[2]):
                for s in range(weight.shape[3]):
                    y = i * stride[0] + r * dilation[0] - padding[0]
                    z = j * stride[1] + s * dilation[1] - padding[1]
                    if 0 <= y < height and 0 <= z < width:
                        total += x[c, y, z] * weight[f, c, r, s]
        out[f, i, j] += total


@njit
def inside(inputs: int, outputs: int, stride: int, offset: int) -> Pair:
    """The range of outputs j whose input `j * stride + offset` is no padding."""
    return max(-(offset // stride), 0), min(-((offset - inputs) // stride), outputs)


@njit(fastmath={"contract"})
def blocked(
    x: Array, weight: Array, out: Array, stride: Pair, padding: Pair, dilation: Pair
) -> None:
    """Add a multiple of an input row to an output row. Those input rows serve every filter."""
    channels, height, width = x.shape
    for i, r, s in np.ndindex((out.shape[1], weight.shape[2], weight.shape[3])):
        y, offset = i * stride[0] + r * dilation[0] - padding[0], s * dilation[1] - padding[1]
        first, last = inside(width, out.shape[2], stride[1], offset)
        for f in range(len(out) if 0 <= y < height else 0):
            for c in range(channels):
                w = weight[f, c, r, s]
                for j in range(first, last):  # an unsigned index spares the test for a negative one
                    out[f, i, np.uintp(j)] += w * x[c, y, np.uintp(j * stride[1] + offset)]


# As a matrix product, out[filter, pixel] += weight[filter, k] * panel[k, pixel], where k counts
# the channels and taps. For one channel "a b c d" and three taps, with a padding of 1:
#
#     tap 0    0 a b c
#     tap 1    a b c d
#     tap 2    b c d 0


@njit(inline="always")
def load_spaced(x: Array, at: int, stride: int, count: int) -> Any:
    """A vector whose first `count` lanes are `x[at::stride]`."""
    steps, lanes = simd.iota(np.int64, simd.lanes(x)), simd.lanes(x)
    if stride == 1:
        return simd.load(x, at, count)
    if stride == 2:
        low, high = simd.load(x, at, 2 * count - 1), simd.load(x, at + lanes, 2 * count - 1 - lanes)
        return simd.shuffle(low, high, 2 * steps)
    return simd.gather(x, at + stride * simd.minimum(steps, count - 1))


@njit
def pack(
    x: Array, start: int, columns: int, stride: Pair, padding: Pair, dilation: Pair, panel: Array
) -> None:
    """Fill `panel[c, r, s, t]` with the input that this tap of pixel `start + t` reads."""
    (channels, height, width), (_, rows, taps, pixels) = x.shape, panel.shape
    flat, cells = x.ravel(), panel.ravel()
    for t in range(0, panel.size, simd.lanes(x)):
        simd.store(cells, t, simd.splat(0, x.dtype))
    for s in range(taps):
        offset = s * dilation[1] - padding[1]
        first, last = inside(width, columns, stride[1], offset)
        for i in range(start // columns, (start + pixels - 1) // columns + 1):
            t = i * columns - start  # where this row of the output starts in the panel
            end = min(last, pixels - t)
            for r in range(rows):
                y = i * stride[0] + r * dilation[0] - padding[0]
                for j in range(max(first, -t), end if 0 <= y < height else -t, simd.lanes(x)):
                    for c in range(channels):
                        at = (c * height + y) * width + j * stride[1] + offset
                        run = load_spaced(flat, at, stride[1], end - j)
                        simd.store(panel, (c, r, s, t + j), run, end - j)


@simd.unrolled
def tile_width(x: Array) -> int:
    """The pixels of a tile."""
    return NV * simd.lanes(x)


@simd.unrolled
def empty_tile(x: Array) -> list[Any]:
    """A vector of zeros for each filter."""
    return [simd.splat(0, x.dtype, tile_width(x))] * MR


@simd.unrolled
def add_products(tile: list[Any], filters: Array, f: int, k: int, pixels: Any) -> list[Any]:
    """Add weight k of the filters from f on, times the pixels. The last filter may repeat."""
    rows = [simd.minimum(f + r, filters.shape[0] - 1) for r in range(MR)]
    return [simd.fma(filters[row, k], pixels, tile[r]) for r, row in enumerate(rows)]


@njit
def packed(
    x: Array, weight: Array, out: Array, stride: Pair, padding: Pair, dilation: Pair
) -> None:
    """Pack a panel of pixels and channels, and multiply it by every filter.

    The padding is zeros here, so an infinite weight would turn the border into NaN.
    """
    count, channels, rows, columns = weight.shape
    taps, size, nr = rows * columns, out.shape[1] * out.shape[2], tile_width(x)
    filters, sums = weight.reshape(count, channels * taps), out.reshape(count, size)
    block = max(min(KC // taps, channels), 1)
    panel = simd.aligned_empty((block, rows, columns, nr), x.dtype)
    lines = panel.reshape(block * taps, nr)
    for c in range(0, channels, block):
        for start in range(0, size, nr):
            pack(x[c : c + block], start, out.shape[2], stride, padding, dilation, panel)
            for f in range(0, count, MR):
                tile = empty_tile(x)
                for k in range(min(block, channels - c) * taps):
                    pixels = simd.load(lines, (k, 0), lanes=tile_width(x))
                    tile = add_products(tile, filters, f, c * taps + k, pixels)
                for r in range(min(MR, count - f)):
                    old = simd.load(sums, (f + r, start), size - start, lanes=tile_width(x))
                    simd.store(sums, (f + r, start), old + tile[r], size - start)
