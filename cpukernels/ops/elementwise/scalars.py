"""The compiled way from arrays and scalars to a family's `run`.

In Python, sorting the operands and packing the scalars takes five times as long as a small call.
So for each operation and each set of types and dtypes, Python leaves a `Recipe`. A value that the
recipe cannot convert just as NumPy would, such as 300 for int8, goes to Python again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.jit.compiled import load_record
from cpukernels.ops.elementwise.formula import Formula
from cpukernels.ops.elementwise.program import Program, signed_exponents
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import pack_words
from cpukernels.runtime.objects import (
    Builtin,
    call_object,
    data_of,
    dtype_word,
    float_of,
    items_of,
    length_of,
    new_bytes,
    release,
    retain,
    type_of,
    words_of,
)
from cpukernels.simd import (
    Span,
    address_of,
    atomic_store,
    cast,
    compare_and_swap,
    inline,
    span_at,
    stack,
    view,
)
from cpukernels.simd.calls import call_c

_MOST_OPERANDS = 3
_KEY_WORDS = 1 + 2 * _MOST_OPERANDS
_IN_USE = _MOST_OPERANDS  # a word behind the constants
_WHOLE = frozenset({int, bool, *(np.dtype(x).type for x in np.typecodes["AllInteger"])})
_REAL = frozenset({float, np.float32, np.float64})
_HALVES = {"float16": 2, "bfloat16": -2}  # their `float_bytes`
_EXACT = 2**53  # a float64 holds every integer up to here
_LARGEST_SINGLE = float(np.finfo(np.float32).max)

_OPTIONS, _RULES, _RECORD = range(3)  # in a `Recipe`
_OP, _OPERANDS, _OUT, _ALGO, _PUBLIC, _KEY, _MISSED_COUNT = range(7)
_GET, _RUN, _MISSED, _NDARRAY, _NONE = range(5)


class Rule(NamedTuple):
    """How a scalar becomes a constant of a kernel."""

    is_whole: int
    float_bytes: int  # 0 if the constant is an integer
    low: int  # the integers that convert as they do in Python
    high: int


def rule_for(element: str, is_whole: bool) -> Rule | None:
    """Make the rule for a constant of this element, unless only `packer` can convert to it."""
    if element in ("float32", "float64"):
        return Rule(is_whole, np.dtype(element).itemsize, -_EXACT, _EXACT)
    if element in _HALVES:
        return Rule(is_whole, _HALVES[element], -_EXACT, _EXACT)
    if not is_whole:
        return None
    low, high = (0, 1) if element == "bool" else (np.iinfo(element).min, np.iinfo(element).max)
    return Rule(True, 0, low, min(high, 2**63 - 1))


@inline
def convert_scalar(rule: Rule, cell: Span) -> bool:
    """Convert a word's int64 or float64 in place. Return False if Python would refuse or warn."""
    whole = cell[0]
    value = float(whole) if rule.is_whole else view(cell, "float64")[0]
    if rule.float_bytes == 8:
        view(cell, "float64")[0] = value
    elif rule.float_bytes == 4:
        view(cell, "float32")[0] = cast(value, "float32")
    elif rule.float_bytes:  # rounding twice might differ from NumPy's, so it has to be exact
        return _store_half(cell, value, rule.float_bytes) == value
    if rule.is_whole:
        return rule.low <= whole <= rule.high
    return rule.float_bytes == 8 or not _LARGEST_SINGLE < abs(value) < np.inf


@inline
def _store_half(cell: Span, value: float, code: int) -> float:
    if code == 2:
        view(cell, "float16")[0] = value
        return view(cell, "float16")[0]
    view(cell, "bfloat16")[0] = value
    return view(cell, "bfloat16")[0]


class Recipe(NamedTuple):
    """How to run an operation on operands of certain types and dtypes."""

    options: tuple[Formula]
    rules: bytes  # one for each scalar
    record: Array | None  # for the constants, which each call overwrites
    op: str  # a key has its address, which no other may get


