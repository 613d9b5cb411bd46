"""`winograd`: a 3 by 3 kernel with 2.25 or 4 times fewer multiplications.

A 2 by 2 kernel, which is what a transposed 4 by 4 one comes to, saves a factor of 1.8 or 2.8.

The transforms mix all inputs of a tile, so a large one would spoil outputs that never read it, and
they round sums of integers. `guard.py` marks the tiles at risk, and those are done again directly.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.conv import weights
from cpukernels.ops.conv.arguments import tensor
from cpukernels.ops.conv.implicit import across_filters
from cpukernels.ops.conv.nest import Access
from cpukernels.ops.conv.padding import if_finite
from cpukernels.ops.conv.problem import Convolution, Tensor
from cpukernels.ops.conv.tiles import convolve_tiles
from cpukernels.ops.conv.views import copier
from cpukernels.ops.conv.winograd.cut import Cut, best_cut, for_threads
from cpukernels.ops.conv.winograd.guard import Reading, Summary, sum_windows, summarise_filters
from cpukernels.ops.conv.winograd.nest import Buffer, Products, Tiling, run_tiles
from cpukernels.ops.conv.winograd.transforms import input_tiles, output_tiles, weight_tile
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace, aligned_empty
from cpukernels.simd import Span, cdiv, inline

_DIRECT_KC = 1024  # products of a sum in one block of the second pass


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
    groups: int
    panels: int  # of a group
    filters: int
    channels: int
    depth: int
    nr: int
    summary: tuple[int, ...]  # the offsets of its parts in `u`


@inline
def _transform_panel(index: int, _: Span, job: _Weights, panels: Span, u: Span) -> None:
    k, square = job.channels * job.depth, job.scheme.taps * job.scheme.taps
    for c in range(job.channels):
        for d in range(job.depth):
            taps = panels + ((index * job.channels + c) * job.depth + d) * square * job.nr
            row = u + (index * job.scheme.n * job.scheme.n * k + d * job.channels + c) * job.nr
            for j in range(0, job.nr, job.scheme.lanes):
                weight_tile(job.scheme, taps + j, job.nr, row + j, k * job.nr)
    group, panel = divmod(index, job.panels)
    limits = u + (job.summary[0] + group * job.filters + panel * job.nr)
    scales = u + (job.summary[1] + (panel * job.groups + group) * job.channels)
    left, step = job.filters - panel * job.nr, job.nr
    for j in range(0, min(left, job.nr), job.scheme.lanes):
        taps, part = (
            panels + (index * k * square * step + j),
            Summary(limits + j, scales, u + job.summary[2]),
        )
        summarise_filters(job.scheme, taps, job.channels, job.depth, step, left - j, part)


@kernel
def _transform_weights(team: Team, job: _Weights, panels: Span, u: Span) -> None:
    """From `panels[panel][c][d][tap][nr]` to `u[panel][e][d][c][nr]`, and the guard's summary.

    Each panel of a group has its own scales, until they are merged into the first panel's.
    """
    for i in range(job.summary[1], job.summary[3]):
        u[i] = 0
    parallel(team, job.groups * job.panels, _transform_panel, (job, panels, u))
    scales, count = u + job.summary[1], job.groups * job.channels
    for panel in range(1, job.panels):
        for c in range(count):
            scales[c] = max(scales[c], scales[panel * count + c])


def _transformed(cut: Cut, threads: int) -> weights.Form:
    p, nr = cut.p, cut.tile.nr
    sizes = p.groups, cdiv(p.filters, nr), p.filters, p.channels, p.slides[1].taps, nr
    job = _Weights(Static(cut.scheme), *sizes, tuple(each // p.size for each in cut.summary))
    transform = _transform_weights.bind(job, (p.element, p.element), threads)
    pack = weights.pack_panels(p, nr, threads)

    def build(weight: Array) -> Array:
        u = aligned_empty(cut.summary[-1])
        transform(pack(weight), u)
        return u

    return weights.remembered((cut.scheme, p.groups, nr), build, p.packed)


def _tiling(cut: Cut) -> Tiling:
    p, scheme, (zeros, (v, sums, *stages), _) = cut.p, cut.scheme, cut.buffers

    def access(tensor: Tensor | None, *, writes: bool = False) -> Access:
        if tensor is None or cut.is_ready(tensor):
            return Access(tensor.strides) if tensor else Access()
        kinds = (p.element, tensor.element) if writes else (tensor.element, p.element)
        return Access(tensor.strides, 0, copier(*kinds))

    products = Products(0, scheme.n**2, 1, cut.k, cut.kc)
    if scheme.direct:
        products = Products(1, 1, scheme.m**2, p.k, _DIRECT_KC)
        sums = Buffer(sums.offset, products.rows * sums.row_stride, sums.row_stride)
    sizes = p.slides, p.groups, p.channels, p.filters, p.size, scheme.m, scheme.n, *cut.grid
    blocks = cut.tiles, cut.mc, cut.nc, cut.sharing, cut.block, cut.tile.nr, products
    operands = access(p.x), access(p.out, writes=True), access(p.residual)
    reading = Reading(scheme._replace(direct=False), p.x.element, p.weight.element)
    routines = (
        input_tiles.address(scheme._replace(masked=p.channels % scheme.lanes > 0)),
        convolve_tiles.address(across_filters(cut.tile)),
        output_tiles.address(scheme._replace(masked=p.filters % scheme.lanes > 0)),
        sum_windows.address(reading),
        *activation_code(p.activation, p.element),
    )
    weight, workspace = (p.weight.strides, cut.summary[:3]), (zeros, 2 * zeros, v, sums, *stages)
    return Tiling._make([*sizes, *blocks, *weight, *operands, *workspace, *routines])


def _tables(cut: Cut, v: Buffer) -> Array:
    """The offsets in `v` of the products' rows, and then of the items of k."""
    p, scheme = cut.p, cut.scheme
    tiles, channels = np.arange(cut.mc) * v.row_stride, np.arange(p.channels) * p.size
    depths = np.arange(p.slides[1].taps) * cut.sharing * p.channels * p.size
    rows, items = [tiles], [depths, channels]
    if scheme.direct:
        pixels = np.arange(scheme.n**2).reshape(scheme.n, -1) * v.column_stride
        rows = [tiles, pixels[: scheme.m, : scheme.m]]
        items = [channels, depths, pixels[: scheme.taps, : scheme.taps]]
    return np.concatenate([functools.reduce(np.add.outer, each).ravel() for each in (rows, items)])


