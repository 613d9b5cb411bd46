"""A launch: the kernels of one call as data, and the compiled function that runs them.

`Kernel.bind` gives a launch of one step, which takes the kernel's arrays in order. `on` says where
they come from instead, and `sequence` joins launches:

    target, indices, values = arguments(3)
    wide = temporary(nbytes)
    sequence(check.on(indices, STATUS), widen.on(wide, values), add.on(target, indices, wide))

No Python runs between the steps. A step reports a fault by writing the status word, which ends the
launch and calls the function that `raising` has named.
"""

import functools
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpukernels.jit.compiled import Native
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.objects import (
    Builtin,
    call_object,
    data_of,
    items_of,
    length_of,
    new_bytes,
    release,
    retain,
    words_of,
)
from cpukernels.runtime.pool import pool
from cpukernels.runtime.tasks import SPAWNED
from cpukernels.runtime.workspace import ALIGNMENT, Block, Workspace, borrow, per_thread
from cpukernels.simd import Span, address_of, inline, maximum, minimum, round_up, span_at, stack
from cpukernels.simd.calls import call_c

MOST_SLOTS = 16  # of one kernel
Table = tuple[Any, ...]  # ints and floats of 8 bytes each, which a launch carries within itself


@dataclass(eq=False)
class _Temporary:
    nbytes: int


class Slot(NamedTuple):
    """Where one of a step's arrays lies: so many bytes past a base."""

    base: int | str | _Temporary | Table | Array | None  # an int counts the call's arguments
    offset: int = 0

    def plus(self, nbytes: int) -> "Slot":
        """The same base, further on."""
        return Slot(self.base, self.offset + nbytes)


STATUS = Slot("status")  # an int64, which is 0 until a step finds a fault
# An int64 for each of the call's arguments; past 124, only up to the last that a slot names.
ADDRESSES = Slot("addresses")


def arguments(count: int) -> list[Slot]:
    """The first arguments of the call."""
    return [Slot(position) for position in range(count)]


def temporary(nbytes: int) -> Slot:
    """Aligned, unset bytes that last from the first step to the last."""
    return Slot(_Temporary(nbytes))


class Marks(np.ndarray[Any, Any]):
    """Zeros for a launch to mark. If they stay zero, its caller does nothing more."""


# Each is called before any thread's launch: with its program, an object that keeps the program's
# constants alive, and its arrays.
launch_listeners: list[Callable[..., None]] = []


class Step(NamedTuple):
    """One kernel, ready to run."""

    entry: int  # the address of its code
    parameters: Table
    slots: tuple[Slot, ...]
    threads: int
    workspace: Workspace
    on_fault: Callable[..., Any] | None = None


class Launch:
    """Steps that run in order. It checks nothing: the arrays must be what the kernels expect."""

    def __init__(self, *steps: Step) -> None:
        self.steps = steps

    def on(self, *given: Slot | Table | Array | None) -> "Launch":
        """The same steps on these slots, tables, constant arrays or None, for their arguments."""
        slots = [each if isinstance(each, Slot) else Slot(each) for each in given]

        def rewired(slot: Slot) -> Slot:
            return slots[slot.base].plus(slot.offset) if type(slot.base) is int else slot

        return Launch(*(x._replace(slots=tuple(map(rewired, x.slots))) for x in self.steps))

    def raising(self, on_fault: Callable[..., Any]) -> "Launch":
        """The same steps. After a fault, `on_fault(status, *the step's arrays)` is called.

        It must raise, or else do all of the call's work in another way.
        """
        return Launch(*(step._replace(on_fault=on_fault) for step in self.steps))

    @cached_property
    def function(self) -> Callable[..., None]:
        """A builtin that runs it on arrays, or None for those that are absent."""
        return self.builtin(brief=False)

    def builtin(self, *, brief: bool) -> Callable[..., None]:
        """Make a new `function`; see `launcher`."""
        fault = functools.partial(_raise_fault, self.steps)  # which keeps the constants alive
        return launcher(pack_words(encode(self.steps)), fault, brief=brief)

    def __call__(self, *arrays: Array | None) -> None:
        self.function(*arrays)


def sequence(*launches: Launch | None) -> Launch:
    """The steps of each launch in turn. None stands for no step."""
    return Launch(*(step for each in launches if each for step in each.steps))


