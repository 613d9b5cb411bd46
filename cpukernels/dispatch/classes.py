"""Classes of shapes: recording a call's plan, and deriving from it the shortcuts of other calls.

A class is the calls with the same dtypes, ranks and options, apart from options that are floats.
`symbolic.py` records a planner, and `replay.py` runs the recordings.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.replay import Template, completed, follow, grown, template_of
from cpukernels.dispatch.symbolic import LARGEST, MOST_REGISTERS, Recording, StandIn
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import launcher
from cpukernels.runtime.objects import (
    Builtin,
    call_object,
    data_of,
    float_of,
    items_of,
    length_of,
    new_bytes,
    new_tuple,
    release,
    retain,
    type_of,
    words_of,
)
from cpukernels.simd import Span, address_of, inline, span_at, stack
from cpukernels.simd.calls import call_c

ROOM = 400  # words in a call's fingerprint
_MOST_CLASSES, _TREE_BYTES = 2048, 4 << 20
# Recording a plan takes as long as making a few, so a class must earn its further paths.
_FREE_ATTEMPTS, _SHAPES_PER_ATTEMPT = 32, 2

# Takes a call's arrays and options. Gives what must be kept alive, and the words of the results, of
# the hazards and of the program.
Planner = Callable[[list[Any], list[Any]], tuple[Any, ...]]


class Path(NamedTuple):
    """A `Shortcut` for many shapes, whose launch takes the program first."""

    call: Callable[..., Any]
    launch: Callable[..., Any]
    results: Template | None
    hazards: Template | None
    program: Template


class ShapeClass(NamedTuple):
    """The recordings of a class."""

    tree: bytes
    paths: tuple[Path, ...]
    served: Array  # counts the shapes that it has served
    attempts: int  # to record a path


class Replan(Exception):
    """Sends a call on to Python, from a `Path` that cannot see it through."""


def _replan(*_: Any) -> None:
    """Serve as a path's `call`, and as its handler of faults: these need the exact plan."""
    raise Replan


class Classes:
    """The classes of one family, by their keys.

    `derive` takes over a second to compile, so it waits until the family has met a second shape.
    """

    def __init__(self) -> None:
        self.table: dict[Any, ShapeClass] = {}
        self.derive: list[Any] = [None]  # compiled code reads its one item

    def learn(self, keys: Collection[Any], key: Any, planner: Planner, *given: Any) -> None:
        """Record the plan of a call that has just run, from its class's second shape on.

        `keys` are those of the family's shortcuts, and `given` the call's arrays and options.
        """
        if not self.derive[0]:
            if len(keys) < 2:
                return
            self.derive[0] = _derive.bind(self.table.get, np.ndarray, float, None)
            self.table.update((self.derive[0](x)[1], _new_class()) for x in [*keys] if x != key)
        shortcut, key = self.derive[0](key)
        if shortcut:  # it has a path, which has left this call to Python
            return
        if (known := self.table.get(key)) is None:
            if len(self.table) >= _MOST_CLASSES:
                self.table.clear()
            self.table[key] = _new_class()
            return
        tree, paths, served, attempts = known
        is_repaid = attempts < _FREE_ATTEMPTS + served[0] // _SHAPES_PER_ATTEMPT
        if is_repaid and len(tree) < _TREE_BYTES:
            recording = Recording()
            # The plain plan has been made, so an error only shows what a recording cannot follow.
            with suppress(AttributeError, OverflowError, RecursionError, TypeError):
                path = _record(recording, planner, *given)
                tree, paths = grown(tree, recording.instructions, len(paths)), (*paths, path)
            recording.close()
            self.table[key] = ShapeClass(tree, paths, served, attempts + 1)


def _new_class() -> ShapeClass:
    return ShapeClass(b"", (), np.zeros(1, np.int64), 0)


