"""The way that a warm call takes, without the GIL: one look-up, its allocations and its launch.

All call sites share one hash table of entries, which never change. Only Python adds to it, and a
full table is replaced by an empty one. A call holds a *seat* while it uses the table. The seat has
its workspace, and a count that is odd while it is taken: an old table is freed once every seat
that was taken at the time has been left.

    key      site, settings, threads | the frame's arguments, masked | how the arrays overlap
    entry    `Entry` | key | the frame's results | allocations | bindings | conversions | program
"""

import os
import threading
from array import array
from typing import Any, NamedTuple

import numpy as np

from cpukernels.jit.compiled import CFunction, Native, load_record
from cpukernels.jit.frames import ABORT, DONE, FIRST_ARGUMENT
from cpukernels.jit.operators import MEMINFO_FUNCTIONS
from cpukernels.nopython.mirror import MIRROR, Mirror, settings_number, thread_local_word
from cpukernels.ops.elementwise.scalars import Rule, convert_scalar
from cpukernels.runtime.launch import needs_of, run_program
from cpukernels.runtime.objects import call_object, new_bytes, release
from cpukernels.runtime.pool import pool
from cpukernels.runtime.tasks import THREADS
from cpukernels.runtime.workspace import ALIGNMENT, KEPT_BYTES
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    address_of,
    atomic_load,
    atomic_store,
    compare_and_swap,
    inline,
    round_up,
    span_at,
    stack,
)
from cpukernels.simd.calls import call_c

_CELL_BITS = 15
_CELLS = 1 << _CELL_BITS
MOST_ENTRIES, _MOST_BYTES = _CELLS // 2, 32 << 20
_SEATS, _SEAT_WORDS = 1024, ALIGNMENT // 8
_COUNT, _BLOCK, _BLOCK_BYTES = range(3)  # in a seat
_MIX = 0x5851F42D4C957F2D  # any odd number with well-mixed bits

MOST_WORDS, MOST_ARRAYS, MOST_CONVERSIONS = 1024, 31, 8  # of a call that gets an entry
# A request to Python is four words and the key. The key's threads are 0 for a call in `prange`.
FRAME, IS_WORKER, MAY_RETRY, CELL, KEY = range(5)
RETRY = -1  # an answer to a request: the settings' number was stale, and has been renewed
SITE, SETTINGS, POOL_THREADS, KEY_ARGUMENTS = range(4)
_REQUEST_WORDS = KEY + KEY_ARGUMENTS + MOST_WORDS + MOST_ARRAYS
# A binding is a word of the frame and an offset. These words are not the call's own.
FRAME_ADDRESS, CONSTANTS, MARKS = range(1, FIRST_ARGUMENT)
NO_WORD = -1


class Shared(NamedTuple):
    """The addresses that all sites have in common."""

    cells: int  # of the address of the current table
    seats: int
    last_seat: int  # the key of a thread-local word
    job_slot: int
    new_meminfo: int
    data_of_meminfo: int
    release_meminfo: int
    mirror: Mirror


class Header(NamedTuple):
    """The start of a site. A mask for each word of the arguments follows, then the `Extent`s."""

    run: int  # the address of `_call`
    serve: int  # a Python function of a request, which gives a status
    argument_words: int
    result_words: int
    extents: int
    in_prange: int
    shared: Shared


class Extent(NamedTuple):
    """An array of the frame that may overlap another."""

    word: int
    ndim: int
    itemsize: int


class Entry(NamedTuple):
    """The start of an entry. An allocation is a result's word in the frame, and its bytes."""

    allocations: int
    bindings: int  # one for each of the launch's arrays
    conversions: int
    marks: int  # bytes


class Conversion(NamedTuple):
    """How a scalar of the frame becomes a constant of an elementwise kernel."""

    word: int
    rule: Rule


_HEADER_WORDS = len(Header._fields) + len(Shared._fields) + len(Mirror._fields) - 2
_ENTRY_WORDS, _CONVERSION_WORDS = len(Entry._fields), 1 + len(Rule._fields)


def _call(site: int, frame_address: int) -> int:
    """Run a call, and give a status of `frames.py`."""
    status, may_retry = RETRY, True
    while status == RETRY:
        status, may_retry = _attempt(site, frame_address, may_retry), False
    return status


