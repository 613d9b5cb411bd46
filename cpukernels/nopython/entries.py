"""Watching a call in Python, to learn how compiled code can repeat it.

That is possible if the call was one launch, each of whose arrays is an argument, a view of one, a
result or a constant. Any other call, such as one that copies an argument first, stays in Python.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cpukernels.nopython import table
from cpukernels.nopython.table import NO_WORD, Conversion
from cpukernels.ops.elementwise.scalars import rule_for
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import Marks, launch_listeners

_SMALL = 4096  # bytes; the record of a formula's constants has fewer


class Located(NamedTuple):
    """An argument or a result. Its address is a word of the frame plus an offset."""

    array: Array
    word: int
    offset: int = 0


class Launched(NamedTuple):
    """A launch that has used the call's arguments."""

    program: bytes
    keeper: Any  # of the program's own constants
    arrays: list[Any]
    copies: dict[int, bytes]  # of what the other arrays without axes stood on, by position


def owner_of(x: Array) -> Array:
    """The array that `x` is a view of, or else `x`."""
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x


def address_of(x: Array) -> int:
    """Where an array's first element lies."""
    return x.ctypes.data


@contextmanager
def watching(given: dict[int, Located]) -> Iterator[list[Launched]]:
    """List this thread's launches on any of these arrays, which go by their `id`.

    One on none of them prepares a weight.
    """
    launches, thread = list[Launched](), threading.get_ident()

    def listen(program: bytes, keeper: Any, arrays: tuple[Any, ...]) -> None:
        if threading.get_ident() != thread:
            return
        owners: list[Any] = [x if x is None else owner_of(x) for x in arrays]
        if any(id(each) in given for each in owners):
            copies = {  # now, since other calls share the record of an operator's constants
                i: owner.tobytes()
                for i, (x, owner) in enumerate(zip(arrays, owners, strict=True))
                if x is not None and not x.ndim and id(owner) not in given and owner.nbytes < _SMALL
                if address_of(x) == address_of(owner)
            }
            launches.append(Launched(program, keeper, list(arrays), copies))

    try:
        launch_listeners.append(listen)
        yield launches
    finally:
        launch_listeners.remove(listen)


class Bound(NamedTuple):
    """Where a launch's arrays come from."""

    bindings: list[tuple[int, int]]
    marks: int  # bytes
    copies: list[Array]
    constants: "list[weakref.ref[Array]]"  # if one dies with the call, it was no constant


def bind(
    launch: Launched, given: dict[int, Located], out: Sequence[Array], results: Sequence[Located]
) -> Bound | None:
    """Trace each array to its source. None if the launch was not all of the call.

    It has to take each argument or a view of it, and `out` and the results themselves.
    """
    arrays, known = launch.arrays, dict(given)
    for result, x in zip(reversed(results), reversed(arrays), strict=False):
        # A result without axes has become a scalar, so only its place tells which array it was.
        was_x = x is not None and not x.ndim and not result.array.ndim
        known[id(x if was_x and x.dtype == result.array.dtype else result.array)] = result
    owners: list[Any] = [x if x is None else owner_of(x) for x in arrays]
    whole = {*known.keys() - given.keys(), *map(id, out)}
    if len(known) < len(given) + len(results) or len(arrays) > table.MOST_ARRAYS:
        return None
    if not (whole <= {*map(id, arrays)} and given.keys() <= {*map(id, owners)}):
        return None
    bound = Bound([], sum(x.nbytes for x in arrays if isinstance(x, Marks)), [], [])
    for position, (x, owner) in enumerate(zip(arrays, owners, strict=True)):
        if x is None:
            binding = NO_WORD, 0
        elif isinstance(x, Marks):
            binding = table.MARKS, 0
        elif id(x) in known:
            binding = known[id(x)][1:]
        elif id(owner) in given:
            _, word, offset = given[id(owner)]
            binding = word, offset + address_of(x) - address_of(owner)
        elif position in launch.copies:
            bound.copies.append(np.frombuffer(launch.copies[position], np.uint8))
            binding = NO_WORD, address_of(bound.copies[-1])
        else:
            bound.constants.append(weakref.ref(owner))
            binding = NO_WORD, address_of(x)
        bound.bindings.append(binding)
    return bound


def conversions(launch: Launched, scalars: Sequence[tuple[int, Any]]) -> list[Conversion] | None:
    """How an elementwise operator's scalars, given by word and value, become its constants.

    They take the result's dtype. None if the launch shows that they did not.
    """
    dtype, record, made = launch.arrays[-1].dtype, launch.copies.get(0, b""), []
    for i, (word, value) in enumerate(scalars):
        is_whole = not isinstance(value, float | np.floating)
        if dtype.kind not in "fiu" or (rule := rule_for(dtype.name, is_whole)) is None:
            return None
        made.append(Conversion(word, rule))
        with np.errstate(all="ignore"):
            if not record.startswith(np.asarray(value).astype(dtype).tobytes(), 8 * i):
                return None
    return made