# A program is int64 words: a header, each step with its slots and parameters, and the tables.
# A slot is the number of a base and an offset. The call's arguments follow the other bases.
_ARGUMENTS, _STEPS, _NBYTES, _WORKERS, _SLOT, _STEP_WORDS, _HEADER = range(7)
_ENTRY, _SLOTS, _WORDS, _TEAM, _STEP_HEADER = 0, 1, 2, 3, 8
_SHARED, _PRIVATE, _TEAM_WORDS = 2, 3, 5  # within a `Team`
_ZERO, _WORKSPACE, _STATUS, _ADDRESSES, _TABLES, _FIRST_ARGUMENT = range(6)
_STACKED_ARGUMENTS = 124  # the bases of more lie at the start of the workspace
_MOST_POINTERS, _STACKED_BASES = 2 + MOST_SLOTS, _FIRST_ARGUMENT + _STACKED_ARGUMENTS
# The builtin's state.
_PROGRAM, _PREPARE, _FAULT, _PER_THREAD, _BLOCK, _NONE, _BRIEF, _LISTENERS, _TELL = range(9)


def pack_words(words: Sequence[Any]) -> bytes:
    """Write each number as an int64 or a float64."""
    return struct.pack("".join(["d" if isinstance(x, float) else "q" for x in words]), *words)


def encode(steps: tuple[Step, ...]) -> list[Any]:
    """Give a program's words.

    The temporaries come first in the workspace. Behind them, each step has it to itself.
    """
    tables: list[Any] = []
    bases = [slot.base for step in steps for slot in step.slots]
    count, offsets = max((x + 1 for x in bases if type(x) is int), default=0), {}
    start = round_up(8 * (_FIRST_ARGUMENT + count), ALIGNMENT) * (count > _STACKED_ARGUMENTS)
    for each in dict.fromkeys(x for x in bases if isinstance(x, _Temporary)):
        offsets[each], start = start, start + round_up(each.nbytes, ALIGNMENT)

    def words(slot: Slot) -> tuple[int, int]:
        match slot.base:
            case int(position):
                return _FIRST_ARGUMENT + position, slot.offset
            case str(name):
                return _STATUS if name == "status" else _ADDRESSES, slot.offset
            case _Temporary():
                return _WORKSPACE, offsets[slot.base] + slot.offset
            case tuple(table):
                tables.extend(table)
                return _TABLES, 8 * (len(tables) - len(table)) + slot.offset
            case np.ndarray():
                return _ZERO, slot.base.ctypes.data + slot.offset
        return _ZERO, 0

    parts, nbytes = list[Any](), start
    for entry, parameters, slots, threads, workspace, _ in steps:
        private, shared = (round_up(each, ALIGNMENT) for each in workspace)
        nbytes = max(nbytes, start + shared + threads * private)
        if nbytes > sys.maxsize:
            raise MemoryError(f"the call needs {nbytes:,} bytes of workspace")
        team = pool.job_slot_address, threads, start, start + shared, private
        step = entry, len(slots), len(parameters), *team, *(x for s in slots for x in words(s))
        parts += *step, *parameters
    workers = max((step.threads - 1 for step in steps), default=0)
    return [count, len(steps), nbytes, workers, pool.job_slot_address, len(parts), *parts, *tables]


def _prepare(program: bytes) -> Block:
    nbytes, workers = struct.unpack_from("2q", program, 8 * _NBYTES)
    pool.spawn(workers)
    return borrow(nbytes)


def launcher(
    program: bytes | None, fault: Callable[[bytes], Any], *, brief: bool = False
) -> Callable[..., None]:
    """A builtin that runs a program on arrays. With None, its first argument is the program.

    A `brief` one keeps the GIL: letting go of it is a tenth of a call on a hundred elements.
    """
    constants = per_thread, "block", None, brief or None, launch_listeners, _tell
    return _launch.bind(program, _prepare, fault, *constants)


def _tell(program: bytes, state: tuple[Any, ...]) -> Callable[..., Any]:
    return lambda *arrays: [each(program, state, arrays) for each in launch_listeners.copy()]


def _raise_fault(steps: tuple[Step, ...], report: bytes) -> Callable[..., None]:
    """What to call with the launch's arguments, given a status and the step that set it."""
    status, number = struct.unpack("2q", report)
    step: Any = steps[number]
    return lambda *given: step.on_fault(
        status, *(given[x.base] if type(x.base) is int else x.base for x in step.slots)
    )


@inline
def _run_steps(program: Span, bases: Span) -> int:
    """Run until a step sets the status, and return the number of the last one. It needs no GIL."""
    pointers, team = stack("int64", _MOST_POINTERS), stack("int64", _TEAM_WORDS)
    step, number = program + _HEADER, 0
    bases[_TABLES] = address_of(step + program[_STEP_WORDS])
    for number in range(program[_STEPS]):  # noqa: B007
        for i in range(_TEAM_WORDS):
            team[i] = step[_TEAM + i]
        team[_SHARED] += bases[_WORKSPACE]
        team[_PRIVATE] += bases[_WORKSPACE]
        slots = step + _STEP_HEADER
        parameters = slots + 2 * step[_SLOTS]
        pointers[0], pointers[1] = address_of(team), address_of(parameters)
        for i in range(step[_SLOTS]):
            pointers[2 + i] = bases[slots[2 * i]] + slots[2 * i + 1]
        call_c(step[_ENTRY], address_of(pointers))
        if span_at(bases[_STATUS], "int64")[0]:
            break
        step = parameters + step[_WORDS]
    return number


