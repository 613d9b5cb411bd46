"""Softmax of each row: a thread, a block or a warp to a row."""

import math
from typing import Any

import numpy as np
from numba import float32
from numpy.typing import ArrayLike

from cpukernels.simt import cuda
from cpukernels.simt.kernels.host import Array, Floats, floats, rung, tiles, warp_size
from cpukernels.simt.kernels.reduction import across_warp, add, larger

BLOCK = 128


@cuda.jit(device=True)
def alone(value: float) -> float:
    return value


def across_block(combine: Any) -> Any:
    @cuda.jit(device=True)
    def tree(value: float) -> float:
        """Give every thread the whole block's result."""
        values = cuda.shared.array(BLOCK, float32)
        t = cuda.threadIdx.x
        values[t] = value
        cuda.syncthreads()
        half = BLOCK // 2
        while half > 0:
            if t < half:
                values[t] = combine(values[t], values[t + half])
            cuda.syncthreads()
            half //= 2
        value = values[0]
        cuda.syncthreads()  # the next call may be given the same array
        return value

    return tree


def by_team(team_max: Any, team_sum: Any) -> Any:
    @cuda.jit(device=True)
    def softmax_row(x: Array, out: Array, member: int, members: int) -> None:
        """Three passes, with the row's columns dealt out to the members of a team."""
        peak = float32(-math.inf)
        for col in range(member, len(x), members):
            peak = larger(peak, x[col])
        peak = team_max(peak)
        total = float32(0)
        for col in range(member, len(x), members):
            total += math.exp(x[col] - peak)
        scale = float32(1) / team_sum(total)
        for col in range(member, len(x), members):
            out[col] = math.exp(x[col] - peak) * scale

    return softmax_row


by_thread = by_team(alone, alone)
by_block = by_team(across_block(larger), across_block(add))
by_warp = by_team(across_warp(larger), across_warp(add))


@cuda.jit
def naive(x: Array, out: Array) -> None:
    """A thread to a row: the lanes of a warp are a whole row apart."""
    row = cuda.grid(1)
    if row < len(x):
        by_thread(x[row], out[row], 0, 1)


@cuda.jit
def shared(x: Array, out: Array) -> None:
    """A block to a row: coalesced, at the price of two trees of barriers."""
    row = cuda.blockIdx.x
    by_block(x[row], out[row], cuda.threadIdx.x, BLOCK)


@cuda.jit
def shuffle(x: Array, out: Array) -> None:
    """A warp to a row: coalesced, with no shared memory and no barrier."""
    row = cuda.grid(1) // cuda.warpsize
    if row < len(x):
        by_warp(x[row], out[row], cuda.laneid, cuda.warpsize)


# The kernel, and the threads that it gives to a row (0 for a warp's lanes).
RUNGS = {"naive": (naive, 1), "shared": (shared, BLOCK), "shuffle": (shuffle, 0)}


def softmax(x: ArrayLike, *, algo: str | None = None) -> Floats:
    """Softmax along the last axis, in float32: "naive", "shared" or "shuffle".

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.softmax([[1, 1], [0, -np.inf]]).tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """
    (kernel, team), x = rung("softmax", RUNGS, algo), floats("softmax", "x", x)
    if not x.ndim:
        raise ValueError("softmax: x has shape (), expected at least one axis")
    if not x.size:
        return np.empty_like(x)
    rows = x.reshape(-1, x.shape[-1])
    out = cuda.device_array(rows.shape, np.float32)
    kernel[tiles(len(rows) * (team or warp_size()), BLOCK), BLOCK](cuda.to_device(rows), out)
    return out.copy_to_host().reshape(x.shape)
