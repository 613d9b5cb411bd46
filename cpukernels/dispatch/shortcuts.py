"""The way that a repeated call takes: one look-up, one allocation and one launch, all compiled.

A call is known by its options, its settings, and a fingerprint: the types, dtypes, shapes and
strides of its arrays. That tells apart the dtypes that have kernels, but not two exotic ones.
"""

import struct
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.settings import SETTINGS
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import MOST_ARRAYS, Launch
from cpukernels.runtime.objects import (
    Builtin,
    axes_of,
    call_object,
    data_of,
    dtype_word,
    is_writeable,
    items_of,
    length_of,
    release,
    retain,
    type_of,
    words_of,
)
from cpukernels.runtime.pool import pool
from cpukernels.simd import Span, address_of, inline, span_at, stack
from cpukernels.simd.calls import call_c

_ROOM, _LARGEST = 400, 3 + 2 * 64  # words in a fingerprint, and for an array with 64 axes


class Shortcut(NamedTuple):
    """How to repeat a call. With `make` or `hazards`, one result is written by `launch`."""

    call: Callable[[tuple[Any, ...], Any], Any]  # of the inputs and `out`; it serves every case
    launch: Launch
    make: Callable[[], Array] | None  # a new result
    hazards: bytes | None  # for `out`; see `hazards_of`


_CALL, _LAUNCH, _MAKE, _HAZARDS = range(4)
_TABLE, _MISSED, _NDARRAY, _TUPLE, _NONE, _SETTINGS, _KEY, _POOL, _THREADS = range(9)


def hazards_of(inputs: tuple[Any, ...], out: Array, in_place: Container[int]) -> bytes:
    """For each input, the distances from its address to `out`'s at which the two may overlap.

    Three words: the distances lie strictly between the first two, and the third says whether
    a distance of 0 is allowed after all.
    """
    words, (low, high) = [], _reach(out)
    for position, x in enumerate(inputs):
        if x is None:
            words += [0, 0, 0]
        else:
            start, end = _reach(x)
            alike = (x.dtype, x.shape, x.strides) == (out.dtype, out.shape, out.strides)
            words += [start - high, end - low, alike and position in in_place]
    return struct.pack(f"{len(words)}q", *words)


def _reach(x: Array) -> tuple[int, int]:
    low, high = np.lib.array_utils.byte_bounds(x)
    return low - x.ctypes.data, high - x.ctypes.data


@inline
def _key(state: Span, inputs: int, options: int, out: int, algo: int) -> int:
    """A new tuple, or 0 if there are too many arrays or no memory."""
    if type_of(inputs) != state[_TUPLE] or length_of(inputs) >= MOST_ARRAYS:
        return 0
    words, used = stack("int64", _ROOM), 0
    for position in range(length_of(inputs) + 1):
        if used + _LARGEST > _ROOM:
            return 0
        x = items_of(inputs)[position - 1] if position else out
        words[used] = type_of(x)
        used += 1
        if type_of(x) == state[_NDARRAY]:
            rank, shape, strides = axes_of(x)
            words[used], words[used + 1] = dtype_word(x), rank
            used += 2
            for axis in range(rank):
                words[used], words[used + 1] = shape[axis], strides[axis]
                used += 2
    key = call_c("PyTuple_New", 5)
    if key:
        items, settings = items_of(key), stack("int64", 1)
        call_c("PyContextVar_Get", state[_SETTINGS], 0, address_of(settings))
        items[0] = call_c("PyBytes_FromStringAndSize", address_of(words), 8 * used)
        items[1], items[2] = retain(options), retain(algo)
        items[3] = call_c("PyObject_GetAttr", settings[0], state[_KEY])
        items[4] = call_c("PyObject_GetAttr", state[_POOL], state[_THREADS])
        release(settings[0])
        if not items[0]:
            release(key)
            key = 0
    return key


@inline
def _is_free(out: int, inputs: int, hazards: Span, none: int) -> bool:
    """Whether `out` may be written while the inputs are read."""
    for i in range(length_of(inputs)):
        distance = data_of(out, none) - data_of(items_of(inputs)[i], none)
        if hazards[3 * i] < distance < hazards[3 * i + 1] and (distance or not hazards[3 * i + 2]):
            return False
    return is_writeable(out)


@inline
def _take(shortcut: Span, inputs: int, out: int, none: int) -> int:
    arrays, count, hazards = stack("int64", MOST_ARRAYS), length_of(inputs), shortcut[_HAZARDS]
    if shortcut[_MAKE] != none:
        result = call_object(shortcut[_MAKE])
    elif hazards != none and _is_free(out, inputs, words_of(hazards), none):
        result = retain(out)
    else:
        arrays[0], arrays[1] = inputs, out
        return call_object(shortcut[_CALL], address_of(arrays), 2)
    if result:
        for i in range(count):
            arrays[i] = items_of(inputs)[i]
        arrays[count] = result
        launched = call_object(shortcut[_LAUNCH], address_of(arrays), count + 1)
        release(launched if launched else result)
        result = result if launched else 0
    return result


@Builtin
def _run(state: int, arguments: int, count: int) -> int:
    if count != 4:
        call_c("PyErr_BadArgument")
        return 0
    own, given = items_of(state), span_at(arguments, "int64")
    key = _key(own, given[0], given[1], given[2], given[3])
    shortcut = call_c("PyDict_GetItemWithError", own[_TABLE], key) if key else 0
    if shortcut:
        retain(shortcut)  # another thread may clear the table
        result = _take(items_of(shortcut), given[0], given[2], own[_NONE])
        release(shortcut)
    else:
        longer, hashable = stack("int64", 5), call_c("PyErr_Occurred") == 0
        call_c("PyErr_Clear")
        for i in range(4):
            longer[i] = given[i]
        longer[4] = key if key != 0 and hashable else own[_NONE]
        result = call_object(own[_MISSED], address_of(longer), 5)
    release(key)
    return result


def runner(table: dict[Any, Shortcut], missed: Callable[..., Any]) -> Callable[..., Any]:
    """A function of (inputs, options, out, algo).

    A call that is not in the table goes to `missed`, with one more argument: its key, or None.
    """
    constants = np.ndarray, tuple, None, SETTINGS, "shortcut_key", pool, "threads"
    return _run.bind(table, missed, *constants)
