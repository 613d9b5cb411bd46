"""The way that a repeated call takes: one look-up, one allocation and one launch, all compiled.

A call is known by a fingerprint of its arrays (types, dtypes, shapes and strides) and by its
context: options, `algo`, settings and threads. The fingerprint tells apart the dtypes that have
kernels, but not two exotic ones.

Hashing the context would be a third of a small call, and it is mostly the very same objects each
time. So before the table stands a list of recent calls, which compares only their addresses. Behind
it stand the classes of shapes, from which `classes.py` derives the shortcut for a new one.

A call joins that list only when it comes a second time. Freeing the entry that it displaces, which
has long left the caches, takes longer than deriving a shortcut.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.classes import ROOM, Classes, Replan
from cpukernels.dispatch.settings import SETTINGS
from cpukernels.runtime.arrays import Array, Result, c_strides
from cpukernels.runtime.objects import (
    Builtin,
    array_or_scalar,
    axes_of,
    call_object,
    data_of,
    dtype_word,
    is_writeable,
    items_of,
    length_of,
    new_array,
    new_bytes,
    new_tuple,
    numpy_api,
    release,
    retain,
    type_of,
    words_of,
)
from cpukernels.runtime.pool import pool
from cpukernels.runtime.results import RECYCLED
from cpukernels.runtime.tasks import THREADS
from cpukernels.simd import Span, address_of, cast, inline, span_at, stack
from cpukernels.simd.calls import call_c

_LARGEST = 3 + 2 * 64  # words in a fingerprint, for an array with 64 axes
_MOST_INPUTS, _MOST_ARRAYS = 63, 128  # with the results
_SLOT_BITS = 8
_MIX = 0x5851F42D4C957F2D  # any odd number with well-mixed bits


class Shortcut(NamedTuple):
    """How to repeat a call. With `results` or `hazards`, it is `launch(*inputs, *results)`."""

    call: Callable[..., Any]  # of the inputs, `out` and the public arguments; it serves every case
    launch: Callable[..., Any]
    results: bytes | None  # the new arrays; see `results_of`
    hazards: bytes | None  # for `out`; see `hazards_of`
    algo: str = ""


_CALL, _LAUNCH, _RESULTS, _HAZARDS = range(4)
_INPUTS, _OPTIONS, _OUT, _ALGO, _PUBLIC, _SHORTCUT_KEY, _MISSED_COUNT = range(7)
_GET, _RECENT, _MISSED, _JOB_SLOT, _NDARRAY, _TUPLE, _NONE, _SETTINGS, _KEY, _TYPE_ERROR = range(10)
_API, _DERIVE, _REPLAN, _SEEN = range(10, 14)
_KNOWN, _SHORTCUT = range(2)  # in a recent call's entry


def results_of(results: Sequence[Result]) -> list[int] | None:
    """Describe new arrays, unless one is so large that `runtime/results.py` has to make it.

    Their number comes first. Each has its dtype, whether it is not in C order, its rank, its shape
    and its strides. The caller keeps the dtypes alive.
    """
    words = [len(results)]
    for shape, dtype, strides, _ in results:
        if math.prod(shape) * dtype.itemsize >= RECYCLED.start:
            return None
        permuted = strides != c_strides(shape, dtype.itemsize)
        words += [id(dtype), permuted, len(shape), *shape, *strides]
    return words


def hazards_of(inputs: tuple[Any, ...], out: Array, in_place: Container[int]) -> list[int]:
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
    return words


def _reach(x: Array) -> tuple[int, int]:
    """The offsets of an array's lowest byte, and of the one past its highest."""
    ends = [
        ((extent - 1) * stride, stride < 0)
        for extent, stride in zip(x.shape, x.strides, strict=True)
    ]
    return sum(n for n, back in ends if back), sum(n for n, back in ends if not back) + x.itemsize


@inline
def _fingerprint(state: Span, given: Span, words: Span) -> int:
    """Write it, and return its length: 0 if there are too many arrays or options."""
    inputs, options, used = given[_INPUTS], given[_OPTIONS], 1
    if type_of(inputs) != state[_TUPLE] or type_of(options) != state[_TUPLE]:
        return 0
    if length_of(inputs) > _MOST_INPUTS:
        return 0
    words[0] = span_at(data_of(state[_JOB_SLOT], 0), "int64")[THREADS]
    for position in range(length_of(inputs) + 1):
        if used + _LARGEST + length_of(options) + 3 > ROOM:
            return 0
        x = items_of(inputs)[position - 1] if position else given[_OUT]
        words[used] = type_of(x)
        used += 1
        if type_of(x) == state[_NDARRAY]:
            rank, shape, strides = axes_of(x)
            words[used], words[used + 1] = dtype_word(x), rank
            used += 2
            for axis in range(rank):
                words[used], words[used + 1] = shape[axis], strides[axis]
                used += 2
    return used


