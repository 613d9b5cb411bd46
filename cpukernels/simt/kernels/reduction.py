"""Sum and maximum. A launch leaves one number for each block, until one number is left."""

from typing import Any

import numpy as np
from numba import float32
from numpy.typing import ArrayLike

from cpukernels.simt import cuda
from cpukernels.simt.kernels.host import ALL_LANES, Array, Floats, floats, rung, tiles
from cpukernels.simt.kernels.quads import load4

BLOCK = 256
MOST_WARPS = BLOCK // 32


@cuda.jit(device=True)
def add(a: float, b: float) -> float:
    return a + b


@cuda.jit(device=True)
def larger(a: float, b: float) -> float:
    """NaN wins, as in NumPy. `selp` chooses without a branch."""
    return cuda.selp((a > b) | (a != a), a, b)


def across_warp(combine: Any) -> Any:
    @cuda.jit(device=True)
    def butterfly(value: float) -> float:
        """Give every lane the whole warp's result, without touching memory."""
        distance = cuda.warpsize // 2
        while distance > 0:
            value = combine(value, cuda.shfl_xor_sync(ALL_LANES, value, distance))
            distance //= 2
        return value

    return butterfly


def ladder(combine: Any, identity: np.float32) -> dict[str, tuple[Any, int]]:
    """Each rung's kernel, and the numbers that one of its threads takes."""
    butterfly = across_warp(combine)

    @cuda.jit(device=True)
    def element(x: Array, i: int) -> float:
        return cuda.selp(i < len(x), x[min(i, len(x) - 1)], identity)

    @cuda.jit
    def naive(x: Array, out: Array) -> None:
        """A tree whose working threads are scattered, so that every warp is partly idle."""
        values = cuda.shared.array(BLOCK, float32)
        t = cuda.threadIdx.x
        values[t] = element(x, cuda.grid(1))
        cuda.syncthreads()
        step = 1
        while step < BLOCK:
            if t % (2 * step) == 0:
                values[t] = combine(values[t], values[t + step])
            cuda.syncthreads()
            step *= 2
        if t == 0:
            out[cuda.blockIdx.x] = values[0]

    @cuda.jit
    def branchless(x: Array, out: Array) -> None:
        """Whole warps drop out, and the last one works with all its lanes: none ever diverges."""
        values = cuda.shared.array(BLOCK, float32)
        t = cuda.threadIdx.x
        values[t] = element(x, cuda.grid(1))
        cuda.syncthreads()
        half = BLOCK // 2
        while half >= cuda.warpsize:
            if t < half:
                values[t] = combine(values[t], values[t + half])
            cuda.syncthreads()
            half //= 2
        if t < cuda.warpsize:
            while half > 0:
                value = combine(values[t], values[t ^ half])
                cuda.syncwarp(ALL_LANES)
                values[t] = value
                cuda.syncwarp(ALL_LANES)
                half //= 2
            out[cuda.blockIdx.x] = values[0]

    @cuda.jit(device=True)
    def finish(value: float, out: Array) -> None:
        """Shared memory carries only one number for each warp."""
        partial = cuda.shared.array(MOST_WARPS, float32)
        t = cuda.threadIdx.x
        value = butterfly(value)
        if cuda.laneid == 0:
            partial[t // cuda.warpsize] = value
        cuda.syncthreads()
        if t < cuda.warpsize:
            value = butterfly(element(partial[: BLOCK // cuda.warpsize], t))
            if t == 0:
                out[cuda.blockIdx.x] = value

    @cuda.jit
    def shuffle(x: Array, out: Array) -> None:
        """Lanes pass values between their registers: one barrier is left."""
        finish(element(x, cuda.grid(1)), out)

    @cuda.jit
    def vector(x: Array, out: Array) -> None:
        """Take four numbers in each load, so that a quarter of the warps do the same job."""
        i = 4 * cuda.grid(1)
        value = identity
        if i + 4 <= len(x):
            a, b, c, d = load4(x, i)
            value = combine(combine(a, b), combine(c, d))
        else:
            for j in range(i, len(x)):
                value = combine(value, x[j])
        finish(value, out)

    return {
        "naive": (naive, 1),
        "branchless": (branchless, 1),
        "shuffle": (shuffle, 1),
        "vector": (vector, 4),
    }


SUM_RUNGS = ladder(add, np.float32(0))
MAX_RUNGS = ladder(larger, np.float32(-np.inf))


def _reduce(x: Floats, kernel: Any, each: int) -> np.float32:
    values = cuda.to_device(x.ravel())
    while len(values) > 1:
        partial = cuda.device_array(tiles(len(values), BLOCK * each), np.float32)
        kernel[len(partial), BLOCK](values, partial)
        values = partial
    return values.copy_to_host()[0]


def total(x: ArrayLike, *, algo: str | None = None) -> np.float32:
    """The sum of all of `x`, in float32: "naive", "branchless", "shuffle" or "vector".

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.sum(np.arange(1000), algo="shuffle")
    np.float32(499500.0)
    """
    chosen, x = rung("sum", SUM_RUNGS, algo), floats("sum", "x", x)
    return _reduce(x, *chosen) if x.size else np.float32(0)


def maximum(x: ArrayLike, *, algo: str | None = None) -> np.float32:
    """The largest of all of `x`, in float32: "naive", "branchless", "shuffle" or "vector".

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.max([3, 9, 4])
    np.float32(9.0)
    """
    chosen, x = rung("max", MAX_RUNGS, algo), floats("max", "x", x)
    if not x.size:
        raise ValueError(f"max: x has shape {x.shape}, expected at least one element")
    return _reduce(x, *chosen)