def _record(recording: Recording, planner: Planner, arrays: Any, options: Any) -> Path:
    """Run the planner on symbols, which take their registers in the order of `_class_key`."""

    def stand_in(x: Array) -> StandIn:
        axes = zip(x.shape, x.strides, strict=True)
        return StandIn(((recording.given(n), recording.given(step)) for n, step in axes), x.dtype)

    stand_ins = [x if x is None else stand_in(x) for x in arrays]
    symbols = [recording.given(x) if type(x) is float else x for x in options]
    kept, *words = planner(stand_ins, symbols)
    templates: Any = (None if x is None else template_of(recording, x) for x in words)
    keeping = partial(_replan, kept)
    return Path(keeping, launcher(None, keeping), *templates)


_GET, _NDARRAY, _FLOAT, _NONE = range(4)  # in `_derive`'s state
_ARRAYS, _OPTIONS, _ALGO, _SETTINGS = range(4)  # in a key
_TREE, _PATHS, _SERVED = range(3)
_CALL, _LAUNCH, _RESULTS, _HAZARDS, _PROGRAM, _PATH_FIELDS = range(6)


@inline
def _class_key(state: Span, key: Span, registers: Span) -> tuple[int, int]:
    """Move the extents, strides and floats from a call's key to registers, in this order.

    Give a new reference to what is left of the key, or 0, and the number of registers in use.
    """
    words, kept, count, used, i = words_of(key[_ARRAYS]), stack("int64", ROOM), 1, 1, 1
    kept[0], registers[0] = words[0], -0.0
    while 8 * i < length_of(key[_ARRAYS]):
        named = 3 if words[i] == state[_NDARRAY] else 1  # a type, and perhaps a dtype and a rank
        sizes = 2 * words[i + 2] if named == 3 else 0
        for j in range(named):
            kept[used + j] = words[i + j]
        for j in range(sizes):
            registers[count + j] = words[i + named + j]
        i, used, count = i + named + sizes, used + named, count + sizes
    options = call_c("PyTuple_New", length_of(key[_OPTIONS]))
    for j in range(length_of(options) if options else 0):
        option = items_of(key[_OPTIONS])[j]
        if type_of(option) == state[_FLOAT]:
            registers[count], count, option = float_of(option), count + 1, state[_FLOAT]
        items_of(options)[j] = retain(option)
    return new_tuple(
        new_bytes(kept, used), options, retain(key[_ALGO]), retain(key[_SETTINGS])
    ), count


@Builtin
def _derive(own: int, arguments: int, _count: int) -> int:
    """Take a call's key. Give a shortcut for its shape or None, and the key of its class."""
    state, key = items_of(own), items_of(span_at(arguments, "int64")[0])
    registers, parts = stack("float64", MOST_REGISTERS), stack("int64", _PATH_FIELDS)
    parts[0], count = _class_key(state, key, registers)
    class_key, number = parts[0], -1
    known = call_object(state[_GET], address_of(parts), 1) if class_key else 0
    fits = known != 0 and known != state[_NONE] and length_of(items_of(known)[_TREE]) > 0
    for i in range(count):
        fits = fits and abs(registers[i]) < LARGEST
    if fits:
        number = follow(words_of(items_of(known)[_TREE]), registers, count)
    if number < 0:
        release(known)
        return new_tuple(retain(state[_NONE]) if known else 0, class_key)
    span_at(data_of(items_of(known)[_SERVED], 0), "int64")[0] += 1
    path = items_of(items_of(items_of(known)[_PATHS])[number])
    for i in range(_RESULTS, _PATH_FIELDS):
        parts[i] = retain(path[i]) if path[i] == state[_NONE] else completed(path[i], registers)
    launch = call_c("PyMethod_New", path[_LAUNCH], parts[_PROGRAM]) if parts[_PROGRAM] else 0
    shortcut = new_tuple(retain(path[_CALL]), launch, parts[_RESULTS], parts[_HAZARDS])
    release(parts[_PROGRAM])
    release(known)
    return new_tuple(shortcut, class_key)
