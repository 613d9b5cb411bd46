"""`naive`: one query at a time, in ordinary loops left to the compiler."""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.attention.problem import Attention
from cpukernels.ops.attention.step import (
    MASS,
    PEAK,
    Rows,
    Step,
    attend,
    capped,
    higher,
    masked,
    row_of,
    visible,
    weight,
)
from cpukernels.ops.attention.strategy import Strategy, schedule
from cpukernels.ops.blocks.matrix import at
from cpukernels.ops.matmul.tile import Tile
from cpukernels.simd import Span, cast, inline

_KEY_BLOCK = 4096  # so long that it only bounds the workspace


@inline(
    fastmath=("contract", "reassoc")
)  # only here: `reassoc` would undo the rounding in `weight`
def _dot(tile: Tile, query: Span, keys: Rows, j: int) -> float:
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
        score = _dot(tile, query, step.keys, j) + _dot(
            tile, query + step.keys.width, step.rotary, j
        )
        score = capped(score, step.softcap) if step.softcap else score
        scores[j] = masked(sight, score, j, at(sight.mask, 0, j, element)[0])
        peak = higher(peak, scores[j])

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


def naive(p: Attention, settings: Settings) -> Schedule:
    """Every query reads all of its keys and values again."""
    tile = Tile(p.element, p.element, 1, 1, width=1)
    strategy = Strategy(
        p,
        attend_naive,
        tile,
        tile,
        panel_rows=1,
        panel_heads=1,
        panel_queries=1,
        transposed=False,
        cache_element=p.element,
        query_block=1,
        key_block=_KEY_BLOCK,
        split_keys=0,
    )
    return schedule(strategy, 100 + 2 * p.widths, settings)
