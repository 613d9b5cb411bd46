"""The matrix product. Each program keeps one tile of the result, and walks along k."""

# Triton reads a kernel's annotations, so they are not Python's types.
# ruff: noqa: ANN001, ANN201
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import numpy as np

import cpukernels.simt.tile as triton
import cpukernels.simt.tile.language as tl
from cpukernels.simt.tile.kernels.operands import floats


@triton.jit
def matmul_kernel(a, b, c, m, n, k, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    """Compute one tile. Each element of a is loaded n / BLOCK times, and each of b m / BLOCK."""
    across = tl.cdiv(n, BLOCK)
    rows = (tl.program_id(0) // across * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def matmul(a: Any, b: Any, *, block: int = 64) -> Any:
    """a (m, k) @ b (k, n), summed in float32, in square tiles whose side is a power of 2."""
    a, b = floats("matmul", a, b)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"matmul: expected shapes (m, k) and (k, n), got {a.shape} and {b.shape}")
    if not isinstance(block, int) or block < 1 or block != triton.next_power_of_2(block):
        raise ValueError(f"matmul: block is {block!r}: expected a power of 2")
    (m, k), n = a.shape, b.shape[1]
    c = np.empty((m, n), a.dtype)
    tiles = triton.cdiv(m, block) * triton.cdiv(n, block)
    matmul_kernel[(tiles,)](a, b, c, m, n, k, BLOCK=block, DEPTH=32)
    return c
