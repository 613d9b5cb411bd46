"""Classes of shapes: recording a call's plan, and deriving from it the shortcuts of other calls.

A class is the calls with the same dtypes, ranks and options, apart from options that are floats.
`symbolic.py` records a planner, and `replay.py` runs the recordings.

An extent or a stride that has had only one value in a class is pinned, which halves a recording.
When it takes a second value, the class starts anew.
"""

import functools
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Hosted
from cpukernels.dispatch.replay import Template, completed, follow, grown, template_of
from cpukernels.dispatch.symbolic import (
    LARGEST,
    MOST_REGISTERS,
    Recording,
    StandIn,
    Symbolic,
    pinned,
)
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import Launch, encode, launcher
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

Sizes = tuple[int | None, ...]  # the extents and strides of a call's arrays, axis by axis


class Planned(NamedTuple):
    """What a planner gives. Its numbers may be symbolic."""

    algo: str
    run: Launch | Hosted
    brief: bool
    kept: Any  # what the words below need alive
    results: list[int] | None
    hazards: list[int] | None


Planner = Callable[[list[Any], list[Any]], Planned]  # of a call's arrays and options


class Path(NamedTuple):
    """A `Shortcut` for many shapes, whose launch takes the program first."""

    call: Callable[..., Any]
    launch: Callable[..., Any]
    results: Template | None
    hazards: Template | None
    program: Template
    algo: str


class ShapeClass(NamedTuple):
    """The recordings of a class."""

    tree: bytes
    paths: tuple[Path, ...]
    served: Array  # counts the shapes that it has served
    attempts: int  # to record a path
    fixed: Sizes  # None for those that have varied


class Replan(Exception):
    """Sends a call on to Python, from a `Path` that cannot see it through."""


class Classes:
    """The classes of one family, by their keys.

    `derive` has to be compiled, so it waits until the family has met a second shape.
    """

    def __init__(self, forget_derived: Callable[[], None]) -> None:
        self.table: dict[Any, ShapeClass] = {}
        self.derive: list[Any] = [None]  # compiled code reads its one item
        self._first: dict[Any, Sizes] = {}  # the call that came before `derive`, by its key
        self._forget_derived = forget_derived

    def learn(self, key: Any, planner: Planner, arrays: Any, options: Any) -> None:
        """Record the plan of a call that has just run, from its class's second shape on."""
        sizes = tuple(n for x in arrays if x is not None for axis in _axes(x) for n in axis)
        if not self.derive[0]:
            self._first[key] = sizes
            if len(earlier := dict(self._first)) < 2:
                return
            self.derive[0] = derive = _derive.bind(self.table.get, np.ndarray, float, None)
            self.table.update((derive(x)[1], _new_class(earlier[x])) for x in earlier if x != key)
        shortcut, key = self.derive[0](key)
        if shortcut:  # it has a path, which has left this call to Python
            return
        if (known := self.table.get(key)) is None:
            if len(self.table) >= _MOST_CLASSES:
                self.table.clear()
            self.table[key] = _new_class(sizes)
            return
        fixed = tuple(a if a == b else None for a, b in zip(known.fixed, sizes, strict=True))
        tree, paths, served, attempts, _ = known if fixed == known.fixed else _new_class(fixed)
        is_repaid = attempts < _FREE_ATTEMPTS + served[0] // _SHAPES_PER_ATTEMPT
        if is_repaid and len(tree) < _TREE_BYTES:
            recording = Recording()
            # The plain plan has been made, so an error only shows what a recording cannot follow.
            with suppress(AttributeError, OverflowError, RecursionError, TypeError):
                path = self._path(recording, planner(*_symbols(recording, fixed, arrays, options)))
                tree, paths = grown(tree, recording.instructions, len(paths)), (*paths, path)
            recording.close()
            self.table[key] = ShapeClass(tree, paths, served, attempts + 1, fixed)

    def replan(self, *_: Any) -> None:
        """Serve as a path's `call`, and as its handler of faults: these need the exact plan.

        That plan then takes the derived one's place, so that no call is run twice for long.
        """
        self._forget_derived()
        raise Replan

    def _path(self, recording: Recording, planned: Planned) -> Path:
        algo, run, brief, kept, results, hazards = planned
        replan, program = partial(self.replan, run, kept), list[Any]()
        if isinstance(run, Launch):
            program, launch = encode(run.steps), launcher(None, replan, brief=brief)
        else:
            builder: Any = _builder(run, program, launcher(None, replan))
            launch = partial(_run_hosted, functools.lru_cache(maxsize=8)(builder))
        words = results, hazards, program
        templates: Any = [None if x is None else template_of(recording, x) for x in words]
        return Path._make((replan, launch, *templates, algo))


