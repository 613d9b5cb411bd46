"""The simulator with all checks on, beside Numba's CUDASIM at equal sizes."""

import numpy as np
import pytest
from numba import float32

from cpukernels.simt import cuda
from cpukernels.tuning.timing import race
from tests.support.checks import run_python


def matmul(a, b, c):
    sa = cuda.shared.array((16, 16), float32)
    sb = cuda.shared.array((16, 16), float32)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    col, row = cuda.grid(2)
    acc = float32(0)
    for k0 in range(0, a.shape[1], 16):
        sa[ty, tx] = a[row, k0 + tx]
        sb[ty, tx] = b[k0 + ty, col]
        cuda.syncthreads()
        for k in range(16):
            acc += sa[ty, k] * sb[k, tx]
        cuda.syncthreads()
    c[row, col] = acc


def transpose(src, dst):
    tile = cuda.shared.array((16, 17), float32)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    x0, y0 = cuda.blockIdx.x * 16, cuda.blockIdx.y * 16
    tile[ty, tx] = src[y0 + ty, x0 + tx]
    cuda.syncthreads()
    dst[x0 + ty, y0 + tx] = tile[tx, ty]


def reduction(src, out):
    s = cuda.shared.array(256, float32)
    t = cuda.threadIdx.x
    s[t] = src[cuda.grid(1)]
    cuda.syncthreads()
    half = cuda.blockDim.x // 2
    while half > 0:
        if t < half:
            s[t] += s[t + half]
        cuda.syncthreads()
        half //= 2
    if t == 0:
        out[cuda.blockIdx.x] = s[0]


def collatz(steps):
    i = cuda.grid(1)
    n, count = i + 1, 0
    while n != 1:
        if n % 2 == 0:
            n //= 2
        else:
            n = 3 * n + 1
        count += 1
    steps[i] = count


def clipping(quads, areas):
    """The area that each quadrilateral shares with some others, by Sutherland and Hodgman."""
    t = cuda.threadIdx.x
    old, new = cuda.local.array((16, 2), float32), cuda.local.array((16, 2), float32)
    for other in range(areas.shape[1]):
        count = 4
        for k in range(4):
            old[k, 0], old[k, 1] = quads[t, k, 0], quads[t, k, 1]
        for edge in range(4):
            ax, ay = quads[other, edge, 0], quads[other, edge, 1]
            dx, dy = quads[other, (edge + 1) % 4, 0] - ax, quads[other, (edge + 1) % 4, 1] - ay
            kept = 0
            for k in range(count):
                after = k + 1 if k + 1 < count else 0
                px, py, qx, qy = old[k, 0], old[k, 1], old[after, 0], old[after, 1]
                p, q = dx * (py - ay) - dy * (px - ax), dx * (qy - ay) - dy * (qx - ax)
                if p >= 0:
                    new[kept, 0], new[kept, 1] = px, py
                    kept += 1
                if (p > 0 and q < 0) or (p < 0 and q > 0):
                    new[kept, 0] = px + (qx - px) * p / (p - q)
                    new[kept, 1] = py + (qy - py) * p / (p - q)
                    kept += 1
            count = kept
            for k in range(count):
                old[k, 0], old[k, 1] = new[k, 0], new[k, 1]
        twice = float32(0)
        for k in range(count):
            twice += old[k, 0] * old[(k + 1) % count, 1] - old[k, 1] * old[(k + 1) % count, 0]
        areas[t, other] = twice / 2


def squares(threads, others=16):
    x, y, angle = np.random.default_rng(0).random((3, max(threads, others), 1))
    corners = x + 1j * y + np.exp(1j * np.pi * (angle + np.arange(4) / 2))
    quads = np.stack([corners.real, corners.imag], -1).astype(np.float32)
    return 1, threads, [quads, np.zeros((threads, others), np.float32)]


def numbers(*shape):
    return np.random.default_rng(0).integers(0, 9, shape).astype(np.float32)


def square(n, count):
    return (n // 16, n // 16), (16, 16), [numbers(n, n) for _ in range(count)]


CASES = {  # the launch, and the least ratio that is wanted
    matmul: (lambda: square(64, 3), 200),
    transpose: (lambda: square(128, 2), 200),
    reduction: (lambda: (32, 256, [numbers(8192), numbers(32)]), 200),
    collatz: (lambda: (32, 256, [np.zeros(8192, np.int64)]), 25),
    clipping: (lambda: squares(64), 1),
}


def beside_cudasim(function):
    """Needs NUMBA_ENABLE_CUDASIM=1, which Numba reads when it is imported."""
    from numba import cuda as cudasim

    launch, target = CASES[function]
    (grid, block, ours), (_, _, theirs) = launch(), launch()
    kernel = cuda.jit(function)[grid, block]
    twin = type(function)(function.__code__, {"cuda": cudasim, "float32": float32})
    peer = cudasim.jit(twin)[grid, block]
    kernel(*ours)
    timings = race({"ours": lambda: kernel(*ours), "cudasim": lambda: peer(*theirs)}, rounds=2)
    np.testing.assert_allclose(ours[-1], theirs[-1], 0, 1e-5)
    ratio, seconds = timings["cudasim"].over(timings["ours"]), timings["ours"].seconds
    return f"{seconds * 1e3:.1f} ms, {ratio:.3g} times CUDASIM's speed (target {target})"


@pytest.mark.parametrize("name", [function.__name__ for function in CASES])
def test_beside_cudasim(name, note):
    script = f"from benchmarks.test_simt import *; print(beside_cudasim({name}))"
    note(f"simt {name}: {run_python(script, NUMBA_ENABLE_CUDASIM=1)}")


def test_a_million_threads(note):
    grid, block, (src, dst) = square(1024, 2)
    kernel = cuda.jit(transpose)[grid, block]
    kernel(src, dst)
    seconds = race({"ours": lambda: kernel(src, dst)}, rounds=3)["ours"].seconds
    np.testing.assert_array_equal(dst, src.T)
    note(f"simt transpose of a million threads: {seconds:.2f} s (target 1)")
