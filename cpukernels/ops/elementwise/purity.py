"""Telling when a function would do the same again, so that `fuse` need not trace it anew.

That is proved only if its instructions, and all the objects that it can name, are on a list of
harmless ones. Whatever is unknown spoils the proof.
"""

import builtins
import dis
import functools
import itertools
import math
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.signature import OPERATORS
from cpukernels.ops.elementwise.operations import REDUCTIONS
from cpukernels.ops.elementwise.symbols import (
    FUNCTIONS,
    Operand,
    Symbol,
    is_numpys_or_scipys,
    record,
)
from cpukernels.ops.elementwise.table import Elementwise
from cpukernels.runtime.arrays import Array

_BUILTINS = """abs all any bool complex divmod enumerate float int isinstance len list max min pow
    range reversed round str sum tuple zip AssertionError TypeError ValueError"""
_NUMBERS = {kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool_)}
VALUES = {int, float, complex, bool, str, types.NoneType, Operand, *_NUMBERS}
_HARMLESS = {  # by address
    id(record),
    *(id(getattr(builtins, name)) for name in _BUILTINS.split()),
    *(id(x) for x in vars(math).values() if callable(x)),
    *map(id, [*FUNCTIONS, *_NUMBERS, np.ndarray, np.dtype, np.isscalar, np.astype, np.append]),
}
# Of symbols, and of lists that the function made.
_METHODS = {"append", *(name for name in vars(Symbol) if not name.startswith("_"))}
# Their code is not read: it asks for types, but hands a symbol to its own methods.
_LIBRARIES = {"cpukernels", "numpy", "scipy", "pandas", "torch", *sys.stdlib_module_names}
_USERS = "cpukernels.bench", "cpukernels.gradients", "cpukernels.torch"  # they use `fuse` as users
_USUAL = {"__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__init__"}
_USUAL |= {"__call__", "__firstlineno__", "__static_attributes__"}  # `__call__` is always read
_LONGEST = 64  # items that are looked at in a container; more spoil the proof
_NOTHING = object()


def _is_library(module: Any) -> bool:
    """Whether its functions are not looked into."""
    return str(module).partition(".")[0] in _LIBRARIES and not str(module).startswith(_USERS)


def _is_special(name: str) -> bool:
    return name.startswith("__")


def _only_holds_attributes(kind: type) -> bool:
    """Whether using an instance runs no code but that of methods which are called by name."""
    for owner in kind.__mro__[:-1]:
        special = {*filter(_is_special, vars(owner))}
        if _is_library(owner.__module__) or not special <= _USUAL:
            return False
    return True


