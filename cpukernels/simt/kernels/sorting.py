"""Sorting unsigned keys: a network of comparisons, and a radix sort that makes fewer passes."""

from typing import Any

import numpy as np
from numba import int32
from numpy.typing import ArrayLike, NDArray

from cpukernels.simt import cuda
from cpukernels.simt.kernels.host import ALL_LANES, Array, plain_array, rung, tiles

BLOCK = 256
MOST_WARPS = BLOCK // 32
BITS = 4  # sorted in one pass
DIGITS = 1 << BITS


@cuda.jit
def compare_exchange(keys: Array, distance: int, flip: int) -> None:
    """A thread orders one pair. Keys past the end would be the largest, so they never move."""
    pair = cuda.grid(1)
    within = pair & (distance - 1)
    low = 2 * (pair - within) + within
    high = low ^ flip
    if high < len(keys):
        a, b = keys[low], keys[high]
        keys[low], keys[high] = min(a, b), max(a, b)


def bitonic(keys: Array) -> Array:
    """Sorted runs are merged in pairs. The first step mirrors one run, so that all pairs ascend."""
    levels = (len(keys) - 1).bit_length()
    launch = compare_exchange[tiles(1 << levels - 1, BLOCK), BLOCK]
    for level in range(levels):
        launch(keys, 1 << level, (2 << level) - 1)
        for step in reversed(range(level)):
            launch(keys, 1 << step, 1 << step)
    return keys


@cuda.jit(device=True)
def digit_of(key: int, shift: int) -> int:
    return int32(key >> shift) & (DIGITS - 1)


@cuda.jit
def histogram(keys: Array, shift: int, counts: Array) -> None:
    """counts[digit, block]: how many of the block's keys have the digit."""
    bins = cuda.shared.array(DIGITS, int32)
    t, i = cuda.threadIdx.x, cuda.grid(1)
    if t < DIGITS:
        bins[t] = 0
    cuda.syncthreads()
    if i < len(keys):
        cuda.atomic.add(bins, digit_of(keys[i], shift), 1)
    cuda.syncthreads()
    if t < DIGITS:
        counts[t, cuda.blockIdx.x] = bins[t]


@cuda.jit
def scan(counts: Array, totals: Array) -> None:
    """A block turns one digit's counts into the sums of those before them, a piece at a time."""
    sums = cuda.shared.array(MOST_WARPS, int32)
    t, digit = cuda.threadIdx.x, cuda.blockIdx.x
    warp, carry = t // cuda.warpsize, 0
    for start in range(0, counts.shape[1], BLOCK):
        inside = start + t < counts.shape[1]
        count = counts[digit, start + t] if inside else int32(0)
        running, distance = count, 1
        while distance < cuda.warpsize:
            below = cuda.shfl_up_sync(ALL_LANES, running, distance)
            running = int32(running + below * (cuda.laneid >= distance))
            distance *= 2
        if cuda.laneid == cuda.warpsize - 1:
            sums[warp] = running
        cuda.syncthreads()
        for other in range(BLOCK // cuda.warpsize):
            if other == warp and inside:
                counts[digit, start + t] = carry + running - count
            carry += sums[other]
        cuda.syncthreads()
    if t == 0:
        totals[digit] = carry


@cuda.jit
def scatter(keys: Array, shift: int, counts: Array, totals: Array, out: Array) -> None:
    """A key goes after all smaller digits, and after its own in earlier blocks, warps and lanes."""
    starts = cuda.shared.array((MOST_WARPS, DIGITS), int32)
    t, i = cuda.threadIdx.x, cuda.grid(1)
    warp = t // cuda.warpsize
    if cuda.laneid < DIGITS:
        starts[warp, cuda.laneid] = 0
    cuda.syncwarp(ALL_LANES)
    # Lanes past the end repeat the last key. They rank after it, and store nothing.
    key = keys[min(i, len(keys) - 1)]
    digit = digit_of(key, shift)
    peers = cuda.match_any_sync(ALL_LANES, int32(digit))
    rank = cuda.popc(peers & cuda.lanemask_lt())
    if rank == 0:
        starts[warp, digit] = cuda.popc(peers)
    cuda.syncthreads()
    if t < DIGITS:
        start = counts[t, cuda.blockIdx.x]
        for smaller in range(DIGITS):
            start += totals[smaller] * (smaller < t)
        for other in range(BLOCK // cuda.warpsize):
            count = starts[other, t]
            starts[other, t] = start
            start += count
    cuda.syncthreads()
    if i < len(keys):
        out[starts[warp, digit] + int32(rank)] = key


def radix(keys: Array) -> Array:
    """One stable pass for each digit, the lowest first."""
    blocks = tiles(len(keys), BLOCK)
    counts = cuda.device_array((DIGITS, blocks), np.int32)
    totals = cuda.device_array(DIGITS, np.int32)
    spare = cuda.device_array_like(keys)
    for shift in range(0, 8 * keys.dtype.itemsize, BITS):
        histogram[blocks, BLOCK](keys, shift, counts)
        scan[DIGITS, BLOCK](counts, totals)
        scatter[blocks, BLOCK](keys, shift, counts, totals, spare)
        keys, spare = spare, keys
    return keys


RUNGS = {"bitonic": bitonic, "radix": radix}


def sort(x: ArrayLike, *, algo: str | None = None) -> NDArray[Any]:
    """A sorted copy of a vector of integers or floats, with NaN last: "bitonic" or "radix".

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.sort(np.array([3, -1, 2], np.int16)).tolist()
    [-1, 2, 3]
    """
    run, x = rung("sort", RUNGS, algo), plain_array("sort", "x", x, "biuf", 1)
    if x.itemsize > 8:
        raise TypeError(f"sort: x has dtype {x.dtype}, expected at most 64 bits")
    x = x.astype(x.dtype.newbyteorder("="))
    if len(x) < 2:
        return x
    # Flipping the sign bit, and all bits of a negative float, gives keys in the same order.
    unsigned = np.dtype(f"u{x.itemsize}").type
    sign = unsigned((x.dtype.kind in "if") << 8 * x.itemsize - 1)
    negative = ~unsigned(0) if x.dtype.kind == "f" else sign
    bits = np.where(x != x, abs(x), x).view(unsigned)
    keys = run(cuda.to_device(bits ^ np.where(bits & sign, negative, sign))).copy_to_host()
    return (keys ^ np.where(keys & sign, sign, negative)).view(x.dtype)
