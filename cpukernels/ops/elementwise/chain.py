"""The algorithms for a formula of several passes: a kernel for each, all in one launch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Algorithm, Run, Schedule, choose, numpy_fallback
from cpukernels.dispatch.cost import threads_for
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import larger
from cpukernels.ops.elementwise.folding import strategies
from cpukernels.ops.elementwise.formula import Formula, Node, evaluate_with_numpy
from cpukernels.ops.elementwise.operations import REDUCTIONS
from cpukernels.ops.elementwise.passes import Pass, Passes, program_of, seen_along
from cpukernels.ops.elementwise.plan import MAX_OPERANDS, Map, loop_axes, unfused_bytes
from cpukernels.ops.elementwise.program import Program
from cpukernels.ops.elementwise.table import MAPS
from cpukernels.ops.elementwise.views import View
from cpukernels.ops.reduce.plan import schedule_of
from cpukernels.ops.reduce.problem import Method
from cpukernels.runtime.arrays import Result, c_strides, result_for, result_like
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import ADDRESSES, Launch, Slot, sequence, temporary
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import ELEMENTS, Span, address_of, size_of


class _Cell(NamedTuple):
    number: int


@kernel
def note_address(team: Team, cell: _Cell, table: Span, array: Span) -> None:
    """Put an array's address in a table."""
    table[cell.number] = address_of(array)


def _on_slots(launch: Launch, slots: Sequence[Slot], table: Slot) -> Iterator[Launch]:
    """Run a launch on these slots, with their addresses in `table` and not in `ADDRESSES`."""
    for number, slot in enumerate(slots):
        yield note_address.bind(_Cell(number), ("int64", "uint8")).on(table, slot)
    for step in launch.on(*slots).steps:
        moved = (table.plus(x.offset) if x.base is ADDRESSES.base else x for x in step.slots)
        yield Launch(step._replace(slots=tuple(moved)))


class _Stored(NamedTuple):
    """A step's value in memory."""

    slot: Slot
    view: View
    element: str


class _Planned(NamedTuple):
    """A pass that is ready to be bound."""

    algo: str
    schedule: Schedule
    results: Sequence[Result]


def _map(
    op: str, program: Program, inputs: Sequence[View], results: Sequence[Result], settings: Settings
) -> _Planned:
    """Plan an elementwise pass."""
    formula = Formula(tuple(Node(x.op, x.arguments) for x in program.steps), program.results)
    views = [*inputs, *(View(x.shape, x.strides) for x in results)]
    sizes = [*map(size_of, program.operands)]
    axes = loop_axes(results[0].shape, [x.strides for x in views], sizes)
    nbytes = sum(x.distinct * size for x, size in zip(views, sizes, strict=True))
    problem = Map(op, formula, program, tuple(results), axes, nbytes, nbytes)
    plan, schedule = choose(op, [x for x in MAPS if not x.reference], problem, settings, None, 1)
    return _Planned(plan.algo, schedule, results)


def _plan(
    p: Passes, one: Pass, read: Sequence[_Stored], methods: Sequence[Method], settings: Settings
) -> _Planned:
    """Plan a pass. Between passes, 16-bit floats stay float32, as they do between steps."""
    views, elements = [x.view for x in read], [x.element for x in read]
    results = [p.results[number] for number in one.results]
    if one.target is None:
        program = program_of(p.program, one, elements, [x.dtype.name for x in results])
        return _map(p.op, program, views, results, settings)
    step = p.program.steps[one.target]
    element = step.element if results else ELEMENTS[step.element].register
    if step.op in REDUCTIONS:
        how = step, program_of(p.program, one, elements, step.converted[:1]), views
        result = results[0] if results else None
        ways = (x for way in methods for x in strategies(*how, result, element, way, settings))
        best = min(ways, key=lambda each: each.reading.cycles)
        return _Planned(best.method, schedule_of(best), best.p.results)
    dtype = dtype_named(element)
    made = result_like(one.shape, dtype, [x.strides for x in views])
    made = result_for(p.op, one.shape, dtype) if step.op == "reshape" else made
    return _map(p.op, program_of(p.program, one, elements, [element]), views, [made], settings)