def _bind_pass(cut: Cut, form: weights.Form, threads: int) -> Launch:
    """A function of (x, weight, bias, residual, out, marks)."""
    tiling = _tiling(cut)
    run = run_tiles.bind(tiling, ["uint8"] * 8, threads, Workspace(cut.buffers[2]))
    tables = _tables(cut, tiling.v)
    return weights.with_form(
        cut.p, lambda x, both, *rest: run(tables, x, *both, *rest), lambda w: (w, form(w))
    )


def _bind(cut: Cut, settings: Settings, threads: int) -> Launch:
    p, cut = cut.p, for_threads(cut, threads)
    run, count = (
        _bind_pass(cut, _transformed(cut, threads), threads),
        cut.tiles * cdiv(p.groups, cut.sharing),
    )

    @functools.cache  # it compiles on first use
    def second_pass(residual: Tensor | None) -> Launch:
        direct = replace(
            cut, p=p._replace(residual=residual), scheme=cut.scheme._replace(direct=True)
        )
        redo = _bind_pass(direct, weights.panels(p, cut.tile.nr, threads), threads)
        return if_finite(redo, direct.p, settings, threads)

    def launch(x: Array, weight: Array, bias: Any, residual: Any, out: Array) -> None:
        in_place = residual is not None and np.may_share_memory(residual, out)
        saved, marks = residual.copy("K") if in_place else residual, np.zeros(count, np.uint8)
        run(x, weight, bias, residual, out, marks)
        if np.count_nonzero(marks):
            second_pass(_copied(p, saved, weight.ndim - 2) if in_place else p.residual)(
                x, weight, bias, saved, out, marks
            )

    return launch


def _copied(p: Convolution, residual: Array, rank: int) -> Tensor:
    """A copy of the residual, which may have other strides, on the five axes."""
    assert p.residual
    shape = p.results[0].shape
    strides = np.broadcast_to(residual, shape).strides
    return tensor(p.residual.element, shape, strides, rank, p.channel_axis == -1)


def winograd(p: Convolution, settings: Settings) -> Schedule:
    """Tiles of 4 by 4 or of 6 by 6 inputs. The larger save more, but their weights are larger."""
    cut = best_cut(p, settings)
    m, tile = cut.scheme.m, cut.tile
    blocks = {"mr": tile.mr, "nr": tile.nr, "mc": cut.mc * m * m, "kc": cut.kc, "nc": cut.nc}
    tasks = p.groups * cdiv(cut.tiles, tile.mr) * cdiv(p.filters, tile.nr)
    bind = functools.partial(_bind, cut, settings)
    return Schedule(cut.cycles(1), bind, cut.workspace, tasks, {**blocks, "outputs": f"{m}x{m}"})
