"""A program: a formula with the dtypes that NumPy would give each step.

`evaluate` expands it into instructions. Its constants reach the loop in one record, converted as
NumPy would convert them.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.ops.elementwise.formula import WEAK, Formula, Node, evaluate_with_numpy, expanded
from cpukernels.ops.elementwise.operations import (
    AVERAGES,
    COMPARISONS,
    OPERATIONS,
    REDUCTIONS,
    Over,
)
from cpukernels.ops.elementwise.views import VIEWS
from cpukernels.runtime.arrays import Array, element_of
from cpukernels.runtime.dtypes import kind_of
from cpukernels.simd import ELEMENTS, TARGET, Span, Value, cast, native_lanes, traced, view

NEGATIVE_POWER = "integers to negative integer powers are not allowed"


class Step(NamedTuple):
    """A node of the formula, typed."""

    op: str
    element: str  # of its value
    arguments: tuple[int, ...] = ()
    converted: tuple[str, ...] = ()  # what each argument becomes first
    detail: tuple[Any, ...] = ()  # the node's; of a constant, its place in the record


class Program(NamedTuple):
    """Plain data, so that its `repr` can name machine code on disk."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def places_of(self, op: str) -> list[int]:
        return [i for i, step in enumerate(self.steps) if step.op == op]

    def elements_of(self, op: str) -> list[str]:
        return [step.element for step in self.steps if step.op == op]

    @property
    def operands(self) -> list[str]:
        """The elements of the inputs, and then of the results."""
        return self.elements_of("input") + [self.steps[each].element for each in self.results]

    @property
    def instructions(self) -> int:
        return sum(OPERATIONS[step.op].instructions for step in self.steps if step.arguments)

    @property
    def lanes(self) -> int:
        """The lanes of a vector: as many as fill a register with the widest type."""
        return min(native_lanes(x) for step in self.steps for x in (step.element, *step.converted))

    @property
    def wide(self) -> int:
        """Lanes in the main loop: several registers, whose chains of steps then overlap."""
        # Their rare paths are long, and each copy would add to the time to compile.
        bulky = self.instructions > 100 or any(x.op in ("sin", "cos", "tan") for x in self.steps)
        return self.lanes * (1 if bulky else TARGET.registers // 8)


@functools.lru_cache(maxsize=1024)
def program_for(formula: Formula, inputs: tuple[str, ...]) -> Program:
    """Type a formula for inputs with these elements. A constant takes the type of its use."""
    given, alone, places = iter(inputs), formula.steps == 1, itertools.count()
    formula = formula if formula.is_elementwise else expanded(formula)
    steps: list[Step] = []
    kinds: list[Any] = []
    for op, arguments, kind, detail in formula.nodes:
        if not arguments:
            steps.append(Step(op, kind or next(given), detail=(next(places),) if kind else ()))
            kinds.append(WEAK.get(kind) or np.dtype(steps[-1].element))
            continue
        *converted, result = OPERATIONS[op].typing(*(kinds[each] for each in arguments), *detail)
        elements = tuple(each.name for each in converted)
        # Between steps, 16-bit floats stay float32, and so do the constants that meet them.
        rounds = alone or op in COMPARISONS
        for each, element in zip(arguments, elements, strict=True):
            if steps[each].op == "constant":
                held = element if rounds else ELEMENTS[element].register
                steps[each] = steps[each]._replace(element=held)
        kept = detail if op in VIEWS or op in REDUCTIONS else ()  # any other changes no code
        steps.append(Step(op, result.name, arguments, elements, kept))
        kinds.append(result)
    return Program(tuple(steps), formula.results)


def signed_exponents(program: Program) -> list[int]:
    """The steps whose values must not be negative, because an integer is raised to them."""
    powers = [x for x in program.steps if x.op.startswith("power") and x.element.startswith("int")]
    exponents = [step.arguments[1] for step in powers]
    return [each for each in exponents if program.steps[each].element.startswith("int")]


def _asks_for_numpy(node: Node) -> bool:
    """Whether it is a complex constant, or a reduction with a `dtype` that no kernel takes."""
    if node.op not in REDUCTIONS or (dtype := node.detail[0].dtype) is None:
        return node.kind == "complex"
    return kind_of(dtype) not in (("f",) if node.op in AVERAGES else ("f", "i", "u", "b"))


def _numpys_dtypes(formula: Formula, dtypes: Sequence[Any]) -> list[Any]:
    """Run the formula on arrays of shape (0, 1), with views and reductions that keep it."""

    def keeping_shape(node: Node) -> Node:
        if node.op in REDUCTIONS:
            return node._replace(detail=(Over(1, True, node.detail[0].dtype),))
        return Node("copy", node.arguments) if node.op in VIEWS else node

    samples = [(WEAK.get(x.kind) or np.dtype(x.kind).type)(1) for x in formula.nodes if x.kind]
    plain = Formula(tuple(map(keeping_shape, formula.nodes)), formula.results)
    results = evaluate_with_numpy(plain, [np.empty((0, 1), x) for x in dtypes], samples)
    return [np.asarray(each).dtype for each in results]


def typing_of(op: str, formula: Formula, dtypes: Sequence[Any]) -> tuple[Program | None, Any]:
    """The program, unless a dtype is exotic, and the results' dtypes."""
    elements = tuple(map(element_of, dtypes))
    try:
        if None in elements or any(map(_asks_for_numpy, formula.nodes)):
            return None, _numpys_dtypes(formula, dtypes)
        program = program_for(formula, elements)
    except TypeError as error:
        raise TypeError(f"{op}: {error}") from None
    checked = ("constant", "input") if formula.is_elementwise else ("constant",)
    if any(program.steps[each].op not in checked for each in signed_exponents(program)):
        raise TypeError(
            f"{op}: an integer's exponent is computed in the loop, where it cannot be checked for"
            " negative values; convert the base with astype(float), or pass the exponent in"
            + " as a number"
            * (not formula.is_elementwise)
        )
    return program, [np.dtype(each) for each in program.operands[len(dtypes) :]]


@traced
def evaluate(program: Program, inputs: Sequence[Value], constants: Sequence[Value]) -> list[Value]:
    """Expand a program into instructions, on vectors of one length or on scalars."""
    leaves, values = {"input": iter(inputs), "constant": iter(constants)}, []
    for op, element, arguments, converted, _ in program.steps:
        if op in leaves:
            values.append(next(leaves[op]))
            continue
        operation, pairs = OPERATIONS[op], zip(arguments, converted, strict=True)
        given = [cast(values[i], ELEMENTS[x].register) for i, x in pairs]
        values.append(operation.compute(*given, *[element] * operation.sees_element))
    return [values[each] for each in program.results]


_CONSTANT_BYTES = 8  # bytes for each constant
_BYTE = np.dtype(np.uint8)


def _boxed(constants: Sequence[Any]) -> Array:
    box = np.empty((), object)
    box[()] = tuple(constants)
    return box


def _clip_bounds(program: Program) -> dict[int, Callable[[Any], Any]]:
    """Find, by step, how to clip to an integer type's range a bound that has no effect beyond."""
    bounds: dict[int, Callable[[Any], Any]] = {}
    for step in program.steps:
        if step.op.startswith("clip") and ELEMENTS[step.element].kind in "iu":
            info = np.iinfo(step.element)
            low, high = functools.partial(max, info.min), functools.partial(min, info.max)
            sides = {"clip": (low, high), "clip below": (low,), "clip above": (high,)}[step.op]
            bounds.update(zip(step.arguments[1:], sides, strict=True))
    return bounds


@functools.lru_cache(maxsize=1024)
def packer(op: str, formula: Formula, *dtypes: np.dtype[Any]) -> Callable[[Sequence[Any]], Array]:
    """Make the function that packs the constants into a 0-d array, for inputs of these dtypes.

    The array starts at the record. For exotic dtypes, it holds the tuple of constants instead.
    """
    program, _ = typing_of(op, formula, dtypes)
    if program is None:
        return _boxed
    places = program.places_of("constant")
    fields: Any = {
        f"f{i}": (program.steps[x].element, _CONSTANT_BYTES * i) for i, x in enumerate(places)
    }
    record = np.dtype(fields)
    exponents = [places.index(each) for each in signed_exponents(program) if each in places]
    bounds = [(places.index(x), side) for x, side in _clip_bounds(program).items() if x in places]

    def pack(constants: Sequence[Any]) -> Array:
        for i in exponents:
            if constants[i] < 0:
                raise ValueError(f"{op}: {NEGATIVE_POWER}, got {constants[i]}")
        for i, side in bounds:
            constants = (*constants[:i], side(constants[i]), *constants[i + 1 :])
        try:
            return np.ndarray((), _BYTE, np.array(tuple(constants), record))
        except (OverflowError, ValueError) as error:
            raise type(error)(f"{op}: {error}") from None

    return pack


@traced
def read_constants(program: Program, record: Span) -> tuple[Value, ...]:
    """The constants, as scalars."""
    constants = (step for step in program.steps if step.op == "constant")
    return tuple(view(record + x.detail[0] * _CONSTANT_BYTES, x.element)[0] for x in constants)