@inline
def _with_addresses(words: Span, used: int, given: Span, settings: int) -> tuple[int, int]:
    """Append the context's addresses. Return the new length, and a hash of all words."""
    count, mixed = length_of(given[_OPTIONS]), 0
    for i in range(count):
        words[used + i] = items_of(given[_OPTIONS])[i]
    used += count + 3
    words[used - 3], words[used - 2], words[used - 1] = count, given[_ALGO], settings
    for i in range(used):
        mixed = (mixed << 5) - mixed + words[i]
    return used, mixed * _MIX


@inline
def _holds(some_bytes: int, words: Span, count: int) -> bool:
    if length_of(some_bytes) != 8 * count:
        return False
    differences = 0
    for i in range(count):
        differences |= words_of(some_bytes)[i] ^ words[i]
    return differences == 0


@inline
def _find(state: Span, given: Span) -> tuple[int, int]:
    """New references to the call's shortcut, and to its key if that was made.

    Either may be 0. With no shortcut, an exception may be pending.
    """
    words, found = stack("int64", ROOM), stack("int64", 1)
    arrays = _fingerprint(state, given, words)
    if not arrays:
        return 0, 0
    call_c("PyContextVar_Get", state[_SETTINGS], 0, address_of(found))
    settings, options, algo = found[0], given[_OPTIONS], given[_ALGO]
    used, mixed = _with_addresses(words, arrays, given, settings)
    slot = (mixed >> 64 - _SLOT_BITS) & (1 << _SLOT_BITS) - 1
    entry = call_c("PySequence_GetItem", state[_RECENT], slot)
    if entry != state[_NONE] and _holds(items_of(entry)[_KNOWN], words, used):
        shortcut = retain(items_of(entry)[_SHORTCUT])
        release(entry)
        release(settings)
        return shortcut, 0
    release(entry)
    name = call_c("PyObject_GetAttr", settings, state[_KEY])
    found[0] = key = new_tuple(new_bytes(words, arrays), retain(options), retain(algo), name)
    shortcut = call_object(state[_GET], address_of(found), 1) if key else 0
    if shortcut == state[_NONE]:
        release(shortcut)
        derive = call_c("PySequence_GetItem", state[_DERIVE], 0)
        pair = call_object(derive, address_of(found), 1) if derive != state[_NONE] else 0
        shortcut = retain(items_of(pair)[0]) if pair and items_of(pair)[0] != state[_NONE] else 0
        release(pair)
        release(derive)
    seen = span_at(data_of(state[_SEEN], 0), "int64") + slot
    if shortcut and seen[0] != mixed:
        seen[0] = mixed
    elif shortcut:
        # An entry keeps its objects alive, so that no others get their addresses.
        known = new_bytes(words, used)
        entry = new_tuple(known, retain(shortcut), retain(options), retain(algo), retain(settings))
        if entry:
            call_c("PyList_SetItem", state[_RECENT], slot, entry)
        else:  # memory ran out
            release(shortcut)
            shortcut = 0
    elif _caught(state[_TYPE_ERROR]):  # an option is unhashable, which the checks will name
        release(key)
        key = 0
    release(settings)
    return shortcut, key


@inline
def _caught(kind: int) -> bool:
    """Clear a pending exception of this kind. Return whether there was one."""
    matches = cast(call_c("PyErr_ExceptionMatches", kind), "int32") != 0
    if matches:
        call_c("PyErr_Clear")
    return matches


@inline
def _is_free(out: int, inputs: int, hazards: Span, none: int) -> bool:
    """Whether `out` may be written while the inputs are read."""
    for i in range(length_of(inputs)):
        distance = data_of(out, none) - data_of(items_of(inputs)[i], none)
        if hazards[3 * i] < distance < hazards[3 * i + 1] and (distance or not hazards[3 * i + 2]):
            return False
    return is_writeable(out)


@inline
def _allocate(api: Span, results: Span, arrays: Span) -> int:
    """Make the arrays that `results_of` describes, up to the first that fails. Count them."""
    each = results + 1
    for i in range(results[0]):
        rank, shape = each[2], each + 3
        arrays[i] = new_array(api, each[0], rank, shape, each[1] * address_of(shape + rank))
        if not arrays[i]:
            return i
        each = shape + 2 * rank
    return results[0]