@inline
def _attempt(site: int, frame_address: int, may_retry: bool) -> int:
    """Run a call from its entry, or else have Python serve it."""
    header, frame = load_record(span_at(site, "int64"), 0, Header), span_at(frame_address, "int64")
    request, shared = stack("int64", _REQUEST_WORDS), header.shared
    key, thread_state = request + KEY, call_c("PyGILState_GetThisThreadState")
    is_alone = header.in_prange or not thread_state
    key[SITE], key[SETTINGS] = site, settings_number(shared.mirror, thread_state)
    key[POOL_THREADS] = 0 if is_alone else span_at(shared.job_slot, "int64")[THREADS]
    count, mixed = _complete_key(header, span_at(site, "int64") + _HEADER_WORDS, frame, key), 0
    for i in range(count):
        mixed = (mixed + key[i]) * _MIX
    cell = (mixed >> 64 - _CELL_BITS) & _CELLS - 1

    seat = _take_seat(shared)
    entry = _find(
        span_at(atomic_load(span_at(shared.cells, "int64"), 0), "int64"), cell, key, count
    )
    is_done = entry != 0 and _run(header, span_at(entry, "int64"), count, frame, seat)
    if seat[_BLOCK_BYTES] > KEPT_BYTES:
        _resize(seat, 0)
    atomic_store(seat, _COUNT, seat[_COUNT] + 1)
    if is_done:
        return DONE

    request[FRAME], request[IS_WORKER], request[CELL] = frame_address, thread_state == 0, cell
    request[MAY_RETRY] = may_retry
    gil = call_c("PyGILState_Ensure")
    request[0] = new_bytes(request, KEY + count)
    answer = call_object(header.serve, address_of(request), 1) if request[0] else 0
    status = call_c("PyLong_AsLongLong", answer) if answer else ABORT
    if not answer and not thread_state:  # a worker's exception ends with its hold on the GIL
        call_c("PyErr_WriteUnraisable", header.serve)
    release(answer)
    release(request[0])
    call_c("PyGILState_Release", gil)
    return status


@inline
def _complete_key(header: Header, masks: Span, frame: Span, key: Span) -> int:
    """Write the arguments' part of a key, and return the length of the whole."""
    for i in range(header.argument_words):
        key[KEY_ARGUMENTS + i] = frame[FIRST_ARGUMENT + i] & masks[i]
    overlaps = key + KEY_ARGUMENTS + header.argument_words
    starts = stack("int64", MOST_ARRAYS)
    lows, highs = stack("int64", MOST_ARRAYS), stack("int64", MOST_ARRAYS)
    for i in range(header.extents):
        x = load_record(masks + header.argument_words, i, Extent)
        start, shape = frame[x.word], frame + x.word + 1
        low, high, bits = start, start + x.itemsize, 0
        for axis in range(x.ndim):
            reach = (shape[axis] - 1) * shape[x.ndim + axis]
            low, high = (low + reach, high) if reach < 0 else (low, high + reach)
        for j in range(i):
            bits = 4 * bits + 2 * (start == starts[j]) + ((low < highs[j]) & (lows[j] < high))
        starts[i], lows[i], highs[i], overlaps[i] = start, low, high, bits
    return KEY_ARGUMENTS + header.argument_words + header.extents


@inline
def _take_seat(shared: Shared) -> Span:
    """Take this thread's last seat, which its cache holds, or else the first that is free."""
    number, tries = call_c("PyThread_tss_get", shared.last_seat), 0
    while True:
        seat = span_at(shared.seats, "int64") + number * _SEAT_WORDS
        count = atomic_load(seat, _COUNT)
        if not count & 1 and compare_and_swap(seat, _COUNT, count, count + 1):
            break
        number, tries = tries % _SEATS, tries + 1
    if tries:
        call_c("PyThread_tss_set", shared.last_seat, number)
    return seat


@inline
def _find(cells: Span, cell: int, key: Span, count: int) -> int:
    """The address of a key's entry, or 0."""
    while True:
        entry = atomic_load(cells, cell)
        if not entry:
            return 0
        known, differences = span_at(entry, "int64") + _ENTRY_WORDS, 0
        if known[SITE] == key[SITE]:  # so the keys are equally long
            for i in range(count):
                differences |= known[i] ^ key[i]
            if not differences:
                return entry
        cell = (cell + 1) & _CELLS - 1


@inline
def _resize(seat: Span, nbytes: int) -> None:
    call_c("PyMem_RawFree", seat[_BLOCK])
    seat[_BLOCK] = call_c("PyMem_RawMalloc", nbytes + ALIGNMENT) if nbytes else 0
    seat[_BLOCK_BYTES] = nbytes if seat[_BLOCK] else 0