class Reach:
    """What a function can get at from its arguments, its variables and their attributes.

    Attributes
    ----------
    pure : bool
        Whether it changes nothing outside itself.
    repeatable : bool
        Whether, if pure, it depends only on its arguments and on what `probes` give.
    probes, values : list
        Each reads one variable or attribute outside, and gave that value.
    operands : set
        Addresses of arrays that a pure function hands to operators, and so never changes.
    arrays : list
        Those that were found. Unless it is pure, there may be others.
    asks_type : bool
        Whether it may call `type` on an array, which a symbol cannot answer for.
    """

    def __init__(self, function: Any, arguments: list[Any], keywords: tuple[str, ...]) -> None:
        self.pure, self.repeatable, self.asks_type = True, True, False
        self.probes: list[Callable[[], Any]] = []
        self.values: list[Any] = []
        self.operands: set[int] = set()
        self.arrays: list[Array] = []
        self._seen: set[int] = set()
        self._holders: list[Any] = []  # of attributes
        self._names: set[str] = set()  # of attributes, of whichever object
        self._found = set(_METHODS)
        self._escaping: set[str] = set()
        self._operand_names: set[str] = set()
        self._typed: list[tuple[Any, str]] = []
        try:
            self._visit_all([function, *arguments])
        except RecursionError:  # a long chain of objects
            self.pure = False
        self.pure &= self._names <= self._found and not any(map(_is_special, self._names))
        self.pure &= self._operand_names.isdisjoint(self._escaping)
        for asker, name in self._typed:
            given = _bound(function, arguments, keywords) if asker is function else {}
            self.asks_type |= name != "self" and type(given.get(name, Operand())) is Operand

    def _visit_all(self, objects: Iterable[Any]) -> None:
        for x in objects:
            self._visit(x)

    def _visit(self, x: Any) -> None:
        kind = type(x)
        if kind in VALUES or id(x) in _HARMLESS or id(x) in self._seen:
            return
        self._seen.add(id(x))
        if kind is types.FunctionType:
            self._visit_function(x)
        elif kind is types.ModuleType:
            self.pure &= "__getattr__" not in vars(x) or _is_library(x.__name__)
            self._hold(x)
        elif kind is tuple and len(x) <= _LONGEST:
            self._visit_all(x)
        elif kind.__name__ == "Fused" and kind.__module__.startswith("cpukernels."):
            self._visit(x._function)
        elif kind.__module__ == "cpukernels.numpy":  # it hands a symbol to NumPy's function
            self._visit(x.__wrapped__)
        elif not (is_numpys_or_scipys(x) or (issubclass(kind, np.dtype) and x.isbuiltin)):
            self.pure &= _only_holds_attributes(kind)
            self.repeatable = False
            self._visit_object(x)

    def _visit_named(self, name: str, x: Any) -> None:
        """The value of a variable or attribute."""
        if type(x) is not np.ndarray:
            return self._visit(x)
        self.repeatable = False
        self._operand_names.add(name)
        self.operands.add(id(x))
        self.arrays.append(x)

    def _visit_object(self, x: Any) -> None:
        """Find its arrays and helpers."""
        kind = type(x)
        if x is type:
            self.asks_type = True
        elif issubclass(kind, np.ndarray):
            self.arrays.append(x)
        elif kind in (tuple, list, dict):
            self._visit_all([*itertools.islice(x.values() if kind is dict else x, _LONGEST)])
        elif kind is functools.partial:
            self._visit_all([x.func, *x.args, *x.keywords.values()])
        elif kind is types.MethodType:
            self._visit_all([x.__func__, x.__self__])
        elif kind in (staticmethod, classmethod, property):
            self._visit(x.fget if kind is property else x.__func__)
        else:
            self._hold(x)
            for owner in x.__mro__ if issubclass(kind, type) else kind.__mro__:
                if not _is_library(owner.__module__):
                    self._hold(owner)
                    self._visit(vars(owner).get("__call__"))

    def _visit_function(self, f: types.FunctionType) -> None:
        is_ours = OPERATORS.get(f.__name__) is f
        if is_ours and (f.__name__ in REDUCTIONS or isinstance(vars(f)["_family"], Elementwise)):
            return
        if _is_library(f.__globals__.get("__name__")):
            self.pure = False
            return self._visit(vars(f).get("__wrapped__"))
        code = self._read(getattr, f, "__code__")
        summary = facts_of(code)
        self.pure &= summary.plain
        self._escaping |= summary.escaping
        self._typed += [(f, name) for name in summary.typed]
        variables = {
            name: self._read(f.__globals__.get, name, _NOTHING) for name in summary.globals
        }
        for name in [name for name, x in variables.items() if x is _NOTHING]:
            variables[name] = self._read(vars(builtins).get, name)
        for name, cell in zip(code.co_freevars, f.__closure__ or (), strict=True):
            try:
                variables[name] = self._read(getattr, cell, "cell_contents")
            except ValueError:  # it has no value yet
                self.pure = False
        for name, x in variables.items():
            self._visit_named(name, x)
        self._visit(self._read(getattr, f, "__defaults__"))
        if code.co_kwonlyargcount and (named := self._read(getattr, f, "__kwdefaults__")):
            self._visit_all([self._read(named.get, name, _NOTHING) for name in named])
        self._visit_all([sys.modules.get(name) for name in summary.imports])
        new, holders = summary.attributes - self._names, self._holders.copy()
        self._names |= new
        self._hold(f)
        for holder in holders:
            self._look_up(holder, new)

    def _hold(self, x: Any) -> None:
        with suppress(AttributeError):
            attributes = (
                vars(x) if issubclass(type(x), type) else object.__getattribute__(x, "__dict__")
            )
            self._holders.append(attributes)
            self._look_up(attributes, [*self._names])

    def _look_up(self, attributes: Any, names: Iterable[str]) -> None:
        for name in names:
            if name in attributes:
                self._found.add(name)
                self._visit_named(name, self._read(attributes.get, name, _NOTHING))

    def _read(self, reader: Callable[..., Any], *arguments: Any) -> Any:
        probe = functools.partial(reader, *arguments)
        self.values.append(probe())
        self.probes.append(probe)
        return self.values[-1]

    def is_unchanged(self) -> bool:
        """Whether each variable outside holds the same object as it did."""
        return all(map(operator.is_, map(operator.call, self.probes), self.values))


