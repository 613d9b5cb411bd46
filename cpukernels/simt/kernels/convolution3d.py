"""Convolution of volumes (N, C, D, H, W) with filters (K, C, T, R, S), at stride 1.

A block is 32 columns by 8 rows of threads, and blockIdx.z counts volumes, filters and planes.
"""

import numpy as np
from numba import float32
from numpy.typing import ArrayLike

from cpukernels.runtime.options import whole_between
from cpukernels.simt import cuda
from cpukernels.simt.kernels.host import Array, Floats, convolved_shape, floats, rung, tiles

MOST_TAPS = 5  # a side; it sizes the patch in shared memory
FILTERS, PLANES = 4, 4  # the results that a thread of the top rung keeps
FLAT_PATCH = (MOST_TAPS, 8 + MOST_TAPS - 1, 32 + MOST_TAPS - 1)
DEEP_PATCH = (PLANES + MOST_TAPS - 1, *FLAT_PATCH[1:])


@cuda.jit(device=True)
def voxel(volume: Array, plane: int, row: int, col: int) -> float:
    """Zero in the padding."""
    depth, height, width = volume.shape
    if 0 <= plane < depth and 0 <= row < height and 0 <= col < width:
        return volume[plane, row, col]
    return float32(0)


@cuda.jit(device=True)
def place(out: Array, filters: int, planes: int) -> tuple[int, int, int]:
    """The block's volume, first filter and first plane, if it takes so many of each."""
    groups, slabs = (out.shape[1] + filters - 1) // filters, (out.shape[2] + planes - 1) // planes
    z = cuda.blockIdx.z
    return z // slabs // groups, z // slabs % groups * filters, z % slabs * planes


@cuda.jit(device=True)
def stage(patch: Array, volume: Array, weight: Array, plane: int, planes: int, pad: int) -> None:
    """Load the input that lies under the block's results."""
    top, left = cuda.blockIdx.y * 8 - pad, cuda.blockIdx.x * 32 - pad
    for d in range(planes + weight.shape[2] - 1):
        for down in range(2):  # the halo is narrower than the block
            for right in range(2):
                i, j = cuda.threadIdx.y + 8 * down, cuda.threadIdx.x + 32 * right
                if i < 8 + weight.shape[3] - 1 and j < 32 + weight.shape[4] - 1:
                    patch[d, i, j] = voxel(volume, plane - pad + d, top + i, left + j)


@cuda.jit
def naive(x: Array, weight: Array, out: Array, pad: int) -> None:
    """A thread for each result: two global loads for each multiply-add."""
    col, row = cuda.grid(2)
    n, k, plane = place(out, 1, 1)
    if row < out.shape[3] and col < out.shape[4]:
        total = float32(0)
        for c in range(weight.shape[1]):
            for t in range(weight.shape[2]):
                for r in range(weight.shape[3]):
                    for s in range(weight.shape[4]):
                        value = voxel(x[n, c], plane + t - pad, row + r - pad, col + s - pad)
                        total += value * weight[k, c, t, r, s]
        out[n, k, plane, row, col] = total


@cuda.jit
def shared(x: Array, weight: Array, out: Array, pad: int) -> None:
    """Neighbours' inputs overlap, so the block loads them once, a channel at a time."""
    patch = cuda.shared.array(FLAT_PATCH, float32)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    col, row = cuda.grid(2)
    n, k, plane = place(out, 1, 1)
    total = float32(0)
    for c in range(weight.shape[1]):
        stage(patch, x[n, c], weight, plane, 1, pad)
        cuda.syncthreads()
        for t in range(weight.shape[2]):
            for r in range(weight.shape[3]):
                for s in range(weight.shape[4]):
                    total += patch[t, ty + r, tx + s] * weight[k, c, t, r, s]
        cuda.syncthreads()
    if row < out.shape[3] and col < out.shape[4]:
        out[n, k, plane, row, col] = total


@cuda.jit
def registers(x: Array, weight: Array, out: Array, pad: int) -> None:
    """A thread keeps 4 filters by 4 planes of results: 8 loads feed 16 multiply-adds."""
    patch = cuda.shared.array(DEEP_PATCH, float32)
    totals = cuda.local.array((FILTERS, PLANES), float32)
    values = cuda.local.array(PLANES, float32)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    col, row = cuda.grid(2)
    n, k, plane = place(out, FILTERS, PLANES)
    for f in range(FILTERS):
        for d in range(PLANES):
            totals[f, d] = 0
    for c in range(weight.shape[1]):
        stage(patch, x[n, c], weight, plane, PLANES, pad)
        cuda.syncthreads()
        for t in range(weight.shape[2]):
            for r in range(weight.shape[3]):
                for s in range(weight.shape[4]):
                    for d in range(PLANES):
                        values[d] = patch[d + t, ty + r, tx + s]
                    for f in range(FILTERS):
                        tap = weight[min(k + f, len(weight) - 1), c, t, r, s]
                        for d in range(PLANES):
                            totals[f, d] += values[d] * tap
        cuda.syncthreads()
    if row < out.shape[3] and col < out.shape[4]:
        for f in range(FILTERS):
            for d in range(PLANES):
                if k + f < out.shape[1] and plane + d < out.shape[2]:
                    out[n, k + f, plane + d, row, col] = totals[f, d]


# The kernel, and the filters and planes that a block computes.
RUNGS = {
    "naive": (naive, 1, 1),
    "shared": (shared, 1, 1),
    "registers": (registers, FILTERS, PLANES),
}


def conv3d(x: ArrayLike, weight: ArrayLike, *, padding: int = 0, algo: str | None = None) -> Floats:
    """Cross-correlate (N, C, D, H, W) with filters (K, C, T, R, S) of at most 5 a side, in float32.

    The rungs are "naive", "shared" and "registers".

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.conv3d(np.ones((1, 1, 2, 2, 3)), np.ones((1, 1, 2, 2, 2))).tolist()
    [[[[[8.0, 8.0]]]]]
    """
    kernel, filters, planes = rung("conv3d", RUNGS, algo)
    padding = whole_between("conv3d", "padding", padding, 0, MOST_TAPS)
    x, weight = floats("conv3d", "x", x, 5), floats("conv3d", "weight", weight, 5)
    n, count, depth, rows, cols = shape = convolved_shape("conv3d", x, weight, padding, MOST_TAPS)
    if not (x.size and weight.size):
        return np.zeros(shape, np.float32)
    grid = (tiles(cols, 32), tiles(rows, 8), n * tiles(count, filters) * tiles(depth, planes))
    out = cuda.device_array(shape, np.float32)
    kernel[grid, (32, 8)](cuda.to_device(x), cuda.to_device(weight), out, padding)
    return out.copy_to_host()
