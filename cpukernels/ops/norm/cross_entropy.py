"""`cross_entropy`, from the kernel to the public function.

A row is read from memory once, in blocks that stay in L1: first for the block's peak, and then for
its exponentials. As in `log_softmax`, the terms that tie with the peak are counted apart, so that a
loss far below `eps` keeps its digits.
"""

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.cost import fetch_cycles
from cpukernels.dispatch.family import Family
from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop, once_if
from cpukernels.loops.axes import axes_table, locate, merge_axes
from cpukernels.loops.compensated import compensated_add
from cpukernels.loops.tasks import parallel_range
from cpukernels.loops.vectors import fold_vectors, prefetch_range, sum_vectors
from cpukernels.ops.move.steps import Placed, Steps, composed, placed
from cpukernels.ops.norm.naive import NAIVE_CROSS_ENTROPY, refuse_target
from cpukernels.runtime.arrays import Array, Result, result_for
from cpukernels.runtime.dtypes import float_element
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import STATUS, Launch, arguments
from cpukernels.runtime.options import real_number, remembered, whole_between
from cpukernels.runtime.tasks import Team
from cpukernels.simd import (
    ALL,
    ELEMENTS,
    Span,
    cast,
    first,
    inline,
    load,
    maximum,
    minimum,
    native_lanes,
    reduce_max,
    select,
    size_of,
    splat,
    stack,
    store,
    traced,
)
from cpukernels.simd.maths import exp_of_nonpositive, log1p

_OP = "cross_entropy"
_BLOCK = 2048  # classes
_TOGETHER = 8  # rows
_REDUCTIONS = "none", "sum", "mean"


class Parameters(NamedTuple):
    """A row has a logit for each class."""

    work: Static[str]
    rows: int
    classes: int
    ignored: int
    smoothing: float
    is_mean: int


@kernel
def cross_entropies(
    team: Team,
    p: Parameters,
    status: Span,
    axes: Span,
    logits: Span,
    targets: Span,
    losses: Span,
    kept: Span,
) -> None:
    """Write each row's loss, and after the last their sum or mean. A bad target is the status."""
    count, total, lost = 0, 0.0, 0.0
    for i in range(p.rows):
        if targets[i] != p.ignored and not 0 <= targets[i] < p.classes:
            status[0] = targets[i]
            return
        count += targets[i] != p.ignored
    parallel_range(team, p.rows, _task, (p, axes, logits, targets, losses, kept))
    for i in range(p.rows):
        total, lost = compensated_add(total, losses[i] + lost)
    losses[p.rows] = total * _reciprocal(count) if p.is_mean else total


@traced
def _reciprocal(count: int) -> Any:
    return 1 / cast(count, "float64")


@inline
def _task(
    start: int,
    stop: int,
    _: Span,
    p: Parameters,
    axes: Span,
    logits: Span,
    targets: Span,
    losses: Span,
    kept: Span,
) -> None:
    """Take some rows at a time, so that their logarithms share a vector."""
    rests = stack("float64", _TOGETHER)
    for top in range(start, stop, _TOGETHER):
        store(rests, 0, splat(0, "float64", _TOGETHER))
        for i in range(top, minimum(top + _TOGETHER, stop)):
            losses[i] = kept[2 * i] = 0
            if targets[i] != p.ignored:
                (row,) = locate(axes, 0, i, (logits,))
                peak, rest, gaps = _summarise(p, row)
                gap = peak - row[targets[i]]
                if p.smoothing:
                    gap = (1 - p.smoothing) * gap + p.smoothing * gaps / p.classes
                losses[i], kept[2 * i], rests[i - top] = gap, peak, rest
        store(rests, 0, log1p(load(rests, lanes=_TOGETHER)))
        for i in range(top, minimum(top + _TOGETHER, stop)):
            losses[i], kept[2 * i + 1] = losses[i] + rests[i - top], rests[i - top]


@traced
def _summarise(p: Any, row: Span) -> Any:
    """Give a row's peak, `sum(exp(x - peak)) - 1` and `sum(peak - x)`, in float64."""
    lanes = 2 * native_lanes(p.work)

    def add_block(start: Any, state: Any) -> Any:
        (old, rest, ties, gaps), length = state, minimum(p.classes - start, _BLOCK)

        def read(j: Any, live: Any) -> Any:
            return load(row + start, j, live, -math.inf, lanes=lanes)

        def higher(j: Any, live: Any, x: Any) -> Any:
            y = read(j, live)
            return select(y > x, y, x)  # a NaN shows through its exponential

        def add(j: Any, live: Any, sums: Any) -> Any:
            prefetch_range(row + (start + length + j), lanes * size_of(row.element), level=2)
            gap = read(j, live) - pivot
            term, below = exp_of_nonpositive(gap), sums[2] - gap
            below = below if live is ALL else select(first(live, lanes), below, sums[2])
            return (
                sums[0] + select(gap == 0, 0, term),
                select(gap == 0, sums[1] + 1, sums[1]),
                below,
            )

        highest = reduce_max(fold_vectors(length, lanes, higher, splat(-math.inf, p.work, lanes)))
        peak = maximum(old, cast(highest, "float64"))
        pivot, rise = (
            cast(select(peak == -math.inf, 0, peak), p.work),
            select(peak > old, peak - old, 0),
        )
        own = sum_vectors(length, p.work, 3, add)
        rest = once_if(
            (peak > old) & (start > 0), lambda x: (x + ties) * exp_of_nonpositive(-rise), rest
        )
        gaps += select(start > 0, rise * cast(start, "float64"), 0)
        return peak, rest + own[0], select(peak > old, 0, ties) + own[1], gaps + own[2]

    nothing = tuple(cast(x, "float64") for x in (-math.inf, 0, 0, 0))
    peak, rest, ties, gaps = loop(0, p.classes, _BLOCK, add_block, nothing, short=True)
    return peak, rest + (ties - 1), gaps


