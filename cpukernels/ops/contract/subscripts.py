"""Reading the arguments of `einsum`: a label for each axis, and the order of the products."""

import functools
import operator
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

Labels = tuple[Any, ...]  # letters, or negative numbers for the axes that broadcast

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order of a sublist's numbers
_SEARCHES = "greedy", "optimal"


def from_sublists(given: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """Turn `a, [0, 1], b, [1, ...], [0]` into "AB,B...->A" and the operands."""

    def letter(x: Any) -> str:
        if x is not Ellipsis and (type(x) is bool or not 0 <= operator.index(x) < len(_LETTERS)):
            raise ValueError(f"einsum: a sublist holds {x!r}, expected ... or 0 to 51")
        return "..." if x is Ellipsis else _LETTERS[x]

    pairs = len(given) // 2
    try:
        terms = ["".join(map(letter, each)) for each in (*given[1::2], *given[2 * pairs :])]
    except TypeError:
        expected = "a string of subscripts and then the operands, or each operand and its sublist"
        raise TypeError(f"einsum: expected {expected}") from None
    return "->".join([",".join(terms[:pairs]), *terms[pairs:]]), tuple(given[: 2 * pairs : 2])


def _labels(term: str, rank: int, name: str) -> Labels:
    before, dots, after = term.partition("...")
    if not set(before + after) <= set(_LETTERS):
        raise ValueError(f"einsum: the subscripts of {name} are {term!r}, expected letters and ...")
    spare = rank - len(before + after)
    if spare < 0 or (spare and not dots):
        raise ValueError(f"einsum: the subscripts {term!r} do not fit the {rank} axes of {name}")
    return *before, *range(-spare, 0), *after


@functools.lru_cache(maxsize=256)
def parse(subscripts: str, ranks: tuple[int, ...]) -> tuple[tuple[Labels, ...], Labels]:
    """The labels of each operand, and of the result."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(ranks):
        raise ValueError(f"einsum: {subscripts!r} is for {len(terms)} operands, got {len(ranks)}")
    names = (f"operand {i}" for i in range(len(ranks)))
    inputs = tuple(map(_labels, terms, ranks, names))
    counts = Counter(label for each in inputs for label in each)
    spare = sum(type(label) is int for label in counts)
    if not arrow:
        right = "..." + "".join(sorted(x for x in counts if type(x) is str and counts[x] == 1))
    output = _labels(right, len(right.replace("...", "")) + spare, "the result")
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ValueError(f"einsum: the result has {right!r}, expected operands' labels, each once")
    return inputs, output


def search_of(optimize: Any, count: int) -> Any:
    """The name of a search of `numpy.einsum_path`, or else the path that `optimize` gives."""
    if optimize is None or type(optimize) is bool:
        return "greedy"
    given: list[Any] = [*optimize] if type(optimize) in (list, tuple) else [optimize, 0]
    first = given[0] if given and type(given[0]) is str else None
    if first in _SEARCHES and len(given) == 2 and type(given[1]) in (int, float):
        return first  # a product of two needs no limit on memory
    if first != "einsum_path":
        expected = "a bool, 'greedy', 'optimal' or a path of numpy.einsum_path"
        raise TypeError(f"einsum: optimize must be {expected}, got {optimize!r}")
    for step in given[1:]:
        fits = type(step) in (list, tuple) and all(x in range(count) for x in step)
        if not (fits and 0 < len(step) == len(set(step))):
            raise ValueError(f"einsum: the path has the step {step!r}, with {count} operands left")
        count -= len(step) - 1
    if count != 1:
        raise ValueError(f"einsum: the path leaves {count} operands, expected 1")
    return tuple(tuple(map(int, step)) for step in given[1:])
