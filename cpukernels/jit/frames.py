"""What a user's `@njit` code knows of a call to an operator: a description, and a frame of words.

Numba's cache keeps that code without noticing our upgrades. So it holds no address and no decision,
only a pickled `Call` and this protocol, which changes only with `VERSION`:

    site = cpukernels.nopython.sites.site_address(description)      once in a process, with the GIL
    status = site[0](site, frame)                                   each call

    frame       failure | 3 spare words | arguments | results
    argument    array: data, shape, strides     scalar: int64 or float64     weight: object, serial
    result      array: meminfo, data, shape, strides      scalar: its bytes, in two words

A tuple is its items in a row. Constants and functions take no words.
"""

import pickle
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from numba.core import serialize

VERSION = 1
FAILURE, FIRST_ARGUMENT = 0, 4  # words of a frame. For the first, see `prange.py`
DONE, RAISE, ABORT = range(3)  # a status: go on, raise `Pending`, or leave with no new exception


class Kind(NamedTuple):
    """A Numba type as plain data. An "argument" is a result that the caller gave as `out`."""

    form: Literal["array", "scalar", "weight", "tuple", "constant", "function", "argument"]
    dtype: Any = None
    ndim: int = 0
    layout: str = "C"
    writeable: bool = True
    # A scalar's value if it is a literal, a weight's class name, a tuple's kinds, a constant, the
    # means to find a function, or the indices that lead to an argument.
    value: Any = None


NOTHING = Kind("constant")


class Call(NamedTuple):
    """The description of a call."""

    function: Kind
    arguments: tuple[Kind, ...]
    keywords: tuple[str, ...]  # the names of the last of them
    result: Kind
    in_prange: bool = False
    version: int = VERSION


def leaves(kinds: Iterable[Kind]) -> Iterator[Kind]:
    """The kinds in order, with each tuple's items in its place."""
    for kind in kinds:
        yield from leaves(kind.value) if kind.form == "tuple" else (kind,)


def argument_words(leaf: Kind) -> int:
    """How many words of a frame an argument takes."""
    return {"array": 1 + 2 * leaf.ndim, "scalar": 1, "weight": 2}.get(leaf.form, 0)


def result_words(leaf: Kind) -> int:
    """How many words of a frame a result takes."""
    return 2 + 2 * leaf.ndim if leaf.form in ("array", "scalar") else 0


_kinds: dict[Callable[..., Any], Kind] = {}
_functions: dict[bytes, Callable[..., Any]] = {}


def kind_of_function(function: Callable[..., Any]) -> Kind:
    """Name a function: by a token for this process, and by a pickle, if it has one, for others."""
    if function not in _kinds:
        token, pickled = uuid.uuid4().bytes, None
        with suppress(pickle.PicklingError, AttributeError, TypeError, ValueError):
            pickled = serialize.dumps(function)
        _functions[token], _kinds[function] = function, Kind("function", value=(token, pickled))
    return _kinds[function]


def function_of(kind: Kind) -> Callable[..., Any]:
    """The function that `kind_of_function` has named, in this process or an earlier one."""
    token, pickled = kind.value
    if token not in _functions:
        if pickled is None:
            raise TypeError("cache=True needs fused functions that can be pickled")
        _functions[token] = pickle.loads(pickled)
    return _functions[token]


pending: dict[int, BaseException] = {}  # the latest exception of an operator, by thread


class Pending(Exception):
    """Making one gives a thread's `pending` exception instead.

    Numba's `raise`, which its `try` can catch, takes only a class that is known when it compiles.
    """

    def __new__(cls, thread: int = 0) -> Any:
        error = pending[thread or threading.get_ident()]
        with suppress(TypeError):
            return type(error)(*error.args)  # a copy, so that `pending` keeps no traceback
        return error
