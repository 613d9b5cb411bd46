"""Functions that are compiled on first use and kept on disk, and how arguments reach them."""

import atexit
import functools
import gc
import operator
import os
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from numba.core import types

from cpukernels.jit.compiler import COMPILER_LOCK, Caller, MachineCode
from cpukernels.jit.disk_cache import Entry, note_sources
from cpukernels.jit.float_mode import DEFAULT_MODE, swap_float_mode
from cpukernels.jit.interrupts import uninterrupted
from cpukernels.jit.notice import announcing
from cpukernels.jit.tracing import Span, emit, from_numba, to_numba, traced
from cpukernels.jit.types import FnType, SpanType, StaticType

if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler caught in mid-work
    os.register_at_fork(
        before=COMPILER_LOCK.acquire,
        after_in_parent=COMPILER_LOCK.release,
        after_in_child=COMPILER_LOCK.release,
    )


@atexit.register
def _finish_compiling() -> None:
    """Wait for a compilation that runs on after Ctrl-C, lest LLVM be torn down under it."""
    with COMPILER_LOCK:
        pass


T = TypeVar("T")
F = TypeVar("F", bound="Fn")

# Each is called with a function's name before it is compiled, for progress displays. While there is
# any, a long compilation shows no notice of its own.
compile_listeners: list[Callable[[str], None]] = []
# Each is called with the name, compile-time value (or None) and code of all that a plan binds.
use_listeners: list[Callable[[str, Any, MachineCode], None]] = []


@dataclass(frozen=True)
class Static(Generic[T]):
    """Marks a kernel's parameter as a compile-time value: each one gets its own machine code.

    The value is plain data or a module-level traced function, since its `repr` keys the disk cache.
    """

    value: T

    if TYPE_CHECKING:  # a kernel sees the value itself

        def __getattr__(self, name: str) -> Any: ...


class Fn:
    """The address of a routine: code that is compiled once, and called by any number of kernels.

    A subclass declares a signature, by a `__call__` that has only annotations. `Routine.of` makes
    an instance, which goes to a kernel among its parameters. Made with no arguments, it is null.
    """

    def __init__(self, routine: "Routine[Any] | None" = None, static: Any = None) -> None:
        self._routine, self.static = routine, static

    def __bool__(self) -> bool:
        return self._routine is not None

    def __index__(self) -> int:
        """Compile the routine, or load it, and give its address."""
        return self._routine.address(self.static) if self._routine else 0

    if TYPE_CHECKING:
        present: Any  # in a traced function, which sees an `FnValue`

    @property
    def _numba_type_(self) -> Any:
        return _numba_type(type(self))

    @classmethod
    @functools.cache
    def annotations(cls) -> tuple[Any, ...]:
        """The annotations of the routines' run-time parameters."""
        return tuple(typing.get_type_hints(vars(cls)["__call__"]).values())[:-1]

    @classmethod
    def routine(
        cls, *, fastmath: Iterable[str] = ()
    ) -> Callable[[Callable[..., None]], "Routine[Self]"]:
        """Decorate a function that takes a compile-time value, and then this signature."""
        return lambda function: Routine(function, fastmath, cls)