@Builtin
def _launch(state: int, arrays: int, count: int) -> int:
    """Run a program. Python is asked only for more workspace or more workers."""
    own = items_of(state)
    source, words, block, start = own + _PROGRAM, stack("int64", 3), 0, 0
    if source[0] == own[_NONE]:
        source, arrays, count = span_at(arrays, "int64"), arrays + 8, count - 1
    program = words_of(source[0])
    if count < program[_ARGUMENTS]:
        call_c("PyErr_BadArgument")
        return 0
    if length_of(own[_LISTENERS]):
        words[0], words[1] = source[0], state
        tell = call_object(own[_TELL], address_of(words), 2)
        told = call_object(tell, arrays, count) if tell else 0
        release(tell)
        release(told)
        if not told:
            return 0
    if program[_NBYTES] or program[_WORKERS]:
        block = call_c("PyObject_GetAttr", own[_PER_THREAD], own[_BLOCK])
        fits = block != 0 and words_of(items_of(block)[1])[1] >= program[_NBYTES]
        if block and not (fits and span_at(program[_SLOT], "int64")[SPAWNED] >= program[_WORKERS]):
            release(block)
            block = call_object(own[_PREPARE], address_of(source), 1)
        if not block:
            return 0
        start = words_of(items_of(block)[1])[0]
    bases = stack("int64", _STACKED_BASES)
    if program[_ARGUMENTS] > _STACKED_ARGUMENTS:
        bases = span_at(start, "int64")
    words[0], bases[_ZERO], bases[_WORKSPACE] = 0, 0, start
    bases[_STATUS], bases[_ADDRESSES] = address_of(words), address_of(bases + _FIRST_ARGUMENT)
    for i in range(minimum(count, maximum(program[_ARGUMENTS], _STACKED_ARGUMENTS))):
        bases[_FIRST_ARGUMENT + i] = data_of(span_at(arrays, "int64")[i], own[_NONE])
    thread = call_c("PyEval_SaveThread") if own[_BRIEF] == own[_NONE] else 0
    words[1] = _run_steps(program, bases)
    if thread:
        call_c("PyEval_RestoreThread", thread)
    release(block)
    if not words[0]:
        return retain(own[_NONE])
    words[2] = new_bytes(words, 2)
    handler = call_object(own[_FAULT], address_of(words + 2), 1) if words[2] else 0
    result = call_object(handler, arrays, count) if handler else 0
    release(words[2])
    release(handler)
    return result


@_launch.twin
def _launch_in_python(state: tuple[Any, ...], *arrays: Any) -> None:
    program, status = np.frombuffer(state[_PROGRAM], np.int64), np.zeros(1, np.int64)
    if len(arrays) < program[_ARGUMENTS]:
        raise TypeError(f"the launch takes {program[_ARGUMENTS]} arrays, got {len(arrays)}")
    block, bases = (
        state[_PREPARE](state[_PROGRAM]),
        np.zeros(_FIRST_ARGUMENT + len(arrays), np.int64),
    )
    places = None, block.array, status, bases[_FIRST_ARGUMENT:], None, *arrays
    bases[:] = [0 if x is None else x.ctypes.data for x in places]
    number = _RUN_STEPS.entry_point(int, int)(program.ctypes.data, bases.ctypes.data)
    if status[0]:
        state[_FAULT](struct.pack("2q", status[0], number))(*arrays)


def _run_steps_at(program: int, bases: int) -> int:
    return _run_steps(span_at(program, "int64"), span_at(bases, "int64"))


_RUN_STEPS = Native(_run_steps_at, holds_gil=False)


@inline
def needs_of(program: Span) -> tuple[int, bool]:
    """Give a program's bytes of workspace, and whether the pool has yet to start its workers."""
    return program[_NBYTES], span_at(program[_SLOT], "int64")[SPAWNED] < program[_WORKERS]


@inline
def run_program(program: Span, addresses: Span, count: int, workspace: int) -> int:
    """Run a program on at most 124 arrays, and return its status. It needs no GIL."""
    bases, status = stack("int64", _STACKED_BASES), stack("int64", 1)
    status[0], bases[_ZERO], bases[_WORKSPACE] = 0, 0, workspace
    bases[_STATUS], bases[_ADDRESSES] = address_of(status), address_of(bases + _FIRST_ARGUMENT)
    for i in range(count):
        bases[_FIRST_ARGUMENT + i] = addresses[i]
    _run_steps(program, bases)
    return status[0]