@inline
def _run(header: Header, words: Span, key_words: int, frame: Span, seat: Span) -> bool:
    """Run an entry. Return False, with nothing allocated, if Python has to do the call instead."""
    entry, shared = load_record(words, 0, Entry), header.shared
    results = words + _ENTRY_WORDS + key_words
    allocations = results + header.result_words
    bindings = allocations + 2 * entry.allocations
    conversions = bindings + 2 * entry.bindings
    program = conversions + _CONVERSION_WORDS * entry.conversions

    constants, addresses = stack("int64", MOST_CONVERSIONS), stack("int64", MOST_ARRAYS)
    nbytes, lacks_workers = needs_of(program)
    for i in range(entry.conversions):
        conversion = load_record(conversions, i, Conversion)
        constants[i] = frame[conversion.word]
        if not convert_scalar(conversion.rule, constants + i):
            return False
    if seat[_BLOCK_BYTES] < nbytes + entry.marks:
        _resize(seat, nbytes + entry.marks)
    if lacks_workers or seat[_BLOCK_BYTES] < nbytes + entry.marks:
        return False
    workspace = round_up(seat[_BLOCK], ALIGNMENT)
    marks = span_at(workspace + nbytes)
    for i in range(entry.marks):
        marks[i] = 0
    frame[FRAME_ADDRESS], frame[CONSTANTS] = address_of(frame), address_of(constants)
    frame[MARKS] = address_of(marks)

    for i in range(header.result_words):
        frame[FIRST_ARGUMENT + header.argument_words + i] = results[i]
    has_failed = False
    for i in range(entry.allocations):
        result = frame + allocations[2 * i]
        result[0] = call_c(shared.new_meminfo, allocations[2 * i + 1], CACHE_LINE)
        result[1] = call_c(shared.data_of_meminfo, result[0]) if result[0] else 0
        has_failed |= result[0] == 0
    for i in range(entry.bindings):
        word = bindings[2 * i]
        addresses[i] = bindings[2 * i + 1] + (0 if word == NO_WORD else frame[word])
    has_failed = has_failed or run_program(program, addresses, entry.bindings, workspace) != 0
    for i in range(entry.marks):
        has_failed |= marks[i] != 0
    for i in range(entry.allocations if has_failed else 0):
        if frame[allocations[2 * i]]:
            call_c(shared.release_meminfo, frame[allocations[2 * i]])
    return not has_failed


def _store(address: int, word: int) -> None:
    atomic_store(span_at(address, "int64"), 0, word)


_CALL, _STORE = CFunction(_call), Native(_store, holds_gil=True)


def address(words: "array[int]") -> int:
    """Where the words lie."""
    return words.buffer_info()[0]


class _Table:
    """Python's side: the memory of the entries."""

    def __init__(self) -> None:
        self._current, self._last_seat = array("q", [0]), thread_local_word()
        self._seats = np.zeros((_SEATS, _SEAT_WORDS), np.int64)
        self._cells = array("q", bytes(8 * _CELLS))
        self._current[0] = address(self._cells)
        self.entries: dict[bytes, tuple[Any, ...]] = {}
        self._nbytes = 0
        self._retired: list[tuple[Any, ...]] = []  # the seats taken, their counts, and the memory
        self.reset()

    def reset(self) -> None:
        """Free the lock and the seats, as a forked child must."""
        self._lock, counts = threading.RLock(), self._seats[:, _COUNT]
        counts += counts & 1

    def header(self, serve: Any, *sizes: int) -> Header:
        """Begin a site, which must keep `serve` alive. The first compiles the code."""
        self._store = _STORE.entry_point(int, int)
        places = address(self._current), self._seats.ctypes.data, self._last_seat
        shared = Shared._make((*places, pool.job_slot_address, *MEMINFO_FUNCTIONS, MIRROR))
        return Header._make((_CALL.load(int, int)[1], id(serve), *sizes, shared))

    def add(self, cell: int, key: bytes, entry: "array[int]", kept: Any) -> None:
        """Publish an entry, and keep alive what it points to."""
        with self._lock:
            if key in self.entries:
                return
            if len(self.entries) >= MOST_ENTRIES or self._nbytes > _MOST_BYTES:
                self.clear()
            self._free_retired()
            self.entries[key], cells = (entry, kept), self._cells
            self._nbytes += 8 * len(entry) + len(key)
            while cells[cell]:
                cell = (cell + 1) % _CELLS
            self._store(address(cells) + 8 * cell, address(entry))

    def clear(self) -> None:
        """Have Python serve every call anew."""
        with self._lock:
            if not self.entries:
                return
            old, counts = (self._cells, self.entries), self._seats[:, _COUNT]
            self._retired.append((slice(None), counts.copy(), old))  # in case of Ctrl-C
            self._cells, self.entries, self._nbytes = array("q", bytes(8 * _CELLS)), {}, 0
            self._store(address(self._current), address(self._cells))
            seen = counts.copy()
            self._retired[-1] = np.flatnonzero(seen & 1), seen[seen & 1 == 1], old
            self._free_retired()

    def _free_retired(self) -> None:
        if self._retired:
            counts = self._seats[:, _COUNT]
            self._retired = [x for x in self._retired if (counts[x[0]] == x[1]).any()]


table = _Table()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=table.reset)
