"""Panels: the queries that a step takes together, and their way in and out of the workspace.

A panel is some consecutive queries of one head or, if they are few, all the queries of several
heads that share a key head. Its matrices have one row for each, head after head.
"""

import math
from typing import Any, NamedTuple

from cpukernels.loops.compensated import compensated_add
from cpukernels.loops.copy import copy_block
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.ops.attention.operands import Heads, head_of, matrix_in
from cpukernels.ops.attention.parameters import Nest
from cpukernels.ops.attention.step import MASS, PEAK, weight
from cpukernels.simd import Span, inline, lanes, load, minimum, select, splat, store, traced


class Panel(NamedTuple):
    """The first head and query and how many of each, and its share of the workspace."""

    head: int
    heads: int
    query: int
    queries: int
    attend: int
    rows: int
    q: Matrix
    state: Matrix


@inline
def panel_at(nest: Nest, kv_head: int, first: int, slot: int, workspace: Span) -> Panel:
    """Of a task whose panels begin with the key head's `first`."""
    down, across = divmod(first + slot, nest.panels_across)
    head, query = across * nest.panel_heads, down * nest.panel_queries
    heads = minimum(nest.group - head, nest.panel_heads)
    queries = minimum(nest.queries - query, nest.panel_queries)
    attend, rows, q, state = nest.forms[0] if queries == nest.panel_queries else nest.forms[1]
    own = matrix_in(workspace, q, slot), matrix_in(workspace, state, slot)
    return Panel(kv_head * nest.group + head, heads, query, queries, attend, rows, own[0], own[1])


@inline
def copy_panel(
    routine: int, panel: Panel, columns: int, array: Heads, column: int, own: Matrix, inward: bool
) -> None:
    """Copy a panel's rows of `array`, from `column` on, into the matrix `own` or out of it."""
    runs, rows, row_stride = panel.heads, panel.queries, array.first.row_stride
    if rows == 1:  # the heads then form one matrix
        runs, rows, row_stride = 1, runs, array.head_stride
    for run in range(runs):
        start = at(head_of(array, panel.head + run), panel.query, column)
        far, near = Matrix(start, row_stride, array.first.column_stride), corner(own, run * rows, 0)
        source, target = (far, near) if inward else (near, far)
        copy_block(routine, rows, columns, source, target, 0)


@inline
def _clear(data: Span, count: int) -> None:
    for i in range(count):
        data[i] = 0


@inline
def _rescale(data: Span, count: int, factor: float) -> None:
    """Up to the end of the last vector."""
    for i in range(0, count, lanes(data)):
        store(data, i, load(data, i) * factor)


@inline
def begin(nest: Nest, panel: Panel, q: Heads) -> None:
    """Bring in the queries, scaled, and give them the state of having seen nothing."""
    flat, count = at(panel.q, 0, 0, nest.element), nest.forms[0].queries.size // nest.size
    if panel.heads * panel.queries < nest.forms[0].rows:  # stale rows might be subnormal, and slow
        _clear(flat, count)
    copy_panel(nest.copy_q, panel, nest.depth, q, 0, panel.q, True)
    if 2.0**-126 <= abs(nest.scale) <= 2.0**127:
        _rescale(flat, count, nest.scale)
    else:  # float32 cannot hold the scale, so multiply in float64
        for i in range(count):
            flat[i] *= nest.scale
    _reset(nest, panel.state, panel.rows)


@inline
def _reset(nest: Nest, state: Matrix, rows: int) -> None:
    _clear(at(state, 0, 0, nest.element), nest.forms[0].state.size // nest.size)
    for i in range(rows):
        at(state, i, nest.value_depth + PEAK, nest.element)[0] = -math.inf


@traced
def _carry_vector(sums: Span, grand: Span, decay: Any, last: bool) -> None:
    total, residual = compensated_add(decay * load(grand), load(sums))
    store(grand, 0, total)
    store(sums, 0, select(last, total, residual))


@inline
def carry(nest: Nest, panel: Panel, first: bool, last: bool) -> None:
    """Add a stretch's totals and mass to the grand totals, by compensated summation.

    The state keeps the residual, to which the next stretch adds. After the last, it gets the sum.
    """
    element, state, width = nest.element, panel.state, nest.value_depth
    grand = Matrix(state.data + nest.grand_totals, state.row_stride, state.column_stride)
    if first:
        _reset(nest, grand, panel.rows)
    transposed = state.row_stride < state.column_stride
    for i in range(0, panel.heads * panel.queries, lanes(element) if transposed else 1):
        old, new = at(grand, i, width + PEAK, element), at(state, i, width + PEAK, element)
        if transposed:
            decay = weight(load(old), load(new))
            for d in range(width + MASS + 1):
                _carry_vector(at(state, i, d, element), at(grand, i, d, element), decay, last)
            store(old, 0, load(new))
        else:
            decay, peak = weight(splat(old[0], element), splat(new[0], element)), new[0]
            for d in range(0, width + MASS + 1, lanes(element)):
                _carry_vector(at(state, i, d, element), at(grand, i, d, element), decay, last)
            old[0] = new[0] = peak  # the last vector may have run over them


@traced
def _reciprocal(mass: Any) -> Any:
    return select(mass == 0, 0, 1 / mass)  # a query that sees nothing gives zeros


@inline
def normalise(element: Any, state: Matrix, rows: int, width: int) -> None:
    """Divide the totals by the mass, along whichever axis is contiguous. This spoils the rest."""
    if state.row_stride < state.column_stride:
        for i in range(0, rows, lanes(element)):
            factor = _reciprocal(load(at(state, i, width + MASS, element)))
            for d in range(width):
                totals = at(state, i, d, element)
                store(totals, 0, load(totals) * factor)
    else:
        for i in range(rows):
            totals = at(state, i, 0, element)
            _rescale(totals, width, _reciprocal(totals[width + MASS]))


@traced
def _first_row(panel: Panel) -> Panel:
    return panel._replace(heads=1, queries=1)


@inline
def _hidden_from_all(element: Any, mask: Matrix, rows: int, j: int, hiding: float) -> bool:
    i = 0
    while i < rows and at(mask, i, j, element)[0] == hiding:
        i += 1
    return i == rows


@inline
def fetch_mask(
    nest: Nest, panel: Panel, mask: Heads, start: int, end: int, own: Matrix
) -> tuple[Matrix, int, int, bool]:
    """The panel's part of the mask, without the keys at either end that it hides altogether.

    Last comes whether the rest may change a score. Of a mask for padding, it does not.
    """
    same_heads = panel.heads == 1 or mask.head_stride == 0
    if same_heads and (panel.queries == 1 or mask.first.row_stride == 0):  # as for padding
        panel, own = _first_row(panel), Matrix(own.data, 0, nest.size)
    copy_panel(nest.copy_mask, panel, end - start, mask, start, own, True)
    rows, low, high = panel.heads * panel.queries, 0, end - start
    while low < high and _hidden_from_all(nest.element, own, rows, high - 1, nest.hiding):
        high -= 1
    while low < high and _hidden_from_all(nest.element, own, rows, low, nest.hiding):
        low += 1
    neutral, j = 1.0 if nest.hiding == 0 else 0.0, low
    while rows == 1 and j < high and at(own, 0, j, nest.element)[0] == neutral:
        j += 1
    return corner(own, 0, low), start + low, start + high, j < high
