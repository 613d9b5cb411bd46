"""Cutting a program with views and reductions into passes over memory.

A pass computes some steps in registers, from arrays in memory, and either stores their values or
reduces them. Each reduction ends a pass, and so does a value that is cheaper to store than to
compute again. For `d = x - x.mean(1)[:, None]; d / sqrt((d * d).sum(1))[:, None]`:

    pass 1   x                ->  mean            a temporary, one for each row
    pass 2   x, mean          ->  d, d * d, sum   the same
    pass 3   sum              ->  sqrt            stored, since it would be repeated along each row
    pass 4   x, mean, sqrt    ->  d, divide       the result; d is computed again

A view computes nothing. `(a + b)[1:]` is `a[1:] + b[1:]`, so a view is handed down to the arrays
that the pass reads, and changes their strides.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cpukernels.dispatch.cost import CALL, coarse, fetch_cycles
from cpukernels.dispatch.symbolic import larger
from cpukernels.ops.elementwise.formula import Formula
from cpukernels.ops.elementwise.operations import OPERATIONS, REDUCTIONS
from cpukernels.ops.elementwise.plan import MAX_OPERANDS, Typed, shapes_of
from cpukernels.ops.elementwise.program import Program, Step, typing_of
from cpukernels.ops.elementwise.views import VIEWS, Shape, View
from cpukernels.runtime.arrays import Array, Result, result_for, result_like
from cpukernels.simd import ELEMENTS, native_lanes, size_of

Path = tuple[int, ...]  # the views that lie between a step and its pass's end, in order
_PASS_CYCLES = 8 * CALL  # to start one more
_MOST_LOADS = MAX_OPERANDS // 2  # to compute a value again, lest a chain of stencils multiply them


@dataclass(eq=False)
class Pass:
    """One loop. It ends in the steps `roots`, and visits each place of `shape`."""

    shape: Shape
    roots: list[int]
    target: int | None = None  # the step whose value it leaves in memory, unless it gives results
    results: list[int] = field(default_factory=list)  # the numbers of those that it writes
    reads: list[tuple[int, Path]] = field(default_factory=list)
    computes: list[tuple[int, Path]] = field(default_factory=list)  # the last step first


@dataclass(frozen=True)
class Passes(Typed):
    """A formula with views or reductions, over arrays. Its launch takes them, and its results."""

    first: int  # the launch's first input: 1 if it takes constants, and else 0
    shapes: Sequence[Shape]  # of the steps
    given: dict[int, tuple[int, View]]  # the steps that are inputs or their views: which, and how
    passes: Sequence[Pass]
    results: tuple[Result, ...]
    bytes: int

    @property
    def flops(self) -> int:
        return sum(math.prod(each.shape) * (len(each.computes) or 1) for each in self.passes)


def seen_along(
    op: str, steps: Sequence[Step], shapes: Sequence[Shape], x: View, path: Path
) -> View:
    """An array as the views of a path show it."""
    for i in path:
        x = VIEWS[steps[i].op](op, x.stretched(shapes[steps[i].arguments[0]]), *steps[i].detail)
    return x


def program_of(whole: Program, one: Pass, reads: Sequence[str], writes: Sequence[str]) -> Program:
    """The steps of one pass, for arrays of these elements."""
    steps = [Step("input", element) for element in reads]
    numbers = {each: number for number, each in enumerate(one.reads)}
    for i, path in reversed(one.computes):
        step = whole.steps[i]
        if step.op in VIEWS:
            numbers[i, path] = numbers[step.arguments[0], (i, *path)]
        else:
            numbers[i, path] = len(steps)
            steps.append(step._replace(arguments=tuple(numbers[x, path] for x in step.arguments)))
    start = len(steps)
    for root, element in zip(one.roots, writes, strict=True):
        steps.append(Step("copy", element, (numbers[root, ()],), (element,)))
    return Program(tuple(steps), tuple(range(start, len(steps))))


def _given(op: str, steps: Sequence[Step], inputs: Sequence[Array]) -> dict[int, tuple[int, View]]:
    """Find the steps that lie in the inputs."""
    given, arrays = dict[int, tuple[int, View]](), enumerate(inputs)
    for i, step in enumerate(steps):
        if step.op == "input":
            number, x = next(arrays)
            given[i] = number, View(x.shape, x.strides)
        elif step.op in VIEWS and step.arguments[0] in given:
            number, whole = given[step.arguments[0]]
            if part := VIEWS[step.op](op, whole, *step.detail):
                given[i] = number, part
    return given


def _sources(steps: Sequence[Step], shapes: Sequence[Shape], last: int) -> set[int]:
    """Find the steps that computing one takes. A smaller value has its own choice to be stored."""
    size, found, pending = math.prod(shapes[last]), {last}, [last]
    while pending:
        for i in {*steps[pending.pop()].arguments} - found:
            if math.prod(shapes[i]) >= size:
                found.add(i)
                pending += [i] * (steps[i].op not in REDUCTIONS)
    return found


def _pays_to_store(
    steps: Sequence[Step], shapes: Sequence[Shape], i: int, uses: Sequence[Pass]
) -> bool:
    """Compare computing a value at each use with writing it once, and reading it in each pass."""
    step, size = steps[i], math.prod(shapes[i])
    repeats = sum(math.prod(each.shape) for each in uses) - size
    if not step.arguments or step.op in VIEWS or (repeats <= 0 and len(uses) == 1):
        return False
    ops = [steps[each].op for each in _sources(steps, shapes, i)]
    arrays = sum(op == "input" or op in REDUCTIONS for op in ops)
    loads = arrays + sum(op in VIEWS for op in ops)
    if len(uses) > 1 and len(uses) * loads > _MOST_LOADS:
        return True
    element = ELEMENTS[step.element].register
    instructions = loads + sum(OPERATIONS[op].instructions for op in ops if op in OPERATIONS)
    vectors = coarse(larger(repeats, 0)) / min(map(native_lanes, (element, *step.converted)))
    # A store fetches its line too. All passes but the first are spared the value's own inputs.
    passes, nbytes = len(set(uses)), coarse(size) * size_of(element)
    traffic = (2 + passes - (passes - 1) * arrays) * nbytes
    return vectors * instructions / 2 > _PASS_CYCLES + fetch_cycles(traffic, 2 * nbytes)


def _cut(program: Program, shapes: Sequence[Shape], given: Any) -> list[Pass]:
    """Go from the results back to the inputs. By then, all uses of a step are known."""
    steps, passes, written = program.steps, list[Pass](), dict[int, int]()
    uses: dict[int, dict[tuple[Pass, Path], None]] = defaultdict(dict)  # as ordered sets
    for number, i in enumerate(program.results):
        if steps[i].op in REDUCTIONS and written.setdefault(i, number) == number:
            continue
        if not (last := next((x for x in passes if x.shape == shapes[i]), None)):
            passes.append(last := Pass(shapes[i], []))
        last.roots.append(i)
        last.results.append(number)
        uses[i][last, ()] = None
    for i, step in reversed([*enumerate(steps)]):
        users = [*uses.pop(i, ())]
        if not users and i not in written:
            continue
        ends_pass = step.op in REDUCTIONS or step.op == "reshape"
        if i in given or ends_pass or _pays_to_store(steps, shapes, i, [x for x, _ in users]):
            for reader, path in users:
                reader.reads.insert(0, (i, path))
            if i in given:
                continue
            root = step.arguments[0] if ends_pass else i
            passes.append(Pass(shapes[root], [root], i, [written[i]] if i in written else []))
            users = [(passes[-1], ())]
            if ends_pass:
                uses[root][users[0]] = None
                continue
        for user, path in users:
            user.computes.append((i, path))
            for argument in step.arguments:
                uses[argument][user, (i, *path) if step.op in VIEWS else path] = None
    return passes[::-1]


def _check(op: str, steps: Sequence[Any], shapes: Sequence[Shape]) -> None:
    for step, shape in zip(steps, shapes, strict=True):
        if 16 * math.prod(shape) > sys.maxsize:
            raise ValueError(f"{op}: a value of shape {shape} is too big for any memory")
        if step.op == "assign" and shape != shapes[step.arguments[1]]:
            target = shapes[step.arguments[1]]
            raise ValueError(f"{op}: an array of shape {target} cannot hold a {shape} result")
        if step.op == "assign" and not shape:  # tracing took it for an array
            raise TypeError(f"{op}: changing a scalar in place cannot be fused; write x = x + y")


def analyse_passes(
    op: str, formula: Formula, inputs: Sequence[Array], out: Array | None, first: int
) -> Passes:
    """Check a call, and cut it into passes."""
    program, dtypes = typing_of(op, formula, [x.dtype for x in inputs])
    steps: Any = program.steps if program else formula.nodes
    shapes = shapes_of(op, steps, inputs)
    _check(op, steps, shapes)
    ends = zip((program or formula).results, dtypes, strict=True)
    results = [result_for(op, shapes[i], dtype, out) for i, dtype in ends]
    given = _given(op, steps, inputs)
    passes = _cut(program, shapes, given) if program else []
    for one in passes:
        if len(one.reads) + len(one.roots) > MAX_OPERANDS:
            arrays = f"{len(one.reads) + len(one.roots)} arrays, views and results in one pass"
            raise ValueError(f"{op}: got {arrays}, expected at most {MAX_OPERANDS}")
        if one.target is None and out is None:  # as in NumPy, a result has its inputs' order
            views = (
                seen_along(op, steps, shapes, given[i][1], p) for i, p in one.reads if i in given
            )
            strides = [x.stretched(one.shape).strides for x in views]
            for number in one.results:
                results[number] = result_like(one.shape, dtypes[number], strides)
    nbytes = sum(x.nbytes for x in inputs)
    nbytes += sum(math.prod(x.shape) * x.dtype.itemsize for x in results)
    return Passes(op, formula, program, first, shapes, given, passes, tuple(results), nbytes)
