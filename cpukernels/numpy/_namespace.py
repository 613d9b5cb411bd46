"""Giving a module NumPy's names and submodules, with the table's functions in place of its own."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

import cpukernels
from cpukernels.numpy._rules import Rule
from cpukernels.numpy._table import ALIASES, TABLE

_PACKAGE = "cpukernels.numpy"


class _Replacement:
    """Differs from NumPy's function only when it is called.

    It has its attributes and class, and equals it, so a library that looks NumPy's functions up in
    a dictionary finds it. The slots rule out weak references, by which Numba would look.
    """

    __slots__ = ()
    __wrapped__: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__name__


def _replacement(theirs: Any, call: Callable[..., Any]) -> Any:
    """A class for each function lets a call reach `call` with no Python frame before it."""
    members = {"__call__": staticmethod(call), "__wrapped__": staticmethod(theirs)}
    looks = {"__class__": type(theirs), "__doc__": theirs.__doc__, "__module__": _PACKAGE}
    return type(theirs.__name__, (_Replacement,), {"__slots__": (), **members, **looks})()


class _Submodules:
    """Answers `import cpukernels.numpy.random` with NumPy's own module."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name.startswith(f"{_PACKAGE}.") and importlib.util.find_spec(name.partition(".")[2]):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever `sys.modules` holds afterwards."""
        sys.modules[module.__name__] = importlib.import_module(module.__name__.partition(".")[2])


def names_for(table: Mapping[str, Rule]) -> dict[str, Any]:
    """A module's globals. A function is replaced under each of its names."""
    replaced = {}
    for name, rule in table.items():
        theirs, ours = getattr(np, name), getattr(cpukernels, ALIASES.get(name, name), None)
        if ours:
            replaced[id(theirs)] = _replacement(theirs, rule.function(theirs, ours))
    names = {name: replaced.get(id(x), x) for name, x in vars(np).items() if name[0] != "_"}
    return names | {
        "__all__": np.__all__,
        "__getattr__": partial(getattr, np),
        "__dir__": np.__dir__,
    }


def install(namespace: dict[str, Any]) -> None:
    """Fill the package's globals, and give it its submodules."""
    namespace.update(names_for(TABLE))
    sys.meta_path.insert(0, _Submodules())
