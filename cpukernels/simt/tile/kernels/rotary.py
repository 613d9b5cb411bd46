"""Rotary position embedding. Each program turns the pairs of a few rows."""

# Triton reads a kernel's annotations, so they are not Python's types.
# ruff: noqa: ANN001, ANN201
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import numpy as np

import cpukernels.simt.tile as triton
import cpukernels.simt.tile.language as tl
from cpukernels.simt.tile.kernels.operands import floats


@triton.jit
def rope_kernel(
    x, cos, sin, out, rows, length, half,
    INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (row < rows) & (pair < half)
    angle = row % length * half + pair
    c, s = tl.load(cos + angle, mask=inside), tl.load(sin + angle, mask=inside)
    first = row * 2 * half + (2 * pair if INTERLEAVED else pair)
    second = first + (1 if INTERLEAVED else half)
    u, v = tl.load(x + first, mask=inside), tl.load(x + second, mask=inside)
    tl.store(out + first, u * c - v * s, mask=inside)
    tl.store(out + second, u * s + v * c, mask=inside)


def rope(x: Any, positions: Any, *, base: float = 10000.0, interleaved: bool = False) -> Any:
    """Turn pair i of each row of x (..., L, D) by its position (L,) times base ** (-2i / D).

    A pair is elements i and i + D / 2, or 2i and 2i + 1 if interleaved.
    """
    [x], positions = floats("rope", x), np.asarray(positions, np.float64)
    if x.ndim < 2 or x.shape[-1] % 2 or positions.shape != x.shape[-2:-1]:
        shapes = f"{x.shape} and {positions.shape}"
        raise ValueError(
            f"rope: expected x (..., L, D) with D even and positions (L,), got {shapes}"
        )
    if not base > 0:
        raise ValueError(f"rope: base is {base}: expected a positive number")
    out, half = np.empty_like(x), x.shape[-1] // 2
    if x.size:
        # In float32, the angles of late positions would lose most of their digits.
        angles = positions[:, None] * float(base) ** (-np.arange(half) / half)
        cos, sin = floats("rope", np.cos(angles), np.sin(angles))
        rows, pairs = x.size // (2 * half), triton.next_power_of_2(half)
        rope_kernel[(triton.cdiv(rows, 8),)](
            x, cos, sin, out, rows, len(positions), half, bool(interleaved), ROWS=8, PAIRS=pairs
        )
    return out
