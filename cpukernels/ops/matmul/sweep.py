"""A few rows of A times a B that comes from beyond L1, with its rows contiguous.

The hardware prefetches each row of B as a stream of its own, and keeps the most lines in flight
if all streams advance evenly, with few instructions between the loads. So this tile is narrow,
takes `DEPTH` rows of B in straight-line code, and does nothing but add to C. Its sums stay in
registers. A's values may outnumber the rest, and are then read from the stack.
"""

from typing import Any

from cpukernels.loops.matrix import at, present
from cpukernels.ops.matmul.block import Block, Lookahead, block_at, multiply_block
from cpukernels.ops.matmul.tile import Tile, load_row, multiply_tile, row_starts, zeros
from cpukernels.simd import (
    ALL,
    CORE,
    address_of,
    fma,
    minimum,
    pin_to_register,
    splat,
    store,
    traced,
)

DEPTH = CORE.sweep_depth


@traced
def _only_adds(block: Block) -> Any:
    """True for all blocks of k but the first and, with an activation, the last."""
    (bias, addend, relu, activation), c = block.finish, block.c
    same = (address_of(addend.data) == address_of(c.data)) & (addend.row_stride == c.row_stride)
    return same & ~present(bias) & (relu | activation == 0)


@traced
def _operands(tile: Tile, block: Block, m: int) -> tuple[Any, ...]:
    """A's values, each in all lanes, and where the rows of B and of C start."""
    starts = row_starts(tile, block.a, m)
    factors = tuple(tuple(splat(x[p], tile.element) for x in starts) for p in range(DEPTH))
    rows = tuple(pin_to_register(at(block.b, p, 0, tile.b_element)) for p in range(DEPTH))
    return factors, rows, row_starts(tile, block.c, m)


@traced
def _add_tile(tile: Tile, operands: Any, j: int, columns: int) -> None:
    (factors, b, c), sums = operands, zeros(tile)
    for column, start in zip(factors, b, strict=True):
        row = load_row(tile, start + j, columns)
        sums = tuple(
            tuple(fma(x, y, total) for y, total in zip(row, line, strict=True))
            for x, line in zip(column, sums, strict=True)
        )
    # All is loaded first, since a clamped tile has its last row twice.
    olds = [load_row(tile, start + j, columns) for start in c]
    for line, old, start in zip(sums, olds, c, strict=True):
        for i, (x, y) in enumerate(zip(line, old, strict=True)):
            store(start + j, i * tile.lanes, x + y, columns if tile.masked else ALL)


@multiply_block.routine()
def multiply_sweep(tile: Tile, m: int, n: int, k: int, block: Block, ahead: Lookahead) -> None:
    """A's rows are contiguous. The first and last blocks of k take the usual strip."""
    for ir in range(0, m, tile.mr):
        part, rows = block_at(block, ir, 0), minimum(m - ir, tile.mr)
        if (tile.clamped or rows == tile.mr) and k == DEPTH and _only_adds(part):
            operands, whole = _operands(tile, part, rows), n & -tile.nr
            for j in range(0, whole, tile.nr):
                _add_tile(tile, operands, j, tile.nr)
            for j in range(whole, n, tile.lanes):
                _add_tile(tile.strip, operands, j, n - j)
        else:
            for j in range(0, n, tile.lanes):
                width = minimum(n - j, tile.lanes)
                multiply_tile(tile.strip, rows, width, k, block_at(part, 0, j), False, ahead)
