"""`naive`: one query at a time, in ordinary loops left to the compiler."""

from cpukernels.loops.matrix import at
from cpukernels.ops.attention.step import (
    MASS,
    PEAK,
    Rows,
    Step,
    attend,
    capped,
    higher,
    masked,
    raised,
    row_of,
    visible,
    weight,
)
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.simd import Span, cast, inline


@inline(fastmath=("contract", "reassoc"))
def _dot(tile: Tile, query: Span, keys: Rows, j: int) -> float:
    """Only this may reassociate: elsewhere that would undo the rounding in `weight`."""
    total, key = cast(0, tile.element), row_of(keys, j, tile.element)
    for d in range(keys.width):
        total += query[d] * key[d]
    return total


@attend.routine(fastmath=("contract",))
def attend_naive(tile: Tile, step: Step) -> None:
    """The definition: scores, their maximum, and a weighted sum."""
    element, sight, width = tile.element, step.sight, step.values.width
    query, totals = at(step.queries, 0, 0, element), at(step.state, 0, 0, element)
    scores, statistics = at(step.scores, 0, 0, element), totals + width
    peak = statistics[PEAK]
    for j in range(step.length):
        score = _dot(tile, query, step.keys, j)
        score += _dot(tile, query + step.keys.width, step.rotary, j)
        score = capped(score, step.softcap) if step.softcap else score
        scores[j] = masked(sight, score, j, at(sight.mask, 0, j, element)[0])
        peak = higher(peak, scores[j])

    peak = raised(statistics[PEAK], peak)
    decay = weight(statistics[PEAK], peak)
    for d in range(width + 1):  # the mass too
        totals[d] *= decay
    statistics[PEAK] = peak
    for j in range(step.length):
        if visible(sight, j, at(sight.mask, 0, j, element)[0]):
            share, value = weight(scores[j], peak), row_of(step.values, j, element)
            statistics[MASS] += share
            for d in range(width):
                totals[d] += share * value[d]
