"""Finding the elements of some ranks, for `partition`, `median` and `quantile`.

`select` runs the quickselect of `quicksort.py` for one rank after the other, each on what lies
beyond the one before. A quantile may sort the row instead, which pays for short rows and for many
ranks. It then decodes only the words that it needs, and the sorted row is never written out.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Fn, load_record
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.staging import Arena, Buffer, Staged, stage_in, stage_out
from cpukernels.loops.vectors import fold_vectors
from cpukernels.ops.sort.driver import (
    Method,
    SortParameters,
    batch_of,
    bind_rows,
    parallel_batches,
    run_pass,
    sort_parameters,
    sort_words,
)
from cpukernels.ops.sort.keys import LOSSY, STATS, Batch, Encoding, Order, bits_of, encode
from cpukernels.ops.sort.plan import Rows, batch_rows, is_dense, sort_cost, staged_source
from cpukernels.ops.sort.quicksort import partition_cycles, quicksort
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    ELEMENTS,
    Span,
    cast,
    first,
    inline,
    load,
    native_lanes,
    select,
    stack,
    traced,
    view,
)
from cpukernels.simd.compress import any_true

MEAN = -1.0  # as a share: the median's `(low + high) / 2`, which is not rounded as a share of 0.5
_PASSES = 3  # over a row, that a quickselect takes on average
_CALL_CYCLES = 400  # of a quickselect, with its last network


class Point(NamedTuple):
    """A place in a sorted row: this share of the way from one rank to the next."""

    rank: int
    share: float


class Pick(Fn):
    """Writes a column of `out` for each `Point`, from words that are in order around them."""

    def __call__(
        self, batch: Batch, order: Order, count: int, table: Span, out: Matrix
    ) -> None: ...


class RankParameters(NamedTuple):
    """The table holds so many ranks to select, and then the points. With none, rows are sorted."""

    sort: SortParameters
    ranks: int
    points: int
    pick: Pick  # if it is null, the whole row is decoded


class _Job(NamedTuple):
    batch_rows: int
    p: RankParameters
    table: Span


@kernel
def rank_batches(
    team: Team, p: RankParameters, axes: Span, x: Span, out: Span, table: Span
) -> None:
    """Find the ranks in every row. Each thread takes whole rows."""
    parallel_batches(team, _Job(p.sort.batch_rows, p, table), axes, (x, out), _rank_batch)


@inline
def _rank_batch(job: _Job, rows: int, n: int, operands: Any, workspace: Span) -> None:
    (x, out), p, s = operands, job.p, job.p.sort
    stage_in(s.source, rows, n, x, workspace)
    whole, step = batch_of(s, rows, n, x, out, workspace), 1 if p.ranks else rows
    for row in range(0, rows, step):
        batch = _some_rows(whole, row, step)
        s.encode(batch, s.order)
        # To give zeros and NaNs their bits back, they have to lie in runs.
        restores = view(batch.stats, "int64")[LOSSY] != 0 and bool(s.restore)
        if restores or not p.ranks:
            sort_words(s, batch)
        else:
            start = 0
            for i in range(p.ranks):
                rest, rank = corner(batch.words, 0, start), job.table[i]
                s.sort(1, n - start, rest, 0, rank - start, batch.scratch)
                start = rank + 2
        if p.pick:
            p.pick(
                batch, s.order, p.points, view(job.table + p.ranks, "uint8"), corner(out, row, 0)
            )
        run_pass(s.decode, batch, s.order)
        if restores:
            s.restore(batch, s.order)
    stage_out(s.target, rows, n, out, workspace)


@traced
def _some_rows(batch: Batch, start: int, rows: int) -> Batch:
    forms = ("source", "keys", "words", "target")
    moved: Any = {name: corner(getattr(batch, name), start, 0) for name in forms}
    return batch._replace(rows=rows, **moved)


class Picking(NamedTuple):
    """The types of the elements and of the result, fixed at compile time."""

    encoding: Encoding
    result: str


@Pick.routine()
def interpolate(
    kinds: Picking, batch: Batch, order: Order, count: int, table: Span, out: Matrix
) -> None:
    """Interpolate in float64. A row with a NaN gives NaN everywhere."""
    for row in range(batch.rows):
        words = at(batch.words, row, 0, kinds.encoding.word.element)
        has_nan = view(batch.stats, "int64")[LOSSY] != 0 and _holds(words, batch.stop, order.nan)
        for j in range(count):
            point = load_record(table, j, Point)
            at(out, row, j, kinds.result)[0] = _value_at(kinds, words, order, point, has_nan)


@traced
def _holds(words: Span, n: int, key: int) -> Any:
    lanes = native_lanes(words.element)
    step = lambda i, live, seen: seen | (load(words, i, live) == key)  # noqa: E731
    return any_true(fold_vectors(n, lanes, step, first(0, lanes)))


@traced
def _value_at(kinds: Picking, words: Span, order: Order, point: Point, has_nan: Any) -> Any:
    def element(rank: Any) -> Any:
        cell = stack(kinds.encoding.bits, 1)
        cell[0] = bits_of(kinds.encoding, words[rank], order)
        return view(cell, kinds.encoding.element)[0]

    rank, share = point
    if ELEMENTS[kinds.result].kind != "f":
        return element(rank)
    low, high = (cast(element(i), "float64") for i in (rank, rank + cast(share != 0, "int64")))
    gap, total = high - low, low + high
    near = select(share < 0.5, low + gap * share, high - gap * (1 - share))
    # Where a gap or a sum is not finite, the weighted ends give the limit.
    exact, share = select(share == MEAN, total * 0.5, near), select(share == MEAN, 0.5, share)
    weighted = low * (1 - share) + high * share
    value = select(low == high, low, select(exact - exact == 0, exact, weighted))
    return select(has_nan, float("nan"), value)


@dataclass(frozen=True)
class Ranked(Rows):
    """Rows in which these ranks, in ascending order, have to reach their places."""

    ranks: tuple[int, ...] = ()


def _selected(ranks: Iterable[int]) -> list[int]:
    """A quickselect also puts the next rank in its place."""
    chosen: list[int] = []
    for rank in ranks:
        chosen += [rank] * (not chosen or rank > chosen[-1] + 1)
    return chosen


def _schedule(
    p: Ranked, parameters: RankParameters, table: Any, arena: Arena, cost: Any
) -> Schedule:
    workspace = Workspace(arena.nbytes)

    def bind(threads: int) -> Launch:
        launch = bind_rows(rank_batches, p, parameters, workspace, threads, "int64")
        return launch.on(*arguments(2), tuple(table))

    return Schedule(cost, bind, workspace, p.count, {"word": p.encoding.word.element})


def _select_cost(p: Ranked, ranks: list[int]) -> float:
    words = sum(p.n - start for start in (0, *ranks[:-1]))
    cycles = _PASSES * partition_cycles(p.encoding.word) * words + _CALL_CYCLES * len(ranks)
    return sort_cost(p, 0) + p.count * cycles


def select_ranks(p: Ranked, _: Settings) -> Schedule:
    """Plan a partition."""
    arena, ranks = Arena(), _selected(p.ranks)
    sort = sort_parameters(p, quicksort(p.encoding, p.n), batch_rows(p, p.strided), arena)
    parameters = RankParameters(sort, len(ranks), 0, Pick())
    return _schedule(p, parameters, ranks, arena, _select_cost(p, ranks))


def pick_points(
    p: Ranked, points: list[Point], sorting: Callable[[Encoding, int], Method] | None
) -> Schedule:
    """Plan a column of the result for each point: by a method of sorting, or else by selection."""
    encoding, size, arena = p.encoding, p.encoding.word.size, Arena()
    method, ranks = (sorting or quicksort)(encoding, p.n), [] if sorting else _selected(p.ranks)
    rows = batch_rows(p, not p.source.has_contiguous_rows)
    words = arena.buffer(rows if sorting else 1, p.n, size, dense=is_dense(p, size))
    words = words if sorting else words._replace(row_stride=0)
    forms = staged_source(p, rows, arena), Buffer(), words, Staged()
    places = *forms, arena.take(p.n * size), arena.take(8 * STATS)
    order, pick = encoding.order(False, False), Picking(encoding, p.results[0].dtype.name)
    sort = SortParameters(rows, p.kept, order, *places, encode.of(encoding), sort=method.sort)
    parameters = RankParameters(sort, len(ranks), len(points), interpolate.of(pick))
    cost = sort_cost(p, method.cycles) if sorting else _select_cost(p, ranks)
    return _schedule(p, parameters, [*ranks, *(x for each in points for x in each)], arena, cost)
