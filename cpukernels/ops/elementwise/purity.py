"""Telling when a function would do the same again, so that `fuse` need not trace it anew.

That is proved only if its instructions, and all the objects that it can name, are on a list of
harmless ones. Whatever is unknown spoils the proof.
"""

import builtins
import functools
import itertools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from cpukernels.dispatch.signature import OPERATORS
from cpukernels.ops.elementwise.bytecode import summary_of
from cpukernels.ops.elementwise.engine import Elementwise
from cpukernels.ops.elementwise.symbols import FUNCTIONS, Operand, is_numpys_or_scipys
from cpukernels.runtime.arrays import Array

_BUILTINS = """abs all any bool complex divmod enumerate float int isinstance len list max min pow
    range reversed round str sum tuple zip AssertionError TypeError ValueError"""
_NUMBERS = {kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool_)}
VALUES = {int, float, complex, bool, str, types.NoneType, Operand, *_NUMBERS}
_HARMLESS = {  # by address
    *(id(getattr(builtins, name)) for name in _BUILTINS.split()),
    *(id(x) for x in vars(math).values() if callable(x)),
    *map(id, [*FUNCTIONS, *_NUMBERS, np.ndarray, np.dtype, np.isscalar, np.astype, np.append]),
}
_METHODS = {"astype", "clip", "append"}  # of symbols, and of lists that the function made
# Their code is not read: it asks for types, but hands a symbol to its own methods.
_LIBRARIES = {"cpukernels", "numpy", "scipy", "pandas", "torch", *sys.stdlib_module_names}
_USUAL = {"__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__init__"}
_USUAL |= {"__call__", "__firstlineno__", "__static_attributes__"}  # `__call__` is always read
_LONGEST = 64  # items that are looked at in a container; more spoil the proof
_NOTHING = object()


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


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
        if OPERATORS.get(f.__name__) is f and isinstance(vars(f)["_family"], Elementwise):
            return
        if _is_library(f.__globals__.get("__name__")):
            self.pure = False
            return self._visit(vars(f).get("__wrapped__"))
        code = self._read(getattr, f, "__code__")
        summary = summary_of(code)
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
