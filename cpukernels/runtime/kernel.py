"""`@kernel`: compiled loops that Python launches, with threads and workspace."""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterable
from typing import Any, overload

from cpukernels.jit.compiled import Compiled, freeze
from cpukernels.runtime.objects import (
    Builtin,
    call_object,
    data_of,
    items_of,
    release,
    retain,
    words_of,
)
from cpukernels.runtime.pool import pool
from cpukernels.runtime.tasks import RUNG, Team
from cpukernels.runtime.workspace import ALIGNMENT, Block, Workspace, arena, borrow
from cpukernels.simd import address_of, round_up, span_at, stack
from cpukernels.simd.calls import call_c

Launch = Callable[..., Any]

MOST_ARRAYS = 64
_POINTERS = 2 + MOST_ARRAYS  # after those to the team and the parameters
_NO_WORKSPACE = Workspace()

# The launcher's state, and the words of its first item. The last five of those are a `Team`.
_NUMBERS, _FROZEN, _PREPARE, _ARENA, _BLOCK, _NONE = range(6)
_ENTRY, _COUNT, _NBYTES, _TEAM = range(4)
_BOARD, _THREADS, _SHARED, _PRIVATE, _PRIVATE_BYTES = range(5)


@Builtin
def _launch(state: int, arrays: int, count: int) -> int:
    """Run a kernel without the GIL. Python is asked only for more workspace, or to wake workers."""
    bound = items_of(state)
    numbers, team, block = words_of(bound[_NUMBERS]), stack("int64", 5), 0
    if count != numbers[_COUNT]:
        call_c("PyErr_BadArgument")
        return 0
    for i in range(5):
        team[i] = numbers[_TEAM + i]
    if numbers[_NBYTES] or team[_THREADS] > 1:
        block = call_c("PyObject_GetAttr", bound[_ARENA], bound[_BLOCK])
        fits = block != 0 and words_of(items_of(block)[1])[1] >= numbers[_NBYTES]
        if block and (not fits or span_at(team[_BOARD], "int64")[RUNG] < team[_THREADS] - 1):
            release(block)
            block = call_object(bound[_PREPARE])
        if not block:
            return 0
        start = words_of(items_of(block)[1])[0]
        team[_SHARED] += start
        team[_PRIVATE] += start
    pointers = stack("int64", _POINTERS)
    pointers[0], pointers[1] = address_of(team), address_of(words_of(bound[_FROZEN]))
    for i in range(count):
        pointers[2 + i] = data_of(span_at(arrays, "int64")[i], bound[_NONE])
    thread = call_c("PyEval_SaveThread")
    call_c(numbers[_ENTRY], address_of(pointers))
    call_c("PyEval_RestoreThread", thread)
    release(block)
    return retain(bound[_NONE])


@_launch.twin
def _launch_in_python(state: tuple[Any, ...], *arrays: Any) -> None:
    entry, count, _, *members = struct.unpack("8q", state[_NUMBERS])
    if len(arrays) != count:
        raise TypeError(f"the kernel takes {count} arrays, got {len(arrays)}")
    block, team = state[_PREPARE](), (ctypes.c_int64 * 5)(*members)
    team[_SHARED] += block.array.ctypes.data
    team[_PRIVATE] += block.array.ctypes.data
    frozen = ctypes.create_string_buffer(state[_FROZEN])
    addresses = [ctypes.addressof(team), ctypes.addressof(frozen)]
    addresses += [0 if x is None else x.ctypes.data for x in arrays]
    pointers = (ctypes.c_void_p * _POINTERS)(*addresses)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry)(ctypes.addressof(pointers))


class Kernel(Compiled):
    """A function `(team, parameters, *spans)`, compiled by Numba in nopython mode.

    `parameters` is a named tuple of ints, floats, `Static`s and tuples of these.
    """

    caller = "launcher"

    def bind(
        self,
        parameters: tuple[Any, ...],
        elements: Iterable[str],
        threads: int = 1,
        workspace: Workspace = _NO_WORKSPACE,
    ) -> Launch:
        """Do all that can be done ahead. The result takes an array, or None, for each element.

        It checks nothing: the arrays must be what the kernel was told to expect.
        """
        (outline, frozen), spans = freeze(parameters), tuple(elements)
        assert len(spans) <= MOST_ARRAYS
        entry = self._use(None, Team, outline, *spans)
        private, shared = (round_up(each, ALIGNMENT) for each in workspace)
        nbytes = shared + threads * private
        if nbytes > sys.maxsize:
            raise MemoryError(f"{self.function.__name__} needs {nbytes:,} bytes of workspace")

        def prepare() -> Block:
            block = borrow(nbytes)
            pool.wake(threads - 1)
            return block

        team = Team(pool.board_address, threads, 0, shared, private)
        numbers = struct.pack("8q", entry, len(spans), nbytes, *team)
        return _launch.bind(numbers, frozen, prepare, arena, "block", None)


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(*, fastmath: Iterable[str]) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(function: Any = None, /, *, fastmath: Iterable[str] = ()) -> Any:
    """Declare a `Kernel`, with the LLVM `fastmath` flags that it names and no more."""
    return Kernel(function) if function else lambda each: Kernel(each, fastmath)
