"""ReLU, sigmoid and SwiGLU. A thread takes eight elements; the rungs differ in which eight."""

import math
from typing import Any

import numpy as np
from numba import float32
from numpy.typing import ArrayLike

from cpukernels.simt import cuda
from cpukernels.simt.kernels.host import Array, Floats, floats, rung, tiles
from cpukernels.simt.kernels.quads import load4, store4

BLOCK, EACH = 256, 8


@cuda.jit(device=True)
def rectify(x: float) -> float:
    return cuda.selp(x < float32(0), float32(0), x)


@cuda.jit(device=True)
def logistic(x: float) -> float:
    """The sigmoid in float32. A bare 1 would make it float64."""
    return float32(1) / (float32(1) + math.exp(-x))


@cuda.jit(device=True)
def silu(x: float) -> float:
    return x * logistic(x)


def ladder(f: Any, gated: bool) -> dict[str, Any]:
    """The rungs for `f(x) * up`, or for `f(x)`, which never reads `up`."""

    @cuda.jit(device=True)
    def one(x: Array, up: Array, out: Array, i: int) -> None:
        if i < len(x):
            out[i] = f(x[i]) * up[i] if gated else f(x[i])

    @cuda.jit
    def naive(x: Array, up: Array, out: Array) -> None:
        """Eight neighbours, as on a CPU: in each load the lanes are 32 bytes apart."""
        for j in range(EACH):
            one(x, up, out, cuda.grid(1) * EACH + j)

    @cuda.jit
    def coalesced(x: Array, up: Array, out: Array) -> None:
        """Neighbouring lanes take neighbouring elements: every sector is used whole."""
        for j in range(EACH):
            one(x, up, out, (cuda.blockIdx.x * EACH + j) * BLOCK + cuda.threadIdx.x)

    @cuda.jit
    def vector(x: Array, up: Array, out: Array) -> None:
        """The same sectors in a quarter of the requests, 16 bytes for each lane."""
        for j in range(EACH // 4):
            i = 4 * ((cuda.blockIdx.x * (EACH // 4) + j) * BLOCK + cuda.threadIdx.x)
            if i + 4 <= len(x):
                a, b, c, d = load4(x, i)
                a, b, c, d = f(a), f(b), f(c), f(d)
                if gated:
                    p, q, r, s = load4(up, i)
                    a, b, c, d = a * p, b * q, c * r, d * s
                store4(out, i, (a, b, c, d))
            else:
                for tail in range(i, len(x)):
                    one(x, up, out, tail)

    return {"naive": naive, "coalesced": coalesced, "vector": vector}


RELU_RUNGS = ladder(rectify, gated=False)
SIGMOID_RUNGS = ladder(logistic, gated=False)
SWIGLU_RUNGS = ladder(silu, gated=True)


def _apply(kernel: Any, *inputs: Floats) -> Floats:
    shape, size = inputs[0].shape, inputs[0].size
    if not size:
        return np.empty(shape, np.float32)
    arrays = [cuda.to_device(each.ravel()) for each in inputs]
    out = cuda.device_array(size, np.float32)
    kernel[tiles(size, BLOCK * EACH), BLOCK](arrays[0], arrays[-1], out)
    return out.copy_to_host().reshape(shape)


def relu(x: ArrayLike, *, algo: str | None = None) -> Floats:
    """`maximum(x, 0)` in float32: "naive", "coalesced" or "vector".

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.relu([-1, 2]).tolist()
    [0.0, 2.0]
    """
    return _apply(rung("relu", RELU_RUNGS, algo), floats("relu", "x", x))


def sigmoid(x: ArrayLike, *, algo: str | None = None) -> Floats:
    """`1 / (1 + exp(-x))` in float32: "naive", "coalesced" or "vector".

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.sigmoid([0]).tolist()
    [0.5]
    """
    return _apply(rung("sigmoid", SIGMOID_RUNGS, algo), floats("sigmoid", "x", x))


def swiglu(gate: ArrayLike, up: ArrayLike, *, algo: str | None = None) -> Floats:
    """`gate * sigmoid(gate) * up`, broadcast, in float32: "naive", "coalesced" or "vector".

    Examples
    --------
    >>> from cpukernels import simt
    >>> simt.kernels.swiglu([0, 100], 3).tolist()
    [0.0, 300.0]
    """
    inputs = np.broadcast_arrays(floats("swiglu", "gate", gate), floats("swiglu", "up", up))
    return _apply(rung("swiglu", SWIGLU_RUNGS, algo), *inputs)
