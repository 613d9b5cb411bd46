"""Signatures as the source spells them, for `help` and `inspect.signature`.

Python prints the whole definition of a type alias: 350 characters for each `ArrayLike`.
"""

import functools
import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

_ALIASES = {"ArrayLike": ArrayLike, "DTypeLike": DTypeLike}


class _Spelled(str):
    """An annotation that prints without quotes."""

    __slots__ = ()
    __repr__ = str.__str__


def _members(annotation: Any) -> list[Any]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return [*typing.get_args(annotation)] if is_union else [annotation]


def _spell(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if len(members := _members(annotation)) > 1 or annotation in _ALIASES.values():
        names = []
        for name, alias in _ALIASES.items():
            if all(each in members for each in _members(alias)):
                names, members = [name], [x for x in members if x not in _members(alias)]
        return " | ".join([*names, *map(_spell, members)])
    if origin is np.ndarray:
        return "ndarray"
    if origin is typing.Literal:
        return " | ".join(map(repr, arguments))
    if origin in (None, Callable) or not arguments:
        plain = {type(None): "None", Ellipsis: "..."}.get(annotation)
        name = getattr(annotation, "__forward_arg__", getattr(annotation, "__name__", annotation))
        return plain or re.sub(r"\w+\.", "", str(name))
    return f"{origin.__name__}[{', '.join(map(_spell, arguments))}]"


@functools.cache
def _spelled(annotation: Any) -> Any:
    return annotation if annotation is inspect.Signature.empty else _Spelled(_spell(annotation))


def shorten_signature(function: Any) -> None:
    """Set `__signature__`. `__annotations__` keeps the types themselves."""
    if inspect.isfunction(function):
        found = inspect.signature(function)
        parameters = [
            x.replace(annotation=_spelled(x.annotation)) for x in found.parameters.values()
        ]
        short = inspect.Signature(parameters, return_annotation=_spelled(found.return_annotation))
        vars(function)["__signature__"] = short
