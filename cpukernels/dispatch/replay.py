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
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.symbolic import (
    ADD,
    AND,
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
    SUBTRACT,
    Instruction,
    Recording,
    value_of,
)
from cpukernels.runtime.launch import pack_words
from cpukernels.runtime.objects import items_of, length_of, new_bytes, words_of
from cpukernels.simd import Span, inline, view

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


@inline
def _compute(code: int, a: float, b: float) -> float:
    if code == MULTIPLY:
        return a * b
    if code == ADD:
        return a + b
    if code == SUBTRACT:
        return a - b
    if code == FLOOR_DIVIDE:
        return np.floor(a / b)
    if code == MINIMUM:
        return min(a, b)
    if code == MAXIMUM:
        return max(a, b)
    if code == EXCEEDS:
        return 1.0 if a > b else 0.0
    if code == DIVIDE:
        return a / b
    if code == AND:
        return float(int(a) & int(b))
    if code == OR:
        return float(int(a) | int(b))
    bits = 0
    while int(abs(a)) >> bits:
        bits += 1
    return float(bits)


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


@inline
def completed(template: int, registers: Span) -> int:
    """A new `bytes` from a `Template`, or 0 if memory ran out."""
    words, blanks = items_of(template)[0], items_of(template)[1]
    made = new_bytes(words_of(words), length_of(words) // 8)
    for i in range(0, length_of(blanks) // 8 if made else 0, 3):
        place, register, is_float = (
            words_of(blanks)[i],
            words_of(blanks)[i + 1],
            words_of(blanks)[i + 2],
        )
        if is_float:
            view(words_of(made), "float64")[place] = registers[register]
        else:
            words_of(made)[place] = int(registers[register])
    return made
