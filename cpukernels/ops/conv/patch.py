"""The patch: the inputs that a box of output pixels reads, copied with their padding.

In the patch, the input of any output pixel and any tap lies at the sum of two offsets, one for
the pixel and one for the channel and tap. Two small tables thus stand in for the im2col matrix,
whatever the rank, stride or dilation.

Along each axis the patch holds one or more runs of equally spaced inputs. With three taps a, b, c
and a stride of 2, there are three ways to hold what the outputs 0, 1 and 2 read:

    as they come       a0 b0 a1 b1 a2 b2 c2              (c0 is a1, and c1 is a2)
    by phase           a0 a1 a2 c2 | b0 b1 b2            neighbouring outputs read neighbours
    by tap             a0 a1 a2 | b0 b1 b2 | c0 c1 c2    im2col; smallest for a wide dilation
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.loops.staging import odd_lines
from cpukernels.ops.conv.problem import Convolution, Index, Slide, index_of
from cpukernels.ops.conv.views import Copy, View, clip, copy_box, dot
from cpukernels.runtime.arrays import Array, c_strides
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    address_of,
    inline,
    round_up,
    span_at,
    splat,
    store,
    traced,
)


class Reach(NamedTuple):
    """The patch along one axis. Run r starts at the input of tap r of the box's first output."""

    inputs: int
    stride: int
    dilation: int
    before: int
    runs: int
    step: int  # inputs from one cell of a run to the next
    pitch: int  # cells from one output to the next
    halo: int  # cells beyond the last output's first

    def cells(self, outputs: Any) -> Any:
        """The length of a run."""
        return (outputs - 1) * self.pitch + 1 + self.halo