@inline
def _returned(api: Span, results: Span, count: int) -> int:
    """Trade the references to the results for the one result, or for a tuple of them."""
    if count == 1:
        return array_or_scalar(api, results[0])
    together = call_c("PyTuple_New", count)
    for i in range(count):
        each = array_or_scalar(api, results[i]) if together else results[i]
        if together and each:
            items_of(together)[i] = each
        else:
            release(together if together else each)
            together = 0
    return together


@inline
def _take(state: Span, shortcut: Span, given: Span) -> int:
    inputs, out, none, api = given[_INPUTS], given[_OUT], state[_NONE], words_of(state[_API])
    arrays, count = stack("int64", _MOST_ARRAYS), length_of(inputs)
    for i in range(count):
        arrays[i] = items_of(inputs)[i]
    if shortcut[_RESULTS] != none:
        wanted = words_of(shortcut[_RESULTS])[0]
        made = _allocate(api, words_of(shortcut[_RESULTS]), arrays + count)
    elif shortcut[_HAZARDS] != none and _is_free(out, inputs, words_of(shortcut[_HAZARDS]), none):
        wanted, made, arrays[count] = 1, 1, retain(out)
    else:
        arrays[0], arrays[1], arrays[2] = inputs, out, given[_PUBLIC]
        return call_object(shortcut[_CALL], address_of(arrays), 3)
    done = call_object(shortcut[_LAUNCH], address_of(arrays), count + made) if made == wanted else 0
    if not (done and made):  # a run without results returns its own
        for i in range(made):
            release(arrays[count + i])
        return done
    release(done)
    return out if out != none else _returned(api, arrays + count, made)


@Builtin
def _run(state: int, arguments: int, count: int) -> int:
    if count != _PUBLIC + 1:
        call_c("PyErr_BadArgument")
        return 0
    own, given = items_of(state), span_at(arguments, "int64")
    shortcut, key = _find(own, given)
    result = 0
    if shortcut:
        result = _take(own, items_of(shortcut), given)
        release(shortcut)
    # Any other exception stays, such as Ctrl-C while an option's own `__hash__` ran.
    if not result and (not call_c("PyErr_Occurred") or _caught(own[_REPLAN])):
        longer = stack("int64", _MISSED_COUNT)
        for i in range(count):
            longer[i] = given[i]
        longer[_SHORTCUT_KEY] = key if key else own[_NONE]
        result = call_object(own[_MISSED], address_of(longer), _MISSED_COUNT)
    if key:
        release(key)
    return result


@_run.twin
def _run_in_python(state: tuple[Any, ...], *arguments: Any) -> Any:
    return state[_MISSED](*arguments, None)


class Shortcuts:
    """The shortcuts of one family."""

    def __init__(self) -> None:
        self.table: dict[Any, Shortcut] = {}
        self.classes = Classes(self._forget_recent)
        self._recent: list[Any] = [None] * (1 << _SLOT_BITS)
        self._seen = np.zeros(1 << _SLOT_BITS, np.int64)  # the last hash that missed each slot

    def runner(self, missed: Callable[..., Any]) -> Callable[..., Any]:
        """A function of (inputs, options, out, algo, the public arguments).

        A call that is not in the table goes to `missed` with one more argument: its key, or None.
        """
        return self._bind(self._recent, missed, "shortcut_key")

    def for_profile(self, key: Any) -> tuple[str, Callable[..., Any]] | None:
        """The algorithm of a call that has a shortcut, and a `runner` that takes it even while
        calls are logged. Where the other would turn to `missed`, this one raises `Replan`."""
        derive = self.classes.derive[0]
        if shortcut := self.table.get(key) or (derive and derive(key)[0]):
            return shortcut[-1], self._bind([None] * len(self._recent), self.classes.replan, "key")
        return None

    def _bind(self, recent: list[Any], missed: Callable[..., Any], key: str) -> Callable[..., Any]:
        """`key` names the field of `Settings` that becomes part of a call's key."""
        constants = pool.job_slot, np.ndarray, tuple, None, SETTINGS, key, TypeError
        more = numpy_api(), self.classes.derive, Replan, self._seen
        return _run.bind(self.table.get, recent, missed, *constants, *more)

    def clear(self) -> None:
        self.table.clear()
        self.classes.table.clear()
        self._forget_recent()

    def _forget_recent(self) -> None:
        self._recent[:] = [None] * len(self._recent)
