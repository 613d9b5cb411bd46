"""`conv_transpose2d`, as one ordinary convolution for each phase of its output.

Input i adds tap t to output `i * stride + t * dilation - before`. The outputs with one remainder
modulo the stride thus meet only some of the taps, and those in reverse order. With four taps
a, b, c, d and a stride of 2:

    output 2j        c * x[j - 1] + a * x[j]
    output 2j + 1    d * x[j - 1] + b * x[j]

No zeros are put between the inputs, and every algorithm of `conv2d` serves.
"""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.conv.arguments import naming_shapes, split_shape, state, tensor
from cpukernels.ops.conv.convolve import CONVOLUTIONS
from cpukernels.ops.conv.options import Padding, PerAxis, frozen, pad_pairs, per_axis, whole
from cpukernels.ops.conv.problem import Convolution, Slide
from cpukernels.ops.conv.weights import Form, keep_forms, remembered, unpacked
from cpukernels.ops.matmul.weights import Packed
from cpukernels.runtime.arrays import Array, Result, c_strides
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import cdiv

_OP = "conv_transpose2d"


class Phase(NamedTuple):
    """The outputs from `first` on, a stride apart along both axes, and the taps that reach them."""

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
    exotic: bool = False


def _phases_along(s: Slide) -> list[tuple[int, range, Slide]]:
    common, phases = math.gcd(s.stride, s.dilation), []
    for lowest in range(min(s.taps, s.stride // common)):
        first = (lowest * s.dilation - s.before) % s.stride
        taps = range(lowest, s.taps, s.stride // common)[::-1]
        outputs = cdiv(s.outputs - first, s.stride)
        before = (taps[0] * s.dilation - s.before - first) // s.stride
        slide = Slide(s.inputs, outputs, len(taps), 1, s.dilation // common, before)
        if outputs > 0:
            phases.append((first, taps, slide.simplified()))
    return phases


def _phase(p: Convolution, *axes: tuple[int, range, Slide]) -> Phase:
    first, taps, slides = zip(*axes, strict=True)
    shape = p.groups * p.filters, p.channels, *map(len, taps)
    weight = tensor(p.weight.element, shape, c_strides(shape, p.weight.size), 2, False)
    _, _, h, w, _ = strides = p.out.strides
    out = p.out._replace(
        strides=strides._replace(h=h * p.slides[2].stride, w=w * p.slides[3].stride)
    )
    return Phase(first, taps, p._replace(slides=(*p.slides[:2], *slides), weight=weight, out=out))


def _slides(space: Any, kernel: Any, stride: Any, padding: Any, extra: Any, dilation: Any) -> Any:
    steps = per_axis("stride", stride, 2), per_axis("dilation", dilation, 2)
    slides = [Slide(n, 0, *rest) for n, *rest in zip(space, kernel, *steps, strict=True)]
    pads = pad_pairs(padding, [each.span - each.stride for each in slides])
    extras = per_axis("output_padding", extra, 2, least=0)
    for axis, (s, (before, after), more) in enumerate(zip(slides, pads, extras, strict=True)):
        if more >= max(s.stride, s.dilation):
            raise ValueError(f"output_padding {extra} must be smaller than the stride or dilation")
        outputs = (s.inputs - 1) * s.stride + s.span - before - after + more
        if outputs < 1 or not s.inputs:
            raise ValueError(f"the input is empty, or padding {padding} leaves no output")
        slides[axis] = s._replace(outputs=outputs, before=before)
    return slides


def _analyse(x: Array, weight: Array, bias: Any, out: Any, *options: Any) -> Transposed:
    stride, padding, dilation, groups, channels_last, extra, packed = options
    with naming_shapes(_OP, x, weight):
        channels, space = split_shape(2, x, weight, groups, channels_last)
        if channels != len(weight):
            raise ValueError(f"x has {channels} channels, expected the weight's {len(weight)}")
        slides = _slides(space, weight.shape[2:], stride, padding, extra, dilation)
    arrays, filters = (x, weight, bias, None, out), groups * weight.shape[1]
    p = state(_OP, arrays, slides, filters, groups, channels_last, None, packed)
    phases = tuple(_phase(p, *axes) for axes in itertools.product(*map(_phases_along, slides)))
    has_gaps = sum(each.problem.pixels for each in phases) < p.pixels
    flops = 2 * x.size * weight.size // max(channels, 1)
    return Transposed(p.results, phases, has_gaps, p.channel_axis, flops, p.bytes)


def _phase_weight(phase: Phase) -> Form:
    """The weight of the phase's convolution, which has its output channels first."""
    p, (rows, columns) = phase.problem, (slice(each[0], None, each.step) for each in phase.taps)

    def build(weight: Array) -> Array:
        taps = weight[:, :, rows, columns]
        by_group = taps.reshape(p.groups, p.channels, *taps.shape[1:]).swapaxes(1, 2)
        own = by_group.copy().reshape(p.groups * p.filters, p.channels, *taps.shape[2:])
        return keep_forms(own) if p.packed else own

    return remembered(phase.taps, build, p.packed)


def _bind(t: Transposed, schedules: dict[Convolution, Schedule], threads: int) -> Launch:
    launches = {problem: each.bind(threads) for problem, each in schedules.items()}
    after = (slice(None),) * (t.channel_axis == -1)
    steps: list[tuple[Launch, Form, Any]] = [
        (
            launches[each.problem],
            _phase_weight(each),
            (..., *(slice(i, None) for i in each.first), *after),
        )
        for each in t.phases
    ]

    def launch(x: Array, weight: Array, bias: Any, out: Array) -> None:
        if t.has_gaps:
            np.moveaxis(out, t.channel_axis, -1)[...] = 0 if bias is None else bias
        for run, form, corner in steps:
            run(x, form(weight), bias, None, out[corner])

    return launch


def _by_phase(algorithm: Algorithm[Convolution]) -> Algorithm[Transposed]:
    def legal(t: Transposed) -> str | None:
        reasons = (algorithm.legal(each.problem) for each in t.phases)
        return next((f"in a phase of the output, {reason}" for reason in reasons if reason), None)

    def schedule(t: Transposed, settings: Settings) -> Schedule:
        problems = [each.problem for each in t.phases]
        copy = max((0 if p.packed else p.weights * p.weight.size for p in problems), default=0)
        if settings.workspace_limit is not None:
            settings = replace(settings, workspace_limit=max(settings.workspace_limit - copy, 0))
        parts = {p: algorithm.schedule(p, settings) for p in dict.fromkeys(problems)}
        needs = [Workspace(), *(each.workspace for each in parts.values())]
        per_thread, shared = map(max, zip(*needs, strict=True))
        return Schedule(
            sum(parts[p].cost for p in problems),
            functools.partial(_bind, t, parts),
            Workspace(per_thread, shared + copy),
            max((each.tasks for each in parts.values()), default=1),
            parts[problems[0]].layout if problems else {},
        )

    return Algorithm(algorithm.name, schedule, legal, algorithm.reproducible)


TRANSPOSED = Family(_OP, _analyse, *map(_by_phase, CONVOLUTIONS), optional=(2,), any_strides=True)


@TRANSPOSED.operator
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
    array, count, packed = unpacked(_OP, weight, groups)
    options = frozen(_OP, stride, padding, dilation, count, channels_last)
    extra = whole(_OP, "output_padding", output_padding, 1)
    return TRANSPOSED.run(
        (x, array, bias),
        (*options, extra, packed),
        out,
        algo,
        (x, weight, bias, stride, padding, output_padding, dilation, groups, channels_last),
    )