def recipe_for(
    op: str, options: tuple[Formula], program: Program | None, constants: Sequence[Any]
) -> Recipe | None:
    """Make a recipe, unless a constant needs a conversion that only `packer` knows."""
    words: list[int] = []
    for i, x in enumerate(constants):
        if program is None or type(x) not in _WHOLE | _REAL:
            return None
        place = program.places_of("constant")[i]
        rule = rule_for(program.steps[place].element, type(x) in _WHOLE)
        if rule is None:
            return None
        is_exponent = not rule.float_bytes and place in signed_exponents(program)
        words += rule._replace(low=0) if is_exponent else rule
    record = np.ndarray((), np.uint8, np.zeros(_IN_USE + 1, np.int64)) if constants else None
    return Recipe(options, pack_words(words), record, op)


@inline
def _convert(x: int, rule: Rule, cell: Span) -> bool:
    """Write a Python scalar to the start of a word. Return whether the rule covers its value."""
    if rule.is_whole:
        overflow = stack("int32", 1)
        cell[0] = call_c("PyLong_AsLongLongAndOverflow", x, address_of(overflow))
        if overflow[0]:
            return False
    else:
        boxed = call_c("PyNumber_Float", x)
        if not boxed:
            return False
        view(cell, "float64")[0] = float_of(boxed)
        release(boxed)
    return convert_scalar(rule, cell)


@inline
def _inputs(ndarray: int, operands: int, recipe: Span, cells: Span) -> int:
    """Write the scalars to their cells. Give a new tuple of the record and the arrays, or 0."""
    arrays, rules = stack("int64", _MOST_OPERANDS), words_of(recipe[_RULES])
    scalars, count = 0, 0
    for i in range(length_of(operands)):
        x = items_of(operands)[i]
        if type_of(x) == ndarray:
            arrays[count], count = x, count + 1
        elif _convert(x, load_record(rules, scalars, Rule), cells + scalars):
            scalars += 1
        else:
            return 0
    inputs = call_c("PyTuple_New", 1 + count)
    if inputs:
        items_of(inputs)[0] = retain(recipe[_RECORD])
        for i in range(count):
            items_of(inputs)[1 + i] = retain(arrays[i])
    return inputs


@Builtin
def _apply(state: int, arguments: int, count: int) -> int:
    own, given = items_of(state), span_at(arguments, "int64")
    if count != _KEY or length_of(given[_OPERANDS]) > _MOST_OPERANDS:
        call_c("PyErr_BadArgument")
        return 0
    operands, words = given[_OPERANDS], stack("int64", _KEY_WORDS)
    call = stack("int64", _MISSED_COUNT)
    words[0] = given[_OP]
    for i in range(length_of(operands)):
        x = items_of(operands)[i]
        words[1 + 2 * i] = type_of(x)
        words[2 + 2 * i] = dtype_word(x) if type_of(x) == own[_NDARRAY] else 0
    for i in range(count):
        call[i] = given[i]
    call[_KEY] = new_bytes(words, 1 + 2 * length_of(operands))
    recipe = call_object(own[_GET], address_of(call + _KEY), 1) if call[_KEY] else 0
    inputs, result = 0, 0
    if recipe and recipe != own[_NONE]:
        address = data_of(items_of(recipe)[_RECORD], own[_NONE])
        cells = span_at(address, "int64")
        if not address or compare_and_swap(cells, _IN_USE, 0, 1):  # else another thread has it
            inputs = _inputs(own[_NDARRAY], operands, items_of(recipe), cells)
            if inputs:
                call[0], call[1] = inputs, items_of(recipe)[_OPTIONS]
                result = call_object(own[_RUN], address_of(call), count)
                release(inputs)
            if address:
                atomic_store(cells, _IN_USE, 0)
    if not inputs and not call_c("PyErr_Occurred"):
        result = call_object(own[_MISSED], address_of(call), _MISSED_COUNT)
    release(recipe)
    release(call[_KEY])
    return result


@_apply.twin
def _apply_in_python(state: tuple[Any, ...], *arguments: Any) -> Any:
    return state[_MISSED](*arguments, None)


def applier(
    recipes: dict[Any, Recipe | None], run: Callable[..., Any], missed: Callable[..., Any]
) -> Callable[..., Any]:
    """A function of (an interned op, a tuple of operands, out, algo, the public arguments).

    A call that no recipe covers goes to `missed`, with its key as one more argument.
    """
    return _apply.bind(recipes.get, run, missed, np.ndarray, None)
