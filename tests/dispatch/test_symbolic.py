"""A replayed recording against plain Python."""

import itertools
import math
import operator
import struct

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cpukernels.dispatch.replay import follow, grown, template_of
from cpukernels.dispatch.symbolic import MOST_REGISTERS, Recording, exceeds, larger, smaller
from cpukernels.jit.compiled import Native
from cpukernels.simd import span_at


def _follow(tree, registers, count):
    return follow(span_at(tree, "int64"), span_at(registers, "float64"), count)


FOLLOW = Native(_follow, holds_gil=True)
STEPS = [
    *(operator.add, operator.sub, operator.mul, min, max, operator.eq, operator.ge),
    lambda a, b: smaller(math.floor(a), 4) + larger(math.floor(b), math.floor(a)) * exceeds(a, b),
    lambda a, b: a // (b or 3),
    lambda a, b: a % (b or 3),
    lambda a, b: a / (b or 3),
    lambda a, b: math.ceil(0.3 * a) + math.floor(b / 7),
    lambda a, b: (math.floor(a) & -4) | math.floor(b),
    lambda a, b: abs(a) - math.floor(b).bit_length(),
    lambda a, b: (math.floor(a) >> 1) + (math.floor(b) << 2),
    lambda a, b: (5, 7)[math.floor(a) % 2] * -b,
    lambda a, b: float(np.float32(0.5) * a) + int(b),
]


def planner(steps, numbers):
    values = [*numbers, 0, 1, 6, 2.5]
    for step, i, j in steps:
        values.append(step(values[i % len(values)], values[j % len(values)]))
    return values


def replayed(tree, templates, numbers):
    code, registers = np.frombuffer(tree, np.int64), np.zeros(MOST_REGISTERS)
    registers[:4] = -0.0, *numbers
    path = FOLLOW.entry_point(int, int, int)(code.ctypes.data, registers.ctypes.data, 4)
    if path < 0:
        return None
    (words, blanks), kinds = templates[path]
    values = [*struct.unpack(kinds, words)]
    for place, register, _ in struct.iter_unpack("3q", blanks):
        values[place] = registers[register]
    return values


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99)), max_size=7),
    st.lists(st.tuples(*[st.integers(-9, 9)] * 3), min_size=20, max_size=20),
)
def test_a_tree_gives_the_planners_numbers_and_never_forgets_a_path(steps, calls):
    tree, templates = b"", []
    for numbers in calls:
        expected = planner(steps, numbers)
        if not tree or replayed(tree, templates, numbers) is None:
            recording = Recording()
            words = planner(steps, [*map(recording.given, numbers)])
            kinds = "".join("d" if isinstance(x, float) else "q" for x in words)
            templates.append((template_of(recording, words), kinds))
            tree = grown(tree, recording.instructions, len(templates) - 1)
        assert replayed(tree, templates, numbers) == expected
    assert all(replayed(tree, templates, x) == planner(steps, x) for x in calls)


def test_one_path_serves_both_outcomes_of_a_comparison_without_a_guard():
    recording = Recording()
    a, b, _ = map(recording.given, (2, 3, 0))
    templates = [(template_of(recording, [smaller(a, b), larger(a, b), exceeds(a, b)]), "qqq")]
    tree = grown(b"", recording.instructions, 0)
    for x, y in itertools.product((-(2**50), -1, 0, 1, 7, 2**50), repeat=2):
        expected = [min(x, y), max(x, y), x > y]
        assert replayed(tree, templates, (x, y, 0)) == expected
        assert [smaller(x, y), larger(x, y), exceeds(x, y)] == expected


def test_a_number_too_large_to_be_exact_is_left_to_python():
    recording = Recording()
    a, b, _ = map(recording.given, (2, 3, 0))
    templates = [(template_of(recording, [a * b]), "q")]
    tree = grown(b"", recording.instructions, 0)
    assert replayed(tree, templates, (2**25 + 1, 2**26 + 1, 0)) == [(2**25 + 1) * (2**26 + 1)]
    assert replayed(tree, templates, (2**27 + 1, 2**27 + 1, 0)) is None
