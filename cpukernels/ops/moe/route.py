"""The kernel of `moe_route`: each token's best experts and their gates, from one short row.

The softmax keeps the order of the logits, so the experts are chosen from the logits themselves and
only the chosen ones are turned into probabilities.
"""

from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.tasks import parallel_range
from cpukernels.ops.move.contiguous import Contiguous, copied_bytes, through_copies
from cpukernels.runtime.arrays import Result
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    ELEMENTS,
    Span,
    Vector,
    bitcast,
    cast,
    cdiv,
    first,
    inline,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    round_up,
    select,
    size_of,
    splat,
    store,
    traced,
    view,
)
from cpukernels.simd.compress import lowest_bit, mask_bits
from cpukernels.simd.maths import exp

_TOKENS = 64  # the fewest in a task


class Row(NamedTuple):
    """The arithmetic, fixed at compile time. A key is an integer that orders as its logit does."""

    element: str
    lanes: int

    @property
    def key(self) -> str:
        return f"int{8 * size_of(self.element)}"

    @property
    def highest(self) -> int:
        """The key of NaN. Its negative marks a lane that is not to be chosen."""
        return int(np.iinfo(self.key).max)


class RouteParameters(NamedTuple):
    """The `k` best of `experts` for each token."""

    row: Static[Row]
    tokens: int
    experts: int
    k: int
    normalize: int
    chosen_offset: int  # of the chosen logits in the workspace, which begins with the keys


@kernel
def route_tokens(team: Team, p: RouteParameters, x: Span, gates: Span, experts: Span) -> None:
    """Route every token. All three arrays are C-contiguous."""
    parallel_range(team, p.tokens, _task, (p, x, gates, experts), _TOKENS)


@inline
def _task(
    start: int, stop: int, workspace: Span, p: RouteParameters, x: Span, gates: Span, experts: Span
) -> None:
    row, k = p.row, p.k
    keys, chosen = view(workspace, row.key), view(workspace + p.chosen_offset, row.element)
    for token in range(start, stop):
        logits = x + token * p.experts
        for j in range(0, p.experts, row.lanes):
            store(keys, j, _keys(row, logits, j, p.experts - j))
        for place in range(k):
            best = _take_best(row, keys, p.experts)
            experts[token * k + place], chosen[place] = best, logits[best]
        if p.normalize:
            scale = 1 / _total(row, chosen, k, chosen[0])
        else:
            scale = 1 / _total(row, logits, p.experts, chosen[0])
        for j in range(0, k, row.lanes):
            store(gates + token * k, j, _weights(row, chosen, j, k - j, chosen[0]) * scale, k - j)


@traced
def _keys(row: Row, logits: Span, j: int, live: int) -> Any:
    x = load(logits, j, live, lanes=row.lanes) + 0.0  # so that -0.0 ties with 0.0
    bits = bitcast(x, row.key)
    keys = select(x != x, row.highest, select(bits < 0, bits ^ row.highest, bits))
    return select(first(live, row.lanes), keys, -row.highest)


@inline
def _take_best(row: Row, keys: Span, experts: int) -> int:
    """Find the first place that holds the largest key, and strike that key out."""
    maxima = load(keys, lanes=row.lanes)
    for j in range(row.lanes, experts, row.lanes):
        maxima = maximum(maxima, load(keys, j, lanes=row.lanes))
    largest, j = reduce_max(maxima), 0
    while not mask_bits(load(keys, j, lanes=row.lanes) == largest):
        j += row.lanes
    best = j + lowest_bit(mask_bits(load(keys, j, lanes=row.lanes) == largest))
    keys[best] = -row.highest
    return best


@traced
def _weights(row: Row, logits: Span, j: int, live: int, largest: Any) -> Vector:
    weights = exp(load(logits, j, live, lanes=row.lanes) - largest)
    return cast(select(first(live, row.lanes), weights, 0.0), "float64")


@inline
def _total(row: Row, logits: Span, count: int, largest: Any) -> Any:
    totals = splat(0, "float64", row.lanes)
    for j in range(0, count, row.lanes):
        totals += _weights(row, logits, j, count - j, largest)
    return reduce_sum(totals)


class Routing(NamedTuple):
    """A call of `moe_route`."""

    results: tuple[Result, ...]
    copy: Contiguous | None  # of the logits
    tokens: int
    experts: int
    k: int
    normalize: bool
    exotic: bool = False

    @property
    def flops(self) -> int:
        return self.tokens * self.experts * self.k

    @property
    def bytes(self) -> int:
        size = self.results[0].dtype.itemsize
        return self.tokens * (self.experts * size + self.k * (size + 8))


def schedule_route(lanes: int, p: Routing, _: Settings) -> Schedule:
    """Plan `moe_route` on vectors of so many logits."""
    element = p.results[0].dtype.name
    row = Row(ELEMENTS[element].register, lanes)
    keys_bytes = round_up(p.experts, lanes) * size_of(row.element)
    workspace = Workspace(2 * keys_bytes, copied_bytes([p.copy]))

    def bind(threads: int) -> Launch:
        parameters = RouteParameters(Static(row), p.tokens, p.experts, p.k, p.normalize, keys_bytes)
        elements = element, element, "int64"
        launch = route_tokens.bind(parameters, elements, threads, Workspace(workspace.per_thread))
        return through_copies(launch, [p.copy], threads)

    cost = p.tokens * (100 + p.k * (30 + 3 * p.experts / lanes))
    return Schedule(cost, bind, workspace, cdiv(p.tokens, _TOKENS), {"lanes": lanes})
