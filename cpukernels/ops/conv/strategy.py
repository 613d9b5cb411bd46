"""A strategy is one way through `nest.py`: a stencil, cache blocks, and what follows from them."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpukernels.jit.compiled import Routine
from cpukernels.loops.staging import odd_lines
from cpukernels.ops.conv import weights
from cpukernels.ops.conv.nest import Access, Nest, run_nest
from cpukernels.ops.conv.patch import Patch, lay_out, pixel_offsets, smallest_reach, tap_offsets
from cpukernels.ops.conv.problem import Convolution, Index, Tensor, index_of
from cpukernels.ops.conv.tiles import Stencil
from cpukernels.ops.conv.views import copier
from cpukernels.ops.matmul.activations import activation_code
from cpukernels.runtime.arrays import c_strides, merge_axes
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.workspace import ALIGNMENT, Workspace
from cpukernels.simd import CACHE_LINE, cdiv, round_up


@dataclass(frozen=True)
class Strategy:
    """A task's share of the output, and the blocks in which it reads the input."""

    p: Convolution
    routine: Routine
    stencil: Stencil
    box: tuple[int, ...]  # n, d, h, w
    by_rows: bool  # if not, the box is whole along every axis after its first longer than 1
    kc: int  # channels of one group
    nc: int  # filters of one group
    block_groups: int
    task_groups: int
    channels_last: bool  # in the patch

    @property
    def across_pixels(self) -> bool:
        return self.stencil.across == "pixels"

    @cached_property
    def patch(self) -> Patch:
        p, axes = self.p, zip(self.p.slides, self.box, strict=True)
        reaches = [smallest_reach(*axis, neighbours=self.across_pixels) for axis in axes]
        return lay_out(reaches, self.box, self.block_groups * self.kc, p.size, self.channels_last)

    @property
    def line(self) -> tuple[int, ...]:
        """The pixels that one call of the routine covers."""
        return (1, 1, 1, self.box[3]) if self.by_rows else self.box

    @cached_property
    def numbering(self) -> tuple[int, ...]:
        """Vectors of pixels run on through the halo, so its cells count too, and give waste."""
        if self.by_rows:
            return 0, 0, 0, 1
        if self.across_pixels:
            return tuple(stride // self.p.size for stride in self.patch.strides[:4])
        return c_strides(self.box, 1)

    @cached_property
    def length(self) -> int:
        """Of a line."""
        return 1 + sum((n - 1) * step for n, step in zip(self.box, self.numbering, strict=True))

    def in_place(self, tensor: Tensor | None) -> Access | None:
        """How the tile reaches an operand of the output's shape where it is, if it can."""
        if tensor is None or tensor.element != self.p.element:
            return None
        axes = merge_axes(self.line, tensor.strides[:4]) or [(1, tensor.size)]
        pixels, pixel_stride = axes[-1]
        lane_stride = pixel_stride if self.across_pixels else tensor.strides.c
        usable = pixels == self.length and len(axes) == 1 and lane_stride == tensor.size
        return Access(tensor.strides, pixel_stride) if usable else None

    @cached_property
    def staged(self) -> bool:
        return self.in_place(self.p.out) is None

    @property
    def quantum(self) -> int:
        """A tile of one row is far quicker whole than in strips, and a stage has room for that."""
        tile = self.stencil.tile
        return tile.nr if self.across_pixels and self.staged and tile.mr == 1 else 1

    @cached_property
    def stage(self) -> tuple[Access, int]:
        """Its arrangement and its bytes."""
        size, filters = self.p.size, self.block_groups * self.nc
        length = round_up(self.length, self.quantum)
        n, d, h, w = (0, 0, length, 1) if self.by_rows else self.numbering
        pixels = length * (self.box[2] if self.by_rows else 1)
        pixel, channel = odd_lines(filters * size), size
        if self.across_pixels:
            pixel, channel = size, odd_lines(pixels * size)
        access = Access(Index(n * pixel, d * pixel, h * pixel, w * pixel, channel), pixel)
        return access, max(pixels * pixel, filters * channel) * self.staged

    @property
    def patch_bytes(self) -> int:
        """With room for the last vector to run over."""
        return round_up(self.patch.nbytes + max(self.quantum * self.p.size, CACHE_LINE), ALIGNMENT)

    @cached_property
    def workspace(self) -> Workspace:
        p, nr = self.p, self.stencil.tile.nr
        form = (
            weights.rows_bytes(p) if self.across_pixels else weights.panels_bytes(self.panelled, nr)
        )
        return Workspace(round_up(self.patch_bytes + self.stage[1], ALIGNMENT), form)

    @property
    def panelled(self) -> Convolution:
        """The problem as the panels of weights see it."""
        if self.stencil.across == "groups":
            return self.p._replace(groups=1, filters=self.p.groups)
        return self.p

    @property
    def boxes(self) -> Index:
        return Index(*map(cdiv, (*self.p.space, self.p.filters), (*self.box, self.nc)))

    @property
    def tasks(self) -> int:
        return math.prod(self.boxes) * cdiv(self.p.groups, self.task_groups)

    def describe(self) -> dict[str, Any]:
        """What `explain` shows."""
        tile, groups = self.stencil.tile, self.block_groups
        blocks = {"mc": math.prod(self.box), "kc": groups * self.kc, "nc": groups * self.nc}
        return {"mr": tile.mr, "nr": tile.nr, **blocks, "lanes": self.stencil.across}


def _weights(s: Strategy, threads: int) -> tuple[weights.Form, tuple[int, int, int]]:
    """The weights' form, and its strides along k, filters and groups."""
    p, nr = s.p, s.stencil.tile.nr
    row = p.k * p.size
    if s.across_pixels:
        return weights.rows(p), (p.size, row, p.filters * row)
    group = row if s.stencil.across == "groups" else round_up(p.filters, nr) * row
    return weights.panels(s.panelled, nr, threads), (nr * p.size, row, group)


def _accesses(s: Strategy) -> dict[str, Access]:
    p, stage = s.p, s.stage[0]
    out = s.in_place(p.out) or Access(p.out.strides, 0, copier(p.element, p.out.element))
    residual = s.in_place(p.residual) or Access()
    if p.residual and (s.staged or not s.in_place(p.residual)):
        residual = Access(p.residual.strides, 0, copier(p.residual.element, p.element))
    x = Access(p.x.strides, 0, copier(p.x.element, p.element))
    return {"x": x, "out": out, "residual": residual, "stage": stage}


def bind(s: Strategy, threads: int) -> Launch:
    """A function of (x, weight, bias, residual, out)."""
    p, (form, strides) = s.p, _weights(s, threads)
    pixels = pixel_offsets(s.patch, (1, 1, 1, 1) if s.across_pixels else s.line)
    tables = np.concatenate([pixels, tap_offsets(s.patch, p, s.kc)])
    relu, activation = activation_code(p.activation, p.element)
    nest = Nest(
        extents=index_of(p.space, p.filters),
        box=index_of(s.box, s.nc),
        boxes=s.boxes,
        groups=p.groups,
        task_groups=s.task_groups,
        block_groups=s.block_groups,
        channels=p.channels,
        kc=s.kc,
        taps=p.taps,
        by_rows=s.by_rows,
        numbering=index_of(s.numbering, 0),
        quantum=s.quantum,
        patch=s.patch,
        # Wasted lanes read cells that nothing fills, and a subnormal there would slow them down.
        cleared=s.patch_bytes * (s.across_pixels and s.staged),
        stage_offset=s.patch_bytes,
        bias_stride=p.size if p.bias else 0,
        weights=strides,
        taps_offset=pixels.nbytes,
        convolve=s.routine.address(s.stencil),
        relu=relu,
        activation=activation,
        **_accesses(s),
    )
    run = run_nest.bind(nest, ["uint8"] * 6, threads, Workspace(s.workspace.per_thread))
    return weights.with_form(p, functools.partial(run, tables), form)
