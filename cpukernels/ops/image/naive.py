"""`naive`: blurs and greyscale as plain `@njit` loops, in float64."""

import math
from typing import Any

import numpy as np
from numba import njit

from cpukernels.loops.rungs import dense, naive_row
from cpukernels.ops.image.luma import Greyscale
from cpukernels.ops.image.plan import CONSTANT, MIRROR, NEAREST, WRAP, Blur
from cpukernels.runtime.arrays import Array


@njit
def inside(i: int, n: int, mode: int) -> int:
    """The pixel that stands at place i of an extended axis of n, or -1 for a zero."""
    if mode == CONSTANT:
        return i if 0 <= i < n else -1
    if mode == NEAREST or n == 1:
        return min(max(i, 0), n - 1)
    if mode == WRAP:
        return i % n
    period = 2 * n - 2 if mode == MIRROR else 2 * n
    return min(i % period, (-i if mode == MIRROR else -1 - i) % period)


@njit
def correlate(x: Array, weights: Array, mode: int, out: Array) -> None:
    """Filter along the middle axis. Summing differences keeps a constant image constant."""
    for i, j, c in np.ndindex(x.shape):
        base, total = x[i, j, c] if math.isfinite(x[i, j, c]) else 0.0, 0.0
        for k, weight in enumerate(weights):
            source = inside(j + k - len(weights) // 2, x.shape[1], mode)
            total += weight * ((x[i, source, c] if source >= 0 else 0.0) / 2 - base / 2)
        out[i, j, c] = base + total + total


@njit
def luma(pixels: Array, out: Array, is_whole: bool) -> None:
    """Weigh red, green and blue by ITU-R BT.601."""
    for i in range(len(pixels)):
        red, green, blue = pixels[i, 0], pixels[i, 1], pixels[i, 2]
        if is_whole:
            out[i] = (299 * red + 587 * green + 114 * blue + 500) // 1000
        else:
            out[i] = 0.587 * green + (0.114 * blue + 0.299 * red)  # in this order, white is 1


def _blur(p: Blur, loop: Any, image: Array, out: Array) -> None:
    g, weights = p.geometry, dense(p.weights)
    x = dense(image).reshape(g.down.inputs, g.across.inputs, g.channels)
    rows, both = np.empty_like(x), np.empty_like(x)
    loop(x, weights[g.down.taps :], g.across_border.mode, rows)
    tall = 1, g.down.inputs, g.across.inputs * g.channels
    loop(rows.reshape(tall), weights[: g.down.taps], g.down_border.mode, both.reshape(tall))
    out[...] = (np.rint(both, out=both) if out.dtype == np.uint8 else both).reshape(out.shape)


def _grey(_: Greyscale, loop: Any, image: Array, out: Array) -> None:
    grey = np.empty(out.size)
    loop(dense(image).reshape(-1, image.shape[-1]), grey, out.dtype == np.uint8)
    out[...] = grey.reshape(out.shape)


NAIVE_BLUR = naive_row(correlate, _blur, lambda p: 24 * p.items, reproducible=True)
NAIVE_GREYSCALE = naive_row(luma, _grey, lambda p: 8 * p.flops, reproducible=True)
