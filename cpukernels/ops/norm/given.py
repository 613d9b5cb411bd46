"""The kernel of `batch_norm`, whose statistics are given: it has only the pass that writes."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.ops.reduce.blocks import State, plane
from cpukernels.ops.reduce.rows import Method, Rows
from cpukernels.ops.reduce.strategy import best_strategy
from cpukernels.ops.reduce.sweep import Spans
from cpukernels.ops.reduce.table import walk_for
from cpukernels.ops.reduce.walk import Call, Walk, segment_task, shared_state
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    ELEMENTS,
    Span,
    advance,
    bitcast,
    cast,
    maximum,
    minimum,
    select,
    span_at,
    sqrt,
    traced,
    when,
)


@dataclass(frozen=True)
class Channels(Rows):
    """A problem that comes with a mean, a variance, a weight and a bias for each row."""

    given_elements: tuple[str, ...] = ()  # empty for one that is absent
    given_strides: tuple[int, ...] = ()


class _Parameters(NamedTuple):
    walk: Walk
    work: Any  # `Static`, as is the next
    elements: Any
    strides: tuple[int, ...]
    channels: int


@traced
def _set_coefficients(p: _Parameters, arrays: Any, channel: int, state: State, row: int) -> None:
    """Work out those of `STANDARDISED` in float64. What the centre lacks goes into the shift."""
    mean, variance, weight, bias = (
        cast(advance(span, channel * stride)[0] if element else default, "float64")
        for span, element, stride, default in zip(
            arrays, p.elements, p.strides, (0, 0, 1, 0), strict=True
        )
    )
    gain = weight / sqrt(variance + p.walk.terms.eps)
    smallest, largest = float(np.finfo(p.work).smallest_normal), float(np.finfo(p.work).max)

    def keep(*coefficients: Any) -> None:
        for number, coefficient in enumerate(coefficients):
            plane(state, number, p.work)[row] = coefficient

    centre = cast(cast(mean, p.work), "float64")
    keep(1.0, centre, gain, bias - (mean - centre) * gain)
    # If the gain or `x - centre` may be out of range, the gain's exponent is applied first.
    with when((abs(gain) < smallest) | (abs(gain) + abs(mean) > 2.0**100)):
        centre = cast(cast(minimum(maximum(mean, -largest), largest), p.work), "float64")
        shift = select(abs(gain) < math.inf, bias - (mean - centre) * gain, bias)
        wanted = select(gain == 0, 0.5, maximum(abs(gain), smallest))
        most = largest / 2 / maximum(abs(centre), 1.0)
        scale = bitcast(bitcast(minimum(wanted, most), "int64") & (0x7FF << 52), "float64")
        keep(scale, centre * scale, gain / scale, shift)


@kernel
def normalise_channels(
    team: Team,
    p: _Parameters,
    table: Span,
    x: Span,
    mean: Span,
    var: Span,
    weight: Span,
    bias: Span,
    out: Span,
) -> None:
    """Each channel is a row. Its coefficients are worked out once, for all of its segments."""
    walk, call = p.walk, Call(table, Spans(x, out, span_at(0), span_at(0)), shared_workspace(team))
    for tile in range(walk.tiles):
        state, first = shared_state(walk, call, tile, 0, call.shared), tile * walk.width
        for channel in range(first, minimum(first + walk.width, p.channels)):
            _set_coefficients(p, (mean, var, weight, bias), channel, state, channel - first)
    parallel(team, walk.tiles * walk.segments, segment_task, (walk, call, 1))


def given(method: Method, p: Channels, settings: Settings) -> Schedule:
    """The schedule for vectors that run this way."""
    strategy = best_strategy(p, method, settings)
    workspace = Workspace(strategy.private_bytes, strategy.shared_bytes)

    def bind(threads: int) -> Launch:
        walk, table = walk_for(strategy, strategy.width, 1, split=True)
        work, elements = ELEMENTS[p.elements.out].register, p.given_elements
        parameters = _Parameters(walk, Static(work), Static(elements), p.given_strides, p.rows)
        spans = "uint8", "uint8", *(each or "uint8" for each in elements), "uint8"
        return functools.partial(
            normalise_channels.bind(parameters, spans, threads, workspace), table
        )

    tasks = strategy.tiles(strategy.width) * strategy.segments
    return Schedule(strategy.cost, bind, workspace, tasks, strategy.layout)
