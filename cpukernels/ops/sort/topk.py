"""`topk`: an algorithm finds the positions, and the values are then picked from the input."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.matrix import at
from cpukernels.ops.sort.rows import (
    Buffer,
    Rows,
    Walk,
    batches_of,
    bind_rows,
    locate,
    nothing_to_do,
    walk,
)
from cpukernels.ops.sort.schedule import BITONIC, NAIVE, QUICKSORT, SAMPLESORT
from cpukernels.ops.sort.tags import check_positions
from cpukernels.ops.sort.threshold import select, threshold
from cpukernels.runtime.arrays import Array, element_of, result_for
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.options import checked_axis, flag, whole_number
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, address_of, inline, view

_PICKS_PER_THREAD = 10_000


class Picks(NamedTuple):
    """The rows, and the unsigned type that their elements are copied as."""

    walk: Walk
    k: int
    bits: Any  # a `Static` name


@inline
def _pick_batches(
    task: int, _: Span, picks: Picks, axes: Span, x: Span, values: Span, indices: Span
) -> None:
    start, stop = batches_of(picks.walk, task)
    for number in range(start, stop):
        rows, source, chosen = locate(picks.walk, number, axes, x, indices)
        for row in range(rows):
            for i in range(picks.k):
                index = at(chosen, row, i, "int64")
                place = (address_of(index) - address_of(indices)) >> 3
                view(values, picks.bits)[place] = at(source, row, index[0], picks.bits)[0]


@kernel
def pick(team: Team, picks: Picks, axes: Span, x: Span, values: Span, indices: Span) -> None:
    """`values` and `indices` are C-contiguous, so an element has the same place in both."""
    parallel(team, picks.walk.tasks, _pick_batches, (picks, axes, x, values, indices))


def bind_pick(p: Rows, threads: int) -> Launch:
    """A launch that takes the input, the values to write, and their indices."""
    threads = min(threads, p.count * p.kept // _PICKS_PER_THREAD + 1)
    bits = Static(f"uint{8 * p.dtype.itemsize}")
    picks = Picks(walk(p, 16, threads, Buffer()), p.kept, bits)
    return bind_rows(p, pick, picks, 3, threads, Workspace())


def _with_values(finding: Algorithm[Rows]) -> Algorithm[Rows]:
    def schedule(p: Rows, settings: Settings) -> Schedule:
        positions = finding.schedule(p, settings)

        def bind(threads: int) -> Launch:
            find, copy = positions.bind(threads), bind_pick(p, threads)

            def launch(x: Array, values: Array, indices: Array) -> None:
                find(x, indices)
                copy(x, values, indices)

            return launch

        return replace(positions, bind=bind if p.count * p.kept else lambda _: nothing_to_do)

    return replace(finding, schedule=schedule)


def best_of_rows(op: str, x: Array, k: int, axis: int, largest: bool) -> Rows:
    """The problem of `topk`."""
    if not element_of(x.dtype):
        raise TypeError(f"{op}: x has dtype {x.dtype}, expected a real float, integer or bool")
    axis = checked_axis(op, axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"{op}: k is {k}, expected 0 to the axis's length of {x.shape[axis]}")
    check_positions(op, x, axis)
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    results = result_for(op, shape, x.dtype), result_for(op, shape, np.dtype(np.int64))
    described = x.shape, x.dtype, x.strides, results[1].strides
    return Rows(results, *described, axis, k, descending=largest, nan_first=largest, tagged=True)


def _analyse(x: Array, _out: None, k: int, axis: int, largest: bool) -> Rows:
    return best_of_rows("topk", x, k, axis, largest)


THRESHOLD = _with_values(Algorithm("threshold", threshold))
TOPK = Family(
    "topk",
    _analyse,
    *map(_with_values, (Algorithm("select", select), BITONIC, QUICKSORT, SAMPLESORT, NAIVE)),
    THRESHOLD,
    any_strides=True,
)


@TOPK.operator
def topk(
    x: ArrayLike, k: int, axis: int = -1, *, largest: bool = True, algo: str | None = None
) -> tuple[Array, Array]:
    """The k largest or smallest elements along an axis and their indices, the best first.

    Parameters
    ----------
    x : array_like
        Floats, integers or bools of any strides, with at most 2**32 elements along `axis`.
    k : int
        From 0 to the length of the axis.
    axis : int
    largest : bool
        False gives the smallest.
    algo : str, optional
        One of `algorithms(topk)`, in place of the cheapest.

    Returns
    -------
    values, indices : ndarray
        Of the shape of `x` with `k` along `axis`; of the dtype of `x`, and int64.

    Notes
    -----
    NaN counts as the largest value, and `-0.0` ties with `0.0`. The lower index wins a tie.

    Examples
    --------
    >>> ck.topk([3.0, 9.0, 3.0, 1.0], 2)
    (array([9., 3.]), array([1, 0]))
    """
    k, axis = whole_number("topk", "k", k), whole_number("topk", "axis", axis)
    return TOPK.run(
        (x,), (k, axis, flag("topk", "largest", largest)), None, algo, (x, k, axis, largest)
    )
