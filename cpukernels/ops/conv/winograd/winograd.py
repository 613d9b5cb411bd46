"""`winograd`: a 3 by 3 kernel with 2.25 or 4 times fewer multiplications.

A 2 by 2 kernel, which is what a transposed 4 by 4 one comes to, saves a factor of 1.8 or 2.8.

The transforms mix all inputs of a tile, so a NaN or an infinity would spread beyond its true
reach, and a huge input could overflow. The kernel notices any sum that is not finite, and the
whole call is then done again by an algorithm that has no such fault.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.conv import weights
from cpukernels.ops.conv.exact import exact
from cpukernels.ops.conv.implicit import across_filters
from cpukernels.ops.conv.nest import Access
from cpukernels.ops.conv.problem import Convolution, Tensor
from cpukernels.ops.conv.tiles import convolve_tiles
from cpukernels.ops.conv.views import copier
from cpukernels.ops.conv.winograd.cut import Cut, best_cut, for_threads
from cpukernels.ops.conv.winograd.nest import Tiling, run_tiles
from cpukernels.ops.conv.winograd.transforms import input_tiles, output_tiles, weight_tile
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.compiled import Static
from cpukernels.runtime.kernel import Launch, kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace, aligned_empty, ceil_div
from cpukernels.simd import Span, inline


def small_square_kernel(p: Convolution) -> str | None:
    """The legality of `winograd`."""
    if [each.taps for each in p.slides[2:]] not in ([3, 3], [2, 2]):
        return "the kernel's last two axes are neither 3 by 3 nor 2 by 2"
    if any(each.stride > 1 for each in p.slides[2:]):
        return "the stride along the last two axes is not 1"
    if any(each.dilation > each.outputs for each in p.slides[2:]):
        return "the dilation is larger than the output"
    return None


class _Weights(NamedTuple):
    scheme: Any  # a `Static`
    panels: int
    channels: int
    depth: int
    nr: int


@inline
def _transform_panel(index: int, _: Span, job: _Weights, panels: Span, u: Span) -> None:
    k, square = job.channels * job.depth, job.scheme.taps * job.scheme.taps
    for c in range(job.channels):
        for d in range(job.depth):
            taps = panels + ((index * job.channels + c) * job.depth + d) * square * job.nr
            row = u + (index * job.scheme.n * job.scheme.n * k + d * job.channels + c) * job.nr
            for j in range(0, job.nr, job.scheme.lanes):
                weight_tile(job.scheme, taps + j, job.nr, row + j, k * job.nr)


@kernel
def _transform_weights(team: Team, job: _Weights, panels: Span, u: Span) -> None:
    """From `panels[panel][c][d][tap][nr]` to `u[panel][e][d][c][nr]`."""
    parallel(team, job.panels, _transform_panel, (job, panels, u))


def _transformed(cut: Cut, threads: int) -> Callable[[Array], Array]:
    p, nr = cut.p, cut.tile.nr
    pack, count = weights.pack_panels(p, nr, threads), p.groups * ceil_div(p.filters, nr)
    job = _Weights(Static(cut.scheme), count, p.channels, p.slides[1].taps, nr)
    transform, nbytes = _transform_weights.bind(job, (p.element, p.element), threads), cut.u_bytes

    def build(weight: Array) -> Array:
        u = aligned_empty(nbytes)
        transform(pack(weight), u)
        return u

    return weights.remembered((cut.scheme, p.groups, nr), build, p.packed)


def _tiling(cut: Cut) -> Tiling:
    p, scheme, (zeros, buffers, _) = cut.p, cut.scheme, cut.buffers

    def access(tensor: Tensor | None, *, writes: bool = False) -> Access:
        if tensor is None or cut.is_ready(tensor):
            return Access(tensor.strides) if tensor else Access()
        kinds = (p.element, tensor.element) if writes else (tensor.element, p.element)
        return Access(tensor.strides, 0, copier(*kinds))

    sizes = p.slides, p.groups, p.channels, p.filters, p.size, scheme.m, scheme.n
    blocks = cut.tiles, cut.mc, cut.kc, cut.nc, cut.sharing, cut.block, cut.tile.nr
    operands = access(p.x), access(p.out, writes=True), access(p.residual)
    routines = (
        input_tiles.address(scheme._replace(masked=p.channels % scheme.lanes > 0)),
        convolve_tiles.address(across_filters(cut.tile)),
        output_tiles.address(scheme._replace(masked=p.filters % scheme.lanes > 0)),
        *activation_code(p.activation, p.element),
    )
    return Tiling._make([*sizes, *cut.grid, *blocks, *operands, zeros, *buffers, *routines])


def _bind(cut: Cut, settings: Settings, threads: int) -> Launch:
    p, cut = cut.p, for_threads(cut, threads)
    tiling = _tiling(cut)
    k = np.add.outer(np.arange(p.slides[1].taps) * cut.sharing * p.channels, np.arange(p.channels))
    tables = np.r_[np.arange(cut.mc) * tiling.v.row_stride, k.ravel() * p.size]
    run = run_tiles.bind(tiling, ["uint8"] * 7, threads, Workspace(cut.buffers[2]))
    run = functools.partial(run, tables)
    run, redo = weights.with_form(p, run, _transformed(cut, threads)), exact(p, settings, threads)

    def launch(x: Array, weight: Array, bias: Any, residual: Any, out: Array) -> None:
        in_place = residual is not None and np.may_share_memory(residual, out)
        saved, alarm = residual.copy() if in_place else None, np.zeros(1, np.uint8)
        run(x, weight, bias, residual, out, alarm)
        if alarm[0]:
            if saved is not None:
                out[...] = saved
            redo(x, weight, bias, residual, out)

    return launch


def winograd(p: Convolution, settings: Settings) -> Schedule:
    """Tiles of 4 by 4 or of 6 by 6 inputs. The larger save more, but their weights are larger."""
    cut = best_cut(p, settings)
    m, tile = cut.scheme.m, cut.tile
    blocks = {"mr": tile.mr, "nr": tile.nr, "mc": cut.mc * m * m, "kc": cut.kc, "nc": cut.nc}
    tasks = p.groups * ceil_div(cut.tiles, tile.mr) * ceil_div(p.filters, tile.nr)
    bind = functools.partial(_bind, cut, settings)
    return Schedule(cut.cycles(1), bind, cut.workspace, tasks, {**blocks, "outputs": f"{m}x{m}"})
