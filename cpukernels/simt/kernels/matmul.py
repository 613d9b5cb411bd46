"""Multiplying matrices: each rung reuses what it has loaded more often than the one before."""

import numpy as np
from numba import float32
from numpy.typing import ArrayLike

from cpukernels.simt import cuda, wmma
from cpukernels.simt.kernels.host import Array, Floats, floats, rung, tiles, warp_size
from cpukernels.simt.kernels.quads import load4


@cuda.jit(device=True)
def element(matrix: Array, row: int, col: int) -> float:
    """Zero beyond the edge, so that a ragged tile needs no other care."""
    if row < matrix.shape[0] and col < matrix.shape[1]:
        return matrix[row, col]
    return float32(0)


@cuda.jit
def naive(a: Array, b: Array, out: Array) -> None:
    """A thread for each result: two global loads for each multiply-add."""
    col, row = cuda.grid(2)
    if row < out.shape[0] and col < out.shape[1]:
        total = float32(0)
        for k in range(a.shape[1]):
            total += a[row, k] * b[k, col]
        out[row, col] = total


@cuda.jit
def shared(a: Array, b: Array, out: Array) -> None:
    """The block stages 16 x 16 tiles: each global load serves 16 threads."""
    a_tile = cuda.shared.array((16, 16), float32)
    b_tile = cuda.shared.array((16, 16), float32)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    col, row = cuda.grid(2)
    total = float32(0)
    for start in range(0, a.shape[1], 16):
        a_tile[ty, tx] = element(a, row, start + tx)
        b_tile[ty, tx] = element(b, start + ty, col)
        cuda.syncthreads()
        for k in range(16):
            total += a_tile[ty, k] * b_tile[k, tx]
        cuda.syncthreads()
    if row < out.shape[0] and col < out.shape[1]:
        out[row, col] = total


@cuda.jit
def registers(a: Array, b: Array, out: Array) -> None:
    """A thread keeps 4 x 4 results, 16 apart: 8 shared loads feed 16 multiply-adds."""
    a_tile = cuda.shared.array((64, 16), float32)
    b_tile = cuda.shared.array((16, 64), float32)
    totals = cuda.local.array((4, 4), float32)  # registers, once the compiler unrolls the loops
    b_row = cuda.local.array(4, float32)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    top, left = cuda.blockIdx.y * 64, cuda.blockIdx.x * 64
    for i in range(4):
        for j in range(4):
            totals[i, j] = 0
    for start in range(0, a.shape[1], 16):
        for i in range(4):
            a_tile[ty + 16 * i, tx] = element(a, top + ty + 16 * i, start + tx)
            b_tile[ty, tx + 16 * i] = element(b, start + ty, left + tx + 16 * i)
        cuda.syncthreads()
        for k in range(16):
            for j in range(4):
                b_row[j] = b_tile[k, tx + 16 * j]
            for i in range(4):
                a_value = a_tile[ty + 16 * i, k]
                for j in range(4):
                    totals[i, j] += a_value * b_row[j]
        cuda.syncthreads()
    for i in range(4):
        for j in range(4):
            row, col = top + ty + 16 * i, left + tx + 16 * j
            if row < out.shape[0] and col < out.shape[1]:
                out[row, col] = totals[i, j]


@cuda.jit
def warp_tiled(a: Array, b: Array, out: Array) -> None:
    """Eight warps share 128 x 64 results, 32 x 32 each, and a thread keeps 8 x 4 of them.

    Three 16-byte loads feed 32 multiply-adds. The lanes stand in a warp's patch so that every
    lane reads the same bytes as lane ^ 1 or lane ^ 2, which halves the wavefronts:

         0  2  4 ... 14
         1  3  5 ... 15
        16 18 20 ... 30
        17 19 21 ... 31
    """
    # A is kept transposed, for loads along its columns. The 4 spare columns spread its stores.
    a_tile = cuda.shared.array((8, 128 + 4), float32, alignment=16)
    b_tile = cuda.shared.array((8, 64), float32, alignment=16)
    totals = cuda.local.array((8, 4), float32)
    lane, warp = cuda.threadIdx.x, cuda.threadIdx.y
    top, left = cuda.blockIdx.y * 128, cuda.blockIdx.x * 64
    my_row = warp // 2 * 32 + (lane // 16 * 2 + lane % 2) * 8
    my_col = warp % 2 * 32 + lane // 2 % 8 * 4
    for i in range(8):
        for j in range(4):
            totals[i, j] = 0
    for start in range(0, a.shape[1], 8):
        for i in range(4):
            row = 32 * i + 4 * warp + lane // 8
            a_tile[lane % 8, row] = element(a, top + row, start + lane % 8)
        for j in range(2):
            b_tile[warp, 32 * j + lane] = element(b, start + warp, left + 32 * j + lane)
        cuda.syncthreads()
        for k in range(8):
            a_column = load4(a_tile[k], my_row) + load4(a_tile[k], my_row + 4)  # a tuple of 8
            b0, b1, b2, b3 = load4(b_tile[k], my_col)
            for i in range(8):
                totals[i, 0] += a_column[i] * b0
                totals[i, 1] += a_column[i] * b1
                totals[i, 2] += a_column[i] * b2
                totals[i, 3] += a_column[i] * b3
        cuda.syncthreads()
    for i in range(8):
        for j in range(4):
            row, col = top + my_row + i, left + my_col + j
            if row < out.shape[0] and col < out.shape[1]:
                out[row, col] = totals[i, j]


