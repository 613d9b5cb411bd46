"""`im2col`: write out every pixel's inputs as one matrix, and multiply it by the weights.

The matrix is as many times larger than the input as the kernel has taps. This rung shows what
`implicit` gains by never building it.
"""

from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import operand
from cpukernels.ops.conv import weights
from cpukernels.ops.conv.patch import Patch, gather, reach
from cpukernels.ops.conv.pointwise import multiply, product_of
from cpukernels.ops.conv.problem import Convolution, Index, Tensor, index_of
from cpukernels.ops.conv.views import Copy, View, copier
from cpukernels.runtime.arrays import Array, c_strides
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, inline

_LARGEST_MATRIX = 4 << 30  # bytes


def matrix_fits(p: Convolution) -> str | None:
    """The legality of `im2col`."""
    return "its matrix would pass 4 GiB" if p.pixels * p.k * p.size > _LARGEST_MATRIX else None


class _Unfolding(NamedTuple):
    copy: Copy
    patch: Patch
    x: Index
    box: Index  # all pixels of one channel
    channels: int


@inline
def _unfold_channel(c: int, _: Span, job: _Unfolding, x: View, matrix: Span) -> None:
    target = matrix + c * job.patch.strides.c
    gather(job.copy, job.patch, x, Index(0, 0, 0, 0, c), job.box, target)


@kernel
def unfold(team: Team, job: _Unfolding, x: Span, matrix: Span) -> None:
    """`matrix[c][tap][pixel]`: a patch that has a run for each tap."""
    parallel(team, job.channels, _unfold_channel, (job, View(x, job.x), matrix))


def im2col(p: Convolution, settings: Settings) -> Schedule:
    """One group after another."""
    row, cells = p.pixels * p.size, c_strides(p.space, p.size)
    reaches = tuple(reach(each, each.taps, each.stride) for each in p.slides)
    patch = Patch(reaches, index_of(cells, p.taps * row), row, p.k * row)
    b = operand(p.element, p.k, p.filters, p.size, p.k * p.size)
    inner = multiply(product_of(p, Tensor(p.element, index_of(cells, row)), b), settings)

    def from_channel(array: Any, first: int) -> Array:
        return np.moveaxis(array, p.channel_axis, 0)[first:]

    def bind(threads: int) -> Launch:
        copy, box = copier(p.x.element, p.element), index_of(p.space, 1)
        job = _Unfolding(copy, patch, p.x.strides, box, p.channels)
        fill, run = unfold.bind(job, ("uint8", "uint8"), threads), inner.bind(threads)
        form = weights.rows(p)

        def launch(x: Array, weight: Array, bias: Any, residual: Any, out: Array) -> None:
            matrix, rows = np.zeros(patch.nbytes, np.uint8), form(weight)
            residual = None if residual is None else np.broadcast_to(residual, out.shape)
            for group in range(p.groups):
                first = group * p.filters
                fill(from_channel(x, group * p.channels), matrix)
                shift = None if bias is None else bias[first:]
                addend = None if residual is None else from_channel(residual, first)
                run(matrix, rows[first:], shift, addend, from_channel(out, first))

        return launch

    per_thread, shared = inner.workspace
    workspace = Workspace(per_thread, shared + patch.nbytes + weights.rows_bytes(p))
    cost = p.groups * (1.5 * inner.cost + patch.nbytes + 30_000)
    return Schedule(cost, bind, workspace, inner.tasks, inner.layout)
