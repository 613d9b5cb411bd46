"""Functions that are compiled on first use and kept on disk, and how arguments reach them."""

import atexit
import gc
import os
import struct
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numba.core import types

from cpukernels.runtime.disk_cache import Entry, note_sources
from cpukernels.runtime.interrupts import uninterrupted
from cpukernels.simd import Span
from cpukernels.simd.calls import call_routine
from cpukernels.simd.compiler import COMPILER_LOCK, Caller, MachineCode
from cpukernels.simd.float_mode import DEFAULT_MODE, swap_float_mode
from cpukernels.simd.tracing import Traced
from cpukernels.simd.types import SpanType, StaticType

if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler caught in mid-work
    os.register_at_fork(
        before=COMPILER_LOCK.acquire,
        after_in_parent=COMPILER_LOCK.release,
        after_in_child=COMPILER_LOCK.release,
    )


@atexit.register
def _finish_compiling() -> None:
    """After Ctrl-C the compiler runs on, and LLVM must not be torn down under it."""
    with COMPILER_LOCK:
        pass


# Each is called with a function's name before it is compiled, for progress displays.
compile_listeners: list[Callable[[str], None]] = []
# Each is called with the name, compile-time value (or None) and code of all that a plan binds.
use_listeners: list[Callable[[str, Any, MachineCode], None]] = []


@dataclass(frozen=True)
class Static:
    """Marks a kernel's parameter as a compile-time value: each one gets its own machine code.

    The value is plain data or a module-level traced function, since its `repr` keys the disk cache.
    """

    value: Any


def freeze(parameters: tuple[Any, ...]) -> tuple[Any, bytes]:
    """A named tuple's outline, which decides the machine code, and its numbers, which do not."""
    numbers: list[bytes] = []

    def outline(item: Any) -> Any:
        if isinstance(item, Static):
            return item
        if isinstance(item, tuple):
            return (type(item), *map(outline, item))
        is_float = isinstance(item, float)
        numbers.append(struct.pack("d" if is_float else "q", item))
        return float if is_float else int

    return outline(parameters), b"".join(numbers)


def _numba_type(outline: Any) -> Any:
    """The type for an outline, an element's name (a span of it) or an annotation."""
    if isinstance(outline, Static):
        return StaticType(outline.value)
    if isinstance(outline, str):
        return SpanType(outline)
    if isinstance(outline, tuple):
        return types.BaseTuple.from_types([_numba_type(each) for each in outline[1:]], outline[0])
    if issubclass(outline, tuple):
        return _numba_type((outline, *typing.get_type_hints(outline).values()))
    return {int: types.int64, float: types.float64, Span: SpanType("uint8")}[outline]


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Collect garbage only at the end. The compiler's many objects would have the collector take a
    tenth of its time, and llvmlite's finalisers must not be left to a thread that takes signals."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_collecting:
            gc.enable()


class Compiled:
    """A function, and its machine code for each signature so far. A subclass says who calls it."""

    caller: Caller

    def __init__(self, function: Callable[..., Any], fastmath: Iterable[str] = ()) -> None:
        self.function, self._fastmath = function, tuple(fastmath)
        self._loaded: dict[tuple[Any, ...], tuple[MachineCode, int]] = {}
        self.__doc__ = function.__doc__
        note_sources(function.__module__.partition(".")[0])

    def load(self, *outlines: Any) -> tuple[MachineCode, int]:
        """The code and its address, for an outline, an element or an annotation per argument."""
        if outlines not in self._loaded:
            uninterrupted(self._load, outlines, False)
        if outlines not in self._loaded:
            for listener in compile_listeners:
                listener(self.function.__name__)
            # Numba imports the function's module, and so would wait for a thread still doing that.
            spec = getattr(sys.modules.get(self.function.__module__), "__spec__", None)
            if getattr(spec, "_initializing", False):
                self._compile(outlines)
            else:
                uninterrupted(self._compile, outlines)
        return self._loaded[outlines]

    def _compile(self, outlines: tuple[Any, ...]) -> None:
        """Compile in the default floating-point mode: another could flush a constant for good."""
        with COMPILER_LOCK, _without_collecting():
            _SWAP_MODE._load((int,), True)
            swap = _SWAP_MODE.entry_point(int)
            before = swap(DEFAULT_MODE)
            try:
                self._load(outlines, True)
            finally:
                swap(before)

    def _load(self, outlines: tuple[Any, ...], may_compile: bool) -> None:
        with COMPILER_LOCK:
            if outlines in self._loaded:
                return
            signature = tuple(map(_numba_type, outlines))
            entry = Entry(self.function, repr(signature))
            if dumped := entry.read():
                code = MachineCode.load(dumped)
            elif may_compile:
                code = MachineCode.compile(self.function, signature, self.caller, self._fastmath)
                entry.write(code.dump())
            else:
                return
            self._loaded[outlines] = code, code.address()

    def _use(self, static: Any, *outlines: Any) -> int:
        code, address = self.load(*outlines)
        for listener in use_listeners:
            listener(self.function.__name__, static, code)
        return address


class Native(Compiled):
    """A function of integers and arrays that Python calls itself, without threads or workspace."""

    def __init__(self, function: Callable[..., Any], *, holds_gil: bool) -> None:
        super().__init__(function)
        self.caller = "Python" if holds_gil else "Python without the GIL"
        self._entry_points: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def entry_point(self, *outlines: Any) -> Callable[..., Any]:
        """A builtin that checks nothing: the arrays must be what the function expects."""
        if outlines not in self._entry_points:
            uninterrupted(self._add_entry_point, outlines, self.load(*outlines)[0])
        return self._entry_points[outlines]

    def _add_entry_point(self, outlines: tuple[Any, ...], code: MachineCode) -> None:
        with COMPILER_LOCK:
            if outlines not in self._entry_points:
                self._entry_points[outlines] = code.entry_point()


def _swap_mode(mode: int) -> int:
    return swap_float_mode(mode)


_SWAP_MODE = Native(_swap_mode, holds_gil=True)


class Interface(Traced):
    """The signature of routines that kernels call through an address, read from annotations.

    A routine is compiled once and serves every kernel, and a kernel serves every routine. The
    first parameter is the address for the caller, and a compile-time value for the routine.
    """

    def __init__(self, prototype: Callable[..., None]) -> None:
        self._annotations = tuple(typing.get_type_hints(prototype).values())[1:-1]
        parameters = tuple(map(_numba_type, self._annotations))
        super().__init__(lambda address, *rest: call_routine(address, parameters, rest))
        self.__doc__ = prototype.__doc__

    def routine(
        self, *, fastmath: Iterable[str] = ()
    ) -> Callable[[Callable[..., None]], "Routine"]:
        """Decorate a function that has this signature."""
        return lambda function: Routine(function, fastmath, self._annotations)


def interface(prototype: Callable[..., None]) -> Interface:
    """Declare an `Interface`, by a function that has only annotations and a docstring."""
    return Interface(prototype)


class Routine(Compiled):
    """One implementation of an `Interface`."""

    caller = "kernel"

    def __init__(
        self, function: Callable[..., None], fastmath: Iterable[str], annotations: tuple[Any, ...]
    ) -> None:
        super().__init__(function, fastmath)
        self._annotations = annotations

    def specialise(self, static: Any) -> MachineCode:
        return self.load(Static(static), *self._annotations)[0]

    def address(self, static: Any) -> int:
        """Where the code for this compile-time value is."""
        return self._use(static, Static(static), *self._annotations)
