"""Small modules made of a few names, for the submodules of the packages that we stand in for."""

from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def module(name: str, /, **names: Any) -> Any:
    made = ModuleType(name)
    vars(made).update(names, __spec__=ModuleSpec(name, None), __path__=[])
    return made
