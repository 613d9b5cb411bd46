"""`scalar`: one query at a time, with the least workspace."""

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.matrix import at
from cpukernels.ops.attention import softmax
from cpukernels.ops.attention.plan import Attention, Strategy, schedule
from cpukernels.ops.attention.softmax import ROW_MAX, ROW_SUM, Attend, Rows, SoftmaxStep
from cpukernels.ops.matmul.microkernel import Tile
from cpukernels.simd import Span, cast, inline

_KEY_BLOCK = 48  # as deep as the running sums of `flash`


@Attend.routine(fastmath=("contract",))
def attend_scalar(tile: Tile, step: SoftmaxStep) -> None:
    """Take one step of the softmax as it is defined: scores, their maximum, and a weighted sum."""
    element, mask, width = tile.element, step.mask, step.values.width
    query, totals = at(step.queries, 0, 0, element), at(step.state, 0, 0, element)
    scores, statistics = at(step.scores, 0, 0, element), totals + width
    row_max = statistics[ROW_MAX]
    for j in range(step.length):
        score = _dot(tile, query, step.keys, j)
        score += _dot(tile, query + step.keys.width, step.rotary, j)
        score = softmax.capped(score, step.softcap) if step.softcap else score
        scores[j] = softmax.masked(mask, score, j, at(mask.entries, 0, j, element)[0])
        row_max = softmax.higher(row_max, scores[j])

    row_max = softmax.raised(statistics[ROW_MAX], row_max)
    decay = softmax.weight(statistics[ROW_MAX], row_max)
    for d in range(width + 1):  # the row sum too
        totals[d] *= decay
    statistics[ROW_MAX] = row_max
    for j in range(step.length):
        if softmax.visible(mask, j, at(mask.entries, 0, j, element)[0]):
            share, value = (
                softmax.weight(scores[j], row_max),
                softmax.row_of(step.values, j, element),
            )
            statistics[ROW_SUM] += share
            for d in range(width):
                totals[d] += share * value[d]


@inline(fastmath=("contract", "reassoc"))
def _dot(tile: Tile, query: Span, keys: Rows, j: int) -> float:
    """Multiply a query by a key. Only this may reassociate: that would undo `weight`'s rounding."""
    total, key = cast(0, tile.element), softmax.row_of(keys, j, tile.element)
    for d in range(keys.width):
        total += query[d] * key[d]
    return total


def scalar(p: Attention, settings: Settings) -> Schedule:
    """Plan `scalar`. It adds each key straight to the state, so each block is a stretch."""
    tiles = (Tile(p.element, p.element, 1, 1, width=1),) * 2
    s = Strategy(p, attend_scalar, tiles, 1, 1, 1, _KEY_BLOCK, stretch_keys=_KEY_BLOCK)
    return schedule(s, 100 + 2 * p.widths, settings)
