"""Greyscale and box blur: what staging a tile in shared memory buys an image filter."""

import numpy as np
from numba import float32, uint32
from numpy.typing import ArrayLike, NDArray

from cpukernels.runtime.options import whole_between
from cpukernels.simt import cuda
from cpukernels.simt.kernels.host import Array, Floats, floats, plain_array, rung, tiles

BLOCK = 256
WORDS = 3 * BLOCK  # the bytes of four pixels for each thread
MOST_RADIUS = 8
PATCH = (8 + 2 * MOST_RADIUS, 32 + 2 * MOST_RADIUS)


@cuda.jit(device=True)
def luma(red: int, green: int, blue: int) -> int:
    """BT.601's weights, in units of 2 ** -16."""
    return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16


@cuda.jit
def greyscale_naive(rgb: Array, out: Array) -> None:
    """A thread for each pixel: three loads of one byte, which all touch the same sectors."""
    i = cuda.grid(1)
    if i < len(out):
        out[i] = luma(rgb[3 * i], rgb[3 * i + 1], rgb[3 * i + 2])


@cuda.jit
def greyscale_tiled(rgb: Array, out: Array) -> None:
    """Turn three staged words into one of four greys. Both arrays are read as words.

    From the low byte up, they hold: r0 g0 b0 r1 | g1 b1 r2 g2 | b2 r3 g3 b3.
    """
    tile = cuda.shared.array(WORDS, uint32)
    t, i = cuda.threadIdx.x, cuda.grid(1)
    for j in range(3):
        word = cuda.blockIdx.x * WORDS + j * BLOCK + t
        if word < len(rgb):
            tile[j * BLOCK + t] = rgb[word]
    cuda.syncthreads()
    if i < len(out):
        a, b, c = tile[3 * t], tile[3 * t + 1], tile[3 * t + 2]  # an odd stride: no conflicts
        grey = luma(a & 255, a >> 8 & 255, a >> 16 & 255)
        grey |= luma(a >> 24 & 255, b & 255, b >> 8 & 255) << 8
        grey |= luma(b >> 16 & 255, b >> 24 & 255, c & 255) << 16
        out[i] = grey | luma(c >> 8 & 255, c >> 16 & 255, c >> 24 & 255) << 24


@cuda.jit(device=True)
def nearest(image: Array, row: int, col: int) -> float:
    """Beyond the edge, the edge repeats."""
    return image[min(max(row, 0), image.shape[0] - 1), min(max(col, 0), image.shape[1] - 1)]


@cuda.jit
def blur_naive(image: Array, out: Array, radius: int) -> None:
    """Blur one pixel in each thread, which loads its whole window."""
    col, row = cuda.grid(2)
    side = 2 * radius + 1
    if row < out.shape[0] and col < out.shape[1]:
        total = float32(0)
        for i in range(side):
            for j in range(side):
                total += nearest(image, row - radius + i, col - radius + j)
        out[row, col] = total / float32(side * side)


@cuda.jit
def blur_tiled(image: Array, out: Array, radius: int) -> None:
    """The block loads its 8 x 32 pixels and the halo around them once."""
    patch = cuda.shared.array(PATCH, float32)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    col, row = cuda.grid(2)
    side = 2 * radius + 1
    for down in range(0, PATCH[0], 8):
        for right in range(0, PATCH[1], 32):
            i, j = ty + down, tx + right
            if i < 8 + 2 * radius and j < 32 + 2 * radius:
                patch[i, j] = nearest(image, row - ty - radius + i, col - tx - radius + j)
    cuda.syncthreads()
    if row < out.shape[0] and col < out.shape[1]:
        total = float32(0)
        for i in range(side):
            for j in range(side):
                total += patch[ty + i, tx + j]
        out[row, col] = total / float32(side * side)


# The kernel, and the type that it reads the bytes as.
GREYSCALE_RUNGS = {"naive": (greyscale_naive, "u1"), "tiled": (greyscale_tiled, "u4")}
BLUR_RUNGS = {"naive": blur_naive, "tiled": blur_tiled}


def greyscale(image: ArrayLike, *, algo: str | None = None) -> NDArray[np.uint8]:
    """The BT.601 luma of uint8 pixels (..., 3): "naive" or "tiled".

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.greyscale(np.array([[255, 0, 0], [9, 9, 9]], np.uint8)).tolist()
    [76, 9]
    """
    kernel, unit = rung("greyscale", GREYSCALE_RUNGS, algo)
    image = plain_array("greyscale", "image", image, "biuf", None)
    if image.dtype != np.uint8:
        raise TypeError(f"greyscale: image has dtype {image.dtype}, expected uint8")
    if image.shape[-1:] != (3,):
        raise ValueError(f"greyscale: image has shape {image.shape}, expected (..., 3)")
    pixels = image.size // 3
    if not pixels:
        return np.empty(image.shape[:-1], np.uint8)
    rgb = np.pad(image.ravel(), (0, -image.size % 12)).view(unit)  # whole groups of four pixels
    out = cuda.device_array(len(rgb) // 3, unit)
    kernel[tiles(len(out), BLOCK), BLOCK](cuda.to_device(rgb), out)
    return out.copy_to_host().view(np.uint8)[:pixels].reshape(image.shape[:-1])


def blur(image: ArrayLike, radius: int = 2, *, algo: str | None = None) -> Floats:
    """The mean of the square within `radius` (at most 8) of each pixel of (H, W), in float32.

    The edge repeats, as in SciPy's mode "nearest". The rungs are "naive" and "tiled".

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.blur([[0, 0, 9, 0]], 1).tolist()
    [[0.0, 3.0, 3.0, 3.0]]
    """
    kernel, image = rung("blur", BLUR_RUNGS, algo), floats("blur", "image", image, 2)
    radius = whole_between("blur", "radius", radius, 0, MOST_RADIUS)
    if not image.size:
        return np.empty_like(image)
    out = cuda.device_array(image.shape, np.float32)
    grid = (tiles(image.shape[1], 32), tiles(image.shape[0], 8))
    kernel[grid, (32, 8)](cuda.to_device(image), out, radius)
    return out.copy_to_host()
