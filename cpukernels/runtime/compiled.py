"""Functions that are compiled on first use and kept on disk, and how arguments reach them."""

import gc
import os
import struct
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numba.core import types

from cpukernels.runtime.disk_cache import Entry
from cpukernels.simd import Span
from cpukernels.simd.calls import call_routine
from cpukernels.simd.compiler import COMPILER_LOCK, Caller, MachineCode
from cpukernels.simd.tracing import Traced
from cpukernels.simd.types import SpanType, StaticType

if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler caught in mid-work
    os.register_at_fork(
        before=COMPILER_LOCK.acquire,
        after_in_parent=COMPILER_LOCK.release,
        after_in_child=COMPILER_LOCK.release,
    )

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
    """The compiler's many objects would have the garbage collector take a tenth of its time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


class Compiled:
    """A function, and its machine code for each signature so far. A subclass says who calls it."""

    caller: Caller

    def __init__(self, function: Callable[..., Any], fastmath: Iterable[str] = ()) -> None:
        self.function, self._fastmath = function, tuple(fastmath)
        self._loaded: dict[tuple[Any, ...], tuple[MachineCode, int]] = {}
        self.__doc__ = function.__doc__

    def load(self, *outlines: Any) -> tuple[MachineCode, int]:
        """The code and its address, for an outline, an element or an annotation per argument."""
        if outlines not in self._loaded:
            with COMPILER_LOCK:
                if outlines not in self._loaded:
                    code = self._read_or_compile(tuple(map(_numba_type, outlines)))
                    self._loaded[outlines] = code, code.address()
        return self._loaded[outlines]

    def _read_or_compile(self, signature: tuple[Any, ...]) -> MachineCode:
        entry = Entry(self.function, repr(signature))
        if dumped := entry.read():
            return MachineCode.load(dumped)
        for listener in compile_listeners:
            listener(self.function.__name__)
        with _without_collecting():
            code = MachineCode.compile(self.function, signature, self.caller, self._fastmath)
        entry.write(code.dump())
        return code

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

    def entry_point(self, *outlines: Any) -> Callable[..., Any]:
        """A builtin that checks nothing: the arrays must be what the function expects."""
        with COMPILER_LOCK:
            return self.load(*outlines)[0].entry_point()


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
