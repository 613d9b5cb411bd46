"""The two algorithms that take each channel for a row: `batch_norm`'s, and `pooled`.

`batch_norm` is given its statistics, and so has only the pass that writes.

`pooled` is `group_norm` with the channels innermost. A group is then a few neighbouring channels,
too short for a vector. So each channel is reduced on its own, `across` all of them, and the states
of each group are merged at the end.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop
from cpukernels.loops.axes import Axis, axes_table
from cpukernels.loops.matrix import Matrix
from cpukernels.ops.reduce import driver
from cpukernels.ops.reduce.driver import FinishRows, Memory, ReduceParameters, Spans, State, Terms
from cpukernels.ops.reduce.fold import Ending, finish_vector, load_planes, plane, store_planes
from cpukernels.ops.reduce.plan import best_strategy, schedule
from cpukernels.ops.reduce.problem import Method, Rows
from cpukernels.ops.reduce.reducers import Reducer, Vectors
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.simd import (
    ALL,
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

_LARGEST_GROUP = 1024  # a band holds whole groups


class BatchNormParameters(NamedTuple):
    """The driver's parameters, and how the mean, variance, weight and bias lie."""

    rows: ReduceParameters
    work: Static[str]
    elements: Static[tuple[str, ...]]
    strides: tuple[int, ...]
    channels: int


@kernel
def normalise_channels(
    team: Team,
    p: BatchNormParameters,
    kept: Span,
    axes: Span,
    x: Span,
    mean: Span,
    var: Span,
    weight: Span,
    bias: Span,
    out: Span,
) -> None:
    """Work out each channel's coefficients once, and then write all segments in parallel."""
    arrays, width = Spans(x, out, span_at(0), span_at(0)), p.rows.width
    m = Memory(kept, axes, axes, arrays, shared_workspace(team))
    for band in range(p.rows.bands):
        state = driver.shared_state(p.rows, m, band, 0, m.shared)
        for row in range(minimum(width, p.channels - band * width)):
            _set_coefficients(p, (mean, var, weight, bias), band * width + row, state, row)
    parallel(team, p.rows.bands * p.rows.segments, driver.visit_segment, (p.rows, m, 1))


@traced
def _set_coefficients(p: Any, arrays: Any, channel: int, state: State, row: int) -> None:
    """Work out those of `STANDARDISED` in float64. What the centre lacks goes into the shift."""
    mean, variance, weight, bias = (
        cast(advance(span, channel * stride)[0] if element else default, "float64")
        for span, element, stride, default in zip(
            arrays, p.elements, p.strides, (0, 0, 1, 0), strict=True
        )
    )
    gain = weight / sqrt(variance + p.rows.terms.eps)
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
        # Beside a huge centre the scale is below 1. Each x is then the centre, or overflows anyway.
        rest = gain / scale
        rest = select(abs(gain) <= largest, minimum(maximum(rest, -largest), largest), rest)
        keep(scale, centre * scale, rest, shift)


@FinishRows.routine()
def keep_group_coefficients(
    how: Ending, rows: int, state: State, terms: Terms, _: Matrix, again: Span
) -> None:
    """Give each channel the merged state of its group, and replace that by its coefficients."""
    for start in range(0, rows, terms.group):
        _pool(how.reducer, state, start, terms)
    for row in range(0, rows, how.reducer.lanes):
        store_planes(state, row, finish_vector(how, state, row, rows - row, terms, again))


@traced
def _pool(reducer: Reducer, state: State, start: int, terms: Terms) -> None:
    def cell(i: Any) -> Vectors:
        return load_planes(state, reducer.planes, start + i, 1, ALL)

    group, count = terms.group, cast(terms.length / terms.group, "int64")
    total = loop(1, group, 1, lambda i, x: reducer.merge(x, i * count, cell(i), count), cell(0))
    loop(0, group, 1, lambda i, _: store_planes(state, start + i, total), None)


def given(method: Method, p: Rows, settings: Settings) -> Schedule:
    """Plan `batch_norm` with vectors that run this way."""
    s = best_strategy(p, method, settings)

    def bind(threads: int) -> Launch:
        (elements, strides), work = zip(*p.given, strict=True), ELEMENTS[p.elements.out].register
        rows = s.parameters(s.width, split=True)
        parameters = BatchNormParameters(rows, Static(work), Static(elements), strides, p.rows)
        spans = "int64", "uint8", "uint8", *(each or "uint8" for each in elements), "uint8"
        launch = normalise_channels.bind(parameters, spans, threads, s.workspace)
        return launch.on(axes_table(s.kept), axes_table(s.passes[0].axes), *arguments(6))

    return Schedule(s.cost, bind, s.workspace, s.bands(s.width) * s.segments, s.layout)


def groups_are_small(p: Rows) -> str | None:
    """`pooled` is legal if a band can hold a whole group."""
    if not 1 <= p.reduced[0].extent <= _LARGEST_GROUP:
        return f"a group must have 1 to {_LARGEST_GROUP} channels"
    return None


def pooled(p: Rows, settings: Settings) -> Schedule:
    """Plan `pooled`. The last kept axis counts the groups, and the first reduced their channels."""
    (*samples, groups), (members, *space) = p.kept, p.reduced
    channels = Axis(groups.extent * members.extent, members.strides)
    each = replace(p, kept=(*samples, channels), reduced=tuple(space), group=members.extent)
    planned = schedule("across", replace(each, finish=keep_group_coefficients), settings)
    planned.cost += 20 * each.rows
    return planned
