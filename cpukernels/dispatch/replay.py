"""Replaying a recorded plan in compiled code, for a shape that has never been seen.

The recordings of a class form a tree, since two runs of a planner are alike up to the first guard
that they pass differently. A guard that fails jumps to its alternative; with none, Python plans:

    guard n > 1 -- r1 = n * 16 -- guard r1 <= 4096 -- end of path 0
         |                             |
         |                        guard r1 > 4096 -- r2 = r1 // 8 -- end of path 1
    guard n <= 1 -- end of path 2

A path ends with templates of words, and a list of the registers that complete them.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cpukernels.dispatch.symbolic import (
    ADD,
    AND,
    BIT_LENGTH,
    CEIL_DIVIDE,
    DIVIDE,
    END,
    EQUAL,
    EXCEEDS,
    FLOOR_DIVIDE,
    GREATER,
    LARGEST,
    LESS,
    MAXIMUM,
    MINIMUM,
    MULTIPLY,
    OR,
    REMAINDER,
    SUBTRACT,
    Instruction,
    Recording,
    value_of,
)
from cpukernels.jit.tracing import loop, once_if
from cpukernels.runtime.launch import pack_words
from cpukernels.runtime.objects import items_of, length_of, new_bytes, words_of
from cpukernels.simd import Span, bitcast, cast, inline, maximum, select, traced, view
from cpukernels.simd.arithmetic import lanewise

_FIELDS = struct.Struct("qqdqd")  # of an `Instruction`; a sixth word is a guard's alternative
_WORDS, _ALTERNATIVE = 6, 5


@inline
def follow(tree: Span, registers: Span, count: int) -> int:
    """Run a tree on `count` registers, and append to them. Give the path's number, or -1."""
    at = tree
    while at[0] != END:
        code, constants = at[0], view(at, "float64")
        a, b = registers[at[1]] + constants[2], registers[at[3]] + constants[4]
        if code >= ADD:
            registers[count] = _compute(code, a, b)
            if not abs(registers[count]) < LARGEST:
                return -1
            at, count = at + _WORDS, count + 1
        elif code & (LESS if a < b else GREATER if a > b else EQUAL):
            at = at + _WORDS
        elif at[_ALTERNATIVE]:
            at = tree + at[_ALTERNATIVE]
        else:
            return -1
    return at[1]


_FORMULAS: dict[int, Callable[[Any, Any], Any]] = {
    MULTIPLY: lambda a, b: a * b,
    ADD: lambda a, b: a + b,
    SUBTRACT: lambda a, b: a - b,
    DIVIDE: lambda a, b: a / b,
    FLOOR_DIVIDE: lambda a, b: lanewise("floor", a / b),
    CEIL_DIVIDE: lambda a, b: lanewise("ceil", a / b),
    REMAINDER: lambda a, b: a - lanewise("floor", a / b) * b,
    MINIMUM: lambda a, b: select(a < b, a, b),
    MAXIMUM: lambda a, b: select(a > b, a, b),
    EXCEEDS: lambda a, b: a > b,
    AND: lambda a, b: cast(a, "int64") & cast(b, "int64"),
    OR: lambda a, b: cast(a, "int64") | cast(b, "int64"),
    BIT_LENGTH: lambda a, _: maximum((bitcast(abs(a), "int64") >> 52) - 1022, 0),  # the exponent
}


@traced
def _compute(code: Any, a: Any, b: Any) -> Any:
    result = a
    for each, formula in _FORMULAS.items():
        result = once_if(code == each, lambda _: cast(formula(a, b), "float64"), result)  # noqa: B023
    return result


def grown(tree: bytes, instructions: Sequence[Instruction], path: int) -> bytes:
    """The tree with one more path."""
    lines = [_FIELDS.pack(*each) + bytes(8) for each in (*instructions, Instruction(END, path))]
    new, at, shared = bytearray(tree), 0, 0
    with memoryview(new).cast("q") as words:
        while tree and shared < len(lines):
            if tree.startswith(lines[shared][: _FIELDS.size], 8 * at):
                at, shared = at + _WORDS, shared + 1
            elif words[at + _ALTERNATIVE]:
                at = words[at + _ALTERNATIVE]
            else:
                words[at + _ALTERNATIVE] = len(words)
                break
    return b"".join((new, *lines[shared:]))


class Template(NamedTuple):
    """Words, and for each that varies: its place, its register and whether it is a float."""

    words: bytes
    blanks: bytes


def template_of(recording: Recording, words: Sequence[Any]) -> Template:
    """Finish a recording with the instructions that these words need."""
    blanks = []
    for place, word in enumerate(words):
        if register := recording.operand(word)[0]:
            blanks += [place, register, isinstance(word, float)]
    return Template(pack_words([*map(value_of, words)]), pack_words(blanks))


@traced
def completed(template: int, registers: Span) -> int:
    """A new `bytes` from a `Template`, or 0 if memory ran out."""
    words, blanks = items_of(template)[0], items_of(template)[1]
    made: Any = new_bytes(words_of(words), length_of(words) >> 3)

    def fill(i: Any, _: None) -> None:
        place, register, is_float = (words_of(blanks)[i + j] for j in range(3))
        x = registers[register]
        words_of(made)[place] = select(is_float != 0, bitcast(x, "int64"), cast(x, "int64"))

    loop(0, select(made != 0, length_of(blanks) >> 3, 0), 3, fill, None, short=True)
    return made