def _new_class(fixed: Sizes) -> ShapeClass:
    return ShapeClass(b"", (), np.zeros(1, np.int64), 0, fixed)


def _axes(x: Array) -> Any:
    return zip(x.shape, x.strides, strict=True)


def _symbols(recording: Recording, fixed: Sizes, arrays: Any, options: Any) -> tuple[Any, Any]:
    """Stand in for a call's arrays and options, with registers in the order of `_class_key`."""
    values = iter(fixed)

    def size(n: int) -> Any:
        return recording.given(n) if next(values) is None else pinned(recording.given(n))

    def stand_in(x: Array) -> StandIn:
        return StandIn(((size(n), size(step)) for n, step in _axes(x)), x.dtype)

    stand_ins = [x if x is None else stand_in(x) for x in arrays]
    return stand_ins, [recording.given(x) if type(x) is float else x for x in options]


def _builder(part: Any, words: list[Any], launch: Any) -> Callable[[bytes], Any] | None:
    """Append the numbers in a part of a `Hosted` to `words`.

    Give the function that makes the part anew from other words, or None for a constant.
    """
    start = 8 * len(words)
    if type(part) is Symbolic:
        words.append(part)
        read = struct.Struct("d" if isinstance(part, float) else "q").unpack_from
        return lambda data: read(data, start)[0]
    if isinstance(part, Launch):
        words += encode(part.steps)
        end = 8 * len(words)
        return lambda data: partial(launch, data[start:end])
    make: Any
    if isinstance(part, Hosted):
        items, make = part.parts, lambda filled: partial(part.function, *filled)
    elif isinstance(part, tuple):
        items, make = part, getattr(part, "_make", tuple)
    elif isinstance(part, partial) or getattr(part, "__closure__", None):
        raise TypeError("a function may hold sizes that no recording can replace")
    else:
        return None
    varying = [(i, each) for i, x in enumerate(items) if (each := _builder(x, words, launch))]

    def build(data: bytes) -> Any:
        filled = [*items]
        for i, each in varying:
            filled[i] = each(data)
        return make(filled)

    return build if varying or isinstance(part, Hosted) else None


def _run_hosted(build: Callable[[bytes], Any], program: bytes, *arrays: Any) -> Any:
    return build(program)(*arrays)


_GET, _NDARRAY, _FLOAT, _NONE = range(4)  # in `_derive`'s state
_ARRAYS, _OPTIONS, _ALGO, _SETTINGS = range(4)  # in a key
_TREE, _PATHS, _SERVED = range(3)
_CALL, _LAUNCH, _RESULTS, _HAZARDS, _PROGRAM, _NAME = range(6)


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
    registers, parts = stack("float64", MOST_REGISTERS), stack("int64", _NAME)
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
    for i in range(_RESULTS, _NAME):
        parts[i] = retain(path[i]) if path[i] == state[_NONE] else completed(path[i], registers)
    launch = call_c("PyMethod_New", path[_LAUNCH], parts[_PROGRAM]) if parts[_PROGRAM] else 0
    call, algo = retain(path[_CALL]), retain(path[_NAME])
    shortcut = new_tuple(call, launch, parts[_RESULTS], parts[_HAZARDS], algo)
    release(parts[_PROGRAM])
    release(known)
    return new_tuple(shortcut, class_key)
