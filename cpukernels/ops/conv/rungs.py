"""The rows of the table for `ladder.py`, whose functions take one group of one 2-D image."""

from functools import partial
from typing import Any

import numpy as np

from cpukernels.loops.rungs import Batch, Part, plain, rung
from cpukernels.ops.conv import ladder
from cpukernels.ops.conv.problem import Convolution, Tensor
from cpukernels.ops.matmul.rungs import activate, start_sums
from cpukernels.runtime.arrays import Array
from cpukernels.simd import native_lanes


def _add_planes(p: Convolution, convolve: Any, x: Array, weight: Array, out: Array) -> None:
    """A plane of a 3-D convolution is a 2-D one, whose channels are the planes that it reads."""
    _, depth, *axes = p.axes
    options = zip(*((axis.stride, axis.before, axis.dilation) for axis in axes), strict=True)
    stride, padding, dilation = options
    if depth[:3] == (1, 1, 1) and not depth.before:
        convolve(x[:, 0], weight[:, :, 0], out[:, 0], stride, padding, dilation)
        return
    for i in range(depth.outputs):
        planes = i * depth.stride + np.arange(depth.taps) * depth.dilation - depth.before
        (taps,) = np.nonzero((planes >= 0) & (planes < depth.inputs))
        channels, sums = len(x) * len(taps), out[:, i].copy()
        image = x.take(planes[taps], 1).reshape(channels, *x.shape[2:])
        filters = weight.take(taps, 2).reshape(len(weight), channels, *weight.shape[3:])
        convolve(image, filters, sums, stride, padding, dilation)
        out[:, i] = sums


def _batch(p: Convolution, packs: bool = False) -> Batch:
    def image(x: Tensor, channels: int, space: list[int]) -> Part:
        n, d, h, w, c = x.strides
        return Part(x.element, [channels, *space], [n, channels * c, c, d, h, w])

    def call(convolve: Any, x: Array, weight: Array, bias: Any, residual: Any, out: Array) -> None:
        if packs and p.reads_padding and not (p.finite or np.isfinite(weight).all()):
            convolve = plain(ladder.naive)  # which skips the padding
        start_sums(out, bias, residual)
        _add_planes(p, convolve, x, weight, out)
        activate(out, p.activation)

    inputs, outputs, taps = ([axis[i] for axis in p.axes[1:]] for i in range(3))
    n, d, h, w, c = p.weight.strides
    parts = (
        image(p.x, p.channels, inputs),
        Part(p.weight.element, [p.filters, p.channels, *taps], [0, p.filters * n, n, c, d, h, w]),
        p.bias and image(p.bias, p.filters, [1, 1, 1]),
        p.residual and image(p.residual, p.filters, outputs),
        image(p.out, p.filters, outputs),
    )
    buffers = packs * (ladder.KC + p.taps) * ladder.NV * native_lanes(p.element)
    if (inputs[0], outputs[0], taps[0]) != (1, 1, 1):
        plane = p.channels * taps[0] * inputs[1] * inputs[2]
        buffers += plane + p.filters * (p.k + outputs[1] * outputs[2])
    return Batch(call, p.element, [p.space[0], p.groups], parts, p.flops, buffers * p.size)


RUNGS = (
    rung("njit_packed", ladder.packed, partial(_batch, packs=True), 8),
    rung("blocked", ladder.blocked, _batch, 2),
    rung("naive", ladder.naive, _batch, 0.25),
)
