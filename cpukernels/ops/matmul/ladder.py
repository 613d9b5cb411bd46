"""Four steps from the textbook's matrix product to one as fast as a tuned BLAS.

Each rung is an ordinary `@njit` function that does `c += a @ b`, for C-contiguous matrices of one
dtype and any shape, on one thread. The file needs only NumPy, Numba and `cpukernels.simd`, so it
can be copied and changed. docs/tutorial.md walks through it.

    naive       three loops
    blocked     B in blocks that stay in cache, read along its rows
    tiled       a tile of C in registers
    packed      the blocks copied into the order in which the tile reads them
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from cpukernels import simd

Array = NDArray[Any]
Tile = list[Any]  # a vector for each of MR rows

# A tile has MR rows of NV registers. With a row of B and one value of A, that takes 6 * 4 + 4 + 1
# of the 32 that AVX-512 has, or 6 * 2 + 2 + 1 of 16.
MR = 6
NV = 4 if simd.lanes(np.float32) == 16 else 2
# A is cut into blocks of MC by KC, and B into blocks of KC by NC, which must stay in L2.
MC, KC, NC = 1200, 512, 256


@njit
def naive(a: Array, b: Array, c: Array) -> None:
    """The definition. The inner loop walks down a column of B, a cache line for each step."""
    (m, k), n = a.shape, b.shape[1]
    for i in range(m):
        for j in range(n):
            total = 0  # Numba widens it to float64, or to int64 for integers
            for p in range(k):
                total += a[i, p] * b[p, j]
            c[i, j] += total


@njit(fastmath={"contract"})  # lets x * y + z be one FMA; `fastmath=True` would also deny NaN
def blocked(a: Array, b: Array, c: Array) -> None:
    """The inner loop walks along a row of B, so it vectorises. B's block serves every row of A."""
    (m, k), n = a.shape, b.shape[1]
    sums = np.zeros(NC, c.dtype)
    for jc in range(0, n, NC):
        for pc in range(0, k, KC):
            for i in range(m):
                for p in range(pc, min(pc + KC, k)):
                    x, row = a[i, p], b[p, jc : jc + NC]
                    for j in range(row.size):
                        sums[j] += x * row[j]
                for j in range(min(NC, n - jc)):
                    c[i, jc + j] += sums[j]
                    sums[j] = 0


# The register tile. These helpers run at compile time, so their loops leave straight-line code.


@simd.unrolled
def width(c: Array) -> int:
    """The columns of a tile. A vector may be longer than a register, and then takes several."""
    return NV * simd.lanes(c)


@simd.unrolled
def zeros(c: Array) -> Tile:
    """A tile of no products yet."""
    return [simd.splat(0, c.dtype, width(c))] * MR


@simd.unrolled
def rank1_update(tile: Tile, column: list[Any], row: Any) -> Tile:
    """Add a column of A times a row of B: MR + NV loads feed MR * NV fused multiply-adds."""
    return [simd.fma(column[r], row, tile[r]) for r in range(MR)]


@simd.unrolled
def column_of(a: Array, i: int, p: int) -> list[Any]:
    """`a[i : i + MR, p]`. Past the bottom the last row repeats, and its sums are never stored."""
    return [a[simd.minimum(i + r, a.shape[0] - 1), p] for r in range(MR)]


@simd.unrolled
def row_of(b: Array, p: int, j: int) -> Any:
    """A tile's width of `b[p, j:]`, with zeros past the right edge."""
    return simd.load(b, (p, j), b.shape[1] - j, lanes=width(b))


@njit
def add_tile(c: Array, i: int, j: int, tile: Tile) -> None:
    """Add to `c[i:, j:]` the part of a tile that lies within it."""
    for r in range(min(MR, len(c) - i)):
        simd.store(c, (i + r, j), row_of(c, i + r, j) + tile[r], c.shape[1] - j)


@njit
def tiled(a: Array, b: Array, c: Array) -> None:
    """Keep a tile of C in registers for a whole block of k."""
    (m, k), n = a.shape, b.shape[1]
    for jc in range(0, n, NC):
        for pc in range(0, k, KC):
            for i in range(0, m, MR):
                for j in range(jc, min(jc + NC, n), width(c)):
                    tile = zeros(c)
                    for p in range(pc, min(pc + KC, k)):
                        tile = rank1_update(tile, column_of(a, i, p), row_of(b, p, j))
                    add_tile(c, i, j, tile)


# Packing. Rows of B that lie a power of two apart fall into the same few cache sets and evict one
# another, and a vector that straddles two cache lines takes two loads. In a copy, neither happens:
#
#     B's block     panels[0]   panels[1]       A's block     slivers[0]
#     a b | c d     a b         c d             a b c         a d
#     e f | g h     e f         g h             d e f         b e
#     i j | k l     i j         k l                           c f


@njit
def pack_a(a: Array, ic: int, pc: int, mc: int, kc: int, slivers: Array) -> None:
    """Copy a block of A, so that `slivers[s, p]` is column p of its rows from `s * MR` on."""
    for s, i in enumerate(range(ic, ic + mc, MR)):
        for p in range(kc):
            for r, x in enumerate(column_of(a, i, pc + p)):
                slivers[s, p, r] = x


@njit
def pack_b(b: Array, pc: int, jc: int, kc: int, nc: int, panels: Array) -> None:
    """Copy a block of B, so that `panels[t, p]` is row p of its columns from `t * width(b)` on."""
    for p in range(kc):
        for t, j in enumerate(range(jc, jc + nc, width(b))):
            simd.store(panels, (t, p, 0), row_of(b, pc + p, j))


@simd.unrolled
def packed_update(tile: Tile, slivers: Array, s: int, panels: Array, t: int, p: int) -> Tile:
    """A rank-1 update from the copies, which have no edges."""
    row = simd.load(panels, (t, p, 0), lanes=width(panels))
    return rank1_update(tile, [slivers[s, p, r] for r in range(MR)], row)


@simd.unrolled
def prefetch_tile(c: Array, i: int, j: int) -> None:
    """Ask for a tile of C, which then arrives in L2 while its sums are computed."""
    for r in range(MR):
        for v in range(NV + 1):
            simd.prefetch(c, (i + r, j + v * simd.lanes(c)), 2)


@njit
def packed(a: Array, b: Array, c: Array) -> None:
    """Goto's five loops around the tile, as in BLIS and OpenBLAS."""
    (m, k), n, nr = a.shape, b.shape[1], width(c)
    slivers = simd.aligned_empty((min(m, MC) // MR + 1, min(k, KC), MR), c.dtype)
    panels = simd.aligned_empty((min(n, NC) // nr + 1, min(k, KC), nr), c.dtype)
    for ic in range(0, m, MC):
        for pc in range(0, k, KC):
            mc, kc = min(MC, m - ic), min(KC, k - pc)
            pack_a(a, ic, pc, mc, kc, slivers)  # stays in L3
            for jc in range(0, n, NC):
                nc = min(NC, n - jc)
                pack_b(b, pc, jc, kc, nc, panels)  # stays in L2
                for s, i in enumerate(range(ic, ic + mc, MR)):  # a sliver stays in L1
                    for t, j in enumerate(range(jc, jc + nc, nr)):
                        prefetch_tile(c, i, j)
                        tile = zeros(c)  # stays in registers
                        for p in range(kc):
                            tile = packed_update(tile, slivers, s, panels, t, p)
                        add_tile(c, i, j, tile)
