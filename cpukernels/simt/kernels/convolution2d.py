"""Convolution of images (N, C, H, W) with filters (K, C, R, S), at stride 1."""

import numpy as np
from numba import float32
from numpy.typing import ArrayLike

from cpukernels.runtime.options import whole_between
from cpukernels.simt import cuda, wmma
from cpukernels.simt.kernels.host import (
    Array,
    Floats,
    convolved_shape,
    floats,
    rung,
    tiles,
    warp_size,
)

MOST_TAPS = 11  # a side; it sizes the patch in shared memory
PATCH = 32 + MOST_TAPS  # odd, so that neither a row nor a column has bank conflicts


@cuda.jit(device=True)
def pixel(x: Array, image: int, channel: int, row: int, col: int) -> float:
    """Zero in the padding."""
    if 0 <= row < x.shape[2] and 0 <= col < x.shape[3]:
        return x[image, channel, row, col]
    return float32(0)


@cuda.jit
def naive(x: Array, weight: Array, out: Array, padding: int) -> None:
    """A thread for each result. `row, col = cuda.grid(2)` sends a warp down a column."""
    row, col = cuda.grid(2)
    image, k = cuda.blockIdx.z // len(weight), cuda.blockIdx.z % len(weight)
    if row < out.shape[2] and col < out.shape[3]:
        total = float32(0)
        for c in range(weight.shape[1]):
            for r in range(weight.shape[2]):
                for s in range(weight.shape[3]):
                    value = pixel(x, image, c, row + r - padding, col + s - padding)
                    total += value * weight[k, c, r, s]
        out[image, k, row, col] = total


@cuda.jit(device=True)
def convolve_tile(
    x: Array, weight: Array, out: Array, padding: int, row: int, col: int, rows: int, cols: int
) -> None:
    """The block stages the input under its `rows` x `cols` results, a channel at a time."""
    patch = cuda.shared.array((PATCH, PATCH), float32)
    image, k = cuda.blockIdx.z // len(weight), cuda.blockIdx.z % len(weight)
    i0, j0 = row % rows, col % cols
    top, left = row - i0 - padding, col - j0 - padding
    total = float32(0)
    for c in range(weight.shape[1]):
        for down in range(0, rows + MOST_TAPS - 1, rows):  # constant bounds spare registers
            for right in range(0, cols + MOST_TAPS - 1, cols):
                i, j = i0 + down, j0 + right
                if i < rows + weight.shape[2] - 1 and j < cols + weight.shape[3] - 1:
                    patch[i, j] = pixel(x, image, c, top + i, left + j)
        cuda.syncthreads()
        for r in range(weight.shape[2]):
            for s in range(weight.shape[3]):
                total += patch[i0 + r, j0 + s] * weight[k, c, r, s]
        cuda.syncthreads()
    if row < out.shape[2] and col < out.shape[3]:
        out[image, k, row, col] = total


@cuda.jit
def shared(x: Array, weight: Array, out: Array, padding: int) -> None:
    """Load each pixel about once for a block. Warps still run down columns."""
    row, col = cuda.grid(2)
    convolve_tile(x, weight, out, padding, row, col, 32, 8)


@cuda.jit
def coalesced(x: Array, weight: Array, out: Array, padding: int) -> None:
    """The same with the axes swapped: threadIdx.x follows the last axis, as memory does."""
    col, row = cuda.grid(2)
    convolve_tile(x, weight, out, padding, row, col, 8, 32)


@cuda.jit
def tensor_cores(x: Array, weight: Array, out: Array, padding: int) -> None:
    """A matrix product, (16 filters, taps) by (taps, 64 pixels), whose operands are gathered.

    Each of four warps has one fragment of results. Only the simulator has `wmma`.
    """
    filters = cuda.shared.array((16, 16 + 8), np.float16, alignment=16)
    pixels = cuda.shared.array((16, 64 + 8), np.float16, alignment=16)
    results = cuda.shared.array((16, 64 + 4), float32, alignment=16)
    count, channels, height, width = weight.shape
    warp, threads = cuda.threadIdx.y, 4 * cuda.warpsize
    thread = warp * cuda.warpsize + cuda.threadIdx.x
    image, first = cuda.blockIdx.z, cuda.blockIdx.y * 16
    mine = thread % 64  # a thread gathers for one pixel, and stores its results
    row, col = divmod(cuda.blockIdx.x * 64 + mine, out.shape[3])
    total = wmma.fill(0)
    for start in range(0, channels * height * width, 16):
        for i in range(thread, 16 * 16, threads):
            k, tap = first + i // 16, start + i % 16
            c, r, s = tap // (height * width), tap // width % height, tap % width
            filters[i // 16, i % 16] = weight[k, c, r, s] if k < count and c < channels else 0
        for i in range(thread // 64, 16, threads // 64):
            tap = start + i
            c, r, s = tap // (height * width), tap // width % height, tap % width
            y, z = row + r - padding, col + s - padding
            pixels[i, mine] = pixel(x, image, c, y, z) if c < channels else 0
        cuda.syncthreads()
        total = wmma.mma(wmma.load(filters, 0, 0), wmma.load(pixels, 0, 16 * warp), total)
        cuda.syncthreads()
    wmma.store(results, 0, 16 * warp, total)
    cuda.syncthreads()
    for i in range(thread // 64, 16, threads // 64):
        if first + i < count and row < out.shape[2]:
            out[image, first + i, row, col] = results[i, mine]


RUNGS = {"naive": naive, "shared": shared, "coalesced": coalesced, "wmma": tensor_cores}


def conv2d(x: ArrayLike, weight: ArrayLike, *, padding: int = 0, algo: str = "coalesced") -> Floats:
    """Cross-correlate (N, C, H, W) with filters (K, C, R, S) of at most 11 x 11, in float32.

    The rungs are "naive", "shared", "coalesced" and "wmma", which rounds its input to float16.

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.conv2d(np.ones((1, 1, 3, 4)), np.ones((1, 1, 3, 3))).tolist()
    [[[[9.0, 9.0]]]]
    """
    kernel = rung("conv2d", RUNGS, algo)
    padding = whole_between("conv2d", "padding", padding, 0, MOST_TAPS)
    x, weight = floats("conv2d", "x", x, 4), floats("conv2d", "weight", weight, 4)
    images, count, rows, cols = shape = convolved_shape("conv2d", x, weight, padding, MOST_TAPS)
    if not (x.size and weight.size):
        return np.zeros(shape, np.float32)
    if kernel is tensor_cores:
        grid, block = (tiles(rows * cols, 64), tiles(count, 16), images), (warp_size(), 4)
    elif kernel is coalesced:
        grid, block = (tiles(cols, 32), tiles(rows, 8), images * count), (32, 8)
    else:
        grid, block = (tiles(rows, 32), tiles(cols, 8), images * count), (32, 8)
    out = cuda.device_array(shape, np.float32)
    kernel[grid, block](cuda.to_device(x), cuda.to_device(weight), out, padding)
    return out.copy_to_host()