def reach(slide: Slide, runs: int, step: int) -> Reach:
    """Tap t lies in run `t % runs`."""
    halo = (slide.taps - 1) // runs * runs * slide.dilation // step
    placement = slide.inputs, slide.stride, slide.dilation, slide.before
    return Reach(*placement, runs, step, slide.stride // step, halo)


def smallest_reach(slide: Slide, outputs: int, *, neighbours: bool) -> Reach:
    """The way that takes the fewest cells. With `neighbours`, only those that have a pitch of 1."""
    if slide.stride == slide.dilation == 1:
        return reach(slide, 1, 1)
    phases = min(slide.stride // math.gcd(slide.stride, slide.dilation), slide.taps)
    ways = [reach(slide, runs, slide.stride) for runs in (phases, slide.taps)]
    ways = ways if neighbours else [reach(slide, 1, 1), *ways]
    return min(ways, key=lambda way: way.runs * way.cells(outputs))


class Patch(NamedTuple):
    """A patch's arrangement in the workspace, in bytes."""

    reaches: tuple[Reach, ...]  # n, d, h, w
    strides: Index  # between the cells of a run
    run_stride: int
    nbytes: int


def lay_out(
    reaches: Sequence[Reach], box: Sequence[int], channels: int, size: int, last: bool
) -> Patch:
    """[run][n][d][h][w][c] if the channels come `last`, and else [c][run][n][d][h][w]."""
    cells = tuple(each.cells(n) for each, n in zip(reaches, box, strict=True))
    runs, row = math.prod(each.runs for each in reaches), channels * size
    if last:
        cell = row if row < CACHE_LINE else round_up(row, CACHE_LINE)
        cell = cell if cell % 1024 else odd_lines(cell)
        run = math.prod(cells) * cell
        return Patch(tuple(reaches), index_of(c_strides(cells, cell), size), run, runs * run)
    run = math.prod(cells) * size
    plane = odd_lines(runs * run)
    return Patch(tuple(reaches), index_of(c_strides(cells, size), plane), run, channels * plane)


def _sums(terms: Sequence[Any]) -> Array:
    """Each sum of one item from every array, in C order."""
    total = np.zeros(1, np.int64)
    for term in terms:
        total = np.add.outer(total, term).ravel()
    return total


def pixel_offsets(patch: Patch, box: Sequence[int]) -> Array:
    """Where each output pixel of the box finds its first tap."""
    axes = zip(box, patch.reaches, patch.strides, strict=False)
    return _sums([np.arange(n) * (each.pitch * stride) for n, each, stride in axes])


def tap_offsets(patch: Patch, p: Convolution, channels: int) -> Array:
    """How far from there each channel and tap lies, in the order of the weights."""
    terms = [np.arange(channels) * patch.strides.c]
    run_strides = c_strides(tuple(each.runs for each in patch.reaches), patch.run_stride)
    axes = zip(p.slides, patch.reaches, patch.strides, run_strides, strict=False)
    for slide, each, stride, run_stride in axes:
        taps = np.arange(slide.taps)
        run = taps % each.runs
        terms.append(run * run_stride + (taps - run) * each.dilation // each.step * stride)
    return _sums(terms)


@traced
def has_padding(patch: Patch, origin: Index, extents: Index) -> Any:
    """Whether any cell of this box's patch lies outside the input."""
    outside = False
    for each, first, n in zip(patch.reaches, origin, extents, strict=False):
        start = first * each.stride - each.before
        end = start + (each.runs - 1) * each.dilation + (each.cells(n) - 1) * each.step
        outside = (start < 0) | (end >= each.inputs) | outside
    return outside


@inline
def clear(target: Span, nbytes: int) -> None:
    """Write zeros, in whole cache lines."""
    for i in range(0, nbytes, CACHE_LINE):
        store(target, i, splat(0, "uint8", CACHE_LINE))


@traced
def _run(patch: Patch, x: View, origin: Index, extents: Index, run: Any, target: Span) -> Any:
    """The cells of one run that lie inside the input: their extents, and where they are in both."""
    counts, inputs, skipped, strides, number = [], [], [], [], 0
    for each, first, n, r, stride in zip(
        patch.reaches, origin, extents, run, x.strides, strict=False
    ):
        start = first * each.stride + r * each.dilation - each.before
        low, high = clip(start, each.step, each.cells(n), each.inputs)
        counts.append(high - low)
        inputs.append(start + low * each.step)
        skipped.append(low)
        strides.append(stride * each.step)
        number = number * each.runs + r
    source = View(x.data + dot((*inputs, origin.c), x.strides), index_of(strides, x.strides.c))
    cells = target + (number * patch.run_stride + dot((*skipped, 0), patch.strides))
    return index_of(counts, extents.c), source, View(cells, patch.strides)


@inline
def gather(copy: Copy, patch: Patch, x: View, origin: Index, extents: Index, target: Span) -> None:
    """Fill in the patch of a box of outputs. The cells of the padding are left as they are."""
    _, d, h, w = patch.reaches
    for i in range(d.runs):
        for j in range(h.runs):
            for k in range(w.runs):
                counts, source, cells = _run(patch, x, origin, extents, (0, i, j, k), target)
                if counts.d * counts.h * counts.w:
                    copy_box(copy, counts, source, cells)


@inline
def clear_padding(patch: Patch, x: View, origin: Index, extents: Index, target: Span) -> None:
    """Zero at least what `gather` leaves: with the channels last, the gaps between rows."""
    (_, d, h, w), start = patch.reaches, address_of(target)
    for run in range(d.runs * h.runs * w.runs if patch.strides.c < patch.strides.w else 0):
        number = 0, run // (h.runs * w.runs), run // w.runs % h.runs, run % w.runs
        counts, _, cells = _run(patch, x, origin, extents, number, target)
        for i in range(counts.n if counts.w else 0):
            for j in range(counts.d):
                for k in range(counts.h):
                    row = address_of(cells.data) + dot((i, j, k, 0, 0), cells.strides)
                    clear(span_at(start), row - start)
                    start = row + counts.w * cells.strides.w
    clear(span_at(start), address_of(target) + patch.nbytes - start)
