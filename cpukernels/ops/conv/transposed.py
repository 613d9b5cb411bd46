"""Transposed convolutions, as one ordinary convolution for each phase of the output.

Input i adds tap t to output `i * stride + t * dilation - before`. The outputs with one remainder
modulo the stride thus meet only some of the taps, and those in reverse order. With four taps
a, b, c, d and a stride of 2:

    output 2j        c * x[j - 1] + a * x[j]
    output 2j + 1    d * x[j - 1] + b * x[j]

No zeros are put between the inputs, and every algorithm of `conv2d` serves. `col2im.py` has
the other way.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Hosted, Run, Schedule
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.window import Padding, PerAxis, WindowAxis, halves, paddings, sizes
from cpukernels.ops.conv.api import CONVOLUTIONS, frozen, naming_shapes, split_shape, state, unpack
from cpukernels.ops.conv.col2im import col2im, columns_fit
from cpukernels.ops.conv.problem import Convolution, index_of, tensor
from cpukernels.ops.conv.weights import keeping_forms, kept
from cpukernels.ops.matmul.weights import Packed
from cpukernels.ops.move.steps import composed, placed
from cpukernels.runtime.arrays import Array, Result, c_strides
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import cdiv


class Phase(NamedTuple):
    """The outputs from `first` on, a stride apart along each axis, and the taps that reach them."""

    first: tuple[int, ...]
    taps: tuple[range, ...]
    problem: Convolution


class Transposed(NamedTuple):
    """The phases that any tap reaches. The other outputs are just the bias."""

    results: tuple[Result, ...]
    phases: tuple[Phase, ...]
    has_gaps: bool
    channel_axis: int
    flops: int
    bytes: int
    whole: Convolution
    arrays: tuple[Any, ...]  # x, the weight, the bias and the result, for `col2im`
    exotic: bool = False


def _analyse(
    op: str, rank: int, x: Array, weight: Array, bias: Any, out: Any, *options: Any
) -> Transposed:
    stride, padding, dilation, groups, channels_last, extra, packed, finite = options
    with naming_shapes(op, x, weight):
        channels, space, taps = split_shape(op, rank, x, weight, groups, channels_last)
        if channels != len(weight):
            raise ValueError(f"x has {channels} channels, expected the weight's {len(weight)}")
        steps = sizes(op, "stride", stride, rank), sizes(op, "dilation", dilation, rank)
        ends = paddings(op, padding, rank), sizes(op, "output_padding", extra, rank, least=0)
        if any(more >= max(step) for more, *step in zip(ends[1], *steps, strict=True)):
            raise ValueError(f"output_padding {extra} must be smaller than the stride or dilation")
        axes = list(map(transposed_axis, space, taps, *steps, *ends))
        if any(axis.outputs < 1 or not axis.inputs for axis in axes):
            raise ValueError(f"the input is empty, or padding {padding} leaves no output")
    arrays, filters = (x, weight, bias, None, out), groups * weight.shape[1]
    p = state(op, arrays, axes, filters, groups, channels_last, None, packed, finite)
    phases = tuple(_phase(p, *each) for each in itertools.product(*map(_phases_along, axes)))
    has_gaps = sum(each.problem.pixels for each in phases) < p.pixels
    flops = 2 * x.size * weight.size // max(channels, 1)
    given = tuple(
        None if each is None else placed(i, each)
        for i, each in enumerate((x, weight, bias, *p.results))
    )
    return Transposed(p.results, phases, has_gaps, p.channel_axis, flops, p.bytes, p, given)


def transposed_axis(
    inputs: int, taps: int, stride: int, dilation: int, pads: Any, more: int
) -> WindowAxis:
    """Count the outputs along an axis. Here the window slides over them, not over the inputs."""
    overlap = (taps - 1) * dilation + 1 - stride  # of one window with the next
    same = halves(overlap) if overlap > 0 else (0, overlap)
    before, after = same if pads == "same" else pads
    outputs = inputs * stride + overlap - before - after + more
    return WindowAxis(inputs, outputs, taps, stride, dilation, before)


def _phases_along(a: WindowAxis) -> Iterator[tuple[int, range, WindowAxis]]:
    """Give each phase's first output, its taps, and its axis as an ordinary convolution's."""
    common = math.gcd(a.stride, a.dilation)
    for lowest in range(min(a.taps, a.stride // common)):
        first = (lowest * a.dilation - a.before) % a.stride
        taps = range(lowest, a.taps, a.stride // common)[::-1]
        outputs = cdiv(a.outputs - first, a.stride)
        before = (taps[0] * a.dilation - a.before - first) // a.stride
        axis = WindowAxis(a.inputs, outputs, len(taps), 1, a.dilation // common, before)
        if outputs > 0:
            yield first, taps, axis.simplified()


def _reads_in_place(p: Convolution) -> bool:
    """Whether a phase's weight can be a view. Groups would need one more axis."""
    return p.groups == 1 and not p.packed