@cuda.jit
def tensor_cores(a: Array, b: Array, out: Array) -> None:
    """Four warps share 64 x 64 results, four fragments each. Only the simulator has `wmma`."""
    # Rows of 16-byte pieces, an odd number of them, so that a fragment's rows miss each other.
    a_tile = cuda.shared.array((64, 16 + 8), np.float16, alignment=16)
    b_tile = cuda.shared.array((16, 64 + 8), np.float16, alignment=16)
    results = cuda.shared.array((64, 64 + 4), float32, alignment=16)
    warp, threads = cuda.threadIdx.y, 4 * cuda.warpsize
    thread = warp * cuda.warpsize + cuda.threadIdx.x
    top, left = cuda.blockIdx.y * 64, cuda.blockIdx.x * 64
    row, col = warp // 2 * 32, warp % 2 * 32
    c00 = c01 = c10 = c11 = wmma.fill(0)
    for start in range(0, a.shape[1], 16):
        for i in range(thread, 64 * 16, threads):
            a_tile[i // 16, i % 16] = element(a, top + i // 16, start + i % 16)
            b_tile[i // 64, i % 64] = element(b, start + i // 64, left + i % 64)
        cuda.syncthreads()
        a0, a1 = wmma.load(a_tile, row, 0), wmma.load(a_tile, row + 16, 0)
        b0, b1 = wmma.load(b_tile, 0, col), wmma.load(b_tile, 0, col + 16)
        c00, c01 = wmma.mma(a0, b0, c00), wmma.mma(a0, b1, c01)
        c10, c11 = wmma.mma(a1, b0, c10), wmma.mma(a1, b1, c11)
        cuda.syncthreads()
    # A fragment is stored whole, so a ragged edge has to go by way of shared memory.
    wmma.store(results, row, col, c00)
    wmma.store(results, row, col + 16, c01)
    wmma.store(results, row + 16, col, c10)
    wmma.store(results, row + 16, col + 16, c11)
    cuda.syncthreads()
    for i in range(thread, 64 * 64, threads):
        if top + i // 64 < out.shape[0] and left + i % 64 < out.shape[1]:
            out[top + i // 64, left + i % 64] = results[i // 64, i % 64]


# The kernel, its block (0 for a warp's lanes), and the rows and columns that a block computes.
RUNGS = {
    "naive": (naive, (32, 8), (8, 32)),
    "shared": (shared, (16, 16), (16, 16)),
    "registers": (registers, (16, 16), (64, 64)),
    "warp_tiled": (warp_tiled, (32, 8), (128, 64)),
    "wmma": (tensor_cores, (0, 4), (64, 64)),
}


def gemm(a: ArrayLike, b: ArrayLike, *, algo: str = "warp_tiled") -> Floats:
    """The product of (M, K) and (K, N) matrices, in float32.

    The rungs are "naive", "shared", "registers", "warp_tiled" and "wmma", which rounds its input
    to float16.

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.gemm([[1, 2]], [[3], [4]], algo="shared").tolist()
    [[11.0]]
    """
    kernel, (width, height), (rows, cols) = rung("gemm", RUNGS, algo)
    a, b = floats("gemm", "a", a, 2), floats("gemm", "b", b, 2)
    if a.shape[1] != len(b):
        raise ValueError(f"gemm: b has {len(b)} rows, expected a's {a.shape[1]} columns")
    m, n = len(a), b.shape[1]
    if not (a.size and b.size):
        return np.zeros((m, n), np.float32)
    out = cuda.device_array((m, n), np.float32)
    grid, block = (tiles(n, cols), tiles(m, rows)), (width or warp_size(), height)
    kernel[grid, block](cuda.to_device(a), cuda.to_device(b), out)
    return out.copy_to_host()