def freeze(parameters: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """A named tuple's outline, which decides the machine code, and its numbers, which do not."""
    numbers: list[Any] = []

    def outline(item: Any) -> Any:
        if isinstance(item, Static):
            return item
        if isinstance(item, tuple):
            return (type(item), *map(outline, item))
        is_float = isinstance(item, float)
        numbers.append(item if isinstance(item, int | float) else operator.index(item))
        return float if is_float else type(item) if isinstance(item, Fn) else int

    return outline(parameters), tuple(numbers)


def _numba_type(outline: Any) -> Any:
    """The type for an outline, an element's name (a span of it) or an annotation."""
    if isinstance(outline, Static):
        return StaticType(outline.value)
    if isinstance(outline, str):
        return SpanType(outline)
    if isinstance(outline, tuple):
        return types.BaseTuple.from_types([_numba_type(each) for each in outline[1:]], outline[0])
    if issubclass(outline, Fn):
        return FnType(outline, tuple(map(_numba_type, outline.annotations())))
    if issubclass(outline, tuple):
        return _numba_type((outline, *typing.get_type_hints(outline).values()))
    return {int: types.int64, float: types.float64, Span: SpanType("uint8")}[outline]


def records(items: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Lay named tuples of one kind end to end in a table of words, for `load_record`."""
    return freeze(tuple(items))[1]


def _record_pointer(table: Span, index: Any, numba_type: Any) -> Any:
    llvm = emit.context.get_value_type(numba_type).as_pointer()
    position = to_numba(index)
    number = emit.context.cast(emit.builder, position.llvm, position.type, types.int64)
    return emit.builder.gep(emit.builder.bitcast(table.llvm, llvm), [number])


@traced
def load_record(table: Span, index: int, kind: type[T]) -> T:
    """Read `table[index]`, from an array of named tuples of this kind."""
    numba_type = _numba_type(kind)
    return from_numba(numba_type, emit.builder.load(_record_pointer(table, index, numba_type)))


@traced
def store_record(table: Span, index: int, record: tuple[Any, ...]) -> None:
    """Write `table[index]`, in an array of named tuples. Each field takes 8 bytes."""
    value = to_numba(record)
    emit.builder.store(value.llvm, _record_pointer(table, index, value.type))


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

    def __repr__(self) -> str:
        """The same in every process, so that it can be part of a compile-time value."""
        return f"{self.function.__module__}.{self.function.__qualname__}"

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
        notice = nullcontext() if compile_listeners else announcing(self.function.__name__)
        with COMPILER_LOCK, notice, _without_collecting():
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
            entry = Entry(self.function, repr(tuple(map(_numba_type, outlines))))
            if dumped := entry.read():
                code = MachineCode(*dumped)
            elif may_compile:
                code = self._machine_code(outlines)
                entry.write(tuple(code))
            else:
                return
            self._loaded[outlines] = code, code.load()

    def _machine_code(self, outlines: tuple[Any, ...]) -> MachineCode:
        signature = tuple(map(_numba_type, outlines))
        return MachineCode.compile(self.function, signature, self.caller, self._fastmath)

    def _listable(self, outlines: tuple[Any, ...]) -> MachineCode:
        """The code with its bitcode. What came with a wheel has to be compiled again for that."""
        code, address = self.load(*outlines)
        if not code.bitcode:
            with COMPILER_LOCK:
                code = code._replace(bitcode=self._machine_code(outlines).bitcode)
            self._loaded[outlines] = code, address
        return code

    def _use(self, static: Any, *outlines: Any) -> int:
        for listener in use_listeners:
            listener(self.function.__name__, static, self._listable(outlines))
        return self.load(*outlines)[1]


class CFunction(Compiled):
    """A function of integers whose address C code can call."""

    caller = "C"


class Native(Compiled):
    """A function of integers and arrays that Python calls itself, without threads or workspace."""

    def __init__(self, function: Callable[..., Any], *, holds_gil: bool) -> None:
        super().__init__(function)
        self.caller = "Python" if holds_gil else "Python without the GIL"
        self._entry_points: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def entry_point(self, *outlines: Any) -> Callable[..., Any]:
        """A builtin that checks nothing: the arrays must be what the function expects."""
        if outlines not in self._entry_points:
            uninterrupted(self._add_entry_point, outlines, *self.load(*outlines))
        return self._entry_points[outlines]

    def _add_entry_point(self, outlines: tuple[Any, ...], code: MachineCode, address: int) -> None:
        with COMPILER_LOCK:
            if outlines not in self._entry_points:
                self._entry_points[outlines] = code.entry_point(address)


def _swap_mode(mode: int) -> int:
    return swap_float_mode(mode)


_SWAP_MODE = Native(_swap_mode, holds_gil=True)


class Routine(Compiled, Generic[F]):
    """A function with the signature of an `Fn`, compiled for each compile-time value."""

    caller = "kernel"

    def __init__(
        self, function: Callable[..., None], fastmath: Iterable[str], kind: type[F]
    ) -> None:
        super().__init__(function, fastmath)
        self._kind = kind

    def of(self, static: Any = None) -> F:
        """The routine for this compile-time value. It is compiled when a kernel is bound to it."""
        return self._kind(self, static)

    def specialise(self, static: Any) -> MachineCode:
        """Compile or load the machine code for this compile-time value."""
        return self._listable((Static(static), *self._kind.annotations()))

    def address(self, static: Any) -> int:
        """Where that code is."""
        return self._use(static, Static(static), *self._kind.annotations())