def _phase(p: Convolution, *along: tuple[int, range, WindowAxis]) -> Phase:
    first, taps, axes = zip(*along, strict=True)
    shape = p.groups * p.filters, p.channels, *map(len, taps)
    weight = tensor(p.weight.element, shape, c_strides(shape, p.weight.size), len(axes), False)
    if _reads_in_place(p):
        n, *space, c = p.weight.strides
        flipped = (
            stride * each.step for stride, each in zip(space[-len(taps) :], taps, strict=True)
        )
        weight = tensor(p.weight.element, shape, (c, n, *flipped), len(axes), False)
    steps = (step * axis.stride for step, axis in zip(p.out.strides, p.axes, strict=False))
    out = p.out._replace(strides=index_of(steps, p.out.strides.c))
    axes = *p.axes[: -len(axes)], *axes
    return Phase(first, taps, p._replace(axes=axes, weight=weight, out=out))


def _phase_weight(weight: Array, taps: tuple[range, ...], groups: int, packed: bool) -> Array:
    """Give a phase's own weight, with its output channels first. See `_reads_in_place`."""
    part = weight[:, :, *(slice(each[0], None, each.step) for each in taps)]
    if groups == 1 and not packed:
        return part.swapaxes(0, 1)
    channels, filters, *kernel = part.shape
    by_group = part.reshape(groups, channels // groups, filters, *kernel).swapaxes(1, 2)
    own = by_group.copy().reshape(groups * filters, channels // groups, *kernel)
    return keeping_forms(own) if packed else own


def _bind(t: Transposed, schedules: list[Schedule], threads: int) -> Run:
    """Run the phases from Python, since `winograd` and packed weights need it anyway."""
    after = (slice(None),) * (t.channel_axis == -1)
    steps = []
    for (first, taps, p), schedule in zip(t.phases, schedules, strict=True):
        corner = ..., *(slice(operator.index(i), None) for i in first), *after
        steps.append((schedule.bind(threads), corner, taps, p.groups, p.packed))
    return Hosted(_run_phases, tuple(steps), t.has_gaps, t.channel_axis)


def _run_phases(steps: Any, has_gaps: bool, channel_axis: int, *arrays: Any) -> None:
    x, weight, bias, out = arrays
    if has_gaps:
        np.moveaxis(out, channel_axis, -1)[...] = 0 if bias is None else bias
    for convolve, corner, taps, groups, packed in steps:
        how = taps, groups, packed
        own = kept(weight, taps, _phase_weight, *how) if packed else _phase_weight(weight, *how)
        convolve(x, own, bias, None, out[corner])


def _by_phase(algorithm: Algorithm[Convolution]) -> Algorithm[Transposed]:
    def legal(t: Transposed) -> str | None:
        reasons = (algorithm.legal(each.problem) for each in t.phases)
        return next((f"in a phase of the output, {reason}" for reason in reasons if reason), None)

    def schedule(t: Transposed, settings: Settings) -> Schedule:
        problems = [each.problem for each in t.phases]
        copied = (p for p in problems if not (p.packed or _reads_in_place(p)))
        copy = max((p.weights * p.weight.size for p in copied), default=0)
        if settings.workspace_limit is not None:
            settings = replace(settings, workspace_limit=max(settings.workspace_limit - copy, 0))
        parts = [algorithm.schedule(p, settings) for p in problems]
        needs = [Workspace(), *(each.workspace for each in parts)]
        per_thread, shared = map(max, zip(*needs, strict=True))
        return Schedule(
            sum(each.cost for each in parts),
            functools.partial(_bind, t, parts),
            Workspace(per_thread, shared + copy),
            max((each.tasks for each in parts), default=1),
            parts[0].layout if parts else {},
        )

    row: Any = algorithm
    return replace(row, schedule=schedule, legal=legal)


_COL2IM = Algorithm("col2im", composed(col2im), columns_fit, reproducible=False)


def _family(rank: int) -> Family[Transposed]:
    op, table = f"conv_transpose{rank}d", map(_by_phase, CONVOLUTIONS)
    analyse = functools.partial(_analyse, op, rank)
    return Family(op, analyse, *table, _COL2IM, optional=(2,), any_strides=True)


TRANSPOSED1D, TRANSPOSED2D, TRANSPOSED3D = map(_family, (1, 2, 3))


def _run(family: Family[Transposed], *arguments: Any) -> Array:
    x, weight, bias, options, out, algo = arguments
    extra = frozen(family.op, "output_padding", options[2], 1)
    array, key = unpack(family.op, weight, options[:2] + options[3:], extra)
    return family.run((x, array, bias), key, out, algo, (x, weight, bias, *options))


@TRANSPOSED1D.operator
def conv_transpose1d(
    x: ArrayLike,
    weight: ArrayLike | Packed,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """The transpose of `conv1d`. The keywords and the numerics are those of `conv_transpose2d`.

    Parameters
    ----------
    x : array_like
        (N, C, L), or (N, L, C) with `channels_last`. N may be left out.
    weight : array_like or Packed
        (C, out_channels / groups, K).
    bias : array_like, optional
        (out_channels,).

    Returns
    -------
    ndarray
        (N, out_channels, L_out), or with the channels last.

    Examples
    --------
    >>> ck.conv_transpose1d([[1.0, 10.0]], [[[1.0, 2.0, 3.0]]], stride=2)
    array([[ 1.,  2., 13., 20., 30.]])
    """
    options = stride, padding, output_padding, dilation, groups, channels_last
    return _run(TRANSPOSED1D, x, weight, bias, options, out, algo)


@TRANSPOSED2D.operator
def conv_transpose2d(
    x: ArrayLike,
    weight: ArrayLike | Packed,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """The transpose of `conv2d`: each input adds a scaled copy of the kernel to the output.

    The other keywords and the numerics are those of `conv2d`.

    Parameters
    ----------
    x : array_like
        (N, C, H, W), or (N, H, W, C) with `channels_last`. N may be left out.
    weight : array_like or Packed
        (C, out_channels / groups, KH, KW).
    bias : array_like, optional
        (out_channels,).
    padding : as for `conv2d`
        What is cut from the output's edges. "same" leaves `n * stride` outputs.
    output_padding : int, or one for each axis
        Outputs added at the end; fewer than the stride or the dilation.

    Returns
    -------
    ndarray
        (N, out_channels, H_out, W_out), or with the channels last. An axis of n inputs gives
        `(n - 1) * stride + (k - 1) * dilation + 1 - before - after + output_padding` outputs.

    Examples
    --------
    >>> ck.conv_transpose2d([[[1.0, 2.0]]], np.ones((1, 1, 2, 2)), stride=2)
    array([[[1., 1., 2., 2.],
            [1., 1., 2., 2.]]])
    """
    options = stride, padding, output_padding, dilation, groups, channels_last
    return _run(TRANSPOSED2D, x, weight, bias, options, out, algo)


@TRANSPOSED3D.operator
def conv_transpose3d(
    x: ArrayLike,
    weight: ArrayLike | Packed,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: Array | None = None,
    algo: str | None = None,
) -> Array:
    """The transpose of `conv3d`. The keywords and the numerics are those of `conv_transpose2d`.

    Parameters
    ----------
    x : array_like
        (N, C, D, H, W), or (N, D, H, W, C) with `channels_last`. N may be left out.
    weight : array_like or Packed
        (C, out_channels / groups, KD, KH, KW).
    bias : array_like, optional
        (out_channels,).

    Returns
    -------
    ndarray
        (N, out_channels, D_out, H_out, W_out), or with the channels last.

    Examples
    --------
    >>> ck.conv_transpose3d(np.ones((1, 2, 4, 4, 4)), np.ones((2, 5, 2, 2, 2)), stride=2).shape
    (1, 5, 8, 8, 8)
    """
    options = stride, padding, output_padding, dilation, groups, channels_last
    return _run(TRANSPOSED3D, x, weight, bias, options, out, algo)