class CrossEntropy(NamedTuple):
    """A checked call. For a gradient, a second result keeps each row's peak and logarithm."""

    results: tuple[Result, ...]
    logits: Placed
    targets: Placed
    ignored: int
    smoothing: float
    reduction: str
    flops: int
    bytes: int
    exotic: bool = False


def _online(p: CrossEntropy, steps: Steps) -> None:
    logits, work = p.logits, np.dtype(ELEMENTS[p.logits.dtype.name].register)
    rows, classes, leading = p.targets.size, logits.shape[-1], range(p.targets.ndim)
    if classes > 1 and logits.strides[-1] != logits.itemsize:
        logits = steps.like(logits, [range(logits.ndim)])[1]
        steps.copy(p.logits, logits)
    targets, in_shape = steps.like(p.targets, [leading], np.dtype(np.int64))
    steps.copy(p.targets, in_shape)
    losses = steps.new((rows + 1,), np.dtype(np.float64))
    kept = placed(3, p.results[1]) if len(p.results) > 1 else steps.new((rows, 2), work)

    def bind(threads: int) -> Launch:
        options = p.ignored, p.smoothing, p.reduction == "mean"
        spans = "int64", "int64", logits.dtype.name, "int64", "float64", work.name
        run = cross_entropies.bind(
            Parameters(Static(work.name), rows, classes, *options), spans, threads
        )
        axes = axes_table(merge_axes(logits.shape[:-1], logits.strides[:-1]))
        return run.on(STATUS, axes, *arguments(4)).raising(partial(refuse_target, classes))

    cost = 200 * rows + 12 * logits.size / native_lanes(work.name) + fetch_cycles(p.bytes, p.bytes)
    steps.add("rows", Schedule(cost, bind, tasks=rows), logits, targets, losses, kept)
    each = losses.view(in_shape.axes) if p.reduction == "none" else losses.view((), 8 * rows)
    steps.copy(each, placed(2, p.results[0]))


def _analyse(logits: Array, targets: Array, out: Any, *options: Any) -> CrossEntropy:
    *how, reduction, keeps = options
    work = ELEMENTS[float_element(_OP, "logits", logits)].register
    if targets.dtype.kind not in "iu":
        raise TypeError(f"{_OP}: targets has dtype {targets.dtype}, expected the classes' indices")
    if not logits.ndim or targets.shape != logits.shape[:-1] or not logits.shape[-1]:
        shapes = f"logits has shape {logits.shape} and targets {targets.shape}"
        raise ValueError(
            f"{_OP}: {shapes}, expected (..., classes) and (...), with 1 class or more"
        )
    results = [result_for(_OP, targets.shape if reduction == "none" else (), logits.dtype, out)]
    results += [result_for(_OP, (*targets.shape, 2), np.dtype(work))] * keeps
    arrays, work_done = (placed(0, logits), placed(1, targets)), (4 * logits.size, logits.nbytes)
    return CrossEntropy(tuple(results), *arrays, how[0], how[1], reduction, *work_done)


CROSS_ENTROPY = Family(_OP, _analyse, Algorithm("online", composed(_online)), NAIVE_CROSS_ENTROPY)


@remembered
def checked_options(ignore_index: Any, label_smoothing: Any, reduction: Any) -> tuple[Any, ...]:
    """Check the keywords of `cross_entropy`."""
    smoothing = real_number(_OP, "label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{_OP}: label_smoothing must be from 0 to 1, got {smoothing}")
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"{_OP}: reduction must be one of {_REDUCTIONS}, got {reduction!r}")
    return (
        whole_between(_OP, "ignore_index", ignore_index, -(2**63), 2**63 - 1),
        smoothing,
        reduction,
    )


@CROSS_ENTROPY.operator
def cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    out: Array | None = None,
    algo: str | None = None,
) -> Any:
    """`-log_softmax(logits)` at each target, without storing any probability.

    Parameters
    ----------
    logits : array_like
        Floats, (..., classes). Unlike PyTorch's, the classes are on the last axis.
    targets : array_like of int
        (...), each from 0 to `classes - 1`, or `ignore_index`.
    ignore_index : int
        A row with this target is not read. Its loss is 0, and the mean does not count it.
    label_smoothing : float
        The share of the target's probability that is spread evenly over all classes.
    reduction : {"mean", "sum", "none"}
    out : ndarray, optional
        Where to put the result.
    algo : str, optional
        One of `algorithms(cross_entropy)`, in place of the cheapest.

    Returns
    -------
    scalar or ndarray
        Of the dtype of `logits`. With "none", it has the shape of `targets`.

    Raises
    ------
    IndexError
        If a target is out of range. A negative one does not count from the end.

    Notes
    -----
    A row's loss has the numerics of `log_softmax`, and the rows are added in float64. The mean of
    no rows is NaN.

    Examples
    --------
    >>> ck.cross_entropy([[0.0, 0.0], [9.0, -9.0]], [1, -100]).round(4)
    np.float64(0.6931)
    """
    options = checked_options(ignore_index, label_smoothing, reduction)
    given = logits, targets, ignore_index, label_smoothing, reduction
    return CROSS_ENTROPY.run((logits, targets), (*options, False), out, algo, given)