class _Temporaries:
    """Hands out temporaries, and again those that no later pass reads."""

    def __init__(self) -> None:
        self.nbytes, self._free, self._lent = 0, list[Any](), dict[int, Any]()

    def take(self, step: int, nbytes: int) -> Slot:
        sizes = [size for size, _ in self._free]
        if nbytes in sizes:
            self._lent[step] = self._free.pop(sizes.index(nbytes))
        else:
            self._lent[step], self.nbytes = (nbytes, temporary(nbytes)), self.nbytes + nbytes
        return self._lent[step][1]

    def keep_only(self, steps: set[int]) -> None:
        self._free += [self._lent.pop(step) for step in [*self._lent] if step not in steps]


def schedule(methods: Sequence[Method], p: Passes, settings: Settings) -> Schedule:
    """Plan each pass in turn, with the best of these methods for a reduction."""
    methods = ("along",) if settings.reproducible else methods
    steps, unlimited = p.program.steps, replace(settings, workspace_limit=None)
    first_result = p.first + p.formula.count_of("input")
    stored = {i: _Stored(Slot(p.first + k), x, steps[i].element) for i, (k, x) in p.given.items()}
    temporaries, traffic, parts, shown = _Temporaries(), 0, [], []
    for number, one in enumerate(p.passes):
        read, nbytes = [], dict[Any, int]()  # several views of one array count as the largest
        for i, path in one.reads:
            slot, whole, element = stored[i]
            seen = seen_along(p.op, steps, p.shapes, whole, path).stretched(one.shape)
            read.append(_Stored(slot.plus(seen.offset), seen, element))
            nbytes[slot] = larger(nbytes.get(slot, 0), seen.distinct * size_of(element))
        algo, own, results = _plan(p, one, read, methods, unlimited)
        written = sum(math.prod(x.shape) * x.dtype.itemsize for x in results)
        targets, name = [Slot(first_result + each) for each in one.results], "results"
        if one.target is not None:
            (shape, dtype, strides, _), name = results[0], steps[one.target].op
            if name == "reshape":
                shape = p.shapes[one.target]
                strides = c_strides(shape, dtype.itemsize)
            targets = targets or [temporaries.take(one.target, written)]
            stored[one.target] = _Stored(targets[0], View(shape, strides), dtype.name)
        temporaries.keep_only({i for later in p.passes[number + 1 :] for i, _ in later.reads})
        parts.append((own, [Slot(0), *(x.slot for x in read), *targets]))
        shown.append((name, algo, one.shape))
        traffic += sum(nbytes.values()) + written

    def bind(threads: int) -> Launch:
        launches, table = list[Launch](), temporary(8 * (1 + MAX_OPERANDS))
        for own, slots in parts:
            launch = own.launch(threads_for(own.cost, min(threads, own.tasks)))
            launches += _on_slots(launch, slots, table)
        return sequence(*launches)

    private, shared = (
        reduce(larger, x) for x in zip(*(x.workspace for x, _ in parts), strict=True)
    )
    saved = larger(unfused_bytes(p.program, p.shapes) - traffic, 0)
    return Schedule(
        sum(own.cost for own, _ in parts),
        bind,
        Workspace(private, shared + temporaries.nbytes),
        reduce(larger, (own.tasks for own, _ in parts)),
        {"passes": tuple(shown), "bytes_saved": saved},
    )


def has_reduction(p: Passes) -> str | None:
    """`along` and `across` are legal if there is a reduction for them to steer."""
    reduces = any(node.op in REDUCTIONS for node in p.formula.nodes)
    return None if reduces else "the formula has no reduction"


def with_numpy(p: Passes) -> Run:
    """NumPy's functions, step by step."""
    end = p.first + p.formula.count_of("input")

    def launch(*arrays: Any) -> None:
        constants = arrays[0][()] if p.formula.count_of("constant") else ()
        values = evaluate_with_numpy(p.formula, arrays[p.first : end], constants)
        for result, value in zip(arrays[end:], values, strict=True):
            result[()] = value

    return launch


ALONG = Algorithm("along", partial(schedule, ("along",)), has_reduction)
ACROSS = Algorithm("across", partial(schedule, ("across",)), has_reduction, reproducible=False)
MIXED = Algorithm("passes", partial(schedule, ("along", "across")))
NUMPY = numpy_fallback(with_numpy)
