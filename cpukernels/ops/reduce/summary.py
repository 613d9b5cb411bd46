"""What a reduction computes, apart from the order in which memory is read.

A `Summary` is fixed at compile time, and its methods are traced into the loops. Each works lane by
lane, so the same few lines serve whether the lanes hold parts of one row or one row each:

    start, step     running sums, in registers, over a block that is in L1
    combine         the running sums of two lanes of one row
    settle          a block's sums as state, which is float64 where rounding errors would pile up
    merge           the state of two stretches of a row
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, ClassVar, NamedTuple

from cpukernels.loops.compensated import compensated_add
from cpukernels.ops.reduce.blocks import (
    Progress,
    State,
    Vectors,
    load_planes,
    merge,
    scale_of,
    store_planes,
)
from cpukernels.simd import (
    ALL,
    Span,
    Vector,
    cast,
    first,
    halves,
    load,
    select,
    size_of,
    splat,
    traced,
    when,
)


class Context(NamedTuple):
    """What a step knows beside its elements."""

    pivot: Any = None  # the scout's verdict on this block
    scale: Any = None
    column: Any = None  # within the block, of the first element


@dataclass(frozen=True, repr=False)
class Summary:
    """One kind of reduction, for one type of input."""

    source: str  # the element type in memory
    element: str  # what each is converted to
    vector_bytes: int  # 0 for one element at a time

    cycles: ClassVar[float] = 1  # for each vector
    depth: ClassVar[int] = 32  # steps in a block, and so additions in a running sum
    rescales: ClassVar[bool] = False

    def __repr__(self) -> str:
        return f"{type(self).__module__}.{type(self).__name__}{astuple(self)}"

    @property
    def work(self) -> str:
        """The type of the running sums."""
        return "int64" if self.element == "bool" else self.element

    @property
    def lanes(self) -> int:
        """In a tail, and in a vector of state."""
        return self.vector_bytes // max(size_of(self.work), 4) or 1

    @property
    def wide(self) -> int:
        """Lanes in the main loops: four registers, which hide an addition's latency."""
        return 4 * self.lanes if self.vector_bytes else 1

    @property
    def running(self) -> int:
        """Lanes of running sums in the main loop along a row."""
        return self.wide

    @property
    def scout(self) -> "Summary | None":
        """A first pass over each block, which finds the pivot for the second."""
        return None

    @property
    def planes(self) -> tuple[str, ...]:
        """The element types of the state."""
        return (self.work,)

    @property
    def residual(self) -> tuple[str, ...]:
        """A last plane for a compensated sum, if the state is no wider than the running sums."""
        return ("float64",) * (self.work == "float64")

    def accumulate(self, total: Vector, addend: Vector, state: Vectors) -> Vectors:
        """`total + addend`, and then the next residual if `state` ends in one."""
        return compensated_add(total, addend + state[-1]) if self.residual else (total + addend,)

    def pivot(self, scouted: Vectors, count: Any) -> Any:
        raise NotImplementedError

    def start(self, lanes: int) -> Vectors:
        raise NotImplementedError

    def step(self, sums: Vectors, x: Vector, context: Context) -> Vectors:
        return self.combine(sums, (x,))

    def combine(self, a: Vectors, b: Vectors) -> Vectors:
        return tuple(x + y for x, y in zip(a, b, strict=True))

    def narrowed(self, sums: Vectors, lanes: int) -> Vectors:
        """Combine halves until so many lanes are left."""
        while sums[0].lanes > lanes:
            sums = self.combine(*zip(*map(halves, sums), strict=True))
        return sums

    def collapse(self, sums: Vectors, x: Span, count: Any) -> Vectors:
        """One lane from the running sums along the block at `x`."""
        return self.narrowed(sums, 1)

    def settle(self, sums: Vectors, scouted: Vectors, count: Any, position: Any) -> Vectors:
        return tuple(map(cast, sums, self.planes))

    def merge(self, a: Vectors, seen: Any, b: Vectors, count: Any) -> Vectors:
        return self.combine(a, b)


@traced
def take_step(summary: Summary, sums: Vectors, x: Span, live: Any, context: Context) -> Vectors:
    """Add the vector at `x` to the running sums. Dead lanes keep theirs."""
    lanes = summary.wide if live is ALL else summary.lanes
    vector = cast(cast(load(x, 0, live, lanes=lanes), summary.element), summary.work)
    stepped = summary.step(sums, vector, context)
    if live is ALL:
        return stepped
    return tuple(select(first(live, lanes), *pair) for pair in zip(stepped, sums, strict=True))


def add_block(
    summary: Summary,
    fold: Callable[[Summary, Context], Vectors],
    columns: int,
    state: State,
    row: int,
    lanes: int,
    live: Any,
    progress: Progress,
) -> None:
    """Add a block of `lanes` rows to the state. `fold` makes one pass over it, to a lane a row."""
    context = Context()
    scouted: Vectors = ()
    if summary.rescales:
        context = Context(scale=scale_of(state, summary.work, row, lanes))
    if summary.scout:
        scouted = fold(summary.scout, context)
        context = context._replace(pivot=summary.pivot(scouted, columns))
    settled = summary.settle(fold(summary, context), scouted, columns, progress.position)
    settled += tuple(splat(-0.0, element, lanes) for element in summary.planes[len(settled) :])
    with when(progress.seen != 0):
        earlier = load_planes(state, summary.planes, row, lanes, live)
        store_planes(state, row, summary.merge(earlier, progress.seen, settled, columns), live)
    with when(progress.seen == 0):
        store_planes(state, row, settled, live)


@traced
def load_state(summary: Summary, state: State, row: int, live: int) -> Vectors:
    """A vector of rows. Dead lanes are zero, since stray subnormals would slow what follows."""
    return load_planes(state, summary.planes, row, summary.lanes, live)


@traced
def merged(summary: Summary, a: Vectors, seen: int, b: Vectors, count: int) -> Vectors:
    """`Summary.merge`, for kernels."""
    return summary.merge(a, seen, b, count)


@merge.routine()
def merge_states(
    summary: Summary, rows: int, state: State, seen: int, later: State, count: int
) -> None:
    """`merge` for any summary."""
    for row in range(0, rows, summary.lanes):
        a = load_state(summary, state, row, rows - row)
        b = load_state(summary, later, row, rows - row)
        store_planes(state, row, merged(summary, a, seen, b, count))
