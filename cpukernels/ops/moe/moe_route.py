"""`moe_route`: each token's best experts and their weights, in one pass over a short row.

The softmax keeps the order of the logits, so the experts are chosen from the logits themselves and
only the chosen ones are turned into probabilities.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.runtime.arrays import Array, Result, element_of, result_for
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.options import flag, whole_number
from cpukernels.runtime.tasks import Team, parallel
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
    minimum,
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

MOST_CHOSEN = 1024  # each costs a pass over the row; `topk` serves more
_LANES = 16  # on any CPU, so that a sum's order does not depend on the vector width
_TOKENS = 64  # in a task


class Routing(NamedTuple):
    """The `k` best of `experts` for each token."""

    results: tuple[Result, ...]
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


class _Job(NamedTuple):
    row: Any  # a `Static` `Row`
    tokens: int
    experts: int
    k: int
    normalize: int
    chosen_offset: int  # of the chosen logits in the workspace, which begins with the keys


@traced
def _keys(row: Row, logits: Span, j: int, live: int) -> Any:
    x = load(logits, j, live, lanes=row.lanes) + 0.0  # so that -0.0 ties with 0.0
    bits = bitcast(x, row.key)
    keys = select(x != x, row.highest, select(bits < 0, bits ^ row.highest, bits))
    return select(first(live, row.lanes), keys, -row.highest)


@inline
def _take_best(row: Row, keys: Span, experts: int) -> int:
    """The first place that holds the largest key, which is then struck out."""
    peaks = load(keys, lanes=row.lanes)
    for j in range(row.lanes, experts, row.lanes):
        peaks = maximum(peaks, load(keys, j, lanes=row.lanes))
    peak, j = reduce_max(peaks), 0
    while not mask_bits(load(keys, j, lanes=row.lanes) == peak):
        j += row.lanes
    best = j + lowest_bit(mask_bits(load(keys, j, lanes=row.lanes) == peak))
    keys[best] = -row.highest
    return best


@traced
def _weights(row: Row, logits: Span, j: int, live: int, peak: Any) -> Vector:
    weights = exp(load(logits, j, live, lanes=row.lanes) - peak)
    return cast(select(first(live, row.lanes), weights, 0.0), "float64")


@inline
def _total(row: Row, logits: Span, count: int, peak: Any) -> Any:
    totals = splat(0, "float64", row.lanes)
    for j in range(0, count, row.lanes):
        totals += _weights(row, logits, j, count - j, peak)
    return reduce_sum(totals)


@inline
def _task(task: int, workspace: Span, job: _Job, x: Span, gates: Span, experts: Span) -> None:
    row, k = job.row, job.k
    keys, chosen = view(workspace, row.key), view(workspace + job.chosen_offset, row.element)
    for token in range(task * _TOKENS, minimum((task + 1) * _TOKENS, job.tokens)):
        logits = x + token * job.experts
        for j in range(0, job.experts, row.lanes):
            store(keys, j, _keys(row, logits, j, job.experts - j))
        for place in range(k):
            best = _take_best(row, keys, job.experts)
            experts[token * k + place], chosen[place] = best, logits[best]
        peak = chosen[0]
        total = (
            _total(row, chosen, k, peak)
            if job.normalize
            else _total(row, logits, job.experts, peak)
        )
        for j in range(0, k, row.lanes):
            store(gates + token * k, j, _weights(row, chosen, j, k - j, peak) * (1 / total), k - j)


@kernel
def route_tokens(team: Team, job: _Job, x: Span, gates: Span, experts: Span) -> None:
    """All three arrays are C-contiguous."""
    parallel(team, (job.tokens + _TOKENS - 1) // _TOKENS, _task, (job, x, gates, experts))


def _schedule(lanes: int, p: Routing, _: Settings) -> Schedule:
    dtype = p.results[0].dtype
    row = Row(ELEMENTS[dtype.name].register, lanes)
    keys_bytes = round_up(p.experts, lanes) * size_of(row.element)
    workspace = Workspace(2 * keys_bytes)

    def bind(threads: int) -> Launch:
        job = _Job(Static(row), p.tokens, p.experts, p.k, p.normalize, keys_bytes)
        run = route_tokens.bind(job, (dtype.name, dtype.name, "int64"), threads, workspace)
        return lambda logits, *results: run(np.ascontiguousarray(logits, dtype), *results)

    cost = p.tokens * (100 + p.k * (30 + 3 * p.experts / lanes)) + 1 / lanes
    return Schedule(cost, bind, workspace, cdiv(p.tokens, _TOKENS), {"lanes": lanes})


def _analyse(logits: Array, _: None, k: int, normalize: bool) -> Routing:
    element = element_of(logits.dtype)
    if element is None:
        raise TypeError(f"moe_route: logits has dtype {logits.dtype}, expected a real float")
    if not logits.ndim:
        raise ValueError("moe_route: logits has shape (), expected (..., experts)")
    *lead, experts = logits.shape
    if not 1 <= k <= min(experts, MOST_CHOSEN):
        expected = f"from 1 to the {experts} experts, and at most {MOST_CHOSEN}"
        raise ValueError(f"moe_route: k must be {expected}, got {k}")
    dtypes = logits.dtype if ELEMENTS[element].kind == "f" else np.dtype("f8"), np.dtype("i8")
    results = tuple(result_for("moe_route", (*lead, k), each) for each in dtypes)
    return Routing(results, math.prod(lead), experts, k, normalize)


MOE_ROUTE = Family(
    "moe_route",
    _analyse,
    Algorithm("lanes", partial(_schedule, _LANES)),
    Algorithm("naive", partial(_schedule, 1), reproducible=False),
    any_strides=True,
)


@MOE_ROUTE.operator
def moe_route(
    logits: ArrayLike, k: int, *, normalize: bool = True, algo: str | None = None
) -> tuple[Array, Array]:
    """The softmax of a router's logits, cut down to each token's `k` best experts.

    Parameters
    ----------
    logits : array_like
        (..., experts).
    k : int
        At most 1024.
    normalize : bool
        Whether to scale a token's gates so that they add up to 1.
    algo : str, optional
        One of `algorithms(moe_route)`, in place of the cheapest.

    Returns
    -------
    gates : ndarray
        (..., k), of the logits' float type.
    experts : ndarray of int64
        (..., k), best first. Of equal logits the lower index comes first.

    Notes
    -----
    A logit of `-inf` gives a gate of 0. NaN counts as the largest, and makes a token's gates NaN.

    Examples
    --------
    >>> ck.moe_route(np.log([[1.0, 4.0, 2.0, 6.0]]), 2)
    (array([[0.6, 0.4]]), array([[3, 1]]))
    """
    options = whole_number("moe_route", "k", k), flag("moe_route", "normalize", normalize)
    return MOE_ROUTE.run((logits,), options, None, algo, (logits, k, normalize))