def _bound(function: Any, arguments: list[Any], keywords: tuple[str, ...]) -> dict[str, Any]:
    """The values of a function's parameters, as far as they are given or have defaults."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    split = len(arguments) - len(keywords)
    return {
        **dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)),
        **(function.__kwdefaults__ or {}),
        **dict(zip(names, arguments[:split], strict=False)),
        **dict(zip(keywords, arguments[split:], strict=True)),
    }


# Instructions of Python 3.11 to 3.14 that compute, branch, call, or move local values. Any other,
# such as an import, a store to an attribute or a handler of exceptions, spoils the proof.
_PLAIN = re.compile(
    r"(LOAD|STORE)_(FAST|DEREF).*|LOAD_(CONST|SMALL_INT|GLOBAL|ATTR|METHOD|CLOSURE|COMMON_CONSTANT)"
    r"|(UNARY|BINARY|BUILD|UNPACK|JUMP|POP_JUMP|RETURN|CALL)_.+|(COMPARE|CONTAINS|IS)_OP|TO_BOOL"
    r"|CALL|PRECALL|KW_NAMES|PUSH_NULL|POP_TOP|COPY|SWAP|NOP|NOT_TAKEN|RESUME|EXTENDED_ARG"
    r"|(GET|FOR|POP)_ITER|END_FOR|YIELD_VALUE|LIST_(APPEND|EXTEND|TO_TUPLE)|RERAISE"
    r"|MAKE_(CELL|FUNCTION)|SET_FUNCTION_ATTRIBUTE|COPY_FREE_VARS"
    r"|RAISE_VARARGS|LOAD_ASSERTION_ERROR|FORMAT_.+|CONVERT_VALUE"
)
_LOADS_NAME = re.compile(r"LOAD_(FAST(_CHECK|_BORROW)?|DEREF|GLOBAL)")
_LOADS_OUTSIDE = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_CALLS = ("PRECALL", "CALL")


class CodeFacts(NamedTuple):
    """What the bytecode shows of a function, and of those defined within it."""

    plain: bool  # whether it can act on the world only through the objects that it names
    globals: frozenset[str]  # without `type`
    attributes: frozenset[str]
    imports: frozenset[str]
    typed: frozenset[str]  # the variables that `type` is given, and "" for anything else
    escaping: frozenset[str]  # variables and attributes that do more than meet `*` and its kin


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _instructions(each)


def _names(x: dis.Instruction) -> tuple[str, ...]:
    """The variables of an instruction, which from Python 3.13 on may have two."""
    return x.argval if type(x.argval) is tuple else (x.argval,)


def _only_raises(rest: list[dis.Instruction]) -> bool:
    """Whether these lead straight to a `raise`."""
    ends = (x.opname for x in rest if re.search("JUMP|RETURN|RAISE|FOR_ITER", x.opname))
    return next(ends, "") == "RAISE_VARARGS"


def _is_operand(rest: list[dis.Instruction]) -> bool:
    """Whether the value just loaded goes to an operator that makes a new array of it."""
    user = rest[1] if _LOADS_NAME.fullmatch(rest[0].opname) else rest[0]
    return user.opname == "BINARY_OP" and not user.argrepr.endswith(("=", "]"))


@functools.lru_cache(maxsize=1024)
def facts_of(code: types.CodeType) -> CodeFacts:
    """Read the instructions."""
    steps = [*_instructions(code)]
    stored = {n for x in steps if re.match("STORE_(FAST|DEREF)", x.opname) for n in _names(x)}
    plain = all(_PLAIN.fullmatch(x.opname) for x in steps) and stored.isdisjoint(code.co_freevars)
    typed, escaping = set[str](), set[str]()
    for i, step in enumerate(steps):
        if step.opname == "IS_OP":  # two arguments may be one array
            plain &= steps[i - 1].opname == "LOAD_CONST"
        elif step.opname == "LOAD_GLOBAL" and step.argval == "type":
            plain, (argument, call) = False, (steps + steps)[i + 1 : i + 3]
            if argument.opname not in _CALLS and not _only_raises(steps[i:]):  # isinstance(x, type)
                is_variable = _LOADS_NAME.fullmatch(argument.opname) and call.opname in _CALLS
                typed.add(argument.argval if is_variable and argument.argval not in stored else "")
        elif step.opname in _LOADS_OUTSIDE and not _is_operand(steps[i + 1 : i + 3]):
            escaping.add(step.argval)

    def names(*opnames: str) -> frozenset[str]:
        return frozenset(x.argval for x in steps if x.opname in opnames)

    return CodeFacts(
        plain,
        names("LOAD_GLOBAL", "LOAD_NAME") - {"type"},
        names("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"),
        names("IMPORT_NAME"),
        frozenset(typed),
        frozenset(escaping),
    )
